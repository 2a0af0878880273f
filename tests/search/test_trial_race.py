"""`cross_val_score(trial=...)`, in real studies."""

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState
from sklearn import model_selection as ms
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_squared_error
from support.running import two_cpus
from support.sharing import table
from xgboost import XGBRegressor

import throughput
from throughput import InputError
from throughput.search.callers.studies import losing
from throughput.search.callers.studies.losing import Standing

X, y = table(0, rows=300, task="regression")
# The fourth is the best, and the last three are far behind.
RATES = [0.02, 0.05, 0.1, 0.2, 0.001, 0.002, 0.003]
COMPLETE, PRUNED = TrialState.COMPLETE, TrialState.PRUNED


def model_of(trial):
    rate = trial.suggest_float("rate", 0.001, 1, log=True)
    return XGBRegressor(n_estimators=16, max_depth=3, learning_rate=rate)


def objective_with(sign=1, scoring="r2", **options):
    def objective(trial):
        model = model_of(trial)
        scores = throughput.cross_val_score(model, X, y, scoring=scoring, trial=trial, **options)
        return sign * scores.mean()

    return objective


def study_of(rates=RATES, direction="maximize", **options):
    study = optuna.create_study(direction=direction, **options)
    for rate in rates:
        study.enqueue_trial({"rate": rate})
    return study


def assert_only_the_losers_are_pruned(study, sign=1, scoring="r2"):
    assert [trial.state for trial in study.trials] == [COMPLETE] * 4 + [PRUNED] * 3
    for trial in study.trials[:4]:
        expected = ms.cross_val_score(model_of(trial), X, y, scoring=scoring)
        assert trial.value == pytest.approx(sign * expected.mean(), abs=1e-9)
    # What a sampler learns of the pruned trials ranks them as the study's direction does.
    reported = [trial.intermediate_values[0] for trial in study.trials[4:]]
    assert reported == sorted(reported, reverse=study.direction.name == "MINIMIZE")


@pytest.mark.parametrize(
    ("direction", "sign", "scoring"),
    [
        ("maximize", 1, "r2"),
        ("minimize", -1, "neg_mean_squared_error"),
        ("minimize", 1, make_scorer(mean_squared_error)),
        ("maximize", -1, make_scorer(mean_squared_error)),
    ],
)
def test_losers_are_pruned_in_either_direction(direction, sign, scoring):
    study = study_of(direction=direction)
    study.optimize(objective_with(sign, scoring), len(RATES))
    assert_only_the_losers_are_pruned(study, sign, scoring)


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_a_resumed_study_races_against_its_stored_trials(kind, tmp_path):
    def storage():
        if kind == "sqlite":
            return f"sqlite:///{tmp_path / 'study.db'}"
        journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log"))
        return optuna.storages.JournalStorage(journal)

    study_of(storage=storage(), study_name="one").optimize(objective_with(), 4)
    study = optuna.load_study(storage=storage(), study_name="one")
    study.optimize(objective_with(), 3)
    assert_only_the_losers_are_pruned(study)


def test_it_races_in_a_worker_of_optimize():
    study = study_of()
    throughput.optimize(study, objective_with(), len(RATES), layout="1x1")
    assert_only_the_losers_are_pruned(study)


@two_cpus
@pytest.mark.parametrize("options", [{"layout": "2x1"}, {"n_jobs": 1}])
def test_it_races_wherever_the_fits_run_and_from_the_cache(options, tmp_path):
    for _ in range(2):
        study = study_of()
        study.optimize(objective_with(cache=tmp_path, **options), len(RATES))
        assert [trial.state for trial in study.trials] == [COMPLETE] * 4 + [PRUNED] * 3


def test_it_races_on_optunas_own_threads():
    study = study_of()
    study.optimize(objective_with(), 4, n_jobs=2)
    study.optimize(objective_with(), 3, n_jobs=3)
    assert study.best_params == {"rate": 0.2}
    assert [trial.state for trial in study.trials[4:]] == [PRUNED] * 3


def test_a_model_with_no_screen_is_pruned_after_its_first_folds():
    def objective(trial):
        model = Ridge(1 / trial.suggest_float("rate", 1e-6, 1))
        return throughput.cross_val_score(model, X, y, trial=trial, n_jobs=1).mean()

    study = study_of([1, 1e-6, 1])
    study.optimize(objective, 3)
    assert [trial.state for trial in study.trials] == [COMPLETE, PRUNED, COMPLETE]
    assert list(study.trials[1].intermediate_values) == [2]


@pytest.mark.filterwarnings("ignore:`gamma` has been deprecated:FutureWarning")
def test_tpe_learns_from_the_pruned_trials():
    """Only the first trial ends, so all else that the sampler knows comes from the others."""

    def objective(trial):
        alpha = trial.suggest_float("alpha", 300, 1e6, log=True)
        model = Ridge(alpha if trial.number else 1)
        return throughput.cross_val_score(model, X, y, cv=3, trial=trial, n_jobs=1).mean()

    sampler = optuna.samplers.TPESampler(seed=0, gamma=lambda trials: trials // 4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial({"alpha": 1e6})
    study.optimize(objective, 40)
    assert len(study.get_trials(states=[PRUNED])) > 25
    assert np.median([trial.params["alpha"] for trial in study.trials[20:]]) < 3000


def test_a_failed_fit_is_scikit_learns_error_and_not_a_pruned_trial():
    study = study_of()
    study.optimize(objective_with(), 4)
    with pytest.raises(ValueError, match="All the 5 fits failed"):
        throughput.cross_val_score(XGBRegressor(max_depth=-3), X, y, trial=study.ask())


def test_a_finished_trial_can_be_given_to_the_objective_again():
    study = study_of()
    study.optimize(objective_with(), 2)
    assert objective_with()(study.best_trial) == study.best_value


def test_what_cannot_be_raced_is_refused():
    with pytest.raises(InputError, match="must return the mean of the scores or its negative"):
        study_of().optimize(lambda trial: 1 - objective_with()(trial), 2)
    with pytest.raises(InputError, match="several objectives"):
        optuna.create_study(directions=["minimize"] * 2).optimize(objective_with(), 1)
    with pytest.raises(InputError, match="not a Study"):
        throughput.cross_val_score(Ridge(), X, y, trial=study_of())


@pytest.mark.parametrize(("error", "is_losing"), [(0.001, True), (0.05, False)])
def test_more_screens_stay_where_screens_have_misled(error, is_losing):
    others = [
        Standing(dict.fromkeys(range(5), 0.5 + step / 100), 0.5 + step / 100 + (-1) ** step * error)
        for step in range(10)
    ]
    others += [Standing({}, 0.3)] * 20
    assert losing.screen_is_losing(0.56, others[9], others) == is_losing


@pytest.mark.parametrize(("noise", "is_losing"), [(0.001, True), (0.05, False)])
def test_a_trial_that_is_behind_stays_where_folds_disagree(noise, is_losing):
    leader = Standing({0: 0.7, 1: 0.3, 2: 0.5, 3: 0.5, 4: 0.5})
    trial = Standing({0: 0.69 + noise, 1: 0.29 - noise})
    assert losing.folds_are_losing(trial, leader, [leader]) == is_losing
    assert losing.estimate(trial, leader) == pytest.approx(0.49)
