"""From an estimator's candidates to a source of tasks, for the search classes and sweeps alike.

A candidate is one combination of parameters. A source gives out the tasks that workers train, and
the planner makes those: one task has the candidates that can share a fit on a fold.
"""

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
    """Return the first of each set of candidates whose parameters differ only in numbers.

    Such a set holds the same objects, so a large grid's code can be inspected in a few candidates.
    """
    first_by_kind: dict[Any, Params] = {}
    for params in candidates:
        # Values may not be hashable, so they are compared by identity.
        value_ids = [id(value) for value in params.values() if type(value) not in NUMBER_TYPES]
        kind = (*params.keys(), *value_ids)
        first_by_kind.setdefault(kind, params)
    return list(first_by_kind.values())


def objects_in(candidates: Sequence[Params]) -> list[Any]:
    """Return the candidates' distinct parameter values that are objects, and so may hold code."""
    objects_by_id = {}
    for params in one_of_each_kind(candidates):
        for value in params.values():
            if not is_plain(value):
                objects_by_id[id(value)] = value
    return list(objects_by_id.values())


def every_fit(
    trainer: CrossValidation,
    planner: TaskPlanner,
    candidates: Sequence[Params],
    known: Collection[FitResult],
) -> InBlocks:
    """Return a source of tasks that fit each candidate on each fold.

    The fits whose results are already `known` are left out. The candidates are planned in blocks,
    each only when the source needs it.
    """
    folds = range(len(trainer.folds.splits))
    done = {(result.record.candidate, result.record.fold) for result in known}

    def plan_block(numbers: list[int]) -> list[FitTask]:
        block = {number: candidates[number] for number in numbers}
        return planner.tasks(block, folds, done)

    return InBlocks(partial(plan_block, numbers) for numbers in planner.blocks(candidates))


def scoreboard_for(
    trainer: CrossValidation,
    planner: TaskPlanner,
    candidates: Sequence[Params],
    prune: bool,
    metric: Any = None,
    max_screen_rate: float = MAX_RATE,
) -> Scoreboard:
    """Return an empty scoreboard, which keeps each fit's score and plans the fits that are missing.

    Of several metrics, it keeps `metric`. With `prune`, losing candidates are to be dropped early,
    and the board has screens if any suit the candidates. A screen is a quick version of a model: a
    smaller forest, or fewer boosting rounds at a higher learning rate, up to `max_screen_rate`.
    """
    splits = trainer.folds.splits
    screens = None
    if prune:
        screens = screens_for(trainer.estimator, candidates, splits, max_screen_rate)

    # All the candidates are first compared on the fold of median training size.
    first_fold = typical_fold(splits)
    board = Scoreboard(planner.tasks, candidates, len(splits), first_fold, screens, metric)
    board.prunes = prune
    return board
