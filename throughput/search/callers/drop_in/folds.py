"""One call of `cross_val_score`, `cross_validate` or `cross_val_predict`.

The call is run as a search of one candidate. A `race` compares an Optuna trial's folds with those
of earlier trials, to prune it. A `board` has the scores so far, and plans tasks. `Reuse` lets the
call take the fitted Pipeline steps and the binned rows of earlier calls on the same data.
"""

import pickle
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from throughput.search.callers.drop_in.fits import Fits, Options
from throughput.search.callers.drop_in.reuse import Reuse
from throughput.search.callers.studies.losing import MAX_SCREEN_RATE
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Where
from throughput.search.engine.own_cpus import is_main_thread, own_cpus
from throughput.search.engine.sources.fold_by_fold import FoldByFold
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import no_score
from throughput.search.training.sharing import open_model
from throughput.search.training.sharing.planner import strategy_of
from throughput.search.training.sklearn_internals import FitCall, as_fit_call

if TYPE_CHECKING:
    from throughput.search.callers.studies.trial_race import TrialRace

# A fit on less data than this for each thread spends the gain on waking its threads.
_MIN_THREAD_BYTES = 100_000
# `_last_seconds` is emptied when it has more entries than this.
_MAX_TIMED_KINDS = 100

# The time that the latest call took over all of its folds, by its kind of model and size of data.
_last_seconds: dict[Any, float] = {}


