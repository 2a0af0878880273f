"""GPU layouts on real processes: behind a double of NVML, and on a card if there is one."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import xgboost
from support import cards, fake_nvml
from support.running import MACHINE, experiment, function, linux_only, rows_of, trials_of

import throughput
from throughput.experiment.setup import setup_of
from throughput.workloads.base import Job

pytestmark = linux_only
needs_card = pytest.mark.skipif(not MACHINE.gpus.cards, reason=f"no GPU: {MACHINE.gpus.problem}")
needs_cuda_build = pytest.mark.skipif(
    not xgboost.build_info()["USE_CUDA"], reason="needs xgboost's CUDA build"
)
XGBOOST = {"kind": "xgboost", "rounds": 5}
SMALL = {"synthetic": {"rows": 2000, "features": 10}}


def measure(folder, document):
    return throughput.grid(document, out=folder / "run", dashboard="off")


def given_out(run):
    """Return the card that each worker read from its own environment."""
    return {t.cell.layout.id: [w.gpu for w in t.workers] for t in trials_of(run.path) if t.workers}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "procs"), [("function", 2), ("command", 1)])
def test_a_reordered_and_restricted_list_is_followed(tmp_path, monkeypatch, kind, procs):
    """A GPU's worker is not forked and so is slow to start. Hence only these layouts."""
    uuids = fake_nvml.install(monkeypatch, cards=4).uuids
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{uuids[1]}")
    script = (
        f'sleep 0.25; echo "{{\\"device\\": \\"$0\\", \\"env\\": '
        f'{{\\"CUDA_VISIBLE_DEVICES\\": \\"$CUDA_VISIBLE_DEVICES\\"}}}}" > {tmp_path}/$PPID.json'
    )
    workload = {"kind": "command", "argv": ["sh", "-c", script, "{device}"]}
    if kind == "function":
        workload = function("note", folder=str(tmp_path), seconds=0.25)
    run = measure(tmp_path, experiment(workload, {"gpus": 2, "procs_per_gpu": procs}, {"gpus": 3}))

    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert Counter((job["device"], job["env"]["CUDA_VISIBLE_DEVICES"]) for job in seen) == {
        ("cpu", ""): 2,
        ("cuda", uuids[3]): 1 + procs,
        ("cuda", uuids[1]): procs,
    }
    assert given_out(run)[f"{2 * procs}x1@2gpu"] == [uuids[3]] * procs + [uuids[1]] * procs
    assert rows_of(run)["3x1@3gpu"].reason.startswith("needs 3 GPUs, and 2 can be used (CUDA_VIS")


@pytest.mark.slow
def test_streams_are_threads_of_one_process_and_each_is_timed(tmp_path, monkeypatch):
    (uuid,) = fake_nvml.install(monkeypatch).uuids
    (seen := tmp_path / "seen").mkdir()
    workload = function("note_stream", folder=str(seen), seconds=0.1)
    workload["setup"] = workload["fit"].replace("note_stream", "new_state")
    run = measure(tmp_path, experiment(workload, {"gpus": 1, "streams": 3}, seconds=0.5))

    row = rows_of(run)["1x1@1gpu,streams=3"]
    assert (row.streams, row.effective_threads, len(row.worker_seconds)) == (3, 1, 3)
    assert row.seconds_per_model == pytest.approx(row.latency.mean / 3, rel=0.2)
    assert given_out(run)[row.id] == [uuid] * 3
    on_gpu = [path.name.split()[1:] for path in seen.glob("cuda *")]
    pid, _ = Counter(pid for pid, _, _ in on_gpu).most_common(1)[0]
    _, threads, states = zip(*(own for own in on_gpu if own[0] == pid), strict=True)
    assert (len(set(threads)), len(set(states))) == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        ({"kind": "command", "argv": ["true"]}, "a program is a process of its own"),
        (
            {
                "kind": "sklearn",
                "estimator": "lightgbm.LGBMClassifier",
                "params": {"device": "cuda"},
            },
            "only xgboost is known",
        ),
    ],
)
def test_a_workload_that_cannot_run_on_threads_is_skipped(monkeypatch, workload, reason):
    fake_nvml.install(monkeypatch)
    data = SMALL if "estimator" in workload else None
    document = experiment(workload, {"gpus": 1, "streams": [1, 4]}, data=data, baseline="1x1@1gpu")
    rows = rows_of(throughput.grid(document, dry_run=True))
    assert rows["1x1@1gpu"].status == "planned"
    assert rows["1x1@1gpu,streams=4"].reason.startswith(reason)


