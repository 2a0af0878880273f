import tomllib

import pytest
from support.machines import machine

from throughput.errors import InputError
from throughput.experiment.read import resolve, resolve_count
from throughput.experiment.schema import validate
from throughput.experiment.setup import setup_of
from throughput.records.experiment import Measure, XgboostSpec
from throughput.records.layout import Layout

WORKLOAD = '[workload]\nkind = "xgboost"\n'
HOST = machine(8, siblings=2, gpus=4)


def read(text, host=HOST):
    return resolve(tomllib.loads(text), "default", host)


def grid(*blocks):
    return WORKLOAD + "".join(f"[[grid]]\n{block}\n" for block in blocks)


def titles(text, host=HOST):
    experiment = read(text, host)
    return [experiment.grid.title(cell) for cell in experiment.cells]


@pytest.mark.parametrize(
    ("count", "here", "under_quota"),
    [
        (3, 3, 3),
        ("3", 3, 3),
        ("cores", 8, 1),
        ("2*cpus", 32, 3),
        (" 3 * Cores / 4 ", 6, 1),
        ("cores-1", 7, 1),
        ("gpus", 4, 1),
    ],
)
def test_counts_follow_the_machine(count, here, under_quota):
    assert resolve_count(count, HOST) == here
    assert resolve_count(count, machine(8, quota_cpus=1.5)) == under_quota


def test_everything_but_the_workload_has_a_default():
    experiment = read(WORKLOAD)
    assert (experiment.name, experiment.workload) == ("default", XgboostSpec(50))
    assert experiment.measure == Measure(
        5, 1.5, 2, 1800, Layout(), 0.1, bandwidth=True, shortens_windows=True, has_current_rule=True
    )
    assert titles(WORKLOAD) == ["1x1", "4x1", "8x1", "16x1", "32x1", "4x2", "1x8"]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (["workers = [8, 2]", 'workers = "cores"\nthreads = [1, 2]'], "2x1 8x1 8x2"),
        (["gpus = [2]\nprocs_per_gpu = [1, 4]"], "1x1@1gpu 2x1@2gpu 8x1@2gpu"),
        (["gpus = [0, 2]\nworkers = 4"], "4x1 1x1@1gpu 4x1@2gpu"),
        (["gpus = [0, 1]\nworkers = 2\nprocs_per_gpu = 4"], "2x1 1x1@1gpu 4x1@1gpu"),
        (["pin = [true, false]"], "1x1,pin=false"),
        (["env = { B = [true, 2], A = 'x' }"], "1x1,A=x,B=2 1x1,A=x,B=true"),
    ],
)
def test_blocks_add_up_after_the_baseline(blocks, expected):
    assert titles(grid(*blocks)) == ["1x1", *expected.split()]


def test_each_variant_has_its_own_baseline():
    text = grid(
        "workers = 2\nrows = [100, 200]\nparams = { a = 1, b = [[8, 8]] }",
        "threads = 2\nrows = 100\nparams = { b = [[8, 8]], a = 1 }",
    )
    small, large = (f"(rows={rows}, a=1, b=[8, 8])" for rows in (100, 200))
    expected = [f"1x1 {small}", f"2x1 {small}", f"1x2 {small}", f"1x1 {large}", f"2x1 {large}"]
    assert titles(text) == expected


def test_gpu_layouts_are_kept_on_a_machine_without_any():
    assert titles(grid('gpus = ["gpus", 2]'), machine(2)) == ["1x1", "1x1@1gpu", "2x1@2gpu"]


def test_another_baseline_comes_first():
    text = grid("workers = 2") + '[measure]\nbaseline = "1x1@1gpu"'
    assert titles(text) == ["1x1@1gpu", "2x1"]


def test_one_value_stands_for_a_list_of_one():
    file = validate(tomllib.loads(WORKLOAD + '[data]\ndrop = "id"\n[sweep]\nparams = { eta = 1 }'))
    assert (file.data.drop, file.sweep.params) == (("id",), {"eta": [1]})


HUNDRED = list(range(1, 101))


def test_the_limit_on_layouts_can_be_reached():
    assert len(read(grid(f"workers = {HUNDRED}\nthreads = {HUNDRED}")).cells) == 10_000


def axes(count):
    return "params = { " + ", ".join(f"a{n} = [1, 2]" for n in range(count)) + " }"


