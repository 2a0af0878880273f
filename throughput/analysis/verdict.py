"""Names what limits a layout, and says what to do about it.

The rules are tried in order, and the first that fits decides. Each takes a `Case`, and returns
its evidence as a clause if it fits, or else None. The evidence quotes the figure that decided.

A rule reads `case.row`, a `results.Row`, in which any figure may be None. A rule that comes before
"none" in `_RULES` applies even to a layout that scales well.

A layout divides a machine among models, as `8x2` is 8 workers with 2 threads each. A row has one
layout's figures, for one variant of the work. Its boost is its speed ÷ the baseline layout's, and
its efficiency is that as a share of perfect scaling. Its `demand` is its threads in all, and its
`account` says where its CPU time went. With `bound`, a trial was cut short, so the layout is at
least that slow. Streams are the models that one GPU process trains at once.

Controls are extra trials that time one model alone, and beside copies of itself, a CPU-only load
and a memory load (a process that only uses up bandwidth). Each round of them includes the probe,
which shows how well memory loads themselves scale.
"""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from throughput.analysis.cache_or_bandwidth import (
    far_beyond_bandwidth,
    is_cache_or_bandwidth,
    points_to_cache,
)
from throughput.analysis.results import GOOD_EFFICIENCY, Limit, Row
from throughput.placement import is_pinned, place
from throughput.records.machine import Machine
from throughput.stats import mean_known
from throughput.units import bandwidth, figure, listing, plural

# Under this efficiency, a loss is too large to put down to noise.
POOR_EFFICIENCY = 0.75
# A layout that kept fewer CPUs than this busy was stalled.
STALLED_CPUS = 0.8
# Above this efficiency, an oversubscribed layout has gained more than its CPUs alone could give.
OVERSUBSCRIBED_GAIN = 1.25
# A card is saturated if it is this busy, and more models at once gain less than this ratio.
SATURATED_BUSY = 0.9
SATURATED_GAIN = 1.1
# Processes lose by taking turns if they have under this share of one's rate, on a card this busy.
TIME_SLICED_GAIN = 0.95
TIME_SLICED_BUSY = 0.5
# The least waiting that counts, as a share of the busy CPUs.
NOTABLE_WAITING = 0.1
# The least throttling that counts, in CPUs.
NOTABLE_THROTTLING = 0.02
# A layout with this share of the cores busy shows how the machine does just before it shares any.
_NEARLY_ALL_CORES = 0.75
# Threads may be spinning if this share of their CPUs' time went on more work than the baseline's.
_SPINNING_SHARE = 0.25

# For each limit: the headline of its finding, and what to do about it.
_ADVICE: dict[Limit, tuple[str, str]] = {
    "gpu-time-slicing": (
        "Processes take turns on the GPU",
        "Give each card one process, and train several models on its threads, as in the layout "
        "1x1@1gpu,streams=4. For a program that needs its own process, try NVIDIA's MPS.",
    ),
    "gpu-saturated": (
        "The GPU is saturated",
        "If streams gain nothing either, only more or faster cards will help.",
    ),
    "cpu-quota": ("The CPU quota binds", "Ask for a larger quota, or run fewer threads in all."),
    "oversubscription": ("The CPUs are oversubscribed", "Keep workers × threads within {cpus}."),
    "interference": ("Other work got in the way", "Measure again when the machine is quiet."),
    "threading-overhead": ("Threads scale poorly", "Use fewer threads a model, and more workers."),
    "waiting": ("Workers wait", "Look for a lock, a disk or a network that they share."),
    "slow-cores": ("Some cores are slower", "They still add to the rate, but count them for less."),
    "hyperthreading": ("Sibling CPUs add little", "Plan capacity by cores, not by CPUs."),
    "shared-cache": (
        "Models push each other out of the cache",
        "Use fewer workers, a smaller working set, or a CPU with more cache for each core.",
    ),
    "memory-bandwidth": (
        "Memory bandwidth is the limit",
        "More cores won't help; more memory channels, more machines or smaller data types will.",
    ),
    "unexplained": ("A loss is unexplained", "More repeats or longer trials may settle it."),
}


