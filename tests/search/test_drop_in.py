"""Errors, warnings, seeds and the device reach a search's fits and come back, on every route."""

import os
import re
import subprocess
import sys
import threading
import warnings

import joblib
import numpy as np
import psutil
import pytest
import sklearn
from lightgbm import LGBMClassifier
from sklearn import model_selection
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import fake_nvml
from support.running import two_cpus
from xgboost import XGBClassifier, config_context, get_config

import throughput
from throughput.search.callers.verbose import VerboseProgress

X, y = make_classification(240, 8, n_informative=5, n_classes=3, random_state=0)
ROUNDS = {"n_estimators": [2, 5]}


@pytest.fixture(params=[None, "2x1"], ids=["as it chooses", "workers"])
def layout(request):
    return request.param


def constant(**params):
    """Return an estimator whose class, like a script's, has to travel by value."""

    class Constant(ClassifierMixin, BaseEstimator):
        def __init__(self, device=None):
            self.device = device

        def fit(self, X, y, metric=None):
            self.classes_, self.drawn_ = np.unique(y), np.random.random()
            return self

        def predict(self, X):
            return np.zeros(len(X), int)

    return Constant(**params)


def seen_in_fits(model, probe, **options):
    search = throughput.GridSearchCV(model, {}, cv=2, scoring=probe, refit=False, **options)
    results = search.fit(X, y).cv_results_
    return [results[f"split{fold}_test_score"][0] for fold in range(2)]


def warned(search, **fit_params):
    with warnings.catch_warnings(record=True, action="always") as caught:
        search.fit(X, y, **fit_params)
    return caught


def test_an_estimator_for_the_gpu_sees_the_cards_and_is_never_moved_to_cpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")

    def card(*_):
        return float(os.environ["CUDA_VISIBLE_DEVICES"] or -1)

    assert seen_in_fits(constant(device="cuda"), card) == [7, 7]
    with pytest.raises(throughput.InputError, match="2x1 contradicts the estimator's own device"):
        throughput.GridSearchCV(XGBClassifier(device="cuda"), ROUNDS, layout="2x1").fit(X, y)


@pytest.mark.slow
@two_cpus
def test_a_gpu_estimator_has_a_worker_for_each_card(monkeypatch):
    uuids = fake_nvml.install(monkeypatch, cards=2).uuids

    def card(*_):
        return uuids.index(os.environ["CUDA_VISIBLE_DEVICES"])

    search = throughput.GridSearchCV(constant(device="cuda"), {}, cv=2, scoring=card).fit(X, y)
    assert (search.layout_.workers, search.layout_.gpus) == (2, 2)
    assert search.best_score_ in (0, 0.5, 1)


@pytest.mark.parametrize(("cards", "device"), [(1, "cuda"), (2, "cuda:1")])
def test_one_card_trains_one_model_at_a_time_whatever_n_jobs_says(monkeypatch, cards, device):
    fake_nvml.install(monkeypatch, cards)
    pids = seen_in_fits(constant(device=device), lambda *_: os.getpid(), n_jobs=2)
    assert pids == [os.getpid()] * 2


@two_cpus
def test_a_forest_refitted_on_idle_cpus_leaves_the_warning_filters_alone(monkeypatch):
    fit = RandomForestClassifier.fit

    def fit_as_crossing_threads_do(forest, X, *arguments):
        if len(X) == len(y):
            warnings.resetwarnings()
            warnings.warn("`sklearn.utils.parallel.delayed` should be used with ...", stacklevel=1)
            warnings.warn("the refit's own", stacklevel=1)
        return fit(forest, X, *arguments)

    monkeypatch.setattr(RandomForestClassifier, "fit", fit_as_crossing_threads_do)
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        throughput.GridSearchCV(RandomForestClassifier(), ROUNDS, cv=2, layout="2x1").fit(X, y)
        assert warnings.filters == before
    assert [str(warning.message) for warning in caught] == ["the refit's own"]


def test_the_global_seed_makes_an_unseeded_search_repeat(layout):
    def scores(seed):
        np.random.seed(seed)
        search = throughput.GridSearchCV(
            RandomForestClassifier(3), {"max_depth": [3, 4]}, layout=layout
        )
        return search.fit(X, y).cv_results_["mean_test_score"].tolist(), search.predict(X).tolist()

    assert scores(0) == scores(0) != scores(1)


def test_code_that_draws_for_itself_repeats_after_a_seed_and_not_without():
    def draws():
        return seen_in_fits(constant(), lambda model, *_: model.drawn_)

    np.random.seed(0)
    first, second = draws(), draws()
    np.random.seed(0)
    assert (draws(), len({*first, *second})) == (first, 4)


