"""Every public name has a numpydoc docstring, whose example runs."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import pytest

import throughput

REPOSITORY = Path(__file__).parents[2]
NOT_MADE_DIRECTLY = ("InputError", "Run", "Sweep")


@pytest.mark.parametrize("name", sorted(set(throughput.__all__) - {*NOT_MADE_DIRECTLY}))
def test_every_parameter_is_described_in_order(name):
    public = getattr(throughput, name)
    section = re.search(r"(?s)Parameters\n-+\n(.*?)\n\n", inspect.getdoc(public))[1]
    assert re.findall(r"(?m)^(\w+) : ", section) == list(inspect.signature(public).parameters)


@pytest.mark.parametrize("name", throughput.__all__)
def test_the_example_runs(name, tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "reports/example-ml-perf", tmp_path / "reports/example-ml-perf")
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(getattr(throughput, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
