"""Rules of the source that `lint-imports` can't state."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import throughput

PACKAGE = Path(throughput.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports_of(source):
    """Yield every module that is imported, in a function or only for type checking too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


def test_no_modules_import_each_other():
    graph = {name: set(imports_of(source)) & SOURCES.keys() for name, source in SOURCES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_what_is_particular_to_a_system_is_in_one_package():
    particular = re.compile(
        r"""sched_[gs]etaffinity|prctl|import ctypes|os\.name|sys\.platform|["']/?(proc|sys)/"""
    )
    found = {name for name, source in SOURCES.items() if particular.search(source)}
    assert {name.split(".")[1] for name in found} == {"system"}


def test_the_stored_names_of_controls_appear_only_where_they_are_defined():
    stored = re.compile(r"(?i)twins|spinners|streamers|sitting")
    found = {name for name, source in SOURCES.items() if stored.search(source)}
    assert found == {"throughput.records.run", "throughput.records.trial"}