class Case(Struct, frozen=True):
    """All that a verdict rests on: a measured `row`, its variant's measured `rows` and baseline."""

    row: Row
    baseline: Row
    rows: Sequence[Row]
    machine: Machine

    def similar_rows(self, condition: Callable[[Row], bool]) -> list[Row]:
        """Return the rows with this row's threads, GPUs and settings that meet a condition."""
        _, _, settings = self.row.id.partition(",")
        return [
            other
            for other in self.rows
            if other.threads == self.row.threads
            and other.gpus == self.row.gpus
            and other.id.partition(",")[2] == settings
            and condition(other)
        ]

    @property
    def one_worker_row(self) -> Row | None:
        """The row of this layout with only one worker, if that was measured."""
        rows = self.similar_rows(lambda other: other.workers == 1)
        return rows[0] if rows else None

    @property
    def loss(self) -> float:
        """The share of perfect scaling that the row falls short by."""
        return 1 - (self.row.efficiency or 0)

    def is_mostly_explained_by(self, partial_loss: float) -> bool:
        """Whether one cause's loss, as a share of perfect scaling, is at least half the row's."""
        return partial_loss >= self.loss / 2

    @property
    def largest_loss(self) -> str | None:
        """The name of the part of the row's account of CPU time that loses most, if it has one.

        "slowdown" is CPU time beyond what the baseline needs, "throttled" was withheld by a quota,
        and "taken" went to other processes or the hypervisor.
        """
        account = self.row.account
        baseline_account = self.baseline.account
        if not account or not baseline_account or self.row.efficiency is None:
            return None

        losses = {
            "slowdown": account.slowdown,
            "throttled": account.throttled,
            "taken": account.taken or 0,
            # What the baseline spends idle too is a part of the work.
            "idle": account.idle - self.row.efficiency * baseline_account.idle,
        }
        return max(losses, key=lambda name: losses[name])

    @property
    def lone_efficiency(self) -> float | None:
        """The efficiency of one worker with this row's threads, from its row or the controls."""
        lone = self.one_worker_row
        if lone:
            return lone.efficiency
        controls = self.row.controls
        if not controls or not controls.alone_boost:
            return None
        # `alone_boost` is the boost of one such worker, in the control with no neighbours.
        return controls.alone_boost * self.baseline.demand / (self.row.effective_threads or 1)


def verdict(case: Case) -> tuple[Limit, str]:
    """Return what limits a layout's scaling, and the evidence for that in words."""
    for limit, rule in _RULES:
        evidence = rule(case)
        if evidence:
            return limit, evidence
    return "unexplained", _what_is_known(case)


def needs_controls(case: Case) -> bool:
    """Whether this layout has a loss that neighbours might explain, and nothing else does.

    A grid spends time on controls only for such layouts.
    """
    row = case.row
    if row.workers == 1 or row.bound or case.largest_loss is None or _too_noisy(case):
        return False
    limit, _ = verdict(case)
    if limit in ("unexplained", "shared-cache", "memory-bandwidth"):
        return True
    # With no row for one such worker, only the control `alone` can clear or blame the threads.
    unsure = limit in ("threading-overhead", "waiting", "hyperthreading")
    return unsure and row.threads > 1 and not case.one_worker_row


def _gpu_time_slicing(case: Case) -> str | None:
    """Return the evidence, if any, that processes lose by taking turns on a GPU.

    Without NVIDIA's Multi-Process Service (MPS), a card runs the kernels of one process at a time,
    and switching takes time.
    """
    row = case.row
    one_per_gpu = case.similar_rows(lambda other: other.procs_per_gpu == 1)
    if row.procs_per_gpu < 2 or not one_per_gpu or case.machine.gpus.mps:
        return None

    busy = _gpu_busy_share(row)
    gain = _gain(one_per_gpu[0], row)
    if gain >= TIME_SLICED_GAIN or (busy is not None and busy < TIME_SLICED_BUSY):
        return None
    evidence = f"{row.procs_per_gpu} processes on a GPU have {gain:.2f} of the rate of one"
    return evidence if busy is None else f"{evidence}, though the GPU was {busy:.0%} busy"


def _gpu_saturated(case: Case) -> str | None:
    """Return the evidence, if any, that a GPU is so busy that more models at once gain little."""
    row = case.row
    busy = _gpu_busy_share(row)
    if busy is None or busy < SATURATED_BUSY:
        return None

    if row.streams > 1:
        ids = [replace(row.layout, streams=count).id for count in range(1, row.streams)]
        smaller_rows = [other for other in case.rows if other.id in ids]
    else:
        smaller_rows = case.similar_rows(lambda other: other.workers < row.workers)
    previous = max(smaller_rows, key=lambda other: other.models_at_once, default=None)
    if not previous:
        return None
    gain = _gain(previous, row)
    if gain >= SATURATED_GAIN:
        return None

    if row.streams > 1:
        step = f"{previous.streams} to {row.streams} streams"
    else:
        step = f"{previous.procs_per_gpu} to {row.procs_per_gpu} processes"
    return (
        f"going from {step} on a GPU changed the rate by {gain - 1:+z.0%}, and the "
        f"GPU was {busy:.0%} busy"
    )


