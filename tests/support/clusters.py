"""A user's cluster: real `dask scheduler` and `dask worker` processes on loopback."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
from distributed import Client, Security
from support.running import eventually

DASK = [sys.executable, "-m", "dask"]
NO_PAGES = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    """Each process has a working folder of its own. `env` is what a client needs to get in."""

    def __init__(self, folder, tls):
        self.folder, self.file, self.env = folder, folder / "scheduler.json", {}
        self.processes, self.client, self._security = {}, None, None
        if tls:
            keys = Security.temporary()
            (cert := folder / "cert.pem").write_text(keys.tls_ca_file)
            (key := folder / "key.pem").write_text(keys.tls_client_key)
            prefix = "DASK_DISTRIBUTED__COMM__"
            self.env = {f"{prefix}REQUIRE_ENCRYPTION": "true", f"{prefix}TLS__CA_FILE": str(cert)}
            for role in ("CLIENT", "SCHEDULER", "WORKER"):
                self.env[f"{prefix}TLS__{role}__CERT"] = str(cert)
                self.env[f"{prefix}TLS__{role}__KEY"] = str(key)
            self._security = keys
        self._options = ["--scheduler-file", str(self.file), *NO_PAGES]
        self._options += ["--protocol", "tls" if tls else "tcp"]

    def start_scheduler(self):
        self._start("scheduler", ["scheduler", "--host", "127.0.0.1", "--port", "0"])

    def connect(self):
        eventually(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        self.client = Client(self.address, security=self._security, set_as_default=False)

    def add_worker(self, name, threads=1, host="127.0.0.1", cpus=None, nanny=False, env=None):
        arguments = ["worker", "--name", name, "--host", host, "--nthreads", str(threads)]
        arguments += ["--local-directory", "scratch", "--nanny" if nanny else "--no-nanny"]
        self._start(name, arguments, ["taskset", "-c", str(cpus)] * (cpus is not None), env)

    def wait_for(self, workers):
        eventually(lambda: len(self.client.nthreads()) == workers)

    def address_of(self, name):
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return next(address for address, facts in workers.items() if facts["name"] == name)

    def state(self):
        """Return all that a client might leave behind or change."""

        def inside(dask_worker):
            import threading

            import psutil

            return {
                "keys": sorted(dask_worker.data),
                "children": [running.pid for running in psutil.Process().children(True)],
                "files": sorted(os.listdir(dask_worker.local_directory)),  # noqa: PTH208
                "env": {k: v for k, v in os.environ.items() if not k.startswith("KMP_")},
                "path": list(sys.path),
                "threads": [t.name for t in threading.enumerate() if "throughput" in t.name],
            }

        tasks = self.client.run_on_scheduler(lambda dask_scheduler: sorted(dask_scheduler.tasks))
        workers = self.client.run(inside).items()
        return {(address, key): state[key] for address, state in workers for key in state} | {
            "tasks": tasks
        }

    @contextmanager
    def undisturbed(self):
        """Hold another client's data on each worker, and check that the block changes nothing."""
        client, workers = self.client, list(self.client.nthreads())
        kept = [client.scatter([name], workers=[name], hash=False)[0] for name in workers]
        made = client.submit(len, "four", pure=False, workers=["a"])
        made.result()
        before = self.state()
        yield
        with suppress(AssertionError):
            eventually(lambda: self.state() == before, 20)
        after = self.state()
        assert after == before, {
            key: (before.get(key), after.get(key))
            for key in before | after
            if before.get(key) != after.get(key)
        }
        assert (client.gather(kept), made.result()) == (workers, 4)
        client.cancel([*kept, made])

    def stop(self, name):
        process = self.processes.pop(name)
        for running in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                running.kill()
        process.wait()

    def _start(self, name, arguments, before=(), env=None):
        (home := self.folder / name).mkdir(exist_ok=True)
        with (home / "log").open("w") as log:
            self.processes[name] = psutil.Popen(
                [*before, *DASK, *arguments, *self._options],
                cwd=home,
                env=os.environ | self.env | {"TMPDIR": str(home)} | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
            )


@contextmanager
def running_cluster(folder, *, tls=False, **workers):
    """Each keyword is a worker's name, with the options of `add_worker`."""
    cluster = Cluster(folder, tls)
    try:
        cluster.start_scheduler()
        for name, options in workers.items():
            cluster.add_worker(name, **options)
        cluster.connect()
        cluster.wait_for(len(workers))
        yield cluster
    finally:
        if cluster.client:
            cluster.client.close(5)
        for name in list(cluster.processes):
            cluster.stop(name)
