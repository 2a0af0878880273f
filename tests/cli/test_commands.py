"""The commands as a user types them."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from support.running import ROOT, cli, cli_here, experiment, grid_json, linux_only, write

import throughput

ROW_FIELDS = {
    *("id", "workers", "threads", "gpus", "procs_per_gpu", "variant", "status", "reason"),
    *("effective_threads", "busy_cpus", "oversubscription", "models", "seconds_per_model"),
    *("seconds_per_model_interval", "boost", "boost_interval", "gpu_boost", "efficiency"),
    *("latency", "phases", "score", "peak_memory", "telemetry", "limit", "evidence"),
}


def with_imports(*arguments, cwd=None):
    """Return a command's output, and the modules that it imported."""
    done = cli(*arguments, cwd=cwd, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    return done.stdout, {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert not with_imports("--help")[1] & {"numpy", "msgspec", "rich", "psutil"}


@pytest.mark.slow
def test_from_a_file_to_a_table_in_two_commands(tmp_path):
    folder = tmp_path / "données d'été"
    folder.mkdir()
    lines = [
        f"{n % 7},{n * 0.37 % 1:.3f};{'abc'[n % 3]};{'no' if n % 3 else 'yes'}" for n in range(300)
    ]
    text = "Preis;Größe;Label\r\n" + "\r\n".join(
        line.split(",", 1)[1].replace(".", ",") for line in lines
    )
    (folder / "my data.csv").write_text(text + "\r\n0,5;a;\r\n", encoding="utf-16")
    done = cli("init", "my data.csv", "--target", "label", "--out", "sub/e.toml", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "Größe   categorical         3" in done.stdout
    assert "300 rows × 4 features, binary" in done.stdout
    assert "Dropped 1 row with no target." in done.stdout

    document = tomllib.loads((folder / "sub/e.toml").read_text())
    assert document["data"] == {"path": "../my data.csv", "target": "label", "task": "binary"}
    quick = experiment(document["workload"], {"workers": 2}, data=document["data"], repeats=3)
    rows, result = grid_json(folder / "sub", quick, "--label", "\x1b[31mred")
    assert rows["2x1"].keys() >= ROW_FIELDS
    assert (result["format"], result["run"], result["data"]["classes"]) == (2, "run", 2)
    assert (rows["2x1"]["variant"], rows["2x1"]["score"]) == ({}, 1)
    low, high = rows["2x1"]["boost_interval"]
    assert low < rows["2x1"]["boost"] < high

    assert json.loads(cli_here("report", "run", "--json", cwd=folder / "sub").stdout) == result
    report, imported = with_imports("report", "run", cwd=folder / "sub")
    assert not imported & {"dask", "xgboost", "sklearn"}
    assert f"The best layout is {result['best'][0]['id']}" in report
    assert r"\x1b[31mred" in report
    assert max(map(len, report.splitlines())) <= 80


def test_init_never_overwrites_and_names_its_own_options(tmp_path):
    (tmp_path / "d.csv").write_text("".join(f"{n},{n % 2}\n" for n in range(50)))
    done = cli_here("init", "d.csv", "--target", "2", cwd=tmp_path)
    assert (done.returncode, "--no-header" in done.stderr) == (2, True)
    assert cli_here("init", "d.csv", "--target", "2", "--no-header", cwd=tmp_path).returncode == 0
    written = (tmp_path / "experiment.toml").read_text()
    done = cli_here("init", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "experiment.toml").read_text()) == (2, written)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        (
            [],
            {"grid": [{}, {"thread": 2}]},
            'e.toml: grid[2].thread: unknown key; did you mean "thr',
        ),
        ([], {"grid": [{"workers": 10**6}]}, "e.toml: grid[1].workers: 1,000,000 is out of range"),
        ([], {"data": {"path": "absent.csv"}}, "e.toml: absent.csv: No such file"),
        (["--dashboard", "everywhere"], {}, 'dashboard: "everywhere" is not HOST:PORT'),
        (["--resume"], {}, "there is no run of e in reports/"),
    ],
)
def test_bad_input_gets_status_2_and_one_message(tmp_path, arguments, change, message):
    file = write(tmp_path, experiment({"kind": "xgboost"}) | change)
    done = cli("grid", file, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith(f"Error: {message}")
    assert not list(tmp_path.glob("reports/*"))


@pytest.mark.slow
def test_a_dry_run_lists_the_layouts_and_writes_nothing(tmp_path):
    done = cli("grid", ROOT / "experiments/command.toml", "--dry-run", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["run"], result["layouts"][0]["status"]) == (None, "planned")
    assert {row["status"] for row in result["layouts"]} <= {"planned", "skipped"}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("experiments/*.toml")))
def test_every_bundled_experiment_passes_a_dry_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    run = throughput.grid(ROOT / "experiments" / name, dry_run=True)
    assert (run.path, run.table.status[0]) == (None, "planned")
    assert set(run.table.status) <= {"planned", "skipped"}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_probe_gives_total_and_per_process_bandwidth():
    done = cli("probe", "--sizes", "256KiB,64MiB", "--processes", "1,2", "--json")
    result = json.loads(done.stdout)
    rows = result["bandwidth"]
    assert [(row["processes"], row["bytes_per_process"]) for row in rows] == [
        (processes, size) for processes in (1, 2) for size in (2**18, 2**26)
    ]
    for row in rows:
        assert row["total_bytes_per_second"] == row["processes"] * row["process_bytes_per_second"]
        assert 1e8 < row["process_bytes_per_second"] < 1e12
    assert result["cpus"] >= result["cores"] >= 1


@pytest.mark.parametrize("options", [["--sizes", "big"], ["--sizes", "9TB"], ["--processes", "0"]])
def test_the_probe_refuses_what_it_cannot_measure(options):
    done = cli("probe", *options)
    assert (done.returncode, done.stderr[:15]) == (2, f"Error: {options[0]}: "[:15])


def test_the_script_and_the_module_are_the_same_program():
    script = subprocess.run(
        [f"{sys.prefix}/bin/throughput", "--help"], capture_output=True, text=True
    )
    assert script.stdout == cli("--help").stdout


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ('"$@" predict "$RUNS/search" "$RUNS/train.csv" > /dev/full', 1, "No space left"),
        ('"$@" report "$RUNS/search" --json > /dev/full', 1, "No space left"),
        ('mkdir gone; cd gone; rmdir ../gone; "$@" probe', 2, "working folder has been deleted"),
    ],
)
def test_a_full_output_or_a_deleted_folder_is_named(tmp_path, script, status, message):
    runs = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "runs")
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "throughput"]
    env = os.environ | {"RUNS": str(runs)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr.splitlines()[-1]) == (status, True), done.stderr
    assert "Traceback" not in done.stderr
