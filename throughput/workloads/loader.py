"""A workload as it travels to another process.

A workload says what to train: xgboost, an estimator, the user's function or a command.
"""

import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from throughput.records.experiment import FunctionSpec, SklearnSpec, WorkloadSpec, XgboostSpec
from throughput.workloads.base import Workload


class WorkloadLoader(Struct, frozen=True):
    """A description of a workload that can be sent to another process, and loaded there.

    Paths in `spec` are relative to `folder`. `pickled` is a model given in Python, and `data` is
    the file of the saved dataset. With `by_group`, a model is trained for each group of rows, and
    `data` has a sample of the groups.
    """

    spec: WorkloadSpec
    folder: Path
    pickled: bytes | None = None
    data: Path | None = None
    by_group: bool = False

    @property
    def library_module(self) -> str | None:
        """The module to import for the model, if it is known to be a library's and not the user's.

        A library can be imported early, before workers are forked. The user's own code may change
        the import path or the environment, so it can't be imported ahead of time.
        """
        if isinstance(self.spec, XgboostSpec):
            return "throughput.workloads.boosting"
        if isinstance(self.spec, SklearnSpec) and not self.pickled:
            match = re.fullmatch(r"(sklearn\.\w+)\.\w+", self.spec.estimator)
            return match[1] if match else None
        return None

    def load(self) -> Workload:
        """Import the workload, and only the libraries that it needs."""
        if self.by_group:
            from throughput.workloads.groups import EachGroup

            of_one_model = replace(self, by_group=False)
            return EachGroup(of_one_model.load(), of_one_model)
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
