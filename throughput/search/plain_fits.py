"""Makes scikit-learn's own calls with joblib, for a search in which nothing can be shared."""

import os
import random
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import cloudpickle
import joblib
import numpy as np
from joblib.parallel import LokyBackend, get_active_backend

from throughput.records.layout import Layout
from throughput.search import relay
from throughput.search.interception import FitCall
from throughput.workloads.layout_params import thread_settings


def joblib_is_configured() -> bool:
    """Whether the user has chosen a backend or a number of jobs, or this is inside a `Parallel`."""
    backend, n_jobs = get_active_backend()
    return type(backend) is not LokyBackend or bool(backend.nesting_level) or n_jobs is not None


def can_be_sent(calls: Sequence[FitCall]) -> bool:
    """Whether the code of a search can go to other processes. Its arrays always can."""
    options = calls[0].options
    parameters = [call.options["parameters"] for call in calls]
    with suppress(Exception):
        code = calls[0].arguments[0], options["scorer"], options["fit_params"], parameters
        return bool(cloudpickle.dumps(code, 5, lambda buffer: None))
    return False


def run_with_joblib(
    calls: Sequence[FitCall],
    n_jobs: int | None,
    layout: Layout | None,
    seed: int,
    pre_dispatch: Any,
) -> list[dict[str, Any]]:
    """With a `layout`, use its workers and threads. Otherwise do just what `n_jobs` says."""
    threads = layout.threads if layout else None
    limit = (
        joblib.parallel_config("loky", inner_max_num_threads=threads) if layout else nullcontext()
    )
    with limit:
        parallel = joblib.Parallel(layout.workers if layout else n_jobs, pre_dispatch=pre_dispatch)
    caller, filters = os.getpid(), relay.CallersFilters()
    answers = parallel(joblib.delayed(_fit)(call, caller, filters, seed, threads) for call in calls)
    for _, caught in answers:
        relay.show(caught)
    return [scores for scores, _ in answers]


def _fit(
    call: FitCall, caller: int, filters: relay.CallersFilters, seed: int, threads: int | None
) -> tuple[dict[str, Any], list[relay.Caught]]:
    """In another process, make up for the caller's random state and its view of warnings."""
    function, (estimator, X, y), options = call
    if os.getpid() == caller:
        return function(estimator, X, y, **options), []
    seed = (seed + options["split_progress"][0]) % 2**32
    np.random.seed(seed)
    random.seed(seed)
    if threads:
        estimator.set_params(**thread_settings(estimator, threads))
    with filters.in_force() as caught:
        scores = function(estimator, X, y, **options)
    return scores, [each for each in caught if not each.message.startswith(relay.LAYOUT_WARNING)]
