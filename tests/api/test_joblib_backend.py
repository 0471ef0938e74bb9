"""joblib and scikit-learn run their work on the cluster."""

import os
import threading

import numpy as np
import pytest

import add_package as ap
from support import python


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
