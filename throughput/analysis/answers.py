"""A run's answers in plain words: the layout to use, and the two limits that it looks for.

The limits are oversubscription (more threads than CPUs) and memory bandwidth. A layout divides a
machine among models, as `8x2` is 8 workers with 2 threads each. A row has one layout's figures for
one variant, which is a choice of data size and parameters. Its boost is its speed ÷ the baseline
layout's. With `bound`, a trial was cut short, so the layout is at least that slow. Streams are the
models that one GPU process trains at once. A summary with a `source` is of an imported table, which
has only times.

A memory load is a process that only uses up bandwidth. `summary.bandwidth` is the probe: what such
loads get by themselves, from one load upwards. `loaded` says how they slow a model. A row's
controls are trials of one model beside copies of itself, a CPU-only load and a memory load.
"""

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

# Oversubscription hurts if it makes the work take over this many times as long.
HARMFUL_RATIO = 1.1
# It is called harmless only if the top of that ratio's interval is at most this.
MAX_HARMLESS_RATIO = 1.25
# A layout with this share of the cores busy shows what the full machine would.
_FULL_SHARE = 0.75
# The slowest layout is mentioned if the best is this many times as fast.
_NOTABLE_GAP = 2
# The fewest repeats that are suggested to settle an unclear answer.
_MORE_REPEATS = 10
# The limits that rule out memory bandwidth, each as the words that follow "because".
_OTHER_CAUSES = {
    "shared-cache": "they push each other out of the cache",
    "waiting": "they wait, as for a lock or a disk",
    "cpu-quota": "of the CPU quota",
    "slow-cores": "some are on slower cores",
    "hyperthreading": "they share cores",
}


def with_answers(summary: Summary) -> Summary:
    """Return a summary with its overall answers and, if it has several variants, each one's."""
    per_variant = [
        Answers(
            layout=_layout_answer(summary, rows),
            oversubscription=_oversubscription_answer(summary, rows),
            memory_bandwidth=_bandwidth_answer(summary, rows),
            variant=rows[0].variant,
        )
        for rows in summary.by_variant()
    ]
    if len(per_variant) == 1:
        return replace(summary, answers=replace(per_variant[0], variant=None))

    overall = Answers(
        layout=_overall_layout_answer(summary, per_variant),
        oversubscription=_worst_answer(per_variant, "oversubscription"),
        memory_bandwidth=_worst_answer(per_variant, "memory_bandwidth"),
        data_size=_data_size_answer(summary, per_variant),
    )
    return replace(summary, answers=overall, variant_answers=tuple(per_variant))


def in_words(layout: Layout) -> str:
    """Describe a layout, as in "8 workers with 2 threads each"."""
    if_several = " each" if layout.workers > 1 else ""
    words = f"{plural(layout.workers, 'worker')} with {plural(layout.threads, 'thread')}"
    words += if_several
    if layout.gpus:
        words += f" on {plural(layout.gpus, 'GPU')}"
    if layout.streams > 1:
        words += f", training {layout.streams} models at once{if_several}"
    return words


def best_sentence(summary: Summary, best: Row) -> str:
    """Return the sentence that names the best layout, with its time and its boost."""
    assert best.seconds_per_model
    within = f" within {summary.limits}" if str(summary.limits) else ""
    sentence = (
        f"The best layout{within} is {best.id} ({in_words(best.layout)}): "
        f"{figure(best.seconds_per_model)} s a model"
    )
    if best.boost and best.id != summary.baseline:
        interval = span(best.boost_interval, ratio_figure)
        sentence += f", {ratio_figure(best.boost)} times as fast as {summary.baseline}"
        if interval:
            sentence += f" (95% interval {interval})"
    return f"{sentence}."


def _layout_answer(summary: Summary, rows: Sequence[Row]) -> Answer:
    """Say which layout to use for the variant that has these rows, and how to use it."""
    failed = [row.id for row in rows if row.status in ("failed", "timeout")]
    best = summary.best_of(rows[0].variant)
    if not best:
        if failed and not any(row.status == "ok" for row in rows):
            return Answer(f"Every layout that was tried failed: {listing(failed)}.")
        if str(summary.limits) and any(row.timed for row in rows):
            return Answer(f"No layout that was tried stays within {summary.limits}.")
        return Answer("No layout has been measured.")

    sentences = [best_sentence(summary, best), *_comparison_sentences(summary, rows, best)]
    if _should_try_streams(summary, rows):
        sentences.append("The GPU may be faster with streams, which were not tried.")
    if failed:
        sentences.append(f"But {listing(failed)} failed, and might have been faster.")

    advice, command = _how_to_use(summary, best)
    if advice:
        sentences.append(advice)
    return Answer(" ".join(sentences), command)


