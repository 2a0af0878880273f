"""Runs one trial from the supervisor: launch, warm up, start together, supervise, collect."""

import errno
import os
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from threading import Thread
from time import perf_counter, sleep, time
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

from msgspec.structs import replace

from throughput.errors import Failure, ProcessError
from throughput.local import dask_internals
from throughput.local.children import Child
from throughput.local.fork_server import start_workers
from throughput.local.telemetry import TelemetrySampler
from throughput.local.trial_worker import ModelError, SharedCounters, Window, run_stage
from throughput.local.worker import WorkerConfig
from throughput.machine.gpus import GpuMeter
from throughput.records.machine import Machine
from throughput.records.trial import CONTROLS, Telemetry, Trial, WarmUp
from throughput.units import duration

if TYPE_CHECKING:
    from distributed import Client, Future, Scheduler

# A hang is reported as one, and not as a slow layout, if its timeout is at most this far away.
_WORTH_WAITING_SECONDS = 60
_IDLE_CPUS = 0.02
# A layout may pay once for what the baseline lacks, so its warm-up is not cut short before this.
# Oversubscribed threads get no such grace: they spin against each other, and are slow for good.
_ONE_OFF_SECONDS = 15
_MODELS_WHEN_QUEUED = 8
_CHECK_SECONDS = 0.3
_BEAT_SECONDS = 0.1


class WorkerPaused(Exception):
    """A worker was stopped by a signal, so its trial timed that."""


class WorkerKilled(ProcessError):
    """A signal ended a worker. That may be no fault of the layout's."""


class _Stopped(Exception):
    def __init__(
        self, status: Literal["cut", "failed", "timeout"], why: Failure | str = ""
    ) -> None:
        self.status, self.failure = status, Failure.plain(why) if isinstance(why, str) else why


