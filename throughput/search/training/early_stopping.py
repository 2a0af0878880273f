"""Stops a boosted fit when some held-out training rows no longer gain from more rounds.

A fold's training rows are divided into the kept rows, which are trained on, and the held-out rows,
whose loss is watched. `boosting_of` returns a booster's strategy: the object that knows how to stop
its library, or None for any other model. `NumberedClasses` wraps a classifier to give it classes
numbered from 0.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import sklearn
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags  # The first is public, despite its name.
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.metaestimators import available_if

from throughput.errors import InputError, located
from throughput.models.targets import NumberedClasses, estimator_has
from throughput.search.engine.tasks import Fold
from throughput.search.training.hold_out import FoldsRule, HoldOut, hold_outs, last_rows
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.planner import boosting_of
from throughput.search.training.sharing.steps import FitRows
from throughput.search.training.sklearn_internals import params_of_rows

# If a step refuses the held-out rows, they are tried in so many parts.
_TRIED_BLOCKS = 50
_NO_BOOSTING = (
    "this is for boosted models, alone or as the last step of a plain Pipeline; remove it"
)
_NO_HOLD_OUT = (
    "no training rows of fold {} can be held out as its test rows are; use more rows, groups or "
    "folds or, if the folds are your own, give the search their groups"
)


class EarlyStopping(NamedTuple):
    """A search's early stopping: its patience, and the rows that each fold holds out.

    A fit stops after `patience` rounds with no gain. A fold that can hold out no rows has None.
    """

    patience: int
    hold_outs: Sequence[HoldOut | None]

    @classmethod
    def on_folds(
        cls, patience: int, estimator: Any, y: Any, splits: Sequence[Any], rule: FoldsRule
    ) -> Self:
        """Choose the rows that each of the `splits` holds out, by the `rule` that made those."""
        labels = _class_labels(estimator, y)
        return cls(patience, hold_outs(splits, len(y), labels, rule))

    def require_every_fold(self) -> None:
        """Raise an `InputError` if some fold has no rows to hold out."""
        for number, hold_out in enumerate(self.hold_outs, start=1):
            if hold_out is None:
                raise InputError(f"early_stopping_rounds: {_NO_HOLD_OUT.format(number)}")

    def divided(self, fold: Fold, number: int) -> Fold:
        """Return the fold of this number, with its held-out rows moved out of its training rows."""
        hold_out = self.hold_outs[number]
        if hold_out is None:
            raise ValueError(_NO_HOLD_OUT.format(number + 1))
        train = np.arange(len(fold.y))[fold.train]
        return fold._replace(train=train[hold_out.kept], held_out=train[hold_out.held_out])


def _class_labels(model: Any, y: Any) -> Any:
    """Return `y` if it is a single column of a classifier's labels, or else None.

    With labels, the held-out rows are taken from each class.
    """
    has_classes = is_classifier(model) and np.shape(y)[1:] in ((), (1,))
    return y if has_classes else None


def is_boosted(model: Any) -> bool:
    """Whether a model, or a Pipeline's last step, is of a boosting library that has a strategy."""
    return boosting_of(_booster_in(model)) is not None


def _booster_in(model: Any) -> Any:
    """Return the last step, without what `PerGroup` may have put round it to number its classes."""
    _, final = split_off_final(model)
    return final.estimator if isinstance(final, NumberedClasses) else final


def require_stoppable(models: Iterable[Any], fit_params: Mapping[str, Any]) -> None:
    """Raise an `InputError` if no model is boosted, or a boosted one can't be stopped exactly."""
    boosted = [model for model in models if is_boosted(model)]
    with located("early_stopping_rounds"):
        if not boosted:
            raise InputError(_NO_BOOSTING)
        for model in boosted:
            _require_exact(_booster_in(model), _fit_params_of_last_step(model, fit_params))


def _require_exact(final: Any, fit_params: Mapping[str, Any]) -> None:
    """Raise an `InputError` unless stopping this booster at round n gives the model of n rounds."""
    boosting = boosting_of(final)
    assert boosting
    reason = boosting.stopping_refusal(final, fit_params)
    if reason:
        raise InputError(f"this {type(final).__name__} can't be stopped early, because {reason}")


def held_out_rows(fold: Fold, wrapper: Any) -> FitRows:
    """Return a fold's held-out rows, with their target in the form that the model learns it.

    `wrapper` is the class, if any, that changes the target before the model sees it.
    """
    y = _safe_indexing(fold.y, fold.held_out)
    if wrapper:
        y = wrapper.as_learned(y, _safe_indexing(fold.y, fold.train))
    params = params_of_rows(fold.X, dict(fold.fit_params), fold.held_out)
    return FitRows(_safe_indexing(fold.X, fold.held_out), y, params)


def rounds_until_no_gain(model: Any, rows: FitRows, patience: int) -> int | None:
    """Return the rounds at which a copy of a model stops, with the last of the `rows` held out.

    Return None if they are too few to hold any out.
    """
    hold_out = last_rows(len(rows.y), _class_labels(model, rows.y))
    if hold_out is None:
        return None

    fold = Fold(
        rows.X,
        rows.y,
        train=hold_out.kept,
        test=(),
        fit_params=rows.params,
        score_params={},
        held_out=hold_out.held_out,
    )
    stopped = EarlyStopped(model, patience, held_out_rows(fold, wrapper=None))
    kept = _take(rows, hold_out.kept)
    stopped.fit(kept.X, kept.y, **kept.params)
    return rounds_of(stopped)


