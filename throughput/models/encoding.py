"""How a saved model's raw columns become its features."""

from typing import Any, Literal

from msgspec import Struct

from throughput.records.run import ColumnType


class EncodedColumn(Struct, frozen=True):
    """One raw column of a saved model, as it was in training.

    `levels` are a category's. `offset` is subtracted from a number or a date. The other fields say
    how the column was written in the training file.
    """

    name: str
    type: ColumnType
    levels: list[str] = []
    offset: float = 0
    decimal: str | None = None
    date_format: str | None = None
    # A boolean's own words for 0 and 1, unless those are false and true.
    words: list[str] = []
    # Whether a date came with a time zone, where that is known.
    has_zone: bool | None = None


class Encoding(Struct, frozen=True):
    """The content of `encoding.json`, whose keys docs/reference/saved-models.md describes.

    Data that came as a matrix has no `columns`. The defaults are those of release 0.1.0, whose
    files lack some keys.
    """

    categorical: Literal["one-hot", "native", "plain"] = "one-hot"
    columns: list[EncodedColumn] = []
    features: list[str] = []
    width: int = 0
    sparse: bool = False
    dtype: str = "float32"
    filled_with: list[float] | dict[str, float] | None = None
    one_hot_zero: Literal["missing"] | None = None
    zero: Literal["missing"] | None = None
    first_index: int | None = None
    missing: list[str] = []
    # For a file with no header: how many columns it has, and which is the target, from 1.
    headerless: tuple[int, int] | None = None
    classes: list[Any] | None = None
    target_offset: float = 0
