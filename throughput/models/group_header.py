"""What all models of a sweep by groups have in common.

It imports no scikit-learn, which the sweep of a function has no need of. Such a sweep trains a
model for each group of rows with the same values, its key, in the columns of `by`.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from throughput.data.groups import Key
from throughput.models.encoding import Encoding

if TYPE_CHECKING:
    from throughput.models.encoder import Encoder


class Header(NamedTuple):
    """The first pickle in a sweep's file of models. A function's sweep has only `keys`.

    `keys` has each group's key, by the group's number. `key_encoding` has the columns of `by`, and
    how they were written. `encoder` and `classes` are those of all rows.
    """

    keys: list[Key]
    key_encoding: Encoding | None = None
    encoder: "Encoder | None" = None
    classes: np.ndarray | None = None
    has_probabilities: bool = False
