"""The manifest and the records of each kind of run: measured, on a cluster, imported or swept.

A run is the folder that one command writes: a manifest, and records that are appended as the work
goes on. A sweep trains the user's real models. It tries each candidate (one combination of
parameters) on each fold or, with `by`, trains a model for each group of rows that share a key. A
resume continues a run, and appends to the same records.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from throughput.records.experiment import Experiment, Limits, SweepSection, Task
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Environment, Machine

# The format that runs are written in. `throughput.migrations` opens the earlier ones.
FORMAT = 2

ColumnType = Literal["number", "boolean", "date", "categorical"]


class ClusterManifest(Struct, frozen=True, tag_field="kind", tag="cluster"):
    """The manifest of a cluster's run. Each host has a run of its own, in a folder below."""

    format: int
    created: str


class ClusterWarning(Struct, frozen=True):
    """A warning about the cluster or, with a `host`, why that one's measurement stopped."""

    text: str
    host: str | None = None


class Transfer(Struct, frozen=True):
    """The measured rate of messages between pairs of workers.

    With `both_ways`, a rate counts both directions.
    """

    pairs: int
    message_bytes: int
    both_ways: bool
    between_hosts: bool
    total_bytes_per_second: float
    pair_bytes_per_second: float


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


class TimedGroups(Struct, frozen=True):
    """The groups whose models a run timed. `sweep` is a fingerprint of what is done for each.

    Reading their rows and dividing them took `data_seconds`, and may take up to `data_bytes`. With
    `lacks_all_rows`, a sweep would also train a model of all rows, which was not timed.
    """

    count: int
    sweep: str
    data_seconds: float
    data_bytes: int
    lacks_all_rows: bool = False


class Manifest(Struct, frozen=True, tag_field="kind", tag="measured"):
    """The manifest of a measured run: its machine, software, experiment and data.

    `startup_seconds` is what a job pays once before it forks: reading data and importing.
    """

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
    # Also set by `tune`: the wall time before its first trial, which the budget includes.
    setup_seconds: float | None = None
    # Set on a user's cluster. The transfer is of a large message, one way, between two workers.
    host: str | None = None
    transfer: Transfer | None = None
    # Shared by the two runs that `compare` interleaved, whose repeats are therefore pairs.
    pairing: str | None = None
    # The experiment's file as it was named, for the commands that a report suggests.
    experiment_file: str | None = None
    limits: Limits = Limits()
    groups: TimedGroups | None = None


def now() -> str:
    """Return the present time in UTC, in the form of a manifest's `created`."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class ImportedManifest(Struct, frozen=True, tag_field="kind", tag="imported"):
    """The manifest of a run that was made from a table of timings.

    `source` is the table's file name. `notes` say what was left out of it.
    """

    format: int
    created: str
    label: str | None
    source: str
    cores: int | None
    cpus: int | None
    notes: tuple[str, ...] = ()


class Reported(Struct, frozen=True):
    """One row of an imported table. Only a run's own `layouts.csv` has `interval` and `best`."""

    layout: Layout
    variant: Variant
    seconds_per_model: Annotated[float, Meta(gt=0)]
    models: int | None = None
    interval: tuple[float, float] | None = None
    best: bool = False


class SweepManifest(Struct, frozen=True, tag_field="kind", tag="sweep"):
    """The manifest of a sweep.

    `about` describes the machine, data and experiment as for a measured run. That experiment's
    `sweep` section defines the candidates.
    """

    format: int
    about: Manifest
    # What the estimator's own `score` measures, for a search with no `scoring`.
    metric: str | None = None


class Fitted(Struct, frozen=True, tag="Fitted", omit_defaults=True):
    """The record of one model: a candidate on one fold.

    `results` has scikit-learn's names, such as `test_score` and `fit_time`, and None for NaN.
    """

    candidate: int
    fold: int
    seconds: float
    results: dict[str, float | None] = {}
    error: str | None = None
    # The file, in the run's folder, that holds what a function returned.
    result_file: str | None = None
    # The part of `error` that can hold no secret of the user's.
    cause: str | None = None
    # In a search: the shared work that saved this fit from being trained, or why none could.
    saved_by: str | None = None
    not_saved: str | None = None
    # The work that this fit took from an earlier fit of the same fold.
    reused: tuple[str, ...] = ()
    # The CRC-32 of the `result_file`.
    result_checksum: int | None = None


