"""Time whole Optuna studies with `cross_val_score(trial=...)`, against the plain objective.

By default the studies are the six boosted ones. Some need the files that searches/random_cases.py
names, in the folder that the variable DATA names.

The plain objective has whichever n_jobs was quicker on a few trials: that of scikit-learn's
function, or the model's own. It takes turns with the first of the ways, and the others follow. A
loss is how far a best score is below the plain study's.

\b
raced     ours, with the trial
unraced   ours, without it
longer    raced, for as long as the plain study took
median    a loop over folds, with a MedianPruner
wilcoxon  the same, with a WilcoxonPruner
threaded  plain, with the study's own n_jobs

The two loops give the model every CPU, and each fold is a step.
"""

import json
import time
from collections import defaultdict
from statistics import fmean, geometric_mean
from typing import NamedTuple

import click

from benchmarks.common.options import (
    BenchmarkCommand,
    count_option,
    names_argument,
    seeds_option,
    ways_option,
)
from benchmarks.common.pairs import in_turn
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import require_package, without_missing
from benchmarks.studies.racing_cases import (
    CHOSEN_ON,
    FILES_NEEDED,
    HELD_OUT,
    PACKAGES_NEEDED,
    STUDIES,
)

PROBE_TRIALS = 4
PLAIN_WAYS = ("folds at once", "model's threads")
WAYS = ("raced", "unraced", "longer", "median", "wilcoxon", "threaded")


class StudyRun(NamedTuple):
    """`seconds` are the whole process's, and `later_seconds` those of all trials but the first."""

    seconds: float
    best_score: float
    trials: int
    later_seconds: float


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("studies", STUDIES)
@seeds_option("Such as 0,1,2. Each seeds TPE for one pair.")
@ways_option(WAYS, "raced")
@count_option("--trials", 60, "The trials of each study.")
def command(studies, seeds, ways, trials):
    if ways[0] == "longer":
        raise click.UsageError("longer needs the plain study's time, so it can't be the first way.")
    require_package("optuna")

    rows = defaultdict(list)
    for name in without_missing(studies or CHOSEN_ON | HELD_OUT, PACKAGES_NEEDED, FILES_NEEDED):
        plain_way = quicker_plain_way(name)
        part = "chosen on" if name in CHOSEN_ON else "held out"
        for seed in seeds:
            for way, speed, loss in compare(name, plain_way, ways, seed, trials):
                rows[way, part].append((speed, loss))

    for way, part in sorted(rows):
        speeds, losses = zip(*rows[way, part], strict=True)
        print(f"{way}, {part}: {geometric_mean(speeds):.2f}×, mean loss {fmean(losses):.4f}")


def quicker_plain_way(name):
    """Probe both plain ways. The first trial is not counted, since it starts the workers."""
    return min(PLAIN_WAYS, key=lambda way: run_study(name, way, 0, PROBE_TRIALS).later_seconds)


def compare(name, plain_way, ways, seed, trials):
    """Yield each way with its speed and its loss, for one study and one seed."""
    first_way, *other_ways = ways
    runs = {}
    for way in in_turn([plain_way, first_way], seed):
        runs[way] = run_study(name, way, seed, trials)
    plain = runs.pop(plain_way)

    for way in other_ways:
        if way == "longer":
            runs[way] = run_study(name, way, seed, deadline=time.time() + plain.seconds)
        else:
            runs[way] = run_study(name, way, seed, trials)

    print(
        f"{name}, seed {seed}: {plain_way} took {plain.seconds:.0f} s, "
        f"and found {plain.best_score:.4f}"
    )
    for way, run in runs.items():
        speed = plain.seconds / run.seconds
        loss = plain.best_score - run.best_score
        print(f"  {way}: {speed:.2f}×, loss {loss:.4f}, {run.trials} trials")
        yield way, speed, loss


def run_study(name, way, seed, trials=None, deadline=None):
    """Run a study in a new process, for some trials or until a deadline of `time.time()`."""
    arguments = json.dumps([name, way, seed, trials, deadline])
    run = run_timed(child_command("studies/racing_child.py", arguments))
    return StudyRun(run.seconds, *run.result)
