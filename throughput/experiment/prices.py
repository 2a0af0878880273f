"""Reads machines that were not measured: one from `--what-if`, or a table of them with prices."""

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
_CURRENCY = re.compile(r"[$€£¥]")
_SIZE_UNIT = re.compile(r"(?i)[kmgt]i?b")


def offer_of(given: Mapping[str, Any] | str) -> Offer:
    """Read "cores=64,price=3.06", or a dict with the same keys. A plain `memory` is in GB."""
    if isinstance(given, str):
        pairs = [part.partition("=")[::2] for part in given.split(",") if part.strip()]
    else:
        pairs = list(given.items())
    values: dict[str, Any] = {}
    for name, value in pairs:
        key = name.strip().lower()
        if key not in _KEYS or key in values:
            raise InputError(f'"{key}" is unknown or repeated; {_EXAMPLE}')
        values[key] = value
    counts = {key: int(_number(key, values[key])) for key in _COUNTS if key in values}
    cores = counts.get("cores")
    if not cores and counts.get("vcpus"):
        cores = max(1, counts["vcpus"] // 2)  # In most clouds, two share a core.
    if not cores and not counts.get("gpus"):
        raise InputError(f"give the machine's cores, vcpus or gpus; {_EXAMPLE}")
    return Offer(
        cores=cores,
        gpus=counts.get("gpus"),
        price=_number("price", values["price"]) if "price" in values else None,
        name=str(values["name"]).strip() if "name" in values else None,
        vcpus=counts.get("vcpus"),
        memory=_memory_bytes(values["memory"]) if "memory" in values else None,
    )


def read_prices(path: Path) -> list[Offer]:
    """Other columns than the keys of a machine are passed over."""
    from throughput.data.cells import Kind
    from throughput.data.load import format_of, joined, read_batches
    from throughput.data.remedies import UnclearData
    from throughput.data.table import read_columns

    spec = DataSpec()
    with located(path):
        if format_of(path, spec) == "libsvm" or path.stat().st_size > MAX_BYTES:
            raise InputError("a table of prices is a text file of at most 10 MiB; save it as CSV")
        raw = joined(read_batches(path, spec, lambda name: _key_of(name) in _KEYS, 20 * MAX_BYTES))
        places = _places(raw.names)
        units = _take_off_units(raw.columns, raw.names, places)
        kinds: dict[int, Kind] = dict.fromkeys(places.values(), "number")
        kinds[places["name"]] = "categorical"
        try:
            columns = read_columns(raw, kinds)
        except UnclearData as error:  # Its remedies are options that `plan` lacks.
            cause, _, _ = str(error).partition(";")
            raise InputError(f"{cause}; write a plain number, such as 1250.5") from None
        cells = {key: columns[place].cells() for key, place in places.items()}
        offers = []
        for number, row in enumerate(zip(*cells.values(), strict=True)):
            given = {key: cell for key, cell in zip(cells, row, strict=True) if cell != ""}
            if "memory" in given:
                given["memory"] = f"{given['memory']} {units[number]}"
            with located(f"data row {number + 1}"):
                if missing := {"name", "price"} - given.keys():
                    raise InputError(f"{min(missing)} is empty; give it in every row")
                offers.append(offer_of(given))
    return offers


def _key_of(heading: str) -> str:
    """Take the first word, so that "Price ($/h)" and "memory_gb" are known."""
    word, *_ = re.split(r"[\W_]+", heading.strip().lower())
    return _SYNONYMS.get(word, word)


def _places(headings: list[str]) -> dict[str, int]:
    """Return the position of each key's column. A heading that is just the key goes first."""
    places = {}
    for key in _KEYS:
        found = [place for place, heading in enumerate(headings) if _key_of(heading) == key]
        if key in _COUNTS:  # "GPU memory" and "GPU model" are no counts.
            found = [place for place in found if headings[place].strip().isalpha()]
        exact = [place for place in found if headings[place].strip().lower() == key]
        if len(exact or found) > 1:
            raise InputError(f"two columns give {key}; remove one")
        if found:
            places[key] = (exact or found)[0]
    for keys in (["name"], ["price"], ["cores", "vcpus"]):
        if places.keys().isdisjoint(keys):
            raise InputError(f"no heading says {' or '.join(keys)}; {suggest(keys[0], headings)}")
    return places


def _take_off_units(columns: list[Any], headings: list[str], places: dict[str, int]) -> list[str]:
    """Leave only numbers in the columns of prices and of memory, and return the memory's units."""
    from throughput.data.text_columns import column_of

    place = places["price"]
    columns[place] = column_of(_CURRENCY.sub("", cell).strip() for cell in _texts(columns[place]))
    if "memory" not in places:
        return []
    place = places["memory"]
    cells = _texts(columns[place])
    columns[place] = column_of(_SIZE_UNIT.sub("", cell).strip() for cell in cells)
    found = (_SIZE_UNIT.search(cell) or _SIZE_UNIT.search(headings[place]) for cell in cells)
    return [unit[0] if unit else "GB" for unit in found]


def _texts(column: Any) -> list[str]:
    from throughput.data.text_columns import cells_of

    if isinstance(column, list):
        return cells_of(column)
    return list(column.astype("string").fillna(""))


def _number(key: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise InputError(f'{key}: "{value}" is not a number; {_EXAMPLE}') from None
    if not 0 <= number <= _MAX_NUMBER or (key in _COUNTS and number != math.floor(number)):
        raise InputError(f"{key}: {value} is not possible; {_EXAMPLE}")
    return number


def _memory_bytes(value: Any) -> int:
    has_unit = isinstance(value, str) and _SIZE_UNIT.search(value)
    with located("memory"):
        return parse_bytes(value if has_unit else f"{_number('memory', value)} GB")
