"""The source of a search that has a time budget.

For at most half of the time it compares the candidates, the cheapest first. It then gives them
all their folds, the most promising first, for as long as that leaves time for the refit.

The board has the scores so far, and plans tasks, each with a `cost` that is a guess at its time. A
race yields stages of tasks, and prunes the losing candidates after each. It may begin with screens,
which are cheap stand-ins for the candidates, such as the same models with fewer trees.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from time import monotonic

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.race import Stages
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask

# Stopping the workers and ranking the results take about this share of a short budget.
_CLOSING_SHARE = 0.02
_MAX_CLOSING_SECONDS = 2
# Until a candidate is finished, only this share of the time left is planned for.
_FIRST_SHARE = 0.7


class OnTime(TaskSource):
    """Trains as many of the most promising candidates as it can before `end`, a time on `clock`.

    Candidates are compared by the `race`, or else on one fold. If the race ends in time, so does
    the search. Time is kept for the refit, which takes `refit_factor` times as long as a fit.

    The search goes on past `end` until one candidate has a score on every fold. So that this comes
    soon, fits of unknown length are stopped when there is only just time to finish a candidate
    that has been timed.
    """

    def __init__(
        self,
        board: Scoreboard,
        race: Stages | None,
        end: float,
        refit_factor: float,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._board = board
        self._race = race
        self._refit_factor = refit_factor
        self._clock = clock

        seconds = end - clock()
        self._end = end - min(_CLOSING_SHARE * seconds, _MAX_CLOSING_SECONDS)
        self._halfway = end - seconds / 2
        self._is_over = False

        self._queue: deque[FitTask] = deque()
        # By candidate and fold.
        self._running: dict[tuple[int, int], FitTask] = {}
        # None while the candidates are being compared. Then, the missing tasks of each candidate,
        # or of several that share their fits. The most promising are last.
        self._unfinished: list[list[FitTask]] | None = None
        self._needs_sorting = False
        # The best of the candidates that have a score on every fold.
        self._best: int | None = None

        # The total time of the tasks that have ended, and their total cost.
        self._timed_seconds = 0.0
        self._timed_cost = 0.0
        # By candidate, from its latest fit or screen. That is a far better guide than the totals.
        self._seconds_per_cost: dict[int, float] = {}
        # The unfinished candidates with a fit or a screen that has ended, and none that has failed.
        self._timed: set[int] = set()
        self._shortest_fit_seconds = math.inf

        # The board may have results already.
        for number, fit_seconds in board.fit_seconds.items():
            self._note_time(number, fit_seconds)
        for number in range(board.count):
            self._note_if_best(number)

        if race:
            self._queue_next_stage()
        else:
            self._replace_queue(board.tasks(range(board.count), [board.first_fold]))
            if not self._queue:
                self._stop_comparing()

    def most_tasks(self) -> int:
        """Count every fold of every candidate, as if time allowed, or 0 if no task is left."""
        return self._board.count * self._board.folds if self.remaining().tasks else 0

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return a task that compares the candidates or, after that, one that finishes one."""
        if self._is_over:
            return None

        is_comparing = self._unfinished is None
        has_compared_all = not self._queue and not self._race
        is_late = self._clock() > self._halfway and (self._queue or self._running)
        if is_comparing and (has_compared_all or is_late):
            self._stop_comparing()

        if not self._queue and self._unfinished:
            self._queue.extend(self._next_that_fits(self._unfinished))
        if not self._queue:
            return None

        task = self._queue.popleft()
        for number in task.candidates:
            self._running[number, task.fold] = task
        return task

    def tell(self, result: FitResult) -> None:
        """Note a result's score and time, and go on with the race if its stage has ended."""
        board = self._board
        record = result.record
        board.note(result)
        task = self._running.pop((record.candidate, record.fold))

        if not record.saved_by:  # Otherwise the result came from another's fit.
            self._timed_seconds += record.seconds
            self._timed_cost += task.cost
        # A screen has its candidate's number plus the count of candidates.
        number = record.candidate % board.count
        self._seconds_per_cost[number] = record.seconds / task.cost
        self._note_time(number, record.seconds)

        is_screen = record.candidate >= board.count
        if not is_screen:
            if len(board.scores[number]) == 1:  # A first score may change which is most promising.
                self._needs_sorting = True
            self._note_if_best(number)

        is_racing = self._race and self._unfinished is None
        if is_racing and not self._queue and not self._running:
            self._queue_next_stage()

    def cancelled(self) -> Collection[FitTask]:
        """End the search, and return all running tasks, once only the refit's time is left.

        Until a candidate is finished, only tasks of unknown length are ever cancelled.
        """
        if self._best is None:
            return self._stop_untimed() if self._is_last_chance() else ()
        if self._clock() + self._refit_seconds() < self._end:
            return ()

        tasks_by_id = {task.id: task for task in self._running.values()}
        self._running = {}
        self._is_over = True
        return list(tasks_by_id.values())

    def remaining(self) -> WorkLeft:
        """Estimate the work not yet given out, as far as there is time for it."""
        if self._is_over:
            return WorkLeft(0, 0)

        tasks = list(self._queue)
        for candidate_tasks in self._unfinished or ():
            tasks += candidate_tasks
        cost = sum(task.cost for task in tasks)
        if not self._timed_seconds or not cost:
            return WorkLeft(len(tasks), cost)

        # Only what fits in the time counts, or the search would move to workers for no gain.
        worker_seconds = max(0, self._end - self._clock()) * self.workers
        share = min(1, worker_seconds * self._timed_cost / self._timed_seconds / cost)
        return WorkLeft(max(1, round(share * len(tasks))), share * cost)

    def _replace_queue(self, tasks: list[FitTask]) -> None:
        """Make `tasks` the next to be given out, the cheapest first."""
        self._queue = deque(sorted(tasks, key=lambda task: task.cost))

    def _queue_next_stage(self) -> None:
        """Queue the race's next stage that has any task, or nothing if the race is over."""
        stages_with_tasks = (tasks for tasks in self._race or () if tasks)
        self._replace_queue(next(stages_with_tasks, []))

    def _stop_comparing(self) -> None:
        """Drop the queued comparisons, and turn to giving candidates all of their folds."""
        self._queue.clear()
        self._plan_unfinished()

    def _plan_unfinished(self) -> None:
        """Plan every fit that has not ended, begun or been queued, grouped by candidate."""
        board = self._board
        queued = {(number, task.fold) for task in self._queue for number in task.candidates}
        begun = queued.union(self._running)

        # Candidates that share their fits are listed under the highest of their numbers.
        tasks_by_candidate = defaultdict(list)
        for task in board.tasks(range(board.count), range(board.folds), begun):
            tasks_by_candidate[max(task.candidates)].append(task)
        self._unfinished = list(tasks_by_candidate.values())
        self._needs_sorting = True

    def _is_last_chance(self) -> bool:
        """Whether no candidate is finished, and even the quickest would need all the time left."""
        if self._best is not None or not self._timed:
            return False
        turns = math.ceil(self._board.folds / self.workers)
        needed_seconds = (turns + self._refit_factor) * self._shortest_fit_seconds
        return self._clock() > max(self._halfway, self._end - needed_seconds)

    def _stop_untimed(self) -> list[FitTask]:
        """Take back and return the running tasks of unknown length.

        They may never end, and could hold every worker.
        """
        untimed = {task.id: task for task in self._running.values() if not self._is_timed(task)}
        if not untimed:
            return []

        self._running = {fit: task for fit, task in self._running.items() if task.id not in untimed}
        if self._unfinished is None:
            self._stop_comparing()
        else:
            self._queue = deque(task for task in self._queue if self._is_timed(task))
            self._plan_unfinished()
        return list(untimed.values())

    def _is_timed(self, task: FitTask) -> bool:
        """Whether a fit or a screen has shown how long one of a task's candidates takes."""
        return any(number % self._board.count in self._timed for number in task.candidates)

    def _next_that_fits(self, unfinished: list[list[FitTask]]) -> list[FitTask]:
        """Remove and return the tasks of the most promising candidate that can end in time.

        If none can, give up on all. But while no candidate is finished, take the quickest instead,
        as soon as nothing else runs or the time is up.
        """
        if self._needs_sorting:
            unfinished.sort(key=self._promise)
            self._needs_sorting = False

        seconds_left = self._end - self._clock()
        if self._best is None:  # The first can't be stopped at the end, so it needs a margin.
            seconds_left *= _FIRST_SHARE

        places = list(reversed(range(len(unfinished))))  # The most promising first.
        if self._is_last_chance():
            places = [place for place in places if self._is_timed(unfinished[place][0])]
        for place in places:
            if self._seconds_to_finish(unfinished[place]) < seconds_left:
                return unfinished.pop(place)

        def total_seconds(place: int) -> float:
            tasks = unfinished[place]
            return len(tasks) * self._estimated_seconds(tasks[-1])

        if self._best is not None:
            unfinished.clear()
        elif places and (not self._running or seconds_left < 0):
            return unfinished.pop(min(places, key=total_seconds))
        return []

    def _seconds_to_finish(self, tasks: list[FitTask]) -> float:
        """Estimate the time for a candidate's `tasks` on all workers, and then for the refit.

        The refit may be this candidate's or the present best's, so the longer one counts.
        """
        fit_seconds = self._estimated_seconds(tasks[-1])
        turns = math.ceil(len(tasks) / self.workers)
        refit_seconds = max(self._refit_seconds(), self._refit_factor * fit_seconds)
        return turns * fit_seconds + refit_seconds

    def _promise(self, tasks: list[FitTask]) -> tuple[float, ...]:
        """Return a sort key that is highest for the tasks of the most promising candidate.

        Those with the most folds scored lead, then the best scores, then the cheapest.
        """
        board = self._board

        def candidate_promise(number: int) -> tuple[float, ...]:
            if board.has_failed(number):
                return (-1,)
            screen_score = board.screen_scores.get(number, math.nan)
            if math.isnan(screen_score):
                screen_score = -math.inf
            return len(board.scores[number]), board.mean(number), screen_score, -tasks[0].cost

        return max(candidate_promise(number) for number in tasks[0].candidates)

    def _estimated_seconds(self, task: FitTask) -> float:
        """Estimate a task's time from its candidates' earlier fits, or else from its cost."""
        fit_seconds = [self._board.fit_seconds.get(number, 0) for number in task.candidates]
        if all(fit_seconds) or not self._timed_cost:
            return max(fit_seconds)

        usual_rate = self._timed_seconds / self._timed_cost
        rates = [self._seconds_per_cost.get(number, usual_rate) for number in task.candidates]
        return task.cost * max(rates)

    def _refit_seconds(self) -> float:
        """Estimate the time to refit the best finished candidate, or 0 if there is none."""
        if self._best is None:
            return 0
        return self._refit_factor * self._board.fit_seconds[self._best]

    def _note_time(self, number: int, seconds: float) -> None:
        """Count a candidate as timed by a fit of `seconds`, unless it has failed or is finished."""
        board = self._board
        has_failed = board.has_failed(number) or math.isnan(board.screen_scores.get(number, 0))
        if has_failed or board.is_finished(number):
            self._timed.discard(number)
        else:
            self._timed.add(number)
            self._shortest_fit_seconds = min(self._shortest_fit_seconds, seconds)

    def _note_if_best(self, number: int) -> None:
        """Make a candidate the best, if it has all its folds and beats the best so far."""
        to_beat = -math.inf if self._best is None else self._board.mean(self._best)
        if self._board.is_finished(number) and self._board.mean(number) > to_beat:
            self._best = number
