"""A sweep's candidates, in the order of their numbers.

A sweep trains a model for each candidate, which is one combination of parameters. A `SweepSection`
is the experiment's `[sweep]` table. A sweep is widened when it is resumed with more values to try.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import msgspec

from throughput.errors import InputError
from throughput.records.experiment import Experiment, Range, SweepSection

MAX_CANDIDATES = 1_000_000
# The significant digits of a value that is drawn from a range.
_DIGITS = 4


def candidates_of(experiment: Experiment) -> "Candidates":
    """Return the candidates of an experiment's sweep, keeping their numbers if it was widened."""
    assert experiment.sweep
    if not experiment.narrower_sweeps:
        return Candidates(experiment.sweep)
    return _Widened([*experiment.narrower_sweeps, experiment.sweep])


class Candidates(Sequence[dict[str, Any]]):
    """The parameters of each of a sweep's candidates, worked out from its number when asked for.

    They are each combination of `params`, the last key changing fastest, for each of `models`
    indices (the `index` that a function or a command is called with). With a range among the
    `params`, they are `samples` draws of every parameter. This order must never change, since a run
    stores only each candidate's number.
    """

    def __init__(self, section: SweepSection) -> None:
        self.models = section.models or 1
        self._has_index = section.models is not None
        self._params = section.params
        self._axes = {
            name: values for name, values in self._params.items() if isinstance(values, list)
        }
        self._has_ranges = len(self._axes) < len(self._params)

        if not self._has_ranges:
            total = math.prod(len(values) for values in self._axes.values())
        elif section.samples:
            total = section.samples
        else:
            raise InputError(
                "sweep.samples: missing; with a range, say how many candidates to draw"
            )
        count = min(total, section.samples or total)
        if count * self.models > MAX_CANDIDATES:
            raise InputError(
                f"sweep: {count * self.models:,} candidates, and the limit is "
                f"{MAX_CANDIDATES:,}; set samples, or split the sweep"
            )

        self._combinations: Sequence[int] = range(count)
        if count < total:
            self._combinations = self._draw_combinations(count)

    def __len__(self) -> int:
        return len(self._combinations) * self.models

    def __getitem__(self, candidate: Any) -> Any:
        position, index = divmod(candidate, self.models)
        number = self._combinations[position]
        if self._has_ranges:
            params = {
                name: _draw_value(name, values, number) for name, values in self._params.items()
            }
        else:
            params = self._combination(number)

        if self._has_index:
            return {"index": index} | params
        return params

    def _combination(self, number: int) -> dict[str, Any]:
        """Return the parameters of the grid's combination that has this number."""
        last_first = {}
        for name, values in reversed(self._axes.items()):
            number, position = divmod(number, len(values))
            last_first[name] = values[position]
        return dict(reversed(last_first.items()))

    def _draw_combinations(self, count: int) -> list[int]:
        """Return the sorted numbers of `count` random combinations, the same on every call.

        A sweep uses these when `samples` is fewer than its grid's combinations.
        """
        generator = random.Random(0)
        numbers: set[int] = set()
        while len(numbers) < count:
            number = 0
            for values in self._axes.values():
                # Only `random()` is promised to give the same numbers in every Python version.
                position = int(generator.random() * len(values))
                number = number * len(values) + position
            numbers.add(number)
        return sorted(numbers)


class _Widened(Candidates):
    """The candidates of a sweep that was resumed with more values, given each of its `sections`.

    Each wider section adds its new candidates at the end, so that the old keep their numbers.
    """

    def __init__(self, sections: Sequence[SweepSection]) -> None:
        self.models = 1
        self._all = list(Candidates(sections[0]))
        for section in sections[1:]:
            earlier = {_identity(params) for params in self._all}
            self._all += (
                params for params in Candidates(section) if _identity(params) not in earlier
            )

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, candidate: Any) -> Any:
        return dict(self._all[candidate])


def _identity(params: dict[str, Any]) -> bytes:
    """Return a hashable form of a candidate's parameters, whatever their order."""
    return msgspec.json.encode(sorted(params.items()))


def _draw_value(name: str, values: list[Any] | Range, sample: int) -> Any:
    """Draw one parameter's value for the sample with this number.

    Each value has a seed of its own, so a sweep with more samples begins with the same ones.
    """
    share = random.Random(f"{name} {sample}").random()
    if isinstance(values, list):
        return values[int(share * len(values))]
    if values.whole:
        first, last = values.whole
        return first + int(share * (last - first + 1))

    low, high = values.log or values.uniform or (0, 0)
    if values.log:
        value = low * (high / low) ** share
        magnitude = value
    else:
        value = low + share * (high - low)
        magnitude = high - low

    # Rounded, it can be read and typed, and is the same on every system.
    decimals = _DIGITS - 1 - math.floor(math.log10(magnitude))
    return min(high, max(low, round(value, decimals)))
