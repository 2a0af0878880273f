"""Capacity plans: the layout, time, machines, memory and cost for a number of models.

A plan rests on a run's `Summary`. A layout divides a machine among models, as `8x2` is 8 workers
with 2 threads each. A row has one layout's figures for one variant, which is a choice of data size
and parameters. A latency is one model's time from start to end, and seconds per model is that ÷ the
models at once. With `summary.groups`, the run timed a model for each group of the data's rows, so
the data grows with the models.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from throughput.analysis.answers import data_rows_of
from throughput.analysis.curves import forecast
from throughput.analysis.ranking import with_enough_evidence
from throughput.analysis.results import Latency, Row, Summary
from throughput.analysis.sweep_timing import SweepTiming
from throughput.errors import InputError
from throughput.records.experiment import Limits
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Offer
from throughput.stats import BETWEEN_RUN_DEVIATION, Z_95, Interval, around, half_width
from throughput.units import duration, format_if_known, listing, size

# Times that differ by less than this are the same, for the purpose of choosing a layout.
_SAME_TIME = 1.01
# In the search for the quickest number of machines, each number is this many times the last.
_MACHINES_STEP = 1.02
_SECONDS_PER_HOUR = 3600
_MAX_CHOICES_LISTED = 12

# A wave is one model on every worker. By this many waves the workers have fallen out of step, and
# each further wave adds one latency.
_WAVES = 30
# About how many latencies are drawn to simulate those waves.
_DRAWS = 100_000


class Plan(Struct, frozen=True):
    """How to train a job's models on one kind of machine, and what that takes.

    `memory` is each machine's, and `cost` is for them all. `measured` is False if the layout's
    rate is a forecast.
    """

    run: str
    layout: str
    variant: Variant
    machines: int
    seconds: float
    seconds_interval: Interval | None
    seconds_per_model: float
    measured: bool
    memory: int | None
    cost: float | None
    cost_per_1000_models: float | None
    gpu_joules: float | None
    meets_deadline: bool | None
    # The part of `seconds` that sends the data to each machine, where transfers were measured.
    shipping_seconds: float | None
    # The share of the layout's CPU time that other work took while it was measured.
    taken_share: float | None
    price_per_hour: float | None = None
    cost_interval: Interval | None = None
    # The fewest machines whose whole interval meets the deadline, if that is known and any do.
    safe_machines: int | None = None


class WhatIf(Offer, frozen=True):
    """The best case for a machine that was not measured. That is a bound, and no forecast.

    At `break_even_seconds_per_model` it would cost the same for each model as the best plan's.
    `best_case_machines` is the fewest that could meet the deadline. `fits_memory` says whether one
    of those has room for the plan's workers on all its cores or cards.
    """

    best_case_seconds: float | None = None
    best_case_cost: float | None = None
    break_even_seconds_per_model: float | None = None
    best_case_machines: int | None = None
    fits_memory: bool | None = None


class Plans(Struct, frozen=True):
    """The plans for one job, the best first. This is the JSON of the `plan` command."""

    models: int
    deadline_seconds: float | None
    plans: tuple[Plan, ...]
    warnings: tuple[str, ...]
    what_if: tuple[WhatIf, ...] = ()
    # What to run on such a machine, to replace its best case by a measurement.
    what_if_command: str | None = None


class Planner(Struct, frozen=True):
    """Plans one job on one run's kind of machine. `rows` are the layouts to choose from."""

    summary: Summary
    rows: Sequence[Row]
    models: int
    price_per_hour: float | None = None
    deadline_seconds: float | None = None

    def for_deadline(self) -> Plan:
        """Plan on the fewest machines that meet the deadline, or that come as close as any can."""
        deadline = self.deadline_seconds
        assert deadline
        quickest = self._quickest_plan()
        goal = max(deadline, quickest.seconds)

        def fewest_machines(is_enough: Callable[[int], bool]) -> int:
            """Search by bisection. If no smaller number is enough, return the quickest plan's."""
            return 1 + bisect_left(range(1, quickest.machines), True, key=is_enough)

        def meets_goal(machines: int) -> bool:
            return self.plan_on(machines).seconds <= goal

        def is_safe(machines: int) -> bool:
            interval = self.plan_on(machines).seconds_interval
            return interval is not None and interval[1] <= deadline

        plan = self.plan_on(fewest_machines(meets_goal))
        if not is_safe(quickest.machines):
            return plan
        return replace(plan, safe_machines=fewest_machines(is_safe))

    def _quickest_plan(self) -> Plan:
        """Return the plan that takes least time, on any number of machines."""
        machine_per_model = self.plan_on(self.models)
        if not machine_per_model.shipping_seconds:
            return machine_per_model

        # Past some number, another machine only adds the time to send its copy of the data.
        steps = int(math.log(self.models, _MACHINES_STEP)) + 1
        counts = {round(_MACHINES_STEP**step) for step in range(steps)} | {self.models}
        plans = (self.plan_on(machines) for machines in sorted(counts))
        return min(plans, key=lambda plan: plan.seconds)

    def what_if(self, offer: Offer, plan: Plan) -> WhatIf:
        """Return the best case on a machine that was not measured, to set beside the best `plan`.

        It scales the best measured rate of one core or one card, with no loss. There is no best
        case if the machine has a kind of device that was not measured.
        """
        result = WhatIf(*astuple(offer))
        if offer.price and plan.price_per_hour:
            break_even = plan.seconds_per_model * plan.price_per_hour / offer.price
            result = replace(result, break_even_seconds_per_model=break_even)

        # For each kind of device that the machine has: how many, and the best row on that kind.
        devices = []
        for count, on_gpu in ((offer.cores, False), (offer.gpus, True)):
            if not count:
                continue
            rows = self._rows_on(on_gpu)
            if not rows:
                return result
            devices.append((count, max(rows, key=self._rate_per_device)))

        # Cores and cards could each train their own models.
        seconds = self.models / sum(count * self._rate_per_device(row) for count, row in devices)
        machines = None
        if self.deadline_seconds:
            least_latency = min(self._least_latency(bool(row.gpus)) for _, row in devices)
            # Otherwise no number of machines finishes one model in time.
            if least_latency <= self.deadline_seconds:
                machines = math.ceil(seconds / self.deadline_seconds)

        models_per_machine = math.ceil(self.models / (machines or 1))
        needs = [self._memory_on(count, row, models_per_machine) for count, row in devices]
        memory = None if None in needs else max(need for need in needs if need)
        cost = None if offer.price is None else offer.price * seconds / _SECONDS_PER_HOUR
        return replace(
            result,
            best_case_seconds=seconds,
            best_case_cost=cost,
            best_case_machines=None if machines is None else min(machines, self.models),
            fits_memory=memory <= offer.memory if memory and offer.memory else None,
        )

    def _rows_on(self, gpu: bool) -> list[Row]:
        """Return the rows that use GPUs, or those that don't."""
        return [row for row in self.rows if bool(row.gpus) == gpu]

    def _least_latency(self, on_gpu: bool) -> float:
        """Return the time of the quickest model that was measured on one kind of device."""
        rows = self._rows_on(on_gpu)
        return min(row.models_at_once * (row.seconds_per_model or 0) for row in rows)

    def _memory_on(self, devices: int, row: Row, models: int) -> int | None:
        """Return the bytes that a row's layout would need, scaled to this many cores or cards.

        `models` is how many that machine trains. Return None if memory was not measured.
        """
        if not row.peak_memory:
            return None

        bytes_per_worker = row.peak_memory / row.workers
        lone_peaks = [
            other.peak_memory
            for other in self._rows_on(bool(row.gpus))
            if other.workers == 1 and other.peak_memory
        ]
        if lone_peaks and row.workers > 1:
            # Much of the first worker's memory is shared, so count what each further one adds.
            bytes_per_worker = max(0, row.peak_memory - lone_peaks[0]) / (row.workers - 1)

        workers = max(1, row.workers * devices / self._devices_of(row))
        workers_bytes = round(row.peak_memory + (workers - row.workers) * bytes_per_worker)
        return workers_bytes + self._data_bytes(models)

    def _data_bytes(self, models: int) -> int:
        """Return the memory for the data of this many groups' models, or 0 with no groups."""
        groups = self.summary.groups
        return groups.data_bytes * models // groups.count if groups else 0

    def _devices_of(self, row: Row) -> float:
        """Return the cards that a row used, or else its cores.

        That is at most the machine's cores, however many threads (`demand`) the row has.
        """
        machine = self.summary.machine
        cores = machine.usable_cores if machine else self.summary.cores or row.demand
        return row.gpus or min(row.demand, cores)

    def _rate_per_device(self, row: Row) -> float:
        """Return a row's models a second for each card, or each core, that it used."""
        return 1 / (row.seconds_per_model or math.inf) / self._devices_of(row)

    def plan_on(self, machines: int) -> Plan:
        """Plan the job on this many machines, with the layout that is quickest for their share."""
        machines = min(machines, self.models)  # Any more would have nothing to do.
        models_per_machine = _divide_rounding_up(self.models, machines)
        row = self._quickest_row(models_per_machine)
        assert row.seconds_per_model and self.summary.run

        shipping = self._shipping_seconds(machines)
        seconds = self._seconds(row, models_per_machine) + (shipping or 0)
        interval = None
        if row.seconds_per_model_interval:
            # The job will be another run, so allow for the noise between runs too.
            within_run = half_width(row.seconds_per_model_interval)
            interval = around(seconds, math.hypot(within_run, Z_95 * BETWEEN_RUN_DEVIATION))

        cost = None
        cost_per_1000_models = None
        if self.price_per_hour is not None:
            cost = self.price_per_hour * machines * seconds / _SECONDS_PER_HOUR
            cost_per_1000_models = cost * 1000 / self.models

        memory = row.peak_memory
        if memory:
            memory += self._data_bytes(models_per_machine)
        joules_per_model = row.telemetry.gpu_joules_per_model
        return Plan(
            run=self.summary.run,
            layout=row.id,
            variant=row.variant,
            machines=machines,
            seconds=seconds,
            seconds_interval=interval,
            seconds_per_model=row.seconds_per_model,
            # A forecast row has no repeats.
            measured=row.repeats > 0,
            memory=memory,
            cost=cost,
            cost_per_1000_models=cost_per_1000_models,
            gpu_joules=None if joules_per_model is None else joules_per_model * self.models,
            meets_deadline=seconds <= self.deadline_seconds if self.deadline_seconds else None,
            shipping_seconds=shipping,
            taken_share=row.account.taken if row.account else None,
            price_per_hour=self.price_per_hour,
            cost_interval=around(cost, half_width(interval)) if cost and interval else None,
        )

    def _shipping_seconds(self, machines: int) -> float | None:
        """Return the time to send the data to each machine in turn, if transfers were measured."""
        data = self.summary.data
        transfer = self.summary.transfer
        if not data or not transfer:
            return None
        return machines * data.size_bytes / transfer.pair_bytes_per_second

    def _quickest_row(self, models: int) -> Row:
        """Return the row that trains this many models soonest, and of equals the lightest.

        The lightest asks least of the machine. No row counts as having a better rate than the run's
        best, with which it could only tie.
        """
        best = self.summary.best_of(self.rows[0].variant)
        floor = 0.0
        if best and best.seconds_per_model:
            floor = best.seconds_per_model

        times = []
        for row in self.rows:
            floored = replace(row, seconds_per_model=max(floor, row.seconds_per_model or 0))
            times.append(self._seconds(floored, models))
        limit = _SAME_TIME * min(times)
        quickest = [row for row, time in zip(self.rows, times, strict=True) if time <= limit]
        return min(quickest, key=lambda row: row.tie_break)

    def _seconds(self, row: Row, models: int) -> float:
        """Return the time for one machine to start and to train these models at a row's layout."""
        startup = (self.summary.startup_seconds or 0) + (row.startup_seconds or 0)
        groups = self.summary.groups
        if groups:  # One process reads and divides all of their rows.
            startup += groups.data_seconds * models / groups.count

        latency = row.models_at_once * (row.seconds_per_model or 0)
        waves = latencies_needed(models, row.models_at_once, _latency_spread(row))
        # A plan from a finished sweep knows its slowest model, which no number of workers shortens.
        longest_model = self.summary.longest_seconds if isinstance(self.summary, SweepTiming) else 0
        return startup + max(longest_model, latency * waves)


