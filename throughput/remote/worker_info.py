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
    """What one worker of a cluster has: its threads, memory, CPUs, cards and packages.

    `machine` is the worker's own share of its host, and `kernel_id` tells machines apart. `job` is
    the id of the batch job that it is in, if any.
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
        """The UUID of the GPU that "cuda" means in this worker: its first, or None."""
        return next((card.uuid for card in self.machine.gpus.cards), None)


def request_info(cluster: ClusterClient, address: str) -> Future[WorkerInfo | str]:
    """Start to ask a worker what it has, and return a future of the answer.

    If the worker can't take part, the answer is a text that finishes the sentence "The worker ...".
    """

    async def ask() -> WorkerInfo | str:
        run = cluster.client.run
        try:
            problem = await _version_problem(run(pkgutil.resolve_name, _VERSION, workers=[address]))
            if problem:
                return problem
            worker: WorkerInfo = (await run(_read_info, workers=[address]))[address]
        except Exception as error:
            return f"could not be asked ({describe(error)})"
        return worker

    return cluster.run_in_loop(ask)


def worker_infos(cluster: ClusterClient) -> list[WorkerInfo]:
    """Describe every worker of a cluster. Raise InputError if any can't take part.

    A worker can't if it gives no answer, or lacks this version of this package.
    """
    addresses = sorted(cluster.refresh_threads())
    requests = {address: request_info(cluster, address) for address in addresses}
    wait(requests.values(), _INFO_SECONDS + len(requests) / 10)

    workers = []
    unfit = defaultdict(list)  # The addresses of the workers that have each problem.
    for address, request in requests.items():
        is_unanswered = request.cancel()
        info_or_problem = "gave no answer; is it stuck?" if is_unanswered else request.result()
        if isinstance(info_or_problem, WorkerInfo):
            workers.append(info_or_problem)
        elif address in cluster.refresh_threads():  # An adaptive cluster may have just retired it.
            unfit[info_or_problem].append(address)

    for problem, (first, *rest) in unfit.items():
        likewise = f" The same goes for {listing(rest)}." if rest else ""
        raise InputError(f"--scheduler: the worker at {first} {problem}.{likewise}")
    return workers


def workers_to_measure(cluster: ClusterClient) -> list[WorkerInfo]:
    """Describe every worker of a cluster, which must have at least one."""
    workers = worker_infos(cluster)
    if not workers:
        raise InputError(
            "--scheduler: the cluster has no workers; start some, or wait until its jobs do"
        )
    return workers


def require_package_on_scheduler(cluster: ClusterClient) -> None:
    """Refuse a scheduler that lacks this version of this package, since it unpickles its tasks."""
    ask_version = partial(cluster.client.run_on_scheduler, pkgutil.resolve_name, _VERSION)
    problem = cluster.ask_scheduler(lambda: _version_problem(ask_version()))
    if problem:
        raise InputError(f"--scheduler: the scheduler {problem}")


def by_host(workers: Iterable[WorkerInfo]) -> dict[str, list[WorkerInfo]]:
    """Group workers by their host's name. A batch job has its own CPUs, so it counts as a host."""
    groups = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: worker.address):
        groups[worker.host, worker.job].append(worker)
    jobs_on_host = Counter(host for host, _ in groups)

    by_name = {}
    for (host, job), members in groups.items():
        name = f"{host} job {job}" if job and jobs_on_host[host] > 1 else host
        by_name[name] = members
    return by_name


def other_training_library(worker: WorkerInfo, first: WorkerInfo) -> str | None:
    """Say which training library a worker has in another version than `first`, if any.

    Their scores could then not be ranked together. The text finishes the sentence "The worker ...".
    """
    for name in _TRAINING_PACKAGES:
        version = worker.packages.get(name)
        expected = first.packages.get(name)
        if version and expected and version != expected:
            return f"has {name} {version}, and the one at {first.address} has {expected}"
    return None


def library_version_warnings(workers: Sequence[WorkerInfo]) -> Iterator[str]:
    """Yield a warning for each library whose version on some worker is not this process's."""
    # With no extra packages or thread pools, this reads only the usual libraries' versions.
    for name, version in read_environment((), ()).packages.items():
        others = {worker.packages.get(name, "none") for worker in workers} - {version}
        if others:
            yield f"Workers have {name} {listing(sorted(others))}, and this process has {version}."


async def _version_problem(asking: Any) -> str | None:
    """Await a remote process's version of this package, and say what is wrong, if anything.

    A scheduler answers with the version, and a worker with a dict of it by its address.
    """
    try:
        answer = await asking
    except (ImportError, AttributeError):
        return f"does not have this package; {_REMEDY}"
    if isinstance(answer, dict):
        (version,) = answer.values()
    else:
        version = answer
    if version == __version__:
        return None
    return f"has version {version} of this package; {_REMEDY}"


async def _read_info(dask_worker: Any) -> WorkerInfo:
    """On a worker, read what it has. That is done on a thread, to leave its event loop free."""

    def read() -> WorkerInfo:
        machine = this_machine()
        host_and_port = dask_worker.address.partition("://")[2]
        host = host_and_port.rpartition(":")[0].strip("[]")
        job_ids = [os.environ[name] for name in _JOB_VARIABLES if os.environ.get(name)]
        return WorkerInfo(
            address=dask_worker.address,
            host=host or "local",
            threads=dask_internals.thread_count(dask_worker),
            memory_bytes=dask_internals.memory_limit_bytes(dask_worker) or machine.available_bytes,
            machine=machine,
            packages=read_environment((), ()).packages,
            kernel_id=SYSTEM.kernel_id(),
            job=job_ids[0] if job_ids else "",
        )

    return await asyncio.to_thread(read)
