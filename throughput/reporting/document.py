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
    """It begins a section, which lasts until the next heading.

    A page keeps a `folded` section closed until it is asked for. Of one that is
    `only_on_pages`, a terminal shows only the strong paragraphs.
    """

    text: str
    folded: bool = False
    only_on_pages: bool = False


class Answered(Struct, frozen=True):
    """A question with its answer. `verdict` sets its colour, and `command` is to be typed."""

    question: str
    text: str
    command: str | None = None
    verdict: str | None = None


class Paragraph(Struct, frozen=True):
    text: str
    strong: bool = False


class Bullets(Struct, frozen=True):
    items: Sequence[str]


class Facts(Struct, frozen=True):
    """Names with their values. A name that has none is left out."""

    values: Mapping[str, object]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(name, str(value)) for name, value in self.values.items() if value]


class Table(Struct, frozen=True):
    """The first column names the rows. `text_columns` are aligned left, and the others right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: tuple[int, ...] = (0,)
    marked_row: int | None = None
    # For a heat map: how strongly to colour a cell, from 0 to 1, by row and column.
    shades: Mapping[tuple[int, int], float] = {}
    # These columns are named by the user, and so are not in the glossary.
    own_columns: tuple[int, ...] = ()

    @property
    def legend(self) -> list[tuple[str, str]]:
        """The meaning of each column that the glossary has."""
        names = (name for index, name in enumerate(self.headers) if index not in self.own_columns)
        return [(name, MEANINGS[name]) for name in dict.fromkeys(names) if name in MEANINGS]


class Code(Struct, frozen=True):
    """Text to paste, which is never wrapped."""

    title: str
    text: str


class Progress(Struct, frozen=True):
    """A bar, and a clock that counts from the Unix time `since`, when `seconds_left` were left."""

    share: float
    since: float
    seconds_left: float | None = None


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None
    label: str = ""


class Series(Struct, frozen=True):
    """A guide is not data, as the ideal line is not. A `curve` joins points in place of lines.

    A cloud is many faint dots, and a fit is a line with none.
    """

    name: str
    points: Sequence[Point]
    style: Literal["line", "dots", "guide", "cloud", "fit"] = "line"
    curve: Sequence[Point] = ()
    # Its place in the palette, where that must be the same in several charts.
    colour: int | None = None


class Plot(Struct, frozen=True):
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    caption: str = ""
    log_x: bool = False
    log_y: bool = False
    whole_x: bool = True
    from_zero: bool = True
    # Without that, the axis spans at least this share of its values, so that noise looks flat.
    min_span: float = 0
    # Whether even a single series is named.
    legend: bool = False


class Dots(Struct, frozen=True):
    """A row for each name, with a dot at its value and a bar along its interval.

    A dashed line marks the `reference`. The axis spans at least `min_span` around that.
    """

    title: str
    x_label: str
    values: Mapping[str, tuple[float, tuple[float, float] | None]]
    caption: str = ""
    reference: float | None = None
    min_span: float = 0


class Bars(Struct, frozen=True):
    """A horizontal bar for each name, with the parts stacked. Values are percentages."""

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
    own: Sequence[str] = (),
) -> Table:
    """Build a table with a row for each item. A column in which nothing is known is left out.

    `text` has the headers of the columns to align left, and `own` those that the user named.
    """
    items = list(items)
    cells = {header: [show(item) for item in items] for header, show in columns.items()}
    kept = {header: column for header, column in cells.items() if any(column)}
    return Table(
        headers=[header.strip() for header in kept],
        rows=[
            [UNKNOWN if c is None else c for c in row] for row in zip(*kept.values(), strict=True)
        ],
        note=note,
        text_columns=tuple(
            index for index, header in enumerate(kept) if index == 0 or header in text
        ),
        marked_row=next((index for index, item in enumerate(items) if item is marked), None),
        own_columns=tuple(index for index, header in enumerate(kept) if header in own),
    )


def bulleted(heading: str, items: Sequence[str], **shown: bool) -> tuple[Block, ...]:
    """Return a list under its heading, or nothing if there are no items."""
    return (Heading(heading, **shown), Bullets(items)) if items else ()
