"""Count how often `compare` is right on real processes.

\b
apart   separate runs of one experiment, each compared with every other
same    interleaved comparisons of that experiment with itself
slower  interleaved comparisons with a copy that does 15% more of the same work
"""

import json
import subprocess
import time
from collections import Counter
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.common.options import BenchmarkCommand, count_option, names_argument
from benchmarks.common.processes import THROUGHPUT
from throughput.analysis.comparison import compare
from throughput.api.changes import timings_of

PARTS = ("apart", "same", "slower")
THRESHOLD = 0.05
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
# The boosters that one model of each experiment trains.
BOOSTERS = {"same.toml": 20, "slower.toml": 23}


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", PARTS)
@click.option(
    "--runs", type=click.IntRange(2), default=20, show_default=True, help="The runs of apart."
)
@count_option("--comparisons", 10, "The comparisons of same, and of slower.")
def command(parts, runs, comparisons):
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(JOB)
        for file, boosters in BOOSTERS.items():
            (folder / file).write_text(EXPERIMENT.format(boosters))

        for part in parts or PARTS:
            if part == "apart":
                compare_apart(folder, runs)
            else:
                compare_interleaved(folder, f"{part}.toml", comparisons)


def run_command(folder, *arguments):
    """Return a command's exit status, which may be a verdict, and its JSON output."""
    done = subprocess.run([*THROUGHPUT, *arguments, "--json"], cwd=folder, capture_output=True)
    return done.returncode, json.loads(done.stdout)


def compare_apart(folder, count):
    summaries = [
        run_command(folder, "grid", "same.toml", "--dashboard", "off")[1] for _ in range(count)
    ]
    runs = [timings_of(folder / summary["run"]) for summary in summaries]
    rows = []
    for before, after in combinations(runs, 2):
        rows += compare(before, after, THRESHOLD).layouts

    verdicts = Counter(row.verdict for row in rows)
    ratios = [row.ratio for row in rows]
    print(f"Apart: {dict(verdicts)}; ratios {min(ratios):.2f}–{max(ratios):.2f}")


def compare_interleaved(folder, other, count):
    arguments = ["compare", "same.toml", other, "--fail-if-slower", f"{THRESHOLD:.0%}"]
    statuses = Counter()
    rows = []
    start = time.monotonic()
    for _ in range(count):
        status, result = run_command(folder, *arguments)
        statuses[status] += 1
        rows += result["layouts"]
    seconds_each = (time.monotonic() - start) / count

    verdicts = dict(Counter(row["verdict"] for row in rows))
    pairs = sorted(row["repeats"] for row in rows)
    print(f"Against {other}: exit statuses {dict(statuses)}, verdicts {verdicts}, pairs {pairs}")
    print(f"  {seconds_each:.0f} s each")
