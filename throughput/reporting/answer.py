"""The sentences that answer the question: which layout?"""

from collections.abc import Iterator, Sequence

from throughput.analysis.results import Row, Summary
from throughput.records.layout import Layout
from throughput.reporting.cells import ratio_figure, span
from throughput.units import figure, listing, plural


def answers(summary: Summary) -> Iterator[str]:
    for rows in summary.by_variant():
        if best := summary.best_of(rows[0].variant):
            ties = next(each.ties for each in summary.best if each.variant == best.variant)
            tied = [row for id in ties for row in rows if row.id == id]
            yield _best(best, tied, summary.baseline) + _gpu_against_cpu(rows)


def in_words(row: Row | Layout) -> str:
    words = f"{plural(row.workers, 'worker')} with {plural(row.threads, 'thread')}"
    words += " each" if row.workers > 1 else ""
    return words + (f" on {plural(row.gpus, 'GPU')}" if row.gpus else "")


def _best(best: Row, ties: Sequence[Row], baseline: str) -> str:
    assert best.seconds_per_model
    opening = f"For {best.variant}, the" if str(best.variant) else "The"
    sentence = (
        f"{opening} best layout is {best.id} ({in_words(best)}): "
        f"{figure(best.seconds_per_model)} s a model"
    )
    if best.boost and best.id != baseline:
        interval = span(best.boost_interval, ratio_figure)
        sentence += f", a boost of {ratio_figure(best.boost)} over {baseline}"
        sentence += f" (95% interval {interval})" if interval else ""
    if ties:
        sentence += f". It ties with {listing([row.id for row in ties])}"
        if all(best.burden <= row.burden for row in ties):
            sentence += ", and asks least of the machine"
    return f"{sentence}."


def _gpu_against_cpu(rows: Sequence[Row]) -> str:
    def speed(row: Row) -> float:
        return row.boost or 1 / (row.seconds_per_model or 1)

    timed = [row for row in rows if row.timed]
    gpu = max((row for row in timed if row.gpus), key=speed, default=None)
    cpu = max((row for row in timed if not row.gpus), key=speed, default=None)
    if not gpu or not cpu:
        return ""
    return (
        f" The fastest GPU layout, {gpu.id}, has {ratio_figure(speed(gpu) / speed(cpu))}× the rate "
        f"of the fastest CPU layout, {cpu.id}."
    )
