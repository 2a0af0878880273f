"""Capacity plans: the layout, time, machines, memory and cost for a number of models."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from throughput.analysis.answers import rows_in
from throughput.analysis.curves import forecast
from throughput.analysis.ranking import with_enough_evidence
from throughput.analysis.results import Latency, Row, Summary
from throughput.analysis.sweep_timing import SweepTiming
from throughput.errors import InputError
from throughput.records.experiment import Limits
from throughput.records.layout import Layout, Variant
from throughput.records.machine import Offer
from throughput.stats import BETWEEN_RUN_DEVIATION, Interval, around, half_width
from throughput.units import duration, known, listing, size

# Times that differ by less than this are the same, for the purpose of choosing a layout.
_SAME_TIME = 1.01

# By this many waves the workers have fallen out of step, and each further wave adds one latency.
_WAVES = 30
_DRAWS = 100_000


class Plan(Struct, frozen=True):
    """For one kind of machine. `memory` is each machine's, and `cost` is for them all."""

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
    """One machine that was not measured. Its best case is a bound, and no forecast.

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
    """The JSON of `plan`. The best is first."""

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
        """Use the fewest machines that meet it or, if none do, that come as close as any can."""
        assert self.deadline_seconds
        quickest = self.on(self.models)
        if quickest.shipping_seconds:  # Past some number, another machine only adds its copy.
            steps = range(int(math.log(self.models, 1.02)) + 1)
            plans = map(self.on, sorted({round(1.02**step) for step in steps} | {self.models}))
            quickest = min(plans, key=lambda plan: plan.seconds)
        goal, counts = max(self.deadline_seconds, quickest.seconds), range(1, quickest.machines)
        plan = self.on(1 + bisect_left(counts, True, key=lambda n: self.on(n).seconds <= goal))

        def is_safe(machines: int) -> bool:
            interval = self.on(machines).seconds_interval
            return interval is not None and interval[1] <= (self.deadline_seconds or 0)

        if not is_safe(quickest.machines):
            return plan
        return replace(plan, safe_machines=1 + bisect_left(counts, True, key=is_safe))

    def what_if(self, offer: Offer, plan: Plan) -> WhatIf:
        """Scale the best rate of one core or one card that was measured here, with no loss."""
        machine = WhatIf(*astuple(offer))
        if offer.price and plan.price_per_hour:
            seconds = plan.seconds_per_model * plan.price_per_hour / offer.price
            machine = replace(machine, break_even_seconds_per_model=seconds)
        # For each kind of device that it has and that was measured: how many, and the best row.
        uses = []
        for count, on_gpu in ((offer.cores, False), (offer.gpus, True)):
            rows = [row for row in self.rows if bool(row.gpus) == on_gpu]
            if count and not rows:
                return machine
            if count:
                uses.append((count, max(rows, key=self._rate_of_one)))
        # Cores and cards could each train their own models.
        seconds = self.models / sum(count * self._rate_of_one(row) for count, row in uses)
        machines = math.ceil(seconds / self.deadline_seconds) if self.deadline_seconds else None
        if machines and min(map(self._least_seconds, (row for _, row in uses))) > (
            self.deadline_seconds or 0
        ):
            machines = None  # No number of machines finishes one model in time.
        models_each = math.ceil(self.models / (machines or 1))
        needs = [self._memory_on(count, row, models_each) for count, row in uses]
        needed = None if None in needs else max(filter(None, needs))
        return replace(
            machine,
            best_case_seconds=seconds,
            best_case_cost=None if offer.price is None else offer.price * seconds / 3600,
            best_case_machines=machines and min(machines, self.models),
            fits_memory=needed <= offer.memory if needed and offer.memory else None,
        )

    def _least_seconds(self, row: Row) -> float:
        """Return the time of the quickest model that was measured on this row's kind of device."""
        alike = (other for other in self.rows if bool(other.gpus) == bool(row.gpus))
        return min(other.models_at_once * (other.seconds_per_model or 0) for other in alike)

    def _memory_on(self, count: int, row: Row, models: int) -> int | None:
        """Return the memory of a row's layout, as it would be on this many cores or cards."""
        if not row.peak_memory:
            return None
        workers = row.workers * count / self._devices_of(row)
        each = row.peak_memory / row.workers
        alike = (other for other in self.rows if bool(other.gpus) == bool(row.gpus))
        lone = next((other for other in alike if other.workers == 1 and other.peak_memory), None)
        if lone and lone.peak_memory and row.workers > 1:  # The rest is shared.
            each = max(0, row.peak_memory - lone.peak_memory) / (row.workers - 1)
        return round(row.peak_memory + (max(1, workers) - row.workers) * each) + self._data_bytes(
            models
        )

    def _data_bytes(self, models: int) -> int:
        groups = self.summary.groups
        return groups.data_bytes * models // groups.count if groups else 0

    def _devices_of(self, row: Row) -> float:
        """Return the cards that a row used, or else its cores."""
        machine = self.summary.machine
        cores = machine.usable_cores if machine else self.summary.cores or row.demand
        return row.gpus or min(row.demand, cores)

    def _rate_of_one(self, row: Row) -> float:
        """Return a row's models a second for each card, or each core, that it used."""
        return 1 / (row.seconds_per_model or math.inf) / self._devices_of(row)

    def on(self, machines: int) -> Plan:
        machines = min(machines, self.models)  # Any more would have nothing to do.
        models_per_machine = -(-self.models // machines)
        row = self._choose(models_per_machine)
        assert row.seconds_per_model and self.summary.run
        data, transfer, shipping = self.summary.data, self.summary.transfer, None
        if data and transfer:  # A copy for each machine, one after another.
            shipping = machines * data.size_bytes / transfer.pair_bytes_per_second
        seconds = self._seconds(row, models_per_machine) + (shipping or 0)
        interval = None
        if row.seconds_per_model_interval:
            within = half_width(row.seconds_per_model_interval)
            interval = around(seconds, math.hypot(within, 1.96 * BETWEEN_RUN_DEVIATION))
        price, joules = self.price_per_hour, row.telemetry.gpu_joules_per_model
        cost = None if price is None else price * machines * seconds / 3600
        return Plan(
            run=self.summary.run,
            layout=row.id,
            variant=row.variant,
            machines=machines,
            seconds=seconds,
            seconds_interval=interval,
            seconds_per_model=row.seconds_per_model,
            measured=row.repeats > 0,
            memory=row.peak_memory and row.peak_memory + self._data_bytes(models_per_machine),
            cost=cost,
            cost_per_1000_models=cost and cost * 1000 / self.models,
            gpu_joules=joules and joules * self.models,
            meets_deadline=seconds <= self.deadline_seconds if self.deadline_seconds else None,
            shipping_seconds=shipping,
            taken_share=row.account.taken if row.account else None,
            price_per_hour=price,
            cost_interval=around(cost, half_width(interval)) if cost and interval else None,
        )

    def _choose(self, models: int) -> Row:
        """Take the quickest. A layout that only ties with the run's best is not given the edge."""
        best = self.summary.best_of(self.rows[0].variant)
        floor = (best.seconds_per_model or 0) if best else 0
        times = [
            self._seconds(
                replace(row, seconds_per_model=max(floor, row.seconds_per_model or 0)), models
            )
            for row in self.rows
        ]
        quickest = [
            r for r, t in zip(self.rows, times, strict=True) if t <= _SAME_TIME * min(times)
        ]
        return min(quickest, key=lambda row: row.tie_break)

    def _seconds(self, row: Row, models: int) -> float:
        spread = (row.latency.stdev or 0) / row.latency.mean if row.latency else 0
        latency = row.models_at_once * (row.seconds_per_model or 0)
        startup = (self.summary.startup_seconds or 0) + (row.startup_seconds or 0)
        if groups := self.summary.groups:  # One process reads and divides all of their rows.
            startup += groups.data_seconds * models / groups.count
        longest = self.summary.longest_seconds if isinstance(self.summary, SweepTiming) else 0
        waves = latencies_needed(models, row.models_at_once, spread)
        return startup + max(longest, latency * waves)


def ranked(plans: Sequence[Plan]) -> list[Plan]:
    """Put those that meet the deadline first, then the cheapest, the smallest and the quickest."""

    def order(plan: Plan) -> tuple[float, ...]:
        lateness = plan.seconds if plan.meets_deadline is False else 0
        return lateness, math.inf if plan.cost is None else plan.cost, plan.machines, plan.seconds

    return sorted(plans, key=order)


def candidates(
    summary: Summary, variant: str | None, layout: Layout | None, limits: Limits
) -> list[Row]:
    """Return the rows to plan with: a variant's timed ones, or the one that was asked for."""
    rows = _of_layout(summary, _variant_rows(summary, variant), layout)
    if allowed := [row for row in rows if row.is_within(limits)]:
        return allowed
    memory = min((row.peak_memory for row in rows if row.peak_memory), default=None)
    latency = min((row.latency.mean for row in rows if row.latency), default=None)
    raise InputError(
        f"no layout is known to stay within {limits}; the least memory of any is "
        f"{known(memory, size) or 'unknown'}, and the quickest model takes "
        f"{known(latency, duration) or 'an unknown time'}"
    )


def _of_layout(summary: Summary, rows: list[Row], layout: Layout | None) -> list[Row]:
    if not (timed := [row for row in rows if row.timed]):
        raise InputError("no layout was measured in this run, so there is nothing to plan with")
    if layout is None:
        # An imported table's rows were repeated as its maker chose.
        return timed if summary.source else with_enough_evidence(timed)
    if own := next((row for row in rows if row.id == layout.id and row.status != "planned"), None):
        if not own.timed:
            raise InputError(f"--layout: {layout} has no rate ({own.reason or 'it was cut short'})")
        return [own]
    if not (found := forecast(summary, rows, layout)):
        raise InputError(
            f"--layout: {layout} was not measured, and a forecast needs measured layouts on both "
            "sides of it, with no step onto sibling CPUs or oversubscription between them; "
            f"measure it, or choose from {listing([row.id for row in timed], 12)}"
        )
    return [_between(layout, *found)]


def _variant_rows(summary: Summary, wanted: str | None) -> list[Row]:
    """Match "rows=1000, max_depth=6", or as much of it as tells the variants apart."""

    def terms(text: str) -> set[str]:
        return set("".join(text.lower().split()).split(",")) - {""}

    groups = {str(rows[0].variant) or "default": rows for rows in summary.by_variant()}
    exact = [rows for name, rows in groups.items() if terms(name) == terms(wanted or "")]
    matches = exact or [rows for name, rows in groups.items() if terms(name) >= terms(wanted or "")]
    asked = re.search(r"(?:^|,)rows=([\d_]{1,15})(?:,|$)", ",".join(terms(wanted or "")))
    if asked and not matches:
        others = terms(wanted or "") - {f"rows={asked[1]}"}
        alike = [rows for name, rows in groups.items() if terms(name) >= others]
        if len({repr(rows[0].variant.params) for rows in alike}) == 1:
            return _at_size(summary, alike, int(asked[1].replace("_", "") or 0))
    if len(matches) != 1:
        choices = listing([f'"{name}"' for name in groups], 12)
        raise InputError(f"--variant: choose one of this run's variants: {choices}")
    return matches[0]


def _at_size(summary: Summary, variants: Sequence[list[Row]], wanted: int) -> list[Row]:
    """Forecast each layout that was timed at the next smaller size and the next larger one."""
    by_rows = {rows_in(summary, rows[0]): rows for rows in variants}
    if wanted in by_rows:
        return by_rows[wanted]
    if not min(by_rows) < wanted < max(by_rows) or not min(by_rows):
        sizes = listing([f"{count:,}" for count in sorted(by_rows)], 12)
        raise InputError(
            f"--variant: a forecast needs measured sizes on both sides of {wanted:,} rows, and "
            f"this run has {sizes}"
        )
    low, high = max(n for n in by_rows if n < wanted), min(n for n in by_rows if n > wanted)
    share, larger = math.log(wanted / low, high / low), {row.id: row for row in by_rows[high]}
    rows = []
    for below in by_rows[low]:
        above = larger.get(below.id)
        if above and above.timed and below.timed:
            assert above.seconds_per_model and below.seconds_per_model
            seconds = below.seconds_per_model ** (1 - share) * above.seconds_per_model**share
            row = _between(above.layout, seconds, below, above)
            rows.append(replace(row, variant=replace(above.variant, rows=wanted)))
    return rows or [Row.of(Layout(), Variant(wanted), "planned")]


def _between(layout: Layout, seconds: float, below: Row, above: Row) -> Row:
    """Make a row for a forecast. It has the wider neighbour's interval and the larger's memory."""
    intervals = [row.seconds_per_model_interval for row in (below, above)]
    widths = [half_width(interval) for interval in intervals if interval]
    mean = seconds * layout.models_at_once
    spread = (above.latency.stdev or 0) / above.latency.mean if above.latency else 0
    latency = Latency(mean, spread * mean)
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


def latencies_needed(models: int, workers: int, spread: float) -> float:
    """Return the time in mean latencies. `spread` is their standard deviation ÷ their mean.

    With no spread that is whole waves. With some, the last wave waits for its slowest model, but
    early finishers also start the next wave sooner, so it is simulated.
    """
    waves = -(-models // workers)
    if spread <= 0 or workers == 1:
        return waves
    steady = max(0, waves - _WAVES)
    return steady + float(_finishes(workers, spread)[models - steady * workers - 1])


@cache
def _finishes(workers: int, spread: float) -> np.ndarray:
    """Return the mean time at which the first n models to start have all ended, for each n."""
    shape = (max(4, _DRAWS // (workers * 2 * _WAVES)), workers, 2 * _WAVES)
    sigma = math.sqrt(math.log1p(spread**2))
    latencies = np.random.default_rng(0).lognormal(0, sigma, shape)
    latencies /= latencies.mean(axis=(0, 1))
    ends = latencies.cumsum(axis=2).reshape(len(latencies), -1)
    order = (ends - latencies.reshape(ends.shape)).argsort(axis=1, kind="stable")
    in_order = np.take_along_axis(ends, order[:, : workers * _WAVES], axis=1)
    return np.asarray(np.maximum.accumulate(in_order, axis=1).mean(axis=0))
