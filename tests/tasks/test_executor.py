"""A Cluster behaves as the standard library's executors do."""

import asyncio
import itertools
import os
import queue
import random
import sys
import threading
import time
from concurrent import futures

import numpy as np
import pytest
import torch

import add_package as ap
from support import python, wait_until
from task_fixtures import hold, identity, nap, note, release, runs, square, unheard_of


@pytest.fixture
def busy(master, tmp_path):
    """Both workers hold a task until `release`."""
    held = [master.submit(unheard_of(hold), tmp_path, name) for name in "ab"]
    wait_until(lambda: runs(tmp_path, "a") and runs(tmp_path, "b"))
    yield held
    release(tmp_path)


def test_a_task_runs_on_a_worker_and_every_keyword_is_its_own(cluster):
    assert isinstance(cluster, futures.Executor)
    future = cluster.submit(dict, fn=1, self=2, retries=3, timeout=4)
    assert isinstance(future, futures.Future)
    assert future.result() == {"fn": 1, "self": 2, "retries": 3, "timeout": 4}
    assert cluster.submit(os.getpid).result() in [worker.pid for worker in cluster.workers()]
    assert cluster.submit(ap.device).result() == torch.device("cpu")
    assert cluster.submit(identity, None).result() is None


def test_wait_as_completed_callbacks_and_asyncio(cluster):
    pending = [cluster.submit(square, number) for number in range(300)]
    assert sorted(f.result() for f in futures.as_completed(pending)) == [n * n for n in range(300)]
    done, _ = futures.wait([cluster.submit(int, "x")], return_when=futures.FIRST_EXCEPTION)
    assert isinstance(done.pop().exception(), ValueError)

    chained = futures.Future()
    first = cluster.submit(nap, os.devnull, "", 0)
    first.add_done_callback(lambda _: chained.set_result(cluster.submit(square, 3)))
    assert chained.result(30).result() == 9

    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(cluster, square, n) for n in range(5)))

    assert asyncio.run(gather()) == [0, 1, 4, 9, 16]


def test_a_cancelled_task_never_runs_and_a_running_one_cannot_be_cancelled(master, busy, tmp_path):
    waiting = [master.submit(note, tmp_path, number) for number in range(20)]
    wait_until(lambda: len(master._queue._sent) > 2)  # Some are in Redis, and some are not.
    assert all(future.running() and not future.cancel() for future in busy)
    assert not any(future.running() for future in waiting)
    assert all(future.cancel() for future in waiting[::2])
    assert futures.wait(waiting[::2], timeout=60).not_done == set()
    with pytest.raises(futures.CancelledError):
        waiting[0].result()
    release(tmp_path)
    assert [future.result() for future in waiting[1::2]] == list(range(1, 20, 2))
    assert [len(runs(tmp_path, number)) for number in range(20)] == [0, 1] * 10


@pytest.mark.parametrize("chunksize", [1, 7, 5000])
def test_map_keeps_the_order(cluster, chunksize):
    results = cluster.map(pow, range(1000), itertools.repeat(2), chunksize=chunksize)
    assert list(results) == [n * n for n in range(1000)]
    assert list(cluster.map(square, [], chunksize=chunksize)) == []


def test_map_reads_an_endless_input_only_some_way_ahead(master):
    numbers = itertools.count()
    results = master.map(square, numbers)
    assert list(itertools.islice(results, 500)) == [n * n for n in range(500)]
    assert next(numbers) < 1000
    master.shutdown()
    with pytest.raises(RuntimeError, match="input left"):
        list(results)


@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_reads_no_further_ahead_than_its_buffersize(master, chunksize):
    read = []
    numbers = (read.append(number) or number for number in itertools.count())
    results = master.map(square, numbers, buffersize=2, chunksize=chunksize)
    assert len(read) == 2 * chunksize
    assert list(itertools.islice(results, 3 * chunksize)) == [n * n for n in range(3 * chunksize)]
    assert len(read) == 5 * chunksize
    assert list(master.map(pow, range(5), range(9), buffersize=2)) == [1, 1, 4, 27, 256]
    assert list(master.map(square, [], buffersize=1)) == []