def ranked(plans: Sequence[Plan]) -> list[Plan]:
    """Sort plans: those that meet the deadline first, then by cost, machines and time."""

    def order(plan: Plan) -> tuple[float, ...]:
        lateness = plan.seconds if plan.meets_deadline is False else 0
        cost = math.inf if plan.cost is None else plan.cost
        return lateness, cost, plan.machines, plan.seconds

    return sorted(plans, key=order)


def rows_to_plan_with(
    summary: Summary, variant: str | None, layout: Layout | None, limits: Limits
) -> list[Row]:
    """Return the rows to plan with: a variant's timed ones, or that of the `layout` asked for.

    Raise `InputError` if none is known to stay within the limits.
    """
    rows = _rows_for_layout(summary, _variant_rows(summary, variant), layout)
    allowed = [row for row in rows if row.is_within(limits)]
    if allowed:
        return allowed
    memory = min((row.peak_memory for row in rows if row.peak_memory), default=None)
    latency = min((row.latency.mean for row in rows if row.latency), default=None)
    raise InputError(
        f"no layout is known to stay within {limits}; the least memory of any is "
        f"{format_if_known(memory, size) or 'unknown'}, and the quickest model takes "
        f"{format_if_known(latency, duration) or 'an unknown time'}"
    )


def _rows_for_layout(summary: Summary, rows: list[Row], layout: Layout | None) -> list[Row]:
    """Narrow a variant's rows to that of `layout`, which is forecast if it was not measured.

    With no `layout`, return all the rows that were timed, less those with too few repeats to trust.
    """
    timed = [row for row in rows if row.timed]
    if not timed:
        raise InputError("no layout was measured in this run, so there is nothing to plan with")
    if layout is None:
        # An imported table's rows were repeated as its maker chose.
        return timed if summary.source else with_enough_evidence(timed)

    tried = next((row for row in rows if row.id == layout.id and row.status != "planned"), None)
    if tried:
        if not tried.timed:
            reason = tried.reason or "it was cut short"
            raise InputError(f"--layout: {layout} has no rate ({reason})")
        return [tried]

    prediction = forecast(summary, rows, layout)
    if not prediction:
        raise InputError(
            f"--layout: {layout} was not measured, and a forecast needs measured layouts on both "
            "sides of it, with no step onto sibling CPUs or oversubscription between them; "
            f"measure it, or choose from {listing([row.id for row in timed], _MAX_CHOICES_LISTED)}"
        )
    seconds, below, above = prediction
    return [_forecast_row(layout, seconds, below, above)]


