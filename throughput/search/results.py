"""Stores what comes back from a sweep's models: records, output, returned values and warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from throughput.records.run import Fitted
from throughput.search.work import FitResult
from throughput.store import RunWriter, open_private
from throughput.units import plural

OUTPUT, RETURNED = "output.log", "results"
_MAX_WARNINGS = 5


class ResultStore:
    def __init__(self, writer: RunWriter, candidates: Sequence[dict[str, Any]]) -> None:
        self._writer, self._candidates = writer, candidates
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def keep(self, results: list[FitResult]) -> None:
        """The records go last, so that a model counts as done only when all of it is on disk."""
        with self._writer.writing():
            if printed := [result for result in results if result.output]:
                with open_private(self._writer.folder / OUTPUT, "ab") as log:
                    log.writelines(map(self._entry, printed))
            records = list(map(self._record, results))
        self._writer.append(*records)
        for result in results:
            messages = {each.category_name: each.message for each in reversed(result.warnings)}
            self._counts.update(messages.keys())
            self._examples = messages | self._examples

    def warnings(self) -> Iterator[str]:
        for name, count in self._counts.most_common(_MAX_WARNINGS):
            example = " ".join(self._examples[name].split())[:300]
            yield f"{plural(count, 'fit')} gave a {name}, such as: {example}"

    def _entry(self, result: FitResult) -> bytes:
        params = self._candidates[result.record.candidate]
        title = ", ".join(f"{name}={value}" for name, value in params.items())
        return f"==> {title} <==\n".encode() + result.output.removesuffix(b"\n") + b"\n"

    def _record(self, result: FitResult) -> Fitted:
        if result.returned is None:
            return result.record
        name = f"{RETURNED}/{result.record.candidate}.joblib"
        (self._writer.folder / RETURNED).mkdir(mode=0o700, exist_ok=True)
        with open_private(self._writer.folder / name, "wb") as file:
            file.write(result.returned)
        return replace(result.record, result_file=name)
