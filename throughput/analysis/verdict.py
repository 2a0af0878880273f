"""Names what limits a layout, and says what to do about it.

The rules are tried in order, and the first that fits decides.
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
STALLED_CPUS = 0.8
# Above this efficiency, an oversubscribed layout has gained more than its CPUs alone could give.
OVERSUBSCRIBED_GAIN = 1.25
SATURATED_GAIN, SATURATED_BUSY = 1.1, 0.9
# Processes lose by taking turns if they have under this share of one's rate, on a card this busy.
TIME_SLICED_GAIN, TIME_SLICED_BUSY = 0.95, 0.5
# The least waiting, as a share of the busy CPUs, and the least throttling, in CPUs, that count.
NOTABLE_WAITING, NOTABLE_THROTTLING = 0.1, 0.02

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
    """A measured row, beside the other measured rows of its variant."""

    row: Row
    baseline: Row
    rows: Sequence[Row]
    machine: Machine

    def like(self, fits: Callable[[Row], bool]) -> list[Row]:
        """Return the rows with the same threads, GPUs and settings that fit a condition."""
        own = self.row
        return [
            other
            for other in self.rows
            if (other.threads, other.gpus) == (own.threads, own.gpus)
            and other.id.partition(",")[2] == own.id.partition(",")[2]
            and fits(other)
        ]

    @property
    def loss(self) -> float:
        return 1 - (self.row.efficiency or 0)

    @property
    def largest_loss(self) -> str | None:
        """Name the largest loss. What the baseline spends idle too is a part of the work."""
        own, base = self.row.account, self.baseline.account
        if not own or not base or self.row.efficiency is None:
            return None
        losses = {
            "slowdown": own.slowdown,
            "throttled": own.throttled,
            "taken": own.taken or 0,
            "idle": own.idle - self.row.efficiency * base.idle,
        }
        return max(losses, key=losses.__getitem__)

    @property
    def lone_efficiency(self) -> float | None:
        """The efficiency of one worker with this row's threads."""
        if lone := self.like(lambda other: other.workers == 1):
            return lone[0].efficiency
        controls = self.row.controls
        if not controls or not controls.alone_boost:
            return None
        return controls.alone_boost * self.baseline.demand / (self.row.effective_threads or 1)


def verdict(case: Case) -> tuple[Limit, str]:
    for limit, rule in _RULES:
        if evidence := rule(case):
            return limit, evidence
    return "unexplained", _what_is_known(case)


def needs_controls(case: Case) -> bool:
    """Whether this layout has a loss that neighbours might explain, and nothing else does."""
    row = case.row
    if row.workers == 1 or row.bound or case.largest_loss is None or _too_noisy(case):
        return False
    limit, _ = verdict(case)
    if limit in ("unexplained", "shared-cache", "memory-bandwidth"):
        return True
    # With no row for one such worker, only the control `alone` can clear or blame the threads.
    unsure = limit in ("threading-overhead", "waiting", "hyperthreading")
    return unsure and row.threads > 1 and not case.like(lambda other: other.workers == 1)


def _gpu_time_slicing(case: Case) -> str | None:
    """Without MPS, a card runs the kernels of one process at a time, and switching takes time."""
    row = case.row
    one_each = case.like(lambda other: other.procs_per_gpu == 1)
    if row.procs_per_gpu < 2 or not one_each or case.machine.gpus.mps:
        return None
    busy = _gpu_busy_share(row)
    gain = _gain(one_each[0], row)
    if gain >= TIME_SLICED_GAIN or (busy is not None and busy < TIME_SLICED_BUSY):
        return None
    evidence = f"{row.procs_per_gpu} processes on a GPU have {gain:.2f} of the rate of one"
    return evidence if busy is None else f"{evidence}, though the GPU was {busy:.0%} busy"


def _gpu_saturated(case: Case) -> str | None:
    row = case.row
    busy = _gpu_busy_share(row)
    if busy is None or busy < SATURATED_BUSY:
        return None
    if row.streams > 1:
        layouts = [replace(row.layout, streams=count).id for count in range(1, row.streams)]
        fewer = [other for other in case.rows if other.id in layouts]
    else:
        fewer = case.like(lambda other: other.workers < row.workers)
    last = max(fewer, key=lambda other: other.models_at_once, default=None)
    if not last or _gain(last, row) >= SATURATED_GAIN:
        return None
    step = f"{last.procs_per_gpu} to {row.procs_per_gpu} processes"
    if row.streams > 1:
        step = f"{last.streams} to {row.streams} streams"
    return (
        f"going from {step} on a GPU changed the rate by {_gain(last, row) - 1:+z.0%}, and the "
        f"GPU was {busy:.0%} busy"
    )


def _gpu_busy_share(row: Row) -> float | None:
    return mean_known(card.busy_share for card in row.telemetry.gpus)


