"""A sweep trains on the user's own columns and labels, and scores as scikit-learn would."""

import json
import subprocess
import sys

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.sweeping import sklearn, swept, without_workers, xgboost
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

import throughput
from throughput import InputError
from throughput.data.columns import Values
from throughput.machine.resources import this_machine
from throughput.records.experiment import DataSpec, Split, SweepSection
from throughput.search.callers.sweeps.evaluation import make_splits

RANDOM = np.random.default_rng(0)
x = RANDOM.normal(size=600)
SHUFFLED = KFold(3, shuffle=True, random_state=0)
STRATIFIED = StratifiedKFold(3, shuffle=True, random_state=0)
RIDGE, ALPHA = sklearn("linear_model.Ridge"), {"alpha": [1]}
TREE = sklearn("tree.DecisionTreeClassifier")


def table(y, **columns):
    return pd.DataFrame({"x": x, **columns, "y": y})


def best(sweep):
    return sweep.table.score[0]


def random_table(seed):
    """Return columns of every type, with gaps, and a signal that depends on them all."""
    random = np.random.default_rng(seed)
    rows = int(random.integers(150, 260))
    levels = np.array([f"shop {n}" for n in range(random.choice([3, 30]))], object)
    frame = pd.DataFrame(
        {
            "price": random.normal(size=rows).round(3) * random.integers(0, 2, rows),
            "shop": levels[random.zipf(1.5, rows) % len(levels)],
            "account": 4_000_000_000 + random.integers(0, 60, rows),
            "day": pd.Timestamp("2024-03-01")
            + pd.to_timedelta(random.integers(0, 900, rows), "min"),
            "sale": random.choice(["no", "yes"], rows),
        }
    )
    signal = frame.price + (frame.shop == "shop 1") + (frame.sale == "yes")
    signal += (frame.account % 100 > 30) + (frame.day.dt.hour > 7) + random.normal(size=rows) / 2
    for name in ("price", "shop", "day"):
        frame.loc[random.random(rows) < 0.1, name] = None
    return frame.astype({"day": "str"}), signal.to_numpy(), random.integers(1, 9, rows) / 4


def by_hand(model, fills, shifts):
    """The Pipeline that a careful user would write for `random_table`."""

    def as_numbers(frame):
        days = (pd.to_datetime(frame.day) - pd.Timestamp(0)) / pd.Timedelta(days=1)
        return frame.assign(day=days, sale=(frame.sale == "yes") * 1.0)

    class FromLeast(SimpleImputer):
        def fit(self, X, y=None):
            self.least_ = np.nanmin(X) if shifts else 0
            return super().fit(X - self.least_)

        def transform(self, X):
            return super().transform(X - self.least_) if fills else np.asarray(X - self.least_)

    class KnownLevels(OneHotEncoder):
        def fit(self, X, y=None):
            return super().fit(X.dropna())

    number = SimpleImputer() if fills else "passthrough"
    columns = [
        ("price", number, ["price"]),
        ("shop", KnownLevels(handle_unknown="ignore", sparse_output=False), ["shop"]),
        ("account", FromLeast(), ["account"]),
        ("day", FromLeast(), ["day"]),
        ("sale", number, ["sale"]),
    ]
    return make_pipeline(FunctionTransformer(as_numbers), ColumnTransformer(columns), model)


# The workload, its estimator, the labels or None for a quantity, the scoring, fills and shifts.
FAMILIES = [
    (xgboost(8), XGBClassifier(n_estimators=8), ["N", "Y"], "roc_auc", False, True),
    (xgboost(8), XGBClassifier(n_estimators=8), [3, 7, 40], "neg_log_loss", False, True),
    (xgboost(8), XGBRegressor(n_estimators=8), None, "r2", False, True),
    (
        sklearn("ensemble.HistGradientBoostingClassifier", max_iter=5),
        HistGradientBoostingClassifier(max_iter=5),
        ["ham", "spam", "toast"],
        "f1_macro",
        False,
        False,
    ),
    (
        sklearn("linear_model.Ridge", solver="svd"),
        Ridge(solver="svd"),
        None,
        "neg_mean_absolute_error",
        True,
        False,
    ),
]
PREDICT_ALL = """
import joblib, pandas, pathlib, sys, throughput, warnings
warnings.simplefilter("ignore")
answers = {}
for folder in pathlib.Path(sys.argv[1]).glob("case-*"):
    rows, sweep = pandas.read_csv(folder / "new.csv"), throughput.load(folder / "run-0")
    pipeline = joblib.load(folder / "run-0/model.joblib")
    chances = sweep.predict_proba(rows) if hasattr(pipeline, "predict_proba") else None
    answers[folder.name] = sweep.predict(rows), pipeline.predict(rows), chances
joblib.dump(answers, sys.argv[2])
"""