def _how_to_use(summary: Summary, best: Row) -> tuple[str | None, str | None]:
    """Return a sentence on using the best layout in one's own code, and a command that uses it.

    Either is None where it does not apply.
    """
    # The run timed a model for each group of rows, which the class `PerGroup` trains.
    if summary.groups:
        experiment = summary.experiment_file or "EXPERIMENT"
        command = SYSTEM.command_line(["throughput", "sweep", experiment, "--layout", best.id])
        return f'In your own code, give PerGroup layout="{best.id}".', command
    if best.streams > 1:  # `throughput run` can't give a program streams.
        return f'In your own code, give a search or a sweep layout="{best.id}".', None

    run = f"throughput run --layout {SYSTEM.quoted(best.id)}"
    if isinstance(summary.workload, CommandSpec):
        return None, f"{run} -- YOUR_COMMAND"

    advice = None
    if not best.gpus:
        advice = (
            f"In your own code, that is n_jobs={best.workers} for the search or the loop, and "
            f"n_jobs={best.threads} for each model."
        )
    return advice, f"{run} -- python YOUR_SCRIPT.py"


def _comparison_sentences(summary: Summary, rows: Sequence[Row], best: Row) -> Iterator[str]:
    """Yield sentences on the best layout's ties, on GPUs against CPUs, and on the slowest."""
    tie_ids = next(chosen.ties for chosen in summary.best if chosen.variant == best.variant)
    ties = [row for row in rows if row.id in tie_ids]
    if ties:
        is_lightest = all(best.tie_break <= row.tie_break for row in ties)
        why = ", and asks least of the machine" if is_lightest else ""
        yield f"It ties with {listing(tie_ids)}{why}."

    timed = [row for row in rows if row.timed]
    on_gpu = max((row for row in timed if row.gpus), key=_speed, default=None)
    on_cpu = max((row for row in timed if not row.gpus), key=_speed, default=None)
    if on_gpu and on_cpu:
        ratio = ratio_figure(on_gpu.speed / on_cpu.speed)
        yield (
            f"The fastest GPU layout, {on_gpu.id}, is {ratio} times as fast as the fastest CPU "
            f"layout, {on_cpu.id}."
        )

    slowest = min((row for row in rows if row.status == "ok"), key=_speed)
    if slowest.id != summary.baseline and best.speed >= _NOTABLE_GAP * slowest.speed:
        yield f"The slowest, {slowest.id}, takes {_times_as_long(slowest, best)}."


def _should_try_streams(summary: Summary, rows: Sequence[Row]) -> bool:
    """Whether a GPU was timed with no layout of several streams, though the workload allows one."""
    has_gpu = any(row.timed and row.gpus for row in rows)
    allows_streams = not summary.source and not isinstance(summary.workload, CommandSpec)
    return has_gpu and allows_streams and all(row.streams == 1 for row in rows)


def _speed(row: Row) -> float:
    return row.speed


def _times_as_long(row: Row, reference: Row) -> str:
    """Write a row's time ÷ a reference's, as in "over 2.10 times as long"."""
    ratio = reference.speed / row.speed
    if row.estimated_seconds_per_model:
        return f"an estimated {figure(ratio, 2)} times as long"
    text = f"{ratio_figure(ratio)} times as long"
    return f"over {text}" if row.bound else text


