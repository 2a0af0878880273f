"""Trains the models of `PerGroup` that are not cached."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import sklearn
from sklearn.base import is_classifier

from throughput.data.dataset import size_of
from throughput.data.groups import Partition, Rows, split_params, take, take_all
from throughput.errors import MeasurementError
from throughput.models.model_file import ModelFile
from throughput.models.plain_arrays import as_plain_arrays
from throughput.records.run import ALL_ROWS, GroupFitted, Span
from throughput.search.cache.keys import deciding_seed
from throughput.search.cache.models import ModelCache
from throughput.search.callers.devices import devices_of
from throughput.search.callers.groups.estimators import FitOptions, PlainFits, takes_threads
from throughput.search.callers.groups.eval_sets import Divide, EvalSets
from throughput.search.callers.groups.source import LargestFirst
from throughput.search.callers.groups.trainer import group_record
from throughput.search.callers.verbose import Bar
from throughput.search.engine import driver
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Where, Work, drawn_in_order
from throughput.search.engine.tasks import FitResult
from throughput.search.training.early_stopping import require_stoppable
from throughput.state.seeds import Seeds

_SAMPLED_ROWS = 100
_NO_EVAL_ROWS = "an evaluation set has no rows of this group and its classes"


class GroupFits:
    """After `train`, each of its groups is in `records`, and in `spans` if it has a model.

    `cached` has those whose models came from the cache.
    The models are in `file`, which is temporary, so that they depend on no folder.
    """

    def __init__(
        self,
        estimator: Any,
        data: Rows,
        fit_params: Mapping[str, Any],
        partition: Partition,
        divide: Divide,
        where: Where,
        options: FitOptions,
    ) -> None:
        """`data` has "X", and perhaps "y". `divide` is for the evaluation sets."""
        self._estimator = estimator
        self._partition = partition
        self._where = where
        self._options = options
        if options.early_stopping_rounds:
            require_stoppable([estimator], fit_params)
        self._eval_sets = EvalSets(fit_params, divide)
        rest = {name: own for name, own in fit_params.items() if name not in self._eval_sets.names}
        by_row, others = split_params(rest, len(partition.order))
        self._data = {**by_row, **data}
        self._common_params = {name: own for name, own in fit_params.items() if name not in by_row}
        needs_frames = self._eval_sets.names or options.frame_kind
        arrays = None if needs_frames else as_plain_arrays(estimator, self._data)
        self._sent = arrays or self._data
        names = data["X"].columns.to_numpy(object) if arrays else None
        some_rows = take_all(self._data, slice(_SAMPLED_ROWS))
        self._trainer = PlainFits(estimator, others, names, some_rows, options)
        self._cache: ModelCache | None = None
        self.file = ModelFile()
        self.records: dict[int, GroupFitted] = {}
        self.spans: dict[int, Span] = {}
        self.cached: set[int] = set()

    def train(self, groups: Collection[int], cache: Path | None, verbose: int) -> None:
        trainer = self._trainer
        trainer.seed = Seeds.of_global_state()
        if cache:
            self._take_cached(cache, groups)
        for group in set(groups) - {ALL_ROWS} if self._eval_sets.names else ():
            if self._eval_sets.lacks(self._partition.keys[group], self._classes_of(group)):
                self.records[group] = GroupFitted(group, error=_NO_EVAL_ROWS)
        missing = [group for group in groups if group not in self.records]
        if missing:
            self._train_on_workers(missing, verbose)
        trainer.seed.move_on(trainer.references.may_use_pythons_generator)

    def _train_on_workers(self, groups: Collection[int], verbose: int) -> None:
        trainer = self._trainer
        trainer.watches_variables = not self._where.asks_for_workers
        lends = partial(takes_threads, self._estimator)
        work = Work(
            trainer,
            LargestFirst(
                self._partition, self._sent, groups, work=self._eval_params, takes_threads=lends
            ),
            self._store,
            needs=Needs(
                data_bytes=size_of(self._data["X"]) // len(self._partition.sizes),
                devices=devices_of([self._estimator], self._where.layout),
                caller_only=drawn_in_order(trainer),
                # A crash in the user's own code must fail one group, and not end the caller.
                needs_workers=not trainer.references.is_library_code,
            ),
        )
        if self._cache:
            work.on_unlike_libraries = self._cache.folder.stop_keeping
        with ExitStack() as stack:
            if verbose:
                work.progress = stack.enter_context(closing(Bar(len(groups), "models")))
            driver.train(work, self._where)

    def _eval_params(self, group: int) -> dict[str, Any]:
        if not self._eval_sets.names:
            return {}
        key = None if group == ALL_ROWS else self._partition.keys[group]
        return self._eval_sets.of(key, self._classes_of(group))

    def _classes_of(self, group: int) -> np.ndarray | None:
        y = self._data.get("y")
        if y is None or y.ndim != 1 or not is_classifier(self._estimator):
            return None
        return np.unique(take(y, self._partition.rows_of(group)))

    def _take_cached(self, folder: Path, groups: Collection[int]) -> None:
        common = {
            "estimator": self._estimator,
            "parameters": self._common_params,
            # The evaluation sets are hashed whole, so their rows must count with their keys.
            "keys": self._partition.keys if self._eval_sets.names else None,
            "configuration": sklearn.get_config(),
            "seed": deciding_seed(self._estimator),
            "frames": self._options.frame_kind and self._options.frame_kind.described(),
            "early stopping": self._options.early_stopping_rounds,
            "on a GPU": bool(self._where.layout and self._where.layout.gpus),
        }
        # Only the user's own code might read the index, which a new row moves for all after it.
        with_index = not self._trainer.references.is_library_code
        data = self._data
        if self._eval_sets.names:
            data = {**data, "group": self._partition.group_of_each_row()}
        self._cache = ModelCache(folder, common, self._partition, data, with_index)
        for group in groups:
            if found := self._cache.find(group):
                model, self.records[group] = found
                self.cached.add(group)
                self._add_models([group], [model])

    def _add_models(self, groups: Sequence[int], models: Sequence[bytes]) -> None:
        try:
            self.spans.update(zip(groups, self.file.append(models), strict=True))
        except OSError as error:
            reason = f"can't save models in {gettempdir()}: {error.strerror}"
            raise MeasurementError(reason) from None

    def _store(self, results: list[FitResult]) -> None:
        trained = [result for result in results if result.returned]
        groups = [result.record.candidate for result in trained]
        models = [result.returned or b"" for result in trained]
        if self._cache:
            self._cache.keep(list(map(group_record, trained)), models)
        self._add_models(groups, models)
        for result in results:
            self.records[result.record.candidate] = group_record(result)
            result.show()
