"""Data as a grid is given it."""

from throughput.data.encode import encode
from throughput.data.load import load_table


def load_data(spec, folder, available_bytes):
    return encode(load_table(spec, folder, available_bytes), spec)
