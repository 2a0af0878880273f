"""A sweep's saved files predict raw rows."""

import io
import json
import lzma
from importlib.resources import files
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.running import cli, write
from support.sweeping import sklearn, swept, without_workers, xgboost
from xgboost import Booster, XGBClassifier

import throughput
from throughput.cli import commands
from throughput.data import delimited

STORED = Path(__file__).parents[1] / "fixtures/format-1"
RANDOM = np.random.default_rng(0)
SHOPS = pd.DataFrame(
    {
        "shop": RANDOM.choice(["Łódź", "a<b", "x [y]", *"cdefghijklm"], 400),
        "unit price": RANDOM.integers(0, 4, 400) / 2,
        "zip": RANDOM.choice(["02134", "10001"], 400),
    }
)
SHOPS["y"] = np.where((SHOPS.shop > "e") ^ (SHOPS["unit price"] == 0), "=late", "early")


def predict(*arguments):
    done = CliRunner().invoke(commands, ["predict", *map(str, arguments)], catch_exceptions=False)
    return done.stdout, done.stderr


def predicted(*arguments):
    return pd.read_csv(io.StringIO(predict(*arguments)[0]))


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    return swept(folder, SHOPS, xgboost(30), {"max_depth": [6]}, {"text": ["zip"]})


def test_an_empty_row_keeps_its_place_with_a_warning(shops, tmp_path):
    (tmp_path / "new.csv").write_text("shop,unit price,zip\nc,1,10001\n,,\nm,1,10001\n\n , ,\n")
    out, messages = predict(shops.path, tmp_path / "new.csv")
    labels = pd.read_csv(io.StringIO(out))["prediction"]
    assert (len(labels), labels[0], labels[2]) == (4, "early", "'=late")
    assert "the file has 2 rows with every cell empty" in messages


