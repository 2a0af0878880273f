"""scikit-learn's boosting: a model of n rounds is the first n stages of a longer one.

That holds with early stopping too, since it decides from the rounds so far on a seeded split.

So a strategy here scores several of a search's candidates from one fit. `settings` are a
candidate's parameters that are not None. A strategy also stops a fit early for the search: it
trains on the `kept` rows, until `patience` rounds have not lowered the loss of the `held_out` ones.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import has_fit_parameter

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys
from throughput.search.training.sharing.boosting import BoostingStrategy, class_weights, row_weights
from throughput.search.training.sharing.steps import FitRows, FoldData, Part
from throughput.search.training.sklearn_internals import boosting_loss

GRADIENT_BOOSTING = ("GradientBoostingClassifier", "GradientBoostingRegressor")
HISTOGRAM_BOOSTING = ("HistGradientBoostingClassifier", "HistGradientBoostingRegressor")
# The allow-lists. These do not change what the first n of more rounds are.
_COMMON_PARAMS = {
    *("loss", "learning_rate", "max_depth", "max_leaf_nodes", "max_features", "min_samples_leaf"),
    *("n_iter_no_change", "validation_fraction", "tol", "random_state", "warm_start"),
}
GRADIENT_PARAMS = _COMMON_PARAMS | {
    *("subsample", "criterion", "alpha", "ccp_alpha"),
    *("min_samples_split", "min_weight_fraction_leaf", "min_impurity_decrease"),
}
HISTOGRAM_PARAMS = _COMMON_PARAMS | {
    *("l2_regularization", "max_bins", "quantile", "class_weight", "early_stopping", "scoring"),
    *("categorical_features", "monotonic_cst", "interaction_cst"),
}


class GradientBoostingStrategy(BoostingStrategy):
    """Trains one `GradientBoosting…` model for the candidates that differ only in rounds."""

    name = "gradient boosting"
    module = "sklearn.ensemble"
    classes = GRADIENT_BOOSTING
    saves = "the first rounds of a longer model"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be taken from a longer model, or None if it can."""
        return sharing.usual_refusal(
            settings, GRADIENT_PARAMS, count="n_estimators", off=["verbose"]
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Give one fit key, and so one fit, to candidates that differ only in rounds."""
        return SharingKeys(fit=sharing.key_without(settings, {"n_estimators"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train the longest candidate until the timeout, and yield those that ended in time."""
        candidates = group.in_order_of("n_estimators")
        data = group.data
        start = perf_counter()
        _, longest = candidates[-1]
        rounds_in_time = longest.n_estimators

        def is_late(stage: int, *_: Any) -> bool:
            """scikit-learn calls this after each stage, counted from 0, and stops if it is true."""
            nonlocal rounds_in_time
            if not group.may_go_on(perf_counter() - start):
                rounds_in_time = stage
            return bool(rounds_in_time == stage)

        longest.fit(data.X, data.y, data.weights, monitor=is_late)
        rounds = {
            number: model.n_estimators
            for number, model in candidates
            if model.n_estimators <= rounds_in_time
        }
        return _first_stages(longest, longest.n_estimators_, rounds, data, perf_counter() - start)

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return the parameters that turn off the model's own early stopping, if that is on."""
        return {"n_iter_no_change": None} if model.n_iter_no_change else {}

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why the search can't stop this model early, or None if it can."""
        return "its monitor may stop it too" if fit_params.get("monitor") else None

    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Stop the fit from a monitor that follows the rule of the model's `n_iter_no_change`.

        That parameter itself can only hold out random rows.
        """
        y = np.ravel(held_out.y)
        if is_classifier(model):
            y = np.searchsorted(np.unique(kept.y), y)
        staged = model.staged_decision_function if is_classifier(model) else model.staged_predict
        # This is a generator, which reads each stage of the model only when that is asked for.
        predictions = staged(held_out.X)
        weights = row_weights(held_out)
        recent_losses = deque([np.inf] * patience, maxlen=patience)

        def has_not_gained(*_: Any) -> bool:
            loss = boosting_loss(model, y, next(predictions), weights)
            has_gained = loss + model.tol < max(recent_losses)
            recent_losses.append(loss)
            return not has_gained

        fit_params = kept.params | {"monitor": has_not_gained}
        model.fit(kept.X, kept.y, **fit_params)
        return int(model.n_estimators_)


class HistogramBoostingStrategy(BoostingStrategy):
    """Trains one `HistGradientBoosting…` model for the candidates that differ only in rounds."""

    name = "histogram boosting"
    module = "sklearn.ensemble"
    classes = HISTOGRAM_BOOSTING
    saves = GradientBoostingStrategy.saves
    can_stop = False
    scales_with_threads = True
    rounds_param = "max_iter"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be taken from a longer model, or None if it can."""
        return sharing.usual_refusal(settings, HISTOGRAM_PARAMS, count="max_iter", off=["verbose"])

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Give one fit key, and so one fit, to candidates that differ only in rounds."""
        return SharingKeys(fit=sharing.key_without(settings, {"max_iter"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train the longest candidate, and yield each as the first stages of that one."""
        candidates = group.in_order_of("max_iter")
        data = group.data
        start = perf_counter()

        _, longest = candidates[-1]
        longest.fit(data.X, data.y, data.weights)
        rounds = {number: model.max_iter for number, model in candidates}
        return _first_stages(longest, longest.n_iter_, rounds, data, perf_counter() - start)

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return the parameters that turn off the model's own early stopping, if that is on."""
        return {"early_stopping": False} if model.early_stopping else {}

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why the search can't stop this model early, or None if it can."""
        if not has_fit_parameter(model, "X_val"):
            return "before scikit-learn 1.7 it can only hold out random rows"
        return "it is given an X_val of its own" if "X_val" in fit_params else None

    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Use the model's own early stopping, with the held-out rows as its `X_val`."""
        weights = row_weights(held_out)
        if is_classifier(model):
            # Its `class_weight` is by the classes' numbers, and not by their labels.
            classes, kept_numbers = np.unique(kept.y, return_inverse=True)
            held_out_numbers = np.searchsorted(classes, np.ravel(held_out.y))
            weights *= class_weights(model.class_weight, kept_numbers, held_out_numbers)

        model.set_params(early_stopping=True, n_iter_no_change=patience)
        validation = {"X_val": held_out.X, "y_val": held_out.y, "sample_weight_val": weights}
        model.fit(kept.X, kept.y, **kept.params, **validation)
        return int(model.n_iter_)


def _first_stages(
    model: Any, trained_rounds: int, rounds: Mapping[int, int], data: FoldData, seconds: float
) -> Iterator[SharedFit]:
    """Yield each candidate as the first stages of a fitted model, with its share of `seconds`.

    `rounds` has each candidate's rounds by its number, the fewest first.
    """
    stages = _Stages(model, data)
    for number, asked_rounds in rounds.items():
        used_rounds = min(asked_rounds, trained_rounds)  # The model may have stopped early.
        predict = partial(stages.predict, used_rounds)
        fit_seconds = seconds * used_rounds / trained_rounds
        yield SharedFit(number, predict, fit_seconds, stages.seconds, model)


class _Stages:
    """A fitted model's predictions after ever more rounds, to which each round is added once.

    `seconds` is the time that predicting the test rows has taken so far.
    """

    def __init__(self, model: Any, data: FoldData) -> None:
        self._model = model
        self._data = data
        self.seconds = 0.0
        # For each method and part: its staged predictions, the latest of them, and their rounds.
        self._staged: dict[tuple[str, Part], tuple[Iterator[Any], Any, int]] = {}

    def predict(self, rounds: int, method: str, part: Part) -> Any:
        """Return what `method` gives for a part after so many rounds, which must never go down."""
        if method == "predict_log_proba":
            return np.log(self.predict(rounds, "predict_proba", part))
        if (method, part) not in self._staged:
            staged = getattr(self._model, f"staged_{method}")(self._data.features(part))
            self._staged[method, part] = staged, None, 0

        staged, latest, reached_rounds = self._staged[method, part]
        start = perf_counter()
        if rounds > reached_rounds:
            skipped_stages = rounds - reached_rounds - 1
            stage = next(islice(staged, skipped_stages, None))
            latest = np.atleast_1d(stage)  # The class of a single row comes as a scalar.
            self._staged[method, part] = staged, latest, rounds
        if part == "test":
            self.seconds += perf_counter() - start

        # A staged decision keeps a single column, and is overwritten by the next stage.
        return latest.flatten() if latest.shape[1:] == (1,) else latest.copy()


STRATEGIES = [GradientBoostingStrategy, HistogramBoostingStrategy]