def _gain(before: Row, after: Row) -> float:
    return (before.seconds_per_model or 0) / (after.seconds_per_model or 1)


def _cpu_quota(case: Case) -> str | None:
    quota, throttled = case.machine.quota_cpus, case.row.telemetry.throttled_cpus
    if not quota or case.row.demand <= quota or (throttled or 0) < NOTABLE_THROTTLING:
        return None
    return (
        f"{plural(case.row.demand, 'thread')} ran under a quota of {plural(quota, 'CPU')}, and "
        f"were throttled for {throttled:.2f} CPU seconds in each second"
    )


def _oversubscription(case: Case) -> str | None:
    row, waiting = case.row, case.row.telemetry.waiting_threads
    if not row.is_oversubscribed:
        return None
    # Models that mostly wait gain from more workers than CPUs, though some then queue for one.
    if not row.bound and (row.efficiency or 0) > OVERSUBSCRIBED_GAIN:
        return None
    crowd = f"{plural(row.demand, 'thread')} shared {plural(case.machine.usable_cpus, 'CPU')}"
    if waiting is None:
        return f"{crowd} (waiting could not be read)"
    if waiting < NOTABLE_WAITING * max(row.busy_cpus or 0, 1):
        return None
    return f"{crowd}, and on average {waiting:.1f} of them were waiting for one"


def _none(case: Case) -> str | None:
    row, account = case.row, case.row.account
    if row.efficiency is None or row.efficiency < GOOD_EFFICIENCY or row.bound:
        return None
    # A busy machine slows the baseline too, and so can leave the efficiency looking perfect.
    if account and (account.taken or 0) >= 1 - GOOD_EFFICIENCY:
        return None
    if row is case.baseline:
        return "this is the baseline"
    used = min(row.demand, case.machine.usable_cpus)
    what = plural(row.gpus, "GPU") if row.gpus else plural(used, "CPU")
    return f"it reached {row.efficiency:.0%} of perfect scaling on {what}"


def _interference(case: Case) -> str | None:
    row, account = case.row, case.row.account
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
    row = case.row
    if not (row.efficiency and row.boost and row.boost_interval) or row.gpus:
        return None
    low, high = (row.efficiency * edge / row.boost for edge in row.boost_interval)
    if high < 1 or row.efficiency < POOR_EFFICIENCY:
        return None
    return f"too noisy to say: the efficiency is somewhere from {low:.0%} to {high:.0%}"


def _threading_overhead(case: Case) -> str | None:
    row, lone = case.row, case.lone_efficiency
    if row.gpus or (row.effective_threads or 1) == 1 or lone is None or row.efficiency is None:
        return None
    # Threads that are slow only through their own overhead still keep a CPU busy.
    was_stalled = not row.account and row.busy_cpus is not None and row.busy_cpus < STALLED_CPUS
    if 1 - lone < case.loss / 2 or was_stalled:
        return None
    alone = case.like(lambda other: other.workers == 1)
    under = "under " if alone and alone[0].bound else ""
    evidence = f"one model on {row.effective_threads} threads is {under}{lone:.0%} efficient"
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
    if case.largest_loss != "idle" or not case.row.account or not case.baseline.account:
        return None
    return (
        f"its CPUs were idle {case.row.account.idle:z.0%} of the time, against "
        f"{case.baseline.account.idle:z.0%} in the baseline"
    )


def _slow_cores(case: Case) -> str | None:
    row, machine = case.row, case.machine
    if not machine.slow_cpus or row.gpus or not is_pinned(machine, row.layout):
        return None
    on_fast: list[float] = []
    on_slow: list[float] = []
    for slot, seconds in zip(place(machine, row.layout), row.worker_seconds or (), strict=False):
        (on_fast if set(slot.cpus).isdisjoint(machine.slow_cpus) else on_slow).append(seconds)
    if not on_fast or not on_slow:
        return None
    ratio = fmean(on_slow) / fmean(on_fast)
    if len(on_slow) / row.workers * (1 - 1 / ratio) < case.loss / 2:
        return None
    return f"{plural(len(on_slow), 'worker')} on slower cores took {ratio:.2f}× as long as the rest"


def _hyperthreading(case: Case) -> str | None:
    row, cores = case.row, case.machine.cores
    if row.gpus or row.efficiency is None or not cores < min(row.demand, case.machine.usable_cpus):
        return None
    crowd = f"{row.demand} threads share {plural(cores, 'core')}"
    if unshared := case.like(lambda other: 0.75 * cores <= other.demand <= cores):
        last = max(unshared, key=lambda other: other.demand)
        if last.efficiency is None or last.efficiency - row.efficiency < case.loss / 2:
            return None
        return (
            f"{crowd}, and the efficiency falls from {last.efficiency:.0%} at {last.id} to "
            f"{row.efficiency:.0%}"
        )
    if not row.controls or 1 - 1 / row.controls.beside_cpu_load < case.loss / 2:
        return None
    return f"{crowd}, and {_neighbours(row)}"


