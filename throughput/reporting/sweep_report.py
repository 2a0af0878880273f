"""The report of a sweep, for the terminal, the live page and the stored page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from throughput.analysis.parameters import effects_of
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.records.run import Manifest
from throughput.reporting.context import sweep_facts, unfinished
from throughput.reporting.document import Block, Heading, Table, bulleted, tabulate
from throughput.reporting.labels import shortened
from throughput.reporting.sweep_answers import named, score_writer, sweep_answers
from throughput.reporting.sweep_plots import score_plots
from throughput.units import duration, known, listing, plural

MAX_SHOWN = 10
_MAX_VALUE_CHARACTERS = 30


def sweep_report(sweep: SweepSummary, about: Manifest, is_running: bool = False) -> Iterator[Block]:
    section = about.experiment.sweep
    assert section
    effects = [] if is_running else effects_of(sweep, section)
    if not sweep.complete and not is_running:
        yield unfinished(sweep.run)
    yield from sweep_answers(sweep, effects, is_running)
    if finished := [row for row in sweep.candidates if row.status == "ok"]:
        yield Heading("The best candidates")
        yield _candidates_table(sweep, finished[:MAX_SHOWN])
    yield from bulleted("Failures", list(_failures(sweep)))
    yield from bulleted("Warnings", _notes(sweep))
    if plots := list(score_plots(sweep, section, effects)):
        yield Heading("Score against each parameter", only_on_pages=True)
        yield from plots
    if sweep.sharing and not is_running:
        yield from bulleted("Shared work", sweep.sharing.details())
    yield Heading("What was swept")
    yield sweep_facts(sweep, about, None if is_running else _time_taken(sweep))


def _candidates_table(sweep: SweepSummary, rows: list[Candidate]) -> Table:
    """The rows are the first of the sweep's. The score comes first, where a phone shows it."""

    def parameter(name: str) -> Callable[[int], str]:
        texts = [str(row.params[name]) for row in rows]
        return shortened(texts, _MAX_VALUE_CHARACTERS).__getitem__

    def standing(position: int) -> str | None:
        if rows[position].score is None or sweep.folds == 1:
            return None
        return "best" if position == 0 else "ties" if position in ties else "worse"

    ties = set(sweep.ties)
    write_score = score_writer(sweep)
    # The space keeps a parameter apart from a column of the same name.
    parameters = {f"{name} ": parameter(name) for name in rows[0].params}
    columns: dict[str, Callable[[int], str | None]] = {
        "score": lambda position: known(rows[position].score, write_score),
        "stdev": lambda position: known(rows[position].score_stdev, "{:.2g}".format),
        "result": standing,
        **parameters,
        "stopped at": lambda position: known(rows[position].rounds, str),
        "training": lambda position: known(rows[position].seconds, duration),
    }
    total = len(sweep.candidates)
    note = f"{sweep.run}/candidates.csv has all {total:,}, best first."
    if len(rows) < total:
        note = f"This table shows only {len(rows)}. {note}"
    table = tabulate(range(len(rows)), columns, note, text=["result"], own=list(parameters))
    return replace(table, marked_row=0 if rows[0].score is not None else None)


def _notes(sweep: SweepSummary) -> list[str]:
    done = [row for row in sweep.candidates if row.status == "ok"]
    unscored = sum(row.score is None for row in done) if sweep.best_params is not None else 0
    notes = [f"{unscored:,} gave no score, or NaN."] if unscored else []
    if kept := sum(row.result_file is not None for row in done):
        notes.append(f"What {plural(kept, 'model')} returned is in {sweep.run}/results.")
    return [*notes, *sweep.warnings]


def _time_taken(sweep: SweepSummary) -> str | None:
    if sweep.seconds is None:
        return None
    folds = f" × {sweep.folds} folds" if sweep.folds > 1 else ""
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"{plural(len(sweep.candidates), 'candidate')}{folds} at {sweep.layout}{hosts}"
    text += f" took {duration(sweep.seconds)}."
    if forecast := sweep.forecast_seconds:
        text += f" The forecast after a tenth of the work was {duration(forecast)}."
    return text


def _failures(sweep: SweepSummary) -> Iterator[str]:
    """Yield the total, and then an example of each kind of failure, the commonest first."""
    by_cause = defaultdict(list)
    for row in sweep.candidates:
        if row.reason:
            by_cause[row.cause].append(row)
    kinds = sorted(by_cause.values(), key=len, reverse=True)
    if len(kinds) > 1:
        yield f"{sum(map(len, kinds)):,} of {len(sweep.candidates):,} failed in all."
    for rows in kinds[:MAX_SHOWN]:
        yield f"{len(rows):,} failed, such as {named(rows[0].params)}: {rows[0].reason}"
    if others := kinds[MAX_SHOWN:]:
        yield f"candidates.csv has {plural(len(others), 'more kind')} of failure."


def unseen_levels(counts: Mapping[str, int]) -> str:
    cells = [f'{count:,} in "{name}"' for name, count in counts.items()]
    return f"Cells with a level that training never saw count as missing: {listing(cells, 20)}."


def candidate_rows(sweep: SweepSummary) -> Iterator[dict[str, Any]]:
    for place, row in enumerate(sweep.candidates, start=1):
        yield {
            "rank": place if row.score is not None else None,
            "score": row.score,
            "score_stdev": row.score_stdev,
            **{f"param_{name}": value for name, value in row.params.items()},
            "status": row.status,
            "seconds": row.seconds,
            "reason": row.reason,
            **({"stopped_at_round": row.rounds} if row.rounds else {}),
            **({"result_file": row.result_file} if row.result_file else {}),
        }
