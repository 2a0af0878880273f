"""Times one search on a GPU. Arguments: MODULE ROWSxFEATURES, where the module has the class."""

import json
import sys
from importlib import import_module
from time import perf_counter

import numpy as np

GRID = {"n_estimators": [100, 200], "max_depth": [4, 6, 8], "learning_rate": [0.05, 0.1]}


def main(module, size):
    from xgboost import XGBClassifier

    rows, features = map(int, size.split("x"))
    generator = np.random.default_rng(0)
    X = generator.random((rows, features), np.float32)
    y = X[:, :5].sum(axis=1) + generator.normal(size=rows) > 2.5
    model = XGBClassifier(device="cuda")
    search = import_module(module).GridSearchCV(model, GRID, cv=4, scoring="roc_auc")

    start = perf_counter()
    search.fit(X, y)
    seconds = perf_counter() - start

    # xgboost falls back to the CPU without an error.
    from throughput.workloads.gpu_threads import require_gpu

    require_gpu(search.best_estimator_.get_booster())

    scores = search.cv_results_["mean_test_score"].tolist()
    layout = str(getattr(search, "layout_", ""))
    print(json.dumps({"seconds": seconds, "scores": scores, "layout": layout}))


if __name__ == "__main__":
    main(*sys.argv[1:])
