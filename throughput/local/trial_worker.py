"""A worker's part in a trial: its warm-up, its timed window, and the counters that it shares.

A trial times one layout, such as 8 workers with 2 threads each, as its `Request` describes. The
supervisor is the process that runs it. The workload is the code that trains a model, given the
model's index. A GPU worker may have several streams, which are threads that train a model each, and
each counts as a worker here. A load is busywork for the CPUs or the memory, which some workers run
in place of models to show how neighbours slow a model.
"""

import copy
import errno
import math
import mmap
import os
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

import locket
from msgspec import Struct
from msgspec.structs import replace

from throughput.errors import Failure
from throughput.local import dask_internals
from throughput.records.trial import CPU_LOAD, Model, Request, WarmUp, WorkerRecord
from throughput.system import SYSTEM
from throughput.workloads import gpu_threads, loads
from throughput.workloads.base import Fit, Job, Outcome, Workload, report_progress
from throughput.workloads.loader import WorkloadLoader

# The counters' file is an array of doubles: this header, and then a row for each worker.
_NEXT_INDEX, _CLOSED, _RELEASED, _HEADER_LENGTH = range(4)
_COLUMNS = 4
_DOUBLE_BYTES = 8

MAX_MODELS_KEPT = 1000
# A worker whose models are shorter than this goes on until the supervisor has read its counters.
_SHORT_MODEL_SECONDS = 0.05
# A worker takes enough model indices at a time to last this long, so that the lock costs little.
_SECONDS_BETWEEN_LOCKS = 0.02
# On Windows the lock can only be polled, and its usual 50 ms would show in the timings.
_LOCK_RETRY_SECONDS = 0.0001


class SharedCounters:
    """The few numbers that a trial's workers and its supervisor share, in a mapped file.

    Workers take their model indices and close the window here, with no message to anyone: a round
    trip through the scheduler for each model costs a quarter of a 20 ms model's time. Times are on
    `perf_counter`, which all processes of a machine share. `monotonic` may tick in 16 ms steps.

    Only the next index needs a lock. Every other number has one writer, or is only ever set to 1.
    """

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._lock = locket.lock_file(
            str(path.with_suffix(".lock")), timeout=math.inf, retry_period=_LOCK_RETRY_SECONDS
        )
        rows = self._numbers[_HEADER_LENGTH:]
        # For each worker: how many models it has finished.
        self.finished = rows[0::_COLUMNS]
        # When its model in flight began, or else 0.
        self.busy_since = rows[1::_COLUMNS]
        # Whether it has finished as many models as the window needs of it.
        self._has_enough = rows[2::_COLUMNS]
        # Its models a second so far.
        self.rates = rows[3::_COLUMNS]

    @classmethod
    def create(cls, path: Path, workers: int) -> "SharedCounters":
        """Write a file of counters that are all 0, and map it."""
        length = _HEADER_LENGTH + _COLUMNS * workers
        path.write_bytes(bytes(_DOUBLE_BYTES * length))
        return cls(path)

    def reset(self, first_index: int) -> None:
        """Clear the warm-up's counts, and number the window's models from `first_index`."""
        for position in range(len(self._numbers)):
            self._numbers[position] = 0.0
        self._numbers[_NEXT_INDEX] = first_index

    def take_indices(self, count: int) -> range:
        """Reserve the next `count` model indices, which no other worker will get."""
        with self._lock:
            first = int(self._numbers[_NEXT_INDEX])
            self._numbers[_NEXT_INDEX] += count
        return range(first, first + count)

    def count(self, worker: int, min_models: int, earliest_close: float) -> bool:
        """Count a worker's finished model. Return False, and don't, if the window has closed.

        The window closes with the first model to end after `earliest_close` once every worker has
        finished `min_models`.
        """
        if self.closed:
            return False
        self.finished[worker] += 1
        self._has_enough[worker] = self.finished[worker] >= min_models
        if perf_counter() >= earliest_close and all(self._has_enough):
            self._numbers[_CLOSED] = 1.0
        return True

    @property
    def closed(self) -> bool:
        return bool(self._numbers[_CLOSED])

    @property
    def released(self) -> bool:
        """Whether the supervisor has read its telemetry, so that idling no longer shows in it."""
        return bool(self._numbers[_RELEASED])

    def release(self) -> None:
        """Tell the workers that the telemetry has been read, so that they may stop."""
        self._numbers[_RELEASED] = 1.0


class TrialConfig(Struct, frozen=True):
    """The trial that a worker is started for. `counters` is the file of its `SharedCounters`.

    `loader` loads the workload, `params` are the model's, and `rows` limits the data to its first
    rows.
    """

    request: Request
    loader: WorkloadLoader | None
    params: dict[str, Any]
    rows: int | None
    counters: Path


class ModelError(NamedTuple):
    """A model's exception as text, since the supervisor may be unable to import its class."""

    failure: Failure
    disk_full: bool


