"""Whole processes, start-up included: `throughput.GridSearchCV` against its peers.

Usage: search.py [PAIRS] [CASE[:PEER]...]. Each pair runs every contestant once, in turn. "ours" is
the class as it comes, "workers" is the class given a layout, and "command" is `throughput sweep`.
"""

import compileall
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
FLIGHTS = {"max_depth": [4, 6, 8]}
CASES = {
    "rounds": FLIGHTS | {"learning_rate": [0.05, 0.2], "n_estimators": [50, 100, 150, 200]},
    "dense": {"max_depth": [3, 5], "subsample": [0.7, 1], "n_estimators": [60, 120, 180, 240]},
    "no-rounds": FLIGHTS
    | {"learning_rate": [0.05, 0.1, 0.2], "min_child_weight": [1, 10], "subsample": [0.8, 1]},
    "forest": {"max_depth": [6, 10, 14], "min_samples_leaf": [1, 10, 50], "n_estimators": [30, 60]},
    "one-thread": {"max_depth": [2, 3, 4], "learning_rate": [0.1, 0.3], "n_estimators": [30, 50]},
}
ALL_PEERS = ("processes", "threads", "optuna")
PEERS = dict.fromkeys(CASES, ("processes",)) | {"rounds": ALL_PEERS, "dense": ALL_PEERS}
OURS = dict.fromkeys(CASES, ("ours",)) | {"rounds": ("ours", "workers", "command")}


def data_for(case):
    if case == "dense":
        from sklearn.datasets import make_classification

        return make_classification(30_000, 40, n_informative=20, flip_y=0.1, random_state=0)
    from throughput.data.encode import encode
    from throughput.data.load import load_table
    from throughput.records.experiment import DataSpec

    flights = encode(load_table(DataSpec(), Path(), 2**40), DataSpec())
    return flights.X, flights.y


def search(case, contestant):
    """Run one search with a refit, and return its best score."""
    from sklearn.model_selection import GridSearchCV, cross_val_score

    if case == "forest":
        from sklearn.ensemble import RandomForestClassifier as Model
    elif case == "one-thread":
        from sklearn.ensemble import GradientBoostingClassifier as Model
    else:
        from xgboost import XGBClassifier as Model
    (X, y), grid = data_for(case), CASES[case]
    model, options = Model(random_state=0), {"cv": 3, "scoring": "roc_auc"}
    if contestant == "optuna":
        import optuna

        def objective(trial):
            params = {
                name: trial.suggest_categorical(name, values) for name, values in grid.items()
            }
            one_thread = Model(random_state=0, n_jobs=1, **params)
            return cross_val_score(one_thread, X, y, **options).mean()

        optuna.logging.disable_default_handler()
        study = optuna.create_study(direction="maximize")
        for values in itertools.product(*grid.values()):
            study.enqueue_trial(dict(zip(grid, values, strict=True)))
        study.optimize(objective, n_trials=len(study.trials), n_jobs=-1)
        model.set_params(**study.best_params).fit(X, y)
        return study.best_value
    if contestant in ("ours", "workers"):
        from throughput import GridSearchCV
    if contestant == "workers":
        options["layout"] = f"{len(os.sched_getaffinity(0))}x1"
    n_jobs = -1 if contestant == "processes" else None
    return GridSearchCV(model, grid, n_jobs=n_jobs, **options).fit(X, y).best_score_


def best_score(case, contestant):
    if contestant != "command":
        return float(subprocess.check_output([sys.executable, __file__, "--one", case, contestant]))
    with TemporaryDirectory() as folder:
        sweep = ["sweep", ROOT / "experiments/sweep.toml", "--json", "--out", Path(folder, "run")]
        command = [sys.executable, "-m", "throughput", *sweep]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["best_score"]


def timed(case, contestant):
    start = time.perf_counter()
    score = best_score(case, contestant)
    return time.perf_counter() - start, score


def compare(case, pairs):
    case, _, only = case.partition(":")
    peers = [only] if only else PEERS[case]
    names = [*OURS[case], *peers]
    runs = [{name: timed(case, name) for name in names[:: (-1) ** pair]} for pair in range(pairs)]
    # The command shuffles its folds, so its score is close to the others' and not equal.
    scores = [score for run in runs for name, (_, score) in run.items() if name != "command"]
    assert max(scores) - min(scores) < 1e-6, scores
    for ours in OURS[case]:
        print(f"{case}: {ours} took {geometric_mean(run[ours][0] for run in runs):.1f} s")
        for peer in peers:
            ratios = sorted(run[peer][0] / run[ours][0] for run in runs)
            spread = f"{ratios[0]:.2f}–{ratios[-1]:.2f}, {pairs} pairs"
            print(f"  {geometric_mean(ratios):.2f}× the speed of {peer} ({spread})", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(search(*sys.argv[2:]))
    else:
        # Installing a package compiles it, as it did the peers, but an editable install does not.
        compileall.compile_dir(ROOT / "throughput", quiet=1)
        for case in sys.argv[2:] or CASES:
            compare(case, int(sys.argv[1]) if sys.argv[1:] else 3)
