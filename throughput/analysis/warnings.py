"""Warnings about a machine's set-up and about a measurement: reasons to trust a table less."""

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

BUSY_CPUS, BUSY_SHARE = 0.2, 0.05
CONFINED_WAITING = 0.4  # Threads, for each worker.
DRIFT_RATIO, ERRATIC_RATIO = 1.25, 2
SHORT_MODEL_SECONDS = 0.005
# Sums are taken in another order with other threads, and a GPU also samples rows differently.
SCORE_TOLERANCE, GPU_SCORE_TOLERANCE = 0.002, 0.02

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
_WIDER = {"sse4_2": ("avx512f", "avx2", "avx"), "avx": ("avx512f", "avx2"), "avx2": ("avx512f",)}


def warnings(manifest: Manifest, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    grid = manifest.experiment.grid
    measured = {cell: row for cell, row in rows.items() if row.status == "ok"}
    yield from setup_warnings(manifest.machine, manifest.environment)
    yield from _of_the_run(manifest, log)
    if not measured:
        return
    yield from _of_cpu_time(log, manifest.machine.usable_cpus)
    yield from _confined(list(measured.values()), len(manifest.environment.thread_pools))
    baselines = [grid.baseline(variant) for variant in range(len(grid.variants))]
    uneven = {cell.variant: found for cell in baselines if (found := log.uneven_latencies(cell))}
    for seconds in list(uneven.values())[:1]:
        yield (
            f"Models differ widely: at the baseline they took from {duration(min(seconds))} to "
            f"{duration(max(seconds))}. More repeats see more of them, and narrow the intervals."
        )
    yield from _unsteady(log, {c: r for c, r in measured.items() if c.variant not in uneven})
    if paused := [r.title for c, r in measured.items() if any(t.pauses for t in log.of(c))]:
        yield (
            f"The machine was paused during a trial at {listing(paused)}. Such a trial is dropped "
            "and measured again."
        )
    if killed := [r.title for c, r in measured.items() if any(t.kills for t in log.of(c))]:
        yield (
            f"A worker was killed during a trial at {listing(killed)}, which was measured again. "
            "If you did not do that, memory may have run out, and your own jobs may be killed too."
        )
    yield from _across_nodes(manifest.machine, log, measured)
    if stalled := [r.title for c, r in measured.items() if len(log.counted(c)) < len(log.of(c))]:
        yield (
            f"A trial stalled at {listing(stalled)}: it was cut short for being far slower than "
            "the others, and is left out of the figures. Your own jobs may stall too."
        )
    for baseline in baselines:
        if baseline in measured:
            yield from _baseline_warnings(measured[baseline], baseline.variant in uneven)
    yield from _too_good(list(measured.values()), manifest.machine.usable_cpus)
    yield from _scores_differ(grid, log, measured)
    yield from _gpu_warnings(list(measured.values()))
    if max(row.repeats for row in measured.values()) < MIN_REPEATS_FOR_INTERVAL:
        yield f"With fewer than {MIN_REPEATS_FOR_INTERVAL} repeats there are no intervals."


def _of_the_run(manifest: Manifest, log: TrialLog) -> Iterator[str]:
    spent = (manifest.startup_seconds or 0) + sum(trial.wall_seconds for trial in log.trials)
    if manifest.budget_seconds and spent > manifest.budget_seconds:
        yield (
            f"Start-up and the fewest trials took {duration(spent)}, over the budget of "
            f"{duration(manifest.budget_seconds)}. Give it more time, or a smaller model."
        )
    section = manifest.experiment.sweep
    if section and section.key_columns and not manifest.groups:
        yield "This run timed one model of all rows, and not the groups' own. Measure again."


def _of_cpu_time(log: TrialLog, usable_cpus: float) -> Iterator[str]:
    windows = [trial.telemetry for trial in log.trials if trial.telemetry]
    if all(window.cpu_seconds is None for window in windows):
        yield "The workers' CPU time could not be read, so few causes of a loss can be named."
    load = sum(per_second(windows, field) or 0 for field in ("outside_seconds", "steal_seconds"))
    if load > max(BUSY_CPUS, BUSY_SHARE * usable_cpus):
        yield (
            f"The machine was busy: other work used {load:.1f} CPUs on average. "
            "Measure again when it is quiet."
        )


def _across_nodes(machine: Machine, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    node_of = {cpu.id: cpu.node for cpu in machine.cpus}

    def spans(cell: Cell) -> bool:
        request = log.of(cell)[0].request
        nodes = ({node_of.get(cpu) for cpu in slot.cpus} for slot in request.slots)
        is_one_model = not request.models_per_run and cell.layout.threads > 1
        return is_one_model and any(len(own) > 1 for own in nodes)

    if spanning := [row.title for cell, row in rows.items() if spans(cell)]:
        yield (
            f"At {listing(spanning)} the threads of one model span NUMA nodes, so some of them "
            "read memory that is far away. That may be a part of any loss there."
        )


def _confined(rows: Sequence[Row], pools: int) -> Iterator[str]:
    """Find work that starts more threads or processes than its layout gives it CPUs for.

    Each of the libraries' `pools` has the layout's threads, which spin for a while when idle. So
    they may wait for each other, as NumPy's and SciPy's do, through no fault of the work.
    """

    def waits_for_itself(row: Row) -> bool:
        load = row.telemetry
        others = (load.outside_cpus or 0) + (load.throttled_cpus or 0)
        waiting = (load.waiting_threads or 0) - others
        allowed = CONFINED_WAITING + max(0, pools - 1) * (row.threads - 1)
        return not row.is_oversubscribed and waiting > allowed * row.models_at_once

    if confined := [row.title for row in rows if waits_for_itself(row)]:
        yield (
            f"At {listing(confined)} a model runs more threads or processes of its own than it "
            "has CPUs, so they took turns and could show no gain. Make the size of its pool "
            "{threads} (job.threads in a function), and vary threads in [[grid]]."
        )


def _unsteady(log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    unsettled, drifting = [], []
    for cell, row in rows.items():
        trials = log.completed(cell)
        workers = [worker for trial in trials for worker in trial.workers]
        if sum(worker.warm_up.settled is False for worker in workers) > len(workers) / 2:
            unsettled.append(row.title)
        trends = [trend for trial in trials if (trend := _trend(trial))]
        if trends and (min(trends) > DRIFT_RATIO or max(trends) < 1 / DRIFT_RATIO):
            drifting.append((row.title, median(trends)))
    if erratic := [row for row in rows.values() if _is_erratic(row)]:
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
        yield (
            f"Times drifted within each trial at {listing([title for title, _ in drifting])}: "
            f"later models took {drifting[0][1]:.2f}× as long as the first. The rate depends on "
            "how long a worker has run; look for a leak or a cache."
        )


def _is_erratic(row: Row) -> bool:
    """Oversubscribed threads always are, and their own table shows it."""
    low, high = row.seconds_per_model_range or (1, 1)
    return high > ERRATIC_RATIO * low and not row.bound and not row.is_oversubscribed


def _trend(trial: Trial) -> float | None:
    """Compare the second half of the first worker's models with the first half."""
    seconds = [model.seconds for model in trial.workers[0].models]
    half = len(seconds) // 2
    return fmean(seconds[half:]) / fmean(seconds[:half]) if half >= 3 else None


def _baseline_warnings(row: Row, is_uneven: bool) -> Iterator[str]:
    if row.latency and row.latency.mean < SHORT_MODEL_SECONDS:
        yield (
            f"Models at {row.title} take only {duration(row.latency.mean)}, too short to say much "
            "about real training. Use more rows or more rounds."
        )
    elif (
        not is_uneven and (span := row.seconds_per_model_range) and span[1] > DRIFT_RATIO * span[0]
    ):
        yield (
            f"The baseline {row.title} drifted between {figure(span[0])} and {figure(span[1])} s a "
            "model. Boosts are paired in time and suffer less from that than the seconds do."
        )


def _too_good(rows: Sequence[Row], usable_cpus: float) -> Iterator[str]:
    def surely_above(row: Row) -> bool:
        low = row.boost_interval[0] if row.boost_interval else 0
        # Models that wait leave their CPUs to others, so more workers than CPUs explain it.
        if (
            row.workers > usable_cpus
            and row.busy_cpus is not None
            and row.busy_cpus < usable_cpus * 0.8
        ):
            return False
        return low > usable_cpus or (row.boost or 0) > 1.1 * usable_cpus

    if above := [row for row in rows if not row.gpus and not row.bound and surely_above(row)]:
        top = max(above, key=lambda row: row.boost or 0)
        yield (
            f"The boost of {top.boost:.2f} at {top.title} is above the core count, with "
            f"{usable_cpus:g} usable CPUs. That can be real if models wait or share a cache; "
            "otherwise something slowed the baseline."
        )


def _scores_differ(grid: Grid, log: TrialLog, rows: Mapping[Cell, Row]) -> Iterator[str]:
    scores = {cell: log.scores(cell) for cell in rows}
    differing = []
    for cell, own in scores.items():
        baseline = grid.baseline(cell.variant)
        base = scores.get(baseline, {})
        same_device = bool(cell.layout.gpus) == bool(baseline.layout.gpus)
        tolerance = SCORE_TOLERANCE if same_device else GPU_SCORE_TOLERANCE
        for index in sorted(own.keys() & base.keys()):
            if abs(own[index] - base[index]) > tolerance * max(1, abs(base[index])):
                differing.append((rows[cell].title, index, own[index], base[index]))
                break
    if differing:
        title, index, score, expected = differing[0]
        titles = [found[0] for found in differing]
        yield (
            f"Scores differ from the baseline's at {listing(titles)}: at "
            f"{title}, model {index} scored {score:.4g} against {expected:.4g}. Check that every "
            "layout does the same work, and that seeds depend on the model's index alone."
        )


def _gpu_warnings(rows: Sequence[Row]) -> Iterator[str]:
    readings = [(row, card) for row in rows for card in row.telemetry.gpus]
    if hot := {row.title: None for row, card in readings if "thermal" in (card.throttled_by or ())}:
        yield f"A GPU was slowed by heat at {listing(list(hot))}. Check its cooling."
    if idle := {row.title: None for row, card in readings if card.busy_share == 0}:
        yield (
            f"A GPU did nothing at {listing(list(idle))}, so those figures are of CPUs. Check that "
            "the model trains on the device that it is given."
        )
    shared = {card.uuid: card for _, card in readings if card.processes_before}
    for card in shared.values():
        held = f", holding {size(card.memory_before_bytes)}" if card.memory_before_bytes else ""
        yield f"Someone else's work was on {card.uuid}{held}. GPU rows may be too slow."


def setup_warnings(machine: Machine, environment: Environment) -> Iterator[str]:
    yield from machine.limitations
    kernels = {pool.kernel for pool in environment.thread_pools if pool.library == "openblas"}
    for kernel in sorted(filter(None, kernels)):
        if unused := _unused_instructions(kernel, machine):
            forced = "OPENBLAS_CORETYPE" in environment.variables
            yield (
                f"OpenBLAS runs its {kernel} kernels, which are for an older CPU than this one and "
                f"leave {unused.upper().removesuffix('F')} unused. "
                + ("Unset OPENBLAS_CORETYPE." if forced else "Upgrade NumPy and SciPy.")
            )
    if overruled := [name for name in environment.variables if name in OVERRULED_VARIABLES]:
        settings = ", ".join(f"{name}={environment.variables[name]}" for name in overruled)
        yield (
            f"Workers ignore the exported {settings}, so that each layout is what it says. "
            "Your own jobs will obey it."
        )


def _unused_instructions(kernel: str, machine: Machine) -> str | None:
    level = next(
        (flag for flag, names in _KERNELS_WITHIN.items() if kernel.lower() in names.split()), ""
    )
    return next((flag for flag in _WIDER.get(level, ()) if flag in machine.vector_flags), None)
