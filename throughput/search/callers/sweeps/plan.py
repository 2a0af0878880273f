"""Turns an experiment's `[sweep]` into tasks and their trainer, once it has been checked.

An experiment is the user's settings: the data, the workload (an estimator, a function or a command)
and what to sweep. A candidate is one combination of the swept parameters. With `by`, each group of
rows gets a model, and with `fallback` so do all the rows together. A layout is how the machine is
divided among workers, and its streams are the models that one GPU process trains at once. A run is
the folder of a sweep's results, and its manifest says what was swept.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from throughput import store
from throughput.analysis.candidates import Candidates, candidates_of
from throughput.analysis.groups import numbers_to_train
from throughput.analysis.results import Summary
from throughput.analysis.sweep import Candidate
from throughput.analysis.timings import differences, work_of
from throughput.errors import InputError, MeasurementError, describe, located
from throughput.experiment.setup import ExperimentSetup
from throughput.local.inspection import check_in_subprocess, inspect_here, loaded_environment
from throughput.placement import require_room
from throughput.records.experiment import (
    CommandSpec,
    DataSpec,
    EstimatorSpec,
    Experiment,
    FunctionSpec,
    SklearnSpec,
    SweepSection,
    WorkloadSpec,
)
from throughput.records.layout import ONE_GPU, Cell, Layout, Variant
from throughput.records.run import (
    Manifest,
    Screened,
    SweepManifest,
    SweepRecord,
    TimedGroups,
    trained_fits,
)
from throughput.search.callers.devices import devices_of
from throughput.search.callers.sweeps.indexed import IndexedModels, indexed_source
from throughput.search.engine.backends.memory import DATA_COPIES, sweep_bytes
from throughput.search.engine.choice import Devices
from throughput.search.engine.sources import TaskSource
from throughput.search.engine.tasks import FitResult, Trainer
from throughput.units import listing
from throughput.workloads.base import NO_THREADS, EstimatorWorkload, Job
from throughput.workloads.code_bundle import CodeBundle, code_fingerprint
from throughput.workloads.user_code import pickled_with_code

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset
    from throughput.models.saved import SavedFiles
    from throughput.search.callers.groups.plan import GroupPlan
    from throughput.search.callers.sweeps.table import RunCheck

# What a boosted fit holds for each row besides its features: folds, gradients and predictions.
_FIT_BYTES_PER_ROW = 150


class SweepPlan(Struct, frozen=True):
    """All that a sweep trains, and how.

    `source` takes the run's records so far and the number of workers, and gives the tasks that are
    left. `refit` takes the best candidate and the run's folder, and saves its model there.
    `own_metric` names the estimator's own score, if the sweep has no `scoring`.
    """

    manifest: Manifest
    candidates: Candidates
    trainer: Trainer
    source: Callable[[Sequence[SweepRecord], int], TaskSource]
    refit: "Callable[[Candidate, Path], SavedFiles] | None" = None
    groups: "GroupPlan | None" = None
    devices: Devices = Devices()
    own_metric: str | None = None


def plan_sweep(
    setup: ExperimentSetup, layout: Layout | None, trains_here: bool = True
) -> SweepPlan:
    """Check an experiment's sweep, read its data, and return its plan.

    With no `layout`, the driver will choose one. `trains_here` is false if a cluster will do the
    training, so that this machine's GPUs don't matter.
    """
    experiment = setup.experiment
    section = experiment.sweep or SweepSection()
    is_estimator = isinstance(experiment.workload, EstimatorSpec)
    _check_section(experiment, section)
    candidates = candidates_of(experiment)

    # With no layout, a model that names a GPU is checked as if it had one. The driver picks how.
    names_a_gpu = not layout and is_estimator and _names_a_gpu(setup, candidates)
    if not layout:
        layout = ONE_GPU if names_a_gpu else Layout()
    if names_a_gpu and trains_here:
        with located("workload.params.device"):
            require_room(setup.machine, layout)
    if layout.streams > 1 and isinstance(experiment.workload, CommandSpec):
        raise InputError(f"--layout: {layout} can't be used, because {NO_THREADS}")

    # The manifest records the layout and, for a function, the parameters that it is checked with.
    first_params = {name: value for name, value in candidates[0].items() if name != "index"}
    variant = Variant(params={} if is_estimator else first_params)
    as_recorded = replace(experiment, variants=(variant,), cells=(Cell(layout),))
    setup = replace(setup, experiment=as_recorded)
    if section.params_from is not None:
        _require_same_estimator(setup, section.params_from)

    if is_estimator:
        plan = _plan_search(setup, section, candidates, layout, trains_here)
    elif section.key_columns:
        plan = _plan_function_by_groups(setup, section, candidates)
    else:
        plan = _plan_indexed(setup, candidates)
    plan.trainer.loader = setup.loader
    if "timeout" in setup.document.get("measure", {}):  # The default is for timed models only.
        plan.trainer.timeout_seconds = experiment.measure.timeout_seconds
    return plan


def _names_a_gpu(setup: ExperimentSetup, candidates: Candidates) -> bool:
    """Whether the first candidate's parameters, with the fixed ones, ask for a GPU."""
    with located("workload", "."):
        workload = setup.loader.load()
        assert isinstance(workload, EstimatorWorkload)
        return workload.names_a_gpu(setup.experiment.workload.params | candidates[0])


