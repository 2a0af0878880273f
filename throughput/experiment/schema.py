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

MAX_NAME_LENGTH = 100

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
    """The `[measure]` table as it is written, before its durations and baseline are read."""

    repeats: Annotated[int, Meta(ge=1, le=1000)] = 5
    seconds: float | str | None = None
    models_per_worker: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    timeout: float | str = "30m"
    baseline: str = "1x1"
    precision: str | float = "10%"
    cut_short: bool = True
    bandwidth: bool = True


class ExperimentFile(Section, frozen=True):
    """A whole experiment as it is written, before it is resolved for a machine."""

    workload: WorkloadSpec
    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)] | None = None
    data: DataSpec | None = None
    grid: tuple[Block, ...] = ()
    measure: MeasureSection = MeasureSection()
    sweep: SweepSection | None = None


# The class of each kind of workload, by its `kind`.
KINDS = {spec.__struct_config__.tag: spec for spec in get_args(WorkloadSpec)}
# The class of each section, by its path in the file.
_SECTIONS = {
    "": ExperimentFile,
    "data": DataSpec,
    "data.synthetic": Synthetic,
    "grid": Block,
    "measure": MeasureSection,
    "sweep": SweepSection,
    "sweep.split": Split,
}
# For each section, the keys that hold a list.
_LIST_KEYS = {
    "data": ("drop", "text", "missing", "keep"),
    "grid": ("workers", "threads", "gpus", "procs_per_gpu", "streams", "pin", "rows"),
    "sweep": (),
}
# For each section, the keys that hold a table of lists.
_AXES_KEYS = {"data": (), "grid": ("env", "params"), "sweep": ("params",)}
_RANGE_KEYS = {"int", "log", "uniform"}
# Parts of msgspec's messages, and the plain words for each.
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
    """Check a parsed experiment against its schema, and return it as structs.

    One value stands for a list of one wherever a list is expected.
    """
    document = dict(document)
    if "grid" in document:
        blocks = enumerate(_as_list(document["grid"]), start=1)
        document["grid"] = [
            _with_lists(block, "grid", f"grid[{number}]") for number, block in blocks
        ]
    for name in ("data", "sweep"):
        if name in document:
            document[name] = _with_lists(document[name], name, where=name)

    try:
        file = msgspec.convert(document, ExperimentFile)
    except msgspec.ValidationError as error:
        raise InputError(_explain(str(error), document)) from None
    _check_marks(file.data or DataSpec())
    return file


def _check_marks(data: DataSpec) -> None:
    """Refuse a separator, decimal mark or thousands mark that no file could be read with."""
    if data.decimal and data.decimal == data.thousands:
        raise InputError("data: decimal and thousands are the same mark; change one of them")
    if data.separator is not None and not re.fullmatch(r'tab|\\t|[^"\n\r]', data.separator):
        raise InputError(f'data.separator: "{data.separator}" is not one character, as ";" is')


def data_spec(keys: dict[str, Any]) -> DataSpec:
    """Check keys of `[data]` that were given as a command's options, and return that section."""
    document = {"workload": {"kind": "xgboost"}, "data": keys}  # Any workload would do.
    return validate(document).data or DataSpec()


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_lists(section: Any, section_name: str, where: str) -> Any:
    """Return a section with each lone value put in a list, wherever a list is expected.

    `where` names the section in messages. One that is no table is left for msgspec to refuse.
    """
    if not isinstance(section, dict):
        return section

    section = dict(section)
    for key in _LIST_KEYS[section_name]:
        if key in section:
            section[key] = _as_list(section[key])
    for key in _AXES_KEYS[section_name]:
        if isinstance(section.get(key), dict):
            allows_ranges = section_name == "sweep"
            section[key] = _checked_axes(section[key], f"{where}.{key}", allows_ranges)
    return section


def _checked_axes(table: dict[str, Any], where: str, allows_ranges: bool) -> dict[str, Any]:
    """Return a table of axes with each as a list that is not empty, or else as a range.

    An axis is a parameter's or a variable's name with the values to try. Only `[sweep]`
    `allows_ranges`, from which values are drawn. `where` names the table in messages.
    """
    axes: dict[str, Any] = {}
    for name, values in table.items():
        if allows_ranges and isinstance(values, dict) and values.keys() & _RANGE_KEYS:
            axes[name] = _checked_range(values, f"{where}.{name}")
        else:
            axes[name] = _as_list(values)

    # msgspec could check this, but would not say which key of the table it meant.
    for name, values in axes.items():
        if not values:
            raise InputError(f"{where}.{name}: expected a list that is not empty")
    return axes


