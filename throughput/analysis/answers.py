"""A run's answers in plain words: the layout to use, and the two limits that it looks for."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import get_args

from msgspec.structs import replace

from throughput.analysis.cache_or_bandwidth import is_cache_or_bandwidth
from throughput.analysis.results import (
    GOOD_EFFICIENCY,
    NEIGHBOUR_MARGIN,
    ONE_ROUND_MARGIN,
    Answer,
    Answers,
    BesideLoad,
    Row,
    Summary,
    Verdict,
)
from throughput.analysis.verdict import POOR_EFFICIENCY
from throughput.records.experiment import CommandSpec
from throughput.records.layout import Layout
from throughput.stats import BETWEEN_RUN_DEVIATION, Interval, around, half_width
from throughput.system import SYSTEM
from throughput.units import bandwidth, figure, listing, plural, ratio_figure, span

# Oversubscription hurts if it surely costs more than the first. It is harmless if it costs less
# than that, and can't cost more than the second.
HARMFUL_RATIO, MAX_HARMLESS_RATIO = 1.1, 1.25
# A layout with this share of the cores busy shows what the full machine would.
_FULL_SHARE = 0.75
_NOTABLE_GAP = 2
_MORE_REPEATS = 10
_OTHER_CAUSES = {
    "shared-cache": "they push each other out of the cache",
    "waiting": "they wait, as for a lock or a disk",
    "cpu-quota": "of the CPU quota",
    "slow-cores": "some are on slower cores",
    "hyperthreading": "they share cores",
}


def with_answers(summary: Summary) -> Summary:
    per_variant = [
        Answers(
            _layout(summary, rows),
            _oversubscription(summary, rows),
            _bandwidth(summary, rows),
            variant=rows[0].variant,
        )
        for rows in summary.by_variant()
    ]
    if len(per_variant) == 1:
        return replace(summary, answers=replace(per_variant[0], variant=None))
    overall = Answers(
        _layouts_of_all(summary, per_variant),
        _worst_of(per_variant, "oversubscription"),
        _worst_of(per_variant, "memory_bandwidth"),
        _data_size(summary, per_variant),
    )
    return replace(summary, answers=overall, variant_answers=tuple(per_variant))


def in_words(layout: Layout) -> str:
    words = f"{plural(layout.workers, 'worker')} with {plural(layout.threads, 'thread')}"
    words += " each" if layout.workers > 1 else ""
    words += f" on {plural(layout.gpus, 'GPU')}" if layout.gpus else ""
    if layout.streams > 1:
        words += f", training {layout.streams} models at once"
        words += " each" if layout.workers > 1 else ""
    return words


def best_sentence(summary: Summary, best: Row) -> str:
    assert best.seconds_per_model
    within = f" within {summary.limits}" if str(summary.limits) else ""
    sentence = (
        f"The best layout{within} is {best.id} ({in_words(best.layout)}): "
        f"{figure(best.seconds_per_model)} s a model"
    )
    if best.boost and best.id != summary.baseline:
        interval = span(best.boost_interval, ratio_figure)
        sentence += f", {ratio_figure(best.boost)} times as fast as {summary.baseline}"
        sentence += f" (95% interval {interval})" if interval else ""
    return f"{sentence}."


def _layout(summary: Summary, rows: Sequence[Row]) -> Answer:
    failed = [row.id for row in rows if row.status in ("failed", "timeout")]
    if not (best := summary.best_of(rows[0].variant)):
        if failed and not any(row.status == "ok" for row in rows):
            return Answer(f"Every layout that was tried failed: {listing(failed)}.")
        if str(summary.limits) and any(row.timed for row in rows):
            return Answer(f"No layout that was tried stays within {summary.limits}.")
        return Answer("No layout has been measured.")
    sentences = [best_sentence(summary, best), *_beside_the_best(summary, rows, best)]
    if _should_try_streams(summary, rows):
        sentences.append("The GPU may be faster with streams, which were not tried.")
    if failed:
        sentences.append(f"But {listing(failed)} failed, and might have been faster.")
    if summary.groups:
        sentences.append(f'In your own code, give PerGroup layout="{best.id}".')
        words = ["sweep", summary.experiment_file or "EXPERIMENT", "--layout", best.id]
        return Answer(" ".join(sentences), SYSTEM.command_line(["throughput", *words]))
    if best.streams > 1:  # `throughput run` can't give a program streams.
        sentences.append(f'In your own code, give a search or a sweep layout="{best.id}".')
        return Answer(" ".join(sentences))
    if isinstance(summary.workload, CommandSpec):
        program = "YOUR_COMMAND"
    else:
        program = "python YOUR_SCRIPT.py"
        if not best.gpus:
            sentences.append(
                f"In your own code, that is n_jobs={best.workers} for the search or the loop, and "
                f"n_jobs={best.threads} for each model."
            )
    command = f"throughput run --layout {SYSTEM.quoted(best.id)} -- {program}"
    return Answer(" ".join(sentences), command)


def _beside_the_best(summary: Summary, rows: Sequence[Row], best: Row) -> Iterator[str]:
    ids = next(chosen.ties for chosen in summary.best if chosen.variant == best.variant)
    if ties := [row for row in rows if row.id in ids]:
        is_lightest = all(best.tie_break <= row.tie_break for row in ties)
        why = ", and asks least of the machine" if is_lightest else ""
        yield f"It ties with {listing(ids)}{why}."
    gpu, cpu = (
        max((r for r in rows if r.timed and bool(r.gpus) == on_gpu), key=_speed, default=None)
        for on_gpu in (True, False)
    )
    if gpu and cpu:
        yield (
            f"The fastest GPU layout, {gpu.id}, is {ratio_figure(gpu.speed / cpu.speed)} times as "
            f"fast as the fastest CPU layout, {cpu.id}."
        )
    slowest = min((row for row in rows if row.status == "ok"), key=_speed)
    if slowest.id != summary.baseline and best.speed >= _NOTABLE_GAP * slowest.speed:
        yield f"The slowest, {slowest.id}, takes {_times_as_long(slowest, best)}."


def _should_try_streams(summary: Summary, rows: Sequence[Row]) -> bool:
    has_gpu = any(row.timed and row.gpus for row in rows)
    can_have_them = not summary.source and not isinstance(summary.workload, CommandSpec)
    return has_gpu and can_have_them and all(row.streams == 1 for row in rows)


def _speed(row: Row) -> float:
    return row.speed


def _times_as_long(row: Row, reference: Row) -> str:
    text = f"{ratio_figure(reference.speed / row.speed)} times as long"
    if row.estimated_seconds_per_model:
        return f"an estimated {figure(reference.speed / row.speed, 2)} times as long"
    return f"over {text}" if row.bound else text


def _oversubscription(summary: Summary, rows: Sequence[Row]) -> Answer:
    on_cpu = [row for row in rows if row.status == "ok" and not row.gpus]
    crowded = sorted((row for row in on_cpu if row.is_oversubscribed), key=_speed)
    within = [row for row in on_cpu if row.timed and not row.is_oversubscribed]
    cpus = summary.machine.whole_cpus if summary.machine else summary.cpus
    if not cpus:
        return Answer("Not tested: the machine's CPUs are not known.", verdict="not-measured")
    if not crowded or not within:
        which = "more threads than" if not crowded else "a time and no more threads than"
        text = f"Not tested: no layout that was measured had {which} the {plural(cpus, 'CPU')}."
        layouts = Layout(cpus), Layout(2 * cpus), Layout(max(2, cpus), cpus)
        # Where nothing enforces a quota, more threads would take other jobs' CPUs.
        can_be_tried = not summary.machine or summary.machine.enforces_quota
        command = _grid_command(summary, layouts) if can_be_tried else None
        return Answer(text, command, "not-measured")
    fastest = max(within, key=_speed)

    def described(row: Row) -> str:
        reference = compared_with(summary, row, within)
        return (
            f"At {row.id}, with {row.demand} threads on {plural(cpus, 'CPU')}, the work takes "
            f"{_times_as_long(row, reference)} as at {reference.id}."
        )

    costs = {row.id: _cost(summary, row, within) for row in crowded}
    harmful = [row for row in crowded if is_harmful(*costs[row.id])]
    harmless = [row for row in crowded if not row.bound and is_harmless(*costs[row.id])]
    if harmful:
        sentences = ["Yes.", described(harmful[0])]
        if as_fast := [row.id for row in harmless if _like(row, within) is fastest]:
            sentences.append(f"It does no harm at {listing(as_fast)}.")
        best = summary.best_of(rows[0].variant)
        if best and best in crowded:
            sentences.append(
                f"So use {best.id}, and measure any other such layout before you use it."
            )
        else:
            sentences.append(f"Keep workers × threads within {cpus}.")
        return Answer(" ".join(sentences), verdict="limits")
    if unsure := next((row for row in crowded if row not in harmless), None):
        text = f"Unclear. {described(unsure)} That is within the noise of this run."
        pair = _like(unsure, within).layout, unsure.layout
        return Answer(text, _grid_command(summary, pair, _MORE_REPEATS), "unclear")
    untried = all(row.threads == 1 for row in crowded) and cpus > 1
    caveat = " Models with several threads each were not tried, and often suffer far more."
    text = f"No. {described(crowded[0])}{caveat if untried else ''}"
    return Answer(text, verdict="does-not-limit")


def compared_with(summary: Summary, row: Row, within: Sequence[Row]) -> Row:
    """Return the layout beside which to quote the cost of an oversubscribed one.

    `within` are those with no more threads than CPUs. Harm is quoted against the fastest of them.
    """
    if is_harmful(*_cost(summary, row, within)):
        return max(within, key=_speed)
    return _like(row, within)


def _like(row: Row, within: Sequence[Row]) -> Row:
    """Compare with the same threads if possible, so that their own overhead is left out."""
    same_threads = [other for other in within if other.threads == row.threads]
    return max(same_threads or within, key=_speed)


def _cost(summary: Summary, row: Row, within: Sequence[Row]) -> tuple[float, Interval]:
    like = _like(row, within)
    ratio = like.speed / row.speed
    widths = _uncertainty(summary, row), _uncertainty(summary, like)
    return ratio, around(ratio, math.hypot(*widths))


def is_harmful(ratio: float, interval: Interval) -> bool:
    """`ratio` is an oversubscribed layout's time ÷ that of one that is not."""
    return ratio > HARMFUL_RATIO and interval[0] > 1


