"""Early stopping on a part of each fold's training rows."""

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from support import sweeping
from xgboost import XGBClassifier

import throughput
from throughput.search.training.early_stopping import EarlyStopped

X, y = make_classification(400, 8, flip_y=0.3, random_state=0)
MODELS = {
    "n_estimators": [
        XGBClassifier(n_estimators=500),
        LGBMClassifier(n_estimators=500, verbose=-1),
        GradientBoostingClassifier(n_estimators=500, random_state=0),
    ],
    "max_iter": [HistGradientBoostingClassifier(max_iter=500, random_state=0)],
}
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

    stopped = EarlyStopped(clone(model).set_params(learning_rate=0.2), patience=5)
    folds = [
        Pipeline([*steps, ("last", clone(stopped))]).fit(
            X[train], y[train], **{"last__sample_weight": weights[train]} if steps else {}
        )
        for train, _ in KFold(2).split(X)
    ]
    assert results["mean_rounds"][0] == np.mean([fold[-1].rounds_ for fold in folds]) < 100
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


def test_a_class_of_one_row_stays_among_the_training_rows():
    labels = np.where(np.arange(400) == 7, 2, y)
    assert list(EarlyStopped(XGBClassifier(), 3).fit(X, labels).classes_) == [0, 1, 2]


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
    assert EarlyStopped(XGBClassifier(), 3).fit(X, np.c_[y, 1 - y]).predict(X).shape == (400, 2)
