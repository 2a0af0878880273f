"""Models for the `function` workload that do one thing each."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import locket
import psutil

COMPILED = []


def nap(job):
    time.sleep(job.params.get("seconds", 0.02))
    return job.index


def nap_longer_now_and_then(job):
    time.sleep(0.2 if job.index % 20 == 19 else 0.015)


def nap_and_tell(job):
    """Create a file once a trial is well under way."""
    if job.index == 8:
        Path("under way").touch()
    nap(job)


def note(job):
    """Write down what this worker sees."""
    import numpy as np

    seen = {
        "cpus": psutil.Process().cpu_affinity(),
        "threads": job.threads,
        "device": job.device,
        "env": dict(os.environ),
        "random": np.random.random(),
    }
    Path(job.params["folder"], f"{os.getpid()}.json").write_text(json.dumps(seen))
    nap(job)


def misbehave(job):
    """Go wrong in the way that FAULT names, after a few good models."""
    fault = os.environ.get("FAULT") if job.index > 1 else None
    if fault == "raise":
        raise ValueError("no such column")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "die when done":
        from distributed import get_worker

        get_worker().handlers["get_data"] = lambda **_: os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exit":
        sys.exit(3)
    if fault == "quit":
        print("last words", flush=True)
        os._exit(7)
    if fault == "hang":
        time.sleep(1000)
    if fault == "hold the GIL":
        ctypes.PyDLL(None).sleep(1000)
    if fault == "kill the fork server":
        os.kill(os.getppid(), signal.SIGKILL)
    nap(job)


def slow_with_threads(job):
    end = time.monotonic() + (0.02 if job.threads == 1 else 0.4)
    while time.monotonic() < end:
        pass


def leave_a_daemon(job):
    """Start a process that detaches itself, then hang if a file says so."""
    if job.index == 0:
        subprocess.run(["sh", "-c", "setsid sleep 1000 &"], check=True)
    if Path("hang").exists():
        Path("hanging").touch()
        time.sleep(1000)
    nap(job)


def fill_the_disk(job):
    if Path("full").exists():
        with Path("/dev/full").open("wb", buffering=0) as file:
            file.write(b"model")
    nap(job)


def mapped_bytes(job):
    """Return how much of the data this worker holds for itself alone, having read all of it."""
    job.X.sum()
    text = Path("/proc/self/smaps").read_text()
    address = job.X.ctypes.data
    for mapping in text.split("VmFlags")[:-1]:
        head = next(line for line in mapping.splitlines() if "-" in line.split(" ")[0])
        low, high = (int(edge, 16) for edge in head.split()[0].split("-"))
        if low <= address < high:
            return int(mapping.split("Anonymous:")[1].split()[0]) * 1024
    return None


def first_label(job):
    """The contract's model: its score depends on the data, the parameters and the index."""
    if job.params["size"] < 0:
        raise ValueError("size is negative")
    nap(job)
    return float(job.state + job.params["size"] * job.index)


def first_label_setup(job):
    return job.y[0]


def wait_at_gate(job):
    """Hold every worker until the gate file exists, and a second worker until it says 1."""
    from distributed import get_worker

    gate, needed = Path(job.params["gate"]), "1" if "#2" in get_worker().name else ""
    while not gate.exists() or needed not in gate.read_text():
        time.sleep(0.05)
    nap(job)


def store_model(job):
    """One of many different models. It notes each start, and some indices go wrong."""
    with Path("started").open("a") as file:
        file.write(f"{job.index}\n")
    faults = job.params.get("faults", {})
    first_try = Path("started").read_text().split().count(str(job.index)) == 1
    fault = faults.get(str(job.index))
    if fault == "raise":
        raise ValueError("no such store")
    if fault == "crash" or (fault == "crash once" and first_try):
        ctypes.string_at(0)
    if fault == "hang" or (Path("hang").exists() and len(Path("started").read_text().split()) > 6):
        time.sleep(1000)
    return nap(job) + job.state


def count_setups(job):
    with Path("setups").open("a") as file:
        file.write(f"{os.getpid()}\n")
    return 0.5


def take_turns(job):
    with locket.lock_file(job.params["lock"]):
        time.sleep(0.1)
    time.sleep(0.002)  # So that the lock goes round.


def compile_once(job):
    if job.threads > 1 and not COMPILED:
        COMPILED.append(time.sleep(3.5))
    nap(job)


def nap_by_host(job):
    """Take as long as the host's own NAP variable says."""
    time.sleep(float(os.environ["NAP"]))
    return float(job.y.sum())


def nap_and_upset(job):
    """Once for each layout, have this worker sent the signal that `signal` names, in mid-window."""
    from distributed import get_worker

    mark = Path(f"upset {get_worker().name.split()[0]}")
    if not mark.exists() and job.index == 12:
        mark.touch()
        if job.params["signal"] == "STOP":
            subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), getattr(signal, f"SIG{job.params['signal']}"))
    nap(job)


def fail_if_told(job):
    if Path("fail").exists():
        raise ValueError("told to")
    nap(job)


def group_model(job):
    """Note each start, and return a model that is large enough for a kill to cut its write."""
    with Path("started").open("a") as file:
        file.write(f"{job.group}\n")
    Path(f"worker-{os.getpid()}").touch()
    nap(job)
    return job.frame["y"].sum(), bytes(300_000)


LEAKED = []


def leak(job):
    LEAKED.append(bytearray(b"x") * 20_000_000)
    return os.getpid()


def hang_at_three(job):
    time.sleep(60 if job.index == 3 else 0.3)


def note_stream(job):
    """Write down which thread of which process has which state."""
    name = f"{job.device} {os.getpid()} {threading.get_ident()} {id(job.state)}"
    Path(job.params["folder"], name).touch()
    nap(job)


def new_state(job):
    return object()


def count_rows(job):
    return len(job.frame)
