"""The data that needs no file of the user's: the bundled flights, and synthetic matrices."""

from importlib.resources import as_file, files

import numpy as np
import pandas as pd

from throughput.data.cells import read_cells
from throughput.data.dataset import Dataset, fingerprint, require_memory
from throughput.data.table import read_table
from throughput.records.experiment import DataSpec, Synthetic, Task
from throughput.records.manifest import DataSummary

_SYNTHETIC_CLASSES = {"binary": 2, "multiclass": 5, "regression": None}


def flights(spec: DataSpec) -> Dataset:
    with as_file(files("throughput.data") / "flights.csv.xz") as path:
        frame = pd.read_csv(path, dtype="category", keep_default_na=False)
    return read_table(
        list(frame),
        lambda at, as_text: read_cells(frame.columns[at], frame.iloc[:, at].array, spec, as_text),
        spec,
        target=spec.target or "delayed",
    )


def synthetic(shape: Synthetic, task: Task, available_bytes: int) -> Dataset:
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
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)).astype(np.int32)
    summary = DataSummary(shape.rows, shape.features, task, classes, fingerprint(X, y), X.nbytes)
    return Dataset(X, y, summary)
