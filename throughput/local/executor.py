"""The caller's end of the host process. It imports neither Dask nor a training library."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from throughput.errors import MeasurementError
from throughput.local.children import Child, ChildEnded
from throughput.local.dashboard import Listener
from throughput.local.dask_setup import Site
from throughput.machine.environment import THREAD_COUNT_VARIABLES, worker_variables
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.workloads.loader import WorkloadLoader


@dataclass(frozen=True)
class Work:
    """What the host is to measure. With no loader it can only probe."""

    loader: WorkloadLoader | None
    layouts: tuple[Layout, ...]
    variants: tuple[Variant, ...] = ()
    timeout_seconds: float = 0
    uses_all_threads: bool = False


class HostExecutor:
    def __init__(self, host: Child) -> None:
        self._host = host

    def prepare(self, work: Work) -> float | None:
        """Hand over the work, and return the seconds that it took to import."""
        seconds: float | None = self._ask(work)
        return seconds

    def run(self, request: Request) -> Trial:
        trial: Trial = self._ask(request)
        return trial

    def _ask(self, message: object) -> Any:
        try:
            answer = self._host.ask(message)
        except ChildEnded as ending:
            raise MeasurementError(f"the scheduler's process {ending}") from None
        if isinstance(answer, OSError):
            raise MeasurementError(f"the trial could not be run: {answer}")
        return answer


@contextmanager
def start_host(
    machine: Machine, scratch: Path, dashboard: Listener | None
) -> Iterator[HostExecutor]:
    with host_process("throughput.local.host", machine, scratch, dashboard) as host:
        yield HostExecutor(host)


@contextmanager
def host_process(
    module: str, machine: Machine, scratch: Path, dashboard: Listener | None
) -> Iterator[Child]:
    """Start a host, which removes `scratch` when it ends, even if this process is killed."""
    fds = [dashboard.server.fileno()] if dashboard else []
    with closing(Child(module, helper_variables(), scratch / "host.log", fds)) as host:
        fd, token = (fds[0], dashboard.token) if dashboard else (None, None)
        host.send(Site(machine, scratch, fd, token))
        yield host


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder for the shared data and the logs."""
    with writing_scratch():
        folder = TemporaryDirectory(prefix="throughput-", ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MeasurementError(f"{error}; if the disk is full, point TMPDIR at another") from None


def helper_variables() -> dict[str, str]:
    """Return the environment for a process that is not measured: one thread, and no GPU."""
    return worker_variables(os.environ) | dict.fromkeys(THREAD_COUNT_VARIABLES, "1")