@pytest.mark.slow
def test_the_flights_model_has_its_held_out_auc_on_raw_rows(tmp_path):
    flights = pd.read_csv(files("throughput.data") / "flights.csv.xz")
    flights[:30_000].to_csv(tmp_path / "train.csv", index=False)
    new = flights[70_000:]
    new[new.columns[::-1]].drop(columns="delayed").to_csv(tmp_path / "new.csv", index=False)
    section = {"params": {"max_depth": [4, -1], "rounds": [10, 40]}, "scoring": "roc_auc"}
    document = {"data": {"path": "train.csv", "target": "delayed"}, "sweep": section}
    file = write(tmp_path, document | {"workload": {"kind": "xgboost"}})
    done = cli("sweep", file, "--out", "run", "--dashboard", "off", "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["best_params"]) == (1, {"max_depth": 4, "rounds": 40})
    assert "max_depth" in result["candidates"][-1]["reason"]
    assert pd.read_csv(tmp_path / "run/candidates.csv")["rank"].fillna(0).tolist() == [1, 2, 0, 0]

    done = cli("predict", "run", "new.csv", "--out", "out.csv", "--json", cwd=tmp_path)
    out = pd.read_csv(tmp_path / "out.csv")
    assert (json.loads(done.stdout)["rows"], list(out)) == (
        30_000,
        ["prediction", "probability_N", "probability_Y"],
    )
    auc = roc_auc_score(new.delayed, out.probability_Y)
    assert (auc > 0.72, auc) == (True, pytest.approx(result["best_score"], abs=0.015))

    native = XGBClassifier()
    native.load_model(tmp_path / "run/best_model.json")
    names = native.get_booster().feature_names
    for zero in (0, np.nan):
        dummies = pd.get_dummies(new, dtype=float).reindex(columns=names, fill_value=0.0)
        one_hot = [name for name in names if name not in new]
        dummies[one_hot] = dummies[one_hot].replace(0, zero)
        assert native.predict_proba(dummies)[:, 1] == pytest.approx(out.probability_Y, abs=1e-6)


@pytest.mark.parametrize(
    "workload",
    [
        xgboost(20),
        xgboost(5, booster="dart"),
        xgboost(5, booster="gblinear"),
        {"kind": "sklearn", "estimator": "lightgbm.LGBMClassifier", "params": {"verbose": -1}},
        sklearn("linear_model.LogisticRegression"),
    ],
    ids=["xgboost", "dart", "gblinear", "lightgbm", "sklearn"],
)
def test_the_librarys_own_file_is_right_on_the_matrix_that_the_encoding_describes(
    tmp_path, workload
):
    sweep = swept(tmp_path, SHOPS, workload, {"random_state": [1]}, {"text": ["zip"]})
    encoding = json.loads((sweep.path / "encoding.json").read_text())
    parts = [
        SHOPS[[column["name"]]].to_numpy() == column["levels"]
        if column["levels"]
        else SHOPS[[column["name"]]] - column["offset"]
        for column in encoding["columns"]
    ]
    matrix, file = np.hstack(parts).astype(float), sweep.path / sweep._summary.model_file
    if file.suffix == ".joblib":
        chances, names = joblib.load(file).predict_proba(matrix)[:, 1], encoding["features"]
    elif file.suffix == ".txt":
        model = lightgbm.Booster(model_file=file)
        chances, names = model.predict(matrix), model.feature_name()
    else:
        (model := XGBClassifier()).load_model(file)
        names, model.get_booster().feature_names = model.get_booster().feature_names, None
        chances = model.predict_proba(matrix)[:, 1]
    assert (names, "shop_Łódź" in names) == (encoding["features"], True)
    assert chances == pytest.approx(sweep.predict_proba(SHOPS)[:, 1], abs=1e-6)


def test_native_categories_predict_from_a_frame(tmp_path):
    frame = SHOPS.replace("Łódź", "Lodz").drop(columns="zip")
    sweep = swept(tmp_path, frame, xgboost(30), {"max_depth": [6]}, {"categorical": "native"})
    assert (sweep.predict(frame[::-1]) == frame.y[::-1]).all()
    features = frame.drop(columns="y").astype({"shop": "category"})
    chances = Booster(model_file=sweep.path / "best_model.json").inplace_predict(features)
    assert chances == pytest.approx(sweep.predict_proba(frame)[:, 1])


def test_levels_outside_ascii_are_right_as_native_categories(tmp_path):
    sweep = swept(tmp_path, SHOPS, xgboost(30), {"max_depth": [6]}, {"categorical": "native"})
    assert (sweep.predict(SHOPS[::3]) == SHOPS.y[::3]).all()


def test_a_libsvm_model_is_right_on_dense_rows_and_on_a_file_that_never_uses_index_0(tmp_path):
    X = (RANDOM.random((300, 8)) < 0.4) * 1
    y = np.where(X[:, 3] | X[:, 5], 2, 1)

    def save(name, rows):
        lines = (" ".join([str(y[n]), *(f"{i}:1" for i in np.flatnonzero(X[n]))]) for n in rows)
        (tmp_path / name).write_text("\n".join(lines))

    save("train", range(300))
    save("new", rows := np.flatnonzero(~X[:, [0, 7]].any(axis=1)))
    document = {"data": {"path": str(tmp_path / "train")}, "workload": xgboost()}
    with without_workers():
        options = {"sweep": {"params": {"eta": [0.5]}}, "out": tmp_path / "run", "dashboard": "off"}
        sweep = throughput.sweep(document, **options)
    native = Booster(model_file=sweep.path / "best_model.json").inplace_predict(X)
    assert sweep.predict(X).tolist() == (1 + (native > 0.5)).tolist() == y.tolist()
    assert predicted(sweep.path, tmp_path / "new").prediction.tolist() == y[rows].tolist()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (SHOPS.iloc[0].to_dict(), "for one row"),
        (SHOPS.iloc[0], "for one row"),
    ],
    ids=["dict", "series"],
)
def test_what_is_not_a_table_of_rows_is_refused_clearly(shops, rows, message):
    with pytest.raises(throughput.InputError, match=message):
        shops.predict(rows)


