"""Reads machines that were not measured: one from `--what-if`, or a table of them with prices.

`plan` gives such machines' best-case time and cost. `located` puts a name before any input error
from its block.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from throughput.errors import InputError, located, suggest
from throughput.records.experiment import DataSpec
from throughput.records.machine import Offer
from throughput.units import parse_bytes

MAX_BYTES = 10 * 2**20
_COUNTS = ("cores", "vcpus", "gpus")
_KEYS = ("name", "price", *_COUNTS, "memory")
_SYNONYMS = {"core": "cores", "vcpu": "vcpus", "gpu": "gpus", "ram": "memory"}
_EXAMPLE = "write one like cores=64,price=3.06 or name=small,vcpus=8,gpus=1,memory=32GB,price=1.2"
_MAX_NUMBER = 10**6
_MAX_MEMORY_BYTES = 20 * MAX_BYTES
_CURRENCY = re.compile(r"[$€£¥]")
_SIZE_UNIT = re.compile(r"(?i)[kmgt]i?b")


def offer_of(given: Mapping[str, Any] | str) -> Offer:
    """Return the machine that "cores=64,price=3.06", or a dict with such keys, describes.

    A `memory` without a unit is in GB.
    """
    values = _values_by_key(given)
    counts = {key: int(_checked_number(key, values[key])) for key in _COUNTS if key in values}
    cores = counts.get("cores")
    if not cores and counts.get("vcpus"):
        cores = max(1, counts["vcpus"] // 2)  # In most clouds, two share a core.
    if not cores and not counts.get("gpus"):
        raise InputError(f"give the machine's cores, vcpus or gpus; {_EXAMPLE}")

    return Offer(
        cores=cores,
        gpus=counts.get("gpus"),
        price=_checked_number("price", values["price"]) if "price" in values else None,
        name=str(values["name"]).strip() if "name" in values else None,
        vcpus=counts.get("vcpus"),
        memory=_memory_bytes(values["memory"]) if "memory" in values else None,
    )


def _values_by_key(machine: Mapping[str, Any] | str) -> dict[str, Any]:
    """Return a machine's values by their keys in lower case. Unknown keys are refused."""
    if isinstance(machine, str):
        settings = [part.partition("=") for part in machine.split(",") if part.strip()]
        pairs = [(name, value) for name, _, value in settings]
    else:
        pairs = list(machine.items())

    values: dict[str, Any] = {}
    for name, value in pairs:
        key = name.strip().lower()
        if key not in _KEYS or key in values:
            raise InputError(f'"{key}" is unknown or repeated; {_EXAMPLE}')
        values[key] = value
    return values


def read_prices(path: Path) -> list[Offer]:
    """Return the machine in each row of a table. Columns that are no machine's keys are ignored."""
    offers = []
    with located(path):
        columns, memory_units = _read_table(path)
        for position, row in enumerate(zip(*columns.values(), strict=True)):
            values = {key: cell for key, cell in zip(columns, row, strict=True) if cell != ""}
            if "memory" in values:
                values["memory"] = f"{values['memory']} {memory_units[position]}"
            with located(f"data row {position + 1}"):
                missing = {"name", "price"} - values.keys()
                if missing:
                    raise InputError(f"{min(missing)} is empty; give it in every row")
                offers.append(offer_of(values))
    return offers


