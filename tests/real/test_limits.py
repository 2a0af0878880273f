"""Input that is too large is refused quickly, and an early end is reported at once."""

import gzip
import signal
from contextlib import suppress

import psutil
import pytest
from support.running import cli, eventually, experiment, function, linux_only, started, write

pytestmark = [linux_only, pytest.mark.slow]
XGBOOST = {"kind": "xgboost", "rounds": 2}


def test_libsvm_that_is_too_wide_for_a_cap_on_memory_is_refused_for_its_width(tmp_path):
    (tmp_path / "wide.svm").write_text("0 1:1\n1 50000000:1\n" * 10)
    file = write(tmp_path, experiment(XGBOOST, data={"path": "wide.svm"}))
    done = cli(
        "grid", file, "--dashboard", "off", cwd=tmp_path, before=["prlimit", f"--as={6 * 2**30}"]
    )
    assert (done.returncode, "a width of 50,000,000 features" in done.stderr) == (2, True)


def test_a_file_that_unpacks_to_30_gb_is_refused_without_using_the_disk(tmp_path):
    rows = gzip.compress(b"1,0\n2,1\n" * 2**22)
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(b"x,y\n") + rows * 900)
    with started(tmp_path, "init", "d.csv.gz", "--target", "y", "--encoding", "cp1252") as command:
        assert "too large for memory" in command.process.communicate(timeout=300)[1]
        assert not any(command.scratch.iterdir())


def test_ctrl_c_while_a_file_is_read_ends_with_130(tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n" + "1.5,0\n2.5,1\n" * 3_000_000)
    with started(tmp_path, "init", "d.csv", "--target", "y") as command:
        process = psutil.Process(command.process.pid)
        eventually(
            lambda: any(
                f.path.endswith("d.csv") and f.position > 2**21 for f in process.open_files()
            )
        )
        process.send_signal(signal.SIGINT)
        _, stderr = command.process.communicate(timeout=300)
    assert (command.process.returncode, "Traceback" in stderr) == (130, False)


@pytest.mark.parametrize(
    ("verb", "module"),
    [("grid", "supervisor_process"), ("sweep", "supervisor_process"), ("sweep", "fork_server")],
)
def test_a_process_that_is_killed_as_it_starts_gives_a_message(tmp_path, verb, module):
    file = write(tmp_path, experiment(function("nap")) | {"sweep": {"params": {"a": [1, 2]}}})

    def starting(command):
        with suppress(psutil.Error):
            return [
                process
                for process in command.family()
                if f"throughput.local.{module}" in process.cmdline()
            ]

    with started(tmp_path, verb, file, "--dashboard", "off") as command:
        eventually(lambda: starting(command))[0].kill()
        stdout, stderr = command.process.communicate(timeout=25)
    assert (command.process.returncode, "Traceback" in stderr) == (1, False)
    assert "was killed by SIGKILL" in " ".join((stdout + stderr).split())
