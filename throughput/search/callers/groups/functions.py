"""The trainer of a sweep by groups, for a function.

A group is the rows that share a key, and a candidate (a `Choice`) is one combination of parameters.
A task's `candidates` holds only its group's number, and its `work` has the group's key and rows.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from throughput.local.preload import Preload
from throughput.records.run import GroupFitted
from throughput.search.callers.groups.choices import Choice, with_choice
from throughput.search.callers.groups.trainer import GroupTrainer, Trained
from throughput.search.engine.tasks import FitTask
from throughput.workloads.base import Job, Outcome
from throughput.workloads.function import Function
from throughput.workloads.loader import WorkloadLoader


class GroupFunctions(GroupTrainer):
    """The trainer that calls the user's function on a group's rows, once for each candidate.

    The rows are "frame", and maybe "y". The `step` of a task's work is the group's only candidate,
    if it has been given one. `feature_positions` are the frame's columns that make X. With
    `has_plain_keys`, the function gets a key as one value, and not as a tuple.
    """

    loader: WorkloadLoader

    def __init__(
        self,
        candidates: Sequence[Choice],
        feature_positions: list[int],
        has_plain_keys: bool,
        lower_is_better: bool,
    ) -> None:
        self._candidates = candidates
        self._feature_positions = feature_positions
        self._has_plain_keys = has_plain_keys
        self._sign = -1 if lower_is_better else 1

    def preload(self) -> Preload:
        """Name what workers should import ahead: the user's code, and the modules of a task."""
        return Preload(self.loader, (__name__, "throughput.search.callers.groups.source"))

    def seconds_allowed(self, task: FitTask) -> float:
        """Allow the timeout once for each candidate, since one task calls them all."""
        return self.timeout_seconds * len(self._candidates)

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        """Call the function for each candidate, and record the best score and its parameters.

        What the function returned, beyond a score, is pickled as the group's model. With several
        candidates, that is a list of pairs of parameters and what was returned for them.
        """
        (group,) = task.candidates
        choices = [task.work.step] if task.work.step else self._candidates

        start = perf_counter()
        outcomes = [(choice, self._call(task, choice.params)) for choice in choices]
        record = GroupFitted(group, fit_seconds=(perf_counter() - start) / len(choices))

        scored = [
            (choice, outcome.score) for choice, outcome in outcomes if outcome.score is not None
        ]
        if scored:
            best, score = max(scored, key=lambda pair: self._sign * pair[1])
            record = with_choice(replace(record, score=score), best)

        returned = [
            (choice.params, outcome.returned)
            for choice, outcome in outcomes
            if outcome.returned is not None
        ]
        if not returned:
            return Trained(record)
        if len(choices) == 1:
            ((_, model),) = returned
            return Trained(with_choice(record, choices[0]), self.pickled(model))
        return Trained(record, self.pickled(returned))  # There may be no best to pick out.

    @cached_property
    def _function(self) -> Function:
        """The user's function, which is loaded at its first use."""
        function = self.loader.load()
        assert isinstance(function, Function)
        return function

    def _call(self, task: FitTask, params: dict[str, Any]) -> Outcome:
        """Call the user's function on the task's group, with one candidate's parameters."""
        (group,) = task.candidates
        key = task.work.key
        # The index of 0 is a placeholder. `set_up` runs the user's `setup`, if there is one.
        job = Job(0, task.threads or 1, task.device, self.loader.spec.params | params)
        # Each call has its own copy, so that it can't change what the next one sees.
        rows = task.work.copied_rows()
        return self._function.call(
            self._function.set_up(job),
            index=group,
            group=key[0] if self._has_plain_keys else key,
            frame=rows["frame"],
            X=rows["frame"].take(self._feature_positions, axis=1),  # `drop` takes thrice as long.
            y=rows.get("y"),
        )
