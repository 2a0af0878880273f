"""The workers of a user's cluster as a sweep's crew."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any
from uuid import uuid4

from throughput.errors import InputError, MeasurementError, describe
from throughput.records.layout import Layout
from throughput.remote.client import ClusterClient, WorkerLost
from throughput.remote.worker_info import WorkerInfo, other_training_library, request_info
from throughput.search.resident import Parcel, overdue, train_models, unpack_sweep
from throughput.search.seating import models_at_once
from throughput.search.work import Crew, Seat, Trainer, Unit
from throughput.units import duration

# How long a sweep waits for a new worker when it has none left.
PATIENCE_SECONDS = 120
# How often each worker may be lost while it unpacks, before any has managed to.
_LIVES = 3
# A worker that Dask has paused for this long gives up its models.
PAUSE_SECONDS = 10.0
_LARGE_BYTES, _NEIGHBOUR_SECONDS = 50_000_000, 60


@dataclass
class _Hand:
    """A worker that has been sent the sweep. `lease` is the Dask future of its unpacking."""

    lease: Any
    ready: bool = False
    sent_at: float = field(default_factory=monotonic)
    awake_at: float = field(default_factory=monotonic)
    stuck: frozenset[Unit] = frozenset()
    # The question of which units are overdue, and when it is next put.
    asking: Future[list[Unit]] | None = None
    ask_at: float = 0


class VisitingCrew(Crew):
    """The data goes to one worker. Each of the others fetches it, once, from any that has it."""

    def __init__(
        self,
        cluster: ClusterClient,
        members: Sequence[WorkerInfo],
        trainer: Trainer,
        layout: Layout | None,
        warn: Callable[[str], None],
    ) -> None:
        self._cluster, self._trainer, self._layout, self._warn = cluster, trainer, layout, warn
        self._parcel, self._placed = Parcel.of(trainer), None
        self._members = {member.address: member for member in members}
        self._first = members[0]
        self._surveys: dict[str, Future[WorkerInfo | str]] = {}
        self._hands: dict[str, _Hand] = {}
        self._unfit: set[str] = set()
        self._awake, self._pauses_due = set[str](), 0.0
        self._counts = models_at_once(members, layout, trainer.threads)
        self._lost_unpacking, self._has_begun, self._hopeful_at = 0, False, monotonic()

    def seats(self) -> dict[str, Seat]:
        self._follow_members()
        self._follow_pauses()
        self._send_sweep()
        seats, unpacking = {}, False
        for address, hand in self._hands.items():
            if address not in self._awake and monotonic() - hand.awake_at > PAUSE_SECONDS:
                self._warn(
                    f"Dask paused the worker at {address}, as it does when memory is short, so "
                    "its models went to others."
                )
            elif not hand.ready:
                unpacking = True
            elif (free := self._members[address].threads - len(self._overdue(address))) > 0:
                executor = self._cluster.client.get_executor(pure=False, workers=[address])
                submit, models = (
                    partial(executor.submit, train_models, hand.lease),
                    self._counts[address],
                )
                seats[address] = Seat(submit, min(models, free), models >= free)
        self._require_hope(unpacking or any(seat.models for seat in seats.values()))
        return seats

    def drop(self, worker: str) -> None:
        self._cluster.refresh_threads()
        self._forget(worker)

    def fate(self, worker: str) -> str:
        return f"at {worker} died, left or was paused; see that worker's log"

    def stuck(self, worker: str) -> frozenset[Unit]:
        return self._hands[worker].stuck if worker in self._hands else frozenset()

    def close(self) -> None:
        """Free everything now, since a borrowed client may stay open for days."""
        self._cluster.end_leases([(address, hand.lease) for address, hand in self._hands.items()])
        if self._placed is not None:
            self._placed.release()

    def _follow_members(self) -> None:
        present = self._cluster.threads()
        for address in present.keys() - {*self._members, *self._surveys, *self._unfit}:
            self._surveys[address] = request_info(self._cluster, address)
        for address in [each for each, answer in self._surveys.items() if answer.done()]:
            if isinstance(found := self._surveys.pop(address).result(), str):
                self._dismiss(address, found)
            elif problem := other_training_library(found, self._first):
                self._dismiss(address, problem)
            else:
                self._members[address] = found
        for address in self._members.keys() - present.keys():
            self._forget(address)
        self._follow_unpacking()
        if self._counts.keys() != self._members.keys():
            members = list(self._members.values())
            self._counts = models_at_once(members, self._layout, self._trainer.threads)

    def _follow_unpacking(self) -> None:
        for address, hand in list(self._hands.items()):
            if hand.lease.status == "error":
                self._dismiss(
                    address, f"could not load the sweep: {describe(hand.lease.exception())}"
                )
            elif hand.lease.status == "finished":
                hand.ready = self._has_begun = True
            elif hand.ready or hand.lease.status == "cancelled":
                self._forget(address)  # What it had, or was to fetch, went with some worker.

    def _follow_pauses(self) -> None:
        if monotonic() > self._pauses_due:
            scheduler: Any = self._cluster.client.scheduler
            self._awake = set(self._cluster.ask(scheduler.ncores_running))
            for address in self._awake & self._hands.keys():
                self._hands[address].awake_at = monotonic()
            self._pauses_due = monotonic() + PAUSE_SECONDS / 10

    def _waits_for_neighbour(self, member: WorkerInfo) -> bool:
        """Dask fetches from the same host if it can, so large data crosses to each only once."""
        if sys.getsizeof(self._parcel) < _LARGE_BYTES:
            return False
        near = [hand for at, hand in self._hands.items() if self._members[at].host == member.host]
        return bool(near) and not any(
            h.ready or monotonic() - h.sent_at > _NEIGHBOUR_SECONDS for h in near
        )

    def _send_sweep(self) -> None:
        for address, member in self._members.items():
            models = self._counts[address]
            if address in self._hands or not models or self._waits_for_neighbour(member):
                continue
            if self._placed is None or self._placed.status != "finished":
                if address not in self._awake:  # Dask would refuse to put it there.
                    continue
                try:
                    self._placed = self._cluster.place_on(address, self._parcel)
                except WorkerLost:
                    self._lost_unpacking += 1
                    continue
            lease, card = f"unpack_sweep-{uuid4().hex}", self._trainer.device == "cuda"
            # As a plain argument, Dask could take the key for a reference to the task itself.
            self._hands[address] = _Hand(
                self._cluster.client.submit(
                    partial(unpack_sweep, lease=lease),
                    self._placed,
                    room_bytes=member.memory_bytes // models,
                    card=member.card if card else None,
                    key=lease,
                    workers=[address],
                )
            )

    def _dismiss(self, address: str, problem: str) -> None:
        self._forget(address)
        if address not in self._cluster.refresh_threads():
            return  # It has only left.
        self._unfit.add(address)
        if self._members or self._surveys or self._has_begun:
            self._warn(f"The worker at {address} {problem}. It is left out.")
        else:
            raise InputError(f"--scheduler: the worker at {address} {problem}")

    def _forget(self, worker: str) -> None:
        """If it is still there, it is then taken on afresh."""
        self._members.pop(worker, None)
        if hand := self._hands.pop(worker, None):
            self._lost_unpacking += not hand.ready
            hand.lease.release()

    def _overdue(self, worker: str) -> frozenset[Unit]:
        hand, timeout = self._hands[worker], self._trainer.timeout_seconds
        if hand.asking and hand.asking.done():
            with suppress(Exception):  # A worker that has gone is noticed elsewhere.
                hand.stuck = frozenset(hand.asking.result())
            hand.asking = None
        if timeout and not hand.asking and monotonic() > hand.ask_at:
            hand.asking = self._cluster.begin_on(worker, overdue, hand.lease.key)
            hand.ask_at = monotonic() + max(0.5, timeout / 10)
        return hand.stuck

    def _require_hope(self, has_workers: bool) -> None:
        if not self._has_begun and self._lost_unpacking > _LIVES * (len(self._members) + 1):
            raise MeasurementError(
                "workers keep dying as they load the data; give them more memory"
            )
        if has_workers:
            self._hopeful_at = monotonic()
        elif (waited := monotonic() - self._hopeful_at) > PATIENCE_SECONDS:
            raise MeasurementError(f"no worker has been free to train for {duration(waited)}")
        elif waited > 5:
            self._warn(f"No worker is free. A sweep waits {duration(PATIENCE_SECONDS)} for one.")
