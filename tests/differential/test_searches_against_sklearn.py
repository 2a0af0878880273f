"""Searches and cross-validation against scikit-learn's, and early stopping against a library's."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import model_selection as ms
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler
from sklearn.utils import _safe_indexing
from support import draws
from support.draws import Draw, assert_same

import throughput
from throughput.search.engine.backends import thread_limits

ROWS = 200
GRIDS = {
    "linear": {"tol": [1e-4, 0.1]},
    "svm": {"C": [0.1, 3]},
    "tree": {"max_depth": [2, 30]},
    "forest": {"n_estimators": [2, 5], "max_depth": [2, None]},
    "boosting": {"n_estimators": [2, 5]},
    "histograms": {"max_iter": [2, 5]},
    "xgboost": {"n_estimators": [2, 5], "max_depth": [1, 3]},
    "lightgbm": {"n_estimators": [2, 5], "num_leaves": [3, 6]},
    "catboost": {"iterations": [2, 5], "learning_rate": [0.3]},
}


def unsorted(X):
    """Every cell is stored, in falling order of its column."""
    indices = np.tile(np.arange(X.shape[1])[::-1], len(X))
    starts = np.arange(0, X.size + 1, X.shape[1])
    return sparse.csr_matrix((X[:, ::-1].ravel(), indices, starts))


FORMS = {
    "array": np.asarray,
    "float32": lambda X: X.astype(np.float32),
    "pandas": lambda X: pd.DataFrame(X, np.arange(len(X))[::-1]).add_prefix("x"),
    "polars": lambda X: pl.DataFrame(X),
    "sparse": lambda X: sparse.csr_matrix(X * (X > -0.5)),
    "unsorted": unsorted,
}
SPLITTERS = {
    "three": 3,
    "shuffled": ms.KFold(2, shuffle=True, random_state=0),
    "random": ms.ShuffleSplit(2, random_state=0, test_size=0.3),
    "groups": ms.GroupKFold(3),
    "time": ms.TimeSeriesSplit(2, gap=5),
    "predefined": ms.PredefinedSplit(np.arange(ROWS) % 4),
}

# These test each row once.
PARTITIONS = ("three", "shuffled", "groups", "predefined")


class Case:
    def __init__(self, draw, names, rounds=6):
        X = draw.numpy.normal(size=(ROWS, 4))
        signal = X[:, 0] + X[:, 1] * X[:, 2] + draw.numpy.normal(size=ROWS)
        self.y, self.classes = draws.target(draw, signal)
        self.name = draw.pick("estimator", names)
        if self.name == "xgboost" and self.classes:
            self.y = np.unique(self.y, return_inverse=True)[1]
        self.final = draws.estimators(self.classes, rounds)[self.name]
        forms = dict(FORMS)
        if self.name == "histograms":
            del forms["sparse"], forms["unsorted"]
        self.given = draw.pick("form", forms)(X)
        # xgboost alone would train on an unsorted matrix wrongly.
        self.X = self.given.sorted_indices() if sparse.issparse(self.given) else self.given
        self.prefix = "last__" if draw.maybe("pipeline") else ""
        self.splitter = draw.pick("splitter", list(SPLITTERS))
        self.groups = draw.numpy.integers(20, size=ROWS) if self.splitter == "groups" else None
        self.params = {}
        if draw.maybe("weights"):
            self.params["sample_weight"] = draw.numpy.uniform(1, 3, ROWS)
        offset = {"xgboost": "base_margin", "lightgbm": "init_score"}.get(self.name)
        if offset and self.classes < 3 and draw.maybe("offsets", 0.3):
            self.params[offset] = draw.numpy.normal(size=ROWS)

    @property
    def estimator(self):
        steps = [("scale", MaxAbsScaler()), ("last", self.final)]
        return Pipeline(steps) if self.prefix else self.final

    def fit(self, search):
        params = {self.prefix + name: value for name, value in self.params.items()}
        X = self.given if type(search).__module__.startswith("throughput") else self.X
        with thread_limits(1):
            return search.fit(X, self.y, groups=self.groups, **params)

    def call(self, function, model, **options):
        params = {self.prefix + name: value for name, value in self.params.items()}
        X = self.given if function.__module__.startswith("throughput") else self.X
        cv = SPLITTERS[self.splitter]
        with thread_limits(1):
            return function(model, X, self.y, groups=self.groups, cv=cv, params=params, **options)


@pytest.mark.filterwarnings("ignore")
@draws.draws(10)
def test_a_search_has_scikit_learns_scores_and_model(seed, tmp_path):
    draw = Draw(seed)
    case = Case(draw, list(GRIDS))
    grid = {case.prefix + name: values for name, values in GRIDS[case.name].items()}
    metrics = ["accuracy", "f1_macro"] if case.classes else ["r2", "neg_mean_absolute_error"]
    options = {"cv": SPLITTERS[case.splitter], "error_score": "raise"}
    options |= draw.pick("scoring", [{}, {"scoring": metrics, "refit": metrics[1]}])
    options["return_train_score"] = draw.maybe("training scores", 0.3)
    name = draw.pick("class", ["GridSearchCV", "RandomizedSearchCV"])
    if name == "RandomizedSearchCV":
        options |= {"n_iter": 2, "random_state": seed}
    own = {"n_jobs": 1, "prune": draw.maybe("prune", 0.2)}
    own["cache"] = tmp_path if draw.maybe("cache", 0.3) else None
    own["return_predictions"] = case.splitter in PARTITIONS and draw.maybe("predictions")

    expected = case.fit(getattr(ms, name)(case.estimator, grid, **options))
    for _ in range(2 if own["cache"] else 1):
        found = case.fit(getattr(throughput, name)(case.estimator, grid, **options, **own))
        is_finished = ~found.cv_results_.get("pruned", np.zeros(1, bool))
        for key in (key for key in expected.cv_results_ if key.startswith("split")):
            differences = abs(found.cv_results_[key] - expected.cv_results_[key])
            assert np.all((differences < 1e-9) | ~is_finished), key
        if is_finished.all():
            assert found.best_params_ == expected.best_params_
            assert_same(found.predict(case.X), expected.predict(case.X))
        if own["return_predictions"]:
            best = clone(case.estimator).set_params(**found.best_params_)
            predictions = case.call(ms.cross_val_predict, best)
            assert_same(found.predictions_[found.best_index_], predictions)
    assert not own["cache"] or found.sharing_.trained == 0


@pytest.mark.filterwarnings("ignore")
@draws.draws(16)
def test_cross_validation_has_scikit_learns_scores_and_predictions(seed, tmp_path):
    """Each call comes twice, so that the second may reuse the first's work."""
    draw = Draw(seed)
    case = Case(draw, list(GRIDS))
    model = case.estimator
    if draw.maybe("own step", 0.3):
        model = Pipeline([("own", FunctionTransformer(doubled)), ("last", case.final)])
        case.prefix = "last__"
    metrics = ["accuracy", "f1_macro"] if case.classes else ["r2", "neg_mean_absolute_error"]
    options = {"scoring": draw.pick("scoring", [None, metrics, own_score]), "error_score": "raise"}
    options["return_train_score"] = draw.maybe("training scores", 0.3)
    options["return_estimator"] = draw.maybe("models", 0.2)
    own = draw.pick("where", [{}, {}, {"n_jobs": 1}])
    own["cache"] = tmp_path if draw.maybe("cache", 0.3) else None
    methods = ["predict", "predict_proba", "decision_function"]
    method = draw.pick("method", [name for name in methods if hasattr(model, name)])
    has_predictions = case.splitter in PARTITIONS
    expected = case.call(ms.cross_validate, model, **options)
    predictions = has_predictions and case.call(ms.cross_val_predict, model, method=method)

    for _ in range(2):
        found = case.call(
            throughput.cross_validate,
            model,
            return_predictions=has_predictions and method,
            **options,
            **own,
        )
        assert found.keys() - {"predictions"} == expected.keys()
        for key in (key for key in expected if key.startswith(("test_", "train_"))):
            np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=1e-9)
        for ours, theirs in zip(
            *(one.get("estimator", []) for one in (found, expected)), strict=True
        ):
            assert_same(ours.predict(case.X), theirs.predict(case.X))
        if has_predictions:
            assert_same(found["predictions"], predictions)
            alone = case.call(throughput.cross_val_predict, model, method=method, **own)
            assert_same(alone, predictions)
            assert found["predictions"].dtype == alone.dtype == predictions.dtype


