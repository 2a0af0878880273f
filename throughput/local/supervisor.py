"""The caller's handle on the supervisor process, which owns the Dask scheduler and the workers.

A supervisor either runs timed trials, or keeps a pool of workers alive for a client to use. A trial
is a few seconds of training at one layout, such as 8 workers with 2 threads each. The caller is the
process that the user started, and the workload is the code that trains a model.
"""

import os
import pickle
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from throughput.errors import Failure, MeasurementError, ProcessError
from throughput.local.children import Child
from throughput.local.dashboard import Dashboard
from throughput.local.dask_setup import import_distributed
from throughput.local.preload import Preload
from throughput.local.scratch import scratch_folder, writing_scratch
from throughput.machine.environment import thread_variables, worker_variables
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from distributed import Client


class TrialPlan(NamedTuple):
    """What is to be timed. With no `loader` of a workload, only memory bandwidth is measured.

    `variants` are the choices of rows and parameters. `uses_all_threads` says that every thread
    which a model is given does some work.
    """

    loader: WorkloadLoader | None
    layouts: tuple[Layout, ...]
    variants: tuple[Variant, ...] = ()
    timeout_seconds: float = 0
    uses_all_threads: bool = False


class PoolPlan(NamedTuple):
    """What a pool's workers import, and the layout that they will probably have.

    A pool `for_user_tasks` has Dask's usual retries and balancing, and is Dask's default client.
    """

    preload: Preload
    likely_layout: Layout
    for_user_tasks: bool = False


class Supervisor:
    """Starts the supervisor process without waiting for it, and passes calls on to it.

    With no `pool`, it is for trials. It ends when it is closed or this process ends. Until then,
    its workers can read whatever is put in `scratch`. It also serves the pages of a `dashboard`, on
    that one's socket.
    """

    def __init__(
        self, machine: Machine, dashboard: Dashboard | None = None, pool: PoolPlan | None = None
    ) -> None:
        with ExitStack() as stack, writing_scratch():
            self.scratch = stack.enter_context(scratch_folder())
            process = Child(
                "throughput.local.supervisor_process",
                helper_variables(),
                self.scratch / "supervisor.log",
                tidies_up=True,
            )
            self._process = stack.enter_context(closing(process))

            token = dashboard.token if dashboard else None
            self._process.send((machine, self.scratch, token, pool))
            if dashboard:
                self._process.send_socket(dashboard.server)
                # The dashboard must stop writing first: the process removes `scratch` as it ends.
                stack.enter_context(dashboard.served_from(self.scratch))
            self._stack = stack.pop_all()
        self._is_default_client = bool(pool and pool.for_user_tasks)

    def prepare(self, work: TrialPlan) -> float | None:
        """Get ready for trials, and return the seconds that the workload took to import."""
        return cast(float | None, self._call("prepare", work))

    def run(self, request: Request) -> Trial:
        """Run one trial in the supervisor's process, and return its record."""
        return cast(Trial, self._call("run", request))

    def start_pool(self, layout: Layout) -> "Client":
        """Start a layout's workers, and connect to them. A worker that dies is replaced."""
        self._process.send(("start_pool", (layout,)))
        import_distributed()  # While the workers start.
        from distributed import Client

        address, keys = self._answer()
        client = Client(
            address, security=pickle.loads(keys), set_as_default=self._is_default_client
        )
        self._stack.enter_context(client)
        return client

    def exit_reason(self, pid: int) -> Failure:
        """Say why a worker of the pool died, to finish the sentence "The worker ..."."""
        return cast(Failure, self._call("exit_reason", pid))

    def close(self) -> None:
        """Close any client, end the process with its workers, and remove `scratch`."""
        self._stack.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        self._process.send((method, arguments))
        return self._answer()

    def _answer(self) -> Any:
        """Wait for the answer to the last call. If the process fails, raise MeasurementError."""
        try:
            return self._process.receive()
        except ProcessError as error:
            raise MeasurementError(f"the scheduler's process {error}") from None
        except OSError as error:
            raise MeasurementError(f"the models could not be run: {error}") from None


def helper_variables() -> dict[str, str]:
    """Return the environment for a process that is not measured: one thread, and no GPU."""
    return worker_variables(os.environ) | thread_variables(1)
