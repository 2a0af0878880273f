"""The report of a sweep, for the terminal, the live page and the stored page alike.

A sweep trains and scores candidates, each one combination of parameters, and lists them best first.
Its layout is the workers × threads at which it ran. Shared work is one fit that gives the scores of
several candidates.
"""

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
from throughput.reporting.sweep_answers import describe_params, score_writer, sweep_answers
from throughput.reporting.sweep_plots import score_plots
from throughput.units import duration, format_if_known, listing, plural

MAX_SHOWN = 10
_MAX_VALUE_CHARACTERS = 30


def sweep_report(sweep: SweepSummary, about: Manifest, is_running: bool = False) -> Iterator[Block]:
    """Yield the report of a sweep: its answers, best candidates, failures, charts and facts.

    `about` is the record of its experiment and data. While the sweep `is_running`, whatever needs
    all of its results is left out.
    """
    section = about.experiment.sweep
    assert section
    effects = [] if is_running else effects_of(sweep, section)
    if not sweep.complete and not is_running:
        yield unfinished(sweep.run)
    yield from sweep_answers(sweep, effects, is_running)

    finished = [row for row in sweep.candidates if row.status == "ok"]
    if finished:
        yield Heading("The best candidates")
        yield _candidates_table(sweep, finished[:MAX_SHOWN])
    yield from bulleted("Failures", list(_failures(sweep)))
    yield from bulleted("Warnings", _warnings(sweep))

    plots = list(score_plots(sweep, section, effects))
    if plots:
        yield Heading("Score against each parameter", only_on_pages=True)
        yield from plots
    if sweep.sharing and not is_running:
        yield from bulleted("Shared work", sweep.sharing.details())
    yield Heading("What was swept")
    yield sweep_facts(sweep, about, None if is_running else _time_taken(sweep))


def _candidates_table(sweep: SweepSummary, rows: list[Candidate]) -> Table:
    """Tabulate `rows`, which must be the sweep's first candidates, in order.

    The score comes first, where a phone shows it. Each column takes a row's position.
    """

    def parameter_column(name: str) -> Callable[[int], str]:
        texts = shortened([str(row.params[name]) for row in rows], _MAX_VALUE_CHARACTERS)
        return lambda position: texts[position]

    def standing(position: int) -> str | None:
        """Say how a candidate compares with the best, if it has scores on several folds."""
        if rows[position].score is None or sweep.folds == 1:
            return None
        if position == 0:
            return "best"
        return "ties" if position in ties else "worse"

    ties = set(sweep.ties)
    write_score = score_writer(sweep)
    # The space keeps a parameter apart from a column of the same name.
    parameters = {f"{name} ": parameter_column(name) for name in rows[0].params}
    columns: dict[str, Callable[[int], str | None]] = {
        "score": lambda position: format_if_known(rows[position].score, write_score),
        "stdev": lambda position: format_if_known(rows[position].score_stdev, "{:.2g}".format),
        "result": standing,
        **parameters,
        "stopped at": lambda position: format_if_known(rows[position].rounds, str),
        "training": lambda position: format_if_known(rows[position].seconds, duration),
    }

    total = len(sweep.candidates)
    note = f"{sweep.run}/candidates.csv has all {total:,}, best first."
    if len(rows) < total:
        note = f"This table shows only {len(rows)}. {note}"
    table = tabulate(range(len(rows)), columns, note, text=["result"], user_named=list(parameters))
    return replace(table, marked_row=0 if rows[0].score is not None else None)


def _warnings(sweep: SweepSummary) -> list[str]:
    """Return a sweep's warnings, after notes on missing scores and on saved results."""
    finished = [row for row in sweep.candidates if row.status == "ok"]
    notes = []
    unscored = sum(row.score is None for row in finished)
    # If no candidate has a score, the report's first answer already says so.
    if unscored and sweep.best_params is not None:
        notes.append(f"{unscored:,} gave no score, or NaN.")
    saved_results = sum(row.result_file is not None for row in finished)
    if saved_results:
        notes.append(f"What {plural(saved_results, 'model')} returned is in {sweep.run}/results.")
    return [*notes, *sweep.warnings]


def _time_taken(sweep: SweepSummary) -> str | None:
    """Say how much was trained, at which layout and in what time, or return None if unknown."""
    if sweep.seconds is None:
        return None
    folds = f" × {sweep.folds} folds" if sweep.folds > 1 else ""
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"{plural(len(sweep.candidates), 'candidate')}{folds} at {sweep.layout}{hosts}"
    text += f" took {duration(sweep.seconds)}."
    forecast = sweep.forecast_seconds
    if forecast:
        text += f" The forecast after a tenth of the work was {duration(forecast)}."
    return text


def _failures(sweep: SweepSummary) -> Iterator[str]:
    """Yield the total, and then an example of each kind of failure, the commonest first."""
    # A `reason` is a failure's message, and a `cause` is its kind, such as the exception's type.
    by_cause = defaultdict(list)
    for row in sweep.candidates:
        if row.reason:
            by_cause[row.cause].append(row)
    kinds = sorted(by_cause.values(), key=len, reverse=True)

    if len(kinds) > 1:
        yield f"{sum(map(len, kinds)):,} of {len(sweep.candidates):,} failed in all."
    for rows in kinds[:MAX_SHOWN]:
        example = rows[0]
        yield f"{len(rows):,} failed, such as {describe_params(example.params)}: {example.reason}"
    others = kinds[MAX_SHOWN:]
    if others:
        yield f"candidates.csv has {plural(len(others), 'more kind')} of failure."


def describe_unseen_levels(counts: Mapping[str, int]) -> str:
    """Word the warning about categories that training never saw, from each column's count."""
    cells = [f'{count:,} in "{name}"' for name, count in counts.items()]
    return f"Cells with a level that training never saw count as missing: {listing(cells, 20)}."


def candidate_rows(sweep: SweepSummary) -> Iterator[dict[str, Any]]:
    """Yield the rows of candidates.csv, best first."""
    for rank, candidate in enumerate(sweep.candidates, start=1):
        row: dict[str, Any] = {
            "rank": rank if candidate.score is not None else None,
            "score": candidate.score,
            "score_stdev": candidate.score_stdev,
            **{f"param_{name}": value for name, value in candidate.params.items()},
            "status": candidate.status,
            "seconds": candidate.seconds,
            "reason": candidate.reason,
        }
        if candidate.rounds:
            row["stopped_at_round"] = candidate.rounds
        if candidate.result_file:
            row["result_file"] = candidate.result_file
        yield row
