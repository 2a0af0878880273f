"""Times one side's cross-validation of one job: its first call, and later ones.

Arguments: JOB SIDE. The side is "ours", or the `n_jobs` of scikit-learn's function.
"""

import json
import sys
import time
from statistics import median

from benchmarks.searches import everyday_cases

# A later call is repeated for about this long.
AGAIN_SECONDS = 1.5
# A job whose first call is longer than this gets no later one.
LONG_SECONDS = 8


def tree():
    from sklearn.tree import DecisionTreeClassifier

    return [DecisionTreeClassifier()], everyday_cases.bundled("breast_cancer")


def small_xgboost():
    from xgboost import XGBClassifier

    return [XGBClassifier(n_estimators=20)], everyday_cases.bundled("breast_cancer")


def svm():
    from sklearn.svm import SVC

    return [SVC()], everyday_cases.bundled("digits")


def forest():
    from sklearn.ensemble import RandomForestClassifier

    return [RandomForestClassifier()], everyday_cases.bundled("digits")


def lightgbm():
    from lightgbm import LGBMClassifier

    return [LGBMClassifier(n_estimators=300, verbose=-1)], everyday_cases.flights(None, "codes")


def gradient_boosting():
    from sklearn.ensemble import GradientBoostingClassifier

    return [GradientBoostingClassifier(n_estimators=250)], everyday_cases.flights(None, "codes")


def predictions():
    from lightgbm import LGBMClassifier
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from xgboost import XGBClassifier

    models = [
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(StandardScaler(), KNeighborsClassifier(25)),
        RandomForestClassifier(60),
        XGBClassifier(n_estimators=200),
        LGBMClassifier(n_estimators=200, verbose=-1),
    ]
    return models, everyday_cases.flights(25_000, "codes")


# Each job returns its models, and their X and y.
JOBS = {
    job.__name__: job
    for job in (tree, small_xgboost, svm, forest, lightgbm, gradient_boosting, predictions)
}


def cross_validate(name, side, model, X, y):
    """Do a job for one of its models. Our imports are here so that they are timed."""
    from sklearn import model_selection

    if side == "ours":
        import throughput

        if name == "predictions":
            options = {"scoring": "roc_auc", "return_predictions": "predict_proba"}
            return throughput.cross_validate(model, X, y, **options)
        return throughput.cross_val_score(model, X, y)
    if side == "-1" and type(model).__module__.startswith("lightgbm"):
        model.set_params(n_jobs=1)  # Otherwise each worker's would take every core.
    if name == "predictions":
        model_selection.cross_val_predict(model, X, y, method="predict_proba", n_jobs=int(side))
        return model_selection.cross_val_score(model, X, y, scoring="roc_auc", n_jobs=int(side))
    return model_selection.cross_val_score(model, X, y, n_jobs=int(side))


def main(name, side):
    """Print the seconds of the first call, and the median of some later ones."""
    import sklearn.model_selection  # noqa: F401

    models, (X, y) = JOBS[name]()

    def seconds_of_call(shift):
        """Each call has other values, so that none can reuse the work of an earlier one."""
        shifted = X + shift
        start = time.perf_counter()
        for model in models:
            cross_validate(name, side, model, shifted, y)
        return time.perf_counter() - start

    seconds = {"once": seconds_of_call(0)}
    if seconds["once"] < LONG_SECONDS and name != "predictions":
        later = []
        while sum(later) < AGAIN_SECONDS:
            later.append(seconds_of_call(len(later) + 1))
        seconds["again"] = median(later)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
