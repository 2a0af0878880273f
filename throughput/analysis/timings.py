"""A run as `compare` and `history` see it: its times by repeat, its work and its environment."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct, field

from throughput.analysis.ranking import raced_cells
from throughput.analysis.trial_log import TrialLog
from throughput.machine.environment import HARNESS_PACKAGES, OVERRULED_VARIABLES
from throughput.records.experiment import WorkloadSpec
from throughput.records.layout import Cell, Layout, OfLayout, Variant
from throughput.records.machine import Environment, Machine
from throughput.records.run import DataSummary, ImportedManifest, Manifest, Reported
from throughput.records.trial import Trial
from throughput.units import size

# A variant's text, in an order that does not depend on how it was written, and a layout's id.
Key = tuple[str, str]

CODE = "workload code"


class Difference(Struct, frozen=True):
    key: str
    a: Any
    b: Any


# Facts are ordered by the first of these that their name starts with. Libraries go before them all.
_ORDER = (
    *("Python", "BLAS version", "BLAS kernel", "BLAS", "OPENBLAS_", "MKL_"),
    *("OpenMP", "OMP_", "GOMP_", "KMP_", "MALLOC_"),
    *("OS", "CPU model", "cores", "CPUs", "CPU quota", "memory"),
    *("GPU", "CUDA_", *HARNESS_PACKAGES),
)


class Timing(OfLayout, frozen=True):
    """Seconds per model, and each phase's seconds, by repeat. A `bound` was cut short."""

    seconds: dict[int, float] = field(default_factory=dict)
    phases: dict[str, dict[int, float]] = field(default_factory=dict)
    bound: bool = False
    status: str = "ok"
    reason: str | None = None
    peak_memory: int | None = None
    # By the model's index.
    scores: dict[int, float] = field(default_factory=dict)


class Timed(Struct, frozen=True):
    """An imported table has no `work`. Two runs with the same `pairing` were interleaved."""

    run: str
    label: str | None
    layouts: dict[Key, Timing]
    environment: dict[str, Any]
    work: dict[str, Any] | None = None
    pairing: str | None = None
    # Whether its layouts stopped repeating once they were precise.
    stops_early: bool = False


def key_of(variant: Variant, layout: Layout) -> Key:
    """Values are compared as text, which is all that an imported table may have."""
    params = sorted((name, str(value)) for name, value in variant.params.items())
    return repr((variant.rows, params)), layout.id


def timed_run(manifest: Manifest, trials: Sequence[Trial], run: str) -> Timed:
    experiment = manifest.experiment
    log = TrialLog(trials, experiment.measure.baseline)
    cells = (
        raced_cells(log, experiment.grid.baseline(0))
        if manifest.budget_seconds
        else experiment.cells
    )
    layouts = {}
    for cell in cells:
        variant = experiment.variants[cell.variant]
        layouts[key_of(variant, cell.layout)] = timing_of(log, cell, variant)
    work = work_of(experiment.workload, manifest.workload_fingerprint, manifest.data)
    if manifest.groups:
        work["sweep"] = manifest.groups.sweep
    environment = environment_of(manifest.machine, manifest.environment)
    stops_early = (
        bool(experiment.measure.precision) and not manifest.pairing and not manifest.budget_seconds
    )
    return Timed(run, manifest.label, layouts, environment, work, manifest.pairing, stops_early)


def timing_of(log: TrialLog, cell: Cell, variant: Variant) -> Timing:
    if ending := log.fatal_trial(cell):
        return Timing(cell.layout.id, variant, status=ending.status, reason=ending.reason)
    if not (trials := log.counted(cell)):
        return Timing(cell.layout.id, variant, status="planned")
    firsts = (worker.models[0] for trial in trials for worker in trial.workers if worker.models)
    names = {name: None for model in firsts for name in model.phases}
    phases = {name: log.by_repeat(cell, partial(_phase_seconds, name)) for name in names}
    bound = any(trial.status == "cut" for trial in trials)
    memory = max((trial.memory.peak_bytes for trial in trials if trial.memory), default=None)
    seconds, scores = log.seconds(cell), log.scores(cell)
    return Timing(
        cell.layout.id, variant, seconds, phases, bound, peak_memory=memory, scores=scores
    )


def timed_table(manifest: ImportedManifest, table: Sequence[Reported], run: str) -> Timed:
    groups = defaultdict(list)
    for record in table:
        groups[key_of(record.variant, record.layout)].append(record)
    layouts = {
        key: Timing(key[1], own[0].variant, dict(enumerate(r.seconds_per_model for r in own)))
        for key, own in groups.items()
    }
    return Timed(run, manifest.label, layouts, {"cores": manifest.cores, "CPUs": manifest.cpus})


def _phase_seconds(name: str, trial: Trial) -> float | None:
    models = (model for worker in trial.workers for model in worker.models)
    seconds = [model.phases[name] for model in models if name in model.phases]
    return fmean(seconds) if seconds else None


def work_changes(a: Timed, b: Timed) -> list[Difference]:
    return differences(a.work, b.work) if a.work and b.work else []


def environment_changes(a: Timed, b: Timed) -> list[Difference]:
    """The likeliest causes of a slowdown come first."""

    def place(change: Difference) -> int:
        return next(
            (index for index, start in enumerate(_ORDER) if change.key.startswith(start)), -1
        )

    found = differences(a.environment, b.environment)
    if not (a.work and b.work):  # What an imported table lacks is unknown, and not absent.
        found = [change for change in found if change.a is not None and change.b is not None]
    return sorted(found, key=place)


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    found = (Difference(key, a.get(key), b.get(key)) for key in {**a, **b})
    return [change for change in found if change.a != change.b]


def work_of(
    workload: WorkloadSpec | None, fingerprint: str | None, data: DataSummary | None
) -> dict[str, Any]:
    spec: dict[str, Any] = msgspec.to_builtins(workload) or {}
    params = spec.pop("params", {})
    # The code's fingerprint says what is in a file, so its folder doesn't matter.
    for key in ("fit", "setup", "estimator"):
        if spec.get(key):
            spec[key] = re.split(r"[/\\]", spec[key])[-1]
    return (
        {f"workload.{key}": value for key, value in spec.items()}
        | {f"workload.params.{key}": value for key, value in params.items()}
        | {CODE: fingerprint, "data": data and data.fingerprint}
    )


def environment_of(machine: Machine, environment: Environment) -> dict[str, Any]:
    blas = [pool for pool in environment.thread_pools if pool.api == "blas"]
    openmp = [pool for pool in environment.thread_pools if pool.api == "openmp"]
    cards = machine.gpus.cards
    variables = environment.variables.items()
    return (
        environment.packages
        | {name: value for name, value in variables if name not in OVERRULED_VARIABLES}
        | {
            "Python": environment.python,
            "BLAS library": _joined(pool.file for pool in blas),
            "BLAS version": _joined(f"{pool.library} {pool.version}" for pool in blas),
            "BLAS kernel": _joined(pool.kernel for pool in blas),
            "BLAS threading": _joined(pool.threading for pool in blas),
            "OpenMP runtime": _joined(pool.file for pool in openmp),
            "OS": environment.os,
            "CPU model": machine.model,
            "cores": machine.cores,
            "CPUs": len(machine.cpus),
            "CPU quota": machine.quota_cpus,
            "memory": size(machine.memory_bytes),
            "GPUs": ", ".join(card.name or "GPU" for card in cards) or None,
            "GPU driver": machine.gpus.driver,
            "GPU MPS": machine.gpus.mps if cards else None,
        }
    )


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None
