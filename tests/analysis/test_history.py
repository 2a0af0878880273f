"""Steps and drift in simulated histories, and in real noise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.histories import history, is_near, noisy_vm_runs, planted, planted_in_noisy_vm, timed

from throughput.analysis.history import history_of, tracks_of
from throughput.analysis.timings import Difference
from throughput.reporting.history_report import history_charts, history_report
from throughput.reporting.redaction import shareable_history

STEPS = (90, 250, 470)


@pytest.mark.parametrize("creep", [1, 1.1])
def test_steps_of_5_percent_are_placed_within_3_runs_of_522(creep):
    results = [history(planted(seed, STEPS, creep)) for seed in range(20)]
    right = [
        result
        for result in results
        if [int(step.run) for step in result.steps] == pytest.approx(STEPS, abs=3)
    ]
    assert len(right) >= 18
    for result in right:
        assert [step.ratio for step in result.steps] == pytest.approx([1.05] * 3, abs=0.02)
        assert result.drift[0].ratio == pytest.approx(creep, abs=0.04)
        assert result.drift[0].total_ratio == pytest.approx(creep * 1.05**3, abs=0.02)


@pytest.mark.parametrize("creep", [1, 1.05, 0.8])
def test_a_steps_interval_holds_its_size_whatever_creeps_beside_it(creep):
    results = [history(planted(seed, [45], creep, count=80, step=1.1)) for seed in range(100)]
    intervals = [step.ratio_interval for result in results for step in result.steps]
    assert len(intervals) >= 95
    assert sum(low < 1.1 < high for low, high in intervals) >= 0.9 * len(intervals)


@pytest.mark.parametrize("seed", range(10))
def test_a_creep_is_drift_and_no_step(seed):
    result = history(planted(seed, creep=1.1))
    assert (result.steps, result.drift[0].verdict) == ((), "slower")
    assert result.drift[0].ratio == pytest.approx(1.1, abs=0.015)
    level = history(planted(seed))
    assert (level.steps, level.drift[0].verdict) == ((), "same")


@pytest.mark.parametrize("repeats", [3, 4, 5])
def test_runs_of_unchanged_code_on_a_noisy_machine_show_nothing(repeats):
    runs = noisy_vm_runs(repeats)
    result = history_of(runs, tracks_of(runs))
    assert (result.steps, {row.verdict for row in result.drift}) == ((), {"unclear"})


def test_a_step_of_50_percent_is_found_on_a_noisy_machine():
    results = list(planted_in_noisy_vm(4, 1.5))
    assert sum(is_near(result.steps, first) for result, first in results) >= 0.9 * len(results)


def test_a_step_of_25_percent_is_found_or_suspected_there_and_is_never_drift():
    results = list(planted_in_noisy_vm(4, 1.25))
    named = [is_near([*result.steps, *result.suspects[:1]], first) for result, first in results]
    assert sum(named) >= 0.7 * len(results)
    assert "slower" not in {result.drift[0].verdict for result, _ in results}


@pytest.mark.parametrize(
    ("later", "colour", "words"),
    [(1.3, "limits", "It has become slower"), (0.9, "unclear", "Its time fell again at 20")],
)
def test_a_slowdown_is_the_headline_even_if_it_was_fixed(later, colour, words):
    levels = [1] * 10 + [1.3] * 10 + [later] * 10
    noises = planted(0, count=30, noise=0.005)
    seconds = [level * noise for level, noise in zip(levels, noises, strict=True)]
    runs = [timed(index, {"1x1": [value]}) for index, value in enumerate(seconds)]
    tracks = tracks_of(runs)
    answer = next(history_report(history_of(runs, tracks), history_charts(runs, tracks)))
    assert answer.verdict == colour
    assert "The largest slowdown is +" in answer.text
    assert words in answer.text


def test_one_wild_run_is_not_two_steps_but_the_newest_run_can_be_one():
    seconds = planted(0, count=40)
    seconds[20] *= 2
    seconds[-1] *= 1.4
    result = history(seconds)
    assert [step.run for step in result.steps] == ["39"]
    assert "left out: 20" in result.warnings[0]


def test_a_step_is_named_for_its_own_layout_across_runs_that_lack_it():
    runs = [
        timed(
            index,
            {"1x1": [1, 1, 1]}
            | ({} if index in (3, 4) else {"2x1": [0.5 + 0.1 * (index > 3)] * 3}),
        )
        for index in range(8)
    ]
    (step,) = history_of(runs, tracks_of(runs)).steps
    assert (step.id, step.previous, step.run, round(step.ratio, 6)) == ("2x1", "2", "5", 1.2)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=30), st.floats(0.01, 100))
def test_any_history_gives_finite_figures_whatever_its_unit(seconds, scale):
    plain, scaled = history(seconds), history([scale * value for value in seconds])
    assert all(0 < row.ratio < float("inf") for row in (*plain.steps, *plain.drift))
    assert scaled.drift[0].total_ratio == pytest.approx(plain.drift[0].total_ratio, rel=1e-6)


def test_a_page_hides_the_changed_arguments_of_steps_and_of_suspects():
    result = history(planted(0, [45], count=80, step=1.2))
    changes = (
        Difference("workload.argv", "train --key=secret1", "train --key=secret2"),
        Difference("workload.params.token", "secret3", "secret4"),
    )
    jumps = (replace(result.steps[0], changes=changes),)
    assert "secret" not in repr(shareable_history(replace(result, steps=jumps, suspects=jumps)))
