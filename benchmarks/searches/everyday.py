"""Time whole searches, with start-up and refit, against scikit-learn's at its best n_jobs.

By default the searches are the eleven everyday ones. Each pair runs every way once, in turn, and
every score of every fold must equal scikit-learn's.

\b
ours       our class as it comes
workers    our class, given a layout
dask-ml    dask-ml's class, which runs in the first pair only
processes  scikit-learn's class with n_jobs=-1
serial     the same with n_jobs unset
"""

import compileall
import pickle
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import click
import numpy as np

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option, ways_option
from benchmarks.common.pairs import in_turn, ratios_of, with_range
from benchmarks.common.processes import ROOT, ProcessFailed, child_command, run_timed
from benchmarks.common.skipping import without_missing
from benchmarks.searches import everyday_cases
from benchmarks.searches.everyday_child import WAYS

SCIKIT_LEARN = ("processes", "serial")
# An `n_jobs` that has been this much slower than the other is not run again.
CLEARLY_SLOWER = 1.15
SCORE_TOLERANCE = 1e-9


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("cases", everyday_cases.CASES)
@pairs_option(3)
@ways_option(WAYS, "ours,processes,serial")
def command(cases, pairs, ways):
    peers = [way for way in ways if way in SCIKIT_LEARN]
    if not peers:
        raise click.UsageError("--ways needs processes or serial, to compare the others with.")
    challengers = without_missing([way for way in ways if way not in peers], {"dask-ml": "dask_ml"})
    ways = [way for way in ways if way in peers + challengers]
    cases = without_missing(cases or everyday_cases.SUITE_NAMES, everyday_cases.PACKAGES_NEEDED)

    # Installing a package compiles it, as it did the peers, but an editable install does not.
    compileall.compile_dir(ROOT / "throughput", quiet=1)
    with TemporaryDirectory() as folder:
        rows = [compare(case, ways, pairs, Path(folder, "data")) for case in cases]

    for way in challengers:
        speeds = [row[way] for row in rows if way in row]
        if speeds:
            print(
                f"{way}: geometric mean {geometric_mean(speeds):.2f}× of {len(speeds)} searches, "
                f"least {min(speeds):.2f}×"
            )


def compare(case, ways, pairs, data_file):
    """Return each way's speed on one search ÷ that of scikit-learn at its best `n_jobs`."""
    data_file.write_bytes(pickle.dumps(everyday_cases.data_for(case)))
    seconds = {way: [] for way in ways}
    scores = {}
    for pair in range(pairs):
        for way in in_turn(seconds, pair):
            if way == "dask-ml" and pair > 0:
                continue
            run = run_search(case, way, data_file)
            if run is None:
                del seconds[way]
            else:
                seconds[way].append(run.seconds)
                scores[way] = run.result
        best_peer = drop_slower_peer(seconds)

    peer_seconds = seconds[best_peer]
    print(f"{case}: scikit-learn ({best_peer}) took {geometric_mean(peer_seconds):.1f} s")
    speeds = {}
    for way, way_seconds in seconds.items():
        if way in SCIKIT_LEARN:
            continue
        if way != "dask-ml":
            np.testing.assert_allclose(scores[way], scores[best_peer], rtol=0, atol=SCORE_TOLERANCE)
        ratios = ratios_of(peer_seconds[: len(way_seconds)], way_seconds)
        speeds[way] = geometric_mean(ratios)
        print(f"  {way}: {with_range(ratios)}")
    return speeds


def run_search(case, way, data_file):
    """Time one search's process. Return None if dask-ml fails, as it does on some searches."""
    try:
        return run_timed(child_command("searches/everyday_child.py", case, way, data_file))
    except ProcessFailed as failure:
        if way != "dask-ml":
            raise
        print(f"{case}: dask-ml failed: {failure.message.splitlines()[-1]}")
        return None


def drop_slower_peer(seconds):
    """Return scikit-learn's quicker way so far, and take a clearly slower one out of `seconds`."""
    means = {way: geometric_mean(seconds[way]) for way in SCIKIT_LEARN if way in seconds}
    best = min(means, key=means.get)
    for way, mean in means.items():
        if mean > CLEARLY_SLOWER * means[best]:
            del seconds[way]
    return best
