"""Lets a call take the fitted steps and the binned rows of earlier calls on the same data.

The steps are a Pipeline's, before its last. Binned rows are the data that a booster builds to train
on, such as LightGBM's Dataset. A strategy is our own way to train one kind of final estimator, and
only those that `runs_on_threads`, the boosters', have binned rows that may be kept.
"""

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
from throughput.search.training.sharing import open_model
from throughput.search.training.sharing.kept_work import KeptStore
from throughput.search.training.sharing.planner import strategy_of

# A process keeps at most this much, and at most this share of the memory that is available.
MAX_KEPT_BYTES = 2_000_000_000
KEPT_MEMORY_SHARE = 1 / 8
# Of larger data, nothing is kept until it comes a second time.
MAX_UNSEEN_DATA_BYTES = 10_000_000
_MAX_SEEN_KEYS = 100

# The fitted steps and binned rows that this process keeps between calls.
_store = KeptStore()
# The hashes of the data of recent calls.
_seen_keys: set[str] = set()


class Reuse:
    """Lets one cross-validation call use the fitted steps and binned rows that earlier calls built.

    It gives the call's tasks keys that mean the same in every call, and gives its trainer what is
    kept under those keys. `is_repeated` says that more calls on this data will come.
    """

    def __init__(
        self, trainer: CrossValidation, model: Any, available_bytes: int, is_repeated: bool
    ) -> None:
        self._trainer = trainer
        self._limit_bytes = min(MAX_KEPT_BYTES, KEPT_MEMORY_SHARE * available_bytes)
        self._model = open_model(model)

        # The keys of a Pipeline's first steps, of a bare model's rows, and of a booster's binned
        # rows. Each stays empty if that thing is not to be kept.
        self._stages: list[Stage] = []
        self._step_keys: list[str] = []
        self._rows_key: str | None = None
        self._bins_key: str | None = None
        data_key = _key_of_data(trainer) if self._can_reuse() else None
        if data_key:
            was_seen = _note_as_seen(data_key)
            is_small = trainer.data_bytes <= MAX_UNSEEN_DATA_BYTES
            if was_seen or is_small or is_repeated:
                self._make_keys(data_key)

        keys = [key for key in (self._rows_key, *self._step_keys, self._bins_key) if key]
        folds = range(len(trainer.folds.splits))
        places = ((key, fold) for key in keys for fold in folds)
        trainer.kept = _store.find(places, self._limit_bytes)

    def with_lasting_keys(self, task: FitTask) -> FitTask:
        """Return a copy of a task whose steps and rows have keys that hold in every call."""
        sharing = task.sharing or Sharing()
        if self._step_keys:
            sharing = replace(sharing, stages=tuple(self._stages))
        if self._rows_key and sharing.strategy:
            sharing = replace(sharing, rows_key=self._rows_key)
        if self._bins_key and sharing.strategy:
            sharing = replace(sharing, data_key=self._bins_key)

        shares_nothing = sharing == Sharing()
        return replace(task, sharing=None if shares_nothing else sharing)

    def has_fitted_steps_for(self, task: FitTask) -> bool:
        """Whether every step of a Pipeline but the last is already fitted on the task's fold."""
        if len(self._step_keys) != self._count_first_steps():
            return False
        return all((key, task.fold) in self._trainer.kept for key in self._step_keys)

    def take_fitted_steps(self, result: FitResult) -> None:
        """Keep the steps that a worker fitted and sent back with a result, if it sent any."""
        if result.details:
            self._trainer.kept.add_steps(result.details)

    def keep_for_later_calls(self) -> None:
        """Put what this call has used and built in the process's store."""
        _store.keep(self._trainer.kept, self._limit_bytes)

    def _can_reuse(self) -> bool:
        """Whether the model has anything to keep: a Pipeline's first steps, or a booster's bins.

        Nothing is kept for a model that transforms its target.
        """
        if self._model.outer_target or self._model.inner_target:
            return False
        strategy = strategy_of(self._model.final)
        has_bins = bool(strategy and strategy.runs_on_threads)
        return self._count_first_steps() > 0 or has_bins

    def _count_first_steps(self) -> int:
        """Count a Pipeline's steps before the last. A bare model has none."""
        pipeline = self._model.pipeline
        return len(pipeline.steps) - 1 if pipeline else 0

    def _make_keys(self, data_key: str) -> None:
        """Set the keys of the Pipeline's first steps and of the binned rows, from that of the data.

        Each key is a hash that includes the one before, as each thing is built from the one before.
        """
        step_count = self._count_first_steps()
        self._step_keys = list(self._keys_of_steps(data_key))
        self._stages = [Stage(end, key) for end, key in enumerate(self._step_keys, start=1)]
        if len(self._step_keys) < step_count:
            # The other steps have no hash. A number as their key holds only within this call.
            self._stages.append(Stage(end=step_count, key=0))
            return
        if not step_count:
            self._rows_key = data_key

        final = self._model.final
        strategy = strategy_of(final)
        if strategy and strategy.runs_on_threads:
            params = final.get_params()
            settings = {name: repr(value) for name, value in params.items() if value is not None}
            # This has only the settings on which the bins depend, so other settings share the key.
            binning_settings = strategy.keys(settings).data
            input_key = self._step_keys[-1] if step_count else data_key
            self._bins_key = key_in_this_process(
                (input_key, type(final).__name__, binning_settings)
            )

    def _keys_of_steps(self, data_key: str) -> Iterator[str]:
        """Yield a key for each step before the last: a hash of the step and of all before it.

        Stop at the first step that may depend on something else, such as a file.
        """
        if not self._model.pipeline:
            return
        key: str | None = data_key
        for step in self._model.pipeline.steps[:-1]:
            key = key_in_this_process((key, step))
            if key is None:
                return
            yield key


def _key_of_data(trainer: CrossValidation) -> str | None:
    """Hash a trainer's data, folds and settings, or return None if they can't be pickled.

    Every value is hashed, so that a change in place is noticed.
    """
    folds = trainer.folds
    hold_outs = trainer.early_stopping.hold_outs if trainer.early_stopping else None
    content = (
        (folds.X, folds.y, folds.splits, folds.fit_params),
        hold_outs,
        # The class that changes the target, if any, and whether steps see the same rows twice.
        (trainer.wrapper, trainer.scoring.predicts_rows_again, sklearn.get_config()),
        threading.get_ident(),  # Two threads must not train on the same binned rows at once.
    )

    hasher = _Sha256()
    with suppress(Exception):
        # With the callback, arrays are hashed where they lie, and are not copied.
        pickle.dump(
            content, hasher, protocol=5, buffer_callback=lambda buffer: hasher.write(buffer.raw())
        )
        return hasher.digest.hexdigest()
    return None


class _Sha256:
    """A file-like object that hashes what a pickler writes to it."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, content: Any) -> None:
        self.digest.update(content)


def _note_as_seen(key: str) -> bool:
    """Note the hash of a call's data, and return whether a recent call had the same."""
    if len(_seen_keys) > _MAX_SEEN_KEYS:
        _seen_keys.clear()
    was_seen = key in _seen_keys
    _seen_keys.add(key)
    return was_seen
