"""Time and peak memory of loading a CSV file, by size, against `pandas.read_csv` and one-hot."""

import lzma
import os
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

OURS = """
from pathlib import Path
from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.records.experiment import DataSpec
spec = DataSpec(path=path, target="delayed")
encode(load_table(spec, Path(), 2**40), spec).shuffled().save(Path(path + ".out"))
"""
PEER = """
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder
frame = pd.read_csv(path).drop(columns="delayed")
text = list(frame.select_dtypes(exclude="number"))
make_column_transformer((OneHotEncoder(), text), remainder="passthrough").fit_transform(frame)
"""


def run(code, path):
    """Return a whole process's seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", f"path = {str(path)!r}\n{code}"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


header, body = lzma.decompress((files("throughput") / "data/flights.csv.xz").read_bytes()).split(
    b"\n", 1
)
with TemporaryDirectory() as folder:
    path = Path(folder, "flights.csv")
    for copies in (1, 10, 100):
        with path.open("wb") as file:
            file.writelines([header + b"\n", *[body] * copies])
        pairs = [
            {code: run(code, path) for code in ((OURS, PEER) if pair % 2 else (PEER, OURS))}
            for pair in range(3 if copies < 100 else 2)
        ]
        seconds, megabytes = (median(pair[OURS][index] for pair in pairs) for index in (0, 1))
        slower, larger = (
            median(p[OURS][index] / p[PEER][index] for p in pairs) for index in (0, 1)
        )
        print(
            f"{copies * 100_000:>10,} rows: {seconds:.1f} s ({slower:.2f}× the peer's), "
            f"{megabytes:,.0f} MB ({larger:.2f}×)"
        )
