"""Memory bandwidth: the probe's table, and what a layout's controls say of it."""

from collections.abc import Sequence
from statistics import geometric_mean, median

from msgspec import Struct
from msgspec.structs import replace

from throughput.analysis.cache_or_bandwidth import points_to_bandwidth
from throughput.analysis.results import GOOD_EFFICIENCY, BesideLoad, Controls, ProbedBandwidth
from throughput.analysis.trial_log import TrialLog
from throughput.analysis.warnings import setup_warnings
from throughput.records.layout import Cell, Variant
from throughput.records.machine import Environment, Machine
from throughput.records.run import Transfer
from throughput.records.trial import CONTROLS, COPIES, CPU_LOAD, MEMORY_LOAD, Kind, Trial

# A fall to less than this share of the bandwidth at the next smaller size is a cliff.
CLIFF_SHARE = 0.75


class Bandwidth(Struct, frozen=True):
    processes: int
    bytes_per_process: int
    total_bytes_per_second: float
    process_bytes_per_second: float
    cliff: bool


class Probe(Struct, frozen=True):
    """The JSON of `probe`."""

    cpus: int
    cores: int
    gpus: int
    bandwidth: tuple[Bandwidth, ...]
    warnings: tuple[str, ...]
    machine: Machine
    environment: Environment
    # On a cluster, where the fields above are those of the first typical host.
    hosts: "tuple[HostProbe, ...]" = ()
    lost_hosts: tuple[str, ...] = ()
    transfers: tuple[Transfer, ...] = ()


class HostProbe(Struct, frozen=True):
    """The `typical` host stands for its kind."""

    host: str
    kind: int
    typical: bool
    probe: Probe


def summarise_probe(
    machine: Machine, environment: Environment, trials: Sequence[Trial], notes: Sequence[str]
) -> Probe:
    rows: list[Bandwidth] = []
    for trial in sorted(trials, key=lambda trial: (len(trial.workers), trial.request.stream_bytes)):
        processes, total = len(trial.workers), bytes_per_second(trial)
        smaller = rows[-1] if rows and rows[-1].processes == processes else None
        cliff = smaller is not None and total < CLIFF_SHARE * smaller.total_bytes_per_second
        rows.append(
            Bandwidth(processes, trial.request.stream_bytes, total, total / processes, cliff)
        )
    return Probe(
        cpus=len(machine.cpus),
        cores=machine.cores,
        gpus=len(machine.gpus.cards),
        bandwidth=tuple(rows),
        warnings=(*setup_warnings(machine, environment), *notes),
        machine=machine,
        environment=environment,
    )


def bytes_per_second(trial: Trial) -> float:
    """Return the total bandwidth of a probe's processes."""
    return trial.request.stream_bytes * trial.request.stream_passes / trial.seconds_per_model


def controls_of(log: TrialLog, cell: Cell, baseline: Cell) -> Controls | None:
    """Compare within each whole round, whose trials are seconds apart, and take the medians.

    On a shared VM, other tenants use memory bandwidth too, so the limit changes from second to
    second. A round in which the probe met no limit says nothing of a loss that the limit caused.
    The probe chooses the rounds, as choosing by the model's own cost would select for its noise.
    """
    cost = {
        kind: {t.request.repeat: spent for t in log.completed(cell, kind) if (spent := _cost(t))}
        for kind in CONTROLS
    }
    probes = log.completed(cell, "probe")
    one = {t.request.repeat: t for t in probes if len(t.workers) == 1}
    many = {t.request.repeat: t for t in probes if len(t.workers) > 1}
    rounds = sorted(set(one).intersection(many, *cost.values()))
    if not rounds:
        return None
    processes = len(many[rounds[0]].workers)
    used = [
        repeat
        for repeat in rounds
        if bytes_per_second(many[repeat])
        < GOOD_EFFICIENCY * processes * bytes_per_second(one[repeat])
    ] or rounds

    boosts = [
        base / trial.seconds_per_model
        for trial in log.completed(cell, "alone")
        if (base := log.at_time_of(trial, baseline, lambda other: other.seconds_per_model))
    ]

    def medians_of(repeats: Sequence[int]) -> Controls:
        def slowdown(kind: Kind) -> float:
            return median(cost[kind][repeat] / cost["alone"][repeat] for repeat in repeats)

        return Controls(
            rounds=len(rounds),
            rounds_used=len(used),
            beside_copies=slowdown(COPIES),
            beside_cpu_load=slowdown(CPU_LOAD),
            beside_memory_load=slowdown(MEMORY_LOAD),
            alone_boost=median(boosts) if boosts else None,
            processes=processes,
            one_process_bytes_per_second=median(bytes_per_second(one[own]) for own in repeats),
            total_bytes_per_second=median(bytes_per_second(many[own]) for own in repeats),
        )

    for_bandwidth = sum(points_to_bandwidth(medians_of([repeat])) for repeat in rounds)
    return replace(medians_of(used), rounds_for_bandwidth=for_bandwidth)


def _cost(trial: Trial) -> float | None:
    """Return the CPU seconds of one model in the first slot."""
    if not trial.telemetry or not trial.telemetry.worker_cpu_seconds:
        return None
    return trial.telemetry.worker_cpu_seconds[0] / trial.telemetry.seconds / trial.workers[0].rate


def probed_bandwidth(log: TrialLog, baseline: Cell) -> tuple[ProbedBandwidth, ...]:
    """Return the machine's bandwidth from one process to all."""
    totals = {len(t.workers): bytes_per_second(t) for t in log.completed(baseline, "probe")}
    return tuple(ProbedBandwidth(*pair) for pair in sorted(totals.items()))


def beside_load(
    log: TrialLog, baseline: Cell, variant: Variant, probed: Sequence[ProbedBandwidth]
) -> BesideLoad | None:
    if not (trials := log.completed(baseline, "loaded")):
        return None
    slowdowns = [found for trial in trials if (found := _slowdown(trial, log.completed(baseline)))]
    if not slowdowns:
        return None
    result = BesideLoad(variant, len(trials[0].workers) - 1, geometric_mean(slowdowns))
    spare = [
        t for t in log.trials if t.request.kind == "spare" and t.cell.variant == baseline.variant
    ]
    beside_one = [t for t in spare if t.status == "ok"] or (trials if result.loads == 1 else [])
    if not beside_one or not probed or probed[0].processes != 1:
        return result
    got = geometric_mean(
        trial.request.stream_bytes * trial.request.stream_passes * trial.workers[-1].rate
        for trial in beside_one
    )
    room = min(1, got / probed[0].total_bytes_per_second)  # Any more than all of it is noise.
    return replace(result, room=room, room_models=len(beside_one[0].workers) - 1)


def _slowdown(loaded: Trial, baselines: Sequence[Trial]) -> float | None:
    """Compare a trial's models with the same ones in the baseline's trial just before it."""
    earlier = [trial for trial in baselines if trial.timestamp <= loaded.timestamp]
    workers = earlier[-1].workers if earlier else ()
    alone = {model.index: model.seconds for worker in workers for model in worker.models}
    both = [model for model in loaded.workers[0].models if model.index in alone]
    return sum(m.seconds for m in both) / sum(alone[m.index] for m in both) if both else None
