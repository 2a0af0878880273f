"""Figures stay true when the machine is paused, or the work is uneven or has its own pool."""

import json
import signal
import sys
import time

import pytest
from support.running import (
    eventually,
    experiment,
    function,
    linux_only,
    started,
    trials_of,
    two_cpus,
    write,
)

import throughput

pytestmark = linux_only


def test_a_trial_in_which_every_process_was_stopped_is_measured_again(tmp_path):
    document = experiment(function("nap_and_tell", seconds=0.05), {"workers": 2}, seconds=1)
    arguments = ["grid", write(tmp_path, document), "--out", "run", "--json", "--dashboard", "off"]
    with started(tmp_path, *arguments) as command:
        eventually((tmp_path / "under way").exists)
        family = command.family()
        for number, seconds in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
            for process in family:
                process.send_signal(number)
            time.sleep(seconds)
        result = json.loads(command.process.communicate(timeout=120)[0])
    assert result["layouts"][1]["boost"] == pytest.approx(2, rel=0.15)
    assert any("paused during a trial at 1x1" in warning for warning in result["warnings"])


def test_repeats_see_new_models_so_a_plan_includes_the_rare_slow_ones(tmp_path):
    document = experiment(function("nap_longer_now_and_then"), repeats=12)
    run = throughput.grid(document, out=tmp_path, dashboard="off")
    firsts = [trial.request.first_index for trial in trials_of(tmp_path)]
    assert firsts == sorted(set(firsts))
    # Every 20th takes 0.2 s and the rest 0.015 s. Without the slow ones it would be 15 s.
    assert throughput.plan(run, 1000).plans[0].seconds == pytest.approx(24.25, rel=0.2)


@two_cpus
@pytest.mark.alone
def test_a_command_whose_own_pool_is_confined_to_one_cpu_is_pointed_out(tmp_path):
    spin = "import os, sys; [os.fork() for _ in range(int(sys.argv[1]) - 1)]; sum(range(10**7))"
    workload = {"kind": "command", "argv": [sys.executable, "-Sc", spin, "{jobs}"]}
    document = experiment(workload, {"params": {"jobs": [1, 2]}}, seconds=0.6)
    run = throughput.grid(document, out=tmp_path, dashboard="off")
    (warning,) = [text for text in run._summary.warnings if "of its own" in text]
    assert ("jobs=2" in warning, "jobs=1" in warning, "{threads}" in warning) == (True, False, True)
