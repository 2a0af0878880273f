"""Searches whose workers' code runs in this process, for tests that need hundreds of them."""

from contextlib import contextmanager
from unittest.mock import patch

import throughput
from throughput.search.sitting import Search


@contextmanager
def without_workers(room_bytes=10**10):
    """Yield the list of the units that are trained."""
    trained = []

    def run(search, layout, *_, **__):
        search.trainer.place(layout)
        search.trainer.room_bytes = room_bytes
        for unit in search.backlog.units:
            trained.append(unit)
            search.keep(search.trainer.train(unit))
        return layout

    with (
        patch.object(Search, "run", run),
        patch("throughput.api.sweep.known_preload", lambda spec: None),
    ):
        yield trained


def sklearn(name, **params):
    return {"kind": "sklearn", "estimator": f"sklearn.{name}", "params": params}


def xgboost(rounds=10, **params):
    return {"kind": "xgboost", "rounds": rounds, "params": params}


def swept(folder, frame, workload, params, data=None, index=False, **section):
    """Save a frame as CSV, and sweep it with "y" as the target."""
    frame.to_csv(folder / "train.csv", index=index)
    data = {"path": str(folder / "train.csv"), "target": "y"} | (data or {})
    document = {"data": data, "workload": workload, "sweep": {"params": params} | section}
    out = folder / f"run-{len(list(folder.glob('run-*')))}"
    with without_workers():
        return throughput.sweep(document, layout="1x1", out=out, dashboard="off")
