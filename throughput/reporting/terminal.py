"""Renders a document as text for a terminal, which has no room for its charts."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from throughput.reporting.document import Block, Bullets, Code, Facts, Heading, Paragraph, Table

WIDTH = 80


def render(blocks: Iterable[Block], bold: Callable[[str], str] = str) -> str:
    """Return the text. `bold` styles headings and the rows and sentences that hold the answer."""
    return "\n\n".join(text for block in blocks if (text := "\n".join(_lines(block, bold)))) + "\n"


def printable(text: str) -> str:
    """Spell out control characters, so that a name or an error can't steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def _lines(block: Block, bold: Callable[[str], str]) -> Iterator[str]:
    match block:
        case Heading(text):
            yield from map(bold, _wrap(text))
            yield "─" * min(cell_len(printable(text)), WIDTH)
        case Paragraph(text, strong):
            yield from map(bold if strong else str, _wrap(text))
        case Bullets(items):
            for item in items:
                yield from _wrap(item, "• ", "  ")
        case Facts(pairs):
            indent = max(len(name) for name, _ in pairs) + 2
            for name, value in pairs:
                yield from _wrap(value, name.ljust(indent), " " * indent)
        case Code(title, text):
            yield bold(title)
            yield from (f"  {line}" for line in printable(text).splitlines())
        case Table():
            yield from _table(block, bold)


def _wrap(text: str, first: str = "", rest: str = "") -> Iterator[str]:
    for at, line in enumerate(printable(text).splitlines()):
        yield from textwrap.wrap(
            line,
            WIDTH,
            initial_indent=rest if at else first,
            subsequent_indent=rest,
            break_on_hyphens=False,
        )


def _table(table: Table, bold: Callable[[str], str]) -> Iterator[str]:
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in table.rows]
    # A heading of several words is stacked, so that the figures set the widths.
    stacks = [reversed(printable(header).split(" ", 1)) for header in table.headers]
    headers = [list(line) for line in zip_longest(*stacks, fillvalue="")][::-1]
    footnotes: dict[str, str] = {}
    if _width(_widths(headers + rows), gap=1) > WIDTH:
        for row in rows:
            shape, _, settings = row[0].partition(",")
            if settings:
                row[0] = shape + footnotes.setdefault(settings, f"[{len(footnotes) + 1}]")

    widths = _widths(headers + rows)
    for columns in _pages(widths):
        gap = " " * (2 if _width([widths[at] for at in columns], gap=2) <= WIDTH else 1)
        if columns[1:2] > [1]:
            yield ""
        for number, row in enumerate(headers + rows, start=-len(headers)):
            cells = (_pad(row[at], widths[at], at in table.text_columns) for at in columns)
            line = gap.join(cells).rstrip()
            yield bold(line) if number == table.marked_row else line
    for settings, mark in footnotes.items():
        yield from _wrap(f"{mark} {settings}")
    yield from _wrap(table.note)


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _width(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _pages(widths: Sequence[int]) -> list[list[int]]:
    """Split a table that is too wide. Each part repeats the first column."""
    pages = [[0]]
    for column in range(1, len(widths)):
        if pages[-1][1:] and _width([widths[at] for at in (*pages[-1], column)], gap=1) > WIDTH:
            pages.append([0])
        pages[-1].append(column)
    return pages


def _pad(text: str, width: int, left: bool) -> str:
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text
