"""Renders a document as Markdown, with its charts as links to files."""

import re
from collections.abc import Iterable, Mapping, Sequence

from throughput.reporting.document import (
    Bars,
    Block,
    Bullets,
    Code,
    Facts,
    Heading,
    Paragraph,
    Plot,
    Table,
)
from throughput.reporting.terminal import printable


def render(title: str, blocks: Iterable[Block], chart_files: Mapping[int, str]) -> str:
    parts = [_block(block, chart_files.get(at)) for at, block in enumerate(blocks)]
    return printable("\n\n".join(filter(None, [f"# {_text(title)}", *parts]))) + "\n"


def _block(block: Block, chart_file: str | None) -> str:
    match block:
        case Heading(text):
            return f"## {_text(text)}"
        case Paragraph(text, strong):
            return f"**{_text(text)}**" if strong else _text(text)
        case Bullets(items):
            return "\n".join(f"- {_text(item)}" for item in items)
        case Facts(pairs):
            return "\n".join(f"- **{name}:** {_text(value)}" for name, value in pairs)
        case Code(title, text):
            return f"{title}:\n\n" + "\n".join(f"    {line}" for line in text.splitlines())
        case Table(headers, rows, note, text_columns):
            rule = [":--" if at in text_columns else "--:" for at in range(len(headers))]
            lines = [_row(headers), f"|{'|'.join(rule)}|", *map(_row, rows)]
            return "\n".join([*lines, "", _text(note)]).strip()
        case Plot() | Bars():
            return f"![{_text(block.title)}]({chart_file})\n\n{_text(block.caption)}".strip()
    return ""


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escape whatever could start markup, HTML or a link. An underscore inside a word can't."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)
