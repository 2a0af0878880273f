"""Gives the steps of a user's Pipeline the kind of frame that the user gave.

Frames of polars and Arrow are worked on as pandas' own, and must be turned back for steps that were
written for them. A `FrameKind` is such a frame's library and column types.
"""

import copy
from typing import Any, Self

import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import Pipeline

from throughput.data.frames import FrameKind
from throughput.state.libraries import is_library_code
from throughput.workloads.layout_params import parts_of


def may_need_its_frame(estimator: Any) -> bool:
    """Whether an estimator may depend on getting the user's own kind of frame, such as polars'.

    It may if it has a transformer, or any part that is not a known library's code.
    """
    parts = parts_of(estimator).values()
    return any(hasattr(part, "transform") or not is_library_code(part) for part in parts)


def with_frames_of(kind: FrameKind | None, model: Any) -> Any:
    """Return a copy of a Pipeline with a first step that turns DataFrames into frames of `kind`.

    Any other model is returned as it is, and so is a Pipeline if `kind` is None.
    """
    if not kind or not isinstance(model, Pipeline):
        return model
    pipeline = copy.copy(model)
    pipeline.steps = [("given_frame", AsGivenFrame(kind)), *model.steps]
    return pipeline


class AsGivenFrame(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns a DataFrame into a frame of polars or Arrow."""

    def __init__(self, kind: FrameKind) -> None:
        self.kind = kind

    def __sklearn_clone__(self) -> Self:
        """Return this same step, since it learns nothing."""
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> Any:
        return self.kind.from_pandas(X) if isinstance(X, pd.DataFrame) else X