class Window(NamedTuple):
    """One worker's timed window. `usage` is how much its process's counters rose in it."""

    record: WorkerRecord
    usage: dict[str, int]


class WarmUpRule(NamedTuple):
    """When a warm-up ends: once a block of models is hardly faster than the block before.

    A block lasts at least `block_seconds`, and `tolerance` is the share by which it may be faster.
    """

    block_seconds: float
    tolerance: float
    max_seconds: float


_ON_CPU = WarmUpRule(block_seconds=0.1, tolerance=0.1, max_seconds=3)
# A card raises its clocks over seconds, and its first model pays for CUDA's start.
_ON_GPU = WarmUpRule(block_seconds=0.5, tolerance=0.03, max_seconds=20)


def warm_up(run_model: Callable[[], float], request: Request, setup_seconds: float) -> WarmUp:
    """Train blocks of models until their times settle, or the warm-up's time is up.

    `run_model` trains one model and returns its seconds. One block is enough if the request
    `warms_up_once`, or if it is about as fast as the `usual_latency` of earlier trials.
    `setup_seconds` is only recorded.
    """
    rule = _ON_GPU if request.cell.layout.gpus else _ON_CPU
    max_seconds = max(rule.max_seconds, 2 * request.seconds)
    first_seconds = None
    models = 0
    seconds = 0.0
    previous_latency = None
    while True:
        block_models = 0
        block_seconds = 0.0
        while block_seconds < rule.block_seconds:
            block_seconds += run_model()
            block_models += 1
            first_seconds = first_seconds or block_seconds
        assert first_seconds is not None
        models += block_models
        seconds += block_seconds
        latency = block_seconds / block_models

        is_as_usual = latency <= (request.usual_latency or 0) * (1 + rule.tolerance)
        is_level = previous_latency is not None and latency >= previous_latency * (
            1 - rule.tolerance
        )
        if request.warms_up_once or is_as_usual or is_level:
            return WarmUp(setup_seconds, first_seconds, models, seconds, settled=True)
        if seconds >= max_seconds:
            # After one or two long models there is no telling whether the next would be faster.
            settled = False if models > 2 else None
            return WarmUp(setup_seconds, first_seconds, models, seconds, settled)
        previous_latency = latency


class _WindowOver(BaseException):
    """Ends a model that is still in flight when the trial has all that it needs."""


