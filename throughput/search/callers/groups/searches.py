"""The trainer of a sweep by groups, for an estimator: each group's own search, and its model.

Most groups are searched whole, in one task. A large one is divided among workers, in the same
stages and with the same result.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.pipeline import Pipeline

from throughput.data.dataset import size_of
from throughput.data.groups import Rows, take
from throughput.errors import Failure
from throughput.local.preload import Preload
from throughput.models.fitter import ModelFitter
from throughput.records.experiment import SweepSection
from throughput.records.run import ALL_ROWS, Fitted, GroupFitted
from throughput.search.callers.candidates import scoreboard_for
from throughput.search.callers.groups.choices import Choice, with_choice
from throughput.search.callers.groups.estimators import EstimatorTrainer, libraries_of
from throughput.search.callers.groups.folds import usable_splits
from throughput.search.callers.groups.source import GroupStages
from throughput.search.callers.groups.trainer import Trained
from throughput.search.callers.sweeps.evaluation import folds_rule
from throughput.search.callers.sweeps.table import TableFolds
from throughput.search.engine.card import give_way_if_full
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.sources.race import race
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Folds, Scoring
from throughput.search.training.early_stopping import EarlyStopping, params_for_rounds
from throughput.search.training.sharing.planner import build
from throughput.units import plural


class SearchSettings(NamedTuple):
    """What all the groups' searches have in common.

    With `labels`, the target holds each class's position among those. With `fill`, a missing
    number becomes the mean of the group's own training rows.
    """

    estimator: Any
    # A multiclass objective must be told when there are only two.
    for_two_classes: Any
    wrapper: type | None
    # The wrapper of the model that is saved, which learns the `labels` themselves.
    saved_wrapper: type | None
    scorer: Any
    is_log_loss: bool
    has_classes: bool
    labels: np.ndarray | None
    weights_key: str
    fill: bool
    candidates: Sequence[Choice]
    section: SweepSection


class Whole(NamedTuple):
    """The work of a group that is not divided. With a `choice`, that is its only candidate."""

    choice: Choice | None


class _Fits(NamedTuple):
    tasks: Sequence[FitTask]


class _ScoreEachGroup(NamedTuple):
    """Fit the model of all rows on one fold, and score it on each group's test rows."""

    fold: int
    params: Mapping[str, Any]


class _Refit(NamedTuple):
    record: GroupFitted
    params: Mapping[str, Any]


class GroupSearchTrainer(EstimatorTrainer):
    """A group's rows are "X", "y", "roles", "group", and perhaps "weights".

    The column that the folds follow, if they follow one, is "time" or "split_groups".
    """

    def __init__(self, search: SearchSettings) -> None:
        self._search = search

    def roots(self) -> dict[str, Any]:
        return {"the estimator": self._search}

    def preload(self) -> Preload:
        return libraries_of(self._search.estimator, __name__)

    def seconds_allowed(self, task: FitTask) -> float:
        """Allow the timeout once for each fit that the group's search may make."""
        folds: int = task.work.batch_rows["roles"].shape[1]
        return self.timeout_seconds * (1 + folds * (1 + len(self._search.candidates)))

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        (group,), work = task.candidates, task.work.step
        search = GroupSearch(self._search, group, task.work.rows())
        search.validation.memory_limit_bytes = self.memory_limit_bytes
        search.validation.memory_share = 1 / self.streams
        if isinstance(work, Whole):
            stages, results = search.stages(work.choice, max_parts=1), None
            try:
                while parts := stages.send(results):  # type: ignore[arg-type]
                    done = (search.do_part(part, task, is_cancelled) for part in parts)
                    results = [FitResult(Fitted(group, 1, 0), details=own) for own in done]
            except StopIteration as last:
                work = last.value
        if isinstance(work, _Refit):
            start = perf_counter()
            model = self.pickled(search.final_model(work.params, task))
            seconds = (perf_counter() - start) * (1 + task.borrowed_workers)
            return Trained(replace(work.record, fit_seconds=seconds), model)
        return Trained(search.do_part(work, task, is_cancelled))


