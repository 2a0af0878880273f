"""A fork server starts workers, reports their deaths, and kills all that they leave behind.

It imports the workload once and forks, which takes a tenth of the time of a fresh process and
shares the libraries' pages. It never trains, because a fork after OpenMP has run would hang.

Libraries read their thread counts and OpenMP settings once, as they load. So the supervisor keeps
a fork server for each set of variables that workers need.

The supervisor is the fork servers' parent, and runs the Dask scheduler. The workload is the code
that trains a model, and a `Preload` names it and any other modules to import. A layout is how a
machine is divided among models: "8x2" is 8 workers with 2 threads each.
"""

import gc
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from time import process_time
from typing import NamedTuple

import psutil

from throughput.errors import Failure, ProcessError, is_abnormal_exit
from throughput.garbage import importing_libraries
from throughput.local import dask_internals, worker
from throughput.local.children import (
    Child,
    exit_failure,
    send_output_to,
    serve,
)
from throughput.local.dask_setup import configure_dask
from throughput.local.preload import Preload
from throughput.local.worker import WorkerConfig
from throughput.machine.environment import BINDING_VARIABLES, layout_variables
from throughput.records.layout import Layout
from throughput.system import PROCESSES
from throughput.workloads.base import Workload

MAX_FORK_SERVERS = 8
_MIN_IMPORT_TIMEOUT_SECONDS = 120

# The variables that set a fork server apart, or None for the one that starts fresh processes.
_Key = tuple[tuple[str, str], ...] | None


class ForkServers:
    """The supervisor's fork servers: one for each set of variables that layouts need.

    At `MAX_FORK_SERVERS`, the least recently used makes way for a new one. `import_seconds` is the
    CPU time that the first one's imports took.
    """

    def __init__(self, preload: Preload, scratch: Path, timeout_seconds: float) -> None:
        self._preload = preload
        self._scratch = scratch
        self._timeout_seconds = max(timeout_seconds, _MIN_IMPORT_TIMEOUT_SECONDS)
        self._starting: dict[_Key, Child] = {}
        self._ready: dict[_Key, Child] = {}
        self.import_seconds: float | None = None

    def start(self, layouts: Iterable[Layout]) -> list[Layout]:
        """Start the fork servers that some layouts need, without waiting for them.

        Return one layout for each server that was started, by which `get` finds it.
        """
        layout_by_key = {self._key(layout): layout for layout in layouts}
        distinct = list(layout_by_key.values())[:MAX_FORK_SERVERS]
        for layout in distinct:
            may_fork = self._key(layout) is not None
            env = layout_variables(layout) if may_fork else os.environ
            server = Child(__name__, env, self._scratch / "fork-servers.log")
            server.send((self._preload, may_fork))
            self._starting[self._key(layout)] = server
        return distinct

    def get(self, layout: Layout) -> Child:
        """Return a layout's fork server, once it has finished its imports."""
        key = self._key(layout)
        if key not in self._ready and key not in self._starting:
            if len(self._ready) >= MAX_FORK_SERVERS:
                least_recent = next(iter(self._ready))
                self._ready.pop(least_recent).close()
            self.start([layout])

        if key in self._starting:
            server = self._starting.pop(key)
            try:
                seconds = server.receive(self._timeout_seconds)
            except ProcessError:
                server.close()
                raise
            self.import_seconds = self.import_seconds or seconds
        else:
            server = self._ready.pop(key)

        self._ready[key] = server  # The last in the dict is the most recently used.
        return server

    def close_unused(self, kept: Layout) -> None:
        """End the fork servers that were started on a guess, and that `kept` does not need."""
        for key in self._starting.keys() - {self._key(kept)}:
            self._starting.pop(key).close()

    def stop_workers(self, layout: Layout) -> None:
        """Kill a layout's workers, and any that a dead fork server left to this process."""
        server = self._ready.get(self._key(layout))
        if server:
            try:
                server.call("stop_workers")
            except ProcessError:
                del self._ready[self._key(layout)]
        PROCESSES.kill_descendants(spared=[server.pid for server in self._ready.values()])

    def _key(self, layout: Layout) -> _Key:
        """Return the key of a layout's fork server, or None if its workers can't be forked.

        Fresh processes are needed if OpenMP is to bind threads, which it does to the CPUs that it
        has as it loads. They are also needed for the user's own code on GPUs, which may start CUDA
        as it loads. A loader has a `library_module` only if the model is known to be a library's.
        """
        binds_threads = any(name in BINDING_VARIABLES for name, _ in layout.env)
        loader = self._preload.loader
        is_library_code = loader and loader.library_module
        may_start_cuda = layout.gpus and not is_library_code
        if may_start_cuda or binds_threads or not PROCESSES.can_fork:
            return None
        return (("threads", str(layout.threads)), *layout.env)


