"""A copy of the user's data set and loader behaves as the original would."""

import functools
import gc
import multiprocessing
import os
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, default_collate

import add_package as ap
import dataset_fixtures
import training_fixtures
from add_package import system
from add_package.replication import data_payload
from add_package.training.coordinator import round_builder
from dataset_fixtures import GENERATORS, take_notes
from eager_policy import replication_of
from support import kill, wait_until
from training_fixtures import loader, mean_target, sgd

FORKS = multiprocessing.get_all_start_methods()[0] == "fork"


@pytest.fixture(scope="module")
def model():
    """The tests share its copies, and so its loader processes, which take seconds to start."""
    return training_fixtures.Counter()


@pytest.fixture
def count(model, cluster, spread, caplog):
    """Trains an epoch, and asserts that the workers did, and that each sample counted once."""

    def count(batches, offset=0):
        model.seen.zero_()
        spread.clear()
        loss = ap.train_epoch(model, batches, mean_target, sgd(model), cluster)
        training_fixtures.assert_saw_once(model, loss, np.arange(len(batches.dataset)) + offset)
        assert "left out" not in caplog.text
        assert sum(batches for _, batches in spread) > len(batches) / 2

    return count


def loader_processes(cluster):
    children = (c for w in cluster.workers() for c in psutil.Process(w.pid).children(True))
    return {child for child in children if system.is_running(child)}


@pytest.mark.parametrize("is_persistent", [False, True])
def test_loader_processes_are_like_pytorchs_and_stay(cluster, count, tmp_path, is_persistent):
    data, epochs = dataset_fixtures.Witness(tmp_path), []
    options = {"worker_init_fn": dataset_fixtures.count_initialization, "num_workers": 2}
    batches = loader(data, 2, persistent_workers=is_persistent, **options)
    for number in range(3):
        data.offset = 0 if is_persistent else number
        count(batches, data.offset)
        epochs.append(take_notes(tmp_path, "sample", cluster.workers()))
    inits = [note["pid"] for note in take_notes(tmp_path, "init", cluster.workers())]
    assert (len(set(inits)) == len(inits)) == is_persistent
    notes = [note for notes in epochs for note in notes]
    facts = ("num_workers", "threads", "initialized", "is_own", "is_seeded")
    assert {tuple(map(note.get, facts)) for note in notes} == {(2, 1, 1, True, True)}
    processes = {(note["parent"], note["id"], note["pid"]) for note in notes}
    assert len(processes) == len({process[:2] for process in processes}) >= 2
    assert {id for _, id, _ in processes} == {0, 1}
    drawn = [number for note in notes for number in note["drawn"]]
    assert len(set(drawn)) == len(drawn)
    lives = {(n["pid"], 0 if is_persistent else i) for i, notes in enumerate(epochs) for n in notes}
    assert len({note["seed"] for note in notes}) == len(lives)


@pytest.mark.parametrize("num_workers", [2, 0])
def test_a_data_set_may_rewind_the_global_generators(count, tmp_path, num_workers):
    count(loader(dataset_fixtures.Rewinding(tmp_path), 2, num_workers=num_workers))


def assert_streams(notes, seeds, generators):
    """Equal seeds give equal numbers, and no number is ever drawn in another place."""
    assert notes
    kinds, places = list(map(dataset_fixtures.kind_of, generators)), defaultdict(set)
    for row, note in enumerate(notes):
        assert note["kinds"] == kinds
        assert len(set(zip(seeds, note["drawn"], strict=True))) == len(set(seeds))
        for seed, number in zip(seeds, note["drawn"], strict=True):
            places[number].add((row, seed))
    assert all(len(found) == 1 for found in places.values())


def test_generators_that_were_equal_stay_equal(cluster, count, tmp_path):
    seeds = [(name, i + offset) for i, name in enumerate(GENERATORS) for offset in (7, 7, 100)]
    generators = [GENERATORS[name](seed) for name, seed in seeds]
    batches = loader(dataset_fixtures.Drawing(tmp_path, generators), 2)
    for _ in range(2):
        count(batches)
    assert_streams(take_notes(tmp_path, "drawn", cluster.workers()), seeds, generators)


