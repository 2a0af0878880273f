"""`grid`, `tune` and `probe` on a real cluster with TLS, whose two hosts have a CPU each."""

import json
import shutil

import pytest
from support.clusters import running_cluster
from support.running import MACHINE, cli, eventually, experiment, function, started, two_cpus, write

import throughput
from throughput import store

pytestmark = [two_cpus, pytest.mark.slow]
FIRST, SECOND = "127.0.0.1", "127.0.0.2"
DATA = {"synthetic": {"rows": 1000, "features": 5}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cpus = MACHINE.cpu_ids
    a = {"host": FIRST, "cpus": cpus[0], "nanny": True, "env": {"NAP": "0.02"}}
    b = {"host": SECOND, "cpus": cpus[-1], "env": {"NAP": "0.2"}}
    with running_cluster(tmp_path_factory.mktemp("cluster"), tls=True, a=a, b=b) as cluster:
        yield cluster


def test_each_host_is_measured_within_its_cpus_and_a_slow_host_is_named(cluster, tmp_path):
    document = experiment(function("nap_by_host"), {"workers": "2*cpus"}, data=DATA, seconds=0.6)
    with cluster.undisturbed():
        run = throughput.grid(document, out=tmp_path / "run", scheduler=cluster.client)
    summary = run._summary
    assert [(row.host, row.status) for row in summary.hosts] == [(FIRST, "ok"), (SECOND, "ok")]
    assert (summary.host, summary.runs, run.best.id) == (FIRST, (str(run.path),), "2x1")
    assert summary.warnings[0].startswith(f"Host {SECOND} takes ")
    assert "Hosts" in (run.path / "report.md").read_text()

    scores = set()
    for row, cpu in zip(summary.hosts, (MACHINE.cpu_ids[0], MACHINE.cpu_ids[-1]), strict=True):
        manifest, trials = store.read_run(store.host_folder(run.path, row.host))
        workers = [worker for trial in trials for worker in trial.workers]
        assert {worker.cpus for worker in workers} == {(cpu,)}
        assert "MALLOC_TRIM_THRESHOLD_" not in manifest.environment.variables
        scores |= {model.score for worker in workers for model in worker.models}
    assert len(scores) == 1

    (plan,) = throughput.plan(run, 1000, machines=4).plans
    rate = summary.transfer.pair_bytes_per_second
    assert plan.shipping_seconds == pytest.approx(4 * summary.data.size_bytes / rate)


def test_the_probe_covers_every_host_and_the_transfers_between_them(cluster, tmp_path):
    options = ["--scheduler", cluster.file, "--sizes", "1MiB", "--json"]
    with cluster.undisturbed():
        done = cli("probe", *options, env=cluster.env)
    result = json.loads(done.stdout)
    assert [(row["host"], row["probe"]["cpus"]) for row in result["hosts"]] == [
        (FIRST, 1),
        (SECOND, 1),
    ]
    rows = result["transfers"]
    assert len({(row["message_bytes"], row["both_ways"]) for row in rows}) == len(rows) == 6
    assert all(row["between_hosts"] and row["pair_bytes_per_second"] > 0 for row in rows)


def test_without_the_keys_the_message_names_them(cluster):
    done = cli("probe", "--scheduler", cluster.address)
    assert (done.returncode, "distributed.comm.tls.ca-file" in done.stderr) == (2, True)


def test_a_killed_client_leaves_nothing_and_a_lost_host_costs_only_its_own(cluster, tmp_path):
    """It ends a worker, so it comes last."""
    gate = tmp_path / "gate"
    document = experiment(function("wait_at_gate", gate=str(gate)))
    arguments = ["grid", write(tmp_path, document), "--out", "run", "--json"]
    arguments += ["--scheduler", str(cluster.file)]
    with cluster.undisturbed(), started(tmp_path, *arguments, env=cluster.env) as command:
        eventually(lambda: len(store.host_folders(tmp_path / "run")) == 2)
        command.process.kill()

    shutil.rmtree(tmp_path / "run/hosts" / SECOND)
    with started(tmp_path, *arguments, "--resume", env=cluster.env) as command:
        eventually(lambda: len(store.host_folders(tmp_path / "run")) == 2)
        cluster.processes["b"].kill()
        eventually(lambda: not list((cluster.folder / "b").glob("scratch/*/*/throughput-*")))
        gate.write_text("1")
        output, errors = command.process.communicate(timeout=300)
    result = json.loads(output)
    assert (command.process.returncode, result["complete"]) == (1, True), errors
    assert [row["status"] for row in result["hosts"]] == ["ok", "failed"]
    assert "has left the cluster" in result["hosts"][1]["reason"]
    assert throughput.load(tmp_path / "run").best.id == "1x1"
