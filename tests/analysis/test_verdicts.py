"""Every verdict and warning, from a cause planted in a simulated machine."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.machines import machine
from support.simulation import World, experiment_for, manifest_for, measure, simulate

from throughput.analysis.summary import summarise
from throughput.analysis.warnings import setup_warnings
from throughput.experiment.read import block_of
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Environment, ThreadPool
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD
from throughput.reporting.run_report import run_report
from throughput.reporting.terminal import render

STREAMING = {COPIES: 1.5, CPU_LOAD: 1.05, MEMORY_LOAD: 1.7}
CACHED = {COPIES: 1.5, CPU_LOAD: 1.15, MEMORY_LOAD: 1.2}
# Measured on two cores with 16 MiB of L3: copying 256 MiB, and adding arrays of 11 MiB in all.
COPYING = {COPIES: 1.75, CPU_LOAD: 1.02, MEMORY_LOAD: 1.44}
EVICTED = {COPIES: 2.99, CPU_LOAD: 1.02, MEMORY_LOAD: 2.67}
SLOW_CPUS = dict.fromkeys((4, 5, 6, 7), 2.0)
PLANTED = [
    ("none", "8x1", machine(8), {}),
    ("none", "8x1", machine(8), {"beside": {MEMORY_LOAD: 1.3}, "bandwidth_processes": 2}),
    ("none", "4x1@4gpu", machine(8, gpus=4), {}),
    ("none", "4x1@1gpu", machine(8, gpus=1), {"gpu_busy": 0.3}),
    ("gpu-saturated", "4x1@1gpu", machine(8, gpus=1), {}),
    ("gpu-saturated", "1x1@1gpu,streams=4", machine(8, gpus=1), {}),
    ("none", "1x1@1gpu,streams=4", machine(8, gpus=1), {"gpu_busy": 0.3}),
    ("gpu-time-slicing", "4x1@1gpu", machine(8, gpus=1), {"gpu_busy": 0.4, "gpu_switching": 4}),
    ("cpu-quota", "4x1", machine(8, quota_cpus=1.5), {}),
    ("oversubscription", "8x2", machine(8), {}),
    ("interference", "8x1", machine(8), {"outside_cpus": 3}),
    ("threading-overhead", "1x8", machine(8), {"serial_share": 0.3}),
    ("threading-overhead", "2x4", machine(8), {"serial_share": 0.3}),
    ("waiting", "8x1", machine(8), {"locked_share": 0.5}),
    ("hyperthreading", "16x1", machine(8, siblings=2), {"sibling_gain": 0.2}),
    ("slow-cores", "8x1", machine(8, slow_cpus=(4, 5, 6, 7)), {"slow_cpus": SLOW_CPUS}),
    (
        "memory-bandwidth",
        "8x1",
        machine(8, slow_cpus=(7,)),
        {"beside": STREAMING, "bandwidth_processes": 4},
    ),
    ("shared-cache", "8x1", machine(8), {"beside": CACHED, "bandwidth_processes": 2}),
    ("memory-bandwidth", "8x1", machine(8), {"beside": STREAMING, "bandwidth_processes": 4}),
    ("memory-bandwidth", "4x2", machine(8), {"beside": STREAMING, "bandwidth_processes": 4}),
    ("memory-bandwidth", "2x1", machine(2), {"beside": COPYING, "bandwidth_processes": 1.36}),
    ("shared-cache", "2x1", machine(2), {"beside": EVICTED, "bandwidth_processes": 1.36}),
    # Sensitive to a memory load, but the probe scales; and slowed by any neighbour, as by a clock.
    ("unexplained", "8x1", machine(8), {"beside": STREAMING}),
    ("unexplained", "8x1", machine(8), {"beside": dict.fromkeys(CACHED, 1.4)}),
]


def block(id):
    return block_of(Layout.parse(id), Variant())


@pytest.mark.parametrize(("limit", "id", "hardware", "causes"), PLANTED)
def test_a_planted_cause_is_named_through_noise(limit, id, hardware, causes):
    found = []
    for seed in range(10):
        world = World(hardware, jitter=0.03, trial_noise=0.02, drift=0.05, seed=seed, **causes)
        summary, rows = simulate(world, [block(id)])
        found.append(rows[id].limit)
        assert any(character.isdigit() for character in rows[id].evidence)
    assert found.count(limit) >= 9, found
    assert any(id in finding for finding in summary.findings) == (found[-1] != "none")
    report = render(run_report(summary))
    assert found[-1] in report
    # A command stays on one line, to be pasted.
    assert max(len(line) for line in report.splitlines() if "throughput grid" not in line) <= 80


@pytest.mark.parametrize(("outside_cpus", "limit"), [(1.7, "interference"), (0, "unexplained")])
def test_threads_are_not_blamed_for_a_trial_that_hardly_ran(outside_cpus, limit):
    world = World(machine(2))
    experiment = experiment_for(world, [{"threads": 2}])

    def stalled(trial):
        seconds = trial.telemetry.seconds
        times = {"worker_cpu_seconds": (0.2 * seconds,), "outside_seconds": outside_cpus * seconds}
        return replace(trial, status="cut", workers=(), telemetry=replace(trial.telemetry, **times))

    trials = [stalled(t) if t.cell.layout.threads == 2 else t for t in measure(world, experiment)]
    row = summarise(manifest_for(world, experiment), trials, None).layouts[1]
    assert (row.bound, row.limit) == (True, limit)


def limits_in_spells(beside):
    """Return the verdicts of those runs that a bandwidth limit which comes and goes made poor."""
    causes = {"beside": beside, "bandwidth_processes": 1.4, "spells": (10, 10)}
    worlds = [World(machine(2), 0.02, trial_noise=0.03, seed=seed, **causes) for seed in range(200)]
    rows = [simulate(world, [{"workers": 2}], repeats=3, seconds=0.5)[1]["2x1"] for world in worlds]
    return [row.limit for row in rows if row.efficiency < 0.75]


@pytest.mark.parametrize(
    ("limit", "beside"),
    [
        ("memory-bandwidth", {COPIES: 1.45, MEMORY_LOAD: 1.45}),
        ("shared-cache", CACHED),
        ("unexplained", dict.fromkeys(CACHED, 1.5)),
    ],
)
def test_a_cause_that_comes_and_goes_is_named(limit, beside):
    found = limits_in_spells(beside)
    assert len(found) > 25
    assert found.count(limit) >= 0.9 * len(found), found


@pytest.mark.parametrize(
    ("rounds", "limit", "evidence"),
    [
        (
            1,
            "memory-bandwidth",
            "in the 1 of 3 rounds when memory was contended, a model",
        ),
        (0, "unexplained", "the efficiency is 67%, but the loss did not recur in the controls"),
    ],
)
def test_controls_that_the_limit_missed_are_told_apart(rounds, limit, evidence):
    limited, calm = World(machine(2), beside=STREAMING, bandwidth_processes=1.4), World(machine(2))
    experiment = experiment_for(limited, [{"workers": 2}])
    trials = [
        t if t.request.kind == "layout" or t.request.repeat < rounds else calm.run(t.request)
        for t in measure(limited, experiment)
    ]
    row = summarise(manifest_for(limited, experiment), trials, None).layouts[1]
    assert row.limit == limit
    assert row.evidence.startswith(evidence)


def test_the_step_onto_siblings_must_explain_half_of_the_loss():
    hardware = machine(8, siblings=2)
    grid = [{"workers": [8, 16]}]
    _, rows = simulate(World(hardware, sibling_gain=0.2), grid)
    assert rows["16x1"].evidence.endswith("falls from 100% at 8x1 to 60%")
    beside = {COPIES: 4, MEMORY_LOAD: 4}
    _, rows = simulate(
        World(hardware, sibling_gain=0.9, beside=beside, bandwidth_processes=4), grid
    )
    assert rows["16x1"].limit == "memory-bandwidth"


def test_a_spell_that_covers_only_the_copies_is_not_taken_for_the_cache():
    limited, calm = World(machine(2), beside=STREAMING, bandwidth_processes=1.4), World(machine(2))
    experiment = experiment_for(limited, [{"workers": 2}])
    trials = [
        calm.run(t.request) if t.request.kind == MEMORY_LOAD and t.request.repeat < 2 else t
        for t in measure(limited, experiment)
    ]
    summary = summarise(manifest_for(limited, experiment), trials, None)
    assert summary.layouts[1].limit == "unexplained"
    assert summary.layouts[1].evidence.startswith("it is unclear whether the cache or memory")
    assert summary.answers.memory_bandwidth.verdict == "unclear"


def test_a_small_loss_within_wide_noise_is_not_given_a_cause():
    world = World(machine(2), serial_share=0.25, trial_noise=0.25, seed=2)
    row = simulate(world, [{"threads": 2}], seconds=1.5, precision=0, bandwidth=False)[1]["1x2"]
    assert 0.75 < row.efficiency < 0.85
    assert (row.limit, row.evidence[:9]) == ("unexplained", "too noisy")


@pytest.mark.parametrize(
    ("hardware", "causes", "parts"),
    [
        (machine(4), {"beside": {COPIES: 1.25}}, {"useful": 0.8, "slowdown": 0.2}),
        (machine(4), {"locked_share": 0.5}, {"useful": 0.5, "idle": 0.5}),
        (machine(4), {"outside_cpus": 1}, {"useful": 0.75, "taken": 0.25}),
        (machine(4, quota_cpus=1.5), {}, {"useful": 0.375, "throttled": 0.625}),
        (machine(4), {"beside": {COPIES: 0.8}}, {"useful": 1.25, "slowdown": -0.25}),
    ],
)
def test_the_account_puts_each_loss_in_its_own_part(hardware, causes, parts):
    account = simulate(World(hardware, **causes), [{"workers": 4}])[1]["4x1"].account
    names = ("useful", "slowdown", "throttled", "taken", "idle")
    expected = dict.fromkeys(names, 0) | parts
    assert {name: getattr(account, name) for name in names} == pytest.approx(expected, abs=1e-9)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    id=st.sampled_from(["2x1", "4x1", "2x2", "1x4", "8x1", "4x4"]),
    quota=st.sampled_from([None, 2.5]),
    causes=st.fixed_dictionaries(
        {
            "serial_share": st.floats(0, 1),
            "locked_share": st.floats(0, 1),
            "outside_cpus": st.floats(0, 1),
            "trial_noise": st.floats(0, 0.2),
            "jitter": st.floats(0, 0.1),
        }
    ),
)
def test_the_account_adds_up(id, quota, causes):
    for row in simulate(World(machine(4, quota_cpus=quota), **causes), [block(id)])[0].layouts:
        if account := row.account:
            parts = account.useful + account.slowdown + account.throttled + account.taken
            assert parts + account.idle == pytest.approx(1)
        assert account or row.bound


def test_gpu_rows_have_both_boosts_and_energy_but_no_account():
    world = World(machine(16, gpus=4), seconds=1, gpu_seconds=0.5)
    grid = [{"workers": 16}, {"gpus": [1, 4], "procs_per_gpu": [1, 4]}]
    summary, rows = simulate(world, grid)
    row = rows["16x1@4gpu"]
    assert (row.gpu_boost, row.boost, row.efficiency) == pytest.approx((4, 8, 1))
    assert (row.account, row.telemetry.gpu_joules_per_model) == (None, pytest.approx(100))
    assert rows["16x1"].gpu_boost is None
    report = " ".join(render(run_report(summary)).split())
    assert "is 0.50 times as fast as the fastest CPU layout, 16x1." in report


def warnings_of(world, change=lambda trial: trial, block=None):
    experiment = experiment_for(world, [block or {"workers": 2}], models_per_worker=6)
    trials = [change(trial) for trial in measure(world, experiment)]
    return summarise(manifest_for(world, experiment), trials, None).warnings


def with_workers(change):
    return lambda trial: replace(trial, workers=tuple(change(trial, w) for w in trial.workers))


def with_models(change):
    return with_workers(lambda t, w: replace(w, models=tuple(change(t, m) for m in w.models)))


def test_a_clean_run_has_no_warnings():
    assert warnings_of(World(machine(2), jitter=0.03, trial_noise=0.02)) == ()


@pytest.mark.parametrize(
    ("causes", "change", "expected"),
    [
        ({"outside_cpus": 0.5}, None, "The machine was busy: other work used 0.5 CPUs"),
        ({"drift": 0.3}, None, "The baseline 1x1 drifted between"),
        ({"seconds": 0.002}, None, "Models at 1x1 take only 2.0 ms"),
        ({"beside": {COPIES: 0.7}}, None, "The boost of 2.86 at 2x1 is above the core count"),
        (
            {},
            with_workers(lambda t, w: replace(w, warm_up=replace(w.warm_up, settled=False))),
            "Times never settled at 1x1 and 2x1",
        ),
        (
            {},
            with_models(lambda t, m: replace(m, seconds=1 + m.start)),
            "Times drifted within each trial at 1x1 and 2x1: later models took 2.50×",
        ),
        (
            {},
            with_models(lambda t, m: replace(m, score=0.1 * len(t.workers))),
            "Scores differ from the baseline's at 2x1: at 2x1, model 0 scored 0.2 against 0.1",
        ),
    ],
)
def test_a_doubtful_measurement_is_warned_of(causes, change, expected):
    (warning,) = warnings_of(World(machine(2), **causes), change or (lambda trial: trial))
    assert warning.startswith(expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"throttled_by": ("thermal",)}, "A GPU was slowed by heat at 1x1@1gpu"),
        ({"processes_before": 1}, "Someone else's work was on GPU-0"),
    ],
)
def test_a_hot_or_shared_gpu_is_warned_of(fields, expected):
    (warning,) = warnings_of(World(machine(2, gpus=1), gpu_fields=fields), block={"gpus": 1})
    assert warning.startswith(expected)


@pytest.mark.parametrize(
    ("kernel", "flags", "unused"),
    [
        ("Prescott", ("sse4_2", "avx", "avx2"), "AVX2"),
        ("Haswell", ("avx", "avx2", "avx512f"), "AVX512"),
        ("Haswell", ("avx", "avx2"), None),
        ("SkylakeX", ("avx2", "avx512f"), None),
        ("neoversen1", ("asimd",), None),
    ],
)
def test_old_openblas_kernels_are_warned_of(kernel, flags, unused):
    pools = (ThreadPool("blas", "openblas", "libopenblas.so", kernel=kernel),)
    found = list(setup_warnings(machine(2, vector_flags=flags), Environment("", "", {}, {}, pools)))
    assert [f"leave {unused} unused" in warning for warning in found] == [True] * bool(unused)


@pytest.mark.parametrize(("busy", "warned"), [(0, True), (0.3, False)])
def test_a_gpu_that_did_nothing_is_pointed_out(busy, warned):
    summary, _ = simulate(World(machine(2, gpus=1), gpu_busy=busy), [{"gpus": 1}])
    assert any("A GPU did nothing at 1x1@1gpu" in text for text in summary.warnings) == warned


@pytest.mark.parametrize(("noise", "warned"), [(0.05, False), (0.6, True)])
def test_trials_that_disagree_wildly_are_warned_of(noise, warned):
    summary, _ = simulate(World(machine(4), trial_noise=noise), [{"workers": [2, 4]}])
    assert any("Trials differ over 2-fold" in text for text in summary.warnings) == warned
