"""What a worker is told when it starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from throughput.records.trial import Request
from throughput.workloads.recipe import Recipe


@dataclass(frozen=True)
class Assignment:
    """One trial. `folder` is private to it, and `security` is Dask's, with the run's keys."""

    request: Request
    recipe: Recipe | None
    params: dict[str, Any]
    rows: int | None
    scheduler: str
    security: bytes
    folder: Path

    @property
    def board(self) -> Path:
        return self.folder / "board"

    def name(self, worker: int) -> str:
        return f"{self.request.cell.layout.shape} #{worker + 1} ({self.folder.name})"

    def log(self, worker: int) -> Path:
        return self.folder / f"{worker}.log"