def _oversubscription_answer(summary: Summary, rows: Sequence[Row]) -> Answer:
    """Say whether more threads than CPUs slow down the variant that has these rows."""
    on_cpu = [row for row in rows if row.status == "ok" and not row.gpus]
    # The slowest is first.
    oversubscribed = sorted((row for row in on_cpu if row.is_oversubscribed), key=_speed)
    within = [row for row in on_cpu if row.timed and not row.is_oversubscribed]
    cpus = summary.machine.whole_cpus if summary.machine else summary.cpus
    if not cpus:
        return Answer("Not tested: the machine's CPUs are not known.", verdict="not-measured")
    if not oversubscribed or not within:
        return _oversubscription_not_tested(summary, cpus, bool(oversubscribed))

    def cost_sentence(row: Row) -> str:
        reference = compared_with(summary, row, within)
        return (
            f"At {row.id}, with {row.demand} threads on {plural(cpus, 'CPU')}, the work takes "
            f"{_times_as_long(row, reference)} as at {reference.id}."
        )

    costs = {row.id: _oversubscription_cost(summary, row, within) for row in oversubscribed}
    harmful = [row for row in oversubscribed if is_harmful(*costs[row.id])]
    harmless = [row for row in oversubscribed if not row.bound and is_harmless(*costs[row.id])]

    if harmful:
        sentences = ["Yes.", cost_sentence(harmful[0])]
        fastest = max(within, key=_speed)
        as_fast = [row.id for row in harmless if _counterpart(row, within) is fastest]
        if as_fast:
            sentences.append(f"It does no harm at {listing(as_fast)}.")
        best = summary.best_of(rows[0].variant)
        if best and best in oversubscribed:
            sentences.append(
                f"So use {best.id}, and measure any other such layout before you use it."
            )
        else:
            sentences.append(f"Keep workers × threads within {cpus}.")
        return Answer(" ".join(sentences), verdict="limits")

    unsure = next((row for row in oversubscribed if row not in harmless), None)
    if unsure:
        text = f"Unclear. {cost_sentence(unsure)} That is within the noise of this run."
        pair = [_counterpart(unsure, within).layout, unsure.layout]
        return Answer(text, _grid_command(summary, pair, _MORE_REPEATS), "unclear")

    text = f"No. {cost_sentence(oversubscribed[0])}"
    if cpus > 1 and all(row.threads == 1 for row in oversubscribed):
        text += (
            " Oversubscribing with multi-threaded models was not tried, and often costs far more."
        )
    return Answer(text, verdict="does-not-limit")


def _oversubscription_not_tested(summary: Summary, cpus: int, has_oversubscribed: bool) -> Answer:
    """Say which kind of layout a run lacks to judge oversubscription, and how to measure it.

    With `has_oversubscribed`, it lacks one within the CPUs, and otherwise one beyond them.
    """
    lacking = "a time and no more threads than" if has_oversubscribed else "more threads than"
    text = f"Not tested: no layout that was measured had {lacking} the {plural(cpus, 'CPU')}."
    layouts = [Layout(cpus), Layout(2 * cpus), Layout(max(2, cpus), threads=cpus)]
    # Where nothing enforces a quota, more threads would take other jobs' CPUs.
    can_be_tried = not summary.machine or summary.machine.enforces_quota
    command = _grid_command(summary, layouts) if can_be_tried else None
    return Answer(text, command, "not-measured")


def compared_with(summary: Summary, row: Row, within: Sequence[Row]) -> Row:
    """Return the layout beside which to quote the cost of an oversubscribed one.

    `within` are those with no more threads than CPUs. Harm is quoted against the fastest of them.
    """
    if is_harmful(*_oversubscription_cost(summary, row, within)):
        return max(within, key=_speed)
    return _counterpart(row, within)


def _counterpart(row: Row, within: Sequence[Row]) -> Row:
    """Return the row to judge an oversubscribed one by: the fastest of those `within` the CPUs.

    One with the same threads is preferred, so that the threads' own overhead is left out.
    """
    same_threads = [other for other in within if other.threads == row.threads]
    return max(same_threads or within, key=_speed)


def _oversubscription_cost(
    summary: Summary, row: Row, within: Sequence[Row]
) -> tuple[float, Interval]:
    """Return an oversubscribed row's time ÷ its counterpart's, and the interval of that ratio."""
    counterpart = _counterpart(row, within)
    ratio = counterpart.speed / row.speed
    uncertainty = math.hypot(_uncertainty(summary, row), _uncertainty(summary, counterpart))
    return ratio, around(ratio, uncertainty)


def is_harmful(ratio: float, interval: Interval) -> bool:
    """Whether oversubscription costs notably, and by more than noise.

    `ratio`, with its `interval`, is an oversubscribed layout's time ÷ that of one that is not.
    """
    return ratio > HARMFUL_RATIO and interval[0] > 1


