"""Renders a document as text for a terminal, which has no room for its charts."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Code,
    Facts,
    Heading,
    Paragraph,
    Table,
)

TEXT_WIDTH = 80
# In a table that is too wide for the terminal, a longer name of a row goes on in the next line.
_NAME_WIDTH = 22


def render(blocks: Iterable[Block], bold: Callable[[str], str] = str) -> str:
    """Return the text. `bold` styles headings and the rows and sentences that hold the answer."""
    texts = []
    is_shown = True
    for block in blocks:
        if isinstance(block, Heading):
            is_shown = not block.only_on_pages
        if is_shown or (isinstance(block, Paragraph) and block.strong):
            texts.append("\n".join(_lines(block, bold)))
    return "\n\n".join(filter(None, texts)) + "\n"


def printable(text: str) -> str:
    """Spell out control characters, so that a name or an error can't steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def _lines(block: Block, bold: Callable[[str], str]) -> Iterator[str]:
    match block:
        case Heading(text):
            yield from map(bold, _wrap(text))
            yield "─" * min(cell_len(printable(text)), TEXT_WIDTH)
        case Answered():
            yield from _answer(block, bold)
        case Paragraph(text, strong):
            yield from map(bold if strong else str, _wrap(text))
        case Bullets(items):
            for item in items:
                yield from _wrap(item, "• ", "  ")
        case Facts(pairs=pairs):
            indent = max(len(name) for name, _ in pairs) + 2
            for name, value in pairs:
                yield from _wrap(value, name.ljust(indent), " " * indent)
        case Code(title, text):
            yield bold(f"{title}:")
            # Indented, a script would lose its #! and #SBATCH lines, and Python would not run.
            yield from printable(text).splitlines()
        case Table():
            yield from _table(block, bold)


def _answer(block: Answered, bold: Callable[[str], str]) -> Iterator[str]:
    yield bold(block.question)
    yield from _wrap(block.text, "  ", "  ")
    yield from (f"    {line}" for line in printable(block.command or "").splitlines())


def _wrap(text: str, first: str = "", rest: str = "") -> Iterator[str]:
    for index, line in enumerate(printable(text).splitlines()):
        yield from textwrap.wrap(
            line,
            TEXT_WIDTH,
            initial_indent=rest if index else first,
            subsequent_indent=rest,
            break_on_hyphens=False,
        )


def _table(table: Table, bold: Callable[[str], str]) -> Iterator[str]:
    """Tighten a table until it fits the terminal. If it never does, no figure is cut for that."""
    for gap, name_width in ((2, None), (1, None), (1, _NAME_WIDTH)):
        drawn = rich.table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="")
        for index, header in enumerate(table.headers):
            drawn.add_column(
                # A heading of several words is stacked, so that the figures set the widths.
                Text(printable(header).replace(" ", "\n", 1)),
                justify="left" if index in table.text_columns else "right",
                max_width=None if index else name_width,
                overflow="fold",
            )
        for index, row in enumerate(table.rows):
            cells = (Text(" ".join(printable(cell).split())) for cell in row)
            drawn.add_row(*cells, style="bold" if index == table.marked_row else None)
        lines = Console(width=10_000).render_lines(drawn, pad=False)
        texts = ["".join(part.text for part in line).rstrip() for line in lines]
        if max(map(cell_len, texts), default=0) <= Console().width:
            break
    for line, text in zip(lines, texts, strict=True):
        yield bold(text) if any(part.style and part.style.bold for part in line) else text
    yield from _wrap(table.note)
