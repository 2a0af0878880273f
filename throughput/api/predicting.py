"""What `throughput predict` does.

A sweep is a stored training job, which has saved its best model or one for each group of rows. A
row whose group has no model is predicted by the model of all rows, and its fallback reason says
why: the group was too small, failed, or is new.
"""

import csv
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import StringIO, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import Struct

from throughput.api.run import Sweep, load
from throughput.errors import InputError, MeasurementError
from throughput.records.experiment import DataSpec
from throughput.reporting.files import safe_csv_cell
from throughput.store import open_private

if TYPE_CHECKING:
    from throughput.models.saved import Predictions


class Predicted(Struct):
    """The JSON of `predict`. It holds the `predictions` only if they went to no file.

    `unseen` counts, by column, the cells with a category that training never saw. `empty_rows`
    counts the file's rows with every cell empty, which get a prediction too.
    """

    run: str
    out: str | None
    columns: list[str]
    rows: int = 0
    unseen: dict[str, int] = {}
    predictions: list[dict[str, Any]] | None = None
    # With a model for each group: how many rows took the model of all rows, by the reason.
    fallback_rows: dict[str, int] = {}
    empty_rows: int = 0


def predict_file(
    run: Path, data: Path, reading: DataSpec, out: Path | None, stream: IO[str] | None
) -> Predicted:
    """Predict the rows of the file `data` with the model of the sweep in the folder `run`.

    The predictions go as CSV to `out`, or else to `stream`. With neither, the result holds them.
    `reading` has options for reading `data`.
    """
    sweep = load(run)
    if not isinstance(sweep, Sweep):
        raise InputError(f"{run}: this run timed layouts and saved no model; give a sweep's")
    model = sweep._model

    headings = ["prediction", *(f"probability_{label}" for label in model.classes)]
    if sweep._summary.by:
        headings.append("fallback_reason")
    result = Predicted(str(run), str(out) if out else None, headings)
    if not out and not stream:
        result.predictions = []

    unseen = Counter[str]()
    fallback_rows = Counter[str]()
    with _output_file(out, stream) as file:
        for batch in model.predict_file(data, reading):
            columns = _columns_of(batch)
            if file:
                if not result.rows:
                    file.write(",".join(map(_csv_cell, headings)) + "\n")
                file.write(_csv_lines(columns))
            elif result.predictions is not None:
                rows = zip(*(column.tolist() for column in columns), strict=True)
                result.predictions += (dict(zip(headings, row, strict=True)) for row in rows)

            result.rows += len(batch.labels)
            result.empty_rows += batch.empty_rows
            unseen += batch.unseen
            if batch.fallback_reasons is not None:
                fallback_rows.update(reason for reason in batch.fallback_reasons.tolist() if reason)

    result.unseen = dict(unseen)
    result.fallback_rows = dict(fallback_rows)
    return result


def _columns_of(batch: "Predictions") -> list[np.ndarray]:
    """Return the columns to write: the labels, each class's probability, and fallback reasons."""
    columns = [batch.labels]
    if batch.probabilities is not None:
        columns.extend(batch.probabilities.T)
    if batch.fallback_reasons is not None:
        columns.append(batch.fallback_reasons)
    return columns


def _csv_lines(columns: list[np.ndarray]) -> str:
    """Return the rows of some columns as CSV, with a newline after each."""
    rows = zip(*map(_csv_cells, columns), strict=True)
    return "\n".join(map(",".join, rows)) + "\n"


def _csv_cells(values: np.ndarray) -> list[str]:
    """Return the CSV text of each value in a column."""
    if values.dtype.kind in "iuf" and np.isfinite(values).all():
        # JSON has the shortest digits of a float, far sooner than `repr`.
        json_list = msgspec.json.encode(values.tolist())
        return json_list[1:-1].decode().split(",")

    cached_cell = cache(_csv_cell)  # Labels repeat.
    return list(map(cached_cell, values.tolist()))


def _csv_cell(value: Any) -> str:
    """Return one value as CSV text, quoted if need be, and safe from a spreadsheet's formulas."""
    line = StringIO()
    # Without a second cell, the writer would put quotes round an empty value.
    csv.writer(line, lineterminator="\n").writerow([safe_csv_cell(value), ""])
    return line.getvalue().removesuffix(",\n")


@contextmanager
def _output_file(out: Path | None, stream: IO[str] | None) -> Iterator[IO[str] | None]:
    """Yield a text file to write that becomes `out`, or yield `stream` if there is no `out`.

    The file appears only once it is whole, and never in place of another.
    """
    if out is None:
        yield stream
        return
    if os.path.lexists(out):
        raise InputError(f"{out} is already there; remove it, or choose another --out")

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent) as folder:
            draft = Path(folder, "draft")
            with TextIOWrapper(open_private(draft, "wb"), "utf-8", newline="") as file:
                yield file
            draft.rename(out)
    except OSError as error:
        raise MeasurementError(f"can't write {out}: {error.strerror}") from None
