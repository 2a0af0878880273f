"""Early stopping on a part of each fold's training rows."""

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.metrics import accuracy_score, log_loss, make_scorer
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.validation import has_fit_parameter
from support import sweeping
from xgboost import XGBClassifier

import throughput
from throughput.search.training.hold_out import FoldsRule, hold_outs

X, y = make_classification(400, 8, flip_y=0.3, random_state=0)
MODELS = {
    "n_estimators": [
        XGBClassifier(n_estimators=500),
        LGBMClassifier(n_estimators=500, verbose=-1),
        GradientBoostingClassifier(n_estimators=500, random_state=0),
    ],
    "max_iter": [HistGradientBoostingClassifier(max_iter=500, random_state=0)],
}
if not has_fit_parameter(HistGradientBoostingClassifier(), "X_val"):  # It is then refused.
    del MODELS["max_iter"]
EACH = [(name, model) for name, models in MODELS.items() for model in models]


# LightGBM 4.6 makes scikit-learn 1.6 give this warning at every prediction.
@pytest.mark.filterwarnings("error", "ignore:X does not have valid feature names")
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize(("name", "model"), EACH, ids=lambda value: type(value).__name__)
def test_each_fit_stops_and_the_refit_has_their_mean_rounds(name, model, in_pipeline):
    steps, prefix = ([("scale", StandardScaler())], "last__") if in_pipeline else ([], "")
    whole = Pipeline([*steps, ("last", model)]) if steps else model
    grid, weights = {f"{prefix}learning_rate": [0.2, 0.4]}, np.linspace(1, 2, 400)
    options = {"cv": KFold(2), "scoring": "roc_auc", "early_stopping_rounds": 5, "n_jobs": 1}
    search = throughput.GridSearchCV(whole, grid, **options)
    results = search.fit(X, y, **{f"{prefix}sample_weight": weights} if steps else {}).cv_results_

    assert 1 <= results["mean_rounds"][0] < 100
    assert results["params"] == [{f"{prefix}learning_rate": rate} for rate in (0.2, 0.4)]
    rounds = round(results["mean_rounds"][search.best_index_])
    assert search.best_params_[prefix + name] == rounds
    assert type(search.best_estimator_) is type(whole)
    assert search.best_estimator_.get_params()[prefix + name] == rounds


def test_a_folds_test_rows_play_no_part_in_when_it_stops():
    def rounds(labels):
        options = {"cv": [(np.arange(300), np.arange(300, 400))], "early_stopping_rounds": 5}
        search = throughput.GridSearchCV(XGBClassifier(), {}, refit=False, n_jobs=1, **options)
        return search.fit(X, labels).cv_results_["mean_rounds"][0]

    assert rounds(y) == rounds(np.where(np.arange(400) < 300, y, 1 - y))


def stopped(model, labels=y, fit_params=None, **options):
    options = {"cv": 2, "early_stopping_rounds": 5, "n_jobs": 1, "error_score": "raise"} | options
    return throughput.GridSearchCV(model, {}, **options).fit(X, labels, **fit_params or {})