def _gpu_busy_share(row: Row) -> float | None:
    """Return the mean share of the time that a row's cards were busy, or None if it is unknown."""
    return mean_known(card.busy_share for card in row.telemetry.gpus)


def _gain(before: Row, after: Row) -> float:
    """Return how many times as fast one row is as the row `before` it."""
    return (before.seconds_per_model or 0) / (after.seconds_per_model or 1)


def _cpu_quota(case: Case) -> str | None:
    """Return the evidence, if any, that a CPU quota held the layout's threads back."""
    quota = case.machine.quota_cpus
    throttled = case.row.telemetry.throttled_cpus
    if not quota or case.row.demand <= quota or (throttled or 0) < NOTABLE_THROTTLING:
        return None
    return (
        f"{plural(case.row.demand, 'thread')} ran under a quota of {plural(quota, 'CPU')}, and "
        f"were throttled for {throttled:.2f} CPU seconds in each second"
    )


def _oversubscription(case: Case) -> str | None:
    """Return the evidence, if any, that the layout's threads queued for too few CPUs."""
    row = case.row
    if not row.is_oversubscribed:
        return None
    # Models that mostly wait gain from more workers than CPUs, though some then queue for one.
    if not row.bound and (row.efficiency or 0) > OVERSUBSCRIBED_GAIN:
        return None

    waiting = row.telemetry.waiting_threads
    crowd = f"{plural(row.demand, 'thread')} shared {plural(case.machine.usable_cpus, 'CPU')}"
    if waiting is None:
        return f"{crowd} (waiting could not be read)"
    if waiting < NOTABLE_WAITING * max(row.busy_cpus or 0, 1):
        return None
    return f"{crowd}, and on average {waiting:.1f} of them were waiting for one"


def _scales_well(case: Case) -> str | None:
    """Return the evidence, if any, that nothing limits the layout."""
    row = case.row
    account = row.account
    if row.efficiency is None or row.efficiency < GOOD_EFFICIENCY or row.bound:
        return None
    # A busy machine slows the baseline too, and so can leave the efficiency looking perfect.
    if account and (account.taken or 0) >= 1 - GOOD_EFFICIENCY:
        return None
    if row is case.baseline:
        return "this is the baseline"

    cpus = min(row.demand, case.machine.usable_cpus)
    devices = plural(row.gpus, "GPU") if row.gpus else plural(cpus, "CPU")
    return f"it reached {row.efficiency:.0%} of perfect scaling on {devices}"


def _interference(case: Case) -> str | None:
    """Return the evidence, if any, that other processes or the hypervisor took the CPUs."""
    row = case.row
    account = row.account
    if row.bound and not account:  # No trial was whole, so there is only its telemetry.
        others = (row.telemetry.outside_cpus or 0) + (row.telemetry.steal_cpus or 0)
        if others > (1 - GOOD_EFFICIENCY) * case.machine.usable_cpus:
            return (
                f"it was cut short while other processes and the hypervisor used {others:.1f} CPUs"
            )
    if not account or not account.taken:
        return None
    if case.largest_loss != "taken" and case.loss > 1 - GOOD_EFFICIENCY:
        return None
    return f"other processes and the hypervisor took {account.taken:.0%} of its CPUs' time"


def _too_noisy(case: Case) -> str | None:
    """Return the evidence, if any, that a modest loss may be only noise.

    That is so if the efficiency's interval reaches 100%.
    """
    row = case.row
    if row.gpus or not row.efficiency or not row.boost or not row.boost_interval:
        return None

    low, high = (row.efficiency * edge / row.boost for edge in row.boost_interval)
    if high < 1 or row.efficiency < POOR_EFFICIENCY:
        return None
    return f"too noisy to say: the efficiency is somewhere from {low:.0%} to {high:.0%}"


def _threading_overhead(case: Case) -> str | None:
    """Return the evidence, if any, that most of the loss is among the threads of one model."""
    row = case.row
    lone_efficiency = case.lone_efficiency
    has_one_thread = (row.effective_threads or 1) == 1
    if row.gpus or has_one_thread or lone_efficiency is None or row.efficiency is None:
        return None
    # Threads that are slow only through their own overhead still keep a CPU busy.
    was_stalled = not row.account and row.busy_cpus is not None and row.busy_cpus < STALLED_CPUS
    if was_stalled or not case.is_mostly_explained_by(1 - lone_efficiency):
        return None

    lone = case.one_worker_row
    under = "under " if lone and lone.bound else ""
    evidence = (
        f"one model on {row.effective_threads} threads is {under}{lone_efficiency:.0%} efficient"
    )
    if row.workers > 1:
        under = "under " if row.bound else ""
        return f"{evidence}, against {under}{row.efficiency:.0%} for this layout"
    if not row.account:
        return evidence
    return (
        f"{evidence}: {row.account.idle:z.0%} of its CPUs' time was idle, and "
        f"{row.account.slowdown:z.0%} went on spinning and extra work"
    )


