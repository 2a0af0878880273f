"""A sweep's candidates, in the order of their numbers."""

import math
import random
from collections.abc import Sequence
from typing import Any

import msgspec

from throughput.errors import InputError
from throughput.records.experiment import Experiment, Range, SweepSection

MAX_CANDIDATES = 1_000_000
_DIGITS = 4


def candidates_of(experiment: Experiment) -> "Candidates":
    assert experiment.sweep
    if not experiment.narrower_sweeps:
        return Candidates(experiment.sweep)
    return _Widened([*experiment.narrower_sweeps, experiment.sweep])


class Candidates(Sequence[dict[str, Any]]):
    """Each combination of `params`, the last key changing fastest, for each of `models` indices.

    With a range among them, it is `samples` draws of every parameter.
    This order must never change, since a run stores only each candidate's number.
    """

    def __init__(self, section: SweepSection) -> None:
        self._params, self.models = section.params, section.models or 1
        self._axes = {name: own for name, own in self._params.items() if isinstance(own, list)}
        self._has_ranges = len(self._axes) < len(self._params)
        if self._has_ranges and not section.samples:
            raise InputError(
                "sweep.samples: missing; with a range, say how many candidates to draw"
            )
        self._numbered = section.models is not None
        total = math.prod(map(len, self._axes.values()))
        if self._has_ranges:
            total = section.samples or 0
        chosen = min(total, section.samples or total)
        if chosen * self.models > MAX_CANDIDATES:
            raise InputError(
                f"sweep: {chosen * self.models:,} candidates, and the limit is "
                f"{MAX_CANDIDATES:,}; set samples, or split the sweep"
            )
        self._combinations: Sequence[int] = range(chosen)
        if chosen < total:
            # Only `random()` is promised to give the same numbers in every Python version.
            draw, drawn = random.Random(0).random, set[int]()
            while len(drawn) < chosen:
                parts = [int(draw() * len(values)) for values in self._axes.values()]
                drawn.add(self._number(parts))
            self._combinations = sorted(drawn)

    def __len__(self) -> int:
        return len(self._combinations) * self.models

    def __getitem__(self, candidate: Any) -> Any:
        position, index = divmod(candidate, self.models)
        number, params = self._combinations[position], {}
        if self._has_ranges:
            params = {name: _drawn(name, own, number) for name, own in self._params.items()}
        else:
            for name, choices in reversed(self._axes.items()):
                number, place = divmod(number, len(choices))
                params[name] = choices[place]
            params = dict(reversed(params.items()))
        return {"index": index} | params if self._numbered else params

    def _number(self, places: Sequence[int]) -> int:
        number = 0
        for place, choices in zip(places, self._axes.values(), strict=True):
            number = number * len(choices) + place
        return number


class _Widened(Candidates):
    """Each wider section adds its new candidates at the end, so that the old keep their numbers."""

    def __init__(self, sections: Sequence[SweepSection]) -> None:
        self._all, self.models = list(Candidates(sections[0])), 1
        for section in sections[1:]:
            known = set(map(_identity, self._all))
            self._all += (own for own in Candidates(section) if _identity(own) not in known)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, candidate: Any) -> Any:
        return dict(self._all[candidate])


def _identity(params: dict[str, Any]) -> bytes:
    return msgspec.json.encode(sorted(params.items()))


def _drawn(name: str, values: list[Any] | Range, sample: int) -> Any:
    """Each value has a seed of its own, so more samples begin with the same ones."""
    share = random.Random(f"{name} {sample}").random()
    if isinstance(values, list):
        return values[int(share * len(values))]
    if values.whole:
        low, high = values.whole
        return low + int(share * (high - low + 1))
    least, most = values.log or values.uniform or (0, 0)
    value = least * (most / least) ** share if values.log else least + share * (most - least)
    # Rounded, it can be read and typed, and is the same on every system.
    step = value if values.log else most - least
    return min(most, max(least, round(value, _DIGITS - 1 - math.floor(math.log10(step)))))
