"""The manual's links, and each command's example. `tests/manual` runs its code blocks."""

import re
import shlex
from typing import get_args

import pytest
from click.testing import CliRunner
from support.running import ROOT

from throughput.analysis.results import Limit
from throughput.cli import commands

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/*.ipynb")]


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links_of(page):
    """Yield the file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page.name, path.name, anchor)
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/**/*.md")) <= {path for path, _ in links_of(ROOT / "README.md")}


def test_the_reference_has_a_row_for_each_verdict():
    page = (ROOT / "docs/reference/why-scaling-stops.md").read_text()
    rows = "\n".join(line for line in page.splitlines() if line.startswith("|"))
    assert [limit for limit in get_args(Limit) if f"`{limit}`" not in rows] == []


@pytest.mark.parametrize("name", commands.commands)
def test_the_help_of_a_command_has_an_example_that_parses(name):
    text = CliRunner().invoke(commands, [name, "--help"]).stdout
    examples = re.findall(rf"(?m)^ +throughput {name}(.*)", text.partition("Example")[2])
    assert examples
    for arguments in examples:
        commands.commands[name].make_context(name, shlex.split(arguments))
