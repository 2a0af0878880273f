"""Turns a sweep with `by` into its groups, their trainer and their tasks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from throughput.analysis.groups import numbers_to_train
from throughput.data.dataset import fingerprint, size_of
from throughput.data.groups import Partition, Rows, as_series, take_all
from throughput.data.table import KeyedFrame, Table
from throughput.errors import InputError, located
from throughput.models.group_header import Header
from throughput.records.experiment import SweepSection
from throughput.records.run import ALL_ROWS, DataSummary, SweepRecord, latest_fits
from throughput.search.callers.groups.choices import Choice, earlier_choices
from throughput.search.callers.groups.source import GroupStages, LargestFirst
from throughput.search.callers.groups.trainer import GroupTrainer
from throughput.workloads.base import EstimatorWorkload

if TYPE_CHECKING:
    from throughput.search.callers.sweeps.table import TableSearch


class GroupPlan(NamedTuple):
    """`source` takes the run's records, and the number of workers. `work` is a whole group's."""

    header: Header
    columns: tuple[str, ...]
    partition: Partition
    rows: Rows
    work: Callable[[int], Any]
    data: DataSummary
    trainer: GroupTrainer
    source: Callable[[Sequence[SweepRecord], int], LargestFirst]

    @property
    def sizes(self) -> list[int]:
        return self.partition.sizes


def plan_searches(
    search: "TableSearch",
    table: Table,
    workload: EstimatorWorkload,
    section: SweepSection,
    candidates: Sequence[dict[str, Any]],
    folder: Path,
) -> GroupPlan:
    """All rows are encoded once, so that each group has the same features."""
    from sklearn.base import clone

    from throughput.models.encoding import Encoding
    from throughput.models.libraries import encoded_column
    from throughput.search.callers.groups.estimators import takes_threads
    from throughput.search.callers.groups.folds import fold_roles
    from throughput.search.callers.groups.searches import (
        GroupSearch,
        GroupSearchTrainer,
        SearchSettings,
        Whole,
    )

    def choice_of(params: dict[str, Any], rounds: int | None = None) -> Choice:
        stops_again = section.early_stopping_rounds and not section.retrain
        return Choice(params, workload.estimator_params(params), None if stops_again else rounds)

    folds, has_classes = search.folds, search.summary.task != "regression"
    keys = list(map(as_series, table.keys))
    keeps_together = getattr(section.split, "groups", None) is not None
    if keeps_together and table.split_by and any(key.name == table.split_by.name for key in keys):
        raise InputError("sweep.split: a group would have no rows to test on; name another column")
    partition, columns = Partition.by(keys), tuple(column.name for column in table.keys)
    choice_for = _choices(section, folder, columns, partition, choice_of)
    encoder = clone(folds.encoder).set_params(fill=False)
    data: dict[str, Any] = {
        "X": encoder.fit_transform(folds.X),
        "y": folds.y,
        "roles": fold_roles(section, partition, folds.y, has_classes, table.split_by),
        "group": partition.group_of_each_row(),
    }
    if folds.weights is not None:
        data["weights"] = folds.weights
    if table.split_by:
        data["split_groups" if keeps_together else "time"] = table.split_by.array
    classes = np.unique(search.labels) if has_classes else None
    settings = SearchSettings(
        estimator=search.estimator,
        for_two_classes=workload.estimator(candidates[0], 2) if has_classes else None,
        wrapper=search.wrapper,
        saved_wrapper=search.saved_wrapper,
        scorer=search.scorer,
        is_log_loss=section.scoring == "neg_log_loss",
        has_classes=has_classes,
        labels=None if folds.y is search.labels else classes,
        weights_key=folds.weights_key,
        fill=folds.encoder.fill,
        candidates=list(map(choice_of, candidates)),
        section=section,
    )

    def stages(group: int, max_parts: int) -> GroupStages:
        rows: Rows = data if group == ALL_ROWS else take_all(data, partition.rows_of(group))
        return GroupSearch(settings, group, rows).stages(choice_for(group), max_parts)

    def work(group: int) -> Whole:
        return Whole(choice_for(group))

    def source(records: Sequence[SweepRecord], workers: int) -> LargestFirst:
        return LargestFirst(
            partition,
            data,
            _missing(partition, section, records, has_all_rows=True),
            workers,
            work=work,
            stages=stages,
            takes_threads=partial(takes_threads, search.estimator),
        )

    _require_a_group(partition, section)
    key_encoding = Encoding(
        columns=[
            replace(encoded_column(own.name, own), levels=list(own.levels)) for own in table.keys
        ],
        missing=encoder.template.missing,
        headerless=encoder.template.headerless,
    )
    has_probabilities = hasattr(search.estimator, "predict_proba")
    header = Header(partition.keys, key_encoding, encoder, classes, has_probabilities)
    own_data = fingerprint(np.array([search.summary.fingerprint]), *keys)
    summary = replace(search.summary, fingerprint=own_data)
    trainer = GroupSearchTrainer(settings)
    return GroupPlan(header, columns, partition, data, work, summary, trainer, source)


def plan_functions(
    keyed: KeyedFrame, section: SweepSection, candidates: Sequence[dict[str, Any]], folder: Path
) -> GroupPlan:
    from throughput.search.callers.groups.functions import GroupFunctions

    def choice_of(params: dict[str, Any], rounds: int | None = None) -> Choice:
        return Choice(params, params)

    frame, keys, target, y = keyed
    partition, columns = Partition.by([frame[key] for key in keys]), tuple(map(str, keys))
    _require_a_group(partition, section)
    choice_for = _choices(section, folder, columns, partition, choice_of)
    data = {"frame": frame} | ({} if y is None else {"y": y})

    def source(records: Sequence[SweepRecord], workers: int) -> LargestFirst:
        missing = _missing(partition, section, records, has_all_rows=False)
        return LargestFirst(partition, data, missing, workers, work=choice_for)

    not_features = [*keys, *([] if target is None else [target])]
    features = [position for position, name in enumerate(frame) if name not in not_features]
    content = fingerprint(frame, y)
    summary = DataSummary(len(frame), len(features), None, None, content, size_of(frame))
    trainer = GroupFunctions(
        list(map(choice_of, candidates)),
        features,
        has_plain_keys=not isinstance(section.by, tuple),
        lower_is_better=section.direction == "minimize",
    )
    header = Header(partition.keys)
    return GroupPlan(header, columns, partition, data, choice_for, summary, trainer, source)


def _require_a_group(partition: Partition, section: SweepSection) -> None:
    if (largest := max(partition.sizes)) < section.min_rows:
        raise InputError(f"sweep.min_rows: the largest group has only {largest:,}; lower this")


def _choices(
    section: SweepSection,
    folder: Path,
    columns: Sequence[str],
    partition: Partition,
    choice_of: Callable[[dict[str, Any], int | None], Choice],
) -> Callable[[int], Choice | None]:
    """A new group is searched or, with `retrain` or no `params`, takes the choice for all rows."""
    if section.params_from is None:
        return lambda group: None
    with located("sweep.params_from"):
        run = folder / Path(section.params_from).expanduser()
        chosen = earlier_choices(run, columns, partition.keys, choice_of)
    for_new = None if section.params and not section.retrain else chosen.get(ALL_ROWS)
    return lambda group: chosen.get(group, for_new)


def _missing(
    partition: Partition, section: SweepSection, records: Sequence[SweepRecord], has_all_rows: bool
) -> list[int]:
    done = {group for group, fit in latest_fits(records).items() if not fit.error}
    wanted = numbers_to_train(partition.sizes, section, has_all_rows)
    return [group for group in wanted if group not in done]
