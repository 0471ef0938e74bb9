"""A Cluster behaves as the standard library's executors do."""

import asyncio
import gc
import os
import time
from concurrent import futures
from pathlib import Path

import pytest
import torch

import add_package as ap
from add_package.broker.blob_store import BlobStore
from support import python, wait_until
from task_fixtures import hold, identity, nap, note, release, runs, square, unheard_of


def test_a_task_runs_on_a_worker_and_every_keyword_is_its_own(cluster):
    assert isinstance(cluster, futures.Executor)
    future = cluster.submit(dict, fn=1, self=2, retries=3, timeout=4)
    assert isinstance(future, futures.Future)
    assert future.result() == {"fn": 1, "self": 2, "retries": 3, "timeout": 4}
    assert cluster.submit(os.getpid).result() in [worker.pid for worker in cluster.workers()]
    assert cluster.submit(ap.device).result() == torch.device("cpu")
    assert cluster.submit(identity, None).result() is None


def test_wait_as_completed_and_asyncio(cluster):
    pending = [cluster.submit(square, number) for number in range(300)]
    assert sorted(f.result() for f in futures.as_completed(pending)) == [n * n for n in range(300)]
    done, _ = futures.wait([cluster.submit(int, "x")], return_when=futures.FIRST_EXCEPTION)
    assert isinstance(done.pop().exception(), ValueError)

    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(cluster, square, n) for n in range(5)))

    assert asyncio.run(gather()) == [0, 1, 4, 9, 16]


def test_a_callback_may_submit(cluster, tmp_path):
    first, chained = cluster.submit(hold, tmp_path, "a"), futures.Future()
    first.add_done_callback(lambda _: chained.set_result(cluster.submit(square, 3)))
    assert not chained.done()  # So the callback runs on the thread that completes futures.
    release(tmp_path)
    assert chained.result(60).result() == 9


def test_a_cancelled_task_never_runs_and_a_running_one_cannot_be_cancelled(master, busy, tmp_path):
    waiting = [master.submit(note, tmp_path, number) for number in range(20)]
    wait_until(lambda: len(master._queue._jobs.sent) > 2)  # Some are in Redis, and some are not.
    assert all(future.running() and not future.cancel() for future in busy)
    assert not any(future.running() for future in waiting)
    assert all(future.cancel() for future in waiting[::2])
    assert futures.wait(waiting[::2], timeout=60).not_done == set()
    with pytest.raises(futures.CancelledError):
        waiting[0].result()
    release(tmp_path)
    assert [future.result() for future in waiting[1::2]] == list(range(1, 20, 2))
    assert [len(runs(tmp_path, number)) for number in range(20)] == [0, 1] * 10


def test_a_task_can_be_cancelled_after_the_centers_workers_have_changed(master, busy, monkeypatch):
    waiting = master.submit(int)
    wait_until(lambda: len(master._queue._jobs.sent) == len(busy) + 1)
    monkeypatch.setattr(BlobStore, "ways", ("another", None))
    assert waiting.cancel()


def test_any_number_of_retries_is_accepted(master):
    assert master.options(retries=10**20).submit(int).result() == 0


@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown_lets_tasks_finish_and_takes_no_more(master, busy, tmp_path, cancel):
    late = master.options(retries=1).submit(square, 4)
    master.shutdown(wait=False, cancel_futures=cancel)
    for refused in (master.submit, master.map, master.put):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused(square)
    release(tmp_path)
    assert [future.result() for future in busy] == ["a", "b"]
    assert late.cancelled() if cancel else late.result() == 16
    wait_until(lambda: not master.workers())


def test_shutdown_waits_for_its_own_futures_only(master, tmp_path):
    (folder := tmp_path / "own").mkdir()
    limited = master.options(time_limit=60)
    other, own = master.submit(unheard_of(hold), tmp_path, "a"), limited.submit(hold, folder, "b")
    with futures.ThreadPoolExecutor(1) as thread:
        was_done = thread.submit(lambda: limited.shutdown() or own.done())
        wait_until(lambda: limited._is_shut_down and runs(folder, "b"))
        assert not was_done.done()
        release(folder)
        assert was_done.result(60)
    assert not other.done()
    release(tmp_path)
    assert master.submit(square, 2).result() == 4


def test_an_exception_in_a_with_block_cancels_even_running_tasks(cluster, master, busy, tmp_path):
    with pytest.raises(KeyError), master:
        waiting = master.submit(note, tmp_path, "c")
        raise KeyError
    assert all(future.cancelled() for future in (*busy, waiting))
    assert cluster.submit(square, 2).result() == 4
    assert runs(tmp_path, "c") == []


