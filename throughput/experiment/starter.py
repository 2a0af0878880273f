"""Writes a first experiment for a user's file, once the file has been seen to read correctly."""

import os
from pathlib import Path
from string import Template
from typing import Any

import tomli_w

from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.errors import InputError, located, working_folder
from throughput.experiment.schema import MAX_NAME_LENGTH, data_spec
from throughput.machine.resources import this_machine
from throughput.records.run import DataSummary


def write_starter(file: Path | None, options: dict[str, Any], out: Path) -> DataSummary:
    """Write an experiment for a data file to `out`, and return a summary of that data.

    `options` are keys of `[data]`. With no file, the experiment uses the built-in flights data.
    """
    if os.path.lexists(out):
        raise InputError(f"{out} is already there; remove it, or choose another name with --out")

    source = {"path": str(file)} if file else {"builtin": "flights"}
    spec = data_spec(source | options)
    table = load_table(spec, working_folder(), this_machine().available_bytes)
    with located(spec.path or "data"):
        summary = encode(table, spec).summary

    name = "flights"
    if file:
        # A path in an experiment starts from the experiment's own folder.
        source = {"path": os.path.relpath(file.expanduser().absolute(), out.resolve().parent)}
        name = file.name.partition(".")[0][:MAX_NAME_LENGTH] or "data"

    data_keys = tomli_w.dumps(source | options | {"task": summary.task})
    template = Template(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    text = template.substitute(name=tomli_w.dumps({"name": name}), data=data_keys)
    # The template's example of `drop` would repeat the real key.
    if "drop" in options:
        text = text.replace('# drop = ["id"]\n', "")

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as experiment_file:
            experiment_file.write(text)
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}; choose another place with --out") from None
    return summary
