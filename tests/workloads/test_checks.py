"""What each workload refuses or arranges before anything is timed."""

import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from throughput import InputError
from throughput.data.arrays import convert, from_arrays, table_of
from throughput.data.encode import encode
from throughput.errors import ProcessError
from throughput.records.experiment import (
    CommandSpec,
    DataSpec,
    FunctionSpec,
    SklearnSpec,
    XgboostSpec,
)
from throughput.workloads.base import Job
from throughput.workloads.layout_params import thread_settings
from throughput.workloads.loader import WorkloadLoader

X = np.random.default_rng(0).random((1000, 4))
y = (X[:, 0] > 0.5).astype(int)
GAPPY = np.where(np.arange(1000)[:, None] == 900, np.nan, X)
WORDS = pd.DataFrame({"colour": np.where(y, "red", "blue")})


def check(spec, params=None, X=X, y=y, threads=(1, 2), model=None, folder=Path()):
    workload = WorkloadLoader(spec, folder, model is not None and cloudpickle.dumps(model)).load()
    jobs = [Job(0, count, "cpu", params or {}) for count in threads]
    return workload.check(jobs, from_arrays(X, y, DataSpec()).sample())


FOREST = SklearnSpec("sklearn.ensemble.RandomForestClassifier")


@pytest.mark.parametrize(
    ("spec", "params", "message"),
    [
        (
            XgboostSpec(),
            {"nthread": 2},
            "params.nthread: 2 contradicts the layouts with threads = 1",
        ),
        (XgboostSpec(), {"device": "cuda"}, "params.device: 'cuda' contradicts"),
        (XgboostSpec(), {"n_estimators": 9}, "call it rounds"),
        (XgboostSpec(), {"rounds": 0}, "params.rounds: 0 is not"),
        (XgboostSpec(), {"max_dept": 3, "verbosity": 0}, 'did you mean "max_depth"'),
        (XgboostSpec(), {"max_depth": "deep"}, "xgboost refuses them.*max_depth"),
        (XgboostSpec(), {"tree_method": "gpu_hist"}, "xgboost refuses them.*gpu_hist"),
        (FOREST, {"n_jobs": -1}, "params.n_jobs: -1 contradicts"),
        (FOREST, {"n_estimator": 5}, 'did you mean "n_estimators"'),
        (FOREST, {"max_depth": -3}, "params: The 'max_depth' parameter"),
        (SklearnSpec("lightgbm.LGBMClassifier"), {"num_threads": 4}, "num_threads: 4 contradicts"),
        (SklearnSpec("lightgbm.LGBMClassifier"), {"device": "gpu"}, "params.device: 'gpu' contra"),
        (SklearnSpec("sklearn.pipeline.Pipeline"), {}, "name a function that returns it"),
        (SklearnSpec("nowhere.Model"), {}, "importing nowhere failed with ModuleNotFoundError"),
        (FunctionSpec("job.py"), {}, "names no object"),
        (FunctionSpec("absent.py:fit"), {}, "there is no file absent.py"),
        (FunctionSpec("os:getcwd"), {}, "takes one argument"),
        (FunctionSpec("asyncio:sleep"), {}, "calling this does no work"),
        (CommandSpec(("python train.py",)), {}, "there is no shell"),
        (CommandSpec(("echo",), seconds_pattern="took"), {}, "needs one group"),
        (CommandSpec(("echo",)), {"threads": 4}, "params.threads: the layout sets this"),
    ],
)
def test_a_mistake_is_refused(spec, params, message):
    with pytest.raises(InputError, match=message):
        check(spec, params)


def test_a_thread_count_that_agrees_with_the_grid_is_accepted():
    assert check(XgboostSpec(), {"nthread": 2}, threads=[2]) == []
    assert check(FOREST, model=RandomForestClassifier(2, n_jobs=-1)) == []
    with pytest.raises(InputError, match=r"randomforestclassifier__n_jobs: 4 contradicts"):
        check(FOREST, model=make_pipeline(RandomForestClassifier(n_jobs=4)))


def test_a_classifier_on_a_quantity_says_what_to_do():
    with pytest.raises(InputError, match="use a regressor"):
        check(FOREST, y=X[:, 0])