def test_a_script_that_ends_waits_for_its_tasks(cluster, tmp_path):
    """The task is released only once the script's end has begun to shut the cluster down."""
    script = f"""
        import sys, threading, time, add_package as ap
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from task_fixtures import hold, release

        def release_at_shutdown():
            while not cluster._is_shut_down:
                time.sleep(0.005)
            release({str(tmp_path)!r})

        cluster = ap.connect()
        future = cluster.submit(hold, {str(tmp_path)!r}, "finished")
        future.add_done_callback(lambda future: print(future.result()))
        threading.Thread(target=release_at_shutdown, daemon=True).start()
    """
    process = python(script, env={**os.environ, "ADD_PACKAGE_URL": cluster._address.url()})
    assert (process.communicate()[0], process.returncode) == ("finished\n", 0)


@pytest.mark.parametrize("other", ["thread", "master"])
def test_a_long_queue_does_not_hold_up_others(cluster, master, tmp_path, other):
    list(master.map(square, range(1000)))  # Quick ones first must not let more slow ones in.
    flood = [master.submit(nap, tmp_path, "flood", 0.02) for _ in range(1000)]
    wait_until(lambda: len(runs(tmp_path, "flood")) > 10)
    with futures.ThreadPoolExecutor(1) as thread:
        executor = master if other == "thread" else cluster
        few = thread.submit(lambda: list(executor.map(square, range(20))))
        assert few.result() == [n * n for n in range(20)]
    assert sum(future.done() for future in flood) < 500
    master.shutdown(cancel_futures=True)


def test_a_worker_collects_garbage(cluster):
    assert cluster.submit(gc.isenabled).result()


def test_many_threads_get_their_own_answers(cluster):
    with futures.ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda k: list(cluster.map(square, range(k, k + 200))), range(8))
        assert list(answers) == [[n * n for n in range(k, k + 200)] for k in range(8)]


def test_slow_tasks_after_quick_ones_do_not_wait_behind_each_other(cluster, tmp_path):
    def quick_or_held(name):
        return hold(tmp_path, name) if name else name

    pending = [cluster.submit(quick_or_held, name) for name in [""] * 300 + ["a", "b"] + [""] * 50]
    wait_until(lambda: runs(tmp_path, "a") and runs(tmp_path, "b"))
    release(tmp_path)
    assert "".join(future.result() for future in pending) == "ab"


def test_a_task_cannot_wait_for_the_cluster(cluster):
    url = cluster._address.url()
    for task in (lambda: ap.connect(url), lambda: ap.distribute(torch.nn.ReLU()), ap.local):
        with pytest.raises(ap.Error, match="A task cannot use the cluster"):
            cluster.submit(task).result()
    with pytest.raises(ap.Error, match="must not wait for other tasks"):
        cluster.submit(lambda: cluster.submit(int).result()).result()


def test_a_task_is_stopped_at_its_time_limit_and_not_run_again(cluster, tmp_path):
    limited = cluster.options(time_limit=3)
    late, prompt = limited.submit(hold, tmp_path, "a"), limited.submit(square, 3)
    with pytest.raises(ap.Error, match=r"hold was stopped on \S+: .* time_limit of 3 s") as error:
        late.result()
    assert isinstance(error.value, TimeoutError)
    assert (prompt.result(), len(runs(tmp_path, "a"))) == (9, 1)


def test_a_task_that_needs_a_gpu_says_that_there_is_none(cluster):
    with pytest.raises(ap.NoWorkers, match="no live worker has a GPU"):
        cluster.options(gpu=True).submit(ap.device).result()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda cluster: cluster.options(retries=-1),
        lambda cluster: cluster.options(retries=1.5),
        lambda cluster: cluster.options(time_limit=0),
        lambda cluster: cluster.options(time_limit="1"),
        lambda cluster: cluster.options(gpu="cuda"),
        lambda cluster: cluster.map(square, [1], chunksize=0),
    ],
)
def test_a_wrong_option_is_named(cluster, mistake):
    with pytest.raises(ValueError, match=r"(retries|time_limit|gpu|chunksize) is "):
        mistake(cluster)


def test_several_threads_wait_for_one_future_and_a_timeout_disturbs_none(cluster, tmp_path):
    def task(file):
        while not file.exists():
            time.sleep(0.01)
        return 7

    future = cluster.submit(task, tmp_path / "go")
    with futures.ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(future.result, 60) for _ in range(3)]
        try:
            with pytest.raises(TimeoutError):
                future.result(0.1)
        finally:
            (tmp_path / "go").touch()
        assert [each.result() for each in waiting] == [7] * 3