@two_cpus
def test_with_nothing_to_share_the_fits_are_on_every_cpu_unless_the_user_says_otherwise():
    def process(*_):
        return os.getpid()

    assert os.getpid() not in seen_in_fits(constant(), process, n_jobs=-1)
    assert seen_in_fits(constant(), process, n_jobs=1) == [os.getpid()] * 2
    with joblib.parallel_config("threading"):
        assert seen_in_fits(constant(), process) == [os.getpid()] * 2
    unpicklable = threading.Lock()
    assert seen_in_fits(constant(), lambda *_: unpicklable and os.getpid()) == [os.getpid()] * 2


def test_a_scorers_error_is_named(layout):
    options = {"cv": 2, "scoring": "f1", "error_score": 0, "layout": layout}
    caught = warned(throughput.GridSearchCV(XGBClassifier(), ROUNDS, **options))
    assert sum("Target is multiclass" in str(warning.message) for warning in caught) == 4


def test_a_fits_warnings_are_shown_or_raised_as_the_filters_say(layout):
    options = {"cv": 3, "refit": False, "layout": layout}
    search = throughput.GridSearchCV(LogisticRegression(), {"max_iter": [1, 2]}, **options)
    assert [warning.category for warning in warned(search)] == [ConvergenceWarning] * 6
    with (
        warnings.catch_warnings(action="error", category=ConvergenceWarning),
        pytest.raises(ConvergenceWarning),
    ):
        search.set_params(error_score="raise").fit(X, y)


def test_xgboosts_own_warnings_come_back(layout, capfd):
    search = throughput.GridSearchCV(XGBClassifier(scale_pos_weight=2), ROUNDS, layout=layout)
    caught = warned(search.set_params(refit=False, cv=2))
    assert any("scale_pos_weight" in str(warning.message) for warning in caught)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{}, {"early_stopping_rounds": 2}])
def test_a_quiet_model_does_not_silence_xgboost_afterwards(options):
    model = XGBClassifier(verbosity=0)
    with config_context(verbosity=1):
        throughput.GridSearchCV(model, ROUNDS, cv=2, n_jobs=1, **options).fit(X, y)
        assert get_config()["verbosity"] == 1


def test_weights_of_the_wrong_length_are_an_error():
    search = throughput.GridSearchCV(XGBClassifier(), ROUNDS, cv=3, refit=False)
    with pytest.raises(ValueError, match="All the 6 fits failed"):
        search.fit(X, y, sample_weight=np.ones(300))


def test_a_scorer_that_takes_no_weights_is_warned_of_as_in_scikit_learn():
    scorer = make_scorer(lambda truth, guess: (truth == guess).mean())
    ours, theirs = (
        warned(
            home.GridSearchCV(XGBClassifier(), ROUNDS, cv=2, scoring=scorer), sample_weight=y + 1
        )
        for home in (throughput, model_selection)
    )
    assert [str(warning.message) for warning in ours] == [
        str(warning.message) for warning in theirs
    ]


def test_routed_groups_and_a_scripts_own_function_reach_the_fits(layout):
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(lambda a, b, groups=None: len(groups)).set_score_request(groups=True)
        model, folds = constant().set_fit_request(metric=True), model_selection.GroupKFold(2)
        search = throughput.GridSearchCV(model, {}, cv=folds, scoring=scorer, layout=layout)
        search.fit(X, y, groups=np.arange(240) % 4, metric=lambda a, b: 0)
    assert search.best_score_ == 120


@pytest.mark.parametrize("given", [None, "1x2"])
def test_spare_threads_start_no_processes(given):
    columns = make_column_transformer((StandardScaler(), [0]), (StandardScaler(), [1]))
    model, caller = make_pipeline(columns, constant()), os.getpid()

    def children(*_):
        return 0 if os.getpid() == caller else len(psutil.Process().children())

    assert seen_in_fits(model, children, layout=given) == [0, 0]


@two_cpus
@pytest.mark.parametrize("options", [{"n_jobs": 2}, {"layout": "2x1,pin=false"}], ids=str)
def test_lightgbm_is_held_to_one_thread(options):
    model = LGBMClassifier(n_estimators=2, verbose=-1)
    assert seen_in_fits(
        model, lambda model, *_: model.booster_.params["num_threads"], **options
    ) == [1, 1]


def test_a_fit_that_kills_its_worker_gets_the_error_score():
    def crash(model, *_):
        return os._exit(1) if model.device else {"a": 1, "b": 2}

    options = {"cv": [(np.arange(99), np.arange(99, 240))], "scoring": crash, "refit": False}
    search = throughput.GridSearchCV(constant(), {"device": [None, "x"]}, layout="1x1", **options)
    assert "exited with status 1" in str(warned(search.set_params(error_score=-1))[0].message)
    assert search.cv_results_["mean_test_b"].tolist() == [2, -1]


