"""Runs one everyday search in one way, and prints every fold's scores.

Arguments: CASE WAY DATA_FILE. The file has the pickled X and y.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path

import joblib

from benchmarks.searches import everyday_cases

# The module that has each way's search classes, and the options that they are given.
WAYS = {
    "ours": ("throughput", {}),
    "workers": ("throughput", {"layout": f"{joblib.cpu_count()}x1"}),
    "dask-ml": ("dask_ml.model_selection", {}),
    "processes": ("sklearn.model_selection", {"n_jobs": -1}),
    "serial": ("sklearn.model_selection", {}),
}


def main(case, way, data_file):
    module, options = WAYS[way]
    X, y = pickle.loads(Path(data_file).read_bytes())
    search = everyday_cases.search_for(case, import_module(module), **options)
    results = search.fit(X, y).cv_results_

    fold_keys = [key for key in sorted(results) if key.startswith("split")]
    print([float(score) for key in fold_keys for score in results[key]])


if __name__ == "__main__":
    main(*sys.argv[1:])
