"""A plan for a model of each group, and for a table of machines with their prices."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from support.machines import machine
from support.running import QUICK, cli_here, function, trials_of, write
from support.simulation import World, stored
from support.sweeping import sklearn

import throughput
from throughput import InputError, store
from throughput.api.timed_groups import with_its_groups
from throughput.experiment.setup import setup_of
from throughput.workloads.base import Job

SIZES = [20] * 30 + [200] * 10
SEARCH = {"by": "store", "folds": 3, "params": {"max_depth": [2, 4, 6]}}


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.random((sum(SIZES), 3)), columns=["a", "b", "y"])
    frame["store"] = np.repeat(np.arange(len(SIZES)), SIZES)
    frame.to_csv(path := tmp_path_factory.mktemp("stores") / "stores.csv", index=False)
    data = {"path": str(path), "target": "y"}
    return {"data": data, "workload": sklearn("tree.DecisionTreeRegressor"), "sweep": SEARCH}


@pytest.fixture(scope="module")
def sweep(document, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return throughput.sweep(folder / write(folder, document), out=folder / "run", dashboard="off")


def timed_fit(document):
    setup = with_its_groups(setup_of(document))
    return setup.loader.load().prepare(Job(0, 1, "cpu", {}), setup.read_data())


def test_the_timed_models_are_the_groups_own_searches(document, sweep):
    fit = timed_fit(document)
    scores = sorted(fit(index).score for index in range(len(SIZES)))
    assert scores == sorted(group.score for group in sweep._summary.groups)


def test_any_few_timed_models_have_the_real_mix_of_sizes(document):
    fit = timed_fit(document | {"workload": function("count_rows"), "sweep": {"by": "store"}})
    sizes = [fit(index).score for index in range(2 * len(SIZES))]
    assert all(1 <= sizes[first : first + 8].count(200) <= 3 for first in range(len(SIZES)))


def test_a_grid_of_groups_varies_only_layouts(document):
    with pytest.raises(InputError, match="can't vary rows or params"):
        throughput.grid(document, grid={"rows": [100, 200]}, dry_run=True)


@pytest.mark.slow
def test_a_grid_of_groups_is_planned_beside_their_sweep(document, sweep, tmp_path):
    run = throughput.grid(
        document, grid={"workers": 2}, measure=QUICK, out=tmp_path, dashboard="off"
    )
    scores = {model.score for own in trials_of(run.path)[0].workers for model in own.models}
    assert scores <= {group.score for group in sweep._summary.groups}
    assert "throughput sweep" in run._summary.answers.layout.command
    alone = " ".join(str(throughput.plan(run, 1000, deadline="2h")).split())
    assert "also trains a model of all rows" in alone
    assert "safely met" not in alone
    assert len(throughput.plan([run, sweep], 1000).plans) == 2
    command = cli_here("sweep", write(tmp_path, document), "--from", run.path, cwd=tmp_path)
    assert command.returncode == 0


def test_a_sweeps_plan_has_memory_and_an_interval_and_both_grow_with_the_groups(sweep):
    few, many = (throughput.plan(sweep, models).plans[0] for models in (len(SIZES), 400_000))
    assert few.seconds == pytest.approx(sweep._summary.seconds, rel=0.05)
    assert few.seconds_interval[0] < few.seconds < few.seconds_interval[1]
    assert many.memory > few.memory + 10**9 > 1.05 * 10**9


def test_retraining_makes_and_plans_only_the_final_fits(sweep, tmp_path):
    whole, final = (throughput.plan(sweep, 10**6, retrain=own).plans[0] for own in (False, True))
    assert final.seconds_per_model < whole.seconds_per_model / 3

    file = sweep._manifest.about.experiment_file
    options = ["--params-from", sweep.path, "--retrain", "--out", tmp_path / "night", "--json"]
    night = json.loads(cli_here("sweep", file, *options, "--dashboard", "off").stdout)
    assert (night["by"]["fits"], {group["score"] for group in night["groups"]}) == (0, {None})
    assert [own["params"] for own in night["groups"]] == [g.params for g in sweep._summary.groups]
    rows = pd.read_csv(store.read_any_run(sweep.path)[0].about.experiment.data.path)
    assert list(throughput.load(tmp_path / "night").predict(rows)) == list(sweep.predict(rows))


def test_the_run_that_a_sweeps_plan_asks_for_can_be_planned_beside_it(sweep, tmp_path):
    command = throughput.plan(sweep, 1000, what_if="cores=64")._result.what_if_command
    assert cli_here(*shlex.split(command)[1:], "--dashboard", "off", cwd=tmp_path).returncode == 0
    assert len(throughput.plan([sweep, tmp_path / "reports/rented"], 1000).plans) == 2


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each core trains a model a second, and a worker takes 1 GB."""
    world = World(machine(4), worker_bytes=10**9)
    return stored(tmp_path_factory.mktemp("grid") / "run", world, [{"workers": 4}])


@pytest.mark.parametrize(
    "table",
    [
        "name,price,vcpus,memory\nsmall,0.5,16,32\nlarge,1.5,128,32\n",
        "Name;Price ($/h);vCPUs;RAM (GB);Region\nsmall;0,5;16;32;eu\nlarge;1,5;128;32;eu\n",
        "name,price,cores,gpus,memory,GPU type\nsmall,$0.50,8,,32 GB,\nlarge,$1.5,64,0,32000MB,\n",
    ],
)
def test_each_row_of_prices_is_a_machine(run, tmp_path, table):
    (path := tmp_path / "machines.csv").write_text(table)
    options = ["--models", 72_000, "--deadline", "1h", "--prices", path]
    rows = json.loads(cli_here("plan", run.path, *options, "--json").stdout)["what_if"]
    keys = ("name", "cores", "best_case_machines", "fits_memory")
    assert [[row[key] for key in keys] for row in rows] == [
        ["small", 8, 3, True],
        ["large", 64, 1, False],
    ]
    assert [row["best_case_cost"] for row in rows] == pytest.approx([1.25, 0.46875])
    text = " ".join(cli_here("plan", run.path, *options).stdout.split())
    assert text.index("small would take") < text.index("large would take")


def test_what_if_takes_the_same_keys(run):
    given = "name=Big One,vcpus=128,memory=256GiB,price=3"
    (machine,) = throughput.plan(run, 1000, what_if=given).what_if
    assert (machine.name, machine.cores, machine.fits_memory) == ("Big One", 64, True)
    assert machine.best_case_machines is None
    (machine,) = throughput.plan(run, 1000, deadline=0.5, what_if=given).what_if
    assert machine.best_case_machines is None  # One model takes a second.


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name,cost,cores\na,1,8\n", "no heading says price"),
        ("name,price\na,1\n", "no heading says cores or vcpus"),
        ("name,price,cores\na,1,8\nb,,8\n", "data row 2: price is empty"),
        ("name,price,cores\na,1,8\nb,about 2,8\n", "about 2.*; write a plain number"),
        ("name,price,cores\na,-1,8\n", "price: -1.0 is not possible"),
        ("name,price spot,price list,cores\na,1,2,8\n", "two columns give price"),
    ],
)
def test_prices_that_cannot_be_read_are_refused(run, tmp_path, table, message):
    (path := tmp_path / "machines.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        throughput.plan(run, 1000, prices=path)


def test_only_a_sweep_with_groups_can_be_retrained(run):
    with pytest.raises(InputError, match="for a sweep with by"):
        throughput.plan(run, 1000, retrain=True)
