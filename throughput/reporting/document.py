"""The blocks that every report is made of. They hold plain text, and each renderer escapes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")

UNKNOWN = "–"


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    strong: bool = False


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Names with their values."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    """The first column names the rows. `text_columns` are aligned left, and the others right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: tuple[int, ...] = (0,)
    marked_row: int | None = None
    # For a heat map: how strongly to colour a cell, from 0 to 1, by row and column.
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)


@dataclass(frozen=True)
class Code:
    """Text to paste, which is never wrapped."""

    title: str
    text: str


@dataclass(frozen=True)
class Progress:
    share: float


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None
    label: str = ""


@dataclass(frozen=True)
class Series:
    """A guide is not data, as the ideal line is not. A `curve` joins points in place of lines.

    A cloud is many faint dots, and a fit is a line with none.
    """

    name: str
    points: Sequence[Point]
    style: Literal["line", "dots", "guide", "cloud", "fit"] = "line"
    curve: Sequence[Point] = ()


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    caption: str = ""
    log_x: bool = False
    log_y: bool = False
    whole_x: bool = True
    from_zero: bool = True


@dataclass(frozen=True)
class Bars:
    """A horizontal bar for each name, with the parts stacked. Values are percentages."""

    title: str
    names: Sequence[str]
    parts: Mapping[str, Sequence[float]]
    caption: str = ""


Chart = Plot | Bars
Block = Heading | Paragraph | Bullets | Facts | Table | Code | Progress | Plot | Bars


def tabulate(
    items: Iterable[T],
    columns: dict[str, Callable[[T], str | None]],
    note: str = "",
    text: Sequence[str] = (),
    marked: T | None = None,
) -> Table:
    """Build a table with a row for each item. A column in which nothing is known is left out."""
    items = list(items)
    cells = {header: [show(item) for item in items] for header, show in columns.items()}
    kept = {header: column for header, column in cells.items() if any(column)}
    return Table(
        headers=[header.strip() for header in kept],
        rows=[
            [UNKNOWN if c is None else c for c in row] for row in zip(*kept.values(), strict=True)
        ],
        note=note,
        text_columns=tuple(at for at, header in enumerate(kept) if at == 0 or header in text),
        marked_row=next((at for at, item in enumerate(items) if item is marked), None),
    )
