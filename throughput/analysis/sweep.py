"""A sweep's results, ranked."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any, Literal

from msgspec import Struct

from throughput.analysis.candidates import Candidates
from throughput.records.experiment import SklearnSpec, XgboostSpec
from throughput.records.sweep import Fitted, Sitting, SweepManifest


class Candidate(Struct, frozen=True):
    """`score` is the mean over the folds. `result_file` has what a function returned."""

    params: dict[str, Any]
    status: Literal["ok", "failed", "planned"]
    score: float | None = None
    score_stdev: float | None = None
    seconds: float = 0
    reason: str | None = None
    result_file: str | None = None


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
    manifest: SweepManifest, records: Sequence[Fitted | Sitting], run: str
) -> SweepSummary:
    experiment, data = manifest.about.experiment, manifest.about.data
    assert experiment.sweep
    folds = (
        experiment.sweep.folds if isinstance(experiment.workload, XgboostSpec | SklearnSpec) else 1
    )
    fits: dict[int, dict[int, Fitted]] = defaultdict(dict)
    for record in records:
        if isinstance(record, Fitted):
            fits[record.candidate][record.fold] = record  # A retry replaces a failure.
    rows = [
        _candidate(params, list(fits.get(at, {}).values()), folds)
        for at, params in enumerate(Candidates(experiment.sweep))
    ]
    sign = 1 if experiment.sweep.direction == "minimize" else -1
    rows.sort(key=lambda row: (row.status != "ok", row.score is None, sign * (row.score or 0)))
    best = rows[0] if rows and rows[0].score is not None else None
    last = next((record for record in reversed(records) if isinstance(record, Sitting)), None)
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
    if reason := next((fit.error for fit in fits if fit.error), None):
        return Candidate(params, "failed", seconds=seconds, reason=reason)
    scores = [score for fit in fits if (score := fit.results.get("test_score")) is not None]
    if len(scores) < folds:
        return Candidate(params, "ok", seconds=seconds, result_file=fits[0].result_file)
    return Candidate(params, "ok", fmean(scores), pstdev(scores) if folds > 1 else None, seconds)
