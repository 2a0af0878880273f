"""Models whose limit is known, for `causes.py` and `tune.py`."""

import fcntl
import hashlib
import time

import numpy as np

BUFFER = bytes(32 * 1024)


def compute(job):
    for _ in range(400):
        hashlib.blake2b(BUFFER).digest()


def serial(job):
    return sum(number * number for number in range(2_000_000))


def sleep(job):
    time.sleep(0.02)


def locked(job):
    with open(__file__) as file:  # noqa: PTH123
        fcntl.flock(file, fcntl.LOCK_EX)
        compute(job)


def arrays(job):
    return np.ones((3, job.params["mebibytes"] * 2**20 // 24))


def stream(job):
    a, b, c = job.state
    for _ in range(max(1, 400 // job.params["mebibytes"])):
        np.add(a, b, out=c)
