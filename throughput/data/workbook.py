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
    """Yield a workbook's sheet as pieces of CSV text, after `spec.skip_rows` rows.

    Each row is one line, so that an error's line number is the row's number in the sheet. A sheet
    too large for `available_bytes` of memory is refused.
    """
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
    while batch := list(islice(rows, _PIECE_ROWS)):
        piece = io.StringIO()
        writer = csv.writer(piece, lineterminator="\n")
        writer.writerows(map(_cell_text, row) for row in batch)
        yield piece.getvalue()


def _chosen_sheet(workbook: CalamineWorkbook, wanted: str | None) -> Any:
    """Load the sheet called `wanted` or, if that is None, the only visible one that has cells.

    Unless there is exactly one such sheet, the error lists those to choose from.
    """
    worksheets = [info for info in workbook.sheets_metadata if info.typ == SheetTypeEnum.WorkSheet]
    names = [info.name for info in worksheets]
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)

    if wanted is None:
        visible = (info.name for info in worksheets if info.visible == SheetVisibleEnum.Visible)
        sheets = [sheet for sheet in map(load, visible) if sheet.height]
        problem = f"this workbook has {len(sheets)} sheets with data"
    else:
        matches = [name for name in names if name == wanted]
        if not matches:
            # Try again, ignoring case and spacing.
            matches = [name for name in names if folded(name) == folded(wanted)]
        sheets = list(map(load, matches))
        problem = f'sheet: there is none called "{wanted[:60]}"'
    if len(sheets) == 1:
        return sheets[0]

    if not names or (wanted is None and not sheets):
        raise InputError("the workbook has no sheet with data")
    likeliest = max(sheets, key=lambda sheet: sheet.height).name if sheets else names[0]
    setting = Setting("sheet", likeliest)
    choices = listing([f'"{name}"' for name in names], 10)
    raise UnclearData(f"{problem}; name one of {choices}, as in {setting}", [setting])


def _cell_text(cell: Any) -> str:
    """Return a cell as text on one line. A duration becomes seconds, as in Parquet."""
    if isinstance(cell, str):
        return " ".join(cell.replace("\0", " ").splitlines())
    # `text_of` writes a whole number with no ".0".
    return text_of(cell.total_seconds() if isinstance(cell, timedelta) else cell)
