"""Every public name's docstring has an example, which runs."""

import doctest
import inspect
import shutil

import pytest
from support.running import ROOT

import throughput


@pytest.mark.parametrize("name", throughput.__all__)
def test_the_example_runs(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "reports/example-ml-perf", tmp_path / "reports/example-ml-perf")
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(getattr(throughput, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
