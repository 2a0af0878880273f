"""`throughput.optimize` against `study.optimize`, on real workers."""

import enum
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import joblib
import numpy as np
import optuna
import pandas as pd
import psutil
import pytest
import xgboost
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from support.clusters import running_cluster
from support.running import linux_only, two_cpus

import throughput

COMPLETE, FAIL, PRUNED = (optuna.trial.TrialState[name] for name in ("COMPLETE", "FAIL", "PRUNED"))


def an_objective():
    """Return a function that, like a script's, has to travel by value."""

    def objective(trial):
        assert isinstance(trial, optuna.Trial)
        x = trial.suggest_float("x", -5, 5)
        kind = trial.suggest_categorical("kind", ["plain", "shifted"])
        shift = trial.suggest_int("shift", 1, 3) if kind == "shifted" else 0
        trial.set_user_attr("seen", [trial.number, len(trial.params), trial.study.direction.name])
        for step in range(3):
            trial.report((x - shift) ** 2 + 1 / (1 + step), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return (x - shift) ** 2

    return objective


def new_study(storage=None):
    return optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(seed=0))


def history(study):
    return [(t.state, t.params, t.value, t.intermediate_values, t.user_attrs) for t in study.trials]


def expected_history():
    (study := new_study()).optimize(an_objective(), n_trials=24)
    assert {trial.state for trial in study.trials} == {COMPLETE, PRUNED}
    return history(study)


@pytest.mark.slow
@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"])
def test_one_seeded_worker_gives_optunas_own_trials(storage, tmp_path):
    study = new_study(storage and storage.format(tmp_path))
    throughput.optimize(study, an_objective(), n_trials=24, layout="1x1")
    assert history(study) == expected_history()


@pytest.mark.slow
@linux_only
def test_the_same_on_a_cluster(tmp_path):
    with running_cluster(tmp_path, a={}) as cluster, cluster.undisturbed():
        throughput.optimize(study := new_study(), an_objective(), 24, scheduler=cluster.client)
    assert history(study) == expected_history()


@pytest.mark.slow
@two_cpus
def test_each_worker_has_its_own_cpu_and_a_crash_fails_only_its_trial(tmp_path):
    def objective(trial):
        with (tmp_path / "started").open("a") as file:
            file.write(f"{trial.number}\n")
        while len((tmp_path / "started").read_text().split()) < 2:
            time.sleep(0.01)
        if trial.number == 3:
            os._exit(9)
        (cpu,) = psutil.Process().cpu_affinity()
        return cpu

    throughput.optimize(study := new_study(), objective, n_trials=8, layout="2x1")
    assert [trial.state for trial in study.trials] == [COMPLETE] * 3 + [FAIL] + [COMPLETE] * 4
    assert sorted((tmp_path / "started").read_text().split()) == list("01234567")
    assert study.trials[0].value != study.trials[1].value


def test_errors_output_and_stopping_are_as_in_optuna(capsys):
    def objective(trial):
        print("trial", trial.number)
        if trial.number == 0:
            trial.suggest_float("x", 2, 1)
        if trial.number == 1:
            raise KeyError("no such column")
        if trial.number == 3:
            trial.study.stop()
        return trial.number, -trial.number

    study, told = optuna.create_study(directions=["minimize", "minimize"]), []
    with pytest.raises(KeyError, match="no such column") as raised:
        throughput.optimize(study, objective, layout="1x1", catch=ValueError)
    assert raised.traceback[-1].name == "objective"
    throughput.optimize(
        study, objective, layout="1x1", callbacks=[lambda _, own: told.append(own.values)]
    )
    assert told == [[2, -2], [3, -3]]
    assert capsys.readouterr().out == "trial 0\ntrial 1\ntrial 2\ntrial 3\n"


def test_ctrl_c_ends_the_trial_and_the_next_study_works():
    caller = os.getpid()

    def hang(trial):
        if trial.number == 1:
            os.kill(caller, signal.SIGINT)
        time.sleep(1000)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        throughput.optimize(study := new_study(), hang, n_trials=2, layout="2x1")
    signal.signal(signal.SIGINT, before)
    throughput.optimize(study, lambda trial: 1, n_trials=1, layout="1x1")
    assert [trial.state for trial in study.trials] == [FAIL, FAIL, COMPLETE]


@linux_only
def test_an_objective_that_cannot_be_sent_uses_up_no_trial(tmp_path):
    matrix = xgboost.DMatrix(np.eye(2))
    study = new_study()
    study.enqueue_trial({"x": 1})
    with pytest.raises(throughput.InputError, match="matrix holds a DMatrix"):
        throughput.optimize(study, lambda _: matrix.num_row(), scheduler=tmp_path / "none.json")
    assert [trial.state.name for trial in study.trials] == ["WAITING"]
    throughput.optimize(study, lambda _: matrix.num_row(), 3)
    assert [trial.value for trial in study.trials] == [2] * 3


