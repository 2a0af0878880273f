"""A sample of a sweep's groups, for a measurement to time their models."""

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
    """Any run of consecutive models has large and small groups in about their real mix."""

    def __init__(self, plan: GroupPlan, groups: Sequence[int]) -> None:
        by_size = sorted(groups, key=plan.sizes.__getitem__)
        self._groups = [by_size[place] for place in _spread(len(by_size))]
        rows = list(map(plan.partition.rows_of, self._groups))
        self._rows = take_all(plan.rows, np.concatenate(rows))
        self._bounds = [0, *accumulate(map(len, rows))]
        self._works = [(plan.partition.keys[group], plan.work(group)) for group in self._groups]
        # A worker can load this only once it has the user's code. Opening the class imports ours.
        self._pickled_trainer = dumps_with_state(plan.trainer, "the estimator")
        self._trainer_class = type(plan.trainer)

    def fit_for(self, job: Job, loader: WorkloadLoader) -> Fit:
        trainer = pickle.loads(self._pickled_trainer)
        trainer.loader = loader
        trainer.in_worker = True
        rows = {name: unmapped(values) for name, values in self._rows.items()}

        def fit(index: int) -> Outcome:
            place = index % len(self._groups)
            span = slice(*self._bounds[place : place + 2])
            work = GroupWork(*self._works[place], rows, span)
            task = FitTask({self._groups[place]: {}}, 0, job.threads, job.device, work=work)
            record, _ = trainer.train_now(task)
            return Outcome(record.score)

        return fit


def _spread(total: int) -> list[int]:
    """Return places below `total`. Steps of the golden section cover them most evenly."""
    points = (0.5 + _GOLDEN_SECTION * np.arange(total)) % 1
    return list(points.argsort().argsort()[:MAX_GROUPS].tolist())
