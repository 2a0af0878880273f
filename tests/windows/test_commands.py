"""The commands and the search classes on Windows, with real processes."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
from sklearn import model_selection
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from support import stateful_program
from support.portable import printed, write_table
from support.running import MACHINE, cli, eventually, experiment, function, grid_json, write
from xgboost import XGBClassifier

import throughput

X, y = load_breast_cancer(return_X_y=True)
PYTHON = ["python", "-c"]


def test_init_then_tune(tmp_path):
    write_table(tmp_path)
    assert cli("init", "train.csv", "--target", "label", cwd=tmp_path).returncode == 0
    result = printed(tmp_path, "tune", "--budget", "20s", "--dashboard", "off", "--out", "run")
    assert result["best"][0]["id"] in ("1x1", "1x2", "2x1")
    assert result["data"]["rows"] == 400
    text = cli("report", "run", cwd=tmp_path).stdout
    assert "Which layout should you use?" in text
    assert "thread use, waiting, context switches" in " ".join(text.split())


def test_workers_are_pinned_and_timed_and_the_unreadable_is_null(tmp_path):
    workload = function("note", folder=str(tmp_path), seconds=0.05)
    document = experiment(workload, {"workers": [1, 2]}, seconds=1)
    rows, _ = grid_json(tmp_path, document)
    assert rows["1x1"]["seconds_per_model"] >= 0.05
    assert rows["2x1"]["peak_memory"] > rows["1x1"]["peak_memory"] > 10**7
    unread = ("waiting_threads", "steal_cpus", "involuntary_switches_per_second")
    assert [rows["2x1"]["telemetry"][name] for name in unread] == [None] * 3

    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    if len(MACHINE.cpus) > 1 and MACHINE.can_pin:
        assert {len(worker["cpus"]) for worker in seen} == {1}
        assert len({worker["cpus"][0] for worker in seen}) > 1
    variables = {
        (own["env"]["OMP_NUM_THREADS"], own["env"]["CUDA_VISIBLE_DEVICES"]) for own in seen
    }
    assert variables == {("1", "-1")}


def test_a_sweep_outlives_a_crash_and_a_hang(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, re\n"
        "def fit(job):\n"
        "    print('größe ≤', job.index)\n"
        "    if job.index == 1: os._exit(7)\n"
        "    if job.index == 2: re.match('(a+)+b', 'a' * 99)\n"  # It holds the GIL.
        "    return job.index\n",
        "utf-8",
    )
    workload = {"kind": "function", "fit": "job.py:fit"}
    file = write(
        tmp_path, {"workload": workload, "sweep": {"models": 4}, "measure": {"timeout": 2}}
    )
    done = cli("sweep", file, "--out", "run", "--json", "--dashboard", "off", cwd=tmp_path)
    rows = {row["params"]["index"]: row for row in json.loads(done.stdout)["candidates"]}
    assert [rows[index]["score"] for index in range(4)] == [0, None, None, 3]
    assert "exited with status 7" in rows[1]["reason"]
    assert "past its timeout" in rows[2]["reason"]
    assert "größe ≤ 3\n".encode() in (tmp_path / "run/output.log").read_bytes()


def test_a_command_is_this_environments_python_and_its_cpu_time_is_not_lost(tmp_path):
    code = "import psutil, time\nwhile time.process_time() < 0.4: pass"
    rows, _ = grid_json(tmp_path, experiment({"kind": "command", "argv": [*PYTHON, code]}))
    assert rows["1x1"]["status"] == "ok"
    assert rows["1x1"]["busy_cpus"] is None or rows["1x1"]["busy_cpus"] > 0.3


def test_run_gives_each_copy_a_cpu_and_reports_a_failure(tmp_path):
    code = "import psutil, sys; print(psutil.Process().cpu_affinity()); sys.exit({index})"
    done = cli("run", "--layout", "2x1", "--", *PYTHON, code, cwd=tmp_path)
    assert (done.returncode, "Run 1 exited with status 1" in done.stderr) == (1, True)
    assert sorted(map(len, map(json.loads, done.stdout.splitlines()))) == [1, 1]


@pytest.mark.parametrize(
    ("name", "model", "options", "layout"),
    [
        ("GridSearchCV", XGBClassifier(), {}, None),
        ("RandomizedSearchCV", RandomForestClassifier(random_state=0), {"random_state": 0}, "2x1"),
    ],
)
def test_the_classes_score_as_scikit_learns_do(name, model, options, layout):
    grid = {"n_estimators": [3, 6, 9, 12], "max_depth": [1, 2, 3]}
    theirs = getattr(model_selection, name)(model, grid, cv=2, **options).fit(X, y)
    ours = getattr(throughput, name)(model, grid, cv=2, layout=layout, **options).fit(X, y)
    scores = (search.cv_results_["mean_test_score"] for search in (ours, theirs))
    np.testing.assert_allclose(*scores, atol=1e-9)
    assert ours.best_params_ == theirs.best_params_


def test_a_pruned_search_is_found_in_its_cache(tmp_path):
    grid = {"learning_rate": [0.05, 0.1, 0.2], "max_depth": [1, 2, 3]}
    search = throughput.GridSearchCV(XGBClassifier(), grid, cv=2, prune=True, cache=tmp_path)
    assert search.fit(X, y).sharing_.trained > 0 == search.fit(X, y).sharing_.trained


def test_fits_on_workers_see_every_kind_of_state(tmp_path):
    command = [sys.executable, stateful_program.__file__, "fresh", "layout"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen == {"layout": {"missed": [], "on workers": True}}


HANG = """
import os, subprocess, sys, time
def fit(*_):
    sleeper = [sys.executable, "-c", "import time; time.sleep(999)"]
    subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.Popen({sleeper})"])
    open("hanging", "w").close()
    time.sleep(999)
"""
SEARCH = """
import job, throughput
from sklearn.dummy import DummyRegressor
search = throughput.GridSearchCV(DummyRegressor(), {}, scoring=job.fit, cv=2, layout="1x1")
search.fit([[0], [1]], [0, 1])
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "throughput", "grid", "e.toml", "--dashboard", "127.0.0.1:0"],
        ["-m", "throughput", "run", "--layout", "1x1", "--", *PYTHON, "import job; job.fit()"],
        ["-c", SEARCH],
    ],
    ids=["grid", "run", "search"],
)
def test_killing_the_caller_leaves_no_process(tmp_path, arguments):
    def pythons():
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):  # Wine can't give a process's name.
                found |= {process.pid} if "python" in str(process.cmdline()[:1]) else set()
        return found

    (tmp_path / "job.py").write_text(HANG)
    (scratch := tmp_path / "scratch").mkdir()
    write(tmp_path, experiment({"kind": "function", "fit": "job.py:fit"}))
    before, env = pythons(), os.environ | {"TMPDIR": str(scratch)}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE}
    launcher = subprocess.Popen([sys.executable, *arguments], **options)
    try:
        eventually((tmp_path / "hanging").exists, 120)
        if "grid" in arguments:
            with urlopen(re.search(r"http://\S+", launcher.stdout.readline().decode())[0]) as page:
                assert b"<!doctype html>" in page.read()
        assert len(pythons() - before) > 2
    finally:
        caller = psutil.Process(launcher.pid)
        is_launcher = Path(sys.prefix) != Path(sys.base_prefix)
        (caller.children()[0] if is_launcher else caller).kill()
    eventually(lambda: pythons() <= before, 20)
    if "grid" in arguments:  # A process can't remove the two files that it has open itself.
        left = {path.suffix or path.name for path in scratch.rglob("*") if path.is_file()}
        assert left <= {"counters", ".dirlock"}
