"""Warnings about a machine's set-up and about a measurement: reasons to trust a table less.

A trial is a few seconds of timed training at one cell: a layout of workers and threads, for one
variant of the work. A row has a cell's figures. A boost is a layout's speed ÷ the baseline
layout's. A trial that is far too slow is cut short, and its row's time is then only a `bound`. A
layout is oversubscribed if it has more threads than CPUs.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from throughput.analysis.results import Row
from throughput.analysis.trial_log import TrialLog
from throughput.machine.environment import OVERRULED_VARIABLES
from throughput.records.experiment import Grid
from throughput.records.layout import Cell
from throughput.records.machine import Environment, Machine
from throughput.records.run import Manifest
from throughput.records.trial import Trial, per_second
from throughput.stats import MIN_REPEATS_FOR_INTERVAL
from throughput.units import duration, figure, listing, size

# A machine is busy if other work uses over this many CPUs, and over this share of them all.
BUSY_CPUS = 0.2
BUSY_SHARE = 0.05
# Work is confined to too few CPUs if over this many threads wait for one, for each worker.
CONFINED_WAITING = 0.4
# Times that differ by over this ratio, within a trial or among the baseline's, have drifted.
DRIFT_RATIO = 1.25
# A layout whose trials differ by over this ratio is erratic.
ERRATIC_RATIO = 2
SHORT_MODEL_SECONDS = 0.005
# Scores may differ by this much, since sums are taken in another order with other threads.
SCORE_TOLERANCE = 0.002
# A GPU also samples rows differently from a CPU.
GPU_SCORE_TOLERANCE = 0.02
# A trend within a trial needs this many models in each half.
_MIN_MODELS_PER_HALF = 3
# A boost of over this many times the usable CPUs is too good, whatever its interval.
_TOO_GOOD_RATIO = 1.1
# Models that keep less than this share of the CPUs busy, with more workers than CPUs, are waiting.
_WAITING_BUSY_SHARE = 0.8

# OpenBLAS's x86 kernels, by the widest vector instructions that each uses. For its Zen and
# Haswell kernels on a CPU with AVX-512 the loss is far smaller, but they are still older ones.
_KERNELS_WITHIN = {
    "sse4_2": (
        "atom barcelona bobcat core2 dunnington katmai nano nehalem northwood opteron penryn "
        "prescott"
    ),
    "avx": "bulldozer piledriver sandybridge steamroller",
    "avx2": "excavator haswell zen",
}
# For each of those levels: the wider instructions that it leaves unused, the widest first.
_WIDER = {"sse4_2": ("avx512f", "avx2", "avx"), "avx": ("avx512f", "avx2"), "avx2": ("avx512f",)}


def warnings(manifest: Manifest, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Yield every warning about a measured run, in the order in which its report lists them."""
    grid = manifest.experiment.grid
    machine = manifest.machine
    yield from setup_warnings(machine, manifest.environment)
    yield from _run_warnings(manifest, log)

    measured = {cell: row for cell, row in rows.items() if row.status == "ok"}
    if not measured:
        return
    measured_rows = list(measured.values())
    yield from _cpu_time_warnings(log, machine.usable_cpus)
    yield from _confinement_warnings(measured_rows, len(manifest.environment.thread_pools))

    baselines = [grid.baseline(variant) for variant in range(len(grid.variants))]
    uneven_baselines = [baseline for baseline in baselines if log.uneven_latencies(baseline)]
    if uneven_baselines:
        seconds = log.uneven_latencies(uneven_baselines[0])
        yield (
            f"Models differ widely: at the baseline they took from {duration(min(seconds))} to "
            f"{duration(max(seconds))}. More repeats see more of them, and narrow the intervals."
        )
    # Uneven models make times vary by themselves.
    uneven_variants = {baseline.variant for baseline in uneven_baselines}
    even = {cell: row for cell, row in measured.items() if cell.variant not in uneven_variants}
    yield from _unsteadiness_warnings(log, even)

    yield from _interruption_warnings(log, measured)
    yield from _numa_warnings(machine, log, measured)
    yield from _stall_warnings(log, measured)
    for baseline in baselines:
        if baseline in measured:
            yield from _baseline_warnings(measured[baseline], baseline.variant in uneven_variants)
    yield from _too_good_warnings(measured_rows, machine.usable_cpus)
    yield from _score_warnings(grid, log, measured)
    yield from _gpu_warnings(measured_rows)
    if max(row.repeats for row in measured_rows) < MIN_REPEATS_FOR_INTERVAL:
        yield f"With fewer than {MIN_REPEATS_FOR_INTERVAL} repeats there are no intervals."


