"""The arguments and options that several commands share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from throughput.data.remedies import Setting, UnclearData

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
DEFAULT_EXPERIMENT = "experiment.toml"

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
resume_option = click.option(
    "--resume", is_flag=True, help="Finish the run in --out, or the latest one."
)
label_option = click.option("--label", help="A note to keep with the run.")
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS_OR_FILE",
    help="Use the workers of your own Dask cluster, and not this machine.",
)
_RUN_OPTIONS = (
    click.argument("experiment", default=DEFAULT_EXPERIMENT),
    click.option(
        "--out",
        metavar="RUN",
        type=PATH,
        help="The run's folder.  [default: a new one under reports/]",
    ),
    click.option(
        "--dashboard",
        metavar="HOST:PORT|off",
        help="Where the dashboard listens.  [default: loopback, port 8787 or a free one]",
    ),
    scheduler_option,
    json_option,
)
_READING_OPTIONS = (
    click.option(
        "--missing", metavar="TEXT", multiple=True, help='Read this as "no value". Repeatable.'
    ),
    click.option("--format", metavar="csv|tsv|parquet|libsvm", help="Recognised if left out."),
    click.option("--sheet", metavar="NAME", help="For a workbook with several."),
    click.option("--header/--no-header", default=None, help="Whether a row names the columns."),
    click.option("--separator", metavar="CHAR", help="What stands between two cells."),
    click.option("--decimal", metavar="CHAR", help="The decimal mark."),
    click.option("--thousands", metavar="CHAR", help="The mark between groups of digits."),
    click.option("--skip-rows", type=int, help="How many lines to pass at the top."),
    click.option("--encoding", help="For a file that is not Unicode, such as cp1252."),
    click.option("--date-format", metavar="%d/%m/%Y", help="How dates are written."),
)


_LIMIT_OPTIONS = (
    click.option("--max-memory", metavar="32GB", help="The most that all workers may take."),
    click.option("--max-latency", metavar="30s", help="The longest that one model may take."),
)


def _add_options(options: Sequence[Callable[[Any], Any]], command: _Command) -> _Command:
    """Apply click's decorators to a command, so that its help lists them in the order given."""
    for option in reversed(options):
        command = option(command)
    return command


# What `grid`, `tune` and `sweep` all take.
run_options = partial(_add_options, _RUN_OPTIONS)
limit_options = partial(_add_options, _LIMIT_OPTIONS)
# An option for each key of `[data]` that says how to read a file.
reading_options = partial(_add_options, _READING_OPTIONS)


@contextmanager
def reading(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield those of the options for reading a data file that the user gave.

    If the file proves unclear, its error suggests settings for an experiment's `[data]`. Notes
    are added that give the same settings as options of this command.
    """

    def as_command_options(settings: Iterable[Setting]) -> str:
        return " ".join(_as_options(setting) for setting in settings if setting.key in options)

    try:
        yield {key: value for key, value in options.items() if value not in (None, ())}
    except UnclearData as error:
        # `needed` is the likeliest reading of the file, and `others` are the alternatives.
        needed = as_command_options(error.needed)
        if needed:
            error.add_note(f"As options of this command: {needed}")
        alternatives = as_command_options(error.others)
        if alternatives:
            error.add_note(f"Or else: {alternatives}")
        raise


def _as_options(setting: Setting) -> str:
    """Write a `[data]` setting as options to type, such as `--no-header` or `--skip-rows 2`.

    A list repeats the option for each of its values.
    """
    option = setting.key.replace("_", "-")
    if isinstance(setting.value, bool):
        return f"--{option}" if setting.value else f"--no-{option}"
    values = setting.value if isinstance(setting.value, list) else [setting.value]
    return " ".join(f"--{option} {_for_shell(str(value))}" for value in values)


def _for_shell(text: str) -> str:
    """Quote text for a shell. Text with a control character is escaped as bash and zsh read it."""
    from throughput.system import SYSTEM

    if text.isprintable():
        return SYSTEM.quoted(text)
    escaped = "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace"))
    return f"$'{escaped}'"
