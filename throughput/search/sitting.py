"""Works through a backlog on this machine, and guesses a layout where none is given."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from throughput.errors import InputError
from throughput.local.dashboard import Listener
from throughput.local.fork_server import BARE_WORKER_BYTES, Preload
from throughput.local.supervisor import PoolPlan, Supervisor, start_supervisor
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.backlog import Backlog
from throughput.search.dispatch import Dispatcher
from throughput.search.memory import MemoryLimit
from throughput.search.own_crew import OwnCrew
from throughput.search.thread_crew import ThreadCrew, Twin
from throughput.search.work import FitResult, Trainer

# What a worker is taken to hold until it has been measured: its libraries, and copies of a fold.
_WORKER_BYTES, _DATA_COPIES = 100_000_000, 5
# About what workers take to start, and then to build the matrices that threads already have.
WORKERS_START_SECONDS = 3.0


def first_guess(machine: Machine, units: int, data_bytes: int) -> Layout:
    """A worker for each CPU. With few units or little memory, the spare CPUs are threads."""
    cpus = max(1, int(machine.usable_cpus))
    fit = machine.available_bytes // _guessed_bytes(data_bytes)
    workers = max(1, min(cpus, units, fit))
    # Threads on sibling CPUs gain little, and lose much when they spin.
    return Layout(workers, max(1, int(machine.usable_cores) // workers))


def _guessed_bytes(data_bytes: int) -> int:
    return _WORKER_BYTES + _DATA_COPIES * data_bytes


def require_room(machine: Machine, layout: Layout) -> None:
    if layout.gpus > len(machine.gpus.cards):
        why = f" ({machine.gpus.problem})" if machine.gpus.problem else ""
        raise InputError(f"{layout} needs more GPUs than the {len(machine.gpus.cards)} here{why}")
    if layout.workers * BARE_WORKER_BYTES > machine.available_bytes:
        raise InputError(f"{layout} has more workers than this machine's memory can hold")


@dataclass(frozen=True)
class Search:
    """`opened` hears the layout and the pool's folder, once the workers have started."""

    machine: Machine
    trainer: Trainer
    preload: Preload
    backlog: Backlog
    keep: Callable[[list[FitResult]], None]
    dashboard: Listener | None = None
    opened: Callable[[Layout, Path], None] = lambda layout, scratch: None

    def begin_on_threads(self, layout: Layout, twin: Twin) -> None:
        """Train in this process for as long as that is quickest. `run` then does what is left."""
        backlog = self.backlog

        def workers_would_win() -> bool:
            if backlog.done_count < layout.workers or not backlog.seconds_left:
                return False
            # Before the move, each thread that has finished waits for the last.
            cost = WORKERS_START_SECONDS + self._latency(layout) / 2
            return crew.waiting * backlog.seconds_left > cost

        self._place(layout)
        with ThreadCrew.at(self.machine, layout, twin) as crew:
            Dispatcher(crew, backlog, self.keep).run(workers_would_win)

    def run(
        self, layout: Layout, begun: Supervisor | None = None, data_bytes: int | None = None
    ) -> Layout:
        """Return the layout that it ended with.

        With `data_bytes` the layout is only a guess, and fewer workers train if memory is short.
        """
        if self.backlog.done_count == self.backlog.count:
            return layout
        self._place(layout)
        limit = None
        if data_bytes is not None:
            room_bytes = self.machine.available_bytes - data_bytes
            limit = MemoryLimit(room_bytes, _guessed_bytes(data_bytes), layout.workers)
        plan = PoolPlan(self.preload, layout)
        with (
            closing(begun)
            if begun
            else start_supervisor(self.machine, self.dashboard, plan) as pool
        ):
            crew = OwnCrew(pool, pool.start_pool(layout), self.trainer, self.backlog, limit)
            self.opened(layout, pool.scratch)
            Dispatcher(crew, self.backlog, self.keep).run()
        return replace(layout, workers=limit.workers) if limit else layout

    def _place(self, layout: Layout) -> None:
        self.trainer.place(layout)
        self.trainer.room_bytes = self.machine.available_bytes // layout.workers

    def _latency(self, layout: Layout) -> float:
        """Return the forecast seconds of one of the units that are left."""
        left = self.backlog.count - self.backlog.done_count
        return (self.backlog.seconds_left or 0) * layout.workers / max(1, left)
