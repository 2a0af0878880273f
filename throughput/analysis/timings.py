"""A run as `compare` and `history` see it: its times by repeat, its work and its environment.

A cell is one layout (a count of workers, threads and GPUs) of one variant (a choice of data size
and parameters). A repeat is one timed trial of every cell. A run's work is what it trained, and its
environment is the software and machine. A phase is a part of a model that the workload times by
name.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct, field

from throughput.analysis.ranking import raced_cells
from throughput.analysis.trial_log import TrialLog, peak_memory_of
from throughput.machine.environment import HARNESS_PACKAGES, OVERRULED_VARIABLES
from throughput.records.experiment import WorkloadSpec
from throughput.records.layout import Cell, Layout, OfLayout, Variant
from throughput.records.machine import Environment, Machine
from throughput.records.run import DataSummary, ImportedManifest, Manifest, Reported
from throughput.records.trial import Trial
from throughput.units import size

# A variant's text, in an order that does not depend on how it was written, and a layout's id.
Key = tuple[str, str]

# The key, among the facts of a run's work, of the fingerprint of its code.
CODE = "workload code"


class Difference(Struct, frozen=True):
    """A fact about the work or the environment, with its value in run A and in run B."""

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
    """One layout's seconds per model in one run, and each phase's seconds, by repeat.

    With `bound`, a trial was cut short, so the layout is at least this slow.
    """

    seconds: dict[int, float] = field(default_factory=dict)
    phases: dict[str, dict[int, float]] = field(default_factory=dict)
    bound: bool = False
    status: str = "ok"
    reason: str | None = None
    peak_memory: int | None = None
    # By the model's index.
    scores: dict[int, float] = field(default_factory=dict)


class RunTimings(Struct, frozen=True):
    """One run's timings, with the facts about its work and its environment by name.

    An imported table has no `work`. Two runs with the same `pairing` were interleaved.
    """

    run: str
    label: str | None
    layouts: dict[Key, Timing]
    environment: dict[str, Any]
    work: dict[str, Any] | None = None
    pairing: str | None = None
    # Whether its layouts stopped repeating once they were precise.
    stops_early: bool = False


def key_of(variant: Variant, layout: Layout) -> Key:
    """Return the key that matches a layout of a variant across runs.

    Values are compared as text, which is all that an imported table may have.
    """
    params = sorted((name, str(value)) for name, value in variant.params.items())
    return repr((variant.rows, params)), layout.id


def timed_run(manifest: Manifest, trials: Sequence[Trial], run: str) -> RunTimings:
    """Return the timings, work and environment of the measured run in the folder `run`."""
    experiment = manifest.experiment
    log = TrialLog(trials, experiment.measure.baseline)
    # Only `tune` has a budget. It chooses its layouts as it goes, so its trials name the cells.
    is_tuning = bool(manifest.budget_seconds)
    cells = raced_cells(log, experiment.grid.baseline(0)) if is_tuning else experiment.cells
    layouts = {}
    for cell in cells:
        variant = experiment.variants[cell.variant]
        layouts[key_of(variant, cell.layout)] = timing_of(log, cell, variant)

    work = work_of(experiment.workload, manifest.workload_fingerprint, manifest.data)
    if manifest.groups:
        # The run timed a model for each group of rows. This is a hash of what is done for each.
        work["sweep"] = manifest.groups.sweep
    environment = environment_of(manifest.machine, manifest.environment)
    # `precision` stops repeats early only in a plain grid, not in `compare`'s pairs or in `tune`.
    stops_early = bool(experiment.measure.precision) and not manifest.pairing and not is_tuning
    return RunTimings(
        run, manifest.label, layouts, environment, work, manifest.pairing, stops_early
    )


def timing_of(log: TrialLog, cell: Cell, variant: Variant) -> Timing:
    """Return a cell's times by repeat or, if it has none, only its status.

    A failure or a skip leaves it with none. So does having no trial yet, which is "planned".
    """
    fatal = log.fatal_trial(cell)
    if fatal:
        return Timing(cell.layout.id, variant, status=fatal.status, reason=fatal.reason)
    # This leaves out a trial that only stalled by chance.
    trials = log.counted(cell)
    if not trials:
        return Timing(cell.layout.id, variant, status="planned")

    workers = [worker for trial in trials for worker in trial.workers]
    first_models = [worker.models[0] for worker in workers if worker.models]
    phase_names = dict.fromkeys(name for model in first_models for name in model.phases)
    return Timing(
        cell.layout.id,
        variant,
        seconds=log.seconds(cell),
        phases={name: log.by_repeat(cell, partial(_phase_seconds, name)) for name in phase_names},
        bound=any(trial.status == "cut" for trial in trials),
        peak_memory=peak_memory_of(trials),
        scores=log.scores(cell),
    )


def timed_table(manifest: ImportedManifest, table: Sequence[Reported], run: str) -> RunTimings:
    """Return the timings of an imported table, whose rows for the same layout count as repeats."""
    layouts: dict[Key, Timing] = {}
    for record in table:
        key = key_of(record.variant, record.layout)
        timing = layouts.setdefault(key, Timing(record.layout.id, record.variant))
        repeat = len(timing.seconds)
        timing.seconds[repeat] = record.seconds_per_model
    return RunTimings(
        run, manifest.label, layouts, {"cores": manifest.cores, "CPUs": manifest.cpus}
    )


def _phase_seconds(name: str, trial: Trial) -> float | None:
    """Return the mean seconds of one phase in a trial's models, or None if none has that phase."""
    models = (model for worker in trial.workers for model in worker.models)
    seconds = [model.phases[name] for model in models if name in model.phases]
    return fmean(seconds) if seconds else None


