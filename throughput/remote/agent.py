"""A process of this package's own on a cluster's host, started and reached through one worker.

The worker only passes bytes on. What is measured never joins the user's scheduler, which would
give it other people's tasks, and lose their data when it stopped.

The agent is that process, and it measures the host. A lease is a small Dask key that the caller
keeps on the worker. The agent ends when the lease is freed, which the scheduler does if the caller
goes.
"""

import asyncio
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock
from typing import Any

from throughput.errors import MeasurementError, ProcessError
from throughput.local.children import Child, answer_from, exit_handlers, serve
from throughput.remote.client import ClusterClient
from throughput.remote.worker_info import WorkerInfo
from throughput.remote.worker_state import get_state, hold_state, variables_before_nanny
from throughput.system import SYSTEM


class Agent:
    """The caller's handle on the agent process of one host, reached through its first worker.

    The process has all the CPUs and cards that the host's `workers` have.
    """

    def __init__(self, cluster: ClusterClient, name: str, workers: Sequence[WorkerInfo]) -> None:
        self._cluster = cluster
        self._workers = workers
        self._address = workers[0].address
        self.name = name
        self._lease: Any = None
        self._is_wanted = True

    def open(self, opening: Callable[[], AbstractContextManager[Any]]) -> None:
        """Start the process, and have it enter the context that `opening()` returns.

        `call` then reaches the methods of the object that the context yields.
        """
        machines = [worker.machine for worker in self._workers]
        cpus = {cpu for machine in machines for cpu in machine.cpu_ids}
        cards = dict.fromkeys(card.uuid for machine in machines for card in machine.gpus.cards)

        # Scattered data is a lease that needs none of the worker's threads.
        self._lease = self._cluster.scatter_to(self._address, "throughput")
        self._on_worker(_start_agent, ",".join(cards))
        self._exchange((cpus, opening))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object that `open` made in the process, and return its result."""
        return self._exchange((method, arguments))

    def release(self) -> list[tuple[str, Any]]:
        """Fail any call in progress, and return the leases that keep the process alive.

        Each is a worker's address and a Dask future, for the caller to free.
        """
        self._is_wanted = False
        return [] if self._lease is None else [(self._address, self._lease)]

    def _exchange(self, message: object) -> Any:
        """Send the process a message, and return its answer or raise its error."""
        return answer_from(self._on_worker(_relay, pickle.dumps(message)))

    def _on_worker(self, function: Callable[..., Any], argument: object) -> Any:
        """Call `function(lease, argument)` on the user's worker, and wait for its result."""
        answer = self._cluster.run_on_worker(self._address, function, self._lease.key, argument)
        return self._cluster.wait_for(self._address, answer, lambda: self._is_wanted)


async def _start_agent(lease: str, cards: str, dask_worker: Any) -> None:
    """On the user's worker, start an agent that lasts as long as the lease.

    `cards` are the UUIDs of the GPUs that it may see, joined by commas.
    """
    env = variables_before_nanny(dask_worker)  # One that Dask's Nanny sets would slow the models.
    if cards:
        env["CUDA_VISIBLE_DEVICES"] = cards
    try:
        started = hold_state(dask_worker, lease, partial(_agent_process, env))
        await asyncio.wrap_future(started)
    except OSError as error:
        raise MeasurementError(f"a process could not be started: {error}") from None


async def _relay(lease: str, message: bytes) -> bytes:
    """On the user's worker, pass a message to the lease's agent, and return its answer."""
    ask: Callable[[bytes], bytes] = get_state(lease)
    return await asyncio.to_thread(ask, message)


@contextmanager
def _agent_process(env: dict[str, str], folder: Path) -> Iterator[Callable[[bytes], bytes]]:
    """Run an agent process, and yield a function that sends it a message and returns the answer.

    `folder` is its TMPDIR, so that all its temporary files can be removed when it ends.
    """
    env = env | {"TMPDIR": str(folder)}
    exchange_lock = Lock()
    child = Child(__name__, env, folder / "agent.log", tidies_up=True)

    def ask(message: bytes) -> bytes:
        try:
            with exchange_lock:
                child.send_bytes(message)
                return child.receive_bytes()
        except ProcessError as error:
            raise MeasurementError(f"the measuring process {error}") from None

    try:
        yield ask
    finally:
        child.terminate()  # This ends any exchange in progress, which holds the lock.
        with exchange_lock:
            child.close()


def main(connection: Connection) -> None:
    """Run as the agent: enter the caller's context, and answer calls of what that yields."""
    exit_handlers.append(partial(shutil.rmtree, os.environ["TMPDIR"], ignore_errors=True))
    cpus, opening = connection.recv()
    SYSTEM.set_affinity(cpus)
    with opening() as target:
        connection.send(None)  # `Agent.open` waits for this.
        serve(connection, target)
