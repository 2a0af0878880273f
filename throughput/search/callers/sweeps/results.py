"""Stores what comes back of a sweep's models: records, output, returned values and warnings."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from throughput import store
from throughput.analysis.sweep import folds_of
from throughput.records.run import (
    Fitted,
    GroupFitted,
    Screened,
    SweepManifest,
    SweepRecord,
    trained_fits,
)
from throughput.search.engine.tasks import FitResult
from throughput.units import plural

OUTPUT, RETURNED = "output.log", "results"
_MAX_WARNINGS = 5


class ResultStore(ABC):
    """It counts its `unit`: how many there are in all, and how many were trained or have failed."""

    unit: str

    def __init__(self, writer: store.RunWriter, total: int, trained: int) -> None:
        self._writer = writer
        self.total = total
        self.trained = trained
        self.failed = 0
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    @abstractmethod
    def add(self, results: list[FitResult]) -> None:
        """The records go last, so that a model counts as done only when all of it is on disk."""

    def warnings(self) -> Iterator[str]:
        for name, count in self._counts.most_common(_MAX_WARNINGS):
            example = " ".join(self._examples[name].split())[:300]
            yield f"{plural(count, self.unit)} gave a {name}, such as: {example}"

    @abstractmethod
    def _title(self, number: int) -> str:
        """Name a candidate or a group in the log."""

    def _count(self, records: Sequence[Fitted | GroupFitted]) -> None:
        failed = sum(bool(record.error) for record in records)
        self.failed += failed
        self.trained += len(records) - failed

    def _keep_output(self, results: Sequence[FitResult]) -> None:
        if printed := [result for result in results if result.output or result.error_output]:
            path = self._writer.folder / OUTPUT
            with self._writer.writing(), store.open_private(path, "ab") as log:
                log.writelines(map(self._entry, printed))
        for result in results:
            messages = {own.category_name: own.message for own in reversed(result.warnings)}
            self._counts.update(messages.keys())
            self._examples = messages | self._examples

    def _entry(self, result: FitResult) -> bytes:
        title = f"==> {self._title(result.record.candidate)} <==\n"
        printed = result.output + result.error_output
        return title.encode() + printed.removesuffix(b"\n") + b"\n"


class CandidateStore(ResultStore):
    unit = "fit"

    def __init__(
        self,
        writer: store.RunWriter,
        manifest: SweepManifest,
        records: Sequence[SweepRecord],
        candidates: Sequence[dict[str, Any]],
    ) -> None:
        total = len(candidates) * folds_of(manifest.about.experiment)
        super().__init__(writer, total, len(trained_fits(records)))
        self._candidates = candidates

    def add(self, results: list[FitResult]) -> None:
        count = len(self._candidates)
        screens = [
            Screened(own.record.candidate - count, own.record.results.get("test_score"))
            for own in results
            if own.record.candidate >= count
        ]
        results = [result for result in results if result.record.candidate < count]
        self._keep_output(results)
        with self._writer.writing():
            records = list(map(self._record, results))
        self._writer.append(*records, *screens)
        self._count(records)

    def _title(self, number: int) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._candidates[number].items())

    def _record(self, result: FitResult) -> Fitted:
        if result.returned is None:
            return result.record
        name = f"{RETURNED}/{result.record.candidate}.joblib"
        (self._writer.folder / RETURNED).mkdir(mode=0o700, exist_ok=True)
        with store.open_private(self._writer.folder / name, "wb") as file:
            file.write(result.returned)
        return replace(result.record, result_file=name, result_checksum=zlib.crc32(result.returned))
