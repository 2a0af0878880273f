"""The two Dask tasks of a trial. They run in a worker, and read the clocks there."""

import errno
import os
import resource
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import NamedTuple

from distributed import get_worker

from throughput.errors import describe
from throughput.execution.board import Board
from throughput.execution.warm_up import warm_up
from throughput.records.trial import Model, Request, WarmUp, WorkerRecord
from throughput.workloads.base import Fit, Outcome

MOST_MODELS_KEPT = 1000
# A worker whose models are shorter than this goes on until the host has read its counters.
_SHORT_MODEL_SECONDS = 0.05
_USAGE = {
    "voluntary_switches": "ru_nvcsw",
    "involuntary_switches": "ru_nivcsw",
    "minor_faults": "ru_minflt",
    "major_faults": "ru_majflt",
}


class Failure(NamedTuple):
    """A model's exception as text, since the host may be unable to import its class."""

    reason: str
    disk_full: bool


class Window(NamedTuple):
    record: WorkerRecord
    usage: dict[str, int]


@dataclass
class Bench:
    """One worker's part in a trial, kept between its tasks."""

    request: Request
    number: int
    board: Board
    prepare: Callable[[], Fit]
    fit: Fit | None = None
    warmed: WarmUp | None = None

    def warm(self) -> WarmUp:
        self.board.busy_since[self.number] = start = monotonic()
        self.fit = self.prepare()

        def run_model() -> float:
            seconds, _ = self._run(int(self.board.finished[self.number]))
            self.board.finished[self.number] += 1
            return seconds

        self.warmed = warm_up(run_model, self.request, setup_seconds=monotonic() - start)
        return self.warmed

    def measure(self, start: float, fewest: int) -> Window:
        """Train back to back from `start` until some worker closes the window."""
        assert self.warmed
        request, board, models = self.request, self.board, list[Model]()
        is_model = request.runs_model(self.number)
        fewest = fewest if is_model else 1
        most_kept = MOST_MODELS_KEPT // len(request.slots) + 10 if is_model else 0
        sleep(max(0, start - monotonic()))
        before, begun = _usage(), monotonic()
        finished, last_finish, seconds = 0, begun, 0.0
        while not board.closed:
            index, model_start = board.take_index() if is_model else 0, monotonic()
            seconds, outcome = self._run(index)
            # A model that ends after the close ran partly beside idle workers, so it is left out.
            if board.count(self.number, fewest, start + request.seconds):
                finished, last_finish = finished + 1, monotonic()
                if len(models) < most_kept:
                    at = model_start - start
                    models.append(Model(index, at, seconds, outcome.score, outcome.phases))
        usage = {name: count - before[name] for name, count in _usage().items()}
        while not board.released and (seconds < _SHORT_MODEL_SECONDS or not is_model):
            self._run(board.take_index() if is_model else 0)

        record = WorkerRecord(
            cpus=tuple(sorted(os.sched_getaffinity(0)))
            if hasattr(os, "sched_getaffinity")
            else None,
            gpu=os.environ.get("CUDA_VISIBLE_DEVICES") or None,
            warm_up=self.warmed,
            finished=finished,
            seconds=last_finish - begun,
            models=tuple(models),
        )
        return Window(record, usage)

    def _run(self, index: int) -> tuple[float, Outcome]:
        assert self.fit
        self.board.busy_since[self.number] = monotonic()
        start = perf_counter()
        outcome = self.fit(index)
        seconds = perf_counter() - start
        self.board.busy_since[self.number] = 0.0
        return seconds, outcome


def run_stage(window: tuple[float, int] | None) -> WarmUp | Window | Failure:
    """Warm up or, given a start time and the fewest models to finish, measure."""
    bench: Bench = get_worker().extensions["bench"]
    try:
        return bench.measure(*window) if window else bench.warm()
    except BaseException as error:  # A model's `sys.exit` too.
        return Failure(_explain(error), getattr(error, "errno", None) == errno.ENOSPC)


def _explain(error: BaseException) -> str:
    """Describe an exception, with the last line of the user's own code that it came through."""
    package = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<")) and "/lib/python" not in frame.filename
    ]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + where


def _usage() -> dict[str, int]:
    """Count for all threads, and for the children that have been waited for."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {name: sum(getattr(each, field) for each in both) for name, field in _USAGE.items()}