def start_workers(server: Child, config: WorkerConfig, numbers: Iterable[int]) -> list[int]:
    """Have a fork server start the workers with these numbers, and return their process ids.

    A worker's number is the position of its slot, which is its CPUs and GPU, in `config.slots`.
    """
    envs = {number: layout_variables(config.layout, config.slots[number]) for number in numbers}
    pids: list[int] = server.call("start_workers", config, envs)
    return pids


class DeadWorker(NamedTuple):
    """A worker that has ended. `failure` finishes the sentence "The worker ...".

    `was_killed` is true if it did not exit by itself.
    """

    number: int
    pid: int
    failure: Failure
    was_killed: bool


def main(connection: Connection) -> None:
    """Run as a fork server: import, report the imports' CPU seconds, and then answer calls."""
    preload, may_fork = connection.recv()
    server = _ForkServer(connection, preload, may_fork)
    connection.send(process_time())  # Not wall time, since several fork servers start together.
    serve(connection, server)


class _ForkServer:
    """The object in a fork server's process whose public methods the supervisor calls."""

    def __init__(self, connection: Connection, preload: Preload, may_fork: bool) -> None:
        self._connection = connection
        self._workload = _import_for_workers(preload) if may_fork else None
        # The imports may have started a thread or a child, which a forked worker would lack.
        self._forks = may_fork and PROCESSES.is_safe_to_fork()
        # Each worker's config and number, and the handles of the fresh ones, by process id.
        self._workers: dict[int, tuple[WorkerConfig, int]] = {}
        self._fresh: dict[int, Child] = {}

    def start_workers(self, config: WorkerConfig, envs: dict[int, dict[str, str]]) -> list[int]:
        """Start a worker for each number in `envs`, with its variables, and return their pids."""
        forks = self._forks and not (config.layout.gpus and _has_loaded_cuda())
        start = self._fork if forks else self._spawn
        pids = []
        for number, env in envs.items():
            pid = start(config, number, env)
            self._workers[pid] = config, number
            pids.append(pid)
        return pids

    def dead_workers(self) -> list[DeadWorker]:
        """Return the workers that have died since the last call, and kill what they left."""
        statuses = {pid: child.exit_status for pid, child in self._fresh.items()}
        statuses |= PROCESSES.reap()

        dead = []
        for pid, status in statuses.items():
            if pid in self._workers and status is not None:
                config, number = self._workers.pop(pid)
                if pid in self._fresh:
                    self._fresh.pop(pid).close()
                failure = exit_failure(status, config.log(number))
                dead.append(DeadWorker(number, pid, failure, is_abnormal_exit(status)))
        if dead:
            PROCESSES.kill_descendants(spared=self._workers)
        return dead

    def was_any_stopped(self) -> bool:
        """Whether a signal has paused any worker, which would spoil its timings."""
        return PROCESSES.was_a_child_stopped()

    def stop_workers(self) -> None:
        """Kill every worker, forked or fresh, and all that they have started."""
        for child in self._fresh.values():
            child.kill()
        for child in self._fresh.values():
            child.close()
        PROCESSES.kill_descendants()
        self._workers = {}
        self._fresh = {}

    def _spawn(self, config: WorkerConfig, number: int, env: dict[str, str]) -> int:
        """Start a worker as a fresh process, and return its process id."""
        child = Child(worker.__name__, env, config.log(number))
        child.send((config, number))
        self._fresh[child.pid] = child
        return child.pid

    def _fork(self, config: WorkerConfig, number: int, env: dict[str, str]) -> int:
        """Fork a worker, and return its process id. In the worker, this never returns."""
        sys.stdout.flush()
        pid = PROCESSES.fork()
        if pid:
            return pid

        try:
            self._connection.close()
            # Only the GPU differs between workers. The server started with the other variables.
            os.environ["CUDA_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"]
            with config.log(number).open("a+b") as log:
                send_output_to(log, log)
            worker.run_worker(config, number, self._workload)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)


def _has_loaded_cuda() -> bool:
    """Whether this process has loaded CUDA's driver, which does not survive a fork.

    The driver is loaded, and reads its variables, at first use.
    """
    return any("libcuda." in mapped.path for mapped in psutil.Process().memory_maps())


def _import_for_workers(preload: Preload) -> Workload | None:
    """Import all that forked workers will need, and return the workload, if there is one."""
    with importing_libraries():  # This pauses the garbage collector, which slows imports.
        configure_dask()
        dask_internals.load_certificates()  # Or each worker would take 30 ms to do so.
        for module in ("numpy.random", *preload.modules):
            import_module(module)

    loader = preload.loader
    workload = loader.load() if loader else None
    if loader and loader.data:
        # Opening it imports whatever its classes need.
        import_module("throughput.data.dataset").Dataset.open(loader.data)
    gc.freeze()  # Or each worker's collector would write to, and so copy, every object's page.
    return workload
