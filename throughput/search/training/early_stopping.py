"""Stops a boosted fit when a part of its own training rows no longer gains from more rounds."""

from collections.abc import Callable
from typing import Any, Self

from sklearn.base import BaseEstimator, clone
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.boosting import Rows
from throughput.search.training.sharing.planner import boosting_of

NO_BOOSTING = (
    "early_stopping_rounds: this is for boosted models, alone or as the last step of a plain "
    "Pipeline; remove it"
)


def stopping_early(model: Any, patience: int) -> Any:
    """Have a candidate's final estimator stop early, if it is boosted."""
    prefix, final = split_off_final(model)
    if not boosting_of(final):
        return model
    stopped = EarlyStopped(final, patience)
    return model.set_params(**{prefix.removesuffix("__"): stopped}) if prefix else stopped


def rounds_of(fitted: Any) -> int | None:
    """Return the rounds at which a model stopped, whatever it is wrapped in."""
    final = split_off_final(fitted)[1]
    if isinstance(final, EarlyStopped):
        return getattr(final, "rounds_", None)
    return rounds_of(final.estimator_) if "estimator_" in vars(final) else None


def params_for_rounds(model: Any, rounds: int) -> dict[str, Any]:
    """Return what makes a candidate train just so many rounds, as its refit does."""
    prefix, final = split_off_final(model)
    own, boosting = final.get_params(), boosting_of(final)
    assert boosting
    params = {name: rounds for name in boosting.rounds_params if name in own}
    params |= {name: off for name, off in boosting.own_stopping.items() if own.get(name)}
    return {prefix + name: value for name, value in params.items()}


def _estimator_has(method: str) -> Callable[[Any], bool]:
    return lambda stopped: hasattr(stopped.estimator, method)


class EarlyStopped(BaseEstimator):  # type: ignore[misc]
    """Stops after `patience` rounds with no gain. `rounds_` is how many its predictions use."""

    def __init__(self, estimator: Any, patience: int) -> None:
        self.estimator, self.patience = estimator, patience

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    def get_metadata_routing(self) -> Any:
        return self.estimator.get_metadata_routing()

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.estimator_, boosting = clone(self.estimator), boosting_of(self.estimator)
        assert boosting
        self.rounds_ = boosting.fit_until_no_gain(
            self.estimator_, Rows(X, y, params), self.patience
        )
        return self

    def __getattr__(self, name: str) -> Any:
        """A scorer may read what the estimator has learned, such as `classes_`."""
        if "estimator_" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def predict(self, X: Any) -> Any:
        return self.estimator_.predict(X)

    @available_if(_estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        return self.estimator_.predict_proba(X)

    @available_if(_estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        return self.estimator_.decision_function(X)

    def score(self, X: Any, y: Any, **params: Any) -> Any:
        return self.estimator_.score(X, y, **params)
