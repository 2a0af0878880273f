"""Works through a backlog at one layout or, where measuring would pay, at a better one."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from throughput.errors import InputError
from throughput.execution.launcher import BARE_WORKER_BYTES, Preload
from throughput.execution.pool import HeadStart, open_pool
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.sweep import Fitted
from throughput.search.backlog import Backlog
from throughput.search.dispatch import Dispatcher
from throughput.search.own_crew import OwnCrew
from throughput.search.thread_crew import ThreadCrew
from throughput.search.work import Trainer

# Tuning may take this share of what is left. It needs half a minute, and room for many models.
TUNING_SHARE, SHORTEST_TUNING_SECONDS, LONGEST_TUNING_SECONDS = 0.03, 30, 1800
MODELS_TO_TUNE = 20
# What a worker is taken to hold until it has been measured: its libraries, and copies of a fold.
_WORKER_BYTES, _DATA_COPIES = 100_000_000, 5
# About what workers take to start, and then to build the matrices that threads already have.
WORKERS_START_SECONDS = 3.0


def first_guess(machine: Machine, units: int, data_bytes: int) -> Layout:
    """A worker for each CPU. With few units or little memory, the spare CPUs are threads."""
    cpus = max(1, int(machine.usable_cpus))
    fit = machine.available_bytes // (_WORKER_BYTES + _DATA_COPIES * data_bytes)
    workers = max(1, min(cpus, units, fit))
    # Threads on sibling CPUs gain little, and lose much when they spin.
    return Layout(workers, max(1, int(machine.usable_cores) // workers))


def require_room(machine: Machine, layout: Layout) -> None:
    if layout.gpus > len(machine.gpus.cards):
        why = f" ({machine.gpus.problem})" if machine.gpus.problem else ""
        raise InputError(f"{layout} needs more GPUs than the {len(machine.gpus.cards)} here{why}")
    if layout.workers * BARE_WORKER_BYTES > machine.available_bytes:
        raise InputError(f"{layout} has more workers than this machine's memory can hold")


@dataclass(frozen=True)
class Search:
    """`tune` takes a budget in seconds and returns the best layout, or None if it found none."""

    machine: Machine
    trainer: Trainer
    preload: Preload
    backlog: Backlog
    keep: Callable[[list[Fitted]], None]
    tune: Callable[[float], Layout | None] | None = None
    dashboard: socket.socket | None = None
    opened: Callable[[Layout, Path], None] = lambda layout, scratch: None

    def begin_on_threads(self, layout: Layout, twin: Callable[[], Trainer]) -> None:
        """Train in this process for as long as that is quickest. `run` then does what is left."""
        backlog = self.backlog

        def workers_would_win() -> bool:
            if backlog.done_count < layout.workers or not backlog.seconds_left:
                return False
            # Before the move, each thread that has finished waits for the last.
            cost = WORKERS_START_SECONDS + self._latency(layout) / 2
            return crew.waiting * backlog.seconds_left > cost or self._would_tune(layout)

        self._place(layout)
        with ThreadCrew.at(self.machine, layout, twin) as crew:
            Dispatcher(crew, backlog, self.keep).run(workers_would_win)

    def run(self, layout: Layout, begun: HeadStart | None = None) -> Layout:
        """Return the layout that it ended with."""
        backlog = self.backlog
        self._run_at(layout, lambda: self._would_tune(layout), begun)
        if backlog.done_count < backlog.count:
            assert self.tune
            layout = self.tune(self._tuning_budget(layout) or SHORTEST_TUNING_SECONDS) or layout
            self._run_at(layout, lambda: False)
        return layout

    def _run_at(
        self, layout: Layout, stop: Callable[[], bool], begun: HeadStart | None = None
    ) -> None:
        if self.backlog.done_count == self.backlog.count:
            return
        self._place(layout)
        opening = (
            begun(layout)
            if begun
            else open_pool(self.machine, layout, self.preload, self.dashboard)
        )
        with opening as pool:
            crew = OwnCrew(pool, self.trainer)
            self.opened(layout, pool.scratch)
            Dispatcher(crew, self.backlog, self.keep).run(stop)

    def _place(self, layout: Layout) -> None:
        self.trainer.place(layout)
        self.trainer.room_bytes = self.machine.available_bytes // layout.workers

    def _latency(self, layout: Layout) -> float:
        """Return the forecast seconds of one of the units that are left."""
        left = self.backlog.count - self.backlog.done_count
        return (self.backlog.seconds_left or 0) * layout.workers / max(1, left)

    def _would_tune(self, layout: Layout) -> bool:
        return bool(self.tune and self._tuning_budget(layout))

    def _tuning_budget(self, layout: Layout) -> float | None:
        """Return what tuning may take, if that is enough for it and the forecast can be trusted."""
        backlog = self.backlog
        left = backlog.count - backlog.done_count
        if backlog.done_count < 2 * layout.workers or not left or not backlog.seconds_left:
            return None
        budget = TUNING_SHARE * backlog.seconds_left
        needed = max(SHORTEST_TUNING_SECONDS, MODELS_TO_TUNE * self._latency(layout))
        return min(budget, max(needed, LONGEST_TUNING_SECONDS)) if budget >= needed else None
