"""Stores what comes back of a sweep's models: records, output, returned values and warnings.

A candidate is one combination of parameters, and a fit is one candidate on one fold. A screen is a
quick version of a candidate, whose score only decides whether that one gets real fits.
"""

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

# In a run's folder: the log of what models print, and the folder of what they return.
OUTPUT = "output.log"
RETURNED = "results"
_MAX_WARNINGS = 5
_MAX_EXAMPLE_CHARACTERS = 300


class ResultStore(ABC):
    """Writes a sweep's results to its run's folder, and counts them.

    `total`, `trained` and `failed` are counts of its `unit`, such as "fit".
    """

    unit: str

    def __init__(self, writer: store.RunWriter, total: int, trained: int) -> None:
        self._writer = writer
        self.total = total
        self.trained = trained
        self.failed = 0
        self._warning_counts = Counter[str]()
        self._warning_examples: dict[str, str] = {}

    @abstractmethod
    def add(self, results: list[FitResult]) -> None:
        """Store some results.

        The records go last, so that a model counts as done only when all of it is on disk.
        """

    def warnings(self) -> Iterator[str]:
        """Yield a sentence on each of the commonest categories of warning, with an example."""
        for name, count in self._warning_counts.most_common(_MAX_WARNINGS):
            on_one_line = " ".join(self._warning_examples[name].split())
            example = on_one_line[:_MAX_EXAMPLE_CHARACTERS]
            yield f"{plural(count, self.unit)} gave a {name}, such as: {example}"

    @abstractmethod
    def _title(self, number: int) -> str:
        """Name a candidate or a group in the log."""

    def _count(self, records: Sequence[Fitted | GroupFitted]) -> None:
        failed = sum(bool(record.error) for record in records)
        self.failed += failed
        self.trained += len(records) - failed

    def _keep_output(self, results: Sequence[FitResult]) -> None:
        """Append what the models printed to the log, and count their warnings by category."""
        printed = [result for result in results if result.output or result.error_output]
        if printed:
            path = self._writer.folder / OUTPUT
            with self._writer.writing(), store.open_private(path, "ab") as log:
                log.writelines(map(self._log_entry, printed))

        for result in results:
            # The first message of each category is its example.
            messages = {
                warning.category_name: warning.message for warning in reversed(result.warnings)
            }
            self._warning_counts.update(messages.keys())
            self._warning_examples = messages | self._warning_examples

    def _log_entry(self, result: FitResult) -> bytes:
        """Return what one model printed, under a line that names it."""
        title = f"==> {self._title(result.record.candidate)} <==\n"
        printed = result.output + result.error_output
        return title.encode() + printed.removesuffix(b"\n") + b"\n"


class CandidateStore(ResultStore):
    """The store of a sweep without groups, which has a fit for each candidate and fold."""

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
        """Store each fit's output, returned value and record. Of a screen, store only the score."""
        candidate_count = len(self._candidates)
        # A screen comes back under its candidate's number plus the number of candidates.
        screens = [
            Screened(
                result.record.candidate - candidate_count, result.record.results.get("test_score")
            )
            for result in results
            if result.record.candidate >= candidate_count
        ]
        fits = [result for result in results if result.record.candidate < candidate_count]

        self._keep_output(fits)
        # `writing` turns an OSError into an error that names the run's folder.
        with self._writer.writing():
            records = [self._save_returned(fit) for fit in fits]
        self._writer.append(*records, *screens)
        self._count(records)

    def _title(self, number: int) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._candidates[number].items())

    def _save_returned(self, result: FitResult) -> Fitted:
        """Save what a model returned, if anything, and return its record, naming that file."""
        if result.returned is None:
            return result.record
        name = f"{RETURNED}/{result.record.candidate}.joblib"
        (self._writer.folder / RETURNED).mkdir(mode=0o700, exist_ok=True)
        with store.open_private(self._writer.folder / name, "wb") as file:
            file.write(result.returned)
        return replace(result.record, result_file=name, result_checksum=zlib.crc32(result.returned))
