"""The command line, `python -m benchmarks`."""

import os
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path

import click

from benchmarks.batch import describe_machine, run_batch
from benchmarks.catalog import GROUPS
from benchmarks.common.processes import ROOT

PROGRAM = "python -m benchmarks"
PERFORMANCE_PAGE = ROOT / "docs/performance.md"


class GroupCommand(click.Group):
    """A group's command. It imports only the benchmark that is run, since imports change times."""

    def __init__(self, group):
        super().__init__(
            group.name,
            help=f"{group.summary}.\n\nWith no COMMAND, each is run with its defaults.",
            callback=self._run_all_unless_one_is_named,
            invoke_without_command=True,
        )
        self._benchmarks = {benchmark.name: benchmark for benchmark in group.benchmarks}

    def list_commands(self, context):
        return list(self._benchmarks)

    def get_command(self, context, name):
        if name not in self._benchmarks:
            return None
        module = self._benchmarks[name].module or f"{self.name}.{name.replace('-', '_')}"
        return import_module(f"benchmarks.{module}").command

    def format_commands(self, context, formatter):
        with formatter.section("Commands"):
            formatter.write_dl([(row.name, row.summary) for row in self._benchmarks.values()])

    def _run_all_unless_one_is_named(self):
        context = click.get_current_context()
        if context.invoked_subcommand is None:
            runs = [[self.name, name] for name in self._benchmarks]
            context.exit(0 if run_batch(runs, click.echo) else 1)


@click.group(invoke_without_command=True, commands=[GroupCommand(group) for group in GROUPS])
@click.pass_context
def benchmarks(context):
    """Run a benchmark, a group of them, or all that the manual quotes. Run nothing beside them.

    With no COMMAND, the benchmarks are listed.
    """
    if context.invoked_subcommand is not None:
        return

    for group in GROUPS:
        click.echo(f"{group.name}: {group.summary}")
        for benchmark in group.benchmarks:
            click.echo(f"  {benchmark.name:<17} {benchmark.kind:<10} {benchmark.summary}")
        click.echo()
    click.echo("both: partly measured, partly simulated. derived: from figures measured before.")
    click.echo(f"Run `{PROGRAM} GROUP [NAME]`, or `{PROGRAM} manual`. Each takes --help.")


@benchmarks.command()
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default=ROOT / "figures.txt",
    help="Where to save the output.  [default: figures.txt, in the checkout]",
)
@click.option(
    "--group",
    "groups",
    type=click.Choice([group.name for group in GROUPS]),
    multiple=True,
    help="Run only this group's commands. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="List the commands, and run none.")
def manual(out, groups, dry_run):
    """Run every benchmark that docs/performance.md quotes, with the arguments that it quotes.

    This takes hours. Each runs in a fresh process. What can't run here is skipped with its reason.
    After a failure the rest go on, and the exit status is 1.
    """
    runs = [run for run in manual_runs() if not groups or run[0] in groups]
    if dry_run:
        for run in runs:
            click.echo(f"{PROGRAM} {shlex.join(run)}")
        return

    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as file:

        def show_and_save(line):
            click.echo(line)
            click.echo(line, file)

        show_and_save(describe_machine())
        has_passed = run_batch(runs, show_and_save)
    click.echo(f"Saved in {out}")
    sys.exit(0 if has_passed else 1)


def quoted_arguments(page):
    """Return the arguments of each `python -m benchmarks` command in a page's code."""
    commands = re.findall(rf"{PROGRAM}\b([^`\n]*)", page.read_text("utf-8"))
    return [shlex.split(command, comments=True) for command in commands]


def manual_runs():
    """Return the arguments of each single benchmark that the page of figures quotes, once each."""
    group_names = {group.name for group in GROUPS}
    runs = []
    for arguments in quoted_arguments(PERFORMANCE_PAGE):
        names_a_benchmark = len(arguments) >= 2 and arguments[0] in group_names
        if names_a_benchmark and "--help" not in arguments and arguments not in runs:
            runs.append(arguments)
    return runs


def main():
    # Every process that starts from here imports this checkout, whatever its working folder.
    inherited_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    other_folders = [folder for folder in inherited_path if folder not in ("", str(ROOT))]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *other_folders])

    # The simulations and the cluster are those of the tests' `support` package.
    sys.path.append(str(ROOT / "tests"))
    sys.stdout.reconfigure(line_buffering=True)
    benchmarks(prog_name=PROGRAM)
