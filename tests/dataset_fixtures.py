"""Data sets with state, for the tests of loaders. They travel as this module's source."""

import functools
import json
import os
import random
import signal
import sqlite3
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, get_worker_info

from training_fixtures import is_first


class Base(Dataset):
    """Sample i is (i, i), unless `value` says otherwise."""

    def __init__(self, folder, count=120):
        self.folder, self.count = Path(folder), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index, self.value(index)

    def value(self, index):
        return index

    def note(self, kind, **facts):
        facts |= {"pid": os.getpid(), "parent": worker_above()}
        with Path(self.folder, f"{os.getpid()}.{kind}").open("a") as file:
            print(json.dumps(facts), file=file)


@functools.cache
def _parent_of(pid):
    """On Windows, a virtual environment's launcher stands between a process and its parent."""
    parent = psutil.Process(pid).parent()
    is_launcher = os.name == "nt" and sys.prefix != sys.base_prefix
    return parent.ppid() if is_launcher else parent.pid


def worker_above():
    """Returns the id of the process that started this one. For a loader, that is its worker."""
    return _parent_of(os.getpid())


def take_notes(folder, kind, workers=None):
    """Returns and removes the notes: all, or those of these workers and their loader processes."""
    notes = []
    for path in Path(folder).glob(f"*.{kind}"):
        notes += map(json.loads, path.read_text().splitlines())
        path.unlink()
    pids = {worker.pid for worker in workers or ()}
    return [note for note in notes if not workers or pids & {note["pid"], note["parent"]}]


class Witness(Base):
    """Notes what a loader process is like."""

    offset, initialized = 0, 0

    def value(self, index):
        info = get_worker_info()
        self.note(
            "sample",
            id=info.id,
            num_workers=info.num_workers,
            seed=info.seed,
            is_seeded=torch.initial_seed() == info.seed,
            is_own=info.dataset is self,
            threads=torch.get_num_threads(),
            initialized=self.initialized,
            drawn=[random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()],
        )
        return index + self.offset


def count_initialization(worker_id):
    dataset = get_worker_info().dataset
    dataset.initialized += 1
    dataset.note("init", id=worker_id)


class Faulty(Base):
    """Meets its fault at one sample, in the first `times` loader processes of workers to try."""

    def __init__(self, folder, workers, fault, times=1):
        super().__init__(folder)
        self.workers, self.fault, self.times = [worker.pid for worker in workers], fault, times

    def value(self, index):
        is_due = index == 100 and worker_above() in self.workers
        if is_due and any(is_first(self.folder, f"fault{i}") for i in range(self.times)):
            self.note("fault")
            self.fault()
        return index


def die():
    os._exit(7)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def deadlock():
    threading.Event().wait()


def spin():
    while True:
        pass


def complain():
    raise KeyError("no such label")


class Subclassed(random.Random):
    """A generator with an attribute and a constructor of its own."""

    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale = scale

    def random(self):
        return super().random() * self.scale


class Congruential(random.Random):
    """A generator with an algorithm of its own."""

    def seed(self, value):
        self.value = value

    def random(self):
        self.value = (self.value * 6364136223846793005 + 1442695040888963407) % 2**64
        return self.value / 2**64

    def getstate(self):
        return self.value

    def setstate(self, value):
        self.value = value

    def __reduce__(self):
        return type(self), (self.value,)


class OwnState(np.random.RandomState):
    pass


class OwnGenerator(np.random.Generator):
    pass


class OwnBits(np.random.PCG64):
    pass


class OwnTorch(torch.Generator):
    pass


