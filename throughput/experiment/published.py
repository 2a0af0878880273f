"""Reads a table of timings that was measured elsewhere."""

import ast
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from throughput.data.cells import Kind
from throughput.data.columns import RawTable, Values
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
_SECONDS = "seconds_per_model"
_COUNTS = ("workers", "threads", "gpus", "procs_per_gpu", "streams", "models")
# These, `id`, `status`, `bound` and `best` are columns of this program's own layouts.csv.
_FIGURES = ("oversubscription", f"{_SECONDS}_low", f"{_SECONDS}_high")
_KINDS: dict[str, Kind] = dict.fromkeys((_SECONDS, *_COUNTS, *_FIGURES), "number")
_KINDS |= {"bound": "boolean", "best": "boolean"}
# Headings with only their letters kept. The last five are those of Laurae2/ml-perf.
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
    """Return the rows, the machine's CPUs if the table shows them, and notes on what was left."""
    with located(path):
        if format_of(path, spec) == "libsvm" or path.stat().st_size > MAX_BYTES:
            raise InputError("a table of timings is a text file of at most 10 MiB; save it as CSV")
        raw = joined(read_batches(path, spec, lambda h: _name(h) == _SECONDS, 20 * MAX_BYTES))
        records, unread = _records(raw)
        is_own = {"id", "status"} <= records[0].keys()
        rows, cpus, first_seen = [], None, dict[str, dict[str, Any]]()
        for number, record in enumerate(records, start=1):
            if record.get("status", "").lower() not in ("ok", "") or record.get("bound") == 1:
                continue
            with located(f"data row {number}"):
                rows.append(row := _row(record, is_own))
                first = first_seen.setdefault(f"{row.layout} {row.variant}", record)
                _require_repeat(record, first, () if is_own else unread)
            if is_own and (load := record.get("oversubscription")) and row.layout.threads == 1:
                cpus = max(1, round(row.layout.cpus / load))
        if not rows:
            raise InputError("the table has no measured rows")
    notes = [f"Columns that were not read: {listing(unread, 8)}."] if unread and not is_own else []
    if left_out := len(records) - len(rows):
        notes.append(f"Left out {plural(left_out, 'row')} with no time, or only a bound.")
    return rows, cpus, notes


def _records(raw: RawTable) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a dict for each row, with "" for a missing cell, and the headings that are unknown."""
    names = list(map(_name, raw.names))
    if _SECONDS not in names:
        raise InputError(f"no heading says {_SECONDS}; the others may be {listing(_COUNTS)}")
    if doubled := next((name for name in _NAMES.values() if names.count(name) > 1), None):
        raise InputError(f"two columns give {doubled}; remove one")
    known = {*_NAMES.values()} - (set() if "status" in names else {"id"})
    unread = [name for name in names if name and name not in known]
    for heading in unread:  # A misspelt column would pass for a column of ones.
        if near := get_close_matches(heading.lower(), set(_COUNTS) - {*names}, n=1, cutoff=0.75):
            raise InputError(f'the heading "{heading}" is not known; did you mean "{near[0]}"?')
    if isinstance(seconds := raw.columns[names.index(_SECONDS)], list):
        cells = [re.sub(r"(?<=\d) *s *$", "", cell) for cell in cells_of(seconds)]
        seconds[:] = column_of(cells)
        if not raw.spec.decimal and "," not in "".join(cells):  # 11.383 s is not three hours.
            raw = raw._replace(spec=replace(raw.spec, decimal="."))
    kinds = {number: _KINDS.get(name, "categorical") for number, name in enumerate(names)}
    columns = map(Values.cells, read_columns(raw, kinds).values())
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)], unread


def _name(heading: str) -> str:
    return _NAMES.get(re.sub(r"\((s|sec|seconds)\)|[\W_]", "", heading.lower()), heading)


def _require_repeat(
    row: Mapping[str, Any], first: Mapping[str, Any], unread: Sequence[str]
) -> None:
    for heading in unread:
        if row[heading] != first[heading] and not _NOT_WORK.match(heading):
            raise InputError(
                f'only "{heading}" tells this from an earlier row, and that heading is not known; '
                "rename it to workers, threads or variant or, if the rows are repeats, delete it"
            )


def _row(record: Mapping[str, Any], is_own: bool) -> Reported:
    workers, threads, gpus, per_gpu, streams, models = (_count(record, name) for name in _COUNTS)
    if gpus and per_gpu and workers not in (None, gpus * per_gpu):
        raise InputError(f"{workers} workers is not {gpus} GPUs × {per_gpu} processes on each")
    if workers is None:
        workers = (gpus or 1) * (per_gpu or 1)
    settings = record["id"].partition(",")[2] if is_own else ""
    shape = f"{workers}x{1 if threads is None else threads}@{gpus or 0}gpu"
    layout = parse_layout(f"{shape},streams={streams or 1},{settings}".rstrip(","))
    if not 1e-12 < (record[_SECONDS] or 0) < 1e12:
        raise InputError(f'{_SECONDS}: give a number above zero, not "{record[_SECONDS]}"')
    low, high = (record.get(name) if is_own else None for name in _FIGURES[1:])
    variant, is_best = _variant(record.get("variant", "")), is_own and record.get("best") == 1
    interval = (low, high) if low and high else None
    return Reported(layout, variant, record[_SECONDS], models, interval, is_best)


def _count(record: Mapping[str, Any], name: str) -> int | None:
    if (value := record.get(name, "")) == "":
        if name in ("workers", "threads") and name in record and not record.get("gpus"):
            raise InputError(f"{name} is empty; give it in every row")
        return None
    if not (0 <= value < 1e9 and value.is_integer()):
        raise InputError(f'{name}: "{value:g}" is not a whole number')
    return int(value)


def _variant(text: str) -> Variant:
    """Read back "rows=1000, max_depth=6"."""
    name, *rest = re.split(r"(?:^|, )([^\s,=]+)=", text.removeprefix("'"))
    params = dict(zip(rest[::2], map(_value, rest[1::2]), strict=True))
    rows = params.pop("rows") if type(params.get("rows")) is int else None
    return Variant(rows, params | ({"variant": name} if name else {}))


def _value(text: str) -> Any:
    is_literal = re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d\d?)?|True|False", text)
    return ast.literal_eval(text) if is_literal else text
