"""What a search that does not train everything knows of its candidates so far."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from throughput.errors import InputError
from throughput.search.engine.tasks import FitResult, FitTask

UNNAMED_METRIC = "prune: of several metrics, name the one to follow with refit"

Params = Mapping[str, Any]
# Takes candidates by their numbers, some folds, and the pairs of those to leave out.
PlanTasks = Callable[
    [Mapping[int, Params], Sequence[int], Collection[tuple[int, int]]], list[FitTask]
]


class Screens(NamedTuple):
    """The parameters of each candidate's screen, and the fold that they are all scored on."""

    candidates: Sequence[Params]
    fold: int


class Scoreboard:
    """Keeps each fit's score, which is NaN if it failed, and plans the fits that are missing.

    In tasks and results, a candidate's screen has that candidate's number plus their count. Of
    several metrics it keeps `metric`, or else the first. `first_fold` is the one to compare all on.
    """

    # Whether candidates are dropped by their scores, so that the metric must be the user's choice.
    prunes = False

    def __init__(
        self,
        plan: PlanTasks,
        candidates: Sequence[Params],
        folds: int,
        first_fold: int,
        screens: Screens | None = None,
        metric: Any = None,
    ) -> None:
        self._plan, self._candidates, self._metric = plan, candidates, metric
        self.count, self.folds, self.first_fold = len(candidates), folds, first_fold
        self.screens = screens
        self.scores: dict[int, dict[int, float]] = defaultdict(dict)
        self.screen_scores: dict[int, float] = {}
        # The longest of each candidate's fits, without its scoring.
        self.fit_seconds: dict[int, float] = {}
        # Those that are still in a race, once its first ranking has been made.
        self.field: Sequence[int] = ()
        # How many a race has dropped so far, and whether it has dropped all that it will.
        self.pruned = 0
        self.is_decided = False

    def note(self, result: FitResult) -> None:
        given = result.scores and result.scores["test_scores"]
        has_several = isinstance(given, dict) and len(given) > 1
        if self.prunes and has_several and not isinstance(self._metric, str):
            raise InputError(UNNAMED_METRIC)
        record = result.record
        score = result.score(self._metric)
        if record.candidate >= self.count:
            self.screen_scores[record.candidate - self.count] = score
            return
        self.scores[record.candidate][record.fold] = score
        seconds = record.results.get("fit_time") or 0
        self.fit_seconds[record.candidate] = max(seconds, self.fit_seconds.get(record.candidate, 0))

    def tasks(
        self, numbers: Iterable[int], folds: Sequence[int], begun: Collection[tuple[int, int]] = ()
    ) -> list[FitTask]:
        chosen = {number: self._candidates[number] for number in sorted(numbers)}
        known = {(number, fold) for number in chosen for fold in self.scores[number]}
        return self._plan(chosen, folds, known.union(begun))

    def screen_tasks(self) -> list[FitTask]:
        assert self.screens
        numbered = enumerate(self.screens.candidates)
        missing = {self.count + n: params for n, params in numbered if n not in self.screen_scores}
        return self._plan(missing, [self.screens.fold], ())

    def is_finished(self, number: int) -> bool:
        return len(self.scores[number]) == self.folds

    def has_failed(self, number: int) -> bool:
        return any(map(math.isnan, self.scores[number].values()))

    def mean(self, number: int) -> float:
        """Return the mean of a candidate's folds so far, or -inf if it has none or has failed."""
        scores = self.scores[number].values()
        return fmean(scores) if scores and not self.has_failed(number) else -math.inf
