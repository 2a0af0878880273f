"""A sweep's results, in order of rank.

A sweep trains the user's real models. A candidate is one combination of parameters, and a fit is
one candidate on one fold. Pruning drops clear losers before they have had all their folds. A sweep
with `by` trains a model for each group of rows instead. An `Invocation` record ends each command's
work on the run, and a resume appends more records.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from throughput.analysis.candidates import candidates_of
from throughput.analysis.groups import (
    Group,
    GroupsSummary,
    summarise_groups,
)
from throughput.analysis.sharing import PRUNED, SharingSummary, summarise_sharing
from throughput.records.experiment import EstimatorSpec, Experiment, SweepSection
from throughput.records.run import (
    Changed,
    Fitted,
    GroupFitted,
    Invocation,
    Screened,
    SweepManifest,
    SweepRecord,
)
from throughput.units import plural


class Candidate(Struct, frozen=True):
    """The result of one combination of a sweep's parameters.

    `score` is the mean over the folds. `result_file` has what a function returned.
    """

    params: dict[str, Any]
    status: Literal["ok", "failed", "planned", "pruned"]
    score: float | None = None
    score_stdev: float | None = None
    # Unknown for a pruned candidate, which lacks some of its folds.
    seconds: float | None = None
    reason: str | None = None
    result_file: str | None = None
    # The part of `reason` that can hold no secret of the user's.
    cause: str | None = None
    # The mean of the rounds at which its folds stopped early.
    rounds: int | None = None
    # Its score on each fold. A pruned candidate lacks some.
    fold_scores: tuple[float | None, ...] = ()


class SweepSummary(Struct, frozen=True):
    """A sweep's results, the best candidate first. This is the JSON of the `sweep` command.

    Its times are those of the last command that worked on the run.
    """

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
    # The positions in `candidates` of those that can't be told from the first.
    ties: tuple[int, ...] = ()
    # What the score measures, if that is known.
    metric: str | None = None
    # How many short fits pruning made, to rank the candidates.
    screens: int = 0

    @property
    def statuses(self) -> set[str]:
        """The statuses that any of its candidates or groups have."""
        all_rows = [self.by.all_rows] if self.by and self.by.all_rows else []
        rows: list[Candidate | Group] = [*self.candidates, *self.groups, *all_rows]
        return {row.status for row in rows}


def summarise_sweep(
    manifest: SweepManifest, records: Sequence[SweepRecord], run: str
) -> SweepSummary:
    """Return the ranked results of the sweep in the folder `run`, finished or not."""
    experiment = manifest.about.experiment
    data = manifest.about.data
    section = experiment.sweep
    assert section
    folds = folds_of(experiment)

    fits = _fits_by_candidate(records)
    all_params = () if section.key_columns else candidates_of(experiment)
    rows = [
        _candidate(params, fits.get(number, {}), folds) for number, params in enumerate(all_params)
    ]
    skipped_fits = []
    # Once a command has finished pruning, a candidate that still lacks a fold was pruned.
    if records and isinstance(records[-1], Invocation) and records[-1].has_pruned:
        for number, row in enumerate(rows):
            if row.status == "planned":
                rows[number] = replace(row, status="pruned", seconds=None)
                missing = set(range(folds)) - fits.get(number, {}).keys()
                skipped_fits += [Fitted(number, fold, 0, saved_by=PRUNED) for fold in missing]
    rows.sort(key=_best_first(section))
    best = rows[0] if rows and rows[0].score is not None else None

    groups, by = summarise_groups(section, is_search(experiment), records) or ([], None)
    results: list[Candidate | Group] = [*rows, *groups]
    if by and by.all_rows:
        results.append(by.all_rows)
    is_complete = bool(rows or groups) and all(result.status != "planned" for result in results)

    last = next((record for record in reversed(records) if isinstance(record, Invocation)), None)
    warnings = [
        *(data.notes if data else ()),
        *(last.warnings if last else ()),
        *_code_change_warnings(records),
    ]
    all_fits = [fit for by_fold in fits.values() for fit in by_fold.values()]
    return SweepSummary(
        format=manifest.format,
        run=run,
        name=experiment.name,
        complete=is_complete,
        layout=last.layout if last else None,
        hosts=last.hosts if last else None,
        seconds=last.seconds if last else None,
        forecast_seconds=last.forecast_seconds if last else None,
        folds=folds,
        best_params=best.params if best else None,
        best_score=best.score if best else None,
        model_file=last.model_file if last else None,
        warnings=tuple(warnings),
        candidates=tuple(rows),
        sharing=_sharing(all_fits, skipped_fits),
        groups=tuple(groups),
        by=by,
        ties=tuple(_ties(rows, folds)),
        metric=section.scoring or manifest.metric,
        screens=len({record.candidate for record in records if isinstance(record, Screened)}),
    )


def _fits_by_candidate(records: Sequence[SweepRecord]) -> dict[int, dict[int, Fitted]]:
    """Return the latest fit of each candidate's number on each fold."""
    fits: dict[int, dict[int, Fitted]] = defaultdict(dict)
    for record in records:
        if isinstance(record, Fitted):
            fits[record.candidate][record.fold] = record  # A retry replaces a failure.
    return fits


