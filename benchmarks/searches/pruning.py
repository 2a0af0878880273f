"""Time whole processes: `prune=True` against the full search, and other ways to save time.

By default the searches are the six boosted ones. Some need the files that random_cases.py names,
in the folder that the variable DATA names.

A pick's loss is how far its mean score over the folds is below the full search's best. A pick that
was not among the candidates, as FLAML's are not, is cross-validated afterwards.

\b
full     RandomizedSearchCV(n_jobs=-1), which always runs
ours     our class with prune=True, which always runs
fewer    full, with as many candidates as fit in the time that ours took
halving  HalvingRandomSearchCV on rounds
optuna   the same candidates, with a MedianPruner
flaml    FLAML's search of the same space, for the time that ours took
"""

import pickle
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean
from tempfile import TemporaryDirectory

import click
import numpy as np

from benchmarks.common.options import BenchmarkCommand, names_argument, seeds_option, ways_option
from benchmarks.common.pairs import in_turn
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import without_missing
from benchmarks.searches import random_cases
from benchmarks.searches.pruning_child import WAYS, fold_scores

PAIRED_WAYS = ("full", "ours")


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("searches", random_cases.SEARCHES)
@seeds_option("Such as 0,1,2. Each draws the candidates of one pair.")
@ways_option(WAYS, "ours")
def command(searches, seeds, ways):
    ways = without_missing([*PAIRED_WAYS, *ways], {"optuna": "optuna", "flaml": "flaml"})
    other_ways = [way for way in ways if way not in PAIRED_WAYS]
    searches = without_missing(
        searches or random_cases.BOOSTED, random_cases.PACKAGES_NEEDED, random_cases.FILES_NEEDED
    )

    rows_by_way = defaultdict(list)
    for name in searches:
        for seed in seeds:
            for way, row in compare(name, other_ways, seed):
                rows_by_way[way].append(row)

    for way, rows in rows_by_way.items():
        speeds, losses, are_close = zip(*rows, strict=True)
        print(
            f"{way}: geometric mean {geometric_mean(speeds):.1f}×, mean loss {fmean(losses):.4f}, "
            f"within its standard error {sum(are_close)} of {len(rows)} times"
        )


def compare(name, other_ways, seed):
    """Yield each way with its speed, its loss, and whether that is within its standard error."""
    X, y = random_cases.data_for(name)
    model, _, options = random_cases.arguments_for(name)

    runs = {way: run_search(name, way, seed, X, y, {}) for way in in_turn(PAIRED_WAYS, seed)}
    full_seconds, full_results = runs.pop("full")
    our_seconds, _ = runs["ours"]
    limits = {"seconds": our_seconds, "share": our_seconds / full_seconds}
    for way in other_ways:
        runs[way] = run_search(name, way, seed, X, y, limits)

    print(f"{name}, seed {seed}: the full search took {full_seconds:.0f} s")
    for way, (seconds, pick) in runs.items():
        if pick in full_results["params"]:
            row = full_results["params"].index(pick)
            scores = [full_results[key][row] for key in full_results if key.startswith("split")]
        else:
            scores = list(fold_scores(model, pick, options, X, y))

        speed = full_seconds / seconds
        loss = np.nanmax(full_results["mean_test_score"]) - fmean(scores)
        error = np.std(scores, ddof=1) / len(scores) ** 0.5
        print(f"  {way}: {speed:.2f}×, loss {loss:.5f}, error {error:.5f}")
        yield way, (speed, loss, loss <= error)


def run_search(name, way, seed, X, y, limits):
    """Return the seconds of one search's process, and what its way returned."""
    with TemporaryDirectory() as folder:
        Path(folder, "in").write_bytes(pickle.dumps((name, way, seed, X, y, limits)))
        run = run_timed(child_command("searches/pruning_child.py", folder))
        return run.seconds, pickle.loads(Path(folder, "out").read_bytes())
