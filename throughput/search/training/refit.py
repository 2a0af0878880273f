"""The refit of a search's best candidate, in the search classes and in a sweep alike.

The estimator is fitted as the user gave it. It is lent the search's CPUs only where that is known
to leave the model the same. One that would train on a single CPU may be refitted on a worker.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import joblib

from throughput.errors import Failure
from throughput.machine.thread_pools import thread_pools
from throughput.records.run import Fitted
from throughput.search.engine.joblib_config import joblib_is_configured
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.forests import ForestStrategy
from throughput.search.training.sharing.planner import boosting_of, build
from throughput.state import seeds
from throughput.state.caught_warnings import filters_kept_from_threads
from throughput.workloads.layout_params import devices_in, parts_of

# In the place of a fold's number: the task fits its candidate on all rows.
REFIT = -1
# The models of these modules of scikit-learn train on one CPU, but for any calls of BLAS.
_SERIAL_MODULES = (
    "sklearn.ensemble._gb",
    "sklearn.linear_model",
    "sklearn.neural_network",
    "sklearn.svm",
    "sklearn.tree",
)


class CallersRefit(NamedTuple):
    """What a refit in the caller would depend on: its global generators, and its thread counts."""

    random_state: tuple[Any, Any]
    threads: dict[str, int]

    @classmethod
    def now(cls) -> "CallersRefit":
        threads = {pool.prefix: pool.num_threads for pool in thread_pools().lib_controllers}
        return cls(seeds.global_state(), threads)

    def task(self, number: int, params: Mapping[str, Any]) -> FitTask:
        return FitTask({number: params}, REFIT, cost=0, work=self)


def trains_on_one_cpu(model: Any) -> bool:
    _, final = split_off_final(model)
    is_serial = type(final).__module__.startswith(_SERIAL_MODULES)
    is_serial |= bool(boosting_of(final)) and getattr(final, "n_jobs", None) == 1
    jobs = (getattr(part, "n_jobs", None) for part in parts_of(model).values())
    is_serial &= "gpu" not in devices_in(model.get_params())
    return is_serial and all(count in (None, 1) for count in jobs)


def refit_early(estimator: Any, data: Any, task: FitTask) -> FitResult:
    """Fit on all rows. After a failure, the caller's own refit will raise the error."""
    ((number, params),) = task.candidates.items()
    callers: CallersRefit = task.work
    model = build(estimator, params)
    arrays = (data.X,) if data.y is None else (data.X, data.y)
    seeds.set_global_state(callers.random_state)
    try:
        with thread_pools().limit(limits=callers.threads):
            start = perf_counter()
            model.fit(*arrays, **data.fit_params)
            record = Fitted(number, REFIT, perf_counter() - start)
        return FitResult(record, returned=pickle.dumps((model, seeds.global_state()), 5))
    except Exception as error:
        return FitResult.failed(number, REFIT, Failure.of(error))


def take_early_refit(model: Any, refit: FitResult) -> None:
    """Have an unfitted model's next `fit` only take over the state of the one that was refitted."""

    def fit(*arguments: Any, **params: Any) -> Any:
        fitted, random_state = pickle.loads(refit.returned or b"")
        del model.fit
        vars(model).update(vars(fitted))
        seeds.set_global_state(random_state)
        refit.show()
        return model

    model.fit = fit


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
