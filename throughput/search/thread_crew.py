"""Placed threads of this process as a search's crew. They start at once, which workers don't.

xgboost boosts without the GIL, but the scoring between holds it. So the crew measures how long
its threads wait, and the search can move to workers when that would be quicker.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from throughput.machine.environment import BINDING_VARIABLES, OVERRULED_VARIABLES
from throughput.placement import place
from throughput.records.layout import Layout, Slot
from throughput.records.machine import Machine
from throughput.search.work import Batch, Crew, Seat, Trainer, Unit
from throughput.system import SYSTEM

# More would wait for the GIL from the start, and each has a copy of the data.
MAX_THREADS, MAX_COPIED_BYTES = 8, 256_000_000

# Makes a thread's own trainer, which holds the lock while it runs scikit-learn's code.
Twin = Callable[[AbstractContextManager[Any]], Trainer]


def threads_can_take(layout: Layout, data_bytes: int) -> bool:
    """Whether this process can give a layout what workers would."""
    overruling = OVERRULED_VARIABLES if layout.threads > 1 else BINDING_VARIABLES
    return (
        layout.workers <= MAX_THREADS
        and 0 < layout.workers * data_bytes <= MAX_COPIED_BYTES
        and not any(name in os.environ for name in overruling)
        # Two searches at once would each put back the other's warning filters.
        and threading.current_thread() is threading.main_thread()
    )


class ThreadCrew(Crew):
    """None of its threads can go, or be timed out."""

    def __init__(self) -> None:
        self._seats: dict[str, Seat] = {}
        self._timings = threading.Lock()
        self._wall_seconds = self._cpu_seconds = 0.0

    @classmethod
    @contextmanager
    def at(cls, machine: Machine, layout: Layout, twin: Twin) -> Iterator["ThreadCrew"]:
        """`twin` makes each thread's trainer. Work in progress when the block ends is abandoned."""
        crew, scoring_lock = cls(), threading.Lock()
        with ExitStack() as stack:
            # Libraries change the warning filters and put them back, and on several threads one
            # may put back another's. So the threads take turns at scoring, and the end resets all.
            stack.enter_context(warnings.catch_warnings())
            stack.callback(crew._seats.clear)  # Which frees the matrices before a refit.
            for number, slot in enumerate(place(machine, layout)):
                name, own = f"throughput {number}", twin(scoring_lock)
                thread = ThreadPoolExecutor(1, name, partial(_settle_in, machine, slot))
                stack.callback(thread.shutdown, cancel_futures=True)
                stack.callback(own.abandon)
                train = partial(crew._train, own)
                crew._seats[name] = Seat(partial(thread.submit, train))
            yield crew

    @property
    def waiting(self) -> float:
        """The share of their training in which the threads were off their CPUs."""
        with self._timings:
            return 1 - self._cpu_seconds / self._wall_seconds if self._wall_seconds else 0

    def seats(self) -> dict[str, Seat]:
        return self._seats

    def drop(self, worker: str) -> None:
        del self._seats[worker]

    def fate(self, worker: str) -> str:
        return "was stopped"

    def stuck(self, worker: str) -> list[Unit]:
        return []

    def _train(self, trainer: Trainer, units: Sequence[Unit]) -> Batch:
        start, cpu_start = perf_counter(), thread_time()
        fitted = [record for unit in units for record in trainer.train(unit)]
        seconds = perf_counter() - start
        with self._timings:
            self._wall_seconds += seconds
            self._cpu_seconds += thread_time() - cpu_start
        return fitted, seconds


def _settle_in(machine: Machine, slot: Slot) -> None:
    SYSTEM.set_affinity(slot.cpus)  # This thread's alone.
