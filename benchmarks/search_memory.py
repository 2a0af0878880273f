"""A search's peak memory on 500 MB of data, against scikit-learn's class with n_jobs=-1.

Usage: search_memory.py [PAIRS] [array|strings], with 3 pairs or more. The peak is of the sum over
all processes of their proportional set sizes, which counts a shared page once. The data is
synthetic, and the refit is included.
"""

import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module

import psutil

DATA_BYTES = 500_000_000


def array():
    import numpy as np
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    X = np.random.default_rng(0).normal(size=(DATA_BYTES // 800, 100))
    return X, X[:, 0] + X[:, 1], [StandardScaler(), Ridge()]


def strings():
    """Ten columns of distinct Python strings, which take 80 bytes each with their pointers."""
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import OneHotEncoder

    levels = np.random.default_rng(0).integers(50, size=(10, DATA_BYTES // 800))
    columns = {
        n: [f"a level of {level:06}" for level in own.tolist()] for n, own in enumerate(levels)
    }
    return pd.DataFrame(columns, dtype=object), levels[0] % 7, [OneHotEncoder(), Ridge()]


def run_one(case, module):
    from sklearn.pipeline import make_pipeline

    X, y, steps = globals()[case]()
    grid = {"ridge__alpha": [0.1, 1, 10]}
    import_module(module).GridSearchCV(make_pipeline(*steps), grid, cv=3, n_jobs=-1).fit(X, y)


def peak_bytes(case, module):
    process, peak = psutil.Popen([sys.executable, __file__, "--one", case, module]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    print(f"  {module}: {peak / 1e9:.2f} GB", flush=True)
    return peak


if sys.argv[1:2] == ["--one"]:
    run_one(*sys.argv[2:])
else:
    from common import ratio_in_pairs

    for case in sys.argv[2:] or ("array", "strings"):
        ours, theirs = (
            partial(peak_bytes, case, name) for name in ("throughput", "sklearn.model_selection")
        )
        ratio = ratio_in_pairs(ours, theirs, int(sys.argv[1]) if sys.argv[1:] else 3)
        print(f"{case}: ÷ scikit-learn's: {ratio}")
