"""Time what the commands add to the work that they run.

\b
start  how soon `--help` and `grid` print a line, against starting Python alone
run    a script's rate under `throughput run`, against the rate that `grid` measured for it

The script is an ordinary one, which knows nothing of this package.
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

import throughput
from benchmarks.common.machine import MACHINE
from benchmarks.common.options import BenchmarkCommand, names_argument
from benchmarks.common.pairs import in_pairs, ratio_in_pairs, ratios_of, with_interval
from benchmarks.common.processes import ROOT, THROUGHPUT, run_timed

USUAL_PAIRS = {"start": 7, "run": 5}
SCRIPT = """
import sys, numpy, xgboost
X = numpy.random.default_rng(int(sys.argv[1])).normal(size=(30_000, 30))
xgboost.train({}, xgboost.DMatrix(X, X[:, 0] * X[:, 1]), 60)
"""
MODELS_PER_WORKER = 8


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", USUAL_PAIRS)
@click.option("--pairs", type=click.IntRange(1), help="By default, 7 of start and 5 of run.")
def command(parts, pairs):
    for part in parts or USUAL_PAIRS:
        compare = compare_starts if part == "start" else compare_rates
        with TemporaryDirectory() as folder:
            compare(folder, pairs or USUAL_PAIRS[part])


def compare_starts(folder, pairs):
    bare_python = (sys.executable, "-c", "")
    for arguments in (["--help"], ["grid", ROOT / "experiments/xgb.toml"]):
        ours = (*THROUGHPUT, *arguments)
        seconds = in_pairs(partial(first_line_seconds, folder), [bare_python, ours], pairs)
        ratio = with_interval(ratios_of(seconds[ours], seconds[bare_python]))
        usual_seconds = median(seconds[ours])
        print(f"{arguments[0]}: first line after {usual_seconds:.2f} s; ÷ bare Python: {ratio}")


def first_line_seconds(folder, command):
    """Return the seconds until a command prints a line or ends, and then stop it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        process.terminate()
    return seconds


def compare_rates(folder, pairs):
    script = Path(folder, "train.py")
    script.write_text(SCRIPT)
    argv = [sys.executable, str(script), "{index}"]

    for workers, threads in ((MACHINE.whole_cores, 1), (1, MACHINE.whole_cores)):
        under_run = partial(seconds_per_model_under_run, argv, workers, threads)
        measured = partial(seconds_per_model_by_grid, argv, workers, threads)
        ratio = ratio_in_pairs(under_run, measured, pairs)
        print(f"{workers}x{threads}: seconds a model under `run` ÷ those measured: {ratio}")


def seconds_per_model_under_run(argv, workers, threads):
    models = MODELS_PER_WORKER * workers
    options = ["--layout", f"{workers}x{threads}", "--models", str(models)]
    return run_timed([*THROUGHPUT, "run", *options, "--", *argv]).seconds / models


def seconds_per_model_by_grid(argv, workers, threads):
    experiment = {
        "workload": {"kind": "command", "argv": argv},
        "grid": {"workers": workers, "threads": threads},
        "measure": {
            "repeats": 1,
            "baseline": f"{workers}x{threads}",
            "models_per_worker": 4,
            "bandwidth": False,
        },
    }
    with TemporaryDirectory() as out:
        return throughput.grid(experiment, out=out, dashboard="off").table.seconds_per_model[0]
