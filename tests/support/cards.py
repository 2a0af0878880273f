"""A machine with GPUs, on which xgboost really trains on the CPUs."""

import os
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import xgboost
from msgspec.structs import replace
from support import fake_nvml
from support.machines import machine

from throughput.system import SYSTEM
from throughput.workloads import gpu_threads

ON_PATH = str(Path(__file__).with_name("as_if_on_a_card"))
OUT_OF_MEMORY = "Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation"


def install(monkeypatch, cards=1, cores=8, **fields):
    """Return NVML's stand-in. The cores are only counted, since no worker is pinned to one."""
    read = SYSTEM.read_machine
    cpus = machine(cores).cpus
    monkeypatch.setattr(
        SYSTEM,
        "read_machine",
        lambda gpus: replace(read(gpus), cpus=cpus, quota_cpus=None, can_pin=False),
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([ON_PATH, *_python_path()]))
    monkeypatch.setattr(gpu_threads, "_require_usable_gpu", lambda: None)
    monkeypatch.setattr(gpu_threads, "_has_memory_pool", lambda: False)
    return fake_nvml.install(monkeypatch, cards, **fields)


def _python_path():
    return filter(None, [os.environ.get("PYTHONPATH")])


class Watched:
    """Notes what xgboost does in this process, and gives its card room for so many boosters.

    `unsafe` counts the rounds that began while another thread had a matrix's first use in hand.
    `boosters_taken` says how many boosters' room one takes, given its parameters.
    """

    def __init__(self, monkeypatch, room=100, round_seconds=0.002):
        self.room = room
        self.boosters_taken = lambda params: 1
        self.most_at_once = self.most_matrices = self.unsafe = self.refusals = self.rounds = 0
        self.binned = []
        self.threads = set()
        self._training = Counter()
        self._first_user = weakref.WeakKeyDictionary()
        self._matrices = weakref.WeakSet()
        lock = threading.Lock()
        update, make_booster = xgboost.Booster.update, xgboost.Booster.__init__
        predict, make_matrix = xgboost.Booster.predict, xgboost.QuantileDMatrix.__init__

        def watched_matrix(matrix, *arguments, **options):
            make_matrix(matrix, *arguments, **options)
            with lock:
                self.binned.append(options.get("nthread"))
                self._matrices.add(matrix)
                self.most_matrices = max(self.most_matrices, len(self._matrices))

        def watched_booster(booster, params=None, *arguments, **options):
            make_booster(booster, params, *arguments, **options)
            booster.size = self.boosters_taken(dict(params or {}))

        def watched_update(booster, matrix, *arguments, **options):
            thread = threading.get_ident()
            with lock:
                self.threads.add(thread)
                self.rounds += 1
                self.unsafe += self._first_user.setdefault(matrix, thread) not in (thread, None)
                if self._training.total() + booster.size > self.room:
                    self.refusals += 1
                    raise xgboost.core.XGBoostError(OUT_OF_MEMORY)
                self._training[thread] = booster.size
                self.most_at_once = max(self.most_at_once, len(self._training))
            try:
                time.sleep(round_seconds)
                update(booster, matrix, *arguments, **options)
            finally:
                with lock:
                    del self._training[thread]

        def watched_predict(booster, *arguments, **options):
            predicted = predict(booster, *arguments, **options)
            with lock:
                for matrix, user in list(self._first_user.items()):
                    if user == threading.get_ident():
                        self._first_user[matrix] = None
            return predicted

        monkeypatch.setattr(xgboost.QuantileDMatrix, "__init__", watched_matrix)
        monkeypatch.setattr(xgboost.Booster, "__init__", watched_booster)
        monkeypatch.setattr(xgboost.Booster, "update", watched_update)
        monkeypatch.setattr(xgboost.Booster, "predict", watched_predict)

    @property
    def matrices(self):
        return len(self._matrices)
