"""A Pipeline's first steps are fitted once for each fold, and the scores are scikit-learn's."""

import weakref
from collections import Counter
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from support.sharing import seeded, shared, table
from support.sweeping import sklearn as workload
from support.sweeping import swept

import throughput
from throughput.search.training.sharing.shared_fits import FIRST_STEPS

X, y = table(0, task="regression")
ALPHAS = {"model__alpha": [0.1, 10, 1000]}


class Counted(TransformerMixin, BaseEstimator):
    """It has no fitted attribute, as many of users' own have not."""

    calls: ClassVar = Counter()

    def __init__(self, name="", shift=0):
        self.name, self.shift = name, shift

    def fit(self, X, y=None, sample_weight=None):
        self.calls[self.name, "fit"] += 1
        self.centre = np.average(X, axis=0, weights=sample_weight)
        return self

    def transform(self, X):
        return (X - self.centre + self.shift) ** 2


class Scribbler(Ridge):
    """It writes on all that it is given."""

    def fit(self, X, y):
        X *= 2
        y += 1
        return super().fit(X, y)

    def predict(self, X):
        X *= 2
        return super().predict(X) - 1


def double_in_place(X):
    X *= 2
    return X


def pipeline(*steps, final=None):
    named = [(f"step{number}", step) for number, step in enumerate(steps)]
    return Pipeline([*named, ("model", Ridge() if final is None else final)])


STEPS = {
    "scale": (StandardScaler(), "with_mean", [True, False]),
    "in place": (StandardScaler(copy=False), "with_mean", [True, False]),
    "own in place": (FunctionTransformer(double_in_place), "validate", [True, False]),
    "components": (PCA(random_state=0, copy=False), "whiten", [True, False]),
    "own": (Counted(), "shift", [0, 1]),
    "columns": (
        make_column_transformer((MaxAbsScaler(), [0]), remainder="passthrough"),
        "n_jobs",
        [None, 1],
    ),
    "none": ("passthrough", "", [StandardScaler(), "passthrough", None]),
}
FINALS = {
    "plain": (Ridge(), "alpha", [0.1, 100]),
    "told not to copy": (Ridge(copy_X=False), "alpha", [0.1, 100]),
    "own": (Scribbler(), "alpha", [0.1, 100]),
    "forest": (RandomForestRegressor(3, random_state=0), "max_features", [1, 2]),
}


@seeded(40)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(sorted(STEPS)), st.booleans()), min_size=1, max_size=3
    ),
    final=st.sampled_from(sorted(FINALS)),
    memory=st.sampled_from([1, 10**10]),
    train_scores=st.booleans(),
)
def test_every_score_equals_scikit_learns_whatever_writes_in_place(
    steps, final, memory, train_scores
):
    estimator, name, values = FINALS[final]
    grid = {f"model__{name}": values}
    for number, (kind, is_searched) in enumerate(steps):
        _, param, choices = STEPS[kind]
        grid |= {f"step{number}__{param}".removesuffix("__"): choices} if is_searched else {}
    model = pipeline(
        *(sklearn.clone(STEPS[kind][0], safe=False) for kind, _ in steps), final=estimator
    )
    # scikit-learn would score the training rows after the user's code had written on them.
    train_scores &= final != "own" and all(kind != "own in place" for kind, _ in steps)
    sharing = shared(model, grid, X, y, memory=memory, return_train_score=train_scores)
    is_refused = "a step may write on rows" in repr(sharing)
    assert train_scores if is_refused else sharing.reused[FIRST_STEPS] >= sharing.fits / 2


@pytest.mark.parametrize("memory", [1, 10**10], ids=["no room", "room"])
def test_each_distinct_prefix_is_fitted_once_for_each_fold(memory):
    model = pipeline(Counted("first"), Counted("second"))
    Counted.calls.clear()
    shared(model, ALPHAS | {"step1__shift": [0, 1]}, X, y, memory=memory)
    by_scikit_learn = 12
    assert Counted.calls == {
        ("first", "fit"): by_scikit_learn + 2,
        ("second", "fit"): by_scikit_learn + 4,
    }


def test_with_no_room_only_one_folds_data_is_held():
    outputs, most = [], []

    def note(X):
        most.append(sum(ref() is not None for ref in outputs))
        outputs.append(weakref.ref(X := X + 0))
        return X

    shared(pipeline(FunctionTransformer(note)), ALPHAS, X, y, memory=1, cv=5)
    assert max(most[:10]) == 1