@pytest.mark.parametrize("rule", [FoldsRule("in order"), FoldsRule(groups=np.arange(400) // 8)])
@pytest.mark.parametrize("test", [np.arange(8), np.arange(392, 400)])
def test_a_class_of_one_row_stays_among_the_training_rows(rule, test):
    train = np.setdiff1d(np.arange(400), test)
    labels = np.where(np.arange(400) == train[-1], 2, y)
    ((kept, held_out),) = hold_outs([(train, test)], 400, labels, rule)
    assert set(labels[train[kept]]) == {0, 1, 2}
    assert len(held_out) > 20
    assert not set(kept) & set(held_out)


def test_the_latest_moments_are_held_out_whole_and_after_the_folds_own_gap():
    times = np.random.default_rng(0).permutation(np.arange(400) // 4)
    train, test = np.flatnonzero(times < 80), np.flatnonzero(times >= 83)
    ((kept, held_out),) = hold_outs([(train, test)], 400, None, FoldsRule(times=times))
    assert set(times[train[held_out]]) == set(range(68, 80))
    assert set(times[train[kept]]) == set(range(65))
    assert len(held_out) == 48


@pytest.mark.parametrize("name", ["GroupKFold", "its splits", "sweep", "sweep by"])
def test_groups_that_a_model_can_tell_apart_do_not_make_it_go_on(name, tmp_path):
    random = np.random.default_rng(0)
    groups = random.permutation(np.arange(900) // 10)
    rows = random.normal(size=(90, 4))[groups] + random.normal(0, 0.02, (900, 4))
    labels = random.integers(2, size=90)[groups]
    if name.startswith("sweep"):
        frame = pd.DataFrame(rows).add_prefix("x").assign(y=labels, person=groups, shop="a")
        section = {"split": {"groups": "person"}, "early_stopping_rounds": 5}
        section |= {"by": "shop"} if name == "sweep by" else {}
        data = {"drop": ["person"]}
        sweep = sweeping.swept(
            tmp_path, frame, sweeping.xgboost(200), {"eta": [0.1]}, data, **section
        )
        rounds = sweep.table["stopped_at_round"][0]
    else:
        cv = (
            GroupKFold(5)
            if name == "GroupKFold"
            else list(GroupKFold(5).split(rows, labels, groups))
        )
        model = XGBClassifier(n_estimators=200, learning_rate=0.1)
        search = throughput.GridSearchCV(model, {}, cv=cv, early_stopping_rounds=5, n_jobs=1)
        search.fit(rows, labels, groups=groups if name == "GroupKFold" else None)
        rounds = search.best_params_["n_estimators"]
    assert rounds < 15


def test_gradient_boosting_stops_by_the_rule_of_its_own_early_stopping():
    model = GradientBoostingClassifier(n_estimators=300, learning_rate=0.3, random_state=0)
    search = stopped(model, cv=[(np.arange(300), np.arange(300, 400))])
    whole = clone(model).fit(X[:255], y[:255])
    losses = [2 * log_loss(y[255:300], own) for own in whole.staged_predict_proba(X[255:300])]
    expected = next(n + 1 for n in range(5, 300) if losses[n] + 1e-4 >= max(losses[n - 5 : n]))
    assert search.best_params_ == {"n_estimators": expected}


def test_a_pipelines_first_steps_never_see_the_held_out_rows():
    class Counting(StandardScaler):
        def fit(self, X, y=None):
            counts.append(len(X))
            return super().fit(X)

    counts = []
    model = Pipeline([("scale", Counting()), ("last", XGBClassifier())])
    for scoring in (None, lambda fitted, *_: fitted[0].n_samples_seen_):
        stopped(model, cv=TimeSeriesSplit(2, test_size=100), refit=False, scoring=scoring)
    assert sorted(counts) == [170, 170, 255, 255]


def test_routed_weights_reach_the_held_out_rows_through_a_pipeline():
    weights = np.where(y, 9.0, 1.0)
    steps = [("same", FunctionTransformer()), ("last", GradientBoostingClassifier(random_state=0))]
    expected = stopped(Pipeline(steps), fit_params={"last__sample_weight": weights})
    with sklearn.config_context(enable_metadata_routing=True):
        steps[1][1].set_fit_request(sample_weight=True)
        scorer = make_scorer(accuracy_score).set_score_request(sample_weight=False)
        found = stopped(Pipeline(steps), fit_params={"sample_weight": weights}, scoring=scorer)
    assert (found.best_params_, found.best_score_) == (expected.best_params_, expected.best_score_)


@pytest.mark.parametrize("setting", [{"is_unbalance": True}, {"class_weight": "balanced"}])
def test_a_model_that_favours_a_rare_class_is_not_stopped_for_that(setting):
    rare = (X[:, :4].sum(axis=1) > np.quantile(X[:, :4].sum(axis=1), 0.9)) + 1
    model = LGBMClassifier(learning_rate=0.03, num_leaves=4, verbose=-1, **setting)
    assert stopped(model, rare, early_stopping_rounds=20).best_params_["n_estimators"] > 30


@pytest.mark.parametrize(
    ("model", "fit_params", "reason"),
    [
        (XGBClassifier(booster="dart"), {}, "dart"),
        (XGBClassifier(booster="gblinear"), {}, "gblinear"),
        (XGBClassifier(callbacks=[xgboost.callback.EarlyStopping(rounds=2)]), {}, "callbacks"),
        (XGBClassifier(objective=lambda y, margins: (margins - y, y * 0 + 1)), {}, "no metric"),
        (XGBClassifier(), {"xgb_model": "first.json"}, "another model"),
        (LGBMClassifier(boosting_type="dart"), {}, "dart"),
        (LGBMClassifier(boost="dart"), {}, "dart"),
        (LGBMClassifier(objective="ova", is_unbalance=True), {}, "each of its classes"),
        (LGBMClassifier(), {"callbacks": [lightgbm.early_stopping(2)]}, "callbacks"),
    ],
)
def test_what_cannot_be_stopped_exactly_is_refused(model, fit_params, reason):
    with pytest.raises(throughput.InputError, match=f"early_stopping_rounds: .*{reason}"):
        stopped(model, fit_params=fit_params)


def test_folds_of_an_unknown_kind_are_refused_if_no_other_fold_shows_how_to_split():
    cv = list(KFold(2, shuffle=True, random_state=0).split(X))
    with pytest.raises(throughput.InputError, match="give the search their groups"):
        stopped(XGBClassifier(), cv=cv)
    assert stopped(XGBClassifier(), cv=cv, fit_params={"groups": np.arange(400)}).best_score_ > 0.6


@pytest.mark.parametrize("step", [None, FunctionTransformer(lambda X: X)])
def test_a_search_in_each_group_stops_early_whatever_the_labels(step):
    def best(labels):
        model = Pipeline([("first", step), ("last", XGBClassifier())])
        search = throughput.GridSearchCV(model, {}, cv=2, early_stopping_rounds=3)
        with joblib.parallel_config(backend="sequential"):
            model = throughput.PerGroup(search, "key", fallback=False).fit(frame, labels)
        return model.models_[0].best_params_, model.models_[0].best_score_

    frame = pd.DataFrame(X).add_prefix("x").assign(key=0)
    assert best(np.where(y, "yes", "no")) == best(y)


def test_a_level_that_only_held_out_rows_have_does_not_fail_the_fit():
    levels = np.where(np.arange(400) == 290, 7, y)[:, None]
    model = Pipeline([("encode", OneHotEncoder()), ("last", XGBClassifier())])
    options = {"cv": [(np.arange(300), np.arange(300, 400))], "error_score": "raise", "n_jobs": 1}
    search = throughput.GridSearchCV(model, {}, early_stopping_rounds=3, **options)
    assert search.fit(levels, y).best_score_ == 1


def test_a_sweep_saves_a_model_of_the_rounds_at_which_it_stopped(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=np.where(y, "late", "early"))
    workload, params = sweeping.xgboost(rounds=500), {"eta": [0.2, 0.4]}
    sweep = sweeping.swept(tmp_path, frame, workload, params, early_stopping_rounds=5)
    saved = joblib.load(sweep.path / "model.joblib")[-1].estimator_
    assert saved.get_booster().num_boosted_rounds() == sweep.table["stopped_at_round"][0] < 100


@pytest.mark.filterwarnings("ignore:Found `num_iterations`")
def test_the_refit_has_its_rounds_under_any_name_and_a_scorer_sees_the_model():
    def first_importance(model, *_):
        return model.feature_importances_[0]

    options = {"cv": 2, "scoring": first_importance, "early_stopping_rounds": 3, "n_jobs": 1}
    model = LGBMClassifier(num_iterations=200, verbose=-1)
    search = throughput.GridSearchCV(model, {}, **options).fit(X, y)
    assert search.best_estimator_.booster_.num_trees() == search.best_params_["n_estimators"] < 200
    assert search.best_score_ >= 0


def test_several_labels_a_row():
    assert stopped(XGBClassifier(), np.c_[y, 1 - y]).predict(X).shape == (400, 2)
