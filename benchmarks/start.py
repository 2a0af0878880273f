"""How soon the commands answer, against starting Python alone."""

import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from common import HERE, THROUGHPUT, ratio_in_pairs


def first_line_seconds(command, folder):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        process.terminate()
    return seconds


def report(arguments, folder):
    seconds = []

    def ours():
        seconds.append(first_line_seconds([*THROUGHPUT, *arguments], folder))
        return seconds[-1]

    ratio = ratio_in_pairs(ours, lambda: first_line_seconds([sys.executable, "-c", ""], folder), 7)
    print(f"{arguments[0]}: first line after {median(seconds):.2f} s; ÷ bare Python: {ratio}")


with TemporaryDirectory() as folder:
    report(["--help"], folder)
    report(["grid", HERE.parent / "experiments/xgb.toml"], folder)
