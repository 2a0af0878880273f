"""Sweeps whose processes are killed or leak, on real workers."""

import asyncio
import json
import os
import random
import time
from contextlib import suppress

import distributed
import psutil
import pytest
from support.groups import stores
from support.running import JOBS, cli, eventually, function, linux_only, started, write

import throughput

pytestmark = [linux_only, pytest.mark.slow]
OPTIONS = ["--out", "run", "--dashboard", "off", "--json", "--layout", "2x1"]


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def test_random_kills_lose_no_finished_model_and_leave_no_broken_one(tmp_path):
    (frame := stores([3] * 150)).to_csv(tmp_path / "train.csv", index=False)
    document = {
        "data": {"path": "train.csv", "target": "y"},
        "workload": function("group_model"),
        "sweep": {"by": "store"},
    }
    arguments, chance = ["sweep", write(tmp_path, document), *OPTIONS, "--resume"], random.Random(0)
    totals, starts, finished = frame.groupby("store")["y"].sum(), tmp_path / "started", set()

    def check_the_saved_models():
        assert not finished & set(lines_of(starts))
        models = dict(throughput.load(tmp_path / "run").models)
        assert finished <= models.keys()
        for store, (total, padding) in models.items():
            assert (total, len(padding)) == (pytest.approx(totals[store]), 300_000)
        finished.update(models)
        for path in (starts, *tmp_path.glob("worker-*")):
            path.unlink()

    for _ in range(2):
        with started(tmp_path, *arguments) as command:
            eventually(lambda: len(lines_of(starts)) > 10)
            time.sleep(chance.uniform(0, 0.1))
            worker = chance.choice(sorted(tmp_path.glob("worker-*"))).name.removeprefix("worker-")
            psutil.Process(int(worker)).kill()
            eventually(lambda: len(lines_of(starts)) > 30)
            time.sleep(chance.uniform(0, 0.1))
            command.process.kill()
            eventually(lambda: not command.family(), 20)
        check_the_saved_models()
    assert 0 < len(finished) < 150
    done = cli(*arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check_the_saved_models()
    assert len(finished) == 150


def test_setup_runs_once_in_each_worker_whatever_the_parameters(tmp_path):
    workload = function("nap") | {"setup": f"{JOBS}:count_setups"}
    document = {"workload": workload, "sweep": {"params": {"g": list(range(10))}}}
    done = cli("sweep", write(tmp_path, document), *OPTIONS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    workers = lines_of(tmp_path / "setups")
    assert len(workers) == len(set(workers)) <= 2


def test_a_worker_that_is_killed_as_it_starts_is_replaced(tmp_path):
    document = {"workload": function("nap"), "sweep": {"models": 20}}
    with started(tmp_path, "sweep", write(tmp_path, document), *OPTIONS) as command:

        def first_worker():
            """The caller starts the supervisor, that the fork server, and that the workers."""
            with suppress(psutil.Error):
                for process in psutil.Process(command.process.pid).children(recursive=True):
                    if [parent.pid for parent in process.parents()][2:3] == [command.process.pid]:
                        return process
            return None

        eventually(first_worker).kill()
        output, errors = command.process.communicate()
    assert command.process.returncode == 0, errors
    assert [row["status"] for row in json.loads(output)["candidates"]] == ["ok"] * 20


def test_workers_that_leak_are_renewed_before_their_memory_runs_out(tmp_path):
    document = {"workload": function("leak"), "sweep": {"models": 200}}
    limit = ["prlimit", f"--as={1_500_000_000}"]
    done = cli("sweep", write(tmp_path, document), *OPTIONS, cwd=tmp_path, before=limit)
    assert done.returncode == 0, done.stderr + done.stdout[:1000]
    assert len({row["score"] for row in json.loads(done.stdout)["candidates"]}) > 2


def test_a_worker_that_dies_as_its_results_arrive_costs_nothing(tmp_path, monkeypatch):
    gather, killed = distributed.Client._gather, []

    async def gather_and_kill(client, futures, *arguments, **options):
        results = await gather(client, futures, *arguments, **options)
        if not killed:
            (pid,) = (await client.run(os.getpid)).values()
            killed.append(psutil.Process(pid).kill())
            while futures[0].status == "finished":
                await asyncio.sleep(0.01)
        return results

    monkeypatch.setattr(distributed.Client, "_gather", gather_and_kill)
    # Otherwise the death could be noticed first, by the look at the workers twice a second.
    monkeypatch.setattr("throughput.remote.client._REFRESH_SECONDS", 1000)
    monkeypatch.chdir(tmp_path)
    workload = function("store_model") | {"setup": f"{JOBS}:count_setups"}
    document = {"workload": workload, "sweep": {"models": 1}}
    table = throughput.sweep(document, layout="1x1", dashboard="off").table
    assert (len(killed), table.status.tolist()) == (1, ["ok"])
    assert (tmp_path / "started").read_text().split() == ["0"]
