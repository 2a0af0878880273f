"""Runs one trial from the supervisor: launch, warm up, start together, supervise, collect.

A trial times one layout, such as 8 workers with 2 threads each, and its window is the timed part.
The supervisor is the process that runs the Dask scheduler for the caller, which the user started.
The fork server is the workers' parent. A slot is one worker's CPUs and GPU, and its streams are the
threads on which it trains a model each. Most workers have one stream.

In a trial of the kind "layout" or "race", every worker trains. The other kinds, such as the
`CONTROLS`, look for the cause of a slowdown, and may run artificial loads. A trial is cut, or
stopped early, once it is sure to be slower than its request's `cutoff`.
"""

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
from throughput.records.trial import CONTROLS, MIN_SECONDS_BEFORE_CUT, Telemetry, Trial, WarmUp
from throughput.units import duration

if TYPE_CHECKING:
    from distributed import Client, Future, Scheduler

# A hang is reported as one, and not as a slow layout, if its timeout is at most this far away.
_WORTH_WAITING_SECONDS = 60
# Workers that keep fewer CPUs than this busy are doing nothing.
_IDLE_CPUS = 0.02
# The cutoff allows only for the baseline layout's start-up. Another may have one-off costs of its
# own, so its warm-up is not cut short before this.
# Oversubscribed threads get no such grace: they spin against each other, and are slow for good.
_ONE_OFF_SECONDS = 15
# Workers that take turns must each finish this many models.
_MODELS_WHEN_QUEUED = 8
# These are the signs of taking turns: the ratio of the slowest first model to the quickest, the
# share of the training time spent on or waiting for a CPU, and the share of the CPUs in use.
_QUEUED_MIN_RATIO = 1.5
_QUEUED_MAX_RUNNABLE_SHARE = 0.8
_QUEUED_MAX_CPU_SHARE = 0.7
# Workers have this long to start, and a second more for each of them.
_MIN_LAUNCH_SECONDS = 120
_MAX_SLEEP_SECONDS = 0.2
_CHECK_SECONDS = 0.3
_HEARTBEAT_SECONDS = 0.1


class WorkerPaused(Exception):
    """A worker was stopped by a signal, so its trial timed that."""


class WorkerKilled(ProcessError):
    """A signal ended a worker. That may be no fault of the layout's."""


class _Stopped(Exception):
    """Ends a trial early, with the status and the reason that its record will have."""

    def __init__(
        self, status: Literal["cut", "failed", "timeout"], why: Failure | str = ""
    ) -> None:
        self.status = status
        self.failure = Failure.plain(why) if isinstance(why, str) else why


