"""Compare `PerGroup` with a loop over `groupby` that uses `joblib.Parallel(n_jobs=-1)`.

Each side is a whole process that reads a CSV file, trains and saves its models. Memory is the peak
of the sum of its processes' proportional set sizes, in runs of their own since reading it is slow.
The peer's models have one thread each. `PerGroup` also trains a model of all rows, which the peer
does not.

\b
unequal   training xgboost on the flights of each destination
linear    training Ridge on 5,000 made-up groups
function  the same, as a sweep of a function
predict   predicting with the models of unequal and linear
scale     10,000 and 100,000 groups, and the caller's memory as the models grow
"""

from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import click
import joblib
import numpy as np
import pandas as pd

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import ratio_in_pairs
from benchmarks.common.processes import THROUGHPUT, child_command, run_timed, run_watched
from benchmarks.searches.everyday_cases import FLIGHTS_FILE

PARTS = ("unequal", "linear", "function", "predict", "scale")
MEMORY_PAIRS = 3
SAMPLE_SECONDS = 0.05
FUNCTION_SWEEP = """
data = { path = "linear.csv", target = "y" }
workload = { kind = "function", fit = "job.py:fit" }
sweep = { by = "key" }
"""
FUNCTION = """
from sklearn.linear_model import Ridge
def fit(job):
    return Ridge().fit(job.X, job.y)
"""


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", PARTS)
@pairs_option(5)
def command(parts, pairs):
    with TemporaryDirectory() as folder, chdir(folder):
        for part in parts or PARTS:
            if part == "function":
                compare_function(pairs)
            elif part == "predict":
                compare_predicting(pairs)
            elif part == "scale":
                scale_up()
            else:
                compare_training(part, pairs)


def compare_training(case, pairs):
    write_data(case)
    compare(speed, "ours", "peer", case, pairs)
    compare(peak_bytes, "ours", "peer", case, min(pairs, MEMORY_PAIRS))


def compare_function(pairs):
    write_data("linear")
    Path("function.toml").write_text(FUNCTION_SWEEP)
    Path("job.py").write_text(FUNCTION)
    compare(speed, "sweep", "peer", "linear", pairs)
    for side in ("sweep", "peer"):
        peak_bytes(side, "linear")


def compare_predicting(pairs):
    for case in ("unequal", "linear"):
        write_data(case)
        for side in ("ours", "peer"):
            speed(side, case)  # This trains and saves the side's models.
        compare(speed, "ours-predict", "peer-predict", case, pairs)
        gap = abs(joblib.load("ours.predictions") - joblib.load("peer.predictions")).max()
        print(f"  the largest difference between their predictions: {gap}")


def scale_up():
    """The memory is the caller's alone, with models of about 1 kB and of 100 kB."""
    for groups in (10_000, 100_000):
        write_data("linear", groups)
        speed("ours", "linear")

    write_data("linear", 10_000)
    for side in ("small-models", "large-models"):
        peak_bytes(side, "linear", with_workers=False)


def compare(measure, side, peer, case, pairs):
    ratio = ratio_in_pairs(partial(measure, side, case), partial(measure, peer, case), pairs)
    print(f"  {case}, {side}: {measure.__name__} ÷ the peer's: {ratio}")


def speed(side, case):
    seconds = run_timed(command_of(side, case)).seconds
    print(f"    {side}: {seconds:.2f} s")
    return 1 / seconds


def peak_bytes(side, case, with_workers=True):
    run = run_watched(command_of(side, case), SAMPLE_SECONDS, with_workers)
    print(f"    {side}: {run.peak_bytes / 1e6:.0f} MB")
    return run.peak_bytes


def command_of(side, case):
    if side == "sweep":
        options = ["--dashboard", "off", "--out", mkdtemp(dir=".")]
        return [*THROUGHPUT, "sweep", "function.toml", *options]
    return child_command("tables/groups_child.py", side, case)


def write_data(case, groups=5000):
    """Write CASE.csv, whose groups are in the column "key" and whose target is "y"."""
    frame = flights_by_destination() if case == "unequal" else made_up_groups(groups)
    frame.to_csv(f"{case}.csv", index=False)
    sizes = frame.groupby("key").size()
    print(f"{case}: {len(sizes):,} groups of {sizes.min():,} to {sizes.max():,} rows")


def flights_by_destination():
    """Return the flights as numbers, without the destinations that have only one class."""
    frame = pd.read_csv(FLIGHTS_FILE).rename(columns={"dest": "key", "delayed": "y"})
    for name in frame.select_dtypes(exclude="number").columns.drop("key"):
        frame[name] = pd.factorize(frame[name], sort=True)[0]
    return frame[frame.groupby("key")["y"].transform("nunique") == 2]


def made_up_groups(groups):
    """Return groups of 20 to 80 rows, whose rows are mixed."""
    random = np.random.default_rng(0)
    sizes = random.integers(20, 81, groups)
    keys = random.permutation(np.repeat(np.arange(groups), sizes))
    frame = pd.DataFrame(random.normal(size=(len(keys), 5)).round(3), columns=list("abcde"))
    return frame.assign(key=keys, y=(frame["a"] * (keys % 7) + frame["b"]).round(3))
