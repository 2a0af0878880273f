"""The workers of a user's Dask cluster as a backend.

A trainer holds a search's model and data, and trains its tasks. The payload is the trainer, packed
with its code. A worker keeps the unpacked payload for as long as its lease, a Dask future, lasts,
and finds the payload by the lease's key. A layout says how many models each host trains at once,
and on how many threads each.
"""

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
# How often the scheduler is told how many more workers could be used.
_DEMAND_SECONDS = 1.0
# With a payload this large, a worker waits up to so long for another on its host to fetch it.
_LARGE_BYTES = 50_000_000
_NEIGHBOUR_SECONDS = 60
# A worker is asked for its late tasks ten times in each timeout, but no more often than this.
_MIN_TIMEOUT_POLL_SECONDS = 0.5
# The user is warned when no worker has been free for this long.
_WARN_AFTER_SECONDS = 5


class _LeasedWorker(Struct):
    """A worker that has been sent the payload. `lease` is the Dask future of its unpacking."""

    lease: Any
    ready: bool = False
    sent_at: float = field(default_factory=monotonic)
    # When it was last seen not to be paused.
    running_at: float = field(default_factory=monotonic)
    # The ids of its tasks that are past their timeout. Each still holds one of its threads.
    timed_out: frozenset[int] = frozenset()
    # The request for the ids of its tasks that have timed out, and when the next is due.
    request: Future[list[int]] | None = None
    request_due: float = 0


