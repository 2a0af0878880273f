"""Runs of simulated clusters: kinds of host, slow hosts, and the time to ship data."""

import pytest
from msgspec.structs import replace
from support.machines import machine
from support.running import cli_here
from support.simulation import World, experiment_for, manifest_for, measure

import throughput
from throughput import store
from throughput.records.run import FORMAT, ClusterManifest, ClusterWarning, DataSummary, Transfer

DATA = DataSummary(1000, 10, "binary", 2, "ab", size_bytes=10**9)


def cluster_run(folder, worlds, *warnings):
    with store.write_run(folder, "cluster", resume=False) as writer:
        writer.begin(ClusterManifest(FORMAT, "2026-01-01T00:00:00+00:00"))
        writer.append(*warnings)
    transfer = Transfer(1, 2**24, False, True, 10**9, 10**9)
    for host, world in worlds.items():
        experiment = experiment_for(world, [{"workers": "cpus"}])
        manifest = replace(manifest_for(world, experiment), host=host, transfer=transfer, data=DATA)
        with store.write_run(store.host_folder(folder, host), host, resume=False) as writer:
            writer.begin(manifest)
            writer.append(*measure(world, experiment))
    return throughput.load(folder)


def test_each_kind_gets_its_middle_sound_host_and_a_plan(tmp_path):
    seconds = {"a": 1.0, "b": 1.1, "c": 0.9, "d": 2.0}
    worlds = {host: World(machine(8), seconds=value) for host, value in seconds.items()}
    worlds["big"] = World(machine(32))
    run = cluster_run(
        tmp_path, worlds, ClusterWarning("it left", "gone"), ClusterWarning("it left once", "a")
    )
    summary = run._figures
    assert summary.runs == (f"{tmp_path}/hosts/a", f"{tmp_path}/hosts/big")
    assert [(row.host, row.kind) for row in summary.hosts if row.status != "ok"] == [("gone", None)]
    assert [text[:13] for text in summary.warnings if "its kind" in text] == ["Host d takes "]
    plans = throughput.plan(run, 10_000).plans
    assert [(plan.run, plan.layout) for plan in plans] == [
        (summary.runs[1], "32x1"),
        (summary.runs[0], "8x1"),
    ]
    with pytest.raises(throughput.InputError, match="each kind of host"):
        _ = run.best
    assert "There are 2 kinds of host" in cli_here("report", tmp_path).stdout
    assert (tmp_path / "hosts/big/report.html").exists()


def test_shipping_the_data_limits_what_more_machines_can_do(tmp_path):
    """Each copy takes a second and all models 400 s on one machine, so 20 machines are the most."""
    run = cluster_run(tmp_path, {"a": World(machine(8))})
    (best,) = throughput.plan(run, 3200, deadline=1).plans
    assert (best.machines, best.shipping_seconds, best.meets_deadline) == (20, 20, False)
    (enough,) = throughput.plan(run, 3200, deadline=51).plans
    assert (enough.machines, enough.meets_deadline) == (10, True)
