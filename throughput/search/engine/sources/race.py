"""Pruning: ranks all candidates cheaply, and races the leaders over the real folds.

Each decision waits for all the results of its stage, so no decision depends on timing.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitTask

Stages = Iterator[list[FitTask]]

# Of n candidates, this many times √n begin the race.
FIELD_FACTOR, MIN_FIELD = 0.75, 3
FIRST_FOLDS = 2
# A candidate stays while it is within this many standard errors of the leader.
STAYS_WITHIN = 1.0
# So that a field of equals does not take all the folds, at most this share stays after each.
MAX_SHARE_STAYING = 0.6
# One that was left out joins if this many of the screens' deviations would make it the leader.
JOINS_WITHIN = 2.0


def race(board: Scoreboard, workers: int) -> Stages:
    """Yield the tasks of each stage. Their results must be on the board before it goes on.

    With `workers` that would otherwise be idle, the field is wider and a stage has more folds.
    """
    everyone, all_folds = range(board.count), range(board.folds)
    size = _field_size(board, workers)
    if board.count <= size:
        board.field = everyone
        yield board.tasks(everyone, all_folds)
        return
    if board.screens:
        yield board.screen_tasks()
        first_scores = dict(board.screen_scores)
    else:
        yield board.tasks(everyone, [board.first_fold])
        first_scores = {number: board.scores[number][board.first_fold] for number in everyone}

    # Only real fits can tell why a candidate has no score, and its row must say what they say.
    unscored = [number for number in everyone if math.isnan(first_scores[number])]
    ranked = sorted(set(everyone) - set(unscored), key=lambda n: (-first_scores[n], n))
    field, waiting = ranked[:size], ranked[size:]
    order = _fold_order(board)
    depth = 0
    while depth < board.folds:
        step = max(1 if depth else FIRST_FOLDS, workers // max(1, len(field)))
        is_first, depth = not depth, min(board.folds, depth + step)
        folds = order[:depth]
        _set_field(board, field, unscored)
        yield board.tasks(field, folds) + board.tasks(unscored, all_folds)
        if is_first and (late := _challengers(board, field, waiting[:size], folds, first_scores)):
            field = field + late
            _set_field(board, field, unscored)
            yield board.tasks(late, folds)
        unscored += [number for number in field if _has_failed_on(board, number, folds)]
        field = [number for number in field if number not in unscored]
        if not field and waiting:  # Every leader has failed, so the next have their turn.
            waiting = [number for number in waiting if number not in unscored]
            field, waiting, depth = waiting[:size], waiting[size:], 0
        elif depth < board.folds:
            room = workers // (board.folds - depth)
            field = _survivors(board, field, folds, first_scores, room)
    _set_field(board, field, unscored)
    board.field = ()
    board.is_decided = True
    yield board.tasks(unscored, all_folds)


def fits_left(board: Scoreboard) -> int:
    """Estimate the fits and screens that a race has left, if it prunes no more of its field."""
    if board.field or board.is_decided:
        return sum(board.folds - len(board.scores[number]) for number in board.field)
    ranked = len(board.screen_scores) or sum(map(bool, board.scores.values()))
    return board.count - ranked + _field_size(board, workers=1) * board.folds


def _set_field(board: Scoreboard, field: Sequence[int], unscored: Sequence[int]) -> None:
    board.field = field
    board.pruned = board.count - len(field) - len(unscored)


def _field_size(board: Scoreboard, workers: int) -> int:
    return max(MIN_FIELD, round(FIELD_FACTOR * math.sqrt(board.count)), workers // board.folds)


def _fold_order(board: Scoreboard) -> list[int]:
    """The fold that chose the field flatters it, so that one comes last."""
    return sorted(range(board.folds), key=lambda fold: fold == board.first_fold)


def _has_failed_on(board: Scoreboard, number: int, folds: Sequence[int]) -> bool:
    return any(math.isnan(board.scores[number][fold]) for fold in folds)


def _table(board: Scoreboard, field: Sequence[int], folds: Sequence[int]) -> np.ndarray:
    return np.array([[board.scores[number][fold] for fold in folds] for number in field])


def _challengers(
    board: Scoreboard,
    field: Sequence[int],
    waiting: Sequence[int],
    folds: Sequence[int],
    first_scores: Mapping[int, float],
) -> list[int]:
    """Return those whose first scores were close, given how far off the field's have proved."""
    field = [number for number in field if not _has_failed_on(board, number, folds)]
    if len(field) < 2:
        return list(waiting)
    means = _table(board, field, folds).mean(axis=1)
    errors = means - [first_scores[number] for number in field]
    needed = means.max() - errors.mean() - JOINS_WITHIN * errors.std(ddof=1)
    return [number for number in waiting if first_scores[number] > needed]


def _survivors(
    board: Scoreboard,
    field: Sequence[int],
    folds: Sequence[int],
    first_scores: Mapping[int, float],
    room: int,
) -> list[int]:
    """Keep those that the folds still to come could make the leader, and at least `room`."""
    if len(field) < 2:
        return list(field)
    scores = _table(board, field, folds)
    if not board.screens:
        scores = np.column_stack([scores, [first_scores[number] for number in field]])
    means, (count, seen) = scores.mean(axis=1), scores.shape
    # What is left when each candidate's level and each fold's difficulty are taken out.
    residuals = scores - means[:, None] - scores.mean(axis=0) + scores.mean()
    variance = (residuals**2).sum() / ((count - 1) * (seen - 1))
    error = math.sqrt(2 * variance * (1 / seen - 1 / board.folds))
    close = int((means >= means.max() - STAYS_WITHIN * error).sum())
    staying = max(room, min(close, math.ceil(MAX_SHARE_STAYING * count)))
    return [field[place] for place in np.argsort(-means, kind="stable")[:staying]]


def likely_next(board: Scoreboard) -> Iterator[tuple[int, int]]:
    """Guess which candidates and folds the race will want next, the likeliest first."""
    screened = {n: score for n, score in board.screen_scores.items() if not math.isnan(score)}

    def standing(number: int) -> tuple[float, float]:
        return board.mean(number), screened.get(number, -math.inf)

    ranked_so_far = screened or [number for number, scores in board.scores.items() if scores]
    field = [number for number in board.field or ranked_so_far if not board.has_failed(number)]
    field.sort(key=standing, reverse=True)
    if not board.field:
        field = field[: _field_size(board, workers=1)]
    missing = [(number, fold) for number in field for fold in _fold_order(board)]
    if not board.field:  # All of a new field get their first folds.
        missing.sort(key=lambda fit: _fold_order(board).index(fit[1]))
    return (fit for fit in missing if fit[1] not in board.scores[fit[0]])