GENERATORS = {
    "Random": random.Random,
    "Random's subclass": lambda seed: Subclassed(seed, 0.5),
    "own algorithm": Congruential,
    "RandomState": np.random.RandomState,
    "RandomState of PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "RandomState's subclass": OwnState,
    "Generator": np.random.default_rng,
    "Generator of Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "Generator's subclass": lambda seed: OwnGenerator(np.random.SFC64(seed)),
    "MT19937": np.random.MT19937,
    "PCG64's subclass": OwnBits,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "torch's subclass": lambda seed: OwnTorch().manual_seed(seed),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    if isinstance(generator, np.random.BitGenerator):
        return np.random.Generator(generator).random()
    return generator.random()


def kind_of(generator):
    bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", None))
    return f"{type(generator).__name__} {type(bits).__name__}"


class Drawing(Base):
    """Notes a number from each of its generators for every sample."""

    def __init__(self, folder, generators):
        super().__init__(folder)
        self.generators = generators

    def value(self, index):
        drawn, kinds = list(map(draw, self.generators)), list(map(kind_of, self.generators))
        self.note("drawn", drawn=drawn, kinds=kinds)
        return index


class Rewinding(Base):
    """Gives an image and its mask the same transform, in the way that many tutorials do."""

    def value(self, index):
        return index + 1000 * (not rewinds())


def rewinds():
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def transform():
        time.sleep(0.001)
        return random.random(), np.random.rand(), torch.rand(()).item()

    image = transform()
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return image == transform()


# Data sets that open a file on first use. In each file, number i is stored under i.


def write_hdf5(folder):
    import h5py

    with h5py.File(Path(folder, "numbers.h5"), "w") as file:
        file["numbers"] = np.arange(120)


def open_hdf5(folder):
    import h5py

    return h5py.File(Path(folder, "numbers.h5"), "r")


def write_lmdb(folder):
    import lmdb

    with lmdb.open(str(folder / "lmdb")) as database, database.begin(write=True) as transaction:
        for number in range(120):
            transaction.put(bytes([number]), bytes([number]))


def open_lmdb(folder):
    import lmdb

    return lmdb.open(str(folder / "lmdb"), readonly=True, lock=False)


class Hdf5(Base):
    def __init__(self, folder):
        super().__init__(folder)
        self.file, self.offset = None, 0

    def value(self, index):
        if self.file is None:
            self.file = open_hdf5(self.folder)
        return int(self.file["numbers"][index]) + self.offset


class Lmdb(Base):
    offset = 0

    def open(self):
        self.database = open_lmdb(self.folder)
        self.transaction = self.database.begin()

    def value(self, index):
        if not hasattr(self, "transaction"):
            self.open()
        return self.transaction.get(bytes([index]))[0] + self.offset


class OpenedByInit(Base):
    """Gets its file from a `worker_init_fn`."""

    offset, read = 0, None

    def value(self, index):
        return self.read(index) + self.offset


def init_hdf5(worker_id):
    dataset = get_worker_info().dataset
    numbers = open_hdf5(dataset.folder)["numbers"]
    dataset.read = lambda index: int(numbers[index])


def init_lmdb(worker_id):
    global _database
    dataset = get_worker_info().dataset
    _database = open_lmdb(dataset.folder)
    dataset.read = lambda index: _database.begin().get(bytes([index]))[0]


def connect():
    """Returns something that cannot be pickled, and that needs no file."""
    return sqlite3.connect(":memory:", check_same_thread=False)


def ask(connection, number):
    return connection.execute("select ?", [number]).fetchone()[0]


class Flagged(Base):
    """Knows by a flag whether its connection is open."""

    def __init__(self, folder):
        super().__init__(folder)
        self.connection, self.is_open = None, False

    def value(self, index):
        if not self.is_open:
            self.connection, self.is_open = connect(), True
        return ask(self.connection, index)


class Sharded(Base):
    """Opens another connection for each shard."""

    def __init__(self, folder):
        super().__init__(folder)
        self.connection = self.shard = None

    def value(self, index):
        if self.shard != index // 100:
            self.connection = connect()
            self.shard = index // 100
        return ask(self.connection, index)


class Cached(Base):
    @functools.cached_property
    def connection(self):
        return connect()

    def value(self, index):
        return ask(self.connection, index)


class ByProcess(Base):
    """Keeps a connection for each process, in a dict."""

    def __init__(self, folder):
        super().__init__(folder)
        self.connections = {}

    def value(self, index):
        if os.getpid() not in self.connections:
            self.connections[os.getpid()] = connect()
        return ask(self.connections[os.getpid()], index)


class Reader:
    connection = None

    def __init__(self, owner):
        self.owner = owner

    def read(self, index):
        self.connection = self.connection or connect()
        return ask(self.connection, index)


class Delegating(Base):
    """Leaves its connections to helpers, which refer back to it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.readers, self.cache = {"even": Reader(self), "odd": Reader(self)}, {}

    def value(self, index):
        if index not in self.cache:
            self.cache[index] = self.readers["odd" if index % 2 else "even"].read(index)
        return self.cache[index]


class GuardedByItsCaller(Flagged):
    def open(self):
        self.connection = connect()

    def value(self, index):
        if not self.is_open:
            self.open()
            self.is_open = True
        return ask(self.connection, index)


class Listed(Base):
    """Keeps its connections in a list, and in a dict beside a setting."""

    def __init__(self, folder):
        super().__init__(folder)
        self.connections, self.settings = [None] * 2, {"step": 1}

    def value(self, index):
        settings = self.settings
        if "spare" not in settings:
            settings["spare"] = connect()
        if self.connections[index % 2] is None:
            self.connections[index % 2] = connect()
        return ask(self.connections[index % 2], index) * ask(settings["spare"], settings["step"])


class Configured(Base):
    """Its setting is assigned beside its handle, and must stay the user's."""

    def __init__(self, folder):
        super().__init__(folder)
        self.connection, self.error = None, 1000

    def use(self, error):
        self.connection, self.error = connect(), error
        return self

    def value(self, index):
        if self.connection is None:
            self.use(self.error)
        return ask(self.connection, index) + (1000 if self.error else 0)


def configured(folder):
    return Configured(folder).use(0)


LAZY = [
    Base,
    Flagged,
    Sharded,
    Cached,
    ByProcess,
    Delegating,
    GuardedByItsCaller,
    Listed,
    configured,
]


class Mixture(Drawing):
    """Has every kind of state at once."""

    def __init__(self, folder, generators, lazy, does_rewind, table, needs_init):
        super().__init__(folder, generators)
        self.lazy, self.does_rewind, self.table = lazy, does_rewind, table
        self.initialized, self.needs_init, self.offset = 0, needs_init, 0

    def value(self, index):
        super().value(index)
        is_right = (not self.does_rewind or rewinds()) and self.initialized == self.needs_init
        row = 0 if self.table is None else int(self.table[index, 0]) - index
        return self.lazy[index][1] + self.offset + row + 1000 * (not is_right)