def _read_table(path: Path) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the cells of each key's column, with "" for a gap, and each row's unit of memory."""
    from throughput.data.cells import Kind
    from throughput.data.load import format_of, joined, read_batches
    from throughput.data.remedies import UnclearData
    from throughput.data.table import read_columns

    def is_known(heading: str) -> bool:
        return _key_of_heading(heading) in _KEYS

    # The file's format is detected, and `is_known` finds its header row.
    spec = DataSpec()
    if format_of(path, spec) == "libsvm" or path.stat().st_size > MAX_BYTES:
        raise InputError("a table of prices is a text file of at most 10 MiB; save it as CSV")
    raw = joined(read_batches(path, spec, is_known, _MAX_MEMORY_BYTES))
    positions = _column_positions(raw.names)
    memory_units = _take_off_units(raw.columns, raw.names, positions)

    kinds: dict[int, Kind] = dict.fromkeys(positions.values(), "number")
    kinds[positions["name"]] = "categorical"
    try:
        columns = read_columns(raw, kinds)
    except UnclearData as error:  # Its remedies are options that `plan` lacks.
        cause, _, _ = str(error).partition(";")
        raise InputError(f"{cause}; write a plain number, such as 1250.5") from None
    return {key: columns[position].cells() for key, position in positions.items()}, memory_units


def _key_of_heading(heading: str) -> str:
    """Return the key that a heading's first word names: "price" for "Price ($/h)", say."""
    word, *_ = re.split(r"[\W_]+", heading.strip().lower())
    return _SYNONYMS.get(word, word)


def _column_positions(headings: list[str]) -> dict[str, int]:
    """Return the position of each key's column. A heading that is exactly the key is preferred."""
    positions = {}
    for key in _KEYS:
        matches = [
            position for position, heading in enumerate(headings) if _key_of_heading(heading) == key
        ]
        if key in _COUNTS:  # "GPU memory" and "GPU model" are no counts.
            matches = [position for position in matches if headings[position].strip().isalpha()]
        exact = [position for position in matches if headings[position].strip().lower() == key]
        best = exact or matches
        if len(best) > 1:
            raise InputError(f"two columns give {key}; remove one")
        if best:
            positions[key] = best[0]

    for keys in (["name"], ["price"], ["cores", "vcpus"]):  # One of each list is needed.
        if positions.keys().isdisjoint(keys):
            raise InputError(f"no heading says {' or '.join(keys)}; {suggest(keys[0], headings)}")
    return positions


def _take_off_units(
    columns: list[Any], headings: list[str], positions: dict[str, int]
) -> list[str]:
    """Leave only numbers in the columns of price and memory, and return each row's memory unit.

    `columns` is changed in place. The unit is the cell's, or else the heading's, or else GB.
    """
    from throughput.data.text_columns import column_of

    price_position = positions["price"]
    prices = _cell_texts(columns[price_position])
    columns[price_position] = column_of(_CURRENCY.sub("", price).strip() for price in prices)
    if "memory" not in positions:
        return []

    memory_position = positions["memory"]
    sizes = _cell_texts(columns[memory_position])
    columns[memory_position] = column_of(_SIZE_UNIT.sub("", size).strip() for size in sizes)

    heading_unit = _SIZE_UNIT.search(headings[memory_position])
    units = (_SIZE_UNIT.search(size) or heading_unit for size in sizes)
    return [unit[0] if unit else "GB" for unit in units]


def _cell_texts(column: Any) -> list[str]:
    """Return the text of each cell of a raw column, from a text file or a pandas Series."""
    from throughput.data.text_columns import cells_of

    # A text file's column is a list of chunks, each of which packs many cells.
    if isinstance(column, list):
        return cells_of(column)
    return list(column.astype("string").fillna(""))


def _checked_number(key: str, value: Any) -> float:
    """Return a key's value as a number, if it is a possible one. A count must be whole."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise InputError(f'{key}: "{value}" is not a number; {_EXAMPLE}') from None
    if not 0 <= number <= _MAX_NUMBER or (key in _COUNTS and number != math.floor(number)):
        raise InputError(f"{key}: {value} is not possible; {_EXAMPLE}")
    return number


def _memory_bytes(value: Any) -> int:
    """Return a size such as "32GB" in bytes. A plain number is in GB."""
    has_unit = isinstance(value, str) and _SIZE_UNIT.search(value)
    with located("memory"):
        return parse_bytes(value if has_unit else f"{_checked_number('memory', value)} GB")