def test_no_rows_have_no_predictions(shops):
    assert len(shops.predict(SHOPS.head(0))) == 0


def test_a_missing_column_is_named_and_leaves_no_file(shops, tmp_path):
    SHOPS[["shop", "y"]].to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(throughput.InputError, match='"unit price" and "zip"'):
        predict(shops.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    with pytest.raises(ValueError, match='missing column "zip"'):
        joblib.load(shops.path / "model.joblib").predict(SHOPS.drop(columns="zip"))
    with pytest.raises(throughput.InputError, match="already there"):
        predict(shops.path, tmp_path / "new.csv", "--out", tmp_path / "new.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_unseen_levels_are_counted_and_every_row_is_answered(shops, tmp_path):
    text = "Title\nZIP;Shop;unit_price\n02134;new;0,5\n;;\n99999;new;NA\n10001;NA;0\n"
    (tmp_path / "new.csv").write_text(text)
    stdout, stderr = predict(shops.path, tmp_path / "new.csv", "--json")
    result = json.loads(stdout)
    assert (result["unseen"], len(result["predictions"])) == ({"shop": 2, "zip": 1}, 4)
    assert '2 in "shop" and 1 in "zip"' in stderr
    with pytest.warns(UserWarning, match='400 in "shop"'):
        shops.predict(SHOPS.assign(shop="new"))


def test_a_file_streams_and_gives_what_the_frame_that_pandas_reads_does(shops, monkeypatch):
    monkeypatch.setattr(delimited, "_BATCH_CELLS", 1)
    path = shops.path.parent / "train.csv"
    out, frame = predicted(shops.path, path), pd.read_csv(path)
    assert frame.zip.dtype.kind == "i"  # Its leading zero is gone.
    assert out.probability_early.to_numpy() == pytest.approx(shops.predict_proba(frame)[:, 1])
    assert out.prediction.str.lstrip("'").tolist() == shops.predict(frame).tolist()
    assert set(out.prediction) == {"early", "'=late"}


def test_dates_are_read_in_the_order_of_training(tmp_path):
    days = pd.date_range("2024-01-01", periods=120).repeat(2)
    frame = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "y": days.month})
    sweep = swept(tmp_path, frame, sklearn("tree.DecisionTreeClassifier"), {"max_depth": [4]})
    for day in ("02/03/2024", "2024-03-02", pd.Timestamp("2024-03-02")):
        assert sweep.predict(pd.DataFrame({"day": [day]})).tolist() == [3]
    for day in ("03/22/2024", "soon", 20240302):
        with pytest.raises(throughput.InputError, match='column "day"'):
            sweep.predict(pd.DataFrame({"day": [day]}))


def test_columns_without_a_header_are_found_with_or_without_the_target(tmp_path):
    frame = pd.DataFrame({"y": [0, 1] * 20, "a": [0.5, 7] * 20, "b": [7, 0.5] * 20})
    frame.to_csv(tmp_path / "all.csv", index=False, header=False)
    frame[["a", "b"]].to_csv(tmp_path / "new.csv", index=False, header=False)
    data = {"path": str(tmp_path / "all.csv"), "target": 1, "header": False}
    sweep = swept(tmp_path, frame, xgboost(), {"eta": [1]}, data)
    for name in ("all.csv", "new.csv"):
        assert predicted(sweep.path, tmp_path / name).prediction.tolist() == [0, 1] * 20
        assert sweep.predict(pd.read_csv(tmp_path / name, header=None)).tolist() == [0, 1] * 20


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["xgboost", "yes-no", "native", "ridge", "lightgbm", "libsvm"])
def test_a_sweep_of_format_1_predicts_what_its_model_did(name):
    outputs = json.loads(lzma.decompress((STORED / "outputs.json.xz").read_bytes()))
    expected = np.array(outputs["predictions"][f"sweep-{name}"])
    data = STORED / ("rows.libsvm" if name == "libsvm" else "shops.csv")
    out = predicted(STORED / f"sweep-{name}", data)
    found = out.iloc[:, -1] if expected.ndim == 1 else out.iloc[:, 1:]
    assert found.to_numpy() == pytest.approx(expected, abs=1e-5)
    if expected.ndim == 2:
        labels = np.array(["large", "medium", "small"])[expected.argmax(axis=1)]
        assert out.prediction.tolist() == labels.tolist()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("sweep-class-codes", "trained this regressor on the numbers of classes"),
        ("sweep-resumed", "this sweep has no model"),
        ("grid", "saved no model"),
    ],
)
def test_a_run_that_cannot_predict_says_why(run, message):
    with pytest.raises(throughput.InputError, match=message):
        predict(STORED / run, STORED / "shops.csv")


