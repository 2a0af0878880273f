"""A worker process: placed first, then a real Dask worker that runs one task at a time.

Nothing heavy is imported until the process is pinned, since OpenMP reads the mask as it loads.
"""

import asyncio
import logging
import os
import pickle
import sys
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from throughput.local.dask_setup import LOOPBACK, configure_dask
from throughput.records.layout import Layout, Slot
from throughput.records.trial import Request
from throughput.workloads import loads
from throughput.workloads.base import Fit, Job, Workload
from throughput.workloads.loader import WorkloadLoader

_HEARTBEAT_MILLISECONDS = 5000


@dataclass(frozen=True)
class TrialConfig:
    """The trial that a worker is started for."""

    request: Request
    loader: WorkloadLoader | None
    params: dict[str, Any]
    rows: int | None


@dataclass(frozen=True)
class WorkerConfig:
    """For workers that start together. `folder` is their own, and `security` holds the run's keys.

    A worker with no trial takes whatever tasks it is sent.
    """

    layout: Layout
    slots: tuple[Slot, ...]
    scheduler: str
    security: bytes
    folder: Path
    trial: TrialConfig | None = None

    @property
    def counters(self) -> Path:
        return self.folder / "counters"

    def name(self, worker: int) -> str:
        return f"{self.layout.shape} #{worker + 1} ({self.folder.name})"

    def log(self, worker: int) -> Path:
        return self.folder / f"{worker}.log"


def main(connection: Connection) -> None:
    """Serve as a fresh process."""
    config, number = connection.recv()
    serve(config, number, None)


def serve(config: WorkerConfig, number: int, workload: Workload | None) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, config.slots[number].cpus)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()  # Or every forked worker would draw the same numbers.
    trial = config.trial
    if not workload and trial and trial.loader and trial.request.runs_model(number):
        # On the main thread, as in a fork_server, where a module may set signal handlers. Under
        # OMP_PROC_BIND that narrows this thread's mask, and OpenMP binds the task's thread anew.
        workload = trial.loader.load()
    configure_dask()
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(_join(config, number, workload))


async def _join(config: WorkerConfig, number: int, workload: Workload | None) -> None:
    from distributed import Worker
    from tornado.ioloop import PeriodicCallback

    from throughput.local.trial_worker import SharedCounters, TrialWorker

    worker = Worker(
        config.scheduler,
        name=config.name(number),
        nthreads=1,
        host=LOOPBACK,
        protocol="tls",
        security=pickle.loads(config.security),
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:0",
        memory_limit=0,  # Dask would pause a worker on RSS, which counts the shared data.
        local_directory=str(config.folder / str(number)),
    )
    if trial := config.trial:
        prepare = partial(_prepare, trial, number, workload)
        worker.extensions["bench"] = TrialWorker(
            trial.request, number, SharedCounters(config.counters), prepare
        )
    await worker
    worker.http_server.stop()
    # The scheduler asks for two heartbeats a second, which cost a small machine 1% of its time.
    worker.periodic_callbacks["heartbeat"].stop()
    PeriodicCallback(worker.heartbeat, _HEARTBEAT_MILLISECONDS).start()
    await worker.finished()


def _prepare(trial: TrialConfig, number: int, workload: Workload | None) -> Fit:
    request = trial.request
    if not request.runs_model(number):
        if request.kind == "spinners":
            return loads.cpu_load()
        return loads.memory_load(request.stream_bytes, request.stream_passes)

    assert workload and trial.loader
    data = None
    if trial.loader.data:
        from throughput.data.dataset import Dataset

        data = Dataset.open(trial.loader.data).take(slice(trial.rows))
    device = "cuda" if request.slots[number].gpu else "cpu"
    return workload.prepare(Job(0, request.cell.layout.threads, device, trial.params), data)
