"""Checks a workload in a process of its own, which sees no GPU.

So the caller need not import the user's code, nor open a CUDA context that would keep its own
workers off an exclusive card.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from throughput import garbage
from throughput.errors import InputError, ProcessError, located
from throughput.experiment.setup import ExperimentSetup
from throughput.local.children import Child, serve
from throughput.local.scratch import scratch_folder
from throughput.local.supervisor import helper_variables
from throughput.machine.environment import loaded_thread_pools, read_environment, recorded_variables
from throughput.records.machine import Environment
from throughput.workloads.base import GpuProblems, Job, Workload
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset

T = TypeVar("T")

# Libraries whose version is worth recording when a workload loads them, by import name.
_TRAINING_LIBRARIES = ("catboost", "cupy", "jax", "lightgbm", "numba", "tensorflow", "torch")


class Inspection(Struct, frozen=True):
    """What loading the workload showed. `forms` are the conversions that its data needs."""

    forms: "list[Form]"
    fingerprint: str | None
    gpu_problems: GpuProblems
    uses_all_threads: bool
    environment: Environment


def inspect_here(
    setup: ExperimentSetup, data: "Dataset | None"
) -> "tuple[Dataset | None, Inspection]":
    """Check an experiment's workload on this machine, and give the data the form that it needs."""
    timeout, sample = setup.experiment.measure.timeout_seconds, setup.sample_of(data)
    with scratch_folder() as scratch:
        inspection = inspect_workload(setup.loader, setup.jobs(), sample, timeout, scratch)
    return setup.reshaped(data, inspection.forms), inspection


def inspect_workload(
    loader: WorkloadLoader,
    jobs: Sequence[Job],
    sample: "Dataset | None",
    timeout_seconds: float,
    scratch: Path,
) -> Inspection:
    check = pickle.dumps(partial(_inspect, jobs, sample))
    inspection: Inspection = _in_child(loader, check, timeout_seconds, scratch)
    # That process had its own variables, and a run records the user's.
    environment = replace(inspection.environment, variables=recorded_variables())
    return replace(inspection, environment=environment)


def check_apart(loader: WorkloadLoader, timeout_seconds: float, check: Callable[[Any], T]) -> T:
    """Return what `check` returns, when another process has loaded the workload and passed it."""
    import cloudpickle

    with scratch_folder() as scratch:
        return cast(T, _in_child(loader, cloudpickle.dumps(check), timeout_seconds, scratch))


def loaded_environment() -> Environment:
    """Describe the software of a process that has loaded a workload."""
    import_module("numpy")  # A function may import it late, and the probe runs on it.
    packages = [name for name in _TRAINING_LIBRARIES if name in sys.modules]
    return read_environment(packages, loaded_thread_pools())


def _in_child(loader: WorkloadLoader, check: bytes, timeout_seconds: float, scratch: Path) -> Any:
    with closing(Child(__name__, helper_variables(), scratch / "inspection.log")) as child:
        child.send(("run_check", (loader, check)))
        try:
            return child.receive(max(timeout_seconds, 120))
        except ProcessError as error:
            raise InputError(f"workload: the process that was loading it {error}") from None


def main(connection: Connection) -> None:
    garbage.collect_rarely()
    serve(connection, sys.modules[__name__])


def run_check(loader: WorkloadLoader, check: bytes) -> Any:
    with located("workload", "."):
        workload = loader.load()
    return pickle.loads(check)(workload)  # Only now can the user's classes be found.


def _inspect(jobs: Sequence[Job], sample: "Dataset | None", workload: Workload) -> Inspection:
    with located("workload", "."):
        forms = workload.check(jobs, sample)
    return Inspection(
        forms,
        workload.fingerprint,
        workload.gpu_problems(),
        workload.uses_all_threads,
        loaded_environment(),
    )
