"""An experiment that is ready to run: resolved for a machine, with its data and code at hand.

An experiment names a workload (what to train), its data, and the layouts to time, such as 8x2 for 8
workers with 2 threads each. A variant is one choice of `rows` and `params`, and a cell is one
layout of one variant. To resolve is to turn counts such as "cores/2" into numbers. A sweep trains
the real models: a search, or a model for each group of rows that share their `by` columns.

`located` puts a name before any input error from its block. `restoring_environment` removes the
environment variables that its block's imports set, so that workers don't inherit them.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from throughput.errors import InputError, located, working_folder
from throughput.experiment.read import block_of, read_file, read_mapping, resolve
from throughput.machine.environment import restoring_environment
from throughput.machine.resources import room_for_one_process, this_machine
from throughput.observer import Logging, Observer
from throughput.records.experiment import (
    CommandSpec,
    DataSpec,
    Experiment,
    FunctionSpec,
    Limits,
    SklearnSpec,
    XgboostSpec,
)
from throughput.records.layout import ONE_GPU, Cell, Layout, Variant
from throughput.records.machine import Environment, Machine
from throughput.records.run import FORMAT, DataSummary, Manifest, TimedGroups, now
from throughput.units import parse_seconds
from throughput.workloads.base import Job
from throughput.workloads.code_bundle import code_fingerprint
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset
    from throughput.data.table import KeyedFrame, Table

# The shortest trial of one of `tune`'s finalists.
FINAL_SECONDS = 0.6
# What xgboost 3.2 holds at its peak for each feature, even one that is empty in every row.
_XGBOOST_FEATURE_BYTES = 365


class RunOptions(NamedTuple):
    """The options that `grid`, `tune` and `sweep` have in common, and their observer."""

    out: str | os.PathLike[str] | None = None
    resume: bool = False
    dashboard: str | None = None
    scheduler: Any = None
    observer: Observer = Logging()


class ExperimentSetup(Struct, frozen=True):
    """An experiment that is resolved for a machine, and can read its data and code.

    `source` names the experiment in messages, and its paths start from `folder`. `document` is the
    experiment as it was written, before its counts were resolved. `pickled` is an estimator or
    function that was given in Python, and `arrays` are X and y that were.

    With a budget, the layouts are raced and not all measured. With `groups`, a model is one
    group's, and the data is the `group_sample`.
    """

    experiment: Experiment
    machine: Machine
    source: str
    folder: Path
    document: dict[str, Any]
    pickled: bytes | None = None
    arrays: tuple[Any, Any] | None = None
    budget_seconds: float | None = None
    label: str | None = None
    file: str | None = None
    limits: Limits = Limits()
    groups: TimedGroups | None = None
    group_sample: "Dataset | None" = None

    @property
    def loader(self) -> WorkloadLoader:
        """What a worker needs in order to import the workload."""
        return WorkloadLoader(
            self.experiment.workload, self.folder, self.pickled, by_group=bool(self.groups)
        )

    def within_budget(self, budget: str | float, limits: Limits) -> "ExperimentSetup":
        """Return the set-up for `tune`, with a time budget such as "2m"."""
        with located("--budget"):
            seconds = parse_seconds(budget)
        experiment = racing_experiment(self.experiment, self.machine)
        return replace(self, experiment=experiment, budget_seconds=seconds, limits=limits)

    def at_layouts(self, layouts: Sequence[Layout]) -> "ExperimentSetup":
        """Return the set-up that measures these layouts for each of the experiment's variants."""
        blocks = [
            block_of(layout, variant) for variant in self.experiment.variants for layout in layouts
        ]
        document = self.document | {"grid": blocks}
        return replace(self, document=document).for_machine(self.machine)

    def manifest(
        self, data: DataSummary | None, environment: Environment, fingerprint: str | None
    ) -> Manifest:
        """Return the manifest for a new run: the stored record of what it measures, and on what.

        `fingerprint` is that of a model given in Python. Other code is hashed from its files.
        """
        return Manifest(
            format=FORMAT,
            created=now(),
            label=_storable(self.label),
            machine=self.machine,
            environment=environment,
            experiment=self.experiment,
            data=data,
            workload_fingerprint=fingerprint or code_fingerprint(self.loader),
            budget_seconds=self.budget_seconds,
            experiment_file=_storable(self.file),
            limits=self.limits,
            groups=self.groups,
        )

    def for_machine(self, machine: Machine) -> "ExperimentSetup":
        """Return the same set-up, with its counts resolved for another machine."""
        with located(self.source):
            experiment = resolve(self.document, self.experiment.name, machine)
        moved = replace(self, experiment=experiment, machine=machine)
        if self.budget_seconds:
            return moved.within_budget(self.budget_seconds, self.limits)
        return moved

    def jobs(self) -> list[Job]:
        """Return a job for each distinct set of parameters, threads and device.

        The workload is checked on these before anything is timed.
        """
        experiment = self.experiment
        # A command that starts its own pool also takes the number of its workers.
        pool_params = {"workers": 1} if experiment.measure.models_per_run else {}
        common_params = pool_params | experiment.workload.params
        params = [common_params | variant.params for variant in experiment.variants]

        distinct = dict.fromkeys(
            (cell.variant, cell.layout.threads, cell.layout.device) for cell in experiment.cells
        )
        return [Job(0, threads, device, params[variant]) for variant, threads, device in distinct]

    def read_data(self) -> "Dataset | None":
        """Return the data in the order that models will see it, or None for a workload without."""
        if self.group_sample:
            return self.group_sample

        experiment = self.experiment
        workload = experiment.workload
        has_data = experiment.data is not None or self.arrays is not None
        row_counts = [variant.rows for variant in experiment.variants if variant.rows]
        if isinstance(workload, CommandSpec) and has_data:
            raise InputError("data: a command reads its own files; remove [data]")
        if isinstance(workload, CommandSpec | FunctionSpec) and not has_data:
            if row_counts:
                raise InputError("grid.rows: there is no [data] to take rows from; use params")
            return None

        with restoring_environment():
            data = self._load_dataset(experiment.data or DataSpec())
        most_rows = max(row_counts, default=0)
        if most_rows > data.summary.rows:
            raise InputError(
                f"grid.rows: {most_rows:,} is more than the {data.summary.rows:,} in the data"
            )

        # A function makes its own split, and may rely on the order.
        if isinstance(workload, FunctionSpec):
            return data
        needs_all_rows = len(row_counts) < len(experiment.variants)
        # A variant with `rows` takes the first so many, and none needs more than `most_rows`.
        return data.shuffled(None if needs_all_rows else most_rows)

    def sample_of(self, data: "Dataset | None") -> "Dataset | None":
        """Return a few rows to try the workload on, or None if there is no data.

        It is None for groups too, since the sweep's plan has already tried their models.
        """
        return data.sample() if data and not self.groups else None

    def reshaped(self, data: "Dataset | None", forms: "Sequence[Form]") -> "Dataset | None":
        """Return the data in the form that the workload's inspection asked for.

        The inspection is a first try of the workload, and `forms` are the conversions that it found
        necessary, such as sparse to dense. A sample of groups is left as it is.
        """
        if not data or self.groups:
            return data
        for form in forms:
            from throughput.data.arrays import convert

            with restoring_environment():
                data = convert(data, form, self.machine.available_bytes)

        is_sparse_one_hot = data.summary.columns and hasattr(data.X, "indptr")
        if is_sparse_one_hot and isinstance(self.experiment.workload, SklearnSpec):
            # X stays as it is. This only adds a note for the report.
            return data.with_converted_X(
                "One-hot columns make the matrix sparse, and some estimators are several times "
                "slower on that. If you train on dense data, give your own X to `throughput.grid`.",
                data.X,
            )
        return data

    def read_frame(self, by: Sequence[str | int]) -> "KeyedFrame":
        """Return the raw rows for a function that is called for each group."""
        from throughput.data.arrays import frame_of
        from throughput.data.load import load_frame

        spec = self.experiment.data or DataSpec()
        if self.arrays is None:
            return load_frame(spec, self.folder, room_for_one_process(self.machine), by)
        return frame_of(*self._given_arrays(spec), spec, by)

    def read_table(
        self, split_by: str | int | None = None, by: Sequence[str | int] = ()
    ) -> "Table":
        """Return the typed columns. A sweep's folds follow `split_by`, and its groups `by`."""
        from throughput.data.arrays import table_of
        from throughput.data.dataset import require_memory
        from throughput.data.load import load_table

        spec = self.experiment.data or DataSpec()
        room_bytes = room_for_one_process(self.machine)
        if self.arrays is None:
            table = load_table(spec, self.folder, room_bytes, split_by, by)
        else:
            table = table_of(*self._given_arrays(spec), spec, split_by, by)

        # A ready-made matrix, as from libsvm, is as wide as its highest feature number.
        if table.matrix is not None and isinstance(self.experiment.workload, XgboostSpec):
            width = table.matrix.shape[1]
            what = f"data: a width of {width:,} features"
            remedy = "number them without gaps"
            require_memory(what, width * _XGBOOST_FEATURE_BYTES, room_bytes, remedy)
        return table

    def _load_dataset(self, spec: DataSpec) -> "Dataset":
        """Load and encode the data. Given arrays are encoded only for the xgboost workload."""
        from throughput.data.arrays import from_arrays
        from throughput.data.encode import encode

        if self.arrays is not None and not isinstance(self.experiment.workload, XgboostSpec):
            return from_arrays(*self._given_arrays(spec), spec)
        table = self.read_table()
        with located(spec.path or "data"):
            return encode(table, spec)

    def _given_arrays(self, spec: DataSpec) -> tuple[Any, Any]:
        """Return the X and y that were given in Python, unless `[data]` names other data too."""
        if spec.builtin or spec.path or spec.synthetic:
            raise InputError("data: the experiment names its data, and X is given too; keep one")
        assert self.arrays
        return self.arrays


