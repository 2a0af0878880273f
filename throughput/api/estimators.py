"""What the search classes, cross-validation and `PerGroup` have in common."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from sklearn.base import BaseEstimator

from throughput.errors import InputError
from throughput.records.layout import Layout


class ChoosesWorkers:
    """An estimator that takes a `layout`, a `scheduler` and a `cache`."""

    layout: Layout | str | None
    scheduler: Any
    cache: str | os.PathLike[str] | None

    def __sklearn_clone__(self) -> Self:
        """A client can't be copied, so clones share it."""
        plain = object.__new__(type(self))
        vars(plain).update(vars(self), scheduler=None)
        copy: Self = BaseEstimator.__sklearn_clone__(plain)
        copy.scheduler = self.scheduler
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """A client can't be pickled, so its address stands in for it."""
        state: dict[str, Any] = dict(BaseEstimator.__getstate__(self))
        if hasattr(self.scheduler, "submit"):
            state["scheduler"] = getattr(self.scheduler.scheduler, "address", None)
        return state


def cache_folder(cache: Any) -> Path | None:
    if not isinstance(cache, str | os.PathLike | None) or cache == "":
        raise InputError(f"cache: {cache!r} is not a folder's path")
    return None if cache is None else Path(cache).expanduser().absolute()


def checked_patience(rounds: Any) -> int | None:
    if rounds is None:
        return None
    if not isinstance(rounds, Integral) or int(rounds) < 1:
        raise InputError(f"early_stopping_rounds: {rounds!r} is not a whole number above zero")
    return int(rounds)
