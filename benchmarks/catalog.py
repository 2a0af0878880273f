"""The groups and their benchmarks. Listing them imports none of them."""

from typing import NamedTuple

MEASURED = "measured"
SIMULATED = "simulated"
BOTH = "both"
# It works on figures that were measured before.
DERIVED = "derived"


class Benchmark(NamedTuple):
    """`module` is needed only where that is not GROUP.NAME, with underscores for hyphens."""

    name: str
    kind: str
    summary: str
    module: str | None = None


class Group(NamedTuple):
    name: str
    summary: str
    benchmarks: list[Benchmark]


SEARCHES = [
    Benchmark("everyday", MEASURED, "Eleven everyday searches, against scikit-learn's"),
    Benchmark("chart", DERIVED, "Draws docs/searches.svg from the manual's table"),
    Benchmark("replay", SIMULATED, "Those searches on 16 and 64 CPUs"),
    Benchmark("start", MEASURED, "How soon a search is training"),
    Benchmark("memory", MEASURED, "A search's peak memory on 500 MB of data"),
    Benchmark("pruning", MEASURED, "prune=True, against other ways to save time"),
    Benchmark("budget-and-cache", MEASURED, "Keeping to time_budget, and a full cache's cost"),
    Benchmark("cross-validation", MEASURED, "cross_val_score, against scikit-learn's"),
]
STUDIES = [
    Benchmark("racing", MEASURED, "cross_val_score(trial=), against the plain objective"),
    Benchmark("optimize", MEASURED, "throughput.optimize, against Optuna's threads"),
]
TABLES = [
    Benchmark("groups", MEASURED, "PerGroup, against a loop over groupby"),
    Benchmark("reading", MEASURED, "Load, sweep and predict, against the obvious code"),
    Benchmark("nightly", MEASURED, "A plan from a sample, against the whole job"),
]
CLUSTER = [
    Benchmark("coordinator", MEASURED, "How busy one Dask scheduler keeps its workers"),
    Benchmark("scheduling", MEASURED, "A sweep's schedule, against a perfect one"),
]
MEASURING = [
    Benchmark("overhead", MEASURED, "A trial, against bare multiprocessing"),
    Benchmark("commands", MEASURED, "How soon commands answer, and the rate under `run`"),
    Benchmark("probe", MEASURED, "The bandwidth probe, against a C loop"),
    Benchmark("release", MEASURED, "The main job and the searches, against another commit"),
    Benchmark("grid-replay", SIMULATED, "grid and tune on a real 16-core run's trials"),
    Benchmark("causes", MEASURED, "How often grid names a planted cause"),
    Benchmark("tune", BOTH, "Which layout tune names, and how soon"),
]
ANALYSIS = [
    Benchmark("verdicts", MEASURED, "How often compare is right"),
    Benchmark("history", BOTH, "How often history finds a planted change"),
    Benchmark("ties", BOTH, "How often a sweep keeps the truly best candidate"),
    Benchmark("intervals", SIMULATED, "How often a 95% interval holds the truth"),
    Benchmark("curves", DERIVED, "Forecasts and fitted laws, on published tables"),
]
MACHINES = [
    Benchmark("gpu-search", MEASURED, "A search on an NVIDIA card, against scikit-learn's"),
    Benchmark("hardware", MEASURED, "A survey of a new machine, in 9 minutes", module="hardware"),
]

GROUPS = [
    Group("searches", "Searches, training less, and cross-validation", SEARCHES),
    Group("studies", "Optuna studies", STUDIES),
    Group("tables", "A model for each group; reading, sweeping and predicting", TABLES),
    Group("cluster", "Keeping many workers busy", CLUSTER),
    Group("measuring", "What measuring costs, the main job, naming causes, and tuning", MEASURING),
    Group("analysis", "Comparisons, ties, intervals and forecasts", ANALYSIS),
    Group("machines", "What needs other hardware", MACHINES),
]
