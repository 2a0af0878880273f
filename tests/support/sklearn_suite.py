"""A pytest plugin that puts our own in the place of scikit-learn's, for its own tests."""

import gc

import pytest
from sklearn import model_selection

import throughput
from throughput.api import cross_validation, search_cv

# Their folds raise different errors, and they expect the first fold's. With several workers, the
# first error to arrive is raised, as with scikit-learn's own `n_jobs`.
ON_ONE_WORKER = {"test_cross_val_predict_decision_function_shape"}


def pytest_addoption(parser):
    parser.addoption("--layout")


def pytest_configure(config):
    gc.set_threshold(50_000)
    model_selection.GridSearchCV = throughput.GridSearchCV
    model_selection.RandomizedSearchCV = throughput.RandomizedSearchCV
    for name in ("cross_val_predict", "cross_val_score", "cross_validate"):
        setattr(model_selection, name, getattr(throughput, name))


@pytest.fixture(autouse=True)
def on_layout(request, monkeypatch):
    layout = "1x1" if request.node.name in ON_ONE_WORKER else request.config.getoption("--layout")
    if not layout:
        return
    usual = search_cv.machine_and_layout
    monkeypatch.setattr(
        search_cv, "machine_and_layout", lambda _, scheduler: usual(layout, scheduler)
    )
    where = cross_validation._where_to_train
    monkeypatch.setattr(
        cross_validation,
        "_where_to_train",
        lambda _, scheduler, n_jobs: where(layout, scheduler, n_jobs),
    )