def is_harmless(ratio: float, interval: Interval) -> bool:
    """Whether oversubscription costs little, even at the top of the time ratio's interval."""
    return ratio <= HARMFUL_RATIO and interval[1] <= MAX_HARMLESS_RATIO


def _uncertainty(summary: Summary, row: Row) -> float:
    """Return the half-width of a row's speed, on the log scale.

    The baseline's boost is exactly 1. A row with no interval gets the usual noise between runs.
    """
    if row.id == summary.baseline and row.boost:
        return 0
    interval = row.boost_interval or row.seconds_per_model_interval
    return half_width(interval) if interval else BETWEEN_RUN_DEVIATION


def _bandwidth_answer(summary: Summary, rows: Sequence[Row]) -> Answer:
    """Say whether memory bandwidth limits the variant that has these rows."""
    variant = rows[0].variant
    loaded = next((load for load in summary.beside_memory_load if load.variant == variant), None)
    evidence = " ".join(_bandwidth_evidence(summary, loaded))

    limited = [row for row in rows if row.limit == "memory-bandwidth"]
    if limited:
        # Quote the least efficient, but a plain layout before one with settings.
        worst = min(limited, key=lambda row: (bool(row.layout.settings), row.efficiency))
        return _limited_by_bandwidth(worst, evidence)

    machine = summary.machine
    if not machine:
        return Answer("Not tested: a table of times can't show a cause.", verdict="not-measured")
    full_layout = Layout(machine.whole_cores)
    if machine.whole_cpus == 1:
        return Answer("Not tested: there is only one CPU.", verdict="not-measured")
    if not summary.bandwidth:
        command = _grid_command(summary, [full_layout], for_bandwidth=True)
        return Answer("Not tested: this run has no such trials.", command, "not-measured")

    full = _row_that_fills_cores(rows, machine.whole_cores)
    if full:
        answer = _bandwidth_answer_from_limit(summary, full, loaded, evidence)
        if answer:
            return answer
        evidence = f"{_scaling_clause(full)}. {evidence}"

    is_insensitive = loaded is not None and loaded.slowdown < NEIGHBOUR_MARGIN
    memory_keeps_up = machine.whole_cores > 1 and probe_efficiency(summary) >= GOOD_EFFICIENCY
    # A large loss with no known cause, or one to other work, may yet be a loss to memory.
    is_suspect = (
        full is not None
        and full.limit != "threading-overhead"
        and (full.efficiency or 0) < POOR_EFFICIENCY
    )
    if (is_insensitive or memory_keeps_up) and not is_suspect:
        return Answer(f"No. {evidence}", verdict="does-not-limit")

    if full:
        why = "the controls did not show why"
        repeats = _MORE_REPEATS
    else:
        why = "no layout with a worker for each core has a boost"
        repeats = None
    command = _grid_command(summary, [full_layout], repeats, for_bandwidth=True)
    return Answer(f"Unclear, as {why}. {evidence}", command, "unclear")


def _bandwidth_answer_from_limit(
    summary: Summary, full: Row, loaded: BesideLoad | None, evidence: str
) -> Answer | None:
    """Answer on memory bandwidth from what limits `full`, the row that fills the cores.

    Return None if that limit settles nothing. `evidence` is the sentences that end the answer.
    """
    scaling = _scaling_clause(full)
    if full.limit == "none":
        return Answer(f"No. {scaling}. {evidence}", verdict="does-not-limit")

    cause = _OTHER_CAUSES.get(full.limit or "")
    if cause:
        text = f"No. {scaling}, and its models lose the rest because {cause}. {evidence}"
        return Answer(text, verdict="does-not-limit")

    if full.limit != "unexplained":
        return None
    if full.controls and is_cache_or_bandwidth(full.controls):
        text = f"Unclear. {scaling}, and the controls can't tell bandwidth from the cache."
        command = _grid_command(summary, [full.layout], _MORE_REPEATS, for_bandwidth=True)
        return Answer(f"{text} {evidence}", command, "unclear")
    if _lost_to_memory(summary, full, loaded):
        return _limited_by_bandwidth(full, evidence)
    return None


def _scaling_clause(row: Row) -> str:
    return f"At {row.id} the job reaches {row.efficiency:.0%} of perfect scaling"


