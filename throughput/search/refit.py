"""Keeps the CPUs of a search busy during its refit, where that can't change the model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from joblib import effective_n_jobs
from sklearn.pipeline import Pipeline

# These seed every tree before they grow any, and grow them on threads. Elsewhere `n_jobs` may start
# processes, or change the order of a sum.
_FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)


@contextmanager
def forest_on_threads(model: Any, threads: int) -> Iterator[None]:
    """Lend threads to a forest whose `n_jobs` is unset, alone or at the end of a Pipeline."""
    last = model.steps[-1][1] if type(model) is Pipeline else model
    forests = [getattr(sys.modules.get("sklearn.ensemble"), name, None) for name in _FORESTS]
    if type(last) not in forests or last.n_jobs is not None or effective_n_jobs(None) >= threads:
        yield
        return
    last.n_jobs = threads
    try:
        yield
    finally:
        last.n_jobs = None
