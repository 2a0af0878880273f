"""The answers and charts of a sweep's report, from real sweeps."""

import json

import pytest
from msgspec.structs import replace
from support import sweep_cases
from support.running import cli_here
from support.sweeping import sklearn, swept

from throughput.reporting.document import Answered, Plot, Table
from throughput.reporting.sweep_answers import sweep_answers
from throughput.reporting.terminal import render


def answers_of(sweep):
    return {block.question: block for block in sweep._page() if isinstance(block, Answered)}


def first_of(kind, sweep):
    return next(block for block in sweep._page() if isinstance(block, kind))


def test_a_lead_within_the_noise_is_a_tie(tmp_path):
    sweep = sweep_cases.tied(tmp_path)
    best, others, parameters, *_ = answers_of(sweep).values()
    assert f"The best score (r2) is {sweep._summary.best_score:.3g} ± " in best.text
    assert "flatters itself" in best.text
    assert "it ties with 7 of the 7 others" in others.text
    assert parameters.text.startswith("The choice of ")
    assert "line" not in {series.style for series in first_of(Plot, sweep).series}
    assert json.loads(cli_here("report", sweep.path, "--json").stdout)["ties"] == [*range(1, 8)]


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.95, "None of them is much quicker"), (0.5, "to train is alpha=7,")]
)
def test_a_tie_that_is_much_quicker_to_train_is_named(tmp_path, seconds, words):
    summary = sweep_cases.tied(tmp_path)._summary
    rows = [replace(row, seconds=1) for row in summary.candidates]
    rows[-1] = replace(rows[-1], params={"alpha": 7}, seconds=seconds)
    _, others, _ = sweep_answers(replace(summary, candidates=tuple(rows)), [], is_running=False)
    assert words in others.text


def test_a_parameter_that_matters_is_named_with_its_edge_and_its_trend(tmp_path):
    sweep = sweep_cases.with_a_trend(tmp_path)
    answers = answers_of(sweep)
    text = answers["Which parameters mattered?"].text
    assert text.startswith("rounds mattered.")
    assert "The choice of seed makes no clear difference" in text
    assert "rounds=20 is at the largest end" in text
    assert sweep._summary.ties == (1,)
    line = first_of(Plot, sweep).series[-1]
    assert (line.style, [point.x for point in line.points]) == ("line", [2, 5, 20])
    assert all(point.interval[0] < point.y < point.interval[1] for point in line.points)
    assert "50 rounds" not in render(sweep._page())


def test_a_pruned_sweep_says_what_it_saved_and_may_have_missed(tmp_path):
    sweep = sweep_cases.pruned(tmp_path)
    sharing = sweep._summary.sharing
    assert sharing.fits == 24 * 3
    assert sharing.trained < sharing.fits / 2
    answers = answers_of(sweep)
    assert "can miss the very best" in answers["What did sharing and pruning save?"].text
    assert "The best of 24 scores flatters" in answers["Which candidate is best?"].text
    assert "not known" in answers["Which parameters mattered?"].text
    plots = [block for block in sweep._page() if isinstance(block, Plot)]
    assert "line" not in {series.style for plot in plots for series in plot.series}


def test_a_sweep_in_which_all_failed_opens_with_that(tmp_path):
    answer = first_of(Answered, sweep_cases.all_failed(tmp_path))
    assert answer.verdict == "limits"
    assert "2 of 2 failed" in answer.text


@pytest.mark.parametrize(
    ("values", "edge"), [([1, 2, 4], "max_depth=4 is at the largest end"), ([1, 4, 30], None)]
)
def test_only_a_best_value_at_an_end_is_at_the_edge(tmp_path, values, edge):
    workload = sklearn("tree.DecisionTreeRegressor")
    sweep = swept(tmp_path, sweep_cases.table(), workload, {"max_depth": values})
    text = answers_of(sweep)["Which parameters mattered?"].text
    assert edge in text if edge else "edge" not in text


def test_the_worst_groups_include_small_ones_and_are_told_apart(tmp_path):
    table = first_of(Table, sweep_cases.by_store(tmp_path))
    rows = [dict(zip(table.headers, row, strict=True)) for row in table.rows]
    assert len({row[0] for row in table.rows}) == 5
    assert rows[0]["own model"] == "too small"
    for row in rows[1:]:
        gain = float(row["held-out score"]) - float(row["model of all rows"])
        assert float(row["gain"]) == pytest.approx(gain, abs=0.002)


def test_the_terminal_has_the_pages_answers(tmp_path):
    sweep = sweep_cases.tied(tmp_path)
    printed = " ".join(cli_here("report", sweep.path).stdout.split())
    stored = (sweep.path / "report.md").read_text()
    for question, answer in answers_of(sweep).items():
        assert f"{question} {answer.text}" in printed
        assert question in stored
