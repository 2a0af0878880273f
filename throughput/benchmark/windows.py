"""How long a trial must warm up and be timed, judging by the trials of its baseline."""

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
_SETTLED_RATIO = 1.1


def warms_up_at_once(baselines: Sequence[Trial]) -> bool:
    """Whether only a worker's first model has been seen to be slow."""
    ratios = [
        (own.seconds - own.first_seconds) / (own.models - 1) * worker.rate
        for trial in baselines
        for worker in trial.workers
        if (own := worker.warm_up).models > 1 and own.settled
    ]
    return bool(ratios) and max(ratios) <= _SETTLED_RATIO


def shortened(request: Request, baselines: Sequence[Trial], usable_cpus: float) -> Request:
    """Return a request with a short window, if the baseline's models are steady."""
    by_trial = [
        [math.log(model.seconds) for worker in trial.workers for model in worker.models]
        for trial in baselines
    ]
    variances = [variance(logs) for logs in by_trial if len(logs) > 1]
    if not variances or request.seconds <= SHORT_SECONDS:
        return request
    latency = fmean(1 / worker.rate for trial in baselines for worker in trial.workers)
    crowding = max(1, request.cell.layout.cpus / usable_cpus)
    models = 1 if (request.usual_latency or crowding * latency) >= _LONG_MODEL_SECONDS else 2
    timed_models = max(models, SHORT_SECONDS / latency)
    if math.sqrt(fmean(variances) / timed_models) > _STEADY_SHARE:
        return request
    return replace(request, seconds=SHORT_SECONDS, models_per_worker=models)


def expected_wall_seconds(request: Request, like: Trial, latency: float) -> float:
    """Estimate a whole trial, from one with a like start and end, and a model's `latency`."""
    warm_up = max(own.warm_up.setup_seconds + own.warm_up.seconds for own in like.workers)
    window = max(own.seconds for own in like.workers)
    around = max(0, like.wall_seconds - warm_up - window)
    blocks = 1 if request.warms_up_once or request.usual_latency else 2
    models = max(request.models_per_worker, math.ceil(request.seconds / latency))
    return around + blocks * max(latency, 0.1) + models * latency
