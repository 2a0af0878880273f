"""Turns one cell's trials into its row of the table, with their telemetry and CPU time pooled.

The account of CPU time is: allotted = useful + slowdown + throttled + taken + idle.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, median_low, stdev
from typing import Any

from msgspec.structs import astuple, replace

from throughput.analysis.bandwidth import controls_of
from throughput.analysis.results import Account, Latency, Rates, Row, Status
from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Grid
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.records.trial import Model, Trial, per_second, pooled_gpu
from throughput.stats import Interval, estimate, max_known, mean_known
from throughput.units import ranges

SLOW_WORKER_RATIO = 1.25
_COUNTED = (
    "voluntary_switches",
    "involuntary_switches",
    "minor_faults",
    "major_faults",
    "disk_read_bytes",
    "disk_write_bytes",
    "network_received_bytes",
    "network_sent_bytes",
)


def row_of(log: TrialLog, cell: Cell, grid: Grid, machine: Machine) -> Row:
    """Return everything but the verdict, which needs the other rows."""
    layout, trials, ending = cell.layout, log.of(cell), log.fatal_trial(cell)
    status: Status = "ok" if trials else "planned"
    if ending and ending.status != "cut":
        status = ending.status
    row = Row.of(layout, grid.variants[cell.variant], status)
    if status != "ok":
        return replace(row, reason=ending.reason, cause=ending.cause) if ending else row
    row = _with_use(row, trials, machine)
    row = _with_workers(_with_models(row, log.completed(cell)), log.completed(cell))
    baseline = grid.baseline(cell.variant)
    row = _with_estimate(_with_speed(row, log, cell, baseline), log.counted(cell))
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
    telemetry = pool(trials)
    busy_share = mean_known(card.busy_share for card in telemetry.gpus)
    has_card_alone = row.models_at_once == row.gpus
    return replace(
        row,
        effective_threads=threads,
        oversubscription=row.models_at_once * threads / machine.usable_cpus,
        busy_cpus=per_second([t.telemetry for t in trials if t.telemetry], "cpu_seconds"),
        peak_memory=max((t.memory.peak_bytes for t in trials if t.memory), default=None),
        telemetry=telemetry,
        host_share=1 - busy_share if has_card_alone and busy_share is not None else None,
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


def _with_workers(row: Row, trials: Sequence[Trial]) -> Row:
    if not trials or trials[0].request.models_per_run:
        return row
    by_worker = zip(*(trial.workers for trial in trials), strict=False)
    seconds = tuple(sum(w.seconds for w in own) / sum(w.finished for w in own) for own in by_worker)
    slowest = seconds.index(max(seconds))
    slots = trials[-1].request.slots
    # Models differ too, so one worker must be behind again and again.
    behind = [
        SLOW_WORKER_RATIO * trial.workers[slowest].rate < max(w.rate for w in trial.workers)
        for trial in trials
    ]
    return replace(
        row,
        worker_seconds=seconds,
        worker_cpus=tuple(ranges(slot.cpus) for slot in slots for _ in range(row.streams)),
        has_slow_worker=sum(behind) > 0.75 * len(trials) and not row.is_oversubscribed,
    )


def _with_estimate(row: Row, trials: Sequence[Trial]) -> Row:
    """Move a bound by as much as the estimates of its cut trials lie beyond their cutoffs."""
    if not row.bound or not row.seconds_per_model:
        return row
    if not all(trial.estimated_seconds_per_model for trial in trials if trial.status == "cut"):
        return row
    each_trial = [t.estimated_seconds_per_model or t.seconds_per_model for t in trials]
    factor = geometric_mean(each_trial) / geometric_mean(t.seconds_per_model for t in trials)
    return replace(
        row,
        estimated_seconds_per_model=row.seconds_per_model * factor,
        estimated_boost=row.boost and row.boost / factor,
        estimated_range=(min(each_trial), max(each_trial)),
    )


def _first_score(models: Sequence[Model]) -> float | None:
    """Return the score of model 0, which every layout trains, so that the rows can be compared."""
    first = min(model.index for model in models)
    return mean_known(model.score for model in models if model.index == first)


def _startup_seconds(trial: Trial, latency: float) -> float:
    """Starting the workers, their set-up, and what a first model costs beyond a warm one."""
    warm_ups = [worker.warm_up for worker in trial.workers]
    first = fmean(
        warm_up.setup_seconds + max(0, warm_up.first_seconds - latency) for warm_up in warm_ups
    )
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
        [one_gpu[repeat] / seconds[repeat] for repeat in seconds if repeat in one_gpu]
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


def cpu_seconds_per_model(trial: Trial) -> float | None:
    """Divide two rates, so that the models in flight at the window's end count for their part."""
    if trial.status != "ok" or not trial.telemetry or trial.telemetry.cpu_seconds is None:
        return None
    return trial.telemetry.cpu_seconds / trial.telemetry.seconds * trial.seconds_per_model