class RunningTrial:
    def __init__(
        self,
        config: WorkerConfig,
        machine: Machine,
        client: "Client",
        scheduler: "Scheduler",
        fork_server: Child,
        meters: Sequence[GpuMeter],
        check_caller: Callable[[], None],
    ) -> None:
        assert config.trial
        self._config, self._request = config, config.trial.request
        self._machine, self._client, self._scheduler = machine, client, scheduler
        self._fork_server, self._meters, self._check_caller = fork_server, meters, check_caller
        # Each stream has a number, a counter and a Dask task of its own.
        self._numbers = range(len(self._request.slots) * self._request.streams)
        self._counters = SharedCounters.create(config.trial.counters, len(self._numbers))
        self._pids: list[int] = []
        self._next_check = 0.0
        self._futures: list[Future[Any]] = []

    def run(self) -> Trial:
        trial, sampler = Trial(self._request, "ok", timestamp=time()), None
        try:
            trial = replace(trial, launch_seconds=self._launch())
            slots = self._request.slots
            sampler = TelemetrySampler(
                self._machine, slots, self._fork_server.pid, self._pids, self._meters
            )
            telemetry, middle, windows = self._measure(sampler, min_models=self._warm_up(sampler))
            of_processes = windows[:: self._request.streams]  # Each stream reads its process's.
            usage = {name: sum(w.usage[name] for w in of_processes) for name in windows[0].usage}
            workers = tuple(window.record for window in windows)
            trial = replace(
                trial, timestamp=middle, workers=workers, telemetry=replace(telemetry, **usage)
            )
        except _Stopped as stop:
            reason, cause = stop.failure
            trial = replace(trial, status=stop.status, reason=reason or None, cause=cause or None)
            if not sampler or stop.status != "cut":
                return trial
            trial = self._cut_short(trial, sampler.telemetry())
        finally:
            self._futures.clear()
        return replace(trial, threads=sampler.active_threads or None, memory=sampler.memory())

    def _launch(self) -> float:
        start = perf_counter()
        workers = range(len(self._request.slots))
        self._pids = start_workers(self._fork_server, self._config, workers)
        names = [self._config.name(number) for number in workers]
        limit = max(self._request.timeout_seconds, 120 + len(names))
        while not all(dask_internals.has_joined(self._scheduler, name) for name in names):
            self._check_processes()
            if perf_counter() - start > limit:
                raise _Stopped("timeout", f"the workers did not start in {duration(limit)}")
            sleep(0.01)
        return perf_counter() - start

    def _warm_up(self, sampler: TelemetrySampler) -> int:
        """Return the fewest models that each worker must then finish."""
        start, cutoff = perf_counter(), self._request.cutoff
        layout = self._request.cell.layout
        crowded = layout.cpus > self._machine.usable_cpus
        grace = 0 if crowded and layout.threads > 1 else _ONE_OFF_SECONDS
        self._submit("warm up", None)
        while not all(done := [future.done() for future in self._futures]):
            # A worker that lags when others have settled is no sign of the layout's rate.
            may_cut = perf_counter() - start > grace and not any(done)
            limit = cutoff.warm_up_seconds_per_model if cutoff and may_cut else None
            self._supervise(sampler, start, limit)
            sleep(min(0.2, 0.01 + (perf_counter() - start) / 50))
        warm_ups = self._results()
        queued = self._request.kind in ("layout", "race") and self._queued(warm_ups, sampler)
        return max(self._request.models_per_worker, _MODELS_WHEN_QUEUED if queued else 1)

    def _queued(self, warm_ups: Sequence[WarmUp], sampler: TelemetrySampler) -> bool:
        """Whether the workers took turns at something other than the CPUs, such as a lock.

        The first in line then skips one wait, which flatters a short window: with one model each,
        eight workers behind one lock would seem 2.7 times as fast as one.
        """
        firsts, used = [warm_up.first_seconds for warm_up in warm_ups], sampler.telemetry()
        if max(firsts) < 1.5 * min(firsts):
            return False
        cpus = min(len(firsts), self._machine.usable_cpus)
        cpu_seconds = used.cpu_seconds or 0
        # CPUs also stand idle while the last of many workers finish a warm-up that they spent
        # running, or waiting for a CPU.
        training = sum(warm_up.seconds for warm_up in warm_ups)
        was_blocked = cpu_seconds + (used.wait_seconds or 0) < 0.8 * training
        return was_blocked and cpu_seconds < 0.7 * cpus * used.seconds

    def _measure(
        self, sampler: TelemetrySampler, min_models: int
    ) -> tuple[Telemetry, float, list[Window]]:
        self._counters.reset(self._request.first_index)
        start = perf_counter() + 0.05 + 0.01 * len(self._numbers)  # Time for every task to arrive.
        self._submit("train", (start, min_models))
        sleep(max(0, start - perf_counter()))
        sampler.begin()
        cutoff, earliest_close = self._request.cutoff, start + self._request.seconds
        while not self._counters.closed:
            self._supervise(sampler, start, cutoff.seconds_per_model if cutoff else None)
            # Look seldom while the window can't yet close, and then every 1% of its length.
            now = perf_counter()
            sleep(min(0.2, max(earliest_close - now, (now - start) / 100, 0.005)))
        telemetry = sampler.telemetry()
        middle = time() - telemetry.seconds / 2
        self._counters.release()
        while not all(future.done() for future in self._futures):
            self._supervise(None, start, None)
            sleep(0.01)
        self._next_check = 0
        self._check_processes()
        return telemetry, middle, self._results()

    def _submit(self, stage: str, window: tuple[float, int] | None) -> None:
        kind, layout = self._request.kind, self._request.cell.layout
        label = f"{stage} {layout.shape}" + (
            "" if kind == "layout" else f" {CONTROLS.get(kind, kind)}"
        )
        self._futures = [
            self._client.submit(
                run_stage,
                number,
                window,
                key=f"{label}-{uuid4().hex}",
                workers=[self._config.name(number // self._request.streams)],
            )
            for number in self._numbers
        ]

    def _results(self) -> list[Any]:
        """Return the results of the tasks that are done, or stop at the first failure."""
        from distributed import KilledWorker

        try:
            results = [self._fetched(future) for future in self._futures if future.done()]
        except (KilledWorker, CancelledError):
            # Dask sees a closed socket before the fork server sees the status.
            for _ in range(100):
                self._check_processes()
                sleep(0.02)
            raise _Stopped("failed", "a worker lost its connection to the scheduler") from None
        for result in results:
            if isinstance(result, ModelError):
                if result.disk_full:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise _Stopped("failed", result.failure)
        return results

    def _fetched(self, future: "Future[Any]") -> Any:
        """Dask would wait for ever for a result whose worker has died since its task ended."""
        seconds = 1
        while True:
            try:
                return future.result(seconds)
            except TimeoutError:
                if future.status == "error":  # It is the task's own.
                    raise
            self._check_processes()
            seconds *= 2  # Each try starts the transfer again.

    def _check_processes(self) -> None:
        # A round trip to the fork server costs the workers time.
        if perf_counter() < self._next_check:
            return
        self._next_check = perf_counter() + _CHECK_SECONDS
        self._check_caller()
        for dead in self._fork_server.call("dead_workers"):
            failure = dead.failure.after("a worker")
            raise WorkerKilled(failure) if dead.was_killed else _Stopped("failed", failure)
        if self._fork_server.call("was_any_stopped"):
            raise WorkerPaused

    def _supervise(
        self, sampler: TelemetrySampler | None, start: float, limit: float | None
    ) -> None:
        """Stop the trial if a worker has died, failed or hung, or it can't beat `limit`."""
        self._check_processes()
        busy_since = self._counters.busy_since.tolist()
        # A task that failed is done with its model still in flight.
        if any(busy_since[n] and self._futures[n].done() for n in self._numbers):
            self._results()
        models_each = self._request.models_per_run or 1
        now, timeout = perf_counter(), self._request.timeout_seconds * models_each
        oldest = now - min(filter(None, busy_since), default=now)
        if oldest > timeout:
            raise _Stopped("timeout", f"a model ran past the timeout of {duration(timeout)}")
        if sampler:
            sampler.sample_if_due()

        elapsed = now - start
        if limit and elapsed > max(3, 2 * self._request.seconds):
            # Even if every model in flight ended now, the rate would be no more than this.
            max_models = (sum(self._counters.finished) + len(self._numbers)) * models_each
            hanging = oldest > elapsed / 2 and timeout - oldest <= _WORTH_WAITING_SECONDS
            if elapsed / max_models > limit and not hanging:
                raise _Stopped("cut")

    def _cut_short(self, trial: Trial, telemetry: Telemetry) -> Trial:
        cpu_seconds = telemetry.cpu_seconds
        idle = cpu_seconds is not None and cpu_seconds < _IDLE_CPUS * telemetry.seconds
        if idle and not any(self._counters.finished):
            reason = f"it seems to hang: no model ended in {duration(telemetry.seconds)}, CPUs idle"
            return replace(trial, status="timeout", reason=reason)
        trial = replace(trial, timestamp=time() - telemetry.seconds / 2, telemetry=telemetry)
        if not all(rates := self._counters.rates.tolist()):
            return trial
        estimate = max(1 / sum(rates), trial.seconds_per_model)
        return replace(trial, estimated_seconds_per_model=estimate)


class PauseDetector:
    """Notices when this process was not running: stopped by a signal, frozen, or suspended.

    A thread sleeps briefly again and again, and keeps the most by which it overslept.
    It reads the wall clock, because the monotonic one stands still during a suspend.
    """

    def __init__(self) -> None:
        self.restart()
        Thread(target=self._beat, name="pauses", daemon=True).start()

    def restart(self) -> None:
        self._last_beat, self._longest = time(), 0.0

    @property
    def longest_seconds(self) -> float:
        """The longest pause since `restart`, even if the thread has yet to wake from it."""
        return max(time() - self._last_beat - _BEAT_SECONDS, self._longest)

    def _beat(self) -> None:
        while True:
            sleep(_BEAT_SECONDS)
            self._longest = self.longest_seconds
            self._last_beat = time()
