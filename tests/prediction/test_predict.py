"""`predict` gives what the plain loop gives, in its order, and the workers compute it."""

import dataclasses
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from tqdm import tqdm

import add_package as ap
import training_fixtures
from add_package.prediction import batch_board, worker_handle
from add_package.prediction.predict_policy import PredictPolicy, decided_by
from add_package.wire.blob import Blob
from folder_fixtures import Pictures, write_pictures
from support import EXACT, randn, randomize, small_cnn, wait_until
from training_fixtures import Numbers

pytestmark = pytest.mark.usefixtures("predicting")


def images(count=100, **options):
    return DataLoader(TensorDataset(randn(count, 3, 12, 12), torch.arange(count)), 4, **options)


def check(function, loader, cluster, **options):
    """Asserts that every element is the plain loop's, and that only the first is the master's."""

    def with_pid(batch):
        return function(batch), os.getpid()

    torch.manual_seed(1)
    with torch.no_grad():
        expected, drawn = [function(batch) for batch in loader], torch.rand(1)
    torch.manual_seed(1)
    results, pids = zip(*ap.predict(with_pid, loader, cluster, **options), strict=True)
    torch.testing.assert_close(list(results), expected, **EXACT)
    assert os.getpid() not in pids[1:] and torch.rand(1) == drawn
    return pids


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"num_workers": 1, "shuffle": True}])
def test_it_equals_the_plain_loop(cluster, caplog, options):
    model, loader = randomize(small_cnn(norm=True)).eval(), images(**options)

    def function(batch):
        return {"maps": model(batch[0]), "ids": batch[1], "size": len(batch[1])}

    check(function, loader, cluster)
    assert os.getpid() not in check(function, loader, cluster) and not caplog.text


def test_every_worker_takes_part(cluster, tmp_path):
    loader = DataLoader(Numbers(200, training_fixtures.waiting_for(2, tmp_path)), 4)
    pids = check(lambda batch: batch[0] * 2, loader, cluster)
    assert set(pids[1:]) == {worker.pid for worker in cluster.workers()}


@pytest.mark.parametrize("wrap", [None, {}, {"inplace": True}])
def test_a_module_gets_the_input_in_eval_mode(cluster, caplog, wrap):
    model, loader = randomize(small_cnn(norm=True)).append(nn.Dropout()), images()
    model[0].eval()
    given = model if wrap is None else ap.distribute(model, cluster, **wrap)
    results = []
    for result in ap.predict(given, tqdm(loader, disable=True), None if wrap else cluster):
        assert torch.is_grad_enabled() and not result.requires_grad and result.is_contiguous()
        results.append(result)
    assert [module.training for module in model] == [False, *[True] * 5] and not caplog.text
    torch.testing.assert_close(torch.cat(results), model.eval()(loader.dataset.tensors[0]), **EXACT)


@dataclasses.dataclass
class Found:
    scores: torch.Tensor
    names: list


def test_batches_and_results_may_have_any_form(cluster):
    rows = [{"x": np.full(3, float(number)), "name": f"row {number}"} for number in range(40)]
    found = ap.predict(lambda b: Found(b["x"].sum(1), b["name"]), DataLoader(rows, 2), cluster)
    assert [(f.scores.tolist(), f.names[1]) for f in found][-1] == ([114.0, 117.0], "row 39")
    check(lambda row: row["x"] + 1, DataLoader(rows, batch_size=None), cluster)
    check(lambda batch: batch[0], DataLoader(Numbers(), 4, sampler=range(0, 400, 3)), cluster)


def test_float32_and_autocast_reach_the_workers_and_a_view_gets_its_layout(cluster, caplog):
    model, loader = (
        training_fixtures.Viewing().eval(),
        DataLoader(training_fixtures.patterns(64), 4),
    )
    results = list(ap.predict(lambda batch: (model(batch[0]), os.getpid()), loader, cluster))
    torch.testing.assert_close(torch.cat([y for y, _ in results]), model(loader.dataset.tensors[0]))
    assert results[-1][1] != os.getpid() and not caplog.text
    with torch.autocast("cpu", torch.bfloat16):
        assert {
            y.dtype for y in ap.predict(model.head, DataLoader(torch.ones(40, 64), 2), cluster)
        } == {torch.bfloat16}


