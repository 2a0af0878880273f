"""What all four kinds of workload promise, on real workers."""

import os
import sys
from typing import NamedTuple

import pytest
from support.running import JOBS, experiment, rows_of, trials_of

import throughput
from throughput.api import changes
from throughput.observer import Observer

pytestmark = pytest.mark.slow

DATA = {"synthetic": {"rows": 3000, "features": 10}}
SCRIPT = (
    "import sys; size = int(sys.argv[1]); assert size > 0, 'size is negative'; print(size, 's')"
)


class Kind(NamedTuple):
    workload: dict
    data: dict | None
    size: str
    phases: list
    broken: dict


KINDS = {
    "xgboost": Kind(
        {"kind": "xgboost", "rounds": 5, "params": {"subsample": 0.5}},
        DATA,
        "max_depth",
        ["matrix", "train", "predict", "score"],
        {"params": {"max_dept": 3}},
    ),
    "sklearn": Kind(
        {
            "kind": "sklearn",
            "estimator": "sklearn.ensemble.ExtraTreesClassifier",
            "params": {"n_estimators": 4},
        },
        DATA,
        "max_depth",
        ["train", "predict", "score"],
        {"estimator": "sklearn.ensemble.ExtraTree"},
    ),
    "function": Kind(
        {"kind": "function", "fit": f"{JOBS}:first_label", "setup": f"{JOBS}:first_label_setup"},
        DATA,
        "size",
        [],
        {"fit": f"{JOBS}:frist_label"},
    ),
    "command": Kind(
        {
            "kind": "command",
            "argv": [sys.executable, "-S", "-c", SCRIPT, "{size}"],
            "seconds_pattern": r"(\d+) s",
        },
        None,
        "size",
        ["reported"],
        {"argv": ["echo", "{thread}"]},
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(scope="module")
def run(kind, tmp_path_factory):
    blocks = [{"workers": 2, "params": {kind.size: 2}}, {"params": {kind.size: 6}}]
    document = experiment(kind.workload, *blocks, data=kind.data, models_per_worker=3)
    environment = dict(os.environ)
    run = throughput.grid(document, out=tmp_path_factory.mktemp("contract"), dashboard="off")
    assert dict(os.environ) == environment
    return run


def models_of(run, id, variant=0):
    trial = next(t for t in trials_of(run.path, id) if t.cell.variant == variant)
    return {model.index: model for worker in trial.workers for model in worker.models}


def test_every_row_is_measured_and_consistent(run, kind):
    for row in run._summary.layouts:
        assert (row.status, row.effective_threads) == ("ok", 1)
        assert row.models >= 3 * row.workers
        assert list(row.phases) == kind.phases
        assert row.latency.min <= row.latency.median <= row.latency.max
        assert row.workers * row.seconds_per_model == pytest.approx(row.latency.mean, rel=0.5)


def test_the_rate_is_the_sum_of_each_workers_own(run):
    (trial,) = trials_of(run.path, "2x1")
    rates = [len(w.models) / (w.models[-1].start + w.models[-1].seconds) for w in trial.workers]
    assert 1 / rows_of(run)["2x1"].seconds_per_model == pytest.approx(sum(rates), rel=0.1)


def test_each_index_is_trained_once_and_is_the_same_model_in_every_layout(run):
    alone, together = models_of(run, "1x1"), models_of(run, "2x1")
    assert len(together) == rows_of(run)["2x1"].models
    assert [alone[index].score for index in range(3)] == [
        together[index].score for index in range(3)
    ]
    assert alone[0].score is None or len({alone[index].score for index in range(3)}) > 1


def test_a_comparison_has_each_phase(run, kind):
    rows = changes.compare(run.path, run.path, 0.05, None, Observer()).layouts
    assert [list(row.phases) for row in rows] == [kind.phases] * 3


def test_a_params_axis_reaches_the_model(run):
    small, large = (models_of(run, "1x1", variant)[1] for variant in (0, 1))
    assert (small.score, small.phases.get("reported")) != (
        large.score,
        large.phases.get("reported"),
    )
    with pytest.raises(throughput.InputError, match="several variants"):
        _ = run.best


def test_a_mistake_is_refused_with_its_key_and_leaves_no_run(kind, tmp_path):
    document = experiment(kind.workload | kind.broken, data=kind.data)
    (key,) = kind.broken
    with pytest.raises(throughput.InputError, match=rf"workload\.{key}.*did you mean"):
        throughput.grid(document, out=tmp_path / "run", dashboard="off")
    assert not (tmp_path / "run").exists()
