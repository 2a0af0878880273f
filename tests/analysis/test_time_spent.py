"""Where a grid and a tuning spend their time, on the replay of a real run and in simulation."""

import pytest
from msgspec.structs import replace
from support import replay
from support.machines import machine
from support.running import ROOT
from support.simulation import World, experiment_for, manifest_for, measure, simulate, tune

import throughput
from throughput import store
from throughput.analysis.noise import moderated
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.reporting.run_report import provisional_report
from throughput.reporting.terminal import render


def verdicts(summary):
    answers = summary.answers
    return summary.best[0].id, answers.oversubscription.verdict, answers.memory_bandwidth.verdict


def test_the_main_job_on_16_cores_gives_its_answers_in_half_the_time():
    world, summary, estimates = replay.main_job(forks_gpu_workers=True)
    recorded = throughput.load(replay.MAIN_JOB)._summary
    assert verdicts(summary) == verdicts(recorded) == ("16x1", "limits", "does-not-limit")
    assert [row.limit for row in summary.layouts] == [row.limit for row in recorded.layouts]
    assert summary.complete and recorded.complete
    assert world.now + replay.START_AND_REPORT_SECONDS < 110
    assert max(map(abs, replay.errors_from_a_quarter_on(estimates, world.now))) < 0.3


@pytest.mark.parametrize("first", range(3))
def test_a_minute_of_tuning_on_16_cores_answers_all_three_with_an_interval(first):
    world, summary = replay.tuned(60, first)
    assert verdicts(summary) == ("16x1", "limits", "does-not-limit")
    assert "95% interval" in summary.answers.layout.text
    assert world.now + replay.START_AND_REPORT_SECONDS <= 61


def test_two_libraries_thread_pools_are_not_taken_for_the_jobs_own():
    summary = throughput.load(ROOT / "reports/example-bandwidth")._summary
    assert not [text for text in summary.warnings if "of its own" in text]
    assert summary.answers.memory_bandwidth.verdict == "limits"


def windows(world, **options):
    trials = measure(world, experiment_for(world, [{"workers": 4}], bandwidth=False, **options))
    return {(trial.request.seconds, trial.request.models_per_worker) for trial in trials[1:]}


def test_only_steady_models_get_short_windows_and_only_by_default():
    assert windows(World(machine(4), seconds=0.2, jitter=0.02)) == {(0.5, 2)}
    assert windows(World(machine(4), seconds=2, jitter=0.02)) == {(0.5, 1)}
    assert windows(World(machine(4), seconds=0.2, jitter=0.2)) == {(1.5, 2)}
    assert windows(World(machine(4), seconds=0.2), seconds=1.5) == {(1.5, 2)}


def test_workers_that_only_queue_for_busy_cpus_make_no_close_call():
    for seed in range(10):
        world = World(machine(8), trial_noise=0.02, seed=seed)
        summary, rows = simulate(world, [{"workers": [2, 4, 8, 16]}])
        assert rows["16x1"].repeats <= rows["8x1"].repeats <= 4 or summary.best[0].id == "16x1"


def test_a_layout_that_is_surely_far_slower_is_cut_short_once():
    world = World(machine(2), timings={"2x2": 40}, tells_progress=True)
    summary, rows = simulate(world, [{"workers": 2}, {"workers": 2, "threads": 2}])
    assert (rows["2x2"].repeats, summary.complete) == (1, True)


@pytest.mark.parametrize("seed", range(15))
def test_the_best_layout_has_as_many_repeats_as_any_that_it_ties_with(seed):
    world = World(machine(8), timings={"7x1": 0.128, "4x2": 0.131}, trial_noise=0.05, seed=seed)
    summary, rows = simulate(world, [{"workers": [2, 7, 8]}, {"workers": 4, "threads": 2}])
    (best,) = summary.best
    assert all(rows[best.id].repeats >= rows[id].repeats for id in best.ties)


def test_one_lucky_trial_wins_neither_a_tuning_nor_its_plan(tmp_path):
    world = World(machine(2), seconds=0.1, serial_share=1, timings={"2x2": 0.035})
    summary = tune(world, 30, folder=tmp_path)
    rows = {row.id: row for row in summary.layouts}
    assert (rows["2x2"].repeats, rows["2x2"].boost > rows["2x1"].boost) == (1, True)
    assert summary.best[0].id == "2x1"
    assert {throughput.plan(tmp_path, models).plans[0].layout for models in (2, 1000)} == {"2x1"}


def test_the_provisional_table_waits_for_a_baseline_and_gives_no_efficiency():
    world = World(machine(2), drift=0.4, seed=1)
    experiment = experiment_for(world, [{"workers": 2}])
    trials = measure(world, experiment, most=3)
    policies = (GridPolicy(experiment.grid, world.machine, TrialLog(trials[:n])) for n in (2, 3))
    assert [policy.tables_due(60) for policy in policies] == [0, 2]
    table = render(provisional_report(summarise(manifest_for(world, experiment), trials, None)))
    assert "boost" in table
    assert "%" not in table


def test_a_quiet_layout_borrows_noise_from_its_like_but_not_from_a_wild_one():
    alike = {number: [0, 0.05, -0.04 - number / 100] for number in range(6)}
    lucky = moderated(alike | {"lucky": [0, 0.02, 0.01]})["lucky"]
    assert (lucky.deviation > 0.03, lucky.freedom > 4) == (True, True)
    quiet = {number: [0, 0.002, -0.002] for number in range(6)}
    noises = moderated(quiet | {"wild": [0, 0.5, -0.5]})
    assert noises[0].deviation < 0.01 < 0.3 < noises["wild"].deviation


def test_an_unfinished_run_of_this_version_is_not_taken_for_an_old_complete_one():
    manifest, trials = store.read_run(replay.MAIN_JOB)
    measure = replace(manifest.experiment.measure, precision=0.001)
    for has_current_rule in (False, True):
        experiment = replace(
            manifest.experiment, measure=replace(measure, has_current_rule=has_current_rule)
        )
        summary = summarise(replace(manifest, experiment=experiment), trials, None)
        assert summary.complete != has_current_rule