def _interruption_warnings(log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Warn of trials that were run again, as the machine was paused or a worker was killed."""
    paused = [
        rows[cell].title for cell in rows if any(trial.pauses for trial in log.trials_of(cell))
    ]
    if paused:
        yield (
            f"The machine was paused during a trial at {listing(paused)}. Such a trial is dropped "
            "and measured again."
        )

    killed = [
        rows[cell].title for cell in rows if any(trial.kills for trial in log.trials_of(cell))
    ]
    if killed:
        yield (
            f"A worker was killed during a trial at {listing(killed)}, which was measured again. "
            "If you did not do that, memory may have run out, and your own jobs may be killed too."
        )


def _stall_warnings(log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Warn of trials that are left out of the figures as passing stalls."""
    stalled = [
        rows[cell].title for cell in rows if len(log.counted(cell)) < len(log.trials_of(cell))
    ]
    if stalled:
        yield (
            f"A trial stalled at {listing(stalled)}: it was cut short for being far slower than "
            "the others, and is left out of the figures. Your own jobs may stall too."
        )


def _run_warnings(manifest: Manifest, log: TrialLog) -> Iterator[str]:
    """Warn if a tuning overran its budget, or if a run did not time the groups that it names.

    `tune` has a budget of time. A sweep with `key_columns` trains a model for each group of rows,
    so those are the models to time.
    """
    # A run of release 0.2.0 has only `startup_seconds`, which is a part of `setup_seconds`.
    before_trials = manifest.setup_seconds or manifest.startup_seconds or 0
    spent = before_trials + sum(trial.wall_seconds for trial in log.trials)
    if manifest.budget_seconds and spent > manifest.budget_seconds:
        yield (
            f"Start-up and the fewest trials took {duration(spent)}, over the budget of "
            f"{duration(manifest.budget_seconds)}. Give it more time, or a smaller model."
        )
    section = manifest.experiment.sweep
    if section and section.key_columns and not manifest.groups:
        yield "This run timed one model of all rows, and not the groups' own. Measure again."


def _cpu_time_warnings(log: TrialLog, usable_cpus: float) -> Iterator[str]:
    """Warn if the workers' CPU time could not be read, or if other work kept the machine busy."""
    windows = [trial.telemetry for trial in log.trials if trial.telemetry]
    if all(window.cpu_seconds is None for window in windows):
        yield "The workers' CPU time could not be read, so few causes of a loss can be named."
    load = sum(per_second(windows, field) or 0 for field in ("outside_seconds", "steal_seconds"))
    if load > max(BUSY_CPUS, BUSY_SHARE * usable_cpus):
        yield (
            f"The machine was busy: other work used {load:.1f} CPUs on average. "
            "Measure again when it is quiet."
        )


def _numa_warnings(machine: Machine, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Warn of layouts in which the threads of one model are on several NUMA nodes."""
    node_of = {cpu.id: cpu.node for cpu in machine.cpus}

    def spans_nodes(cell: Cell) -> bool:
        request = log.trials_of(cell)[0].request
        # A command that starts its own pool has one slot for many models.
        if request.models_per_run or cell.layout.threads == 1:
            return False
        nodes_by_slot = ({node_of.get(cpu) for cpu in slot.cpus} for slot in request.slots)
        return any(len(nodes) > 1 for nodes in nodes_by_slot)

    spanning = [row.title for cell, row in rows.items() if spans_nodes(cell)]
    if spanning:
        yield (
            f"At {listing(spanning)} the threads of one model span NUMA nodes, so some of them "
            "read memory that is far away. That may be a part of any loss there."
        )


def _confinement_warnings(rows: Sequence[Row], pools: int) -> Iterator[str]:
    """Warn of work that starts more threads or processes than its layout gives it CPUs for.

    Each of the libraries' `pools` has the layout's threads, which spin for a while when idle. So
    they may wait for each other, as NumPy's and SciPy's do, through no fault of the work.
    """

    def waits_for_itself(row: Row) -> bool:
        telemetry = row.telemetry
        caused_by_others = (telemetry.outside_cpus or 0) + (telemetry.throttled_cpus or 0)
        waiting = (telemetry.waiting_threads or 0) - caused_by_others
        allowed = CONFINED_WAITING + max(0, pools - 1) * (row.threads - 1)
        return not row.is_oversubscribed and waiting > allowed * row.models_at_once

    confined = [row.title for row in rows if waits_for_itself(row)]
    if confined:
        yield (
            f"At {listing(confined)} a model runs more threads or processes of its own than it "
            "has CPUs, so they took turns and could show no gain. Make the size of its pool "
            "{threads} (job.threads in a function), and vary threads in [[grid]]."
        )


def _unsteadiness_warnings(log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Warn of times that differ widely between trials, never settled, or drift within each.

    A worker has settled if its models stopped getting faster during its warm-up.
    """
    unsettled = []
    drifting = []
    for cell, row in rows.items():
        trials = log.completed(cell)
        workers = [worker for trial in trials for worker in trial.workers]
        if sum(worker.warm_up.settled is False for worker in workers) > len(workers) / 2:
            unsettled.append(row.title)

        trial_trends = [_trend(trial) for trial in trials]
        trends = [trend for trend in trial_trends if trend]
        if trends and (min(trends) > DRIFT_RATIO or max(trends) < 1 / DRIFT_RATIO):
            drifting.append((row.title, median(trends)))

    erratic = [row for row in rows.values() if _is_erratic(row)]
    if erratic:
        low, high = erratic[0].seconds_per_model_range or (0, 0)
        yield (
            f"Trials differ over {ERRATIC_RATIO}-fold at {listing([row.title for row in erratic])}"
            f" ({figure(low)} to {figure(high)} s a model at the first), so neither the rate nor "
            "the limit says much there. Measure again when the machine is quiet."
        )
    if unsettled:
        yield (
            f"Times never settled at {listing(unsettled)}: they were still falling when the "
            "warm-up ended. Raise seconds in [measure]."
        )
    if drifting:
        _, first_trend = drifting[0]
        yield (
            f"Times drifted within each trial at {listing([title for title, _ in drifting])}: "
            f"later models took {first_trend:.2f}× as long as the first. The rate depends on "
            "how long a worker has run; look for a leak or a cache."
        )


def _is_erratic(row: Row) -> bool:
    """Whether a row's trials differ widely enough for a warning.

    Oversubscribed layouts always do, and their own table shows it, so they are left out.
    """
    low, high = row.seconds_per_model_range or (1, 1)
    return high > ERRATIC_RATIO * low and not row.bound and not row.is_oversubscribed


def _trend(trial: Trial) -> float | None:
    """Return the mean time of the first worker's later models ÷ that of its earlier ones.

    Return None if it has too few models.
    """
    seconds = [model.seconds for model in trial.workers[0].models]
    half = len(seconds) // 2
    if half < _MIN_MODELS_PER_HALF:
        return None
    return fmean(seconds[half:]) / fmean(seconds[:half])


def _baseline_warnings(row: Row, is_uneven: bool) -> Iterator[str]:
    """Warn if a baseline's models are very short, or else if its time drifted between trials.

    With `is_uneven`, the models themselves differ widely, so such a change is no drift.
    """
    span = row.seconds_per_model_range
    if row.latency and row.latency.mean < SHORT_MODEL_SECONDS:
        yield (
            f"Models at {row.title} take only {duration(row.latency.mean)}, too short to say much "
            "about real training. Use more rows or more rounds."
        )
    elif not is_uneven and span and span[1] > DRIFT_RATIO * span[0]:
        yield (
            f"The baseline {row.title} drifted between {figure(span[0])} and {figure(span[1])} s a "
            "model. Boosts are paired in time and suffer less from that than the seconds do."
        )


def _too_good_warnings(rows: Sequence[Row], usable_cpus: float) -> Iterator[str]:
    """Warn of the highest boost that is surely more than the number of usable CPUs.

    N CPUs should give at most N times the speed of one, so more suggests a slowed baseline.
    """

    def is_too_good(row: Row) -> bool:
        if row.gpus or row.bound:
            return False
        # Models that wait leave their CPUs to others, so more workers than CPUs explain it.
        waits = row.busy_cpus is not None and row.busy_cpus < usable_cpus * _WAITING_BUSY_SHARE
        if waits and row.workers > usable_cpus:
            return False
        low = row.boost_interval[0] if row.boost_interval else 0
        return low > usable_cpus or (row.boost or 0) > _TOO_GOOD_RATIO * usable_cpus

    too_good = [row for row in rows if is_too_good(row)]
    if too_good:
        top = max(too_good, key=lambda row: row.boost or 0)
        yield (
            f"The boost of {top.boost:.2f} at {top.title} is above the core count, with "
            f"{usable_cpus:g} usable CPUs. That can be real if models wait or share a cache; "
            "otherwise something slowed the baseline."
        )


def _score_warnings(grid: Grid, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    """Warn of layouts at which a model's score differs from the same model's at the baseline."""
    scores_by_cell = {cell: log.scores(cell) for cell in rows}
    titles = []
    examples = []
    for cell, scores in scores_by_cell.items():
        baseline = grid.baseline(cell.variant)
        baseline_scores = scores_by_cell.get(baseline, {})
        same_device = bool(cell.layout.gpus) == bool(baseline.layout.gpus)
        tolerance = SCORE_TOLERANCE if same_device else GPU_SCORE_TOLERANCE
        for index in sorted(scores.keys() & baseline_scores.keys()):
            score = scores[index]
            expected = baseline_scores[index]
            if abs(score - expected) > tolerance * max(1, abs(expected)):
                titles.append(rows[cell].title)
                examples.append(f"model {index} scored {score:.4g} against {expected:.4g}")
                break

    if titles:
        yield (
            f"Scores differ from the baseline's at {listing(titles)}: at {titles[0]}, "
            f"{examples[0]}. Check that every layout does the same work, and that seeds depend "
            "on the model's index alone."
        )


def _gpu_warnings(rows: Sequence[Row]) -> Iterator[str]:
    """Warn of GPUs that were slowed by heat, did nothing, or had someone else's work on them."""
    readings = [(row, card) for row in rows for card in row.telemetry.gpus]
    hot = dict.fromkeys(
        row.title for row, card in readings if "thermal" in (card.throttled_by or ())
    )
    if hot:
        yield f"A GPU was slowed by heat at {listing(list(hot))}. Check its cooling."

    idle = dict.fromkeys(row.title for row, card in readings if card.busy_share == 0)
    if idle:
        yield (
            f"A GPU did nothing at {listing(list(idle))}, so those figures are of CPUs. Check that "
            "the model trains on the device that it is given."
        )

    shared = {card.uuid: card for _, card in readings if card.processes_before}
    for card in shared.values():
        held = f", holding {size(card.memory_before_bytes)}" if card.memory_before_bytes else ""
        yield f"Someone else's work was on {card.uuid}{held}. GPU rows may be too slow."


def setup_warnings(machine: Machine, environment: Environment) -> Iterator[str]:
    """Yield the warnings that need no trial: of the machine, OpenBLAS and exported variables."""
    yield from machine.limitations

    openblas_pools = [pool for pool in environment.thread_pools if pool.library == "openblas"]
    for kernel in sorted({pool.kernel for pool in openblas_pools if pool.kernel}):
        unused = _unused_instructions(kernel, machine)
        if unused:
            instructions = unused.upper().removesuffix("F")  # The flag of AVX512 is "avx512f".
            is_forced = "OPENBLAS_CORETYPE" in environment.variables
            advice = "Unset OPENBLAS_CORETYPE." if is_forced else "Upgrade NumPy and SciPy."
            yield (
                f"OpenBLAS runs its {kernel} kernels, which are for an older CPU than this one and "
                f"leave {instructions} unused. {advice}"
            )

    # These would set thread counts or bind threads against the layout, so workers don't get them.
    overruled = [name for name in environment.variables if name in OVERRULED_VARIABLES]
    if overruled:
        settings = ", ".join(f"{name}={environment.variables[name]}" for name in overruled)
        yield (
            f"Workers ignore the exported {settings}, so that each layout is what it says. "
            "Your own jobs will obey it."
        )


def _unused_instructions(kernel: str, machine: Machine) -> str | None:
    """Return the CPU's flag for the widest vector instructions that an OpenBLAS kernel lacks."""
    for level, kernels in _KERNELS_WITHIN.items():
        if kernel.lower() in kernels.split():
            return next((flag for flag in _WIDER[level] if flag in machine.vector_flags), None)
    return None
