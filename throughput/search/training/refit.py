"""The refit of a search's best candidate, in the search classes and in a sweep alike.

The estimator is fitted as the user gave it. It is lent the search's CPUs only where that is known
to leave the model the same. One that would train on a single CPU may be refitted early: on a
worker, while the search still runs. The caller is the process that started the search.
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
from throughput.search.training.sharing.planner import boosting_of, build_candidate
from throughput.state import seeds
from throughput.state.caught_warnings import guarding_warning_filters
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
    """The caller's state that a refit depends on, so that a worker can make the very same model.

    That is the state of the global random generators, and each thread pool's size by its library.
    """

    random_state: tuple[Any, Any]
    threads: dict[str, int]

    @classmethod
    def now(cls) -> "CallersRefit":
        """Capture this process's state."""
        threads = {pool.prefix: pool.num_threads for pool in thread_pools().lib_controllers}
        return cls(seeds.global_state(), threads)

    def task(self, number: int, params: Mapping[str, Any]) -> FitTask:
        """Return the task that refits a candidate, by its number and parameters, in this state."""
        return FitTask({number: params}, REFIT, cost=0, work=self)


def trains_on_one_cpu(model: Any) -> bool:
    """Whether a model is known to train on a single CPU, apart from any calls of BLAS."""
    _, final = split_off_final(model)
    is_serial_module = type(final).__module__.startswith(_SERIAL_MODULES)
    # `boosting_of` is None unless the model is of a known boosting library.
    is_serial_booster = bool(boosting_of(final)) and getattr(final, "n_jobs", None) == 1
    jobs = (getattr(part, "n_jobs", None) for part in parts_of(model).values())
    uses_gpu = "gpu" in devices_in(model.get_params())
    if uses_gpu or not (is_serial_module or is_serial_booster):
        return False
    return all(count in (None, 1) for count in jobs)


def refit_early(estimator: Any, data: Any, task: FitTask) -> FitResult:
    """On a worker, fit a task's only candidate on all rows of `data`, as the caller would.

    The result's `returned` is the pickled model, with the state in which it left the global random
    generators. After a failure, the caller's own refit will raise the error.
    """
    ((number, params),) = task.candidates.items()
    callers_state: CallersRefit = task.work
    model = build_candidate(estimator, params)
    arrays = (data.X,) if data.y is None else (data.X, data.y)

    seeds.set_global_state(callers_state.random_state)
    try:
        with thread_pools().limit(limits=callers_state.threads):
            start = perf_counter()
            model.fit(*arrays, **data.fit_params)
            record = Fitted(number, REFIT, perf_counter() - start)
        pickled = pickle.dumps((model, seeds.global_state()), protocol=5)
        return FitResult(record, returned=pickled)
    except Exception as error:
        return FitResult.failed(number, REFIT, Failure.of(error))


def take_early_refit(model: Any, refit: FitResult) -> None:
    """Make an unfitted model's next `fit` train nothing, and take the result of `refit_early`.

    That call also sets the global random generators, and shows what the refit printed and warned
    of.
    """

    def fit(*arguments: Any, **params: Any) -> Any:
        fitted, random_state = pickle.loads(refit.returned or b"")
        del model.fit  # Later calls reach the class's own method again.
        vars(model).update(vars(fitted))
        seeds.set_global_state(random_state)
        refit.show()
        return model

    model.fit = fit


@contextmanager
def refitting(models: Iterable[Any], cpus: int) -> Iterator[None]:
    """Lend `cpus` threads to the refit in this block, if that can't change its model.

    `models` stand for the candidates that could be the best. A user's own joblib settings are kept.
    """
    if cpus > 1 and not joblib_is_configured() and all(map(only_a_forest_takes_threads, models)):
        # scikit-learn's threads may leave the warning filters empty, unless those are guarded.
        with joblib.parallel_config("threading", n_jobs=cpus), guarding_warning_filters():
            yield
    else:
        yield


def only_a_forest_takes_threads(model: Any) -> bool:
    """Whether a model ends in a forest, and has no other part whose result `n_jobs` could change.

    A forest seeds every tree before it grows any, and grows them on threads. Elsewhere `n_jobs` may
    change the order of a sum, or of the draws from one generator.
    """
    _, final = split_off_final(model)
    if not ForestStrategy().is_for(final):
        return False
    return all(
        part is final or type(part).__name__ == "ColumnTransformer" or not hasattr(part, "n_jobs")
        for part in parts_of(model).values()
    )
