"""What happens when a model, the command or the disk goes wrong, on real processes."""

import json
import signal
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from support.running import (
    cli,
    cli_here,
    eventually,
    experiment,
    function,
    grid_json,
    linux_only,
    rows_of,
    started,
    trials_of,
    write,
)

import throughput
from throughput.errors import MeasurementError

pytestmark = linux_only

FAULTS = {
    "raise": ("failed", "ValueError: no such column (jobs.py, line"),
    "segfault": ("failed", "a worker was killed by SIGSEGV"),
    "kill": ("failed", "a worker was killed by SIGKILL (perhaps for lack of memory)"),
    "die when done": ("failed", "a worker was killed by SIGKILL"),
    "exit": ("failed", "SystemExit: 3"),
    "quit": ("failed", "a worker exited with status 7; its output ends: last words"),
    "hang": ("timeout", "a model ran past the timeout of 1.0 s"),
    "hold the GIL": ("timeout", "a model ran past the timeout of 1.0 s"),
    "kill the fork server": ("failed", "the workers' parent process was killed by SIGKILL"),
}


@pytest.fixture(scope="module")
def faulty_rows(tmp_path_factory):
    blocks = [{"env": {"FAULT": list(FAULTS)}}, {"workers": 2}]
    document = experiment(function("misbehave"), *blocks, timeout="1s")
    return grid_json(tmp_path_factory.mktemp("faults"), document, status=1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_layout_with_the_reason(faulty_rows, fault):
    row, (status, reason) = faulty_rows[f"1x1,FAULT={fault}"], FAULTS[fault]
    assert (row["status"], row["seconds_per_model"], row["boost"]) == (status, None, None)
    assert row["reason"].startswith(reason)
    assert faulty_rows["2x1"]["status"] == "ok"
    assert faulty_rows["2x1"]["boost"] > 1


@pytest.mark.slow
def test_a_far_slower_layout_is_cut_short_and_a_huge_one_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("throughput.benchmark.requests.USABLE_MEMORY_SHARE", 1e-4)
    document = experiment(
        function("slow_with_threads"), {"threads": 2}, {"workers": 4096}, models_per_worker=20
    )
    run = throughput.grid(document, out=tmp_path / "run", dashboard="off")
    rows = rows_of(run)
    assert (rows["1x2"].status, rows["1x2"].bound) == ("ok", True)
    assert rows["1x2"].boost < 0.5
    assert rows["1x2"].estimated_seconds_per_model >= 0.4
    assert f"~{rows['1x2'].estimated_seconds_per_model:.3f}" in str(run)
    assert rows["4096x1"].status == "skipped"
    assert rows["4096x1"].reason.startswith("needs about")


def hang_after_a_trial(folder):
    """Return the trials on disk at a moment when a later one is in flight."""
    trials = folder / "run/trials.jsonl"
    eventually(lambda: trials.exists() and trials.read_bytes().count(b"\n"))
    (folder / "hang").touch()
    eventually((folder / "hanging").exists)
    (folder / "hang").unlink()
    return trials.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("command", signal.SIGINT, 130),
        ("command", signal.SIGTERM, 130),
        ("command", signal.SIGKILL, -9),
        ("supervisor", signal.SIGKILL, 1),
    ],
)
def test_a_signal_leaves_nothing_behind_and_the_run_resumes(tmp_path, victim, number, status):
    document = experiment(function("leave_a_daemon"), {"workers": 2}, repeats=2)
    arguments = ["grid", write(tmp_path, document), "--out", "run", "--dashboard", "off"]
    with started(tmp_path, *arguments) as command:
        before = hang_after_a_trial(tmp_path)
        assert any(process.name() == "sleep" for process in command.family())
        target = psutil.Process(command.process.pid)
        (target if victim == "command" else target.children()[0]).send_signal(number)
        _, stderr = command.process.communicate(timeout=300)
        assert command.process.returncode == status
        assert ("--resume" in stderr) == (status != -9)
        assert "Traceback" not in stderr
        eventually(lambda: not command.family() and not any(command.scratch.iterdir()), 20)

    assert (tmp_path / "run/trials.jsonl").read_bytes() == before
    assert "unfinished" in str(throughput.load(tmp_path / "run"))
    if number == signal.SIGKILL and victim == "command":
        rows, result = grid_json(tmp_path, document, "--resume")
        assert (result["complete"], rows["2x1"]["repeats"]) == (True, 2)
        assert (tmp_path / "run/trials.jsonl").read_bytes().startswith(before)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_without_blaming_a_layout(tmp_path):
    document = experiment(function("fill_the_disk"), {"workers": 2})
    arguments = ["grid", write(tmp_path, document), "--out", "run", "--dashboard", "off"]
    (tmp_path / "full").touch()
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, trials_of(tmp_path / "run")) == (1, [])
    assert "No space left on device" in done.stderr

    # The run's own file can't grow either: a limit on file size cuts a line off, as a disk does.
    (tmp_path / "full").unlink()
    done = cli(*arguments, "--resume", cwd=tmp_path, before=["prlimit", "--fsize=2500"])
    assert done.returncode == 1
    assert "can't write to run" in done.stderr
    assert "--resume" in done.stderr
    assert not (tmp_path / "run/trials.jsonl").read_bytes().endswith(b"\n")
    kept = trials_of(tmp_path / "run")

    rows, _ = grid_json(tmp_path, document, "--resume")
    assert (rows["2x1"]["status"], trials_of(tmp_path / "run")[: len(kept)]) == ("ok", kept)


