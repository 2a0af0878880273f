"""Turns one cell's trials into its row of the table."""

from collections.abc import Sequence
from statistics import fmean, median, median_low, stdev

from msgspec.structs import replace

from throughput.analysis.controls import controls_of
from throughput.analysis.results import Latency, Row, Status
from throughput.analysis.telemetry import account_of, per_second, pool
from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Grid
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.records.trial import Model, Trial
from throughput.stats import Interval, estimate, mean_known


def row_of(log: TrialLog, cell: Cell, grid: Grid, machine: Machine) -> Row:
    """Return everything but the verdict, which needs the other rows."""
    layout, trials, ending = cell.layout, log.of(cell), log.ending(cell)
    status: Status = "ok" if trials else "planned"
    if ending and ending.status != "cut":
        status = ending.status
    variant = grid.variants[cell.variant]
    row = Row(
        layout.id,
        layout.workers,
        layout.threads,
        layout.gpus,
        layout.procs_per_gpu,
        variant,
        status,
    )
    if status != "ok":
        return replace(row, reason=ending.reason, cause=ending.cause) if ending else row
    row = _with_use(row, trials, machine)
    row = _with_models(row, log.whole(cell))
    baseline = grid.baseline(cell.variant)
    row = _with_speed(row, log, cell, baseline)
    return replace(
        row,
        efficiency=_efficiency(row, log, baseline, machine),
        account=account_of(log, cell, baseline),
        controls=controls_of(log, cell, baseline),
    )


def _threads(trials: Sequence[Trial]) -> int:
    return median_low(trial.threads or trial.cell.layout.threads for trial in trials)


def _with_use(row: Row, trials: Sequence[Trial], machine: Machine) -> Row:
    threads = _threads(trials)
    return replace(
        row,
        effective_threads=threads,
        oversubscription=row.workers * threads / machine.usable_cpus,
        busy_cpus=per_second([t.telemetry for t in trials if t.telemetry], "cpu_seconds"),
        peak_memory=max((t.memory.peak_bytes for t in trials if t.memory), default=None),
        telemetry=pool(trials),
    )


def _with_models(row: Row, trials: Sequence[Trial]) -> Row:
    workers = [worker for trial in trials for worker in trial.workers]
    models = [model for worker in workers for model in worker.models]
    if not models:
        return row
    seconds = [model.seconds for model in models]
    mean = fmean(seconds)
    spread = stdev(seconds) if len(seconds) > 1 else None
    return replace(
        row,
        models=sum(worker.finished for worker in workers),
        latency=Latency(mean, spread, min(seconds), median(seconds), max(seconds)),
        phases={name: fmean(m.phases.get(name, 0) for m in models) for name in models[0].phases},
        score=_first_score(models),
        startup_seconds=median(_startup_seconds(trial, mean) for trial in trials),
    )


def _first_score(models: Sequence[Model]) -> float | None:
    """Return the score of model 0, which every layout trains, so that the rows can be compared."""
    first = min(model.index for model in models)
    return mean_known(model.score for model in models if model.index == first)


def _startup_seconds(trial: Trial, latency: float) -> float:
    """Starting the workers, their set-up, and what a first model costs beyond a warm one."""
    warm_ups = [worker.warm_up for worker in trial.workers]
    first = fmean(each.setup_seconds + max(0, each.first_seconds - latency) for each in warm_ups)
    return (trial.launch_seconds or 0) + first


def _with_speed(row: Row, log: TrialLog, cell: Cell, baseline: Cell) -> Row:
    bound = any(trial.status == "cut" for trial in log.counted(cell))

    def figures(values: Sequence[float]) -> tuple[float | None, Interval | None]:
        value, interval = estimate(values) if values else (None, None)
        return value, None if bound else interval

    seconds = log.seconds(cell)
    one_gpu = log.seconds(Cell(ONE_GPU, cell.variant)) if row.gpus else {}
    mean, interval = figures(list(seconds.values()))
    boost, boost_interval = figures(list(log.boosts(cell, baseline).values()))
    gpu_boost, gpu_interval = figures(
        [one_gpu[at] / seconds[at] for at in seconds if at in one_gpu]
    )
    each_trial = [trial.seconds_per_model for trial in log.of(cell)]
    return replace(
        row,
        repeats=len(seconds),
        bound=bound,
        seconds_per_model=mean,
        seconds_per_model_interval=interval,
        seconds_per_model_range=(min(each_trial), max(each_trial)),
        boost=boost,
        boost_interval=boost_interval,
        gpu_boost=gpu_boost,
        gpu_boost_interval=gpu_interval,
    )


def _efficiency(row: Row, log: TrialLog, baseline: Cell, machine: Machine) -> float | None:
    if row.gpus:
        return row.gpu_boost and row.gpu_boost / row.gpus
    if row.boost is None or baseline.layout.gpus:
        return None
    own = min(baseline.layout.workers * _threads(log.of(baseline)), machine.usable_cpus)
    return row.boost * own / min(row.demand, machine.usable_cpus)