def is_harmless(ratio: float, interval: Interval) -> bool:
    return ratio <= HARMFUL_RATIO and interval[1] <= MAX_HARMLESS_RATIO


def _uncertainty(summary: Summary, row: Row) -> float:
    """Return the half-width of a row's speed, on the log scale."""
    if row.id == summary.baseline and row.boost:
        return 0
    interval = row.boost_interval or row.seconds_per_model_interval
    return half_width(interval) if interval else BETWEEN_RUN_DEVIATION


def _bandwidth(summary: Summary, rows: Sequence[Row]) -> Answer:
    variant, machine = rows[0].variant, summary.machine
    loaded = next((own for own in summary.beside_memory_load if own.variant == variant), None)
    evidence = " ".join(_bandwidth_evidence(summary, loaded))
    if limited := [row for row in rows if row.limit == "memory-bandwidth"]:
        return _limited(
            min(limited, key=lambda row: (bool(row.layout.settings), row.efficiency)), evidence
        )
    if not machine:
        return Answer("Not tested: a table of times can't show a cause.", verdict="not-measured")
    full_layout = Layout(machine.whole_cores)
    if not summary.bandwidth or machine.whole_cpus == 1:
        why = "there is only one CPU" if machine.whole_cpus == 1 else "this run has no such trials"
        command = _grid_command(summary, [full_layout], for_bandwidth=True)
        can_be_tried = machine.whole_cpus > 1
        return Answer(f"Not tested: {why}.", command if can_be_tried else None, "not-measured")

    full = _fullest(rows, machine.whole_cores)
    efficiency = full.efficiency if full else None
    if full and efficiency:
        scaling = f"At {full.id} the job reaches {efficiency:.0%} of perfect scaling"
        if full.limit == "none":
            return Answer(f"No. {scaling}. {evidence}", verdict="does-not-limit")
        if cause := _OTHER_CAUSES.get(full.limit or ""):
            text = f"No. {scaling}, and its models lose the rest because {cause}. {evidence}"
            return Answer(text, verdict="does-not-limit")
        if full.limit == "unexplained" and full.controls and is_cache_or_bandwidth(full.controls):
            text = f"Unclear. {scaling}, and the controls can't tell bandwidth from the cache."
            command = _grid_command(summary, [full.layout], _MORE_REPEATS, for_bandwidth=True)
            return Answer(f"{text} {evidence}", command, "unclear")
        if full.limit == "unexplained" and _lost_to_memory(summary, full, loaded):
            return _limited(full, evidence)
        evidence = f"{scaling}. {evidence}"
    is_insensitive = loaded is not None and loaded.slowdown < NEIGHBOUR_MARGIN
    keeps_up = machine.whole_cores > 1 and probe_efficiency(summary) >= GOOD_EFFICIENCY
    # A large loss with no known cause, or one to other work, may yet be a loss to memory.
    is_suspect = full and full.limit != "threading-overhead" and (efficiency or 0) < POOR_EFFICIENCY
    if (is_insensitive or keeps_up) and not is_suspect:
        return Answer(f"No. {evidence}", verdict="does-not-limit")
    why = (
        "the controls did not show why"
        if full
        else "no layout with a worker for each core has a boost"
    )
    command = _grid_command(
        summary, [full_layout], _MORE_REPEATS if full else None, for_bandwidth=True
    )
    return Answer(f"Unclear, as {why}. {evidence}", command, "unclear")


