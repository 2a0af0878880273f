"""The trainer of a sweep by groups, for an estimator: each group's own search, and its model.

Most groups are searched whole, in one task. A large one is divided among workers, in the same
stages and with the same result.

A group is the rows that share a key. The model of all rows, numbered `ALL_ROWS`, is searched like
one more group, and predicts for groups that have no model. A stage is the fits that can run
together, and a part is one task's share of a stage. With `prune`, the stages are those of a race,
which drops the losing candidates after each. It may first score screens: quick versions of them.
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
from throughput.search.engine.card import raise_if_card_is_full
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.sources.race import race
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Folds, Scoring
from throughput.search.training.early_stopping import EarlyStopping, params_for_rounds
from throughput.search.training.sharing.planner import build_candidate
from throughput.units import plural


class SearchSettings(NamedTuple):
    """What all the groups' searches have in common."""

    estimator: Any
    # The estimator for a group with two classes: a multiclass objective must be told of that.
    for_two_classes: Any
    # The class that goes round each model to change its target, if any does.
    wrapper: type | None
    # The wrapper of the model that is saved, which learns the `labels` themselves.
    saved_wrapper: type | None
    scorer: Any
    is_log_loss: bool
    has_classes: bool
    # If they are set, the target holds each class's position among these.
    labels: np.ndarray | None
    # The parameter of `fit` that takes the rows' weights.
    weights_key: str
    # Whether a missing number becomes the mean of the group's own training rows.
    fill: bool
    candidates: Sequence[Choice]
    section: SweepSection


class Whole(NamedTuple):
    """The work of a group that is not divided. With a `choice`, that is its only candidate."""

    choice: Choice | None


class _Fits(NamedTuple):
    """A part of a search: run these tasks, and return the records of their fits."""

    tasks: Sequence[FitTask]


class _ScoreEachGroup(NamedTuple):
    """A part of a search: fit the model of all rows on a fold, and score it on each group."""

    fold: int
    params: Mapping[str, Any]


class _Refit(NamedTuple):
    """The last work of a search: fit the chosen `params` on all the group's rows."""

    record: GroupFitted
    params: Mapping[str, Any]


class GroupSearchTrainer(EstimatorTrainer):
    """The trainer that runs a group's search, or one part of it, and fits the group's model.

    A group's rows are "X", "y", "roles", "group", and perhaps "weights". The column that the folds
    follow, if they follow one, is "time" or "split_groups".
    """

    def __init__(self, settings: SearchSettings) -> None:
        self._settings = settings

    def roots(self) -> dict[str, Any]:
        """Return the user's objects whose code a fit depends on, by their names in messages."""
        return {"the estimator": self._settings}

    def preload(self) -> Preload:
        return libraries_of(self._settings.estimator, __name__)

    def seconds_allowed(self, task: FitTask) -> float:
        """Allow the timeout once for each fit that the group's search may make."""
        folds: int = task.work.batch_rows["roles"].shape[1]
        most_fits = 1 + folds * (1 + len(self._settings.candidates))
        return self.timeout_seconds * most_fits

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        """Do a task's step: a whole search and its refit, only the refit, or one part."""
        (group,) = task.candidates
        step = task.work.step
        search = GroupSearch(self._settings, group, task.work.rows())
        search.validation.memory_limit_bytes = self.memory_limit_bytes
        # On a GPU, `streams` tasks run at once in this process, and share its memory.
        search.validation.memory_share = 1 / self.streams

        if isinstance(step, Whole):
            step = search.run_all_stages(step.choice, task, is_cancelled)
        if not isinstance(step, _Refit):
            return Trained(search.do_part(step, task, is_cancelled))

        start = perf_counter()
        model = self.pickled(search.final_model(step.params, task))
        # The time of the workers that lent their CPUs counts too.
        seconds = (perf_counter() - start) * (1 + task.borrowed_workers)
        return Trained(replace(step.record, fit_seconds=seconds), model)


