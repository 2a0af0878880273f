"""Checks a workload in a process of its own, so that the caller never imports the user's code."""

import sys
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from throughput.errors import InputError, ProcessError
from throughput.experiment.setup import ExperimentSetup
from throughput.local.children import Child, serve
from throughput.local.scratch import scratch_folder
from throughput.local.supervisor import helper_variables
from throughput.machine.environment import loaded_thread_pools, read_environment, recorded_variables
from throughput.records.machine import Environment
from throughput.workloads.base import Job, Workload
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset

# Libraries whose version is worth recording when a workload loads them, by import name.
_TRAINING_LIBRARIES = ("catboost", "cupy", "jax", "lightgbm", "numba", "tensorflow", "torch")


class Inspection(Struct, frozen=True):
    """What loading the workload showed. `forms` are the conversions that its data needs."""

    forms: "list[Form]"
    fingerprint: str | None
    gpu_problem: str | None
    uses_all_threads: bool
    environment: Environment


def inspect_here(
    setup: ExperimentSetup, data: "Dataset | None"
) -> "tuple[Dataset | None, Inspection]":
    """Check an experiment's workload on this machine, and give the data the form that it needs."""
    timeout, sample = setup.experiment.measure.timeout_seconds, data and data.sample()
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
    with closing(Child(__name__, helper_variables(), scratch / "inspection.log")) as child:
        child.send(("inspect", (loader, jobs, sample)))
        try:
            inspection: Inspection = child.receive(max(timeout_seconds, 120))
        except ProcessError as error:
            raise InputError(f"workload: the process that was loading it {error}") from None
        except InputError as error:
            raise InputError(f"workload.{error}") from None
    # That process had its own variables, and a run records the user's.
    environment = replace(inspection.environment, variables=recorded_variables())
    return replace(inspection, environment=environment)


def main(connection: Connection) -> None:
    serve(connection, sys.modules[__name__])


def inspect(loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None") -> Inspection:
    workload = loader.load()
    return inspection_of(workload, workload.check(jobs, sample))


def inspection_of(workload: Workload, forms: "list[Form]") -> Inspection:
    """Describe a workload that this process has loaded."""
    import_module("numpy")  # A function may import it late, and the probe runs on it.
    packages = [name for name in _TRAINING_LIBRARIES if name in sys.modules]
    return Inspection(
        forms,
        workload.fingerprint,
        workload.gpu_problem,
        workload.uses_all_threads,
        read_environment(packages, loaded_thread_pools()),
    )
