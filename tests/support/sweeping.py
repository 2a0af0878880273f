"""Searches whose workers' code runs in this process, for tests that need hundreds of them."""

from contextlib import contextmanager
from unittest.mock import patch

import throughput
from throughput.search.backends.in_process import CallerBackend
from throughput.workloads.loader import WorkloadLoader


@contextmanager
def without_workers(memory_limit_bytes=10**10):
    """Yield the list of the tasks that are trained."""
    trained = []

    class InPlaceOfWorkers(CallerBackend):
        def __init__(self, machine, layout, trainer, *_, **__):
            super().__init__(trainer)
            self.layout, trainer.memory_limit_bytes = layout, memory_limit_bytes

        def submit(self, worker, tasks):
            trained.extend(tasks)
            return super().submit(worker, tasks)

        def run(self, search):
            search()

        def in_caller(self, call):
            call()

    with (
        patch("throughput.search.routing.PoolBackend", InPlaceOfWorkers),
        patch("throughput.search.sweep.LocalBackend", InPlaceOfWorkers),
        patch.object(WorkloadLoader, "library_module", None),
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