def test_generators_stay_equal_across_collate_fn_model_and_loss(cluster, spread, caplog):
    first, second, third = (np.random.RandomState(7) for _ in range(3))

    class Model(training_fixtures.Viewing):
        def forward(self, x):
            drawn = second.rand()  # Before the `view` that makes a copy repeat its first step.
            return super().forward(x), drawn

    def collate(samples):
        return torch.utils.data.default_collate(samples)[0], first.rand()

    def loss_fn(output, target):
        return output[0].sum() * 0 + (len({output[1], target, third.rand()}) - 1)

    model = Model()
    for _ in range(2):
        assert ap.train_epoch(model, loader(collate_fn=collate), loss_fn, sgd(model), cluster) == 0
    assert spread and not caplog.text


def test_a_reference_to_a_global_generator_stays_one(count, tmp_path):
    class Data(dataset_fixtures.Base):
        def __init__(self):
            super().__init__(tmp_path)
            self.rand, self.generator = np.random.rand, torch.default_generator

        def value(self, index):
            np.random.seed(index)
            is_global = self.rand() == np.random.RandomState(index).rand()
            return index + (not is_global) + (self.generator is not torch.default_generator)

    count(loader(Data(), 2))


@pytest.mark.parametrize("has_looked", [False, True], ids=["unused", "looked at"])
@pytest.mark.parametrize("library", ["h5py", "lmdb"])
def test_a_data_set_may_open_its_file_on_first_use(count, tmp_path, library, has_looked):
    pytest.importorskip(library)
    (dataset_fixtures.write_hdf5 if library == "h5py" else dataset_fixtures.write_lmdb)(tmp_path)
    data = (dataset_fixtures.Hdf5 if library == "h5py" else dataset_fixtures.Lmdb)(tmp_path)
    if has_looked:
        assert data[3] == (3, 3)
    for data.offset in range(3):
        count(loader(data, 2), data.offset)
    assert data[3] == (3, 5)


@pytest.mark.parametrize("library", ["h5py", "lmdb"])
def test_loader_processes_may_open_a_file_in_each_epoch(count, tmp_path, library):
    pytest.importorskip(library)
    is_hdf5 = library == "h5py"
    (dataset_fixtures.write_hdf5 if is_hdf5 else dataset_fixtures.write_lmdb)(tmp_path)
    init = dataset_fixtures.init_hdf5 if is_hdf5 else dataset_fixtures.init_lmdb
    lazy = (dataset_fixtures.Hdf5 if is_hdf5 else dataset_fixtures.Lmdb)(tmp_path)
    for data, init_fn in ((dataset_fixtures.OpenedByInit(tmp_path), init), (lazy, None)):
        for data.offset in range(2):
            count(loader(data, 2, num_workers=2, worker_init_fn=init_fn), data.offset)


def test_the_master_too_calls_worker_init_fn_when_it_finishes_an_epoch(
    cluster, spread, caplog, tmp_path
):
    master = os.getpid()

    def loss_fn(output, target):
        assert os.getpid() == master
        return mean_target(output, target)

    data = dataset_fixtures.Mixture(
        tmp_path, [], dataset_fixtures.Base(tmp_path), False, None, needs_init=1
    )
    batches = loader(data, 2, num_workers=1, worker_init_fn=dataset_fixtures.count_initialization)
    model = training_fixtures.Counter()
    loss = ap.train_epoch(model, batches, loss_fn, sgd(model), cluster)
    training_fixtures.assert_saw_once(model, loss, range(120))
    assert "this computer finishes the epoch" in caplog.text


@pytest.mark.parametrize("lazy", dataset_fixtures.LAZY[1:])
def test_only_what_loading_opens_is_left_behind(count, tmp_path, lazy):
    data = lazy(tmp_path)
    assert data[3] == (3, 3)
    count(loader(data, 2))
    data = lazy(tmp_path)
    data.lock = threading.Lock()
    with pytest.raises(ap.Error, match=r"The data set cannot be pickled.*lock"):
        count(loader(data, 2))


def test_a_handle_out_of_reach_leaves_the_workers_the_earlier_data_set(count, tmp_path, caplog):
    class Data(dataset_fixtures.Base):
        connection = None

        @functools.cached_property
        def factor(self):
            return 1

        def value(self, index):
            Data.connection = Data.connection or dataset_fixtures.connect()
            return dataset_fixtures.ask(Data.connection, index) * self.factor

    batches = loader(Data(tmp_path), 2)
    for _ in range(3):
        count(batches)
    (warning,) = caplog.messages
    assert "will not see your changes" in warning and "sqlite3.Connection" in warning