def _take(rows: FitRows, positions: np.ndarray) -> FitRows:
    """Return the rows at some positions, with their own part of any parameter that is by row."""
    return FitRows(
        _safe_indexing(rows.X, positions),
        _safe_indexing(rows.y, positions),
        params_of_rows(rows.X, rows.params, positions),
    )


def rounds_of(fitted: Any) -> int | None:
    """Return the rounds of the fitted `EarlyStopped` inside any wrappers, or None if none is."""
    if isinstance(fitted, EarlyStopped):
        return getattr(fitted, "rounds_", None)
    return rounds_of(fitted.estimator_) if "estimator_" in vars(fitted) else None


def params_for_rounds(model: Any, rounds: int, y: Any) -> dict[str, Any]:
    """Return the parameters that make a model train exactly so many rounds on `y`, for a refit."""
    prefix, _ = split_off_final(model)
    final = _booster_in(model)
    boosting = boosting_of(final)
    assert boosting
    params = boosting.params_of_shorter(final, rounds, y)
    params |= boosting.without_own_stopping(final)
    return {prefix + name: value for name, value in params.items()}


def _fit_params_of_last_step(model: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a model's fit parameters that its last step gets, by that step's names."""
    prefix, _ = split_off_final(model)
    if prefix and sklearn.get_config()["enable_metadata_routing"]:
        by_step = process_routing(model, "fit", **params)
        return dict(by_step[prefix.removesuffix("__")]["fit"])
    return {key.removeprefix(prefix): params[key] for key in params if key.startswith(prefix)}


def _fit_first_steps(model: Any, kept: FitRows, held_out: FitRows) -> tuple[FitRows, FitRows]:
    """Fit a Pipeline's first steps, in place, on the kept rows.

    Return the kept rows and the held-out rows as its last step is given them. Held-out rows that a
    step refuses are dropped.
    """
    *steps, (last_name, _) = model.steps
    first_steps = Pipeline(
        [*steps, (last_name, "passthrough")], memory=model.memory, verbose=model.verbose
    )
    if sklearn.get_config()["enable_metadata_routing"]:
        keys = first_steps.get_metadata_routing().consumes("fit_transform", kept.params)
    else:
        keys = {key for key in kept.params if not key.startswith(f"{last_name}__")}
    params = {key: kept.params[key] for key in keys}
    kept_X = first_steps.fit_transform(kept.X, kept.y, **params)
    model.steps[:-1] = first_steps.steps[:-1]

    try:
        held_out_X = first_steps.transform(held_out.X)
    except ValueError:  # As an encoder does for a rare level that only these rows have.
        all_positions = np.arange(len(held_out.y))
        positions = np.fromiter(_transformable_rows(first_steps, held_out.X, all_positions), int)
        if not len(positions):
            raise
        held_out = _take(held_out, positions)
        held_out_X = first_steps.transform(held_out.X)

    return (
        FitRows(kept_X, kept.y, _fit_params_of_last_step(model, kept.params)),
        FitRows(held_out_X, held_out.y, _fit_params_of_last_step(model, held_out.params)),
    )


def _transformable_rows(steps: Any, X: Any, rows: np.ndarray) -> Iterator[int]:
    """Try fitted steps on X's `rows` in blocks, and yield the rows of each block that they take."""
    for block in np.array_split(rows, min(len(rows), _TRIED_BLOCKS)):
        with suppress(ValueError):
            steps.transform(_safe_indexing(X, block))
            yield from block


class EarlyStopped(BaseEstimator):  # type: ignore[misc]
    """Fits a boosted model, or a Pipeline that ends in one, until the `held_out` rows stop gaining.

    It stops after `patience` rounds with no gain. `rounds_` is how many its predictions use.
    """

    def __init__(self, estimator: Any, patience: int, held_out: FitRows) -> None:
        self.estimator = estimator
        self.patience = patience
        self.held_out = held_out

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy that shares the held-out rows, which `clone` would copy."""
        return type(self)(self.estimator, self.patience, self.held_out)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        """Fit a clone of the estimator as `estimator_`. X and y must lack the held-out rows."""
        self.estimator_ = clone(self.estimator)
        prefix, final = split_off_final(self.estimator_)
        kept = FitRows(X, y, params)
        held_out = self.held_out
        if prefix:
            kept, held_out = _fit_first_steps(self.estimator_, kept, held_out)

        if isinstance(final, NumberedClasses):
            # Do what its own `fit` would, so that the booster inside it can be fitted directly.
            final.classes_ = np.unique(kept.y)
            held_out = held_out._replace(y=final.as_learned(held_out.y, kept.y))
            kept = kept._replace(y=final.as_learned(kept.y, kept.y))
            final.estimator_ = final.estimator
            final = final.estimator

        _require_exact(final, kept.params)
        boosting = boosting_of(final)
        assert boosting
        final.set_params(**boosting.without_own_stopping(final))
        self.rounds_ = boosting.fit_until_no_gain(final, kept, held_out, self.patience)
        return self

    def __getattr__(self, name: str) -> Any:
        """Return a public attribute of the fitted estimator, such as `classes_`, for a scorer."""
        if "estimator_" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def __getitem__(self, step: Any) -> Any:
        """Return a step of the fitted Pipeline, which a scorer may ask for."""
        return self.estimator_[step]

    def predict(self, X: Any) -> Any:
        return self.estimator_.predict(X)

    @available_if(estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        return self.estimator_.predict_proba(X)

    @available_if(estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        return self.estimator_.decision_function(X)

    def score(self, X: Any, y: Any, **params: Any) -> Any:
        return self.estimator_.score(X, y, **params)
