"""The three answers of every run, on simulated machines whose truth is known."""

import tomllib
from collections import Counter
from pathlib import Path

import pytest
from msgspec import to_builtins
from support.machines import machine
from support.simulation import World, experiment_for, manifest_for, measure, simulate, tune

from throughput.analysis.summary import summarise
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD

STREAMING = {"beside": {COPIES: 1.6, MEMORY_LOAD: 1.6}, "bandwidth_processes": 4}


def answers(world, blocks, **options):
    return simulate(world, blocks, **options)[0].answers


@pytest.mark.parametrize(
    ("world", "workers", "verdict", "words"),
    [
        (STREAMING, 8, "limits", "reaches only 62% of perfect scaling"),
        ({"bandwidth_processes": 4}, 8, "does-not-limit", "reaches 100% of perfect scaling"),
        ({"bandwidth_processes": 4}, 2, "does-not-limit", "takes 1.00 times as long as alone"),
        ({"beside": {COPIES: 1.6}}, 8, "does-not-limit", "out of the cache"),
        ({"locked_share": 0.5}, 8, "does-not-limit", "as for a lock"),
        (STREAMING, 2, "unclear", "a worker for each core"),
        ({"beside": dict.fromkeys([COPIES, CPU_LOAD, MEMORY_LOAD], 1.6)}, 8, "unclear", "controls"),
    ],
)
def test_bandwidth_has_a_verdict_with_its_evidence(world, workers, verdict, words):
    answer = answers(World(machine(8), **world), [{"workers": workers}]).memory_bandwidth
    assert (answer.verdict, words in answer.text) == (verdict, True), answer.text
    assert "10.0 GB/s to one process" in answer.text
    assert bool(answer.command) == (verdict == "unclear")
    assert verdict != "unclear" or "--layout 8x1" in answer.command


def test_the_machine_is_probed_from_one_process_to_all_and_the_room_is_measured():
    summary, _ = simulate(World(machine(6, siblings=2), **STREAMING), [{"workers": 6}])
    assert to_builtins(summary.bandwidth) == tuple(
        {"processes": count, "total_bytes_per_second": pytest.approx(1e10 * min(4, count))}
        for count in (1, 2, 4, 6, 12)
    )
    (loaded,) = summary.beside_memory_load
    assert (loaded.loads, loaded.room_models, loaded.room) == (5, 5, pytest.approx(4 / 6))


@pytest.mark.parametrize("cores", [2, 16])
def test_noise_never_makes_a_job_that_ignores_memory_limited_by_it(cores):
    noise = {"trial_noise": 0.06, "jitter": 0.05, "drift": 0.15, "bandwidth_processes": cores * 0.6}
    worlds = [World(machine(cores), seed=seed, **noise) for seed in range(30)]
    found = Counter(answers(w, [{"workers": cores}]).memory_bandwidth.verdict for w in worlds)
    assert (found["limits"], found["does-not-limit"] >= 27) == (0, True)


@pytest.mark.parametrize(
    ("options", "blocks", "verdict", "words"),
    [
        ({"timings": {"2x4": 3.0}}, [{"workers": [4, 8]}, {"workers": 2, "threads": 4}], "limits",
         "the work takes 12.0 times as long as at 4x1. It does no harm at 8x1"),
        ({}, [{"workers": [4, 8]}], "does-not-limit", "1.00 times as long as at 4x1"),
        ({"timings": {"8x1": 0.29}, "trial_noise": 0.2, "seed": 2}, [{"workers": [4, 8]}],
         "unclear", "noise"),
        ({}, [{"workers": 4}], "not-measured", "more threads than the 4 CPUs"),
    ],
)  # fmt: skip
def test_oversubscription_has_a_verdict_with_its_cost(options, blocks, verdict, words):
    answer = answers(World(machine(4), **options), blocks).oversubscription
    assert (answer.verdict, words in answer.text) == (verdict, True), answer.text
    assert bool(answer.command) == (verdict in ("unclear", "not-measured"))


def test_a_layout_that_is_cut_short_is_estimated_where_the_workload_can_tell():
    blocks = [{"workers": 2}, {"workers": 2, "threads": 2}]
    for tells, words in ((True, "an estimated 80 times"), (False, "over 8.00 times")):
        world = World(machine(2), timings={"2x2": 40}, tells_progress=tells)
        summary, rows = simulate(world, blocks)
        assert words in summary.answers.oversubscription.text
        assert (rows["2x2"].bound, rows["2x2"].seconds_per_model) == (True, pytest.approx(4))
        assert rows["2x2"].estimated_seconds_per_model == (pytest.approx(40) if tells else None)