def listening(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return found


@pytest.mark.slow
def test_a_live_run_is_private_and_has_one_writer(tmp_path):
    document = experiment(function("leave_a_daemon"), {"workers": 2}, repeats=3)
    arguments = ["grid", write(tmp_path, document), "--out", "run"]
    with started(tmp_path, *arguments, "--dashboard", "127.0.0.1:0") as command:
        link = command.process.stdout.readline().split()[1]
        hang_after_a_trial(tmp_path)
        assert status_of(link) == 200
        site, token = link.split("/throughput?token=")
        for route in ("throughput", "status", "status/ws", "info/main/workers.html", "health"):
            assert status_of(f"{site}/{route}") == 403
            assert status_of(f"{site}/{route}?token={token[::-1]}") == 403

        addresses = listening(command.family())
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        refusals = [refusal for address in addresses if (refusal := stranger_is_told(address))]
        assert len(refusals) >= 2  # The scheduler, and a worker.
        assert len(refusals) == len(addresses) - 1  # Only the dashboard's own port is not TLS.
        assert not any(path.stat().st_mode & 0o077 for path in command.scratch.iterdir())

        second = cli(*arguments, "--resume", "--dashboard", "off", cwd=tmp_path)
        assert second.returncode == 2
        assert "another command is writing this run" in second.stderr


def status_of(url):
    try:
        return build_opener(ProxyHandler({})).open(url).status
    except HTTPError as refusal:
        return refusal.code


def stranger_is_told(address):
    """Return the TLS alert that a client without the run's key gets, or None from a web server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(address, timeout=1) as plain:
        try:
            secured = context.wrap_socket(plain)
        except OSError:
            return None
        with secured, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED") as refusal:
            secured.recv(1)
    return refusal.value


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "job.py").write_text("def fit(job): sum(range(100_000))")
    (folder / "d.csv").write_text("x,y\n" + "".join(f"{n * 0.5},{n % 2}\n" for n in range(30)))
    workload = {"kind": "function", "fit": f"{folder}/job.py:fit"}
    document = experiment(workload, data={"path": str(folder / "d.csv"), "target": "y"})
    throughput.grid(document, out=folder / "run", dashboard="off")
    return folder, document


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("job.py", "100_000", "5", "the experiment has changed .the workload's code"),
        ("d.csv", "0.5", "0.25", "the data has changed"),
        ("run/manifest.json", '"repeats": 1', '"repeats": 2', r"experiment has changed .\[measure"),
        ("run/manifest.json", '"model": "', '"model": "Old ', "the machine has changed"),
        (
            "run/manifest.json",
            '"xgboost": "',
            '"xgboost": "0.',
            "the software has changed .xgboost",
        ),
    ],
)
def test_resume_refuses_when_something_changed(finished, file, old, new, message):
    folder, document = finished
    path, trials = Path(folder, file), (folder / "run/trials.jsonl").read_bytes()
    original = path.read_text()
    path.write_text(original.replace(old, new))
    try:
        with pytest.raises(throughput.InputError, match=message):
            throughput.grid(document, out=folder / "run", resume=True, dashboard="off")
    finally:
        path.write_text(original)
    assert (folder / "run/trials.jsonl").read_bytes() == trials


@pytest.mark.slow
def test_a_finished_run_is_never_overwritten(finished):
    folder, document = finished
    with pytest.raises(throughput.InputError, match="a run is already here"):
        throughput.grid(document, out=folder / "run")
    assert json.loads(cli_here("report", folder / "run", "--json").stdout)["complete"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("KILL", "kills"), ("STOP", "pauses")])
def test_a_worker_that_is_killed_or_stopped_changes_no_figure(tmp_path, name, count):
    document = experiment(function("nap_and_upset", signal=name), {"workers": 2}, seconds=0.5)
    rows, _ = grid_json(tmp_path, document)
    for id in ("1x1", "2x1"):
        first, *_ = trials_of(tmp_path / "run", id)
        assert (rows[id]["status"], getattr(first, count)) == ("ok", 1)
        assert rows[id]["latency"]["max"] < 0.9


@pytest.mark.slow
def test_a_resume_measures_a_failed_baseline_again(tmp_path):
    document = experiment(function("fail_if_told"), {"workers": 2})
    (tmp_path / "fail").touch()
    _, result = grid_json(tmp_path, document, status=1)
    assert result["answers"]["layout"]["text"].startswith("Every layout that was tried failed")
    (tmp_path / "fail").unlink()
    rows, result = grid_json(tmp_path, document, "--resume")
    assert (result["complete"], rows["1x1"]["status"], rows["2x1"]["boost"] > 1) == (
        True,
        "ok",
        True,
    )


def test_a_tmpdir_with_no_room_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("throughput.local.scratch.MIN_SCRATCH_BYTES", 2**62)
    with pytest.raises(MeasurementError, match="free; point TMPDIR at another"):
        throughput.grid(experiment(function("nap")), out=tmp_path / "run", dashboard="off")
