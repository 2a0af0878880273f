"""Compare each feature that reads a table with the obvious pandas and scikit-learn code.

Each side is a whole process, and each figure is ours ÷ the obvious code's, as a median. Memory is
the peak of the sum of the processes' proportional set sizes. The obvious code is in
obvious_child.py. "one-row" is the time of one call in a warm process.
"""

import lzma
import sys
import time
from contextlib import chdir
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import click
import numpy as np
import pandas as pd
import tomli_w

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import in_pairs, ratios_of, with_range
from benchmarks.common.processes import THROUGHPUT, child_command, run_timed, run_watched
from benchmarks.searches.everyday_cases import FLIGHTS_FILE

OBVIOUS = child_command("tables/obvious_child.py")
LOAD = """
import sys
from pathlib import Path
from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.records.experiment import DataSpec
spec = DataSpec(path=sys.argv[1], target="delayed")
encode(load_table(spec, Path(), 2**40), spec).shuffled().save(Path("shared.bin"))
"""
RIDGE = {"kind": "sklearn", "estimator": "sklearn.linear_model.Ridge"}
ALPHAS = {"alpha": [0.1, 1, 10]}
FUNCTION = "from sklearn.linear_model import Ridge\ndef fit(job): return Ridge().fit(job.X, job.y)"
# Reading a process's memory takes some of a CPU, so it is done only this often.
SAMPLE_SECONDS = 0.2
ONE_ROW_CALLS = 300


