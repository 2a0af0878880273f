"""Each feature that reads a table, beside the obvious pandas and scikit-learn code.

Usage: features.py [PAIRS] [JOB...]. Each side is a whole process, and each figure is ours ÷ the
obvious code's, as a median. Memory is the peak of the sum of the processes' proportional set sizes.
The obvious code is in `obvious.py`. "one row" is the time of one call in a warm process.
"""

import lzma
import subprocess
import sys
import time
from contextlib import chdir, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import pandas as pd
import psutil
import tomli_w

OBVIOUS = [sys.executable, str(Path(__file__).with_name("obvious.py").absolute())]
THROUGHPUT = [sys.executable, "-m", "throughput"]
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


@cache
def flights(rows):
    content = lzma.decompress((files("throughput") / "data/flights.csv.xz").read_bytes())
    header, *lines = content.splitlines(keepends=True)
    name = f"flights-{rows}.csv"
    with Path(name).open("wb") as file:
        file.writelines([header, *[b"".join(lines[:rows])] * max(1, rows // len(lines))])
    return name


@cache
def numbers(rows, columns, groups=0):
    """Made-up numbers. Those of a large file repeat, since writing them would take minutes."""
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
    """Return what makes the command, each time with a new folder."""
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


def predicting(training, data, workload, section, fit, predict):
    command = sweep_command(training, workload, section, "--dashboard", "off")()
    subprocess.run(command, check=True, capture_output=True)
    subprocess.run([*OBVIOUS, fit, training], check=True)

    def ours():
        Path("ours.csv").unlink(missing_ok=True)
        return [*THROUGHPUT, "predict", command[-1], data, "--out", "ours.csv"]

    return ours, [*OBVIOUS, predict, data]


def predicting_flights(rows):
    section = {"params": {"rounds": [50]}, "folds": 2}
    steps = "fit_flights", "predict_flights"
    return predicting(flights(20_000), flights(rows), {"kind": "xgboost"}, section, *steps)


def predicting_wide(rows):
    section = {"params": {"alpha": [1]}, "folds": 2}
    return predicting(numbers(1000, 1000), numbers(rows, 1000), RIDGE, section, "fit", "predict")


def predicting_groups(rows, groups):
    training = numbers(10 * groups, 5, groups)
    workload = {"kind": "sklearn", "estimator": "sklearn.linear_model.Ridge"}
    section = {"by": "key", "folds": 2, "fallback": False}
    steps = "fit_groups", "predict_groups"
    return predicting(training, numbers(rows, 5, groups), workload, section, *steps)


JOBS = {
    "load 10,000": lambda: loading(10_000),
    "load 1,000,000": lambda: loading(1_000_000),
    "load 10,000,000": lambda: loading(10_000_000),
    "sweep 10,000": lambda: sweeping(10_000, "--dashboard", "off"),
    "sweep 2,000,000": lambda: sweeping(2_000_000, "--dashboard", "off"),
    "sweep with a dashboard": lambda: sweeping(2_000_000),
    "sweep groups": lambda: sweeping_groups(2000),
    "sweep function": lambda: sweeping_a_function(5000),
    "predict 1,000": lambda: predicting_flights(1000),
    "predict 2,000,000": lambda: predicting_flights(2_000_000),
    "predict wide": lambda: predicting_wide(40_000),
    "predict groups": lambda: predicting_groups(2_000_000, 20_000),
}


def measured(command):
    """Return a process's seconds and its peak in megabytes."""
    start = time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(own.memory_full_info().pss for own in family))
            process.wait(SAMPLE_SECONDS)
    assert not process.wait(), command
    return time.perf_counter() - start, peak_bytes / 1e6


def compare(name, pairs):
    ours, obvious = JOBS[name]()
    sides = {"ours": ours, "obvious": lambda: obvious}
    runs = [
        {side: measured(sides[side]()) for side in list(sides)[:: (-1) ** pair]}
        for pair in range(pairs)
    ]
    seconds, megabytes = (median(run["obvious"][kind] for run in runs) for kind in (0, 1))
    slower, larger = ([run["ours"][kind] / run["obvious"][kind] for run in runs] for kind in (0, 1))
    print(
        f"{name}: time {median(slower):.2f} ({min(slower):.2f}–{max(slower):.2f}) of "
        f"{seconds:.1f} s, memory {median(larger):.2f} of {megabytes:,.0f} MB",
        flush=True,
    )


def one_row():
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
        for row in (X.iloc[[number]] for number in range(300)):
            start = time.perf_counter()
            model.predict(row)
            middle = time.perf_counter()
            by_key[row["key"].iloc[0]].predict(row.drop(columns="key"))
            seconds = time.perf_counter() - middle
            ratios.append((middle - start) / seconds)
        print(f"one row, {name}: time {median(ratios):.2f} of about {1000 * seconds:.1f} ms")


def main(pairs="3", *names):
    with TemporaryDirectory() as folder, chdir(folder):
        for name in names or [*JOBS, "one row"]:
            one_row() if name == "one row" else compare(name, int(pairs))


if __name__ == "__main__":
    main(*sys.argv[1:])