def test_weights_travel_again_only_where_they_have_changed(cluster, monkeypatch, unseen_weights):
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4))).double()
    loader, pieces, sent = DataLoader(randn(40, 200), 2), Blob.pieces, []

    def note(blob, *arguments):
        sent.append(sum(map(len, data := pieces(blob, *arguments))))
        return data

    def weights_sent():
        sent.clear()
        check(model.forward, loader, cluster)
        return sent.count(model[0].weight.nbytes)

    monkeypatch.setattr(Blob, "pieces", note)
    assert [weights_sent(), weights_sent()] == [4, 0]
    model[2].weight.data[5, 5] += 1
    assert weights_sent() == 1


def test_it_uses_the_weights_that_training_has_left(cluster, spread):
    model = training_fixtures.cnn().double()
    data = training_fixtures.patterns()
    data.tensors = data.tensors[0].double(), data.tensors[1]
    optimizer = training_fixtures.sgd(model)
    for _ in range(2):
        ap.train_epoch(model, DataLoader(data, 8), nn.CrossEntropyLoss(), optimizer, cluster)
        model.eval()
        check(lambda batch: model(batch[0]), DataLoader(data, 32), cluster)
    assert spread


SCALE, NETWORK = 1.0, None


class Settings:
    shift = 0


def through_globals(batch):
    return NETWORK(batch[0]) * SCALE + Settings.shift


def test_what_the_script_has_set_in_its_own_modules_travels(cluster, monkeypatch):
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(globals(), "NETWORK", small_cnn())
        monkeypatch.setattr(Settings, "shift", scale + 1)
        check(through_globals, images(), cluster)


def test_a_hook_may_keep_an_activation_for_the_function(cluster, caplog):
    model, kept = small_cnn().eval(), {}
    model[1].register_forward_hook(lambda module, x, y: kept.update(features=y))
    check(lambda batch: (model(batch[0]), kept["features"])[1], images(), cluster)
    assert not caplog.text


def appending(model):
    seen = []
    return lambda batch: seen.append(batch[1][0].item()) or len(seen)


def appending_late(model):
    seen = []
    return lambda batch: (batch[1][0] >= 60 and seen.append(0)) or len(seen)


def in_training_mode(model):
    return lambda batch: (model(batch[0]), model[1].running_mean.clone())


def through_a_cache(model):
    training_fixtures.cached_network.cache_clear()
    training_fixtures.cached_network().eval()
    return lambda batch: training_fixtures.cached_network()(batch[0][:, :1, :8, :8].float())


def with_a_lock(model):
    lock = threading.Lock()
    return lambda batch: lock.locked() + batch[1]


def filling_a_large_array(model):
    rows = np.zeros((100, 20_000))

    def function(batch):
        rows[batch[1]] = 1
        return rows[:, 0].sum()

    return function


def concatenating(model):
    features = torch.empty(0, 3)

    def function(batch):
        nonlocal features
        features = torch.cat([features, batch[0][:, :, 0, 0]])
        return len(features)

    return function


def filling_a_dict_late(model):
    wrong = {}
    return lambda batch: (batch[1][0] == 60 and wrong.setdefault(60, 0)) or len(wrong)


def filling_a_table(model):
    table = pytest.importorskip("pandas").DataFrame({"seen": np.zeros(100)})

    def function(batch):
        table.loc[batch[1].numpy(), "seen"] = 1
        return table["seen"].sum()

    return function


class Recurrent(nn.Module):
    state = None

    def forward(self, x):
        self.state = x if self.state is None else self.state / 2 + x
        return self.state


def with_a_recurrent_state(model):
    cell = Recurrent()
    return lambda batch: cell(batch[0])