MISTAKES = [
    ("", "workload", "needs a kind"),
    ("[workload]", "workload.kind", "one of xgboost, sklearn, function, command"),
    ('[workload]\nkind = "XGBoost"', "workload.kind", 'did you mean "xgboost"?'),
    ('[workload]\nkind = "sklearn"', "workload.estimator", "missing"),
    ('[workload]\nkind = "command"\nargv = "a b"', "workload.argv", "expected a list"),
    (WORKLOAD + "round = 5", "workload.round", 'did you mean "rounds"?'),
    (WORKLOAD + "rounds = 0", "workload.rounds", "a whole number of at least 1"),
    (WORKLOAD + "[measures]", "measures", 'did you mean "measure"?'),
    (WORKLOAD + '[data]\ntask = "binry"', "data.task", 'did you mean "binary"?'),
    (WORKLOAD + '[data]\ncategorical = "x"', "data.categorical", "one-hot, native"),
    (WORKLOAD + '[data]\ndecimal = ";"', "data.decimal", 'write "." or ","'),
    (WORKLOAD + "[data]\nthousands = \"''\"", "data.thousands", 'write "," or "."'),
    (WORKLOAD + "[data]\nsynthetic = { row = 99 }", "data.synthetic.row", '"rows"?'),
    (WORKLOAD + "[sweep]\nparams = { eta = [] }", "sweep.params.eta", "not empty"),
    (WORKLOAD + "[measure]\nrepeats = 5000", "measure.repeats", "at most 1000"),
    (WORKLOAD + "[measure]\nseconds = nan", "measure.seconds", 'like "90s"'),
    (WORKLOAD + '[measure]\nseconds = "2d"', "measure.seconds", "more than a day"),
    (WORKLOAD + "[measure]\ntimeout = 1e300", "measure.timeout", '"7d"'),
    (WORKLOAD + '[measure]\nbaseline = "one"', "measure.baseline", 'like "8x2"'),
    (grid("", "thread = [2]"), "grid[2].thread", 'did you mean "threads"?'),
    (grid("workers = []"), "grid[1].workers", "not empty"),
    (grid("workers = [1, true]"), "grid[1].workers[2]", "a whole number or text"),
    (grid("workers = 0"), "grid[1].workers", "from 1 to 4,096"),
    (grid("threads = 1_000_000"), "grid[1].threads", "from 1 to 4,096"),
    (grid('workers = "1 2 4"'), "grid[1].workers", "write a whole number"),
    (grid('workers = "cores/0"'), "grid[1].workers", '"cores/2"'),
    (grid("rows = 1e5"), "grid[1].rows[1]", "a whole number, got a decimal number"),
    (grid('pin = "no"'), "grid[1].pin[1]", "true or false"),
    (grid("procs_per_gpu = 2"), "grid[1].procs_per_gpu", "add gpus = [1]"),
    (grid("gpus = 1\nprocs_per_gpu = 2\nworkers = 2"), "grid[1].workers", "leave it out"),
    (grid("gpus = 2\nworkers = 3"), "grid[1]", "divide evenly"),
    (grid('env = "A=1"'), "grid[1].env", "expected a table, got text"),
    (grid("env = { A = [] }"), "grid[1].env.A", "not empty"),
    (grid("env = { A = [[1]] }"), "grid[1].env.A", "text or a number"),
    (grid('env = { "A B" = 1 }'), "grid[1].env", "use letters and _"),
    (grid("env = { OMP_NUM_THREADS = 2 }"), "grid[1].env.OMP_NUM_THREADS", "the threads axis"),
    (grid('env = { A = "compact,level=2" }'), "grid[1].env.A", "no NAME= after a comma"),
    (grid(axes(100)), "grid[1]", "the limit is 10,000"),
    (grid(axes(101)), "grid[1].params", "no longer than 100"),
    (grid(f"workers = {HUNDRED}\nthreads = {HUNDRED}", "workers = 101"), "grid", "10,001 layouts"),
    (grid(*[f"workers = {HUNDRED}"] * 101), "grid", "split the experiment"),
]


@pytest.mark.parametrize(("text", "key", "remedy"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_a_mistake_is_refused_with_its_key_and_a_remedy(text, key, remedy):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert str(refusal.value).startswith(f"{key}: ")
    assert remedy in str(refusal.value)


def test_named_layouts_replace_the_grid_and_keep_its_variants():
    blocks = [{"workers": [2, 4], "rows": [100, 200], "params": {"sizes": [[1, 2]]}}]
    setup = setup_of({"workload": {"kind": "xgboost"}, "grid": blocks})
    layouts = [Layout.parse(id) for id in ("3x2,pin=false,A=b", "4x1@2gpu")]
    experiment = setup.at_layouts(layouts).experiment
    assert experiment.variants == setup.experiment.variants
    ids = [cell.layout.id for cell in experiment.grid.cells_of(1)]
    assert ids == ["1x1", "3x2,pin=false,A=b", "1x1@1gpu", "4x1@2gpu"]
