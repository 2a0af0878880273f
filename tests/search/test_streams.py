"""Several models at once on a GPU. xgboost trains on the CPUs, behind a stand-in for NVML."""

import _thread
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import model_selection
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.metrics import make_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import cards
from support.clusters import running_cluster
from support.running import eventually, function, linux_only
from xgboost import XGBClassifier, XGBRegressor

import throughput
from throughput import store
from throughput.records.run import Fitted

pytestmark = [
    linux_only,
    pytest.mark.filterwarnings("ignore:.*(GPU|CPU):UserWarning"),
    pytest.mark.skipif(not xgboost.build_info()["USE_CUDA"], reason="needs xgboost's CUDA build"),
]
X, y = make_classification(400, 8, flip_y=0.1, random_state=0)
FRAME = pd.DataFrame(X).add_prefix("x")
GRID = {"n_estimators": [5, 10], "max_depth": [2, 3, 4], "learning_rate": [0.1, 0.3]}
OPTIONS = {"cv": 4, "scoring": "roc_auc", "refit": False}


def on_card(**params):
    return XGBClassifier(**{"device": "cuda", "n_estimators": 10, "n_jobs": 1} | params)


def searched(model, grid, data=(X, y), fit_params=None, ours=None, **options):
    """Return our search, once its scores have been found to be scikit-learn's."""
    options = OPTIONS | options
    search = throughput.GridSearchCV(model, grid, **options, **ours or {})
    search.fit(*data, **fit_params or {})
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, original in UNWATCHED:
            patch.setattr(owner, name, original)
        theirs = model_selection.GridSearchCV(model, grid, **options).fit(*data, **fit_params or {})
    for key in (key for key in theirs.cv_results_ if key.startswith("split")):
        np.testing.assert_array_equal(search.cv_results_[key], theirs.cv_results_[key])
    return search


UNWATCHED = [
    (xgboost.Booster, "update", xgboost.Booster.update),
    (xgboost.QuantileDMatrix, "__init__", xgboost.QuantileDMatrix.__init__),
]


def streams_left():
    return [own for own in threading.enumerate() if own.name.startswith(("stream", "batch"))]


@pytest.fixture
def card(monkeypatch):
    cards.install(monkeypatch)
    yield cards.Watched(monkeypatch)
    assert not streams_left()


def test_eight_models_train_at_once_on_folds_that_are_binned_once(card):
    search = searched(on_card(), GRID)
    assert search.layout_.id == "1x1@1gpu,streams=8,pin=false"
    assert (len(card.threads), card.most_at_once > 4, card.unsafe) == (8, True, 0)
    assert len(card.binned) == 4
    assert card.binned[0] == 8  # Every CPU is idle at first.
    assert card.rounds == 6 * 4 * 10 + 4  # The longest of each kind, and a warm-up for each fold.
    assert card.matrices == 0


