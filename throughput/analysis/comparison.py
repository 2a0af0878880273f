"""What changed in speed between two runs, and what changed around it.

A layout is one way to divide a machine among models, and each run times it in several repeats. Two
runs are interleaved if their trials took turns, so that the machine's changes of speed hit both
alike. A time is only a `bound` if its trial was cut short for being far too slow. A run's work is
what it trained, and a phase is a part of a model that the workload times by name.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, geometric_mean, median_low, variance
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from throughput import stats
from throughput.analysis.timings import (
    Difference,
    RunTimings,
    Timing,
    environment_changes,
    work_changes,
)
from throughput.records.layout import OfLayout, Variant
from throughput.stats import BETWEEN_RUN_DEVIATION, MIN_REPEATS_FOR_INTERVAL, Z_95, Interval

Verdict = Literal["slower", "faster", "same", "unclear"]

USUAL_THRESHOLD = 0.05
METHOD_CHANGED = (
    "The method differs. {} stopped repeating a layout once it was precise. Each trial was timed "
    "in the same way, so the times can be compared."
)
# Two runs differ by more than either can see. The deviation between runs is taken to be this many
# times the deviation between the repeats of one.
BETWEEN_OVER_WITHIN = 3
# But it is at least 1.5%, and at most `BETWEEN_RUN_DEVIATION`, the 10% seen on a shared VM.
MIN_BETWEEN_RUNS = 0.015
# The 95% half-width of the difference of two runs, in standard deviations of one run.
TWO_RUN_DEVIATIONS = Z_95 * math.sqrt(2)


class Change(Struct, frozen=True):
    """How a time changed from run A to run B. `ratio` is B's seconds ÷ A's."""

    a_seconds: float
    b_seconds: float
    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict


class LayoutChange(Change, frozen=True):
    """How one layout's seconds per model changed.

    The run that `bound` names was cut short, so it is slower than its figure.
    """

    id: str
    variant: Variant
    repeats: int
    bound: Literal["a", "b"] | None
    phases: dict[str, Change]
    # Peaks of all the workers, and mean scores of the models that both runs trained.
    a_memory: int | None = None
    b_memory: int | None = None
    a_score: float | None = None
    b_score: float | None = None

    @property
    def title(self) -> str:
        return self.variant.title(self.id)


class Unmatched(OfLayout, frozen=True):
    """A layout whose times can't be compared, for this `reason`.

    `a` and `b` are its status in each run, or None where it is absent.
    """

    a: str | None
    b: str | None
    reason: str


class Comparison(Struct, frozen=True):
    """The changes from run `a` to run `b`. This is the JSON of the `compare` command."""

    a: str
    b: str
    interleaved: bool
    threshold: float
    work: tuple[Difference, ...]
    environment: tuple[Difference, ...]
    layouts: tuple[LayoutChange, ...]
    unmatched: tuple[Unmatched, ...]
    warnings: tuple[str, ...]


def compare(a: RunTimings, b: RunTimings, threshold: float) -> Comparison:
    """Compare two runs, layout by layout.

    `threshold` is the least change that counts, as a share: 0.05 is 5%.
    """
    interleaved = a.pairing is not None and a.pairing == b.pairing and a.run != b.run
    pairs = [(a.layouts.get(key), b.layouts.get(key)) for key in a.layouts | b.layouts]

    # The steadiest layout may be so by luck, so each is taken to be as unsteady as the usual one.
    spreads = [spread_of([in_a.seconds, in_b.seconds]) for in_a, in_b in pairs if in_a and in_b]
    spreads = [spread for spread in spreads if spread]
    usual_spread = median_low(spreads) if spreads else 0

    layouts = []
    unmatched = []
    for in_a, in_b in pairs:
        if in_a and in_b and in_a.seconds and in_b.seconds and not (in_a.bound and in_b.bound):
            spread = None if interleaved else usual_spread
            layouts.append(_layout_change(in_a, in_b, spread, threshold))
        else:
            unmatched.append(_unmatched(in_a, in_b))

    return Comparison(
        a=a.run,
        b=b.run,
        interleaved=interleaved,
        threshold=threshold,
        work=tuple(work_changes(a, b)),
        environment=tuple(environment_changes(a, b)),
        layouts=tuple(layouts),
        unmatched=tuple(unmatched),
        warnings=tuple(_warnings(a, b, layouts, interleaved)),
    )


def unproven(result: Comparison) -> list[str]:
    """Return the layouts of A at which B has not been shown to be within the threshold.

    `compare --fail-if-slower` passes only if there are none.
    """

    def is_cleared(row: LayoutChange) -> bool:
        upper = row.ratio_interval[1] if row.ratio_interval else math.inf
        return row.verdict == "faster" or upper <= 1 + result.threshold

    def is_needed(row: Unmatched) -> bool:
        """Whether B must have this layout. Where A has no time, B can't be slower."""
        is_only_in_a = row.a is not None and row.b is None
        return row.a == "ok" or (is_only_in_a and result.interleaved)

    doubtful = [row.title for row in result.layouts if not is_cleared(row)]
    return doubtful + [row.title for row in result.unmatched if is_needed(row)]


