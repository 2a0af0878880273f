"""Writes a document's files: an HTML page that needs no network, Markdown with charts, and CSV."""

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
_OWN_COMMAND = re.compile(
    r'"[^"]*"|`((?:throughput )?(?:grid|tune|sweep|report|plan|compare|import)(?: --[a-z]+)?)`'
)
_PAGE_COLOURS = {"#ffffff": "--paper", "#1f2933": "--ink", "#e8ebee": "--rule", "#0072b2": "--blue"}
_CHART_COLOUR = re.compile(rf'(?<=[";] |=")((?:fill|stroke): )({"|".join(_PAGE_COLOURS)})(?=[";])')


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
    charts = drawn_charts(blocks)
    chart_files = {}
    for number, index in enumerate(charts, start=1):
        name = re.sub(r"[^a-z0-9]+", "-", cast(Chart, blocks[index]).title.lower()).strip("-")[:80]
        chart_files[index] = f"charts/{stem}-{number}-{name}.svg"
    contents = {chart_files[index]: svg for index, svg in charts.items()} | {
        f"{stem}.html": render_html(title, blocks, charts),
        f"{stem}.md": render_markdown(title, blocks, chart_files),
        table[0]: _csv(table[1]),
    }
    _write(folder, contents, stale=f"charts/{stem}-[0-9]*-*.svg")
    return folder / f"{stem}.html"


def drawn_charts(blocks: Sequence[Block]) -> dict[int, str]:
    """Return the SVG of each chart, by its position."""
    charts = {index: block for index, block in enumerate(blocks) if isinstance(block, Chart)}
    if not charts:
        return {}
    from throughput.reporting.drawing import draw  # Matplotlib is slow to import.

    return {index: draw(chart) for index, chart in charts.items()}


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
    title: str, blocks: Iterable[Block], charts: Mapping[int, str], stage: str | None = None
) -> str:
    """`charts` holds the SVG of each chart, by its position. A live page has a `stage`."""
    inline = {index: _inline(svg) for index, svg in charts.items()}
    named = [(type(block).__name__, block) for block in blocks]
    return printable(_template().render(title=title, blocks=named, charts=inline, stage=stage))


def _inline(svg: str) -> Markup:
    """Give a chart the page's own colours for paper and ink, so that it follows dark mode."""
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    return Markup(_CHART_COLOUR.sub(lambda found: f"{found[1]}var({_PAGE_COLOURS[found[2]]})", svg))


def _prose(text: str, plain: Callable[[str], str], code: str) -> str:
    """Escape a sentence with `plain`, and put this program's own commands in the form `code`."""
    parts, end = [], 0
    for found in _OWN_COMMAND.finditer(text):
        if found[1]:
            parts += [plain(text[end : found.start()]), code.format(found[1])]
            end = found.end()
    return "".join([*parts, plain(text[end:])])


@cache
def _template() -> Template:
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
    parts = [_block(block, chart_files.get(index)) for index, block in enumerate(blocks)]
    return printable("\n\n".join(filter(None, [f"# {_text(title)}", *parts]))) + "\n"


def _block(block: Block, chart_file: str | None) -> str:
    match block:
        case document.Heading(text):
            return f"## {_text(text)}"
        case document.Paragraph(text, strong):
            return f"**{_sentence(text)}**" if strong else _sentence(text)
        case document.Answered(question, text, command):
            lines = [f"    {line}" for line in (command or "").splitlines()]
            return "\n\n".join([f"**{_text(question)}** {_sentence(text)}", *lines])
        case document.Bullets(items):
            return "\n".join(f"- {_sentence(item)}" for item in items)
        case document.Facts(pairs=pairs):
            return "\n".join(f"- **{name}:** {_text(value)}" for name, value in pairs)
        case document.Code(title, text):
            return f"{title}:\n\n" + "\n".join(f"    {line}" for line in text.splitlines())
        case document.Table(headers, rows, note, text_columns):
            rule = [":--" if index in text_columns else "--:" for index in range(len(headers))]
            lines = [_row(headers), f"|{'|'.join(rule)}|", *map(_row, rows)]
            legend = [f"- **{_text(name)}:** {_text(meaning)}" for name, meaning in block.legend]
            return "\n\n".join(filter(None, ["\n".join(lines), _sentence(note), "\n".join(legend)]))
        case document.Plot() | document.Dots() | document.Bars():
            return f"![{_text(block.title)}]({chart_file})\n\n{_text(block.caption)}".strip()
    return ""


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _sentence(text: str) -> str:
    return _prose(" ".join(text.split()), _escaped, "`{}`")


def _text(text: str) -> str:
    return _escaped(" ".join(text.split()))


def _escaped(text: str) -> str:
    """Escape whatever could start markup, HTML or a link. An underscore inside a word can't."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)
