import numpy as np

from throughput.machine.environment import loaded_thread_pools, read_environment, worker_variables


def test_workers_inherit_nothing_that_would_overrule_the_layout():
    kept = {"PATH": "/bin", "OMP_WAIT_POLICY": "passive"}
    overruling = {"OMP_NUM_THREADS": "1", "OMP_PROC_BIND": "true", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert worker_variables(kept | overruling) == kept | {"CUDA_VISIBLE_DEVICES": ""}


def test_versions_and_thread_variables_are_recorded_and_no_other_variable(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("API_TOKEN", "private")
    pools = loaded_thread_pools()
    environment = read_environment(["no-such-package"], pools)
    assert environment.packages["numpy"] == np.__version__
    assert "no-such-package" not in environment.packages
    assert environment.variables["OMP_WAIT_POLICY"] == "passive"
    assert "API_TOKEN" not in environment.variables
    assert environment.thread_pools == tuple(pools)
