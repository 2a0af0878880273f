"""The trial loop: a policy names each step, and its trial is recorded before the next begins.

A trial is a few seconds of timed work at one cell, which is a layout (workers × threads) of one
variant of the work. A run is the folder that a command's trials are stored in.
"""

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
        """Return a step that measures nothing, and records why the cell was skipped."""
        empty_request = Request(
            kind, cell, repeat=0, slots=(), seconds=0, models_per_worker=0, timeout_seconds=0
        )
        return cls(empty_request, reason, run)

    def title(self, grid: Grid) -> str:
        """Name the step for a progress bar: its layout and, for a special trial, its purpose."""
        cell_title = grid.title(self.request.cell)
        kind = self.request.kind
        if kind == "probe":
            return f"memory bandwidth with {plural(len(self.request.slots), 'process')}"
        if kind == "layout":
            return cell_title
        # `CONTROLS` has words for the trials of one model alone or beside some neighbour. "loaded"
        # times a model beside processes that use up memory bandwidth, and "spare" times one such
        # process beside models.
        purposes = CONTROLS | {"loaded": CONTROLS[MEMORY_LOAD], "spare": "the bandwidth left over"}
        return f"{cell_title}: {purposes.get(kind, kind)}"

    def skipped_trial(self) -> Trial:
        """Return the record to store for a step that is skipped."""
        return Trial(self.request, "skipped", self.skip_reason)


class Policy(Protocol):
    """Decides each step from the trial logs, which the loop adds to between two steps.

    So a policy can be tested on a simulated machine, and to resume a grid is to start with a fuller
    log. Only `tune`'s policy also reads the clock.
    """

    def steps(self) -> Iterator[Step]:
        """Yield each step. Its trial is in the log by the time the next step is asked for."""

    def title(self, step: Step) -> str:
        """Name a step for a progress bar."""

    def seconds_left(self) -> float:
        """Estimate how long the remaining steps will take."""


class OpenRun(NamedTuple):
    """A run that is being measured: what runs its trials, and where they are recorded.

    `store` writes a trial to disk. `invocation` counts the earlier commands that wrote to the run.
    """

    executor: Executor
    log: TrialLog
    store: Callable[[Trial], None] | None = None
    invocation: int = 0


def run_trials(
    policy: Policy, runs: Sequence[OpenRun], announce: Callable[[str, float], None]
) -> None:
    """Run each of the policy's steps, and record its trial in the run that the step names.

    Before each trial, `announce` is given the trial's title and the estimated seconds left.
    """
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
