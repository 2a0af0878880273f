"""Reads an experiment, and expands its `[[grid]]` blocks into the variants and cells of a machine.

A count may be written in terms of the machine: `cores`, `2*cpus`, `cores/2`, `gpus-1`.
"""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from throughput.errors import InputError, located
from throughput.experiment.schema import Block, MeasureSection, validate
from throughput.records.experiment import CommandSpec, Experiment, Limits, Measure
from throughput.records.layout import ONE_GPU, Cell, Layout, Variant
from throughput.records.machine import Machine
from throughput.units import parse_bytes, parse_percent, parse_seconds
from throughput.workloads.placeholders import models_per_run

USUAL_SECONDS = 1.5
USUAL_MODELS_PER_WORKER = 2

MAX_FILE_BYTES = 2**20
MAX_TRIAL_SECONDS = 86_400
MAX_TIMEOUT_SECONDS = 7 * 86_400
MAX_RANGE = 100_000
MAX_DEPTH = 32
# The parser's time and memory grow with the square of a dotted key's parts.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_DEPTH}}}")
_TOO_DEEP = f"keys and lists may be nested {MAX_DEPTH} deep at most"

MAX_COUNT = 4096

_FORM = re.compile(r"(?:([1-9]\d{0,8})\*)?(cores|cpus|gpus)(?:/([1-9]\d{0,8})|-(\d{1,9}))?")

MAX_LAYOUTS = 10_000

DEFAULT_GRID = (
    Block(workers=[1, "cores/2", "cores", "cpus", "2*cpus"]),
    Block(threads=["cores"]),
    Block(workers=["cores/2"], threads=[2]),
)
_SET_BY_LAYOUT = {
    "CUDA_VISIBLE_DEVICES": "gpus",
    "OMP_NUM_THREADS": "threads",
    "pin": "pin",
    "streams": "streams",
}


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
    if isinstance(file.workload, CommandSpec):
        measure = replace(measure, models_per_run=models_per_run(file.workload, variants))
    return Experiment(
        file.name or default_name, file.workload, file.data, measure, variants, cells, file.sweep
    )


def _resolve_measure(section: MeasureSection) -> Measure:
    with located("measure.seconds"):
        seconds = USUAL_SECONDS if section.seconds is None else parse_seconds(section.seconds)
        if seconds > MAX_TRIAL_SECONDS:
            raise InputError("a trial can't be set to last more than a day; a few seconds will do")
    with located("measure.timeout"):
        if (timeout_seconds := parse_seconds(section.timeout)) > MAX_TIMEOUT_SECONDS:
            raise InputError('the most for one model is "7d"; measure on fewer rows or rounds')
    with located("measure.baseline"):
        baseline = parse_layout(section.baseline)
    with located("measure.precision"):
        precision = parse_percent(section.precision)
    return Measure(
        section.repeats,
        seconds,
        section.models_per_worker or USUAL_MODELS_PER_WORKER,
        timeout_seconds,
        baseline,
        precision,
        section.cut_short,
        section.bandwidth,
        shortens_windows=section.seconds is None and section.models_per_worker is None,
        has_current_rule=True,
    )


def resolve_count(count: int | str, machine: Machine, least: int = 1) -> int:
    """Return the number that a count stands for here. A quota limits `cores` and `cpus`."""
    text = re.sub(r" ?([*/-]) ?", r"\1", " ".join(str(count).lower().split()))
    if re.fullmatch(r"-?\d{1,30}", text):
        number = int(text)
    elif form := _FORM.fullmatch(text):
        factor, name, divisor, less = form.groups()
        have = {
            "cores": machine.usable_cores,
            "cpus": machine.usable_cpus,
            "gpus": len(machine.gpus.cards),
        }
        number = max(1, int(have[name] * int(factor or 1) / int(divisor or 1) - int(less or 0)))
    else:
        raise InputError(
            f'"{count}" is not a count; write a whole number, or cores, cpus or gpus in a form '
            'like "cores", "2*cores", "cores/2" or "cores-1"'
        )
    if not least <= number <= MAX_COUNT:
        raise InputError(f"{number:,} is out of range; use a count from {least} to {MAX_COUNT:,}")
    return number


def expand(
    blocks: Sequence[Block], baseline: Layout, machine: Machine
) -> tuple[tuple[Variant, ...], tuple[Cell, ...]]:
    """Return every variant, and every cell in the order of the table, baselines included."""
    # Params may be lists or tables, which can't be hashed, so variants are keyed by their text.
    groups: dict[str, tuple[Variant, dict[Layout, None]]] = {}
    total = listed = 0
    for number, block in enumerate(blocks or DEFAULT_GRID, start=1):
        for variant, layout in _expand_block(block, machine, f"grid[{number}]"):
            key = repr((variant.rows, sorted(variant.params.items())))
            _, layouts = groups.setdefault(key, (variant, {}))
            total -= len(layouts)
            layouts |= dict.fromkeys([baseline, layout, *([ONE_GPU] if layout.gpus else [])])
            total += len(layouts)
            listed += 1  # Duplicates merge, but expanding them takes just as long.
            _check_size(max(total, listed), "grid")

    def table_order(layout: Layout) -> tuple[object, ...]:
        return layout != baseline, *layout.table_order

    cells = (
        Cell(layout, position)
        for position, (_, layouts) in enumerate(groups.values())
        for layout in sorted(layouts, key=table_order)
    )
    return tuple(variant for variant, _ in groups.values()), tuple(cells)