def test_each_kind_of_sampling_is_warmed_up_with_its_own_settings(card):
    searched(on_card(), {"subsample": [1, 0.5, 0.7], "colsample_bytree": [1, 0.5]})
    assert card.rounds == 6 * 4 * 10 + 4 * 4
    assert len(card.binned) == 4


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", "12"))))
def test_drawn_searches_have_scikit_learns_scores(monkeypatch, seed):
    draw = random.Random(seed)
    cards.install(monkeypatch, cores=draw.choice([2, 8]))
    target = draw.choice([y, y + (X[:, 0] > 1), X[:, 0] + y])
    is_regression = target.dtype.kind == "f"
    model = (XGBRegressor if is_regression else XGBClassifier)(
        device=draw.choice(["cuda", "cuda:0"]), enable_categorical=True, n_estimators=4, n_jobs=1
    )
    with_category = FRAME.assign(x1=pd.cut(X[:, 1], 5, labels=list("abcde")))
    data = draw.choice([X, FRAME, with_category, sparse.csr_matrix(X * (X > 0))])
    axes = {
        "n_estimators": [2, 3, 6],
        "subsample": [0.6, 1],
        "colsample_bynode": [0.5, 1],
        "max_bin": [8, 64],
        "max_depth": [2, -1],
        "device": ["cpu", "cuda"],
        "tree_method": ["hist", "approx"],
    }
    grid = dict(draw.sample(sorted(axes.items()), 3))
    weights = draw.choice([{}, {"sample_weight": np.arange(len(y)) % 3 + 1.0}])
    if data is not with_category and draw.random() < 0.5:
        model = make_pipeline(StandardScaler(with_mean=False), model)
        prefix = f"{model.steps[-1][0]}__"
        grid = {prefix + name: values for name, values in grid.items()}
        weights = {prefix + name: values for name, values in weights.items()}
    scoring = draw.choice([None, "r2" if is_regression else ["accuracy", "neg_log_loss"]])
    with pytest.warns():
        search = searched(
            model,
            grid,
            (data, target),
            weights,
            scoring=scoring,
            cv=draw.choice([2, 3]),
            return_train_score=draw.random() < 0.5,
        )
    assert search.layout_.streams > 1


def test_a_failing_candidate_fails_alone_or_raises_its_own_error(card):
    grid = {"max_depth": [2, -1, 3]}
    with pytest.warns(UserWarning, match="non-finite"), pytest.warns(match="4 fits failed"):
        search = searched(on_card(), grid)
    assert list(np.isnan(search.cv_results_["mean_test_score"])) == [False, True, False]
    with pytest.raises(xgboost.core.XGBoostError, match="max_depth"):
        throughput.GridSearchCV(on_card(), grid, **OPTIONS, error_score="raise").fit(X, y)


@pytest.mark.parametrize("room", [1, 3])
@pytest.mark.parametrize("shares_work", [True, False])
def test_streams_end_when_the_memory_runs_out_and_no_candidate_is_lost(card, room, shares_work):
    card.room = room
    model = on_card() if shares_work else CalibratedClassifierCV(on_card(), cv=2)
    grid = GRID if shares_work else {"estimator__max_depth": [2, 3, 4]}
    search = searched(model, grid)
    assert card.refusals > 0
    assert search.layout_.streams <= room


def test_a_lack_of_memory_in_a_scorer_costs_no_score(card, monkeypatch):
    predict = xgboost.Booster.inplace_predict
    refusals = iter([True, True])

    def predict_unless_full(*arguments, **options):
        if next(refusals, False):
            raise xgboost.core.XGBoostError(cards.OUT_OF_MEMORY)
        return predict(*arguments, **options)

    monkeypatch.setattr(xgboost.Booster, "inplace_predict", predict_unless_full)
    search = searched(on_card(booster="dart"), {"max_depth": [2, 3]})
    assert search.layout_.streams == 6


def test_a_candidate_that_never_fits_fails_and_the_streams_come_back(card):
    card.boosters_taken = lambda params: 1000 if params.get("max_depth") == 20 else 1
    search = throughput.GridSearchCV(on_card(), {"max_depth": [20, 2, 3]}, **OPTIONS)
    with pytest.warns(UserWarning, match="non-finite"), pytest.warns(match="Memory allocation"):
        search.fit(X, y)
    assert list(np.isnan(search.cv_results_["mean_test_score"])) == [True, False, False]
    assert search.layout_.streams == 8


def test_matrices_are_kept_only_within_the_free_memory(monkeypatch):
    cards.install(monkeypatch, total_bytes=10**9 + 4 * X.nbytes)
    card = cards.Watched(monkeypatch)
    search = searched(on_card(), {"max_bin": [8, 16, 32], "max_depth": [2, 3]})
    assert search.layout_.streams == 2
    # Half of the memory holds three matrices, and each stream may have another in use.
    assert card.most_matrices <= 6 < len(card.binned)


