"""A sample of a sweep's groups, for a measurement to time their models.

A sweep with `by` trains a model for each group of rows. A measurement has workers train such models
again and again, to find the fastest way to divide the machine.
"""

import pickle
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from throughput.data.dataset import unmapped
from throughput.data.groups import take_all
from throughput.search.callers.groups.plan import GroupPlan
from throughput.search.callers.groups.source import GroupWork
from throughput.search.engine.tasks import FitTask
from throughput.state.snapshot import dumps_with_state
from throughput.workloads.base import Fit, Job, Outcome
from throughput.workloads.loader import WorkloadLoader

MAX_GROUPS = 5000
_GOLDEN_SECTION = (5**0.5 - 1) / 2


class GroupSample:
    """Up to `MAX_GROUPS` of a sweep's groups, with their rows and trainer, for timed workers.

    They are in an order in which any run of consecutive models has large and small groups in about
    their real mix.
    """

    def __init__(self, plan: GroupPlan, groups: Sequence[int]) -> None:
        by_size = sorted(groups, key=plan.sizes.__getitem__)
        self._groups = [by_size[position] for position in _spread_positions(len(by_size))]
        # A step tells the trainer what to do for the group, such as which parameters it is given.
        self._keys_and_steps = [
            (plan.partition.keys[group], plan.work(group)) for group in self._groups
        ]

        # The groups' rows lie end to end. Each group's are between two neighbouring bounds.
        rows_by_group = [plan.partition.rows_of(group) for group in self._groups]
        self._rows = take_all(plan.rows, np.concatenate(rows_by_group))
        self._bounds = [0, *accumulate(map(len, rows_by_group))]

        # A worker can unpickle the trainer only once it has the user's code.
        self._pickled_trainer = dumps_with_state(plan.trainer, "the estimator")
        # This is never read. It is here so that unpickling the sample imports the trainer's module.
        self._trainer_class = type(plan.trainer)

    def fit_for(self, job: Job, loader: WorkloadLoader) -> Fit:
        """In a worker, return the function that trains one group's model for each index.

        The indices go round and round the sample. `job` has the worker's threads and device, and
        `loader` loads the user's code.
        """
        trainer = pickle.loads(self._pickled_trainer)
        trainer.loader = loader
        trainer.in_worker = True
        # Plain arrays on the same memory, since NumPy's memmap class slows every operation.
        rows = {name: unmapped(values) for name, values in self._rows.items()}

        def fit(index: int) -> Outcome:
            position = index % len(self._groups)
            group = self._groups[position]
            key, step = self._keys_and_steps[position]
            span = slice(self._bounds[position], self._bounds[position + 1])
            work = GroupWork(key, step, rows, span)
            task = FitTask({group: {}}, threads=job.threads, device=job.device, work=work)
            record, _ = trainer.train_now(task)
            return Outcome(record.score)

        return fit


def _spread_positions(total: int) -> list[int]:
    """Return up to `MAX_GROUPS` distinct positions below `total`, any run of which is spread out.

    Steps of the golden section cover a range most evenly.
    """
    points = (0.5 + _GOLDEN_SECTION * np.arange(total)) % 1
    ranks = points.argsort().argsort()
    return list(ranks[:MAX_GROUPS].tolist())