NOT_SPREAD = {
    filling_a_large_array: "function's rows (ndarray)",
    concatenating: "function's features",
    filling_a_dict_late: "wrong (dict)",
    filling_a_table: "table (DataFrame)",
    with_a_recurrent_state: "(Recurrent: state)",
    appending: "changes <lambda>'s seen (list)",
    appending_late: "changes <lambda>'s seen (list)",
    in_training_mode: "num_batches_tracked",
    through_a_cache: "would not get its weights",
    with_a_lock: "cannot be pickled",
}


@pytest.mark.parametrize("make", NOT_SPREAD)
def test_where_copies_would_differ_it_is_the_plain_loop(cluster, caplog, make):
    def run(loop):
        torch.manual_seed(0)
        return list(loop(make(small_cnn(norm=True)), images()))

    results = run(lambda function, loader: ap.predict(function, loader, cluster))
    with torch.no_grad():
        torch.testing.assert_close(results, run(map), **EXACT)
    (warning,) = caplog.messages
    assert "This is the plain loop" in warning and NOT_SPREAD[make] in warning


@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_that_trains_the_model_gets_the_plain_loops_results(cluster, caplog, fused):
    def run(loop):
        torch.manual_seed(0)
        model, results = small_cnn(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=fused)
        for number, result in enumerate(loop(lambda batch: model(batch[0]).detach(), images())):
            results.append(result)
            if number >= 8:
                model(randn(2, 3, 12, 12)).sum().backward()
                optimizer.step()
        return results

    results = run(lambda function, loader: ap.predict(function, loader, cluster))
    torch.testing.assert_close(results, run(map), **EXACT)
    assert "your loop changes" in caplog.text


def test_a_keras_model_runs_in_inference_mode(cluster, caplog, keras):
    layers = keras.layers.RandomFlip(), keras.layers.Conv2D(2, 3), keras.layers.Dropout(0.5)
    model, x = keras.Sequential([keras.Input((6, 6, 1)), *layers]), torch.randn(40, 6, 6, 1)
    results = torch.cat(list(ap.predict(model, DataLoader(x, 2), cluster)))
    torch.testing.assert_close(results, model(x, training=False))
    assert not caplog.text  # It would say so if the workers had been left out.


def test_random_numbers_differ_between_batches_and_a_warning_says_so(cluster, caplog):
    drawn = list(ap.predict(lambda batch: torch.rand(()).item(), images(), cluster))
    assert len(set(drawn)) == 25 and caplog.text.count("draws random numbers") == 1


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.parametrize("loader", [DataLoader(Stream(), 2), torch.arange(6).split(2)])
def test_any_other_iterable_is_the_plain_loop(cluster, caplog, loader):
    assert list(ap.predict(torch.sum, loader, cluster)) == [1, 5, 9]
    assert "This is the plain loop" in caplog.text


def test_a_short_pass_is_the_plain_loop_and_says_nothing(cluster, caplog):
    policy = PredictPolicy()
    policy.shortest_pass_seconds = 1e6
    with decided_by(policy):
        for loader in (images(), images(num_workers=1), images(0)):
            assert set(ap.predict(lambda batch: os.getpid(), loader, cluster)) <= {os.getpid()}
    assert not caplog.text


def test_workers_that_have_lost_twice_are_tried_again_later(cluster, predicting):
    predicting.max_time_share, loader = 0, images(40)
    are_plain = [
        set(ap.predict(lambda batch: os.getpid(), loader, cluster)) == {os.getpid()}
        for _ in range(8)
    ]
    assert are_plain == [False, False, *[True] * 5, False]


def test_the_master_computes_beside_workers_on_other_hosts(cluster, predicting, pin_plan):
    pin_plan(is_remote=True)
    predicting.master_computes = True
    model, master, loader = small_cnn(), os.getpid(), images(400)

    def function(batch):
        time.sleep(0.02 * (os.getpid() == master))
        return model(batch[0]), os.getpid()

    def is_shared():
        results, pids = zip(*ap.predict(function, loader, cluster), strict=True)
        torch.testing.assert_close(torch.cat(results), model(loader.dataset.tensors[0]), **EXACT)
        return 1 < pids.count(master) < len(pids)

    wait_until(is_shared)


