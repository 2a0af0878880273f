"""Reads an experiment and resolves it for a machine."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from throughput.errors import InputError, located
from throughput.experiment.blocks import expand, parse_layout
from throughput.experiment.schema import MeasureSection, validate
from throughput.records.experiment import Experiment, Measure
from throughput.records.machine import Machine
from throughput.units import parse_seconds

MAX_FILE_BYTES = 2**20
MAX_TRIAL_SECONDS = 86_400
MAX_TIMEOUT_SECONDS = 7 * 86_400
MAX_RANGE = 100_000
MAX_DEPTH = 32
# The parser's time and memory grow with the square of a dotted key's parts.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_DEPTH}}}")
_TOO_DEEP = f"keys and lists may be nested {MAX_DEPTH} deep at most"


def read_file(path: Path) -> dict[str, Any]:
    """Parse an experiment file, however an editor saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}; `throughput init` writes an experiment") from None
    if_data = "if this is your data, run `throughput init DATA --target COLUMN` first"
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"an experiment is a TOML file of at most 1 MiB; {if_data}")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise InputError(f"its encoding is not UTF-8 ({error}); save it so or, {if_data}") from None
    if _DEEP_KEY.search(text):
        raise InputError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"not valid TOML: {error}; text needs straight quotes, a path needs / or single "
            "quotes, and numbers need a decimal point"
        ) from None
    _check_depth(document)
    return document


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def read_mapping(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Copy an experiment given in Python, with its paths, ranges and arrays as plain values."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, range):
            if value[MAX_RANGE:]:
                raise InputError(f"{value!r} is too long; use at most {MAX_RANGE:,} values")
            return list(value)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return value.tolist()
        raise InputError(f"{value!r} can't be stored with a run; use numbers, text and lists")

    document: dict[str, Any] = msgspec.to_builtins(dict(mapping), enc_hook=plain)
    return document


def resolve(document: dict[str, Any], default_name: str, machine: Machine) -> Experiment:
    file = validate(document)
    measure = _resolve_measure(file.measure)
    variants, cells = expand(file.grid, measure.baseline, machine)
    return Experiment(
        file.name or default_name, file.workload, file.data, measure, variants, cells, file.sweep
    )


def _resolve_measure(section: MeasureSection) -> Measure:
    with located("measure.seconds"):
        if (seconds := parse_seconds(section.seconds)) > MAX_TRIAL_SECONDS:
            raise InputError("a trial can't be set to last more than a day; a few seconds will do")
    with located("measure.timeout"):
        if (timeout_seconds := parse_seconds(section.timeout)) > MAX_TIMEOUT_SECONDS:
            raise InputError('the most for one model is "7d"; measure on fewer rows or rounds')
    with located("measure.baseline"):
        baseline = parse_layout(section.baseline)
    return Measure(section.repeats, seconds, section.models_per_worker, timeout_seconds, baseline)
