"""`throughput run`, and programs that start their own pool."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from support.running import cli, eventually, experiment, grid_json, started, two_cpus

pytestmark = two_cpus
TELL = (
    "import json, os, sys; print(json.dumps([sys.argv[1:], sorted(os.sched_getaffinity(0)), "
    "os.environ['OMP_NUM_THREADS'], os.environ['CUDA_VISIBLE_DEVICES']]))"
)
POOL = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
with open("runs", "a") as file:
    print(*sys.argv[1:], file=file)
with ThreadPoolExecutor(int(sys.argv[1])) as pool:
    list(pool.map(time.sleep, [0.2] * 8))
"""
SIGNAL_AT_THE_START = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from throughput.cli import main
from throughput.local import copies

def interrupt(*_):
    signal.raise_signal(signal.SIGTERM)

class Finalized:
    __del__ = interrupt

def start(*arguments, start=copies._start):
    copy = start(*arguments)
    signal.sigwait([signal.SIGUSR1])
    MOMENT
    return copy

copies._start = start
main()
"""


def told(*arguments):
    *options, words = arguments
    done = cli("run", *options, "--", sys.executable, "-c", TELL, *words)
    assert done.returncode == 0, done.stderr
    return sorted(map(json.loads, done.stdout.splitlines()))


@pytest.mark.slow
def test_each_copy_gets_its_index_its_cpus_and_its_variables():
    first, second = told("--layout", "2x1", ["{index}", "{threads}", "{device}", "--x"])
    assert (first[0], second[0]) == (["0", "1", "cpu", "--x"], ["1", "1", "cpu", "--x"])
    assert len(first[1]) == len(second[1]) == 1
    assert first[1] != second[1]
    assert first[2:] == ["1", ""]
    runs = told("--layout", "1x2", "--models", 5, ["{index}"])
    assert [(words, len(cpus), threads) for words, cpus, threads, _ in runs] == [
        ([str(index)], 2, "2") for index in range(5)
    ]


def test_a_program_with_its_own_pool_runs_once_on_the_whole_layout():
    ((words, cpus, threads, _),) = told("--layout", "2x1", ["{workers}"])
    assert (words, len(cpus), threads) == (["2"], 2, "1")


def test_a_failure_is_named_and_the_rest_still_run():
    script = "echo {index}; test {index} != 1"
    done = cli("run", "--layout", "1x1", "--models", 3, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout.split()) == (1, ["0", "1", "2"])
    assert "Run 1 exited with status 1" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "true"], "either --layout or --from"),
        (["--layout", "1x1", "--", "no-such-program"], "not a program"),
        (["--layout", "1x1", "--", "echo", "{idx}"], 'did you mean "index"'),
        (["--layout", "1x1@1gpu", "--", "true"], "needs more GPUs"),
    ],
)
def test_bad_input_runs_nothing(arguments, message):
    done = cli("run", *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("number", "script"),
    [(number, "setsid sleep 100 & sleep 100") for number in (signal.SIGTERM, signal.SIGKILL)],
)
def test_a_signal_leaves_no_copy_running(tmp_path, number, script):
    with started(tmp_path, "run", "--layout", "2x1", "--", "sh", "-c", script) as command:
        eventually(lambda: sum(process.name() == "sleep" for process in command.family()) >= 2)
        command.process.send_signal(number)
        assert command.process.wait(30) in (130, -9)
        eventually(lambda: not command.family(), 10)


@pytest.mark.parametrize("moment", ["interrupt()", "Finalized()"])
def test_a_signal_as_the_first_copy_starts_stops_the_command_and_all_that_it_started(moment):
    command = [sys.executable, "-c", SIGNAL_AT_THE_START.replace("MOMENT", moment)]
    script = "sleep 100 > /dev/null 2>&1 & echo $!; kill -USR1 $PPID; wait"
    command += ["run", "--layout", "1x1", "--", "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.strip()) == (130, "Interrupted.")
    assert not psutil.pid_exists(int(done.stdout))


@pytest.mark.slow
def test_a_pool_is_measured_planned_and_run(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    argv = [sys.executable, "-S", "pool.py", "{workers}", "--token={token}"]
    workload = {"kind": "command", "argv": argv, "models_per_run": 8, "params": {"token": "k9"}}
    rows, _ = grid_json(tmp_path, experiment(workload, {"workers": 2}))
    assert [line[0] for line in (tmp_path / "runs").read_text().splitlines()] == ["1", "2", "1"]
    assert (rows["2x1"]["models"], rows["2x1"]["effective_threads"]) == (8, 1)
    assert rows["2x1"]["seconds_per_model"] >= 0.1
    assert rows["2x1"]["boost"] > 1.2

    done = cli("plan", "run", "--models", 80, "--out", "plan", cwd=tmp_path)
    assert "pool.py 2 --token=k9" in done.stdout
    assert "--token" not in (tmp_path / "plan/capacity.html").read_text()
    assert cli("run", "--from", "run", "--", "echo", "{workers}", cwd=tmp_path).stdout == "2\n"


@pytest.mark.slow
def test_a_parameter_called_workers_stays_a_parameter(tmp_path):
    workload = {
        "kind": "command",
        "argv": ["test", "{workers}", "=", "7"],
        "params": {"workers": 7},
    }
    rows, _ = grid_json(tmp_path, experiment(workload, {"workers": 2}))
    assert len(rows["2x1"]["worker_seconds"]) == 2
