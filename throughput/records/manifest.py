"""What a run knows before its first trial."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from throughput.records.cluster import Transfer
from throughput.records.experiment import Experiment, Task
from throughput.records.machine import Environment, Machine

FORMAT = 2

ColumnType = Literal["number", "boolean", "date", "categorical"]


class Column(Struct, frozen=True):
    """An input column, and how many features it became."""

    name: str
    type: ColumnType
    features: int = 1
    missing: int = 0


class DataSummary(Struct, frozen=True):
    """The data as the models see it. `notes` are what the user should know of its preparation."""

    rows: int
    features: int
    task: Task | None
    classes: int | None
    fingerprint: str
    size_bytes: int
    target: str | None = None
    columns: tuple[Column, ...] = ()
    dropped_rows: int = 0
    notes: tuple[str, ...] = ()


class Manifest(Struct, frozen=True, tag_field="kind", tag="measured"):
    """`startup_seconds` is what a job pays once before it forks: reading data and importing."""

    format: int
    created: str
    label: str | None
    machine: Machine
    environment: Environment
    experiment: Experiment
    data: DataSummary | None = None
    workload_fingerprint: str | None = None
    startup_seconds: float | None = None
    # Set by `tune`, whose layouts are those of its trials, since it chooses them as it goes.
    budget_seconds: float | None = None
    # Set on a user's cluster. The transfer is of a large message, one way, between two workers.
    host: str | None = None
    transfer: Transfer | None = None
    # Shared by the two runs that `compare` interleaved, whose repeats are therefore pairs.
    pairing: str | None = None


def now() -> str:
    """Return the time in the form of `created`."""
    return datetime.now(UTC).isoformat(timespec="seconds")
