"""Runs the shared work of one task: a Pipeline's first steps, and then the final estimators."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import attrgetter
from time import perf_counter
from typing import Any

from sklearn.utils import get_tags

from throughput.models.targets import NumberedClasses
from throughput.search.engine.tasks import FitTask, Sharing
from throughput.search.training.sharing import FitGroup, SharedFit, SharingStrategy, split_off_final
from throughput.search.training.sharing.stand_in import StandIn, stand_in_for
from throughput.search.training.sharing.steps import FoldCache, FoldData, NotShared, Part, Rows

FIRST_STEPS = "a Pipeline's fitted first steps"


class SharedFits:
    """`reused` names what the task has found in the cache. `rows` makes the fold's raw data.

    With `stop_early`, that holds some rows out. It takes a final estimator and those rows, and
    returns the estimator to fit.
    """

    def __init__(
        self,
        cache: FoldCache,
        cache_bytes: float,
        task: FitTask,
        rows: Callable[[], FoldData],
        stop_early: Callable[[Any, Rows], Any] | None,
    ) -> None:
        self._cache = cache
        self._cache_bytes = cache_bytes
        self._task = task
        self._rows = rows
        self._stop_early = stop_early
        self._sharing = task.sharing or Sharing()
        self._path: tuple[Hashable, ...] = (task.fold,)
        self.reused: tuple[str, ...] = ()

    def of(
        self,
        models: Mapping[int, Any],
        strategy: SharingStrategy | None,
        may_go_on: Callable[[float], bool],
        memory_limit_bytes: int,
    ) -> Iterator[tuple[SharedFit, StandIn]]:
        """Train the models, and yield each with what can be scored in its place."""
        first = next(iter(models.values()))
        data = self._data_for(first)
        data.features("test")  # Now, since it may show that the steps can't be shared.
        finals = {number: split_off_final(model)[1] for number, model in models.items()}
        if not strategy:
            for number, final in finals.items():
                may_go_on(0)
                if self._stop_early:
                    prefix, _ = split_off_final(first)
                    final = self._stop_early(final, data.held_out_rows(prefix))
                fit = _own_fit(
                    number, NumberedClasses(final) if data.encodes_labels else final, data
                )
                stand_in = stand_in_for(fit.model, fit.predict, data)
                stand_in.has_own_fit = True
                yield fit, stand_in
            return

        def cached(make: Callable[[], Any], size_bytes: float) -> Any:
            if self._sharing.data_key is None:
                return make()
            return self._next(self._sharing.data_key, make, lambda _: size_bytes, strategy.reuses)

        group = FitGroup(
            finals, data, may_go_on, cached, memory_limit_bytes, self._task.spare_threads
        )
        for fit in strategy.fit(group):
            yield fit, stand_in_for(finals[fit.candidate], fit.predict, data)

    def _data_for(self, model: Any) -> FoldData:
        """Return what the model's final estimator is given."""
        rows, size_of = self._rows, attrgetter("size_bytes")
        prefix, _ = split_off_final(model)
        data: FoldData | None = None
        start = 0
        for end, key in self._sharing.stages:

            def fit_steps(
                before: FoldData | None = data, start: int = start, end: int = end
            ) -> Any:
                if get_tags(model).input_tags.pairwise:
                    raise NotShared("X holds distances or kernel values")
                return (before or rows()).after(model, start, end)

            data, start = self._next(key, fit_steps, size_of, FIRST_STEPS), end
        return (data or self._next("rows", rows, size_of)).for_last_step(prefix)

    def _next(
        self,
        key: Hashable,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        name: str = "",
    ) -> Any:
        """Return the next thing that is built from the fold, from the cache if it is there."""
        self._path += ((key, self._task.threads, self._task.device, bool(self._stop_early)),)
        if name and name not in self.reused and self._path in self._cache:
            self.reused += (name,)
        return self._cache.get(self._path, make, size_of, self._cache_bytes)


def _own_fit(number: int, final: Any, data: FoldData) -> SharedFit:
    def predict(method: str, part: Part) -> Any:
        return getattr(final, method)(data.features_for(final, part))

    start = perf_counter()
    data.fit(final)
    return SharedFit(number, predict, perf_counter() - start, model=final)
