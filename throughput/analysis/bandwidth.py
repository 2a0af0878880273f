"""Memory bandwidth: the probe's table, and what a layout's controls say of it.

A memory load is a process that streams (reads and writes) large arrays to use up bandwidth. The
probe times such loads by themselves. Controls are trials that find why a layout scales poorly, by
timing one model alone, and beside copies of itself, a CPU-only load and a memory load. A cell is
one layout of workers and threads, for one variant of the work.
"""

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
    """A row of the probe's table: some processes that each stream arrays of one size.

    `cliff` marks a sharp fall from the next smaller size, as when the arrays outgrow a cache.
    """

    processes: int
    bytes_per_process: int
    total_bytes_per_second: float
    process_bytes_per_second: float
    cliff: bool


class Probe(Struct, frozen=True):
    """A machine and its measured memory bandwidth. This is the JSON of the `probe` command."""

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
    """The probe of one host of a cluster. One `typical` host stands for each `kind` of machine."""

    host: str
    kind: int
    typical: bool
    probe: Probe


def summarise_probe(
    machine: Machine, environment: Environment, trials: Sequence[Trial], notes: Sequence[str]
) -> Probe:
    """Turn the probe's trials into its table, ordered by processes and then by size.

    `notes` are further warnings.
    """
    rows: list[Bandwidth] = []
    for trial in sorted(trials, key=lambda trial: (len(trial.workers), trial.request.stream_bytes)):
        processes = len(trial.workers)
        total = bytes_per_second(trial)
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
    """Return the total bandwidth of a probe's processes.

    A memory load is timed as if it trained models, each being `stream_passes` passes over its
    `stream_bytes` of arrays.
    """
    return trial.request.stream_bytes * trial.request.stream_passes / trial.seconds_per_model


def controls_of(log: TrialLog, cell: Cell, baseline: Cell) -> Controls | None:
    """Return how much each kind of neighbour slows a cell's model, or None with no whole round.

    A round has each control trial, and a probe of memory with one process and with several. Trials
    are compared within a round, where they are seconds apart, and the medians are taken.

    On a shared VM, other tenants use memory bandwidth too, so the limit changes from second to
    second. A round in which the probe met no limit says nothing of a loss that the limit caused.
    The probe chooses the rounds, as choosing by the model's own cost would select for its noise.
    """
    costs = {kind: _cpu_seconds_by_round(log.completed(cell, kind)) for kind in CONTROLS}
    probes = log.completed(cell, "probe")
    lone_probes = {trial.request.repeat: trial for trial in probes if len(trial.workers) == 1}
    joint_probes = {trial.request.repeat: trial for trial in probes if len(trial.workers) > 1}
    rounds = sorted(set(lone_probes).intersection(joint_probes, *costs.values()))
    if not rounds:
        return None

    processes = len(joint_probes[rounds[0]].workers)
    lone_bandwidth = {repeat: bytes_per_second(lone_probes[repeat]) for repeat in rounds}
    joint_bandwidth = {repeat: bytes_per_second(joint_probes[repeat]) for repeat in rounds}
    contended_rounds = [
        repeat
        for repeat in rounds
        if joint_bandwidth[repeat] < GOOD_EFFICIENCY * processes * lone_bandwidth[repeat]
    ]
    used_rounds = contended_rounds or rounds

    alone_boosts = []
    for trial in log.completed(cell, "alone"):
        baseline_seconds = log.at_time_of(trial, baseline, lambda other: other.seconds_per_model)
        if baseline_seconds:
            alone_boosts.append(baseline_seconds / trial.seconds_per_model)

    def medians_of(repeats: Sequence[int]) -> Controls:
        def slowdown(kind: Kind) -> float:
            return median(costs[kind][repeat] / costs["alone"][repeat] for repeat in repeats)

        return Controls(
            rounds=len(rounds),
            rounds_used=len(used_rounds),
            beside_copies=slowdown(COPIES),
            beside_cpu_load=slowdown(CPU_LOAD),
            beside_memory_load=slowdown(MEMORY_LOAD),
            alone_boost=median(alone_boosts) if alone_boosts else None,
            processes=processes,
            one_process_bytes_per_second=median(lone_bandwidth[repeat] for repeat in repeats),
            total_bytes_per_second=median(joint_bandwidth[repeat] for repeat in repeats),
        )

    for_bandwidth = sum(points_to_bandwidth(medians_of([repeat])) for repeat in rounds)
    return replace(medians_of(used_rounds), rounds_for_bandwidth=for_bandwidth)