@cache
def flights(rows):
    """Write a file of flights, repeated as often as the rows need, and return its name."""
    header, *lines = lzma.decompress(FLIGHTS_FILE.read_bytes()).splitlines(keepends=True)
    body = b"".join(lines[:rows])
    copies = max(1, rows // len(lines))

    name = f"flights-{rows}.csv"
    with Path(name).open("wb") as file:
        file.writelines([header, *[body] * copies])
    return name


@cache
def numbers(rows, columns, groups=0):
    """Write a file of made-up numbers, and return its name.

    The rows of a large file repeat, since writing distinct ones would take minutes.
    """
    random = np.random.default_rng(0)
    distinct = min(rows, max(1000, 2_000_000 // columns))
    frame = pd.DataFrame(random.normal(size=(distinct, columns)).round(3)).add_prefix("x")
    frame["y"] = (frame["x0"] + random.normal(size=distinct)).round(3)
    if groups:
        frame["key"] = random.permutation(distinct) % groups
    header, body = frame.to_csv(index=False).split("\n", 1)
    name = f"numbers-{rows}-{columns}-{groups}.csv"
    with Path(name).open("w") as file:
        file.writelines([header + "\n", *[body] * (rows // distinct)])
    return name


def sweep_command(data, workload, section, *options):
    """Write a sweep's experiment. Return a function that makes its command, with a new `--out`."""
    experiment = Path(mkdtemp(dir="."), "experiment.toml")
    target = "delayed" if data.startswith("flights") else "y"
    source = {"path": f"../{data}", "target": target}
    experiment.write_text(tomli_w.dumps({"data": source, "workload": workload, "sweep": section}))
    experiment.with_name("job.py").write_text(FUNCTION)
    return lambda: [*THROUGHPUT, "sweep", experiment, *options, "--out", mkdtemp(dir=".")]


def loading(rows):
    data = flights(rows)
    return lambda: [sys.executable, "-c", LOAD, data], [*OBVIOUS, "load", data]


def sweeping(rows, *options):
    data = numbers(rows, 10)
    return sweep_command(data, RIDGE, {"params": ALPHAS}, *options), [*OBVIOUS, "sweep", data]


def sweeping_groups(groups):
    data = numbers(50 * groups, 5, groups)
    section = {"by": "key", "params": ALPHAS, "fallback": False}
    ours = sweep_command(data, RIDGE, section, "--dashboard", "off")
    return ours, [*OBVIOUS, "sweep_groups", data]


def sweeping_a_function(groups):
    data = numbers(50 * groups, 5, groups)
    workload = {"kind": "function", "fit": "job.py:fit"}
    ours = sweep_command(data, workload, {"by": "key"}, "--dashboard", "off")
    return ours, [*OBVIOUS, "fit_groups", data]


def predicting(training, data, workload, section, obvious_fit, obvious_predict):
    """Train both sides on the file `training`, untimed. The job is to predict the file `data`."""
    sweep = sweep_command(training, workload, section, "--dashboard", "off")()
    run_folder = sweep[-1]
    run_timed(sweep)
    run_timed([*OBVIOUS, obvious_fit, training])

    def ours():
        Path("ours.csv").unlink(missing_ok=True)
        return [*THROUGHPUT, "predict", run_folder, data, "--out", "ours.csv"]

    return ours, [*OBVIOUS, obvious_predict, data]


def predicting_flights(rows):
    section = {"params": {"rounds": [50]}, "folds": 2}
    steps = "fit_flights", "predict_flights"
    return predicting(flights(20_000), flights(rows), {"kind": "xgboost"}, section, *steps)


def predicting_wide(rows):
    section = {"params": {"alpha": [1]}, "folds": 2}
    return predicting(numbers(1000, 1000), numbers(rows, 1000), RIDGE, section, "fit", "predict")


def predicting_groups(rows, groups):
    training = numbers(10 * groups, 5, groups)
    section = {"by": "key", "folds": 2, "fallback": False}
    steps = "fit_groups", "predict_groups"
    return predicting(training, numbers(rows, 5, groups), RIDGE, section, *steps)


# Each job writes its files. It returns a function that makes our command, and the obvious command.
JOBS = {
    "load-10k": lambda: loading(10_000),
    "load-1m": lambda: loading(1_000_000),
    "load-10m": lambda: loading(10_000_000),
    "sweep-10k": lambda: sweeping(10_000, "--dashboard", "off"),
    "sweep-2m": lambda: sweeping(2_000_000, "--dashboard", "off"),
    "sweep-dashboard": lambda: sweeping(2_000_000),
    "sweep-groups": lambda: sweeping_groups(2000),
    "sweep-function": lambda: sweeping_a_function(5000),
    "predict-1k": lambda: predicting_flights(1000),
    "predict-2m": lambda: predicting_flights(2_000_000),
    "predict-wide": lambda: predicting_wide(40_000),
    "predict-groups": lambda: predicting_groups(2_000_000, 20_000),
}
JOB_NAMES = [*JOBS, "one-row"]


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("jobs", JOB_NAMES)
@pairs_option(3)
def command(jobs, pairs):
    with TemporaryDirectory() as folder, chdir(folder):
        for name in jobs or JOB_NAMES:
            if name == "one-row":
                compare_one_row()
            else:
                compare(name, pairs)


def compare(name, pairs):
    make_our_command, obvious_command = JOBS[name]()

    def run_side(side):
        side_command = make_our_command() if side == "ours" else obvious_command
        return run_watched(side_command, SAMPLE_SECONDS)

    runs = in_pairs(run_side, ["ours", "obvious"], pairs)
    our_seconds, our_bytes = zip(*runs["ours"], strict=True)
    obvious_seconds, obvious_bytes = zip(*runs["obvious"], strict=True)
    time_ratio = with_range(ratios_of(our_seconds, obvious_seconds), average=median)
    memory_ratio = median(ratios_of(our_bytes, obvious_bytes))
    print(
        f"{name}: time {time_ratio} of {median(obvious_seconds):.1f} s, "
        f"memory {memory_ratio:.2f}× of {median(obvious_bytes) / 1e6:,.0f} MB"
    )


def compare_one_row():
    """Time `PerGroup` on one row at a time, against looking its model up in a dict."""
    from sklearn.linear_model import Ridge
    from xgboost import XGBRegressor

    import throughput

    frame = pd.read_csv(numbers(5000, 5, 100))
    y = frame.pop("y")
    cases = {
        "xgboost": (XGBRegressor(), frame),
        "xgboost with a category": (
            XGBRegressor(enable_categorical=True),
            frame.assign(x1=(frame["x1"] > 0).astype(str).astype("category")),
        ),
        "Ridge": (Ridge(), frame),
    }
    for name, (estimator, X) in cases.items():
        model = throughput.PerGroup(estimator, "key").fit(X, y)
        by_key = dict(model.models_)
        model.predict(X)

        ratios = []
        for number in range(ONE_ROW_CALLS):
            row = X.iloc[[number]]
            start = time.perf_counter()
            model.predict(row)
            middle = time.perf_counter()
            by_key[row["key"].iloc[0]].predict(row.drop(columns="key"))
            obvious_seconds = time.perf_counter() - middle
            ratios.append((middle - start) / obvious_seconds)
        milliseconds = 1000 * obvious_seconds
        print(f"one row, {name}: time {median(ratios):.2f}× of about {milliseconds:.1f} ms")
