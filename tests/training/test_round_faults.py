"""Each fault is shown to have fired, and each sample still counts once."""

import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import add_package as ap
import task_fixtures
import training_fixtures
from eager_policy import on_each_round, replication_of
from folder_fixtures import write_pictures
from support import wait_for_workers, wait_until
from training_fixtures import Counter, Numbers, accuracy, cnn, is_first, loader, mean_target, sgd


def count(cluster, event, samples=400):
    model = Counter()
    loss = ap.train_epoch(
        model, loader(Numbers(samples, event), 4, shuffle=False), mean_target, sgd(model), cluster
    )
    training_fixtures.assert_saw_once(model, loss, range(samples))


@pytest.fixture
def after_batches(spread):
    """`after_batches(count, action)` acts once, on the master's own thread. The list that it
    returns is empty from then on."""
    pending = []

    def act_if_due(*merged_round):
        if pending and sum(batches for _, batches in spread) >= pending[0][0]:
            pending.pop()[1]()

    with on_each_round(act_if_due):
        yield lambda count, action: pending.append((count, action)) or pending


def test_a_killed_workers_samples_go_to_the_others(cluster, spread, tmp_path):
    def die_once(index):
        if index == 202 and is_first(tmp_path, "died"):
            os._exit(1)

    count(cluster, die_once)
    assert (tmp_path / "died").exists()


def test_a_worker_that_joins_catches_up(cluster, spread, policy):
    late, model, losses = cluster.workers()[0], cnn(), []
    policy.min_replicas = 1
    policy.can_keep_up = lambda worker, *figures: worker.id != late.id or len(spread) > 40
    optimizer = sgd(model)
    with on_each_round(lambda worker, _, loss: losses.extend([loss] * (worker == late.name))):
        wait_until(
            lambda: ap.train_epoch(model, loader(), F.cross_entropy, optimizer, cluster) and losses
        )
    assert losses[0] < 0.7  # An untrained copy would have 1.4.


@pytest.mark.parametrize("is_measured", [False, True], ids=["a bad guess", "one stalled round"])
def test_a_replica_that_seems_too_slow_for_any_share_is_tried_again(cluster, spread, is_measured):
    optimizer, batches = sgd(model := cnn()), loader(training_fixtures.patterns(128))

    def rounds_of_an_epoch():
        spread.clear()
        ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster)
        return [batches for worker, batches in spread if worker == idler.worker.name]

    ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster)
    idler = max(replication_of(model).group, key=lambda replica: replica.batch_seconds)
    idler.batch_seconds, idler.is_measured = 0.3, is_measured
    wait_until(lambda: sum(rounds_of_an_epoch()) > 1)
    assert idler.batch_seconds < 0.3


@pytest.mark.skipif(os.name == "nt", reason="no SIGSTOP")
def test_a_closed_lid_is_not_waited_for(cluster, spread, policy, tmp_path):
    meet = training_fixtures.waiting_for(2, tmp_path)

    def fall_asleep_once(index):
        meet(index)
        if index >= 380 and is_first(tmp_path, "slept"):
            task_fixtures.note(tmp_path, "sleeper")
            os.kill(os.getpid(), signal.SIGSTOP)

    def start_the_clock():
        wait_until((tmp_path / "slept").exists)
        policy.grace_seconds = 0.5

    threading.Thread(target=start_the_clock).start()
    try:
        count(cluster, fall_asleep_once)
    finally:
        for pid in task_fixtures.runs(tmp_path, "sleeper"):
            if psutil.pid_exists(pid):
                psutil.Process(pid).resume()
    assert (tmp_path / "slept").exists()


def test_a_redis_that_restarts_or_stays_away_loses_no_sample(
    own_redis, spread, after_batches, monkeypatch, caplog
):
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "2")
    with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
        wait_for_workers(cluster, 2)
        pending = after_batches(9, lambda: (own_redis.stop(), own_redis.start()))
        count(cluster, None)
        assert not pending
        wait_for_workers(cluster, 2)
        spread.clear()
        pending = after_batches(9, own_redis.stop)
        count(cluster, None)
        assert not pending and "This computer does the rest" in caplog.text
        own_redis.start()


def test_a_host_that_lacks_the_files_is_named_and_left_out(cluster, spread, caplog, tmp_path):
    count(cluster, lambda index: Path(tmp_path, "cat.png").read_bytes())
    host = cluster.workers()[0].host
    assert spread == [] and caplog.text.count(f"{host} is left out: it lacks a file") == 1
    assert "cat.png" in caplog.text


