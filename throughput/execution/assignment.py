"""What a worker is told when it starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from throughput.records.layout import Layout, Slot
from throughput.records.trial import Request
from throughput.workloads.recipe import Recipe


@dataclass(frozen=True)
class Briefing:
    """The trial that a worker is started for."""

    request: Request
    recipe: Recipe | None
    params: dict[str, Any]
    rows: int | None


@dataclass(frozen=True)
class Assignment:
    """For workers that start together. `folder` is their own, and `security` holds the run's keys.

    A worker with no briefing takes whatever tasks it is sent.
    """

    layout: Layout
    slots: tuple[Slot, ...]
    scheduler: str
    security: bytes
    folder: Path
    briefing: Briefing | None = None

    @property
    def board(self) -> Path:
        return self.folder / "board"

    def name(self, worker: int) -> str:
        return f"{self.layout.shape} #{worker + 1} ({self.folder.name})"

    def log(self, worker: int) -> Path:
        return self.folder / f"{worker}.log"
