"""Checks a workload in a process of its own, so that the caller never imports the user's code."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from throughput.errors import InputError
from throughput.local.children import Child, ChildEnded
from throughput.local.executor import helper_variables
from throughput.machine.environment import loaded_thread_pools
from throughput.records.machine import ThreadPool
from throughput.workloads.base import Job, Workload
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset
    from throughput.data.forms import Form

# Libraries whose version is worth recording when a workload loads them, by import name.
_TRAINING_LIBRARIES = ("catboost", "cupy", "jax", "lightgbm", "numba", "tensorflow", "torch")


@dataclass(frozen=True)
class Inspection:
    """What loading the workload showed. The fields are as in `Workload`."""

    forms: "list[Form]"
    fingerprint: str | None
    gpu_problem: str | None
    uses_all_threads: bool
    packages: list[str]
    thread_pools: list[ThreadPool]


def inspect_workload(
    loader: WorkloadLoader,
    jobs: Sequence[Job],
    sample: "Dataset | None",
    scratch: Path,
    timeout_seconds: float,
) -> Inspection:
    with closing(Child(__name__, helper_variables(), scratch / "inspection.log")) as child:
        child.send((loader, jobs, sample))
        try:
            answer: Inspection | InputError = child.receive(max(timeout_seconds, 120))
        except ChildEnded as ending:
            raise InputError(f"workload: the process that was loading it {ending}") from None
    if isinstance(answer, InputError):
        raise InputError(f"workload.{answer}")
    return answer


def main(connection: Connection) -> None:
    loader, jobs, sample = connection.recv()
    try:
        workload = loader.load()
        connection.send(inspection_of(workload, workload.check(jobs, sample)))
    except InputError as error:
        connection.send(error)


def inspection_of(workload: Workload, forms: "list[Form]") -> Inspection:
    """Describe a workload that this process has loaded."""
    import_module("numpy")  # A function may import it late, and the probe runs on it.
    return Inspection(
        forms,
        workload.fingerprint,
        workload.gpu_problem,
        workload.uses_all_threads,
        [name for name in _TRAINING_LIBRARIES if name in sys.modules],
        loaded_thread_pools(),
    )
