"""Verdicts on two runs: real noise, imported numbers, and simulated interleaving."""

from collections import Counter
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support.histories import noisy_vm_runs, timed
from support.machines import machine
from support.simulation import World, experiment_for, manifest_for, measure

from throughput.analysis.comparison import compare, verdict_of
from throughput.analysis.summary import summarise
from throughput.analysis.timings import timed_run
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.compare_policy import ComparePolicy, Side
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.observer import Observer
from throughput.records.machine import ThreadPool
from throughput.records.trial import COPIES


@pytest.mark.parametrize("repeats", [3, 5, 10])
def test_identical_code_on_a_noisy_machine_is_seldom_called_changed(repeats):
    pairs = combinations(noisy_vm_runs(repeats), 2)
    verdicts = [row.verdict for a, b in pairs for row in compare(a, b, 0.05).layouts]
    assert (verdicts.count("slower") + verdicts.count("faster")) / len(verdicts) <= 0.05


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((1.06, 1.2), "slower"),
        ((1.04, 1.2), "unclear"),
        ((0.96, 1.04), "same"),
        ((0.8, 0.95), "faster"),
        ((0.8, 0.96), "unclear"),
        (None, "unclear"),
    ],
)
def test_a_verdict_needs_the_whole_interval(interval, verdict):
    assert verdict_of(interval, 0.05) == verdict


def test_a_steady_machine_shows_a_slowdown_at_one_layout():
    a = timed("a", {"1x1": [1, 1.002, 0.998], "2x1": [0.5, 0.501, 0.499], "4x1": [0.3]})
    b = timed("b", {"1x1": [1, 1.002, 0.998], "2x1": [0.6, 0.601, 0.599], "1x2": [0.7]})
    forward, back = compare(a, b, 0.05), compare(b, a, 0.05)
    assert [(row.id, round(row.ratio, 3), row.verdict) for row in forward.layouts] == [
        ("1x1", 1, "same"),
        ("2x1", 1.2, "slower"),
    ]
    assert [row.verdict for row in back.layouts] == ["same", "faster"]
    assert [(row.id, row.reason) for row in forward.unmatched] == [
        ("4x1", "B does not have it"),
        ("1x2", "A does not have it"),
    ]


def simulated(name, world, **software):
    experiment = experiment_for(world, [{"workers": [2, 4]}])
    return timed_run(manifest_for(world, experiment, **software), measure(world, experiment), name)


def test_a_layout_that_was_cut_short_or_failed_is_not_passed_over():
    a = simulated("a", World(machine(4)))
    b = simulated("b", World(machine(4), beside={COPIES: 60}, fails=("2x1",)))
    result = compare(a, b, 0.05)
    cut = result.layouts[-1]
    assert (cut.id, cut.bound, cut.ratio_interval, cut.verdict) == ("4x1", "b", None, "slower")
    assert [(row.id, row.b, row.reason) for row in result.unmatched] == [
        ("2x1", "failed", "B failed (planted)")
    ]


def test_the_likeliest_causes_come_first():
    def software(at):
        pools = (
            ThreadPool("blas", "openblas", "blas.so", "0.3", ["Haswell", "Prescott"][at]),
            ThreadPool("openmp", "openmp", ["libgomp.so", "libomp.so"][at]),
        )
        variables = {"OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": "1"} if at else {}
        packages = {"dask": str(at), "xgboost": str(at)}
        return {"os": str(at), "packages": packages, "variables": variables, "thread_pools": pools}

    a = simulated("a", World(machine(4)), **software(0))
    b = simulated("b", World(machine(4, model="Other", quota_cpus=3, gpus=1)), **software(1))
    assert [row.key for row in compare(a, b, 0.05).environment] == [
        *("xgboost", "BLAS kernel", "OpenMP runtime", "OMP_WAIT_POLICY", "OS", "CPU model"),
        *("CPU quota", "GPUs", "GPU driver", "GPU MPS", "dask"),
    ]


def interleave(seed, slowdown, blocks=({}, {}), **options):
    """Return the comparison and both summaries. One clock drifts under both experiments."""
    world = World(machine(2), seed=seed, **options)
    experiments = [experiment_for(world, [block]) for block in blocks]
    sides = [Side(experiment.grid, TrialLog()) for experiment in experiments]

    def run_at(seconds, request):
        world.seconds = seconds
        return world.run(request)

    executors = [SimpleNamespace(run=partial(run_at, seconds)) for seconds in (1, slowdown)]
    open_runs = [
        OpenRun(executor, side.log) for executor, side in zip(executors, sides, strict=True)
    ]
    run_trials(ComparePolicy(sides, world.machine, 0.05), open_runs, Observer().progress)
    runs = [
        (replace(manifest_for(world, experiment), pairing="one"), side.log.trials, name)
        for experiment, side, name in zip(experiments, sides, "ab", strict=True)
    ]
    return compare(*(timed_run(*run) for run in runs), 0.05), [summarise(*run) for run in runs]


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1.15, 90, 100), (1, 0, 5)])
def test_interleaving_sees_15_percent_through_heavy_noise_and_drift(slowdown, least, most):
    verdicts = Counter(
        interleave(seed, slowdown, trial_noise=0.08, drift=0.2)[0].layouts[0].verdict
        for seed in range(100)
    )
    assert least <= verdicts["slower"] + verdicts["faster"] <= most


def test_interleaving_stops_when_it_is_sure_and_leaves_whole_runs():
    blocks = ({"workers": [2, 3]}, {"workers": [2, 3, 4]})
    result, summaries = interleave(0, 1.5, blocks, fails=("3x1",))
    assert [(row.id, row.repeats, row.ratio) for row in result.layouts] == [
        ("1x1", 6, pytest.approx(1.5)),
        ("2x1", 6, pytest.approx(1.5)),
    ]
    assert [(row.id, row.a, row.b) for row in result.unmatched] == [
        ("3x1", "failed", "failed"),
        ("4x1", None, "skipped"),
    ]
    assert [(summary.complete, summary.best[0].id) for summary in summaries] == [(True, "2x1")] * 2