def pool(trials: Sequence[Trial]) -> Rates:
    windows = [trial.telemetry for trial in trials if trial.telemetry]
    cards = defaultdict(list)
    for window in windows:
        for card in window.gpus:
            cards[card.uuid].append(card)
    return Rates(
        cpu_seconds_per_model=mean_known(map(cpu_seconds_per_model, trials)),
        waiting_threads=per_second(windows, "wait_seconds"),
        throttled_cpus=per_second(windows, "throttled_seconds"),
        steal_cpus=per_second(windows, "steal_seconds"),
        outside_cpus=per_second(windows, "outside_seconds"),
        clock_hertz=mean_known(window.clock_hertz for window in windows),
        temperature_celsius=max_known(window.temperature_celsius for window in windows),
        gpu_joules_per_model=mean_known(map(_joules_per_model, trials)),
        gpus=tuple(map(pooled_gpu, cards.values())),
        **{f"{field}_per_second": per_second(windows, field) for field in _COUNTED},
    )


def _joules_per_model(trial: Trial) -> float | None:
    cards = trial.telemetry.gpus if trial.telemetry and trial.status == "ok" else ()
    watts = [card.watts for card in cards if card.watts is not None]
    return sum(watts) * trial.seconds_per_model if watts and len(watts) == len(cards) else None


def account_of(log: TrialLog, cell: Cell, baseline: Cell) -> Account | None:
    """Average the accounts of a cell's trials. CUDA spins while it waits, so GPUs have none."""
    if cell.layout.gpus or baseline.layout.gpus:
        return None
    accounts = [found for t in log.completed(cell) if (found := _account(log, t, baseline))]
    # Only `taken` may be unknown.
    means: list[Any] = [mean_known(part) for part in zip(*map(astuple, accounts), strict=True)]
    return Account(*means) if accounts else None


def _account(log: TrialLog, trial: Trial, baseline: Cell) -> Account | None:
    """Every part but idle is measured. Idle is the remainder, so noise can take it below zero."""
    window = trial.telemetry
    if not window or window.cpu_seconds is None or not trial.threads:
        return None
    cpus = len({cpu for slot in trial.request.slots for cpu in slot.cpus})
    allotted = min(cpus, trial.cell.layout.workers * trial.threads)
    # A model that only sleeps may use no measurable CPU time at all.
    model_seconds = log.at_time_of(trial, baseline, cpu_seconds_per_model)
    if model_seconds is None and log.fatal_trial(baseline):
        return None
    useful = (model_seconds or 0) * window.seconds / trial.seconds_per_model
    throttled = window.throttled_seconds or 0.0

    taken = None
    if window.other_seconds is not None:
        # Another process takes a CPU from us only while one of our threads is waiting for it.
        waited = window.other_seconds
        if window.wait_seconds is not None:
            waited = window.wait_seconds - throttled
        stolen = (window.steal_seconds or 0) * allotted / cpus
        taken = stolen + max(0, min(window.other_seconds, waited))

    whole = allotted * window.seconds
    return Account(
        allotted_cpus=allotted,
        useful=useful / whole,
        slowdown=(window.cpu_seconds - useful) / whole,
        throttled=throttled / whole,
        taken=None if taken is None else taken / whole,
        idle=(whole - window.cpu_seconds - throttled - (taken or 0)) / whole,
    )
