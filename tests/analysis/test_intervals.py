"""Boosts, intervals and the choice of the best, against a known truth."""

import csv
from pathlib import Path
from statistics import geometric_mean, stdev

import pytest
from support.machines import machine
from support.simulation import World, simulate

from throughput.stats import estimate

GRID = [{"workers": [9, 18, 36, 72]}, {"threads": [9, 36]}, {"workers": 18, "threads": 2}]


def noisy_world(seed):
    return World(
        machine(36, siblings=2, sockets=2),
        serial_share=0.3,
        sibling_gain=0.25,
        jitter=0.1,
        trial_noise=0.05,
        drift=0.15,
        seed=seed,
    )


def test_intervals_cover_the_truth_on_72_noisy_drifting_cpus():
    boosts, seconds = [], []
    for seed in range(40):
        world = noisy_world(seed)
        for row in simulate(world, GRID)[0].layouts:
            truth = world.true_seconds_per_model(row.layout)
            low, high = row.seconds_per_model_interval
            seconds.append(low <= truth * world.mean_drift() <= high)
            if row.id != "1x1":
                boosts.append(row.boost_interval[0] <= 1 / truth <= row.boost_interval[1])
    assert 0.9 <= sum(boosts) / len(boosts) < 0.995
    assert sum(seconds) / len(seconds) >= 0.9


def test_pairing_takes_the_drift_out_of_a_boost():
    _, rows = simulate(
        World(machine(4), drift=0.3), [{"workers": [2, 4]}], seconds=1.5, precision=0
    )
    assert rows["4x1"].boost == pytest.approx(4, rel=0.01)
    low, high = rows["4x1"].seconds_per_model_range
    assert high / low > 1.2


def test_without_noise_every_figure_is_exact():
    world = World(machine(4, siblings=2), seconds=2, serial_share=0.5, sibling_gain=0.25)
    summary, rows = simulate(world, [{"workers": [4, 8, 16]}, {"threads": [2, 16]}])
    figures = {
        id: (row.seconds_per_model, row.boost, row.efficiency, row.oversubscription)
        for id, row in rows.items()
    }
    assert figures["1x1"] == pytest.approx((2, 1, 1, 1 / 8))
    assert figures["4x1"] == pytest.approx((0.5, 4, 1, 0.5))
    assert figures["8x1"] == pytest.approx((0.4, 5, 5 / 8, 1))
    assert figures["16x1"] == pytest.approx((0.4, 5, 5 / 8, 2))
    assert figures["1x2"] == pytest.approx((1.5, 4 / 3, 2 / 3, 0.25))
    assert rows["16x1"].latency.mean == pytest.approx(6.4)
    assert (rows["1x16"].effective_threads, rows["1x16"].oversubscription) == (8, 1)
    assert any("asked for 16 threads a model and really had 8" in f for f in summary.findings)


def test_a_tie_goes_to_the_layout_that_is_not_oversubscribed():
    chosen = [
        simulate(World(machine(4), trial_noise=0.03, seed=seed), [{"workers": [2, 4, 8]}])[0].best[
            0
        ]
        for seed in range(20)
    ]
    assert sum((best.id, best.ties) == ("4x1", ("8x1",)) for best in chosen) >= 17
    assert not any("2x1" in (best.id, *best.ties) for best in chosen)


def test_fewer_than_three_repeats_give_no_interval():
    summary, rows = simulate(World(machine(2), trial_noise=0.05), [{"workers": 2}], repeats=2)
    assert [row.seconds_per_model_interval for row in rows.values()] == [None, None]
    assert rows["2x1"].boost_interval is None
    assert any("no intervals" in warning for warning in summary.warnings)


def test_another_baseline_scales_the_efficiency():
    _, rows = simulate(World(machine(8)), [{"workers": 8}], baseline="2x1")
    assert (rows["8x1"].boost, rows["8x1"].efficiency) == pytest.approx((4, 1))


def test_a_failed_baseline_leaves_rates_but_no_boosts():
    summary, rows = simulate(World(machine(4), fails=("1x1",)), [{"workers": [2, 4]}])
    assert (rows["1x1"].status, rows["1x1"].seconds_per_model) == ("failed", None)
    assert (rows["4x1"].seconds_per_model, rows["4x1"].boost) == (pytest.approx(0.25), None)
    assert (summary.best[0].id, rows["4x1"].limit) == ("4x1", "unexplained")


def test_intervals_on_recorded_noise():
    with (Path(__file__).parents[1] / "fixtures/noisy-vm.csv").open() as file:
        ratios = [float(one) / float(two) for _, one, two in list(csv.reader(file))[1:]]
    runs = [estimate(ratios[index : index + 5]) for index in range(96)]
    truth = geometric_mean(ratios)
    assert sum(low <= truth <= high for _, (low, high) in runs) / len(runs) >= 0.85
    assert stdev(value for value, _ in runs) / truth < 0.07