class ClusterBackend(DaskBackend):
    """Trains on the workers of a user's Dask cluster.

    The payload (the code and the data) goes to one worker. Each of the others fetches it, once,
    from any that has it.

    `workers` are those that were there at the start. `given` is the layout that each host is to
    run, or None to choose one that suits so many `tasks`. `warn` must show each text only once.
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
        self._cluster = cluster
        self._requested_layout = given
        self._trainer = trainer
        self._warn = warn
        self.layout = layout_on(workers, given, tasks)
        self.hosts = len(by_host(workers))
        self._first_workers = workers

        # All of these are by the worker's address. A capacity is the models that it trains at once.
        self._infos = {worker.address: worker for worker in workers}
        self._info_requests: dict[str, Future[WorkerInfo | str]] = {}
        self._capacities = models_at_once(workers, given, self.layout.threads)
        self._workers: dict[str, _LeasedWorker] = {}
        self._left_out: set[str] = set()
        self._unpaused: set[str] = set()

        self._pause_check_due = 0.0
        self._payload_future: Any = None
        # How often a worker was lost before it had unpacked the payload.
        self._lost_unpacking = 0
        self._any_has_unpacked = False

    @property
    def models_at_once(self) -> int:
        return sum(self._capacities.values())

    @property
    def has_unlike_libraries(self) -> bool:
        """Whether any of the first workers has other library versions than this process."""
        return any(worker_info.library_version_warnings(self._first_workers))

    def start(self) -> None:
        # A worker's child process is not told its own share, so it gets that of the first.
        """Pack the payload, and start the clocks. `workers` sends the payload out."""
        first = self._first_workers[0]
        self._trainer.memory_limit_bytes = first.memory_bytes // max(1, first.threads)
        self._payload = cluster_worker.Payload.of(self._trainer)
        self._had_workers_at = monotonic()
        self._demand_due = monotonic() + _DEMAND_SECONDS

    def close(self) -> None:
        """Free everything now, since a borrowed client may stay open for days."""
        self._cluster.demand.withdraw()
        leases = [(address, worker.lease) for address, worker in self._workers.items()]
        self._cluster.end_leases(leases)
        if self._payload_future is not None:
            self._payload_future.release()

    def workers(self) -> dict[str, WorkerHandle]:
        """Catch up with the cluster, send new workers the payload, and return those now ready."""
        self._follow_membership()
        self._follow_pauses()
        self._send_payload()

        handles = {}
        is_any_unpacking = False
        for address, worker in self._workers.items():
            is_paused = address not in self._unpaused
            if is_paused and monotonic() - worker.running_at > PAUSE_SECONDS:
                self._warn(
                    f"Dask paused the worker at {address}, as it does when memory is short, so "
                    "its models went to others."
                )
            elif not worker.ready:
                is_any_unpacking = True
            else:
                self._follow_timeouts(address, worker)
                free_threads = self._infos[address].threads - len(worker.timed_out)
                if free_threads > 0:
                    handles[address] = self._handle(address, free_threads)

        can_any_train = any(handle.capacity for handle in handles.values())
        self._require_workers(is_any_unpacking or can_any_train)
        return handles

    def _handle(self, address: str, free_threads: int) -> WorkerHandle:
        """Describe a ready worker that has `free_threads` of Dask's to train on."""
        capacity = min(self._capacities[address], free_threads)
        # With a thread to spare, Dask would start a further batch at once, and not queue it.
        may_queue = capacity == free_threads
        return WorkerHandle(capacity, may_queue, self.layout.threads, self._trainer.device)

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        return self._send(worker, cluster_worker.train_models, self._workers[worker].lease, tasks)

    def cancel(self, worker: str, task: FitTask) -> None:
        leased = self._workers.get(worker)
        if leased:
            self._cluster.run_on_worker(worker, cluster_worker.cancel, leased.lease.key, task.id)

    def note_demand(self, tasks: int, seconds_each: float | None) -> None:
        """Tell the scheduler of the waiting tasks now and then, so that the cluster may grow."""
        if monotonic() >= self._demand_due:
            # A layout may leave some of a worker's threads unused, and Dask counts in threads.
            threads = sum(info.threads for info in self._infos.values())
            threads_each = max(1, threads / max(1, self.models_at_once))
            self._cluster.demand.request_threads(math.ceil(tasks * threads_each), seconds_each)
            self._demand_due = monotonic() + _DEMAND_SECONDS

    def exit_reason(self, worker: str) -> Failure:
        return Failure.plain(f"at {worker} died, left or was paused; see that worker's log")

    def timed_out(self, worker: str) -> frozenset[int]:
        return self._workers[worker].timed_out if worker in self._workers else frozenset()

    def _follow_membership(self) -> None:
        """Take on the workers that have joined, forget those that left, and share out the work."""
        present = self._cluster.threads()
        already_seen = {*self._infos, *self._info_requests, *self._left_out}
        for address in present.keys() - already_seen:
            self._info_requests[address] = request_info(self._cluster, address)
        for address, request in list(self._info_requests.items()):
            if request.done():
                del self._info_requests[address]
                self._admit(address, request.result())

        for address in self._infos.keys() - present.keys():
            self._forget(address)
        self._follow_unpacking()

        if self._capacities.keys() != self._infos.keys():
            infos = list(self._infos.values())
            self._capacities = models_at_once(infos, self._requested_layout, self.layout.threads)
            self.hosts = max(self.hosts, len(by_host(infos)))

    def _admit(self, address: str, info: WorkerInfo | str) -> None:
        """Take on a new worker, or leave it out if it is unfit. A text as `info` is a problem.

        A worker is unfit if a training library's version differs from the first worker's, since
        their scores could not be ranked together.
        """
        if isinstance(info, str):
            self._leave_out(address, info)
            return

        problem = worker_info.other_training_library(info, self._first_workers[0])
        if problem:
            self._leave_out(address, problem)
        else:
            self._infos[address] = info

    def _follow_unpacking(self) -> None:
        """Mark the workers that have unpacked the payload as ready, and drop those that failed."""
        for address, worker in list(self._workers.items()):
            if worker.lease.status == "error":
                error = describe(worker.lease.exception())
                self._leave_out(address, f"could not load the search: {error}")
            elif worker.lease.status == "finished":
                if self._trainer.asks_caller and not worker.ready:
                    self._cluster.run_in_loop(partial(self._answer_questions, address, worker))
                worker.ready = True
                self._any_has_unpacked = True
            elif worker.ready or worker.lease.status == "cancelled":
                self._forget(address)  # What it had, or was to fetch, went with some worker.

    async def _answer_questions(self, address: str, worker: _LeasedWorker) -> None:
        """Keep fetching what a worker's tasks ask of the caller, and have each question answered.

        This ends with an error when the worker goes, or is told to free the search. A question is a
        call that only the calling process can make, such as an Optuna trial's `suggest_int`.
        """
        run: Any = partial(self._cluster.client.run, workers=[address])
        while True:
            replies = await run(cluster_worker.next_question, worker.lease.key)
            if replies[address]:
                number, question = replies[address]
                self.call_soon(partial(self._answer, address, worker, number, question))

    def _answer(self, address: str, worker: _LeasedWorker, number: int, question: bytes) -> None:
        """Have the trainer answer a worker's question, and send that back under its `number`.

        The question is a pickled call that only this process can make, such as an Optuna trial's.
        """
        answer = self._trainer.answer(question)
        self._cluster.run_on_worker(
            address, cluster_worker.give_answer, worker.lease.key, number, answer
        )

    def _follow_pauses(self) -> None:
        """Ask the scheduler, if that is due, which workers it has not paused for lack of memory."""
        if monotonic() > self._pause_check_due:
            list_unpaused = partial(dask_internals.unpaused_workers, self._cluster.client)
            self._unpaused = self._cluster.ask_scheduler(list_unpaused)
            for address in self._unpaused & self._workers.keys():
                self._workers[address].running_at = monotonic()
            self._pause_check_due = monotonic() + PAUSE_SECONDS / 10

    def _follow_timeouts(self, address: str, worker: _LeasedWorker) -> None:
        """Take a worker's latest list of timed-out tasks, and ask for another when that is due."""
        if worker.request and worker.request.done():
            with suppress(Exception):  # A worker that has gone is noticed elsewhere.
                worker.timed_out = frozenset(worker.request.result())
            worker.request = None

        timeout = self._trainer.timeout_seconds
        if timeout and not worker.request and monotonic() > worker.request_due:
            worker.request = self._cluster.run_on_worker(
                address, cluster_worker.timed_out, worker.lease.key
            )
            worker.request_due = monotonic() + max(_MIN_TIMEOUT_POLL_SECONDS, timeout / 10)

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
        """Have each worker that is to train, and lacks the payload, fetch and unpack it."""
        for address, info in self._infos.items():
            capacity = self._capacities[address]
            if address in self._workers or not capacity or self._waits_for_neighbour(info):
                continue

            is_on_cluster = (
                self._payload_future is not None and self._payload_future.status == "finished"
            )
            if not is_on_cluster:
                if address not in self._unpaused:  # Dask would refuse to put it there.
                    continue
                try:
                    self._payload_future = self._cluster.scatter_to(address, self._payload)
                except WorkerLost:
                    self._lost_unpacking += 1
                    continue

            lease = self._submit_unpacking(address, info, capacity)
            self._workers[address] = _LeasedWorker(lease)

    def _submit_unpacking(self, address: str, info: WorkerInfo, capacity: int) -> Any:
        """Have a worker unpack the payload. It keeps that as long as the returned future lasts."""
        key = f"unpack_sweep-{uuid4().hex}"
        # The models that train at once on one GPU (its streams) share a trainer and its memory.
        trainers = math.ceil(capacity / self.layout.streams)
        return self._cluster.client.submit(
            # As a plain argument, Dask could take the key for a reference to the task itself.
            partial(cluster_worker.unpack, lease=key),
            self._payload_future,
            memory_limit_bytes=info.memory_bytes // trainers,
            card=info.card if self.layout.gpus else None,
            key=key,
            workers=[address],
        )

    def _leave_out(self, address: str, problem: str) -> None:
        """Stop using a worker that has a `problem`, and warn of that.

        It is an error instead if there is no other worker, and none has ever loaded the search.
        """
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
        worker = self._workers.pop(address, None)
        if worker:
            if not worker.ready:
                self._lost_unpacking += 1
            worker.lease.release()

    def _require_workers(self, has_workers: bool) -> None:
        """Warn while no worker can train, and raise an error if none is likely to.

        `has_workers` says whether any is ready or unpacking. An empty cluster is waited for without
        a limit, since its workers' jobs may be queued.
        """
        max_losses = _MAX_LOSSES * (len(self._infos) + 1)
        if not self._any_has_unpacked and self._lost_unpacking > max_losses:
            raise MeasurementError(
                "workers keep dying as they load the data; give them more memory"
            )

        is_cluster_empty = not self._cluster.threads()
        if has_workers or is_cluster_empty:
            self._had_workers_at = monotonic()
        if is_cluster_empty:
            self._warn(WAITING)
            return

        waited = monotonic() - self._had_workers_at
        if waited > MAX_WAIT_SECONDS:
            raise MeasurementError(f"no worker has been free to train for {duration(waited)}")
        if waited > _WARN_AFTER_SECONDS:
            self._warn(f"No worker is free. A sweep waits {duration(MAX_WAIT_SECONDS)} for one.")
