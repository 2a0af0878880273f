"""Tables from elsewhere."""

import csv
from pathlib import Path

import pytest
from support.machines import machine
from support.running import rows_of
from support.simulation import World, stored

from throughput import InputError
from throughput.api import changes
from throughput.api.run import import_table
from throughput.observer import Observer

ML_PERF = Path(__file__).parents[1] / "fixtures/ml-perf.csv"
CLEAN = "workers,threads,models,seconds_per_model\n1,1,1200,2.5\n4,1,50,0.75\n"


def imported(folder, content, cores=None, cpus=None):
    (folder / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return import_table(folder / "t.csv", folder / "run", cores, cpus, None)


def test_every_published_boost_is_reproduced_and_no_cause_is_claimed(tmp_path):
    run = import_table(ML_PERF, tmp_path, 36, 72, None)
    rows = rows_of(run)
    for _, workers, threads, gpus, _, _, _, boost in list(csv.reader(ML_PERF.open()))[1:]:
        row = rows[f"{workers}x{threads}" + (f"@{gpus}gpu" if gpus != "0" else "")]
        published = float(boost.strip("~x"))
        assert (row.gpu_boost or row.boost) == pytest.approx(published, rel=0.01, abs=0.01)
    assert (rows["1x1"].repeats, rows["1x1"].models, run.best.id) == (2, 75, "70x1")
    assert {row.limit for row in rows.values()} == {"none", "unexplained"}
    assert "suspected, not measured: memory bandwidth" in rows["35x1"].evidence


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff" + CLEAN.replace(",", ";").replace(".", ","),
        "Timings, März\n\n" + CLEAN.replace(",", "\t") + "\t\t\t\n",
        "workers\tmodels\tseconds_per_model\tnote\tnote\n1\t1200\t2.500\ta\tb\n4\t50\t0.750\ta\tb\n",
        ' Workers , Threads,Models,Seconds / Model\n1.0,1,"1,200",2.5 s\n\n4,1,50,"7.5e-1"\n',
        "| workers | models | Seconds per model (s) |\n|--:|--|--|\n|1|1200|2.5|\n| 4 | 50 | .75 |",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    rows = rows_of(imported(tmp_path, content))
    assert [(r.id, r.models, r.seconds_per_model) for r in rows.values()] == [
        ("1x1", 1200, pytest.approx(2.5)),
        ("4x1", 50, pytest.approx(0.75)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("workers,time\n1,2\n", "no heading says seconds_per_model"),
        ("workers,seconds_per_model\n", "a header, but no rows"),
        (CLEAN.replace("workers", "worker"), 'did you mean "workers"'),
        (CLEAN.replace("threads", "workers"), "two columns give workers"),
        (CLEAN.replace("0.75", "0"), "data row 2: seconds_per_model"),
        (CLEAN.replace("0.75", "nan"), "data row 2: seconds_per_model"),
        (CLEAN.replace("0.75", "750 ms"), 'data row 2: "750 ms" is not a number'),
        (CLEAN.replace("0.75", "0,75"), "line 3 .* has 5 cells"),
        (CLEAN.replace("4,1", "2.5,1"), 'data row 2: workers: "2.5" is not a whole number'),
        (CLEAN.replace("4,1", ",1"), "data row 2: workers is empty"),
        (CLEAN.replace("4,1", "0,1"), "at least 1"),
        ("xgboost_threads,seconds_per_model\n1,8\n2,4\n", 'only "xgboost_threads" tells'),
        ("id,seconds_per_model\n1x1,8\n2x1,4\n", 'only "id" tells'),
        ("n_jobs,seconds_per_model\n1,8\n2,4\n4,2\n8,1\n", 'only "n_jobs" tells this from'),
        ("workers;seconds_per_model\n1;1,458\n", "may be in the thousands or a fraction"),
        ("workers,gpus,procs_per_gpu,seconds_per_model\n3,2,2,1\n", "3 workers is not 2 GPUs × 2"),
    ],
)
def test_a_doubtful_table_is_refused_and_leaves_no_run(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, content)
    assert not (tmp_path / "run").exists()


def test_a_point_in_a_time_is_never_a_thousands_mark(tmp_path):
    run = imported(tmp_path, "workers\tseconds_per_model\n1\t11.383s\n2\t5.702s\n")
    assert run.table.seconds_per_model.tolist() == pytest.approx([11.383, 5.702])


def test_three_repeats_give_intervals_and_cpus_give_oversubscription(tmp_path):
    times = "1,1.0\n1,1.1\n1,0.9\n4,0.5\n4,0.55\n4,0.45\n"
    row = rows_of(imported(tmp_path, "workers,seconds_per_model\n" + times, 2, 2))["4x1"]
    assert (row.boost, row.efficiency, row.limit) == (
        pytest.approx(2),
        pytest.approx(1),
        "oversubscription",
    )
    assert row.boost_interval == pytest.approx((1.593, 2.511), abs=0.002)


def test_a_runs_own_csv_keeps_its_best_layout(tmp_path):
    run = stored(tmp_path / "own", World(machine(2), trial_noise=0.05), [{"workers": [2, 4]}])
    run._write_reports()
    again = import_table(run.path / "layouts.csv", tmp_path / "again", None, None, None)
    assert (run.best.id, again.best.id) == ("2x1", "2x1")
    assert rows_of(again)["4x1"].limit == "oversubscription"


def test_an_imported_variant_matches_a_measured_one(tmp_path):
    stored(tmp_path / "own", World(machine(2)), [{"params": {"max_depth": [6]}}])
    imported(tmp_path, "variant,seconds_per_model\nmax_depth=6,1.5\n")
    result = changes.compare(tmp_path / "own", tmp_path / "run", 0.05, None, Observer())
    assert [(row.id, row.ratio) for row in result.layouts] == [("1x1", pytest.approx(1.5))]


def test_a_runs_own_csv_comes_back_with_its_settings_and_variants(tmp_path):
    blocks = [{"workers": [2, 4], "pin": [True, False], "params": {"eta": [0.1, 0.2]}}, {"gpus": 1}]
    run = stored(tmp_path / "own", World(machine(4)), blocks)
    run._write_reports()
    again = import_table(run.path / "layouts.csv", tmp_path / "again", 4, 4, None)
    columns = ["variant", "id", "seconds_per_model", "boost"]
    measured = run.table[run.table.status == "ok"][columns].round(9)
    assert sorted(again.table[columns].round(9).values.tolist()) == sorted(measured.values.tolist())


def test_a_best_layout_that_is_oversubscribed_is_not_advised_against(tmp_path):
    table = "workers,threads,seconds_per_model\n1,1,1\n2,1,0.55\n4,1,0.35\n2,2,4\n"
    answers = imported(tmp_path, table, cores=2, cpus=2)._summary.answers
    assert "The best layout is 4x1" in answers.layout.text
    assert "So use 4x1" in answers.oversubscription.text
    assert "Keep workers" not in answers.oversubscription.text