def _variant_rows(summary: Summary, wanted: str | None) -> list[Row]:
    """Return the rows of the variant that the user named, as in "rows=1000, max_depth=6".

    As much of the name as tells the variants apart is enough. A number of rows that was not
    measured is forecast from the sizes on either side.
    """
    variants = {str(rows[0].variant) or "default": rows for rows in summary.by_variant()}
    wanted_terms = _terms(wanted or "")

    def having(terms: set[str]) -> list[list[Row]]:
        return [rows for name, rows in variants.items() if _terms(name) >= terms]

    exact = [rows for name, rows in variants.items() if _terms(name) == wanted_terms]
    matches = exact or having(wanted_terms)

    size_match = re.search(r"(?:^|,)rows=([\d_]{1,15})(?:,|$)", ",".join(wanted_terms))
    if size_match and not matches:
        digits = size_match[1]
        other_sizes = having(wanted_terms - {f"rows={digits}"})
        have_same_params = len({repr(rows[0].variant.params) for rows in other_sizes}) == 1
        if have_same_params:
            return _rows_at_size(summary, other_sizes, int(digits.replace("_", "") or 0))

    if len(matches) != 1:
        choices = listing([f'"{name}"' for name in variants], _MAX_CHOICES_LISTED)
        raise InputError(f"--variant: choose one of this run's variants: {choices}")
    return matches[0]


