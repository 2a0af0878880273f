"""Pruning: ranks all candidates cheaply, and races the leaders over the real folds.

The first ranking is by screens, which are cheap stand-ins for the candidates, or else by one fold.
The field is the candidates that are still in the race. Each decision waits for all the results of
its stage, so no decision depends on timing. Candidates go by their numbers. The board has their
scores, which are NaN for a failed fit, and plans tasks for the fits that have none yet.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitTask

Stages = Iterator[list[FitTask]]

# Of n candidates, this many times √n begin the race, but no fewer than `MIN_FIELD`.
FIELD_FACTOR = 0.75
MIN_FIELD = 3
# The field has at least this many folds before any of it is dropped.
FIRST_FOLDS = 2
# A candidate stays while it is within this many standard errors of the leader.
STAYS_WITHIN = 1.0
# So that a field of equals does not take all the folds, at most this share stays after each.
MAX_SHARE_STAYING = 0.6
# One that was left out joins if this many of the screens' deviations would make it the leader.
JOINS_WITHIN = 2.0


def race(board: Scoreboard, workers: int) -> Stages:
    """Yield the tasks of each stage of a race. Their results must be on the board to go on.

    With `workers` that would otherwise be idle, the field is wider and a stage has more folds.
    """
    everyone = range(board.count)
    field_size = _field_size(board, workers)
    if board.count <= field_size:
        board.field = everyone
        yield board.tasks(everyone, range(board.folds))
        return

    if board.screens:
        yield board.screen_tasks()
        first_scores = dict(board.screen_scores)
    else:
        yield board.tasks(everyone, [board.first_fold])
        first_scores = {number: board.scores[number][board.first_fold] for number in everyone}

    yield from _race_leaders(board, workers, field_size, first_scores)


def _race_leaders(
    board: Scoreboard, workers: int, field_size: int, first_scores: Mapping[int, float]
) -> Stages:
    """Yield stages that give the best by `first_scores` ever more folds, and drop the losers."""
    everyone = range(board.count)
    all_folds = range(board.folds)
    fold_order = _fold_order(board)

    # A candidate with no score gets all of its folds. Only real fits can tell why it has none, and
    # its row of the results must say what they say.
    unscored = [number for number in everyone if math.isnan(first_scores[number])]
    scored = set(everyone) - set(unscored)
    ranked = sorted(scored, key=lambda number: (-first_scores[number], number))
    field = ranked[:field_size]
    waiting = ranked[field_size:]

    folds_raced = 0
    while folds_raced < board.folds:
        is_new_field = folds_raced == 0
        min_new_folds = FIRST_FOLDS if is_new_field else 1
        new_folds = max(min_new_folds, workers // max(1, len(field)))
        folds_raced = min(board.folds, folds_raced + new_folds)
        folds = fold_order[:folds_raced]
        _set_field(board, field, unscored)
        yield board.tasks(field, folds) + board.tasks(unscored, all_folds)

        if is_new_field:
            challengers = _challengers(board, field, waiting[:field_size], folds, first_scores)
            if challengers:
                field = field + challengers
                _set_field(board, field, unscored)
                yield board.tasks(challengers, folds)

        unscored += [number for number in field if _has_failed_on(board, number, folds)]
        field = [number for number in field if number not in unscored]
        if not field and waiting:  # Every leader has failed, so the next have their turn.
            waiting = [number for number in waiting if number not in unscored]
            field = waiting[:field_size]
            waiting = waiting[field_size:]
            folds_raced = 0
        elif folds_raced < board.folds:
            # The workers can train all the remaining folds of this many at once.
            min_survivors = workers // (board.folds - folds_raced)
            field = _survivors(board, field, folds, first_scores, min_survivors)

    _set_field(board, field, unscored)
    # Nothing more is pruned. Only the folds of the unscored candidates may be left.
    board.field = ()
    board.is_decided = True
    yield board.tasks(unscored, all_folds)


def fits_left(board: Scoreboard) -> int:
    """Estimate the fits and screens that a race has left, if it prunes no more of its field."""
    if board.field or board.is_decided:
        return sum(board.folds - len(board.scores[number]) for number in board.field)

    # The first ranking is still being made, by screens or else by one fold.
    if board.screen_scores:
        ranked = len(board.screen_scores)
    else:
        ranked = sum(1 for scores in board.scores.values() if scores)
    unranked = board.count - ranked
    return unranked + _field_size(board, workers=1) * board.folds


def _set_field(board: Scoreboard, field: Sequence[int], unscored: Sequence[int]) -> None:
    """Note on the board who is still racing. The rest count as pruned, except the `unscored`."""
    board.field = field
    board.pruned = board.count - len(field) - len(unscored)


def _field_size(board: Scoreboard, workers: int) -> int:
    """Return how many candidates begin the race: more, if `workers` can train all their folds."""
    return max(MIN_FIELD, round(FIELD_FACTOR * math.sqrt(board.count)), workers // board.folds)


def _fold_order(board: Scoreboard) -> list[int]:
    """Return the folds in racing order. The one that chose the field flatters it, so is last."""
    return sorted(range(board.folds), key=lambda fold: fold == board.first_fold)


def _has_failed_on(board: Scoreboard, number: int, folds: Sequence[int]) -> bool:
    return any(math.isnan(board.scores[number][fold]) for fold in folds)


def _score_table(board: Scoreboard, field: Sequence[int], folds: Sequence[int]) -> np.ndarray:
    """Return the scores with a row for each candidate of `field`, and a column for each fold."""
    return np.array([[board.scores[number][fold] for fold in folds] for number in field])


def _challengers(
    board: Scoreboard,
    field: Sequence[int],
    waiting: Sequence[int],
    folds: Sequence[int],
    first_scores: Mapping[int, float],
) -> list[int]:
    """Return the `waiting` candidates that might lead, and so should join the field.

    The field's scores on `folds` show how far off `first_scores` can be. If too few of the field
    have scores to show that, all of `waiting` join.
    """
    field = [number for number in field if not _has_failed_on(board, number, folds)]
    if len(field) < 2:
        return list(waiting)

    means = _score_table(board, field, folds).mean(axis=1)
    errors = means - [first_scores[number] for number in field]
    score_to_join = means.max() - errors.mean() - JOINS_WITHIN * errors.std(ddof=1)
    return [number for number in waiting if first_scores[number] > score_to_join]


def _survivors(
    board: Scoreboard,
    field: Sequence[int],
    folds: Sequence[int],
    first_scores: Mapping[int, float],
    min_survivors: int,
) -> list[int]:
    """Return the candidates of `field` that the folds still to come could make the leader.

    They are judged on `folds`, and the best is first. At least `min_survivors` stay.
    """
    if len(field) < 2:
        return list(field)

    scores = _score_table(board, field, folds)
    if not board.screens:  # The first scores are then those of a real fold.
        scores = np.column_stack([scores, [first_scores[number] for number in field]])
    means = scores.mean(axis=1)
    candidate_count, folds_seen = scores.shape

    # The noise is what is left when each candidate's level and each fold's difficulty are removed.
    residuals = scores - means[:, None] - scores.mean(axis=0) + scores.mean()
    variance = (residuals**2).sum() / ((candidate_count - 1) * (folds_seen - 1))
    # Of the gap between two candidates so far, as an estimate of their gap over all the folds.
    standard_error = math.sqrt(2 * variance * (1 / folds_seen - 1 / board.folds))

    close_count = int((means >= means.max() - STAYS_WITHIN * standard_error).sum())
    max_survivors = math.ceil(MAX_SHARE_STAYING * candidate_count)
    survivor_count = max(min_survivors, min(close_count, max_survivors))
    best_first = np.argsort(-means, kind="stable")
    return [field[place] for place in best_first[:survivor_count]]


def likely_next(board: Scoreboard) -> Iterator[tuple[int, int]]:
    """Guess which (candidate, fold) pairs the race will want next, the likeliest first."""
    screen_scores = {
        number: score for number, score in board.screen_scores.items() if not math.isnan(score)
    }

    def standing(number: int) -> tuple[float, float]:
        return board.mean(number), screen_scores.get(number, -math.inf)

    if board.field:
        contenders = board.field
    elif screen_scores:
        contenders = list(screen_scores)
    else:
        contenders = [number for number, scores in board.scores.items() if scores]
    field = [number for number in contenders if not board.has_failed(number)]
    field.sort(key=standing, reverse=True)

    fold_order = _fold_order(board)
    if board.field:
        fits = [(number, fold) for number in field for fold in fold_order]
    else:
        # The field has yet to be chosen, and all of a new field get their first folds.
        field = field[: _field_size(board, workers=1)]
        fits = [(number, fold) for fold in fold_order for number in field]
    return ((number, fold) for number, fold in fits if fold not in board.scores[number])