def test_an_objective_with_a_lock_runs_in_the_caller_and_says_why(caplog):
    lock = threading.Lock()
    throughput.optimize(study := new_study(), lambda _: lock and os.getpid(), 2)
    assert [trial.value for trial in study.trials] == [os.getpid()] * 2
    assert "because lock can't be shared with another process" in caplog.text


WRITES = {
    "models": "models[trial.number] = x",
    "best": "best = min(best, x)",
    "history": "history['x'].append(x)",
    "predictions": "predictions[trial.number] = x",
    "frame": "frame.loc[trial.number, 'x'] = x",
    "generator": "x += generator.random()",
    "counter": "x += next(counter)",
    "Record.last": "Record.last = x",
    "objective": "objective.last = x",
    "singleton()": "singleton().append(x)",
}


@pytest.mark.parametrize("name", WRITES)
def test_what_an_objective_writes_in_a_global_is_kept(name, caplog):
    def run(optimize):
        script = {"__name__": "__main__"}
        exec(
            "import functools, itertools, numpy, pandas\n"
            "@functools.cache\ndef singleton():\n    return []\nsingleton()\n"
            "models, best, history, predictions = {}, 9, {'x': []}, numpy.zeros(6)\n"
            "frame, counter = pandas.DataFrame({'x': predictions}), itertools.count()\n"
            "generator, Record = numpy.random.default_rng(0), type('Record', (), {})\n"
            "def objective(trial):\n"
            "    global best\n"
            "    x = trial.suggest_float('x', 0, 1)\n"
            f"    {WRITES[name]}\n"
            "    return x",
            script,
        )
        study = new_study()
        for number in range(6):
            study.enqueue_trial({"x": (6 - number) / 10})
        optimize(study, script["objective"], 6)
        kept = (
            "models, best, history, list(predictions), list(frame.x), vars(objective), singleton()"
        )
        return history(study), eval(f"{kept}, getattr(Record, 'last', None)", script)

    assert run(throughput.optimize) == run(optuna.Study.optimize)
    assert f"{name} is written to" in caplog.text


def test_a_write_to_a_module_that_only_the_objective_imports_is_kept(tmp_path, monkeypatch):
    (tmp_path / "tracker.py").write_text("NUMBERS = []")
    monkeypatch.syspath_prepend(tmp_path)

    def objective(trial):
        import tracker

        trial.report(draw := np.random.random(), 0)
        tracker.NUMBERS.append(trial.number)
        return draw

    with pytest.warns(UserWarning, match="already reported"):
        throughput.optimize(study := new_study(), objective, 4, layout="2x1")
    assert sys.modules.pop("tracker").NUMBERS == [0, 1, 2, 3]
    assert all(trial.intermediate_values == {0: trial.value} for trial in study.trials)


def test_an_objective_may_replace_the_sampler():
    def objective(trial):
        trial.study.sampler = optuna.samplers.RandomSampler()
        return 0

    throughput.optimize(study := new_study(), objective, 1, layout="1x1")
    assert type(study.sampler) is optuna.samplers.RandomSampler


@pytest.mark.slow
@linux_only
def test_an_objective_that_uses_joblib_leaves_no_shared_memory():
    def objective(trial):
        joblib.Parallel(2)(joblib.delayed(abs)(number) for number in range(2))
        return os.getpid()

    throughput.optimize(study := new_study(), objective, 1, layout="1x1")
    assert not list(Path("/dev/shm").glob(f"*[-_]{int(study.best_value)}[-_]*"))


def test_data_that_an_objective_only_reads_leaves_it_on_workers():
    frame = pd.DataFrame({"a": [1.0, 2, 3, 4] * 10, "b": pd.Categorical(list("xyxy") * 10)})
    frame["c"] = frame.a
    matrix = sparse.csr_matrix((np.ones(4), [1, 0, 1, 0], [0, 2, 4]))
    template = Ridge()
    daily = pd.Series(range(9), pd.to_datetime([f"2020-01-0{day}" for day in range(1, 10)]))
    words = TfidfVectorizer(stop_words="english").fit(["red wine", "white wine"])
    double = np.vectorize(lambda x: 2 * x, otypes=[float])
    Colour = enum.Flag("Colour", "RED WHITE")

    def objective(trial):
        model = xgboost.XGBRegressor(n_estimators=2, enable_categorical=True)
        cross_val_score(model, frame, frame.a, cv=2)
        cross_val_score(template, frame[["a", "c"]].to_numpy(), frame.a, cv=2)
        matrix.sort_indices()
        assert len(daily.resample("3D").sum()) == len(double([1, 2, 3]))
        assert words.transform(["wine"]).nnz and Colour.RED | Colour.WHITE
        return os.getpid()

    throughput.optimize(study := new_study(), objective, 2, layout="1x1")
    assert os.getpid() not in [trial.value for trial in study.trials]


