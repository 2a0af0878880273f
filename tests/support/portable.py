"""A run and a sweep that are made alike on any system, so that another can open them."""

import json

import numpy as np
import pandas as pd
from support.running import cli, experiment, write

ROWS = 400


def printed(folder, *arguments):
    done = cli(*arguments, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_table(folder):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": random.normal(size=ROWS), "städte": random.choice(["Köln", "東京"], ROWS)}
    )
    is_late = table["size"] + (table["städte"] == "Köln") + random.normal(size=ROWS) > 0.5
    table["label"] = np.where(is_late, "spät", "früh")
    table.to_csv(folder / "train.csv", index=False)


def make_runs(folder):
    """Leave `run` and `sweep` in a folder, and beside them what this system printed of each."""
    folder.mkdir(exist_ok=True)
    write_table(folder)
    data = {"path": "train.csv", "target": "label"}
    document = experiment({"kind": "xgboost", "rounds": 10}, {"workers": [1, 2]}, data=data)
    document["sweep"] = {"params": {"max_depth": [1, 3], "rounds": [5, 10]}, "scoring": "roc_auc"}
    file = write(folder, document)
    printed(folder, "grid", file, "--out", "run", "--dashboard", "off")
    printed(folder, "sweep", file, "--out", "sweep", "--dashboard", "off")
    (folder / "seen.json").write_text(json.dumps(opened(folder)))


def opened(folder):
    return {
        "run": printed(folder, "report", "run"),
        "sweep": printed(folder, "report", "sweep"),
        "plan": printed(folder, "plan", "run", "--models", 1000),
        "predictions": printed(folder, "predict", "sweep", "train.csv"),
    }
