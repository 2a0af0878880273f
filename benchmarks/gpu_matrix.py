"""Which of xgboost's matrices trains a model on a GPU soonest, from an array in the host's memory.

The `xgboost` workload takes a DMatrix there, since a QuantileDMatrix of host data is binned on the
CPU. Each figure is another way's time ÷ that one's, with one CPU thread.
"""

from importlib.util import find_spec
from time import perf_counter

import numpy as np
import xgboost
from common import ratio_in_pairs

from throughput.workloads.boosting import require_gpu

ROWS, FEATURES, ROUNDS = 400_000, 50, 30


def timed(make_matrix):
    def seconds():
        start = perf_counter()
        require_gpu(xgboost.train({"device": "cuda", "nthread": 1}, make_matrix(), ROUNDS))
        return perf_counter() - start

    return seconds


def main():
    X = np.random.default_rng(0).random((ROWS, FEATURES), np.float32)
    y = X[:, :5].sum(axis=1)
    usual = timed(lambda: xgboost.DMatrix(X, y, nthread=1))
    others = {"QuantileDMatrix": lambda: xgboost.QuantileDMatrix(X, y, nthread=1)}
    if find_spec("cupy"):
        import cupy

        others["QuantileDMatrix of a CuPy copy"] = lambda: xgboost.QuantileDMatrix(
            cupy.asarray(X), cupy.asarray(y)
        )
    usual()  # This one starts CUDA.
    print(f"DMatrix: {usual():.2f} s for {ROWS:,} rows × {FEATURES} features", flush=True)
    for name, make_matrix in others.items():
        print(f"{name}: {ratio_in_pairs(timed(make_matrix), usual, 3)}", flush=True)


if __name__ == "__main__":
    main()
