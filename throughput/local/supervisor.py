"""The caller's end of the supervisor: the process that owns the Dask scheduler and the workers.

A supervisor either runs timed trials, or keeps a pool of workers alive for a client to use.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from throughput.errors import Failure, MeasurementError, ProcessError
from throughput.local.children import Child
from throughput.local.dashboard import Listener
from throughput.local.fork_server import Preload
from throughput.machine.environment import THREAD_COUNT_VARIABLES, worker_variables
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from distributed import Client


class Work(NamedTuple):
    """What is to be timed. With no `loader`, the only trials are the bandwidth probe's."""

    loader: WorkloadLoader | None
    layouts: tuple[Layout, ...]
    variants: tuple[Variant, ...] = ()
    timeout_seconds: float = 0
    uses_all_threads: bool = False


class PoolPlan(NamedTuple):
    """What a pool's workers import, and the layout that they will probably have.

    A pool `for_any_code` has Dask's usual retries and balancing, and is Dask's default client.
    """

    preload: Preload
    likely_layout: Layout
    for_any_code: bool = False


@dataclass(frozen=True)
class Supervisor:
    """Its workers can read whatever is put in `scratch`."""

    scratch: Path
    _process: Child
    _pool: PoolPlan | None
    _stack: ExitStack

    def prepare(self, work: Work) -> float | None:
        """Get ready for trials, and return the seconds that the workload took to import."""
        seconds: float | None = self._call("prepare", work)
        return seconds

    def run(self, request: Request) -> Trial:
        trial: Trial = self._call("run", request)
        return trial

    def start_pool(self, layout: Layout) -> "Client":
        """Start a layout's workers, and connect to them. A worker that dies is replaced."""
        assert self._pool
        self._process.send(("start_pool", (layout,)))
        from distributed import Client  # While the workers start.

        address, keys = self._answer()
        client = Client(
            address, security=pickle.loads(keys), set_as_default=self._pool.for_any_code
        )
        self._stack.enter_context(client)
        return client

    def exit_reason(self, worker_name: str) -> Failure:
        """Finish the sentence "The worker ...", of one in the pool that has died."""
        failure: Failure = self._call("exit_reason", worker_name)
        return failure

    def close(self) -> None:
        self._stack.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        self._process.send((method, arguments))
        return self._answer()

    def _answer(self) -> Any:
        try:
            return self._process.receive()
        except ProcessError as error:
            raise MeasurementError(f"the scheduler's process {error}") from None
        except OSError as error:
            raise MeasurementError(f"the models could not be run: {error}") from None


@contextmanager
def start_supervisor(
    machine: Machine, dashboard: Listener | None = None, pool: PoolPlan | None = None
) -> Iterator[Supervisor]:
    """Start a supervisor without waiting for its imports. With no `pool`, it is for trials.

    It ends with the block or with this process, and then removes its scratch folder.
    """
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        module, log = "throughput.local.supervisor_process", scratch / "supervisor.log"
        fds = [dashboard.server.fileno()] if dashboard else []
        with writing_scratch():
            process = stack.enter_context(closing(Child(module, helper_variables(), log, fds)))
        process.send((machine, scratch, (fds[0], dashboard.token) if dashboard else None, pool))
        yield Supervisor(scratch, process, pool, stack)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder for the shared data and the logs."""
    with writing_scratch():
        folder = TemporaryDirectory(prefix="throughput-", ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MeasurementError(f"{error}; if the disk is full, point TMPDIR at another") from None


def helper_variables() -> dict[str, str]:
    """Return the environment for a process that is not measured: one thread, and no GPU."""
    return worker_variables(os.environ) | dict.fromkeys(THREAD_COUNT_VARIABLES, "1")
