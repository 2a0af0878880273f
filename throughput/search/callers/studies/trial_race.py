"""Races one Optuna trial against the others of its study.

To race is to compare the trial's scores with theirs as its folds end, and to prune it once it is
losing. A screen is a quick version of the trial's model, which is scored before any real fold.

All that a race knows of the others is in the study's storage, so it holds across processes and
resumes.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import optuna
from optuna.study import StudyDirection
from optuna.trial import FixedTrial, FrozenTrial, TrialState

from throughput.errors import InputError
from throughput.search.callers.studies import losing
from throughput.search.callers.studies.losing import Standing
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.training.sharing import open_model

# The user attribute that holds each trial's `StoredScores`.
ATTRIBUTE = "throughput"
# An objective may round the mean by this share of it.
_ROUNDING = 1e-3


class StoredScores(NamedTuple):
    """What a trial stores in its study for later trials to race against.

    `model` is the class name of its final estimator. `screen` is the score of its quick first fit,
    and `scores` has that of each fold. A score that the trial lacks is None.
    """

    model: str
    screen: float | None
    scores: list[float | None]

    def standing(self, sign: int) -> Standing:
        """Return the scores that the trial has, times the `sign` that makes higher ones better."""
        scores = {fold: sign * score for fold, score in enumerate(self.scores) if score is not None}
        screen = None if self.screen is None else sign * self.screen
        return Standing(scores, screen)


def race_for(trial: Any, estimator: Any) -> "TrialRace | None":
    """Return the race of an Optuna trial that cross-validates `estimator`.

    Return None for a fixed or a finished trial, which has no study to race in.
    """
    if isinstance(trial, FixedTrial | FrozenTrial):
        return None
    if not isinstance(trial, optuna.Trial):
        raise InputError(f"trial: give the objective's own trial, and not a {type(trial).__name__}")

    # The estimator inside any Pipeline and `TransformedTargetRegressor`.
    final_step = open_model(estimator).final
    return TrialRace(trial, type(final_step).__name__)


class TrialRace:
    """Compares a trial's folds with those of earlier trials as they end, and prunes it if it loses.

    `model` is the class name of the trial's final estimator. The methods take a scoreboard whose
    only candidate, number 0, is the trial's model. The board has that one's scores by fold.
    """

    def __init__(self, trial: Any, model: str) -> None:
        self._trial = trial
        self._model = model
        self._study = trial.study
        directions = self._study.directions
        if len(directions) > 1:
            raise InputError("trial: Optuna can't prune a study with several objectives")
        self._direction = 1 if directions[0] == StudyDirection.MAXIMIZE else -1
        # What the objective would probably have returned, once the trial has lost.
        self._likely_value: float | None = None

    def goes_on(self, board: Scoreboard) -> bool:
        """Whether the trial should train more folds, given its scores so far.

        A trial with a failed fit goes on, so that scikit-learn reports that as it would.
        """
        current = self._scores_to_store(board)
        has_scores = current.screen is not None or board.scores[0]
        if not has_scores or board.has_failed(0):
            return True

        earlier = self._earlier_trials(board.folds)
        finished = [(trial, stored) for trial, stored in earlier if _is_finished(trial, stored)]
        if not finished:
            return True

        # With this sign, a higher score is better.
        sign = self._direction * _sign_of_objective(finished)
        others = [stored.standing(sign) for _, stored in earlier]
        with_every_fold = (other for other in others if len(other.scores) == board.folds)
        leader = max(with_every_fold, key=lambda other: fmean(other.scores.values()))

        standing = current.standing(sign)
        if standing.scores:
            if losing.folds_are_losing(standing, leader, others):
                self._likely_value = self._direction * losing.estimate(standing, leader)
        elif standing.screen is not None:
            of_same_model = [
                stored.standing(sign) for _, stored in earlier if stored.model == self._model
            ]
            if losing.screen_is_losing(standing.screen, leader, of_same_model):
                self._likely_value = self._direction * standing.screen
        return self._likely_value is None

    def finish(self, board: Scoreboard) -> None:
        """Store the trial's scores in its study, and raise `TrialPruned` if it has lost.

        A trial that lost reports its likely value, since TPE ranks pruned trials by their last step
        and then by the value that they reported there.
        """
        self._trial.set_user_attr(ATTRIBUTE, self._scores_to_store(board)._asdict())
        if self._likely_value is None:
            return

        folds_done = len(board.scores[0])
        self._trial.report(self._likely_value, step=folds_done)
        trained = f"{folds_done} of {board.folds} folds" if folds_done else "its screen"
        raise optuna.TrialPruned(f"It was losing after {trained}.")

    def _scores_to_store(self, board: Scoreboard) -> StoredScores:
        """Return this trial's scores so far, in the form in which the study stores them."""
        scores = [_finite_or_none(board.scores[0].get(fold)) for fold in range(board.folds)]
        screen = _finite_or_none(board.screen_scores.get(0))
        return StoredScores(self._model, screen, scores)

    def _earlier_trials(self, folds: int) -> list[tuple[FrozenTrial, StoredScores]]:
        """Return each complete or pruned trial that raced on this many folds, with its scores."""
        states = (TrialState.COMPLETE, TrialState.PRUNED)
        earlier = []
        for trial in self._study.get_trials(deepcopy=False, states=states):
            if ATTRIBUTE not in trial.user_attrs:
                continue
            stored = StoredScores(**trial.user_attrs[ATTRIBUTE])
            if len(stored.scores) == folds:
                earlier.append((trial, stored))
        return earlier


def _is_finished(trial: FrozenTrial, stored: StoredScores) -> bool:
    """Whether a trial completed with a score on every fold."""
    return trial.state == TrialState.COMPLETE and None not in stored.scores


def _sign_of_objective(finished: Sequence[tuple[FrozenTrial, StoredScores]]) -> int:
    """Return 1 if the objective returns the mean of the folds' scores, or -1 if its negative.

    The `finished` trials show which. Raise if their values fit neither, and return 1 if both.
    """
    possible_signs = {1, -1}
    for trial, stored in finished:
        mean = fmean(stored.standing(1).scores.values())
        value = trial.values[0]
        possible_signs = {
            sign for sign in possible_signs if math.isclose(value, sign * mean, rel_tol=_ROUNDING)
        }
        if not possible_signs:
            raise InputError(
                f"trial: the objective must return the mean of the scores or its negative, but "
                f"trial {trial.number} returned {value:.6g} for a mean of {mean:.6g}. To transform "
                'the scores, use a scorer that does it, such as "neg_root_mean_squared_error".'
            )
    return max(possible_signs)


def _finite_or_none(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None
