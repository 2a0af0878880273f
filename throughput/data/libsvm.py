"""Reads the libsvm format: a label, then `index:value` pairs."""

import re
from itertools import islice
from pathlib import Path

import numpy as np

from throughput.data.arrays import from_arrays
from throughput.data.dataset import Dataset
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

MOST_FEATURES = 50_000_000


def looks_like_libsvm(text: Path) -> bool:
    with text.open(encoding="utf-8") as file:
        lines = [line.split("#")[0].strip() for line in islice(file, 20)]
    pattern = r"[-+\d.eE]+(\s+(\d+|qid):[^\s,;:]+)*"
    return any(":" in line for line in lines) and all(
        re.fullmatch(pattern, line) for line in lines if line
    )


def read_libsvm(text: Path, spec: DataSpec) -> Dataset:
    from sklearn.datasets import load_svmlight_file

    try:
        X, y = load_svmlight_file(text, dtype=np.float32)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"this is not valid libsvm ({error}); each line needs one label, then index:value "
            "pairs in rising order"
        ) from None
    if X.nnz == 0:
        raise InputError("the file has no index:value pairs; check that it is libsvm")
    if (infinite := np.isinf(X.data)).any():
        row = np.searchsorted(X.indptr, infinite.argmax(), side="right")
        raise InputError(f"data row {row} has a value too large for a model; remove it")
    if X.shape[1] > MOST_FEATURES:
        raise InputError(f"{X.shape[1]:,} features, and the limit is {MOST_FEATURES:,}")
    if X.nnz < 2**31:  # It reads 64-bit indices, which most estimators refuse.
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return from_arrays(X, y, spec, encode_labels=True)
