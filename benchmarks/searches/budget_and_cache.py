"""Measure how near to its `time_budget` a search ends, and what one with a full `cache` costs.

By default the searches are flights, forest and svm. The last two need the folder that the variable
DATA names. Each `fit` is timed in a process of its own, and so includes its workers' start.
"""

import json
from tempfile import TemporaryDirectory

import click

from benchmarks.common.options import BenchmarkCommand, names_argument
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import without_missing
from benchmarks.searches.random_cases import FILES_NEEDED, PACKAGES_NEEDED, SEARCHES

USUAL_SEARCHES = ("flights", "forest", "svm")
BUDGETS = [{"time_budget": 15}, {"time_budget": 6, "prune": True}]
CACHED_CANDIDATES = 4


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("searches", SEARCHES)
def command(searches):
    for name in without_missing(searches or USUAL_SEARCHES, PACKAGES_NEEDED, FILES_NEEDED):
        for budget in BUDGETS:
            seconds = run_search(name, **budget)["seconds"]
            print(f"{name} with {budget}: {seconds / budget['time_budget']:.0%} of it")

        with TemporaryDirectory() as cache:
            run_search(name, cache=cache, n_iter=CACHED_CANDIDATES)
            again = run_search(name, cache=cache, n_iter=CACHED_CANDIDATES)
            wider = run_search(name, cache=cache, n_iter=CACHED_CANDIDATES + 1)
        beyond_refit = again["seconds"] - again["refit_seconds"]
        print(
            f"{name} again: {again['fits']} fits, and {beyond_refit:.2f} s beyond its refit. "
            f"With one more candidate: {wider['fits']} fits."
        )


def run_search(name, **options):
    """Return the "seconds" of a whole `fit`, its "refit_seconds", and the "fits" it trained."""
    child = child_command("searches/budget_and_cache_child.py", name, json.dumps(options))
    return run_timed(child).result
