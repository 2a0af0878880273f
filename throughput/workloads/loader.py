"""A workload as it travels to another process."""

from dataclasses import dataclass
from pathlib import Path

from throughput.records.experiment import FunctionSpec, SklearnSpec, WorkloadSpec, XgboostSpec
from throughput.workloads.base import Workload


@dataclass(frozen=True)
class WorkloadLoader:
    """Paths in `spec` are relative to `folder`. `pickled` is a model given in Python."""

    spec: WorkloadSpec
    folder: Path
    pickled: bytes | None = None
    data: Path | None = None

    def load(self) -> Workload:
        """Import the workload, and only the libraries that it needs."""
        if isinstance(self.spec, XgboostSpec):
            from throughput.workloads.boosting import Boosting

            return Boosting(self.spec)
        if isinstance(self.spec, SklearnSpec):
            from throughput.workloads.estimator import Estimator

            return Estimator(self.spec, self.folder, self.pickled)
        if isinstance(self.spec, FunctionSpec):
            from throughput.workloads.function import Function

            return Function(self.spec, self.folder, self.pickled)
        from throughput.workloads.command import Command

        return Command(self.spec, self.folder)
