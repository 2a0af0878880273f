"""The order of trials, on simulated machines."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.machines import machine
from support.simulation import World, experiment_for, manifest_for, measure, simulate

from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD


def ids(trials):
    return [trial.cell.layout.id for trial in trials if trial.request.kind == "layout"]


def test_layouts_are_shuffled_and_every_trial_lies_between_two_near_baselines():
    world = World(machine(8))
    trials = measure(
        world, experiment_for(world, [{"workers": [8, 16, 24, 32, 40, 48]}], precision=0)
    )
    orders = {
        tuple(id for id in ids(t for t in trials if t.request.repeat == repeat) if id != "1x1")
        for repeat in range(5)
    }
    assert len(orders) == 5
    assert ids(trials)[0] == ids(trials)[-1] == "1x1"
    assert max(map(len, " ".join(ids(trials)).split("1x1"))) <= len(" 16x1 24x1 32x1 ")


def test_the_baseline_visits_every_core():
    world = World(machine(4, sockets=2))
    trials = measure(world, experiment_for(world, [{"workers": 4}]))
    assert {t.request.slots[0].cpus for t in trials if len(t.workers) == 1} == {
        (0,),
        (1,),
        (2,),
        (3,),
    }


def test_a_clear_loser_gets_three_repeats():
    _, rows = simulate(World(machine(8)), [{"workers": [2, 7, 8]}], precision=0)
    assert {id: row.repeats for id, row in rows.items()} == {"1x1": 5, "2x1": 3, "7x1": 5, "8x1": 5}


def test_a_far_slower_layout_is_a_bound_and_never_the_best():
    world = World(machine(8), beside={COPIES: 100})
    summary, rows = simulate(world, [{"workers": 8}])
    row = rows["8x1"]
    assert (row.status, row.bound, row.boost_interval) == ("ok", True, None)
    assert (row.seconds_per_model, row.repeats, summary.complete) == (pytest.approx(4), 2, True)
    assert row.seconds_per_model < world.true_seconds_per_model(row.layout)
    assert summary.best[0].id == "1x1"


def test_a_layout_that_will_not_fit_is_skipped_with_the_estimate():
    world = World(machine(8, available_bytes=10**10), worker_bytes=2 * 10**9)
    _, rows = simulate(world, [{"workers": [4, 8]}])
    assert (rows["4x1"].status, rows["8x1"].status) == ("ok", "skipped")
    assert (
        rows["8x1"].reason
        == "needs about 16 GB of memory (2.0 GB a worker), and 10 GB is available"
    )


def test_each_variant_has_its_own_baseline_and_best():
    summary, _ = simulate(World(machine(2)), [{"workers": 2, "params": {"depth": [3, 6]}}])
    assert [(best.id, best.variant.params) for best in summary.best] == [
        ("2x1", {"depth": 3}),
        ("2x1", {"depth": 6}),
    ]
    assert [row.boost for row in summary.layouts] == pytest.approx([1, 2, 1, 2])


def test_controls_run_only_where_a_loss_needs_them():
    world = World(machine(8), beside={COPIES: 1.6, MEMORY_LOAD: 1.6}, bandwidth_processes=4)
    trials = measure(world, experiment_for(world, [{"workers": [2, 8, 16]}], bandwidth=False))
    controls = Counter(
        (t.cell.layout.id, t.request.kind) for t in trials if t.request.kind != "layout"
    )
    kinds = {"alone": 3, COPIES: 3, CPU_LOAD: 3, MEMORY_LOAD: 3, "probe": 6}
    assert controls == {("8x1", kind): count for kind, count in kinds.items()}
    loaded = next(t.request for t in trials if t.request.kind == MEMORY_LOAD)
    layout = next(t.request for t in trials if t.cell == loaded.cell)
    assert loaded.slots == layout.slots


@settings(derandomize=True, max_examples=25, deadline=None)
@given(stops=st.lists(st.integers(1, 25), min_size=1, max_size=3), variants=st.integers(1, 2))
def test_a_run_that_stops_anywhere_resumes_to_the_same_table(stops, variants):
    world = World(machine(4), beside={COPIES: 1.6, MEMORY_LOAD: 1.6}, bandwidth_processes=2)
    blocks = [{"workers": [2, 4], "params": {"n": list(range(variants))}}]
    experiment = experiment_for(world, blocks)
    manifest = manifest_for(world, experiment)
    expected = summarise(manifest, measure(world, experiment), None)

    trials = []
    for invocation, most in enumerate([*stops, None]):
        trials = measure(world, experiment, trials, invocation, most)
    resumed = summarise(manifest, trials, None)
    assert resumed.complete
    assert [(row.repeats, row.limit) for row in resumed.layouts] == [
        (row.repeats, row.limit) for row in expected.layouts
    ]
    assert [row.boost for row in resumed.layouts] == pytest.approx(
        [r.boost for r in expected.layouts]
    )
    assert measure(world, experiment, trials, 9) == trials


def test_trials_are_not_paired_across_a_pause_in_which_the_machine_changed():
    world = World(machine(2))
    experiment = experiment_for(world, [{"workers": 2}], bandwidth=False)
    trials = measure(world, experiment, most=4)
    unfinished = summarise(manifest_for(world, experiment), trials, None)
    assert (unfinished.complete, unfinished.layouts[1].repeats) == (False, 2)

    world.seconds = 2
    summary = summarise(
        manifest_for(world, experiment), measure(world, experiment, trials, 1), None
    )
    assert summary.layouts[1].boost_interval == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("cards", "mps", "reason"),
    [
        ({"exclusive": True}, False, "GPU-0 is in exclusive mode, which allows one process"),
        ({"exclusive": True}, True, None),
        ({"free_bytes": 3 * 10**9}, False, "needs about 4.0 GB of GPU memory (1.0 GB a process)"),
        ({"free_bytes": None}, False, None),
    ],
)
def test_processes_on_one_gpu_are_skipped_when_they_cannot_fit(cards, mps, reason):
    gpus = machine(8, gpus=1).gpus
    gpus = replace(gpus, cards=(replace(gpus.cards[0], **cards),), mps=mps)
    world = World(replace(machine(8), gpus=gpus))
    _, rows = simulate(world, [{"gpus": [1, 2], "procs_per_gpu": [1, 4]}])
    assert rows["1x1@1gpu"].status == "ok"
    assert rows["4x1@1gpu"].reason.startswith(reason) if reason else rows["4x1@1gpu"].status == "ok"
    assert rows["2x1@2gpu"].reason == "needs 2 GPUs, and 1 can be used"


def test_one_stalled_trial_does_not_unseat_the_best_layout():
    world = World(machine(8))
    experiment = experiment_for(world, [{"workers": 8}])
    trials = measure(world, experiment)
    position = ids(trials).index("8x1")
    trials[position] = replace(trials[position], status="cut", workers=())
    summary = summarise(manifest_for(world, experiment), trials, None)
    row = summary.layouts[1]
    assert (summary.best[0].id, summary.complete, row.bound) == ("8x1", True, False)
    assert (row.boost, row.seconds_per_model_range[1]) == pytest.approx((8, 4))
    assert any("A trial stalled at 8x1" in warning for warning in summary.warnings)


def test_when_the_leader_fails_late_the_next_gets_all_its_repeats():
    world = World(machine(8), fails=("8x1",), fails_from=3)
    summary, rows = simulate(world, [{"workers": [2, 4, 8]}], precision=0)
    assert (summary.complete, summary.best[0].id, rows["4x1"].repeats) == (True, "4x1", 5)


def test_precise_layouts_stop_early_and_close_calls_get_their_repeats():
    blocks = [{"workers": [2, 4, 6, 7, 8]}]
    _, steady = simulate(World(machine(8), trial_noise=0.005), blocks)
    assert {row.repeats for row in steady.values()} == {3}
    counts = Counter()
    for seed in range(10):
        world = World(machine(8), timings={"7x1": 0.126}, trial_noise=0.06, seed=seed)
        summary, rows = simulate(world, blocks)
        assert summary.complete
        assert sum(row.repeats for id, row in rows.items() if id != "1x1") <= 25
        counts.update({id: row.repeats for id, row in rows.items()})
    assert counts["7x1"] > 55
    assert counts["8x1"] > 55
    assert counts["2x1"] == 30


@pytest.mark.parametrize("failed", ["1x1", "4x1"])
@pytest.mark.parametrize("repeat", [0, 1, 2])
def test_a_resume_measures_a_failed_layout_again_and_pairs_every_trial(failed, repeat):
    world = World(machine(4), fails=(failed,), fails_from=repeat)
    experiment = experiment_for(world, [{"workers": [2, 4]}])
    trials = measure(world, experiment)
    world.fails, world.seconds = (), 2  # The machine has changed meanwhile.
    resumed = measure(world, experiment, trials, 1)
    summary = summarise(manifest_for(world, experiment), resumed, None)
    assert summary.complete
    for row in summary.layouts:
        assert (row.status, row.boost) == ("ok", pytest.approx(row.workers))


def test_the_time_left_counts_the_controls_that_are_due():
    world = World(machine(8), beside={COPIES: 1.6, MEMORY_LOAD: 1.6}, bandwidth_processes=4)
    grid, log, ends = experiment_for(world, [{"workers": 8}], precision=0).grid, TrialLog(), []
    policy = GridPolicy(grid, world.machine, log)
    run_trials(policy, [OpenRun(world, log)], lambda _, left: ends.append((world.now, left)))
    for now, left in ends[len(ends) // 3 : -3]:
        assert 0.6 < left / (world.now - now) < 1.7
