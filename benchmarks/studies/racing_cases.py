"""The Optuna studies that `racing.py` times. Their data is as in `searches/random_cases.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.searches import everyday_cases, random_cases


class Study(NamedTuple):
    """What a study tunes. `data` returns X and y. `model` takes a trial and a count of threads."""

    data: Callable[[], tuple[Any, Any]]
    model: Callable[[Any, int | None], Any]
    scoring: str


def folds():
    from sklearn.model_selection import KFold

    return KFold(5, shuffle=True, random_state=0)


def first_rows(load, rows):
    """Return a function that loads only the start of X and y."""
    return lambda: tuple(part[:rows] for part in load())


def xgboost_params(trial):
    return {
        "n_estimators": trial.suggest_int("n_estimators", 100, 500),
        "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
        "max_depth": trial.suggest_int("max_depth", 3, 9),
        "min_child_weight": trial.suggest_float("min_child_weight", 1, 30, log=True),
        "subsample": trial.suggest_float("subsample", 0.6, 1),
        "colsample_bytree": trial.suggest_float("colsample_bytree", 0.5, 1),
        "reg_lambda": trial.suggest_float("reg_lambda", 0.1, 30, log=True),
    }


def xgboost_classifier(trial, threads):
    from xgboost import XGBClassifier

    return XGBClassifier(**xgboost_params(trial), n_jobs=threads, random_state=0)


def xgboost_regressor(trial, threads):
    from xgboost import XGBRegressor

    return XGBRegressor(**xgboost_params(trial), n_jobs=threads, random_state=0)


def lightgbm_classifier(trial, threads):
    from lightgbm import LGBMClassifier

    return LGBMClassifier(
        n_estimators=trial.suggest_int("n_estimators", 100, 500),
        learning_rate=trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
        num_leaves=trial.suggest_int("num_leaves", 8, 96),
        min_child_samples=trial.suggest_int("min_child_samples", 5, 80),
        colsample_bytree=trial.suggest_float("colsample_bytree", 0.5, 1),
        reg_lambda=trial.suggest_float("reg_lambda", 0.1, 30, log=True),
        n_jobs=threads,
        verbose=-1,
    )


def catboost_classifier(trial, threads):
    from catboost import CatBoostClassifier

    return CatBoostClassifier(
        iterations=trial.suggest_int("iterations", 60, 300),
        learning_rate=trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
        depth=trial.suggest_int("depth", 3, 7),
        l2_leaf_reg=trial.suggest_float("l2_leaf_reg", 0.3, 30, log=True),
        random_strength=trial.suggest_float("random_strength", 0.1, 10, log=True),
        thread_count=threads,
        verbose=0,
        allow_writing_files=False,
    )


def encoded_xgboost(trial, threads):
    return everyday_cases.scaled_and_encoded(xgboost_classifier(trial, threads))


def words_and_logistic_regression(trial, threads):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    final = LogisticRegression(C=trial.suggest_float("C", 0.01, 100, log=True))
    return make_pipeline(TfidfVectorizer(min_df=3), final)


def later_flights():
    """The last of the bundled flights, as a frame. The other study has the first."""
    return tuple(part[-15_000:] for part in everyday_cases.flights(None, "frame"))


def rare_delays():
    """Every fourth row of the airline's flights with 2% delayed."""
    return tuple(part[::4] for part in random_cases.rare_delays())


# The racing rule was chosen on these.
CHOSEN_ON = {
    "flights": Study(first_rows(random_cases.flights, 15_000), xgboost_classifier, "roc_auc"),
    "census": Study(first_rows(random_cases.census, 10_000), lightgbm_classifier, "roc_auc"),
    "wine": Study(random_cases.wine, xgboost_regressor, "r2"),
}
HELD_OUT = {
    "airline": Study(lambda: random_cases.airline(8_000), catboost_classifier, "roc_auc"),
    "pipeline": Study(later_flights, encoded_xgboost, "roc_auc"),
    "rare-delays": Study(rare_delays, lightgbm_classifier, "roc_auc"),
}
COSTLY_STEPS = {
    "words": Study(everyday_cases.docstrings, words_and_logistic_regression, "accuracy")
}
STUDIES = CHOSEN_ON | HELD_OUT | COSTLY_STEPS

FILES_NEEDED = {
    "census": random_cases.CENSUS_FILE,
    "wine": random_cases.WINE_FILE,
    "airline": random_cases.AIRLINE_FILE,
    "rare-delays": random_cases.AIRLINE_FILE,
}
PACKAGES_NEEDED = {"census": "lightgbm", "airline": "catboost", "rare-delays": "lightgbm"}