def test_what_a_data_set_writes_to_its_arrays_lasts_no_longer_than_the_rest(count, tmp_path):
    class Data(dataset_fixtures.Base):
        def value(self, index):
            if not self.is_halved[index]:
                self.table[index] /= 2
                self.is_halved[index] = True
            return int(self.table[index, 0])

    data = Data(tmp_path)
    data.table, data.is_halved = 2 * table_of(120), np.zeros(120, bool)
    for _ in range(3):
        count(loader(data, 2, shuffle=False))


@pytest.mark.parametrize("writer", ["step", "collate_fn"])
def test_what_is_written_to_a_batch_of_a_tensor_data_set_is_gone_in_the_next_epoch(
    cluster, spread, writer
):
    master, table = os.getpid(), torch.from_numpy(table_of(600))

    def spoil(*tensors):
        for tensor in tensors if os.getpid() != master else ():
            tensor.zero_()

    def collate(samples):
        batch = default_collate(samples)
        spoil(*(row for _, row in samples))
        return batch

    def loss_fn(output, rows):
        loss = mean_target(output, rows)
        spoil(rows)
        return loss

    model, options = (
        training_fixtures.Counter(),
        {"collate_fn": collate} if writer != "step" else {},
    )
    batches = loader(TensorDataset(torch.arange(600), table), **options)
    for _ in range(4):
        spread.clear()
        loss = ap.train_epoch(model, batches, loss_fn, sgd(model), cluster)
        assert spread and loss == pytest.approx(table.mean().item(), abs=1e-9)


@pytest.fixture
def trickle(monkeypatch):
    """Blocks of data are small, and go one at a time."""
    monkeypatch.setattr(data_payload, "_BLOCK_BYTES", 32 << 10)
    monkeypatch.setattr(round_builder, "_DATA_BYTES", 1)


def table_of(count):
    """Its first column numbers its rows, and no other test has sent it."""
    table = np.random.default_rng().random((count, 300))
    table[:, 0] = range(count)
    return table


