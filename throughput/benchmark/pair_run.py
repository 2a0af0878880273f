"""Measures two experiments in turn on this machine, each into an ordinary run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from uuid import uuid4

from msgspec.structs import replace as changed

from throughput import store
from throughput.benchmark.compare_policy import ComparePolicy, Side, shared_cells
from throughput.benchmark.grid_run import Measuring, inspect_subject, manifest_of, share
from throughput.errors import InputError, located
from throughput.experiment.setup import ExperimentSetup
from throughput.local.executor import scratch_folder, start_host, writing_scratch
from throughput.observer import Observer
from throughput.records.trial import Request


def run_pair(
    setups: Sequence[ExperimentSetup], threshold: float, out: Path | None, observer: Observer
) -> list[Path]:
    """Return the two runs' folders."""
    if not shared_cells(*(setup.experiment for setup in setups)):
        raise InputError("the two experiments share no layout; give them the same [[grid]]")
    pairing, sides, executors, writers, beginnings = uuid4().hex, [], [], [], []
    with ExitStack() as stack:
        stack.enter_context(writing_scratch())
        for setup, letter in zip(setups, "ab", strict=True):
            name = f"{setup.experiment.name}-{letter}"
            writer = stack.enter_context(store.write_run(out and out / letter, name, resume=False))
            scratch = stack.enter_context(scratch_folder())
            with located(setup.source):
                start, data = monotonic(), setup.read_data()
                reading_seconds = monotonic() - start
                executor = stack.enter_context(start_host(setup.machine, scratch, None))
                data, inspection = inspect_subject(setup, data, scratch)
            manifest = changed(
                manifest_of(setup, data.summary if data else None, inspection, None),
                pairing=pairing,
            )
            measuring = Measuring(manifest, inspection, writer, start)
            work = measuring.work(replace(setup.loader, data=share(data, scratch)))
            del data
            beginnings.append((measuring, reading_seconds, executor.prepare(work)))
            sides.append(Side(setup.experiment, measuring.log, inspection.gpu_problem))
            executors.append(executor)
            writers.append(writer)

        policy = ComparePolicy(sides, setups[0].machine, threshold)
        for measuring, reading_seconds, importing_seconds in beginnings:
            measuring.begin(reading_seconds, importing_seconds)
        for number, step in policy.steps():
            if isinstance(step, Request):
                title = sides[number].experiment.title(step.cell)
                doing = f"{title} of {'AB'[number]}, pair {step.repeat + 1}"
                observer.trial(doing, policy.seconds_left())
                step = executors[number].run(step)
            writers[number].append(step)
            sides[number].log.add(step)
        return [writer.folder for writer in writers]
