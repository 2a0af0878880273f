"""The trial loop: a policy names each step, and its trial is recorded before the next begins."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Grid
from throughput.records.layout import Cell
from throughput.records.trial import CONTROLS, MEMORY_LOAD, Executor, Kind, Request, Trial
from throughput.units import plural


class Step(NamedTuple):
    """A trial to run or, with a `skip_reason`, to record as skipped.

    `run` is the position of the run that it belongs to. Only `compare` has more than one.
    """

    request: Request
    skip_reason: str | None = None
    run: int = 0

    @classmethod
    def skip(cls, cell: Cell, reason: str, kind: Kind = "layout", run: int = 0) -> "Step":
        return cls(Request(kind, cell, 0, (), 0, 0, 0), reason, run)

    def title(self, grid: Grid) -> str:
        title, kind = grid.title(self.request.cell), self.request.kind
        if kind == "probe":
            return f"memory bandwidth with {plural(len(self.request.slots), 'process')}"
        words = CONTROLS | {"loaded": CONTROLS[MEMORY_LOAD], "spare": "the bandwidth left over"}
        return title if kind == "layout" else f"{title}: {words.get(kind, kind)}"

    def skipped_trial(self) -> Trial:
        return Trial(self.request, "skipped", self.skip_reason)


class Policy(Protocol):
    """Decides each step from the trial logs, which the loop adds to between two steps.

    So a policy can be tested on a simulated machine, and to resume a grid is to start with a fuller
    log. Only `tune`'s policy also reads the clock.
    """

    def steps(self) -> Iterator[Step]: ...

    def title(self, step: Step) -> str:
        """Name a step for a progress bar."""

    def seconds_left(self) -> float: ...


class OpenRun(NamedTuple):
    """Where a run's trials are made and kept. `invocation` counts the commands that came before."""

    executor: Executor
    log: TrialLog
    store: Callable[[Trial], None] | None = None
    invocation: int = 0


def run_trials(
    policy: Policy, runs: Sequence[OpenRun], announce: Callable[[str, float], None]
) -> None:
    """`announce` is given each trial's title, and the seconds that are left."""
    for step in policy.steps():
        run = runs[step.run]
        if step.skip_reason:
            trial = step.skipped_trial()
        else:
            announce(policy.title(step), policy.seconds_left())
            trial = run.executor.run(step.request)
        trial = replace(trial, invocation=run.invocation)
        if run.store:
            run.store(trial)
        run.log.add(trial)
