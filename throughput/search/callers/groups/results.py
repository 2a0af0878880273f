"""Stores the results of a sweep by groups, whose models all go into one file."""

import pickle
from collections.abc import Sequence

from msgspec.structs import replace

from throughput import store
from throughput.analysis.groups import numbers_to_train
from throughput.analysis.sweep import is_search
from throughput.data.groups import as_stored
from throughput.errors import InputError
from throughput.models.encoding import Encoding
from throughput.models.group_header import Header
from throughput.models.model_file import ModelFile
from throughput.records.run import (
    ALL_ROWS,
    Groups,
    SweepManifest,
    SweepRecord,
    groups_in,
    latest_fits,
)
from throughput.search.callers.groups.plan import GroupPlan
from throughput.search.callers.groups.source import is_part
from throughput.search.callers.groups.trainer import group_record
from throughput.search.callers.sweeps.results import ResultStore
from throughput.search.engine.tasks import FitResult


class GroupStore(ResultStore):
    """Making one records the groups, unless the run has them already with a whole header."""

    unit = "model"

    def __init__(
        self,
        writer: store.RunWriter,
        manifest: SweepManifest,
        records: Sequence[SweepRecord],
        plan: GroupPlan,
    ) -> None:
        self._file = ModelFile(writer.folder / store.MODELS)
        groups = groups_in(records)
        if groups and self._file.is_whole(groups.header):
            _require_same_features(pickle.loads(self._file.read(groups.header)), plan.header)
        else:
            with writer.writing():
                (span,) = self._file.append([pickle.dumps(plan.header)])
            groups = Groups(plan.columns, list(map(as_stored, plan.header.keys)), plan.sizes, span)
            writer.append(groups)
        self._groups = groups
        experiment = manifest.about.experiment
        assert experiment.sweep
        wanted = numbers_to_train(groups.rows, experiment.sweep, is_search(experiment))
        trained = sum(not fit.error for fit in latest_fits(records).values())
        super().__init__(writer, len(wanted), trained)

    def add(self, results: list[FitResult]) -> None:
        self._keep_output(results)
        results = [result for result in results if not is_part(result)]
        if not results:
            return
        with self._writer.writing():
            spans = iter(self._file.append([own.returned for own in results if own.returned]))
        records = [
            replace(group_record(own), model=next(spans) if own.returned else None)
            for own in results
        ]
        self._writer.append(*records)
        self._count(records)

    def _title(self, number: int) -> str:
        if number == ALL_ROWS:
            return "rows=all"
        key = zip(self._groups.columns, self._groups.keys[number], strict=True)
        return ", ".join(f"{name}={value}" for name, value in key)


def _require_same_features(stored: Header, current: Header) -> None:
    """A change of code may have led to another encoding, and one encoder serves all models."""
    if _features_of(stored) != _features_of(current):
        raise InputError(
            "can't resume, because the estimator now takes its features in another form than the "
            "finished models did; start a new run with another --out"
        )


def _features_of(header: Header) -> Encoding | None:
    """Whether dates had a time zone changes no feature, and the first runs did not record it."""
    if not header.encoder:
        return None
    encoding = header.encoder.encoding_
    return replace(encoding, columns=[replace(own, has_zone=None) for own in encoding.columns])