class TrialWorker:
    """The state in a trial of one worker, or of one of its streams, kept between its two tasks."""

    def __init__(self, config: TrialConfig, number: int, workload: Workload | None) -> None:
        self._config = config
        self._request = config.request
        self._number = number
        self._workload = copy.copy(workload)  # So that each stream has a set-up of its own.
        self._counters = SharedCounters(config.counters)
        # Whether it runs a command that starts its own workers, and trains many models in one run.
        self._is_pool = bool(self._request.models_per_run) and self._request.runs_model(number)

    def warm_up(self) -> WarmUp:
        """Set the workload up, and train until its times settle. This is the first task."""
        counters = self._counters
        number = self._number
        start = perf_counter()
        counters.busy_since[number] = start

        self._fit = self._prepare()
        self._models_run = 0
        self._seconds_run = 0.0
        self._prepare_thread()
        if self._is_pool:  # Each run starts afresh, so there is nothing to warm up.
            counters.busy_since[number] = 0.0
            self._warm_up = WarmUp(0, 0, 0, 0, None)
            return self._warm_up

        def run_model() -> float:
            seconds, _ = self._run_model(int(counters.finished[number]))
            counters.finished[number] += 1
            return seconds

        self._warm_up = warm_up(run_model, self._request, setup_seconds=perf_counter() - start)
        return self._warm_up

    def measure(self, start: float, min_models: int) -> Window:
        """Train back to back from `start` until some worker closes the window.

        `start` is on `perf_counter`, and the window stays open until this worker has finished
        `min_models`. A worker that is a load on the CPUs or memory runs that in place of models.
        """
        request = self._request
        counters = self._counters
        models: list[Model] = []
        is_model = request.runs_model(self._number)
        indices = self._indices() if is_model else repeat(0)
        # Every model is counted, but only so many are recorded one by one, to keep the record
        # small.
        max_kept = MAX_MODELS_KEPT // len(counters.finished) + 10 if is_model else 0
        if self._is_pool or not is_model:
            min_models = 1
        self._models_run = 0
        self._seconds_run = 0.0
        self._prepare_thread()
        sleep(max(0, start - perf_counter()))

        usage_before = SYSTEM.own_usage()
        begun = perf_counter()
        finished = 0
        last_finish = begun
        seconds = 0.0
        with suppress(_WindowOver):
            while not counters.closed and not (self._is_pool and finished):
                index = next(indices)
                model_start = perf_counter()
                seconds, outcome = self._run_model(index)
                # A model that ends after the close ran partly beside idle workers. It is left out.
                if counters.count(self._number, min_models, start + request.seconds):
                    finished += 1
                    last_finish = perf_counter()
                    if len(models) < max_kept:
                        offset = model_start - start
                        models.append(Model(index, offset, seconds, outcome.score, outcome.phases))
        usage = {name: count - usage_before[name] for name, count in SYSTEM.own_usage().items()}

        if self._is_pool:  # The run stands for its models, each of which had one of its workers.
            finished = request.models_per_run
            latency = seconds * request.cell.layout.workers / finished
            models = [replace(models[0], seconds=latency)]
        elif seconds < _SHORT_MODEL_SECONDS or not is_model:
            # Stay busy until the supervisor has read its telemetry, or that would show idling.
            with suppress(_WindowOver):
                while not counters.released:
                    self._run_model(next(indices))

        visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        record = WorkerRecord(
            cpus=SYSTEM.affinity(),
            gpu=visible_gpus if visible_gpus and visible_gpus != SYSTEM.no_gpus else None,
            warm_up=self._warm_up,
            finished=finished,
            seconds=last_finish - begun,
            models=tuple(models),
        )
        return Window(record, usage)

    def _prepare(self) -> Fit:
        """Return the function that trains the model with an index, or runs one round of a load."""
        request = self._request
        loader = self._config.loader
        if not request.runs_model(self._number):
            if request.kind == CPU_LOAD:
                return loads.cpu_load()
            # These are the size of the load's arrays, and the passes over them in one round.
            return loads.memory_load(request.stream_bytes, request.stream_passes)

        assert self._workload and loader
        data = None
        if loader.data:
            from throughput.data.dataset import Dataset

            data = Dataset.open(loader.data)
            if self._config.rows:
                data = data.take(slice(self._config.rows))

        slot = request.slots[self._number // request.streams]
        device = "cuda" if slot.gpu else "cpu"
        job = Job(0, request.cell.layout.threads, device, self._config.params)
        return self._workload.prepare(job, data)

    def _prepare_thread(self) -> None:
        """Set this thread up as one of a GPU's several streams, if it is one.

        Such a thread takes GPU memory from CUDA's pool, so that freeing it does not stall the
        others.
        """
        if self._request.streams > 1:
            gpu_threads.prepare_stream()

    def _indices(self) -> Iterator[int]:
        """Yield model indices without end, reserving several at a time if models are short."""
        warm_up = self._warm_up
        rate = warm_up.models / warm_up.seconds if warm_up.models else 0
        count = max(1, int(_SECONDS_BETWEEN_LOCKS * rate))
        while True:
            yield from self._counters.take_indices(count)

    def _run_model(self, index: int) -> tuple[float, Outcome]:
        """Train one model, and return its seconds and outcome. The counters show it in flight."""
        self._counters.busy_since[self._number] = perf_counter()
        report_progress.set(self._note_progress)  # A workload that knows its progress calls this.
        self._model_start = perf_counter()
        outcome = self._fit(index)
        seconds = perf_counter() - self._model_start
        self._counters.busy_since[self._number] = 0.0
        self._models_run += 1
        self._seconds_run += seconds
        self._counters.rates[self._number] = self._models_run / self._seconds_run
        return seconds, outcome

    def _note_progress(self, share: float) -> None:
        """Update this worker's rate as a model reports the `share` of its training that is done.

        The first report is 0. The model counts for the part of its expected time that has passed.
        If the trial no longer needs it, it is ended. The rate gives an estimate for a trial that is
        stopped before its models end.
        """
        if self._counters.released:
            self._counters.busy_since[self._number] = 0.0
            raise _WindowOver
        now = perf_counter()
        if not share:
            self._training_start = now
            return

        age = now - self._model_start
        training_seconds = now - self._training_start
        expected_seconds = age - training_seconds + training_seconds / share
        models = self._models_run + age / expected_seconds
        self._counters.rates[self._number] = models / (self._seconds_run + age)


def run_stage(number: int, window: tuple[float, int] | None) -> WarmUp | Window | ModelError:
    """Run the warm-up or the timed window of the stream with this number, as a Dask task.

    `window` is the start time and the fewest models to finish, or None for the warm-up. An
    exception is returned as a `ModelError`.
    """
    from distributed import get_worker

    # The process put a `TrialWorker` for each of its streams there as it started.
    worker: TrialWorker = dask_internals.extensions(get_worker())["trial"][number]
    try:
        return worker.measure(*window) if window else worker.warm_up()
    except BaseException as error:  # A model's `sys.exit` too.
        disk_full = getattr(error, "errno", None) == errno.ENOSPC
        return ModelError(Failure.of(error, _users_line_in(error)), disk_full)


def _users_line_in(error: BaseException) -> str:
    """Name the last line of the user's own code that an exception came through.

    The result is like " (train.py, line 12)", or empty if there is no such line.
    """
    libraries = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    this_package = str(Path(__file__).parents[1])
    library_prefixes = (this_package, *libraries, site.getusersitepackages(), "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(library_prefixes)
    ]
    if not frames:
        return ""
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
