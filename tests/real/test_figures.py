"""Figures stay true when the machine is paused, or the work is uneven or has its own pool."""

import json
import signal
import sys
import time
from contextlib import closing

import pytest
from msgspec.structs import replace
from support.running import (
    MACHINE,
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
from throughput.experiment.setup import setup_of
from throughput.local.supervisor import Supervisor, TrialPlan
from throughput.records.layout import Cell, Layout, Variant
from throughput.records.trial import Cutoff

pytestmark = [linux_only, pytest.mark.slow]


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
        result = json.loads(command.process.communicate(timeout=300)[0])
    assert result["layouts"][1]["boost"] == pytest.approx(2, rel=0.15)
    assert any("paused during a trial at 1x1" in warning for warning in result["warnings"])


def test_repeats_see_new_models_so_a_plan_includes_the_rare_slow_ones(tmp_path):
    document = experiment(function("nap_longer_now_and_then"), repeats=12, models_per_worker=7)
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


def test_a_real_grid_measures_bandwidth_and_estimates_what_it_cuts_short(tmp_path):
    workload = {"kind": "xgboost", "rounds": 20}
    data = {"synthetic": {"rows": 5000, "features": 20}}
    document = experiment(workload, {"workers": 2}, data=data, bandwidth=True)
    summary = throughput.grid(document, out=tmp_path, dashboard="off")._summary
    assert [row.processes for row in summary.bandwidth][:2] == [1, 2]
    assert all(row.total_bytes_per_second > 1e8 for row in summary.bandwidth)
    assert "GB/s to one process" in summary.answers.memory_bandwidth.text
    assert len(summary.beside_memory_load) == (MACHINE.whole_cores > 1)

    request = replace(
        trials_of(tmp_path)[0].request, cutoff=Cutoff(1e-3, 1e-3), models_per_worker=1
    )
    request = replace(request, cell=Cell(Layout(2, len(MACHINE.cpus))), slots=request.slots * 2)
    setup = setup_of(document | {"workload": workload | {"rounds": 10**6}})
    with closing(Supervisor(MACHINE)) as supervisor:
        setup.read_data().save(path := supervisor.scratch / "data")
        loader = replace(setup.loader, data=path)
        supervisor.prepare(TrialPlan(loader, (request.cell.layout,), (Variant(),), 600))
        trial = supervisor.run(request)
    assert trial.status == "cut"
    assert trial.estimated_seconds_per_model > trial.wall_seconds