def test_an_objective_that_reads_the_global_study_or_what_a_callback_sets_sees_it(caplog):
    study, told = new_study(), []
    throughput.optimize(study, lambda _: len(study.trials), 3)
    assert [trial.value for trial in study.trials] == [1, 2, 3]
    assert "use trial.study" in caplog.text
    other, callbacks = new_study(), [lambda _, trial: told.append(trial.number)]
    throughput.optimize(other, lambda _: len(told), 3, layout="1x1", callbacks=callbacks)
    assert [trial.value for trial in other.trials] == [0, 1, 2]


def test_one_worker_draws_from_the_global_generators_as_optunas_loop_does():
    def draws(optimize, **options):
        np.random.seed(0)
        random.seed(0)
        optimize(study := new_study(), lambda _: np.random.random() + random.random(), 3, **options)
        return history(study), np.random.random()

    assert draws(throughput.optimize, layout="1x1") == draws(optuna.Study.optimize)


def test_a_seeded_samplers_random_trials_repeat_on_several_workers():
    def objective(trial):
        for name in "abc":
            time.sleep(random.SystemRandom().random() / 100)
            trial.suggest_float(name, 0, 1)
        return np.random.random()

    def trials():
        np.random.seed(0)
        throughput.optimize(study := new_study(), objective, 8, layout="2x1")
        return history(study)

    first = trials()
    assert first == trials()
    assert len({value for _, _, value, *_ in first}) == 8


@pytest.mark.parametrize("storage", ["sqlite:///:memory:", "sqlite:///{}/study.db"])
def test_each_enqueued_trial_runs_once_and_its_artifact_is_recorded(storage, tmp_path):
    (tmp_path / "model.txt").write_text("a model")
    store = FileSystemArtifactStore(tmp_path)

    def objective(trial):
        file = str(tmp_path / "model.txt")
        upload_artifact(artifact_store=store, file_path=file, study_or_trial=trial)
        return trial.suggest_int("x", 0, 50)

    study = new_study(storage.format(tmp_path))
    for x in range(6):
        study.enqueue_trial({"x": x})
    throughput.optimize(study, objective, 6, layout="2x1")
    assert [trial.value for trial in study.trials] == list(range(6))
    artifacts = [get_all_artifact_meta(trial, storage=study._storage) for trial in study.trials]
    assert list(map(len, artifacts)) == [1] * 6


def test_an_attribute_may_hold_the_trial_and_a_scripts_error_can_be_caught():
    class Holder:
        def __init__(self, trial):
            self.trial = trial

    class OwnError(Exception):
        pass

    def objective(trial):
        trial.set_user_attr("holder", Holder(trial))
        raise OwnError

    throughput.optimize(study := new_study(), objective, 1, layout="1x1", catch=OwnError)
    holder = study.trials[0].user_attrs["holder"]
    assert (type(holder), type(holder.trial)) == (Holder, optuna.Trial)


def test_the_error_of_the_last_trial_is_raised_and_a_sampler_may_stop_the_study():
    with pytest.raises(ZeroDivisionError):
        throughput.optimize(new_study(), lambda trial: 1 / (trial.number - 3), 4, layout="2x1")
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2, 3]}))
    throughput.optimize(study, lambda trial: trial.suggest_int("x", 1, 3), layout="1x1")
    assert sorted(trial.value for trial in study.trials) == [1, 2, 3]


@pytest.mark.slow
def test_mlflow_keeps_a_nested_runs_parent_and_makes_no_run_for_a_group(tmp_path):
    code = """
import mlflow, optuna, pandas, throughput
from sklearn.linear_model import Ridge

def objective(trial):
    with mlflow.start_run(nested=True, run_name="trial"):
        return 0

with mlflow.start_run(run_name="study") as parent:
    throughput.optimize(optuna.create_study(), objective, 2, layout="1x1")
mlflow.sklearn.autolog(log_models=False, log_datasets=False)
throughput.PerGroup(Ridge(), "k").fit(pandas.DataFrame({"k": [0, 1], "x": [1, 2]}), [1, 2])
parents = {None: None, parent.info.run_id: "study"}
runs = mlflow.search_runs(output_format="list")
print(sorted((r.info.run_name, parents[r.data.tags.get("mlflow.parentRunId")]) for r in runs))
"""
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "runs").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    env = os.environ | local | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output == "[('study', None), ('trial', 'study'), ('trial', 'study')]\n"
