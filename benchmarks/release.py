"""Whole commands and benchmarks, against the same ones at another commit.

Usage: release.py COMMIT [PAIRS] [NAME]... A NAME is grid, sweep, overhead, or CASE:CONTESTANT of
search.py. Each side runs in a fresh clone, with the packages of this interpreter, so install
whatever the other commit needs too.
"""

import compileall
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import everyday
from common import HERE, THROUGHPUT, ratio_in_pairs

EXPERIMENTS = {"grid": "experiments/xgb.toml", "sweep": "experiments/sweep.toml"}


def clone(commit, folder):
    subprocess.run(["git", "clone", "--quiet", HERE.parent, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--detach", commit], cwd=folder, check=True)
    compileall.compile_dir(folder / "throughput", quiet=1)
    return folder


def shorten_overhead(script):
    """Keep a few pairs of the shortest models, where overhead shows most."""
    text = re.sub(r"(?m)^SECONDS, PAIRS = .*", "SECONDS, PAIRS = 1, 4", script.read_text())
    script.write_text(text.replace("in SIZES:", "in SIZES[:1]:"))


def measurer(name, folder, values):
    """Return a function that gives a command's seconds or, for overhead, its ratio to bare ones."""
    if name in EXPERIMENTS:
        command = [*THROUGHPUT, name, EXPERIMENTS[name]]
    elif name == "overhead":
        shorten_overhead(folder / "benchmarks/overhead.py")
        command = [sys.executable, "benchmarks/overhead.py"]
    else:
        case, contestant = name.split(":")
        (data := folder / "data.pickle").write_bytes(pickle.dumps(everyday.data_for(case)))
        command = [sys.executable, HERE / "search.py", "--one", case, contestant, data]

    def run():
        start, env = time.perf_counter(), os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        if name == "overhead":
            values.append(float(re.search(rb"processes': ([\d.]+)", done.stdout)[1]))
        else:
            values.append(time.perf_counter() - start)
        return values[-1]

    return run


commit, pairs = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5
with TemporaryDirectory() as folder:
    new, old = clone("HEAD", Path(folder, "new")), clone(commit, Path(folder, "old"))
    for name in sys.argv[3:] or EXPERIMENTS:
        ours, theirs = [], []
        ratio = ratio_in_pairs(measurer(name, new, ours), measurer(name, old, theirs), pairs)
        values = f"{geometric_mean(ours):.3f} against {geometric_mean(theirs):.3f}"
        print(f"{name}: {values}; ÷ {commit}: {ratio}", flush=True)