def _cpu_seconds_by_round(trials: Sequence[Trial]) -> dict[int, float]:
    """Return the CPU seconds a model of each trial's first worker, where they could be read.

    The first worker is the one whose model a control times. A request's `repeat` is its round.
    """
    by_round = {}
    for trial in trials:
        window = trial.telemetry
        if not window or not window.worker_cpu_seconds:
            continue
        cpu_seconds = window.worker_cpu_seconds[0] / window.seconds / trial.workers[0].rate
        if cpu_seconds:
            by_round[trial.request.repeat] = cpu_seconds
    return by_round


def probed_bandwidth(log: TrialLog, baseline: Cell) -> tuple[ProbedBandwidth, ...]:
    """Return the machine's memory bandwidth at each number of processes, the fewest first.

    A run files these probe trials under its `baseline` cell.
    """
    probes = log.completed(baseline, "probe")
    totals = {len(trial.workers): bytes_per_second(trial) for trial in probes}
    return tuple(ProbedBandwidth(processes, total) for processes, total in sorted(totals.items()))


def beside_load(
    log: TrialLog, baseline: Cell, variant: Variant, probed: Sequence[ProbedBandwidth]
) -> BesideLoad | None:
    """Return how memory loads slow a variant's model, and the bandwidth that its models leave.

    `probed` is the idle machine's bandwidth. Return None if the slowdown was not measured.
    """
    # In a "loaded" trial the first worker trains models, and every other is a memory load.
    loaded_trials = log.completed(baseline, "loaded")
    slowdowns = []
    for trial in loaded_trials:
        slowdown = _slowdown_under_load(trial, log.completed(baseline))
        if slowdown:
            slowdowns.append(slowdown)
    if not slowdowns:
        return None
    loads = len(loaded_trials[0].workers) - 1
    result = BesideLoad(variant, loads, geometric_mean(slowdowns))

    # In these trials the last worker is the only memory load, and the others train models.
    one_load_trials = [
        trial
        for trial in log.trials
        if trial.request.kind == "spare"
        and trial.cell.variant == baseline.variant
        and trial.status == "ok"
    ]
    if not one_load_trials and loads == 1:
        one_load_trials = loaded_trials
    if not one_load_trials or not probed or probed[0].processes != 1:
        return result

    load_bandwidth = geometric_mean(
        trial.request.stream_bytes * trial.request.stream_passes * trial.workers[-1].rate
        for trial in one_load_trials
    )
    room = min(1, load_bandwidth / probed[0].total_bytes_per_second)  # Any more than all is noise.
    return replace(result, room=room, room_models=len(one_load_trials[0].workers) - 1)


def _slowdown_under_load(loaded: Trial, baselines: Sequence[Trial]) -> float | None:
    """Return the time of a trial's models ÷ that of the same ones in the baseline just before it.

    Return None if the two trials have no model in common.
    """
    earlier = [trial for trial in baselines if trial.timestamp <= loaded.timestamp]
    workers = earlier[-1].workers if earlier else ()
    seconds_alone = {model.index: model.seconds for worker in workers for model in worker.models}
    common = [model for model in loaded.workers[0].models if model.index in seconds_alone]
    if not common:
        return None

    total_loaded = sum(model.seconds for model in common)
    total_alone = sum(seconds_alone[model.index] for model in common)
    return total_loaded / total_alone