class GroupSearch:
    """One group's candidates on its folds. Its own folds are numbered from 0, with none skipped."""

    def __init__(self, settings: SearchSettings, group: int, rows: Rows) -> None:
        self._settings, self._group, self._rows = settings, group, rows
        has_two = settings.has_classes and len(np.unique(rows["y"])) == 2
        self._estimator = settings.for_two_classes if has_two else settings.estimator
        by_fold, y = usable_splits(rows), rows["y"]
        # Whatever the candidate, a model that has seen only one class always predicts that.
        self._with_one_class = {
            fold: by_fold.pop(fold)
            for fold, (train, _) in list(by_fold.items())
            if settings.has_classes and (y[train] == y[train[0]]).all()
        }
        self._fold_numbers, self._splits = list(by_fold), list(by_fold.values())
        self._filler = SimpleImputer(keep_empty_features=True) if settings.fill else None

    @cached_property
    def validation(self) -> CrossValidation:
        X, y, weights = self._rows["X"], self._rows["y"], self._rows.get("weights")
        settings = self._settings
        filled = TableFolds(
            X, y, weights, settings.weights_key, self._splits, self._filler, size_of(X)
        )
        folds: Folds = filled
        if not self._filler:
            folds = Arrays(X, y, self._splits, filled.fit_params, filled.score_params)
        scoring = Scoring(settings.scorer, error_score="raise", needs_only_predictions=True)
        validation = CrossValidation(self._estimator, folds, scoring, settings.wrapper)
        patience = settings.section.early_stopping_rounds
        if patience and self._splits:
            split_by = self._rows.get("time", self._rows.get("split_groups"))
            rule = folds_rule(settings.section, split_by)
            validation.early_stopping = EarlyStopping.on_folds(
                patience, self._estimator, y, self._splits, rule
            )
        return validation

    def stages(self, given: Choice | None, max_parts: int) -> GroupStages:
        """Search, score the model of all rows on each group, and return the work of the refit."""
        choices = [given] if given else self._settings.candidates
        candidates = [self._with_rounds(own.estimator_params, own.rounds) for own in choices]
        is_all_rows, fits, seconds = self._group == ALL_ROWS, list[Fitted](), 0.0
        # Scoring each group gives the fold's score too, which is all that one candidate needs.
        stops_early = self._settings.section.early_stopping_rounds
        if (
            self._settings.section.retrain
            and not choices[1:]
            and (choices[0].rounds or not stops_early)
        ):
            record = GroupFitted(self._group, rounds=choices[0].rounds)
            return _Refit(with_choice(record, choices[0]), candidates[0])
        needs_search = len(choices) > 1 or stops_early or not is_all_rows
        for tasks in self._search(candidates, fits) if self._splits and needs_search else ():
            parts = [_Fits(own) for own in _divided(tasks, max_parts)]
            for part, result in zip(parts, (yield parts), strict=True):
                fits += result.details or _failed(part.tasks, result)
                seconds += result.record.seconds
        outcome = _Outcome(fits, len(choices))

        by_group: dict[int, list[float | None]] = {}
        if is_all_rows and self._splits:
            chosen = list(map(outcome.best_without, range(len(self._splits))))
            results = yield [
                _ScoreEachGroup(fold, self._with_rounds(candidates[n], outcome.rounds(n)))
                for fold, n in enumerate(chosen)
            ]
            for fold, result in enumerate(results):
                score, by_group[fold] = result.details or (None, [])
                seconds += result.record.seconds
                if not needs_search:
                    fits.append(Fitted(0, fold, 0, {"test_score": score}, result.record.error))
            outcome = _Outcome(fits, len(choices))

        best = outcome.best_without(None)
        rounds = outcome.rounds(best) or choices[best].rounds
        constant = self._constant_scores()
        scores = [*outcome.scores_of(best, None), *constant.values()]
        record = GroupFitted(
            self._group,
            seconds,
            rounds=rounds,
            score=fmean(scores) if scores else None,
            held_out=_in_order(self._renumbered(outcome.held_out()) | constant, None),
            by_group=_in_order(self._renumbered(by_group), []),
            note=outcome.note(len(scores), self._rows["roles"].shape[1]),
            fits=len(choices) * len(self._splits),
            trained=sum(not fit.saved_by for fit in fits if fit.candidate < len(choices)),
        )
        return _Refit(
            with_choice(record, choices[best]), self._with_rounds(candidates[best], rounds)
        )

    def do_part(self, work: Any, task: FitTask, is_cancelled: Callable[[], bool]) -> Any:
        if isinstance(work, _ScoreEachGroup):
            return self._score_each_group(work, task)
        placed = (replace(own, threads=task.threads, device=task.device) for own in work.tasks)
        return [
            result.record for own in placed for result in self.validation.train(own, is_cancelled)
        ]

    def final_model(self, params: Mapping[str, Any], task: FitTask) -> Any:
        labels = self._settings.labels
        y = self._rows["y"] if labels is None else labels[self._rows["y"]]
        return self._fitted(params, task, np.arange(len(y)), y, self._settings.saved_wrapper)

    def _search(self, candidates: Sequence[Any], fits: list[Fitted]) -> Iterator[list[FitTask]]:
        """Yield the tasks of each stage. Their records must be in `fits` before it goes on."""
        planner = self.validation.planner()
        folds = len(self._splits)
        if not self._settings.section.prune or folds == 1:
            yield planner.tasks(dict(enumerate(candidates)), range(folds))
            return
        board = scoreboard_for(self.validation, planner, candidates, prune=True)
        noted = 0
        # As for one worker, so that dividing a group does not change what is pruned.
        for tasks in filter(None, race(board, workers=1)):
            yield tasks
            for fit in fits[noted:]:
                board.note(FitResult(fit))
            noted = len(fits)

    def _constant_scores(self) -> dict[int, float]:
        scores, y = {}, self._rows["y"]
        for fold, (train, test) in self._with_one_class.items():
            with warnings.catch_warnings(action="ignore"):
                scores[fold] = self._score(DummyClassifier().fit(train, y[train]), test)
        return {fold: score for fold, score in scores.items() if score is not None}

    def _score_each_group(self, work: _ScoreEachGroup, task: FitTask) -> Any:
        (train, test), groups = self._splits[work.fold], self._rows["group"]
        model = self._fitted(work.params, task, train, self._rows["y"], self._settings.wrapper)
        test = test[np.argsort(groups[test], kind="stable")]
        present, starts = np.unique(groups[test], return_index=True)
        scores: list[float | None] = [None] * (int(groups.max()) + 1)
        with warnings.catch_warnings(action="ignore"):  # Many scores are undefined on a few rows.
            for group, rows in zip(present.tolist(), np.split(test, starts[1:]), strict=True):
                scores[group] = self._score(model, rows)
        return self._score(model, test), scores

    def _score(self, model: Any, rows: np.ndarray) -> float | None:
        weights = self._rows.get("weights")
        params = {} if weights is None else {"sample_weight": weights[rows]}
        try:
            X, y = take(self._rows["X"], rows), self._rows["y"][rows]
            if self._settings.is_log_loss:  # Its scorer needs every class to be among the rows.
                return -float(log_loss(y, model.predict_proba(X), labels=model.classes_, **params))
            if math.isfinite(score := self._settings.scorer(model, X, y, **params)):
                return float(score)
        except (ValueError, ZeroDivisionError) as error:
            give_way_if_full(error)
        return None

    def _fitted(
        self, params: Mapping[str, Any], task: FitTask, rows: np.ndarray, y: Any, wrapper: Any
    ) -> Any:
        X, weights = take(self._rows["X"], rows), self._rows.get("weights")
        fit_params = {} if weights is None else {self._settings.weights_key: weights[rows]}
        estimator = build(self._estimator, params)
        fitter = ModelFitter(estimator, task.threads, task.device, wrapper)
        if not self._filler:
            return fitter.fit(X, y[rows], fit_params)
        filler = clone(self._filler)
        model = fitter.fit(filler.fit_transform(X), y[rows], fit_params)
        return Pipeline([("fill", filler), ("model", model)])

    def _with_rounds(self, params: Mapping[str, Any], rounds: int | None) -> Mapping[str, Any]:
        if not rounds:
            return params
        model = build(self._estimator, params)
        return {**params, **params_for_rounds(model, rounds, self._rows["y"])}

    def _renumbered(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Number the folds as the whole sweep does."""
        return {self._fold_numbers[fold]: value for fold, value in values.items()}


def _in_order(by_fold: Mapping[int, Any], missing: Any) -> tuple[Any, ...]:
    return tuple(by_fold.get(fold, missing) for fold in range(max(by_fold, default=-1) + 1))


class _Outcome:
    """A search's scores, without a fold on which no candidate has one, as for want of a class."""

    def __init__(self, fits: Iterable[Fitted], count: int) -> None:
        self._fits, self._count = [fit for fit in fits if fit.candidate < count], count
        scores: dict[int, dict[int, float]] = {number: {} for number in range(count)}
        for fit in self._fits:
            if not fit.error and (score := fit.results.get("test_score")) is not None:
                scores[fit.candidate][fit.fold] = score
        self._folds = sorted({fold for own in scores.values() for fold in own})
        self._scores = {n: own for n, own in scores.items() if own and len(own) == len(self._folds)}
        self._errors = {fit.candidate: fit for fit in self._fits if fit.error}

    def scores_of(self, number: int, without: int | None) -> list[float]:
        own = self._scores.get(number, {})
        return [own[fold] for fold in sorted(own) if fold != without]

    def best_without(self, fold: int | None) -> int:
        """Return the first of the best on the other folds or, with no scores, one that can fit."""
        if self._scores:
            return max(self._scores, key=lambda number: fmean(self.scores_of(number, fold) or [0]))
        return next((number for number in range(self._count) if number not in self._errors), 0)

    def held_out(self) -> dict[int, float]:
        folds = self._folds if self._scores else ()
        return {fold: self._scores[self.best_without(fold)][fold] for fold in folds}

    def rounds(self, number: int) -> int | None:
        own = (fit.results.get("rounds") for fit in self._fits if fit.candidate == number)
        return round(fmean(stops)) if (stops := list(filter(None, own))) else None

    def note(self, scored: int, folds: int) -> str | None:
        """Say why scores are missing. It leaves out errors' messages, which could hold secrets."""
        first = next(iter(self._errors.values()), None)
        why = f"a fit or its score raised {first.cause}" if first else "too few rows or classes"
        if not scored:
            return f"there is no score ({why})" + (
                ", so no choice was made" if self._count > 1 else ""
            )
        if scored < folds:
            return f"only {scored} of {folds} folds have a score ({why})"
        failed = plural(len(self._errors), "candidate")
        return f"{failed} failed, as with {first.cause}" if first else None


def _divided(tasks: Sequence[FitTask], max_parts: int) -> list[list[FitTask]]:
    """Cut the tasks into runs of like cost, keeping those that share data together."""
    queue, ordered, task = LongestFirst(tasks), [], None
    while task := queue.ask(task):
        ordered.append(task)
    parts: list[list[FitTask]] = [[] for _ in range(max_parts)]
    total, before = sum(task.cost for task in ordered) or 1, 0.0
    for task in ordered:
        parts[min(max_parts - 1, int(max_parts * (before + task.cost / 2) / total))].append(task)
        before += task.cost
    return [part for part in parts if part]


def _failed(tasks: Sequence[FitTask], part: FitResult) -> list[Fitted]:
    failure = Failure(part.record.error or "", part.record.cause or "")
    return [result.record for task in tasks for result in task.failed(failure)]