@pytest.mark.filterwarnings("ignore:.*(GPU|CPU):UserWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_timed_model_is_trained_on_the_matrix_of_a_sweep(monkeypatch, device):
    monkeypatch.setattr("throughput.workloads.boosting.require_gpu", lambda booster: None)
    card = cards.Watched(monkeypatch, round_seconds=0)
    setup = setup_of(experiment(XGBOOST, data=SMALL))
    setup.loader.load().prepare(Job(0, 1, device, {}), setup.read_data())(0)
    assert card.binned == [1]


@pytest.mark.slow
@needs_cuda_build
def test_a_gpu_that_xgboost_cannot_use_fails_its_layout(tmp_path, monkeypatch):
    fake_nvml.install(monkeypatch)
    rows = rows_of(measure(tmp_path, experiment(XGBOOST, {"gpus": 1}, data=SMALL)))
    row = rows["1x1@1gpu"]
    assert (row.status, row.seconds_per_model, rows["1x1"].status) == ("failed", None, "ok")
    assert "fell back to the CPU" in row.reason


@needs_cuda_build
@pytest.mark.skipif(bool(MACHINE.gpus.cards), reason="this process could use the card")
@pytest.mark.filterwarnings("ignore:.*GPU:UserWarning")
@pytest.mark.parametrize("wrapper", ["", "OneVsRestClassifier", "CalibratedClassifierCV"])
def test_xgboosts_estimator_may_not_fall_back_to_the_cpu_either(tmp_path, wrapper):
    (tmp_path / "job.py").write_text(
        "from sklearn.calibration import *\nfrom sklearn.multiclass import *\nimport xgboost\n"
        f"def make(): return {wrapper}(xgboost.XGBClassifier(n_estimators=2))"
    )
    workload = {"kind": "sklearn", "estimator": f"{tmp_path}/job.py:make"}
    setup = setup_of(experiment(workload, data=SMALL))
    job = Job(0, 1, "cuda", {})
    with pytest.raises(RuntimeError, match="fell back to the CPU"):
        setup.loader.load().prepare(job, setup.read_data())(0)


@pytest.mark.slow
def test_a_workload_that_cannot_use_a_gpu_is_skipped_with_the_true_reason(monkeypatch):
    fake_nvml.install(monkeypatch)
    workload = {"kind": "sklearn", "estimator": "sklearn.linear_model.Ridge"}
    run = throughput.grid(experiment(workload, {"gpus": 1}, data=SMALL), dry_run=True)
    assert rows_of(run)["1x1@1gpu"].reason == "sklearn.linear_model.Ridge has no device parameter"


def test_a_cpu_only_xgboost_says_so(monkeypatch):
    from throughput.records.experiment import XgboostSpec
    from throughput.workloads.boosting import Boosting

    monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": False})
    assert Boosting(XgboostSpec()).gpu_problems().any_gpu == "this xgboost was built without CUDA"


@pytest.mark.slow
@needs_cuda_build
def test_a_sweeps_caller_does_not_start_cuda_before_its_workers(tmp_path):
    """The loader logs each process's search for the driver's library, which CUDA's start makes."""
    document = {"data": SMALL, "workload": XGBOOST, "sweep": {"params": {"max_depth": [2]}}}
    code = f"""
import os, sys, pathlib, xgboost
from throughput.experiment.setup import setup_of
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.plan import plan_sweep

def has_started():
    return "libcuda.so" in pathlib.Path(f"loader.{{os.getpid()}}").read_text()

plan_sweep(setup_of({document}), Layout(gpus=1)).source([], 1)
print(has_started(), xgboost.DMatrix([[0]]) and has_started())
"""
    env = os.environ | {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": "loader"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env)
    assert printed.split() == [b"False", b"True"]


@pytest.mark.gpu
@needs_card
def test_xgboost_trains_on_the_card_and_the_card_is_read(tmp_path):
    data = {"synthetic": {"rows": 200_000, "features": 50}}
    blocks = {"gpus": 1, "procs_per_gpu": [1, 2]}, {"gpus": 1, "streams": 2}
    run = measure(tmp_path, experiment(XGBOOST | {"rounds": 30}, *blocks, data=data, seconds=2))
    rows, card = rows_of(run), MACHINE.gpus.cards[0]
    row = rows["1x1@1gpu"]
    assert (row.status, row.reason, row.gpu_boost) == ("ok", None, 1)
    assert row.score == pytest.approx(rows["1x1"].score, abs=0.02)
    assert given_out(run)["1x1@1gpu"] == [card.uuid]
    assert rows["1x1@1gpu,streams=2"].score == pytest.approx(row.score, abs=1e-7)
    (reading,) = row.telemetry.gpus
    assert reading.memory_bytes > reading.memory_before_bytes
    assert reading.busy_share is None or reading.busy_share > 0
    assert rows["2x1@1gpu"].status == (
        "skipped" if card.exclusive and not MACHINE.gpus.mps else "ok"
    )
