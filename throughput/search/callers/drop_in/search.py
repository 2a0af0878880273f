"""A search of the drop-in classes: decides which of scikit-learn's fits are trained."""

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
from throughput.search.training.sharing.planner import BLOCK_CANDIDATES, build
from throughput.search.training.sklearn_internals import FitCall, has_callbacks
from throughput.units import plural

# With more data, a refit beside the fits would raise the search's peak of memory.
MAX_EARLY_REFIT_BYTES = 50_000_000
OUT_OF_TIME = "the time ran out"
# A fit's time grows with this power of its rows, which is between a tree's and an SVM's.
_GROWTH_WITH_ROWS = 1.5

_current: ContextVar["DropInSearch | None"] = ContextVar("search", default=None)


class DropInSearch:
    """Runs the fits of one call of `fit` of a search class, which is its `owner`.

    A subclass's `_run_search` may ask for fits several times, and `results` has those of each.
    `predictions` has those of every candidate, if they are wanted.
    `early_refit` is the result of the best candidate's refit, if a worker made it.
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
        self._noted_candidates: list[dict[str, Any]] = []
        self._models: list[Any] = []
        self._until_refit = ExitStack()
        self._for_refit: list[tuple[dict[str, Any], dict[str, Any]]] = []
        # The best candidate's own dict of parameters, and its refit.
        self._refitted: tuple[dict[str, Any], FitResult] | None = None

    @staticmethod
    def of(owner: Any) -> "DropInSearch | None":
        """Return the search that a class is running on this thread, if it is running one."""
        search = _current.get()
        return search if search and search._owner is owner else None

    @property
    def records(self) -> list[Fitted]:
        return [record for results in self.results for record in results.records()]

    @contextmanager
    def taking_over_fits(self) -> Iterator[None]:
        """The context in which to call scikit-learn's `fit`."""
        token = _current.set(self)
        try:
            with self._until_refit, joblib_fits.fits_run_by(self._run, self._before_refit):
                yield
        finally:
            _current.reset(token)

    def noting_candidates(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `evaluate_candidates`, so that not every fit's call need be made to learn them."""

        def note_and_evaluate(candidates: Iterable[dict[str, Any]], **options: Any) -> Any:
            self._noted_candidates = list(candidates)
            if len(self._noted_candidates) > BLOCK_CANDIDATES and not has_callbacks(self._owner):
                options.pop("callback_ctx", None)  # It would make a context for each fit.
            return evaluate(self._noted_candidates, **options)

        return note_and_evaluate

    def before_best_is_fitted(self, model: Any, best_params: dict[str, Any]) -> None:
        if self._refitted and self._refitted[0] is best_params:
            self.early_refit = self._refitted[1]
            take_early_refit(model, self.early_refit)

    def _run(self, unmade: Iterator[FitCall]) -> list[dict[str, Any]]:
        """Run some fits, and return their scores in their order: by candidate and fold."""
        calls = list(islice(unmade, 1))
        if not calls:
            return []
        folds = calls[0].fold_and_folds[1]
        needs_every_call = not self._noted_candidates or has_callbacks(self._owner)
        calls += islice(unmade, None if needs_every_call else folds - 1)
        candidates = self._noted_candidates or [call.candidate for call in calls[::folds]]
        fits = Fits(calls, candidates, folds, self._options, self._where)
        if fits.trainer.references.generators:
            calls += unmade  # Cloning some estimators draws from their generator.
        self.results.append(fits.results)
        self._models += fits.models

        source = self._source(fits)
        self.layout_used = fits.train(source, fits.needs(), chain(calls, unmade))
        self._conclude(fits, candidates)
        best = source.best_refit if isinstance(source, EarlyRefits) else None
        if best and best.returned:
            self._refitted = candidates[best.record.candidate], best
        if not self._owner.refit:
            fits.move_seeds_on()
        return fits.results.scores()

    def _conclude(self, fits: Fits, candidates: Sequence[dict[str, Any]]) -> None:
        results = fits.results
        if fits.row_order is not None:
            self.predictions += results.predictions(fits.row_order)
        results.close(PRUNED if self._options.prune else OUT_OF_TIME)
        for reason, count in summarise_sharing(results.records()).not_saved.items():
            message = "%s trained, because %s."
            logging.getLogger("throughput").info(message, plural(count, "fit"), reason)
        if results.unfinished() and not results.has_failures():
            self._until_refit.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")
        for params, rounds in zip(candidates, results.mean_rounds(), strict=True):
            if rounds:
                model = build(fits.trainer.estimator, params)
                for_rounds = params_for_rounds(model, round(rounds), fits.trainer.folds.y)
                self._for_refit.append((params, for_rounds))

    def _source(self, fits: Fits) -> TaskSource:
        options = self._options
        trainer = fits.trainer
        candidates = fits.results.candidates
        board, known = fits.scoreboard()
        is_all_known = bool(known) and all(map(board.is_finished, range(board.count)))
        source: TaskSource
        if (options.prune or options.budget_seconds) and not is_all_known:
            source = self._source_that_saves(board, trainer.folds.splits)
        else:
            source = every_fit(trainer, fits.planner, candidates, known)
        if not self._can_refit_early(trainer, fits.models, board.count):
            return source
        refit = CallersRefit.now()
        return EarlyRefits(source, board, lambda number: refit.task(number, candidates[number]))

    def _can_refit_early(self, trainer: CrossValidation, models: Sequence[Any], count: int) -> bool:
        """Whether a worker would make the very model that the caller would, and as quickly."""
        references = trainer.references
        return (
            bool(self._owner.refit)
            and not callable(self._owner.refit)
            and not has_callbacks(self._owner)
            and not self._options.early_stopping_rounds
            and not self._options.budget_seconds
            and not trainer.wrapper
            and not self._where.layout
            and self._where.scheduler is None
            and references.is_library_code
            and not references.generators
            and count <= BLOCK_CANDIDATES
            and trainer.data_bytes <= MAX_EARLY_REFIT_BYTES
            and all(map(trains_on_one_cpu, models))
        )

    def _source_that_saves(self, board: Scoreboard, splits: Sequence[Any]) -> TaskSource:
        stages = race(board, self._where.likely_workers)
        if not self._options.budget_seconds:
            return InStages(board, stages)
        most_rows = max(len(train) for train, _ in splits)
        all_rows = max(len(train) + len(test) for train, test in splits)
        refit_factor = (all_rows / most_rows) ** _GROWTH_WITH_ROWS if self._owner.refit else 0
        end = self._started + self._options.budget_seconds
        return OnTime(board, stages if self._options.prune else None, end, refit_factor)

    def _before_refit(self, stack: ExitStack) -> None:
        self._until_refit.close()
        # scikit-learn refits with the very dict that it gave out, and makes that its best_params_.
        for params, for_rounds in self._for_refit:
            params |= for_rounds
        layout = self.layout_used
        if layout and self._where.scheduler is None:
            cpus = min(layout.cpus, int(self._where.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))
