"""A sweep's candidates, and their results in order of rank."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any, Literal

from msgspec import Struct

from throughput.errors import InputError
from throughput.records.experiment import EstimatorSpec, SweepSection
from throughput.records.run import Fitted, Invocation, SweepManifest

MAX_CANDIDATES = 1_000_000


class Candidates(Sequence[dict[str, Any]]):
    """Each combination of `params`, the last key changing fastest, for each of `models` indices.

    This order must never change, since a run stores only each candidate's number.
    """

    def __init__(self, section: SweepSection) -> None:
        self._axes, self.models = section.params, section.models or 1
        self._numbered = section.models is not None
        total = math.prod(map(len, section.params.values()))
        chosen = min(total, section.samples or total)
        if chosen * self.models > MAX_CANDIDATES:
            raise InputError(
                f"sweep: {chosen * self.models:,} candidates, and the limit is "
                f"{MAX_CANDIDATES:,}; set samples, or split the sweep"
            )
        self._combinations: Sequence[int] = range(chosen)
        if chosen < total:
            # Only `random()` is promised to give the same numbers in every Python version.
            draw, drawn = random.Random(0).random, set[int]()
            while len(drawn) < chosen:
                parts = [int(draw() * len(values)) for values in section.params.values()]
                drawn.add(self._number(parts))
            self._combinations = sorted(drawn)

    def __len__(self) -> int:
        return len(self._combinations) * self.models

    def __getitem__(self, candidate: Any) -> Any:
        position, index = divmod(candidate, self.models)
        number, values = self._combinations[position], {}
        for name, choices in reversed(self._axes.items()):
            number, place = divmod(number, len(choices))
            values[name] = choices[place]
        params = dict(reversed(values.items()))
        return {"index": index} | params if self._numbered else params

    def _number(self, places: Sequence[int]) -> int:
        number = 0
        for place, choices in zip(places, self._axes.values(), strict=True):
            number = number * len(choices) + place
        return number


class Candidate(Struct, frozen=True):
    """`score` is the mean over the folds. `result_file` has what a function returned."""

    params: dict[str, Any]
    status: Literal["ok", "failed", "planned"]
    score: float | None = None
    score_stdev: float | None = None
    seconds: float = 0
    reason: str | None = None
    result_file: str | None = None
    # The part of `reason` that can hold no secret of the user's.
    cause: str | None = None


class SweepSummary(Struct, frozen=True):
    """The JSON of `sweep`. Its times are those of the last command that worked on the run."""

    format: int
    run: str
    name: str
    complete: bool
    layout: str | None
    hosts: int | None
    seconds: float | None
    forecast_seconds: float | None
    folds: int
    best_params: dict[str, Any] | None
    best_score: float | None
    model_file: str | None
    warnings: tuple[str, ...]
    candidates: tuple[Candidate, ...]


def summarise_sweep(
    manifest: SweepManifest, records: Sequence[Fitted | Invocation], run: str
) -> SweepSummary:
    experiment, data = manifest.about.experiment, manifest.about.data
    assert experiment.sweep
    folds = experiment.sweep.folds if isinstance(experiment.workload, EstimatorSpec) else 1
    fits: dict[int, dict[int, Fitted]] = defaultdict(dict)
    for record in records:
        if isinstance(record, Fitted):
            fits[record.candidate][record.fold] = record  # A retry replaces a failure.
    rows = [
        _candidate(params, list(fits.get(number, {}).values()), folds)
        for number, params in enumerate(Candidates(experiment.sweep))
    ]
    sign = 1 if experiment.sweep.direction == "minimize" else -1
    rows.sort(key=lambda row: (row.status != "ok", row.score is None, sign * (row.score or 0)))
    best = rows[0] if rows and rows[0].score is not None else None
    last = next((record for record in reversed(records) if isinstance(record, Invocation)), None)
    return SweepSummary(
        format=manifest.format,
        run=run,
        name=experiment.name,
        complete=all(row.status != "planned" for row in rows),
        layout=last.layout if last else None,
        hosts=last.hosts if last else None,
        seconds=last.seconds if last else None,
        forecast_seconds=last.forecast_seconds if last else None,
        folds=folds,
        best_params=best.params if best else None,
        best_score=best.score if best else None,
        model_file=last.model_file if last else None,
        warnings=(*(data.notes if data else ()), *(last.warnings if last else ())),
        candidates=tuple(rows),
    )


def _candidate(params: dict[str, Any], fits: Sequence[Fitted], folds: int) -> Candidate:
    seconds = sum(fit.seconds for fit in fits)
    if len(fits) < folds:
        return Candidate(params, "planned", seconds=seconds)
    if failed := next((fit for fit in fits if fit.error), None):
        return Candidate(params, "failed", seconds=seconds, reason=failed.error, cause=failed.cause)
    scores = [score for fit in fits if (score := fit.results.get("test_score")) is not None]
    if len(scores) < folds:
        return Candidate(params, "ok", seconds=seconds, result_file=fits[0].result_file)
    return Candidate(params, "ok", fmean(scores), pstdev(scores) if folds > 1 else None, seconds)
