"""Reads the libsvm format: a label, then `index:value` pairs."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from throughput.data.columns import Values
from throughput.data.table import LARGEST, Table
from throughput.errors import InputError

MAX_FEATURES = 50_000_000


def looks_like_libsvm(text: str) -> bool:
    lines = [line.split("#")[0].strip() for line in text.split("\n", 20)[:20]]
    pattern = r"[-+\d.eE]+(\s+(\d+|qid):[^\s,;:]+)*"
    return any(":" in line for line in lines) and all(
        re.fullmatch(pattern, line) for line in lines if line
    )


def libsvm_batches(pieces: Iterable[str]) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield matrices with their labels. A pair's index is its column, so column 0 may be empty."""
    from sklearn.datasets import load_svmlight_file

    for piece in pieces:
        try:
            X, y, queries = load_svmlight_file(
                io.BytesIO(piece.encode()), zero_based=True, query_id=True
            )
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"this is not valid libsvm ({error}); each line needs one label, then index:value "
                "pairs in rising order"
            ) from None
        if len(queries):
            raise InputError("qid: marks data for ranking, which is not supported; remove it")
        if X.shape[1] > MAX_FEATURES + 1:
            raise InputError(f"{X.shape[1] - 1:,} features, and the limit is {MAX_FEATURES:,}")
        yield X, y


def read_libsvm(pieces: Iterable[str]) -> Table:
    matrices, labels = zip(*libsvm_batches(pieces), strict=True)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], max(each.shape[1] for each in matrices))
    X = sparse.vstack(matrices, "csr")
    if X.nnz == 0:
        raise InputError("the file has no index:value pairs; check that it is libsvm")
    if (huge := np.abs(X.data) > LARGEST).any():
        row = np.searchsorted(X.indptr, huge.argmax(), side="right")
        raise InputError(f"data row {row} has a value too large for a model; remove it")
    first_index = min(1, int(X.indices.min()))
    # SciPy makes the indices 32-bit where they fit, as most estimators need.
    X = sparse.csr_matrix((X.data, X.indices - first_index, X.indptr))
    target = Values("", "number", np.concatenate(labels))
    return Table([], target, matrix=X, first_index=first_index).labelled()
