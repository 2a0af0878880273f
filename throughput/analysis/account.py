"""The CPU-time account: allotted = useful + slowdown + throttled + taken + idle."""

from statistics import fmean

from throughput.analysis.ledger import Ledger
from throughput.analysis.rates import cpu_seconds_per_model
from throughput.analysis.results import Account
from throughput.records.layout import Cell
from throughput.records.trial import Trial
from throughput.stats import mean_known


def account_of(ledger: Ledger, cell: Cell, baseline: Cell) -> Account | None:
    """Average the accounts of a cell's trials. CUDA spins while it waits, so GPUs have none."""
    if cell.layout.gpus or baseline.layout.gpus:
        return None
    accounts = [found for t in ledger.whole(cell) if (found := _account(ledger, t, baseline))]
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


def _account(ledger: Ledger, trial: Trial, baseline: Cell) -> Account | None:
    """Every part but idle is measured. Idle is the remainder, so noise can take it below zero."""
    window = trial.telemetry
    if not window or window.cpu_seconds is None or not trial.threads:
        return None
    cpus = len({cpu for slot in trial.request.slots for cpu in slot.cpus})
    allotted = min(cpus, trial.cell.layout.workers * trial.threads)
    # A model that only sleeps may use no measurable CPU time at all.
    model_seconds = ledger.at_time_of(trial, baseline, cpu_seconds_per_model)
    if model_seconds is None and ledger.ending(baseline):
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
