"""Count how often `history` is right, and time the command.

\b
simulated  steps, a creep and no change, in simulated histories with 2% noise
noisy-vm   the real timings of a noisy VM, with and without a planted step
command    the command's time on 522 runs of a real run's size
"""

import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from support.histories import history, is_near, noisy_vm_runs, planted, planted_in_noisy_vm

from benchmarks.common.options import BenchmarkCommand, count_option, names_argument
from benchmarks.common.processes import ROOT, THROUGHPUT, run_timed
from throughput.analysis.history import history_of, tracks_of

PARTS = ("simulated", "noisy-vm", "command")
# These two are what `planted` makes.
RUNS = 522
STEP = 1.05
CREEP = 1.1
NEAR_RUNS = 3


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", PARTS)
@count_option("--histories", 200, "How many histories of each kind are simulated.")
def command(parts, histories):
    parts = parts or PARTS
    if "simulated" in parts:
        report_simulated(histories)
    if "noisy-vm" in parts:
        report_steps_planted_in_noisy_vm()
        report_noisy_vm_unchanged()
    if "command" in parts:
        print(f"The command on {RUNS} real-sized runs of 5 layouts: {command_seconds():.1f} s")


def report_simulated(histories):
    counts = Counter()
    for seed in range(histories):
        counts.update(score_steps(seed))
        counts.update(score_creep(seed))
        counts["false alarm"] += raises_false_alarm(seed)

    print(
        f"Simulated, {histories} histories of {RUNS} runs with 2% noise:\n"
        f"  5% steps placed within {NEAR_RUNS} runs: {counts['placed']} of {3 * histories}; "
        f"all three in {counts['all placed']}\n"
        f"  steps whose interval held 5%: {counts['step held']}\n"
        f"  histories with a step too many: {counts['too many']}\n"
        f"  a 10% creep called drift and no step: {counts['only drift']}; "
        f"its interval held 10%: {counts['creep held']}\n"
        f"  alarms where nothing changed: {counts['false alarm']}"
    )


def score_steps(seed):
    """Plant three steps in a history, and count what is found of them."""
    generator = random.Random(f"places {seed}")
    places = [generator.randrange(start, start + 140) for start in (20, 190, 360)]
    steps = history(planted(seed, places)).steps
    intervals = {int(step.run): step.ratio_interval for step in steps}

    placed = sum(any(abs(run - place) <= NEAR_RUNS for run in intervals) for place in places)
    return {
        "placed": placed,
        "all placed": int(placed == len(places)),
        "step held": sum(low < STEP < high for low, high in intervals.values()),
        "too many": int(len(intervals) > len(places)),
    }


def score_creep(seed):
    """Plant a slow creep in a history, and count what is found of it."""
    result = history(planted(seed, creep=CREEP))
    (drift,) = result.drift
    low, high = drift.ratio_interval
    return {
        "only drift": int(not result.steps and drift.verdict == "slower"),
        "creep held": int(low < CREEP < high),
    }


def raises_false_alarm(seed):
    result = history(planted(seed))
    return bool(result.steps) or result.drift[0].verdict in ("slower", "faster")


def report_steps_planted_in_noisy_vm():
    for repeats in (3, 4, 5):
        for step in (1.5, 1.25):
            results = list(planted_in_noisy_vm(repeats, step))
            found = sum(is_near(result.steps, place) for result, place in results)
            suspected = sum(
                is_near([*result.steps, *result.suspects[:1]], place) for result, place in results
            )
            drifts = sum(result.drift[0].verdict == "slower" for result, _ in results)
            print(
                f"The noisy VM in runs of {repeats}, with a step of {step - 1:.0%} at each of "
                f"{len(results)} places: {found} found, {suspected} found or suspected, "
                f"{drifts} drifts"
            )


def report_noisy_vm_unchanged():
    for repeats in (1, 2, 3, 4, 5):
        runs = noisy_vm_runs(repeats)
        result = history_of(runs, tracks_of(runs))
        verdicts = [row.verdict for row in result.drift]
        print(f"The noisy VM as {len(runs)} runs: {len(result.steps)} steps, drift {verdicts}")


def command_seconds():
    """Time the command on links to the example run, so that each has a real run's size."""
    names = [str(number) for number in range(RUNS)]
    with TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).symlink_to(ROOT / "reports/example-xgb")
        return run_timed([*THROUGHPUT, "history", *names], cwd=folder).seconds
