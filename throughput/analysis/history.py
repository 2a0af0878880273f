"""Many runs in order: where each layout's time stepped, and how far it drifted.

A layout is one way to divide a machine among models. A step is a sudden, lasting change in its time
between two runs, and drift is a gradual change. A suspect is a jump too weak to be called a step. A
run's work is what it trained: its settings, code and data.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import geometric_mean, median

import numpy as np
from msgspec import Struct

from throughput.analysis.comparison import (
    METHOD_CHANGED,
    TWO_RUN_DEVIATIONS,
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
    RunTimings,
    environment_changes,
    work_changes,
)
from throughput.records.layout import OfLayout
from throughput.stats import BETWEEN_RUN_DEVIATION, Estimate, Interval, around
from throughput.units import listing, plural

_FEW_RUNS = 10


class Step(OfLayout, frozen=True):
    """A sudden change in one layout's time. `ratio` is the new time ÷ the old.

    `run` is the first run with the new time, and `previous` is the last without. `changes` are the
    differences in the work and the environment between those two.
    """

    run: str
    label: str | None
    ratio: float
    ratio_interval: Interval | None
    previous: str
    changes: tuple[Difference, ...]


class Drift(OfLayout, frozen=True):
    """How one layout's time changed from the first run to the last.

    `ratio` is the gradual part of the change. `total_ratio` has the steps too.
    """

    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict
    total_ratio: float
    runs: int
    # Of `total_ratio`, allowing for the noise between runs.
    total_verdict: Verdict


class History(Struct, frozen=True):
    """The steps and the drift in a series of runs. This is the JSON of the `history` command."""

    runs: int
    steps: tuple[Step, ...]
    drift: tuple[Drift, ...]
    warnings: tuple[str, ...]
    # The layouts that failed, timed out or were cut short in the newest run.
    newest_failures: tuple[str, ...] = ()
    # Jumps that may be steps, but may also be noise, the likeliest first.
    suspects: tuple[Step, ...] = ()


class Track(OfLayout, frozen=True):
    """One layout's times through the history, with the steps and drift that were fitted to them.

    `places` are the positions of the runs that timed it. `noise` is the expected deviation of the
    log of its time from run to run.
    """

    places: list[int]
    seconds: list[float]
    course: Course
    noise: float


def tracks_of(runs: Sequence[RunTimings]) -> list[Track]:
    """Return a track for each layout that at least two runs timed."""
    keys = dict.fromkeys(key for run in runs for key in run.layouts)
    tracks = [_track(runs, key) for key in keys]
    return [track for track in tracks if track]


def history_of(runs: Sequence[RunTimings], tracks: Sequence[Track]) -> History:
    """Gather the steps, drift and warnings of every layout's track. `runs` are oldest first."""
    steps_by_place = defaultdict(list)
    for track in tracks:
        for position, size in track.course.steps.items():
            steps_by_place[track.places[position]].append(_step(runs, track, position, size))
    steps = [step for place in sorted(steps_by_place) for step in steps_by_place[place]]

    suspects = [(track, track.course.suspect) for track in tracks if track.course.suspect]
    suspects.sort(key=lambda track_and_jump: -track_and_jump[1].strength)

    newest_failures = [
        timing.title
        for timing in runs[-1].layouts.values()
        if timing.status in ("failed", "timeout") or timing.bound
    ]
    return History(
        runs=len(runs),
        steps=tuple(steps),
        drift=tuple(_drift(track) for track in tracks),
        warnings=tuple(_warnings(runs, tracks)),
        newest_failures=tuple(newest_failures),
        suspects=tuple(_step(runs, track, jump.position, jump.size) for track, jump in suspects),
    )


