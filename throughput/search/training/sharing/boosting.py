"""What the strategies of the boosting libraries have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.search.training.sharing import Settings, SharingStrategy
from throughput.search.training.sklearn_internals import count_rows, params_of_rows

# Of a fit's training rows, for early stopping.
HELD_OUT_SHARE = 0.15


class Rows(NamedTuple):
    """Some of a fit's rows, and the parameters of `fit` for them."""

    X: Any
    y: Any
    params: dict[str, Any]


class BoostingStrategy(SharingStrategy):
    """What pruning and early stopping need to know of a library that boosts."""

    # The parameter that counts the rounds, and any others that would overrule it.
    rounds_params: ClassVar[tuple[str, ...]] = ("n_estimators",)
    # What the library takes for rounds and a rate that are None.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The parameters that make it stop early by itself, with the values that turn that off.
    own_stopping: ClassVar[Mapping[str, Any]] = {}

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether fewer rounds at a higher `learning_rate` give much the same model."""
        return True

    @abstractmethod
    def fit_until_no_gain(self, model: Any, rows: Rows, patience: int) -> int:
        """Fit with early stopping on a share of the rows, and return the rounds that it keeps."""


def hold_out(model: Any, rows: Rows) -> tuple[Rows, Rows]:
    """Split the rows. Each class's share is rounded down, so that training has every class."""
    has_classes = is_classifier(model) and np.ndim(rows.y) == 1
    classes = np.asarray(rows.y) if has_classes else np.zeros(count_rows(rows.X))
    is_held_out, random = np.zeros(len(classes), bool), np.random.default_rng(0)
    for label in np.unique(classes):
        own = np.flatnonzero(classes == label)
        is_held_out[random.choice(own, int(HELD_OUT_SHARE * len(own)), replace=False)] = True
    if not is_held_out.any():
        raise ValueError(f"{len(classes)} rows are too few to hold some out for early stopping")

    def part(numbers: np.ndarray) -> Rows:
        X, y = (_safe_indexing(data, numbers) for data in (rows.X, rows.y))
        return Rows(X, y, params_of_rows(rows.X, rows.params, numbers))

    return part(np.flatnonzero(~is_held_out)), part(np.flatnonzero(is_held_out))
