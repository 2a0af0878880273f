"""Reads a table of timings that was measured elsewhere.

The `import` command makes a run of it. Each row times a layout (workers × threads, on any GPUs) of
a variant (a choice of data size and parameters). This program's own layouts.csv can be read too: in
that, `bound` marks a trial that was stopped for being slow, and so has no true time. `spec` holds
the options for reading the file, such as its separator.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from throughput.data.cells import Kind
from throughput.data.columns import RawTable
from throughput.data.load import format_of, joined, read_batches
from throughput.data.table import read_columns
from throughput.data.text_columns import cells_of, column_of
from throughput.errors import InputError, located
from throughput.experiment.read import parse_layout
from throughput.records.experiment import DataSpec
from throughput.records.layout import Variant
from throughput.records.run import Reported
from throughput.units import listing, plural

MAX_BYTES = 10 * 2**20
_MAX_MEMORY_BYTES = 20 * MAX_BYTES
# Figures beyond these are mistakes.
_MIN_SECONDS = 1e-12
_MAX_SECONDS = 1e12
_MAX_COUNT = 1e9
_SECONDS = "seconds_per_model"
_COUNTS = ("workers", "threads", "gpus", "procs_per_gpu", "streams", "models")
# These, `id`, `status`, `bound` and `best` are columns of this program's own layouts.csv.
_LOW = f"{_SECONDS}_low"
_HIGH = f"{_SECONDS}_high"
_FIGURES = ("oversubscription", _LOW, _HIGH)
_KINDS: dict[str, Kind] = dict.fromkeys((_SECONDS, *_COUNTS, *_FIGURES), "number")
_KINDS |= {"bound": "boolean", "best": "boolean"}
# Each column's name, by its heading in lower-case letters alone. The last five headings are those
# of Laurae2/ml-perf.
_NAMES = {name.replace("_", ""): name for name in (*_KINDS, "variant", "id", "status")} | {
    "secondsmodel": _SECONDS,
    "parallelthreads": "workers",
    "modelthreads": "threads",
    "parallelgpus": "gpus",
    "gputhreads": "procs_per_gpu",
}
# Headings that number the repeats or give further results, and so don't tell work apart.
_NOT_WORK = re.compile(
    r"(?i)(run|repeat|rep|trial|seed|date|timestamp|notes?|comments?|unnamed: 0)\W*$"
    r"|(total.|wall.)?(boost|speed.?up|efficiency|seconds|time|elapsed|score)(\W|$)"
)


def read_published(path: Path, spec: DataSpec) -> tuple[list[Reported], int | None, list[str]]:
    """Return a table's timed rows, its machine's CPUs, and notes on what was left out.

    The CPUs are None unless the table is a run's own `layouts.csv` that shows them.
    """
    rows = []
    cpus = None
    first_records: dict[str, dict[str, Any]] = {}  # By layout and variant.
    with located(path):
        records, unknown_headings = _read_records(_read_raw(path, spec))
        is_layouts_csv = {"id", "status"} <= records[0].keys()
        if is_layouts_csv:  # Its further columns are all results.
            unknown_headings = []

        for number, record in enumerate(records, start=1):
            if record.get("status", "").lower() not in ("ok", "") or record.get("bound") == 1:
                continue
            with located(f"data row {number}"):
                row = _reported_row(record, is_layouts_csv)
                first_record = first_records.setdefault(f"{row.layout} {row.variant}", record)
                _require_repeat(record, first_record, unknown_headings)
            rows.append(row)

            load = record.get("oversubscription")  # Busy threads ÷ CPUs.
            if is_layouts_csv and load and row.layout.threads == 1:
                cpus = max(1, round(row.layout.cpus / load))
        if not rows:
            raise InputError("the table has no measured rows")

    notes = []
    if unknown_headings:
        notes.append(f"Columns that were not read: {listing(unknown_headings, 8)}.")
    left_out = len(records) - len(rows)
    if left_out:
        notes.append(f"Left out {plural(left_out, 'row')} with no time, or only a bound.")
    return rows, cpus, notes


def _read_raw(path: Path, spec: DataSpec) -> RawTable:
    """Read the whole of a small table, with its cells yet to be typed."""

    def is_seconds(heading: str) -> bool:
        return _column_name(heading) == _SECONDS

    if format_of(path, spec) == "libsvm" or path.stat().st_size > MAX_BYTES:
        raise InputError("a table of timings is a text file of at most 10 MiB; save it as CSV")
    # `is_seconds` finds the header row.
    raw: RawTable = joined(read_batches(path, spec, is_seconds, _MAX_MEMORY_BYTES))
    return raw


def _read_records(raw: RawTable) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a dict for each row, with "" for a missing cell, and the headings that are unknown."""
    names = [_column_name(heading) for heading in raw.names]
    unknown_headings = _check_headings(names)

    seconds = raw.columns[names.index(_SECONDS)]
    if isinstance(seconds, list):  # It is text, in which a time may end in "s".
        cells = [re.sub(r"(?<=\d) *s *$", "", cell) for cell in cells_of(seconds)]
        seconds[:] = column_of(cells)
        # With no comma in any time, the point is decimal: 11.383 is not 11,383 seconds.
        if not raw.spec.decimal and "," not in "".join(cells):
            raw = raw._replace(spec=replace(raw.spec, decimal="."))

    kinds = {position: _KINDS.get(name, "categorical") for position, name in enumerate(names)}
    columns = [column.cells() for column in read_columns(raw, kinds).values()]
    records = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    return records, unknown_headings


