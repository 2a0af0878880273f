"""`grid`, `tune`, `compare` and `probe` on this machine. Each is a policy on the trial loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from uuid import uuid4

from throughput.analysis.bandwidth import Probe, summarise_probe
from throughput.analysis.results import Summary
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.compare_policy import ComparePolicy, Side, shared_cells
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.hosts import Host, LocalHost
from throughput.benchmark.probe_policy import TIMEOUT_SECONDS, ProbePolicy
from throughput.benchmark.setup import BenchmarkSetup
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.errors import InputError, located
from throughput.experiment.setup import ExperimentSetup
from throughput.local.dashboard import listening, publish
from throughput.local.inspection import inspect_here
from throughput.local.supervisor import Work, writing_scratch
from throughput.machine.resources import this_machine
from throughput.observer import Observer
from throughput.records.experiment import XgboostSpec
from throughput.records.layout import Layout
from throughput.store import write_run
from throughput.workloads.loader import WorkloadLoader

# From the run so far, the trial now running, the seconds spent and those left, to HTML.
DrawPage = Callable[[Summary, str, float, float], str]

# The share of a run's time that its live page may take. Only thousands of layouts reach it.
_MAX_DRAWING_SHARE = 0.05


def dry_run(setup: ExperimentSetup) -> Summary:
    """Check everything that a run would, and return what is known without measuring."""
    with located(setup.source):
        data, found = inspect_here(setup, setup.read_data())
    manifest = setup.manifest(data.summary if data else None, found.environment, found.fingerprint)
    policy = GridPolicy(setup.experiment.grid, setup.machine, TrialLog(), 0, found.gpu_problem)
    return summarise(manifest, policy.known_skips, run=None)


def run_grid(
    setup: ExperimentSetup,
    out: Path | None,
    resume: bool,
    dashboard: str | None,
    observer: Observer,
    draw_page: DrawPage,
) -> Path:
    """Measure what the run still lacks, and return its folder. With a budget, this is `tune`."""
    with ExitStack() as stack:
        writer = stack.enter_context(write_run(out, setup.experiment.name, resume))
        listener = stack.enter_context(listening(dashboard))
        benchmark = BenchmarkSetup(setup)
        if listener:
            observer.dashboard(listener.link)
        stack.enter_context(writing_scratch())
        host = LocalHost(stack, setup.machine, listener)
        benchmark.inspect(host)
        policy, run = benchmark.prepare(host, writer)
        observer.began(writer.folder)
        drawing_seconds = 0.0

        def announce(title: str, seconds_left: float) -> None:
            """Draw the live page now, between two trials, and never during one."""
            nonlocal drawing_seconds
            observer.progress(title, seconds_left)
            spent, start = sum(trial.wall_seconds for trial in run.log.trials), monotonic()
            if listener and drawing_seconds <= 1 + _MAX_DRAWING_SHARE * spent:
                summary = summarise(benchmark.manifests[host], run.log.trials, str(writer.folder))
                publish(host.scratch, draw_page(summary, title, spent, seconds_left))
                drawing_seconds += monotonic() - start

        run_trials(policy, [run], announce)
        return writer.folder


def run_pair(
    setups: Sequence[ExperimentSetup], threshold: float, out: Path | None, observer: Observer
) -> list[Path]:
    """Measure two experiments in turn, each into an ordinary run, and return the two folders."""
    if not shared_cells(*(setup.experiment.grid for setup in setups)):
        raise InputError("the two experiments share no layout; give them the same [[grid]]")
    pairing, checked, runs, sides = uuid4().hex, [], [], []
    with ExitStack() as stack:
        stack.enter_context(writing_scratch())
        # Both are checked before either run is begun, so that a mistake leaves no folder.
        for setup, letter in zip(setups, "ab", strict=True):
            name = f"{setup.experiment.name}-{letter}"
            writer = stack.enter_context(write_run(out and out / letter, name, resume=False))
            benchmark, host = BenchmarkSetup(setup), LocalHost(stack, setup.machine)
            benchmark.inspect(host, pairing=pairing)
            checked.append((benchmark, host, writer))
        for benchmark, host, writer in checked:
            policy, run = benchmark.prepare(host, writer)
            runs.append(run)
            sides.append(Side(policy.grid, run.log, policy.gpu_problem))
        run_trials(ComparePolicy(sides, setups[0].machine, threshold), runs, observer.progress)
        return [writer.folder for _, _, writer in checked]


def probe_here(sizes: Sequence[int], counts: Sequence[str], observer: Observer) -> Probe:
    with ExitStack() as stack:
        return probe_host(LocalHost(stack, this_machine()), sizes, counts, observer)


def probe_host(
    host: Host, sizes: Sequence[int], counts: Sequence[str], observer: Observer
) -> Probe:
    machine, log = host.machine(), TrialLog()
    policy = ProbePolicy(machine, log, sizes, counts)
    # The report names the BLAS and OpenMP builds that the usual workload would load.
    usual = host.inspect(WorkloadLoader(XgboostSpec(), Path.cwd()), [], None, TIMEOUT_SECONDS)
    host.prepare(Work(None, (Layout(),)))
    run_trials(policy, [OpenRun(host, log)], observer.progress)
    return summarise_probe(machine, usual.environment, log.trials, policy.notes)
