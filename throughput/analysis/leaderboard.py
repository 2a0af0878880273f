"""The standing of a sweep while it runs."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from throughput.analysis.candidates import candidates_of
from throughput.analysis.groups import numbers_to_train
from throughput.analysis.sweep import Candidate, best_first, candidate_row, folds_of, is_search
from throughput.records.run import (
    ALL_ROWS,
    Fitted,
    GroupFitted,
    Groups,
    SweepManifest,
    SweepRecord,
    latest_fits,
)

_LEADERS = 10


class Leaderboard:
    """The best candidates and the failures of a sweep so far, kept up to date model by model."""

    unit, noun = "fits", "candidate"

    def __init__(self, manifest: SweepManifest, run: str, records: Iterable[Fitted]) -> None:
        self.experiment, self.run = manifest.about.experiment, run
        assert self.experiment.sweep
        self._candidates = candidates_of(self.experiment)
        self._folds, self._order = folds_of(self.experiment), best_first(self.experiment.sweep)
        self._unfinished: dict[int, list[Fitted]] = defaultdict(list)
        self.best: list[Candidate] = []
        # By their cause: how many candidates failed, and the first of them.
        self.failures: dict[str | None, tuple[int, Candidate]] = {}
        self.fits, self.trained, self.failed = len(self._candidates) * self._folds, 0, 0
        self.add(records)

    def add(self, records: Iterable[Fitted]) -> None:
        for record in records:
            self.failed += bool(record.error)
            self.trained += not record.error
            self._unfinished[record.candidate].append(record)
            if len(self._unfinished[record.candidate]) == self._folds:
                fits = self._unfinished.pop(record.candidate)
                row = candidate_row(self._candidates[record.candidate], fits, self._folds)
                if row.status == "failed":
                    self._note_failure(row)
                elif row.score is not None:
                    self.best.append(row)
        self.best = heapq.nsmallest(_LEADERS, self.best, key=self._order)

    def _note_failure(self, row: Candidate) -> None:
        count, first = self.failures.get(row.cause, (0, row))
        self.failures[row.cause] = count + 1, first


class GroupBoard(Leaderboard):
    """Groups are no rivals, so it has no `best`. A failure has its key in the place of `params`."""

    unit, noun = "models", "group"

    def __init__(
        self, manifest: SweepManifest, run: str, groups: Groups, records: Iterable[SweepRecord]
    ) -> None:
        super().__init__(manifest, run, ())
        assert self.experiment.sweep
        wanted = numbers_to_train(groups.rows, self.experiment.sweep, is_search(self.experiment))
        self._groups, self.fits = groups, len(wanted)
        self.trained = sum(not fit.error for fit in latest_fits(records).values())

    def key(self, group: int) -> dict[str, Any]:
        if group == ALL_ROWS:
            return {"rows": "all"}
        return dict(zip(self._groups.columns, self._groups.keys[group], strict=True))

    def add_groups(self, records: Iterable[GroupFitted]) -> None:
        for record in records:
            self.failed += bool(record.error)
            self.trained += not record.error
            if record.error:
                self._note_failure(Candidate(self.key(record.group), "failed", cause=record.cause))
