"""`map` gives its results in order, and reads its input only some way ahead."""

import itertools
import queue
from concurrent import futures

import pytest

from support import wait_until
from task_fixtures import note, release, runs, square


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
    wait_until(lambda: blocked._source.has_reader)
    master.shutdown(wait=False)
    assert len(unread._source.sent) == 600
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
