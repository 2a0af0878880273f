"""What measuring needs of a cluster's host. It runs there, in an agent."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import fsync
from pathlib import Path
from typing import TYPE_CHECKING

from throughput.analysis.bandwidth import Probe
from throughput.benchmark.probe import run_probe
from throughput.local.executor import Work, scratch_folder, start_host, writing_scratch
from throughput.local.inspection import Inspection, inspect_workload
from throughput.machine.environment import read_environment
from throughput.machine.topology import this_machine
from throughput.records.machine import Environment, Machine
from throughput.records.trial import Request, Trial
from throughput.workloads.base import Job
from throughput.workloads.code_bundle import CodeBundle

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset


class Station:
    """A measurement calls the methods in the order that they are written."""

    def __init__(self, stack: ExitStack, scratch: Path) -> None:
        self._stack, self._scratch, self._data = stack, scratch, scratch / "data"
        self._machine = this_machine()

    def machine(self) -> Machine:
        return self._machine

    def inspect(
        self,
        code: CodeBundle,
        jobs: Sequence[Job],
        sample: "Dataset | None",
        timeout_seconds: float,
    ) -> tuple[Inspection, Environment]:
        with writing_scratch():
            self._executor = self._stack.enter_context(
                start_host(self._machine, self._scratch, None)
            )
            self._loader = self._stack.enter_context(code.unpacked(self._scratch / "code"))
        found = inspect_workload(self._loader, jobs, sample, self._scratch, timeout_seconds)
        return found, read_environment(found.packages, found.thread_pools)

    def add_data(self, part: bytes) -> None:
        with writing_scratch(), self._data.open("ab") as file:
            file.write(part)
            file.flush()
            fsync(file.fileno())  # Or the kernel writes it back in the middle of a trial.

    def prepare(self, work: Work) -> float | None:
        loader = replace(self._loader, data=self._data if self._data.exists() else None)
        return self._executor.prepare(replace(work, loader=loader))

    def run(self, request: Request) -> Trial:
        return self._executor.run(request)

    def probe(self, sizes: Sequence[int], processes: Sequence[str]) -> Probe:
        """This one stands alone."""
        return run_probe(self._machine, sizes, processes, lambda title, seconds_left: None)


@contextmanager
def open_station() -> Iterator[Station]:
    with ExitStack() as stack:
        yield Station(stack, stack.enter_context(scratch_folder()))
