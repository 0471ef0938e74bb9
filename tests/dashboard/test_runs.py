"""The page says how far each run is and how it ended, in a real browser.

Tasks wait for files, so that each test decides how far a sweep gets.
"""

import json
import re
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
from add_package.broker.keys import Keys
from add_package.cluster import local_registry
from dashboard_fixtures import MARKUP, Page, request, state
from support import Net, client, conv, python, randn, wait_until
from training_fixtures import cnn, loader, patterns, sgd

TIME_LEFT = r"\d+ (s|min) left"
SWEEP = """
import sys, time, add_package as ap
def score(number):
    time.sleep(0.05 if number < 6 else {seconds})
with ap.{cluster} as cluster:
    for number, _ in enumerate(cluster.map(score, range({tasks}), buffersize=1), 1):
        print(number, flush=True)
"""


@pytest.fixture
def program(shown):
    """A program that no page has watched yet."""
    with ap.connect() as master:
        yield master


def gated(gate, passing, pause=0.0):
    """Returns a task. From the number `passing` on, it waits until the file `gate` exists."""

    def score(number):
        time.sleep(pause)
        while number >= passing and not gate.exists():
            time.sleep(0.01)
        return number

    return score


def sweeping(tasks, cluster='local(1, device="cpu")', seconds=600):
    """Starts a script with a sweep, whose tasks after the sixth take so many seconds."""
    return python(SWEEP.format(tasks=tasks, cluster=cluster, seconds=seconds))


def runs(dashboard):
    return [run for program in state(dashboard).get("programs", []) for run in program["runs"]]


def test_a_sweep_has_a_total_and_a_time_left_and_stays_when_it_has_finished(
    chromium, dashboard, program, tmp_path
):
    page = Page(chromium, dashboard.url)
    page.wait_for("#programs", "will appear here")
    gate = tmp_path / "go"

    def score(number):
        time.sleep(0 if gate.exists() else 0.7)

    results = program.map(score, range(200))
    page.wait_for(".run.running .how-far", re.compile(rf"^\d+ of 200 tasks, {TIME_LEFT}$"))
    gate.touch()
    assert len(list(results)) == 200
    page.wait_for(".run.finished .how-far", "200 of 200 tasks, finished in ")
    shares = dict(text.split() for text in page.texts(".run .legend li"))
    assert shares.keys() == {worker.name for worker in program.workers()}
    assert sum(int(share[:-1]) for share in shares.values()) in (100, 101)
    program.shutdown()
    page.wait_for(".program.left", "ended just now")
    assert page.texts(".run.finished h3") == ["score"] and not chromium.get_log("browser")


def test_the_first_look_in_mid_sweep_has_true_totals_and_the_earlier_errors(
    dashboard, cluster, program, tmp_path
):
    gate, keys = tmp_path / "go", Keys(cluster._address.cluster)
    score = gated(gate, 111)
    with client(cluster._address) as redis:
        redis.delete(keys("watched"))
        wait_until(lambda: not program._queue._jobs.telemetry.is_watched)
        assert program.submit(int, "early").exception()
        futures = [program.submit(score, number) for number in range(111)]
        assert [future.result() for future in futures] == list(range(111))
        futures += [program.submit(score, number) for number in range(111, 200)]
        try:
            for _ in range(3):  # The third status from now on was surely made after all that.
                before = redis.hget(keys("statuses"), program._queue.id)
                wait_until(lambda b=before: redis.hget(keys("statuses"), program._queue.id) != b)
            assert not redis.exists(keys("watched"))
            first = state(dashboard)
        finally:
            gate.touch()
    (ours,) = first["programs"]
    counts = [(run["done"], run["failed"], run["total"], run["state"]) for run in ours["runs"]]
    assert counts == [(0, 1, 1, "failed"), (111, 0, 200, "running")]
    assert ({"task": 111}, {"task": 1}) in [(q["done"], q["failed"]) for q in first["queue"]]
    assert "'early'" in first["errors"][0]["text"]
    assert "Nothing is running" not in first["verdict"]


def test_failed_tasks_are_counted_apart_and_a_long_error_opens_on_request(
    chromium, dashboard, program
):
    def score(number):
        if number % 2:
            raise ValueError(f"the shapes differ:\n  {MARKUP}\n  {'wide' * 40}")

    page = Page(chromium, dashboard.url)
    assert sum(bool(f.exception()) for f in [program.submit(score, n) for n in range(40)]) == 20
    page.wait_for(".run.failed .how-far", "20 done, 20 failed of 40 tasks, ended with errors")
    page.wait_for("#queue", "Done20 tasksFailed20 tasks")
    (text,) = page.texts("#errors p")
    assert f"ValueError: the shapes differ:\n  {MARKUP}\n" in text
    assert not page.texts("#errors pre, img")
    chromium.find_element("css selector", "#errors summary").click()
    program.submit(int, "another").exception()
    page.wait_for("#errors", "'another'")
    (traceback,) = page.texts("#errors pre")
    assert "Traceback" in traceback and "raise ValueError(" in traceback
    assert page.fits(390)