def _waiting(case: Case) -> str | None:
    """Return the evidence, if any, that the layout loses most through CPUs that stand idle."""
    if case.largest_loss != "idle" or not case.row.account or not case.baseline.account:
        return None
    return (
        f"its CPUs were idle {case.row.account.idle:z.0%} of the time, against "
        f"{case.baseline.account.idle:z.0%} in the baseline"
    )


def _slow_cores(case: Case) -> str | None:
    """Return the evidence, if any, that most of the loss is that of workers on slower cores."""
    row = case.row
    machine = case.machine
    if not machine.slow_cpus or row.gpus or not is_pinned(machine, row.layout):
        return None

    on_fast = []
    on_slow = []
    for slot, seconds in zip(place(machine, row.layout), row.worker_seconds, strict=False):
        if set(slot.cpus).isdisjoint(machine.slow_cpus):
            on_fast.append(seconds)
        else:
            on_slow.append(seconds)
    if not on_fast or not on_slow:
        return None

    ratio = fmean(on_slow) / fmean(on_fast)
    slow_share = len(on_slow) / row.workers
    if not case.is_mostly_explained_by(slow_share * (1 - 1 / ratio)):
        return None
    return f"{plural(len(on_slow), 'worker')} on slower cores took {ratio:.2f}× as long as the rest"


def _hyperthreading(case: Case) -> str | None:
    """Return the evidence, if any, that most of the loss comes from threads that share cores.

    That is the fall from a layout that just fills the cores or, with none, the slowdown of a model
    beside a CPU-only load.
    """
    row = case.row
    cores = case.machine.cores
    cpus_used = min(row.demand, case.machine.usable_cpus)
    if row.gpus or row.efficiency is None or cpus_used <= cores:
        return None

    crowd = f"{row.demand} threads share {plural(cores, 'core')}"
    unshared = case.similar_rows(lambda other: _NEARLY_ALL_CORES * cores <= other.demand <= cores)
    if unshared:
        fullest = max(unshared, key=lambda other: other.demand)
        if fullest.efficiency is None:
            return None
        if not case.is_mostly_explained_by(fullest.efficiency - row.efficiency):
            return None
        return (
            f"{crowd}, and the efficiency falls from {fullest.efficiency:.0%} at {fullest.id} to "
            f"{row.efficiency:.0%}"
        )

    if not row.controls or not case.is_mostly_explained_by(1 - 1 / row.controls.beside_cpu_load):
        return None
    return f"{crowd}, and {_controls_in_words(row)}"


def _shared_cache(case: Case) -> str | None:
    """Return the evidence, if any, that models push each other out of a cache that they share.

    Copies of a model must slow it by more than a lack of bandwidth explains, and no round may point
    to bandwidth.
    """
    controls = case.row.controls
    if not controls or not points_to_cache(controls) or is_cache_or_bandwidth(controls):
        return None
    # Bandwidth is short too, so say how little of the slowdown that could cause.
    if far_beyond_bandwidth(controls):
        slowdown = 1 / controls.probe_efficiency
        return f"{_controls_in_words(case.row)}; the memory load itself slows only {slowdown:.2f}×"
    return _controls_in_words(case.row)


def _cache_or_bandwidth(case: Case) -> str | None:
    """Return the evidence, if any, that the controls can't tell the cache from memory bandwidth."""
    controls = case.row.controls
    if not controls or not is_cache_or_bandwidth(controls):
        return None
    return (
        "it is unclear whether the cache or memory bandwidth is the limit: "
        f"{_controls_in_words(case.row)}, which points to the cache, but "
        f"{controls.rounds_for_bandwidth} of the {controls.rounds} rounds pointed to bandwidth"
    )


def _memory_bandwidth(case: Case) -> str | None:
    """Return the evidence, if any, that models wait for memory.

    The probe must meet a limit, and both copies and a memory load must slow a model by more than a
    CPU-only load does.
    """
    controls = case.row.controls
    if not controls or controls.probe_efficiency >= GOOD_EFFICIENCY:
        return None
    slowdown = min(controls.beside_copies, controls.beside_memory_load)
    if slowdown < controls.margin * controls.beside_cpu_load:
        return None
    return (
        f"{_controls_in_words(case.row)}; memory gives "
        f"{bandwidth(controls.one_process_bytes_per_second)} to one process, and "
        f"{bandwidth(controls.total_bytes_per_second)} to {controls.processes} together"
    )


