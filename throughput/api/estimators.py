"""What the search classes and `PerGroup` have in common."""

import os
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

    def _cache_folder(self) -> Path | None:
        if not isinstance(self.cache, str | os.PathLike | None) or self.cache == "":
            raise InputError(f"cache: {self.cache!r} is not a folder's path")
        return None if self.cache is None else Path(self.cache).expanduser().absolute()