@pytest.mark.filterwarnings("ignore:`TargetEncoder.shuffle`")
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (pipeline(TargetEncoder(random_state=0)), X.round()),
        (pipeline(OneHotEncoder(handle_unknown="ignore")), pd.DataFrame(X.round()).astype(str)),
        (pipeline(MaxAbsScaler()), sparse.csc_matrix(X)),
        (pipeline(TfidfVectorizer()), [" ".join(f"w{v:.0f}" for v in row) for row in abs(X)]),
        (
            pipeline(StandardScaler()).set_output(transform="pandas"),
            pd.DataFrame(X, columns=list("abcd")),
        ),
    ],
    ids=["target encoder", "text columns", "sparse", "documents", "frames"],
)
def test_any_form_of_data_is_shared(model, data):
    assert shared(model, ALPHAS, data, y, return_train_score=True).reused == {FIRST_STEPS: 4}


def test_several_targets_no_target_and_an_estimators_own_score():
    assert shared(pipeline(StandardScaler()), ALPHAS, X, np.c_[y, -y]).reused == {FIRST_STEPS: 4}
    clusters = pipeline(StandardScaler(), final=KMeans(random_state=0, n_init=1))
    assert shared(clusters, {"model__n_clusters": [2, 3]}, X, None).reused == {FIRST_STEPS: 2}


def test_each_step_gets_its_own_fit_parameters():
    weights = {
        "step0__sample_weight": 1 + np.arange(120) % 3,
        "model__sample_weight": 1 + np.arange(120) % 5,
    }
    assert shared(pipeline(Counted()), ALPHAS, X, y, weights).reused == {FIRST_STEPS: 4}
    with pytest.raises(ValueError, match="does not accept the sample_weight"):
        search = throughput.GridSearchCV(pipeline(Counted()), ALPHAS, n_jobs=1, error_score="raise")
        search.fit(X, y, sample_weight=y)


def test_scorers_from_make_scorer_share_one_prediction(monkeypatch):
    calls, predict = [], Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda *given: calls.append(1) or predict(*given))
    scoring = {"own": make_scorer(mean_absolute_error), "r2": "r2"}
    search = throughput.GridSearchCV(
        pipeline(Counted()), ALPHAS, cv=2, scoring=scoring, refit=False, n_jobs=1
    )
    assert (search.fit(X, y).sharing_.reused, len(calls)) == ({FIRST_STEPS: 4}, 6)


def test_a_step_that_draws_without_a_seed_is_fitted_for_each_candidate():
    model = pipeline(FunctionTransformer(lambda X: X + np.random.normal(size=X.shape)))
    search = throughput.GridSearchCV(model, {"model__alpha": [1, 1.0]}, n_jobs=1).fit(X, y)
    assert len(set(search.cv_results_["mean_test_score"].round(6))) == 2
    assert "draws random numbers without a seed" in repr(search.sharing_)


@pytest.mark.parametrize(
    "options", [{"return_train_score": True}, {"scoring": ["accuracy", "roc_auc"]}], ids=str
)
def test_a_step_that_changes_rows_which_are_predicted_again_is_not_shared(options):
    def shift_in_place(X):
        X[:, 0] = X[:, 0] * 3 + 1
        return X

    model = pipeline(FunctionTransformer(shift_in_place), final=LogisticRegression())
    assert "when it is called again" in repr(
        shared(model, {"model__C": [1, 2]}, *table(0), **options)
    )


def test_a_kernel_as_the_data_and_a_pipeline_of_another_class_get_plain_fits():
    of_kernel = pipeline(KernelPCA(2, kernel="precomputed", random_state=0))
    assert shared(of_kernel, ALPHAS, X @ X.T, y).reused == {}

    class Resampling(Pipeline):
        """Like imbalanced-learn's, it changes the rows during a fit."""

        def fit(self, X, y):
            return super().fit(X[::2], y[::2])

    assert shared(Resampling(pipeline(StandardScaler()).steps), ALPHAS, X, y).reused == {}


def test_a_failing_candidate_has_its_own_error_and_the_others_still_share():
    grid = {"model__C": [1, -1, 2], "step0__with_mean": [True, "no"]}
    model = pipeline(StandardScaler(), final=LogisticRegression())
    sharing = shared(model, grid, *table(0), may_fail=True)
    assert (sharing.not_saved["they failed"], FIRST_STEPS in sharing.reused) == (8, True)


def test_a_sweep_says_what_it_saved_and_why_not_more(tmp_path):
    frame, grid = pd.DataFrame(X).assign(y=y), {"kernel": ["linear", "poly"], "gamma": [0.1, 0.2]}
    sweep = swept(tmp_path, frame, workload("svm.SVR"), grid, folds=2)
    for name in ("report.md", "report.html"):
        text = (sweep.path / name).read_text()
        assert "8 fits asked for: 6 trained, and 2 saved." in text
        assert "4 trained, because kernel is poly." in text
