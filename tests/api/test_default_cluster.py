"""Which cluster a call uses when it names none. Each test is a program of its own."""

import torch

import add_package as ap
from support import EXACT, randn, small_cnn
from user_scripts import run_program


def test_an_open_block_comes_first_then_a_held_cluster_then_the_url(cluster):
    code = """
        implicit = default_cluster()
        assert default_cluster() is implicit
        with ap.connect() as outer:
            held = ap.connect()
            assert default_cluster() is outer
            entered, done, seen = threading.Event(), threading.Event(), []

            def other_thread():
                seen.append(default_cluster() is outer)
                with ap.connect() as own:
                    seen.append(default_cluster() is own)
                    entered.set()
                    done.wait()

            threading.Thread(target=other_thread, daemon=True).start()
            entered.wait()
            assert seen == [True, True] and default_cluster() is outer
            done.set()
            for thread in threading.enumerate():
                if "other_thread" in thread.name:
                    thread.join()
            with ap.connect() as inner:
                assert default_cluster() is inner
            assert default_cluster() is outer
        assert default_cluster() is held
        del held
        assert default_cluster() is implicit
        implicit.shutdown()
        assert default_cluster().submit(abs, -1).result() == 1
    """
    run_program(code, ADD_PACKAGE_URL=cluster._address.url())


def test_distribute_inside_a_block_starts_no_second_cluster():
    run_program("""
        import torch
        with ap.local(1, device="cpu") as cluster:
            processes = psutil.Process().children()
            fast = ap.distribute(torch.nn.Conv2d(1, 1, 1), split="batch")
            fast(torch.ones(2, 1, 2, 2))
            assert list(fast.last_run.jobs_by_worker) == [cluster.workers()[0].name]
            assert psutil.Process().children() == processes
    """)


def test_a_wrapper_that_names_no_cluster_follows_the_default_one(cluster, pinned):
    model, x = small_cnn(), randn(2, 3, 8, 8)
    with ap.connect(cluster._address.url()):
        fast = ap.distribute(model, split="batch")
        fast(x)
    with ap.connect(cluster._address.url()):
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        assert fast.last_run.jobs == 2
