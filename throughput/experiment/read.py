"""Reads an experiment, and expands its `[[grid]]` blocks into the variants and cells of a machine.

A count may be written in terms of the machine: `cores`, `2*cpus`, `cores/2`, `gpus-1`.

A layout divides a machine among models: its id `8x2@1gpu` is 8 workers with 2 threads each, on one
GPU. A variant is one choice of `rows` and `params`, and a cell is one layout of one variant. The
baseline is the layout that others are compared with. A block's axes are its lists of values.
`streams` are the models that one GPU process trains at once, and `pin` gives each worker its own
CPUs. `located` puts a key's name before any input error from its block.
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

# A count in terms of the machine. The groups are a factor, a unit, a divisor and a subtrahend.
_RELATIVE_COUNT = re.compile(
    r"(?:([1-9]\d{0,8})\*)?(cores|cpus|gpus)(?:/([1-9]\d{0,8})|-(\d{1,9}))?"
)

MAX_LAYOUTS = 10_000

DEFAULT_GRID = (
    Block(workers=[1, "cores/2", "cores", "cpus", "2*cpus"]),
    Block(threads=["cores"]),
    Block(workers=["cores/2"], threads=[2]),
)
# Names that `env` may not have, each with the axis that sets it.
_SET_BY_LAYOUT = {
    "CUDA_VISIBLE_DEVICES": "gpus",
    "OMP_NUM_THREADS": "threads",
    "pin": "pin",
    "streams": "streams",
}


def read_file(path: Path) -> dict[str, Any]:
    """Parse an experiment's TOML file, in whichever Unicode encoding an editor saved it."""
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
    """Refuse a parsed document whose tables and lists are nested more than `MAX_DEPTH` deep."""
    if depth > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _check_depth(item, depth + 1)


