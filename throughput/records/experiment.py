"""An experiment, with the same names as its file.

An experiment names the data, the workload (what to train) and the layouts to time. A cell is one
layout (a count of workers, threads and GPUs) of one variant (a choice of data size and parameters).
A sweep trains the user's real models, and does not just time them.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from throughput.records.layout import Cell, Layout, Variant
from throughput.units import duration, size

Task = Literal["binary", "multiclass", "regression"]
Positive = Annotated[int, Meta(ge=1)]
# For each name, the values to try.
Axes = Annotated[dict[str, list[Any]], Meta(max_length=100)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of each table of the experiment file. An unknown key is refused."""


class Synthetic(Section, frozen=True):
    """The size of the random data that `[data.synthetic]` asks for."""

    rows: Annotated[int, Meta(ge=20)] = 100_000
    features: Positive = 100


class DataSpec(Section, frozen=True, omit_defaults=True):
    """The `[data]` table: where the data is, how to read it, and which column is the target."""

    builtin: Literal["flights"] | None = None
    synthetic: Synthetic | None = None
    path: str | None = None
    target: str | int | None = None
    task: Task | None = None
    drop: tuple[str | int, ...] = ()
    text: tuple[str | int, ...] = ()
    missing: tuple[str, ...] = ()
    categorical: Literal["one-hot", "native"] = "one-hot"
    format: Literal["csv", "tsv", "parquet", "libsvm"] | None = None
    header: bool | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Literal[",", ".", " ", "'", "_"] | None = None
    skip_rows: Annotated[int, Meta(ge=0, le=1000)] = 0
    encoding: str | None = None
    date_format: str | None = None
    weight: str | int | None = None
    keep: tuple[str | int, ...] = ()
    positive: str | bool | int | float | None = None
    sheet: str | None = None


class XgboostSpec(Section, frozen=True, tag_field="kind", tag="xgboost"):
    """A `[workload]` in which a model is `rounds` rounds of xgboost."""

    rounds: Positive = 50
    params: dict[str, Any] = {}


class SklearnSpec(Section, frozen=True, tag_field="kind", tag="sklearn"):
    """A `[workload]` in which a model is a fit of the named scikit-learn `estimator`."""

    estimator: str
    params: dict[str, Any] = {}


class FunctionSpec(Section, frozen=True, tag_field="kind", tag="function"):
    """A `[workload]` in which a model is a call of the user's function that `fit` names."""

    fit: str
    setup: str | None = None
    params: dict[str, Any] = {}


class CommandSpec(Section, frozen=True, tag_field="kind", tag="command"):
    """A `[workload]` in which a model is a run of the program in `argv`.

    `seconds_pattern` finds the program's own timing in its output. A program that starts its own
    pool trains `models_per_run` models in one run.
    """

    argv: Annotated[tuple[str | int | float, ...], Meta(min_length=1)]
    seconds_pattern: str | None = None
    params: dict[str, Any] = {}
    models_per_run: Positive | None = None


# The workloads that a sweep cross-validates.
EstimatorSpec = XgboostSpec | SklearnSpec
WorkloadSpec = EstimatorSpec | FunctionSpec | CommandSpec


class Split(Section, frozen=True, omit_defaults=True):
    """Folds in the order of a `time` column, or folds that keep each of `groups` together."""

    time: str | int | None = None
    gap: str | float | None = None
    test: str | float | None = None
    window: str | float | None = None
    groups: str | int | None = None


class Range(Section, frozen=True, omit_defaults=True):
    """The two ends of a parameter's values, under one of the three ways to draw from them."""

    log: tuple[float, float] | None = None
    uniform: tuple[float, float] | None = None
    whole: tuple[int, int] | None = field(default=None, name="int")


