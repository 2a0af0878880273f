import errno
import fcntl
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.machines import machine

from throughput.errors import InputError, MeasurementError
from throughput.experiment.read import resolve
from throughput.records.layout import Cell, Layout, Slot
from throughput.records.machine import Environment
from throughput.records.run import FORMAT, Manifest
from throughput.records.trial import Request, Telemetry, Trial
from throughput.store import latest_run, read_run, write_run

HOST = machine(2, gpus=1)
MANIFEST = Manifest(
    format=FORMAT,
    created="2025-01-01T00:00:00Z",
    label=None,
    machine=HOST,
    environment=Environment("Linux", "CPython 3.11", {"numpy": "2.0"}, {}),
    experiment=resolve({"workload": {"kind": "xgboost"}}, "xgb", HOST),
)


def trial(repeat, workers=1):
    request = Request("layout", Cell(Layout(workers)), repeat, (Slot((0,)),), 1.5, 2, 60)
    return Trial(request, "ok", telemetry=Telemetry(1.6, worker_cpu_seconds=(1.5,)))


@pytest.fixture
def run(tmp_path):
    with write_run(tmp_path / "run", "xgb", resume=False) as writer:
        writer.begin(MANIFEST)
        writer.append(trial(0))
        writer.append(trial(1))
    return writer.folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def disk_full_at(size_bytes):
    """Make the kernel take only part of a write that would grow a file past this size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_run_is_read_as_it_was_written(run):
    assert read_run(run) == (MANIFEST, [trial(0), trial(1)])
    assert set(contents(run)) == {"manifest.json", "trials.jsonl", ".lock"}


@pytest.mark.parametrize("lost_bytes", [1, 50])
def test_a_torn_last_line_loses_only_that_trial(run, lost_bytes):
    os.truncate(run / "trials.jsonl", (run / "trials.jsonl").stat().st_size - lost_bytes)
    assert read_run(run)[1] == [trial(0)]
    with write_run(run, "xgb", resume=True) as writer:
        writer.resume(Manifest)
        writer.append(trial(2))
    assert read_run(run)[1] == [trial(0), trial(2)]


def test_a_full_disk_loses_only_the_trial_in_flight(run):
    with write_run(run, "xgb", resume=True) as writer:
        room = (run / "trials.jsonl").stat().st_size + 20
        with pytest.raises(MeasurementError, match="can't write to"), disk_full_at(room):
            writer.append(trial(2))
    assert read_run(run)[1] == [trial(0), trial(1)]


def test_a_full_disk_leaves_no_half_manifest(tmp_path):
    with (
        pytest.raises(MeasurementError, match="can't write to"),
        write_run(tmp_path / "run", "xgb", resume=False) as writer,
        disk_full_at(100),
    ):
        writer.begin(MANIFEST)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", b'"format": 2', b'"format": 99', "format 99.*upgrade"),
        ("manifest.json", b"{", b"", r"damaged \(manifest.json"),
        ("manifest.json", b'"machine"', b'"other"', r"damaged \(manifest.json.*machine"),
        ("manifest.json", b"Test CPU", b"\xff", r"damaged \(manifest.json"),
        ("trials.jsonl", b'"repeat":1', b'"repeat":\0', r"damaged \(trials.jsonl, line 2"),
        ("trials.jsonl", b'"workers":1', b'"workers":0', r"damaged \(trials.jsonl, line 1"),
        ("trials.jsonl", b'"workers":1', b'"workers":7', "line 1.*some other experiment"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(run, name, old, new, message):
    (run / name).write_bytes((run / name).read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        read_run(run)


@pytest.mark.parametrize("name", ["manifest.json", "trials.jsonl"])
def test_a_folder_that_lacks_a_file_is_not_a_run(run, name):
    (run / name).unlink()
    with pytest.raises(InputError, match=rf"not a run \({name}"):
        read_run(run)


@pytest.mark.parametrize(
    ("target", "resume", "message"),
    [
        (".", False, "with --resume"),
        ("..", False, "holds other files"),
        ("..", True, "holds other files"),
        ("manifest.json", False, "choose another folder"),
    ],
)
def test_nothing_is_overwritten(run, target, resume, message):
    before = contents(run)
    with pytest.raises(InputError, match=message), write_run(run / target, "xgb", resume):
        pass
    assert contents(run) == before
    assert list(run.parent.iterdir()) == [run]


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path, resume):
    with write_run(tmp_path, "xgb", resume=False) as writer:
        with pytest.raises(InputError, match="another command"), write_run(tmp_path, "xgb", resume):
            pass
        writer.begin(MANIFEST)
        writer.append(trial(0))
    assert read_run(tmp_path)[1] == [trial(0)]


def test_a_writer_in_another_process_is_refused(tmp_path):
    code = (
        "from pathlib import Path\nfrom throughput.store import write_run\n"
        "with write_run(Path(), 'xgb', resume=True): pass"
    )
    with write_run(tmp_path, "xgb", resume=False):
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b"another command is writing this run" in done.stderr


def test_a_file_system_without_flock_still_has_one_writer(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with write_run(tmp_path, "xgb", resume=False) as writer:
        writer.begin(MANIFEST)
        with pytest.raises(InputError, match="another command"), write_run(tmp_path, "xgb", True):
            pass
    with write_run(tmp_path, "xgb", resume=True) as writer:
        assert writer.begun


def test_a_file_system_whose_locks_fail_is_refused(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(InputError, match="on a local disk"), write_run(tmp_path, "xgb", False):
        pass


def test_a_folder_left_by_a_kill_before_the_manifest_is_used_again(tmp_path):
    (tmp_path / "trials.jsonl").touch()
    (tmp_path / "manifest.json.part").write_text("{")
    with write_run(tmp_path, "xgb", resume=False) as writer:
        writer.begin(MANIFEST)
    assert read_run(tmp_path) == (MANIFEST, [])


def test_default_folders_are_numbered_for_each_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no run of xgb"):
        latest_run("xgb")
    folders = []
    for name in ["xgb", "xgb-7", "xgb", "../a b"]:
        with write_run(None, name, resume=False) as writer:
            writer.begin(MANIFEST)
            folders.append(writer.folder)
    assert folders == [Path("reports", name) for name in ["xgb-1", "xgb-7-1", "xgb-2", "a-b-1"]]
    assert latest_run("xgb") == Path("reports/xgb-2")
