"""scikit-learn's own tests of its searches, run from the installed package on our classes."""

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


@pytest.mark.parametrize(
    ("options", "known"),
    [([], AS_THEY_CHOOSE), (["--layout=2x1"], ON_WORKERS)],
    ids=["as they choose", "on workers"],
)
def test_just_the_listed_tests_fail(options, known, tmp_path):
    plugin = ["-p", "support.sklearn_suite", *options, "-k", "not Halving", "-q", "--tb=line"]
    suite = ["--pyargs", "sklearn.model_selection.tests.test_search", "--disable-warnings"]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, "-m", "pytest", *plugin, *suite]
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert set(re.findall(r"(?m)^(?:FAILED|ERROR) \S*::(\w+)", output)) == known.keys(), output
    assert int(re.search(r"(\d+) passed", output)[1]) > 100, output
