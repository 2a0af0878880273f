"""A plan from a sample of stores, beside the real run of all. Usage: nightly.py [STORES] [SAMPLE]

The stores are made up, and their sizes differ about as real ones' do. Times are whole commands'.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
from common import THROUGHPUT

STORES = int(sys.argv[1]) if sys.argv[1:] else 4000
SAMPLE = int(sys.argv[2]) if sys.argv[2:] else 200
EXPERIMENT = """
[data]
path = "{name}.csv"
target = "sales"
[workload]
kind = "xgboost"
rounds = 20
[sweep]
by = "store"
folds = 3
params = {{ eta = [0.1, 0.3] }}
"""


def write_stores(folder):
    generator = np.random.default_rng(0)
    days = generator.lognormal(5, 0.8, STORES).astype(int) + 20
    table = pd.DataFrame(generator.random((days.sum(), 3)).round(3), columns=["a", "b", "c"])
    table["sales"] = (table["a"] * table["b"] + generator.normal(0, 0.1, len(table))).round(3)
    table["store"] = np.repeat(np.arange(STORES), days)
    sample = table[table["store"].isin(generator.choice(STORES, SAMPLE, replace=False))]
    for name, rows in (("all", table), ("sample", sample)):
        rows.to_csv(folder / f"{name}.csv", index=False)
        (folder / f"{name}.toml").write_text(EXPERIMENT.format(name=name))


def swept(folder, *arguments):
    """Return the command's seconds, and the most memory that it and its workers held."""
    start = time.perf_counter()
    command = [*THROUGHPUT, "sweep", *arguments, "--dashboard", "off"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, cwd=folder, **quiet)
    peak_bytes = 0
    while True:
        try:
            assert process.wait(1) == 0
            return time.perf_counter() - start, peak_bytes
        except psutil.TimeoutExpired:
            peak_bytes = max(peak_bytes, held_bytes(process))


def held_bytes(process):
    try:
        return sum(own.memory_full_info().pss for own in [process, *process.children(True)])
    except psutil.Error:  # One of them has just ended.
        return 0


def compare(folder, title, plan_options, sweep_options):
    command = [*THROUGHPUT, "plan", "sample", "--models", str(STORES), "--json", *plan_options]
    (plan,) = json.loads(subprocess.check_output(command, cwd=folder))["plans"]
    seconds, peak_bytes = swept(folder, "all.toml", *sweep_options)
    low, high = plan["seconds_interval"]
    print(
        f"{title}: planned {plan['seconds']:.1f} s ({low:.1f}–{high:.1f}) and "
        f"{plan['memory'] / 1e6:.0f} MB; took {seconds:.1f} s and {peak_bytes / 1e6:.0f} MB",
        flush=True,
    )


with TemporaryDirectory() as name:
    write_stores(folder := Path(name))
    swept(folder, "sample.toml", "--out", "sample")
    compare(folder, "search", [], ["--out", "search"])
    compare(folder, "retrain", ["--retrain"], ["--params-from", "search", "--retrain"])