class Screened(Struct, frozen=True, tag="Screened"):
    """The score of a candidate's screen: the short version of its model that pruning tries first.

    It is kept only so that a resume need not repeat the screen.
    """

    candidate: int
    score: float | None


class Span(Struct, frozen=True, array_like=True):
    """Where a pickle lies in a file of models, and its CRC-32."""

    start: int
    length: int
    checksum: int


class Groups(Struct, frozen=True, tag="Groups"):
    """The groups of a sweep with `by`, which are numbered in the order of `keys`.

    A key has a value for each of `columns`. `rows` counts each group's rows. `header` locates the
    pickle of what their models have in common.
    """

    columns: tuple[str, ...]
    keys: list[list[Any]]
    rows: list[int]
    header: Span


# The number of the one model that is trained on the rows of every group.
ALL_ROWS = -1


class GroupFitted(Struct, frozen=True, tag="GroupFitted", omit_defaults=True):
    """The record of one group's search and model. `score` is that of the chosen `params`.

    A fold's score in `held_out` is that of the candidate which the other folds would choose, so no
    luck in the choice flatters it. The model of all rows has those for each group, in `by_group`.
    """

    group: int
    seconds: float = 0
    model: Span | None = None
    params: dict[str, Any] = {}
    # `params` as a pickle, where JSON would change a value.
    exact_params: bytes | None = None
    rounds: int | None = None
    score: float | None = None
    held_out: tuple[float | None, ...] = ()
    by_group: tuple[list[float | None], ...] = ()
    # Why the group has no score, or that some candidates failed.
    note: str | None = None
    # The search's candidates × folds, and how many of those fits had to be trained.
    fits: int = 0
    trained: int = 0
    error: str | None = None
    cause: str | None = None
    traceback: str | None = None
    # The workers' time that went to the final fit, without the search.
    fit_seconds: float | None = None


class Changed(Struct, frozen=True, tag="Changed"):
    """The record of a resume that widened `[sweep]`, or that ran other code than before."""

    sweep: SweepSection
    workload_fingerprint: str | None
    is_other_code: bool = False


class Invocation(Struct, frozen=True, tag="Sitting"):
    """The record that ends one command's work on a sweep.

    `forecast_seconds` is the time that the command forecast after a tenth of that work.
    """

    layout: str
    seconds: float
    forecast_seconds: float | None
    model_file: str | None = None
    warnings: tuple[str, ...] = ()
    hosts: int = 1
    # Whether the command pruned every candidate that lacks a fold.
    has_pruned: bool = False
    # If it trained the whole sweep on one machine: the time for which workers were ready, summed.
    worker_seconds: float | None = None
    # The CRC-32 of each file of the refitted model, by its name.
    checksums: dict[str, int] = {}
    # In bytes, of the command's own process and its workers together, on one machine.
    peak_memory: int | None = None


SweepRecord = Fitted | Screened | Groups | GroupFitted | Changed | Invocation


def groups_in(records: Iterable[SweepRecord]) -> Groups | None:
    """Return a sweep's last `Groups` record, or None if it has none.

    There can be several, since a resume records the groups again if their header was damaged.
    """
    groups = [record for record in records if isinstance(record, Groups)]
    return groups[-1] if groups else None


def trained_fits(records: Iterable[SweepRecord]) -> list[Fitted]:
    """Return the fits whose latest record is a success. A resume trains the others again."""
    latest = {(fit.candidate, fit.fold): fit for fit in records if isinstance(fit, Fitted)}
    return [fit for fit in latest.values() if not fit.error]


def latest_fits(records: Iterable[SweepRecord]) -> dict[int, GroupFitted]:
    """Return each group's last record by the group's number, so a retry replaces a failure."""
    return {record.group: record for record in records if isinstance(record, GroupFitted)}
