"""`predict` on Dask, and on any other Executor."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import add_package as ap
from support import EXACT, python, randn, randomize, small_cnn

pytestmark = pytest.mark.usefixtures("predicting")


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(params=["dask", "processes"])
def executor(request):
    return request.getfixturevalue(request.param)


def numbers(fails_at=lambda index: False, count=24):
    class Numbers(Dataset):
        def __len__(self):
            return count

        def __getitem__(self, index):
            if fails_at(index):
                raise ValueError(f"sample {index} is damaged")
            return index

    return DataLoader(Numbers(), 2)


@pytest.mark.parametrize("options", [{"batch_size": 8, "shuffle": True}, {"batch_size": None}])
def test_it_equals_the_plain_loop_and_follows_the_weights(executor, options, caplog):
    model = randomize(small_cnn()).eval()
    loader = DataLoader(TensorDataset(randn(60, 3, 16, 16), torch.arange(60)), **options)

    def function(batch):
        return {"maps": model(batch[0]), "ids": batch[1]}, (os.getpid(), threading.get_ident())

    for _ in range(2):
        torch.manual_seed(1)
        with torch.no_grad():
            expected, here = zip(*map(function, loader), strict=True)
        torch.manual_seed(1)
        results, places = zip(*ap.predict(function, loader, executor), strict=True)
        torch.testing.assert_close(results, expected, **EXACT)
        assert here[0] not in places[1:]
        model[0].weight.data.add_(1)
    assert "predict" not in caplog.text


def test_a_module_gets_the_input_in_eval_mode(dask):
    model, x = randomize(small_cnn(norm=True)), randn(12, 3, 8, 8)
    results = list(ap.predict(model, DataLoader(TensorDataset(x, x), 2), dask))
    assert model.training
    torch.testing.assert_close(torch.cat(results), model.eval()(x).detach(), **EXACT)


def test_a_data_set_with_an_open_file_gets_each_array_in_its_place(processes, caplog):
    class OpensOnFirstUse(Dataset):
        def __init__(self):
            self.inputs, self.targets, self.file = numpy.zeros((8, 1 << 13)), None, None

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if self.file is None:
                self.file, self.targets = threading.Lock(), numpy.ones((8, 1 << 13))
            return self.inputs[index, 0], self.targets[index, 0]

    def function(batch):
        return [part.item() for part in batch], os.getpid()

    (dataset := OpensOnFirstUse())[0]
    results, pids = zip(*ap.predict(function, DataLoader(dataset), processes), strict=True)
    assert results == ([0, 1],) * 8
    assert os.getpid() not in pids[1:] and "predict" not in caplog.text


def test_a_damaged_sample_raises_in_its_place_or_is_skipped(executor, caplog):
    loader, seen = numbers(lambda index: index in (9, 12, 13, 15, 19)), []
    with pytest.raises(ValueError, match="sample 9 is damaged"):
        seen.extend(ap.predict(torch.Tensor.tolist, loader, executor))
    assert seen == [[0, 1], [2, 3], [4, 5], [6, 7]]
    results = list(ap.predict(torch.Tensor.tolist, loader, executor, on_error="skip"))
    assert results[4:] == [[8], [10, 11], [14], [16, 17], [18], [20, 21], [22, 23]]
    assert "left out 5 samples" in caplog.text and "plain loop" not in caplog.text


def test_what_only_the_workers_fail_on_is_computed_here_with_a_warning(dask, caplog):
    master = os.getpid()
    results = ap.predict(torch.Tensor.tolist, numbers(lambda _: os.getpid() != master), dask)
    assert [index for batch in results for index in batch] == list(range(24))
    assert "is damaged" in caplog.text and "at the same absolute paths" in caplog.text


def test_a_function_that_starts_to_change_something_is_the_plain_loop(dask, caplog):
    seen = []

    def function(batch):
        seen.extend(index for index in batch.tolist() if index > 9)
        return batch.tolist()

    assert len(list(ap.predict(function, numbers(), dask))) == 12
    assert seen == list(range(10, 24)) and "the function changes" in caplog.text


def test_an_executor_that_was_shut_down_leaves_the_plain_loop(caplog):
    with ThreadPoolExecutor(2) as threads:
        pass
    assert len(list(ap.predict(torch.Tensor.tolist, numbers(), threads))) == 12
    assert "takes no batch" in caplog.text


def test_threads_of_the_master_leave_its_modules_and_its_seed_alone(tmp_path, monkeypatch, caplog):
    code = "import torch\nmodel = torch.nn.Linear(2, 1)\ndef score(x): return model(x.float())"
    (tmp_path / "scoring.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    scoring = __import__("scoring")
    model, seed = scoring.model, torch.initial_seed()
    with ThreadPoolExecutor(2) as threads:
        results = list(ap.predict(scoring.score, numbers(), threads))
    del sys.modules["scoring"]
    torch.testing.assert_close(results, [model(batch.float()).detach() for batch in numbers()])
    assert scoring.model is model and torch.initial_seed() == seed
    assert "threads of this process" in caplog.text


def test_workers_draw_other_numbers_and_a_warning_comes_once(executor, caplog):
    class Draws(Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return numpy.random.rand()

    def function(batch):
        return batch.item() + 0 * torch.rand(()).item()

    for initialize in (None, lambda worker: numpy.random.seed(worker)):
        loader = DataLoader(Draws(), worker_init_fn=initialize)
        assert len(set(ap.predict(function, loader, executor))) == 24
    assert caplog.text.count("random numbers") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only there do pools fork")
def test_a_pool_that_forks_after_torch_has_used_threads_does_not_hang():
    script = python("""
        import multiprocessing, os, torch, add_package as ap
        from concurrent.futures import ProcessPoolExecutor
        from add_package.prediction import predict_policy
        torch.set_num_threads(2)
        model, x = torch.nn.Conv2d(3, 32, 3), torch.randn(16, 3, 64, 64)
        expected, loader = model(x).detach(), torch.utils.data.DataLoader(x, 4)
        class Eager(predict_policy.PredictPolicy):
            shortest_pass_seconds = 0
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            torch.testing.assert_close(ap.distribute(model, pool, split="batch")(x), expected)
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            with predict_policy.decided_by(Eager()):
                results, pids = zip(*ap.predict(lambda b: (model(b), os.getpid()), loader, pool))
        torch.testing.assert_close(torch.cat(results), expected)
        print(os.getpid() not in pids[1:])
    """)
    try:
        assert script.communicate(timeout=120)[0].strip() == "True"
    finally:
        script.kill()


def test_a_dask_client_that_was_closed_is_refused(dask, monkeypatch):
    monkeypatch.setattr(dask, "status", "closed")
    with pytest.raises(ap.Error, match="has been closed"):
        ap.predict(torch.Tensor.tolist, numbers(), dask)