def _storable(text: str | None) -> str | None:
    """Escape what UTF-8 can't hold, as a command's argument may."""
    return text and text.encode(errors="backslashreplace").decode()


def racing_experiment(experiment: Experiment, machine: Machine) -> Experiment:
    """Return the experiment for `tune`, with short trials and only the extreme layouts.

    `tune` chooses its own layouts as it goes. These are enough to check the workload's parameters.
    """
    layouts = [experiment.measure.baseline, Layout(threads=machine.whole_cpus)]
    if machine.gpus.cards:
        layouts.append(ONE_GPU)
    cells = tuple(Cell(layout) for layout in dict.fromkeys(layouts))

    measure = replace(
        experiment.measure, seconds=FINAL_SECONDS, models_per_worker=1, shortens_windows=False
    )
    return replace(experiment, measure=measure, variants=(Variant(),), cells=cells)


def setup_of(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    blocks: Any = None,
    measure: Any = None,
    sweep: Any = None,
    label: str | None = None,
) -> ExperimentSetup:
    """Read an experiment from a file, a dict, an estimator or a function.

    `blocks` replace its `[[grid]]`, and `measure` and `sweep` are keys to put over its own.
    """
    is_file = isinstance(experiment, str | os.PathLike)
    source = os.fspath(experiment) if is_file else "experiment"
    folder = working_folder()
    name = "experiment"
    pickled = None

    with located(source):
        if is_file:
            path = Path(experiment).expanduser()
            document = read_file(path)
            folder = path.absolute().parent
            name = path.stem
        elif isinstance(experiment, Mapping):
            document = read_mapping(experiment)
        else:
            name, document, pickled = _from_object(_for_frames_like(X, experiment))
            if hasattr(experiment, "fit") and X is None:
                raise InputError("an estimator needs data; call it as grid(estimator, X, y)")
        if X is None and y is not None:
            raise InputError("y is given without X")

        if blocks is not None:
            document |= read_mapping({"grid": blocks})
        for section, keys in (("measure", measure), ("sweep", sweep)):
            if keys is not None:
                document |= read_mapping({section: {**document.get(section, {}), **keys}})
        machine = this_machine()
        resolved = resolve(document, name, machine)

    arrays = None
    if X is not None:
        from throughput.data.frames import as_pandas

        arrays = (as_pandas(X), y)
    file = source if is_file else None
    return ExperimentSetup(
        resolved, machine, source, folder, document, pickled, arrays, label=label, file=file
    )


def _for_frames_like(X: Any, model: Any) -> Any:
    """Return the model, set to give its steps frames of polars or Arrow if X is such a frame.

    X itself is converted to pandas, but a Pipeline's steps may rely on the kind that was given.
    """
    if not hasattr(X, "schema"):
        return model
    from throughput.data.frames import FrameKind
    from throughput.workloads.given_frames import with_frames_of

    return with_frames_of(FrameKind.of(X), model)


def _from_object(model: Any) -> tuple[str, dict[str, Any], bytes]:
    """Return the name, the experiment's document and the pickle of an estimator or function."""
    from throughput.state.snapshot import dumps_with_state

    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(model, type):
        raise InputError(f"{name} is a class; give an instance, as in {name}()")
    if hasattr(model, "fit") and hasattr(model, "get_params"):
        workload = {"kind": "sklearn", "estimator": name}
    elif callable(model):
        workload = {"kind": "function", "fit": name}
    else:
        raise InputError(f"expected a file, a dict, an estimator or a callable, not a {name}")

    try:
        # The pickle also restores the state of the caller's process that the model relies on.
        return name, {"workload": workload}, dumps_with_state(model, name)
    except InputError as error:
        raise InputError(f"{name} can't be sent to the workers: {error}") from None
