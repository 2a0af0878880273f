"""Each command that a report or a plan offers runs as it is given, and settles its question."""

import json
import shlex
import sys

import pytest
from support.machines import machine
from support.running import QUICK, cli_here, experiment, function, two_cpus, write
from support.simulation import World, simulate, stored

import throughput
from throughput import Layout
from throughput.experiment.read import block_of
from throughput.records.layout import Variant

pytestmark = two_cpus


def follow(command, folder, *more):
    program, *arguments = shlex.split(command)
    assert program == "throughput"
    done = cli_here(*arguments, *more, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def measured(command, folder):
    return json.loads(follow(command, folder, "--json", "--dashboard", "off"))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run of the baseline alone, with one repeat, which leaves every question open."""
    folder = tmp_path_factory.mktemp("offers")
    file = folder / write(folder, experiment(function("nap"), {"workers": 1}, **QUICK))
    return throughput.grid(file, out=folder / "first", dashboard="off")


@pytest.mark.slow
@pytest.mark.parametrize("question", ["oversubscription", "memory_bandwidth"])
def test_what_was_not_tested_is_measured(first, tmp_path, question):
    answer = getattr(first._summary.answers, question)
    assert answer.verdict == "not-measured"
    assert measured(answer.command, tmp_path)["answers"][question]["verdict"] != "not-measured"


@pytest.mark.slow
def test_the_best_layout_runs_a_script(first, tmp_path):
    (tmp_path / "YOUR_SCRIPT.py").write_text("open('ran', 'w').close()")
    follow(first._summary.answers.layout.command.replace("python", sys.executable), tmp_path)
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_plan_with_no_interval_gets_one(first, tmp_path):
    (command,) = (
        line for line in str(throughput.plan(first, 100)).splitlines() if " grid " in line
    )
    run = measured(command, tmp_path)["run"]
    assert throughput.plan(tmp_path / run, 100).plans[0].seconds_interval


@pytest.mark.slow
def test_the_rented_machines_run_is_ranked_beside_the_first(first, tmp_path):
    command = throughput.plan(first, 100, what_if="cores=64")._result.what_if_command
    run = measured(command.replace("5m", "5s"), tmp_path)["run"]
    assert len(throughput.plan([first, tmp_path / run], 100).plans) == 2


def test_a_run_with_variants_asks_for_a_grid_of_them(tmp_path):
    run = stored(tmp_path / "run", World(machine(2)), [{"params": {"depth": [3, 6]}}])
    planned = throughput.plan(run, 100, variant="depth=3", what_if="cores=8")
    assert planned._result.what_if_command == "throughput grid EXPERIMENT --out reports/rented"


def test_more_repeats_mostly_settle_what_was_unclear():
    """The machine is simulated, since a real one can't be made noisy at will."""
    before = after = 0
    for seed in range(30):
        world = World(machine(4), timings={"8x1": 0.31}, trial_noise=0.1, seed=seed)
        answer = simulate(world, [{"workers": [4, 8]}], repeats=3)[0].answers.oversubscription
        if answer.verdict == "unclear":
            words = shlex.split(answer.command)
            assert words[-4:] == ["--repeats", "10", "--precision", "0"]
            blocks = [block_of(Layout.parse(id), Variant()) for id in words[4:-4:2]]
            summary, _ = simulate(world, blocks, repeats=10, precision=0)
            before += 1
            after += summary.answers.oversubscription.verdict == "unclear"
    assert after <= before / 4
    assert before > 10
