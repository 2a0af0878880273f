"""`throughput.optimize` against `study.optimize`, on real workers."""

import os
import signal
import threading
import time

import optuna
import psutil
import pytest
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


@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"])
def test_one_seeded_worker_gives_optunas_own_trials(storage, tmp_path):
    study = new_study(storage and storage.format(tmp_path))
    throughput.optimize(study, an_objective(), n_trials=24, layout="1x1")
    assert history(study) == expected_history()


@linux_only
def test_the_same_on_a_cluster(tmp_path):
    with running_cluster(tmp_path, a={}) as cluster, cluster.undisturbed():
        throughput.optimize(study := new_study(), an_objective(), 24, scheduler=cluster.client)
    assert history(study) == expected_history()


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


def test_an_objective_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(throughput.InputError, match="can't be sent to workers"):
        throughput.optimize(new_study(), lambda trial: lock.locked(), catch=Exception)