def _checked_range(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Return a range such as `{"log": [0.01, 0.3]}` as it is, once its form is seen to be right."""
    (kind, ends), *other_keys = table.items()
    number_types = (int,) if kind == "int" else (int, float)
    is_pair_of_numbers = (
        isinstance(ends, list | tuple)
        and len(ends) == 2
        and all(type(end) in number_types and math.isfinite(end) for end in ends)
    )
    if other_keys or not is_pair_of_numbers:
        raise InputError(
            f"{where}: write a range as {{ uniform = [0.6, 1] }}, {{ log = [0.01, 0.3] }} or "
            "{ int = [3, 9] }"
        )

    low, high = ends
    if low >= high or (kind == "log" and low <= 0):
        raise InputError(f"{where}: put the lower end first, and for log keep it above zero")
    return table


def _explain(message: str, document: dict[str, Any]) -> str:
    """Reword msgspec's message about a document as `key: problem; remedy`."""
    # The message is like "Expected `int`, got `str` - at `$.grid[0].rows`". The place is optional.
    problem, in_key, path = re.split(r" - at (`key` in )?`\$|\Z", message, maxsplit=1)
    # Our messages count blocks from 1.
    path = re.sub(r"\[(\d+)\]", lambda index: f"[{int(index[1]) + 1}]", path.strip(".`"))
    schema_path = re.sub(r"\[\d+\]", "", path)

    if in_key:
        return f"{path or 'the experiment'}: a key here is not text; put it in quotes"

    unknown = re.match(r"Object contains unknown field `(.*)`", problem, re.S)
    if unknown:
        key = f"{path}.{unknown[1]}".lstrip(".")
        # The only section that is not listed is `[workload]`, whose class depends on its kind.
        section = _SECTIONS.get(schema_path) or KINDS[document["workload"]["kind"]]
        return f"{key}: unknown key; {suggest(unknown[1], section.__struct_fields__)}"

    missing = re.match(r"Object missing required field `(.*)`", problem, re.S)
    if missing:
        key = f"{path}.{missing[1]}".lstrip(".")
        if key in ("workload", "workload.kind"):
            return f"{key}: missing; [workload] needs a kind, one of {', '.join(KINDS)}"
        return f"{key}: missing; this kind of workload needs it"

    invalid = re.match(r"Invalid (?:enum )?value .(.*).", problem, re.S)
    if invalid:
        choices = _allowed_values(schema_path)
        remedy = suggest(invalid[1], choices)
        if len(choices[0]) == 1:  # Punctuation can't be listed without quotes.
            remedy = "write " + " or ".join(f'"{choice}"' for choice in choices)
        return f'{path}: "{invalid[1]}" is not known; {remedy}'

    return f"{path}: {_in_plain_words(problem)}"


def _in_plain_words(problem: str) -> str:
    """Reword msgspec's "Expected `int` >= 1" as "expected a whole number of at least 1", say."""

    def type_names(union: re.Match[str]) -> str:
        return " or ".join(_TYPE_NAMES.get(name, name) for name in union[1].split(" | "))

    for phrase, plain_phrase in _PHRASES.items():
        problem = problem.replace(phrase, plain_phrase)
    problem = re.sub(r"`([\w |]+)`", type_names, problem)
    return problem[0].lower() + problem[1:]


def _allowed_values(key: str) -> list[str]:
    """Return the texts that a key such as "data.format" may hold, from its `Literal` annotation."""
    if key == "workload.kind":
        return list(KINDS)

    section, _, name = key.rpartition(".")
    annotation = _SECTIONS[section].__annotations__[name]
    choices = []
    for member in get_args(annotation):
        # In a union the member is a Literal, and in a bare Literal it is one of the values.
        values = get_args(member) or [member]
        choices += [value for value in values if isinstance(value, str)]
    return choices
