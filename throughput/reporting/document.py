"""The blocks that every report is made of.

Blocks hold plain text, and each renderer escapes it. A figure that is unknown stays None.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from throughput.reporting.glossary import MEANINGS

T = TypeVar("T")

UNKNOWN = "–"


class Heading(Struct, frozen=True):
    """The heading of a section, which lasts until the next heading.

    A page keeps a `folded` section closed until it is asked for. If a section is `only_on_pages`,
    a terminal shows only its strong paragraphs.
    """

    text: str
    folded: bool = False
    only_on_pages: bool = False


class Answered(Struct, frozen=True):
    """A question with its answer, and any `command` that the reader could type next.

    `verdict` only sets the colour: "does-not-limit" is good news, "limits" is bad news, and
    "unclear" is doubt.
    """

    question: str
    text: str
    command: str | None = None
    verdict: str | None = None


class Paragraph(Struct, frozen=True):
    """A paragraph of prose. A `strong` one holds an answer, and is made to stand out."""

    text: str
    strong: bool = False


class Bullets(Struct, frozen=True):
    """A bulleted list. With no items, nothing is shown."""

    items: Sequence[str]


class Facts(Struct, frozen=True):
    """A list of names with their values. A name whose value is empty or None is left out."""

    values: Mapping[str, object]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each name that has a value, with that value as text."""
        return [(name, str(value)) for name, value in self.values.items() if value]


class Table(Struct, frozen=True):
    """A table of text, whose first column names the rows.

    `text_columns` are aligned left, and the others right. `marked_row` is the position of a row to
    highlight, and `note` goes under the table.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: tuple[int, ...] = (0,)
    marked_row: int | None = None
    # For a heat map: how strongly to colour a cell, from 0 to 1, by row and column.
    shades: Mapping[tuple[int, int], float] = {}
    # These columns are named by the user, and so are not in the glossary.
    user_columns: tuple[int, ...] = ()

    @property
    def legend(self) -> list[tuple[str, str]]:
        """Each distinct header that the glossary explains, with its meaning."""
        headers = dict.fromkeys(
            header for index, header in enumerate(self.headers) if index not in self.user_columns
        )
        return [(header, MEANINGS[header]) for header in headers if header in MEANINGS]


class Code(Struct, frozen=True):
    """Text to paste, which is never wrapped."""

    title: str
    text: str


class Progress(Struct, frozen=True):
    """A progress bar filled to `share`, with a running clock.

    The clock counts from the Unix time `since`, at which the estimate was `seconds_left`.
    """

    share: float
    since: float
    seconds_left: float | None = None


class Point(NamedTuple):
    """A point of a chart. `interval` is drawn as a bar along y, and `label` beside the point."""

    x: float
    y: float
    interval: tuple[float, float] | None = None
    label: str = ""


class Series(Struct, frozen=True):
    """The points of a chart that share a name and a style.

    A "line" is dots joined by a line, which follows `curve` if there is one. "dots" are not joined.
    A "guide" is a dashed line that is not data, such as ideal scaling. A "cloud" is many faint
    dots, and a "fit" is a line with no dots.
    """

    name: str
    points: Sequence[Point]
    style: Literal["line", "dots", "guide", "cloud", "fit"] = "line"
    curve: Sequence[Point] = ()
    # Its place in the palette, where that must be the same in several charts.
    colour: int | None = None


class Plot(Struct, frozen=True):
    """A chart of series on two axes.

    With `whole_x`, the x axis has ticks only at whole numbers. With `from_zero`, a linear y axis
    starts at zero, and so does a linear x axis that is not `whole_x`.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    caption: str = ""
    log_x: bool = False
    log_y: bool = False
    whole_x: bool = True
    from_zero: bool = True
    # A y axis that is not from zero spans at least this share of its values, so noise looks flat.
    min_span: float = 0
    # Whether even a single series is named.
    legend: bool = False


class Dots(Struct, frozen=True):
    """A chart with a row for each name: a dot at its value, and a bar along its interval.

    A dashed line marks the `reference`. The axis spans at least `min_span` around that.
    """

    title: str
    x_label: str
    values: Mapping[str, tuple[float, tuple[float, float] | None]]
    caption: str = ""
    reference: float | None = None
    min_span: float = 0


class Bars(Struct, frozen=True):
    """A chart with a horizontal bar for each name. `parts` are stacked, and are percentages."""

    title: str
    names: Sequence[str]
    parts: Mapping[str, Sequence[float]]
    caption: str = ""


Chart = Plot | Dots | Bars
Block = Heading | Answered | Paragraph | Bullets | Facts | Table | Code | Progress | Chart


def tabulate(
    items: Iterable[T],
    columns: dict[str, Callable[[T], str | None]],
    note: str = "",
    text: Sequence[str] = (),
    marked: T | None = None,
    user_named: Sequence[str] = (),
) -> Table:
    """Build a table with a row for each item. A column in which nothing is known is left out.

    `columns` maps each header to a function that writes an item's cell, or returns None if that is
    unknown. Headers are stripped, so trailing spaces let two columns have the same one.
    `text` has the headers of the columns to align left, and `user_named` those that the user
    named. `marked` is the item whose row is highlighted.
    """
    items = list(items)
    all_cells = {header: [write(item) for item in items] for header, write in columns.items()}
    cells = {header: column for header, column in all_cells.items() if any(column)}
    rows = zip(*cells.values(), strict=True)
    return Table(
        headers=[header.strip() for header in cells],
        rows=[[UNKNOWN if cell is None else cell for cell in row] for row in rows],
        note=note,
        text_columns=tuple(
            index for index, header in enumerate(cells) if index == 0 or header in text
        ),
        marked_row=next((index for index, item in enumerate(items) if item is marked), None),
        user_columns=tuple(index for index, header in enumerate(cells) if header in user_named),
    )


def bulleted(heading: str, items: Sequence[str], **heading_options: bool) -> tuple[Block, ...]:
    """Return a heading and a list under it, or no blocks if there are no items.

    `heading_options` are fields of `Heading`, such as `folded`.
    """
    if not items:
        return ()
    return Heading(heading, **heading_options), Bullets(items)