def _shared_cache(case: Case) -> str | None:
    controls = case.row.controls
    if not controls or not points_to_cache(controls) or is_cache_or_bandwidth(controls):
        return None
    if far_beyond_bandwidth(controls):
        slowdown = 1 / controls.probe_efficiency
        return f"{_neighbours(case.row)}; the memory load itself slows only {slowdown:.2f}×"
    return _neighbours(case.row)


def _cache_or_bandwidth(case: Case) -> str | None:
    controls = case.row.controls
    if not controls or not is_cache_or_bandwidth(controls):
        return None
    return (
        f"it is unclear whether the cache or memory bandwidth is the limit: {_neighbours(case.row)}"
        f", which points to the cache, but {controls.rounds_for_bandwidth} of the "
        f"{controls.rounds} rounds pointed to bandwidth"
    )


def _memory_bandwidth(case: Case) -> str | None:
    controls = case.row.controls
    if not controls or controls.probe_efficiency >= GOOD_EFFICIENCY:
        return None
    slowdown = min(controls.beside_copies, controls.beside_memory_load)
    if slowdown < controls.margin * controls.beside_cpu_load:
        return None
    return (
        f"{_neighbours(case.row)}; memory gives {bandwidth(controls.one_process_bytes_per_second)} "
        f"to one process, and {bandwidth(controls.total_bytes_per_second)} to "
        f"{controls.processes} together"
    )


def _neighbours(row: Row) -> str:
    controls = row.controls
    assert controls
    when = f"in the {controls.rounds_used} of {controls.rounds} rounds when memory was contended, "
    return (
        f"{when if controls.rounds_used < controls.rounds else ''}"
        f"a model takes {controls.beside_copies:.2f}× its CPU time beside copies of itself, "
        f"{controls.beside_cpu_load:.2f}× beside a CPU-only load and "
        f"{controls.beside_memory_load:.2f}× beside a memory load"
    )


def _what_is_known(case: Case) -> str:
    row = case.row
    if row.efficiency is None:
        return "there is no baseline on the same kind of device to compare it with"
    known = f"the efficiency is {'under ' if row.bound else ''}{figure(100 * row.efficiency, 2)}%"
    if row.controls and 1 - 1 / row.controls.beside_copies < case.loss / 2:
        return f"{known}, but the loss did not recur in the controls: {_neighbours(row)}"
    if row.controls:
        return f"{known}, but the controls name no cause: {_neighbours(row)}"
    return f"{known}, and nothing that was measured accounts for it"


_RULES: tuple[tuple[Limit, Callable[[Case], str | None]], ...] = (
    ("gpu-time-slicing", _gpu_time_slicing),
    ("gpu-saturated", _gpu_saturated),
    ("cpu-quota", _cpu_quota),
    ("oversubscription", _oversubscription),
    ("none", _none),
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
    """Yield a sentence for each cause, with the figures of the layout that it costs most."""
    for limit, (headline, advice) in _ADVICE.items():
        affected = [row for row in rows if row.limit == limit]
        if limit == "unexplained":
            affected = [row for row in affected if row.efficiency is not None]
        if not affected:
            continue
        worst = min(affected, key=lambda row: row.efficiency or 0)
        where = f" at {listing([row.title for row in affected])}"
        evidence = f"at {worst.title}, {worst.evidence}" if affected[1:] else str(worst.evidence)
        sentence = f"{headline}{where}. {evidence[0].upper()}{evidence[1:]}. "
        sentence += advice.format(cpus=plural(machine.usable_cpus, "CPU"))
        if limit == "oversubscription" and _spins(worst):
            sentence += " If you can't, set OMP_WAIT_POLICY=passive, so that idle threads sleep."
        yield sentence
    if over := [row for row in rows if (row.effective_threads or 0) > row.threads]:
        yield (
            f"{over[0].title} asked for {plural(over[0].threads, 'thread')} a model and really "
            f"ran {over[0].effective_threads}. Pass the layout's thread count on to the library."
        )
    if short := [row for row in rows if (row.effective_threads or row.threads) < row.threads]:
        widest = max(short, key=lambda row: row.threads)
        yield (
            f"{widest.title} asked for {widest.threads} threads a model and really had "
            f"{widest.effective_threads}, so its figures are those of {widest.effective_threads}. "
            "Libraries cut their threads to the CPUs that they may use."
        )


def _spins(row: Row) -> bool:
    wasteful = row.bound or (row.account is not None and row.account.slowdown > 0.25)
    return row.threads > 1 and wasteful and "OMP_WAIT_POLICY=passive" not in row.id