class SweepSection(Section, frozen=True):
    """The `[sweep]` table: which models a sweep trains, and how it scores them."""

    folds: Annotated[int, Meta(ge=2, le=1000)] = 3
    scoring: str | None = None
    params: Annotated[dict[str, list[Any] | Range], Meta(max_length=100)] = {}
    samples: Positive | None = None
    models: Positive | None = None
    split: Split | Literal["file-order"] | None = None
    direction: Literal["maximize", "minimize"] = "maximize"
    prune: bool = False
    early_stopping_rounds: Positive | None = None
    by: str | int | Annotated[tuple[str | int, ...], Meta(min_length=1)] | None = None
    min_rows: Positive = 1
    fallback: bool = True
    params_from: str | None = None
    retrain: bool = False

    @property
    def key_columns(self) -> tuple[str | int, ...]:
        """The columns of `by`, whose values divide the rows into groups with a model each.

        It is always a tuple, and is empty for a sweep without groups.
        """
        if self.by is None:
            return ()
        return self.by if isinstance(self.by, tuple) else (self.by,)


class Measure(Struct, frozen=True):
    """The `[measure]` table, with its durations and its baseline read.

    The defaults are how runs of format 1 were measured.
    """

    repeats: int
    seconds: float
    models_per_worker: int
    timeout_seconds: float
    baseline: Layout
    # The best layout stops repeating once its interval is within this share. 0 turns that off.
    precision: float = 0
    # Whether a trial that is far slower than the baseline is stopped early.
    cut_short: bool = True
    # Whether extra trials test for a limit of memory bandwidth.
    bandwidth: bool = False
    # Set for a command that starts its own pool: the models that one run of it trains.
    models_per_run: int = 0
    # Whether steady models may get less than `seconds` and `models_per_worker`.
    shortens_windows: bool = False
    # Runs of version 0.2 chose the repeats beyond the third by another rule.
    has_current_rule: bool = False


class Limits(Struct, frozen=True):
    """What a layout may take at most: the memory of all its workers, and the time of one model."""

    memory_bytes: int | None = None
    latency_seconds: float | None = None

    def allow(self, memory_bytes: float | None, latency_seconds: float | None) -> bool:
        """Whether both figures are within their limits. None, for unknown, is within no limit.

        A limit that is not set allows anything.
        """
        pairs = [(memory_bytes, self.memory_bytes), (latency_seconds, self.latency_seconds)]
        return all(value is not None and value <= limit for value, limit in pairs if limit)

    def __str__(self) -> str:
        parts = []
        if self.memory_bytes:
            parts.append(f"{size(self.memory_bytes)} of memory")
        if self.latency_seconds:
            parts.append(f"{duration(self.latency_seconds)} for one model")
        return " and ".join(parts)


class Grid(NamedTuple):
    """The layouts and variants that an experiment measures, and how it measures them."""

    measure: Measure
    variants: tuple[Variant, ...]
    cells: tuple[Cell, ...]

    def baseline(self, variant: int) -> Cell:
        """Return the cell of the baseline layout for the variant at this position."""
        return Cell(self.measure.baseline, variant)

    def cells_of(self, variant: int) -> list[Cell]:
        """Return the cells of the variant at this position."""
        return [cell for cell in self.cells if cell.variant == variant]

    def title(self, cell: Cell) -> str:
        """Return a cell's name in reports: its layout's id, and its variant if it has one."""
        return self.variants[cell.variant].title(cell.layout.id)


class Experiment(Struct, frozen=True):
    """An experiment as read for one machine, with its `[[grid]]` blocks expanded into cells."""

    name: str
    workload: WorkloadSpec
    data: DataSpec | None
    measure: Measure
    variants: tuple[Variant, ...]
    cells: tuple[Cell, ...]
    sweep: SweepSection | None = None
    # What `sweep` was before each time that a resume widened it, the oldest first.
    narrower_sweeps: tuple[SweepSection, ...] = ()

    @property
    def grid(self) -> Grid:
        return Grid(self.measure, self.variants, self.cells)
