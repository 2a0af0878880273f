"""Many runs in order: where each layout's time stepped, and how far it drifted."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import geometric_mean, median

import numpy as np
from msgspec import Struct

from throughput.analysis.comparison import (
    METHOD_CHANGED,
    Verdict,
    between_runs,
    spread_of,
    verdict_of,
)
from throughput.analysis.steps import MIN_STEP, Course, course_of
from throughput.analysis.timings import (
    CODE,
    Difference,
    Key,
    Timed,
    environment_changes,
    work_changes,
)
from throughput.records.layout import OfLayout
from throughput.stats import BETWEEN_RUN_DEVIATION, Estimate, Interval, around
from throughput.units import listing, plural

_FEW_RUNS = 10


class Step(OfLayout, frozen=True):
    """`run` is the first with the new time, and `changes` are from `previous`, the last without."""

    run: str
    label: str | None
    ratio: float
    ratio_interval: Interval | None
    previous: str
    changes: tuple[Difference, ...]


class Drift(OfLayout, frozen=True):
    """`ratio` is the gradual change from first to last. `total_ratio` has the steps too."""

    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict
    total_ratio: float
    runs: int
    # Of `total_ratio`, allowing for the noise between runs.
    total_verdict: Verdict


class History(Struct, frozen=True):
    """The JSON of `history`."""

    runs: int
    steps: tuple[Step, ...]
    drift: tuple[Drift, ...]
    warnings: tuple[str, ...]
    # The layouts that failed, timed out or were cut short in the newest run.
    newest_failures: tuple[str, ...] = ()
    # Jumps that may be steps, but may also be noise, the likeliest first.
    suspects: tuple[Step, ...] = ()


class Track(OfLayout, frozen=True):
    """One layout through the history. `places` are those of the runs that timed it."""

    places: list[int]
    seconds: list[float]
    course: Course
    noise: float


def tracks_of(runs: Sequence[Timed]) -> list[Track]:
    """Return a track for each layout that at least two runs timed."""
    keys = {key: None for run in runs for key in run.layouts}
    return [track for key in keys if (track := _track(runs, key))]


def history_of(runs: Sequence[Timed], tracks: Sequence[Track]) -> History:
    found = [(track, *step) for track in tracks for step in track.course.steps.items()]
    found.sort(key=lambda step: step[0].places[step[1]])
    jumps = [(track, track.course.suspect) for track in tracks if track.course.suspect]
    jumps.sort(key=lambda pair: -pair[1].strength)
    newest = runs[-1].layouts.values()
    return History(
        runs=len(runs),
        steps=tuple(_step(runs, track, position, size) for track, position, size in found),
        drift=tuple(map(_drift, tracks)),
        warnings=tuple(_warnings(runs, tracks)),
        newest_failures=tuple(
            row.title for row in newest if row.status in ("failed", "timeout") or row.bound
        ),
        suspects=tuple(_step(runs, track, jump.position, jump.size) for track, jump in jumps),
    )


def _step(runs: Sequence[Timed], track: Track, position: int, size: Estimate) -> Step:
    before = runs[track.places[position - 1]]
    after = runs[track.places[position]]
    return Step(
        id=track.id,
        variant=track.variant,
        run=after.run,
        label=after.label,
        ratio=size.value,
        ratio_interval=size.interval,
        previous=before.run,
        changes=(*work_changes(before, after), *environment_changes(before, after)),
    )


def _drift(track: Track) -> Drift:
    course = track.course
    total = math.exp(course.fitted[-1] - course.fitted[0])
    verdict = verdict_of(course.drift.interval, MIN_STEP)
    # Steps have been shown to be real, and so has a drift with a verdict.
    is_shown = course.steps or verdict in ("slower", "faster")
    error = 0 if is_shown else 1.96 * math.sqrt(2) * track.noise
    overall = verdict_of(around(total, error), MIN_STEP)
    if overall == "unclear" and verdict == "same":
        overall = verdict
    if course.suspect and verdict != "same":
        verdict = "unclear"  # The change may have come all at once.
    return Drift(track.id, track.variant, *course.drift, verdict, total, len(track.places), overall)


def name_of(run: Timed) -> str:
    return run.label or run.run


def _track(runs: Sequence[Timed], key: Key) -> Track | None:
    found = {place: run.layouts.get(key) for place, run in enumerate(runs)}
    timings = {
        place: timing
        for place, timing in found.items()
        if timing and timing.seconds and not timing.bound
    }
    if len(timings) < 2:
        return None
    seconds = [geometric_mean(timing.seconds.values()) for timing in timings.values()]
    spreads = [
        spread_of([timing.seconds]) for timing in timings.values() if len(timing.seconds) > 1
    ]
    expected = between_runs(median(spreads)) if spreads else BETWEEN_RUN_DEVIATION / 2
    course = course_of(np.array(list(timings), float), np.log(seconds), expected)
    first = next(iter(timings.values()))
    return Track(first.id, first.variant, list(timings), seconds, course, expected)


def _warnings(runs: Sequence[Timed], tracks: Sequence[Track]) -> Iterator[str]:
    # The code is what a history is of, so it is expected to change.
    changed = {
        name_of(b): keys
        for a, b in pairwise(runs)
        if (keys := {change.key for change in work_changes(a, b)} - {CODE})
    }
    if changed:
        what = listing(sorted(set().union(*changed.values())))
        yield f"The work itself changes at {listing(list(changed))}: {what}."
    if len({run.stops_early for run in runs if run.work}) > 1:
        yield METHOD_CHANGED.format(listing([name_of(run) for run in runs if run.stops_early]))
    if len(runs) < _FEW_RUNS and any(track.course.steps for track in tracks):
        yield "So few runs say little about the noise between runs. Confirm a step with `compare`."
    for track in tracks:
        if odd := [name_of(runs[track.places[index]]) for index in track.course.outliers]:
            yield f"At {track.title}, single runs stand apart, and are left out: {listing(odd)}."
        for index, end in ((1, 0), (len(track.places) - 1, -1)):
            if index in track.course.steps:
                name = name_of(runs[track.places[end]])
                yield f"A step at {track.title} rests on the one run {name}; measure that again."
        if missing := [
            name_of(runs[place]) for place in sorted(set(range(len(runs))) - {*track.places})
        ]:
            yield (
                f"{track.title} is absent, failed or was cut short in "
                f"{plural(len(missing), 'run')}: {listing(missing)}."
            )
