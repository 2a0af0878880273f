"""The arguments and options that several benchmarks take."""

import click


class BenchmarkCommand(click.Command):
    """Lists an argument's choices at the end of the help, since they overflow the usage line."""

    def format_epilog(self, context, formatter):
        for parameter in self.params:
            if isinstance(parameter, click.Argument) and isinstance(parameter.type, click.Choice):
                choices = ", ".join(map(str, parameter.type.choices))
                formatter.write_paragraph()
                formatter.write_text(f"{parameter.name.upper()}: {choices}.")


class CommaSeparated(click.ParamType):
    """A list such as `0,1,2`, whose items have another of click's types."""

    name = "list"

    def __init__(self, item_type):
        self._item_type = item_type

    def convert(self, value, parameter, context):
        if not isinstance(value, str):
            return value
        return [self._item_type.convert(item, parameter, context) for item in value.split(",")]


def names_argument(name, choices):
    """Return an argument that takes any number of the choices."""
    choice = click.Choice(list(choices))
    return click.argument(name, nargs=-1, type=choice, metavar=f"[{name.upper()}]...")


def count_option(flag, default, help):
    return click.option(flag, type=click.IntRange(1), default=default, show_default=True, help=help)


def pairs_option(default):
    return count_option("--pairs", default, "How many times each side runs.")


def seeds_option(help):
    seeds = CommaSeparated(click.IntRange(0))
    return click.option("--seeds", type=seeds, default="0", show_default=True, help=help)


def ways_option(choices, default):
    """Return the option that chooses the ways of doing the job that are compared."""
    ways = CommaSeparated(click.Choice(list(choices)))
    help = f"Any of {', '.join(choices)}, with commas between them."
    return click.option("--ways", type=ways, default=default, show_default=True, help=help)
