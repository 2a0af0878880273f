"""Reads one sheet of a workbook with calamine, as the text of a CSV file with the same rows."""

import csv
import io
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from throughput.data.cells import text_of
from throughput.data.columns import folded
from throughput.data.dataset import require_memory
from throughput.data.remedies import Setting, UnclearData
from throughput.data.text import SAMPLE_REMEDY
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.units import listing

# A cell is held by calamine, and as a Python object, before it becomes text.
_BYTES_PER_CELL = 100
_PIECE_ROWS = 1000


def read_sheet(path: Path, spec: DataSpec, available_bytes: float) -> Iterator[str]:
    """Yield the rows after `skip_rows` in pieces. A line's number is its row's."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _chosen_sheet(workbook, spec.sheet)
    except (CalamineError, OSError) as error:
        raise InputError(
            f"the workbook can't be read ({str(error)[:200]}); check that it is whole and has no "
            f"password or, if it is really text, set {Setting('format', 'csv')}"
        ) from None
    needed_bytes = _BYTES_PER_CELL * sheet.total_height * sheet.total_width
    require_memory("the sheet", needed_bytes, available_bytes, SAMPLE_REMEDY)
    rows = iter(sheet.to_python(skip_empty_area=False)[spec.skip_rows :])
    while some := list(islice(rows, _PIECE_ROWS)):
        piece = io.StringIO()
        csv.writer(piece, lineterminator="\n").writerows(map(_text, row) for row in some)
        yield piece.getvalue()


def _chosen_sheet(workbook: CalamineWorkbook, wanted: str | None) -> Any:
    """With none named, it is the only one that is shown and has any cells."""
    described = [own for own in workbook.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
    names = [own.name for own in described]
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if wanted is None:
        shown = (own.name for own in described if own.visible == SheetVisibleEnum.Visible)
        sheets = [sheet for sheet in map(load, shown) if sheet.height]
        problem = f"this workbook has {len(sheets)} sheets with data"
    else:
        matches = [name for name in names if name == wanted]
        matches = matches or [name for name in names if folded(name) == folded(wanted)]
        sheets = list(map(load, matches))
        problem = f'sheet: there is none called "{wanted[:60]}"'
    if len(sheets) == 1:
        return sheets[0]
    if not names or (wanted is None and not sheets):
        raise InputError("the workbook has no sheet with data")
    largest = max(sheets, key=lambda sheet: sheet.height).name if sheets else names[0]
    setting = Setting("sheet", largest)
    choices = listing([f'"{name}"' for name in names], 10)
    raise UnclearData(f"{problem}; name one of {choices}, as in {setting}", [setting])


def _text(cell: Any) -> str:
    """A duration becomes seconds, as in Parquet. A break inside a cell would count as a line."""
    if isinstance(cell, str):
        return " ".join(cell.replace("\0", " ").splitlines())
    return text_of(cell.total_seconds() if isinstance(cell, timedelta) else cell)
