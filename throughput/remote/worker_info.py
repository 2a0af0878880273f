"""What each of a cluster's workers was given, and whether it can run this package."""

import asyncio
import os
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from msgspec import Struct

from throughput.errors import InputError, describe
from throughput.local import dask_internals
from throughput.machine.environment import read_environment
from throughput.machine.resources import this_machine
from throughput.records.machine import Machine
from throughput.remote.client import ClusterClient
from throughput.system import SYSTEM
from throughput.units import listing
from throughput.version import __version__

_INFO_SECONDS = 15
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_TRAINING_PACKAGES = ("scikit-learn", "xgboost")
# The standard library resolves this, so a worker can be asked whatever it has installed.
_VERSION = "throughput:__version__"
_REMEDY = f"install model-throughput {__version__} there, as it is here"


class WorkerInfo(Struct, frozen=True):
    """`machine` is the worker's own share of its host, and `kernel_id` tells machines apart.

    `job` is the id of the batch job that it is in, if any.
    """

    address: str
    host: str
    threads: int
    memory_bytes: int
    machine: Machine
    packages: dict[str, str]
    kernel_id: str
    job: str = ""

    @property
    def card(self) -> str | None:
        """The GPU that "cuda" means in this worker."""
        return next((card.uuid for card in self.machine.gpus.cards), None)


def request_info(cluster: ClusterClient, address: str) -> Future[WorkerInfo | str]:
    """Start to find out about a worker. A text finishes the sentence "The worker ..."."""

    async def ask() -> WorkerInfo | str:
        run = cluster.client.run
        try:
            if problem := await _mismatch(run(pkgutil.resolve_name, _VERSION, workers=[address])):
                return problem
            worker: WorkerInfo = (await run(_read_info, workers=[address]))[address]
        except Exception as error:
            return f"could not be asked ({describe(error)})"
        return worker

    return cluster.run_in_loop(ask)


def worker_infos(cluster: ClusterClient) -> list[WorkerInfo]:
    """Return every worker, or refuse a cluster that has any that can't take part."""
    addresses = sorted(cluster.refresh_threads())
    requests = {address: request_info(cluster, address) for address in addresses}
    wait(requests.values(), _INFO_SECONDS + len(requests) / 10)
    workers, unfit = [], defaultdict(list)
    for address, answer in requests.items():
        found = "gave no answer; is it stuck?" if answer.cancel() else answer.result()
        if isinstance(found, WorkerInfo):
            workers.append(found)
        elif address in cluster.refresh_threads():  # An adaptive cluster may have just retired it.
            unfit[found].append(address)
    for problem, (first, *rest) in unfit.items():
        likewise = f" The same goes for {listing(rest)}." if rest else ""
        raise InputError(f"--scheduler: the worker at {first} {problem}.{likewise}")
    return workers


def workers_to_measure(cluster: ClusterClient) -> list[WorkerInfo]:
    if not (workers := worker_infos(cluster)):
        raise InputError(
            "--scheduler: the cluster has no workers; start some, or wait until its jobs do"
        )
    return workers


def require_package_on_scheduler(cluster: ClusterClient) -> None:
    """A scheduler unpickles the tasks that it is sent."""
    version = partial(cluster.client.run_on_scheduler, pkgutil.resolve_name, _VERSION)
    if problem := cluster.ask_scheduler(lambda: _mismatch(version())):
        raise InputError(f"--scheduler: the scheduler {problem}")


def by_host(workers: Iterable[WorkerInfo]) -> dict[str, list[WorkerInfo]]:
    """Group workers by their address. Each batch job has CPUs of its own, and counts as a host."""
    groups = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: worker.address):
        groups[worker.host, worker.job].append(worker)
    jobs = Counter(host for host, _ in groups)
    return {
        f"{host} job {job}" if job and jobs[host] > 1 else host: own
        for (host, job), own in groups.items()
    }


def other_training_library(worker: WorkerInfo, first: WorkerInfo) -> str | None:
    """Finish the sentence "The worker ...", if its scores can't be ranked with the first's."""
    for name in _TRAINING_PACKAGES:
        own, expected = (info.packages.get(name) for info in (worker, first))
        if own and expected and own != expected:
            return f"has {name} {own}, and the one at {first.address} has {expected}"
    return None


def unlike_libraries(workers: Sequence[WorkerInfo]) -> Iterator[str]:
    for name, own in read_environment((), ()).packages.items():
        if others := {worker.packages.get(name, "none") for worker in workers} - {own}:
            yield f"Workers have {name} {listing(sorted(others))}, and this process has {own}."


async def _mismatch(asking: Any) -> str | None:
    try:
        answer = await asking
    except (ImportError, AttributeError):
        return f"does not have this package; {_REMEDY}"
    (version,) = answer.values() if isinstance(answer, dict) else [answer]
    return None if version == __version__ else f"has version {version} of this package; {_REMEDY}"


async def _read_info(dask_worker: Any) -> WorkerInfo:
    def read() -> WorkerInfo:
        machine = this_machine()
        return WorkerInfo(
            address=dask_worker.address,
            host=dask_worker.address.partition("://")[2].rpartition(":")[0].strip("[]") or "local",
            threads=dask_internals.thread_count(dask_worker),
            memory_bytes=dask_internals.memory_limit_bytes(dask_worker) or machine.available_bytes,
            machine=machine,
            packages=read_environment((), ()).packages,
            kernel_id=SYSTEM.kernel_id(),
            job=next(filter(None, map(os.environ.get, _JOB_VARIABLES)), ""),
        )

    return await asyncio.to_thread(read)