class DropInFolds:
    """Runs the fits that one call of a scikit-learn cross-validation function asks for.

    With a `race`, it stops and raises `optuna.TrialPruned` if the Optuna trial is losing.
    `predictions` has the out-of-fold predictions afterwards, if they are wanted beside the scores.
    """

    def __init__(self, where: Where, options: Options, race: "TrialRace | None" = None) -> None:
        self._where = where
        self._options = options
        self._race = race
        self.predictions: Any = None

    def scores(self, lazy_calls: Iterator[FitCall]) -> list[dict[str, Any]]:
        """Run `cross_validate`'s calls of `_fit_and_score`, and return what each would return."""
        calls = list(lazy_calls)
        if not calls:
            return []

        fits = self._train(calls, original_calls=calls)
        if fits.row_order is not None:
            (self.predictions,) = fits.results.predictions(fits.row_order)

        all_scores = fits.results.scores()
        if self._options.returns_models:
            for scores, result in zip(all_scores, fits.results.of_candidate(0), strict=True):
                is_pickled = isinstance(result.model, bytes)
                scores["estimator"] = pickle.loads(result.model) if is_pickled else result.model
        return all_scores

    def fold_predictions(self, lazy_calls: Iterator[FitCall]) -> list[Any]:
        """Run `cross_val_predict`'s calls, and return the predictions of each fold's test rows."""
        calls = list(lazy_calls)
        # Each becomes a call of `_fit_and_score`, with a scorer that only returns 0.
        fit_calls = [as_fit_call(call, no_score) for call in calls]
        fits = self._train(fit_calls, original_calls=calls)
        return [result.predictions for result in fits.results.of_candidate(0)]

    def _train(self, calls: Sequence[FitCall], original_calls: Sequence[FitCall]) -> Fits:
        """Train the folds as a search of one candidate, and return the fits with their results.

        `calls` has a call of `_fit_and_score` for each fold. `original_calls` are those that
        scikit-learn would have made, which are run if the work goes back to joblib.
        """
        machine = self._where.machine
        fits = Fits(calls, [{}], len(calls), self._options, self._where)
        board, _ = fits.scoreboard(MAX_SCREEN_RATE)

        fold_order = list(range(board.folds))
        if board.screens:
            # A screen is a quick fit that may end a trial. The fold on which it passed flatters the
            # model, so that one comes last.
            fold_order.sort(key=lambda fold: fold == board.first_fold)
        tasks = board.tasks([0], fold_order)
        screens = board.screen_tasks() if board.screens else []

        reuse = None
        if fits.planner.may_share and self._where.scheduler is None:
            (model,) = fits.models
            is_repeated = bool(self._race)  # Later trials will come with the same data.
            reuse = Reuse(fits.trainer, model, machine.available_bytes, is_repeated)
            tasks = [reuse.with_lasting_keys(task) for task in tasks]
            screens = [reuse.with_lasting_keys(task) for task in screens]

        with own_cpus(machine.whole_cpus) as cpus:
            needs = self._needs(fits, tasks, reuse, cpus)
            source = self._make_source(fits, board, tasks, screens, reuse, needs)
            fits.train(source, needs, original_calls)

        fits.advance_global_generators()
        if reuse:
            reuse.keep_for_later_calls()
        if self._race:
            self._race.finish(board)
        _note_seconds(fits)
        return fits

    def _make_source(
        self,
        fits: Fits,
        board: Scoreboard,
        tasks: Sequence[FitTask],
        screens: Sequence[FitTask],
        reuse: Reuse | None,
        needs: Needs,
    ) -> FoldByFold:
        """Return the source that gives out the folds' `tasks`.

        In an Optuna trial's race, the screen (a quick fit) goes first if there is one, and the
        source stops once the trial is losing.
        """

        def note_result(result: FitResult) -> None:
            if reuse:
                reuse.take_fitted_steps(result)
            if self._race:
                board.note(result)

        max_threads = 1
        if needs.scales_with_threads:
            max_threads = max(1, fits.trainer.data_bytes // _MIN_THREAD_BYTES)

        race = self._race
        if not race:
            return FoldByFold(tasks, note_result, max_threads)
        screen = screens[0] if screens else None
        return FoldByFold(tasks, note_result, max_threads, lambda: race.goes_on(board), screen)

    def _needs(
        self, fits: Fits, tasks: Sequence[FitTask], reuse: Reuse | None, cpus: int | None
    ) -> Needs:
        """Return what the choice of a backend must know of these folds.

        `cpus` is this call's share of the CPUs, or None if it has them all.
        """
        (model,) = fits.models
        # A strategy is our own way to train a kind of final estimator, such as a booster, on data
        # that is prepared once. Most kinds have none.
        strategy = strategy_of(open_model(model).final)
        # Folds can share this process only if all that is left to fit hardly needs the GIL.
        runs_on_threads = bool(
            reuse
            and strategy
            and strategy.runs_on_threads
            and fits.trainer.references.is_library_code
            and all(task.sharing and task.sharing.strategy for task in tasks)
            and all(reuse.has_fitted_steps_for(task) for task in tasks)
        )
        scales_with_threads = bool(strategy and strategy.scales_with_threads)

        # LightGBM has one count of threads for the whole process, and may crash if that rises
        # during a fit. So beside other threads' fits, every model has one thread.
        if not is_main_thread():
            scales_with_threads = False
            if cpus and not runs_on_threads:
                cpus = 1

        needs = fits.needs()
        return needs._replace(
            own_cpus=cpus,
            shares_work=any(task.sharing for task in tasks),
            last_seconds=_last_seconds.get(_timing_key(fits)),
            # With so few fits, it costs little to time the first one in the caller.
            has_simple_models=not scales_with_threads,
            scales_with_threads=scales_with_threads,
            runs_on_threads=runs_on_threads,
        )


def _timing_key(fits: Fits) -> Any:
    """Return a key that is equal for calls that are likely to take about as long."""
    (model,) = fits.models
    final_step = open_model(model).final
    return type(model), type(final_step), fits.trainer.data_bytes, fits.results.folds


def _note_seconds(fits: Fits) -> None:
    """Remember how long a call's folds took, to help choose the backend of the next like it.

    This takes the tasks' times, since a fit's own time also counts the steps that were reused.
    """
    seconds_per_task = fits.results.progress.seconds_per_task
    if len(_last_seconds) > _MAX_TIMED_KINDS:
        _last_seconds.clear()
    if seconds_per_task:
        _last_seconds[_timing_key(fits)] = seconds_per_task * fits.results.folds