class GroupSearch:
    """The search of one group's candidates on its folds.

    It uses only the sweep's folds in which the group has rows to test and something to learn. Those
    are numbered from 0 here, with none skipped.
    """

    def __init__(self, settings: SearchSettings, group: int, rows: Rows) -> None:
        self._settings = settings
        self._group = group
        self._rows = rows
        y = rows["y"]
        has_two_classes = settings.has_classes and len(np.unique(y)) == 2
        self._estimator = settings.for_two_classes if has_two_classes else settings.estimator
        self._filler = SimpleImputer(keep_empty_features=True) if settings.fill else None

        # The splits to search, and each one's number among the sweep's folds.
        self._splits = []
        self._fold_numbers = []
        # Whatever the candidate, a model that has seen only one class always predicts that. So such
        # folds are not searched.
        self._one_class_splits = {}
        for fold, (train, test) in usable_splits(rows).items():
            if settings.has_classes and (y[train] == y[train[0]]).all():
                self._one_class_splits[fold] = train, test
            else:
                self._splits.append((train, test))
                self._fold_numbers.append(fold)

    @cached_property
    def validation(self) -> CrossValidation:
        """The trainer that fits and scores candidates on this group's folds."""
        settings = self._settings
        X = self._rows["X"]
        y = self._rows["y"]
        weights = self._rows.get("weights")

        table_folds = TableFolds(
            X, y, weights, settings.weights_key, self._splits, self._filler, size_of(X)
        )
        folds: Folds = table_folds
        if not self._filler:  # Then no fold needs a copy of X.
            folds = Arrays(X, y, self._splits, table_folds.fit_params, table_folds.score_params)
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
        """Yield the parts of each stage of the search, and return the work of the refit.

        Each part is for `do_part`, and their results must be sent back in the same order. A
        `given` choice is the only candidate. The fits of a stage are cut into `max_parts` at most.
        The model of all rows has one more stage, which scores it on each group.
        """
        choices = [given] if given else self._settings.candidates
        candidates = [
            self._with_rounds(choice.estimator_params, choice.rounds) for choice in choices
        ]
        has_several = len(choices) > 1
        stops_early = self._settings.section.early_stopping_rounds

        # `retrain` asks for only the final fit, unless a candidate or its rounds are yet to choose.
        if self._settings.section.retrain and not has_several:
            (choice,) = choices
            if choice.rounds or not stops_early:
                record = GroupFitted(self._group, rounds=choice.rounds)
                return _Refit(with_choice(record, choice), candidates[0])

        # Scoring each group gives the fold's score too, which is all that one candidate needs.
        is_all_rows = self._group == ALL_ROWS
        needs_search = has_several or stops_early or not is_all_rows
        fits: list[Fitted] = []
        seconds = 0.0
        if self._splits and needs_search:
            for tasks in self._tasks_by_stage(candidates, fits):
                parts = [_Fits(part_tasks) for part_tasks in _divided(tasks, max_parts)]
                results = yield parts
                for part, result in zip(parts, results, strict=True):
                    fits += result.details or _failure_records(part.tasks, result)
                    seconds += result.record.seconds
        outcome = _Outcome(fits, len(choices))

        by_group: dict[int, list[float | None]] = {}
        if is_all_rows and self._splits:
            results = yield self._parts_to_score_each_group(candidates, outcome)
            for fold, result in enumerate(results):
                score, group_scores = result.details or (None, [])
                by_group[fold] = group_scores
                seconds += result.record.seconds
                if not needs_search:
                    fits.append(Fitted(0, fold, 0, {"test_score": score}, result.record.error))
            outcome = _Outcome(fits, len(choices))

        best = outcome.best_without(None)
        rounds = outcome.rounds(best) or choices[best].rounds
        one_class_scores = self._one_class_scores()
        scores = [*outcome.scores_of(best, without=None), *one_class_scores.values()]
        held_out = self._by_sweeps_folds(outcome.held_out()) | one_class_scores
        record = GroupFitted(
            self._group,
            seconds,
            rounds=rounds,
            score=fmean(scores) if scores else None,
            held_out=_as_tuple(held_out, missing=None),
            by_group=_as_tuple(self._by_sweeps_folds(by_group), missing=[]),
            note=outcome.note(scored=len(scores), folds=self._rows["roles"].shape[1]),
            fits=len(choices) * len(self._splits),
            # A fit that is `saved_by` shared work took its score from another's training.
            trained=sum(not fit.saved_by for fit in fits if fit.candidate < len(choices)),
        )
        record = with_choice(record, choices[best])
        return _Refit(record, self._with_rounds(candidates[best], rounds))

    def run_all_stages(
        self, given: Choice | None, task: FitTask, is_cancelled: Callable[[], bool]
    ) -> Any:
        """Do every part of `stages` here and now, and return the work of the refit."""
        stages = self.stages(given, max_parts=1)
        results: Any = None
        while True:
            try:
                parts = stages.send(results)
            except StopIteration as finished:
                return finished.value
            # These parts take no time of their own, since the whole task is timed.
            record = Fitted(self._group, 1, 0)
            results = [
                FitResult(record, details=self.do_part(part, task, is_cancelled)) for part in parts
            ]

    def do_part(self, work: Any, task: FitTask, is_cancelled: Callable[[], bool]) -> Any:
        """Do one part of a stage on the `task`'s threads and device, and return its result.

        That is a list of the records of its fits, or what `_score_each_group` returns.
        """
        if isinstance(work, _ScoreEachGroup):
            return self._score_each_group(work, task)

        records = []
        for fit_task in work.tasks:
            placed = replace(fit_task, threads=task.threads, device=task.device)
            records += [result.record for result in self.validation.train(placed, is_cancelled)]
        return records

    def final_model(self, params: Mapping[str, Any], task: FitTask) -> Any:
        """Return the model to save: these parameters, fitted on all the group's rows and labels."""
        labels = self._settings.labels
        y = self._rows["y"] if labels is None else labels[self._rows["y"]]
        return self._fit_model(params, task, np.arange(len(y)), y, self._settings.saved_wrapper)

    def _tasks_by_stage(
        self, candidates: Sequence[Any], fits: list[Fitted]
    ) -> Iterator[list[FitTask]]:
        """Yield the tasks of each stage: all of them at once, or those of a race that prunes.

        The records of a stage's fits must be added to `fits` before the next stage is asked for.
        """
        planner = self.validation.planner()
        folds = len(self._splits)
        if not self._settings.section.prune or folds == 1:
            yield planner.tasks(dict(enumerate(candidates)), range(folds))
            return

        board = scoreboard_for(self.validation, planner, candidates, prune=True)
        noted_fits = 0
        # As for one worker, so that dividing a group does not change what is pruned.
        for tasks in race(board, workers=1):
            if not tasks:
                continue
            yield tasks
            for fit in fits[noted_fits:]:
                board.note(FitResult(fit))
            noted_fits = len(fits)

    def _parts_to_score_each_group(
        self, candidates: Sequence[Mapping[str, Any]], outcome: "_Outcome"
    ) -> list[_ScoreEachGroup]:
        """Return a part for each fold, with the candidate that is best on the other folds."""
        parts = []
        for fold in range(len(self._splits)):
            best = outcome.best_without(fold)
            params = self._with_rounds(candidates[best], outcome.rounds(best))
            parts.append(_ScoreEachGroup(fold, params))
        return parts

    def _one_class_scores(self) -> dict[int, float]:
        """Score the folds that train on only one class, by their numbers in the whole sweep."""
        y = self._rows["y"]
        scores = {}
        for fold, (train, test) in self._one_class_splits.items():
            with warnings.catch_warnings(action="ignore"):
                # It ignores its X, so the rows' numbers will do.
                model = DummyClassifier().fit(train, y[train])
                score = self._score(model, test)
            if score is not None:
                scores[fold] = score
        return scores

    def _score_each_group(self, work: _ScoreEachGroup, task: FitTask) -> Any:
        """Fit on a fold of all rows, and return its test score and a list of each group's.

        The list is by the groups' numbers. It has None for a group with no score in this fold.
        """
        train, test = self._splits[work.fold]
        model = self._fit_model(work.params, task, train, self._rows["y"], self._settings.wrapper)

        groups = self._rows["group"]
        test = test[np.argsort(groups[test], kind="stable")]
        tested_groups, starts = np.unique(groups[test], return_index=True)
        rows_by_group = np.split(test, starts[1:])

        scores: list[float | None] = [None] * (int(groups.max()) + 1)
        with warnings.catch_warnings(action="ignore"):  # Many scores are undefined on a few rows.
            for group, rows in zip(tested_groups.tolist(), rows_by_group, strict=True):
                scores[group] = self._score(model, rows)
        return self._score(model, test), scores

    def _score(self, model: Any, rows: np.ndarray) -> float | None:
        """Return a fitted model's score on the rows with these numbers, or None if it has none."""
        weights = self._rows.get("weights")
        params = {} if weights is None else {"sample_weight": weights[rows]}
        try:
            X = take(self._rows["X"], rows)
            y = self._rows["y"][rows]
            if self._settings.is_log_loss:  # Its scorer needs every class to be among the rows.
                return -float(log_loss(y, model.predict_proba(X), labels=model.classes_, **params))
            score = self._settings.scorer(model, X, y, **params)
            if math.isfinite(score):
                return float(score)
        except (ValueError, ZeroDivisionError) as error:
            raise_if_card_is_full(error)  # A lack of GPU memory may come as a ValueError too.
        return None

    def _fit_model(
        self, params: Mapping[str, Any], task: FitTask, rows: np.ndarray, y: Any, wrapper: Any
    ) -> Any:
        """Fit a candidate on the rows with these numbers. `y` has a value for every row.

        If missing numbers are filled in, the result is a Pipeline that does that first.
        """
        X = take(self._rows["X"], rows)
        weights = self._rows.get("weights")
        fit_params = {} if weights is None else {self._settings.weights_key: weights[rows]}
        estimator = build_candidate(self._estimator, params)
        fitter = ModelFitter(estimator, task.threads, task.device, wrapper)
        if not self._filler:
            return fitter.fit(X, y[rows], fit_params)

        filler = clone(self._filler)
        model = fitter.fit(filler.fit_transform(X), y[rows], fit_params)
        return Pipeline([("fill", filler), ("model", model)])

    def _with_rounds(self, params: Mapping[str, Any], rounds: int | None) -> Mapping[str, Any]:
        """Return a candidate's parameters, changed to train just `rounds` if that is set."""
        if not rounds:
            return params
        model = build_candidate(self._estimator, params)
        return {**params, **params_for_rounds(model, rounds, self._rows["y"])}

    def _by_sweeps_folds(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Turn values by this group's own fold numbers into values by those of the whole sweep."""
        return {self._fold_numbers[fold]: value for fold, value in values.items()}


def _as_tuple(by_fold: Mapping[int, Any], missing: Any) -> tuple[Any, ...]:
    """Return the values in the order of their folds, with `missing` for each fold in a gap."""
    folds = max(by_fold, default=-1) + 1
    return tuple(by_fold.get(fold, missing) for fold in range(folds))


class _Outcome:
    """The scores of a search of `count` candidates, from the records of its fits.

    A fold on which no candidate has a score, as for want of a class, is left out. Only candidates
    that have a score on every other fold are ranked.
    """

    def __init__(self, fits: Iterable[Fitted], count: int) -> None:
        self._count = count
        # Higher numbers are those of screens, which only decide what is pruned.
        self._fits = [fit for fit in fits if fit.candidate < count]
        self._failed_fits = {fit.candidate: fit for fit in self._fits if fit.error}

        scores: dict[int, dict[int, float]] = {candidate: {} for candidate in range(count)}
        for fit in self._fits:
            score = None if fit.error else fit.results.get("test_score")
            if score is not None:
                scores[fit.candidate][fit.fold] = score

        self._folds = sorted({fold for fold_scores in scores.values() for fold in fold_scores})
        self._scores = {
            candidate: fold_scores
            for candidate, fold_scores in scores.items()
            if fold_scores and len(fold_scores) == len(self._folds)
        }

    def scores_of(self, candidate: int, without: int | None) -> list[float]:
        """Return a ranked candidate's scores in the order of the folds, but for fold `without`."""
        fold_scores = self._scores.get(candidate, {})
        return [fold_scores[fold] for fold in sorted(fold_scores) if fold != without]

    def best_without(self, fold: int | None) -> int:
        """Return the candidate with the best mean score on all the folds but this one, if any.

        The first wins a tie. With no scores, return the first that has not failed, or else 0.
        """

        def mean_score(candidate: int) -> float:
            scores = self.scores_of(candidate, without=fold)
            return fmean(scores) if scores else 0.0

        if self._scores:
            return max(self._scores, key=mean_score)
        for candidate in range(self._count):
            if candidate not in self._failed_fits:
                return candidate
        return 0

    def held_out(self) -> dict[int, float]:
        """Return, for each fold, the score there of the candidate that the other folds choose.

        The chosen candidate's own scores would be flattered by the luck that got it chosen.
        """
        if not self._scores:
            return {}
        return {fold: self._scores[self.best_without(fold)][fold] for fold in self._folds}

    def rounds(self, candidate: int) -> int | None:
        """Return the mean round at which a candidate's fits stopped early, or None if none did."""
        by_fit = [fit.results.get("rounds") for fit in self._fits if fit.candidate == candidate]
        stops = [count for count in by_fit if count]
        return round(fmean(stops)) if stops else None

    def note(self, scored: int, folds: int) -> str | None:
        """Say why scores are missing, when `scored` of all the `folds` have one, or return None.

        It leaves out errors' messages, which could hold secrets.
        """
        failure = next(iter(self._failed_fits.values()), None)
        why = f"a fit or its score raised {failure.cause}" if failure else "too few rows or classes"
        if not scored:
            consequence = ", so no choice was made" if self._count > 1 else ""
            return f"there is no score ({why}){consequence}"
        if scored < folds:
            return f"only {scored} of {folds} folds have a score ({why})"
        if failure:
            failed = plural(len(self._failed_fits), "candidate")
            return f"{failed} failed, as with {failure.cause}"
        return None


def _divided(tasks: Sequence[FitTask], max_parts: int) -> list[list[FitTask]]:
    """Cut tasks into at most `max_parts` runs of like cost. Those that share data stay adjacent."""
    # This source gives out tasks that share data one after another.
    queue = LongestFirst(tasks)
    ordered = []
    task = None
    while task := queue.ask(task):
        ordered.append(task)

    parts: list[list[FitTask]] = [[] for _ in range(max_parts)]
    total_cost = sum(task.cost for task in ordered) or 1
    cost_before = 0.0
    for task in ordered:
        # A task goes to the part in which the middle of its cost falls.
        middle = cost_before + task.cost / 2
        position = min(max_parts - 1, int(max_parts * middle / total_cost))
        parts[position].append(task)
        cost_before += task.cost
    return [part for part in parts if part]


def _failure_records(tasks: Sequence[FitTask], part: FitResult) -> list[Fitted]:
    """Return a failed record for each fit in the tasks of a part that failed as a whole."""
    failure = Failure(part.record.error or "", part.record.cause or "")
    return [result.record for task in tasks for result in task.failed(failure)]
