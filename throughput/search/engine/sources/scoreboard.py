"""What a search that does not train everything knows of its candidates so far.

Such a search has a time budget, or is a race, which prunes losing candidates as their folds end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from throughput.errors import InputError
from throughput.search.engine.tasks import FitResult, FitTask

UNNAMED_METRIC = "prune: of several metrics, name the one to follow with refit"

Params = Mapping[str, Any]
# Returns the tasks that train some candidates (parameters by number) on some folds, leaving out
# the (candidate, fold) pairs in its last argument.
PlanTasks = Callable[
    [Mapping[int, Params], Sequence[int], Collection[tuple[int, int]]], list[FitTask]
]


class Screens(NamedTuple):
    """The parameters of each candidate's screen, and the fold that they are all scored on.

    A screen is a cheap stand-in for a candidate, such as the same model with fewer trees.
    """

    candidates: Sequence[Params]
    fold: int


class Scoreboard:
    """Keeps each fit's score, which is NaN if it failed, and plans the fits that are missing.

    A candidate's number is its index in `candidates`. In tasks and results, its screen (a cheap
    stand-in) has that number plus the count of candidates. Of several metrics, the board keeps
    `metric`, or else the first. `first_fold` is the fold on which all are first compared.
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
        self._plan = plan
        self._candidates = candidates
        self._metric = metric
        self.count = len(candidates)
        self.folds = folds
        self.first_fold = first_fold
        self.screens = screens

        # By candidate, and then by fold.
        self.scores: dict[int, dict[int, float]] = defaultdict(dict)
        self.screen_scores: dict[int, float] = {}
        # The longest of each candidate's fits, without its scoring.
        self.fit_seconds: dict[int, float] = {}

        # The candidates that are still in a race, once its first ranking has been made.
        self.field: Sequence[int] = ()
        # How many a race has dropped so far, and whether it has dropped all that it will.
        self.pruned = 0
        self.is_decided = False

    def note(self, result: FitResult) -> None:
        """Record a screen's score, or a fit's score and time."""
        test_scores = result.scores["test_scores"] if result.scores else None
        has_several_metrics = isinstance(test_scores, dict) and len(test_scores) > 1
        if self.prunes and has_several_metrics and not isinstance(self._metric, str):
            raise InputError(UNNAMED_METRIC)

        record = result.record
        score = result.score(self._metric)
        is_screen = record.candidate >= self.count
        if is_screen:
            self.screen_scores[record.candidate - self.count] = score
            return

        self.scores[record.candidate][record.fold] = score
        seconds = record.results.get("fit_time") or 0
        self.fit_seconds[record.candidate] = max(seconds, self.fit_seconds.get(record.candidate, 0))

    def tasks(
        self, numbers: Iterable[int], folds: Sequence[int], begun: Collection[tuple[int, int]] = ()
    ) -> list[FitTask]:
        """Plan the fits of the candidates `numbers` on `folds` that have no score yet.

        The (candidate, fold) pairs in `begun` are left out too.
        """
        candidates = {number: self._candidates[number] for number in sorted(numbers)}
        scored = {(number, fold) for number in candidates for fold in self.scores[number]}
        return self._plan(candidates, folds, scored.union(begun))

    def screen_tasks(self) -> list[FitTask]:
        """Plan the screens that have no score yet."""
        assert self.screens
        missing = {
            self.count + number: params
            for number, params in enumerate(self.screens.candidates)
            if number not in self.screen_scores
        }
        return self._plan(missing, [self.screens.fold], ())

    def is_finished(self, number: int) -> bool:
        """Whether a candidate has ended all of its folds, even if some of them failed."""
        return len(self.scores[number]) == self.folds

    def has_failed(self, number: int) -> bool:
        """Whether any of a candidate's folds so far has failed, and so has NaN for its score."""
        return any(map(math.isnan, self.scores[number].values()))

    def mean(self, number: int) -> float:
        """Return the mean of a candidate's folds so far, or -inf if it has none or has failed."""
        scores = self.scores[number].values()
        return fmean(scores) if scores and not self.has_failed(number) else -math.inf
