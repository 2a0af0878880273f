"""What is timed of an experiment with `by`: each model is one group's, as a sweep trains it.

`by` names the columns whose values divide the rows into groups, and a sweep is the run that trains
a real model for each. A `Job` has the parameters, threads and device to train with. The last two
come from the layout, which is how the machine is divided among workers.
"""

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
        """Return why the model can't train on a GPU, if it can't. Groups add no reason."""
        return self._of_one_model.gpu_problems()

    def check(self, jobs: Sequence[Job], sample: "Dataset | None") -> "list[Form]":
        """Refuse parameters that contradict a layout. The sweep's plan has checked all the rest.

        The list of conversions that the data needs is empty, since each group's rows are prepared
        as in the sweep.
        """
        if isinstance(self._of_one_model, EstimatorWorkload):
            self._of_one_model.check_params(jobs)
        return []

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        """Return the function to time, which trains one sampled group's model for each index."""
        assert data
        fit: Fit = data.X.fit_for(job, self._loader)
        return fit
