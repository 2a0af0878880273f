"""A process that starts a trial's workers, reports their deaths, and kills all that they leave.

It imports the workload once and forks, which takes a tenth of the time of a fresh process and
shares the libraries' pages. It never trains, because a fork after OpenMP has run would hang.
"""

import gc
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from time import process_time
from typing import NamedTuple

import psutil

from throughput.local import fork_server, worker
from throughput.local.children import Child, ChildEnded, follow_parent, kill_descendants
from throughput.local.dask_setup import configure_dask
from throughput.local.worker import WorkerConfig
from throughput.machine.environment import BINDING_VARIABLES, THREAD_COUNT_VARIABLES
from throughput.machine.files import read_text
from throughput.records.layout import Layout, Slot
from throughput.workloads.base import Workload
from throughput.workloads.loader import WorkloadLoader

# What a forked worker holds before it trains, and so the estimate until one has been measured.
BARE_WORKER_BYTES = 20_000_000

MAX_FORK_SERVERS = 8

# The variables that a fork server adds, or None for the one that starts fresh processes.
_Key = tuple[tuple[str, str], ...] | None


class Preload(NamedTuple):
    """What to import once, so that no worker has to."""

    loader: WorkloadLoader | None = None
    modules: tuple[str, ...] = ()


def main(connection: Connection) -> None:
    """Answer "poll", "stop", or an config with the variables for each worker to start."""
    preload, may_fork = connection.recv()
    workload = _load(preload) if may_fork else None
    forking = may_fork and _is_safe_to_fork()
    connection.send(process_time())  # Not wall time, since several fork_servers start together.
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
        config, envs = message
        started: dict[int, Child | None] = {}
        for number, env in envs.items():
            if forking:
                started[_fork(config, number, workload, connection)] = None
            else:
                child = Child(worker.__name__, env, config.log(number))
                child.send((config, number))
                started[child.pid] = child
        workers |= started
        connection.send(list(started))


def _load(preload: Preload) -> Workload | None:
    gc.disable()  # Libraries leave little garbage, and looking for it slows their import.
    configure_dask()
    for module in ("numpy.random", "throughput.local.trial_worker", *preload.modules):
        import_module(module)
    gc.freeze()
    gc.enable()
    loader = preload.loader
    workload = loader.load() if loader else None
    if loader and loader.data:
        # Opening it imports whatever its classes need.
        import_module("throughput.data.dataset").Dataset.open(loader.data)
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
    config: WorkerConfig, number: int, workload: Workload | None, connection: Connection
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
        with config.log(number).open("a+b") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        worker.serve(config, number, workload)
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


def variables(layout: Layout, slot: Slot | None = None) -> dict[str, str]:
    """Return a worker's whole environment."""
    threads = dict.fromkeys(THREAD_COUNT_VARIABLES, str(layout.threads))
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot and slot.gpu else {}
    return dict(os.environ) | threads | dict(layout.env) | gpu


def start_workers(child: Child, config: WorkerConfig, numbers: Iterable[int]) -> dict[int, int]:
    """Have a fork_server start some of an config's workers, and return the id of each."""
    envs = {number: variables(config.layout, config.slots[number]) for number in numbers}
    return dict(zip(envs, child.ask((config, envs)), strict=True))


class ForkServers:
    def __init__(self, preload: fork_server.Preload, scratch: Path, timeout_seconds: float) -> None:
        self._preload, self._scratch = preload, scratch
        self._timeout_seconds = max(timeout_seconds, 120)
        self._starting: dict[_Key, Child] = {}
        self._ready: dict[_Key, Child] = {}
        self.import_seconds: float | None = None

    def start(self, layouts: Iterable[Layout]) -> list[Layout]:
        """Start fork_servers without waiting for them, and return a layout for each."""
        distinct = list({_key(layout): layout for layout in layouts}.values())[:MAX_FORK_SERVERS]
        for layout in distinct:
            may_fork = _key(layout) is not None
            env = variables(layout) if may_fork else os.environ
            child = Child(fork_server.__name__, env, self._scratch / "fork_servers.log")
            child.send((self._preload, may_fork))
            self._starting[_key(layout)] = child
        return distinct

    def get(self, layout: Layout) -> Child:
        key = _key(layout)
        if key not in self._ready and key not in self._starting:
            if len(self._ready) >= MAX_FORK_SERVERS:
                self._ready.pop(next(iter(self._ready))).close()
            self.start([layout])
        if child := self._starting.pop(key, None):
            try:
                seconds = child.receive(self._timeout_seconds)
            except ChildEnded:
                child.close()
                raise
            self.import_seconds = self.import_seconds or seconds
        self._ready[key] = child or self._ready.pop(key)  # It is now the most recently used.
        return self._ready[key]

    def only(self, layout: Layout) -> Child:
        """End those that were started for other layouts and never used."""
        for key in self._starting.keys() - {_key(layout)}:
            self._starting.pop(key).close()
        return self.get(layout)

    def stop_workers(self, layout: Layout) -> None:
        """Kill a trial's processes, and any that a dead fork_server left to the host."""
        if child := self._ready.get(_key(layout)):
            try:
                child.ask("stop")
            except ChildEnded:
                del self._ready[_key(layout)]
        kill_descendants(spared=[child.pid for child in self._ready.values()])


def _key(layout: Layout) -> _Key:
    """CUDA does not survive a fork, binding happens at load, and only Linux forks safely."""
    binds = any(name in BINDING_VARIABLES for name, _ in layout.env)
    if layout.gpus or binds or sys.platform != "linux":
        return None
    return (("threads", str(layout.threads)), *layout.env)
