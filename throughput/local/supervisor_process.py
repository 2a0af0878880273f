"""The supervisor process. It owns the Dask scheduler, the dashboard and the fork servers.

It either runs trials or keeps a pool of workers alive, for the caller: the process that the user
started. A trial is a few seconds of timed training at one layout, such as 8 workers with 2 threads
each. A slot is one worker's CPUs and GPU, and its streams are the models that it trains at once. A
fork server is a child that imports the model's code once, and starts workers.

A request has `models_per_run` if it times a command that starts its own workers, and trains that
many models in one run.
"""

import math
import os
import pickle
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic, sleep, time

from msgspec.structs import replace

from throughput import garbage
from throughput.errors import Failure, MeasurementError, ProcessError
from throughput.local import dask_internals
from throughput.local.children import exit_handlers, serve
from throughput.local.dashboard import Dashboard
from throughput.local.dask_setup import start_scheduler
from throughput.local.fork_server import ForkServers, start_workers
from throughput.local.preload import Preload
from throughput.local.supervisor import PoolPlan, TrialPlan
from throughput.local.trial import PauseDetector, RunningTrial, WorkerKilled, WorkerPaused
from throughput.local.trial_worker import TrialConfig
from throughput.local.worker import WorkerConfig
from throughput.machine.gpus import gpu_meters
from throughput.placement import place
from throughput.records.layout import Layout, Slot, Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.system import PROCESSES, SYSTEM

# A pause spoils a trial if it is longer than these seconds, and than this share of the trial.
_PAUSE_SECONDS = 0.5
_PAUSE_SHARE = 0.02
_MAX_PAUSES = 5
_POOL_START_SECONDS = 600
# Dask sees a dead worker's socket close before the worker's parent sees its exit status.
_EXIT_STATUS_SECONDS = 5
# For each worker. One that is killed by chance is replaced, and one that can't start is reported.
_MAX_DEATHS_AT_START = 3
# Other people's code expects Dask's usual retries and balancing.
_FOR_USER_TASKS = {"scheduler.allowed-failures": 3, "scheduler.work-stealing": True}


def main(connection: Connection) -> None:
    """Run as the supervisor: start the scheduler, and answer the caller until it goes."""
    garbage.collect_rarely()  # The collector would slow the imports.
    machine, scratch, token, pool = connection.recv()
    exit_handlers.append(lambda: shutil.rmtree(scratch, ignore_errors=True))
    SYSTEM.set_affinity(machine.cpu_ids)  # OpenMP may have narrowed the calling thread's mask.
    PROCESSES.allow_many_sockets()  # Each worker takes a few.

    dashboard = Dashboard(PROCESSES.receive_socket(connection), token) if token else None
    supervisor = _Supervisor(connection, machine, scratch, dashboard, pool)
    serve(connection, supervisor, when_idle=supervisor.replace_dead_workers if pool else None)


