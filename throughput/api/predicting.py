"""What `throughput predict` does."""

import csv
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import StringIO, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Struct

from throughput.api.run import Sweep, load
from throughput.errors import InputError, MeasurementError
from throughput.records.experiment import DataSpec
from throughput.reporting.files import inert
from throughput.store import open_private


class Predicted(Struct):
    """The JSON of `predict`. It holds the `predictions` only if they went to no file."""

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
    """Write CSV to `out` or else to `stream`. With neither, the result holds the rows."""
    if not isinstance(sweep := load(run), Sweep):
        raise InputError(f"{run}: this run timed layouts and saved no model; give a sweep's")
    model = sweep._model
    columns = ["prediction", *(f"probability_{label}" for label in model.classes)]
    columns += ["fallback_reason"] if sweep._summary.by else []
    result = Predicted(
        str(run), str(out) if out else None, columns, predictions=None if out or stream else []
    )
    unseen, fallback_rows = Counter[str](), Counter[str]()
    with _opened(out, stream) as file:
        for batch in model.predict_file(data, reading):
            labels, probabilities, new_levels, reasons, empty_rows = batch
            values = [labels, *(() if probabilities is None else probabilities.T)]
            if reasons is not None:
                values.append(reasons)
                fallback_rows.update(filter(None, reasons.tolist()))
            if file:
                if not result.rows:
                    file.write(",".join(map(_cell, columns)) + "\n")
                lines = map(",".join, zip(*map(_cells, values), strict=True))
                file.write("\n".join(lines) + "\n")
            elif result.predictions is not None:
                rows = zip(*(column.tolist() for column in values), strict=True)
                result.predictions += (dict(zip(columns, row, strict=True)) for row in rows)
            result.rows += len(labels)
            result.empty_rows += empty_rows
            unseen += new_levels
    result.unseen, result.fallback_rows = dict(unseen), dict(fallback_rows)
    return result


def _cells(values: np.ndarray) -> list[str]:
    """Return a column's cells. JSON has the shortest digits of a float, far sooner than `repr`."""
    if values.dtype.kind in "iuf" and np.isfinite(values).all():
        return msgspec.json.encode(values.tolist())[1:-1].decode().split(",")
    return list(map(cache(_cell), values.tolist()))


def _cell(value: Any) -> str:
    line = StringIO()
    csv.writer(line, lineterminator="\n").writerow([inert(value), ""])
    return line.getvalue().removesuffix(",\n")


@contextmanager
def _opened(out: Path | None, stream: IO[str] | None) -> Iterator[IO[str] | None]:
    """A file appears only once it is whole, and never in place of another."""
    if out is None:
        yield stream
        return
    if os.path.lexists(out):
        raise InputError(f"{out} is already there; remove it, or choose another --out")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent) as folder:
            with TextIOWrapper(
                open_private(Path(folder, "draft"), "wb"), "utf-8", newline=""
            ) as draft:
                yield draft
            Path(folder, "draft").rename(out)
    except OSError as error:
        raise MeasurementError(f"can't write {out}: {error.strerror}") from None
