"""The shape of an experiment file, and messages that name the key when a file departs from it."""

import re
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from throughput.errors import InputError, suggest
from throughput.records.experiment import DataSpec, Positive, Section, Synthetic, WorkloadSpec

Counts = Annotated[list[int | str], Meta(min_length=1)]
Axes = dict[str, Annotated[list[Any], Meta(min_length=1)]]


class Block(Section, frozen=True):
    """One `[[grid]]` block: the product of its lists."""

    workers: Counts | None = None
    threads: Counts | None = None
    gpus: Counts | None = None
    procs_per_gpu: Counts | None = None
    pin: Annotated[tuple[bool, ...], Meta(min_length=1)] = (True,)
    rows: Annotated[list[Annotated[int, Meta(ge=20)]], Meta(min_length=1)] | None = None
    env: Axes = msgspec.field(default_factory=dict)
    params: Axes = msgspec.field(default_factory=dict)


class MeasureSection(Section, frozen=True):
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 5
    seconds: float | str = 1.5
    models_per_worker: Annotated[int, Meta(ge=1, le=1_000_000)] = 2
    timeout: float | str = "30m"
    baseline: str = "1x1"


class SweepSection(Section, frozen=True):
    folds: Annotated[int, Meta(ge=2)] = 3
    scoring: str | None = None
    params: Axes = msgspec.field(default_factory=dict)
    samples: Positive | None = None
    models: Positive | None = None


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
}
_TYPE_NAMES = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "object": "a table",
    "str": "text in quotes",
}


def validate(document: dict[str, Any]) -> ExperimentFile:
    """Check a parsed document. One value stands for a list of one wherever a list is expected."""
    document = dict(document)
    if "grid" in document:
        document["grid"] = [_listed_block(block) for block in _listed(document["grid"])]
    if isinstance(data := document.get("data"), dict):
        lists = ("drop", "text", "missing")
        document["data"] = data | {key: _listed(data[key]) for key in lists if key in data}
    try:
        return msgspec.convert(document, ExperimentFile)
    except msgspec.ValidationError as error:
        raise InputError(_explain(str(error), document)) from None


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _listed_block(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    return {
        key: {name: _listed(item) for name, item in value.items()}
        if isinstance(value, dict)
        else _listed(value)
        for key, value in block.items()
    }


def _explain(message: str, document: dict[str, Any]) -> str:
    """Reword msgspec's message as `key: problem; remedy`. Blocks are counted from 1."""
    problem, _, path = message.partition(" - at `$")
    path = re.sub(r"\[(\d+)\]", lambda at: f"[{int(at[1]) + 1}]", path.strip(".`"))
    section = re.sub(r"\[\d+\]", "", path)

    if field := re.match(r"Object (contains unknown|missing required) field `(.*)`", problem, re.S):
        key = f"{path}.{field[2]}".lstrip(".")
        if field[1] == "contains unknown":
            holder = _SECTIONS.get(section) or KINDS[document["workload"]["kind"]]
            return f"{key}: unknown key; {suggest(field[2], holder.__struct_fields__)}"
        if key in ("workload", "workload.kind"):
            return f"{key}: missing; [workload] needs a kind, one of {', '.join(KINDS)}"
        return f"{key}: missing; this kind of workload needs it"
    if value := re.match(r"Invalid (?:enum )?value '(.*)'", problem, re.S):
        return f'{path}: "{value[1]}" is not known; {suggest(value[1], _choices(section))}'
    problem = problem.replace(" of length >= 1", " that is not empty").replace(" | null", "")
    problem = re.sub(
        r"`([\w |]+)`",
        lambda types: " or ".join(_TYPE_NAMES.get(name, name) for name in types[1].split(" | ")),
        problem,
    )
    return f"{path}: {problem[0].lower()}{problem[1:]}"


def _choices(key: str) -> list[str]:
    if key == "workload.kind":
        return list(KINDS)
    annotation = DataSpec.__annotations__[key.removeprefix("data.")]
    return [
        choice
        for part in get_args(annotation)
        for choice in get_args(part) or [part]
        if isinstance(choice, str)
    ]