@pytest.mark.parametrize("seed", range(5))
def test_the_studys_experiment_measures_its_376_fold_gap(seed):
    document = tomllib.loads((Path(__file__).parents[2] / "experiments/ml-perf.toml").read_text())
    timings = {"1x1": 11.36, "9x1": 1.458, "18x1": 0.797, "35x1": 0.474, "70x1": 0.44}
    timings |= {"1x9": 6.287, "1x18": 6.283, "1x35": 24.907, "1x70": 165.522}
    hardware = machine(36, siblings=2, sockets=2)
    world = World(hardware, seconds=11.36, timings=timings, trial_noise=0.02, seed=seed)
    summary, rows = simulate(world, document["grid"], **document["measure"])
    gap = rows["1x70"].seconds_per_model / rows["70x1"].seconds_per_model
    assert (rows["1x70"].bound, gap) == (False, pytest.approx(376, rel=0.1))
    assert "The slowest, 1x70, takes 3" in summary.answers.layout.text


def test_failures_stand_beside_the_answer():
    blocks = [{"workers": [2, 3, 4]}]
    some = answers(World(machine(4), fails=("3x1", "4x1")), blocks).layout
    assert some.text.startswith("The best layout is 2x1")
    assert "But 3x1 and 4x1 failed" in some.text
    assert some.command == "throughput run --layout 2x1 -- python YOUR_SCRIPT.py"
    world = World(machine(4), fails=("1x1", "2x1", "3x1", "4x1"))
    assert answers(world, blocks).layout.text.startswith("Every layout that was tried failed")


class GrowingWorld(World):
    """Its models take a second for each 1,000 rows, and meet the memory's limit from 10,000."""

    def run(self, request):
        rows = (1000, 10_000, 100_000)[request.cell.variant]
        self.seconds, self.beside = rows / 1000, STREAMING["beside"] if rows > 1000 else {}
        return super().run(request)


def test_a_grid_over_rows_says_what_changes_with_the_size():
    blocks = [{"workers": [8, 16], "rows": [1000, 10_000, 100_000]}]
    summary, _ = simulate(GrowingWorld(machine(8), bandwidth_processes=4), blocks)
    text = summary.answers.data_size.text
    assert "From 1,000 to 100,000 rows, the best time goes from 0.125 to 20.0 s a model" in text
    assert "is no limit at 1,000 rows, and is a limit at 10,000 and 100,000 rows" in text
    assert summary.answers.memory_bandwidth.verdict == "limits"
    verdicts = [own.memory_bandwidth.verdict for own in summary.variant_answers]
    assert verdicts == ["does-not-limit", "limits", "limits"]


def test_a_tuning_answers_too():
    summary = tune(
        World(machine(8), seconds=0.3, serial_share=0.2, timings={"8x8": 5}, tells_progress=True),
        120,
    )
    assert summary.best[0].id == "8x1"
    assert summary.answers.oversubscription.verdict == "limits"
    assert summary.answers.memory_bandwidth.verdict == "does-not-limit"


@pytest.mark.parametrize(
    ("limits", "best"),
    [({}, "8x1"), ({"memory_bytes": 9 * 10**9}, "4x2"), ({"latency_seconds": 0.4}, "2x4")],
)
def test_a_tuning_stays_within_its_limits(limits, best):
    world = World(machine(8), serial_share=0.1, worker_bytes=2 * 10**9)
    assert tune(world, 300, **limits).best[0].id == best


def test_limits_that_nothing_meets_are_said():
    summary = tune(World(machine(4), serial_share=0.5), 120, latency_seconds=0.1)
    assert not summary.best
    assert "stays within 0.10 s for one model" in summary.answers.layout.text


def test_a_slow_worker_is_shown_and_uneven_luck_is_not():
    _, rows = simulate(World(machine(4), slow_cpus={1: 3}), [{"workers": 4}])
    assert rows["4x1"].worker_seconds == pytest.approx((1, 3, 1, 1))
    assert (rows["4x1"].has_slow_worker, rows["4x1"].worker_cpus[1]) == (True, "1")
    _, rows = simulate(World(machine(4), jitter=0.15), [{"workers": 4}])
    assert not rows["4x1"].has_slow_worker


def test_threads_that_span_numa_nodes_get_a_note():
    summary, _ = simulate(World(machine(8, sockets=2)), [{"threads": [4, 8]}])
    assert [text[:45] for text in summary.warnings if "NUMA" in text] == [
        "At 1x8 the threads of one model span NUMA nod"
    ]


def test_without_the_trials_bandwidth_is_not_measured():
    world = World(machine(4))
    experiment = experiment_for(world, [{"workers": 4}], bandwidth=False)
    trials = measure(world, experiment)
    assert {trial.request.kind for trial in trials} == {"layout"}
    answer = summarise(manifest_for(world, experiment), trials, None).answers.memory_bandwidth
    assert answer.verdict == "not-measured"


def test_models_that_wait_are_not_told_to_use_fewer_workers():
    summary, rows = simulate(World(machine(2), timings={"16x1": 1 / 16}), [{"workers": [2, 16]}])
    assert (summary.best[0].id, rows["16x1"].limit) == ("16x1", "none")
    assert summary.answers.oversubscription.verdict == "does-not-limit"
    assert not summary.findings