@pytest.mark.slow
@threadpool_limits.wrap(1)  # Spinning threads would crawl beside the other tests.
def test_scores_and_saved_predictions_equal_those_of_a_pipeline_written_by_hand(tmp_path):
    expected = {}
    for seed in range(20):
        workload, model, labels, scoring, fills, shifts = FAMILIES[seed % len(FAMILIES)]
        frame, signal, weights = random_table(seed)
        y = signal
        if labels:
            y = np.digitize(signal, np.quantile(signal, np.arange(1, len(labels)) / len(labels)))
        weights = weights if seed % 2 else None
        (folder := tmp_path / f"case-{seed}").mkdir()
        saved = frame.assign(y=np.array(labels)[y] if labels else y)
        data = {"weight": "exposure"} if seed % 2 else {}
        name, value = ("alpha", 2.0) if fills else ("max_depth", 3)
        sweep = swept(
            folder,
            saved.assign(exposure=weights) if data else saved,
            workload,
            {name: [value]},
            data,
            scoring=scoring,
        )

        pipeline = by_hand(model.set_params(**{name: value}), fills, shifts)
        key, scores = f"{pipeline.steps[-1][0]}__sample_weight", []
        for train, test in (STRATIFIED if labels else SHUFFLED).split(frame, y):
            pipeline.fit(frame.iloc[train], y[train], **({key: weights[train]} if data else {}))
            weighted = {"sample_weight": weights[test]} if data else {}
            scores.append(get_scorer(scoring)(pipeline, frame.iloc[test], y[test], **weighted))
        assert best(sweep) == pytest.approx(np.mean(scores), abs=1e-6), seed

        new = random_table(100 + seed)[0]
        new[new.columns[::-1]].assign(extra=1).to_csv(folder / "new.csv", index=False)
        pipeline.fit(frame, y, **({key: weights} if data else {}))
        chances = pipeline.predict_proba(new) if labels else None
        guesses = pipeline.predict(new)
        expected[folder.name] = np.array(labels)[guesses] if labels else guesses, chances

    subprocess.run([sys.executable, "-c", PREDICT_ALL, tmp_path, tmp_path / "all"], check=True)
    answers = joblib.load(tmp_path / "all")
    for name, (guesses, chances) in expected.items():
        for found in answers[name][:2]:
            same = list(guesses) if chances is not None else pytest.approx(guesses, abs=1e-5)
            assert list(found) == same, name
        if chances is not None:
            assert answers[name][2] == pytest.approx(chances, abs=1e-6), name


def test_a_regressor_learns_the_values_of_a_target_that_has_few(tmp_path):
    y = np.array([100, 250, 500, 1000])[np.digitize(x, [-1, 0, 1])]
    forest = sklearn("ensemble.RandomForestRegressor")
    options = {"data": {"task": "multiclass"}, "scoring": "neg_mean_absolute_error"}
    sweep = swept(tmp_path, table(y), forest, {"n_estimators": [10]}, **options)
    model = RandomForestRegressor(10, random_state=0)
    scores = cross_val_score(model, x[:, None], y, cv=SHUFFLED, scoring=options["scoring"])
    assert best(sweep) == pytest.approx(scores.mean())
    assert sweep.predict(pd.DataFrame({"x": [-2, -0.5, 0.5, 2]})).tolist() == [100, 250, 500, 1000]


@pytest.mark.parametrize(
    ("params", "scoring", "objective"),
    [
        ({"objective": "count:poisson"}, None, "count:poisson"),
        ({}, "neg_mean_absolute_error", "reg:squarederror"),
        ({}, None, "multi:softprob"),
    ],
)
def test_the_objective_or_the_scorer_decides_the_task(tmp_path, params, scoring, objective):
    counts = np.digitize(x, np.linspace(-1.5, 1.5, 7))
    section = {"scoring": scoring} if scoring else {}
    sweep = swept(tmp_path, table(counts), xgboost(30, **params), {"eta": [0.5]}, **section)
    saved = json.loads((sweep.path / "best_model.json").read_text())
    assert saved["learner"]["objective"]["name"] == objective
    assert sweep.predict(pd.DataFrame({"x": [2.0]})) == pytest.approx([7], abs=0.2)