def _controls_in_words(row: Row) -> str:
    """Say how much each kind of neighbour slowed a model in a row's controls."""
    controls = row.controls
    assert controls
    slowdowns = (
        f"a model takes {controls.beside_copies:.2f}× its CPU time beside copies of itself, "
        f"{controls.beside_cpu_load:.2f}× beside a CPU-only load and "
        f"{controls.beside_memory_load:.2f}× beside a memory load"
    )
    if controls.rounds_used < controls.rounds:
        rounds = f"{controls.rounds_used} of {controls.rounds} rounds"
        return f"in the {rounds} when memory was contended, {slowdowns}"
    return slowdowns


def _what_is_known(case: Case) -> str:
    """Describe a loss that no rule explains."""
    row = case.row
    if row.efficiency is None:
        return "there is no baseline on the same kind of device to compare it with"

    under = "under " if row.bound else ""
    efficiency = f"the efficiency is {under}{figure(100 * row.efficiency, 2)}%"
    if not row.controls:
        return f"{efficiency}, and nothing that was measured accounts for it"

    controls = _controls_in_words(row)
    if case.is_mostly_explained_by(1 - 1 / row.controls.beside_copies):
        return f"{efficiency}, but the controls name no cause: {controls}"
    return f"{efficiency}, but the loss did not recur in the controls: {controls}"


_RULES: tuple[tuple[Limit, Callable[[Case], str | None]], ...] = (
    ("gpu-time-slicing", _gpu_time_slicing),
    ("gpu-saturated", _gpu_saturated),
    ("cpu-quota", _cpu_quota),
    ("oversubscription", _oversubscription),
    ("none", _scales_well),
    ("interference", _interference),
    ("unexplained", _too_noisy),
    ("threading-overhead", _threading_overhead),
    ("waiting", _waiting),
    ("slow-cores", _slow_cores),
    ("hyperthreading", _hyperthreading),
    ("shared-cache", _shared_cache),
    ("unexplained", _cache_or_bandwidth),
    ("memory-bandwidth", _memory_bandwidth),
)


def findings(rows: Sequence[Row], machine: Machine) -> Iterator[str]:
    """Yield a paragraph on each limit that a run met: where, the worst case, and what to do.

    Then yield one on any models that had more threads than they asked for, and one on fewer.
    """
    for limit, (headline, advice) in _ADVICE.items():
        affected = [row for row in rows if row.limit == limit]
        if limit == "unexplained":
            affected = [row for row in affected if row.efficiency is not None]
        if not affected:
            continue

        worst = min(affected, key=lambda row: row.efficiency or 0)
        evidence = str(worst.evidence)
        if len(affected) > 1:
            evidence = f"at {worst.title}, {evidence}"
        sentences = [
            f"{headline} at {listing([row.title for row in affected])}.",
            f"{evidence[0].upper()}{evidence[1:]}.",
            advice.format(cpus=plural(machine.usable_cpus, "CPU")),
        ]
        if limit == "oversubscription" and _may_spin(worst):
            sentences.append(
                "If you can't, set OMP_WAIT_POLICY=passive, so that idle threads sleep."
            )
        yield " ".join(sentences)

    yield from _thread_count_findings(rows)


def _thread_count_findings(rows: Sequence[Row]) -> Iterator[str]:
    """Name a layout whose models had more threads than it asked for, and one that had fewer."""
    with_more = [row for row in rows if (row.effective_threads or 0) > row.threads]
    if with_more:
        first = with_more[0]
        yield (
            f"{first.title} asked for {plural(first.threads, 'thread')} a model and really "
            f"ran {first.effective_threads}. Pass the layout's thread count on to the library."
        )

    with_fewer = [row for row in rows if (row.effective_threads or row.threads) < row.threads]
    if with_fewer:
        widest = max(with_fewer, key=lambda row: row.threads)
        yield (
            f"{widest.title} asked for {widest.threads} threads a model and really had "
            f"{widest.effective_threads}, so its figures are those of {widest.effective_threads}. "
            "Libraries cut their threads to the CPUs that they may use."
        )


def _may_spin(row: Row) -> bool:
    """Whether a row's OpenMP threads seem to burn CPU time while they wait for each other."""
    is_wasteful = row.bound or (row.account is not None and row.account.slowdown > _SPINNING_SHARE)
    return row.threads > 1 and is_wasteful and "OMP_WAIT_POLICY=passive" not in row.id