def test_a_shutdown_leaves_the_rest_of_a_buffered_map_unread(master):
    endless = master.map(square, itertools.count(), buffersize=2)
    whole = master.map(square, iter([3, 4]), buffersize=2)
    master.shutdown()
    assert (list(whole), next(endless), next(endless)) == ([9, 16], 0, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        next(endless)


@pytest.mark.parametrize(("size", "kind"), [(0, ValueError), (2.0, TypeError), ("2", TypeError)])
def test_a_wrong_buffersize_raises_the_standard_error(cluster, size, kind):
    with pytest.raises(kind, match="buffersize must be"):
        cluster.map(square, [1], buffersize=size)


def test_map_does_its_work_even_if_it_is_read_late_or_never(master, tmp_path):
    with master:
        master.map(note, itertools.repeat(tmp_path), ("x" for _ in range(600)))
        late = master.map(square, iter(range(600)))
    assert len(runs(tmp_path, "x")) == 600
    assert list(late) == [n * n for n in range(600)]


def test_map_raises_at_the_item_that_failed(cluster):
    def broken_input():
        yield from (1, 2, 3)
        raise KeyError("input")

    for items, error in ((["1", "2", "3", "x", "5"], ValueError), (broken_input(), KeyError)):
        results = cluster.map(int, items)
        assert [next(results) for _ in range(3)] == [1, 2, 3]
        with pytest.raises(error):
            next(results)


def test_map_does_not_end_in_silence_at_a_stop_iteration_or_a_cleared_list(cluster):
    for chunksize in (1, 3):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(cluster.map(lambda items: next(iter(items)), [[1], [], [3]], chunksize=chunksize))
    items = list(range(10_500))
    results = cluster.map(abs, items, chunksize=1)
    items.clear()
    assert list(results) == list(range(10_500))


def test_shutdown_without_waiting_returns_while_maps_have_input_left(master, busy):
    source, reader = queue.SimpleQueue(), futures.ThreadPoolExecutor(1)
    for number in range(256):
        source.put(number)
    blocked = master.map(square, iter(source.get, None))
    unread = master.map(square, iter(range(600)))
    reading = reader.submit(list, blocked)
    wait_until(lambda: blocked._feed.is_being_read)
    master.shutdown(wait=False)
    assert len(unread._feed.sent) == 600
    source.put(None)
    master._registry.cancel(master._unfinished())
    assert isinstance(reading.exception(), futures.CancelledError)


def test_map_times_out_and_cancels_the_rest(master, busy, tmp_path):
    results = master.map(note, [tmp_path] * 9, "x" * 9, timeout=0.2)
    with pytest.raises(TimeoutError):
        next(results)
    release(tmp_path)
    master.shutdown()
    assert runs(tmp_path, "x") == []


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
    held = master.submit(hold, tmp_path, "a")
    with master.options(time_limit=60) as limited:
        own = limited.submit(nap, tmp_path, "b", 0.1)
    assert own.done()
    assert not held.done()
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
    script = f"""
        import time, pathlib, add_package as ap
        ap.connect().submit(lambda: time.sleep(0.3) or pathlib.Path({str(tmp_path)!r}, "x").touch())
    """
    with python(script, env={**os.environ, "ADD_PACKAGE_URL": cluster._address.url()}) as process:
        assert process.wait() == 0
    assert (tmp_path / "x").exists()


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


@pytest.mark.gpu
def test_a_task_gets_its_workers_gpu():
    with ap.local() as cluster:
        device = cluster.options(gpu=True).submit(ap.device).result()
        made = cluster.submit(lambda: torch.arange(4.0, device=ap.device())).result()
    assert device.type == made.device.type == ap.device().type != "cpu"
    assert made.tolist() == [0, 1, 2, 3]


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


def test_what_a_task_changes_in_torch_reaches_no_other(cluster, tmp_path):
    def meddle():
        torch.set_default_dtype(torch.float16)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        threading.Thread(target=lambda: 1 / 0).start()  # Not the worker's failure.
        time.sleep(0.1)
        os.chdir(tmp_path)
        sys.stdout.close()
        return sys.stdin.read()

    def look():
        time.sleep(0.1)
        print(end="", flush=True)
        assert not os.path.samefile(".", tmp_path)  # noqa: PTH121
        return torch.ones(1).dtype, torch.ones(1).device.type, torch.is_grad_enabled()

    pids = [worker.pid for worker in cluster.workers()]
    assert [f.result() for f in [cluster.submit(meddle) for _ in range(4)]] == [""] * 4
    looks = [cluster.submit(look) for _ in range(4)]
    assert {future.result() for future in looks} == {(torch.float32, "cpu", True)}
    assert [worker.pid for worker in cluster.workers()] == pids


def test_a_master_inherits_no_seed_or_variable_of_another(cluster, master):
    def meddle(_):
        os.environ["LEFT_BEHIND"] = "1"
        random.seed(0)
        torch.manual_seed(0)
        time.sleep(0.1)

    def draw(_):
        time.sleep(0.1)
        return random.random(), torch.rand(1).item(), os.environ.get("LEFT_BEHIND")

    list(cluster.map(meddle, range(4)))
    numbers, tensors, variables = zip(*master.map(draw, range(4)), strict=True)
    assert (len(set(numbers)), len(set(tensors)), set(variables)) == (4, 4, {None})


def test_a_search_of_scikit_learn_runs_on_the_cluster(master, tmp_path):
    joblib = pytest.importorskip("joblib")
    from sklearn import datasets, linear_model, model_selection

    x, y = datasets.load_digits(return_X_y=True)
    scoring = {"accuracy": "accuracy", "pid": lambda *_: os.getpid()}
    search = model_selection.GridSearchCV(
        linear_model.RidgeClassifier(), {"alpha": [0.1, 1e3, 1e5]}, scoring=scoring, refit=False
    )
    expected = search.fit(x, y).cv_results_["mean_test_accuracy"]
    with joblib.parallel_config(backend="add_package"):
        results = search.fit(x, y).cv_results_
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(divmod)(1, n) for n in range(-9, 9))
        with pytest.raises(ap.Error, match="cannot be pickled"):
            bad = [x] * 30 + [np.array([threading.Lock()])]
            joblib.Parallel()(joblib.delayed(len)(array) for array in bad)
        with pytest.raises(ValueError, match="read-only"):
            shared = np.memmap(tmp_path / "out", mode="w+", shape=3)
            joblib.Parallel()([joblib.delayed(np.copyto)(shared, 1)])
    assert results["mean_test_accuracy"] == pytest.approx(expected)
    assert set(results["split0_test_pid"]) <= {worker.pid for worker in master.workers()}


@pytest.mark.parametrize("first", ["joblib", "add_package"])
def test_joblib_knows_the_backend_in_either_order_of_imports(first):
    pytest.importorskip("joblib")
    code = f"import {first}, add_package, joblib; print('add_package' in joblib.parallel.BACKENDS)"
    assert python(code).communicate()[0] == "True\n"
