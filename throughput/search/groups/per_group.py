"""Trains the models of `PerGroup` that are not cached, and picks where to do so."""

import multiprocessing
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple

import sklearn
from msgspec.structs import replace

from throughput.data.groups import Partition, Rows
from throughput.errors import MeasurementError
from throughput.models.model_file import ModelFile
from throughput.models.plain_arrays import as_plain_arrays
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.run import GroupFitted, Span
from throughput.search import caught_warnings
from throughput.search.backends.in_process import CallerBackend
from throughput.search.backends.pool import PoolBackend
from throughput.search.backends.processes import guess_layout, worker_for_each_card
from throughput.search.engine import run_search
from throughput.search.groups.cache import ModelCache, warn_not_cached
from throughput.search.groups.estimators import PlainFits, takes_threads
from throughput.search.groups.source import LargestFirst
from throughput.search.groups.trainer import group_record
from throughput.search.joblib_fits import joblib_is_configured
from throughput.search.progress import Progress
from throughput.search.tasks import FitResult
from throughput.search.verbose import Bar
from throughput.workloads.layout_params import devices_in, names_a_card, require_layout_for


class Where(NamedTuple):
    """The machine, and the user's choice of a layout and a cluster."""

    machine: Machine
    layout: Layout | None
    scheduler: Any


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
        self._estimator, self._fit_params, self._where = estimator, dict(fit_params), where
        self._partition, self._data = partition, data
        arrays = as_plain_arrays(estimator, data)
        names = data["X"].columns.to_numpy(object) if arrays else None
        self._sent, self._trainer = arrays or data, PlainFits(estimator, fit_params, names)
        self._in_caller: Callable[[Callable[[], object]], object] = lambda call: call()
        self._use_cache(None)
        self.records: dict[int, GroupFitted] = {}
        self.places: dict[int, tuple[ModelFile, Span]] = {}

    def train(self, groups: Collection[int], cache: Path | None, verbose: int) -> None:
        if cache:
            self._take_cached(cache, groups)
        if not (missing := [group for group in groups if group not in self.records]):
            return
        lends = partial(takes_threads, self._estimator)
        source = LargestFirst(self._partition, self._sent, missing, takes_threads=lends)
        with ExitStack() as stack:
            progress = Progress()
            if verbose:
                progress = stack.enter_context(closing(Bar(len(missing), "models")))
            self._run(source, progress)

    def _take_cached(self, folder: Path, groups: Collection[int]) -> None:
        on_gpu = bool(self._where.layout and self._where.layout.gpus)
        common = self._estimator, self._fit_params, sklearn.get_config(), on_gpu
        # Only the user's own code might read the index, which a new row moves for all after it.
        with_index = not self._trainer.is_known_code
        if cache := ModelCache.open(folder, common, self._partition, self._data, with_index):
            self._use_cache(cache)
            for group in groups:
                if found := cache.find(group):
                    self.records[group] = GroupFitted(group, found.entry.seconds)
                    self.places[group] = found.file, found.entry.span

    def _use_cache(self, cache: ModelCache | None) -> None:
        """Choose where new models go."""
        self._cache, self._file = cache, cache.file if cache else ModelFile()

    def _run(self, source: LargestFirst, progress: Progress) -> None:
        (machine, layout, scheduler), trainer = self._where, self._trainer
        tasks, settings = source.remaining().tasks, self._estimator.get_params()
        devices = set(devices_in(settings))
        require_layout_for(devices, layout)
        if scheduler is not None:
            from throughput.search.backends.cluster import on_cluster

            with on_cluster(scheduler, layout, trainer, tasks, "gpu" in devices) as cluster:
                if self._cache and cluster.has_unlike_libraries:
                    warn_not_cached("the cluster's libraries are not the same as this process's")
                    self._use_cache(None)
                source.set_layout(cluster.layout)
                return run_search(source, cluster, self._store, progress)

        # A process of a pool, or of joblib, has only a share of the machine.
        stays = multiprocessing.parent_process() is not None or joblib_is_configured()
        if "gpu" in devices and not layout and not stays:
            from throughput.machine.gpus import find_gpus

            machine = replace(machine, gpus=find_gpus())
            if not names_a_card(settings):
                layout = worker_for_each_card(machine, machine.whole_cores, tasks)
            stays = not layout
        if stays and not layout:
            return run_search(source, CallerBackend(trainer.in_caller()), self._store, progress)

        chosen = layout or Layout(guess_layout(machine, tasks, 0).workers, pin=False)
        source.set_layout(chosen)
        source.lendable_cpus = 0 if layout else machine.whole_cores
        # A crash in the user's own code must fail one group, and not end the caller.
        is_main = threading.current_thread() is threading.main_thread()
        trains_too = not layout and trainer.is_known_code and is_main
        callers_trainer = trainer.in_caller() if trains_too else None
        pool = PoolBackend(machine, chosen, trainer, not layout, callers_trainer)
        self._in_caller = pool.in_caller
        return pool.run(partial(run_search, source, pool, self._store, progress))

    def _store(self, results: list[FitResult]) -> None:
        trained = [result for result in results if result.returned]
        groups = [result.record.candidate for result in trained]
        try:
            spans = self._file.append([result.returned or b"" for result in trained])
            if self._cache:
                self._cache.note(groups, spans, [result.record.seconds for result in trained])
        except OSError as error:
            folder = self._cache.folder if self._cache else gettempdir()
            raise MeasurementError(f"can't save models in {folder}: {error.strerror}") from None
        self.places |= {
            group: (self._file, span) for group, span in zip(groups, spans, strict=True)
        }
        for result in results:
            self.records[result.record.candidate] = group_record(result)
            result.print_output()
            if result.warnings:
                self._in_caller(partial(caught_warnings.show, result.warnings))
