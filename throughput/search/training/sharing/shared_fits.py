"""Runs the shared work of one task: a Pipeline's first steps, and then the final estimators."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

from sklearn.utils import get_tags

from throughput.models.targets import NumberedClasses
from throughput.search.engine.tasks import FitTask, Sharing
from throughput.search.training.sharing import FitGroup, SharedFit, SharingStrategy, split_off_final
from throughput.search.training.sharing.fold_cache import FoldCache
from throughput.search.training.sharing.stand_in import StandIn, stand_in_for
from throughput.search.training.sharing.steps import FoldData, NotShared, Part, Rows

FIRST_STEPS = "a Pipeline's fitted first steps"


class Room(NamedTuple):
    """A cache, and the bytes that it may hold."""

    cache: FoldCache
    limit_bytes: float


class SharedFits:
    """`reused` names what the task has found in the cache. `rows` makes the fold's raw data.

    With `stop_early`, that holds some rows out. It takes a final estimator and those rows, and
    returns the estimator to fit.
    """

    def __init__(
        self,
        on_host: Room,
        on_card: Room,
        task: FitTask,
        rows: Callable[[], FoldData],
        stop_early: Callable[[Any, Rows], Any] | None,
    ) -> None:
        self._on_host = on_host
        self._on_card = on_card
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

        def cached(room: Room, make: Callable[[], Any], size_bytes: float) -> Any:
            key = self._sharing.data_key
            if key is None:
                return make()
            return self._next(room, key, make, lambda _: size_bytes, strategy.reuses)

        group = FitGroup(
            finals,
            data,
            may_go_on,
            partial(cached, self._on_host),
            memory_limit_bytes,
            self._task.spare_threads,
            partial(cached, self._on_card),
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

            data, start = self._next(self._on_host, key, fit_steps, size_of, FIRST_STEPS), end
        return (data or self._next(self._on_host, "rows", rows, size_of)).for_last_step(prefix)

    def _next(
        self,
        room: Room,
        key: Hashable,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        name: str = "",
    ) -> Any:
        """Return the next thing that is built from the fold, from the cache if it is there."""
        self._path += ((key, self._task.threads, self._task.device, bool(self._stop_early)),)
        if name and name not in self.reused and self._path in room.cache:
            self.reused += (name,)
        return room.cache.get(self._path, make, size_of, room.limit_bytes)


def _own_fit(number: int, final: Any, data: FoldData) -> SharedFit:
    def predict(method: str, part: Part) -> Any:
        return getattr(final, method)(data.features_for(final, part))

    start = perf_counter()
    data.fit(final)
    return SharedFit(number, predict, perf_counter() - start, model=final)
