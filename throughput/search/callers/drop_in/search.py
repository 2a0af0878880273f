"""A search of the drop-in classes: decides which of scikit-learn's fits are trained.

The drop-in classes are ours that stand in for scikit-learn's, such as `GridSearchCV`. A source
decides which tasks are trained next. A board has the scores so far. A race gives candidates their
folds in stages, and prunes the losers after each.
"""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from time import monotonic
from typing import Any

from throughput.analysis.sharing import PRUNED, summarise_sharing
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.search.callers.candidates import every_fit
from throughput.search.callers.drop_in import joblib_fits
from throughput.search.callers.drop_in.fits import Fits, Options
from throughput.search.callers.drop_in.results import SearchResults
from throughput.search.engine.driver import Where
from throughput.search.engine.sources import TaskSource
from throughput.search.engine.sources.early_refits import EarlyRefits
from throughput.search.engine.sources.in_stages import InStages
from throughput.search.engine.sources.on_time import OnTime
from throughput.search.engine.sources.race import race
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult
from throughput.search.training.cross_validation import CrossValidation
from throughput.search.training.early_stopping import params_for_rounds
from throughput.search.training.refit import (
    CallersRefit,
    refitting,
    take_early_refit,
    trains_on_one_cpu,
)
from throughput.search.training.sharing.planner import BLOCK_CANDIDATES, build_candidate
from throughput.search.training.sklearn_internals import FitCall, has_callbacks
from throughput.units import plural

# With more data, a refit beside the fits would raise the search's peak of memory.
MAX_EARLY_REFIT_BYTES = 50_000_000
OUT_OF_TIME = "the time ran out"
# A fit's time grows with this power of its rows, which is between a tree's and an SVM's.
_GROWTH_WITH_ROWS = 1.5

_current_search: ContextVar["DropInSearch | None"] = ContextVar("search", default=None)


