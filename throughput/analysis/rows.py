"""Turns one cell's trials into its row of the table, with their telemetry and CPU time pooled.

A cell is one layout (a count of workers, threads and GPUs) of one variant (a choice of data size
and parameters). A boost is a layout's speed ÷ the baseline layout's. A trial's window is its timed
part. A trial that is sure to be slower than its cutoff is cut short, and its time is then only a
bound. Any other that ends well is whole.

The account of CPU time is: allotted = useful + slowdown + throttled + taken + idle. Useful is what
the same models would need at the baseline, and slowdown is what they used beyond that. Throttled
was withheld by a quota, and taken went to other processes or the hypervisor.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, median_low, stdev
from typing import Any

from msgspec.structs import astuple, replace

from throughput.analysis.bandwidth import controls_of
from throughput.analysis.results import Account, Latency, Rates, Row, Status
from throughput.analysis.trial_log import TrialLog, peak_memory_of
from throughput.records.experiment import Grid
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.records.trial import Model, Trial, per_second, pooled_gpu
from throughput.stats import Interval, estimate, max_known, mean_known
from throughput.units import ranges

# A worker is behind in a trial if the fastest has over this many times its rate.
SLOW_WORKER_RATIO = 1.25
# Models differ too, so a worker is called slow only if it is behind in over this share of trials.
_SLOW_WORKER_SHARE = 0.75
# The telemetry's counters, each of which `Rates` gives per second.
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
    """Return a cell's row with all its figures, but no verdict, which needs the other rows."""
    trials = log.trials_of(cell)
    fatal = log.fatal_trial(cell)
    status: Status = "ok" if trials else "planned"
    if fatal and fatal.status != "cut":
        status = fatal.status
    row = Row.of(cell.layout, grid.variants[cell.variant], status)
    if status != "ok":
        return replace(row, reason=fatal.reason, cause=fatal.cause) if fatal else row

    baseline = grid.baseline(cell.variant)
    completed = log.completed(cell)
    row = _with_resource_use(row, trials, machine)
    row = _with_model_figures(row, completed)
    row = _with_worker_figures(row, completed)
    row = _with_speed(row, log, cell, baseline)
    row = _with_estimate(row, log.counted(cell))
    return replace(
        row,
        efficiency=_efficiency(row, log, baseline, machine),
        account=account_of(log, cell, baseline),
        # How much a model slows beside each kind of neighbour, if extra trials measured that.
        controls=controls_of(log, cell, baseline),
    )


def _effective_threads(trials: Sequence[Trial]) -> int:
    """Return how many threads a model really had in most trials, or else how many it asked for."""
    return median_low(trial.threads or trial.cell.layout.threads for trial in trials)


def _with_resource_use(row: Row, trials: Sequence[Trial], machine: Machine) -> Row:
    """Add to a row the threads, CPUs, memory and GPUs that its trials used."""
    threads = _effective_threads(trials)
    windows = [trial.telemetry for trial in trials if trial.telemetry]
    telemetry = pool(trials)
    busy_share = mean_known(card.busy_share for card in telemetry.gpus)
    # With one model on each card, the card's idle time is its wait for the host: `host_share`.
    has_card_alone = row.models_at_once == row.gpus
    return replace(
        row,
        effective_threads=threads,
        oversubscription=row.models_at_once * threads / machine.usable_cpus,
        busy_cpus=per_second(windows, "cpu_seconds"),
        peak_memory=peak_memory_of(trials),
        telemetry=telemetry,
        host_share=1 - busy_share if has_card_alone and busy_share is not None else None,
    )


def _with_model_figures(row: Row, trials: Sequence[Trial]) -> Row:
    """Add to a row its models' number, latency, phases and score, and the time to start."""
    workers = [worker for trial in trials for worker in trial.workers]
    models = [model for worker in workers for model in worker.models]
    if not models:
        return row

    seconds = [model.seconds for model in models]
    mean = fmean(seconds)
    spread = stdev(seconds) if len(seconds) > 1 else None
    phases = {
        name: fmean(model.phases.get(name, 0) for model in models) for name in models[0].phases
    }
    return replace(
        row,
        models=sum(worker.finished for worker in workers),
        latency=Latency(mean, spread, min(seconds), median(seconds), max(seconds)),
        phases=phases,
        score=_first_score(models),
        startup_seconds=median(_startup_seconds(trial, mean) for trial in trials),
    )


