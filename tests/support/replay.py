"""A simulated machine that answers each request with a trial of a real run, cut to its window."""

import math
from collections import Counter
from functools import partial
from itertools import accumulate

from msgspec.structs import replace
from support.running import ROOT

from throughput import store
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.benchmark.tune_policy import TunePolicy
from throughput.experiment.read import resolve
from throughput.experiment.setup import racing_experiment

MAIN_JOB = ROOT / "reports/example-xgb"
# What that job took beyond its trials: 199 s, less 192.
START_AND_REPORT_SECONDS = 7
_FORK_SECONDS = 0.06


class Replay:
    """A layout that the run lacks takes the latencies of the nearest that it has.

    Each request takes the next of the recorded trials, beginning with the `first`. The run started
    its GPU workers as fresh processes. With `forks_gpu_workers`, they start as its others did.
    """

    def __init__(self, first=0, forks_gpu_workers=False):
        self.manifest, trials = store.read_run(MAIN_JOB)
        self._forks_gpu_workers = forks_gpu_workers
        self.machine = self.manifest.machine
        self._trials = [trial for trial in trials if not trial.fatal]
        self._turns = Counter()
        self._first = first
        self.now = 0.0

    def run(self, request):
        recorded = self._like(request)
        self._turns[request.kind, request.cell] += 1
        if recorded.status == "cut":
            cut_seconds = len(request.slots) * request.cutoff.warm_up_seconds_per_model
            around = recorded.wall_seconds - recorded.telemetry.seconds
            seconds = around + max(3, cut_seconds)
            self.now += seconds
            return replace(
                recorded,
                request=request,
                timestamp=self.now,
                wall_seconds=seconds,
            )
        workers = recorded.workers
        if request.kind in ("layout", "race"):
            count = len(request.slots) * request.streams
            workers = _cut([workers[number % len(workers)] for number in range(count)], request)
        if request.warms_up_once:
            workers = tuple(replace(own, warm_up=_one_block(own.warm_up)) for own in workers)
        window = max(own.seconds for own in workers)
        seconds = recorded.wall_seconds - _busy_seconds(recorded.workers) + _busy_seconds(workers)
        if request.cell.layout.gpus and self._forks_gpu_workers:
            seconds -= recorded.launch_seconds - _FORK_SECONDS
        self.now += seconds
        return replace(
            recorded,
            request=request,
            workers=workers,
            timestamp=self.now - window / 2,
            wall_seconds=seconds,
            threads=request.cell.layout.threads,
        )

    def _like(self, request):
        kind = "layout" if request.kind == "race" else request.kind
        layout = request.cell.layout

        def distance(trial):
            other = trial.cell.layout
            if kind != "layout":
                return abs(len(trial.request.slots) - len(request.slots))
            crowded = [own.cpus > self.machine.usable_cpus for own in (layout, other)]
            return (
                (other.gpus != layout.gpus, crowded[0] != crowded[1]),
                (other.threads > 1) != (layout.threads > 1),
                abs(math.log(other.threads / layout.threads)),
                abs(math.log(other.models_at_once / layout.models_at_once)),
            )

        trials = [trial for trial in self._trials if trial.request.kind == kind]
        if not trials:
            raise LookupError(f"the run has no trial of the kind {kind}")
        nearest = min(map(distance, trials))
        alike = [trial for trial in trials if distance(trial) == nearest]
        turn = self._turns[request.kind, request.cell]
        if request.warms_up_once or len(alike) == 1:
            return alike[(self._first + turn) % len(alike)]
        # Only a layout's first trial had no usual latency to end its warm-up.
        later = alike[1:]
        return later[(self._first + turn - 1) % len(later)] if request.usual_latency else alike[0]


def _cut(workers, request):
    """Keep the models that end before the window would close."""
    ends = [list(accumulate(model.seconds for model in own.models)) for own in workers]
    has_enough = max(own[min(len(own), request.models_per_worker) - 1] for own in ends)
    earliest = max(request.seconds, has_enough)
    close = min((end for own in ends for end in own if end >= earliest), default=math.inf)
    kept = [[end for end in own if end <= close] for own in ends]
    return tuple(
        replace(own, finished=len(times), seconds=times[-1], models=own.models[: len(times)])
        for own, times in zip(workers, kept, strict=True)
    )


def _one_block(warm_up):
    return replace(warm_up, models=1, seconds=max(0.1, warm_up.first_seconds))


def _busy_seconds(workers):
    warm_up = max(own.warm_up.setup_seconds + own.warm_up.seconds for own in workers)
    return warm_up + max(own.seconds for own in workers)


def run_policy(world, make_policy):
    """Return the trials, and for each the time at its start with the estimate of the time left."""
    log, estimates = TrialLog(), []
    policy = make_policy(log)
    run_trials(policy, [OpenRun(world, log)], lambda _, left: estimates.append((world.now, left)))
    return log.trials, estimates


def main_job(first=0, forks_gpu_workers=False):
    """Return the replayed machine, the summary of today's `grid` on it, and the estimates."""
    world = Replay(first, forks_gpu_workers)
    measure = resolve({"workload": {"kind": "xgboost"}}, "xgb", world.machine).measure
    experiment = replace(world.manifest.experiment, measure=measure)
    trials, estimates = run_policy(world, partial(GridPolicy, experiment.grid, world.machine))
    return world, summarise(replace(world.manifest, experiment=experiment), trials, None), estimates


def tuned(budget_seconds, first=0):
    world = Replay(first=first)
    experiment = racing_experiment(world.manifest.experiment, world.machine)
    end = budget_seconds - START_AND_REPORT_SECONDS
    trials, _ = run_policy(
        world, lambda log: TunePolicy(experiment.grid, world.machine, log, lambda: end - world.now)
    )
    manifest = replace(world.manifest, experiment=experiment, budget_seconds=budget_seconds)
    return world, summarise(manifest, trials, None)


def errors_from_a_quarter_on(estimates, end):
    """Return each estimate of the time left ÷ the truth, less 1."""
    return [left / (end - now) - 1 for now, left in estimates if now >= end / 4]
