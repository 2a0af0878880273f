"""A pytest plugin that puts our classes in the place of scikit-learn's, for its own tests."""

import gc

from sklearn import model_selection

import throughput
from throughput.api import search_cv


def pytest_addoption(parser):
    parser.addoption("--layout")


def pytest_configure(config):
    gc.set_threshold(50_000)
    model_selection.GridSearchCV = throughput.GridSearchCV
    model_selection.RandomizedSearchCV = throughput.RandomizedSearchCV
    if layout := config.getoption("--layout"):
        usual = search_cv.machine_and_layout
        search_cv.machine_and_layout = lambda _, scheduler: usual(layout, scheduler)
