"""Files that people send on hold no secrets, and a run's folder is its owner's."""

import os

import pytest
from support.running import cli, cli_here, experiment, function, grid_json, linux_only, write

pytestmark = [linux_only, pytest.mark.slow]
SECRETS = ("hunter2", "token-4711", "key-0815")
SCRIPT = '[ "$1" = 1 ] || { echo "$API_KEY"; exit 1; }; sleep 0.01'


def sent_on(folder):
    files = [file for file in folder.rglob("*") if file.suffix in (".html", ".md", ".csv", ".svg")]
    return {file.name: file.read_text() for file in files}


@pytest.fixture(autouse=True)
def usual_mask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_commands_arguments_parameters_and_output_stay_out(tmp_path):
    argv = ["sh", "-c", SCRIPT, "sh", "{threads}", "--token=token-4711", "{password}", "{city}"]
    workload = {"kind": "command", "argv": argv, "params": {"password": "hunter2"}}
    document = experiment(workload, {"threads": [1, 2], "params": {"city": ["Oslo"]}})
    rows, _ = grid_json(tmp_path, document, status=1, env={"API_KEY": "key-0815"})
    assert "key-0815" in rows["1x2"]["reason"]  # Its owner needs that to mend it.
    assert cli_here("plan", "run", "--models", 9, "--out", "plan", cwd=tmp_path).returncode == 0
    assert cli_here("history", "run", "run", "--out", "history", cwd=tmp_path).returncode in (0, 2)

    files = sent_on(tmp_path)
    assert {"report.html", "capacity.html", "layouts.csv"} <= files.keys()
    assert [name for name, text in files.items() if any(secret in text for secret in SECRETS)] == []
    assert all("Oslo" in files[name] for name in ("report.html", "layouts.csv"))
    run = tmp_path / "run"
    assert not any(path.stat().st_mode & 0o077 for path in (run, *run.iterdir()))


def test_output_that_seconds_pattern_cannot_read_stays_out(tmp_path):
    argv = ["sh", "-c", "echo took $API_KEY"]
    workload = {"kind": "command", "argv": argv, "seconds_pattern": r"took (\S+)"}
    grid_json(tmp_path, experiment(workload), status=1, env={"API_KEY": "key-0815"})
    files = sent_on(tmp_path)
    assert "matches no number" in files["layouts.csv"]
    assert not any("key-0815" in text for text in files.values())


def test_a_sweeps_table_holds_no_message_of_the_users_code_and_no_escape(tmp_path):
    workload = function("store_model", password="hunter2", faults={"1": "raise"})
    workload["setup"] = workload["fit"].replace("store_model", "count_setups")
    document = {"workload": workload, "sweep": {"params": {"red\x1b[31m": ["a\x1b[0m", "b"]}}}
    options = ["--out", "run", "--dashboard", "off", "--layout", "1x1"]
    done = cli("sweep", write(tmp_path, document), *options, cwd=tmp_path)
    assert "no such store" in done.stdout
    table = sent_on(tmp_path / "run")["candidates.csv"]
    assert "ValueError" in table
    assert not any(secret in table for secret in ("no such store", "hunter2", "\x1b"))