def _expand_block(block: Block, machine: Machine, where: str) -> Iterator[tuple[Variant, Layout]]:
    def counts(axis: str, least: int = 1) -> list[int]:
        with located(f"{where}.{axis}"):
            written = getattr(block, axis) or [least]
            return list(dict.fromkeys(resolve_count(count, machine, least) for count in written))

    workers, threads, per_gpu = counts("workers"), counts("threads"), counts("procs_per_gpu")
    gpus = counts("gpus", least=0)
    streams = counts("streams")
    for axis in ("procs_per_gpu", "streams"):
        if getattr(block, axis) and not any(gpus):
            raise InputError(f"{where}.{axis}: this block has no GPUs; add gpus = [1]")
    if block.procs_per_gpu and block.workers and all(gpus):
        raise InputError(f"{where}.workers: it is gpus × procs_per_gpu here; leave it out")

    by_workers = block.workers and not block.procs_per_gpu
    # For each number of cards: its counts of processes, and of streams.
    widths = {
        cards: (workers if by_workers else per_gpu, streams) if cards else (workers, [1])
        for cards in gpus
    }
    rows: Sequence[int | None] = block.rows or [None]
    axes = (threads, block.pin, rows, *block.env.values(), *block.params.values())
    shapes = sum(math.prod(map(len, width)) for width in widths.values())
    _check_size(shapes * math.prod(map(len, axes)), where)

    envs = [_environment(values, where) for values in _combinations(block.env)]
    variants = [Variant(*pair) for pair in product(rows, _combinations(block.params))]
    for cards, width in widths.items():
        for count, stream_count, thread_count, pin, env in product(
            *width, threads, block.pin, envs
        ):
            with located(where):
                processes = resolve_count(count if by_workers else count * max(cards, 1), machine)
                layout = Layout(processes, thread_count, cards, pin, env, stream_count)
            yield from ((variant, layout) for variant in variants)


def parse_layout(text: str) -> Layout:
    """Read a layout's id, and hold it to the same limits as a block."""
    layout = Layout.parse(text)
    if max(layout.models_at_once, layout.threads) > MAX_COUNT:
        raise InputError(f"{layout} is out of range; use counts up to {MAX_COUNT:,}")
    _environment(dict(layout.env), layout.shape)
    return layout


def _combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _environment(values: dict[str, Any], where: str) -> tuple[tuple[str, str], ...]:
    for name, value in values.items():
        if name in _SET_BY_LAYOUT:
            raise InputError(f"{where}.env.{name}: use the {_SET_BY_LAYOUT[name]} axis instead")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f'{where}.env: "{name}" is not a variable name; use letters and _')
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise InputError(f"{where}.env.{name}: expected text or a number, got {value!r}")
        if re.search(r",\s*[A-Za-z_]\w*=|\s\Z", str(value)):
            raise InputError(
                f'{where}.env.{name}: "{value}" could not be read back from a layout\'s id; '
                "put no NAME= after a comma, and no space at the end"
            )
    texts = {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in values.items()}
    return tuple(sorted(texts.items()))


def _check_size(layouts: int, where: str) -> None:
    if layouts > MAX_LAYOUTS:
        raise InputError(
            f"{where}: at least {min(layouts, 10**12):,} layouts, and the limit is "
            f"{MAX_LAYOUTS:,}; shorten the lists or split the experiment"
        )


def block_of(layout: Layout, variant: Variant) -> dict[str, Any]:
    """Return the `[[grid]]` block that stands for one layout of one variant."""
    shape = {"workers": layout.workers, "threads": layout.threads, "gpus": layout.gpus}
    if layout.streams > 1:
        shape["streams"] = layout.streams
    params = {name: [value] for name, value in variant.params.items()}
    rows = {"rows": variant.rows} if variant.rows else {}
    return shape | rows | {"pin": layout.pin, "env": dict(layout.env), "params": params}


def parse_limits(max_memory: str | float | None, max_latency: str | float | None) -> Limits:
    with located("--max-memory"):
        memory_bytes = None if max_memory is None else parse_bytes(max_memory)
    with located("--max-latency"):
        return Limits(memory_bytes, None if max_latency is None else parse_seconds(max_latency))