def _terms(variant_name: str) -> set[str]:
    """Split a variant's name at its commas, ignoring case and white space."""
    compact = "".join(variant_name.lower().split())
    return set(compact.split(",")) - {""}


def _rows_at_size(summary: Summary, variants: Sequence[list[Row]], wanted: int) -> list[Row]:
    """Forecast the table for `wanted` rows of data, from variants that differ only in size.

    Each layout that was timed at the next smaller size and the next larger one is interpolated on
    logs. If none was, the result is one row with no time.
    """
    by_size = {data_rows_of(summary, rows[0]): rows for rows in variants}
    if wanted in by_size:
        return by_size[wanted]
    if not 0 < min(by_size) < wanted < max(by_size):
        sizes = listing([f"{count:,}" for count in sorted(by_size)], _MAX_CHOICES_LISTED)
        raise InputError(
            f"--variant: a forecast needs measured sizes on both sides of {wanted:,} rows, and "
            f"this run has {sizes}"
        )

    smaller = max(count for count in by_size if count < wanted)
    larger = min(count for count in by_size if count > wanted)
    # How far the wanted size is along the way from the smaller to the larger.
    share = math.log(wanted / smaller, larger / smaller)
    larger_rows = {row.id: row for row in by_size[larger]}

    rows = []
    for below in by_size[smaller]:
        above = larger_rows.get(below.id)
        if above and above.timed and below.timed:
            assert above.seconds_per_model and below.seconds_per_model
            seconds = below.seconds_per_model ** (1 - share) * above.seconds_per_model**share
            row = _forecast_row(above.layout, seconds, below, above)
            rows.append(replace(row, variant=replace(above.variant, rows=wanted)))
    return rows or [Row.of(Layout(), Variant(wanted), "planned")]


