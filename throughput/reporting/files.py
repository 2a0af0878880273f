"""Writes a document's files: an HTML page that needs no network, Markdown with charts, and CSV.

A document is a report as a series of blocks: headings, prose, tables and charts. Its text may come
from the user's data or code, so it passes through `printable`, which spells out control characters
that could steer a terminal or reorder the text.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from throughput.errors import InputError, MeasurementError
from throughput.reporting import document
from throughput.reporting.document import Block, Chart
from throughput.reporting.terminal import printable

# A user's own names stand in double quotes, and any backticks in those are just text.
_COMMAND_IN_BACKTICKS = re.compile(
    r'"[^"]*"|`((?:throughput )?(?:grid|tune|sweep|report|plan|compare|import)(?: --[a-z]+)?)`'
)
# The colours in a chart that stand for one of the page's CSS variables.
_PAGE_COLOURS = {"#ffffff": "--paper", "#1f2933": "--ink", "#e8ebee": "--rule", "#0072b2": "--blue"}
_CHART_COLOUR = re.compile(rf'(?<=[";] |=")((?:fill|stroke): )({"|".join(_PAGE_COLOURS)})(?=[";])')


def require_unused(folder: Path, stem: str, table: str) -> None:
    """Refuse a folder in which `write_files` would replace something.

    `stem` is the report's file name without a suffix, and `table` is the name of its CSV file.
    """
    for pattern in (f"{stem}.html", f"{stem}.md", table, _charts_pattern(stem)):
        existing = next(folder.glob(pattern), None)
        if existing:
            raise InputError(f"{existing} is already there; remove it, or choose another --out")


def _charts_pattern(stem: str) -> str:
    """Return the glob pattern that matches the chart files of the report named `stem`."""
    return f"charts/{stem}-[0-9]*-*.svg"


def write_files(
    folder: Path,
    stem: str,
    title: str,
    document: Iterable[Block],
    table: tuple[str, Sequence[Mapping[str, Any]]],
) -> Path:
    """Write a document as `stem`.html, and as `stem`.md with its charts. Return the page's path.

    `table` is the name and the rows of a CSV file to write beside them.
    """
    blocks = list(document)
    charts = drawn_charts(blocks)
    chart_files = {}
    for number, index in enumerate(charts, start=1):
        chart_title = cast(Chart, blocks[index]).title
        slug = re.sub(r"[^a-z0-9]+", "-", chart_title.lower()).strip("-")[:80]
        chart_files[index] = f"charts/{stem}-{number}-{slug}.svg"

    table_file, table_rows = table
    contents = {chart_files[index]: svg for index, svg in charts.items()}
    contents[f"{stem}.html"] = render_html(title, blocks, charts)
    contents[f"{stem}.md"] = render_markdown(title, blocks, chart_files)
    contents[table_file] = _csv_text(table_rows)
    _write(folder, contents, stale=_charts_pattern(stem))
    return folder / f"{stem}.html"


def drawn_charts(blocks: Sequence[Block]) -> dict[int, str]:
    """Return the SVG of each chart, by its position among the blocks."""
    charts = {index: block for index, block in enumerate(blocks) if isinstance(block, Chart)}
    if not charts:
        return {}
    from throughput.reporting.drawing import draw  # Matplotlib is slow to import.

    return {index: draw(chart) for index, chart in charts.items()}


def _write(folder: Path, contents: Mapping[str, str], stale: str) -> None:
    """Delete a folder's files that match the pattern `stale`, then write `contents` by name."""
    try:
        for path in folder.glob(stale):
            path.unlink()
        for name, content in contents.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # No more people may read a file than may read its folder.
            path.touch(mode=folder.stat().st_mode & 0o666)
            path.write_text(content, encoding="utf-8", newline="")
    except OSError as error:
        raise MeasurementError(f"can't write the report to {folder}: {error.strerror}") from None


