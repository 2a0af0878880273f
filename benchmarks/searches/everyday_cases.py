"""The everyday searches that `everyday.py` times, and their data.

A case imports only what its search needs, since imports are part of the time.
"""

import ast
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

FLIGHTS_FILE = Path(__file__).parents[2] / "throughput/data/flights.csv.xz"
CATEGORIES = ["month", "day", "weekday", "carrier", "origin", "dest"]
NUMBERS = ["sched_dep_time", "distance"]
DOCSTRINGS_PER_PACKAGE = 1200
SHORT_DOCSTRING_LENGTH = 200


class Search(NamedTuple):
    """A search class's arguments. With `n_iter` among the options, the search is a random one."""

    estimator: Any
    grid: Any
    options: dict[str, Any]


def flights(rows, form):
    """Return X and y of the first flights, or of all. `form` is "frame", "codes" or "one-hot"."""
    import pandas as pd
    from scipy import sparse

    frame = pd.read_csv(FLIGHTS_FILE, nrows=rows)
    y = (frame.pop("delayed") == "Y").to_numpy(int)
    if form == "codes":
        codes = {name: pd.factorize(frame[name], sort=True)[0] for name in CATEGORIES}
        return frame.assign(**codes).to_numpy(float), y
    if form == "one-hot":
        return sparse.csr_matrix(pd.get_dummies(frame).to_numpy("float32")), y
    return frame, y


def docstrings():
    """Return long docstrings of four installed packages, each labelled with its package."""
    texts = []
    labels = []
    for label, package in enumerate(["numpy", "scipy", "pandas", "sklearn"]):
        long_texts = [
            text for text in _docstrings_of(package) if len(text) > SHORT_DOCSTRING_LENGTH
        ]
        sample = long_texts[:DOCSTRINGS_PER_PACKAGE]
        texts += sample
        labels += [label] * len(sample)
    return texts, labels


def _docstrings_of(package):
    folder = Path(find_spec(package).origin).parent
    files = sorted(file for file in folder.rglob("*.py") if "tests" not in file.parts)
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                yield ast.get_docstring(node) or ""


def bundled(name):
    """Return X and y of a data set that comes with scikit-learn."""
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")(return_X_y=True)


def scaled_and_encoded(final):
    """Return a pipeline that prepares a frame of flights for a final model."""
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((StandardScaler(), NUMBERS), (encoder, CATEGORIES))
    return Pipeline([("columns", columns), ("model", final)])


def of_model(**grid):
    """Address a grid to a pipeline's step named "model"."""
    return {f"model__{name}": values for name, values in grid.items()}


def random_forest():
    from sklearn.ensemble import RandomForestClassifier

    grid = {
        "n_estimators": [50, 100, 200],
        "max_depth": [10, None],
        "min_samples_split": [2, 5],
        "min_samples_leaf": [1, 4],
    }
    return Search(RandomForestClassifier(random_state=0), grid, {"cv": 3, "scoring": "roc_auc"})


def extra_trees():
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import QuantileTransformer

    steps = [
        ("quantiles", QuantileTransformer(random_state=0)),
        ("model", ExtraTreesClassifier(random_state=0)),
    ]
    grid = of_model(n_estimators=[100, 200, 300], max_features=["sqrt", "log2", 0.3])
    return Search(Pipeline(steps), grid, {"cv": 5})


def xgboost_pipeline():
    from xgboost import XGBClassifier

    grid = of_model(n_estimators=[100, 200, 300], max_depth=[3, 5, 7], learning_rate=[0.05, 0.1])
    return Search(scaled_and_encoded(XGBClassifier()), grid, {"cv": 5, "scoring": "roc_auc"})


def xgboost_random():
    from scipy.stats import loguniform, randint, uniform
    from xgboost import XGBClassifier

    space = {
        "n_estimators": randint(50, 300),
        "max_depth": randint(3, 9),
        "learning_rate": loguniform(0.01, 0.3),
        "subsample": uniform(0.6, 0.4),
    }
    options = {"n_iter": 20, "random_state": 0, "cv": 3, "scoring": "roc_auc"}
    return Search(XGBClassifier(), space, options)


