"""What the strategies of the boosting libraries have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.class_weight import compute_sample_weight

from throughput.search.training.sharing import Settings, SharingStrategy
from throughput.search.training.sharing.steps import Rows

# Why a model can't be stopped early.
DROPS_TREES = "each round of dart changes the trees before it"
CONTINUES = "it goes on from another model"
STOPS_ITSELF = "one of its callbacks stops it too"
NO_METRIC = "its objective is a function, and it has no metric to go with that"


class BoostingStrategy(SharingStrategy):
    """What pruning and early stopping need to know of a library that boosts."""

    # The parameter that counts the rounds.
    rounds_param: ClassVar[str] = "n_estimators"
    # What the library takes for rounds and a rate that are None.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether fewer rounds at a higher `learning_rate` give much the same model."""
        return True

    def rounds_params(self, model: Any) -> list[str]:
        """Name the parameter that counts the rounds, and any of the model's that overrule it."""
        return [self.rounds_param]

    def params_of_shorter(self, model: Any, rounds: int, y: Any) -> dict[str, Any]:
        """Return the parameters with which a model of the target `y` is only its first rounds."""
        return dict.fromkeys(self.rounds_params(model), rounds)

    def raises_own_rate(self, settings: Settings) -> bool:
        """Whether the library picks a higher rate by itself when it is given fewer rounds."""
        return False

    @abstractmethod
    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return the parameters that keep a model from stopping by itself, if it would."""

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Say why a model that is stopped at a round would not be the model of so many rounds."""
        return None

    @abstractmethod
    def fit_until_no_gain(self, model: Any, kept: Rows, held_out: Rows, patience: int) -> int:
        """Fit on the kept rows with early stopping, and return the rounds that it predicts with.

        The held-out rows count in the loss with all the weights that they would have in training.
        """


def row_weights(rows: Rows) -> np.ndarray:
    weights = rows.params.get("sample_weight")
    return np.ones(len(rows.y)) * (1 if weights is None else np.asarray(weights, float))


def class_weights(class_weight: Any, trained_labels: Any, labels: Any) -> np.ndarray:
    """Return the weight that each of some labels has among those that a model is trained on."""
    classes, first_rows = np.unique(np.ravel(trained_labels), return_index=True)
    weights = compute_sample_weight(class_weight, np.ravel(trained_labels))[first_rows]
    return np.asarray(weights[np.searchsorted(classes, np.ravel(labels))])