def judge(
    a: Mapping[int, float], b: Mapping[int, float], spread: float | None, threshold: float
) -> Change:
    """Return the change from A to B, given each one's seconds by repeat.

    `spread` is the runs' usual deviation between repeats, from which the noise between runs is
    judged. None means that the runs were interleaved, so that their repeats form pairs.
    """
    paired_repeats = a.keys() & b.keys()
    if spread is None and paired_repeats:
        a = {repeat: a[repeat] for repeat in paired_repeats}
        b = {repeat: b[repeat] for repeat in paired_repeats}
        ratio, interval = stats.estimate([b[repeat] / a[repeat] for repeat in paired_repeats])
    else:
        ratio, interval = stats.ratio_of(list(b.values()), list(a.values()))
        if interval:
            larger_spread = max(spread or 0, spread_of([a, b]))
            between = TWO_RUN_DEVIATIONS * between_runs(larger_spread)
            interval = stats.around(ratio, math.hypot(stats.half_width(interval), between))

    return Change(
        a_seconds=geometric_mean(a.values()),
        b_seconds=geometric_mean(b.values()),
        ratio=ratio,
        ratio_interval=interval,
        verdict=verdict_of(interval, threshold),
    )


def between_runs(spread: float) -> float:
    """Return the deviation of the log of a time from run to run, given that between repeats."""
    return min(max(BETWEEN_OVER_WITHIN * spread, MIN_BETWEEN_RUNS), BETWEEN_RUN_DEVIATION)


def verdict_of(interval: Interval | None, threshold: float) -> Verdict:
    """Judge the interval of a new time ÷ an old one.

    The whole of it must be beyond the threshold for a change, or within it for "same".
    """
    low, high = interval or (0, math.inf)
    limit = 1 + threshold
    if low > limit:
        return "slower"
    if high < 1 / limit:
        return "faster"
    if low >= 1 / limit and high <= limit:
        return "same"
    return "unclear"


def spread_of(samples: Iterable[Mapping[int, float]]) -> float:
    """Return the standard deviation of log seconds between repeats, pooled over the samples.

    Each sample has seconds by repeat. Return 0 if none has two repeats.
    """
    variances = [variance(map(math.log, sample.values())) for sample in samples if len(sample) > 1]
    return math.sqrt(fmean(variances)) if variances else 0


def _layout_change(a: Timing, b: Timing, spread: float | None, threshold: float) -> LayoutChange:
    """Compare one layout in two runs, whole and phase by phase.

    `spread` is the runs' usual deviation between repeats, or None if they were interleaved.
    """
    whole = judge(a.seconds, b.seconds, spread, threshold)
    bound: Literal["a", "b"] | None = None
    phases = {}
    if a.bound or b.bound:
        bound = "a" if a.bound else "b"
        # A bound has no interval. It is a verdict only if the widest noise can't explain it.
        low, high = stats.around(whole.ratio, TWO_RUN_DEVIATIONS * BETWEEN_RUN_DEVIATION)
        possible_ratios = (low, math.inf) if b.bound else (0, high)
        whole = replace(whole, ratio_interval=None, verdict=verdict_of(possible_ratios, threshold))
    else:
        phases = {
            name: judge(seconds, b.phases[name], spread, threshold)
            for name, seconds in a.phases.items()
            if seconds and b.phases.get(name)
        }

    return LayoutChange(
        **asdict(whole),
        id=a.id,
        variant=a.variant,
        repeats=min(len(a.seconds), len(b.seconds)),
        bound=bound,
        phases=phases,
        a_memory=a.peak_memory,
        b_memory=b.peak_memory,
        a_score=_mean_score(a, b),
        b_score=_mean_score(b, a),
    )


def _mean_score(timing: Timing, other: Timing) -> float | None:
    """Return the mean score of the models that `other` trained too or, if it has none, of all.

    Models differ in their scores, so two runs are compared on the same ones.
    """
    common = timing.scores.keys() & other.scores.keys()
    indices = common or timing.scores.keys()
    return fmean(timing.scores[index] for index in indices) if indices else None


def _unmatched(a: Timing | None, b: Timing | None) -> Unmatched:
    """Say why a layout can't be compared. It is None in a run that does not have it."""
    either = a or b
    assert either

    # If only one run has the layout, that is the whole reason.
    a_reason = _why_untimed("A", a) if b else None
    b_reason = _why_untimed("B", b) if a else None
    reasons = [reason for reason in (a_reason, b_reason) if reason]
    return Unmatched(
        id=either.id,
        variant=either.variant,
        a=a.status if a else None,
        b=b.status if b else None,
        reason="; ".join(reasons) or "both runs cut it short",
    )


def _why_untimed(run_name: str, timing: Timing | None) -> str | None:
    """Say why a run has no time for a layout, or return None if it has one."""
    if timing is None:
        return f"{run_name} does not have it"
    if timing.seconds:
        return None
    wording = {"planned": "has not measured it", "skipped": "skipped it", "timeout": "timed out"}
    details = f" ({timing.reason})" if timing.reason else ""
    return f"{run_name} {wording.get(timing.status, timing.status)}{details}"


def _warnings(
    a: RunTimings, b: RunTimings, layouts: list[LayoutChange], interleaved: bool
) -> Iterator[str]:
    """Yield what a comparison of two runs has had to assume, or can't show."""
    if a.work is None or b.work is None:
        yield "An imported table doesn't say what it timed. The work is taken to be the same."
    elif "workload.argv" in a.work | b.work:
        yield "The environment is this program's own. It can't see the libraries of a command."
    if a.work and b.work and a.stops_early != b.stops_early:
        yield METHOD_CHANGED.format(f"Only {'A' if a.stops_early else 'B'}")
    if any(row.repeats < MIN_REPEATS_FOR_INTERVAL and not row.bound for row in layouts):
        yield (
            f"With fewer than {MIN_REPEATS_FOR_INTERVAL} repeats there is no interval, "
            "and no verdict."
        )
    elif not interleaved and any(row.verdict == "unclear" for row in layouts):
        yield (
            "Runs made at different times differ by more than their repeats do, and the intervals "
            "allow for that. To see smaller changes, give `compare` two experiment files."
        )
