"""The candidates of a `[sweep]`, in an order that never changes: a run stores only numbers."""

import math
import random
from collections.abc import Sequence
from typing import Any

from throughput.errors import InputError
from throughput.records.experiment import SweepSection

MOST_CANDIDATES = 1_000_000


class Candidates(Sequence[dict[str, Any]]):
    """Each combination of `params`, the last key changing fastest, for each of `models` indices."""

    def __init__(self, section: SweepSection) -> None:
        self._axes, self.models = section.params, section.models or 1
        self._numbered = section.models is not None
        total = math.prod(map(len, section.params.values()))
        chosen = min(total, section.samples or total)
        if chosen * self.models > MOST_CANDIDATES:
            raise InputError(
                f"sweep: {chosen * self.models:,} candidates, and the limit is "
                f"{MOST_CANDIDATES:,}; set samples, or split the sweep"
            )
        self._combinations: Sequence[int] = range(chosen)
        if chosen < total:
            # Only `random()` is promised to give the same numbers in every Python version.
            draw, drawn = random.Random(0).random, set[int]()
            while len(drawn) < chosen:
                parts = [int(draw() * len(values)) for values in section.params.values()]
                drawn.add(self._number(parts))
            self._combinations = sorted(drawn)

    def __len__(self) -> int:
        return len(self._combinations) * self.models

    def __getitem__(self, at: Any) -> Any:
        params, index = self.job(at)
        return {"index": index} | params if self._numbered else params

    def job(self, at: int) -> tuple[dict[str, Any], int]:
        """Return a candidate's parameters, and its model index."""
        position, index = divmod(at, self.models)
        number, values = self._combinations[position], {}
        for name, choices in reversed(self._axes.items()):
            number, place = divmod(number, len(choices))
            values[name] = choices[place]
        return dict(reversed(values.items())), index if self._numbered else position

    def _number(self, places: Sequence[int]) -> int:
        number = 0
        for place, choices in zip(places, self._axes.values(), strict=True):
            number = number * len(choices) + place
        return number