def test_f1_is_about_the_label_1_as_in_scikit_learn(tmp_path):
    y = np.where(x + RANDOM.normal(size=600) > 1.8, 1, 2)
    sweep = swept(tmp_path, table(y), TREE, {"max_depth": [1, 12]}, scoring="f1")
    for depth, score in zip(sweep.table.param_max_depth, sweep.table.score, strict=True):
        tree = DecisionTreeClassifier(max_depth=depth, random_state=0)
        scores = cross_val_score(tree, x[:, None], y, cv=STRATIFIED, scoring="f1")
        assert score == pytest.approx(scores.mean())
        assert score < 0.6


@pytest.mark.parametrize("workload", [TREE, xgboost(3)], ids=["sklearn", "xgboost"])
def test_the_positive_class_is_asked_for_when_the_labels_do_not_settle_it(tmp_path, workload):
    is_fraud = x + RANDOM.normal(size=600) > 1.5
    arguments = (tmp_path, table(np.where(is_fraud, "fraud", "ok")), workload, {"max_depth": [2]})
    with pytest.raises(InputError, match='positive = "fraud" or positive = "ok"'):
        swept(*arguments, scoring="f1")
    with pytest.raises(InputError, match='"frod" is not a class'):
        swept(*arguments, {"positive": "frod"}, scoring="f1")
    model = (
        DecisionTreeClassifier(max_depth=2)
        if workload is TREE
        else XGBClassifier(n_estimators=3, max_depth=2)
    )
    for label, number in (("fraud", 0), ("ok", 1)):
        scorer = make_scorer(f1_score, pos_label=number)
        scores = cross_val_score(model, x[:, None], 1 - is_fraud, cv=STRATIFIED, scoring=scorer)
        sweep = swept(*arguments, {"positive": label}, scoring="f1")
        assert best(sweep) == pytest.approx(scores.mean())


@pytest.mark.parametrize(
    "labels", [["N", "Y"], [False, True], ["007", "012"], [-1, 1], ["DE", "NA"], [2.5, 10.5]]
)
def test_a_model_answers_in_the_users_own_labels(tmp_path, labels):
    sweep = swept(tmp_path, table(np.array(labels)[(x > 0) * 1]), xgboost(), {"eta": [0.5]})
    assert sweep.predict(pd.DataFrame({"x": [-1, 1]})).tolist() == labels
    assert json.loads((sweep.path / "encoding.json").read_text())["classes"] == labels


def test_folds_are_shuffled_unless_the_files_order_is_asked_for(tmp_path):
    frame = table(x + RANDOM.normal(size=600) / 6).sort_values("y")
    tree, depth = sklearn("tree.DecisionTreeRegressor"), {"max_depth": [5]}
    assert best(swept(tmp_path, frame, tree, depth)) > 0.95
    assert best(swept(tmp_path, frame, tree, depth, split="file-order")) < 0


def test_means_that_fill_gaps_are_of_the_training_rows_alone(tmp_path):
    drifting = np.linspace(0, 10, 600) + x
    frame = pd.DataFrame({"x": np.where(RANDOM.random(600) < 0.4, np.nan, drifting), "y": drifting})
    model = make_pipeline(SimpleImputer(), Ridge())
    expected = cross_val_score(model, frame[["x"]], frame.y, cv=3).mean()
    assert best(swept(tmp_path, frame, RIDGE, ALPHA, split="file-order")) == pytest.approx(expected)


