"""A search of the drop-in classes: decides which of scikit-learn's fits are trained."""

import logging
import pickle
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import sklearn

from throughput.analysis.sharing import summarise_sharing
from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.records.run import Fitted
from throughput.search import joblib_fits
from throughput.search.cache import FitCache
from throughput.search.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.early_stopping import NO_BOOSTING, params_for_rounds
from throughput.search.refit import refitting
from throughput.search.results import SearchResults
from throughput.search.routing import Routing, Work, scorers_in
from throughput.search.screens import screens_for, typical_fold
from throughput.search.sharing import split_off_final
from throughput.search.sharing.planner import boosting_of, build, is_plain
from throughput.search.sklearn_internals import FitCall, is_from_make_scorer
from throughput.search.sources import TaskSource
from throughput.search.sources.longest_first import LongestFirst
from throughput.search.sources.on_time import OnTime
from throughput.search.sources.race import InStages, race
from throughput.search.sources.scoreboard import Scoreboard
from throughput.search.tasks import FitResult
from throughput.search.verbose import VerboseProgress
from throughput.units import plural

# Larger data is held for one fold at a time, so that a search needs no more memory than its fits.
MAX_CACHE_BYTES = 128_000_000
PRUNED, OUT_OF_TIME = "its candidate was pruned", "the time ran out"
# A fit's time grows with this power of its rows, which is between a tree's and an SVM's.
_GROWTH_WITH_ROWS = 1.5


class Savings(NamedTuple):
    """The arguments that have a search train less than scikit-learn's would."""

    prune: bool = False
    budget_seconds: float | None = None
    cache: Path | None = None
    early_stopping_rounds: int | None = None


