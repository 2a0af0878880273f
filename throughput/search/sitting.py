"""Works through a backlog at one layout or, where measuring would pay, at a better one."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from throughput.errors import InputError
from throughput.execution.launcher import BARE_WORKER_BYTES, Preload
from throughput.execution.pool import open_pool
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.sweep import Fitted
from throughput.search.backlog import Backlog
from throughput.search.dispatch import Dispatcher
from throughput.search.own_crew import OwnCrew
from throughput.search.work import Trainer

# Tuning may take this share of what is left. It needs half a minute, and room for many models.
TUNING_SHARE, SHORTEST_TUNING_SECONDS, LONGEST_TUNING_SECONDS = 0.03, 30, 1800
MODELS_TO_TUNE = 20
# What a worker is taken to hold until it has been measured: its libraries, and copies of a fold.
_WORKER_BYTES, _DATA_COPIES = 100_000_000, 5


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

    def run(self, layout: Layout) -> Layout:
        """Return the layout that it ended with."""
        backlog = self.backlog
        self._run_at(layout, lambda: bool(self.tune and self._tuning_budget(layout)))
        if backlog.done_count < backlog.count:
            assert self.tune
            layout = self.tune(self._tuning_budget(layout) or SHORTEST_TUNING_SECONDS) or layout
            self._run_at(layout, lambda: False)
        return layout

    def _run_at(self, layout: Layout, stop: Callable[[], bool]) -> None:
        if self.backlog.done_count == self.backlog.count:
            return
        self.trainer.place(layout)
        self.trainer.room_bytes = self.machine.available_bytes // layout.workers
        with open_pool(self.machine, layout, self.preload, self.dashboard) as pool:
            crew = OwnCrew(pool, self.trainer)
            self.opened(layout, pool.scratch)
            Dispatcher(crew, self.backlog, self.keep).run(stop)

    def _tuning_budget(self, layout: Layout) -> float | None:
        """Return what tuning may take, if that is enough for it and the forecast can be trusted."""
        backlog = self.backlog
        left = backlog.count - backlog.done_count
        if backlog.done_count < 2 * layout.workers or not left or not backlog.seconds_left:
            return None
        latency = backlog.seconds_left * layout.workers / left
        budget = TUNING_SHARE * backlog.seconds_left
        needed = max(SHORTEST_TUNING_SECONDS, MODELS_TO_TUNE * latency)
        return min(budget, max(needed, LONGEST_TUNING_SECONDS)) if budget >= needed else None
