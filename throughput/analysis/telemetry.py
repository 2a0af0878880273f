"""Pools the telemetry of a layout's trials, and accounts for its CPU time.

The account is: allotted = useful + slowdown + throttled + taken + idle.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from throughput.analysis.results import Account, Rates
from throughput.analysis.trial_log import TrialLog
from throughput.records.layout import Cell
from throughput.records.trial import GpuTelemetry, Telemetry, Trial
from throughput.stats import max_known, mean_known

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


def per_second(windows: Sequence[Telemetry], field: str) -> float | None:
    known = [(total, w.seconds) for w in windows if (total := getattr(w, field)) is not None]
    return sum(total for total, _ in known) / sum(span for _, span in known) if known else None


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
        gpus=tuple(map(_pool_card, cards.values())),
        **{f"{field}_per_second": per_second(windows, field) for field in _COUNTED},
    )


def _joules_per_model(trial: Trial) -> float | None:
    cards = trial.telemetry.gpus if trial.telemetry and trial.status == "ok" else ()
    watts = [card.watts for card in cards if card.watts is not None]
    return sum(watts) * trial.seconds_per_model if watts and len(watts) == len(cards) else None


def _pool_card(readings: Sequence[GpuTelemetry]) -> GpuTelemetry:
    causes = [each.throttled_by for each in readings if each.throttled_by is not None]
    others = max_known(each.processes_before for each in readings)
    return GpuTelemetry(
        uuid=readings[0].uuid,
        busy_share=mean_known(each.busy_share for each in readings),
        memory_busy_share=mean_known(each.memory_busy_share for each in readings),
        memory_bytes=max_known(each.memory_bytes for each in readings),
        temperature_celsius=max_known(each.temperature_celsius for each in readings),
        watts=mean_known(each.watts for each in readings),
        clock_hertz=mean_known(each.clock_hertz for each in readings),
        memory_clock_hertz=mean_known(each.memory_clock_hertz for each in readings),
        throttled_by=tuple(sorted(set().union(*causes))) if causes else None,
        memory_before_bytes=max_known(each.memory_before_bytes for each in readings),
        processes_before=None if others is None else int(others),
    )


def account_of(log: TrialLog, cell: Cell, baseline: Cell) -> Account | None:
    """Average the accounts of a cell's trials. CUDA spins while it waits, so GPUs have none."""
    if cell.layout.gpus or baseline.layout.gpus:
        return None
    accounts = [found for t in log.whole(cell) if (found := _account(log, t, baseline))]
    if not accounts:
        return None
    return Account(
        allotted_cpus=fmean(each.allotted_cpus for each in accounts),
        useful=fmean(each.useful for each in accounts),
        slowdown=fmean(each.slowdown for each in accounts),
        throttled=fmean(each.throttled for each in accounts),
        taken=mean_known(each.taken for each in accounts),
        idle=fmean(each.idle for each in accounts),
    )


def _account(log: TrialLog, trial: Trial, baseline: Cell) -> Account | None:
    """Every part but idle is measured. Idle is the remainder, so noise can take it below zero."""
    window = trial.telemetry
    if not window or window.cpu_seconds is None or not trial.threads:
        return None
    cpus = len({cpu for slot in trial.request.slots for cpu in slot.cpus})
    allotted = min(cpus, trial.cell.layout.workers * trial.threads)
    # A model that only sleeps may use no measurable CPU time at all.
    model_seconds = log.at_time_of(trial, baseline, cpu_seconds_per_model)
    if model_seconds is None and log.ending(baseline):
        return None
    useful = (model_seconds or 0) * window.seconds / trial.seconds_per_model
    throttled = window.throttled_seconds or 0.0

    taken = None
    if window.other_seconds is not None and window.steal_seconds is not None:
        # Another process takes a CPU from us only while one of our threads is waiting for it.
        waited = window.other_seconds
        if window.wait_seconds is not None:
            waited = window.wait_seconds - throttled
        taken = window.steal_seconds * allotted / cpus + max(0, min(window.other_seconds, waited))

    whole = allotted * window.seconds
    return Account(
        allotted_cpus=allotted,
        useful=useful / whole,
        slowdown=(window.cpu_seconds - useful) / whole,
        throttled=throttled / whole,
        taken=None if taken is None else taken / whole,
        idle=(whole - window.cpu_seconds - throttled - (taken or 0)) / whole,
    )
