"""Lets a call take the fitted steps and the binned rows of earlier calls on the same data."""

import hashlib
import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sklearn
from msgspec.structs import replace

from throughput.search.cache.keys import key_in_this_process
from throughput.search.engine.tasks import FitResult, FitTask, Sharing, Stage
from throughput.search.training.cross_validation import CrossValidation
from throughput.search.training.sharing import opened
from throughput.search.training.sharing.kept_work import Store
from throughput.search.training.sharing.planner import strategy_of

# A process keeps at most this much, and at most this share of the memory that is available.
MAX_KEPT_BYTES = 2_000_000_000
KEPT_MEMORY_SHARE = 1 / 8
# Of larger data, nothing is kept until it comes a second time.
MAX_UNSEEN_DATA_BYTES = 10_000_000
_MAX_SEEN = 100

_store = Store()
_seen: dict[str, None] = {}


class Reuse:
    """Gives one call's tasks keys that mean the same in every call, and its trainer what is kept.

    `is_repeated` says that more calls on this data will come.
    """

    def __init__(
        self, trainer: CrossValidation, model: Any, available_bytes: int, is_repeated: bool
    ) -> None:
        self._trainer = trainer
        self._limit_bytes = min(MAX_KEPT_BYTES, KEPT_MEMORY_SHARE * available_bytes)
        self._model = opened(model)
        self._stages: list[Stage] = []
        self._step_keys: list[str] = []
        self._rows_key: str | None = None
        self._bins_key: str | None = None
        if self._can_reuse() and (rows_key := _key_of_data(trainer)):
            is_small = trainer.data_bytes <= MAX_UNSEEN_DATA_BYTES
            if _was_seen(rows_key) or is_small or is_repeated:
                self._make_keys(rows_key)
        keys = filter(None, [self._rows_key, *self._step_keys, self._bins_key])
        folds = range(len(trainer.folds.splits))
        places = ((key, fold) for key in keys for fold in folds)
        trainer.kept = _store.find(places, self._limit_bytes)

    def keyed(self, task: FitTask) -> FitTask:
        sharing = task.sharing or Sharing()
        if self._step_keys:
            sharing = replace(sharing, stages=tuple(self._stages))
        if self._rows_key and sharing.strategy:
            sharing = replace(sharing, rows_key=self._rows_key)
        if self._bins_key and sharing.strategy:
            sharing = replace(sharing, data_key=self._bins_key)
        return replace(task, sharing=None if sharing == Sharing() else sharing)

    def has_steps_of(self, task: FitTask) -> bool:
        """Whether the task will fit no step of a Pipeline but the last."""
        kept = self._trainer.kept
        has_all_keys = len(self._step_keys) == self._count_steps()
        return has_all_keys and all((key, task.fold) in kept for key in self._step_keys)

    def note(self, result: FitResult) -> None:
        if result.details:
            self._trainer.kept.add_steps(result.details)

    def close(self) -> None:
        _store.keep(self._trainer.kept, self._limit_bytes)

    def _can_reuse(self) -> bool:
        if self._model.outer_target or self._model.inner_target:
            return False
        strategy = strategy_of(self._model.final)
        return bool(self._count_steps() or (strategy and strategy.runs_on_threads))

    def _count_steps(self) -> int:
        """Count the steps before the last."""
        pipeline = self._model.pipeline
        return len(pipeline.steps) - 1 if pipeline else 0

    def _make_keys(self, rows_key: str) -> None:
        """Each key follows from the one before, as each thing is built from the one before."""
        steps = self._count_steps()
        self._step_keys = list(self._keys_of_steps(rows_key))
        self._stages = [Stage(end, key) for end, key in enumerate(self._step_keys, start=1)]
        if len(self._step_keys) < steps:
            self._stages.append(Stage(steps, 0))
            return
        if not steps:
            self._rows_key = rows_key
        final = self._model.final
        strategy = strategy_of(final)
        if strategy and strategy.runs_on_threads:
            given = final.get_params().items()
            settings = {name: repr(value) for name, value in given if value is not None}
            before = self._step_keys[-1] if steps else rows_key
            of_bins = before, type(final).__name__, strategy.keys(settings).data
            self._bins_key = key_in_this_process(of_bins)

    def _keys_of_steps(self, rows_key: str) -> Iterator[str]:
        """Stop at the first step that may depend on something else, such as a file."""
        key: str | None = rows_key
        for step in self._model.pipeline.steps[:-1] if self._model.pipeline else ():
            key = key_in_this_process((key, step))
            if key is None:
                return
            yield key


def _key_of_data(trainer: CrossValidation) -> str | None:
    """Hash every value, so that a change in place is noticed. Return None if that can't be done."""
    folds = trainer.folds
    content = (
        (folds.X, folds.y, folds.splits, folds.fit_params),
        trainer.early_stopping and trainer.early_stopping.hold_outs,
        (trainer.wrapper, trainer.scoring.predicts_rows_again, sklearn.get_config()),
        threading.get_ident(),  # Two threads must not train on the same binned rows at once.
    )
    hasher = _Sha256()
    with suppress(Exception):
        pickle.dump(content, hasher, 5, buffer_callback=lambda buffer: hasher.write(buffer.raw()))
        return hasher.digest.hexdigest()
    return None


class _Sha256:
    """Hashes what a pickler writes."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, content: Any) -> None:
        self.digest.update(content)


def _was_seen(key: str) -> bool:
    """Note a key, and return whether it had been noted before."""
    if len(_seen) > _MAX_SEEN:
        _seen.clear()
    was_seen = key in _seen
    _seen[key] = None
    return was_seen
