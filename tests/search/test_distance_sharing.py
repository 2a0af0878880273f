"""One neighbour query, and one kernel matrix, give scikit-learn's scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import svm
from sklearn.metrics import make_scorer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from support.sharing import SCORINGS, seeded, shared, table

from throughput.search.training.sharing.svm import Kernel

FORMS = {
    "dense": np.array,
    "sparse": sparse.csr_matrix,
    "frame": pd.DataFrame,
    "single": np.float32,
}
KERNEL = "a fold's kernel matrix"


def fingerprint(y, predicted):
    """A score that any change in the last bit of any prediction would move."""
    return int(np.asarray(predicted, float).ravel().view(np.uint64).sum()) % 1_000_003


@seeded(30)
@given(
    task=st.sampled_from(sorted(SCORINGS)),
    form=st.sampled_from(sorted(FORMS)),
    levels=st.sampled_from([None, 3, 10]),
    columns=st.sampled_from([3, 20]),
    algorithm=st.sampled_from(["auto", "brute", "ball_tree"]),
    p=st.sampled_from([1, 2]),
    ks=st.lists(st.integers(1, 20), min_size=2, max_size=3, unique=True),
    seed=st.integers(0, 99),
)
def test_every_k_and_weighting_is_exact_whatever_ties(
    task, form, levels, columns, algorithm, p, ks, seed
):
    X, y = table(seed, 700, columns, task, levels)
    X = np.tile(X[:140] / 7, (5, 1)) if seed % 3 == 0 else X  # Equal rows, with other targets.
    # scikit-learn 1.6 itself fails on text labels, for some metrics.
    y = y if task == "regression" else 5 * np.unique(y, return_inverse=True)[1]
    kind = KNeighborsRegressor if task == "regression" else KNeighborsClassifier
    method = "predict" if task == "regression" else "predict_proba"
    scoring = {"bits": make_scorer(fingerprint, response_method=method)}
    scoring["usual"] = "r2" if task == "regression" else "accuracy"
    grid = {"n_neighbors": ks, "weights": ["uniform", "distance"]}
    options = {"scoring": scoring, "return_train_score": seed % 4 == 0}
    assert shared(kind(algorithm=algorithm, p=p), grid, FORMS[form](X), y, **options).trained == 2


def test_a_k_that_would_change_the_algorithm_gets_plain_fits():
    sharing = shared(KNeighborsClassifier(), {"n_neighbors": [3, 40]}, *table(0, levels=3))
    assert (sharing.trained, "near half of the rows" in repr(sharing)) == (4, True)


@seeded(30)
@given(
    kind=st.sampled_from(["SVC", "SVR", "NuSVC", "NuSVR"]),
    form=st.sampled_from(sorted(FORMS)),
    kernel=st.sampled_from(["linear", "rbf"]),
    gamma=st.sampled_from(["scale", "auto", 0.01, 30]),
    levels=st.sampled_from([None, 5]),
    seed=st.integers(0, 99),
)
def test_a_shared_kernel_gives_the_very_same_decisions(kind, form, kernel, gamma, levels, seed):
    is_classifier = kind.endswith("C")
    task = ["binary", "classes"][seed % 2] if is_classifier else "regression"
    X, y = table(seed, 200, 3 + seed % 40, task, levels)
    method = "decision_function" if is_classifier else "predict"
    scoring = {"bits": make_scorer(fingerprint, response_method=method)}
    scoring["usual"] = "accuracy" if is_classifier else "r2"
    grid = {"nu": [0.4, 0.6]} if kind == "NuSVC" else {"C": [0.1, 1]}
    weights = {"sample_weight": 1 + np.arange(200) % 3} if seed % 3 == 0 else {}
    model = getattr(svm, kind)(kernel=kernel, gamma=gamma)
    assert shared(model, grid, FORMS[form](X), y, weights, scoring=scoring).reused == {KERNEL: 2}


@pytest.mark.parametrize("name", ["linear", "rbf"])
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix])
def test_values_that_a_matrix_product_rounds_the_other_way_are_worked_out_again(
    name, form, monkeypatch
):
    """The rows are far from the origin, or nearly orthogonal, so that the sums lose many digits."""
    monkeypatch.setattr("throughput.search.training.sharing.svm._MAX_REPEATS_A_ROW", 150)
    random = np.random.default_rng(0)
    X = random.normal(size=(150, 40))
    X = X + 60 if name == "rbf" else np.linalg.qr(X.T)[0] + X[:40] / 1e8
    kernel, rows = Kernel(form(X), name, 0.01), range(len(X))
    exact = np.array([[kernel._exact(row, other) for other in rows] for row in rows])
    assert kernel._repeats > 0
    assert np.array_equal(kernel.matrix.astype("f4"), exact.astype("f4"))
    assert np.array_equal(kernel.matrix.diagonal(), exact.diagonal())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"memory": 50_000}, "too much memory"),
        ({"fit_params": {"sample_weight": np.arange(120) % 3}}, "a row has no weight"),
        ({"estimator": svm.SVC(probability=True, random_state=0)}, "probability is set"),
        ({"X": table(0)[0] + 1e6}, "too large"),
        (
            {"X": np.arange(4000)[:, None] % 2 + table(0, 4000)[0] / 50, "y": np.arange(4000) % 2},
            "too few",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kernel_that_would_not_be_exact_or_would_not_pay_is_not_built(change, reason):
    X, y = table(0)
    sharing = shared(**{"estimator": svm.SVC(), "grid": {"C": [1, 2]}, "X": X, "y": y} | change)
    assert (sharing.reused, reason in repr(sharing)) == ({}, True)