def _check_section(experiment: Experiment, section: SweepSection) -> None:
    """Refuse a `[sweep]` that is empty, or has settings that its kind of workload can't use."""
    is_estimator = isinstance(experiment.workload, EstimatorSpec)
    _check_group_settings(experiment, section)
    if not section.params and not section.models and not section.key_columns:
        example = "params = { max_depth = [4, 6] }" if is_estimator else "models = 5000"
        raise InputError(f"sweep: there is nothing to sweep; add a [sweep] section with {example}")
    # That is set for a command with `{workers}` in its arguments, which trains several models.
    if experiment.measure.models_per_run:
        raise InputError("workload.argv: a sweep runs a command for each model; remove {workers}")
    if is_estimator and section.models:
        raise InputError("sweep.models: this is for function and command workloads; use params")
    if is_estimator and section.direction == "minimize":
        raise InputError("sweep.direction: higher is better for every scorer; remove this")
    if is_estimator:
        return

    if section.scoring or "index" in section.params:
        raise InputError("sweep: a function gives its own score and has its own index; remove them")
    if section.split:
        raise InputError("sweep.split: a function or a command makes its own folds; remove this")
    if section.prune or section.early_stopping_rounds:
        raise InputError("sweep: prune and early_stopping_rounds are for estimators; remove them")
    if experiment.data and experiment.data.weight is not None:
        raise InputError("data.weight: a function is given no weights; remove this")


def _check_group_settings(experiment: Experiment, section: SweepSection) -> None:
    """Refuse the settings that need `by` if it is missing, and those that clash with it if not."""
    if not section.key_columns:
        if section.min_rows > 1 or not section.fallback or section.params_from is not None:
            raise InputError(
                'sweep: min_rows, fallback and params_from need groups, as in by = "store"'
            )
        if section.retrain:
            raise InputError('sweep: retrain needs groups, as in by = "store"')
    elif isinstance(experiment.workload, CommandSpec):
        raise InputError("sweep.by: a command reads its own files; give it the group in params")
    elif section.models:
        raise InputError("sweep.models: with by there is one for each group; remove this")


def _require_same_estimator(setup: ExperimentSetup, params_from: str) -> None:
    """Refuse to take parameters from the run `params_from` if it swept another kind of model."""
    with located("sweep.params_from"):
        folder = setup.folder / Path(params_from).expanduser()
        earlier, _ = store.read_any_run(folder)
        if isinstance(earlier, SweepManifest):
            specs = (earlier.about.experiment.workload, setup.experiment.workload)
            kinds = {(type(spec), getattr(spec, "estimator", None)) for spec in specs}
            if len(kinds) > 1:
                raise InputError(f"{folder} chose parameters for another kind of model")


def _plan_indexed(setup: ExperimentSetup, candidates: Candidates) -> SweepPlan:
    """Plan a sweep that calls a function or a command once for each candidate."""
    # This checks the workload, and converts the data to the form that the workload needs.
    data, inspection = inspect_here(setup, _function_data(setup))
    summary = data.summary if data else None

    def source(records: Sequence[SweepRecord], workers: int) -> TaskSource:
        done = {fit.candidate for fit in trained_fits(records)}
        return indexed_source(candidates, done)

    return SweepPlan(
        manifest=setup.manifest(summary, inspection.environment, inspection.fingerprint),
        candidates=candidates,
        trainer=IndexedModels(setup.loader, data),
        source=source,
    )


def _plan_function_by_groups(
    setup: ExperimentSetup, section: SweepSection, candidates: Candidates
) -> SweepPlan:
    """Plan a sweep that calls the user's function on each group's rows."""
    from throughput.search.callers.groups.plan import plan_functions

    start = perf_counter()
    groups = plan_functions(
        setup.read_frame(section.key_columns), section, candidates, setup.folder
    )
    timed = _timed_groups(groups, section, perf_counter() - start)

    _, inspection = inspect_here(setup, None)
    manifest = setup.manifest(groups.data, inspection.environment, inspection.fingerprint)
    manifest = replace(manifest, groups=timed)
    return SweepPlan(manifest, candidates, groups.trainer, groups.source, groups=groups)