def _limited_by_bandwidth(row: Row, evidence: str) -> Answer:
    """Return the answer that memory bandwidth limits a row. `evidence` may be empty."""
    text = (
        f"Yes. At {row.id} the job reaches only {row.efficiency:.0%} of perfect scaling, because "
        f"its models wait for memory. {evidence} More cores won't help; more memory channels or "
        "more machines will."
    )
    return Answer(" ".join(text.split()), verdict="limits")


def _row_that_fills_cores(rows: Sequence[Row], cores: int) -> Row | None:
    """Return the timed CPU row that fills the cores with the most workers, if any does.

    Such a row always has an efficiency.
    """

    def fills_cores(row: Row) -> bool:
        if not row.timed or not row.efficiency or row.workers == 1 or row.gpus:
            return False
        return not row.is_oversubscribed and row.demand >= _FULL_SHARE * cores

    def preference(row: Row) -> tuple[int, int, int]:
        # Of two ids of the same shape, the shorter has fewer settings.
        return row.threads, abs(row.demand - cores), len(row.id)

    return min((row for row in rows if fills_cores(row)), key=preference, default=None)


def _lost_to_memory(summary: Summary, row: Row, loaded: BesideLoad | None) -> bool:
    """Whether all the evidence together puts a row's unexplained loss down to memory bandwidth.

    That finds a limit which had passed by the time that the row's controls were run.
    """
    controls = row.controls
    account = row.account
    if not (controls and account and loaded and row.efficiency):
        return False
    loss = 1 - row.efficiency
    slowdown = max(loaded.slowdown, controls.beside_memory_load)
    return (
        row.efficiency < POOR_EFFICIENCY
        # Most of the loss is extra CPU time, as when a CPU waits for memory.
        and account.slowdown > loss / 2
        # A memory load slows a model clearly more than a CPU-only load does.
        and slowdown >= ONE_ROUND_MARGIN * controls.beside_cpu_load
        and min(probe_efficiency(summary), controls.probe_efficiency) < GOOD_EFFICIENCY
    )


def probe_efficiency(summary: Summary) -> float:
    """Return the memory bandwidth with a process on each core, as a share of perfect scaling."""
    fewest = summary.bandwidth[0]
    cores = summary.machine.whole_cores if summary.machine else 1
    within_cores = [probe for probe in summary.bandwidth if probe.processes <= cores]
    most = within_cores[-1] if within_cores else fewest

    per_process = most.total_bytes_per_second / most.processes
    return per_process / (fewest.total_bytes_per_second / fewest.processes)


def _bandwidth_evidence(summary: Summary, loaded: BesideLoad | None) -> Iterator[str]:
    """Yield sentences on the machine's memory bandwidth, and on a model beside a memory load."""
    if len(summary.bandwidth) > 1:
        alone = summary.bandwidth[0]
        most = summary.bandwidth[-1]
        yield (
            f"Memory gives {bandwidth(alone.total_bytes_per_second)} to one process, and "
            f"{bandwidth(most.total_bytes_per_second)} to {most.processes} together."
        )
    if not loaded:
        return

    other_cores = "other core" if loaded.loads == 1 else plural(loaded.loads, "other core")
    yield (
        f"With a memory load on the {other_cores}, a model takes "
        f"{ratio_figure(loaded.slowdown)} times as long as alone."
    )
    if loaded.room:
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
    """Return the command that measures some layouts of the same experiment.

    With `repeats`, it asks for that many, or for twice the run's if that is more, and
    `--precision 0` keeps them from stopping early. An imported table has no experiment, and gives
    None.
    """
    if summary.source:
        return None

    words = ["throughput", "grid", summary.experiment_file or "EXPERIMENT"]
    for layout in dict.fromkeys(layouts):
        words += ["--layout", layout.id]
    if repeats and summary.measure:
        repeats = max(repeats, 2 * summary.measure.repeats)
        words += ["--repeats", str(repeats), "--precision", "0"]
    if for_bandwidth:  # The experiment's file may say `bandwidth = false`.
        words.append("--bandwidth")
    return SYSTEM.command_line(words)


