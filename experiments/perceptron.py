"""A `command` workload: a training program that knows nothing of `throughput`."""

import argparse
import random
import time

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=20)
arguments = parser.parse_args()

random.seed(arguments.seed)
rows = [[random.gauss(0, 1) for _ in range(20)] for _ in range(3000)]
labels = [1 if row[0] + row[1] > 0 else -1 for row in rows]

start = time.perf_counter()
weights = [0.0] * 20
for _ in range(arguments.epochs):
    for row, label in zip(rows, labels, strict=True):
        if label * sum(w * x for w, x in zip(weights, row, strict=True)) <= 0:
            weights = [w + label * x for w, x in zip(weights, row, strict=True)]
print(f"trained in {time.perf_counter() - start:.4f} s")