def _timed_groups(
    groups: "GroupPlan", section: SweepSection, data_seconds: float, on_all_rows: int = 0
) -> TimedGroups:
    """Record what is needed to forecast this sweep for another number of groups.

    `data_seconds` is the time that reading and grouping the data took. `on_all_rows` is how many
    workers may be training the model of all rows at once.
    """
    data = groups.data
    data_bytes = sweep_bytes(data.rows, len(data.columns) or data.features, data.size_bytes)
    data_bytes += on_all_rows * (_FIT_BYTES_PER_ROW * data.rows + DATA_COPIES * data.size_bytes)
    # Where the earlier choices are kept changes nothing that is done.
    params_from = "a run" if section.params_from else section.params_from
    done_for_each = replace(section, params_from=params_from)
    return TimedGroups(
        count=len(numbers_to_train(groups.sizes, section, has_all_rows=False)),
        sweep=hashlib.sha256(repr(done_for_each).encode()).hexdigest()[:16],
        data_seconds=data_seconds,
        data_bytes=data_bytes,
    )


def _function_data(setup: ExperimentSetup) -> "Dataset | None":
    """Read the data for a function or a command, or return None if there is none.

    A function gets the matrix that a measurement would give, but with no value rounded or
    renumbered.
    """
    spec = setup.experiment.data
    if not spec or setup.arrays or not isinstance(setup.experiment.workload, FunctionSpec):
        return setup.read_data()
    import numpy as np

    from throughput.data.encode import encode
    from throughput.models.encoder import offset_for

    table = setup.read_table()
    columns = (*table.features, table.target)
    # `offset_for` is 0 unless 32-bit floats would make some of a column's distinct values equal.
    float32_merges_values = any(offset_for(column.array) for column in columns if not column.levels)
    dtype = np.float64 if float32_merges_values else np.float32
    with located(spec.path or "data"):
        data = encode(table, spec, dtype)
        # Only `task` can say that several numbers are classes, and may be numbered from 0.
        has_numbers_as_classes = data.class_values is not None and data.summary.task == "multiclass"
        if (
            has_numbers_as_classes
            and not spec.task
            and not np.array_equal(data.y, table.target.array)
        ):
            return encode(table, replace(spec, task="regression"), dtype)
    return data


