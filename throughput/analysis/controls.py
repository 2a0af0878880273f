"""What the neighbour controls and the bandwidth probe say of one layout."""

from statistics import median

from throughput.analysis.results import GOOD_EFFICIENCY, Controls
from throughput.analysis.trial_log import TrialLog
from throughput.records.layout import Cell
from throughput.records.trial import CONTROLS, Trial


def bytes_per_second(trial: Trial) -> float:
    """Return the total bandwidth of a probe's processes."""
    return trial.request.stream_bytes * trial.request.stream_passes / trial.seconds_per_model


def controls_of(log: TrialLog, cell: Cell, baseline: Cell) -> Controls | None:
    """Compare within each whole round, whose trials are seconds apart, and take the medians.

    On a VM the wall comes and goes, and a round without it says nothing of a loss that it caused.
    The probe chooses the rounds, as choosing by the model's own cost would select for its noise.
    """
    cost = {
        kind: {t.request.repeat: spent for t in log.whole(cell, kind) if (spent := _cost(t))}
        for kind in CONTROLS
    }
    probes = log.whole(cell, "probe")
    one = {t.request.repeat: t for t in probes if len(t.workers) == 1}
    many = {t.request.repeat: t for t in probes if len(t.workers) > 1}
    rounds = sorted(set(one).intersection(many, *cost.values()))
    if not rounds:
        return None
    processes = len(many[rounds[0]].workers)
    used = [
        at
        for at in rounds
        if bytes_per_second(many[at]) < GOOD_EFFICIENCY * processes * bytes_per_second(one[at])
    ] or rounds
    twins, spinners, streamers = (
        median(cost[kind][at] / cost["alone"][at] for at in used) for kind in CONTROLS[1:]
    )
    boosts = [
        base / trial.seconds_per_model
        for trial in log.whole(cell, "alone")
        if (base := log.at_time_of(trial, baseline, lambda other: other.seconds_per_model))
    ]
    return Controls(
        rounds=len(rounds),
        rounds_used=len(used),
        twins=twins,
        spinners=spinners,
        streamers=streamers,
        alone_boost=median(boosts) if boosts else None,
        processes=processes,
        one_process_bytes_per_second=median(bytes_per_second(one[at]) for at in used),
        total_bytes_per_second=median(bytes_per_second(many[at]) for at in used),
    )


def _cost(trial: Trial) -> float | None:
    """Return the CPU seconds of one model in the first slot."""
    if not trial.telemetry or not trial.telemetry.worker_cpu_seconds:
        return None
    return trial.telemetry.worker_cpu_seconds[0] / trial.telemetry.seconds / trial.workers[0].rate