@dataclass
class DropInSearch:
    """Runs the fits of one call of a search class's `fit`.

    A subclass's `_run_search` may ask for fits several times, and `results` has those of each.
    """

    routing: Routing
    savings: Savings
    scoring: Any
    error_score: Any
    refit: Any
    verbose: int
    results: list[SearchResults] = field(default_factory=list)
    _started: float = field(default_factory=monotonic)
    _models: list[Any] = field(default_factory=list)
    _until_refit: ExitStack = field(default_factory=ExitStack)
    _for_refit: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)

    @property
    def records(self) -> list[Fitted]:
        return [record for results in self.results for record in results.records()]

    @contextmanager
    def taking_over_fits(self) -> Iterator[None]:
        """The context in which to call scikit-learn's `fit`."""
        with self._until_refit, joblib_fits.fits_run_by(self._run, self._before_refit):
            yield

    def _run(self, calls: Sequence[FitCall]) -> list[dict[str, Any]]:
        """Run the collected fits, and return their scores in their order: by candidate and fold."""
        seed, folds = _seed_of_global_state(), calls[0].fold_and_folds[1]
        candidates = [call.candidate for call in calls[::folds]]
        with environment_kept(), ExitStack() as stack:
            shown = None
            if self.verbose:
                shown = VerboseProgress(self.verbose, candidates, folds, self.refit)
                stack.callback(shown.close)
            results = SearchResults(candidates, folds, shown, self.error_score)
            self.results.append(results)
            self.routing.run(work := self._planned(calls, seed, results))
            results.progress.seconds_left = None  # Some fits may have been left untrained.
        results.close(PRUNED if self.savings.prune else OUT_OF_TIME)
        for reason, count in summarise_sharing(results.records()).not_saved.items():
            message = "%s trained, because %s."
            logging.getLogger("throughput").info(message, plural(count, "fit"), reason)
        if not self.refit and _seed_of_global_state() == seed:
            np.random.random()  # No refit will draw, and the next search must not repeat this one.
        if results.unfinished() and not results.has_failures():
            self._until_refit.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")
        for number, rounds in enumerate(results.mean_rounds()):
            if rounds:
                model = build(work.trainer.estimator, candidates[number])
                self._for_refit.append(
                    (candidates[number], params_for_rounds(model, round(rounds)))
                )
        return results.scores()

    def _planned(self, calls: Sequence[FitCall], seed: int, results: SearchResults) -> Work:
        savings, machine, candidates = self.savings, self.routing.machine, results.candidates
        trainer = _trainer_for(
            calls, self.scoring, self.error_score, seed, self.routing.has_callbacks
        )
        trainer.early_stopping_rounds = savings.early_stopping_rounds
        values = (value for params in candidates for value in params.values())
        trainer.searched_objects = [value for value in values if not is_plain(value)]
        splits = trainer.folds.splits
        screens = screens_for(trainer.estimator, candidates, splits) if savings.prune else None

        known: list[FitResult] = []
        if savings.cache:
            results.cache = cache = self._opened_cache(savings.cache, calls[0], splits)
            known = cache.find(dict(enumerate(candidates)), range(len(splits)))
            if screens:
                numbered = dict(enumerate(screens.candidates, len(candidates)))
                known += cache.find(numbered, [screens.fold])
            results.add(known, with_lines=False, are_new=False)
        planner = trainer.planner(machine.available_bytes / machine.whole_cpus)
        done = {(result.record.candidate, result.record.fold) for result in known}
        tasks = planner.tasks(dict(enumerate(candidates)), range(len(splits)), done)
        self._models += planner.models.values()
        finals = (split_off_final(model)[1] for model in planner.models.values())
        if savings.early_stopping_rounds and not any(map(boosting_of, finals)):
            raise InputError(NO_BOOSTING)

        source: TaskSource = LongestFirst(tasks)
        if tasks and (savings.prune or savings.budget_seconds):
            board = Scoreboard(
                planner.tasks, candidates, len(splits), typical_fold(splits), screens, self.refit
            )
            for result in known:
                board.note(result)
            source = self._source_that_saves(board, splits)
        return Work(
            calls,
            seed,
            trainer,
            planner,
            tasks,
            source,
            results,
            suits_joblib=savings == Savings(),
            must_be_stoppable=bool(savings.budget_seconds),
            on_unlike_workers=results.cache.stop_keeping if results.cache else lambda _: None,
        )

    def _opened_cache(self, folder: Path, call: FitCall, splits: Sequence[Any]) -> FitCache:
        layout = self.routing.layout
        common = {
            "arguments": call.arguments,
            "metadata": call.metadata,
            "scoring": (call.scorer, call.scores_training_rows),
            "configuration": sklearn.get_config(),
            "early stopping": self.savings.early_stopping_rounds,
            "on a GPU": bool(layout and layout.gpus),
        }
        return FitCache(folder, common, splits, call.arguments[0].get_params(), self.error_score)

    def _source_that_saves(self, board: Scoreboard, splits: Sequence[Any]) -> TaskSource:
        stages = race(board, self.routing.likely_workers)
        if not self.savings.budget_seconds:
            return InStages(board, stages)
        most_rows = max(len(train) for train, _ in splits)
        all_rows = max(len(train) + len(test) for train, test in splits)
        refit_factor = (all_rows / most_rows) ** _GROWTH_WITH_ROWS if self.refit else 0
        end = self._started + self.savings.budget_seconds
        return OnTime(board, stages if self.savings.prune else None, end, refit_factor)

    def _before_refit(self, stack: ExitStack) -> None:
        self._until_refit.close()
        # scikit-learn refits with the very dict that it gave out, and makes that its best_params_.
        for params, for_rounds in self._for_refit:
            params |= for_rounds
        routing = self.routing
        if (layout := routing.layout_used) and routing.scheduler is None:
            cpus = min(layout.workers * layout.threads, int(routing.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))


def _trainer_for(
    calls: Sequence[FitCall], scoring: Any, error_score: Any, seed: int, has_callbacks: bool
) -> CrossValidation:
    first = calls[0]
    estimator, X, y = first.arguments
    folds = first.fold_and_folds[1]
    splits = [call.split for call in calls[:folds]]
    # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
    needs_only_predictions = all(
        isinstance(scorer, str | None) or is_from_make_scorer(scorer)
        for scorer in scorers_in(scoring)
    )
    callbacks = {
        divmod(number, folds): call.callback_options
        for number, call in enumerate(calls if has_callbacks else ())
    }
    trainer = CrossValidation(
        estimator,
        Arrays(X, y, splits, *first.metadata),
        Scoring(first.scorer, error_score, needs_only_predictions, first.scores_training_rows),
        seed=seed,
        callbacks=callbacks,
    )
    trainer.max_cache_bytes = MAX_CACHE_BYTES
    return trainer


def _seed_of_global_state() -> int:
    """Return a seed that follows from `np.random.seed`, without drawing from that generator."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
