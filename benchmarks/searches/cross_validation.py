"""Time `cross_val_score` with no options, against scikit-learn's at its best n_jobs.

Each figure is our speed ÷ scikit-learn's. "once" is of one call in a new process, with the imports
that the function needs beyond scikit-learn's own. "again" is of a later call in the same process,
on other values, when joblib's workers are warm.

The job "predictions" wants the scores and the out-of-fold predictions of five models, for which
scikit-learn needs two calls each.
"""

import math
from functools import partial
from statistics import median

import click

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import in_pairs, ratios_of, with_range
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import without_missing
from benchmarks.searches.cross_validation_child import JOBS

PACKAGES_NEEDED = {"lightgbm": "lightgbm", "predictions": "lightgbm"}


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("jobs", JOBS)
@pairs_option(3)
def command(jobs, pairs):
    for job in without_missing(jobs or JOBS, PACKAGES_NEEDED):
        # Each peer is an `n_jobs`. One job at a time can't win on a long fit that has no threads.
        peers = ["-1"] if job == "gradient_boosting" else ["1", "-1"]
        runs = in_pairs(partial(run_side, job), ["ours", *peers], pairs)
        for call in runs["ours"][0]:
            report(job, call, runs, peers)


def run_side(job, side):
    """Return the seconds of the call "once" and, unless that was long, of the call "again"."""
    return run_timed(child_command("searches/cross_validation_child.py", job, side)).result


def report(job, call, runs, peers):
    """Print our speed in one kind of call, against the peer with the least median time."""
    seconds = {side: [run.get(call, math.inf) for run in runs[side]] for side in runs}
    best_peer = min(peers, key=lambda peer: median(seconds[peer]))
    if math.inf in seconds[best_peer] + seconds["ours"]:
        print(f"{job}, {call}: not compared, since a first call was too long to repeat")
        return

    speeds = ratios_of(seconds[best_peer], seconds["ours"])
    print(
        f"{job}, {call}: {with_range(speeds)}; "
        f"scikit-learn took {median(seconds[best_peer]):.3g} s at n_jobs={best_peer}"
    )