def test_groups_and_time_give_scikit_learns_folds(tmp_path):
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.permutation(600), "h")
    frame = table(x + RANDOM.normal(size=600), customer=RANDOM.integers(0, 40, 600), day=day)
    data = {"drop": ["customer", "day"]}
    sweep = swept(tmp_path, frame, RIDGE, ALPHA, data, split={"groups": "customer"})
    scores = cross_val_score(
        Ridge(), frame[["x"]], frame.y, groups=frame.customer, cv=GroupKFold(3)
    )
    assert best(sweep) == pytest.approx(scores.mean())

    split = {"time": "day", "gap": "1d", "test": "2d", "window": "10d"}
    sweep, frame = swept(tmp_path, frame, RIDGE, ALPHA, data, split=split), frame.sort_values("day")
    folds = TimeSeriesSplit(3, gap=24, test_size=48, max_train_size=240)
    scores = cross_val_score(Ridge(), frame[["x"]], frame.y, cv=folds)
    assert best(sweep) == pytest.approx(scores.mean())


def test_rows_of_one_moment_are_never_on_both_sides():
    times = Values("week", "number", RANDOM.integers(0, 9, 100).astype(float))
    section = SweepSection(split=Split(time="week"))
    splits = make_splits(section, np.zeros(100), False, times)
    edges = [(times.array[train].max(), times.array[test].min()) for train, test in splits]
    assert edges == [(2, 3), (4, 5), (6, 7)]


def test_an_index_or_an_id_never_becomes_a_feature_in_silence(tmp_path):
    frame = table(np.arange(600) // 300)
    assert best(swept(tmp_path, frame, TREE, {"max_depth": [3]}, index=True)) < 0.6
    frame["row"] = frame.index
    with pytest.raises(InputError, match=r'"row".*drop = \["row"\].*keep = \["row"\]'):
        swept(tmp_path, frame, TREE, {"max_depth": [3]})
    assert best(swept(tmp_path, frame, TREE, {"max_depth": [3]}, {"keep": ["row"]})) > 0.99


@pytest.mark.parametrize("workload", [TREE, xgboost(40, max_bin=2000, min_child_weight=0)])
@pytest.mark.parametrize("kind", ["integers", "minutes"])
def test_large_integers_and_minutes_stay_distinct(tmp_path, workload, kind):
    steps = np.arange(100 if kind == "integers" else 1440).repeat(6)
    minutes = pd.Timestamp("2024-03-01") + pd.to_timedelta(steps, "min")
    values = 4_000_000_000 + steps if kind == "integers" else minutes
    frame = pd.DataFrame({"at": values, "y": steps > 50})
    sweep = swept(tmp_path, frame, workload, {"max_depth": [2]})
    encoded = joblib.load(sweep.path / "model.joblib")[0].transform(frame)
    assert len(np.unique(encoded.astype(np.float32))) == len(set(steps))
    assert (sweep.predict(frame) == frame.y).all()


@pytest.mark.parametrize("workload", [sklearn("tree.DecisionTreeRegressor"), xgboost(60)])
def test_a_target_of_large_integers_keeps_its_values(tmp_path, workload):
    steps = np.arange(100).repeat(6)
    frame = pd.DataFrame({"x": steps / 7, "y": 4_000_000_000 + steps})
    sweep = swept(tmp_path, frame, workload, {"max_depth": [9]})
    assert np.round(sweep.predict(frame)).tolist() == frame.y.tolist()


def test_classes_with_one_row_give_a_result_or_are_all_named(tmp_path):
    y = np.array(["common", "usual"], "U9")[(x > 0) * 1]
    y[:3] = "aardvark", "dodo", "yak"
    arguments = (tmp_path, table(y), xgboost(), {"rounds": [2, 4]})
    assert best(swept(*arguments, folds=2)) > 0.98
    with pytest.raises(InputError, match=r'"aardvark" \(1\), "dodo" \(1\) and "yak" \(1\)'):
        swept(*arguments, folds=2, scoring="neg_log_loss")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({"shop": ["a", "b"] * 300}, [400, 400, 400, 600]), ({}, [600])],
    ids=["categories", "plain numbers"],
)
def test_an_encoding_is_fitted_for_each_fold_only_if_it_learns_from_the_rows(
    tmp_path, monkeypatch, columns, expected
):
    from throughput.models.encoder import Encoder

    sizes, fit = [], Encoder.fit
    monkeypatch.setattr(Encoder, "fit", lambda self, X: sizes.append(len(X)) or fit(self, X))
    swept(tmp_path, table(x * 2, **columns), RIDGE, {"alpha": [1, 2, 3, 4]})
    assert sizes[1:] == expected  # The first is for a trial on a few rows.