@pytest.mark.parametrize("num_workers", [0, 2])
def test_data_sets_with_any_state_give_their_samples(
    cluster, count, trickle, tmp_path, num_workers
):
    @settings(max_examples=max(settings().max_examples // 10, 1))
    @given(
        seeds=st.lists(st.tuples(st.sampled_from(list(GENERATORS)), st.booleans()), max_size=4),
        lazy=st.sampled_from(dataset_fixtures.LAZY),
        flags=st.fixed_dictionaries(
            dict.fromkeys(["rewind", "table", "init", "look", "persistent"], st.booleans())
        ),
    )
    def check(seeds, lazy, flags):
        seeds = [(name, 2 * list(GENERATORS).index(name) + is_odd) for name, is_odd in seeds] * 2
        generators = [GENERATORS[name](seed) for name, seed in seeds]
        table = table_of(120) if flags["table"] else None
        needs_init = int(flags["init"] and num_workers > 0)
        data = dataset_fixtures.Mixture(
            tmp_path, generators, lazy(tmp_path), flags["rewind"], table, needs_init
        )
        is_persistent = flags["persistent"] and num_workers > 0
        batches = loader(
            data,
            2,
            num_workers=num_workers,
            persistent_workers=is_persistent,
            worker_init_fn=dataset_fixtures.count_initialization if flags["init"] else None,
        )
        take_notes(tmp_path, "drawn")
        for number in range(2):
            if flags["look"] and (num_workers == 0 or FORKS):
                data[number]
            data.offset = 0 if is_persistent else number
            count(batches, data.offset)
        assert_streams(take_notes(tmp_path, "drawn", cluster.workers()), seeds, generators)

    check()


def test_loader_processes_start_on_a_part_of_a_table_and_read_no_hole(
    model, cluster, spread, trickle, monkeypatch
):
    blocks, sent = round_builder.RoundBuilder._next_blocks, []

    def withhold_half(builder, replica):
        found = blocks(builder, replica) if len(sent) < 22 or spread else {}
        sent.extend(found)
        return found

    def mean_of(data):
        return ap.train_epoch(
            model, loader(data, 4, num_workers=2), mean_target, sgd(model), cluster
        )

    table = table_of(600)
    assert mean_of(training_fixtures.Neighbours(table)) == pytest.approx(
        (table[:, 0] + table[:, -1]).mean()
    )
    spread.clear()
    monkeypatch.setattr(round_builder.RoundBuilder, "_next_blocks", withhold_half)
    table = torch.from_numpy(table_of(600))
    assert mean_of(TensorDataset(torch.arange(600), table)) == pytest.approx(table.mean().item())
    assert spread


FAULTS = {
    "exited with code 7": (dataset_fixtures.die, {}),
    "stopped by a signal": (dataset_fixtures.stop, {}),
    "used no CPU": (dataset_fixtures.deadlock, {"patience": (2, 1e3)}),
    "without finishing a sample": (dataset_fixtures.spin, {"patience": (1e3, 2)}),
    "timeout of 3 s": (dataset_fixtures.deadlock, {"timeout": 3}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_loader_process_that_dies_or_hangs_is_named_and_replaced(
    cluster, count, caplog, monkeypatch, tmp_path, cause
):
    fault, options = FAULTS[cause]
    if fault is dataset_fixtures.stop and os.name == "nt":
        pytest.skip("no SIGSTOP")
    if "timeout" in options and not FORKS:
        pytest.skip("the master's own loader would take longer to start")
    if "patience" in options:
        monkeypatch.setattr(data_payload, "PATIENCE", data_payload.Patience(*options["patience"]))
    data = dataset_fixtures.Faulty(tmp_path, workers := cluster.workers(), fault)
    count(loader(data, 2, shuffle=False, num_workers=2, timeout=options.get("timeout", 0)))
    (note,) = take_notes(tmp_path, "fault")
    (worker,) = (worker for worker in workers if worker.pid == note["parent"])
    (warning,) = (line for line in caplog.messages if f"(pid {note['pid']})" in line)
    assert f"on {worker.name}, loader process" in warning and cause in warning
    assert not psutil.pid_exists(note["pid"])


def test_an_error_in_a_loader_process_is_named(model, cluster, spread, caplog, tmp_path):
    data = dataset_fixtures.Faulty(tmp_path, cluster.workers(), dataset_fixtures.complain)
    model.seen.zero_()
    batches = loader(data, 2, shuffle=False, num_workers=2)
    loss = ap.train_epoch(model, batches, mean_target, sgd(model), cluster)
    training_fixtures.assert_saw_once(model, loss, range(120))
    assert "left out: KeyError: 'no such label' (in loader process" in caplog.text


def test_no_loader_process_outlives_its_replica_its_master_or_its_worker(
    cluster, master, spread, tmp_path
):
    def start(cluster, model):
        before = loader_processes(cluster)
        batches = loader(dataset_fixtures.Base(tmp_path), 2, num_workers=1)
        ap.train_epoch(model, batches, mean_target, sgd(model), cluster)
        started = loader_processes(cluster) - before
        assert started
        return started

    def assert_end(processes):
        wait_until(lambda: gc.collect() is None or not any(map(system.is_running, processes)))

    assert_end(start(cluster, training_fixtures.Counter()))
    processes = start(master, kept := training_fixtures.Counter())
    worker = cluster.workers()[0]
    orphans = psutil.Process(worker.pid).children(True)
    for orphan in orphans:
        orphan.suspend()  # So it cannot notice anything by itself.
    kill(worker.pid)
    assert orphans
    assert_end(orphans)
    assert any(map(system.is_running, processes))
    master.shutdown()
    assert_end(processes)
    assert replication_of(kept)


def test_a_data_set_made_for_each_epoch_does_not_pile_up(cluster, spread):
    model, cache = training_fixtures.Counter(), Path(cluster._queue.workers[0].host_cache, "data-1")
    for _ in range(6):
        table = torch.from_numpy(table_of(200))
        data = TensorDataset(torch.arange(200), table)
        data.notes = np.random.default_rng().bytes(table.nbytes)  # It travels in the pickle.
        ap.train_epoch(model, loader(data, 2), mean_target, sgd(model), cluster)
    assert spread
    sizes = [path.stat().st_size for path in cache.iterdir() if not path.suffix]
    assert table.nbytes < sum(sizes) < 3 * 2 * table.nbytes
