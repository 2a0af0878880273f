"""From an estimator's candidates to a source of tasks, for the search classes and sweeps alike."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from throughput.search.engine.sources.longest_first import InBlocks
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import CrossValidation
from throughput.search.training.screens import MAX_RATE, screens_for, typical_fold
from throughput.search.training.sharing.planner import NUMBER_TYPES, TaskPlanner, is_plain

Params = Mapping[str, Any]


def one_of_each_kind(candidates: Sequence[Params]) -> list[Params]:
    """Return a candidate for each set of them that differ only in numbers."""
    kinds: dict[Any, Params] = {}
    for params in candidates:
        others = [id(value) for value in params.values() if type(value) not in NUMBER_TYPES]
        kinds.setdefault((*params, *others), params)
    return list(kinds.values())


def objects_in(candidates: Sequence[Params]) -> list[Any]:
    """Return the candidates' distinct values that are objects, and so may hold code."""
    values = (value for params in one_of_each_kind(candidates) for value in params.values())
    return list({id(value): value for value in values if not is_plain(value)}.values())


def every_fit(
    trainer: CrossValidation,
    planner: TaskPlanner,
    candidates: Sequence[Params],
    known: Collection[FitResult],
) -> InBlocks:
    """Return the source of each candidate on each fold, less the fits that are `known`."""
    folds = range(len(trainer.folds.splits))
    done = {(result.record.candidate, result.record.fold) for result in known}

    def plan(numbers: list[int]) -> list[FitTask]:
        return planner.tasks({number: candidates[number] for number in numbers}, folds, done)

    return InBlocks(partial(plan, numbers) for numbers in planner.blocks(candidates))


def scoreboard_for(
    trainer: CrossValidation,
    planner: TaskPlanner,
    candidates: Sequence[Params],
    prune: bool,
    metric: Any = None,
    max_screen_rate: float = MAX_RATE,
) -> Scoreboard:
    """Return an empty board. To `prune`, it has the screens that suit the candidates, if any do."""
    splits = trainer.folds.splits
    screens = screens_for(trainer.estimator, candidates, splits, max_screen_rate) if prune else None
    first_fold = typical_fold(splits)
    board = Scoreboard(planner.tasks, candidates, len(splits), first_fold, screens, metric)
    board.prunes = prune
    return board