class _Supervisor:
    """The object in the supervisor's process that answers the caller's `Supervisor`."""

    def __init__(
        self,
        caller: Connection,
        machine: Machine,
        scratch: Path,
        dashboard: Dashboard | None,
        pool: PoolPlan | None,
    ) -> None:
        self._caller = caller
        self._machine = machine
        self._scratch = scratch
        if pool:  # The fork server does its imports while the scheduler starts.
            self._fork_servers = ForkServers(pool.preload, scratch, _POOL_START_SECONDS)
            self._fork_servers.start([pool.likely_layout])

        settings = _FOR_USER_TASKS if pool and pool.for_user_tasks else {}
        self._cluster = start_scheduler(scratch, dashboard, settings, is_timed=not pool)
        assert self._cluster.scheduler
        self._scheduler = self._cluster.scheduler
        self._keys = pickle.dumps(self._cluster.security)
        self._folders = (scratch / f"start {number}" for number in count(1))
        self._pool_layout: Layout | None = None
        self._exit_reasons: dict[int, Failure] = {}

    def prepare(self, work: TrialPlan) -> float | None:
        """Get ready for trials, and return the CPU seconds of the first fork server's imports."""
        from distributed import Client

        self._work = work
        self._pauses = PauseDetector()
        self._client = Client(self._cluster, set_as_default=False)
        self._fork_servers = ForkServers(Preload(work.loader), self._scratch, work.timeout_seconds)
        for layout in self._fork_servers.start(work.layouts):
            with suppress(ProcessError):  # It is tried again, and reported, with its layout.
                self._fork_servers.get(layout)
        return self._fork_servers.import_seconds

    def run(self, request: Request) -> Trial:
        """Run a trial. Run it again if it was paused, and once more if a process was killed.

        A pause, such as Ctrl-Z or a suspend, spoils the timings. A kill may be chance, so only the
        second one fails the trial.
        """
        pauses = 0
        kills = 0
        while pauses < _MAX_PAUSES:
            self._pauses.restart()
            start = monotonic()
            killed = None
            try:
                trial = self._attempt(request)
            except WorkerPaused:
                pauses += 1
                continue
            except ProcessError as error:
                killed = error.failure
                if not isinstance(error, WorkerKilled):
                    killed = killed.prefixed("the workers' parent process")
                trial = Trial(
                    request, "failed", killed.reason, timestamp=time(), cause=killed.cause
                )

            seconds = monotonic() - start
            if self._pauses.longest_seconds >= max(_PAUSE_SECONDS, _PAUSE_SHARE * seconds):
                pauses += 1
            elif killed and not kills:
                kills += 1
            else:
                return replace(trial, wall_seconds=seconds, pauses=pauses, kills=kills)
        raise OSError(f"the machine was paused in each of {_MAX_PAUSES} attempts")

    def start_pool(self, layout: Layout) -> tuple[str, bytes]:
        """Start a layout's workers, wait for all, and return the scheduler's address and keys."""
        self._fork_servers.close_unused(kept=layout)
        try:
            self._start_pool_workers(layout, range(layout.workers))
            deadline = monotonic() + _POOL_START_SECONDS
            self._pool_layout = layout
            while dask_internals.count_running(self._scheduler) < layout.workers:
                self.replace_dead_workers()
                deaths = list(self._exit_reasons.values())
                if len(deaths) > _MAX_DEATHS_AT_START * layout.workers or monotonic() > deadline:
                    problem = deaths[-1].reason if deaths else "never joined"
                    raise MeasurementError(f"the workers could not start: one {problem}")
                sleep(0.01)
        except ProcessError as error:
            raise MeasurementError(f"the workers could not start: their parent {error}") from None
        return self._cluster.scheduler_address, self._keys

    def exit_reason(self, pid: int) -> Failure:
        """Say why a worker of the pool died, to finish the sentence "The worker ..."."""
        deadline = monotonic() + _EXIT_STATUS_SECONDS
        while pid not in self._exit_reasons and monotonic() < deadline:
            sleep(0.02)
            self.replace_dead_workers()
        return self._exit_reasons.get(pid, Failure.plain("died"))

    def replace_dead_workers(self) -> None:
        """Start the pool's dead workers again, and record why each died."""
        layout = self._pool_layout
        if not layout:
            return
        dead = self._fork_servers.get(layout).call("dead_workers")
        if dead:
            self._exit_reasons |= {worker.pid: worker.failure for worker in dead}
            self._start_pool_workers(layout, [worker.number for worker in dead])

    def _start_pool_workers(self, layout: Layout, numbers: Iterable[int]) -> None:
        config = self._worker_config(layout, place(self._machine, layout))
        start_workers(self._fork_servers.get(layout), config, numbers)

    def _worker_config(
        self, layout: Layout, slots: tuple[Slot, ...], request: Request | None = None
    ) -> WorkerConfig:
        """Make a folder and a config for a trial's workers or, with no `request`, a pool's."""
        folder = next(self._folders)
        folder.mkdir()

        trial = None
        if request:
            loader = self._work.loader
            # A variant is the rows and parameters to time. With no loader there is no model.
            variant = self._work.variants[request.cell.variant] if loader else Variant()
            fixed_params = loader.spec.params if loader else {}
            params = fixed_params | variant.params
            if request.models_per_run:  # The command is told how many workers to start.
                params["workers"] = layout.workers
            trial = TrialConfig(request, loader, params, variant.rows, folder / "counters")

        address = self._cluster.scheduler_address
        return WorkerConfig(layout, slots, address, self._keys, folder, trial)

    def _attempt(self, request: Request) -> Trial:
        """Run a trial once on new workers, and then kill them and remove their folder."""
        layout = request.cell.layout
        config = self._worker_config(layout, request.slots, request)
        cards = (uuid for slot in request.slots if slot.gpu for uuid in slot.gpu.split(","))
        try:
            # The caller is named so that it does not count as other work on a card.
            with gpu_meters(cards, caller=os.getppid()) as meters:
                trial = RunningTrial(
                    config,
                    self._machine,
                    self._client,
                    self._scheduler,
                    self._fork_servers.get(layout),
                    meters,
                    self._check_caller,
                ).run()
        finally:
            self._fork_servers.stop_workers(layout)
            shutil.rmtree(config.folder, ignore_errors=True)
        return replace(trial, threads=self._threads_per_model(trial))

    def _threads_per_model(self, trial: Trial) -> int | None:
        """Work out how many threads a trial's models really had.

        `trial.threads` is the most that were seen working in one worker. A model that was given two
        CPUs counts as having two threads, even if it used only one. None is for a trial that failed
        or timed out.
        """
        asked = trial.cell.layout.threads
        if trial.fatal:
            return None
        if trial.request.models_per_run:  # A command's threads can't be told apart by model.
            return asked

        streams = trial.request.streams
        telemetry = trial.telemetry
        # The other kinds of trial look for the cause of a slowdown, and may run artificial loads.
        if telemetry and telemetry.worker_cpu_seconds and trial.request.kind in ("layout", "race"):
            busy_cpus = max(telemetry.worker_cpu_seconds) / telemetry.seconds / streams
            if busy_cpus > asked + 0.5:  # The model takes no notice of the layout.
                return round(busy_cpus)

        # Threads that come and go are all counted when seen, so that count is only an upper limit.
        seen = math.ceil((trial.threads or 0) / streams)
        # One busy thread counts only for a workload that is known to keep all its threads busy.
        if seen and (seen > 1 or self._work.uses_all_threads):
            return min(seen, asked)
        return min(asked, len(trial.request.slots[0].cpus))

    def _check_caller(self) -> None:
        """Raise EOFError if the caller has gone."""
        if self._caller.poll():  # It sends nothing during a trial, so it has gone.
            raise EOFError
