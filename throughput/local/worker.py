"""A worker process: pinned to its CPUs first, then a Dask worker with a thread for each stream.

Nothing heavy is imported until the process is pinned, since OpenMP reads the mask as it loads.

A slot is one worker's CPUs and GPU, and its streams are the models that it trains at once. A trial
is a few seconds of timed training, and the workload is the code that trains a model. A fork server
is a parent process that loads the workload once, and forks workers.
"""

import asyncio
import logging
import pickle
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec import Struct

from throughput.local import dask_internals
from throughput.local.dashboard import LOOPBACK
from throughput.local.dask_setup import configure_dask
from throughput.local.trial_worker import TrialConfig, TrialWorker
from throughput.records.layout import Layout, Slot
from throughput.system import SYSTEM
from throughput.workloads.base import Workload


class WorkerConfig(Struct, frozen=True):
    """What the workers that start together are told.

    `folder` is their own, and `security` holds the scheduler's keys. Workers that are not for a
    `trial` take whatever tasks they are sent.
    """

    layout: Layout
    slots: tuple[Slot, ...]
    scheduler: str
    security: bytes
    folder: Path
    trial: TrialConfig | None = None

    def name(self, worker: int) -> str:
        """Return the name by which the scheduler knows the worker with this number."""
        return f"{self.layout.shape} #{worker + 1} ({self.folder.name})"

    def log(self, worker: int) -> Path:
        return self.folder / f"{worker}.log"


def main(connection: Connection) -> None:
    """Run as a worker that was started as a fresh process, and not forked."""
    config, number = connection.recv()
    run_worker(config, number, None)


def run_worker(config: WorkerConfig, number: int, workload: Workload | None) -> None:
    """Pin this process to its slot's CPUs, and be a Dask worker until that closes.

    `workload` is the one that a fork server has loaded. If it is None, a trial's is loaded here.
    Some of a trial's workers run only an artificial load, and need none.
    """
    SYSTEM.set_affinity(config.slots[number].cpus)
    numpy = sys.modules.get("numpy")
    if numpy:
        numpy.random.seed()  # Or every forked worker would draw the same numbers.

    trial = config.trial
    if not workload and trial and trial.loader and trial.request.runs_model(number):
        # On the main thread, as in a fork server, where a module may set signal handlers. Under
        # OMP_PROC_BIND that narrows this thread's mask, and OpenMP binds the task's thread anew.
        workload = trial.loader.load()

    configure_dask()
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(_run_dask_worker(config, number, workload))


async def _run_dask_worker(config: WorkerConfig, number: int, workload: Workload | None) -> None:
    """Join the scheduler as a Dask worker with a thread for each stream, until it closes."""
    from distributed import Worker

    streams = config.trial.request.streams if config.trial else config.layout.streams
    worker = Worker(
        config.scheduler,
        name=config.name(number),
        nthreads=streams,
        host=LOOPBACK,
        protocol="tls",
        security=pickle.loads(config.security),
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:0",
        memory_limit=0,  # Dask would pause a worker on RSS, which counts the shared data.
        local_directory=str(config.folder / str(number)),
    )

    if config.trial:
        # `run_stage` finds these by their streams' numbers, which count across all workers.
        dask_internals.extensions(worker)["trial"] = {
            stream: TrialWorker(config.trial, stream, workload)
            for stream in range(number * streams, (number + 1) * streams)
        }
    await worker
    dask_internals.http_server(worker).stop()  # Dask opens one even with no dashboard.
    dask_internals.slow_heartbeat(worker)
    await worker.finished()
