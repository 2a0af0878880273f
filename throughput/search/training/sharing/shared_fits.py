"""Runs the shared work of one task: a Pipeline's first steps, and then the final estimators.

A task is one fold of some of a search's candidates. A strategy lets one fit of the final estimator
answer for them all. A stage is something cached that is built from the fold, such as some fitted
steps. A stand-in is an estimator that gives scikit-learn's scorer a candidate's shared predictions.
`NotShared` is raised where the work can't be shared, and the candidates then get fits of their own.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

from sklearn.utils import get_tags

from throughput.models.targets import NumberedClasses
from throughput.search.engine.tasks import FitTask, Fold, Key, Sharing
from throughput.search.training.sharing import (
    FitGroup,
    OpenedModel,
    Predict,
    SharedFit,
    SharingStrategy,
    open_model,
)
from throughput.search.training.sharing.fold_cache import FoldCache
from throughput.search.training.sharing.kept_work import KeptWork
from throughput.search.training.sharing.stand_in import StandIn, stand_in_for
from throughput.search.training.sharing.steps import FitRows, FoldData, NotShared, Part

FIRST_STEPS = "a Pipeline's fitted first steps"
_size_of = attrgetter("size_bytes")


class Room(NamedTuple):
    """A cache, and the bytes that it may hold."""

    cache: FoldCache
    limit_bytes: float


class Rooms(NamedTuple):
    """The caches of what is built from folds.

    `on_host` and `on_card` (a GPU) last for this search. What is `kept` may serve later calls.
    """

    on_host: Room
    on_card: Room
    kept: KeptWork


class SharedFits:
    """Trains one task's candidates on its fold, with the cached work of earlier tasks.

    `rows` makes the fold's raw data, and is called only if that is needed. `stop_early` is given if
    the fold holds some rows out. It takes a final estimator and those rows, and returns the
    estimator to fit. Afterwards `reused` names what the task has found in a cache, for reports.
    """

    def __init__(
        self,
        rooms: Rooms,
        task: FitTask,
        fold: Fold,
        rows: Callable[[], FoldData],
        stop_early: Callable[[Any, FitRows], Any] | None,
    ) -> None:
        self._rooms = rooms
        self._task = task
        self._fold = fold
        self._rows = rows
        self._stop_early = stop_early
        self._sharing = task.sharing or Sharing()
        # The cache path of the latest thing that was built: the fold, then a key for each stage.
        self._path: tuple[Hashable, ...] = (task.fold,)
        self.reused: tuple[str, ...] = ()

    def train(
        self,
        models: Mapping[int, Any],
        strategy: SharingStrategy | None,
        may_go_on: Callable[[float], bool],
        memory_limit_bytes: int,
    ) -> Iterator[tuple[SharedFit, StandIn]]:
        """Train the models, and yield each one's fit with a stand-in for scikit-learn to score.

        The models agree in all but their final estimators. With no `strategy`, each of those gets a
        fit of its own, and only the earlier steps are shared.
        """
        opened_models = {number: open_model(model) for number, model in models.items()}
        first = next(iter(opened_models.values()))
        data = self._data_for(first)
        data.features("test")  # Now, since it may show that the steps can't be shared.

        finals = {number: model.final for number, model in opened_models.items()}
        if strategy:
            group = FitGroup(
                estimators=finals,
                data=data,
                may_go_on=may_go_on,
                cached=partial(self._cached_for, strategy, data, self._rooms.on_host),
                memory_limit_bytes=memory_limit_bytes,
                spare_threads=self._task.spare_threads,
                cached_on_card=partial(self._cached_for, strategy, data, self._rooms.on_card),
            )
            fits = strategy.fit(group)
        else:
            fits = self._own_fits(finals, data, first.fit_prefix, may_go_on)

        target_wrapper = first.outer_target or first.inner_target
        for fit in fits:
            if target_wrapper:
                stand_in = stand_in_for(target_wrapper, _in_users_units(fit.predict, data), data)
            else:
                estimator = finals[fit.candidate] if fit.model is None else fit.model
                stand_in = stand_in_for(estimator, fit.predict, data)
                stand_in.has_own_fit = not strategy
            yield fit, stand_in

    def _own_fits(
        self,
        finals: Mapping[int, Any],
        data: FoldData,
        fit_prefix: str,
        may_go_on: Callable[[float], bool],
    ) -> Iterator[SharedFit]:
        """Give each final estimator a plain fit on the data that the shared steps have made."""
        for number, final in finals.items():
            may_go_on(0)  # It raises if the task has been cancelled.
            if self._stop_early:
                final = self._stop_early(final, data.held_out_rows(fit_prefix))
            # This classifier takes only classes that are numbered from 0.
            if data.encodes_labels:
                final = NumberedClasses(final)
            yield _own_fit(number, final, data)

    def _data_for(self, model: OpenedModel) -> FoldData:
        """Return the data for a model's final estimator, fitting any steps that no cache has."""
        if get_tags(model.pipeline or model.final).input_tags.pairwise:
            raise NotShared("X holds distances or kernel values")

        room = self._rooms.on_host
        data: FoldData | None = None
        start = 0
        for end, key in self._sharing.stages:
            fit_steps = partial(self._fit_steps, model, data, start, end)
            fitted = self._next_stage(room, key, fit_steps, _size_of, FIRST_STEPS)
            data = fitted.on_fold(self._fold, data)
            start = end

        if not data:  # There are no steps before the final estimator.
            rows = self._next_stage(room, self._sharing.rows_key, self._rows, _size_of)
            data = rows.on_fold(self._fold)
        if model.inner_target:
            data = data.with_target_of(model.inner_target)
        return data.for_last_step(model.fit_prefix)

    def _fit_steps(
        self, model: OpenedModel, before: FoldData | None, start: int, end: int
    ) -> FoldData:
        """Fit a Pipeline's steps from `start` up to `end`, and return the data that they give.

        `before` is what the earlier steps gave, or None if there are none.
        """
        data = before or self._rows()
        if model.outer_target and not before:
            # A `TransformedTargetRegressor` around the Pipeline changes the target for every step.
            data = data.with_target_of(model.outer_target)
        # Candidates can't share steps that draw unseeded random numbers, since each would have had
        # its own draws, so `after` refuses those. `keeps_steps` means that the steps are cached for
        # later calls of cross-validation. Such a task has one candidate, so its steps may draw, and
        # are then just not kept.
        return data.after(model.pipeline, start, end, may_draw=self._sharing.keeps_steps)

    def _cached_for(
        self,
        strategy: SharingStrategy,
        data: FoldData,
        room: Room,
        make: Callable[[], Any],
        size_bytes: float,
    ) -> Any:
        """Return `make()`, or what is cached for the task's data key. This is `FitGroup.cached`.

        Nothing is cached from steps that drew random numbers, since their next fit would differ.
        """
        key = self._sharing.data_key
        if key is None or data.has_drawn:
            return make()
        return self._next_stage(room, key, make, lambda _: size_bytes, strategy.reuses)

    def _next_stage(
        self,
        room: Room,
        key: Key,
        make: Callable[[], Any],
        size_of: Callable[[Any], float],
        name: str = "",
    ) -> Any:
        """Return the next thing that is built from the fold: from a cache, or else by `make`.

        Each call extends the cache path by `key`, so calls must come in the order in which things
        are built from each other. A key that is text names work to keep for later calls. `name` is
        what reports call the thing when it is reused.
        """
        task = self._task
        stage = key, task.threads, task.device, bool(self._stop_early)
        self._path += (stage,)

        if isinstance(key, str) and room is self._rooms.on_host:
            place = key, task.fold
            self._note_reuse(name, place in self._rooms.kept)
            return self._rooms.kept.get(place, make, size_of)
        self._note_reuse(name, self._path in room.cache)
        return room.cache.get(self._path, make, size_of, room.limit_bytes)

    def _note_reuse(self, name: str, is_cached: bool) -> None:
        """Add a name to `reused`, once, if the thing that it names was found in a cache."""
        if name and is_cached and name not in self.reused:
            self.reused += (name,)


def _in_users_units(predict: Predict, data: FoldData) -> Predict:
    """Wrap `predict` so that it undoes any `TransformedTargetRegressor`'s change of the target."""
    return lambda method, part: data.in_users_units(predict(method, part))


def _own_fit(number: int, final: Any, data: FoldData) -> SharedFit:
    """Fit one candidate's final estimator in the plain way, and time that."""

    def predict(method: str, part: Part) -> Any:
        return getattr(final, method)(data.features_for(final, part))

    start = perf_counter()
    data.fit(final)
    return SharedFit(number, predict, perf_counter() - start, model=final)
