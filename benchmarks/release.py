"""The main grid and the example sweep, as whole commands, against another commit.

Usage: release.py COMMIT [PAIRS] [grid|sweep]... Each side runs in a fresh clone, with the packages
of this interpreter, so install whatever the other commit needs too.
"""

import compileall
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from common import HERE, THROUGHPUT, ratio_in_pairs

EXPERIMENTS = {"grid": "experiments/xgb.toml", "sweep": "experiments/sweep.toml"}


def clone(commit, folder):
    subprocess.run(["git", "clone", "--quiet", HERE.parent, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--detach", commit], cwd=folder, check=True)
    compileall.compile_dir(folder / "throughput", quiet=1)
    return folder


def timer(verb, folder, seconds):
    def run():
        start = time.perf_counter()
        command = [*THROUGHPUT, verb, EXPERIMENTS[verb]]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
        return seconds[-1]

    return run


commit, pairs = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5
with TemporaryDirectory() as folder:
    new, old = clone("HEAD", Path(folder, "new")), clone(commit, Path(folder, "old"))
    for verb in sys.argv[3:] or EXPERIMENTS:
        ours, theirs = [], []
        ratio = ratio_in_pairs(timer(verb, new, ours), timer(verb, old, theirs), pairs)
        times = f"{geometric_mean(ours):.1f} s against {geometric_mean(theirs):.1f} s"
        print(f"{verb}: {times}; ÷ {commit}: {ratio}", flush=True)
