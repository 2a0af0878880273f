"""A private Dask cluster on this machine as a backend. A sweep has it, with its dashboard.

A sweep is a run of `throughput sweep`. A trainer holds a search's model and data, and trains its
tasks. The supervisor is a process that runs the cluster. A worker's journal is its notes of its
latest tasks, which outlast its death.
"""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from throughput.errors import Failure
from throughput.local.dashboard import Dashboard
from throughput.local.scratch import writing_scratch
from throughput.local.supervisor import PoolPlan, Supervisor
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.remote.client import ClusterClient
from throughput.search.engine.backends import Batch, DaskBackend, WorkerHandle, local_worker
from throughput.search.engine.backends.processes import ProcessBackend
from throughput.search.engine.backends.worker_loop import Journal
from throughput.search.engine.tasks import FitTask, Trainer
from throughput.state.snapshot import Snapshot


class LocalBackend(ProcessBackend, DaskBackend):
    """Trains on a private Dask cluster, whose supervisor places workers and replaces dead ones.

    `supervisor` is one that was started early, to do its imports while the caller did its own.
    """

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        trainer: Trainer,
        is_guess: bool = False,
        dashboard: Dashboard | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        super().__init__(machine, layout, trainer, is_guess)
        self._dashboard = dashboard
        self._early_supervisor = supervisor
        self._stack = ExitStack()
        if supervisor:
            self._stack.callback(supervisor.close)

    def start(self) -> None:
        """Save the trainer in the supervisor's scratch folder, and start workers that load it."""
        plan = PoolPlan(self._trainer.preload(), self._planned)
        supervisor = self._early_supervisor
        if not supervisor:
            supervisor = Supervisor(self._machine, self._dashboard, plan)
            self._stack.enter_context(closing(supervisor))
        self._supervisor = supervisor
        self.scratch = supervisor.scratch

        # Each worker makes its `WorkerLoop` from these.
        loop_arguments = (self._trainer, self._planned.threads, self._machine.cpu_ids)
        # `writing_scratch` turns an OSError, as from a full disk, into an error with a remedy.
        with writing_scratch(), (self.scratch / local_worker.SNAPSHOT).open("wb") as file:
            Snapshot.of(loop_arguments, self._trainer.references).write(file)

        self._cluster = ClusterClient(supervisor.start_pool(self._planned))

    def close(self) -> None:
        self._stack.close()

    def workers(self) -> dict[str, WorkerHandle]:
        """Return the workers that have joined the cluster and have told their process ids."""
        present = self._cluster.threads().keys()
        new_addresses = list(present - self._pids.keys())
        if new_addresses:
            client = self._cluster.client
            self._pids |= client.run(os.getpid, workers=new_addresses, on_error="ignore")

        ready = [address for address in self._pids if address in present]
        return self._handles(ready, WorkerHandle())

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        future = self._send(worker, local_worker.train, self.scratch, tasks)
        return self._count_when_done(future)

    def exit_reason(self, worker: str) -> Failure:
        return self._supervisor.exit_reason(self._pids[worker])

    def _journal(self, worker: str) -> Journal:
        return local_worker.read_journal(self.scratch, self._pids[worker])

    def _ask_to_stop(self, worker: str, task: FitTask) -> None:
        """Cancel a task by creating the file that its worker looks for as it trains."""
        with writing_scratch():
            local_worker.cancellation_file(self.scratch, task.id).touch()

    def _forget(self, worker: str) -> None:
        self._alive.discard(worker)