def test_the_warning_names_the_file_that_a_worker_cannot_decode(cluster, spread, caplog, tmp_path):
    (picture,) = write_pictures(tmp_path, 1)
    picture.write_bytes(picture.read_bytes()[:100])

    def decode(index):
        path = picture
        Image.open(path).load()

    count(cluster, decode)
    assert spread == [] and f"(while loading {picture})" in caplog.text


def test_a_worker_that_fails_is_named_and_the_others_go_on(cluster, spread, caplog, tmp_path):
    (weak, strong), meet = cluster.workers(), training_fixtures.waiting_for(2, tmp_path)
    pid = weak.pid

    def fail(index):
        meet(index)
        if os.getpid() == pid:
            raise MemoryError("no room")

    count(cluster, fail)
    assert f"{weak.name} is left out: MemoryError: no room" in caplog.text
    assert {worker for worker, _ in spread} == {strong.name}


def test_with_every_worker_held_by_a_task_the_master_trains(spread, caplog, tmp_path):
    with ap.local(2, device="cpu") as cluster:
        wait_for_workers(cluster, 2)
        held = [cluster.submit(task_fixtures.hold, tmp_path, name) for name in "ab"]
        wait_until(lambda: all(task_fixtures.runs(tmp_path, name) for name in "ab"))
        count(cluster, None)
        task_fixtures.release(tmp_path)
    assert [future.result() for future in held] == ["a", "b"]
    assert spread == [] and "this computer finishes the epoch" in caplog.text


def test_replicas_that_wait_behind_long_tasks_are_given_up(
    cluster, master, spread, caplog, policy, tmp_path
):
    model, meet = training_fixtures.Counter(), training_fixtures.waiting_for(2, tmp_path)
    batches = loader(Numbers(400, meet), 4)
    ap.train_epoch(model, batches, mean_target, sgd(model), master)
    held = [
        cluster.submit(task_fixtures.unheard_of(task_fixtures.hold), tmp_path, name)
        for name in "ab"
    ]
    try:
        wait_until(lambda: all(task_fixtures.runs(tmp_path, name) for name in "ab"))
        policy.grace_seconds = policy.standstill_seconds = 0
        model.seen.zero_()
        loss = ap.train_epoch(model, batches, mean_target, sgd(model), master)
    finally:
        task_fixtures.release(tmp_path)
    training_fixtures.assert_saw_once(model, loss, range(400))
    assert [future.result() for future in held] == ["a", "b"]
    assert "busy with other work" in caplog.text


def test_a_bad_sample_raises_its_own_error(cluster, spread):
    model, data = cnn(), training_fixtures.patterns()
    data.tensors[1][300] = 9
    with pytest.raises(IndexError, match="Target 9 is out of bounds"):
        ap.train_epoch(model, loader(data, shuffle=False), F.cross_entropy, sgd(model), cluster)
    assert spread


def test_a_replica_that_diverges_is_reported_and_never_merged(cluster, spread, caplog, tmp_path):
    model, loss_fn = cnn(), training_fixtures.poisoned(tmp_path, os.getpid(), times=1)
    optimizer = sgd(model)
    losses = [ap.train_epoch(model, loader(), loss_fn, optimizer, cluster) for _ in range(3)]
    assert caplog.text.count("diverged to NaN") == 1
    assert max(losses) < 2 and accuracy(model) > 0.85 and model[1].num_batches_tracked == 3 * 64

    with pytest.raises(ap.Error, match=r"3 times in this epoch.*Lower the learning rate"):
        ap.train_epoch(
            model,
            loader(),
            training_fixtures.poisoned(tmp_path, os.getpid(), 999),
            optimizer,
            cluster,
        )
    assert accuracy(model) > 0.85


def test_after_ctrl_c_the_model_holds_what_was_merged(
    cluster, spread, after_batches, ctrl_c_raises
):
    model, batches = cnn(), loader(training_fixtures.patterns(4096))
    optimizer = sgd(model)
    after_batches(150, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster)
    merged = sum(batches for _, batches in spread)
    assert model[1].num_batches_tracked == 3 + merged < 512
    images, labels = training_fixtures.patterns().tensors
    with torch.no_grad():
        assert F.cross_entropy(model(images), labels) < 1.0
    assert ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster) < 0.5
