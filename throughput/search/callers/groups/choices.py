"""The parameters that each group chose: in a sweep's records, and for a later sweep to take.

A group is the rows with the same values, its key, in the columns of `by`. Each has its own model.
`ALL_ROWS` takes the place of a group's number for the one model that is trained on every row.
"""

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
    """A candidate that a group may choose.

    `params` are by the experiment's names, and `estimator_params` are the same by the estimator's.
    `rounds` is the boosting round at which an earlier sweep stopped it, if it is to train so many.
    """

    params: dict[str, Any]
    estimator_params: dict[str, Any]
    rounds: int | None = None


def with_choice(record: GroupFitted, choice: Choice) -> GroupFitted:
    """Return a record with a choice's parameters: as JSON, and pickled too if JSON changes them.

    JSON would turn a tuple into a list, say, and a later sweep must get the very same values.
    """
    stored = msgspec.json.decode(msgspec.json.encode(choice.params))
    exact = None if stored == choice.params else pickle.dumps(choice.params)
    return replace(record, params=stored, exact_params=exact)


def earlier_choices(
    folder: Path,
    columns: Sequence[str],
    keys: Sequence[Key],
    choice_of: Callable[[dict[str, Any], int | None], Choice],
) -> dict[int, Choice]:
    """Return what the sweep in `folder` chose for each group that is here too, and for all rows.

    This sweep's groups are by `columns`. The result is by their numbers, which are the positions of
    their `keys`, or `ALL_ROWS`. `choice_of` makes a choice of stored parameters and rounds.
    """
    _, records = store.read_any_run(folder)
    groups = groups_in(records)
    if not groups:
        raise InputError(f"{folder} is not a sweep with by")
    # `folded` ignores differences of case and spacing in the columns' names.
    if list(map(folded, groups.columns)) != list(map(folded, columns)):
        raise InputError(f"{folder} has other groups, by {listing(groups.columns)}")

    number_by_key = {_as_text(as_stored(key)): number for number, key in enumerate(keys)}
    choices = {}
    for earlier_number, fit in latest_fits(records).items():
        number: int | None = ALL_ROWS
        if earlier_number != ALL_ROWS:
            number = number_by_key.get(_as_text(groups.keys[earlier_number]))
        if number is not None and (fit.params or fit.rounds):
            params = pickle.loads(fit.exact_params) if fit.exact_params else fit.params
            choices[number] = choice_of(params, fit.rounds)

    if not choices.keys() - {ALL_ROWS}:
        raise InputError(f"{folder} chose parameters for none of these groups")
    return choices


def _as_text(key: Sequence[Any]) -> Hashable:
    """Return a key's parts as text, by which the keys of two sweeps can be compared.

    One new text key turns a whole column of numbers into text.
    """
    return tuple(None if part is None else str(part) for part in key)
