"""A worker's part in a trial: its warm-up and its timed window, which are two Dask tasks."""

import errno
import fcntl
import mmap
import os
import resource
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import NamedTuple

from distributed import get_worker

from throughput.errors import describe
from throughput.records.trial import Model, Request, WarmUp, WorkerRecord
from throughput.workloads.base import Fit, Outcome

_NEXT_INDEX, _OWING, _CLOSED_AT, _RELEASED, _HEADER = range(5)

MAX_MODELS_KEPT = 1000
# A worker whose models are shorter than this goes on until the host has read its counters.
_SHORT_MODEL_SECONDS = 0.05
_USAGE = {
    "voluntary_switches": "ru_nvcsw",
    "involuntary_switches": "ru_nivcsw",
    "minor_faults": "ru_minflt",
    "major_faults": "ru_majflt",
}


class SharedCounters:
    """Times are on the monotonic clock, which all processes of a machine share."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        self._cells = memoryview(mmap.mmap(self._file.fileno(), 0)).cast("d")
        workers = (len(self._cells) - _HEADER) // 2
        # For each worker: its models so far, and when the one in flight began, or 0.
        self.finished = self._cells[_HEADER : _HEADER + workers]
        self.busy_since = self._cells[_HEADER + workers :]

    @classmethod
    def create(cls, path: Path, workers: int) -> "SharedCounters":
        path.write_bytes(bytes(8 * (_HEADER + 2 * workers)))
        return cls(path)

    def reset(self, first_index: int) -> None:
        """Forget the warm-up."""
        for at in range(len(self._cells)):
            self._cells[at] = 0.0
        self._cells[_OWING] = len(self.finished)
        self._cells[_NEXT_INDEX] = first_index

    def take_index(self) -> int:
        with self._locked():
            self._cells[_NEXT_INDEX] += 1
            return int(self._cells[_NEXT_INDEX]) - 1

    def count(self, worker: int, fewest: int, earliest_close: float) -> bool:
        """Count a finished model, unless the window has closed. The last one needed closes it."""
        with self._locked():
            if self._cells[_CLOSED_AT]:
                return False
            self.finished[worker] += 1
            self._cells[_OWING] -= self.finished[worker] == fewest
            if not self._cells[_OWING] and (now := monotonic()) >= earliest_close:
                self._cells[_CLOSED_AT] = now
            return True

    @property
    def closed(self) -> bool:
        return bool(self._cells[_CLOSED_AT])

    @property
    def released(self) -> bool:
        """Whether the host has read its counters, so that idling no longer shows in them."""
        return bool(self._cells[_RELEASED])

    def release(self) -> None:
        self._cells[_RELEASED] = 1.0

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


class WarmUpRule(NamedTuple):
    """Times have settled when a block of models is hardly faster than the block before."""

    block_seconds: float
    tolerance: float
    max_seconds: float


_ON_CPU = WarmUpRule(block_seconds=0.1, tolerance=0.1, max_seconds=3)
# A card raises its clocks over seconds, and its first model pays for CUDA's start.
_ON_GPU = WarmUpRule(block_seconds=0.5, tolerance=0.03, max_seconds=20)


def warm_up(run_model: Callable[[], float], request: Request, setup_seconds: float) -> WarmUp:
    """`run_model` trains one model and returns its seconds."""
    rule = _ON_GPU if request.cell.layout.gpus else _ON_CPU
    max_seconds = max(rule.max_seconds, 2 * request.seconds)
    first_seconds, models, seconds = None, 0, 0.0
    previous = None
    while True:
        count, spent = 0, 0.0
        while spent < rule.block_seconds:
            spent += run_model()
            count += 1
            first_seconds = first_seconds or spent
        assert first_seconds is not None
        models, seconds, latency = models + count, seconds + spent, spent / count

        as_usual = latency <= (request.usual_latency or 0) * (1 + rule.tolerance)
        level = previous is not None and latency >= previous * (1 - rule.tolerance)
        if as_usual or level:
            return WarmUp(setup_seconds, first_seconds, models, seconds, True)
        if seconds >= max_seconds:
            # After one or two long models there is no telling whether the next would be faster.
            settled = False if models > 2 else None
            return WarmUp(setup_seconds, first_seconds, models, seconds, settled)
        previous = latency


class Failure(NamedTuple):
    """A model's exception as text, since the host may be unable to import its class."""

    reason: str
    disk_full: bool


class Window(NamedTuple):
    record: WorkerRecord
    usage: dict[str, int]


@dataclass
class TrialWorker:
    """One worker's part in a trial, kept between its tasks."""

    request: Request
    number: int
    counters: SharedCounters
    prepare: Callable[[], Fit]
    fit: Fit | None = None
    warmed: WarmUp | None = None

    def warm(self) -> WarmUp:
        self.counters.busy_since[self.number] = start = monotonic()
        self.fit = self.prepare()

        def run_model() -> float:
            seconds, _ = self._run(int(self.counters.finished[self.number]))
            self.counters.finished[self.number] += 1
            return seconds

        self.warmed = warm_up(run_model, self.request, setup_seconds=monotonic() - start)
        return self.warmed

    def measure(self, start: float, fewest: int) -> Window:
        """Train back to back from `start` until some worker closes the window."""
        assert self.warmed
        request, counters, models = self.request, self.counters, list[Model]()
        is_model = request.runs_model(self.number)
        fewest = fewest if is_model else 1
        max_kept = MAX_MODELS_KEPT // len(request.slots) + 10 if is_model else 0
        sleep(max(0, start - monotonic()))
        before, begun = _usage(), monotonic()
        finished, last_finish, seconds = 0, begun, 0.0
        while not counters.closed:
            index, model_start = counters.take_index() if is_model else 0, monotonic()
            seconds, outcome = self._run(index)
            # A model that ends after the close ran partly beside idle workers, so it is left out.
            if counters.count(self.number, fewest, start + request.seconds):
                finished, last_finish = finished + 1, monotonic()
                if len(models) < max_kept:
                    at = model_start - start
                    models.append(Model(index, at, seconds, outcome.score, outcome.phases))
        usage = {name: count - before[name] for name, count in _usage().items()}
        while not counters.released and (seconds < _SHORT_MODEL_SECONDS or not is_model):
            self._run(counters.take_index() if is_model else 0)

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
        self.counters.busy_since[self.number] = monotonic()
        start = perf_counter()
        outcome = self.fit(index)
        seconds = perf_counter() - start
        self.counters.busy_since[self.number] = 0.0
        return seconds, outcome


def run_stage(window: tuple[float, int] | None) -> WarmUp | Window | Failure:
    """Warm up or, given a start time and the fewest models to finish, measure."""
    bench: TrialWorker = get_worker().extensions["bench"]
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
