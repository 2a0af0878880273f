"""A grid search of xgboost on a GPU: our speed ÷ that of scikit-learn's class, and the scores' gap.

gpu_search.py [PAIRS [ROWS×FEATURES ...]]. Each search is a process of its own. Its `fit` is timed,
with CUDA's start and the refit. The goals are 3× on 100,000 rows, 6× on 500,000, and a gap of 1e-7.
"""

import json
import subprocess
import sys
from importlib import import_module
from time import perf_counter

import numpy as np
from common import ratio_in_pairs

SIZES = ["100000x8", "500000x50"]
GRID = {"n_estimators": [100, 200], "max_depth": [4, 6, 8], "learning_rate": [0.05, 0.1]}


def search_here(package, size):
    from xgboost import XGBClassifier

    from throughput.workloads.gpu_threads import require_gpu

    rows, features = map(int, size.split("x"))
    generator = np.random.default_rng(0)
    X = generator.random((rows, features), np.float32)
    y = X[:, :5].sum(axis=1) + generator.normal(size=rows) > 2.5
    model = XGBClassifier(device="cuda")
    search = import_module(package).GridSearchCV(model, GRID, cv=4, scoring="roc_auc")
    start = perf_counter()
    search.fit(X, y)
    seconds = perf_counter() - start
    require_gpu(search.best_estimator_.get_booster())
    return {
        "seconds": seconds,
        "scores": search.cv_results_["mean_test_score"].tolist(),
        "layout": str(getattr(search, "layout_", "")),
    }


def compare(size, pairs):
    found = {}

    def speed_of(package):
        def speed():
            command = [sys.executable, __file__, "--here", package, size]
            found[package] = json.loads(subprocess.check_output(command))
            return 1 / found[package]["seconds"]

        return speed

    ratio = ratio_in_pairs(speed_of("throughput"), speed_of("sklearn.model_selection"), pairs)
    ours, theirs = found["throughput"], found["sklearn.model_selection"]
    gap = np.abs(np.subtract(ours["scores"], theirs["scores"])).max()
    print(
        f"{size}: {ratio} times as fast at {ours['layout']} ({ours['seconds']:.1f} s against "
        f"{theirs['seconds']:.1f}). The scores differ by at most {gap:.1e}.",
        flush=True,
    )
    return gap <= 1e-7


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps(search_here(*sys.argv[2:])))
    else:
        pairs, *sizes = sys.argv[1:] or ["3"]
        agree = [compare(size, int(pairs)) for size in sizes or SIZES]
        sys.exit(0 if all(agree) else 1)
