"""Runs a policy's steps, and records each trial before it starts the next."""

from collections.abc import Callable, Iterable
from statistics import fmean

from msgspec.structs import replace

from throughput.analysis.ledger import Ledger
from throughput.analysis.summary import repeats_left
from throughput.records.experiment import Experiment
from throughput.records.trial import Executor, Request, Trial


def run_steps(
    steps: Iterable[Request | Trial],
    executor: Executor,
    ledger: Ledger,
    sitting: int,
    record: Callable[[Trial], None],
    announce: Callable[[Request], None],
) -> None:
    for step in steps:
        if isinstance(step, Request):
            announce(step)
        trial = replace(executor.run(step) if isinstance(step, Request) else step, sitting=sitting)
        record(trial)
        ledger.add(trial)


def seconds_left(ledger: Ledger, experiment: Experiment, skipped: Iterable[Trial]) -> float:
    """Estimate the rest of a grid from the trials so far. Controls can't be foreseen."""
    spent = [trial.wall_seconds for trial in ledger.trials if not trial.fatal]
    usual = fmean(spent) if spent else experiment.measure.seconds + 1
    left = repeats_left(ledger, experiment) | {trial.cell: 0 for trial in skipped}
    total = usual  # The closing baseline.
    for cell, repeats in left.items():
        # Dividing by repeats, not trials, allows for the baseline's extra ones.
        done = len(ledger.seconds(cell))
        total += repeats * (sum(t.wall_seconds for t in ledger.of(cell)) / done if done else usual)
    return total
