"""The fits that one of scikit-learn's `Parallel`s was asked for, as work for the driver."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sklearn

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.search.callers.candidates import objects_in, one_of_each_kind, scoreboard_for
from throughput.search.callers.devices import devices_of
from throughput.search.callers.drop_in import joblib_fits
from throughput.search.callers.drop_in.results import SearchResults
from throughput.search.callers.verbose import VerboseProgress
from throughput.search.engine import driver
from throughput.search.engine.choice import Choice, Needs
from throughput.search.engine.driver import Where, Work, drawn_in_order
from throughput.search.engine.joblib_config import configured_jobs, is_inside_parallel
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring, no_score
from throughput.search.training.early_stopping import EarlyStopping, require_stoppable
from throughput.search.training.hold_out import FoldsRule
from throughput.search.training.predictions import order_of_rows, require_method
from throughput.search.training.screens import MAX_RATE
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.planner import build
from throughput.search.training.sklearn_internals import FitCall, is_from_make_scorer
from throughput.state.seeds import Seeds

# Larger data is held for one fold at a time, so that a search needs no more memory than its fits.
MAX_CACHE_BYTES = 128_000_000
_SIMPLE_MODULES = (
    "sklearn.linear_model",
    "sklearn.naive_bayes",
    "sklearn.neighbors",
    "sklearn.tree",
)


class Options(NamedTuple):
    """The user's arguments that scikit-learn does not pass on to each fit, and our own.

    Of several scores, `metric` names the one to follow. `method` is the one to predict with.
    """

    scoring: Any
    error_score: Any
    verbose: int
    pre_dispatch: Any
    folds_rule: FoldsRule
    metric: Any = None
    has_callbacks: bool = False
    method: str | None = None
    returns_models: bool = False
    prune: bool = False
    budget_seconds: float | None = None
    cache: Path | None = None
    early_stopping_rounds: int | None = None

    @property
    def trains_less(self) -> bool:
        return bool(self.prune or self.budget_seconds or self.cache or self.early_stopping_rounds)


class Fits:
    """Each of some candidates on each of some folds.

    `calls` are the first candidate's, or with callbacks those of all. `models` has one of each kind
    of candidate. If predictions are wanted beside the scores, `row_order` puts those in order.
    """

    def __init__(
        self,
        calls: Sequence[FitCall],
        candidates: Sequence[dict[str, Any]],
        folds: int,
        options: Options,
        where: Where,
    ) -> None:
        self._first_call = calls[0]
        self._options = options
        self._where = where
        self._seed = Seeds.of_global_state()
        self.trainer = trainer = self._trainer_for(calls, candidates, folds)
        self.results = SearchResults(candidates, folds, options.error_score)
        self.models = [build(trainer.estimator, own) for own in one_of_each_kind(candidates)]
        self.row_order = None
        if trainer.scoring.keeps_predictions:
            require_method(self.models, trainer.scoring.method)
            self.row_order = order_of_rows(trainer.folds.X, trainer.folds.splits)
        self._is_plain = not options.trains_less and not trainer.scoring.keeps_predictions
        if not self._is_plain:
            self._require_own_backend()
        if options.early_stopping_rounds:
            self._stop_early(options.early_stopping_rounds)
        self._obstacle = drawn_in_order(trainer)
        machine = where.machine
        worker_bytes = machine.available_bytes / machine.whole_cpus
        self.planner = trainer.planner(worker_bytes, self._obstacle or "")
        self._devices = devices_of(self.models, where.layout, self._first_call.arguments)

    def scoreboard(self, max_screen_rate: float = MAX_RATE) -> tuple[Scoreboard, list[FitResult]]:
        """Return a board of the scores, and the results from the cache that are on it."""
        options = self._options
        candidates = self.results.candidates
        board = scoreboard_for(
            self.trainer, self.planner, candidates, options.prune, options.metric, max_screen_rate
        )
        known = self._from_cache(options.cache, board) if options.cache else []
        for result in known:
            board.note(result)
        return board, known

    def needs(self) -> Needs:
        """Ask only once the first tasks have been planned."""
        is_library_code = self.trainer.references.is_library_code
        # With an `n_jobs`, scikit-learn spares the caller from a crash of the user's code.
        is_shielded = self._where.asks_for_workers and not is_library_code
        return Needs(
            is_bound_here=self._options.has_callbacks,
            devices=self._devices,
            caller_only=self._obstacle,
            shares_work=self.planner.shares_work,
            has_simple_models=is_library_code and all(map(_is_simple, self.models)),
            needs_workers=bool(self._options.budget_seconds) or is_shielded,
        )

    def train(self, source: TaskSource, needs: Needs, all_calls: Iterable[FitCall]) -> Layout:
        """Return the layout that was used. `all_calls` are made only if joblib is to run them."""
        options = self._options
        results = self.results
        with ExitStack() as stack:
            if options.verbose:
                shown = VerboseProgress(
                    options.verbose, results.candidates, results.folds, options.metric
                )
                stack.callback(shown.close)
                results.show_in(shown)
            work = Work(self.trainer, source, results.add, results.progress, needs)
            if self._is_plain:
                work.plain_fits = partial(self._run_plain, all_calls)
            if results.cache:
                work.on_unlike_libraries = results.cache.folder.stop_keeping
            layout = driver.train(work, self._where).layout
            results.progress.seconds_left = None  # Some fits may have been left untrained.
        return layout

    def move_seeds_on(self) -> None:
        """Have the next call's unseeded models draw other numbers."""
        self._seed.move_on(self.trainer.references.may_use_pythons_generator)

    def _trainer_for(
        self, calls: Sequence[FitCall], candidates: Sequence[dict[str, Any]], folds: int
    ) -> CrossValidation:
        options = self._options
        first = calls[0]
        estimator, X, y = first.arguments
        # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
        needs_only_predictions = all(
            isinstance(scorer, str | None) or is_from_make_scorer(scorer)
            for scorer in _scorers_in(options.scoring)
        )
        scoring = Scoring(
            first.scorer,
            options.error_score,
            needs_only_predictions,
            first.scores_training_rows,
            options.method,
            options.returns_models,
        )
        callbacks = {
            divmod(number, folds): call.callback_options
            for number, call in enumerate(calls if options.has_callbacks else ())
        }
        data = Arrays(X, y, [call.split for call in calls[:folds]], *first.metadata)
        trainer = CrossValidation(estimator, data, scoring, seed=self._seed, callbacks=callbacks)
        trainer.searched_objects = objects_in(candidates)
        if not trainer.searched_objects and not options.returns_models:
            trainer.number_classes_outside()
        trainer.max_cache_bytes = MAX_CACHE_BYTES
        # With an `n_jobs`, scikit-learn's own workers would lose what a fit writes too.
        trainer.watches_variables = not self._where.asks_for_workers
        return trainer

    def _stop_early(self, patience: int) -> None:
        trainer = self.trainer
        folds = trainer.folds
        require_stoppable(self.models, folds.fit_params)
        trainer.early_stopping = EarlyStopping.on_folds(
            patience, trainer.estimator, folds.y, folds.splits, self._options.folds_rule
        )
        trainer.early_stopping.require_every_fold()

    def _require_own_backend(self) -> None:
        where = self._where
        has_own_workers = where.layout or where.scheduler is not None
        is_joblibs = configured_jobs(where.n_jobs) > 1 and not is_inside_parallel()
        if is_joblibs and not has_own_workers:
            raise InputError(
                "prune, trial, cache, time_budget, early_stopping_rounds and return_predictions "
                "can't run on a backend of joblib's; call this outside its parallel_config, or "
                "give a scheduler or a layout"
            )

    def _from_cache(self, folder: Path, board: Scoreboard) -> list[FitResult]:
        """Open the cache, give the results what it has, and return that."""
        from throughput.search.cache.keys import deciding_seed
        from throughput.search.cache.scores import FitCache

        call = self._first_call
        trainer = self.trainer
        layout = self._where.layout
        scorer = None if call.scorer is no_score else call.scorer
        common = {
            "arguments": call.arguments,
            "metadata": call.metadata,
            "scoring": (scorer, call.scores_training_rows),
            "configuration": sklearn.get_config(),
            "early stopping": self._options.early_stopping_rounds,
            "seed": deciding_seed((self.models, scorer)),
            "on a GPU": bool(layout and layout.gpus),
        }
        splits: Sequence[Any] = trainer.folds.splits
        if trainer.early_stopping:
            pairs = zip(splits, trainer.early_stopping.hold_outs, strict=True)
            splits = [(*split, *(hold_out or ())) for split, hold_out in pairs]
        cache = FitCache(folder, common, splits, trainer.estimator.get_params(), trainer.scoring)
        self.results.cache = cache
        known = cache.find(dict(enumerate(self.results.candidates)), range(board.folds))
        if board.screens:
            screens = dict(enumerate(board.screens.candidates, board.count))
            known += cache.find(screens, [board.screens.fold])
        self.results.add(known, with_lines=False, are_new=False)
        return known

    def _run_plain(self, calls: Iterable[FitCall], choice: Choice) -> None:
        """Hand the calls back to joblib."""
        assert choice.layout
        results = self.results
        jobs = choice.layout.workers
        results.progress.set_capacity(jobs)
        left = len(results.candidates) * results.folds
        returned = joblib_fits.run_with_joblib(
            self._with_seeds(calls), jobs, self._options.pre_dispatch, self.trainer.references
        )
        for number, scores in enumerate(returned):
            candidate, fold = divmod(number, results.folds)
            predictions = None
            if self._options.method:  # Those are all that `cross_val_predict`'s calls return.
                predictions = scores
                scores = {"test_scores": 0.0, "fit_error": None, "fit_time": 0, "score_time": 0}
            seconds = scores["fit_time"] + scores["score_time"]
            record = Fitted(
                candidate, fold, seconds, not_saved=choice.reason or self.planner.reason
            )
            model = scores.pop("estimator", None)
            left -= 1
            results.progress.record([FitTask({})], seconds, WorkLeft(left, left))
            result = FitResult(record, scores, predictions=predictions, model=model)
            results.add([result], with_lines=False)
            results.progress.report()

    def _with_seeds(self, calls: Iterable[FitCall]) -> Iterator[tuple[FitCall, Seeds]]:
        for number, call in enumerate(calls):
            yield call, self._seed.plus(number % self.results.folds)


def _is_simple(model: Any) -> bool:
    return type(split_off_final(model)[1]).__module__.startswith(_SIMPLE_MODULES)


def _scorers_in(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]