def _limited(row: Row, evidence: str) -> Answer:
    text = (
        f"Yes. At {row.id} the job reaches only {row.efficiency:.0%} of perfect scaling, because "
        f"its models wait for memory. {evidence} More cores won't help; more memory channels or "
        "more machines will."
    )
    return Answer(" ".join(text.split()), verdict="limits")


def _fullest(rows: Sequence[Row], cores: int) -> Row | None:
    """Return the row that fills the cores with the most workers, if any does."""
    full = [
        row
        for row in rows
        if row.timed and row.efficiency and row.workers > 1 and not row.gpus
        if not row.is_oversubscribed and row.demand >= _FULL_SHARE * cores
    ]
    return min(full, key=lambda r: (r.threads, abs(r.demand - cores), len(r.id)), default=None)


def _lost_to_memory(summary: Summary, row: Row, loaded: BesideLoad | None) -> bool:
    """Whether the evidence together shows a limit that had passed by the time of the controls."""
    controls, account = row.controls, row.account
    if not (controls and account and loaded and row.efficiency):
        return False
    loss = 1 - row.efficiency
    slowdown = max(loaded.slowdown, controls.beside_memory_load)
    return (
        row.efficiency < POOR_EFFICIENCY
        and account.slowdown > loss / 2
        and slowdown >= ONE_ROUND_MARGIN * controls.beside_cpu_load
        and min(probe_efficiency(summary), controls.probe_efficiency) < GOOD_EFFICIENCY
    )


