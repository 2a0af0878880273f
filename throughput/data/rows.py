"""Finds the rows of a delimited file that are not data, or that were not split as meant."""

import re
from collections.abc import Sequence

from duckdb import DuckDBPyConnection

from throughput.errors import InputError
from throughput.units import plural

# Written after the file's last line. A quote that is never closed swallows it.
END_MARK = "\x04end\x04"
QUOTE_REMEDY = 'close the quote, and write a quote inside a quoted cell as ""'
WIDTH_REMEDY = "put quotes round any cell that holds the separator"


def check_rows(database: DuckDBPyConnection, names: Sequence[str], header: bool) -> list[str]:
    """Check the table `cells`, which has a spare column, and return what the user should know."""

    def find(condition: str, *values: object) -> tuple[int, int]:
        """Return how many rows match, and the number of the first."""
        query = f"SELECT count(*), min(rowid) + 1 FROM cells WHERE {condition}"
        count, first = database.execute(query, values).fetchall()[0]
        return count, first

    width, rows = len(names), find("true")[0]
    if not find("c0 = ?", END_MARK)[0]:
        raise InputError(f"a quote near data row {max(rows, 1)} is never closed; {QUOTE_REMEDY}")
    database.execute("DELETE FROM cells WHERE c0 = ?", [END_MARK])
    if row := find(f"trim(c{width}) <> ''")[1]:
        raise InputError(f"data row {row} has more than {width} cells; {WIDTH_REMEDY}")
    leading = [name.strip() for name in names[:10]]
    same = " AND ".join(f"trim(c{at}, ' \ufeff') = ?" for at in range(len(leading)))
    has_words = any(re.search(r"[^\W\d]", name) for name in leading)
    if header and has_words and (row := find(same, *leading)[1]):
        raise InputError(f"data row {row} repeats the header; delete it")

    for label, *others in database.execute("FROM cells WHERE rowid = ?", [rows - 2]).fetchall():
        is_total = re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", label or "")
        is_remark = re.search(r"\w\s+\w|```", label or "") and not any(others)
        if (is_total or is_remark) and find("c0 = ?", label)[0] == 1:
            raise InputError(
                f'the last row, "{label[:60]}", looks like totals or a footer; delete it'
            )

    count, row = find(f"c{width - 1} IS NULL")
    if not count or not names[-1]:
        return []
    return [
        f"Found fewer than {width} cells in {plural(count, 'row')}, first in data row {row}. "
        "The last columns are missing there."
    ]
