"""Searches whose workers' code runs in this process, for tests that need hundreds of them."""

from contextlib import contextmanager
from unittest.mock import patch

import throughput
from throughput.search.engine.backends.caller import CallerBackend
from throughput.workloads.loader import WorkloadLoader


@contextmanager
def without_workers(memory_limit_bytes=10**10):
    """Yield the list of the tasks that are trained."""
    trained = []

    class InPlaceOfWorkers(CallerBackend):
        def __init__(self, choice, work, *_):
            work.trainer.memory_limit_bytes = memory_limit_bytes
            super().__init__(work.trainer, choice.layout)
            self.layout = choice.layout or self.layout
            self._trainer.in_worker = work.needs.is_sweep  # A sweep counts its warnings.

        def submit(self, worker, tasks):
            trained.extend(tasks)
            return super().submit(worker, tasks)

    with (
        patch("throughput.search.engine.driver._make_backend", InPlaceOfWorkers),
        patch("throughput.search.engine.driver.fork_hazard", lambda references: None),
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
