"""A pytest plugin that puts our classes in the place of scikit-learn's, for its own tests."""

import gc
import os

import pytest
from sklearn import model_selection

import throughput
from throughput.api import search_cv
from throughput.search.routing import Routing


def pytest_addoption(parser):
    parser.addoption("--layout")


def pytest_configure(config):
    gc.set_threshold(50_000)
    model_selection.GridSearchCV = throughput.GridSearchCV
    model_selection.RandomizedSearchCV = throughput.RandomizedSearchCV
    if layout := config.getoption("--layout"):
        forced = {"layout": throughput.Layout.parse(layout)}
        search_cv.Routing = lambda **fields: Routing(**fields | forced)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    os.environ["PYTEST_CURRENT_TEST"] = "a test"  # So that the workers stay warm.
