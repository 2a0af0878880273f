"""`cross_val_score` with no options against scikit-learn's at its best `n_jobs`.

Usage: cross_validation.py [PAIRS] [JOB...]. Each figure is our speed ÷ scikit-learn's.

"once" is the time of one call in a new process, with the imports that the function needs beyond
scikit-learn's own. "again" is that of a later call in the same process, on other values, when
joblib's workers are warm. The job "predictions" wants the scores and the out-of-fold predictions of
five models, for which scikit-learn needs two calls each.
"""

import json
import subprocess
import sys
import time
from statistics import geometric_mean, median

import everyday

# A later call is repeated for about this long, and a job that is longer gets none.
AGAIN_SECONDS = 1.5
LONG_SECONDS = 8


def tree():
    from sklearn.tree import DecisionTreeClassifier

    return [DecisionTreeClassifier()], everyday.bundled("breast_cancer")


def small_xgboost():
    from xgboost import XGBClassifier

    return [XGBClassifier(n_estimators=20)], everyday.bundled("breast_cancer")


def svm():
    from sklearn.svm import SVC

    return [SVC()], everyday.bundled("digits")


def forest():
    from sklearn.ensemble import RandomForestClassifier

    return [RandomForestClassifier()], everyday.bundled("digits")


def lightgbm():
    from lightgbm import LGBMClassifier

    return [LGBMClassifier(n_estimators=300, verbose=-1)], everyday.flights(None, "codes")


def gradient_boosting():
    from sklearn.ensemble import GradientBoostingClassifier

    return [GradientBoostingClassifier(n_estimators=250)], everyday.flights(None, "codes")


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
    return models, everyday.flights(25_000, "codes")


JOBS = {
    job.__name__: job
    for job in (tree, small_xgboost, svm, forest, lightgbm, gradient_boosting, predictions)
}


def call(name, side, model, X, y):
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


def run_one(name, side):
    """Print the time of the first call, and the median of some later ones."""
    import sklearn.model_selection  # noqa: F401

    models, (X, y) = JOBS[name]()

    def seconds(shift):
        shifted = X + shift
        start = time.perf_counter()
        for model in models:
            call(name, side, model, shifted, y)
        return time.perf_counter() - start

    once = seconds(0)
    later = []
    while once < LONG_SECONDS and name != "predictions" and sum(later) < AGAIN_SECONDS:
        later.append(seconds(len(later) + 1))
    print(json.dumps({"once": once} | ({"again": median(later)} if later else {})))


def timed(name, side):
    command = [sys.executable, __file__, "--one", name, side]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main(pairs="3", *names):
    for name in names or JOBS:
        # One job at a time can't win on a long fit that has no threads of its own.
        peers = ["-1"] if name == "gradient_boosting" else ["1", "-1"]
        runs = []
        for pair in range(int(pairs)):
            runs.append({side: timed(name, side) for side in ["ours", *peers][:: (-1) ** pair]})
        for kind in runs[0]["ours"]:
            usual = {peer: median(run[peer].get(kind, 1e9) for run in runs) for peer in peers}
            best = min(usual, key=usual.get)
            speeds = [run[best][kind] / run["ours"][kind] for run in runs]
            print(
                f"{name}, {kind}: {geometric_mean(speeds):.2f}× ({min(speeds):.2f}–"
                f"{max(speeds):.2f}); scikit-learn took {usual[best]:.3g} s at n_jobs={best}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