def _forecast_row(layout: Layout, seconds: float, below: Row, above: Row) -> Row:
    """Make a row for a forecast of `seconds` per model, between two measured rows.

    It has the wider of their two intervals, and the other figures of the row `above`.
    """
    intervals = [row.seconds_per_model_interval for row in (below, above)]
    widths = [half_width(interval) for interval in intervals if interval]
    mean = seconds * layout.models_at_once
    latency = Latency(mean, stdev=_latency_spread(above) * mean)
    return Row.of(
        layout,
        above.variant,
        seconds_per_model=seconds,
        seconds_per_model_interval=around(seconds, max(widths)) if len(widths) == 2 else None,
        oversubscription=above.oversubscription,
        latency=latency,
        startup_seconds=above.startup_seconds,
        peak_memory=above.peak_memory,
        account=above.account,
    )


def _latency_spread(row: Row) -> float:
    """Return the standard deviation of a row's latencies ÷ their mean, or 0 if that is unknown."""
    if not row.latency:
        return 0
    return (row.latency.stdev or 0) / row.latency.mean


def _divide_rounding_up(total: int, parts: int) -> int:
    return (total + parts - 1) // parts


def latencies_needed(models: int, workers: int, spread: float) -> float:
    """Return how long workers take to train some models, in units of the mean latency.

    `spread` is the latencies' standard deviation ÷ their mean. With no spread, the time is a whole
    number of waves, each being one model on every worker. With some, the last wave waits for its
    slowest model, but early finishers also start the next wave sooner, so it is simulated.
    """
    waves = _divide_rounding_up(models, workers)
    if spread <= 0 or workers == 1:
        return waves

    steady_waves = max(0, waves - _WAVES)
    simulated_models = models - steady_waves * workers
    return steady_waves + float(_simulated_finishes(workers, spread)[simulated_models - 1])


@cache
def _simulated_finishes(workers: int, spread: float) -> np.ndarray:
    """Return the mean time at which the first n models to start have all ended, for each n.

    Each worker trains one model after another, with log-normal latencies whose mean is 1.
    """
    models_per_worker = 2 * _WAVES  # A lucky worker gets through more than its share.
    simulations = max(4, _DRAWS // (workers * models_per_worker))
    sigma = math.sqrt(math.log1p(spread**2))
    generator = np.random.default_rng(0)
    latencies = generator.lognormal(0, sigma, (simulations, workers, models_per_worker))
    latencies /= latencies.mean(axis=(0, 1))

    ends = latencies.cumsum(axis=2).reshape(simulations, -1)
    starts = ends - latencies.reshape(ends.shape)
    first_to_start = starts.argsort(axis=1, kind="stable")[:, : workers * _WAVES]
    ends_in_order = np.take_along_axis(ends, first_to_start, axis=1)
    all_ended = np.maximum.accumulate(ends_in_order, axis=1)
    return np.asarray(all_ended.mean(axis=0))
