"""The data that needs no file of the user's: the bundled flights, and synthetic matrices."""

from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace

from throughput.data.columns import RawTable, Values
from throughput.data.dataset import require_memory
from throughput.data.table import Table
from throughput.records.experiment import DataSpec, Synthetic, Task

_SYNTHETIC_CLASSES = {"binary": 2, "multiclass": 5, "regression": None}


def flights(spec: DataSpec) -> RawTable:
    path = Path(__file__).with_name("flights.csv.xz")
    frame = pd.read_csv(path, dtype="category", keep_default_na=False)
    return RawTable.of_frame(frame, replace(spec, target=spec.target or "delayed"))


def synthetic(shape: Synthetic, task: Task, available_bytes: int) -> Table:
    """Draw normal features, and a noisy target of the first few that trees and lines can learn."""
    needed_bytes = 8 * shape.rows * (shape.features + 4)  # The matrix, and its shuffled copy.
    require_memory("the matrix", needed_bytes, available_bytes, "use fewer rows or features")
    random = np.random.default_rng(0)
    X = random.standard_normal((shape.rows, shape.features), dtype=np.float32)
    # Column by column, because a matrix product's rounding would depend on the BLAS kernel.
    y = X[:, 0] * X[:, -1] + random.standard_normal(shape.rows, dtype=np.float32)
    for at, weight in enumerate(random.standard_normal(min(shape.features, 10), dtype=np.float32)):
        y += weight * X[:, at]
    if classes := _SYNTHETIC_CLASSES[task]:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    return Table([], Values("", "number", y.astype(float)), matrix=X)
