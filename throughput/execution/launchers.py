"""The host's launchers: one for each environment that workers need.

Libraries read their thread counts and OpenMP settings once, as they load. So a worker is forked
only from a launcher that was started with exactly that worker's variables.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from throughput.execution import launcher
from throughput.execution.children import Child, ChildEnded, kill_descendants
from throughput.machine.environment import BINDING_VARIABLES, THREAD_COUNT_VARIABLES
from throughput.records.layout import Layout, Slot
from throughput.workloads.recipe import Recipe

MOST_LAUNCHERS = 8

# The variables that a launcher adds to the host's, or None for the one that starts fresh processes.
_Key = tuple[tuple[str, str], ...] | None


def variables(layout: Layout, slot: Slot | None = None) -> dict[str, str]:
    """Return a worker's whole environment."""
    threads = dict.fromkeys(THREAD_COUNT_VARIABLES, str(layout.threads))
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot and slot.gpu else {}
    return dict(os.environ) | threads | dict(layout.env) | gpu


class Launchers:
    def __init__(self, recipe: Recipe | None, scratch: Path, timeout_seconds: float) -> None:
        self._recipe, self._scratch = recipe, scratch
        self._timeout_seconds = max(timeout_seconds, 120)
        self._ready: dict[_Key, Child] = {}

    def prepare(self, layouts: Iterable[Layout]) -> float | None:
        """Start the launchers for these layouts. Return the CPU seconds of the first's imports."""
        distinct = list({_key(layout): layout for layout in layouts}.values())[:MOST_LAUNCHERS]
        seconds = []
        for layout, child in [(layout, self._start(layout)) for layout in distinct]:
            with suppress(ChildEnded):  # It is tried again, and reported, with its layout.
                seconds.append(self._await(layout, child))
        return seconds[0] if seconds else None

    def get(self, layout: Layout) -> Child:
        if _key(layout) not in self._ready:
            if len(self._ready) >= MOST_LAUNCHERS:
                self._ready.pop(next(iter(self._ready))).close()
            self._await(layout, self._start(layout))
        child = self._ready[_key(layout)] = self._ready.pop(_key(layout))  # Now the most recent.
        return child

    def stop_workers(self, layout: Layout) -> None:
        """Kill a trial's processes, and any that a dead launcher left to the host."""
        if child := self._ready.get(_key(layout)):
            try:
                child.ask("stop")
            except ChildEnded:
                del self._ready[_key(layout)]
        kill_descendants(spared=[child.pid for child in self._ready.values()])

    def _start(self, layout: Layout) -> Child:
        may_fork = _key(layout) is not None
        env = variables(layout) if may_fork else os.environ
        child = Child(launcher.__name__, env, self._scratch / "launchers.log")
        child.send((self._recipe, may_fork))
        return child

    def _await(self, layout: Layout, child: Child) -> float:
        try:
            seconds: float = child.receive(self._timeout_seconds)
        except ChildEnded:
            child.close()
            raise
        self._ready[_key(layout)] = child
        return seconds


def _key(layout: Layout) -> _Key:
    """CUDA does not survive a fork, binding happens at load, and only Linux forks safely."""
    binds = any(name in BINDING_VARIABLES for name, _ in layout.env)
    if layout.gpus or binds or sys.platform != "linux":
        return None
    return (("threads", str(layout.threads)), *layout.env)
