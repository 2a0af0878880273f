"""A process that starts a trial's workers, reports their deaths, and kills all that they leave.

It imports the workload once and forks, which takes a tenth of the time of a fresh process and
shares the libraries' pages. It never trains, because a fork after OpenMP has run would hang.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from time import process_time
from typing import NamedTuple

import psutil

from throughput.execution import worker
from throughput.execution.assignment import Assignment
from throughput.execution.children import Child, follow_parent, kill_descendants
from throughput.execution.dask_settings import configure_dask
from throughput.machine.files import read_text
from throughput.workloads.base import Workload
from throughput.workloads.recipe import Recipe

# What a forked worker holds before it trains, and so the estimate until one has been measured.
BARE_WORKER_BYTES = 20_000_000


class Preload(NamedTuple):
    """What to import once, so that no worker has to."""

    recipe: Recipe | None = None
    modules: tuple[str, ...] = ()


def main(connection: Connection) -> None:
    """Answer "poll", "stop", or an assignment with the variables for each worker to start."""
    preload, may_fork = connection.recv()
    workload = _load(preload) if may_fork else None
    forking = may_fork and _is_safe_to_fork()
    connection.send(process_time())  # Not wall time, since several launchers start together.
    workers: dict[int, Child | None] = {}
    while True:
        message = connection.recv()
        if message in ("poll", "stop"):
            ended = _reap()
            kept = workers.keys() - ended.keys() if message == "poll" else set()
            if message == "stop" or len(kept) < len(workers):
                kill_descendants(spared=kept)
            workers = {pid: workers[pid] for pid in kept}
            connection.send(ended)
            continue
        assignment, envs = message
        started: dict[int, Child | None] = {}
        for number, env in envs.items():
            if forking:
                started[_fork(assignment, number, workload, connection)] = None
            else:
                child = Child(worker.__name__, env, assignment.log(number))
                child.send((assignment, number))
                started[child.pid] = child
        workers |= started
        connection.send(list(started))


def _load(preload: Preload) -> Workload | None:
    gc.disable()  # Libraries leave little garbage, and looking for it slows their import.
    configure_dask()
    for module in ("numpy.random", "throughput.execution.tasks", *preload.modules):
        import_module(module)
    gc.freeze()
    gc.enable()
    recipe = preload.recipe
    workload = recipe.load() if recipe else None
    if recipe and recipe.data:
        # Opening it imports whatever its classes need.
        import_module("throughput.data.dataset").Dataset.open(recipe.data)
    gc.freeze()  # Or each worker's collector would write to, and so copy, every object's page.
    return workload


def _is_safe_to_fork() -> bool:
    """Whether importing the workload left no thread or process that a fork would lack."""
    if not (pid := os.fork()):  # OpenBLAS stops its own threads at the first fork.
        os._exit(0)
    os.waitpid(pid, 0)
    me = psutil.Process()
    names = [read_text(f"/proc/self/task/{thread.id}/comm") for thread in me.threads()]
    # Arrow's allocator keeps a thread, and handles forks by itself.
    return not me.children() and sum(name != "jemalloc_bg_thd" for name in names) == 1


def _fork(
    assignment: Assignment, number: int, workload: Workload | None, connection: Connection
) -> int:
    parent = os.getpid()
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        connection.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()  # A model that signals its process group must not reach the other workers.
        follow_parent(parent, signal.SIGKILL)
        with assignment.log(number).open("a+b") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        worker.serve(assignment, number, workload)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _reap() -> dict[int, int]:
    """Return the exit status of each child that has ended since the last call."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended
