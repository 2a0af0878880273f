"""What changed in speed between two runs, and what changed around it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, geometric_mean, median_low, variance
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from throughput import stats
from throughput.analysis.timings import Difference, Timed, Timing, environment_changes, work_changes
from throughput.records.layout import OfLayout, Variant
from throughput.stats import BETWEEN_RUN_DEVIATION, MIN_REPEATS_FOR_INTERVAL, Interval

Verdict = Literal["slower", "faster", "same", "unclear"]

USUAL_THRESHOLD = 0.05
METHOD_CHANGED = (
    "The method differs. {} stopped repeating a layout once it was precise. Each trial was timed "
    "in the same way, so the times can be compared."
)
# Two runs differ by more than either can see. That is taken to be this many times the deviation
# between their repeats, but never less than the least, or more than was seen on a shared VM.
BETWEEN_OVER_WITHIN, MIN_BETWEEN_RUNS = 3, 0.015


class Change(Struct, frozen=True):
    """`ratio` is B's seconds ÷ A's."""

    a_seconds: float
    b_seconds: float
    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict


class LayoutChange(Change, frozen=True):
    """A `Change` of seconds per model. The side named by `bound` was cut short, and is slower."""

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
    """`a` and `b` are its status in each run, or None where it is absent."""

    a: str | None
    b: str | None
    reason: str


class Comparison(Struct, frozen=True):
    """The JSON of `compare`."""

    a: str
    b: str
    interleaved: bool
    threshold: float
    work: tuple[Difference, ...]
    environment: tuple[Difference, ...]
    layouts: tuple[LayoutChange, ...]
    unmatched: tuple[Unmatched, ...]
    warnings: tuple[str, ...]


def compare(a: Timed, b: Timed, threshold: float) -> Comparison:
    interleaved = a.pairing is not None and a.pairing == b.pairing and a.run != b.run
    both = {key: (a.layouts.get(key), b.layouts.get(key)) for key in a.layouts | b.layouts}
    # The steadiest layout may be so by luck, so each is taken to be as unsteady as the usual one.
    spreads = [spread_of([x.seconds, y.seconds]) for x, y in both.values() if x and y]
    usual = median_low([spread for spread in spreads if spread] or [0])
    layouts, unmatched = [], []
    for x, y in both.values():
        if x and y and x.seconds and y.seconds and not (x.bound and y.bound):
            layouts.append(_layout_change(x, y, None if interleaved else usual, threshold))
        else:
            unmatched.append(_unmatched(x, y))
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
    """Return the layouts of A at which B has not been shown to be within the threshold."""

    def is_cleared(row: LayoutChange) -> bool:
        upper = row.ratio_interval[1] if row.ratio_interval else math.inf
        return row.verdict == "faster" or upper <= 1 + result.threshold

    def is_needed(row: Unmatched) -> bool:
        """What A could not time has nothing to be slower than."""
        return row.a == "ok" or (row.a is not None and row.b is None and result.interleaved)

    doubtful = [row.title for row in result.layouts if not is_cleared(row)]
    return doubtful + [row.title for row in result.unmatched if is_needed(row)]


def judge(
    a: Mapping[int, float], b: Mapping[int, float], spread: float | None, threshold: float
) -> Change:
    """Compare seconds by repeat. With no `spread` of the runs, their repeats were made in pairs."""
    if spread is None and (pairs := a.keys() & b.keys()):
        a, b = ({repeat: side[repeat] for repeat in pairs} for side in (a, b))
        ratio, interval = stats.estimate([b[repeat] / a[repeat] for repeat in pairs])
    else:
        ratio, interval = stats.ratio_of(list(b.values()), list(a.values()))
        if interval:
            between = 1.96 * math.sqrt(2) * between_runs(max(spread or 0, spread_of([a, b])))
            interval = stats.around(ratio, math.hypot(stats.half_width(interval), between))
    seconds = geometric_mean(a.values()), geometric_mean(b.values())
    return Change(*seconds, ratio, interval, verdict_of(interval, threshold))


def between_runs(spread: float) -> float:
    """Return the deviation of the log of a time from run to run, given that between repeats."""
    return min(max(BETWEEN_OVER_WITHIN * spread, MIN_BETWEEN_RUNS), BETWEEN_RUN_DEVIATION)


def verdict_of(interval: Interval | None, threshold: float) -> Verdict:
    """A change must be both large enough and sure."""
    (low, high), limit = interval or (0, math.inf), 1 + threshold
    if low > limit:
        return "slower"
    if high < 1 / limit:
        return "faster"
    return "same" if low >= 1 / limit and high <= limit else "unclear"


def spread_of(samples: Iterable[Mapping[int, float]]) -> float:
    """Return the standard deviation of the logs between repeats, or 0 if there is only one."""
    logs = [list(map(math.log, sample.values())) for sample in samples if len(sample) > 1]
    return math.sqrt(fmean(map(variance, logs))) if logs else 0


def _layout_change(a: Timing, b: Timing, spread: float | None, threshold: float) -> LayoutChange:
    whole = judge(a.seconds, b.seconds, spread, threshold)
    if a.bound or b.bound:
        # A bound has no interval. It is a verdict only if the widest noise can't explain it.
        low, high = stats.around(whole.ratio, 1.96 * math.sqrt(2) * BETWEEN_RUN_DEVIATION)
        reach = (low, math.inf) if b.bound else (0, high)
        whole = replace(whole, ratio_interval=None, verdict=verdict_of(reach, threshold))
    phases = {
        name: judge(seconds, b.phases[name], spread, threshold)
        for name, seconds in a.phases.items()
        if seconds and b.phases.get(name) and not a.bound and not b.bound
    }
    return LayoutChange(
        **asdict(whole),
        id=a.id,
        variant=a.variant,
        repeats=min(len(a.seconds), len(b.seconds)),
        bound="a" if a.bound else "b" if b.bound else None,
        phases=phases,
        a_memory=a.peak_memory,
        b_memory=b.peak_memory,
        a_score=_mean_score(a, b),
        b_score=_mean_score(b, a),
    )


def _mean_score(own: Timing, other: Timing) -> float | None:
    shared = own.scores.keys() & other.scores.keys() or own.scores.keys()
    return fmean(own.scores[index] for index in shared) if shared else None


def _unmatched(a: Timing | None, b: Timing | None) -> Unmatched:
    def absence(name: str, side: Timing | None) -> str | None:
        if side is None:
            return f"{name} does not have it"
        words = {"planned": "has not measured it", "skipped": "skipped it", "timeout": "timed out"}
        why = f" ({side.reason})" if side.reason else ""
        return None if side.seconds else f"{name} {words.get(side.status, side.status)}{why}"

    either = a or b
    assert either
    reasons = [absence("A", a) if b else None, absence("B", b) if a else None]
    reason = "; ".join(filter(None, reasons)) or "both runs cut it short"
    return Unmatched(
        either.id, either.variant, a.status if a else None, b.status if b else None, reason
    )


def _warnings(a: Timed, b: Timed, layouts: list[LayoutChange], interleaved: bool) -> Iterator[str]:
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