def _step(runs: Sequence[RunTimings], track: Track, position: int, size: Estimate) -> Step:
    """Describe the jump just before the time at `position` in a track, and what changed there."""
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
    """Judge a track's gradual change, and its total change with the steps.

    A change of under `MIN_STEP`, as a share, counts as "same".
    """
    course = track.course
    verdict = verdict_of(course.drift.interval, MIN_STEP)
    total_ratio = math.exp(course.fitted[-1] - course.fitted[0])

    # Steps have been shown to be real, and so has a drift with a verdict.
    is_shown = course.steps or verdict in ("slower", "faster")
    # Otherwise allow the 95% noise of a difference between two runs.
    error = 0 if is_shown else TWO_RUN_DEVIATIONS * track.noise
    total_verdict = verdict_of(around(total_ratio, error), MIN_STEP)
    if total_verdict == "unclear" and verdict == "same":
        total_verdict = "same"

    if course.suspect and verdict != "same":
        verdict = "unclear"  # The change may have come all at once.
    return Drift(
        id=track.id,
        variant=track.variant,
        ratio=course.drift.value,
        ratio_interval=course.drift.interval,
        verdict=verdict,
        total_ratio=total_ratio,
        runs=len(track.places),
        total_verdict=total_verdict,
    )


def name_of(run: RunTimings) -> str:
    """Return what warnings call a run: the user's label, or else its folder."""
    return run.label or run.run


def _track(runs: Sequence[RunTimings], key: Key) -> Track | None:
    """Follow one layout through the runs. Return None if fewer than two timed it in full."""
    places = []
    timings = []
    for place, run in enumerate(runs):
        timing = run.layouts.get(key)
        if timing and timing.seconds and not timing.bound:
            places.append(place)
            timings.append(timing)
    if len(timings) < 2:
        return None

    seconds = [geometric_mean(timing.seconds.values()) for timing in timings]
    # The noise between runs is judged from the noise between each run's own repeats.
    spreads = [spread_of([timing.seconds]) for timing in timings if len(timing.seconds) > 1]
    noise = between_runs(median(spreads)) if spreads else BETWEEN_RUN_DEVIATION / 2
    course = course_of(np.array(places, float), np.log(seconds), noise)
    return Track(timings[0].id, timings[0].variant, places, seconds, course, noise)


def _warnings(runs: Sequence[RunTimings], tracks: Sequence[Track]) -> Iterator[str]:
    """Yield the reasons to trust a history less: first the whole's, and then each layout's."""
    changes_by_run = {}
    for before, after in pairwise(runs):
        # The code is what a history is of, so it is expected to change.
        keys = {change.key for change in work_changes(before, after)} - {CODE}
        if keys:
            changes_by_run[name_of(after)] = keys
    if changes_by_run:
        all_keys = sorted(set().union(*changes_by_run.values()))
        yield f"The work itself changes at {listing(list(changes_by_run))}: {listing(all_keys)}."

    # Only some runs stopped repeating once precise. An imported table has no `work`, and can't say.
    if len({run.stops_early for run in runs if run.work}) > 1:
        yield METHOD_CHANGED.format(listing([name_of(run) for run in runs if run.stops_early]))
    if len(runs) < _FEW_RUNS and any(track.course.steps for track in tracks):
        yield "So few runs say little about the noise between runs. Confirm a step with `compare`."
    for track in tracks:
        yield from _track_warnings(runs, track)


def _track_warnings(runs: Sequence[RunTimings], track: Track) -> Iterator[str]:
    """Warn of one layout's outliers, of steps that rest on one run, and of runs that lack it."""
    names = [name_of(runs[place]) for place in track.places]
    outliers = [names[position] for position in track.course.outliers]
    if outliers:
        yield f"At {track.title}, single runs stand apart, and are left out: {listing(outliers)}."

    # A step just after the first run, or just before the last, has only that run on one side.
    for position, name in ((1, names[0]), (len(names) - 1, names[-1])):
        if position in track.course.steps:
            yield f"A step at {track.title} rests on the one run {name}; measure that again."

    timed_places = set(track.places)
    missing = [name_of(run) for place, run in enumerate(runs) if place not in timed_places]
    if missing:
        yield (
            f"{track.title} is absent, failed or was cut short in "
            f"{plural(len(missing), 'run')}: {listing(missing)}."
        )
