"""The `compare` and `history` commands."""

import csv
import json
import platform

import pytest
from support.machines import machine
from support.running import MACHINE, ROOT, cli, cli_here, experiment, function, grid_json, write
from support.simulation import World, stored

import throughput
from throughput.api import changes
from throughput.observer import Observer
from throughput.records.trial import COPIES
from throughput.units import parse_percent


@pytest.mark.slow
def test_two_experiments_are_interleaved_and_gate_a_slowdown(tmp_path):
    for name, seconds in (("a", 0.05), ("b", 0.15)):
        (tmp_path / name).mkdir()
        write(tmp_path / name, experiment(function("nap", seconds=seconds)))
    options = ["--fail-if-slower", "5%", "--out", "out", "--json"]
    done = cli("compare", "a/e.toml", "b/e.toml", *options, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["interleaved"], result["environment"]) == (3, True, [])
    assert [(row["id"], row["verdict"]) for row in result["layouts"]] == [("1x1", "slower")]
    assert result["work"] == [{"key": "workload.params.seconds", "a": 0.05, "b": 0.15}]
    assert throughput.load(tmp_path / "out/b").best.id == "1x1"

    again = cli_here("compare", "out/b", "out/a", "--fail-if-slower", "5%", cwd=tmp_path)
    assert again.returncode == 0
    for words in ("in pairs, interleaved", "THE WORK ITSELF DIFFERS", "B is faster at 1x1"):
        assert words in again.stdout


@pytest.mark.slow
@pytest.mark.skipif(
    platform.system() != "Linux" or "avx2" not in MACHINE.vector_flags,
    reason="needs OpenBLAS's x86 kernels",
)
def test_another_blas_kernel_leads_the_differences(tmp_path):
    document = experiment(function("nap"))
    for kernel in ("Haswell", "Nehalem"):
        (tmp_path / kernel).mkdir()
        grid_json(tmp_path / kernel, document, env={"OPENBLAS_CORETYPE": kernel})
    result = json.loads(
        cli_here("compare", "Haswell/run", "Nehalem/run", "--json", cwd=tmp_path).stdout
    )
    assert result["environment"][0] == {"key": "BLAS kernel", "a": "Haswell", "b": "Nehalem"}
    assert result["work"] == []


def test_a_gate_does_not_pass_a_layout_that_failed(tmp_path):
    stored(tmp_path / "a", World(machine(2)), [{"workers": 2}])
    stored(tmp_path / "b", World(machine(2), fails=("2x1",)), [{"workers": 2}])
    assert cli_here("compare", "a", "b", "--fail-if-slower", "5%", cwd=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("seconds", "repeats", "status"), [(0.3, 5, 0), (10, 2, 4), (1.35, 5, 4), (10, 5, 3)]
)
def test_a_gate_passes_only_what_is_shown_to_be_no_slower(tmp_path, seconds, repeats, status):
    a, b = World(machine(2)), World(machine(2), seconds)
    a.trial_noise = b.trial_noise = 0.25
    stored(tmp_path / "a", a, [{"workers": 2}], repeats=repeats)
    stored(tmp_path / "b", b, [{"workers": 2}], repeats=repeats)
    done = cli_here("compare", "a", "b", "--fail-if-slower", "5%", cwd=tmp_path)
    assert done.returncode == status
    assert ("is not ruled out at" in done.stderr) == (status == 4)


def test_a_gate_does_not_pass_without_a_layout_of_the_baseline(tmp_path):
    stored(tmp_path / "a", World(machine(2), seconds=5), [{"workers": 2}])
    stored(tmp_path / "b", World(machine(2)), [{}])
    done = cli_here("compare", "a", "b", "--fail-if-slower", "5%", cwd=tmp_path)
    assert (done.returncode, "not ruled out at 2x1" in done.stderr) == (4, True)


