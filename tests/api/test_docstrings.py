"""Every public name has a numpydoc docstring."""

import inspect
import re

import pytest

import throughput

NOT_MADE_DIRECTLY = ("InputError", "Run", "Sweep")


@pytest.mark.parametrize("name", sorted(set(throughput.__all__) - {*NOT_MADE_DIRECTLY}))
def test_every_parameter_is_described_in_order(name):
    public = getattr(throughput, name)
    section = re.search(r"(?s)Parameters\n-+\n(.*?)\n\n", inspect.getdoc(public))[1]
    assert re.findall(r"(?m)^(\w+) : ", section) == list(inspect.signature(public).parameters)
