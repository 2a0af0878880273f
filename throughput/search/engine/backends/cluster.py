"""The workers of a user's Dask cluster as a backend."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from uuid import uuid4

from msgspec import Struct, field

from throughput.errors import Failure, InputError, MeasurementError, describe
from throughput.local import dask_internals
from throughput.records.layout import Layout
from throughput.remote import worker_info
from throughput.remote.client import ClusterClient, WorkerLost
from throughput.remote.worker_info import WorkerInfo, by_host, request_info
from throughput.search.engine.backends import Batch, DaskBackend, WorkerHandle, cluster_worker
from throughput.search.engine.backends.cluster_layout import layout_on, models_at_once
from throughput.search.engine.backends.cluster_start import WAITING
from throughput.search.engine.tasks import FitTask, Trainer
from throughput.units import duration

# How long a search waits if it has workers, but all of them are paused, stuck or unfit.
MAX_WAIT_SECONDS = 120
# A worker that Dask has paused for this long gives up its models.
PAUSE_SECONDS = 10.0
# How often each worker may be lost while it unpacks, before any has managed to.
_MAX_LOSSES = 3
_DEMAND_SECONDS = 1.0
_LARGE_BYTES, _NEIGHBOUR_SECONDS = 50_000_000, 60


class _Worker(Struct):
    """A worker that has been sent the payload. `lease` is the Dask future of its unpacking."""

    lease: Any
    ready: bool = False
    sent_at: float = field(default_factory=monotonic)
    running_at: float = field(default_factory=monotonic)
    timed_out: frozenset[int] = frozenset()
    # The request for the ids of its tasks that have timed out, and when the next is due.
    request: Future[list[int]] | None = None
    request_due: float = 0


class ClusterBackend(DaskBackend):
    """Trains on the workers of a user's cluster.

    The data goes to one worker. Each of the others fetches it, once, from any that has it.
    `workers` are those that were there at the start. `layout` is what the fullest host runs, for a
    search of this many `tasks`, and `hosts` is the most that there have been at once. `warn`
    must pass each text on only once.
    """

    def __init__(
        self,
        cluster: ClusterClient,
        workers: Sequence[WorkerInfo],
        given: Layout | None,
        trainer: Trainer,
        tasks: int,
        warn: Callable[[str], None],
    ) -> None:
        self._cluster, self._given, self._trainer = cluster, given, trainer
        self._warn = warn
        self.layout = layout_on(workers, given, tasks)
        self.hosts = len(by_host(workers))
        self._first_workers = workers
        self._infos = {worker.address: worker for worker in workers}
        self._info_requests: dict[str, Future[WorkerInfo | str]] = {}
        self._capacities = models_at_once(workers, given, self.layout.threads)
        self._workers: dict[str, _Worker] = {}
        self._left_out: set[str] = set()
        self._unpaused, self._pause_check_due = set[str](), 0.0
        self._payload_future: Any = None
        self._lost_unpacking, self._any_has_unpacked = 0, False

    @property
    def models_at_once(self) -> int:
        return sum(self._capacities.values())

    @property
    def has_unlike_libraries(self) -> bool:
        return any(worker_info.unlike_libraries(self._first_workers))

    def start(self) -> None:
        # A worker's child process is not told its own share, so it gets that of the first.
        first = self._first_workers[0]
        self._trainer.memory_limit_bytes = first.memory_bytes // max(1, first.threads)
        self._payload = cluster_worker.Payload.of(self._trainer)
        self._had_workers_at = monotonic()
        self._demand_due = monotonic() + _DEMAND_SECONDS

    def close(self) -> None:
        """Free everything now, since a borrowed client may stay open for days."""
        self._cluster.demand.withdraw()
        self._cluster.end_leases([(address, own.lease) for address, own in self._workers.items()])
        if self._payload_future is not None:
            self._payload_future.release()

    def workers(self) -> dict[str, WorkerHandle]:
        self._follow_membership()
        self._follow_pauses()
        self._send_payload()
        handles, is_unpacking = {}, False
        for address, worker in self._workers.items():
            if address not in self._unpaused and monotonic() - worker.running_at > PAUSE_SECONDS:
                self._warn(
                    f"Dask paused the worker at {address}, as it does when memory is short, so "
                    "its models went to others."
                )
            elif not worker.ready:
                is_unpacking = True
            else:
                self._follow_timeouts(address, worker)
                free_threads = self._infos[address].threads - len(worker.timed_out)
                capacity = min(self._capacities[address], free_threads)
                if free_threads > 0:
                    may_queue = capacity == free_threads
                    handles[address] = WorkerHandle(
                        capacity, may_queue, self.layout.threads, self._trainer.device
                    )
        self._require_workers(is_unpacking or any(handle.capacity for handle in handles.values()))
        return handles

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        return self._send(worker, cluster_worker.train_models, self._workers[worker].lease, tasks)

    def cancel(self, worker: str, task: FitTask) -> None:
        if own := self._workers.get(worker):
            self._cluster.run_on_worker(worker, cluster_worker.cancel, own.lease.key, task.id)

    def show_demand(self, tasks: int, seconds_each: float | None) -> None:
        if monotonic() >= self._demand_due:
            # A layout may leave some of a worker's threads unused, and Dask counts in threads.
            threads = sum(info.threads for info in self._infos.values())
            threads_each = max(1, threads / max(1, self.models_at_once))
            self._cluster.demand.show(math.ceil(tasks * threads_each), seconds_each)
            self._demand_due = monotonic() + _DEMAND_SECONDS

    def exit_reason(self, worker: str) -> Failure:
        return Failure.plain(f"at {worker} died, left or was paused; see that worker's log")

    def timed_out(self, worker: str) -> frozenset[int]:
        return self._workers[worker].timed_out if worker in self._workers else frozenset()

    def _follow_membership(self) -> None:
        present = self._cluster.threads()
        for address in present.keys() - {*self._infos, *self._info_requests, *self._left_out}:
            self._info_requests[address] = request_info(self._cluster, address)
        for address, request in list(self._info_requests.items()):
            if not request.done():
                continue
            if isinstance(answer := self._info_requests.pop(address).result(), str):
                self._leave_out(address, answer)
            elif problem := worker_info.other_training_library(answer, self._first_workers[0]):
                self._leave_out(address, problem)
            else:
                self._infos[address] = answer
        for address in self._infos.keys() - present.keys():
            self._forget(address)
        self._follow_unpacking()
        if self._capacities.keys() != self._infos.keys():
            infos = list(self._infos.values())
            self._capacities = models_at_once(infos, self._given, self.layout.threads)
            self.hosts = max(self.hosts, len(by_host(infos)))

    def _follow_unpacking(self) -> None:
        for address, worker in list(self._workers.items()):
            if worker.lease.status == "error":
                error = describe(worker.lease.exception())
                self._leave_out(address, f"could not load the search: {error}")
            elif worker.lease.status == "finished":
                if self._trainer.asks_caller and not worker.ready:
                    self._cluster.run_in_loop(partial(self._answer_questions, address, worker))
                worker.ready = self._any_has_unpacked = True
            elif worker.ready or worker.lease.status == "cancelled":
                self._forget(address)  # What it had, or was to fetch, went with some worker.

    async def _answer_questions(self, address: str, worker: _Worker) -> None:
        """This ends with an error when the worker goes, or is told to free the search."""
        run: Any = partial(self._cluster.client.run, workers=[address])
        while True:
            if asked := (await run(cluster_worker.next_question, worker.lease.key))[address]:
                self.call_soon(partial(self._answer, address, worker, *asked))

    def _answer(self, address: str, worker: _Worker, number: int, question: bytes) -> None:
        answer = self._trainer.answer(question)
        give = cluster_worker.give_answer
        self._cluster.run_on_worker(address, give, worker.lease.key, number, answer)

    def _follow_pauses(self) -> None:
        if monotonic() > self._pause_check_due:
            asking = partial(dask_internals.unpaused_workers, self._cluster.client)
            self._unpaused = self._cluster.ask_scheduler(asking)
            for address in self._unpaused & self._workers.keys():
                self._workers[address].running_at = monotonic()
            self._pause_check_due = monotonic() + PAUSE_SECONDS / 10

    def _follow_timeouts(self, address: str, worker: _Worker) -> None:
        if worker.request and worker.request.done():
            with suppress(Exception):  # A worker that has gone is noticed elsewhere.
                worker.timed_out = frozenset(worker.request.result())
            worker.request = None
        timeout = self._trainer.timeout_seconds
        if timeout and not worker.request and monotonic() > worker.request_due:
            worker.request = self._cluster.run_on_worker(
                address, cluster_worker.timed_out, worker.lease.key
            )
            worker.request_due = monotonic() + max(0.5, timeout / 10)

    def _waits_for_neighbour(self, info: WorkerInfo) -> bool:
        """Whether to wait until another worker on the same host has the data.

        Dask fetches from the same host if it can, so large data then crosses to each host once.
        """
        if sys.getsizeof(self._payload) < _LARGE_BYTES:
            return False
        neighbours = [
            worker
            for address, worker in self._workers.items()
            if self._infos[address].host == info.host
        ]
        return bool(neighbours) and not any(
            worker.ready or monotonic() - worker.sent_at > _NEIGHBOUR_SECONDS
            for worker in neighbours
        )

    def _send_payload(self) -> None:
        for address, info in self._infos.items():
            capacity = self._capacities[address]
            if address in self._workers or not capacity or self._waits_for_neighbour(info):
                continue
            if self._payload_future is None or self._payload_future.status != "finished":
                if address not in self._unpaused:  # Dask would refuse to put it there.
                    continue
                try:
                    self._payload_future = self._cluster.scatter_to(address, self._payload)
                except WorkerLost:
                    self._lost_unpacking += 1
                    continue
            key = f"unpack_sweep-{uuid4().hex}"
            lease = self._cluster.client.submit(
                # As a plain argument, Dask could take the key for a reference to the task itself.
                partial(cluster_worker.unpack, lease=key),
                self._payload_future,
                memory_limit_bytes=info.memory_bytes // math.ceil(capacity / self.layout.streams),
                card=info.card if self.layout.gpus else None,
                key=key,
                workers=[address],
            )
            self._workers[address] = _Worker(lease)

    def _leave_out(self, address: str, problem: str) -> None:
        self._forget(address)
        if address not in self._cluster.refresh_threads():
            return  # It has only left.
        self._left_out.add(address)
        if self._infos or self._info_requests or self._any_has_unpacked:
            self._warn(f"The worker at {address} {problem}. It is left out.")
        else:
            raise InputError(f"--scheduler: the worker at {address} {problem}")

    def _forget(self, address: str) -> None:
        """Drop all that is known of a worker. If it is still there, it is taken on afresh."""
        self._infos.pop(address, None)
        if worker := self._workers.pop(address, None):
            if not worker.ready:
                self._lost_unpacking += 1
            worker.lease.release()

    def _require_workers(self, has_workers: bool) -> None:
        max_losses = _MAX_LOSSES * (len(self._infos) + 1)
        if not self._any_has_unpacked and self._lost_unpacking > max_losses:
            raise MeasurementError(
                "workers keep dying as they load the data; give them more memory"
            )
        is_empty = not self._cluster.threads()
        if has_workers or is_empty:
            self._had_workers_at = monotonic()
        if is_empty:
            self._warn(WAITING)
        elif (waited := monotonic() - self._had_workers_at) > MAX_WAIT_SECONDS:
            raise MeasurementError(f"no worker has been free to train for {duration(waited)}")
        elif waited > 5:
            self._warn(f"No worker is free. A sweep waits {duration(MAX_WAIT_SECONDS)} for one.")
