"""`tune` on simulated machines."""

from dataclasses import replace
from statistics import median

import pytest
from support.machines import machine
from support.races import BESTS, races, world_for
from support.simulation import World, tune


@pytest.mark.parametrize("best", BESTS)
def test_it_finds_the_best_in_a_tenth_of_a_grids_time(best):
    for cpus in (8, 32, 72):
        outcomes = list(races(best, cpus, range(9)))
        assert median(outcome.tuned for outcome in outcomes) >= 0.97
        assert max(outcome.time for outcome in outcomes) <= 0.1


def test_a_lighter_layout_that_ties_is_named_but_costs_at_most_3_percent():
    world, passed_over = world_for("fewer workers", 8), 0
    for seed in range(12):
        summary = tune(replace(world, seed=seed), 50)
        rows, (best,) = {row.id: row for row in summary.layouts if row.timed}, summary.best
        assert 1.03 * rows[best.id].boost >= max(row.boost for row in rows.values())
        lighter = any(rows[id].tie_break < rows[best.id].tie_break for id in best.ties)
        assert ("asks least" in summary.answers.layout.text) == (bool(best.ties) and not lighter)
        passed_over += lighter
    assert passed_over


def test_only_fresh_trials_are_quoted_and_losers_say_why():
    world = World(machine(8), seconds=0.32, serial_share=0.5)
    summary = tune(world, 60)
    rows = {row.id: row for row in summary.layouts}
    assert (summary.best[0].id, summary.complete, world.now <= 60) == ("8x1", True, True)
    assert (rows["8x1"].repeats, rows["8x1"].boost) == (5, pytest.approx(8))
    assert (rows["4x2"].status, rows["4x2"].seconds_per_model) == ("skipped", None)
    assert rows["4x2"].reason == "it left the race at about 0.060 s a model, against 0.040 for 8x1"


def test_a_failing_layout_is_reported_and_the_next_best_wins():
    summary = tune(World(machine(8), seconds=0.3, serial_share=0.1, fails=("8x1",)), 60)
    assert summary.best[0].id == "4x2"
    assert next(row for row in summary.layouts if row.id == "8x1").status == "failed"


def test_models_too_slow_for_the_budget_still_get_an_answer_and_a_warning():
    summary = tune(World(machine(8), seconds=20), 10)
    assert summary.best[0].id == "8x1"
    assert any("over the budget of 10 s" in warning for warning in summary.warnings)


def test_one_cpu_has_one_layout():
    assert [row.id for row in tune(World(machine(1)), 30).layouts] == ["1x1"]


def test_when_the_only_finalist_fails_the_next_is_promoted():
    summary = tune(World(machine(8), serial_share=0.5, fails=("8x1",), fails_from=2), 300)
    assert summary.best[0].id == "4x2"