@pytest.mark.parametrize("booster", ["gbtree", "dart"], ids=["shared", "plain"])
def test_ctrl_c_stops_every_stream(card, booster):
    def interrupt():
        eventually(lambda: card.most_at_once > 1)
        _thread.interrupt_main()

    model = on_card(n_estimators=100_000, booster=booster)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        throughput.GridSearchCV(model, {"max_depth": [2, 3]}, **OPTIONS).fit(X, y)
    rounds = card.rounds
    time.sleep(0.05)
    assert card.rounds == rounds < 100_000


class OneAtATime(TransformerMixin, BaseEstimator):
    inside = 0

    def fit(self, X, y=None):
        OneAtATime.inside += 1
        time.sleep(0.01)
        assert OneAtATime.inside == 1
        OneAtATime.inside -= 1
        self.fitted_ = True
        return self

    def transform(self, X):
        return X


def test_the_users_own_step_takes_turns_while_the_card_trains_on(card):
    grid = {f"xgbclassifier__{name}": values for name, values in GRID.items()}
    searched(make_pipeline(OneAtATime(), on_card()), grid, error_score="raise")
    assert card.most_at_once > 1


def noisy_auc(truth, predicted):
    return roc_auc_score(truth, predicted) + np.random.random()


def test_a_seeded_program_repeats_on_streams(card):
    def scores():
        np.random.seed(0)
        options = OPTIONS | {"scoring": make_scorer(noisy_auc)}
        search = throughput.GridSearchCV(on_card(), GRID, **options).fit(X, y)
        assert search.layout_.streams == 8
        return list(search.cv_results_["mean_test_score"])

    assert scores() == scores()


@pytest.mark.parametrize("saving", [{"prune": True}, {"early_stopping_rounds": 3}])
def test_savings_on_streams_give_what_they_give_on_one(card, saving):
    def search(n_jobs):
        grid = {"learning_rate": [0.001, 0.1, 0.3], "max_depth": [1, 3]}
        options = OPTIONS | saving | {"refit": True, "n_jobs": n_jobs}
        return throughput.GridSearchCV(on_card(n_estimators=20), grid, **options).fit(X, y)

    several, one = search(None), search(1)
    assert (several.layout_.streams, one.layout_.streams) == (8, 1)
    assert (several.best_params_, several.best_score_) == (one.best_params_, one.best_score_)


def test_each_groups_model_is_the_loops_even_if_the_memory_runs_out(card):
    card.room = 3
    shop = np.arange(len(X)) % 10
    table = FRAME.assign(shop=shop)
    predicted = throughput.PerGroup(on_card(subsample=0.7), by="shop").fit(table, y).predict(table)
    assert (card.most_at_once, card.refusals > 0) == (3, True)
    for own in (shop == number for number in range(10)):
        expected = on_card(subsample=0.7).fit(FRAME[own], y[own]).predict(FRAME[own])
        assert list(predicted[own]) == list(expected)


def test_only_xgboost_gets_streams(card):
    search = throughput.GridSearchCV(LGBMClassifier(device="cuda"), {}, layout="1x1@1gpu,streams=2")
    with pytest.raises(throughput.InputError, match="only xgboost is known"):
        search.fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [None, "2x1@1gpu,streams=2"])
def test_each_card_has_one_process_with_streams(monkeypatch, layout):
    cards.install(monkeypatch, cards=2)
    grid = GRID | {"max_depth": [2, -1, 3]}
    with pytest.warns():
        search = searched(on_card(), grid, ours={"layout": layout})
    assert search.layout_.id == (layout or "2x1@2gpu,streams=4,pin=false")


