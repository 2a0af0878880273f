"""Stores the results of a sweep by groups, whose models all go into one file.

A group is the rows that share a key, and `ALL_ROWS` numbers the model of every row. A span is a
pickle's place in the file. The file's header has the keys, and the encoder of the features.
"""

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
    """Writes each group's model and record to a sweep's run folder.

    Making one stores the groups' keys, and the header that all their models share. A resumed run
    that has those intact keeps them.
    """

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
            stored_header = pickle.loads(self._file.read(groups.header))
            _require_same_features(stored_header, plan.header)
        else:
            with writer.writing():
                (span,) = self._file.append([pickle.dumps(plan.header)])
            keys = [as_stored(key) for key in plan.header.keys]
            groups = Groups(plan.columns, keys, plan.sizes, span)
            writer.append(groups)
        self._groups = groups
        experiment = manifest.about.experiment
        assert experiment.sweep
        wanted = numbers_to_train(groups.rows, experiment.sweep, is_search(experiment))
        trained = sum(not fit.error for fit in latest_fits(records).values())
        super().__init__(writer, len(wanted), trained)

    def add(self, results: list[FitResult]) -> None:
        """Store a batch's models, and then their records.

        A large group's search is divided into parts, which make no model. Of those, only what was
        printed and warned of is kept.
        """
        self._keep_output(results)
        results = [result for result in results if not is_part(result)]
        if not results:
            return

        models = [result.returned for result in results if result.returned]
        with self._writer.writing():
            spans = iter(self._file.append(models))

        records = []
        for result in results:
            span = next(spans) if result.returned else None
            records.append(replace(group_record(result), model=span))
        self._writer.append(*records)
        self._count(records)

    def _title(self, number: int) -> str:
        """Name a group in the log of what the models printed, as in "store=3"."""
        if number == ALL_ROWS:
            return "rows=all"
        key = zip(self._groups.columns, self._groups.keys[number], strict=True)
        return ", ".join(f"{name}={value}" for name, value in key)


def _require_same_features(stored: Header, current: Header) -> None:
    """Refuse to resume a run whose stored models took their features in another encoding.

    A change of code may have led to that, and one encoder serves all the models.
    """
    if _comparable_encoding(stored) != _comparable_encoding(current):
        raise InputError(
            "can't resume, because the estimator now takes its features in another form than the "
            "finished models did; start a new run with another --out"
        )


def _comparable_encoding(header: Header) -> Encoding | None:
    """Return a header's encoding, if it has one, without whether its dates had a time zone.

    That changes no feature, and the first runs did not record it.
    """
    if not header.encoder:
        return None
    encoding = header.encoder.encoding_
    columns = [replace(column, has_zone=None) for column in encoding.columns]
    return replace(encoding, columns=columns)
