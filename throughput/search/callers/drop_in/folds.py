"""One call of `cross_val_score`, `cross_validate` or `cross_val_predict`."""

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
from throughput.search.training.sharing import opened
from throughput.search.training.sharing.planner import strategy_of
from throughput.search.training.sklearn_internals import FitCall, as_fit_call

if TYPE_CHECKING:
    from throughput.search.callers.studies.trial_race import TrialRace

# A fit on less data than this for each thread spends the gain on waking its threads.
_MIN_THREAD_BYTES = 100_000
_MAX_TIMED_KINDS = 100

# The time that the latest call took over all of its folds, by its kind of model and size of data.
_last_seconds: dict[Any, float] = {}


class DropInFolds:
    """Runs the fits that scikit-learn's function asks for. With a `race`, it may raise instead.

    `predictions` has the out-of-fold predictions afterwards, if they are wanted beside the scores.
    """

    def __init__(self, where: Where, options: Options, race: "TrialRace | None" = None) -> None:
        self._where = where
        self._options = options
        self._race = race
        self.predictions: Any = None

    def scores(self, unmade: Iterator[FitCall]) -> list[dict[str, Any]]:
        """Take the calls of `cross_validate`."""
        calls = list(unmade)
        if not calls:
            return []
        fits = self._train(calls, calls)
        if fits.row_order is not None:
            (self.predictions,) = fits.results.predictions(fits.row_order)
        all_scores = fits.results.scores()
        if self._options.returns_models:
            for scores, result in zip(all_scores, fits.results.of_candidate(0), strict=True):
                is_pickled = isinstance(result.model, bytes)
                scores["estimator"] = pickle.loads(result.model) if is_pickled else result.model
        return all_scores

    def fold_predictions(self, unmade: Iterator[FitCall]) -> list[Any]:
        """Take the calls of `cross_val_predict`."""
        calls = list(unmade)
        fits = self._train([as_fit_call(call, no_score) for call in calls], calls)
        return [result.predictions for result in fits.results.of_candidate(0)]

    def _train(self, calls: Sequence[FitCall], own_calls: Sequence[FitCall]) -> Fits:
        """`own_calls` are those that scikit-learn would have made."""
        machine = self._where.machine
        fits = Fits(calls, [{}], len(calls), self._options, self._where)
        board, _ = fits.scoreboard(MAX_SCREEN_RATE)
        # The fold that a screen was chosen on flatters it, so that one comes last.
        order = sorted(
            range(board.folds), key=lambda fold: bool(board.screens) and fold == board.first_fold
        )
        tasks = board.tasks([0], order)
        screens = board.screen_tasks() if board.screens else []
        reuse = None
        if fits.planner.may_share and self._where.scheduler is None:
            (model,) = fits.models
            reuse = Reuse(fits.trainer, model, machine.available_bytes, bool(self._race))
            tasks = list(map(reuse.keyed, tasks))
            screens = list(map(reuse.keyed, screens))

        with own_cpus(machine.whole_cpus) as cpus:
            needs = self._needs(fits, tasks, reuse, cpus)
            source = self._source(fits, board, tasks, screens, reuse, needs)
            fits.train(source, needs, own_calls)
        fits.move_seeds_on()
        if reuse:
            reuse.close()
        if self._race:
            self._race.finish(board)
        _note_seconds(fits)
        return fits

    def _source(
        self,
        fits: Fits,
        board: Scoreboard,
        tasks: Sequence[FitTask],
        screens: Sequence[FitTask],
        reuse: Reuse | None,
        needs: Needs,
    ) -> FoldByFold:
        def note(result: FitResult) -> None:
            if reuse:
                reuse.note(result)
            if self._race:
                board.note(result)

        max_threads = 1
        if needs.scales_with_threads:
            max_threads = max(1, fits.trainer.data_bytes // _MIN_THREAD_BYTES)
        race = self._race
        if not race:
            return FoldByFold(tasks, note, max_threads)
        screen = screens[0] if screens else None
        return FoldByFold(tasks, note, max_threads, lambda: race.goes_on(board), screen)

    def _needs(
        self, fits: Fits, tasks: Sequence[FitTask], reuse: Reuse | None, cpus: int | None
    ) -> Needs:
        strategy = strategy_of(opened(fits.models[0]).final)
        runs_on_threads = bool(
            reuse
            and strategy
            and strategy.runs_on_threads
            and fits.trainer.references.is_library_code
            and all(task.sharing and task.sharing.strategy for task in tasks)
            and all(map(reuse.has_steps_of, tasks))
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
            last_seconds=_last_seconds.get(_kind_of(fits)),
            # With so few fits, it costs little to time the first one in the caller.
            has_simple_models=not scales_with_threads,
            scales_with_threads=scales_with_threads,
            runs_on_threads=runs_on_threads,
        )


def _kind_of(fits: Fits) -> Any:
    (model,) = fits.models
    return type(model), type(opened(model).final), fits.trainer.data_bytes, fits.results.folds


def _note_seconds(fits: Fits) -> None:
    """A step that was reused counts in a fit's own time, and not in its task's."""
    seconds_per_task = fits.results.progress.seconds_per_task
    if len(_last_seconds) > _MAX_TIMED_KINDS:
        _last_seconds.clear()
    if seconds_per_task:
        _last_seconds[_kind_of(fits)] = seconds_per_task * fits.results.folds
