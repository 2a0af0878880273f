"""What the search classes, cross-validation and `PerGroup` have in common."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from sklearn.base import BaseEstimator

from throughput.errors import InputError
from throughput.records.layout import Layout


class ChoosesWorkers:
    """The base of an estimator that takes a `layout`, a `scheduler` and a `cache`.

    A `scheduler` is the Dask cluster to train on: a client, an address or a scheduler file.
    """

    layout: Layout | str | None
    scheduler: Any
    cache: str | os.PathLike[str] | None

    def __sklearn_clone__(self) -> Self:
        """Clone as scikit-learn does, but share the `scheduler`, since a client can't be copied."""
        without_scheduler = object.__new__(type(self))
        vars(without_scheduler).update(vars(self), scheduler=None)
        copy: Self = BaseEstimator.__sklearn_clone__(without_scheduler)
        copy.scheduler = self.scheduler
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. A Dask client can't be, so its address stands in for it."""
        state: dict[str, Any] = dict(BaseEstimator.__getstate__(self))
        if hasattr(self.scheduler, "submit"):
            state["scheduler"] = getattr(self.scheduler.scheduler, "address", None)
        return state


def cache_folder(cache: Any) -> Path | None:
    """Check a `cache` argument, and return it as an absolute path, or None for no cache."""
    if not isinstance(cache, str | os.PathLike | None) or cache == "":
        raise InputError(f"cache: {cache!r} is not a folder's path")
    return None if cache is None else Path(cache).expanduser().absolute()


def checked_early_stopping_rounds(rounds: Any) -> int | None:
    """Return the argument as an int, or None if it is unset."""
    if rounds is None:
        return None
    if not isinstance(rounds, Integral) or int(rounds) < 1:
        raise InputError(f"early_stopping_rounds: {rounds!r} is not a whole number above zero")
    return int(rounds)