def _sharing(fits: Sequence[Fitted], pruned_fits: Sequence[Fitted]) -> SharingSummary | None:
    """Count the fits that a sweep saved, or return None if its records don't say.

    A fit is saved if it needed no training, as another fit gave its score or its candidate was
    pruned. Only a search records that, and only since format 2 of a run's files.
    """
    successes = [fit for fit in fits if not fit.error]
    if not successes or not all(fit.saved_by or fit.not_saved for fit in successes):
        return None
    return summarise_sharing([*fits, *pruned_fits])


def _ties(rows: Sequence[Candidate], folds: int) -> list[int]:
    """Return the positions of the candidates that can't be told from the first, the best.

    With one score each, only an equal score is known to tie.
    """
    scored = [row for row in rows if row.score is not None]
    if folds == 1 or len(scored) < 2:
        others = enumerate(scored[1:], start=1)
        return [position for position, row in others if row.score == scored[0].score]
    from throughput.analysis.ties import ties_with_first  # It needs NumPy.

    return ties_with_first([[score or 0 for score in row.fold_scores] for row in scored])


def _code_change_warnings(records: Sequence[SweepRecord]) -> Iterator[str]:
    """Warn if a resume changed the code after some models had been trained."""
    trained = 0
    trained_before_change = 0
    for record in records:
        if isinstance(record, Fitted | GroupFitted) and not record.error:
            trained += 1
        elif isinstance(record, Changed) and record.is_other_code:
            trained_before_change = trained
    if trained_before_change:
        yield f"The code was changed on a resume, after {plural(trained_before_change, 'fit')}."


def _candidate(params: dict[str, Any], fits: Mapping[int, Fitted], folds: int) -> Candidate:
    """Return a candidate's result from its `fits` by fold. Until it has all, it is "planned"."""
    by_fold = {fold: fit.results.get("test_score") for fold, fit in fits.items()}
    row = Candidate(
        params,
        "planned",
        seconds=sum(fit.seconds for fit in fits.values()),
        fold_scores=tuple(by_fold.get(fold) for fold in range(folds)),
    )
    if len(fits) < folds:
        return row

    failed = next((fit for fit in fits.values() if fit.error), None)
    if failed:
        return replace(row, status="failed", reason=failed.error, cause=failed.cause)

    scores = [score for score in row.fold_scores if score is not None]
    if len(scores) < folds:
        # It has no score, as when a function returned something else, which is in `result_file`.
        return replace(row, status="ok", result_file=fits[0].result_file)

    fold_rounds = [fit.results.get("rounds") for fit in fits.values()]
    early_stops = [rounds for rounds in fold_rounds if rounds]
    return replace(
        row,
        status="ok",
        score=fmean(scores),
        score_stdev=pstdev(scores) if folds > 1 else None,
        rounds=round(fmean(early_stops)) if early_stops else None,
    )


def is_search(experiment: Experiment) -> bool:
    """Whether a sweep cross-validates an estimator, and does not just call the user's code."""
    return isinstance(experiment.workload, EstimatorSpec)


def folds_of(experiment: Experiment) -> int:
    """Return how many fits each candidate needs: a search's folds, or else 1."""
    return experiment.sweep.folds if experiment.sweep and is_search(experiment) else 1


def _best_first(section: SweepSection) -> Callable[[Candidate], tuple[bool, bool, float]]:
    """Return a sort key that puts the best score first, and candidates that are not "ok" last."""
    sign = 1 if section.direction == "minimize" else -1
    return lambda row: (row.status != "ok", row.score is None, sign * (row.score or 0))
