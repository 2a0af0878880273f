"""What the strategies of the boosting libraries have in common.

A strategy holds what a search knows of one library: how one fit can answer for several candidates
(combinations of parameters). `settings` are a candidate's parameters that are not None.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.class_weight import compute_sample_weight

from throughput.search.training.sharing import Settings, SharingStrategy
from throughput.search.training.sharing.steps import FitRows

# Reasons why a model can't be stopped early, for `stopping_refusal`.
DROPS_TREES = "each round of dart changes the trees before it"
CONTINUES = "it goes on from another model"
STOPS_ITSELF = "one of its callbacks stops it too"
NO_METRIC = "its objective is a function, and it has no metric to go with that"


class BoostingStrategy(SharingStrategy):
    """A strategy for a boosting library, with what screens and early stopping need to know of it.

    A screen is a cheap version of a candidate, with fewer rounds, by which pruning first ranks it.
    """

    # The parameter that counts the rounds.
    rounds_param: ClassVar[str] = "n_estimators"
    # The values that the library uses when the rounds or `learning_rate` are None, by parameter.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether fewer rounds at a higher `learning_rate` give much the same model."""
        return True

    def rounds_params(self, model: Any) -> list[str]:
        """Return the name of the parameter for the rounds, and any aliases that the model sets."""
        return [self.rounds_param]

    def params_of_shorter(self, model: Any, rounds: int, y: Any) -> dict[str, Any]:
        """Return the parameters that make a model train only its first `rounds` on target `y`."""
        return dict.fromkeys(self.rounds_params(model), rounds)

    def raises_own_rate(self, settings: Settings) -> bool:
        """Whether the library picks a higher rate by itself when it is given fewer rounds."""
        return False

    @abstractmethod
    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return the parameters that turn off a model's own early stopping, if that is on."""

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why a model can't be stopped early, or None if it can.

        It can if stopping it at round n gives the very model that training it for n rounds would.
        """
        return None

    @abstractmethod
    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Fit a model with early stopping, and return the number of rounds that it predicts with.

        It trains on the `kept` rows, until `patience` rounds have not lowered the loss of the
        `held_out` rows. Those count in the loss with all the weights that they would have in
        training.
        """


def row_weights(rows: FitRows) -> np.ndarray:
    """Return a new array of the rows' `sample_weight`, or of ones if they have none."""
    ones = np.ones(len(rows.y))
    weights = rows.params.get("sample_weight")
    return ones if weights is None else ones * np.asarray(weights, float)


def class_weights(class_weight: Any, trained_labels: Any, labels: Any) -> np.ndarray:
    """Return the weight of each of the `labels` in a model that is trained on `trained_labels`.

    `class_weight` is as in scikit-learn, where "balanced" depends on the training rows' classes.
    """
    classes, first_rows = np.unique(np.ravel(trained_labels), return_index=True)
    weight_by_class = compute_sample_weight(class_weight, np.ravel(trained_labels))[first_rows]
    class_numbers = np.searchsorted(classes, np.ravel(labels))
    return np.asarray(weight_by_class[class_numbers])
