"""Forecasts and law fits on published tables. Usage: curves.py TABLE.csv...

A table of load and throughput gets the Universal Scalability Law. szilard/GBM-perf's timings, with
the columns rows_millions, tool, threads and seconds, get a forecast of each inner point from the
others on one socket.
"""

import sys

import pandas as pd

from throughput.analysis.curves import fit_law, interpolate

CORES_IN_A_SOCKET = 48

for path in sys.argv[1:]:
    table = pd.read_csv(path)
    if "throughput" in table:
        alpha, beta, gamma, _ = fit_law(list(table.iloc[:, 0]), list(table.throughput))
        print(f"{path}: α {alpha:.7f}, β {beta:.7f}, γ {gamma:.5f}")
        continue
    errors = []
    for _, runs in table[table.threads <= CORES_IN_A_SOCKET].groupby(["rows_millions", "tool"]):
        curve = runs.groupby("threads").seconds.agg(lambda times: times.prod() ** (1 / len(times)))
        for threads in curve.index[1:-1]:
            rest = curve.drop(threads)
            errors.append(abs(interpolate(rest.index, rest, threads) / curve[threads] - 1))
    print(f"{path}: median error {pd.Series(errors).median():.1%} over {len(errors)} points")
