"""A pytest plugin that puts our own in the place of scikit-learn's, for its own tests."""

import gc

from sklearn import model_selection

import throughput
from throughput.api import cross_validation, search_cv


def pytest_addoption(parser):
    parser.addoption("--layout")


def pytest_configure(config):
    gc.set_threshold(50_000)
    model_selection.GridSearchCV = throughput.GridSearchCV
    model_selection.RandomizedSearchCV = throughput.RandomizedSearchCV
    for name in ("cross_val_predict", "cross_val_score", "cross_validate"):
        setattr(model_selection, name, getattr(throughput, name))
    if layout := config.getoption("--layout"):
        where = cross_validation._where_to_train
        usual = search_cv.machine_and_layout
        search_cv.machine_and_layout = lambda _, scheduler: usual(layout, scheduler)
        cross_validation._where_to_train = lambda _, scheduler, n_jobs: where(
            layout, scheduler, n_jobs
        )
