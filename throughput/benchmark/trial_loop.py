"""Runs a policy's steps, and records each trial before it starts the next."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.records.layout import Layout
from throughput.records.trial import Executor, Request, Trial

# A request to run, or a skip to record.
Step = Request | Trial


class Policy(Protocol):
    """Decides each step from the log alone, which the runner adds to between two steps."""

    def steps(self) -> Iterator[Step]: ...

    def likely_layouts(self) -> list[Layout]:
        """Return the layouts to get ready for, the first one first."""

    def seconds_left(self) -> float: ...


def run_steps(
    steps: Iterable[Step],
    executor: Executor,
    log: TrialLog,
    invocation: int,
    record: Callable[[Trial], None],
    announce: Callable[[Request], None],
) -> None:
    for step in steps:
        if isinstance(step, Request):
            announce(step)
        trial = replace(
            executor.run(step) if isinstance(step, Request) else step, invocation=invocation
        )
        record(trial)
        log.add(trial)
