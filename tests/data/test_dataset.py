"""Cutting, shuffling and sharing a dataset."""

import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from throughput.data.arrays import from_arrays
from throughput.data.dataset import Dataset, fingerprint
from throughput.records.experiment import DataSpec

CSV = "a,b,c,y\n" + "".join(f"{n / 2},{'uvw'[n % 3]},{n % 7},{n % 2}\n" for n in range(50))


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def buffers(X):
    if sparse.issparse(X):
        return [X.data, X.indices]
    if isinstance(X, np.ndarray):
        return [X]
    return [c.array.codes if c.dtype == "category" else c.to_numpy() for _, c in X.items()]


@pytest.mark.parametrize(
    "options", [{"drop": ("b",)}, {}, {"categorical": "native"}], ids=["dense", "csr", "frame"]
)
def test_saved_data_stays_mapped_through_take_and_split(load, tmp_path, options):
    data = load(CSV, **options).shuffled()
    data.save(tmp_path / "shared data")
    opened = Dataset.open(tmp_path / "shared data")
    assert opened.summary == data.summary
    parts = opened.take(slice(40)).split()
    for part, rows in zip(parts, (np.arange(32), np.arange(32, 40)), strict=True):
        assert fingerprint(part.X, part.y) == fingerprint(data.take(rows).X, data.y[rows])
        for array in (*buffers(part.X), part.y):
            assert is_mapped(array)
            assert not array.flags.writeable


@settings(derandomize=True, database=None, deadline=None)
@given(st.slices(9))
def test_a_slice_of_a_sparse_matrix_has_the_same_rows_as_numpys(rows):
    dense = np.arange(36.0).reshape(9, 4) % 3
    data = from_arrays(sparse.csr_matrix(dense), None, DataSpec())
    np.testing.assert_array_equal(data.take(rows).X.toarray(), dense[rows])


def test_shuffling_keeps_rows_with_their_labels_and_leads_with_every_class():
    y = np.array([0] * 98 + [1, 2])
    data = from_arrays(np.arange(100)[:, None], y, DataSpec())
    mixed = data.shuffled()
    assert sorted(mixed.X[:, 0]) == list(range(100)) != mixed.X[:, 0].tolist()
    assert mixed.y.tolist() == y[mixed.X[:, 0]].tolist()
    assert sorted(mixed.y[:3]) == [0, 1, 2]
    assert data.shuffled(10).X.tolist() == mixed.X[:10].tolist()
