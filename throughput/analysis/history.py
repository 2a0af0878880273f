"""Many runs in order: where each layout's time stepped, and how far it drifted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean, median

import numpy as np
from msgspec import Struct

from throughput.analysis.comparison import Verdict, between_runs, spread_of, verdict_of
from throughput.analysis.conditions import CODE, Difference
from throughput.analysis.steps import MIN_STEP, Course, course_of
from throughput.analysis.timings import Key, Timed, environment_changes, work_changes
from throughput.records.layout import Variant
from throughput.stats import BETWEEN_RUN_DEVIATION, Interval
from throughput.units import listing, plural

_FEW_RUNS = 10


class Step(Struct, frozen=True):
    """`run` is the first with the new time, and `changes` are from `previous`, the last without."""

    run: str
    label: str | None
    id: str
    variant: Variant
    ratio: float
    ratio_interval: Interval | None
    previous: str
    changes: tuple[Difference, ...]


class Drift(Struct, frozen=True):
    """`ratio` is the gradual change from first to last. `total_ratio` has the steps too."""

    id: str
    variant: Variant
    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict
    total_ratio: float
    runs: int


class History(Struct, frozen=True):
    """The JSON of `history`."""

    runs: int
    steps: tuple[Step, ...]
    drift: tuple[Drift, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Track:
    """One layout through the history. `places` are those of the runs that timed it."""

    id: str
    variant: Variant
    places: list[int]
    seconds: list[float]
    course: Course

    @property
    def title(self) -> str:
        return self.variant.title(self.id)


def tracks_of(runs: Sequence[Timed]) -> list[Track]:
    """Return a track for each layout that at least two runs timed."""
    keys = {key: None for run in runs for key in run.layouts}
    return [track for key in keys if (track := _track(runs, key))]


def history_of(runs: Sequence[Timed], tracks: Sequence[Track]) -> History:
    steps, drift = [], []
    for track in tracks:
        course = track.course
        for at, (ratio, interval) in course.steps.items():
            before, after = runs[track.places[at - 1]], runs[track.places[at]]
            step = Step(
                *(after.run, after.label, track.id, track.variant, ratio, interval),
                previous=before.run,
                changes=(*work_changes(before, after), *environment_changes(before, after)),
            )
            steps.append((track.places[at], step))
        total = math.exp(course.fitted[-1] - course.fitted[0])
        verdict = verdict_of(course.drift.interval, MIN_STEP)
        drift.append(
            Drift(track.id, track.variant, *course.drift, verdict, total, len(track.places))
        )
    steps.sort(key=lambda pair: pair[0])
    warnings = tuple(_warnings(runs, tracks))
    return History(len(runs), tuple(step for _, step in steps), tuple(drift), warnings)


def name_of(run: Timed) -> str:
    return run.label or run.run


def _track(runs: Sequence[Timed], key: Key) -> Track | None:
    found = {at: run.layouts.get(key) for at, run in enumerate(runs)}
    timings = {at: each for at, each in found.items() if each and each.seconds and not each.bound}
    if len(timings) < 2:
        return None
    seconds = [geometric_mean(each.seconds.values()) for each in timings.values()]
    spreads = [spread_of([each.seconds]) for each in timings.values() if len(each.seconds) > 1]
    expected = between_runs(median(spreads)) if spreads else BETWEEN_RUN_DEVIATION / 2
    course = course_of(np.array(list(timings), float), np.log(seconds), expected)
    first = next(iter(timings.values()))
    return Track(first.id, first.variant, list(timings), seconds, course)


def _warnings(runs: Sequence[Timed], tracks: Sequence[Track]) -> Iterator[str]:
    # The code is what a history is of, so it is expected to change.
    changed = {
        name_of(b): keys
        for a, b in pairwise(runs)
        if (keys := {each.key for each in work_changes(a, b)} - {CODE})
    }
    if changed:
        what = listing(sorted(set().union(*changed.values())))
        yield f"The work itself changes at {listing(list(changed))}: {what}."
    if len(runs) < _FEW_RUNS and any(track.course.steps for track in tracks):
        yield "So few runs say little about the noise between runs. Confirm a step with `compare`."
    for track in tracks:
        if odd := [name_of(runs[track.places[at]]) for at in track.course.outliers]:
            yield f"At {track.title}, single runs stand apart, and are left out: {listing(odd)}."
        for at, end in ((1, 0), (len(track.places) - 1, -1)):
            if at in track.course.steps:
                name = name_of(runs[track.places[end]])
                yield f"A step at {track.title} rests on the one run {name}; measure that again."
        if missing := [name_of(runs[at]) for at in sorted(set(range(len(runs))) - {*track.places})]:
            yield (
                f"{track.title} is absent, failed or was cut short in "
                f"{plural(len(missing), 'run')}: {listing(missing)}."
            )