def lightgbm():
    from lightgbm import LGBMClassifier

    grid = {
        "n_estimators": [100, 200],
        "max_depth": [4, 8],
        "num_leaves": [31, 63],
        "subsample": [0.8, 1.0],
        "learning_rate": [0.05, 0.1],
    }
    # Each of scikit-learn's workers would otherwise take every core, and it would need minutes.
    return Search(LGBMClassifier(n_jobs=1, verbose=-1), grid, {"cv": 3, "scoring": "roc_auc"})


def gradient_boosting():
    from sklearn.ensemble import GradientBoostingClassifier

    grid = {"n_estimators": [50, 100, 200], "max_depth": [3, 4, 5], "learning_rate": [0.05, 0.1]}
    return Search(GradientBoostingClassifier(random_state=0), grid, {"cv": 3, "scoring": "roc_auc"})


def histogram_boosting():
    from sklearn.ensemble import HistGradientBoostingClassifier

    grid = {"max_iter": [100, 200, 300], "max_depth": [3, 6, None], "learning_rate": [0.03, 0.1]}
    model = HistGradientBoostingClassifier(random_state=0)
    return Search(model, grid, {"cv": 5, "scoring": "roc_auc"})


def svc():
    from sklearn.svm import SVC

    grid = of_model(C=[0.1, 1, 10], gamma=["scale", 0.1, 0.01], kernel=["rbf", "linear"])
    return Search(scaled_and_encoded(SVC()), grid, {"cv": 5, "scoring": "roc_auc"})


def neighbours():
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    model = Pipeline([("scale", StandardScaler()), ("model", KNeighborsClassifier())])
    grid = of_model(n_neighbors=[3, 5, 7, 11, 15, 21], weights=["uniform", "distance"], p=[1, 2])
    return Search(model, grid, {"cv": 5})


def text():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline

    model = Pipeline([("words", TfidfVectorizer()), ("model", LogisticRegression(max_iter=1000))])
    grid = of_model(C=[0.01, 0.1, 1, 10, 100], class_weight=[None, "balanced"])
    return Search(model, grid, {"cv": 5})


def small_tree():
    from sklearn.tree import DecisionTreeClassifier

    grid = {
        "max_depth": [3, 5, 10, None],
        "criterion": ["gini", "entropy"],
        "min_samples_leaf": [1, 2, 5],
    }
    return Search(DecisionTreeClassifier(random_state=0), grid, {"cv": 5})


def xgboost_rounds():
    from xgboost import XGBClassifier

    grid = {
        "max_depth": [4, 6, 8],
        "learning_rate": [0.05, 0.2],
        "n_estimators": [50, 100, 150, 200],
    }
    return Search(XGBClassifier(random_state=0), grid, {"cv": 3, "scoring": "roc_auc"})


def under_a_second():
    from sklearn.linear_model import Ridge

    return Search(Ridge(), {"alpha": [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]}, {"cv": 5})


def trivial_fits():
    from sklearn.linear_model import Ridge

    return Search(Ridge(), {"alpha": [number / 100 for number in range(1, 401)]}, {"cv": 5})


# Each search, with the function that loads its data and that function's arguments.
SUITE = {
    random_forest: (flights, 5_000, "codes"),
    extra_trees: (bundled, "digits"),
    xgboost_pipeline: (flights, 20_000, "frame"),
    xgboost_random: (flights, 50_000, "one-hot"),
    lightgbm: (flights, 50_000, "codes"),
    gradient_boosting: (flights, 7_000, "codes"),
    histogram_boosting: (flights, 10_000, "codes"),
    svc: (flights, 4_000, "frame"),
    neighbours: (flights, 15_000, "codes"),
    text: (docstrings,),
    small_tree: (bundled, "breast_cancer"),
}
OTHERS = {
    xgboost_rounds: (flights, 100_000, "one-hot"),
    under_a_second: (bundled, "diabetes"),
    trivial_fits: (bundled, "diabetes"),
}
CASES = {case.__name__: case for case in SUITE | OTHERS}
SUITE_NAMES = [case.__name__ for case in SUITE]
PACKAGES_NEEDED = {"lightgbm": "lightgbm"}


def data_for(name):
    """Return a case's X and y."""
    load, *arguments = (SUITE | OTHERS)[CASES[name]]
    return load(*arguments)


def search_for(name, module, **extra_options):
    """Return a case's unfitted search, as the class of a module such as `throughput`."""
    estimator, grid, options = CASES[name]()
    search_class = module.RandomizedSearchCV if "n_iter" in options else module.GridSearchCV
    return search_class(estimator, grid, **options, **extra_options)
