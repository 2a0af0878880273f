"""How often `compare` is right on real processes. Usage: verdicts.py [apart] [same] [slower]

apart: 20 separate runs of one experiment, each compared with every other.
same: ten interleaved comparisons of it with itself.
slower: ten interleaved comparisons with a copy that does 15% more of the same work.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from common import THROUGHPUT

from throughput.analysis.comparison import compare
from throughput.api.changes import timed

JOB = """
import xgboost
def setup(job):
    return xgboost.QuantileDMatrix(job.X, job.y, nthread=job.threads)
def fit(job):
    for _ in range(job.params["boosters"]):
        xgboost.train({"max_depth": 4, "nthread": job.threads}, job.state, 2)
"""
EXPERIMENT = """
data.synthetic = {{ rows = 20_000, features = 20 }}
workload = {{ kind = "function", fit = "job.py:fit", setup = "job.py:setup", params.boosters = {} }}
grid = [{{ workers = 2 }}]
measure.seconds = 0.5
"""


def run(folder, *arguments):
    command = [*THROUGHPUT, *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout)


def apart(folder):
    made = [run(folder, "grid", "20.toml", "--dashboard", "off")[1]["run"] for _ in range(20)]
    runs = [timed(folder / name) for name in made]
    rows = [row for a, b in combinations(runs, 2) for row in compare(a, b, 0.05).layouts]
    print("Apart:", dict(Counter(row.verdict for row in rows)), end="; ")
    print(f"ratios {min(row.ratio for row in rows):.2f}–{max(row.ratio for row in rows):.2f}")


def interleaved(folder, other):
    statuses, rows, start = Counter(), [], time.monotonic()
    for _ in range(10):
        status, result = run(folder, "compare", "20.toml", other, "--fail-if-slower", "5%")
        statuses[status] += 1
        rows += result["layouts"]
    verdicts = dict(Counter(row["verdict"] for row in rows))
    pairs = sorted(row["repeats"] for row in rows)
    print(f"Against {other}: exit statuses {dict(statuses)}, verdicts {verdicts}, pairs {pairs}")
    print(f"  {(time.monotonic() - start) / 10:.0f} s each", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        (Path(name) / "job.py").write_text(JOB)
        for boosters in (20, 23):
            (Path(name) / f"{boosters}.toml").write_text(EXPERIMENT.format(boosters))
        for part in sys.argv[1:] or ("apart", "same", "slower"):
            if part == "apart":
                apart(Path(name))
            else:
                interleaved(Path(name), "20.toml" if part == "same" else "23.toml")