@pytest.mark.slow
def test_a_studys_trials_run_on_streams_unless_they_would_share_a_seeded_generator(monkeypatch):
    optuna = pytest.importorskip("optuna")
    uuid, _ = cards.install(monkeypatch, cards=2).uuids
    layout = "1x1@1gpu,streams=3"

    def objective(trial):
        value = trial.suggest_float("x", 0, 1)
        time.sleep(0.2)
        place = os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), threading.get_ident()
        trial.set_user_attr("place", place)
        return value

    study = optuna.create_study()
    throughput.optimize(study, objective, n_trials=9, layout=layout)
    assert [trial.value for trial in study.trials] == [trial.params["x"] for trial in study.trials]
    seen, pids, threads = map(set, zip(*(t.user_attrs["place"] for t in study.trials), strict=True))
    assert (seen, len(pids), len(threads)) == ({uuid}, 1, 3)

    np.random.seed(0)
    with pytest.raises(throughput.InputError, match="NumPy's seeded generator"):
        throughput.optimize(study, lambda trial: np.random.random(), n_trials=3, layout=layout)


def sweep_document(folder, **params):
    FRAME.assign(label=y).to_csv(folder / "train.csv", index=False)
    return {
        "data": {"path": str(folder / "train.csv"), "target": "label"},
        "workload": {"kind": "xgboost", "params": params},
        "sweep": {"params": {"max_depth": [2, 3, 4], "rounds": [3, 6]}, "scoring": "roc_auc"},
    }


@pytest.mark.slow
def test_a_sweep_that_names_the_gpu_gets_streams_and_the_scores_of_any_layout(
    tmp_path, monkeypatch
):
    cards.install(monkeypatch, cores=4)
    options = {"dashboard": "off"}
    on_cpu = throughput.sweep(sweep_document(tmp_path), out=tmp_path / "cpu", **options)
    on_gpu = throughput.sweep(
        sweep_document(tmp_path, device="cuda"), out=tmp_path / "a", **options
    )
    assert on_gpu._summary.layout == "1x1@1gpu,streams=4,pin=false"
    scores = [[own.score for own in sweep._summary.candidates] for sweep in (on_cpu, on_gpu)]
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_a_late_model_costs_the_other_streams_no_result(tmp_path, monkeypatch):
    cards.install(monkeypatch)
    document = {
        "workload": function("hang_at_three"),
        "sweep": {"models": 12},
        "measure": {"timeout": 1},
    }
    layout = "1x1@1gpu,streams=3"
    sweep = throughput.sweep(document, layout=layout, out=tmp_path / "run", dashboard="off")
    _, records = store.read_any_run(sweep.path)
    fits = [record for record in records if isinstance(record, Fitted)]
    assert (len(fits), [fit.candidate for fit in fits if fit.error]) == (12, [3])


def test_a_sweep_that_names_a_missing_gpu_or_gives_a_program_streams_is_refused(
    tmp_path, monkeypatch
):
    driver = cards.install(monkeypatch)
    program = {"workload": {"kind": "command", "argv": ["true"]}, "sweep": {"models": 2}}
    with pytest.raises(throughput.InputError, match="can't run on a thread"):
        throughput.sweep(program, layout="1x1@1gpu,streams=2", out=tmp_path / "a", dashboard="off")
    driver.cards.clear()
    with pytest.raises(throughput.InputError, match="needs more GPUs than the 0 here"):
        throughput.sweep(
            sweep_document(tmp_path, device="cuda"), out=tmp_path / "b", dashboard="off"
        )


@pytest.mark.slow
def test_a_dask_workers_threads_are_its_streams(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.path.append({str(Path(cards.__file__).parent)!r})\n"
        "import fake_nvml, pytest; fake_nvml.install(pytest.MonkeyPatch())"
    )
    worker = {"threads": 2, "env": {"PYTHONPATH": str(tmp_path)}}
    with running_cluster(tmp_path, a=worker) as cluster, cluster.undisturbed():
        search = searched(on_card(), GRID, ours={"scheduler": cluster.client})
    assert search.layout_.id == "1x1@1gpu,streams=2"
