"""Runs one search on 500 MB of data. Arguments: CASE MODULE, where the module has the class."""

import sys
from importlib import import_module

DATA_BYTES = 500_000_000
ROW_BYTES = 800
ROWS = DATA_BYTES // ROW_BYTES


def array():
    import numpy as np
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    X = np.random.default_rng(0).normal(size=(ROWS, 100))
    return X, X[:, 0] + X[:, 1], [StandardScaler(), Ridge()]


def strings():
    """Ten columns of distinct Python strings, which take 80 bytes each with their pointers."""
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import OneHotEncoder

    levels = np.random.default_rng(0).integers(50, size=(10, ROWS))
    columns = {
        number: [f"a level of {level:06}" for level in column.tolist()]
        for number, column in enumerate(levels)
    }
    return pd.DataFrame(columns, dtype=object), levels[0] % 7, [OneHotEncoder(), Ridge()]


# Each case returns X, y and a pipeline's steps.
CASES = {"array": array, "strings": strings}


def main(case, module):
    from sklearn.pipeline import make_pipeline

    X, y, steps = CASES[case]()
    grid = {"ridge__alpha": [0.1, 1, 10]}
    import_module(module).GridSearchCV(make_pipeline(*steps), grid, cv=3, n_jobs=-1).fit(X, y)


if __name__ == "__main__":
    main(*sys.argv[1:])