def test_chunks_count_their_calls_and_other_ends_of_a_map_are_not_finished(dashboard, program):
    def broken():
        yield -1
        raise OSError("the list is gone")

    assert sum(program.map(abs, iter(range(10)), chunksize=4)) == 45
    with pytest.raises(OSError):
        list(program.map(float, broken()))
    for _ in program.map(str, range(1000), buffersize=2):
        break
    assert program.submit(repr, threading.Lock()).exception()
    expected = {"abs": "finished", "float": "failed", "str": "cancelled", "repr": "failed"}
    wait_until(lambda: {run["name"]: run["state"] for run in runs(dashboard)} == expected)
    assert (runs(dashboard)[0]["done"], runs(dashboard)[0]["total"]) == (10, 10)
    assert "The input of float: OSError: the list is gone" in str(state(dashboard)["errors"])


def test_a_buffered_map_that_is_dropped_unread_does_not_run_for_ever(dashboard, program):
    program.map(abs, range(10), buffersize=2)
    wait_until(lambda: [(r["state"], r["done"]) for r in runs(dashboard)] == [("cancelled", 2)])


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_submit_that_is_interrupted_is_cancelled(dashboard, program, earlier):
    class Interrupted:
        def __reduce__(self):
            raise KeyboardInterrupt

    for number in range(earlier):
        program.submit(repr, number).result()
    with pytest.raises(KeyboardInterrupt):
        program.submit(repr, Interrupted())
    expected = [("cancelled", earlier, earlier + 1)]
    wait_until(lambda: [(r["state"], r["done"], r["total"]) for r in runs(dashboard)] == expected)


def test_a_cancelled_sweep_does_not_look_finished(chromium, dashboard, program, tmp_path):
    page = Page(chromium, dashboard.url)
    with pytest.raises(KeyboardInterrupt), program:
        for number in program.map(gated(tmp_path / "never", 1), range(50)):
            raise KeyboardInterrupt(number)
    page.wait_for(".run.cancelled .how-far", "1 done, 49 cancelled of 50 tasks, cancelled after")
    page.wait_for(".program", "ended with KeyboardInterrupt")
    assert "finished" not in page.texts("#progress")[0]


def test_a_loop_that_is_interrupted_between_tasks_does_not_look_finished(
    chromium, dashboard, program
):
    page = Page(chromium, dashboard.url)
    with pytest.raises(KeyboardInterrupt), program:
        assert [program.submit(abs, -number).result() for number in range(3)] == [0, 1, 2]
        page.wait_for(".run.finished", "3 of 3 tasks, finished")
        raise KeyboardInterrupt
    page.wait_for(".run.partial", "3 of 3 tasks, done so far, but its program has stopped")
    assert "finished" not in page.texts("#progress")[0]


def test_the_run_of_a_killed_program_does_not_look_finished(chromium, dashboard, shown):
    page = Page(chromium, dashboard.url)
    with sweeping(900, "connect()", seconds=0.5) as script:
        try:
            page.wait_for(".run.running", re.compile(r"[1-9]\d* of 900 tasks"))
        finally:
            script.kill()
    page.wait_for(".run.lost .how-far", "of 900 tasks, stopped with its program")
    page.wait_for(".program.lost", "It died, or its computer is asleep or cut off.")
    assert not re.search(f"finished|{TIME_LEFT}", page.texts("#progress")[0])


def test_local_clusters_are_shown_and_so_is_how_they_ended(chromium, dashboard):
    page = Page(chromium, dashboard.url)
    with sweeping(7) as first:
        try:
            page.wait_for(".run.running", "6 of 7 tasks")
            page.wait_for(".host.ready", "CPU")
            # The second ends before the page has ever shown it.
            assert sweeping(6).communicate()[0]
            page.wait_for("#clusters a", ", ended")
            assert page.texts("#clusters a[aria-current]") == [
                text for text in page.texts("#clusters a") if f"({first.pid} on " in text
            ]
        finally:
            first.kill()
    page.wait_for(".run.lost", "6 of 7 tasks, stopped with its program")
    page.wait_for("#verdict", "This cluster has ended.")
    chromium.find_element("css selector", "#clusters a:not([aria-current])").click()
    page.wait_for(".run.finished", "6 of 6 tasks, finished")
    assert [cluster.url for cluster in local_registry.read()] == [None, None]