def doubled(X):
    return X * 2


def own_score(model, X, y):
    return model.score(X, y)


def held_out(case, splits, fold):
    """Return a fold's kept and held-out rows. Only random ones are taken from our own code."""
    train = splits[fold][0]
    if case.splitter == "time":
        count = int(0.15 * len(train))
        return train[: -count - 5], train[-count:]
    if case.splitter == "three":
        classes = case.y[train] if case.classes else np.zeros(len(train))
        of_each = (train[classes == label] for label in np.unique(classes))
        last = np.concatenate([rows[len(rows) - int(0.15 * len(rows)) :] for rows in of_each])
        return np.setdiff1d(train, last), np.sort(last)
    if case.splitter == "predefined":
        return np.intersect1d(train, splits[fold - 1][0]), splits[fold - 1][1]
    from throughput.search.training import hold_out

    rule = hold_out.FoldsRule("shuffled", case.groups)
    kept, held = hold_out.hold_outs(splits, ROWS, case.y if case.classes else None, rule)[fold]
    if case.groups is not None:
        assert not set(case.groups[train[kept]]) & set(case.groups[train[held]])
    return train[kept], train[held]


def stopped_by_its_library(case, kept, held, positive_weight):
    """Return a model that was fitted with its library's own early stopping, and its rounds."""
    model = clone(case.final)
    X, X_held = (_safe_indexing(case.X, rows) for rows in (kept, held))
    steps = []
    if case.prefix:
        steps = [("scale", MaxAbsScaler())]
        X = steps[0][1].fit_transform(X)
        X_held = steps[0][1].transform(X_held)
    params = {name: values[kept] for name, values in case.params.items()}
    weights = case.params.get("sample_weight", np.ones(ROWS))[held]
    weights = weights * np.where(case.y[held] == np.unique(case.y)[-1], positive_weight, 1)
    offsets = case.params.get("base_margin", case.params.get("init_score"))
    offsets = [None if offsets is None else offsets[held]]
    if case.name == "xgboost":
        params |= {"sample_weight_eval_set": [weights], "base_margin_eval_set": offsets}
        model.set_params(early_stopping_rounds=3)
        model.fit(X, case.y[kept], eval_set=[(X_held, case.y[held])], verbose=False, **params)
        rounds = model.best_iteration + 1
    elif case.name == "lightgbm":
        params |= {"eval_sample_weight": [weights], "eval_init_score": offsets}
        params["callbacks"] = [lightgbm.early_stopping(3, verbose=False)]
        model.fit(X, case.y[kept], eval_set=[(X_held, case.y[held])], **params)
        rounds = model.best_iteration_
    else:
        params |= {"X_val": X_held, "y_val": case.y[held], "sample_weight_val": weights}
        model.set_params(early_stopping=True, n_iter_no_change=3)
        rounds = model.fit(X, case.y[kept], **params).n_iter_
    return Pipeline([*steps, ("last", model)]), rounds