def _with_worker_figures(row: Row, trials: Sequence[Trial]) -> Row:
    """Add to a row each worker's mean latency and CPUs, and whether one is clearly slow.

    A command that starts its own pool of workers has no such figures.
    """
    if not trials or trials[0].request.models_per_run:
        return row

    worker_seconds = []
    for records in zip(*(trial.workers for trial in trials), strict=False):
        seconds = sum(record.seconds for record in records)
        models = sum(record.finished for record in records)
        worker_seconds.append(seconds / models)
    slowest = worker_seconds.index(max(worker_seconds))

    def slowest_is_behind(trial: Trial) -> bool:
        best_rate = max(worker.rate for worker in trial.workers)
        return SLOW_WORKER_RATIO * trial.workers[slowest].rate < best_rate

    times_behind = sum(slowest_is_behind(trial) for trial in trials)
    is_often_behind = times_behind > _SLOW_WORKER_SHARE * len(trials)
    # A GPU's worker may train several models at once. Each such stream has a record of its own.
    slots = trials[-1].request.slots
    worker_cpus = [ranges(slot.cpus) for slot in slots for _ in range(row.streams)]
    return replace(
        row,
        worker_seconds=tuple(worker_seconds),
        worker_cpus=tuple(worker_cpus),
        has_slow_worker=is_often_behind and not row.is_oversubscribed,
    )


def _with_estimate(row: Row, trials: Sequence[Trial]) -> Row:
    """Add an estimate of the true time to a row whose time is only a bound.

    The bound is moved by as much as the estimates of its cut trials lie beyond their cutoffs. That
    needs an estimate from every trial that was cut short.
    """
    if not row.bound or not row.seconds_per_model:
        return row
    if not all(trial.estimated_seconds_per_model for trial in trials if trial.status == "cut"):
        return row

    bounds = [trial.seconds_per_model for trial in trials]
    estimates = [trial.estimated_seconds_per_model or trial.seconds_per_model for trial in trials]
    factor = geometric_mean(estimates) / geometric_mean(bounds)
    return replace(
        row,
        estimated_seconds_per_model=row.seconds_per_model * factor,
        estimated_boost=None if row.boost is None else row.boost / factor,
        estimated_range=(min(estimates), max(estimates)),
    )


def _first_score(models: Sequence[Model]) -> float | None:
    """Return the score of model 0, which every layout trains, so that the rows can be compared."""
    first = min(model.index for model in models)
    return mean_known(model.score for model in models if model.index == first)


def _startup_seconds(trial: Trial, latency: float) -> float:
    """Return the time to start and set up the workers, plus a first model's beyond `latency`.

    `latency` is the usual time of one model, which a worker's first model often exceeds.
    """
    warm_ups = [worker.warm_up for worker in trial.workers]
    worker_overhead = fmean(
        warm_up.setup_seconds + max(0, warm_up.first_seconds - latency) for warm_up in warm_ups
    )
    return (trial.launch_seconds or 0) + worker_overhead


def _with_speed(row: Row, log: TrialLog, cell: Cell, baseline: Cell) -> Row:
    """Add to a row its seconds per model, and its boosts over the baseline and over one GPU.

    If a trial was cut short, those are bounds, and have no intervals.
    """
    bound = any(trial.status == "cut" for trial in log.counted(cell))

    def mean_and_interval(values: Sequence[float]) -> tuple[float | None, Interval | None]:
        if not values:
            return None, None
        mean, interval = estimate(values)
        return mean, None if bound else interval

    seconds = log.seconds(cell)
    one_gpu = log.seconds(Cell(ONE_GPU, cell.variant)) if row.gpus else {}
    gpu_boosts = [one_gpu[repeat] / seconds[repeat] for repeat in seconds if repeat in one_gpu]

    mean, interval = mean_and_interval(list(seconds.values()))
    boost, boost_interval = mean_and_interval(list(log.boosts(cell, baseline).values()))
    gpu_boost, gpu_interval = mean_and_interval(gpu_boosts)
    trial_seconds = [trial.seconds_per_model for trial in log.trials_of(cell)]
    return replace(
        row,
        repeats=len(seconds),
        bound=bound,
        seconds_per_model=mean,
        seconds_per_model_interval=interval,
        seconds_per_model_range=(min(trial_seconds), max(trial_seconds)),
        boost=boost,
        boost_interval=boost_interval,
        gpu_boost=gpu_boost,
        gpu_boost_interval=gpu_interval,
    )