def test_the_running_cluster_comes_before_a_local_one(dashboard, shown, tmp_path):
    with ap.local(1, device="cpu"):
        first = state(dashboard)
        (path,) = (tmp_path / "home" / "local").iterdir()
        assert path.stat().st_mode & 0o077 == 0
        (path.parent / "damaged.json").write_text("{")
        other = request(dashboard.port, f"/state?cluster={first['clusters'][1]['name']}")[1]
    assert (len(first["workers"]), len(json.loads(other)["workers"])) == (2, 1)
    assert "password" not in other and path.stem not in first["redis"]


@pytest.mark.parametrize("home", ["file", "too long" * 40], ids=["a file", "unreadable"])
def test_a_local_cluster_needs_no_state_folder(tmp_path, monkeypatch, home):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ADD_PACKAGE_HOME", str(tmp_path / home))
    with ap.local(1, device="cpu") as cluster:
        assert cluster.submit(abs, -1).result() == 1


def test_training_shows_its_loss_and_each_copys_share(chromium, dashboard, program, spread):
    model, batches = cnn(), loader(patterns())
    optimizer, factor = sgd(model), [1.0]

    def step(batch):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.item() * factor[0]

    for _ in range(3):
        spread.clear()
        losses = ap.train_steps(step, batches, program)
        time.sleep(0.1)
    page = Page(chromium, dashboard.url)
    count = len(batches)
    page.wait_for(".run.finished", f"train_steps epoch 3{count} of {count} batches, finished")
    (run,) = runs(dashboard)
    names = {worker for worker, _ in spread}
    assert run["shares"] == {name: sum(n for w, n in spread if w == name) for name in names}
    assert {text.split()[0] for text in page.texts(".run .legend li")} == names
    assert len(run["loss"]["epochs"]) == 3 and run["loss"]["points"][-1][1] >= min(losses)
    assert page.texts(".loss .curve") and page.wait_for(".loss figcaption", "Loss ")
    assert page.fits(390)

    factor[0] = float("nan")
    ap.train_steps(step, batches, program)
    page.wait_for(".loss figcaption", "The loss is no longer a number.")
    assert not chromium.get_log("browser")


def test_keras_says_how_many_epochs_there_are(dashboard, program, keras):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    ap.keras_fit(model, torch.ones(8, 2).numpy(), torch.ones(8).numpy(), epochs=2, cluster=program)
    wait_until(lambda: [run["detail"] for run in runs(dashboard)] == ["epoch 2 of 2"])


def test_a_fit_that_is_interrupted_between_epochs_is_cancelled(dashboard, program, keras):
    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = torch.ones(8, 2).numpy(), torch.ones(8).numpy()
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        ap.keras_fit(model, *data, epochs=3, callbacks=callbacks, cluster=program)
    expected = [("epoch 1 of 3", "cancelled")]
    wait_until(lambda: [(run["detail"], run["state"]) for run in runs(dashboard)] == expected)


@pytest.mark.parametrize("is_loader", [True, False])
def test_predict_is_finished_only_if_it_was_read_to_its_end(
    dashboard, program, predicting, is_loader
):
    batches = loader(patterns()) if is_loader else list(loader(patterns()))
    model, count = cnn(), len(batches)

    def latest():
        return [(run["state"], run["done"], run["total"]) for run in runs(dashboard)]

    results = ap.predict(model, batches, program)
    next(results), next(results)
    wait_until(lambda: latest() == [("running", 2, count)])
    results.close()
    wait_until(lambda: latest() == [("cancelled", 2, count)])
    assert len(list(ap.predict(model, batches, program))) == count
    wait_until(lambda: latest() == [("finished", count, count)])
    assert any(runs(dashboard)[0]["shares"]) == is_loader
    with pytest.raises(ZeroDivisionError):
        list(ap.predict(lambda batch: 1 / 0, batches, program))
    wait_until(lambda: ("failed", 0, count) in latest())
    assert "predict: ZeroDivisionError" in state(dashboard)["errors"][0]["text"]


def test_a_tiled_call_counts_its_tiles_and_names_its_parts(dashboard, program, pinned, fused):
    def shown():
        return [
            (r["name"], r["detail"], r["done"], r["total"], r["state"]) for r in runs(dashboard)
        ]

    fast = ap.distribute(nn.Sequential(conv(), nn.ReLU()), program, split="batch", tile=1)
    for _ in range(2):
        fast(randn(5, 3, 8, 8)).sum().backward()
    expected = [(name, "call 2", 5, 5, "finished") for name in ("forward", "backward")]
    wait_until(lambda: shown() == expected)

    model = Net(lambda self, x: self.b(self.a(x).flip(0)), a=conv(), b=conv())
    with torch.no_grad():
        ap.distribute(model, program, split="batch", tile=1)(randn(4, 3, 8, 8))
    wait_until(lambda: shown()[0] == ("forward", "part 2 of 2", 4, 4, "finished"))
