"""Renders a document as text for a terminal, which has no room for its charts.

A document is a report as a series of blocks. A section runs from one heading to the next. Of one
that is `only_on_pages`, meaning HTML and Markdown, only the strong paragraphs are shown.
"""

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
# Rich is given this much room, so that it never shortens a cell to make a table fit.
_UNLIMITED_WIDTH = 10_000


def render(blocks: Iterable[Block], bold: Callable[[str], str] = str) -> str:
    """Return a document as text for a terminal.

    `bold` styles the headings, and the rows and sentences that hold the answer.
    """
    texts = []
    is_section_shown = True
    for block in blocks:
        if isinstance(block, Heading):
            is_section_shown = not block.only_on_pages
        if is_section_shown or (isinstance(block, Paragraph) and block.strong):
            texts.append("\n".join(_block_lines(block, bold)))
    return "\n\n".join(text for text in texts if text) + "\n"


def printable(text: str) -> str:
    """Spell out control characters, so that a name or an error can't steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0]).strip("'"), text)


def _block_lines(block: Block, bold: Callable[[str], str]) -> Iterator[str]:
    """Yield the lines of one block. A chart or a progress bar has none."""
    match block:
        case Heading(text):
            yield from map(bold, _wrap(text))
            yield "─" * min(cell_len(printable(text)), TEXT_WIDTH)
        case Answered():
            yield from _answer_lines(block, bold)
        case Paragraph(text, strong):
            lines = _wrap(text)
            yield from map(bold, lines) if strong else lines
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
            yield from _table_lines(block, bold)


def _answer_lines(block: Answered, bold: Callable[[str], str]) -> Iterator[str]:
    """Yield a question, its indented answer, and any command, which is never wrapped."""
    yield bold(block.question)
    yield from _wrap(block.text, "  ", "  ")
    for line in printable(block.command or "").splitlines():
        yield f"    {line}"


def _wrap(text: str, first_prefix: str = "", later_prefix: str = "") -> Iterator[str]:
    """Yield text as printable lines of at most `TEXT_WIDTH`, keeping its own line breaks."""
    for index, line in enumerate(printable(text).splitlines()):
        yield from textwrap.wrap(
            line,
            TEXT_WIDTH,
            initial_indent=first_prefix if index == 0 else later_prefix,
            subsequent_indent=later_prefix,
            break_on_hyphens=False,
        )


def _table_lines(table: Table, bold: Callable[[str], str]) -> Iterator[str]:
    """Yield the lines of a table and of its note.

    The table is tightened until it fits the terminal. If it never does, no figure is cut for that.
    """
    for gap, name_width in ((2, None), (1, None), (1, _NAME_WIDTH)):
        rich_table = _rich_table(table, gap, name_width)
        lines = Console(width=_UNLIMITED_WIDTH).render_lines(rich_table, pad=False)
        texts = ["".join(segment.text for segment in line).rstrip() for line in lines]
        if max(map(cell_len, texts), default=0) <= Console().width:
            break

    for line, text in zip(lines, texts, strict=True):
        is_marked = any(segment.style and segment.style.bold for segment in line)
        yield bold(text) if is_marked else text
    yield from _wrap(table.note)


def _rich_table(table: Table, gap: int, name_width: int | None) -> rich.table.Table:
    """Lay a table out with `gap` spaces between columns, the first at most `name_width` wide.

    The marked row is set in bold, by which `_table_lines` finds its lines again.
    """
    rich_table = rich.table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="")
    for index, header in enumerate(table.headers):
        rich_table.add_column(
            # A heading of several words is stacked, so that the figures set the widths.
            Text(printable(header).replace(" ", "\n", 1)),
            justify="left" if index in table.text_columns else "right",
            max_width=name_width if index == 0 else None,
            overflow="fold",
        )
    for index, row in enumerate(table.rows):
        cells = (Text(" ".join(printable(cell).split())) for cell in row)
        rich_table.add_row(*cells, style="bold" if index == table.marked_row else None)
    return rich_table
