"""The host's launchers: one for each environment that workers need.

Libraries read their thread counts and OpenMP settings once, as they load. So a worker is forked
only from a launcher that was started with exactly that worker's variables.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from throughput.execution import launcher
from throughput.execution.assignment import Assignment
from throughput.execution.children import Child, ChildEnded, kill_descendants
from throughput.machine.environment import BINDING_VARIABLES, THREAD_COUNT_VARIABLES
from throughput.records.layout import Layout, Slot

MOST_LAUNCHERS = 8

# The variables that a launcher adds to the host's, or None for the one that starts fresh processes.
_Key = tuple[tuple[str, str], ...] | None


def variables(layout: Layout, slot: Slot | None = None) -> dict[str, str]:
    """Return a worker's whole environment."""
    threads = dict.fromkeys(THREAD_COUNT_VARIABLES, str(layout.threads))
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot and slot.gpu else {}
    return dict(os.environ) | threads | dict(layout.env) | gpu


def start_workers(child: Child, assignment: Assignment, numbers: Iterable[int]) -> dict[int, int]:
    """Have a launcher start some of an assignment's workers, and return the id of each."""
    envs = {number: variables(assignment.layout, assignment.slots[number]) for number in numbers}
    return dict(zip(envs, child.ask((assignment, envs)), strict=True))


class Launchers:
    def __init__(self, preload: launcher.Preload, scratch: Path, timeout_seconds: float) -> None:
        self._preload, self._scratch = preload, scratch
        self._timeout_seconds = max(timeout_seconds, 120)
        self._starting: dict[_Key, Child] = {}
        self._ready: dict[_Key, Child] = {}
        self.import_seconds: float | None = None

    def start(self, layouts: Iterable[Layout]) -> list[Layout]:
        """Start launchers without waiting for them, and return a layout for each."""
        distinct = list({_key(layout): layout for layout in layouts}.values())[:MOST_LAUNCHERS]
        for layout in distinct:
            may_fork = _key(layout) is not None
            env = variables(layout) if may_fork else os.environ
            child = Child(launcher.__name__, env, self._scratch / "launchers.log")
            child.send((self._preload, may_fork))
            self._starting[_key(layout)] = child
        return distinct

    def get(self, layout: Layout) -> Child:
        key = _key(layout)
        if key not in self._ready and key not in self._starting:
            if len(self._ready) >= MOST_LAUNCHERS:
                self._ready.pop(next(iter(self._ready))).close()
            self.start([layout])
        if child := self._starting.pop(key, None):
            try:
                seconds = child.receive(self._timeout_seconds)
            except ChildEnded:
                child.close()
                raise
            self.import_seconds = self.import_seconds or seconds
        self._ready[key] = child or self._ready.pop(key)  # It is now the most recently used.
        return self._ready[key]

    def only(self, layout: Layout) -> Child:
        """End those that were started for other layouts and never used."""
        for key in self._starting.keys() - {_key(layout)}:
            self._starting.pop(key).close()
        return self.get(layout)

    def stop_workers(self, layout: Layout) -> None:
        """Kill a trial's processes, and any that a dead launcher left to the host."""
        if child := self._ready.get(_key(layout)):
            try:
                child.ask("stop")
            except ChildEnded:
                del self._ready[_key(layout)]
        kill_descendants(spared=[child.pid for child in self._ready.values()])


def _key(layout: Layout) -> _Key:
    """CUDA does not survive a fork, binding happens at load, and only Linux forks safely."""
    binds = any(name in BINDING_VARIABLES for name, _ in layout.env)
    if layout.gpus or binds or sys.platform != "linux":
        return None
    return (("threads", str(layout.threads)), *layout.env)
