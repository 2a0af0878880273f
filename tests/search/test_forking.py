"""When the caller is forked, and that no search hangs or leaves a child whatever it has used."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support import busy_callers
from support.running import linux_only, two_cpus

from throughput.local.forking import fork_hazard, fork_worker
from throughput.state.references import References
from throughput.system import PROCESSES

pytestmark = [linux_only, two_cpus]

# Set this to 200 to look for a rare hang.
REPEATS = int(os.environ.get("FORK_REPEATS", "1"))
LIBRARY, OWN = (References({"model": model}) for model in (Ridge(), lambda: 0))


@pytest.mark.slow
@pytest.mark.parametrize("library", busy_callers.LIBRARIES)
def test_no_hang_and_no_orphan_after_the_caller_has_used(library):
    command = [sys.executable, busy_callers.__file__, library, str(REPEATS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120 + 20 * REPEATS)
    assert done.stdout.splitlines()[-1:] == ["done"], done.stderr


@pytest.mark.slow
def test_a_jupyter_kernel_is_forked_and_shows_what_its_fits_print(tmp_path):
    manager = pytest.importorskip("jupyter_client.manager")
    cell = f"""
import os, pathlib, sys, throughput
sys.path.append({str(Path(busy_callers.__file__).parent)!r})
from busy_callers import Ridge, X, search, y

def is_fork(*_):
    print("from a fit")
    return CMDLINE.read_text() == COMMAND and os.getpid() != KERNEL

CMDLINE = pathlib.Path("/proc/self/cmdline")
KERNEL, COMMAND = os.getpid(), CMDLINE.read_text()
print(throughput.GridSearchCV(Ridge(), {{}}, cv=2, scoring=is_fork).fit(X, y).best_score_)
search("openblas", {REPEATS})
"""
    printed = []

    def keep(message):
        content = message["content"]
        printed.append(content.get("text") or "\n".join(content.get("traceback", [])))

    kernel = manager.KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    kernel.ip = str(tmp_path / "socket")
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        client.execute_interactive(cell, output_hook=keep, timeout=120 + 20 * REPEATS)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert "".join(printed) == "from a fit\nfrom a fit\n1.0\ndone\n"


@pytest.mark.slow
def test_a_waiting_thread_rules_out_only_the_users_code_and_a_busy_one_all():
    script = """
import threading, time
from sklearn.linear_model import Ridge
from throughput.local.forking import fork_hazard
from throughput.state.references import References

codes = [References({"model": model}) for model in (Ridge(), lambda: 0)]
for target in (None, threading.Event().wait, lambda: time.sleep(1000)):
    threading.Thread(target=target, name="other", daemon=True).start()
    while any(t.name == "other" for t in threading.enumerate()) and not target:
        time.sleep(0.01)
    time.sleep(1)
    print([bool(fork_hazard(code)) for code in codes])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["[False, False]", "[False, True]", "[True, True]"]


@pytest.mark.slow
def test_catboost_is_forked_though_it_imports_polars():
    script = """
from catboost import CatBoostRegressor
from throughput.local.forking import fork_hazard
from throughput.state.references import References

print(fork_hazard(References({"model": CatBoostRegressor()})))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None\n"


@pytest.mark.slow
def test_repeated_calls_keep_catboosts_workers():
    script = """
import numpy as np, psutil, throughput
from catboost import CatBoostRegressor
from sklearn.model_selection import cross_val_score
from throughput.search.engine import choice

X = np.random.default_rng(0).random((200, 3))
options = {"verbose": 0, "allow_writing_files": False}
models = [CatBoostRegressor(rounds, **options) for rounds in (100, 110, 120, 130)]
choice.WARM_START_SECONDS = 0
workers, scores = [], []
for model in models:
    scores.append(throughput.cross_val_score(model, X, X[:, 0]))
    workers.append(set(psutil.Process().children()))
assert workers[2] & workers[3]
np.testing.assert_allclose(scores, [cross_val_score(model, X, X[:, 0]) for model in models])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_cuda_and_bound_threads_rule_out_a_fork(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", dict)
    monkeypatch.setattr(PROCESSES, "native_threads", lambda: ["cuda-EvtHandlr"])
    assert fork_hazard(LIBRARY) == "CUDA is in use"
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert fork_hazard(LIBRARY) == "OMP_PROC_BIND is set"


def test_a_package_that_might_use_an_open_connection_rules_out_a_fork(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", dict)
    monkeypatch.setattr(PROCESSES, "native_threads", list)
    with socket.create_server(("127.0.0.1", 0)):
        assert fork_hazard(OWN) is None
        assert "pytest may have a connection" in fork_hazard(References({"code": pytest}))


def test_ctrl_c_during_a_fork_is_not_lost():
    code = """
import os, signal
from throughput.system import PROCESSES
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
try:
    PROCESSES.fork_group(signal.pause)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "interrupted\n"


def test_a_forked_worker_has_its_own_position_in_a_file_and_none_of_the_connections(tmp_path):
    (tmp_path / "numbers").write_text("0123456789")
    ours, theirs = socket.socketpair()

    def serve(connection):
        os.write(theirs.fileno(), b"from the worker")
        connection.send(file.read(3))

    with (tmp_path / "numbers").open("rb", 0) as file, TemporaryFile() as log, ours, theirs:
        file.read(2)
        for _ in range(2):
            group, connection = fork_worker(serve, log, [log])
            assert connection.recv() == b"234"
            group.close()
        theirs.send(b"from the caller")
        assert (file.read(1), ours.recv(99)) == (b"2", b"from the caller")


@pytest.mark.parametrize(
    ("value", "is_library_code"),
    [
        (FunctionTransformer(np.log1p), True),
        (pd.DataFrame({"text": ["a"], "time": pd.to_datetime(["2020-01-01"], utc=True)}), True),
        (FunctionTransformer(lambda X: X), False),
        (StandardScaler().set_output(transform="polars"), False),
        (pd.Series([threading.Thread, busy_callers.nothing]), False),
        ({"callbacks": [[busy_callers.nothing]]}, False),
    ],
)
def test_the_users_code_is_found_wherever_it_is(value, is_library_code):
    assert References({"value": value}).is_library_code == is_library_code
