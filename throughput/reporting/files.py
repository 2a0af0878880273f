"""Writes a document's files: HTML, Markdown with its charts, and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from throughput.errors import InputError, MeasurementError
from throughput.reporting import html, markdown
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
    for at, block in enumerate(blocks):
        if isinstance(block, Plot | Bars):
            from throughput.reporting.drawing import draw

            charts[at] = draw(block)
            name = re.sub(r"[^a-z0-9]+", "-", block.title.lower()).strip("-")[:80]
            chart_files[at] = f"charts/{stem}-{len(charts)}-{name}.svg"
    contents = {chart_files[at]: svg for at, svg in charts.items()} | {
        f"{stem}.html": html.render(title, blocks, charts),
        f"{stem}.md": markdown.render(title, blocks, chart_files),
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
