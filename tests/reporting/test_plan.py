"""Capacity plans, forecasts and the scalability law."""

import heapq
import json
import math
import random
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.machines import machine
from support.running import cli, cli_here
from support.simulation import World, stored

import throughput
from throughput.analysis.curves import fit_law
from throughput.analysis.planning import latencies_needed
from throughput.api.run import import_table


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    table = Path(__file__).parents[1] / "fixtures/ml-perf.csv"
    return import_table(table, tmp_path_factory.mktemp("study"), 36, 72, None)


def best(*arguments, **options):
    return throughput.plan(*arguments, **options).plans[0]


def test_the_studys_machine(study):
    plan = best(study, 5000)
    assert (plan.layout, plan.machines, plan.seconds) == ("70x1", 1, pytest.approx(72 * 70 * 0.44))
    plan = best(study, 5000, deadline="10m", price=3)
    assert (plan.machines, plan.meets_deadline, plan.measured) == (4, True, True)
    assert plan.cost == pytest.approx(4 * 3 * 18 * 70 * 0.44 / 3600)
    assert plan.cost_per_1000_models == pytest.approx(plan.cost / 5)
    assert best(study, 5000, machines=3).seconds > 600
    assert (best(study, 1).layout, best(study, 10, machines=100).machines) == ("1x9", 10)


def test_an_impossible_deadline_gives_the_best_possible(study):
    capacity = throughput.plan(study, 100, deadline="1s")
    plan = capacity.plans[0]
    assert (plan.meets_deadline, plan.machines, plan.seconds) == (False, 100, pytest.approx(6.287))
    assert "No number of machines meets the deadline of 1.0 s. At best" in str(capacity)
    assert "#SBATCH" not in str(capacity)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(models=st.integers(1, 10**7), deadline=st.floats(7, 10**6))
def test_a_deadline_gets_the_fewest_machines_that_meet_it(study, models, deadline):
    plan = best(study, models, deadline=deadline)
    assert plan.seconds <= deadline
    assert plan.machines == 1 or best(study, models, machines=plan.machines - 1).seconds > deadline


def test_a_layout_between_measured_ones_is_a_forecast(study):
    plan = best(study, 5000, layout="24x1")
    assert (plan.measured, 0.474 < plan.seconds_per_model < 0.797) == (False, True)
    assert "this is a forecast" in " ".join(str(throughput.plan(study, 9, layout="1x4")).split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "50x1"}, "no step onto sibling CPUs"),
        ({"layout": "72x1"}, "on both sides"),
        ({"layout": "4x4"}, "was not measured"),
        ({"models": 0}, "--models: 0 is not"),
        ({"machines": 2, "deadline": "1h"}, "not both"),
        ({"deadline": "soon"}, "--deadline"),
        ({"price": {"other": 1}}, '"other" is not one of the runs'),
        ({"price": math.nan}, "is not a price"),
        ({"variant": "rows=5"}, "--variant"),
    ],
)
def test_what_cannot_be_planned_is_refused(study, options, message):
    with pytest.raises(throughput.InputError, match=message):
        throughput.plan(study, **{"models": 10} | options)


def test_kinds_of_machine_are_ranked_by_cost_and_different_work_is_refused(tmp_path, study):
    small = stored(tmp_path / "small", World(machine(4), trial_noise=0.01), [{"workers": 4}])
    large = stored(tmp_path / "large", World(machine(16), trial_noise=0.01), [{"workers": 16}])
    plans = throughput.plan([small, large], 4000, deadline="5m").plans
    assert [(Path(plan.run).name, plan.machines) for plan in plans] == [("large", 1), ("small", 4)]
    low, high = plans[0].seconds_interval
    assert high / low == pytest.approx(math.exp(2 * 1.96 * 0.1), rel=0.02)
    assert plans[0].memory == 17 * 10**8
    assert best([small, large], 4000, price={"small": 1, "large": 5}).run == str(small.path)

    other = stored(tmp_path / "other", World(machine(4)), [{"params": {"depth": [3, 9]}}])
    with pytest.raises(throughput.InputError, match='variants: "depth=3" and "depth=9"'):
        throughput.plan(other, 10)
    assert best(other, 10, variant="depth = 9").variant.params == {"depth": 9}
    manifest = large.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("job.py:fit", "job.py:other"))
    for pair in ([small, large.path], [small, study]):
        with pytest.raises(throughput.InputError, match="different work"):
            throughput.plan(pair, 10)


