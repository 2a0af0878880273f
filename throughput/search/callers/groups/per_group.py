"""Trains the models of `PerGroup` that are not cached."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import sklearn

from throughput.data.dataset import size_of
from throughput.data.groups import Partition, Rows, take_all
from throughput.errors import MeasurementError
from throughput.models.model_file import ModelFile
from throughput.models.plain_arrays import as_plain_arrays
from throughput.records.run import GroupFitted, Span
from throughput.search.cache.models import ModelCache
from throughput.search.callers.groups.estimators import PlainFits, takes_threads
from throughput.search.callers.groups.source import LargestFirst
from throughput.search.callers.groups.trainer import group_record
from throughput.search.callers.verbose import Bar
from throughput.search.engine import driver
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Where, Work, drawn_in_order
from throughput.search.engine.tasks import FitResult
from throughput.state.seeds import Seeds
from throughput.workloads.layout_params import devices_in, names_a_card

_SAMPLED_ROWS = 100


class GroupFits:
    """After `train`, each of its groups is in `records`, and in `places` if it has a model."""

    def __init__(
        self,
        estimator: Any,
        fit_params: Mapping[str, Any],
        partition: Partition,
        data: Rows,
        where: Where,
    ) -> None:
        """The parameters of `fit` that have a value for each row are in `data`."""
        self._estimator = estimator
        self._fit_params = dict(fit_params)
        self._partition = partition
        self._data = data
        self._where = where
        arrays = as_plain_arrays(estimator, data)
        self._sent = arrays or data
        names = data["X"].columns.to_numpy(object) if arrays else None
        some_rows = take_all(data, slice(_SAMPLED_ROWS))
        self._trainer = PlainFits(estimator, fit_params, names, some_rows)
        self._cache: ModelCache | None = None
        self.records: dict[int, GroupFitted] = {}
        self.places: dict[int, tuple[ModelFile, Span]] = {}

    def train(self, groups: Collection[int], cache: Path | None, verbose: int) -> None:
        if cache:
            self._take_cached(cache, groups)
        if not (missing := [group for group in groups if group not in self.records]):
            return
        settings = self._estimator.get_params()
        trainer = self._trainer
        trainer.seed = Seeds.of_global_state()
        trainer.watches_variables = not self._where.asks_for_workers
        lends = partial(takes_threads, self._estimator)
        work = Work(
            trainer,
            LargestFirst(self._partition, self._sent, missing, takes_threads=lends),
            self._store,
            devices=set(devices_in(settings)),
            needs=Needs(
                data_bytes=size_of(self._data["X"]) // len(self._partition.sizes),
                has_own_card=names_a_card(settings),
                caller_only=drawn_in_order(trainer),
                # A crash in the user's own code must fail one group, and not end the caller.
                needs_workers=not trainer.references.is_library_code,
            ),
        )
        if self._cache:
            work.on_unlike_libraries = self._cache.folder.stop_keeping
        with ExitStack() as stack:
            if verbose:
                work.progress = stack.enter_context(closing(Bar(len(missing), "models")))
            driver.train(work, self._where)
        trainer.seed.move_on(trainer.references.may_use_pythons_generator)

    def _take_cached(self, folder: Path, groups: Collection[int]) -> None:
        on_gpu = bool(self._where.layout and self._where.layout.gpus)
        common = self._estimator, self._fit_params, sklearn.get_config(), on_gpu
        # Only the user's own code might read the index, which a new row moves for all after it.
        with_index = not self._trainer.references.is_library_code
        self._cache = ModelCache(folder, common, self._partition, self._data, with_index)
        for group in groups:
            if found := self._cache.find(group):
                self.records[group] = GroupFitted(group, found.entry.seconds)
                self.places[group] = found.file, found.entry.span

    @cached_property
    def _file(self) -> ModelFile:
        """Where new models go."""
        return self._cache.new_file() if self._cache else ModelFile()

    def _store(self, results: list[FitResult]) -> None:
        trained = [result for result in results if result.returned]
        groups = [result.record.candidate for result in trained]
        try:
            spans = self._file.append([result.returned or b"" for result in trained])
            if self._cache:
                self._cache.note(groups, spans, [result.record.seconds for result in trained])
        except OSError as error:
            folder = self._cache.folder.path if self._cache else gettempdir()
            raise MeasurementError(f"can't save models in {folder}: {error.strerror}") from None
        self.places |= {
            group: (self._file, span) for group, span in zip(groups, spans, strict=True)
        }
        for result in results:
            self.records[result.record.candidate] = group_record(result)
            result.show()