def read_mapping(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Copy an experiment given in Python, with its paths, ranges and arrays as plain values."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, range):
            if value[MAX_RANGE:]:  # `len` overflows on a huge range.
                raise InputError(f"{value!r} is too long; use at most {MAX_RANGE:,} values")
            return list(value)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return value.tolist()
        raise InputError(f"{value!r} can't be stored with a run; use numbers, text and lists")

    document: dict[str, Any] = msgspec.to_builtins(dict(mapping), enc_hook=plain)
    return document


def resolve(document: dict[str, Any], default_name: str, machine: Machine) -> Experiment:
    """Check a parsed experiment, and work out its counts, variants and cells for a machine."""
    file = validate(document)
    measure = _resolve_measure(file.measure)
    variants, cells = expand(file.grid, measure.baseline, machine)
    # A command that starts its own pool trains several models in one run. For others this is 0.
    if isinstance(file.workload, CommandSpec):
        measure = replace(measure, models_per_run=models_per_run(file.workload, variants))
    return Experiment(
        file.name or default_name, file.workload, file.data, measure, variants, cells, file.sweep
    )


def _resolve_measure(section: MeasureSection) -> Measure:
    """Read the durations and the baseline of `[measure]`, and fill in its defaults."""
    with located("measure.seconds"):
        seconds = USUAL_SECONDS if section.seconds is None else parse_seconds(section.seconds)
        if seconds > MAX_TRIAL_SECONDS:
            raise InputError("a trial can't be set to last more than a day; a few seconds will do")
    with located("measure.timeout"):
        timeout_seconds = parse_seconds(section.timeout)
        if timeout_seconds > MAX_TIMEOUT_SECONDS:
            raise InputError('the most for one model is "7d"; measure on fewer rows or rounds')
    with located("measure.baseline"):
        baseline = parse_layout(section.baseline)
    with located("measure.precision"):
        precision = parse_percent(section.precision)

    return Measure(
        repeats=section.repeats,
        seconds=seconds,
        models_per_worker=section.models_per_worker or USUAL_MODELS_PER_WORKER,
        timeout_seconds=timeout_seconds,
        baseline=baseline,
        precision=precision,
        cut_short=section.cut_short,
        bandwidth=section.bandwidth,
        # Trials may be shortened only if the user has not said how long they are to be.
        shortens_windows=section.seconds is None and section.models_per_worker is None,
        # Only runs stored by older versions choose their extra repeats by another rule.
        has_current_rule=True,
    )


def resolve_count(count: int | str, machine: Machine, least: int = 1) -> int:
    """Return the number that a count, such as 4 or "cores/2", stands for on a machine.

    A quota limits `cores` and `cpus`. A number below `least` is refused.
    """
    text = " ".join(str(count).lower().split())
    text = re.sub(r" ?([*/-]) ?", r"\1", text)
    relative = _RELATIVE_COUNT.fullmatch(text)

    if re.fullmatch(r"-?\d{1,30}", text):
        number = int(text)
    elif relative:
        factor, unit, divisor, subtrahend = relative.groups()
        available = {
            "cores": machine.usable_cores,
            "cpus": machine.usable_cpus,
            "gpus": len(machine.gpus.cards),
        }
        scaled = available[unit] * int(factor or 1) / int(divisor or 1)
        number = max(1, int(scaled - int(subtrahend or 0)))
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
    """Return every variant, and every cell in the order of the table, baselines included.

    A variant that has a layout with GPUs also gets `1x1@1gpu`, with which those are compared.
    """
    # Params may be lists or tables, which can't be hashed, so variants are keyed by their text.
    variants: dict[str, Variant] = {}
    layouts_by_variant: dict[str, dict[Layout, None]] = {}  # Each is a set that keeps its order.
    distinct_cells = 0
    listed_cells = 0  # Duplicates merge, but expanding them takes just as long.
    for number, block in enumerate(blocks or DEFAULT_GRID, start=1):
        for variant, layout in _expand_block(block, machine, f"grid[{number}]"):
            key = repr((variant.rows, sorted(variant.params.items())))
            variants.setdefault(key, variant)
            layouts = layouts_by_variant.setdefault(key, {})

            count_before = len(layouts)
            layouts |= dict.fromkeys([baseline, layout])
            if layout.gpus:
                layouts[ONE_GPU] = None
            distinct_cells += len(layouts) - count_before
            listed_cells += 1
            _check_size(max(distinct_cells, listed_cells), "grid")

    def baseline_first(layout: Layout) -> tuple[object, ...]:
        return layout != baseline, *layout.table_order

    cells = (
        Cell(layout, position)
        for position, layouts in enumerate(layouts_by_variant.values())
        for layout in sorted(layouts, key=baseline_first)
    )
    return tuple(variants.values()), tuple(cells)


def _expand_block(block: Block, machine: Machine, where: str) -> Iterator[tuple[Variant, Layout]]:
    """Yield every combination of a block's axes. `where` names the block in messages."""

    def counts(axis: str, least: int = 1) -> list[int]:
        """Return the distinct numbers on an axis, or only `least` if the block leaves it out."""
        with located(f"{where}.{axis}"):
            written = getattr(block, axis) or [least]
            return list(dict.fromkeys(resolve_count(count, machine, least) for count in written))

    workers = counts("workers")
    threads = counts("threads")
    per_gpu = counts("procs_per_gpu")
    gpus = counts("gpus", least=0)
    streams = counts("streams")
    _check_gpu_axes(block, gpus, where)

    # A count of processes is for the whole machine if `workers` alone is given, or else for a card.
    counts_all_workers = block.workers and not block.procs_per_gpu
    processes_on_gpus = workers if counts_all_workers else per_gpu
    # For each number of cards: its counts of processes, and of streams.
    widths = {cards: (processes_on_gpus, streams) if cards else (workers, [1]) for cards in gpus}

    rows: Sequence[int | None] = block.rows or [None]
    other_axes = (threads, block.pin, rows, *block.env.values(), *block.params.values())
    width_count = sum(math.prod(map(len, width)) for width in widths.values())
    _check_size(width_count * math.prod(map(len, other_axes)), where)

    envs = [_checked_environment(values, where) for values in _combinations(block.env)]
    variants = [Variant(*pair) for pair in product(rows, _combinations(block.params))]
    for cards, (process_counts, stream_counts) in widths.items():
        combinations = product(process_counts, stream_counts, threads, block.pin, envs)
        for process_count, stream_count, thread_count, pin, env in combinations:
            total = process_count if counts_all_workers else process_count * max(cards, 1)
            with located(where):
                worker_count = resolve_count(total, machine)  # This checks its range.
                layout = Layout(worker_count, thread_count, cards, pin, env, stream_count)
            for variant in variants:
                yield variant, layout


def _check_gpu_axes(block: Block, gpus: list[int], where: str) -> None:
    """Refuse axes that could have no effect with these counts of GPUs."""
    for axis in ("procs_per_gpu", "streams"):
        if getattr(block, axis) and not any(gpus):
            raise InputError(f"{where}.{axis}: this block has no GPUs; add gpus = [1]")
    if block.procs_per_gpu and block.workers and all(gpus):
        raise InputError(f"{where}.workers: it is gpus × procs_per_gpu here; leave it out")


def parse_layout(text: str) -> Layout:
    """Read a layout's id, and hold it to the same limits as a block."""
    layout = Layout.parse(text)
    if max(layout.models_at_once, layout.threads) > MAX_COUNT:
        raise InputError(f"{layout} is out of range; use counts up to {MAX_COUNT:,}")
    _checked_environment(dict(layout.env), layout.shape)
    return layout


def _combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Return a dict for each way to take one value from every axis."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _checked_environment(values: dict[str, Any], where: str) -> tuple[tuple[str, str], ...]:
    """Check a layout's environment variables, and return them as sorted pairs of text."""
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

    texts = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in values.items()
    }
    return tuple(sorted(texts.items()))


def _check_size(layouts: int, where: str) -> None:
    """Refuse a grid with more than `MAX_LAYOUTS` layouts. `where` names it in the message."""
    if layouts > MAX_LAYOUTS:
        raise InputError(
            f"{where}: at least {min(layouts, 10**12):,} layouts, and the limit is "
            f"{MAX_LAYOUTS:,}; shorten the lists or split the experiment"
        )


def block_of(layout: Layout, variant: Variant) -> dict[str, Any]:
    """Return the `[[grid]]` block that stands for one layout of one variant."""
    block: dict[str, Any] = {
        "workers": layout.workers,
        "threads": layout.threads,
        "gpus": layout.gpus,
    }
    if layout.streams > 1:
        block["streams"] = layout.streams
    if variant.rows:
        block["rows"] = variant.rows
    params = {name: [value] for name, value in variant.params.items()}
    return block | {"pin": layout.pin, "env": dict(layout.env), "params": params}


def parse_limits(max_memory: str | float | None, max_latency: str | float | None) -> Limits:
    """Read the options `--max-memory` and `--max-latency`. None sets no limit."""
    with located("--max-memory"):
        memory_bytes = None if max_memory is None else parse_bytes(max_memory)
    with located("--max-latency"):
        latency_seconds = None if max_latency is None else parse_seconds(max_latency)
    return Limits(memory_bytes, latency_seconds)