def work_changes(a: RunTimings, b: RunTimings) -> list[Difference]:
    """Return how two runs' work differs. Nothing is known to, if either is an imported table."""
    return differences(a.work, b.work) if a.work and b.work else []


def environment_changes(a: RunTimings, b: RunTimings) -> list[Difference]:
    """Return how two runs' environments differ, the likeliest causes of a slowdown first."""

    def rank(change: Difference) -> int:
        for index, prefix in enumerate(_ORDER):
            if change.key.startswith(prefix):
                return index
        return -1

    changes = differences(a.environment, b.environment)
    if not a.work or not b.work:  # What an imported table lacks is unknown, and not absent.
        changes = [change for change in changes if change.a is not None and change.b is not None]
    return sorted(changes, key=rank)


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    """Return the keys whose values differ between two mappings. A missing value counts as None."""
    all_keys = {**a, **b}
    return [Difference(key, a.get(key), b.get(key)) for key in all_keys if a.get(key) != b.get(key)]


def work_of(
    workload: WorkloadSpec | None, fingerprint: str | None, data: DataSummary | None
) -> dict[str, Any]:
    """Return, by name, the facts that say what a run trained: its settings, code and data.

    `fingerprint` is that of the workload's code.
    """
    spec: dict[str, Any] = msgspec.to_builtins(workload) or {}
    params = spec.pop("params", {})
    # The code's fingerprint says what is in a file, so its folder doesn't matter.
    for key in ("fit", "setup", "estimator"):
        if spec.get(key):
            spec[key] = re.split(r"[/\\]", spec[key])[-1]
    return (
        {f"workload.{key}": value for key, value in spec.items()}
        | {f"workload.params.{key}": value for key, value in params.items()}
        | {CODE: fingerprint, "data": data.fingerprint if data else None}
    )


def environment_of(machine: Machine, environment: Environment) -> dict[str, Any]:
    """Return, by name, the facts about a run's software and machine that may change its speed.

    `OVERRULED_VARIABLES`, such as thread counts, are left out because workers ignore them.
    """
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
    """List the distinct names in order, with commas, or return None if there are none."""
    distinct = {name for name in names if name}
    return ", ".join(sorted(distinct)) or None
