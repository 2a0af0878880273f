"""The shape of an experiment file, and messages that name the key when a file departs from it."""

import math
import re
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from throughput.errors import InputError, suggest
from throughput.records.experiment import (
    Axes,
    DataSpec,
    Section,
    Split,
    SweepSection,
    Synthetic,
    WorkloadSpec,
)

Counts = Annotated[list[int | str], Meta(min_length=1)]


class Block(Section, frozen=True):
    """One `[[grid]]` block: the product of its lists."""

    workers: Counts | None = None
    threads: Counts | None = None
    gpus: Counts | None = None
    procs_per_gpu: Counts | None = None
    streams: Counts | None = None
    pin: Annotated[tuple[bool, ...], Meta(min_length=1)] = (True,)
    rows: Annotated[list[Annotated[int, Meta(ge=20)]], Meta(min_length=1)] | None = None
    env: Axes = msgspec.field(default_factory=dict)
    params: Axes = msgspec.field(default_factory=dict)


class MeasureSection(Section, frozen=True):
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 5
    seconds: float | str | None = None
    models_per_worker: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    timeout: float | str = "30m"
    baseline: str = "1x1"
    precision: str | float = "10%"
    cut_short: bool = True
    bandwidth: bool = True


class ExperimentFile(Section, frozen=True):
    workload: WorkloadSpec
    name: Annotated[str, Meta(min_length=1, max_length=100)] | None = None
    data: DataSpec | None = None
    grid: tuple[Block, ...] = ()
    measure: MeasureSection = MeasureSection()
    sweep: SweepSection | None = None


KINDS = {spec.__struct_config__.tag: spec for spec in get_args(WorkloadSpec)}
_SECTIONS = {
    "": ExperimentFile,
    "data": DataSpec,
    "data.synthetic": Synthetic,
    "grid": Block,
    "measure": MeasureSection,
    "sweep": SweepSection,
    "sweep.split": Split,
}
# For each section, the keys that hold a list, and those that hold a table of lists.
_LISTS = {
    "data": (("drop", "text", "missing", "keep"), ()),
    "grid": (
        ("workers", "threads", "gpus", "procs_per_gpu", "streams", "pin", "rows"),
        ("env", "params"),
    ),
    "sweep": ((), ("params",)),
}
_RANGE_KEYS = {"int", "log", "uniform"}
_PHRASES = {
    " of length >= 1": " that is not empty",
    " of length <= ": " no longer than ",
    " >= ": " of at least ",
    " <= ": " of at most ",
    " | null": "",
}
_TYPE_NAMES = {
    "array": "a list",
    "bool": "true or false",
    "float": "a decimal number",
    "int": "a whole number",
    "object": "a table",
    "str": "text in quotes",
}


def validate(document: dict[str, Any]) -> ExperimentFile:
    """Check a parsed document. One value stands for a list of one wherever a list is expected."""
    document = dict(document)
    if "grid" in document:
        blocks = enumerate(_listed(document["grid"]), start=1)
        document["grid"] = [
            _with_lists(block, f"grid[{n}]", *_LISTS["grid"]) for n, block in blocks
        ]
    for name in ("data", "sweep"):
        if name in document:
            document[name] = _with_lists(document[name], name, *_LISTS[name])
    try:
        file = msgspec.convert(document, ExperimentFile)
    except msgspec.ValidationError as error:
        raise InputError(_explain(str(error), document)) from None
    _check_marks(file.data or DataSpec())
    return file


def _check_marks(data: DataSpec) -> None:
    if data.decimal and data.decimal == data.thousands:
        raise InputError("data: decimal and thousands are the same mark; change one of them")
    if data.separator is not None and not re.fullmatch(r'tab|\\t|[^"\n\r]', data.separator):
        raise InputError(f'data.separator: "{data.separator}" is not one character, as ";" is')


def data_spec(keys: dict[str, Any]) -> DataSpec:
    """Check keys of `[data]` that were given as a command's options."""
    return validate({"workload": {"kind": "xgboost"}, "data": keys}).data or DataSpec()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_lists(section: Any, where: str, lists: tuple[str, ...], axes: tuple[str, ...]) -> Any:
    if not isinstance(section, dict):
        return section
    section = {key: _listed(value) if key in lists else value for key, value in section.items()}
    for key in axes:
        if isinstance(table := section.get(key), dict):
            section[key] = {
                name: _range(values, f"sweep.params.{name}")
                if where == "sweep" and isinstance(values, dict) and values.keys() & _RANGE_KEYS
                else _listed(values)
                for name, values in table.items()
            }
            # msgspec could check this, but would not say which key of the table it meant.
            if empty := [name for name, values in section[key].items() if not values]:
                raise InputError(f"{where}.{key}.{empty[0]}: expected a list that is not empty")
    return section


def _range(table: dict[str, Any], where: str) -> dict[str, Any]:
    (kind, ends), *others = table.items()
    kinds = (int,) if kind == "int" else (int, float)
    is_pair = isinstance(ends, list | tuple) and len(ends) == 2
    if others or not is_pair or not all(type(end) in kinds and math.isfinite(end) for end in ends):
        raise InputError(
            f"{where}: write a range as {{ uniform = [0.6, 1] }}, {{ log = [0.01, 0.3] }} or "
            "{ int = [3, 9] }"
        )
    if ends[0] >= ends[1] or (kind == "log" and ends[0] <= 0):
        raise InputError(f"{where}: put the lower end first, and for log keep it above zero")
    return table


def _explain(message: str, document: dict[str, Any]) -> str:
    """Reword msgspec's message as `key: problem; remedy`. Blocks are counted from 1."""
    problem, in_key, path = re.split(r" - at (`key` in )?`\$|\Z", message, maxsplit=1)
    path = re.sub(r"\[(\d+)\]", lambda found: f"[{int(found[1]) + 1}]", path.strip(".`"))
    section = re.sub(r"\[\d+\]", "", path)

    if in_key:
        return f"{path or 'the experiment'}: a key here is not text; put it in quotes"
    if field := re.match(r"Object (contains unknown|missing required) field `(.*)`", problem, re.S):
        key = f"{path}.{field[2]}".lstrip(".")
        if field[1] == "contains unknown":
            holder = _SECTIONS.get(section) or KINDS[document["workload"]["kind"]]
            return f"{key}: unknown key; {suggest(field[2], holder.__struct_fields__)}"
        if key in ("workload", "workload.kind"):
            return f"{key}: missing; [workload] needs a kind, one of {', '.join(KINDS)}"
        return f"{key}: missing; this kind of workload needs it"
    if value := re.match(r"Invalid (?:enum )?value .(.*).", problem, re.S):
        choices = _choices(section)
        remedy = suggest(value[1], choices)
        if len(choices[0]) == 1:  # Punctuation can't be listed without quotes.
            remedy = "write " + " or ".join(f'"{choice}"' for choice in choices)
        return f'{path}: "{value[1]}" is not known; {remedy}'
    for theirs, ours in _PHRASES.items():
        problem = problem.replace(theirs, ours)
    problem = re.sub(
        r"`([\w |]+)`",
        lambda types: " or ".join(_TYPE_NAMES.get(name, name) for name in types[1].split(" | ")),
        problem,
    )
    return f"{path}: {problem[0].lower()}{problem[1:]}"


def _choices(key: str) -> list[str]:
    if key == "workload.kind":
        return list(KINDS)
    section, _, name = key.rpartition(".")
    annotation = _SECTIONS[section].__annotations__[name]
    return [
        choice
        for part in get_args(annotation)
        for choice in get_args(part) or [part]
        if isinstance(choice, str)
    ]