class RunningTrial:
    """One attempt at a trial. `check_caller` raises if the caller has gone."""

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
        self._config = config
        self._request = config.trial.request
        self._machine = machine
        self._client = client
        self._scheduler = scheduler
        self._fork_server = fork_server
        self._meters = meters
        self._check_caller = check_caller
        # Each stream has a number, a counter and a Dask task of its own.
        self._numbers = range(len(self._request.slots) * self._request.streams)
        self._counters = SharedCounters.create(config.trial.counters, len(self._numbers))
        self._pids: list[int] = []
        self._next_check = 0.0
        self._futures: list[Future[Any]] = []

    def run(self) -> Trial:
        """Launch the workers, warm them up and time them, and return the trial's record.

        A trial that fails, hangs or is cut short says so in its status. If a signal pauses or kills
        a worker, this raises, so that the supervisor can try again.
        """
        trial = Trial(self._request, "ok", timestamp=time())
        sampler = None
        try:
            trial = replace(trial, launch_seconds=self._launch())
            slots = self._request.slots
            sampler = TelemetrySampler(
                self._machine, slots, self._fork_server.pid, self._pids, self._meters
            )
            min_models = self._warm_up(sampler)
            telemetry, middle, windows = self._measure(sampler, min_models)

            # Each stream reads its whole process's usage, so only one of each process counts.
            one_per_process = windows[:: self._request.streams]
            usage = {
                name: sum(window.usage[name] for window in one_per_process)
                for name in windows[0].usage
            }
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
        """Start the workers, and return the seconds until all had joined the scheduler."""
        start = perf_counter()
        workers = range(len(self._request.slots))
        self._pids = start_workers(self._fork_server, self._config, workers)
        names = [self._config.name(number) for number in workers]

        limit = max(self._request.timeout_seconds, _MIN_LAUNCH_SECONDS + len(names))
        while not all(dask_internals.has_joined(self._scheduler, name) for name in names):
            self._check_processes()
            if perf_counter() - start > limit:
                raise _Stopped("timeout", f"the workers did not start in {duration(limit)}")
            sleep(0.01)
        return perf_counter() - start

    def _warm_up(self, sampler: TelemetrySampler) -> int:
        """Warm every worker up, and return the fewest models that each must then finish.

        Workers that took turns must finish more, so that the order of their queue evens out.
        """
        start = perf_counter()
        cutoff = self._request.cutoff
        layout = self._request.cell.layout
        is_oversubscribed = layout.cpus > self._machine.usable_cpus
        grace_seconds = 0 if is_oversubscribed and layout.threads > 1 else _ONE_OFF_SECONDS

        self._submit("warm up", None)
        while True:
            done = [future.done() for future in self._futures]
            if all(done):
                break
            # A worker that lags when others have settled is no sign of the layout's rate.
            may_cut = perf_counter() - start > grace_seconds and not any(done)
            limit = cutoff.warm_up_seconds_per_model if cutoff and may_cut else None
            self._supervise(sampler, start, limit)
            sleep(min(_MAX_SLEEP_SECONDS, 0.01 + (perf_counter() - start) / 50))

        warm_ups = self._results()
        queued = self._request.kind in ("layout", "race") and self._took_turns(warm_ups, sampler)
        return max(self._request.models_per_worker, _MODELS_WHEN_QUEUED if queued else 1)

    def _took_turns(self, warm_ups: Sequence[WarmUp], sampler: TelemetrySampler) -> bool:
        """Whether the workers took turns at something other than the CPUs, such as a lock.

        The first in line then skips one wait, which flatters a short window: with one model each,
        eight workers behind one lock would seem 2.7 times as fast as one.
        """
        first_seconds = [warm_up.first_seconds for warm_up in warm_ups]
        telemetry = sampler.telemetry()
        if max(first_seconds) < _QUEUED_MIN_RATIO * min(first_seconds):
            return False

        cpus = min(len(first_seconds), self._machine.usable_cpus)
        cpu_seconds = telemetry.cpu_seconds or 0
        # CPUs also stand idle while the last of many workers finish a warm-up that they spent
        # running, or waiting for a CPU.
        training_seconds = sum(warm_up.seconds for warm_up in warm_ups)
        runnable_seconds = cpu_seconds + (telemetry.wait_seconds or 0)
        was_blocked = runnable_seconds < _QUEUED_MAX_RUNNABLE_SHARE * training_seconds
        return was_blocked and cpu_seconds < _QUEUED_MAX_CPU_SHARE * cpus * telemetry.seconds

    def _measure(
        self, sampler: TelemetrySampler, min_models: int
    ) -> tuple[Telemetry, float, list[Window]]:
        """Run the timed window, which all workers start together.

        Return its telemetry, the timestamp of its middle, and each stream's part in it. It stays
        open until each stream has finished `min_models`.
        """
        self._counters.reset(self._request.first_index)
        start = perf_counter() + 0.05 + 0.01 * len(self._numbers)  # Time for every task to arrive.
        self._submit("train", (start, min_models))
        sleep(max(0, start - perf_counter()))
        sampler.begin()

        cutoff = self._request.cutoff
        earliest_close = start + self._request.seconds
        while not self._counters.closed:
            self._supervise(sampler, start, cutoff.seconds_per_model if cutoff else None)
            # Look seldom while the window can't yet close, and then every 1% of its length.
            now = perf_counter()
            pause = max(earliest_close - now, (now - start) / 100, 0.005)
            sleep(min(_MAX_SLEEP_SECONDS, pause))

        telemetry = sampler.telemetry()
        middle = time() - telemetry.seconds / 2
        self._counters.release()  # The workers have stayed busy for the telemetry, and may stop.
        while not all(future.done() for future in self._futures):
            self._supervise(None, start, None)
            sleep(0.01)
        self._next_check = 0  # So that this last check is not skipped.
        self._check_processes()
        return telemetry, middle, self._results()

    def _submit(self, stage: str, window: tuple[float, int] | None) -> None:
        """Send a `run_stage` task to each stream. `stage` names the tasks on Dask's pages.

        `window` is the start time and the fewest models to finish, or None for the warm-up.
        """
        kind = self._request.kind
        label = f"{stage} {self._request.cell.layout.shape}"
        if kind != "layout":
            label += f" {CONTROLS.get(kind, kind)}"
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
            results = [self._fetch_result(future) for future in self._futures if future.done()]
        except (KilledWorker, CancelledError):
            # Dask sees a closed socket before the fork server sees the status.
            for _ in range(100):
                self._check_processes()
                sleep(0.02)
            raise _Stopped("failed", "a worker lost its connection to the scheduler") from None

        for result in results:
            if isinstance(result, ModelError):
                # A full disk is no fault of the layout's, so it ends the whole run.
                if result.disk_full:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise _Stopped("failed", result.failure)
        return results

    def _fetch_result(self, future: "Future[Any]") -> Any:
        """Fetch a finished task's result, checking the workers whenever that is slow.

        Dask would wait for ever for a result whose worker has died since its task ended.
        """
        seconds = 1
        while True:
            try:
                return future.result(seconds)
            except TimeoutError:
                if future.status == "error":  # The task itself raised the TimeoutError.
                    raise
            self._check_processes()
            seconds *= 2  # Each try starts the transfer again.

    def _check_processes(self) -> None:
        """Raise if the caller has gone, or if a worker has died or been paused.

        A round trip to the fork server costs the workers time, so a check is skipped if the last
        one was recent.
        """
        if perf_counter() < self._next_check:
            return
        self._next_check = perf_counter() + _CHECK_SECONDS

        self._check_caller()
        for dead in self._fork_server.call("dead_workers"):
            failure = dead.failure.prefixed("a worker")
            if dead.was_killed:
                raise WorkerKilled(failure)
            raise _Stopped("failed", failure)
        if self._fork_server.call("was_any_stopped"):
            raise WorkerPaused

    def _supervise(
        self, sampler: TelemetrySampler | None, start: float, limit: float | None
    ) -> None:
        """Stop the trial if a worker has died, failed or hung, or if it can't beat `limit`.

        `limit` is in seconds per model, counted from `start`. The `sampler` also gets its turn.
        """
        self._check_processes()
        busy_since = self._counters.busy_since.tolist()
        # A task that failed is done with its model still in flight.
        if any(busy_since[number] and self._futures[number].done() for number in self._numbers):
            self._results()  # This raises its failure.

        # A command that starts its own workers trains many models in each run that is counted.
        models_each = self._request.models_per_run or 1
        now = perf_counter()
        timeout = self._request.timeout_seconds * models_each
        oldest_start = min((since for since in busy_since if since), default=now)
        oldest_age = now - oldest_start
        if oldest_age > timeout:
            raise _Stopped("timeout", f"a model ran past the timeout of {duration(timeout)}")
        if sampler:
            sampler.sample_if_due()

        elapsed = now - start
        if limit and elapsed > max(MIN_SECONDS_BEFORE_CUT, 2 * self._request.seconds):
            # Even if every model in flight ended now, the rate would be no more than this.
            max_models = (sum(self._counters.finished) + len(self._numbers)) * models_each
            hanging = oldest_age > elapsed / 2 and timeout - oldest_age <= _WORTH_WAITING_SECONDS
            if elapsed / max_models > limit and not hanging:
                raise _Stopped("cut")

    def _cut_short(self, trial: Trial, telemetry: Telemetry) -> Trial:
        """Complete the record of a trial that was cut for being too slow.

        If no model ended and the CPUs were idle, it becomes a timeout. Otherwise it gets an
        estimate of its speed, provided that every worker has reported a rate.
        """
        cpu_seconds = telemetry.cpu_seconds
        idle = cpu_seconds is not None and cpu_seconds < _IDLE_CPUS * telemetry.seconds
        if idle and not any(self._counters.finished):
            reason = f"it seems to hang: no model ended in {duration(telemetry.seconds)}, CPUs idle"
            return replace(trial, status="timeout", reason=reason)

        trial = replace(trial, timestamp=time() - telemetry.seconds / 2, telemetry=telemetry)
        rates = self._counters.rates.tolist()
        if not all(rates):
            return trial
        # A cut trial's own `seconds_per_model` is a lower limit, which the estimate must respect.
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
        """Forget all pauses so far."""
        self._last_beat = time()
        self._longest = 0.0

    @property
    def longest_seconds(self) -> float:
        """The longest pause since `restart`, even if the thread has yet to wake from it."""
        return max(time() - self._last_beat - _HEARTBEAT_SECONDS, self._longest)

    def _beat(self) -> None:
        """Wake at every heartbeat for ever, and keep the longest delay."""
        while True:
            sleep(_HEARTBEAT_SECONDS)
            self._longest = self.longest_seconds
            self._last_beat = time()