@pytest.mark.parametrize(
    ("model", "matrix", "forms"),
    [
        (LogisticRegression(), sparse.csr_matrix(X), []),
        (GaussianNB(), sparse.csr_matrix(X), ["dense"]),
        (LogisticRegression(), GAPPY, ["filled"]),
        (
            make_pipeline(StandardScaler(), GaussianNB()),
            sparse.csr_matrix(GAPPY),
            ["dense", "filled"],
        ),
        (RandomForestClassifier(2), GAPPY, []),
        (GaussianNB(), WORDS, ["encoded", "dense"]),
        (make_pipeline(OneHotEncoder(), LogisticRegression()), WORDS, []),
        (PCA(2), X, []),
    ],
)
def test_an_estimator_gets_only_the_conversions_that_it_needs(model, matrix, forms):
    assert check(FOREST, X=matrix, model=model) == forms


def test_a_regressor_is_timed_on_the_values_of_a_target_that_has_few():
    data = encode(
        table_of(X, np.array([100, 250, 1000])[y + (X[:, 1] > 0.5)], DataSpec()), DataSpec()
    )
    for spec, params in (
        (SklearnSpec("sklearn.linear_model.Ridge"), {}),
        (XgboostSpec(), {"objective": "count:poisson"}),
    ):
        (form,) = (
            WorkloadLoader(spec, Path()).load().check([Job(0, 1, "cpu", params)], data.sample())
        )
        timed = convert(data, form, 2**30)
        assert (set(timed.y), timed.summary.task) == ({100, 250, 1000}, "regression")


@pytest.mark.parametrize(("device", "may_move"), [(None, True), ("cpu", False)])
def test_an_estimator_that_has_chosen_the_cpu_is_not_moved_to_a_gpu(device, may_move):
    workload = WorkloadLoader(
        FOREST, Path(), cloudpickle.dumps(XGBClassifier(device=device))
    ).load()
    workload.check_params([Job(0, 1, "cpu", {})])
    assert (workload.gpu_problems().any_gpu is None) == may_move


def test_lightgbm_is_given_its_one_thread_since_unset_means_every_core():
    assert thread_settings(make_pipeline(LGBMClassifier()), 1) == {"lgbmclassifier__n_jobs": 1}
    assert thread_settings(RandomForestClassifier(), 1) == {}


def test_threads_go_to_the_outermost_estimator_that_takes_them():
    model = make_pipeline(StandardScaler(), BaggingClassifier(RandomForestClassifier()))
    assert thread_settings(model, 4) == {
        "baggingclassifier__n_jobs": 4,
        "baggingclassifier__estimator__n_jobs": 1,
    }


@pytest.mark.parametrize(
    ("labels", "params", "categorical"),
    [
        (np.where(y, "yes", "no"), {}, "native"),
        (y * 4 + (X[:, 1] > 0.5) + 3, {"objective": "multi:softmax"}, "one-hot"),
        (X[:, 0] * 100, {"max_bin": 32}, "one-hot"),
        (y, {"booster": "gblinear"}, "one-hot"),
        (y, {"tree_method": "approx"}, "one-hot"),
    ],
)
def test_xgboost_learns_each_task(labels, params, categorical):
    spec, frame = DataSpec(categorical=categorical), pd.DataFrame(X).join(WORDS)
    data = encode(table_of(frame, labels, spec), spec)
    fit = WorkloadLoader(XgboostSpec(20), Path()).load().prepare(Job(0, 1, "cpu", params), data)
    assert 0.95 < fit(0).score <= 1


def command(tmp_path, *argv, params=None, **keys):
    workload = WorkloadLoader(CommandSpec(argv, **keys), tmp_path).load()
    return workload.prepare(Job(0, 2, "cpu", params or {}), None)


def test_a_commands_arguments_stay_text(tmp_path):
    script = "import sys; open('argv', 'w').write(repr(sys.argv[1:]))"
    arguments = ["{index}-{threads}-{device}", "{name}", "{flag}", '{"a": 1}', "${HOME}", "{{x}}"]
    params = {"name": "a b; touch {index} $(id)", "flag": True}
    command(tmp_path, sys.executable, "-c", script, *arguments, params=params)(7)
    expected = ["7-2-cpu", params["name"], "true", '{"a": 1}', "${HOME}", "{x}"]
    assert (tmp_path / "argv").read_text() == repr(expected)


def test_a_failing_command_shows_the_end_of_its_stderr(tmp_path):
    fit = command(tmp_path, "sh", "-c", "seq 9999 >&2; echo out of luck >&2; exit 4")
    with pytest.raises(ProcessError, match=r"(?s)status 4; .{700,900}9999\nout of luck$"):
        fit(0)


def test_a_pattern_that_does_not_match_fails_the_model(tmp_path):
    with pytest.raises(ProcessError, match="matches nothing; its output ends: done"):
        command(tmp_path, "echo", "done", seconds_pattern=r"(\d+) s")(0)
