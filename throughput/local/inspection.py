"""Checks a workload in a process of its own, which sees no GPU.

So the caller need not import the user's code, nor open a CUDA context that would keep its own
workers off an exclusive card.

A workload is the code that trains a model, and a job is the threads, device and parameters that one
model is given. The caller is the process that the user started.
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

_MIN_TIMEOUT_SECONDS = 120
# Libraries whose version is worth recording when a workload loads them, by import name.
_TRAINING_LIBRARIES = ("catboost", "cupy", "jax", "lightgbm", "numba", "tensorflow", "torch")


class Inspection(Struct, frozen=True):
    """What loading the workload showed. `forms` are the conversions that its data needs.

    `fingerprint` is a hash of a model that was given in Python. `gpu_problems` are what would keep
    it from using a GPU. `uses_all_threads` says that every thread which a model is given does some
    work.
    """

    forms: "list[Form]"
    fingerprint: str | None
    gpu_problems: GpuProblems
    uses_all_threads: bool
    environment: Environment


def inspect_here(
    setup: ExperimentSetup, data: "Dataset | None"
) -> "tuple[Dataset | None, Inspection]":
    """Check an experiment's workload on this machine.

    Return the data in the form that the workload needs, and what the check showed.
    """
    timeout = setup.experiment.measure.timeout_seconds
    sample = setup.sample_of(data)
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
    """Load a workload in a child process, and check its jobs against a sample of the data."""
    check = pickle.dumps(partial(_inspect, jobs, sample))
    inspection: Inspection = _check_in_child(loader, check, timeout_seconds, scratch)
    # That process had its own variables, and a run records the user's.
    environment = replace(inspection.environment, variables=recorded_variables())
    return replace(inspection, environment=environment)


def check_in_subprocess(
    loader: WorkloadLoader, timeout_seconds: float, check: Callable[[Any], T]
) -> T:
    """Load the workload in a child process, and return `check(workload)` from there."""
    import cloudpickle

    with scratch_folder() as scratch:
        return cast(T, _check_in_child(loader, cloudpickle.dumps(check), timeout_seconds, scratch))


def loaded_environment() -> Environment:
    """Describe the software of a process that has loaded a workload."""
    # NumPy is loaded so that its BLAS library is recorded. A user's function may import it only as
    # it runs, and the measurement of memory bandwidth uses it in any case.
    import_module("numpy")
    packages = [name for name in _TRAINING_LIBRARIES if name in sys.modules]
    return read_environment(packages, loaded_thread_pools())


def _check_in_child(
    loader: WorkloadLoader, check: bytes, timeout_seconds: float, scratch: Path
) -> Any:
    """Start a process that calls `run_check` with a pickled function, and return its answer.

    `helper_variables` gives that process one thread and no GPU.
    """
    with closing(Child(__name__, helper_variables(), scratch / "inspection.log")) as child:
        child.send(("run_check", (loader, check)))
        try:
            return child.receive(max(timeout_seconds, _MIN_TIMEOUT_SECONDS))
        except ProcessError as error:
            raise InputError(f"workload: the process that was loading it {error}") from None


def main(connection: Connection) -> None:
    """Run as the child process, whose parent calls this module's `run_check`."""
    garbage.collect_rarely()  # The collector would slow the imports.
    serve(connection, sys.modules[__name__])


def run_check(loader: WorkloadLoader, check: bytes) -> Any:
    """In the child, load the workload and call the pickled function `check` with it."""
    with located("workload", "."):  # An error then names its key in full, as in "workload.params".
        workload = loader.load()
    return pickle.loads(check)(workload)  # Only now can the user's classes be found.


def _inspect(jobs: Sequence[Job], sample: "Dataset | None", workload: Workload) -> Inspection:
    """Check a loaded workload's jobs, and gather what the caller needs to know of it."""
    with located("workload", "."):
        forms = workload.check(jobs, sample)
    return Inspection(
        forms,
        workload.fingerprint,
        workload.gpu_problems(),
        workload.uses_all_threads,
        loaded_environment(),
    )