def test_history_orders_numbered_folders_by_number_and_overwrites_nothing(tmp_path):
    for index in range(24):
        world = World(machine(1), seconds=1.3 if index >= 15 else 1, seed=index, jitter=0.01)
        stored(tmp_path / f"xgb-{index + 1}", world, [{}], repeats=3)
    as_the_shell_sorts = sorted(path.name for path in tmp_path.iterdir())
    for _ in range(2):
        done = cli_here("history", *as_the_shell_sorts, "--json", cwd=tmp_path)
        assert [step["run"] for step in json.loads(done.stdout)["steps"]] == ["xgb-16"]
    first, _ = tmp_path.glob("reports/*/history.csv")
    assert (
        cli_here("history", *as_the_shell_sorts, "--out", first.parent, cwd=tmp_path).returncode
        == 2
    )


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("tests/fixtures/ml-perf.csv", "tests/fixtures/ml-perf.csv", "throughput import"),
        ("reports/example-xgb", "reports/none", "no such run or experiment"),
        ("reports/example-xgb", "tests/fixtures/format-1/sweep", "this is a sweep"),
    ],
)
def test_what_cannot_be_compared_is_refused(a, b, message):
    with pytest.raises(throughput.InputError, match=message):
        changes.compare(ROOT / a, ROOT / b, 0.05, None, Observer())


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "nan%", "5,5%", ""])
def test_a_threshold_must_be_a_percentage(text):
    assert parse_percent(" 2.5 % ") == 0.025
    with pytest.raises(throughput.InputError, match="not a percentage"):
        parse_percent(text)


@pytest.mark.slow
def test_history_names_the_run_of_a_step_and_writes_a_chart_and_a_table(tmp_path):
    labels = [f"=commit <b>{index}" for index in range(8)]
    for index, label in enumerate(labels):
        world = World(
            machine(2), beside={COPIES: 1.3 if index >= 5 else 1}, seed=index, jitter=0.01
        )
        stored(tmp_path / f"r{index}", world, [{"workers": 2}], label)
    done = cli(
        "history", *(f"r{index}" for index in range(8)), "--json", "--out", "h", cwd=tmp_path
    )
    (step,) = json.loads(done.stdout)["steps"]
    assert (step["run"], step["label"], step["id"]) == ("r5", labels[5], "2x1")
    assert step["ratio"] == pytest.approx(1.3, abs=0.02)
    rows = list(csv.DictReader((tmp_path / "h/history.csv").open()))
    assert (len(rows), rows[0]["label"]) == (16, f"'{labels[0]}")
    assert len(list(tmp_path.glob("h/charts/*.svg"))) == 2
    assert "<b>" not in (tmp_path / "h/history.html").read_text()


@pytest.mark.slow
def test_a_stored_baseline_is_compared_with_an_experiment_in_time_and_score(tmp_path):
    (tmp_path / "job.py").write_text(
        "import time\ndef fit(job): time.sleep(0.02); return job.params['auc']"
    )
    workload = {"kind": "function", "fit": "job.py:fit", "params": {"auc": 0.9}}
    grid_json(tmp_path, experiment(workload, precision=0))
    worse = write(tmp_path, experiment(workload | {"params": {"auc": 0.5}}))
    done = cli_here("compare", "run", worse, "--out", "c", "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    (row,) = result["layouts"]
    assert (row["a_score"], row["b_score"]) == pytest.approx((0.9, 0.5))
    assert min(row["a_memory"], row["b_memory"]) > 10**6
    assert any("The method differs. Only B" in warning for warning in result["warnings"])
    assert "The score falls from 0.9 to 0.5" in (tmp_path / "c/report.html").read_text()


def test_two_steps_with_one_label_are_told_apart(tmp_path):
    for index in range(15):
        world = World(machine(2), seconds=1.3 ** (index // 5), seed=index, jitter=0.01)
        stored(tmp_path / f"r{index}", world, [{}], "nightly")
    done = cli_here("history", *(f"r{index}" for index in range(15)), cwd=tmp_path)
    assert "stepped at nightly (r5) and nightly (r10)" in " ".join(done.stdout.split())


def test_a_page_gives_the_terminals_reason_for_a_layout_that_was_not_compared(tmp_path):
    for name in "ab":
        world = World(machine(2), timings={"2x2": 300})
        stored(tmp_path / name, world, [{"workers": 2, "threads": 2}])
    done = cli_here("compare", "a", "b", "--json", "--out", "both", cwd=tmp_path)
    (unmatched,) = json.loads(done.stdout)["unmatched"]
    assert "cut" in unmatched["reason"]
    assert unmatched["reason"] in (tmp_path / "both/report.md").read_text()