def probe_efficiency(summary: Summary) -> float:
    """Return the bandwidth of a process on each core, as a share of perfect scaling."""
    one, *_ = probed = summary.bandwidth
    cores = summary.machine.whole_cores if summary.machine else 1
    full = [row for row in probed if row.processes <= cores][-1:] or [one]
    per_process = full[0].total_bytes_per_second / full[0].processes
    return per_process / (one.total_bytes_per_second / one.processes)


def _bandwidth_evidence(summary: Summary, loaded: BesideLoad | None) -> Iterator[str]:
    if len(summary.bandwidth) > 1:
        one, *_, most = summary.bandwidth
        yield (
            f"Memory gives {bandwidth(one.total_bytes_per_second)} to one process, and "
            f"{bandwidth(most.total_bytes_per_second)} to {most.processes} together."
        )
    if loaded:
        yield (
            f"With a memory load on the {plural(loaded.loads, 'other core')}, a model takes "
            f"{ratio_figure(loaded.slowdown)} times as long as alone."
        ).replace("the 1 other", "the other")
    if loaded and loaded.room:
        yield (
            f"Beside {plural(loaded.room_models, 'model')}, another process still gets "
            f"{loaded.room:.0%} of the bandwidth that it gets alone."
        )


def _grid_command(
    summary: Summary,
    layouts: Sequence[Layout],
    repeats: int | None = None,
    for_bandwidth: bool = False,
) -> str | None:
    """Return the command that measures some layouts of the same experiment."""
    if summary.source:
        return None
    options = [word for layout in dict.fromkeys(layouts) for word in ("--layout", layout.id)]
    if repeats and summary.measure:
        options += ["--repeats", str(max(repeats, 2 * summary.measure.repeats)), "--precision", "0"]
    if for_bandwidth:  # The experiment's file may say `bandwidth = false`.
        options.append("--bandwidth")
    return SYSTEM.command_line(
        ["throughput", "grid", summary.experiment_file or "EXPERIMENT", *options]
    )


