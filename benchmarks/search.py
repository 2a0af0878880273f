"""Whole processes, start-up and refit included: our search classes against their peers.

Usage: search.py [PAIRS] [NAME...]. A NAME is a case of everyday.py, or a contestant. By default
they are the everyday suite, and "ours", "processes" and "serial". Each round runs every contestant
once, in turn, and every score of every fold must equal scikit-learn's.

    ours        the class as it comes        processes  scikit-learn's class with n_jobs=-1
    workers     the class given a layout     serial     the same with n_jobs unset
    dask-ml     dask-ml's class, which runs in the first round only
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path

import everyday
import joblib

CONTESTANTS = {
    "ours": ("throughput", {}),
    "workers": ("throughput", {"layout": f"{joblib.cpu_count()}x1"}),
    "dask-ml": ("dask_ml.model_selection", {}),
    "processes": ("sklearn.model_selection", {"n_jobs": -1}),
    "serial": ("sklearn.model_selection", {}),
}
SCIKIT_LEARN = ("processes", "serial")
# An `n_jobs` that is this much slower than the other in the first round is not run again.
CLEARLY_SLOWER = 1.15


def run_one(case, contestant, data_file):
    module, options = CONTESTANTS[contestant]
    X, y = pickle.loads(Path(data_file).read_bytes())
    results = everyday.search_for(case, import_module(module), **options).fit(X, y).cv_results_
    print(
        [
            float(score)
            for key in sorted(results)
            if key.startswith("split")
            for score in results[key]
        ]
    )


def timed(case, contestant, data_file):
    """Return the seconds and the scores, or None for a dask-ml that fails."""
    import json
    import subprocess
    import time

    command, start = (
        [sys.executable, __file__, "--one", case, contestant, data_file],
        time.perf_counter(),
    )
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode and contestant == "dask-ml":
        print(f"{case}: dask-ml failed: {done.stderr.splitlines()[-1]}")
        return None
    assert not done.returncode, done.stderr
    return seconds, json.loads(done.stdout.splitlines()[-1])


def compare(case, names, pairs, data_file):
    """Return the speed of each contestant, over that of scikit-learn at its best `n_jobs`."""
    from statistics import geometric_mean

    import numpy as np

    data_file.write_bytes(pickle.dumps(everyday.data_for(case)))
    seconds, scores = {name: [] for name in names}, {}
    for pair in range(pairs):
        for name in list(seconds)[:: (-1) ** pair]:
            if name == "dask-ml" and pair:
                continue
            if outcome := timed(case, name, data_file):
                seconds[name].append(outcome[0])
                scores[name] = outcome[1]
            else:
                del seconds[name]
        peers = {name: geometric_mean(seconds[name]) for name in SCIKIT_LEARN if name in seconds}
        best = min(peers, key=peers.get)
        for name in peers:
            if peers[name] > CLEARLY_SLOWER * peers[best]:
                del seconds[name]
    speeds = {}
    print(f"{case}: scikit-learn ({best}) took {peers[best]:.1f} s")
    for name in (name for name in seconds if name not in SCIKIT_LEARN):
        if name != "dask-ml":
            np.testing.assert_allclose(scores[name], scores[best], rtol=0, atol=1e-9)
        ratios = sorted(np.divide(seconds[best][: len(seconds[name])], seconds[name]))
        speeds[name], spread = geometric_mean(ratios), f"{ratios[0]:.2f}–{ratios[-1]:.2f}"
        print(
            f"  {name}: {speeds[name]:.2f}× its speed ({spread}, {len(ratios)} pairs)", flush=True
        )
    return speeds


def main(pairs="3", *names):
    import compileall
    from statistics import geometric_mean
    from tempfile import TemporaryDirectory

    # Installing a package compiles it, as it did the peers, but an editable install does not.
    compileall.compile_dir(Path(__file__).parents[1] / "throughput", quiet=1)
    contestants = [name for name in names if name in CONTESTANTS] or ["ours", *SCIKIT_LEARN]
    cases = [name for name in names if name not in CONTESTANTS]
    with TemporaryDirectory() as folder:
        rows = [
            compare(case, contestants, int(pairs), Path(folder, "data"))
            for case in cases or [case.__name__ for case in everyday.SUITE]
        ]
    for name in contestants:
        if speeds := [row[name] for row in rows if name in row]:
            mean, least = geometric_mean(speeds), min(speeds)
            print(
                f"{name}: geometric mean {mean:.2f}× of {len(speeds)} searches, least {least:.2f}×"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
