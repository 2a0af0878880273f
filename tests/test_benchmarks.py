"""The benchmarks' modules and command lines. Nothing here runs a benchmark."""

import ast
from importlib import import_module

import click
import pytest
from click.testing import CliRunner
from support.running import ROOT

from benchmarks.catalog import GROUPS
from benchmarks.runner import benchmarks, manual_runs, quoted_arguments

FILES = sorted((ROOT / "benchmarks").rglob("*.py"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "Makefile"]
NAMES = [[group.name, benchmark.name] for group in GROUPS for benchmark in group.benchmarks]


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def parse(arguments):
    """Parse a command line down to its last command, and run none of it."""
    command = benchmarks
    while arguments and isinstance(command, click.Group):
        name, *arguments = arguments
        command = command.get_command(None, name)
        assert command, f"there is no command {name}"
    command.make_context(command.name, [word for word in arguments if word != "--help"])


def top_level_imports(file):
    for node in ast.parse(file.read_text("utf-8")).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_imports_and_every_command_is_in_the_catalog():
    modules = [import_module(module_name(file)) for file in FILES]
    defined = {module.command for module in modules if hasattr(module, "command")}
    listed = {benchmarks.commands[group].get_command(None, name) for group, name in NAMES}
    assert defined == listed


@pytest.mark.parametrize("name", NAMES, ids=" ".join)
def test_a_benchmark_is_listed_and_has_help(name):
    group, benchmark = name
    assert f"  {benchmark} " in CliRunner().invoke(benchmarks, []).stdout
    assert f"  {benchmark} " in CliRunner().invoke(benchmarks, [group, "--help"]).stdout

    result = CliRunner().invoke(benchmarks, [*name, "--help"])
    assert result.exit_code == 0
    assert benchmarks.commands[group].get_command(None, benchmark).help


def test_every_command_that_the_docs_quote_parses():
    for page in PAGES:
        for arguments in quoted_arguments(page):
            parse(arguments)


def test_the_manual_runs_every_benchmark_that_needs_no_other_hardware():
    quoted = [run[:2] for run in manual_runs()]
    assert [name for name in NAMES if name not in quoted and name[0] != "machines"] == []


def test_a_peers_process_starts_with_neither_throughput_nor_the_runner():
    for file in FILES:
        if file.stem.endswith(("_child", "_cases")) or file.stem == "__init__":
            for name in top_level_imports(file):
                package = name.partition(".")[0]
                assert package not in ("click", "throughput"), file
                assert package != "benchmarks" or "_cases" in name, file


def test_a_batch_goes_on_after_a_failure_and_tells_it_from_a_skip(monkeypatch):
    outcomes = iter([(1, []), (77, ["Skipped: no card"]), (0, [])])
    monkeypatch.setattr("benchmarks.batch._run_in_fresh_process", lambda *_: next(outcomes))

    result = CliRunner().invoke(benchmarks, ["tables"])

    summary = result.stdout.partition("Summary\n")[2].splitlines()
    assert [line.split()[0] for line in summary] == ["FAILED", "skipped", "Skipped:", "done"]
    assert result.exit_code == 1
