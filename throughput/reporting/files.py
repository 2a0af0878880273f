"""Writes a document's files: an HTML page that needs no network, Markdown with charts, and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from throughput.errors import InputError, MeasurementError
from throughput.reporting import document
from throughput.reporting.document import Bars, Block, Plot
from throughput.reporting.terminal import printable


def require_unused(folder: Path, stem: str, table: str) -> None:
    """Refuse a folder in which `write_files` would replace something."""
    for pattern in (f"{stem}.html", f"{stem}.md", table, f"charts/{stem}-[0-9]*-*.svg"):
        if taken := next(folder.glob(pattern), None):
            raise InputError(f"{taken} is already there; remove it, or choose another --out")


def write_files(
    folder: Path,
    stem: str,
    title: str,
    document: Iterable[Block],
    table: tuple[str, Sequence[Mapping[str, Any]]],
) -> Path:
    """Write `stem`.html, `stem`.md and the named table, and return the page's path."""
    blocks = list(document)
    charts, chart_files = {}, {}
    for index, block in enumerate(blocks):
        if isinstance(block, Plot | Bars):
            from throughput.reporting.drawing import draw

            charts[index] = draw(block)
            name = re.sub(r"[^a-z0-9]+", "-", block.title.lower()).strip("-")[:80]
            chart_files[index] = f"charts/{stem}-{len(charts)}-{name}.svg"
    contents = {chart_files[index]: svg for index, svg in charts.items()} | {
        f"{stem}.html": render_html(title, blocks, charts),
        f"{stem}.md": render_markdown(title, blocks, chart_files),
        table[0]: _csv(table[1]),
    }
    _write(folder, contents, stale=f"charts/{stem}-[0-9]*-*.svg")
    return folder / f"{stem}.html"


def write_table(folder: Path, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    _write(folder, {name: _csv(rows)}, stale=name)


def _write(folder: Path, contents: Mapping[str, str], stale: str) -> None:
    try:
        for path in folder.glob(stale):
            path.unlink()
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # No more people may read a file than may read its folder.
            (folder / name).touch(mode=folder.stat().st_mode & 0o666)
            (folder / name).write_text(content, encoding="utf-8", newline="")
    except OSError as error:
        raise MeasurementError(f"can't write the report to {folder}: {error.strerror}") from None


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    names = list({name: None for row in rows for name in row})
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writerow({name: inert(name) for name in names})
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)


def render_html(
    title: str, blocks: Iterable[Block], charts: Mapping[int, str], live: bool = False
) -> str:
    """`charts` holds the SVG of each chart, by its position among the blocks."""
    inline = {
        index: Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2))
        for index, svg in charts.items()
    }
    named = [(type(block).__name__, block) for block in blocks]
    return printable(_template().render(title=title, blocks=named, charts=inline, live=live))


def _prose(text: str) -> Markup:
    """Escape a sentence, and set the commands that it names as code."""
    escaped = str(escape(text))  # As Markup, it would escape the tags that are put into it.
    return Markup(re.sub(r"`([a-z][a-z .-]*)`", r"<code>\1</code>", escaped))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("throughput.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    return environment.get_template("page.html")


def render_markdown(title: str, blocks: Iterable[Block], chart_files: Mapping[int, str]) -> str:
    parts = [_block(block, chart_files.get(index)) for index, block in enumerate(blocks)]
    return printable("\n\n".join(filter(None, [f"# {_text(title)}", *parts]))) + "\n"


def _block(block: Block, chart_file: str | None) -> str:
    match block:
        case document.Heading(text):
            return f"## {_text(text)}"
        case document.Paragraph(text, strong):
            return f"**{_text(text)}**" if strong else _text(text)
        case document.Bullets(items):
            return "\n".join(f"- {_text(item)}" for item in items)
        case document.Facts(pairs=pairs):
            return "\n".join(f"- **{name}:** {_text(value)}" for name, value in pairs)
        case document.Code(title, text):
            return f"{title}:\n\n" + "\n".join(f"    {line}" for line in text.splitlines())
        case document.Table(headers, rows, note, text_columns):
            rule = [":--" if index in text_columns else "--:" for index in range(len(headers))]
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
