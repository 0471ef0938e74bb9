"""What train_epoch does with a loader, and how its data travels."""

import json
import sys
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import add_package as ap
import training_fixtures
from add_package.replication import data_payload, pickle_pieces
from add_package.storage.disk_cache import DiskCache
from add_package.training.coordinator import round_builder
from add_package.wire import pickling
from center_fixture import needs_root, needs_sshd
from eager_policy import replication_of
from emulated_hosts import EmulatedHosts
from support import wait_until
from training_fixtures import Counter, Numbers, loader, mean_target, sgd


def count(batches, cluster):
    model = Counter()
    return model, ap.train_epoch(model, batches, mean_target, sgd(model), cluster)


def doubled(samples):
    numbers = torch.tensor([number for number, _ in samples]) * 2
    return numbers, numbers


LOADERS = {
    "shuffled": (lambda: loader(Numbers(401)), range(401)),
    "drop_last": (lambda: loader(Numbers(407), shuffle=False, drop_last=True), range(400)),
    "sampler": (
        lambda: DataLoader(Numbers(), 4, sampler=SubsetRandomSampler([*range(99), 7, 7])),
        [*range(99), 7, 7],
    ),
    "sampler of no length": (
        lambda: DataLoader(Numbers(), 4, sampler=iter(range(300))),
        range(300),
    ),
    "batch_sampler": (
        lambda: DataLoader(Numbers(), batch_sampler=[list(range(i)) for i in range(1, 30)]),
        [number for i in range(1, 30) for number in range(i)],
    ),
    "collate_fn": (lambda: loader(Numbers(), collate_fn=doubled), range(0, 800, 2)),
    "num_workers": (lambda: loader(Numbers(), num_workers=1), range(400)),
    "no batching": (
        lambda: DataLoader([(pair, pair) for pair in torch.arange(80).split(2)], batch_size=None),
        range(80),
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_sample_of_the_loader_counts_once(cluster, spread, caplog, name):
    make, expected = LOADERS[name]
    model, loss = count(make(), cluster)
    training_fixtures.assert_saw_once(model, loss, expected)
    assert sum(batches for _, batches in spread) > 20 and "left out" not in caplog.text


def test_no_two_replicas_or_epochs_draw_the_same_numbers(cluster, spread, tmp_path):
    model, batches = Counter(), loader(training_fixtures.Drawing(tmp_path), 2)
    for _ in range(2):
        ap.train_epoch(model, batches, mean_target, sgd(model), cluster)
    files = list(tmp_path.glob("*.drawn"))
    drawn = np.concatenate([np.loadtxt(file, ndmin=2) for file in files])
    assert len(files) == 2 and len(drawn) > 380
    assert [len(set(column)) for column in drawn.T] == [len(drawn)] * 6


@pytest.fixture
def sent(monkeypatch):
    """The blocks of data that travel, which are small and go one at a time."""
    numbers, block = [], data_payload.DataPayload.block

    def note(data, number, **options):
        numbers.append(number)
        return block(data, number, **options)

    monkeypatch.setattr(data_payload.DataPayload, "block", note)
    monkeypatch.setattr(data_payload, "_BLOCK_BYTES", 32 << 10)
    monkeypatch.setattr(round_builder, "_DATA_BYTES", 1)
    return numbers


def wide(count=600):
    """Its targets are a table that no other test has sent."""
    noise = np.random.default_rng().random((count, 200))
    return TensorDataset(torch.arange(count), torch.from_numpy(noise))


def test_data_travels_once_per_host_and_run_and_again_when_it_changes(
    cluster, master, spread, sent
):
    data = wide()

    def train(cluster, model=None):
        model = model or Counter()
        loss = ap.train_epoch(model, loader(data, 4), mean_target, sgd(model), cluster)
        assert loss == pytest.approx(data.tensors[1].mean().item())
        return all(replica.has_all_data for replica in replication_of(model).group)

    wait_until(partial(train, cluster, Counter()))
    spread.clear()
    train(master)
    assert spread and sorted(sent) == list(range(30))
    data.tensors[1][5, 5] += 1000
    train(master)
    assert len(sent) > 30


def test_a_worker_starts_on_what_has_arrived(cluster, spread, sent, monkeypatch):
    block = round_builder.RoundBuilder._next_blocks

    def withhold_half(builder, replica):
        return block(builder, replica) if len(sent) < 15 or spread else {}

    monkeypatch.setattr(round_builder.RoundBuilder, "_next_blocks", withhold_half)
    data = wide()
    model, loss = count(loader(Subset(data, range(599, 99, -1)), 4), cluster)
    assert spread and model.seen == 500
    assert loss == pytest.approx(data.tensors[1][100:].mean().item())


def test_a_master_without_a_worker_trains_while_the_data_travels(cluster, spread, sent, pin_plan):
    pin_plan(is_remote=True)
    data = wide(3000)
    model, loss = count(loader(data, 4), cluster)
    assert model.seen == 3000 and loss == pytest.approx(data.tensors[1].mean().item())
    assert sent and sum(batches for _, batches in spread) < 750 - 3


def test_no_sample_is_made_of_rows_that_have_not_arrived(cluster, spread, sent, caplog):
    table = wide().tensors[1].numpy()
    model, loss = count(loader(training_fixtures.Neighbours(table), 4), cluster)
    assert model.seen == 600 and "left out" not in caplog.text
    assert spread and loss == pytest.approx(table[:, 0].mean() + table[:, -1].mean())


def test_a_data_set_never_sees_a_stand_in_for_its_table(cluster, spread, sent):
    table = wide().tensors[1].numpy()
    assert count(loader(training_fixtures.Branching(table), 4), cluster)[1] == pytest.approx(
        table.mean()
    )
    assert spread


@pytest.mark.parametrize("threads", [0, 2])
def test_a_data_set_may_keep_a_file_open(cluster, spread, tmp_path, threads):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    batches = loader(training_fixtures.Seeking(tmp_path / "bytes"), 2, num_workers=threads)
    training_fixtures.assert_saw_once(*count(batches, cluster), range(200))
    assert spread


def test_a_mapped_file_travels_as_its_name(cluster, spread, sent, tmp_path):
    np.save(tmp_path / "table.npy", table := wide().tensors[1].numpy())
    data = training_fixtures.Neighbours(np.load(tmp_path / "table.npy", mmap_mode="r"))
    assert count(loader(data, 4), cluster)[1] == pytest.approx((table[:, 0] + table[:, -1]).mean())
    assert spread and sent == []


def test_a_damaged_file_in_the_disk_cache_is_fetched_again(tmp_path):
    pieces, blobs = pickle_pieces.cut(pickling.dumps(value := np.arange(50_000)))
    cache, fetched = DiskCache(tmp_path), []

    def fetch(refs):
        fetched.extend(refs)
        return {blob.ref: blob.join() for blob in blobs}

    for is_damaged, fetches in ((False, 1), (False, 1), (True, 2)):
        if is_damaged:
            next(tmp_path.glob(f"*/{blobs[0].ref.digest.hex()}")).write_bytes(b"?")
        assert np.array_equal(pickling.loads(cache.assemble(pieces, fetch)), value)
        assert len(fetched) == fetches


OVER_A_SLOW_LINK = """
import json, sys, torch, add_package as ap, training_fixtures
from add_package.training.coordinator.training_policy import decided_by
from eager_policy import EagerPolicy, replication_of
torch.manual_seed(0)
model, data = training_fixtures.cnn(16), training_fixtures.patterns(2048, 16)
optimizer = training_fixtures.sgd(model, 0.005)
for number in range(500):
    loss_fn = torch.nn.functional.cross_entropy
    with decided_by(EagerPolicy()):
        ap.train_epoch(model, training_fixtures.loader(data), loss_fn, optimizer)
    replicas = replication_of(model).group
    if number > 2 and sum(r.is_measured and r.has_all_data for r in replicas) == 3:
        break
else:
    sys.exit("Some host never trained.")
print(training_fixtures.accuracy(model, data))
"""


@needs_root
@needs_sshd
def test_hosts_train_over_a_slow_link_and_keep_their_data_for_the_next_cluster(pytestconfig):
    def cached_files(hosts):
        return {
            f: f.stat().st_ino for sshd in hosts.sshds[1:] for f in sshd.home.glob(".*/data-1/*-*")
        }

    with EmulatedHosts("20mbit") as hosts:
        hosts.env["PYTHONPATH"] = str(pytestconfig.rootpath / "tests")
        listings = []
        for _ in range(2):
            hosts.up("--workers-per-host=1")
            assert json.loads(hosts.output(0, sys.executable, "-c", OVER_A_SLOW_LINK)) > 0.9
            hosts.down()
            listings.append(cached_files(hosts))
    assert len(listings[0]) == 2 * 8 and listings[1] == listings[0]


def test_a_block_is_compressed_once_for_all_hosts_while_there_is_room(monkeypatch):
    monkeypatch.setattr(data_payload, "_KEPT_BLOCK_BYTES", 1)
    payload = data_payload.DataPayload(DataLoader(TensorDataset(torch.ones(2048, 64))), None)
    kept, other = (payload.block(number, compress=True) for number in (0, 1))
    assert payload.block(0, compress=True) is kept and payload.block(1, compress=True) is not other
    whole = payload.block(0, compress=False)
    assert len(kept) < len(whole) / 10 and zlib.decompress(kept) == zlib.decompress(whole)