def _efficiency(row: Row, log: TrialLog, baseline: Cell, machine: Machine) -> float | None:
    """Return a row's boost as a share of perfect scaling over its GPUs, or else its CPUs.

    Return None if nothing was timed on the same kind of device to compare it with.
    """
    if row.gpus:
        return None if row.gpu_boost is None else row.gpu_boost / row.gpus
    if row.boost is None or baseline.layout.gpus:
        return None

    baseline_demand = baseline.layout.workers * _effective_threads(log.trials_of(baseline))
    baseline_cpus = min(baseline_demand, machine.usable_cpus)
    row_cpus = min(row.demand, machine.usable_cpus)
    return row.boost * baseline_cpus / row_cpus


def cpu_seconds_per_model(trial: Trial) -> float | None:
    """Return the CPU seconds of one model in a whole trial, or None if they could not be read.

    It divides two rates, so that the models in flight at the window's end count for their part.
    """
    if trial.status != "ok" or not trial.telemetry or trial.telemetry.cpu_seconds is None:
        return None
    return trial.telemetry.cpu_seconds / trial.telemetry.seconds * trial.seconds_per_model


def pool(trials: Sequence[Trial]) -> Rates:
    """Combine the telemetry of a cell's trials into rates over all of their timed windows."""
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
    """Return the GPUs' energy for one model, if the trial was whole and every card's was read."""
    if not trial.telemetry or trial.status != "ok":
        return None
    cards = trial.telemetry.gpus
    watts = [card.watts for card in cards if card.watts is not None]
    if not cards or len(watts) < len(cards):
        return None
    return sum(watts) * trial.seconds_per_model


def account_of(log: TrialLog, cell: Cell, baseline: Cell) -> Account | None:
    """Return where a cell's CPU time went, as the mean over its trials, or None if that is unknown.

    CUDA spins while it waits, so layouts with GPUs have no account.
    """
    if cell.layout.gpus or baseline.layout.gpus:
        return None
    accounts = [_trial_account(log, trial, baseline) for trial in log.completed(cell)]
    by_trial = [astuple(account) for account in accounts if account]
    if not by_trial:
        return None

    # Only `taken` may be unknown.
    means: list[Any] = [mean_known(part) for part in zip(*by_trial, strict=True)]
    return Account(*means)


def _trial_account(log: TrialLog, trial: Trial, baseline: Cell) -> Account | None:
    """Return where one trial's CPU time went, or None if that can't be known.

    Every part but idle is measured. Idle is the remainder, so noise can take it below zero.
    """
    window = trial.telemetry
    if not window or window.cpu_seconds is None or not trial.threads:
        return None
    # `trial.threads` is how many threads one model really had.
    cpus = len({cpu for slot in trial.request.slots for cpu in slot.cpus})
    allotted = min(cpus, trial.cell.layout.workers * trial.threads)

    # A model that only sleeps may use no measurable CPU time at all.
    baseline_cpu_seconds = log.at_time_of(trial, baseline, cpu_seconds_per_model)
    if baseline_cpu_seconds is None and log.fatal_trial(baseline):
        return None
    useful = (baseline_cpu_seconds or 0) * window.seconds / trial.seconds_per_model
    throttled = window.throttled_seconds or 0.0

    # `other_seconds` and `steal_seconds` are other processes' and the hypervisor's, on these CPUs.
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