def noting_in(folder):
    return lambda index: (folder / str(index)).touch()


def settled_count(cluster, folder):
    """The samples that workers have loaded, once nothing is under way."""
    wait_until(lambda: not cluster._queue._jobs.by_id)
    cluster.submit(int).result()
    return len(list(folder.iterdir()))


def test_a_slow_reader_holds_the_workers_back_and_leaving_cancels_the_rest(cluster, tmp_path):
    results = ap.predict(len, DataLoader(Numbers(10**9, noting_in(tmp_path)), 1), cluster)
    assert [next(results) for _ in range(20)] == [2] * 20
    assert 19 <= settled_count(cluster, tmp_path) < 600
    results.close()
    assert not any("predict" in thread.name for thread in threading.enumerate())
    assert settled_count(cluster, tmp_path) < 600


def test_large_results_wait_for_the_reader(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(batch_board, "_RESULT_BYTES", 1 << 20)
    monkeypatch.setattr(worker_handle, "_MAX_JOB_BYTES", 1 << 20)
    loader = DataLoader(Numbers(60, noting_in(tmp_path)), 1)
    results = ap.predict(lambda batch: batch[0].expand(1 << 17).clone(), loader, cluster)
    for number, result in enumerate(results):
        assert result[-1] == number
        assert number % 10 or settled_count(cluster, tmp_path) <= number + 6


@pytest.fixture
def damaged(tmp_path):
    """Forty pictures, of which three cannot be read. Two fill a batch."""
    paths = write_pictures(tmp_path, 40)
    paths[13].write_bytes(paths[13].read_bytes()[:100])
    for path in paths[20:22]:
        path.write_text("<html>")
    return paths


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("processes", [0, 1])
def test_a_damaged_image_is_named_or_skipped(
    cluster, predicting, caplog, damaged, processes, is_plain
):
    predicting.shortest_pass_seconds = 1e6 * is_plain
    loader, seen = DataLoader(Pictures(damaged), 2, num_workers=processes), []
    with pytest.raises(OSError, match="truncated") as raised:
        seen.extend(ap.predict(lambda batch: batch[2], loader, cluster))
    assert str(damaged[13]) in str(raised.value) and len(seen) == 6 and not caplog.text

    before = set(multiprocessing.active_children())
    results = list(ap.predict(lambda batch: batch[2], loader, cluster, on_error="skip"))
    assert set(multiprocessing.active_children()) <= before
    good = [str(path) for number, path in enumerate(damaged) if number not in (13, 20, 21)]
    assert [path for batch in results for path in batch] == good and len(results) == 19
    (warning,) = caplog.messages
    assert "left out 3 samples" in warning and all(damaged[n].name in warning for n in (13, 20, 21))


def test_an_error_of_the_function_is_raised_as_itself_in_its_place(cluster, caplog):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(
            ap.predict(lambda b: 1 / (b[1][0].item() - 60), images(), cluster, on_error="skip")
        )
    assert len(seen) == 15 and not caplog.text


REFUSED = {
    "function is a list": ([], images(), None),
    "the class Linear": (nn.Linear, images(), None),
    "which is a data set": (len, Numbers(), None),
    "loader is a str": (len, "photos", None),
    "Pass the result of ap.local": (len, images(), "localhost"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_at_the_call(message):
    with pytest.raises(ap.Error, match=message):
        ap.predict(*REFUSED[message])


def test_on_error_is_checked():
    with pytest.raises(ValueError, match="on_error is 'ignore'"):
        ap.predict(len, images(), on_error="ignore")
    with pytest.raises(ValueError, match="one by one"):
        ap.predict(len, [[1]], on_error="skip")
