"""The source of a search that has a time budget.

For at most half of the time it compares the candidates, the cheapest first. It then gives them
all their folds, the most promising first, for as long as that leaves time for the refit.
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
_CLOSING_SHARE, _MAX_CLOSING_SECONDS = 0.02, 2
# Until a candidate is finished, only this share of the time left is planned for.
_FIRST_SHARE = 0.7


class OnTime(TaskSource):
    """`end` is a time on the clock. A refit takes `refit_factor` times as long as a fold's fit.

    With a `race`, that is how it compares, and the search is over if the race ends in time. It goes
    on past its end until some candidate has a score. So that this is soon, it stops the fits of
    unknown length when there is only just time to finish a candidate that has been timed.
    """

    def __init__(
        self,
        board: Scoreboard,
        race: Stages | None,
        end: float,
        refit_factor: float,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._board, self._race, self._refit_factor, self._clock = board, race, refit_factor, clock
        seconds = end - clock()
        self._end = end - min(_CLOSING_SHARE * seconds, _MAX_CLOSING_SECONDS)
        self._halfway = end - seconds / 2
        self._queue: deque[FitTask] = deque()
        # Once it has stopped comparing: the missing tasks of each candidate, or of several that
        # share their fits. The most promising are last.
        self._unfinished: list[list[FitTask]] | None = None
        self._running: dict[tuple[int, int], FitTask] = {}
        self._timed_seconds = self._timed_cost = 0.0
        # Of each candidate's latest fit or screen, which is a far better guide than all of theirs.
        self._seconds_per_cost: dict[int, float] = {}
        # The unfinished candidates with a fit or a screen that has ended, and none that has failed.
        self._timed: set[int] = set()
        self._shortest_fit_seconds = math.inf
        self._best: int | None = None
        self._is_over = self._has_new_rival = False
        for number, fit_seconds in board.fit_seconds.items():
            self._note_time(number, fit_seconds)
        for number in range(board.count):
            self._note_if_best(number)
        if race:
            self._queue_next_stage()
        else:
            self._enqueue(board.tasks(range(board.count), [board.first_fold]))
        if not race and not self._queue:
            self._stop_comparing()

    def most_tasks(self) -> int:
        return self._board.count * self._board.folds if self.remaining().tasks else 0

    def ask(self, after: FitTask | None) -> FitTask | None:
        if self._is_over:
            return None
        has_compared_all = not self._queue and not self._race
        is_late = self._clock() > self._halfway and (self._queue or self._running)
        if self._unfinished is None and (has_compared_all or is_late):
            self._stop_comparing()
        if not self._queue and self._unfinished:
            self._queue.extend(self._next_that_fits(self._unfinished))
        if not self._queue:
            return None
        task = self._queue.popleft()
        self._running |= {(number, task.fold): task for number in task.candidates}
        return task

    def tell(self, result: FitResult) -> None:
        record = result.record
        self._board.note(result)
        task = self._running.pop((record.candidate, record.fold))
        if not record.saved_by:
            self._timed_seconds += record.seconds
            self._timed_cost += task.cost
        self._seconds_per_cost[record.candidate % self._board.count] = record.seconds / task.cost
        self._note_time(record.candidate % self._board.count, record.seconds)
        if record.candidate < self._board.count:
            self._has_new_rival |= len(self._board.scores[record.candidate]) == 1
            self._note_if_best(record.candidate)
        if self._race and self._unfinished is None and not self._queue and not self._running:
            self._queue_next_stage()

    def cancelled(self) -> Collection[FitTask]:
        if self._best is None:
            return self._stop_untimed() if self._is_last_chance() else ()
        if self._clock() + self._refit_seconds() < self._end:
            return ()
        running, self._running, self._is_over = self._running, {}, True
        return list({task.id: task for task in running.values()}.values())

    def remaining(self) -> WorkLeft:
        if self._is_over:
            return WorkLeft(0, 0)
        tasks = [*self._queue, *(task for own in self._unfinished or () for task in own)]
        cost = sum(task.cost for task in tasks)
        if not self._timed_seconds or not cost:
            return WorkLeft(len(tasks), cost)
        # Only what fits in the time counts, or the search would move to workers for no gain.
        worker_seconds = max(0, self._end - self._clock()) * self.workers
        share = min(1, worker_seconds * self._timed_cost / self._timed_seconds / cost)
        return WorkLeft(max(1, round(share * len(tasks))), share * cost)

    def _enqueue(self, tasks: list[FitTask]) -> None:
        self._queue = deque(sorted(tasks, key=lambda task: task.cost))

    def _queue_next_stage(self) -> None:
        self._enqueue(next(filter(None, self._race or ()), []))

    def _stop_comparing(self) -> None:
        self._queue.clear()
        self._plan_unfinished()

    def _plan_unfinished(self) -> None:
        board, together = self._board, defaultdict(list)
        queued = {(number, task.fold) for task in self._queue for number in task.candidates}
        begun = queued.union(self._running)
        for task in board.tasks(range(board.count), range(board.folds), begun):
            together[max(task.candidates)].append(task)
        self._unfinished, self._has_new_rival = list(together.values()), True

    def _is_last_chance(self) -> bool:
        """Whether no candidate is finished, and even the quickest would need all the time left."""
        if self._best is not None or not self._timed:
            return False
        turns = math.ceil(self._board.folds / self.workers)
        needed_seconds = (turns + self._refit_factor) * self._shortest_fit_seconds
        return self._clock() > max(self._halfway, self._end - needed_seconds)

    def _stop_untimed(self) -> list[FitTask]:
        """Take back the tasks that may never end, since they could hold every worker."""
        untimed = {task.id: task for task in self._running.values() if not self._is_timed(task)}
        if untimed:
            self._running = {fit: t for fit, t in self._running.items() if t.id not in untimed}
            was_comparing = self._unfinished is None
            self._queue = deque(() if was_comparing else filter(self._is_timed, self._queue))
            self._plan_unfinished()
        return list(untimed.values())

    def _is_timed(self, task: FitTask) -> bool:
        return any(number % self._board.count in self._timed for number in task.candidates)

    def _next_that_fits(self, unfinished: list[list[FitTask]]) -> list[FitTask]:
        if self._has_new_rival:
            unfinished.sort(key=self._promise)
            self._has_new_rival = False
        seconds_left = self._end - self._clock()
        if self._best is None:  # The first can't be stopped at the end, so it needs a margin.
            seconds_left *= _FIRST_SHARE
        only_timed = self._is_last_chance()
        places = [p for p, own in enumerate(unfinished) if not only_timed or self._is_timed(own[0])]
        for place in reversed(places):
            fit_seconds = self._seconds_of(unfinished[place][-1])
            turns = math.ceil(len(unfinished[place]) / self.workers)
            refit_seconds = max(self._refit_seconds(), self._refit_factor * fit_seconds)
            if turns * fit_seconds + refit_seconds < seconds_left:
                return unfinished.pop(place)
        if self._best is not None:
            unfinished.clear()
        elif places and (not self._running or seconds_left < 0):
            seconds = {p: len(unfinished[p]) * self._seconds_of(unfinished[p][-1]) for p in places}
            return unfinished.pop(min(reversed(places), key=seconds.__getitem__))
        return []

    def _promise(self, tasks: list[FitTask]) -> tuple[float, ...]:
        """Those that have come furthest in a race lead, then the best scores, then the cheapest."""
        board = self._board

        def of_one(number: int) -> tuple[float, ...]:
            screened = board.screen_scores.get(number, math.nan)
            if board.has_failed(number):
                return (-1,)
            screened = -math.inf if math.isnan(screened) else screened
            return len(board.scores[number]), board.mean(number), screened, -tasks[0].cost

        return max(map(of_one, tasks[0].candidates))

    def _seconds_of(self, task: FitTask) -> float:
        known = [self._board.fit_seconds.get(number, 0) for number in task.candidates]
        if all(known) or not self._timed_cost:
            return max(known)
        usual = self._timed_seconds / self._timed_cost
        return task.cost * max(self._seconds_per_cost.get(n, usual) for n in task.candidates)

    def _refit_seconds(self) -> float:
        return 0 if self._best is None else self._refit_factor * self._board.fit_seconds[self._best]

    def _note_time(self, number: int, seconds: float) -> None:
        board = self._board
        has_failed = board.has_failed(number) or math.isnan(board.screen_scores.get(number, 0))
        if has_failed or board.is_finished(number):
            self._timed.discard(number)
        else:
            self._timed.add(number)
            self._shortest_fit_seconds = min(self._shortest_fit_seconds, seconds)

    def _note_if_best(self, number: int) -> None:
        to_beat = -math.inf if self._best is None else self._board.mean(self._best)
        if self._board.is_finished(number) and self._board.mean(number) > to_beat:
            self._best = number