def _csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Write rows as CSV that is safe in a spreadsheet, with a column for each of their keys."""
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writerow({name: safe_csv_cell(name) for name in names})
    writer.writerows({name: safe_csv_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def safe_csv_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        value = f"'{value}"
    return printable(value)


def render_html(
    title: str, blocks: Iterable[Block], charts: Mapping[int, str], stage: str | None = None
) -> str:
    """Return a document as one HTML page that needs no other file.

    `charts` holds the SVG of each chart, by its position. The page that follows a command in
    progress has a `stage`, and keeps itself up to date while that is "running".
    """
    inline_charts = {index: _inline_svg(svg) for index, svg in charts.items()}
    kinds_and_blocks = [(type(block).__name__, block) for block in blocks]
    page = _page_template().render(
        title=title, blocks=kinds_and_blocks, charts=inline_charts, stage=stage
    )
    return printable(page)


def _inline_svg(svg: str) -> Markup:
    """Return an SVG file as an element of a page, whose colours follow the page's dark mode."""

    def with_css_variable(match: re.Match[str]) -> str:
        css_property, colour = match.groups()
        return f"{css_property}var({_PAGE_COLOURS[colour]})"

    # An element inside HTML needs neither the XML prologue nor the namespaces.
    element = svg[svg.index("<svg") :]
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", element, count=2)
    return Markup(_CHART_COLOUR.sub(with_css_variable, element))


def _prose(text: str, escape_text: Callable[[str], str], code_format: str) -> str:
    """Escape prose, but mark up this program's commands that stand in backticks as code.

    `code_format` is a format string for one command, such as "<code>{}</code>".
    """
    parts = []
    position = 0
    for match in _COMMAND_IN_BACKTICKS.finditer(text):
        command = match[1]
        if command:  # Otherwise the match is a name in double quotes.
            parts.append(escape_text(text[position : match.start()]))
            parts.append(code_format.format(command))
            position = match.end()
    parts.append(escape_text(text[position:]))
    return "".join(parts)


@cache
def _page_template() -> Template:
    """Load the HTML page's template, whose `prose` filter escapes text and marks up commands."""
    environment = Environment(
        loader=PackageLoader("throughput.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = lambda text: Markup(_prose(text, escape, "<code>{}</code>"))
    return environment.get_template("page.html")


def render_markdown(title: str, blocks: Iterable[Block], chart_files: Mapping[int, str]) -> str:
    """Return a document as Markdown. `chart_files` has the path of each chart, by its position."""
    parts = [f"# {_markdown_text(title)}"]
    parts += [_markdown_block(block, chart_files.get(index)) for index, block in enumerate(blocks)]
    return printable("\n\n".join(part for part in parts if part)) + "\n"


def _markdown_block(block: Block, chart_file: str | None) -> str:
    """Return one block as Markdown. A chart links to `chart_file`, and a progress bar is empty."""
    match block:
        case document.Heading(text):
            return f"## {_markdown_text(text)}"
        case document.Paragraph(text, strong):
            prose = _markdown_prose(text)
            return f"**{prose}**" if strong else prose
        case document.Answered(question, text, command):
            answer = f"**{_markdown_text(question)}** {_markdown_prose(text)}"
            command_lines = [f"    {line}" for line in (command or "").splitlines()]
            return "\n\n".join([answer, *command_lines])
        case document.Bullets(items):
            return "\n".join(f"- {_markdown_prose(item)}" for item in items)
        case document.Facts(pairs=pairs):
            return "\n".join(f"- **{name}:** {_markdown_text(value)}" for name, value in pairs)
        case document.Code(title, text):
            return f"{title}:\n\n" + "\n".join(f"    {line}" for line in text.splitlines())
        case document.Table():
            return _markdown_table(block)
        case document.Plot() | document.Dots() | document.Bars():
            image = f"![{_markdown_text(block.title)}]({chart_file})"
            return f"{image}\n\n{_markdown_text(block.caption)}".strip()
    return ""


def _markdown_table(table: document.Table) -> str:
    """Return a table as Markdown, followed by its note and the meanings of its columns."""
    alignments = [
        ":--" if index in table.text_columns else "--:" for index in range(len(table.headers))
    ]
    lines = [_markdown_row(table.headers), f"|{'|'.join(alignments)}|"]
    lines += [_markdown_row(row) for row in table.rows]
    legend = [
        f"- **{_markdown_text(header)}:** {_markdown_text(meaning)}"
        for header, meaning in table.legend
    ]
    parts = ["\n".join(lines), _markdown_prose(table.note), "\n".join(legend)]
    return "\n\n".join(part for part in parts if part)


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_markdown_text, cells))} |"


def _markdown_prose(text: str) -> str:
    """Return text as one escaped line, in which this program's commands are still code."""
    return _prose(" ".join(text.split()), _escape_markdown, "`{}`")


def _markdown_text(text: str) -> str:
    """Return text as one line, with all markup escaped."""
    return _escape_markdown(" ".join(text.split()))


def _escape_markdown(text: str) -> str:
    """Escape whatever could start markup, HTML or a link. An underscore inside a word can't."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)