@pytest.mark.parametrize(
    ("models", "workers"), [(3, 8), (8, 8), (9, 8), (70, 70), (400, 8), (5000, 70)]
)
@pytest.mark.parametrize("spread", [0.1, 0.5])
def test_the_allowance_for_spread_matches_a_real_queue(models, workers, spread):
    draw, sigma = random.Random(1), math.sqrt(math.log1p(spread**2))

    def queue():
        free = [0.0] * workers
        for _ in range(models):
            heapq.heapreplace(free, free[0] + draw.lognormvariate(-(sigma**2) / 2, sigma))
        return max(free)

    truth = fmean(queue() for _ in range(max(10, 20_000 // models)))
    assert latencies_needed(models, workers, spread) == pytest.approx(truth, rel=0.05)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(0, 0.3), st.floats(0, 0.002), st.floats(1e-3, 1e3))
@example(0, 2**-9, 1)
def test_the_scalability_law_recovers_its_own_parameters(alpha, beta, gamma):
    counts = [1, 2, 4, 8, 16, 32, 64]
    rates = [gamma * n / (1 + alpha * (n - 1) + beta * n * (n - 1)) for n in counts]
    assert fit_law(counts, rates) == pytest.approx((alpha, beta, gamma, 0), rel=1e-3, abs=1e-5)


def test_the_command_prints_json_and_imports_little(study, tmp_path):
    arguments = ["plan", study.path, "--models", 5000, "--price", f"{study.path}=2.5", "--json"]
    done = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    (plan,) = json.loads(done.stdout)["plans"]
    assert (plan["layout"], plan["cost"]) == ("70x1", pytest.approx(1.54))
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not imported & {"dask", "xgboost", "matplotlib", "pandas"}


def test_what_other_work_took_is_in_the_answer(tmp_path):
    run = stored(tmp_path, World(machine(2), outside_cpus=0.92), [{"workers": 2}])
    answer = " ".join(str(throughput.plan(run, 4000, layout="2x1")).split())
    assert "other work took 46% of the CPUs' time" in answer
    assert "may need only 33 min" in answer
    assert "The machine was busy" in answer


def test_a_file_of_the_users_is_not_overwritten(study, tmp_path):
    (tmp_path / "plans.csv").write_text("mine")
    with pytest.raises(throughput.InputError, match=r"plans\.csv"):
        throughput.plan(study, 10, out=tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("plans.csv", "mine")]


def said(*arguments, **options):
    return " ".join(str(throughput.plan(*arguments, **options)).split())


def test_a_machine_that_was_not_measured_gets_a_bound_and_a_break_even(tmp_path):
    run = stored(tmp_path, World(machine(4, siblings=2), sibling_gain=0.25), [{"workers": [4, 8]}])
    machines = ["cores=64, price=3.2", {"gpus": 1, "price": 1.6}]
    cores, card = throughput.plan(run, 8000, price=0.4, what_if=machines).what_if
    # A core with both of its CPUs trains 1.25 models a second.
    assert (cores.best_case_seconds, cores.best_case_cost) == pytest.approx((100, 3.2 / 36))
    assert cores.break_even_seconds_per_model == pytest.approx(0.2 * 0.4 / 3.2)
    assert (card.best_case_seconds, card.best_case_cost) == (None, None)
    assert card.break_even_seconds_per_model == pytest.approx(0.05)
    text = said(run, 8000, what_if=machines)
    assert "At the very best, 64 cores would take 100 s" in text
    assert "A best case is no forecast" in text
    assert "throughput tune EXPERIMENT --budget 5m" in text
    assert throughput.plan(run, 9, what_if=machines).what_if[0].break_even_seconds_per_model is None


@pytest.mark.parametrize(
    "text",
    ["64", "cpus=4", "price=3", "cores=1.5", "cores=-1", "cores=2,cores=3", "cores=2,price=nan"],
)
def test_a_machine_that_cannot_be_read_is_refused(study, text):
    with pytest.raises(throughput.InputError, match=r"--what-if: .*cores=64,price=3\.06"):
        throughput.plan(study, 10, what_if=[text])


def test_a_plan_stays_within_its_limits(tmp_path):
    world = World(machine(8), serial_share=0.1, worker_bytes=2 * 10**9)
    blocks = [{"workers": 8}, {"workers": 4, "threads": 2}, {"workers": 2, "threads": 4}]
    run = stored(tmp_path, world, blocks)
    assert best(run, 1000).layout == "8x1"
    assert best(run, 1000, max_memory="9GB").layout == "4x2"
    assert best(run, 1000, max_latency="0.4s").layout == "2x4"
    with pytest.raises(throughput.InputError, match=r"the quickest model takes 0\.3\d s"):
        best(run, 1000, max_latency=0.1)


def test_a_size_between_two_that_were_measured_is_a_forecast(tmp_path):
    class Growing(World):
        def run(self, request):
            self.seconds = (1, 100)[request.cell.variant]
            return super().run(request)

    run = stored(tmp_path, Growing(machine(4)), [{"workers": 4, "rows": [1000, 100_000]}])
    plan = best(run, 4000, variant="rows=20000")
    assert (plan.layout, plan.measured, plan.variant.rows) == ("4x1", False, 20_000)
    assert plan.seconds_per_model == pytest.approx(5)
    with pytest.raises(throughput.InputError, match="measured sizes on both sides"):
        best(run, 4000, variant="rows=200000")


def test_a_plan_says_how_sure_it_is(tmp_path, study):
    text = said(study, 5000, deadline="10m", price=3.06)
    assert "At 3.06 an hour for each machine, that costs 1.88 in the same currency" in text
    assert "Its certainty is unknown" in text
    assert "a margin of 8% may not hold" in text

    run = stored(tmp_path, World(machine(4)), [{"workers": 4}])
    plan = best(run, 4000, deadline=260, price=1)
    assert (plan.machines, plan.safe_machines) == (4, 5)
    assert plan.cost_interval[0] < plan.cost < plan.cost_interval[1]
    assert "met, but not safely. 5 machines would be safe" in said(run, 4000, deadline=260)
    assert "deadline of 6.28 s. At best, 100 models take about 6.29 s" in said(
        study, 100, deadline=6.28
    )


def test_one_price_is_for_every_run(tmp_path):
    runs = [stored(tmp_path / str(n), World(machine(n)), [{"workers": n}]).path for n in (2, 4)]
    done = cli_here("plan", *runs, "--models", 100, "--price", 0.4, "--json")
    assert [plan["price_per_hour"] for plan in json.loads(done.stdout)["plans"]] == [0.4, 0.4]
