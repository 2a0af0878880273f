"""Races one Optuna trial against the others of its study.

All that it knows of those is in the study's storage, so it holds across processes and resumes.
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
from throughput.search.training.sharing import opened

# The user attribute in which each trial's `Noted` is stored.
ATTRIBUTE = "throughput"
# An objective may round the mean by this share of it.
_ROUNDING = 1e-3


class Noted(NamedTuple):
    """The class of a trial's final estimator, and its scores. One that it lacks is None."""

    model: str
    screen: float | None
    scores: list[float | None]

    def standing(self, sign: int) -> Standing:
        scores = {fold: sign * own for fold, own in enumerate(self.scores) if own is not None}
        return Standing(scores, None if self.screen is None else sign * self.screen)


def race_for(trial: Any, estimator: Any) -> "TrialRace | None":
    """A finished trial, which is given to the objective again, has nothing to race against."""
    if isinstance(trial, FixedTrial | FrozenTrial):
        return None
    if not isinstance(trial, optuna.Trial):
        raise InputError(f"trial: give the objective's own trial, and not a {type(trial).__name__}")
    return TrialRace(trial, type(opened(estimator).final).__name__)


class TrialRace:
    """The board's only candidate is the trial's model."""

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
        """A trial with a failed fit goes on, so that scikit-learn reports that as it would."""
        noted = self._noted(board)
        has_scores = noted.screen is not None or board.scores[0]
        if not has_scores or board.has_failed(0):
            return True
        earlier = self._earlier_trials(board.folds)
        finished = [(trial, own) for trial, own in earlier if _is_finished(trial, own)]
        if not finished:
            return True
        sign = self._direction * _sign_of_objective(finished)
        others = [own.standing(sign) for _, own in earlier]
        whole = (other for other in others if len(other.scores) == board.folds)
        leader = max(whole, key=lambda other: fmean(other.scores.values()))

        standing = noted.standing(sign)
        if standing.scores:
            if losing.folds_are_losing(standing, leader, others):
                self._likely_value = self._direction * losing.estimate(standing, leader)
        elif standing.screen is not None:
            alike = [own.standing(sign) for _, own in earlier if own.model == self._model]
            if losing.screen_is_losing(standing.screen, leader, alike):
                self._likely_value = self._direction * standing.screen
        return self._likely_value is None

    def finish(self, board: Scoreboard) -> None:
        """Store the trial's scores, and prune it if it has lost.

        TPE ranks pruned trials by their last step, and then by the value that they reported there.
        """
        self._trial.set_user_attr(ATTRIBUTE, self._noted(board)._asdict())
        if self._likely_value is not None:
            folds = len(board.scores[0])
            self._trial.report(self._likely_value, step=folds)
            after = f"{folds} of {board.folds} folds" if folds else "its screen"
            raise optuna.TrialPruned(f"It was losing after {after}.")

    def _noted(self, board: Scoreboard) -> Noted:
        scores = [_finite(board.scores[0].get(fold)) for fold in range(board.folds)]
        return Noted(self._model, _finite(board.screen_scores.get(0)), scores)

    def _earlier_trials(self, folds: int) -> list[tuple[FrozenTrial, Noted]]:
        states = TrialState.COMPLETE, TrialState.PRUNED
        trials = self._study.get_trials(deepcopy=False, states=states)
        noted = (
            (trial, Noted(**trial.user_attrs[ATTRIBUTE]))
            for trial in trials
            if ATTRIBUTE in trial.user_attrs
        )
        return [(trial, own) for trial, own in noted if len(own.scores) == folds]


def _is_finished(trial: FrozenTrial, noted: Noted) -> bool:
    return trial.state == TrialState.COMPLETE and None not in noted.scores


def _sign_of_objective(finished: Sequence[tuple[FrozenTrial, Noted]]) -> int:
    """Return 1 if the objective returns the scores' mean, or -1 if the negative of that."""
    signs = {1, -1}
    for trial, noted in finished:
        mean = fmean(noted.standing(1).scores.values())
        value = trial.values[0]
        signs = {sign for sign in signs if math.isclose(value, sign * mean, rel_tol=_ROUNDING)}
        if not signs:
            raise InputError(
                f"trial: the objective must return the mean of the scores or its negative, but "
                f"trial {trial.number} returned {value:.6g} for a mean of {mean:.6g}"
            )
    return max(signs)


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None