def test_an_error_comes_back_with_its_cause_and_its_traceback(layout):
    def fail(*_):
        try:
            return {}["key"]
        except KeyError as error:
            raise ArithmeticError("no score") from error

    with pytest.raises(ArithmeticError, match="no score") as raised:
        seen_in_fits(constant(), fail, error_score="raise", layout=layout)
    assert (repr(raised.value.__cause__), raised.traceback[-1].name) == ("KeyError('key')", "fail")


def test_what_a_fit_prints_reaches_the_same_stream(layout, capsys):
    def chatter(*_):
        return print("out") or print("err", file=sys.stderr) or 0

    seen_in_fits(constant(), chatter, layout=layout)
    assert capsys.readouterr() == ("out\n" * 2, "err\n" * 2)


def test_a_subclass_may_ask_for_fits_several_times(layout):
    def best(home, **options):
        class Doubling(home.GridSearchCV):
            def _run_search(self, evaluate):
                first = evaluate([{"n_estimators": 2}, {"n_estimators": 3}])
                leader = first["params"][first["rank_test_score"].argmin()]["n_estimators"]
                evaluate([{"n_estimators": leader * 2}, {"n_estimators": leader * 4}])

        return Doubling(RandomForestClassifier(random_state=0), {}, cv=2, **options).fit(X, y)

    ours, theirs = best(throughput, layout=layout), best(model_selection)
    assert list(ours.cv_results_["mean_test_score"]) == list(theirs.cv_results_["mean_test_score"])
    assert (ours.sharing_.fits, ours.sharing_.trained) == (8, 4)


def test_inside_another_parallel_loop_a_search_starts_no_workers():
    def layout_of(search, *_):
        return search.layout_.workers

    search = throughput.GridSearchCV(XGBClassifier(n_jobs=1), ROUNDS, cv=2)
    with joblib.parallel_config("threading"):
        seen = model_selection.cross_val_score(search, X, y, cv=2, scoring=layout_of, n_jobs=2)
    assert seen.tolist() == [1, 1]


def test_two_unseeded_models_in_a_vote_are_not_twins():
    vote = VotingClassifier([(name, RandomForestClassifier(2)) for name in "ab"])

    def are_twins(model, *_):
        return np.array_equal(*(forest.predict_proba(X) for forest in model.estimators_))

    assert seen_in_fits(vote, are_twins) == [0, 0]


@pytest.mark.parametrize("verbose", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "2x1"}, {"n_jobs": 1, "scoring": lambda *_: 0.5}],
    ids=["as it chooses", "workers", "joblib"],
)
def test_verbose_shows_a_bar_and_then_scikit_learns_line_for_each_fit(verbose, options, capsys):
    def shown(home, **own):
        search = home.GridSearchCV(
            RandomForestClassifier(random_state=0), ROUNDS, cv=2, verbose=verbose, **own
        )
        best = search.fit(X, y).best_score_
        output, errors = capsys.readouterr()
        return sorted(re.sub(r"time=.*", "", output).splitlines()), errors.split("\r")[-1], best

    lines, bar, best = shown(throughput, **options)
    assert lines == shown(model_selection, scoring=options.get("scoring"))[0]
    assert bar.strip().endswith(f"| 4/4 fits, best {best:.4g}")


def test_the_bar_has_the_time_left_and_says_how_many_folds_its_best_is_of(capsys):
    progress = VerboseProgress(1, [{}, {}], folds=3, metric="b")
    progress.add(0, 0, {"test_scores": {"a": 1, "b": 0.25}, "fit_error": None}, with_line=True)
    progress.seconds_left = 90
    progress.close()
    assert "1/6 fits, 90 s left, best 0.25 on 1 of 3 folds" in capsys.readouterr().err


@pytest.mark.slow
def test_mlflow_records_a_child_run_for_each_candidate(tmp_path):
    code = (
        "import mlflow, throughput\nfrom sklearn import datasets, ensemble\n"
        "mlflow.sklearn.autolog(log_models=False, log_datasets=False)\n"
        "model, grid = ensemble.RandomForestRegressor(), {'n_estimators': [1, 2, 3]}\n"
        "throughput.GridSearchCV(model, grid, cv=2).fit(*datasets.load_diabetes(return_X_y=True))\n"
        "runs = mlflow.search_runs(output_format='list')\n"
        "print(sorted(run.data.params.get('n_estimators', 'parent') for run in runs))"
    )
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "runs").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    env = os.environ | local | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output == "['1', '2', '3', 'parent']\n"
