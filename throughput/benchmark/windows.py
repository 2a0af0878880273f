"""How long a trial must warm up and be timed, judging by the trials of its baseline.

A trial's workers first warm up, in blocks of models, and then train for a timed window. The
baseline is the layout (workers × threads) that others are compared with, and `baselines` are its
completed trials. A latency is the seconds of one model, and a worker's `rate` is its models a
second in the window.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from msgspec.structs import replace

from throughput.records.trial import Request, Trial

SHORT_SECONDS = 0.5
# A model that takes this long fills a short window by itself.
_LONG_MODEL_SECONDS = 0.6
# Models are steady if their differences would move a short window's time by no more than this.
_STEADY_SHARE = 0.05
# A warm-up's later models are at full speed if they take at most this × the timed models' time.
_SETTLED_RATIO = 1.1
# A block of warm-up models is taken to last at least this long.
_MIN_BLOCK_SECONDS = 0.1


def warms_up_at_once(baselines: Sequence[Trial]) -> bool:
    """Whether the baseline's trials show that a worker is at full speed after its first model."""
    slowdowns = []
    for trial in baselines:
        for worker in trial.workers:
            warm_up = worker.warm_up
            # A warm-up has `settled` if its models had stopped getting faster.
            if warm_up.models > 1 and warm_up.settled:
                later_latency = (warm_up.seconds - warm_up.first_seconds) / (warm_up.models - 1)
                slowdowns.append(later_latency * worker.rate)
    return bool(slowdowns) and max(slowdowns) <= _SETTLED_RATIO


def shortened(request: Request, baselines: Sequence[Trial], usable_cpus: float) -> Request:
    """Return the request with a short timed window, if the baseline's models are steady.

    Otherwise a short window would be too noisy, and the request is returned as it is.
    """
    log_seconds_by_trial = [
        [math.log(model.seconds) for worker in trial.workers for model in worker.models]
        for trial in baselines
    ]
    variances = [variance(logs) for logs in log_seconds_by_trial if len(logs) > 1]
    if not variances or request.seconds <= SHORT_SECONDS:
        return request

    baseline_latency = fmean(1 / worker.rate for trial in baselines for worker in trial.workers)
    threads_per_cpu = max(1, request.cell.layout.cpus / usable_cpus)
    expected_latency = request.usual_latency or threads_per_cpu * baseline_latency
    models_per_worker = 1 if expected_latency >= _LONG_MODEL_SECONDS else 2

    timed_models = max(models_per_worker, SHORT_SECONDS / baseline_latency)
    relative_error = math.sqrt(fmean(variances) / timed_models)
    if relative_error > _STEADY_SHARE:
        return request
    return replace(request, seconds=SHORT_SECONDS, models_per_worker=models_per_worker)


def expected_wall_seconds(request: Request, like: Trial, latency: float) -> float:
    """Estimate a request's whole time: starting and ending, warming up, and the timed window.

    `like` is an earlier trial that should take as long to start and end. `latency` is the
    expected seconds of one model.
    """
    warm_up = max(worker.warm_up.setup_seconds + worker.warm_up.seconds for worker in like.workers)
    window = max(worker.seconds for worker in like.workers)
    overhead = max(0, like.wall_seconds - warm_up - window)

    # Without a known latency, it takes a second block to see that the speed has settled.
    warm_up_blocks = 1 if request.warms_up_once or request.usual_latency else 2
    timed_models = max(request.models_per_worker, math.ceil(request.seconds / latency))
    return overhead + warm_up_blocks * max(latency, _MIN_BLOCK_SECONDS) + timed_models * latency
