"""Reads a table of timings that was measured elsewhere."""

import csv
import re
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product
from pathlib import Path

from throughput.errors import InputError, located
from throughput.experiment.blocks import parse_layout
from throughput.records.imported import Reported
from throughput.records.layout import Variant
from throughput.text import encoding_of
from throughput.units import listing, plural

MOST_BYTES = 10 * 2**20
_SECONDS = "seconds_per_model"
_COUNTS = ("workers", "threads", "gpus", "procs_per_gpu", "models")
_FROM_OWN_CSV = ("id", "variant", "status", "bound")
# Headings with only their letters kept. The last five are those of Laurae2/ml-perf.
_NAMES = {name.replace("_", ""): name for name in (_SECONDS, *_COUNTS, *_FROM_OWN_CSV)} | {
    "secondsmodel": _SECONDS,
    "parallelthreads": "workers",
    "modelthreads": "threads",
    "parallelgpus": "gpus",
    "gputhreads": "procs_per_gpu",
}
_GROUPED = r"[1-9]\d{0,2}(,\d{3})+"


def read_published(path: Path) -> tuple[list[Reported], list[str]]:
    """Return the rows, and notes on what was left out."""
    with located(path):
        header, lines = _split(_text(path))
        names = [_NAMES.get(_letters(heading)) for heading in header]
        notes = _check_headings(header, names)
        records = {number: dict(zip(names, cells, strict=False)) for number, cells in lines.items()}
        timed = {
            number: record
            for number, record in records.items()
            if record.get("status", "ok").lower() in ("ok", "")
            and record.get("bound", "").lower() != "true"
        }
        if not timed:
            raise InputError("the table has no measured rows")
        if left_out := len(records) - len(timed):
            notes.append(f"Left out {plural(left_out, 'row')} with no time, or only a bound.")

        times = [record.get(_SECONDS, "") for record in timed.values()]
        commas = any(
            "," in text and "." not in text and not re.fullmatch(_GROUPED, text) for text in times
        )
        decimal = "," if commas else "." if any("." in text for text in times) else None
        rows = []
        for number, record in timed.items():
            with located(f"line {number}"):
                if any(lines[number][len(header) :]):
                    raise InputError("more cells than headings; put quotes round decimal commas")
                rows.append(_row(record, decimal, own="status" in names and "id" in names))
        return rows, notes


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror) from None
    if len(content) > MOST_BYTES or not (encoding := encoding_of(content)):
        raise InputError("a table of timings is a text file of at most 10 MiB; save it as CSV")
    return content.decode(encoding)


def _split(text: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header is the first line that names the seconds, which settles the separator too."""
    if not text.strip():
        raise InputError("the file is empty")
    lines = text.splitlines()
    try:
        for start, separator in product(range(min(len(lines), 100)), "\t;|,"):
            reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
            header = next(reader)
            if _SECONDS in (_NAMES.get(_letters(cell)) for cell in header):
                rows = ((start + reader.line_num, [c.strip() for c in row]) for row in reader)
                # Blank rows are left out, and so is the rule under a Markdown table's header.
                return header, {number: row for number, row in rows if "".join(row).strip(":-")}
    except csv.Error as error:
        raise InputError(f"this is not CSV: {error}") from None
    raise InputError(f"no heading says {_SECONDS}; the others may be {listing(_COUNTS)}")


def _letters(heading: str) -> str:
    return re.sub(r"\((s|sec|seconds)\)|[\W_]", "", heading.lower())


def _check_headings(header: Sequence[str], names: Sequence[str | None]) -> list[str]:
    """A misspelt column would pass for a column of ones, and its rows for repeats."""
    if doubled := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"two columns give {doubled}; remove one")
    unknown = [each.strip() for each, name in zip(header, names, strict=True) if not name]
    absent = [name for name in _COUNTS if name not in names]
    for heading in unknown:
        if near := get_close_matches(heading.lower(), absent, n=1, cutoff=0.75):
            raise InputError(f'the heading "{heading}" is not known; did you mean "{near[0]}"?')
    ignored = [] if "status" in names else list(filter(None, unknown))
    return [f"Columns that were not read: {listing(ignored, 8)}."] if ignored else []


def _row(record: dict[str | None, str], decimal: str | None, own: bool) -> Reported:
    workers, threads, gpus, per_gpu, models = (_count(record, name) for name in _COUNTS)
    if gpus and per_gpu and workers not in (None, gpus * per_gpu):
        raise InputError(f"{workers} workers is not {gpus} GPUs × {per_gpu} processes on each")
    if workers is None:
        workers = (gpus or 1) * (per_gpu or 1)
    settings = record["id"].partition(",")[2] if own else ""
    shape = f"{workers}x{1 if threads is None else threads}@{gpus or 0}gpu"
    layout = parse_layout(f"{shape},{settings}".rstrip(","))
    seconds = _seconds(record.get(_SECONDS, ""), decimal)
    return Reported(layout, _variant(record.get("variant", "")), seconds, models)


def _count(record: dict[str | None, str], name: str) -> int | None:
    text = record.get(name, "")
    if not text and name in ("workers", "threads") and name in record and not record.get("gpus"):
        raise InputError(f"{name} is empty; give it in every row")
    whole = re.fullmatch(
        r"(\d{1,9})(?:[.,]00?)?|([1-9]\d{0,2}(?:[,.' \xa0\u202f]\d{3}){1,2})", text
    )
    if text and not (whole and (whole[1] or name == "models")):
        raise InputError(f'{name}: "{text[:40]}" is not a whole number')
    return int(whole[1] or re.sub(r"\D", "", whole[2])) if whole else None


def _seconds(text: str, decimal: str | None) -> float:
    number = re.sub(r"\s*s$", "", text)
    if decimal is None and "," in number:
        raise InputError(f'"{text}" may have a decimal comma or be in the thousands; use a point')
    if decimal == ",":
        number = "" if "." in number else number.replace(",", ".")
    elif re.fullmatch(rf"{_GROUPED}\.\d+", number):
        number = number.replace(",", "")
    seconds = float(number) if re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) else 0
    if not 1e-12 < seconds < 1e12:
        raise InputError(
            f'{_SECONDS}: "{text[:40]}" is not a number above zero, written as the others are'
        )
    return seconds


def _variant(text: str) -> Variant:
    """Read back "rows=1000, max_depth=6". The values stay text."""
    name, *rest = re.split(r"(?:^|, )([^\s,=]+)=", text.removeprefix("'"))
    params = dict(zip(rest[::2], rest[1::2], strict=True)) | ({"variant": name} if name else {})
    rows = int(params.pop("rows")) if re.fullmatch(r"\d{1,15}", params.get("rows", "")) else None
    return Variant(rows, params)
