"""A model for each group, against `groupby` with `joblib.Parallel(n_jobs=-1)` and `joblib.dump`.

Usage: groups.py [PAIRS] [unequal|linear|function|predict|scale ...], with 3 pairs or more.

Each side is a whole process that reads a CSV file, trains and saves its models. Memory is the peak
of the sum of its processes' proportional set sizes, in runs of their own since reading it is slow.
The peer's models have one thread each. `PerGroup` also trains a model of all rows, which the peer
does not.
"""

import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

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


def estimator_for(case):
    if case == "unequal":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=100, n_jobs=1)
    from sklearn.linear_model import Ridge

    return Ridge()


def write_data(case, groups=5000):
    """The flights by destination, or made-up groups of 20 to 80 rows."""
    import numpy as np
    import pandas as pd

    import throughput

    if case == "unequal":
        (path,) = Path(throughput.__file__).with_name("data").glob("flights.csv*")
        frame = pd.read_csv(path).rename(columns={"dest": "key", "delayed": "y"})
        for name in frame.select_dtypes(exclude="number").columns.drop("key"):
            frame[name] = pd.factorize(frame[name], sort=True)[0]
        frame = frame[frame.groupby("key")["y"].transform("nunique") == 2]
    else:
        random = np.random.default_rng(0)
        keys = random.permutation(np.repeat(np.arange(groups), random.integers(20, 81, groups)))
        frame = pd.DataFrame(random.normal(size=(len(keys), 5)).round(3), columns=list("abcde"))
        frame = frame.assign(key=keys, y=(frame["a"] * (keys % 7) + frame["b"]).round(3))
    frame.to_csv(f"{case}.csv", index=False)
    sizes = frame.groupby("key").size()
    print(f"{case}: {len(sizes):,} groups of {sizes.min():,} to {sizes.max():,} rows", flush=True)


def one_side(side, case):
    import joblib
    import pandas as pd

    frame = pd.read_csv(f"{case}.csv")
    X, estimator = frame.drop(columns="y"), estimator_for(case)
    if side == "peer":
        from sklearn.base import clone

        def fit(key, rows):
            return key, clone(estimator).fit(rows.drop(columns=["key", "y"]), rows["y"])

        fits = (joblib.delayed(fit)(*group) for group in frame.groupby("key"))
        joblib.dump(dict(joblib.Parallel(n_jobs=-1)(fits)), "peer.joblib")
    elif side == "peer-predict":
        models, predictions = joblib.load("peer.joblib"), pd.Series(0.0, X.index)
        for key, rows in X.groupby("key"):
            predictions.loc[rows.index] = models[key].predict(rows.drop(columns="key"))
        joblib.dump(predictions.to_numpy(), "peer.predictions")
    elif side == "ours-predict":
        joblib.dump(joblib.load("ours.joblib").predict(X), "ours.predictions")
    elif side.endswith("-models"):
        import throughput

        class Padded(type(estimator)):
            def fit(self, X, y):
                self.padding_ = bytes(100_000 if side == "large-models" else 0)
                return self

        throughput.PerGroup(Padded(), "key").fit(X, frame["y"])
    else:
        import throughput

        model = throughput.PerGroup(estimator, "key").fit(X, frame["y"])
        joblib.dump(model, "ours.joblib")


def command(side, case):
    if side == "sweep":
        options = ["--dashboard", "off", "--out", mkdtemp(dir=".")]
        return [sys.executable, "-m", "throughput", "sweep", "function.toml", *options]
    return [sys.executable, __file__, "--one", side, case]


def speed(side, case):
    start = time.perf_counter()
    subprocess.run(command(side, case), check=True, capture_output=True)
    print(f"    {side}: {(seconds := time.perf_counter() - start):.2f} s", flush=True)
    return 1 / seconds


def peak_bytes(side, case, with_workers=True):
    import psutil

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peak = psutil.Popen(command(side, case), **quiet), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *(process.children(recursive=True) if with_workers else ())]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    print(f"    {side}: {peak / 1e6:.0f} MB", flush=True)
    return peak


def compare(measure, side, peer, case, pairs):
    from common import ratio_in_pairs

    ratio = ratio_in_pairs(partial(measure, side, case), partial(measure, peer, case), pairs)
    print(f"  {case}, {side}: {measure.__name__} ÷ the peer's: {ratio}", flush=True)


def training(case, pairs):
    write_data(case)
    compare(speed, "ours", "peer", case, pairs)
    compare(peak_bytes, "ours", "peer", case, 3)


def function(pairs):
    write_data("linear")
    Path("function.toml").write_text(FUNCTION_SWEEP)
    Path("job.py").write_text(FUNCTION)
    compare(speed, "sweep", "peer", "linear", pairs)
    for side in ("sweep", "peer"):
        peak_bytes(side, "linear")


def predict(pairs):
    import joblib

    for case in ("unequal", "linear"):
        write_data(case)
        for side in ("ours", "peer"):
            speed(side, case)
        compare(speed, "ours-predict", "peer-predict", case, pairs)
        gap = abs(joblib.load("ours.predictions") - joblib.load("peer.predictions")).max()
        print(f"  the largest difference between their predictions: {gap}")


def scale(_):
    """The memory is the caller's alone, with models of about 1 kB and of 100 kB."""
    for groups in (10_000, 100_000):
        write_data("linear", groups)
        speed("ours", "linear")
    write_data("linear", 10_000)
    for side in ("small-models", "large-models"):
        peak_bytes(side, "linear", with_workers=False)


if sys.argv[1:2] == ["--one"]:
    one_side(*sys.argv[2:])
elif __name__ == "__main__":
    from contextlib import chdir

    PARTS = {name: partial(training, name) for name in ("unequal", "linear")}
    PARTS |= {"function": function, "predict": predict, "scale": scale}
    with TemporaryDirectory() as folder, chdir(folder):
        for name in sys.argv[2:] or PARTS:
            PARTS[name](int(sys.argv[1]) if sys.argv[1:] else 5)
