"""What is timed of an experiment with `by`: each model is one group's, as a sweep trains it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from throughput.workloads.base import EstimatorWorkload, Fit, GpuProblems, Job, Workload

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset


class EachGroup(Workload):
    """A workload that trains another workload's model on one group of rows at a time.

    Its data's `X` is not a matrix but a sample of the groups, which knows how to train them.
    """

    def __init__(self, of_one_model: Workload, loader: Any) -> None:
        """`loader` is the `WorkloadLoader` that made the workload of one model."""
        self._of_one_model = of_one_model
        self._loader = loader
        self.fingerprint = of_one_model.fingerprint
        self.uses_all_threads = of_one_model.uses_all_threads

    def gpu_problems(self) -> GpuProblems:
        return self._of_one_model.gpu_problems()

    def check(self, jobs: Sequence[Job], sample: "Dataset | None") -> "list[Form]":
        """Refuse parameters that contradict a layout. The sweep's plan has checked all the rest."""
        if isinstance(self._of_one_model, EstimatorWorkload):
            self._of_one_model.check_params(jobs)
        return []

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        assert data
        fit: Fit = data.X.fit_for(job, self._loader)
        return fit
