"""The refit of a search's best candidate, in the search classes and in a sweep alike.

The estimator is fitted as the user gave it. It is lent the search's CPUs only where that is known
to leave the model the same.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import joblib

from throughput.search.caught_warnings import filters_kept_from_threads
from throughput.search.joblib_fits import joblib_is_configured
from throughput.search.sharing import split_off_final
from throughput.search.sharing.forests import ForestStrategy
from throughput.workloads.layout_params import parts_of


@contextmanager
def refitting(models: Iterable[Any], cpus: int) -> Iterator[None]:
    """The context in which to fit the best candidate, whose steps are as in `models`."""
    if cpus > 1 and not joblib_is_configured() and all(map(only_a_forest_takes_threads, models)):
        with joblib.parallel_config("threading", n_jobs=cpus), filters_kept_from_threads():
            yield
    else:
        yield


def only_a_forest_takes_threads(model: Any) -> bool:
    """A forest seeds every tree before it grows any, and grows them on threads.

    Elsewhere `n_jobs` may change the order of a sum, or of the draws from one generator.
    """
    _, final = split_off_final(model)
    return ForestStrategy().is_for(final) and all(
        part is final or type(part).__name__ == "ColumnTransformer" or not hasattr(part, "n_jobs")
        for part in parts_of(model).values()
    )