def _check_headings(names: list[str]) -> list[str]:
    """Refuse a missing, doubled or misspelt column, and return the names that are not known."""
    if _SECONDS not in names:
        raise InputError(f"no heading says {_SECONDS}; the others may be {listing(_COUNTS)}")
    for name in _NAMES.values():
        if names.count(name) > 1:
            raise InputError(f"two columns give {name}; remove one")

    known_names = set(_NAMES.values())
    if "status" not in names:  # Only in a run's own table is `id` a layout's.
        known_names.remove("id")
    unknown = [name for name in names if name and name not in known_names]

    absent_counts = set(_COUNTS) - set(names)
    for heading in unknown:  # A misspelt column would pass for a column of ones.
        near = get_close_matches(heading.lower(), absent_counts, n=1, cutoff=0.75)
        if near:
            raise InputError(f'the heading "{heading}" is not known; did you mean "{near[0]}"?')
    return unknown


def _column_name(heading: str) -> str:
    """Return the known column that a heading stands for, or else the heading itself."""
    letters = re.sub(r"\((s|sec|seconds)\)|[\W_]", "", heading.lower())
    return _NAMES.get(letters, heading)


def _require_repeat(
    record: Mapping[str, Any], first_record: Mapping[str, Any], unknown_headings: Sequence[str]
) -> None:
    """Refuse a row that differs in an unknown column from the first of its layout and variant.

    It would be taken for a repeat of that row, though it may have timed other work.
    """
    for heading in unknown_headings:
        if record[heading] != first_record[heading] and not _NOT_WORK.match(heading):
            raise InputError(
                f'only "{heading}" tells this from an earlier row, and that heading is not known; '
                "rename it to workers, threads or variant or, if the rows are repeats, delete it"
            )


def _reported_row(record: Mapping[str, Any], is_layouts_csv: bool) -> Reported:
    """Check and convert one row. A run's own `layouts.csv` has more columns than other tables."""
    workers, threads, gpus, per_gpu, streams, models = (_count_in(record, name) for name in _COUNTS)
    if gpus and per_gpu and workers not in (None, gpus * per_gpu):
        raise InputError(f"{workers} workers is not {gpus} GPUs × {per_gpu} processes on each")
    if workers is None:
        workers = (gpus or 1) * (per_gpu or 1)
    if threads is None:
        threads = 1

    shape = f"{workers}x{threads}@{gpus or 0}gpu"
    # Settings follow a comma in a layout's id, as in "2x2,pin=false", and have no column.
    settings = record["id"].partition(",")[2] if is_layouts_csv else ""
    layout = parse_layout(f"{shape},streams={streams or 1},{settings}".rstrip(","))

    seconds = record[_SECONDS]
    if not _MIN_SECONDS < (seconds or 0) < _MAX_SECONDS:
        raise InputError(f'{_SECONDS}: give a number above zero, not "{seconds}"')

    variant = _parse_variant(record.get("variant", ""))
    if not is_layouts_csv:
        return Reported(layout, variant, seconds, models)
    low = record.get(_LOW)
    high = record.get(_HIGH)
    interval = (low, high) if low and high else None
    return Reported(layout, variant, seconds, models, interval, best=record.get("best") == 1)


def _count_in(record: Mapping[str, Any], name: str) -> int | None:
    """Return the whole number in a row's column, or None if an optional count is not given."""
    value = record.get(name, "")
    if value == "":
        # A row with GPUs may leave these out, since its other columns or the defaults give them.
        if name in ("workers", "threads") and name in record and not record.get("gpus"):
            raise InputError(f"{name} is empty; give it in every row")
        return None
    if not (0 <= value < _MAX_COUNT and value.is_integer()):
        raise InputError(f'{name}: "{value:g}" is not a whole number')
    return int(value)


def _parse_variant(text: str) -> Variant:
    """Read a variant's text, such as "rows=1000, max_depth=6".

    Any text before the first `NAME=` becomes a parameter called "variant".
    """
    text = text.removeprefix("'")  # A CSV may have this mark to stop a spreadsheet's formulas.
    label, *names_and_values = re.split(r"(?:^|, )([^\s,=]+)=", text)
    pairs = zip(names_and_values[::2], names_and_values[1::2], strict=True)
    params = {name: _parse_value(value) for name, value in pairs}

    rows = params.pop("rows") if type(params.get("rows")) is int else None
    if label:
        params["variant"] = label
    return Variant(rows, params)


def _parse_value(text: str) -> Any:
    """Return the number or boolean that a text spells as Python does, or else the text."""
    is_literal = re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d\d?)?|True|False", text)
    return ast.literal_eval(text) if is_literal else text
