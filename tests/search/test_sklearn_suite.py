"""scikit-learn's own tests of its searches and cross-validation, run on ours."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

AS_THEY_CHOOSE = {
    "test_custom_run_search": "it compares every fitted attribute, and we have two more",
}
# scikit-learn's own classes fail these too with n_jobs=2.
ON_WORKERS = AS_THEY_CHOOSE | {
    "test_multi_metric_search_forwards_metadata": "its scorers note their calls in the caller",
    "test_search_callbacks_receive_search_instance": "a worker has a copy of the search",
    "test_search_callbacks_with_partial_fit_failures": "its callback pickles a local class by name",
}


FUNCTIONS_ON_WORKERS = {
    "test_cross_val_score_score_func": "its metric notes its calls in the caller",
    "test_validation_functions_routing": "its estimators note their calls in the caller",
}
# The other tests of those files are of functions that we don't have.
SELECTED = {"test_search": "not Halving", "test_validation": "not curve and not permutation"}


@pytest.mark.parametrize(
    ("file", "options", "known", "least_passed"),
    [
        pytest.param("test_search", [], AS_THEY_CHOOSE, 100, id="searches"),
        pytest.param("test_search", ["--layout=2x1"], ON_WORKERS, 100, id="searches on workers"),
        pytest.param("test_validation", [], {}, 50, id="functions"),
        pytest.param(
            "test_validation", ["--layout=2x1"], FUNCTIONS_ON_WORKERS, 50, id="functions on workers"
        ),
    ],
)
def test_just_the_listed_tests_fail(file, options, known, least_passed, tmp_path):
    plugin = ["-p", "support.sklearn_suite", *options, "-k", SELECTED[file], "-q", "--tb=line"]
    suite = ["--pyargs", f"sklearn.model_selection.tests.{file}", "--disable-warnings"]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, "-m", "pytest", *plugin, *suite]
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert set(re.findall(r"(?m)^(?:FAILED|ERROR) \S*::(\w+)", output)) == known.keys(), output
    assert int(re.search(r"(\d+) passed", output)[1]) > least_passed, output