def _layouts_of_all(summary: Summary, per_variant: Sequence[Answers]) -> Answer:
    by_best: dict[str, list[str]] = {}
    for rows in summary.by_variant():
        best = summary.best_of(rows[0].variant)
        by_best.setdefault(best.id if best else "unknown", []).append(
            str(rows[0].variant) or "default"
        )
    if not summary.best:
        return per_variant[0].layout
    parts = [f"{id} for {listing(variants)}" for id, variants in by_best.items()]
    text = f"The best layout is {'; '.join(parts)}."
    if failed := [row.title for row in summary.layouts if row.status in ("failed", "timeout")]:
        text += f" But {listing(failed)} failed, and might have been faster."
    commands = {own.layout.command: None for own in per_variant if own.layout.command}
    return Answer(text, "\n".join(commands) or None)


def _worst_of(per_variant: Sequence[Answers], question: str) -> Answer:
    """Answer for the last of the variants that fare worst, which has the most rows."""
    answers: dict[str, Answer] = {
        str(own.variant) or "default": getattr(own, question) for own in per_variant
    }
    verdict = min((answer.verdict for answer in answers.values()), key=get_args(Verdict).index)
    *others, name = (name for name, answer in answers.items() if answer.verdict == verdict)
    also = f" The verdict is the same for {listing(others)}." if others else ""
    return replace(answers[name], text=f"{answers[name].text} That is for {name}.{also}")


def by_size(summary: Summary) -> list[list[Row]]:
    """Return the rows of the variants that differ only in rows, smallest first, if any do."""
    groups: dict[str, list[list[Row]]] = {}
    for rows in summary.by_variant():
        if rows_in(summary, rows[0]):
            groups.setdefault(repr(rows[0].variant.params), []).append(rows)
    sizes = max(groups.values(), key=len, default=[])
    return sorted(sizes, key=lambda rows: rows_in(summary, rows[0])) if sizes[1:] else []


def rows_in(summary: Summary, row: Row) -> int:
    return row.variant.rows or (summary.data.rows if summary.data else 0)


def _data_size(summary: Summary, per_variant: Sequence[Answers]) -> Answer | None:
    bests = [best for rows in by_size(summary) if (best := summary.best_of(rows[0].variant))]
    if len(bests) < 2:
        return None
    first, *_, last = bests
    sizes = [rows_in(summary, row) for row in bests]

    def at(rows: Sequence[Row]) -> str:
        if len(rows) == len(bests):
            return "at every size"
        return f"at {listing([f'{rows_in(summary, row):,}' for row in rows])} rows"

    stretches = [f"{id} {at(list(rows))}" for id, rows in groupby(bests, key=lambda row: row.id)]
    sentences = [
        f"From {sizes[0]:,} to {sizes[-1]:,} rows, the best time goes from "
        f"{figure(first.seconds_per_model or 0)} to {figure(last.seconds_per_model or 0)} "
        "s a model.",
        f"The best layout is {', then '.join(stretches)}.",
    ]
    questions = {"oversubscription": "Oversubscription", "memory_bandwidth": "Memory bandwidth"}
    words = {"limits": "is a limit", "does-not-limit": "is no limit", "unclear": "is unclear"}
    for question, name in questions.items():
        verdicts = {repr(own.variant): getattr(own, question).verdict for own in per_variant}
        groups = groupby(bests, key=lambda row: verdicts[repr(row.variant)])
        parts = [f"{words.get(found, 'was not tested')} {at(list(rows))}" for found, rows in groups]
        text = ", and ".join(parts).replace("no limit at every", "no limit at any")
        sentences.append(f"{name} {text}.")
    return Answer(" ".join(sentences))