def test_a_gap_that_the_model_cannot_take_is_named(tmp_path):
    frame = SHOPS.assign(y=SHOPS["unit price"] * 1.5)
    sweep = swept(tmp_path, frame, sklearn("linear_model.Ridge"), {"alpha": [1]})
    (tmp_path / "new.csv").write_text("shop,unit price,zip\n,1,02134\nc,,02134\n")
    with pytest.raises(throughput.InputError, match='"unit price" has no value in data row 2'):
        predict(sweep.path, tmp_path / "new.csv")


def test_a_number_does_not_take_the_model_of_a_text_key_that_it_only_equals(tmp_path):
    frame = pd.DataFrame(
        {"version": ["1.10", "1.2"] * 20, "a": np.arange(40) % 3, "y": [1.5, 2] * 20}
    )
    sweep = swept(tmp_path, frame, sklearn("linear_model.Ridge"), {}, by="version")
    assert sweep.predict(frame).tolist() == frame["y"].tolist()
    with pytest.raises(throughput.InputError, match=r'data row 1: "1\.1" was text in training'):
        sweep.predict(frame.astype({"version": float}))


def test_a_time_with_no_zone_is_not_read_as_one_in_utc(tmp_path):
    times = pd.date_range("2024-01-01", periods=48, freq="h", tz="Asia/Tokyo")
    frame = pd.DataFrame({"at": times, "y": np.arange(48.0)})
    sweep = swept(tmp_path, frame, sklearn("tree.DecisionTreeRegressor"), {"max_depth": [9]})
    assert sweep.predict(frame).tolist() == frame["y"].tolist()
    with pytest.raises(throughput.InputError, match="data row 1: this time has no time zone"):
        sweep.predict(frame.assign(at=times.tz_localize(None)))


def test_a_file_gives_a_users_pipeline_the_text_that_pandas_read_for_it(tmp_path):
    rows = "".join(f"{n % 7}, {'ab'[n % 2]}  c,{['NA', '?', 'x'][n % 3]}\n" for n in range(60))
    (tmp_path / "rows.csv").write_text("count,padded,marked\n" + rows)
    frame = pd.read_csv(tmp_path / "rows.csv")
    y = np.arange(60) % 2 * 10.0 + np.arange(60) % 3
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    section = {"params": {"linearregression__fit_intercept": [True]}}
    with without_workers():
        sweep = throughput.sweep(
            model, frame, y, sweep=section, out=tmp_path / "run", dashboard="off"
        )
    found = predicted(sweep.path, tmp_path / "rows.csv")["prediction"].to_numpy()
    assert found == pytest.approx(y, abs=1e-3)


def test_a_bad_cell_gets_only_advice_that_a_trained_model_can_follow(shops, tmp_path):
    (tmp_path / "new.csv").write_text("shop,unit price,zip\nc,1,10001\nd,2,10001\nm,tbd,10001\n")
    with pytest.raises(throughput.InputError, match='data row 3: "tbd"') as refusal:
        shops.predict(pd.read_csv(tmp_path / "new.csv", dtype={"zip": str}))
    assert "categories" not in str(refusal.value)
    assert len(predicted(shops.path, tmp_path / "new.csv", "--missing", "tbd")) == 3
