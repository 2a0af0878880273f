"""The parameters that each group chose: in a sweep's records, and for a later sweep to take."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from throughput import store
from throughput.data.columns import folded
from throughput.data.groups import Key, as_stored
from throughput.errors import InputError
from throughput.records.run import ALL_ROWS, GroupFitted, groups_in, latest_fits
from throughput.units import listing


class Choice(NamedTuple):
    """A candidate, by the experiment's names and by the estimator's, and where it stopped early."""

    params: dict[str, Any]
    estimator_params: dict[str, Any]
    rounds: int | None = None


def with_choice(record: GroupFitted, choice: Choice) -> GroupFitted:
    """Record the parameters as JSON, and as a pickle too if JSON would change them."""
    stored = msgspec.json.decode(msgspec.json.encode(choice.params))
    exact = None if stored == choice.params else pickle.dumps(choice.params)
    return replace(record, params=stored, exact_params=exact)


def earlier_choices(
    folder: Path,
    columns: Sequence[str],
    keys: Sequence[Key],
    choice_of: Callable[[dict[str, Any], int | None], Choice],
) -> dict[int, Choice]:
    """Return what an earlier sweep chose for these keys, and for all rows, by their numbers now."""
    records = store.read_any_run(folder)[1]
    if not (groups := groups_in(records)):
        raise InputError(f"{folder} is not a sweep with by")
    if list(map(folded, groups.columns)) != list(map(folded, columns)):
        raise InputError(f"{folder} has other groups, by {listing(groups.columns)}")
    numbers = {_identity(as_stored(key)): number for number, key in enumerate(keys)}
    choices = {}
    for group, fit in latest_fits(records).items():
        number = ALL_ROWS if group == ALL_ROWS else numbers.get(_identity(groups.keys[group]))
        if number is not None and (fit.params or fit.rounds):
            params = pickle.loads(fit.exact_params) if fit.exact_params else fit.params
            choices[number] = choice_of(params, fit.rounds)
    if not choices.keys() - {ALL_ROWS}:
        raise InputError(f"{folder} chose parameters for none of these groups")
    return choices


def _identity(key: Sequence[Any]) -> Hashable:
    """Compare keys as text, since one new text key turns a column of numbers into text."""
    return tuple(None if part is None else str(part) for part in key)
