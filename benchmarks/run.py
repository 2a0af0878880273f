"""The rate of a script under `throughput run`, against the rate that `grid` measured for it.

Usage: run.py [PAIRS]. The script is an ordinary one that knows nothing of this package.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import MACHINE, THROUGHPUT, ratio_in_pairs

import throughput

SCRIPT = """
import sys, numpy, xgboost
X = numpy.random.default_rng(int(sys.argv[1])).normal(size=(30_000, 30))
xgboost.train({}, xgboost.DMatrix(X, X[:, 0] * X[:, 1]), 60)
"""
WAVES = 8


def compare(layout, argv):
    def measured():
        measure = {"repeats": 1, "baseline": layout, "models_per_worker": 4, "bandwidth": False}
        workers, threads = map(int, layout.split("x"))
        blocks = {"workers": workers, "threads": threads}
        document = {
            "workload": {"kind": "command", "argv": argv},
            "grid": blocks,
            "measure": measure,
        }
        with TemporaryDirectory() as out:
            return throughput.grid(document, out=out, dashboard="off").table.seconds_per_model[0]

    def run():
        models, start = WAVES * int(layout.split("x")[0]), time.perf_counter()
        command = [*THROUGHPUT, "run", "--layout", layout, "--models", str(models), "--", *argv]
        subprocess.run(command, check=True, capture_output=True)
        return (time.perf_counter() - start) / models

    ratio = ratio_in_pairs(run, measured, int(sys.argv[1]) if sys.argv[1:] else 5)
    print(f"{layout}: seconds a model under `run` ÷ those measured: {ratio}", flush=True)


with TemporaryDirectory() as folder:
    (script := Path(folder, "train.py")).write_text(SCRIPT)
    for layout in (f"{MACHINE.whole_cores}x1", f"1x{MACHINE.whole_cores}"):
        compare(layout, [sys.executable, str(script), "{index}"])
