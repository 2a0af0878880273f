"""The host process of a measurement: it owns the scheduler and the dashboard, and runs trials."""

import pickle
import shutil
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic, time

from distributed import Client, LocalCluster
from msgspec.structs import replace

from throughput.local.children import ChildEnded
from throughput.local.dask_setup import settle_in, start_scheduler
from throughput.local.executor import Work
from throughput.local.fork_server import ForkServers, Preload
from throughput.local.trial import PauseDetector, RunningTrial
from throughput.local.worker import TrialConfig, WorkerConfig
from throughput.machine.gpu_meter import gpu_meters
from throughput.records.layout import Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial

# A pause spoils a trial if it is longer than these seconds, and than this share of the trial.
_PAUSE_SECONDS, _PAUSE_SHARE = 0.5, 0.02
_MAX_ATTEMPTS = 5


def main(connection: Connection) -> None:
    """Take the site, then the work, then requests. An OSError goes back as the answer."""
    site = settle_in(connection)
    cluster = start_scheduler(site, {}, is_timed=True)
    host = _Host(connection, site.machine, site.scratch, cluster, connection.recv())
    connection.send(host.prepare())
    while True:
        request = connection.recv()
        try:
            answer: Trial | OSError = host.run(request)
        except OSError as error:
            answer = error
        connection.send(answer)


class _Host:
    def __init__(
        self, caller: Connection, machine: Machine, scratch: Path, cluster: LocalCluster, work: Work
    ) -> None:
        self._caller, self._machine, self._scratch = caller, machine, scratch
        self._cluster, self._work = cluster, work
        self._client = Client(cluster, set_as_default=False)
        self._fork_servers = ForkServers(Preload(work.loader), scratch, work.timeout_seconds)
        self._numbers, self._pauses = count(1), PauseDetector()

    def prepare(self) -> float | None:
        """Start the fork servers together. Return the CPU seconds of the first one's imports."""
        for layout in self._fork_servers.start(self._work.layouts):
            with suppress(ChildEnded):  # It is tried again, and reported, with its layout.
                self._fork_servers.get(layout)
        return self._fork_servers.import_seconds

    def run(self, request: Request) -> Trial:
        """Run a trial, and run it again if the machine was paused meanwhile."""
        for pauses in range(_MAX_ATTEMPTS):
            self._pauses.restart()
            trial = self._attempt(request)
            limit = max(_PAUSE_SECONDS, _PAUSE_SHARE * trial.wall_seconds)
            if self._pauses.longest_seconds < limit:
                return replace(trial, pauses=pauses)
        raise OSError(f"the machine was paused in each of {_MAX_ATTEMPTS} attempts")

    def _attempt(self, request: Request) -> Trial:
        start, layout = monotonic(), request.cell.layout
        config = self._assign(request)
        config.folder.mkdir()
        assert self._cluster.scheduler
        try:
            with gpu_meters(slot.gpu for slot in request.slots) as meters:
                trial = RunningTrial(
                    config,
                    self._machine,
                    self._client,
                    self._cluster.scheduler,
                    self._fork_servers.get(layout),
                    meters,
                    self._check_caller,
                ).run()
        except ChildEnded as ending:
            trial = Trial(request, "failed", f"the workers' parent process {ending}", at=time())
        finally:
            self._fork_servers.stop_workers(layout)
            shutil.rmtree(config.folder, ignore_errors=True)
        return replace(trial, threads=self._threads(trial), wall_seconds=monotonic() - start)

    def _assign(self, request: Request) -> WorkerConfig:
        loader = self._work.loader
        variant = self._work.variants[request.cell.variant] if loader else Variant()
        params = (loader.spec.params if loader else {}) | variant.params
        return WorkerConfig(
            layout=request.cell.layout,
            slots=request.slots,
            trial=TrialConfig(request, loader, params, variant.rows),
            scheduler=self._cluster.scheduler_address,
            security=pickle.dumps(self._cluster.security),
            folder=self._scratch / f"trial {next(self._numbers)}",
        )

    def _threads(self, trial: Trial) -> int | None:
        """Turn the threads seen working into the threads that a model had.

        Code that is given two CPUs and runs on one still had two: wasting one is its loss.
        """
        asked = trial.cell.layout.threads
        if trial.fatal:
            return None
        window = trial.telemetry
        if window and window.worker_cpu_seconds and trial.request.kind in ("layout", "race"):
            busy_cpus = max(window.worker_cpu_seconds) / window.seconds
            if busy_cpus > asked + 0.5:  # The model takes no notice of the layout.
                return round(busy_cpus)
        # Threads that come and go are all counted when seen, so that count is only an upper limit.
        if trial.threads and (trial.threads > 1 or self._work.uses_all_threads):
            return min(trial.threads, asked)
        return min(asked, len(trial.request.slots[0].cpus))

    def _check_caller(self) -> None:
        if self._caller.poll():  # It sends nothing during a trial, so it has gone.
            raise EOFError
