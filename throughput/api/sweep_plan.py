"""Turns an experiment's `[sweep]` into work for a pool, once it has been checked."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace as changed

from throughput.analysis.candidates import Candidates
from throughput.errors import InputError, MeasurementError, describe
from throughput.execution.executor import scratch_folder
from throughput.execution.inspection import inspection_of
from throughput.execution.launcher import Preload
from throughput.measurement.grid_run import inspect_subject, manifest_of
from throughput.measurement.subject import Subject, sample_of
from throughput.records.experiment import SklearnSpec, SweepSection, WorkloadSpec, XgboostSpec
from throughput.records.layout import Cell, Layout, Variant
from throughput.records.manifest import Manifest
from throughput.search.backlog import Backlog
from throughput.search.indexed import IndexedModels
from throughput.search.work import Trainer


@dataclass(frozen=True)
class SweepPlan:
    """`backlog` takes the candidates and folds that are done. `refit` returns a file's name."""

    about: Manifest
    trainer: Trainer
    preload: Preload
    backlog: Callable[[Collection[tuple[int, int]]], Backlog]
    refit: Callable[[dict[str, Any], Path], str | None]

    @property
    def data_bytes(self) -> int:
        return self.about.data.size_bytes if self.about.data else 0


def known_preload(spec: WorkloadSpec) -> Preload | None:
    """Return what a search's workers need, if that is clear before anything has been imported.

    It is not for a user's own code, which may change the import path or the environment.
    """
    folds = "throughput.search.folds"
    if isinstance(spec, XgboostSpec):
        return Preload(modules=(folds, "throughput.search.sharing"))
    if isinstance(spec, SklearnSpec) and (
        named := re.fullmatch(r"(sklearn\.\w+)\.\w+", spec.estimator)
    ):
        return Preload(modules=(folds, named[1]))
    return None


def plan_sweep(subject: Subject, layout: Layout | None, trains_here: bool = True) -> SweepPlan:
    experiment = subject.experiment
    section = experiment.sweep or SweepSection()
    searched = isinstance(experiment.workload, XgboostSpec | SklearnSpec)
    if searched and section.models:
        raise InputError("sweep.models: this is for function and command workloads; use params")
    if not section.params and not section.models:
        example = "params = { max_depth = [4, 6] }" if searched else "models = 5000"
        raise InputError(f"sweep: there is nothing to sweep; add a [sweep] section with {example}")
    if not searched and (section.scoring or "index" in section.params):
        raise InputError("sweep: a function gives its own score and has its own index; remove them")

    candidates, layout = Candidates(section), layout or Layout()
    variant = Variant(params={} if searched else candidates.job(0)[0])
    subject = replace(
        subject, experiment=changed(experiment, variants=(variant,), cells=(Cell(layout),))
    )
    if searched:
        plan = _search(subject, section, candidates, layout, trains_here)
    else:
        plan = _indexed(subject, candidates)
    plan.trainer.recipe = subject.recipe
    plan.trainer.timeout_seconds = experiment.measure.timeout_seconds
    return plan


def _indexed(subject: Subject, candidates: Candidates) -> SweepPlan:
    with scratch_folder() as scratch:
        data, inspection = inspect_subject(subject, subject.read_data(), scratch)
    trainer = IndexedModels(subject.recipe, candidates)
    trainer.arrays = data
    modules = (IndexedModels.__module__, *["throughput.data.dataset", "joblib"] * bool(data))
    return SweepPlan(
        about=manifest_of(subject, data, inspection, None),
        trainer=trainer,
        preload=Preload(subject.recipe, modules),
        backlog=lambda done: trainer.backlog({candidate for candidate, _ in done}),
        refit=lambda params, folder: None,
    )


def _search(
    subject: Subject,
    section: SweepSection,
    candidates: Candidates,
    layout: Layout,
    trains_here: bool,
) -> SweepPlan:
    from sklearn.base import clone

    from throughput.data.forms import reshape
    from throughput.search import estimators
    from throughput.search.folds import CrossValidation
    from throughput.workloads.layout_params import thread_settings

    spec, machine, data = subject.experiment.workload, subject.machine, subject.read_data(False)
    assert data
    try:
        workload = subject.recipe.load()
    except InputError as error:
        raise InputError(f"workload.{error}") from None
    sample = sample_of(data)
    forms = estimators.check_candidates(workload, spec, candidates, layout, sample)
    # A cluster may have a build of xgboost for GPUs where this machine has not.
    if layout.gpus and workload.gpu_problem and (trains_here or isinstance(spec, SklearnSpec)):
        raise InputError(f"--layout: {layout} can't be used, because {workload.gpu_problem}")
    for form in forms:
        data = reshape(data, form, machine.available_bytes)
    estimator = estimators.estimator_of(workload, spec, data)
    legend, parts = data.legend or {}, (estimator, *estimator.get_params().values())
    if data.is_sparse_one_hot and any(hasattr(part, "get_booster") for part in parts):
        legend |= {"one_hot_zero": "missing"}
        data = data.noted(
            "The model learnt each one-hot 0 as a missing value. When you predict with it, give "
            "NaN for those, or its predictions will be wrong.",
            data.X,
        )
    trainer = CrossValidation(
        estimator,
        [estimators.as_params(spec, params) for params in candidates],
        estimators.arrays_of(section, estimator, data),
        {"scoring": section.scoring, "error_score": "raise", "return_train_score": False},
    )

    def refit(params: dict[str, Any], folder: Path) -> str:
        model = clone(estimator).set_params(**estimators.as_params(spec, params))
        given, threads = model.get_params(), max(1, int(machine.usable_cores))
        widened = thread_settings(given, threads)
        try:
            model.set_params(**widened).fit(data.X, data.y)
            model.set_params(**{name: given[name] for name in widened})
            (folder / "encoding.json").write_bytes(msgspec.json.encode(legend))
            return estimators.save_model(model, folder)
        except Exception as error:
            raise MeasurementError(f"the best model was not saved: {describe(error)}") from error

    return SweepPlan(
        about=manifest_of(subject, data, inspection_of(workload, forms), None),
        trainer=trainer,
        preload=trainer.preload(),
        backlog=lambda done: Backlog.of(trainer.units(done)),
        refit=refit,
    )
