"""A run as `compare` and `history` see it: each layout's time in each repeat, and the setting."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from throughput.analysis.conditions import Difference, differences, environment_of, work_of
from throughput.analysis.ranking import raced_cells
from throughput.analysis.trial_log import TrialLog
from throughput.machine.environment import HARNESS_PACKAGES
from throughput.records.layout import Cell, Layout, Variant
from throughput.records.run import ImportedManifest, Manifest, Reported
from throughput.records.trial import Trial

# A variant's text, in an order that does not depend on how it was written, and a layout's id.
Key = tuple[str, str]


@dataclass(frozen=True)
class Timing:
    """Seconds per model, and each phase's seconds, by repeat. A `bound` was cut short."""

    id: str
    variant: Variant
    seconds: dict[int, float] = field(default_factory=dict)
    phases: dict[str, dict[int, float]] = field(default_factory=dict)
    bound: bool = False
    status: str = "ok"
    reason: str | None = None


@dataclass(frozen=True)
class Timed:
    """An imported table has no `work`. Two runs with the same `pairing` were interleaved."""

    run: str
    label: str | None
    layouts: dict[Key, Timing]
    setting: dict[str, Any]
    work: dict[str, Any] | None = None
    pairing: str | None = None


def key_of(variant: Variant, layout: Layout) -> Key:
    """Values are compared as text, which is all that an imported table may have."""
    params = sorted((name, str(value)) for name, value in variant.params.items())
    return repr((variant.rows, params)), layout.id


def timed_run(manifest: Manifest, trials: Sequence[Trial], run: str) -> Timed:
    experiment, log = manifest.experiment, TrialLog(trials)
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
    setting = environment_of(manifest.machine, manifest.environment)
    return Timed(run, manifest.label, layouts, setting, work, manifest.pairing)


def timing_of(log: TrialLog, cell: Cell, variant: Variant) -> Timing:
    if ending := log.ending(cell):
        return Timing(cell.layout.id, variant, status=ending.status, reason=ending.reason)
    if not (trials := log.counted(cell)):
        return Timing(cell.layout.id, variant, status="planned")
    firsts = (worker.models[0] for trial in trials for worker in trial.workers if worker.models)
    names = {name: None for model in firsts for name in model.phases}
    phases = {name: log.by_repeat(cell, partial(_phase_seconds, name)) for name in names}
    bound = any(trial.status == "cut" for trial in trials)
    return Timing(cell.layout.id, variant, log.seconds(cell), phases, bound)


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


# Facts are ordered by the first of these that their name starts with. Libraries go before them all.
_ORDER = (
    *("Python", "BLAS version", "BLAS kernel", "BLAS", "OPENBLAS_", "MKL_"),
    *("OpenMP", "OMP_", "GOMP_", "KMP_", "MALLOC_"),
    *("OS", "CPU model", "cores", "CPUs", "CPU quota", "memory"),
    *("GPU", "CUDA_", *HARNESS_PACKAGES),
)


def work_changes(a: Timed, b: Timed) -> list[Difference]:
    return differences(a.work, b.work) if a.work and b.work else []


def environment_changes(a: Timed, b: Timed) -> list[Difference]:
    """The likeliest causes of a slowdown come first."""

    def place(each: Difference) -> int:
        return next((at for at, start in enumerate(_ORDER) if each.key.startswith(start)), -1)

    found = differences(a.setting, b.setting)
    if not (a.work and b.work):  # What an imported table lacks is unknown, and not absent.
        found = [each for each in found if each.a is not None and each.b is not None]
    return sorted(found, key=place)
