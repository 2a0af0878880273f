"""`PerGroup` against a loop over the groups, which is given new rows in their training types."""

import pickle
import shutil

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import GridSearchCV, KFold
from support import draws
from support.draws import Draw, assert_same

import throughput

ROWS = 240
# Each library's names for the offsets of the training rows and of an evaluation set.
OFFSETS = {
    "xgboost": ("base_margin", "base_margin_eval_set"),
    "lightgbm": ("init_score", "eval_init_score"),
}
EVAL_WEIGHTS = {"xgboost": "sample_weight_eval_set", "lightgbm": "eval_sample_weight"}


class Case:
    def __init__(self, draw):
        self.draw = draw
        self.X, signal = draws.features(draw, ROWS)
        self.groups = draw.numpy.integers(4, size=ROWS)
        self.keys = pd.DataFrame({"key": draw.pick("key", draws.KEYS)(self.groups)})
        self.y, classes = draws.target(draw, signal * (1 + self.groups % 2) - 3 * (self.groups % 2))
        if classes == 3 and draw.maybe("a group lacks a class"):
            labels = np.unique(self.y)
            self.y[(self.groups == 0) & (self.y == labels[1])] = labels[0]
        self.has_classes = bool(classes)
        self.name = draw.pick("estimator", list(draws.estimators(classes)))
        self.estimator = draws.estimators(classes)[self.name]
        self.prefix = ""
        self.offsets = None
        self.has_eval_set = False
        takes_frames = self.name in ("xgboost", "lightgbm", "catboost", "histograms")
        if takes_frames and draw.maybe("bare", 0.7):
            self._use_bare_estimator(classes)
        else:
            self.estimator = draws.own_steps(self.estimator)
            self.prefix = "last__"
        self.weights = draw.numpy.uniform(1, 3, ROWS) if draw.maybe("weights") else None
        is_plain = self.offsets is None and not self.has_eval_set and self.weights is None
        self.is_search = classes == 2 and is_plain and draw.maybe("search")

    def _use_bare_estimator(self, classes):
        draw = self.draw
        is_category = self.X["level"].dtype == "category" and self.name != "catboost"
        self.X = self.X[["price", "count", "level"] if is_category else ["price", "count"]]
        if self.name in OFFSETS and classes < 3 and draw.maybe("offsets"):
            self.offsets = draw.numpy.normal(size=ROWS)
        self.has_eval_set = self.name != "histograms" and draw.maybe("eval_set")
        if self.has_eval_set:
            self.estimator.set_params(early_stopping_rounds=1, learning_rate=0.9)

    def model(self, positive):
        if not self.is_search:
            return clone(self.estimator)
        scoring = make_scorer(f1_score, pos_label=positive)
        grid = {f"{self.prefix}random_state": [0]} if self.name != "catboost" else {}
        if self.name in OFFSETS:
            grid = {f"{self.prefix}learning_rate": [0.001, 0.8]}
        return GridSearchCV(self.estimator, grid, scoring=scoring, cv=KFold(2))

    def fit_params(self, X, y, train, test):
        params = {}
        if self.weights is not None:
            params[f"{self.prefix}sample_weight"] = self.weights[train]
        if self.offsets is not None:
            params[OFFSETS[self.name][0]] = self.offsets[train]
        if self.has_eval_set:
            params["eval_set"] = [(X.iloc[test], y[test])]
            if self.weights is not None and self.name in EVAL_WEIGHTS:
                params[EVAL_WEIGHTS[self.name]] = [self.weights[test]]
            if self.offsets is not None:
                params[OFFSETS[self.name][1]] = [self.offsets[test]]
        return params

    def by_loop(self, train, test):
        """Return each method's answers for the test rows, by group, and the group's classes."""
        for group in range(4):
            own_train, own_test = (rows[self.groups[rows] == group] for rows in (train, test))
            classes = np.unique(self.y[own_train]) if self.has_classes else None
            y = self.y
            known = own_test if classes is None else own_test[np.isin(y[own_test], classes)]
            positive = np.unique(self.y)[0]
            is_numbered = self.has_classes and self.name == "xgboost"
            if is_numbered:
                y, positive = np.searchsorted(classes, y), 0
            params = self.fit_params(self.X, y, own_train, known)
            model = self.model(positive).fit(self.X.iloc[own_train], y[own_train], **params)
            predictions = np.ravel(model.predict(self.X.iloc[own_test]))
            yield group, model, classes, classes[predictions] if is_numbered else predictions


@pytest.mark.filterwarnings("ignore")
@draws.draws(16)
def test_each_row_gets_what_its_groups_own_model_gives(seed, tmp_path):
    draw = Draw(seed)
    case = Case(draw)
    train, test = np.arange(180), np.arange(180, ROWS)
    X = pd.concat([case.keys, case.X], axis=1)
    X.index = draw.numpy.permutation(ROWS) // 2
    cache = tmp_path / "cache" if draw.maybe("cache", 0.3) else None
    by = draw.pick("by", ["key", ["key"]])
    model = throughput.PerGroup(case.model(np.unique(case.y)[0]), by, cache=cache, fallback=False)
    with joblib.parallel_config(backend="sequential"):
        for _ in range(2 if cache else 1):
            model.fit(X.iloc[train], case.y[train], **case.fit_params(X, case.y, train, test))
    if cache:
        shutil.rmtree(cache)
    if draw.maybe("pickled"):
        model = pickle.loads(pickle.dumps(model))

    new = X.iloc[test]
    if case.prefix and draw.maybe("a gap"):
        new = draws.with_a_gap(new)
    new = draw.pick("form", draws.FORMS)(new)
    assert not any(model.fallback_reasons(new))
    predictions = model.predict(new)[: len(test)]
    for group, own, classes, expected in case.by_loop(train, test):
        is_own = case.groups[test] == group
        rows = case.X.iloc[test[is_own]]
        assert_same(predictions[is_own], expected)
        if case.is_search:
            stored = model.models_[case.keys["key"][case.groups == group].tolist()[0]]
            assert_same(stored.cv_results_["mean_test_score"], own.cv_results_["mean_test_score"])
        assert hasattr(model, "decision_function") == hasattr(own, "decision_function")
        for method in ("predict_proba", "decision_function"):
            if not hasattr(own, method) or len(classes) == 1:
                continue
            found = getattr(model, method)(new)[: len(test)][is_own]
            answers = getattr(own, method)(rows)
            if found.ndim == 2:
                found = found[:, np.isin(model.classes_, classes)]
            assert_same(found[:, 1] if found.ndim > answers.ndim else found, answers)
