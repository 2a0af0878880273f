"""What can't be used as a cluster is refused with its cause."""

import socket

import pytest
from support.clusters import running_cluster
from support.running import experiment, function, linux_only

import throughput
from throughput.remote import client


def refusal(scheduler, folder, **options):
    with pytest.raises(throughput.InputError) as caught:
        throughput.grid(
            experiment(function("nap")), out=folder / "run", scheduler=scheduler, **options
        )
    assert not (folder / "run").exists()
    return str(caught.value)


def test_a_scheduler_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.5)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        for server in (closed, silent):
            address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
            assert f"can't reach {address}" in refusal(address, tmp_path)
        assert "is a dashboard" in refusal(address.replace("tcp", "http"), tmp_path)
        assert "a cluster has its own" in refusal(address, tmp_path, dashboard="127.0.0.1:0")
    assert "No such file" in refusal(tmp_path / "missing.json", tmp_path)
    (tmp_path / "other.json").write_text("[]")
    assert "names no address" in refusal(tmp_path / "other.json", tmp_path)
    assert "not 8786" in refusal(8786, tmp_path)


@pytest.mark.slow
@linux_only
def test_no_workers_or_one_without_this_version(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    package = elsewhere / "throughput.py"
    package.write_text("raise ModuleNotFoundError('throughput')")
    with running_cluster(tmp_path) as cluster:
        assert "the cluster has no workers" in refusal(cluster.file, tmp_path)
        cluster.add_worker("a", env={"PYTHONPATH": str(elsewhere)})
        cluster.wait_for(1)
        assert "is a Worker" in refusal(cluster.address_of("a"), tmp_path)
        worker = f"the worker at {cluster.address_of('a')}"
        assert f"{worker} does not have this package" in refusal(cluster.file, tmp_path)
        package.write_text("__version__ = '0.0.1'")
        assert f"{worker} has version 0.0.1" in refusal(cluster.file, tmp_path)
