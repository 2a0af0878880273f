"""A sweep's results, in order of rank."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any, Literal

from msgspec import Struct

from throughput.analysis.candidates import candidates_of
from throughput.analysis.groups import (
    Group,
    GroupsSummary,
    summarise_groups,
)
from throughput.analysis.sharing import SharingSummary, summarise_sharing
from throughput.records.experiment import EstimatorSpec, Experiment, SweepSection
from throughput.records.run import (
    Changed,
    Fitted,
    GroupFitted,
    Invocation,
    SweepManifest,
    SweepRecord,
)
from throughput.units import plural


class Candidate(Struct, frozen=True):
    """`score` is the mean over the folds. `result_file` has what a function returned."""

    params: dict[str, Any]
    status: Literal["ok", "failed", "planned", "pruned"]
    score: float | None = None
    score_stdev: float | None = None
    # Unknown for a pruned candidate, whose unfinished fits are not recorded.
    seconds: float | None = None
    reason: str | None = None
    result_file: str | None = None
    # The part of `reason` that can hold no secret of the user's.
    cause: str | None = None
    # The mean of the rounds at which its folds stopped early.
    rounds: int | None = None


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
    sharing: SharingSummary | None = None
    # A sweep with `by` has these, and no `candidates`.
    groups: tuple[Group, ...] = ()
    by: GroupsSummary | None = None

    @property
    def has_failures(self) -> bool:
        all_rows = [self.by.all_rows] if self.by and self.by.all_rows else []
        rows: list[Candidate | Group] = [*self.candidates, *self.groups, *all_rows]
        return any(row.status == "failed" for row in rows)


def summarise_sweep(
    manifest: SweepManifest, records: Sequence[SweepRecord], run: str
) -> SweepSummary:
    experiment, data = manifest.about.experiment, manifest.about.data
    assert experiment.sweep
    folds, is_by_groups = folds_of(experiment), bool(experiment.sweep.key_columns)
    fits: dict[int, dict[int, Fitted]] = defaultdict(dict)
    for record in records:
        if isinstance(record, Fitted):
            fits[record.candidate][record.fold] = record  # A retry replaces a failure.
    rows = [
        candidate_row(params, list(fits.get(number, {}).values()), folds)
        for number, params in enumerate(() if is_by_groups else candidates_of(experiment))
    ]
    if records and isinstance(records[-1], Invocation) and records[-1].has_pruned:
        rows = [Candidate(row.params, "pruned") if row.status == "planned" else row for row in rows]
    rows.sort(key=best_first(experiment.sweep))
    best = rows[0] if rows and rows[0].score is not None else None
    last = next((record for record in reversed(records) if isinstance(record, Invocation)), None)
    all_fits = [fit for own in fits.values() for fit in own.values()]
    # Only a search records what it shares, and only since format 2.
    scored = [fit for fit in all_fits if not fit.error]
    is_recorded = scored and all(fit.saved_by or fit.not_saved for fit in scored)
    groups, by = summarise_groups(experiment.sweep, is_search(experiment), records) or ([], None)
    all_rows = [by.all_rows] if by and by.all_rows else []
    everything: list[Candidate | Group] = [*rows, *groups, *all_rows]
    is_complete = all(row.status != "planned" for row in everything)
    return SweepSummary(
        format=manifest.format,
        run=run,
        name=experiment.name,
        complete=is_complete and bool(rows or groups),
        layout=last.layout if last else None,
        hosts=last.hosts if last else None,
        seconds=last.seconds if last else None,
        forecast_seconds=last.forecast_seconds if last else None,
        folds=folds,
        best_params=best.params if best else None,
        best_score=best.score if best else None,
        model_file=last.model_file if last else None,
        warnings=(
            *(data.notes if data else ()),
            *(last.warnings if last else ()),
            *_of_code(records),
        ),
        candidates=tuple(rows),
        sharing=summarise_sharing(all_fits) if is_recorded else None,
        groups=tuple(groups),
        by=by,
    )


def _of_code(records: Sequence[SweepRecord]) -> Iterator[str]:
    trained = before_change = 0
    for record in records:
        trained += isinstance(record, Fitted | GroupFitted) and not record.error
        if isinstance(record, Changed) and record.is_other_code:
            before_change = trained
    if before_change:
        yield f"The code was changed on a resume, after {plural(before_change, 'fit')}."


def candidate_row(params: dict[str, Any], fits: Sequence[Fitted], folds: int) -> Candidate:
    seconds = sum(fit.seconds for fit in fits)
    if len(fits) < folds:
        return Candidate(params, "planned", seconds=seconds)
    if failed := next((fit for fit in fits if fit.error), None):
        return Candidate(params, "failed", seconds=seconds, reason=failed.error, cause=failed.cause)
    scores = [score for fit in fits if (score := fit.results.get("test_score")) is not None]
    if len(scores) < folds:
        return Candidate(params, "ok", seconds=seconds, result_file=fits[0].result_file)
    stops = [rounds for fit in fits if (rounds := fit.results.get("rounds"))]
    stdev, rounds = pstdev(scores) if folds > 1 else None, round(fmean(stops)) if stops else None
    return Candidate(params, "ok", fmean(scores), stdev, seconds, rounds=rounds)


def is_search(experiment: Experiment) -> bool:
    return isinstance(experiment.workload, EstimatorSpec)


def folds_of(experiment: Experiment) -> int:
    return experiment.sweep.folds if experiment.sweep and is_search(experiment) else 1


def best_first(section: SweepSection) -> Callable[[Candidate], tuple[bool, bool, float]]:
    sign = 1 if section.direction == "minimize" else -1
    return lambda row: (row.status != "ok", row.score is None, sign * (row.score or 0))