def _plan_search(
    setup: ExperimentSetup,
    section: SweepSection,
    candidates: Candidates,
    layout: Layout,
    trains_here: bool,
) -> SweepPlan:
    """Plan a cross-validated search of an estimator's parameters, or one for each group."""
    from throughput.models.saved import save_model
    from throughput.search.callers.candidates import every_fit, objects_in, scoreboard_for
    from throughput.search.callers.sweeps.evaluation import split_column
    from throughput.search.callers.sweeps.table import TableSearch
    from throughput.search.engine.sources.in_stages import InStages
    from throughput.search.engine.sources.race import race

    spec = setup.experiment.workload
    machine = setup.machine
    start = perf_counter()
    table = setup.read_table(split_column(section), section.key_columns)
    data_seconds = perf_counter() - start
    with located("workload", "."):
        workload = setup.loader.load()
    assert isinstance(workload, EstimatorWorkload)
    job = Job(0, layout.threads, layout.device, spec.params)

    def run_check(check: Callable[[EstimatorWorkload], Any]) -> Any:
        """Call `check` with the workload: here or, for a layout with GPUs, in another process.

        A fit here would open a CUDA context, and keep a worker off an exclusive card.
        """
        timeout = setup.experiment.measure.timeout_seconds
        return check_in_subprocess(setup.loader, timeout, check) if layout.gpus else check(workload)

    # The encoding is chosen by trying some candidates, and must not change when a resume adds more.
    # `narrower_sweeps` are the run's earlier `[sweep]` tables, the oldest first.
    narrower_sweeps = setup.experiment.narrower_sweeps
    first_section = narrower_sweeps[0] if narrower_sweeps else section
    search = TableSearch(
        workload,
        table,
        setup.experiment.data or DataSpec(),
        first_section,
        job,
        machine.available_bytes,
        setup.arrays,
        run_check,
    )
    devices = Devices()
    if layout.gpus:
        _require_gpu_support(workload, spec, layout, trains_here, run_check)
        # The layout decides, even for an estimator whose default is "cpu".
        devices = devices_of([search.estimator], layout)._replace(named=frozenset({"gpu"}))

    if table.keys:
        from throughput.search.callers.groups.plan import plan_searches

        import_module("throughput.search.callers.groups.searches")  # Or it would be timed.
        start = perf_counter()
        groups = plan_searches(search, table, workload, section, candidates, setup.folder)
        data_seconds += perf_counter() - start

        all_rows_fits = len(candidates) * section.folds if section.fallback else 0
        on_all_rows = min(machine.whole_cpus, all_rows_fits)
        timed = _timed_groups(groups, section, data_seconds, on_all_rows)
        manifest = setup.manifest(groups.data, loaded_environment(), workload.fingerprint)
        manifest = replace(manifest, groups=timed)
        plan = SweepPlan(manifest, candidates, groups.trainer, groups.source, groups=groups)
        return replace(plan, devices=devices, own_metric=search.own_metric)

    def source(records: Sequence[SweepRecord], workers: int) -> TaskSource:
        """Return the tasks that the run's records still lack: every fit or, with `prune`, a race.

        A race drops losing candidates between its stages. It may start with screens, which are
        quick versions of the candidates.
        """
        all_params = [workload.estimator_params(candidate) for candidate in candidates]
        search.trainer.searched_objects = objects_in(all_params)
        planner = search.trainer.planner(machine.available_bytes / machine.whole_cpus)
        trained = [FitResult(fit) for fit in trained_fits(records)]
        if not section.prune:
            return every_fit(search.trainer, planner, all_params, trained)

        board = scoreboard_for(search.trainer, planner, all_params, prune=True)
        for result in trained:
            board.note(result)
        screened = (record for record in records if isinstance(record, Screened))
        board.screen_scores = {
            screen.candidate: screen.score for screen in screened if screen.score is not None
        }
        return InStages(board, race(board, workers))

    def refit(best: Candidate, folder: Path) -> "SavedFiles":
        """Train the best candidate on all rows, and save it in the run's folder."""
        code_files = CodeBundle.of(setup.loader, math.inf).files
        pickle_model = partial(pickled_with_code, files=code_files)
        try:
            pipeline, features = search.refit(best.params, best.rounds, machine.whole_cores)
            return save_model(pipeline, features, folder, pickle_model)
        except Exception as error:
            raise MeasurementError(f"the best model was not saved: {describe(error)}") from error

    return SweepPlan(
        manifest=setup.manifest(search.summary, loaded_environment(), workload.fingerprint),
        candidates=candidates,
        trainer=search.trainer,
        source=source,
        refit=refit,
        devices=devices,
        own_metric=search.own_metric,
    )


def _require_gpu_support(
    workload: EstimatorWorkload,
    spec: WorkloadSpec,
    layout: Layout,
    trains_here: bool,
    run_check: "RunCheck",
) -> None:
    """Refuse a layout with GPUs if the workload can't train on them.

    `run_check` asks the workload in another process, since asking may start CUDA. `trains_here` is
    false if a cluster will do the training.
    """
    if isinstance(spec, SklearnSpec):
        problems = workload.gpu_problems()
    elif trains_here:
        problems = run_check(methodcaller("gpu_problems"))
    else:
        return  # A cluster may have a build of the library for GPUs where this machine has not.
    problem = problems.at(layout)
    if problem:
        raise InputError(f"--layout: {layout} can't be used, because {problem}")


def require_same_work_as(timed: Summary, setup: ExperimentSetup) -> None:
    """Refuse to take a layout from a run that timed other work. What is swept may differ.

    `timed` is the summary of a run that measured layouts, whose best one `--from` gives the sweep.
    """
    experiment = setup.experiment
    if not timed.workload:
        return  # An imported table doesn't say what it timed.

    # A layout for some groups' models serves for other groups of the same kind.
    data = None if timed.groups else setup.read_data()
    is_other_data = data and timed.data and timed.data.fingerprint != data.summary.fingerprint
    if data and is_other_data and experiment.data and experiment.data.categorical == "native":
        from throughput.data.arrays import convert  # The estimator may have needed this form.

        data = convert(data, "encoded", setup.machine.available_bytes)

    summary = data.summary if data else None
    this_work = work_of(experiment.workload, code_fingerprint(setup.loader), summary)
    timed_data = None if timed.groups else timed.data
    timed_work = work_of(timed.workload, timed.workload_fingerprint, timed_data)

    swept = experiment.sweep.params if experiment.sweep else {}
    may_differ = {f"workload.{prefix}{name}" for name in swept for prefix in ("", "params.")}
    changes = differences(timed_work, this_work)
    unlike = [change.key for change in changes if change.key not in may_differ]
    if unlike:
        raise InputError(
            f"{timed.run} timed other work (it differs in {listing(unlike)}); tune this "
            "experiment, or name a layout with --layout"
        )