class DropInSearch:
    """Runs the fits for one call of `fit` on a search estimator, its `owner`.

    A subclass's `_run_search` may ask for fits several times, and `results` has an item for each.
    `predictions` has the out-of-fold predictions of every candidate, if they are wanted.
    `early_refit` is the result of the best candidate's refit, if a worker has already made it.
    """

    def __init__(self, owner: Any, where: Where, options: Options) -> None:
        self._owner = owner
        self._where = where
        self._options = options
        self._started = monotonic()
        self.results: list[SearchResults] = []
        self.predictions: list[Any] = []
        self.layout_used: Layout | None = None
        self.early_refit: FitResult | None = None

        # The candidates of the latest call of `evaluate_candidates`.
        self._noted_candidates: list[dict[str, Any]] = []
        self._models: list[Any] = []
        # Contexts that last until the refit begins.
        self._until_refit = ExitStack()
        # With early stopping: each candidate's own dict, and the parameters that set its rounds.
        self._rounds_for_refit: list[tuple[dict[str, Any], dict[str, Any]]] = []
        # The best candidate's own dict of parameters, and the refit that a worker made of it.
        self._refitted: tuple[dict[str, Any], FitResult] | None = None

    @staticmethod
    def of(owner: Any) -> "DropInSearch | None":
        """Return the search that the estimator `owner` is running on this thread, or None."""
        search = _current_search.get()
        return search if search and search._owner is owner else None

    @property
    def records(self) -> list[Fitted]:
        """The record of every fit so far, whether it was trained or skipped."""
        return [record for results in self.results for record in results.records()]

    @contextmanager
    def taking_over_fits(self) -> Iterator[None]:
        """Take over the fits of a scikit-learn search whose `fit` is called in this context."""
        token = _current_search.set(self)
        try:
            with self._until_refit, joblib_fits.fits_run_by(self._run_fits, self._before_refit):
                yield
        finally:
            _current_search.reset(token)

    def noting_candidates(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap scikit-learn's `evaluate_candidates`, so that this search notes the candidates.

        It could otherwise learn them only by building the arguments of every fit, which is slow.
        """

        def note_and_evaluate(candidates: Iterable[dict[str, Any]], **options: Any) -> Any:
            self._noted_candidates = list(candidates)
            if len(self._noted_candidates) > BLOCK_CANDIDATES and not has_callbacks(self._owner):
                # scikit-learn would make a callback context for each fit. With no callback to use
                # them, that only wastes time, which matters in a large search: one with more
                # candidates than are planned at once, in a block.
                options.pop("callback_ctx", None)
            return evaluate(self._noted_candidates, **options)

        return note_and_evaluate

    def before_best_is_fitted(self, model: Any, best_params: dict[str, Any]) -> None:
        """If a worker has refitted the best candidate, have `model.fit` just take its state."""
        if not self._refitted:
            return
        refitted_params, refit = self._refitted
        if refitted_params is best_params:
            self.early_refit = refit
            take_early_refit(model, refit)

    def _run_fits(self, lazy_calls: Iterator[FitCall]) -> list[dict[str, Any]]:
        """Run a search's calls of `_fit_and_score`, and return what each would return.

        The calls come by candidate and then by fold. Taking one from the iterator clones the
        estimator, so where it can, this takes only the first candidate's.
        """
        calls = list(islice(lazy_calls, 1))
        if not calls:
            return []

        _, folds = calls[0].fold_and_count
        needs_every_call = not self._noted_candidates or has_callbacks(self._owner)
        if needs_every_call:
            calls.extend(lazy_calls)
        else:
            calls.extend(islice(lazy_calls, folds - 1))

        candidates = self._noted_candidates or [call.candidate for call in calls[::folds]]
        fits = Fits(calls, candidates, folds, self._options, self._where)
        if fits.trainer.references.generators:
            # Cloning some estimators draws from their generator, so clone as scikit-learn would.
            calls.extend(lazy_calls)
        self.results.append(fits.results)
        self._models += fits.models

        source = self._make_source(fits)
        self.layout_used = fits.train(source, fits.needs(), chain(calls, lazy_calls))
        self._conclude(fits, candidates)

        best_refit = source.best_refit if isinstance(source, EarlyRefits) else None
        if best_refit and best_refit.returned:
            best_params = candidates[best_refit.record.candidate]
            self._refitted = (best_params, best_refit)
        # The fits had seeds of their own, so with no refit the next search would repeat their
        # draws.
        if not self._owner.refit:
            fits.advance_global_generators()
        return fits.results.scores()

    def _conclude(self, fits: Fits, candidates: Sequence[dict[str, Any]]) -> None:
        """After training, keep the predictions, log why fits were trained, and ready the refit."""
        results = fits.results
        if fits.row_order is not None:
            self.predictions += results.predictions(fits.row_order)

        results.close(PRUNED if self._options.prune else OUT_OF_TIME)
        for reason, count in summarise_sharing(results.records()).not_saved.items():
            message = "%s trained, because %s."
            logging.getLogger("throughput").info(message, plural(count, "fit"), reason)

        if results.unfinished() and not results.has_failures():
            # Skipped fits have NaN for a score, of which scikit-learn would warn as if they failed.
            self._until_refit.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")

        # With early stopping, a refit trains for the mean of its folds' rounds.
        for params, rounds in zip(candidates, results.mean_rounds(), strict=True):
            if rounds:
                model = build_candidate(fits.trainer.estimator, params)
                rounds_params = params_for_rounds(model, round(rounds), fits.trainer.folds.y)
                self._rounds_for_refit.append((params, rounds_params))

    def _make_source(self, fits: Fits) -> TaskSource:
        """Return the source of the tasks to train, which leaves out what the cache has.

        Where it can, the source also refits the leading candidate on a worker during the search.
        """
        options = self._options
        trainer = fits.trainer
        candidates = fits.results.candidates
        board, cached_results = fits.scoreboard()
        is_all_cached = bool(cached_results) and all(
            board.is_finished(number) for number in range(board.count)
        )

        source: TaskSource
        if (options.prune or options.budget_seconds) and not is_all_cached:
            source = self._source_that_skips_fits(board, trainer.folds.splits)
        else:
            source = every_fit(trainer, fits.planner, candidates, cached_results)

        if not self._can_refit_early(trainer, fits.models, board.count):
            return source
        refit = CallersRefit.now()
        return EarlyRefits(source, board, lambda number: refit.task(number, candidates[number]))

    def _can_refit_early(
        self, trainer: CrossValidation, models: Sequence[Any], candidate_count: int
    ) -> bool:
        """Whether a worker may refit the leading candidate before the search has ended.

        It must make the very model that the calling process would, and as quickly.
        """
        references = trainer.references
        return (
            bool(self._owner.refit)
            and not callable(self._owner.refit)
            and not has_callbacks(self._owner)
            and not self._options.early_stopping_rounds
            and not self._options.budget_seconds
            and not trainer.wrapper  # That would change the target for each fit.
            and not self._where.layout
            and self._where.scheduler is None
            and references.is_library_code
            and not references.generators  # A worker would draw from only a copy of those.
            and candidate_count <= BLOCK_CANDIDATES  # A larger search is planned in parts.
            and trainer.data_bytes <= MAX_EARLY_REFIT_BYTES
            and all(trains_on_one_cpu(model) for model in models)
        )

    def _source_that_skips_fits(self, board: Scoreboard, splits: Sequence[Any]) -> TaskSource:
        """Return a source that prunes losing candidates, keeps to a time budget, or does both."""
        stages = race(board, self._where.likely_workers)
        if not self._options.budget_seconds:
            return InStages(board, stages)

        # The budget must leave time for the refit, which takes this many times as long as a fold.
        fold_rows = max(len(train) for train, _ in splits)
        all_rows = max(len(train) + len(test) for train, test in splits)
        refit_factor = (all_rows / fold_rows) ** _GROWTH_WITH_ROWS if self._owner.refit else 0

        deadline = self._started + self._options.budget_seconds
        return OnTime(board, stages if self._options.prune else None, deadline, refit_factor)

    def _before_refit(self, stack: ExitStack) -> None:
        """Prepare for scikit-learn's refit: set early stopping's rounds, and lend it the CPUs.

        What is entered on the `stack` lasts until the search's `fit` ends.
        """
        self._until_refit.close()

        # scikit-learn refits with the very dict that it gave out, and makes that its best_params_.
        for params, rounds_params in self._rounds_for_refit:
            params |= rounds_params

        layout = self.layout_used
        if layout and self._where.scheduler is None:
            cpus = min(layout.cpus, int(self._where.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))
