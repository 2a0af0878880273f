"""Renders a document as one HTML page that needs no network."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from throughput.reporting.document import Block
from throughput.reporting.terminal import printable


def render(
    title: str, blocks: Iterable[Block], charts: Mapping[int, str], live: bool = False
) -> str:
    """`charts` holds the SVG of each chart, by its position among the blocks."""
    inline = {
        at: Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2))
        for at, svg in charts.items()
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