@pytest.mark.filterwarnings("ignore")
@draws.draws(12)
def test_early_stopping_is_the_librarys_own_on_rows_that_follow_the_folds(seed):
    draw = Draw(seed)
    case = Case(draw, ["xgboost", "lightgbm", "histograms"], rounds=40)
    case.final.set_params(learning_rate=0.3)
    positive_weight = 4 if case.classes == 2 and draw.maybe("weighs a class") else 1
    if positive_weight > 1 and case.name == "histograms":
        case.final.set_params(class_weight={0: 1, 1: 4})
    elif positive_weight > 1 and case.name == "lightgbm" and draw.maybe("by label"):
        case.final.set_params(class_weight={np.unique(case.y).tolist()[-1]: 4})
    elif positive_weight > 1:
        case.final.set_params(scale_pos_weight=4)
    if case.name == "lightgbm" and draw.maybe("alias"):
        case.final.set_params(**{draw.pick("rounds", ["max_iter", "num_trees", "nrounds"]): 30})
    # A callable shares no work, so both ways of training are drawn. It is given no weights.
    is_weighted = not case.prefix and "sample_weight" in case.params
    scoring = own_score if draw.maybe("own scorer") or is_weighted else None
    cv = ms.check_cv(SPLITTERS[case.splitter], case.y, classifier=bool(case.classes))
    # It is another step's parameter that is searched, so that the first steps are shared.
    grid = {"last__random_state": [0, 1]} if case.prefix else {}
    options = {"cv": SPLITTERS[case.splitter], "scoring": scoring, "error_score": "raise"}
    search = throughput.GridSearchCV(
        case.estimator, grid, early_stopping_rounds=3, n_jobs=1, **options
    )
    results = case.fit(search).cv_results_

    splits = list(cv.split(case.y, case.y, case.groups))
    stops = []
    for fold, (_, test) in enumerate(splits):
        with thread_limits(1):
            model, rounds = stopped_by_its_library(
                case, *held_out(case, splits, fold), positive_weight
            )
        stops.append(rounds)
        score = model.score(_safe_indexing(case.X, test), case.y[test])
        assert results[f"split{fold}_test_score"][0] == pytest.approx(score, abs=1e-9)
    assert results["mean_rounds"][0] == pytest.approx(np.mean(stops))

    refit = search.best_estimator_[-1] if case.prefix else search.best_estimator_
    trained = {
        "xgboost": lambda: refit.get_booster().num_boosted_rounds(),
        "lightgbm": lambda: refit.booster_.current_iteration(),
        "histograms": lambda: refit.n_iter_,
    }
    assert trained[case.name]() == round(results["mean_rounds"][search.best_index_])