@pytest.mark.slow
def test_a_pipeline_of_the_users_gets_columns_by_name_and_is_saved_with_its_code(tmp_path):
    (tmp_path / "job.py").write_text(
        "from sklearn.compose import make_column_transformer\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "from sklearn.pipeline import make_pipeline\n"
        "from sklearn.preprocessing import FunctionTransformer\n"
        "def is_north(frame):\n    return frame == 'north'\n"
        "def make():\n"
        "    columns = make_column_transformer((FunctionTransformer(is_north), ['shop']))\n"
        "    return make_pipeline(columns, LogisticRegression())\n"
    )
    frame = table(x > 0, shop=np.where(x > 0, "north", "south"))
    workload = {"kind": "sklearn", "estimator": f"{tmp_path}/job.py:make"}
    sweep = swept(tmp_path, frame, workload, {"logisticregression__tol": [1e-3]})
    (tmp_path / "job.py").unlink()
    predict = [sys.executable, "-m", "throughput", "predict", sweep.path, tmp_path / "train.csv"]
    lines = subprocess.check_output(predict, text=True).splitlines()[1:]
    assert [line.partition(",")[0] for line in lines] == list(map(str, frame.y))


OWN = pd.DataFrame(
    {
        "shop": RANDOM.choice(list("abc"), 600),
        "x": x,
        "at": 1_700_000_000 + RANDOM.integers(0, 3 * 86_400, 600),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 90, 600), "D"),
        "sale": RANDOM.choice(["N", "Y"], 600),
        "size": pd.Categorical.from_codes(RANDOM.integers(0, 3, 600), ["low", "mid", "high"], True),
    }
)
OWN_STEPS = {
    "position": lambda: make_column_transformer((OneHotEncoder(), [0]), (StandardScaler(), [1])),
    "hour": lambda: FunctionTransformer(lambda rows: rows[["at"]] % 86_400 // 3600),
    "weekday": lambda: FunctionTransformer(lambda rows: rows.day.dt.day_of_week.to_frame()),
    "words": lambda: FunctionTransformer(lambda rows: rows[["sale"]] == "Y"),
    "order": lambda: FunctionTransformer(lambda rows: rows["size"].cat.codes.to_frame()),
}


@pytest.mark.parametrize(
    ("step", "source"),
    [*((step, "frame") for step in OWN_STEPS), *((step, "file") for step in list(OWN_STEPS)[:4])],
)
def test_the_users_own_steps_get_the_users_own_columns(tmp_path, step, source):
    y = 3 * x * (step == "position") + OWN["size"].cat.codes + (OWN.sale == "Y")
    y += OWN.day.dt.day_of_week / 3 + (OWN["at"] % 86_400 > 40_000) + x / 9
    model = make_pipeline(OWN_STEPS[step](), DecisionTreeRegressor(max_depth=2, random_state=0))
    OWN.assign(y=y).to_csv(file := tmp_path / "rows.csv", index=False)
    section = {"params": {"decisiontreeregressor__max_depth": [2]}}
    options = {"sweep": section, "layout": "1x1", "out": tmp_path / "run", "dashboard": "off"}
    with without_workers():
        if source == "frame":
            sweep = throughput.sweep(model, OWN, y, **options)
        else:
            (tmp_path / "job.py").write_text(
                f"import pickle\nmodel = pickle.loads({cloudpickle.dumps(model)!r})"
            )
            workload = {"kind": "sklearn", "estimator": f"{tmp_path}/job.py:model"}
            data = {"path": str(file), "target": "y"}
            sweep = throughput.sweep({"workload": workload, "data": data}, **options)
    assert best(sweep) == pytest.approx(cross_val_score(model, OWN, y, cv=SHUFFLED).mean())
    expected = model.fit(OWN, y).predict(OWN)
    assert sweep.predict(OWN[OWN.columns[::-1]]) == pytest.approx(expected)
    (from_file,) = sweep._model.predict_file(file, DataSpec())
    assert from_file.labels == pytest.approx(expected)


@pytest.mark.parametrize("constraints", ["(0,1)", {"x": 1}])
def test_a_constraint_stays_on_its_column_beside_categories(tmp_path, constraints):
    frame = OWN[["shop", "x"]].assign(y=-3 * x)
    sweep = swept(tmp_path, frame, xgboost(monotone_constraints=constraints), {"eta": [1]})
    assert np.diff(sweep.predict(pd.DataFrame({"shop": "a", "x": [-2, 0, 2]}))).min() >= 0


def test_scale_pos_weight_never_weighs_the_other_class(tmp_path):
    frame = table(np.where(x > 1, "fraud", "ok"))
    with pytest.raises(InputError, match='sorts last, "ok", and the positive one is "fraud"'):
        swept(tmp_path, frame, xgboost(), {"scale_pos_weight": [1, 9]}, {"positive": "fraud"})


def test_levels_that_pandas_reads_as_booleans_are_known(tmp_path):
    frame = pd.DataFrame({"answer": ["true", "false", "unsure"] * 9, "y": [1.5, 2.5, 9.5] * 9})
    sweep = swept(tmp_path, frame, sklearn("tree.DecisionTreeRegressor"), {"max_depth": [3]})
    assert sweep.predict(pd.DataFrame({"answer": [True, False]})).tolist() == [1.5, 2.5]


def test_warnings_of_the_fits_are_reported(tmp_path):
    slow = sklearn(f"linear_model.{LogisticRegression.__name__}", tol=0)
    with pytest.warns(Warning):  # The refit's own.
        sweep = swept(tmp_path, table(x > 0), slow, {"max_iter": [1]})
    assert "3 fits gave a ConvergenceWarning" in str(sweep)


@pytest.mark.parametrize(
    ("data", "section", "message"),
    [
        ({"weight": "gappy"}, {}, '"gappy" is missing or negative in 1 rows'),
        ({"weight": "y"}, {}, '"y" is the target'),
        ({}, {"split": {"time": "shop"}}, "neither dates nor numbers"),
        ({}, {"split": {"time": "gappy"}}, '"gappy" is missing in 1 rows'),
        ({}, {"split": {"time": "x", "gap": "7d"}}, "give a positive number"),
        ({}, {"split": {"time": "x", "gap": 50}}, "fold 1 of 3 has no rows to train on"),
        ({}, {"split": {"groups": "shop", "gap": 1}}, "are for time"),
        ({}, {"split": {"group": "shop"}}, 'did you mean "groups"'),
        ({}, {"split": "random"}, "choose from file-order"),
        ({}, {"direction": "minimize"}, "higher is better"),
        ({}, {"scoring": "accuracy"}, "does not suit this regression task"),
    ],
)
def test_what_would_give_a_wrong_result_is_refused(tmp_path, data, section, message):
    frame = table(x * 2, shop=["a", "b", "c"] * 200, gappy=[np.nan, *[1.0] * 599])
    with pytest.raises(InputError, match=message):
        swept(tmp_path, frame, RIDGE, ALPHA, data, **section)


@pytest.mark.parametrize("by", [None, "shop"])
@pytest.mark.parametrize("labels", [[2.5, 10.5], np.array(["2024-01-31", "2024-02-29"], "M8[us]")])
def test_fractions_and_dates_are_classes_like_any_other(tmp_path, labels, by):
    frame = table(np.array(labels)[(x > 0) * 1]).assign(shop=np.arange(len(x)) % 2)
    options = {"scoring": "roc_auc"} | ({"by": by} if by else {})
    sweep = swept(
        tmp_path, frame, sklearn("tree.DecisionTreeClassifier"), {"max_depth": [2]}, **options
    )
    new = pd.DataFrame({"x": [-1, 1], "shop": [0, 1]})
    assert np.array_equal(sweep.predict(new), labels)
    assert sweep.predict_proba(new).tolist() == [[1, 0], [0, 1]]


def test_a_sweep_is_refused_where_only_reading_its_table_would_fit(tmp_path, monkeypatch):
    frame = pd.DataFrame(RANDOM.random((20_000, 10)).round(2)).add_prefix("x")
    frame["y"] = frame["x0"]
    small = replace(this_machine(), available_bytes=60 * frame.size)
    monkeypatch.setattr("throughput.experiment.setup.this_machine", lambda: small)
    monkeypatch.setattr("throughput.api.experiments.usable_layout", lambda *_: None)
    with pytest.raises(InputError, match="a sweep of this is too large for memory"):
        swept(tmp_path, frame, sklearn("linear_model.Ridge"), {"alpha": [1]})
