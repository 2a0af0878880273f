"""A worker process: placed first, then a real Dask worker that runs one task at a time.

Nothing heavy is imported until the process is pinned, since OpenMP reads the mask as it loads.
"""

import asyncio
import logging
import os
import pickle
import sys
from functools import partial
from multiprocessing.connection import Connection

from throughput.execution.assignment import Assignment, Briefing
from throughput.execution.dask_settings import LOOPBACK, configure_dask
from throughput.workloads import neighbours
from throughput.workloads.base import Fit, Job, Workload

_HEARTBEAT_MILLISECONDS = 5000


def main(connection: Connection) -> None:
    """Serve as a fresh process."""
    assignment, number = connection.recv()
    serve(assignment, number, None)


def serve(assignment: Assignment, number: int, workload: Workload | None) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, assignment.slots[number].cpus)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()  # Or every forked worker would draw the same numbers.
    briefing = assignment.briefing
    if not workload and briefing and briefing.recipe and briefing.request.runs_model(number):
        # On the main thread, as in a launcher, where a module may set signal handlers. Under
        # OMP_PROC_BIND that narrows this thread's mask, and OpenMP binds the task's thread anew.
        workload = briefing.recipe.load()
    configure_dask()
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(_join(assignment, number, workload))


async def _join(assignment: Assignment, number: int, workload: Workload | None) -> None:
    from distributed import Worker
    from tornado.ioloop import PeriodicCallback

    from throughput.execution.board import Board
    from throughput.execution.tasks import Bench

    worker = Worker(
        assignment.scheduler,
        name=assignment.name(number),
        nthreads=1,
        host=LOOPBACK,
        protocol="tls",
        security=pickle.loads(assignment.security),
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:0",
        memory_limit=0,  # Dask would pause a worker on RSS, which counts the shared data.
        local_directory=str(assignment.folder / str(number)),
    )
    if briefing := assignment.briefing:
        prepare = partial(_prepare, briefing, number, workload)
        worker.extensions["bench"] = Bench(
            briefing.request, number, Board(assignment.board), prepare
        )
    await worker
    worker.http_server.stop()
    # The scheduler asks for two heartbeats a second, which cost a small machine 1% of its time.
    worker.periodic_callbacks["heartbeat"].stop()
    PeriodicCallback(worker.heartbeat, _HEARTBEAT_MILLISECONDS).start()
    await worker.finished()


def _prepare(briefing: Briefing, number: int, workload: Workload | None) -> Fit:
    request = briefing.request
    if not request.runs_model(number):
        if request.kind == "spinners":
            return neighbours.spinner()
        return neighbours.streamer(request.stream_bytes, request.stream_passes)

    assert workload and briefing.recipe
    data = None
    if briefing.recipe.data:
        from throughput.data.dataset import Dataset

        data = Dataset.open(briefing.recipe.data).take(slice(briefing.rows))
    device = "cuda" if request.slots[number].gpu else "cpu"
    return workload.prepare(Job(0, request.cell.layout.threads, device, briefing.params), data)