def _overall_layout_answer(summary: Summary, per_variant: Sequence[Answers]) -> Answer:
    """Name the best layout of each variant, with the commands that use them."""
    if not summary.best:
        return per_variant[0].layout

    variants_by_best: dict[str, list[str]] = {}
    for rows in summary.by_variant():
        variant = rows[0].variant
        best = summary.best_of(variant)
        best_id = best.id if best else "unknown"
        variants_by_best.setdefault(best_id, []).append(str(variant) or "default")
    parts = [f"{layout} for {listing(names)}" for layout, names in variants_by_best.items()]
    text = f"The best layout is {'; '.join(parts)}."

    failed = [row.title for row in summary.layouts if row.status in ("failed", "timeout")]
    if failed:
        text += f" But {listing(failed)} failed, and might have been faster."

    commands = dict.fromkeys(
        answers.layout.command for answers in per_variant if answers.layout.command
    )
    return Answer(text, "\n".join(commands) or None)


def _worst_answer(per_variant: Sequence[Answers], question: str) -> Answer:
    """Return the answer of the variant that fares worst on `question`, a field of `Answers`.

    Of several that fare as badly, it is that of the last in the table.
    """
    by_variant: dict[str, Answer] = {
        str(answers.variant) or "default": getattr(answers, question) for answers in per_variant
    }
    worst_first = get_args(Verdict)
    verdict = min((answer.verdict for answer in by_variant.values()), key=worst_first.index)
    *others, last = [name for name, answer in by_variant.items() if answer.verdict == verdict]

    text = f"{by_variant[last].text} That is for {last}."
    if others:
        text += f" The verdict is the same for {listing(others)}."
    return replace(by_variant[last], text=text)


def by_size(summary: Summary) -> list[list[Row]]:
    """Return the table's rows for each of the variants that differ only in their data's size.

    The smallest data is first. Of several such sets of variants the largest is used, and with
    none the result is empty.
    """
    by_params: dict[str, list[list[Row]]] = {}
    for rows in summary.by_variant():
        if data_rows_of(summary, rows[0]):
            by_params.setdefault(repr(rows[0].variant.params), []).append(rows)

    variants = max(by_params.values(), key=len, default=[])
    if len(variants) < 2:
        return []
    return sorted(variants, key=lambda rows: data_rows_of(summary, rows[0]))


def data_rows_of(summary: Summary, row: Row) -> int:
    """Return how many rows of data a table row's models trained on, or 0 if that is unknown."""
    if row.variant.rows:
        return row.variant.rows
    return summary.data.rows if summary.data else 0


def _data_size_answer(summary: Summary, per_variant: Sequence[Answers]) -> Answer | None:
    """Say how the answers change with the data's size, or None if under two sizes have a best."""
    best_or_none = [summary.best_of(rows[0].variant) for rows in by_size(summary)]
    bests = [best for best in best_or_none if best]
    if len(bests) < 2:
        return None

    def at_sizes(rows: Sequence[Row]) -> str:
        if len(rows) == len(bests):
            return "at every size"
        sizes = [f"{data_rows_of(summary, row):,}" for row in rows]
        return f"at {listing(sizes)} rows"

    smallest = bests[0]
    largest = bests[-1]
    stretches = [
        f"{layout} {at_sizes(list(rows))}"
        for layout, rows in groupby(bests, key=lambda row: row.id)
    ]
    sentences = [
        f"From {data_rows_of(summary, smallest):,} to {data_rows_of(summary, largest):,} rows, "
        f"the best time goes from {figure(smallest.seconds_per_model or 0)} to "
        f"{figure(largest.seconds_per_model or 0)} s a model.",
        f"The best layout is {', then '.join(stretches)}.",
    ]

    subjects = {"oversubscription": "Oversubscription", "memory_bandwidth": "Memory bandwidth"}
    wording = {"limits": "is a limit", "does-not-limit": "is no limit", "unclear": "is unclear"}
    for question, subject in subjects.items():
        verdicts = {
            repr(answers.variant): getattr(answers, question).verdict for answers in per_variant
        }
        parts = [
            f"{wording.get(verdict, 'was not tested')} {at_sizes(list(rows))}"
            for verdict, rows in groupby(bests, key=lambda row: verdicts[repr(row.variant)])
        ]
        text = ", and ".join(parts).replace("no limit at every", "no limit at any")
        sentences.append(f"{subject} {text}.")
    return Answer(" ".join(sentences))
