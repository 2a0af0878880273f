"""The report of a sweep."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.records.experiment import Experiment
from throughput.records.run import DataSummary
from throughput.reporting.context import describe_data, describe_workload
from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Facts,
    Heading,
    Paragraph,
    Plot,
    Point,
    Series,
    Table,
    bulleted,
    tabulate,
)
from throughput.reporting.redaction import shareable_workload
from throughput.system import SYSTEM
from throughput.units import duration, known, listing, natural_order, plural

MAX_SHOWN, MAX_CHARTS = 10, 12
MAX_DOTS, _MAX_CATEGORIES = 500, 8
UNFINISHED = "This sweep is unfinished; `sweep --resume` completes it."


def sweep_report(sweep: SweepSummary) -> Iterator[Block]:
    yield Heading(sweep.name)
    yield from _best_candidates(sweep)
    yield Bullets([*_failures(sweep), *_notes(sweep)])
    if sweep.seconds is not None:
        yield Paragraph(_time_taken(sweep))
    if sweep.sharing:
        yield from (Paragraph(sweep.sharing.headline()), Bullets(sweep.sharing.details()))
    if sweep.best_params is not None:
        saved = (
            f" To use its model: throughput predict {sweep.run} DATA" if sweep.model_file else ""
        )
        yield Paragraph(best_sentence(sweep.best_score, sweep.best_params) + saved, strong=True)
    if not sweep.complete:
        yield Paragraph(UNFINISHED, strong=True)


def full_sweep_report(
    sweep: SweepSummary, experiment: Experiment, data: DataSummary | None
) -> Iterator[Block]:
    failures = _by_cause(sweep)
    failed, done = (
        sum(count for count, _ in failures),
        sum(r.status == "ok" for r in sweep.candidates),
    )
    if not sweep.complete:
        yield Paragraph(UNFINISHED, strong=True)
    text = (
        f"{done:,} of {plural(len(sweep.candidates), 'candidate')} finished, and none has a score."
    )
    if sweep.best_params is not None:
        text = best_sentence(sweep.best_score, sweep.best_params)
    if failed:
        text += f" {failed:,} of {len(sweep.candidates):,} failed."
    command = (
        SYSTEM.command_line(["throughput", "predict", sweep.run, "DATA"])
        if sweep.model_file
        else None
    )
    yield Answered("Which candidate is best?", text, command, None if done else "limits")
    scoring = experiment.sweep.scoring if experiment.sweep else None
    yield Facts(
        {
            "Model": describe_workload(shareable_workload(experiment.workload)),
            "Data": data and describe_data(data),
            "Score": scoring and f"{scoring}, as the mean of {sweep.folds} folds; higher is better",
            "Time": sweep.seconds is not None and _time_taken(sweep),
            "Run": sweep.run,
        }
    )
    yield from bulleted("Warnings", _notes(sweep))
    if failures:
        yield from (Heading("Failures"), failures_table(failures), Bullets(list(_failures(sweep))))
    if done:
        yield Heading("The best candidates")
        yield from _best_candidates(sweep)
    if sweep.sharing:
        yield from (Heading("Shared work"), Paragraph(sweep.sharing.headline()))
        yield Bullets(sweep.sharing.details())
    is_loss = bool(experiment.sweep and experiment.sweep.direction == "minimize")
    if plots := list(islice(_score_plots(sweep.candidates, is_loss), MAX_CHARTS)):
        yield Heading("Score against each parameter")
        yield from plots


def best_sentence(score: float | None, params: dict[str, Any]) -> str:
    return f"The best score is {score:.6g}, with {named(params)}."


def candidates_table(rows: Sequence[Candidate], note: str = "") -> Table:
    def parameter(name: str) -> Callable[[Candidate], str]:
        return lambda row: str(row.params[name])[:30]

    columns: dict[str, Callable[[Candidate], str | None]] = {
        # The space keeps a parameter apart from a column of the same name.
        **{f"{name} ": parameter(name) for name in rows[0].params},
        "score": lambda row: known(row.score, "{:.6g}".format),
        "stdev": lambda row: known(row.score_stdev, "{:.2g}".format),
        **({"stopped at": lambda row: known(row.rounds, str)} if rows[0].rounds else {}),
        "training": lambda row: known(row.seconds, duration),
    }
    table = tabulate(rows, columns, note, marked=rows[0] if rows[0].score is not None else None)
    return replace(table, own_columns=len(rows[0].params))


def failures_table(kinds: Sequence[tuple[int, Candidate]], noun: str = "candidate") -> Table:
    """Each kind is a number of candidates, and the first of them."""
    columns: dict[str, Callable[[tuple[int, Candidate]], str | None]] = {
        "cause": lambda kind: kind[1].cause or "unknown",
        f"{noun}s": lambda kind: f"{kind[0]:,}",
        "example": lambda kind: named(kind[1].params),
    }
    return tabulate(sorted(kinds, key=lambda kind: -kind[0])[:MAX_SHOWN], columns, text=["example"])


def _best_candidates(sweep: SweepSummary) -> Iterator[Block]:
    if done := list(islice((row for row in sweep.candidates if row.status == "ok"), MAX_SHOWN)):
        note = f"{sweep.run}/candidates.csv has all {len(sweep.candidates):,}, best first."
        yield candidates_table(done, note)


def _notes(sweep: SweepSummary) -> list[str]:
    done = [row for row in sweep.candidates if row.status == "ok"]
    unscored = sum(row.score is None for row in done) if sweep.best_params is not None else 0
    notes = [f"{unscored:,} gave no score, or NaN."] if unscored else []
    if pruned := sum(row.status == "pruned" for row in sweep.candidates):
        notes.append(f"{pruned:,} of {len(sweep.candidates):,} were pruned, and have no score.")
    if kept := sum(row.result_file is not None for row in done):
        notes.append(f"What {plural(kept, 'model')} returned is in {sweep.run}/results.")
    return [*notes, *sweep.warnings]


def _score_plots(candidates: Sequence[Candidate], is_loss: bool) -> Iterator[Plot]:
    """The candidates are best first. A model's index is no parameter, and gets no chart."""
    scored = [row for row in candidates if row.score is not None]
    for name in scored[0].params if scored else ():
        best: dict[str, Candidate] = {}
        for row in scored:
            best.setdefault(str(row.params[name]), row)
        if name == "index" or len(best) < 2:
            continue
        values = [row.params[name] for row in best.values()]
        are_numbers = all(type(v) in (int, float) and math.isfinite(v) for v in values)
        names = [] if are_numbers else sorted(list(best)[:_MAX_CATEGORIES], key=natural_order)
        places = (
            {str(value): value for value in values}
            if are_numbers
            else {text: x for x, text in enumerate(names)}
        )

        def points(
            rows: Iterable[Candidate], name: str = name, places: Any = places
        ) -> list[Point]:
            pairs = ((places.get(str(row.params[name])), row.score or 0) for row in rows)
            return sorted(Point(x, score) for x, score in pairs if x is not None)

        series = [
            Series("each candidate", points(scored[:: 1 + len(scored) // MAX_DOTS]), "cloud"),
            Series(
                "the best at each value",
                points(list(best.values())[:MAX_DOTS]),
                "line" if are_numbers else "dots",
            ),
        ]
        yield Plot(
            f"Score against {name}",
            name,
            "score (lower is better)" if is_loss else "score (higher is better)",
            series,
            log_x=are_numbers and min(values) > 0 and max(values) > 30 * min(values),
            whole_x=all(type(value) is int for value in values),
            from_zero=False,
            x_names=names,
        )


def _time_taken(sweep: SweepSummary) -> str:
    folds = f" × {sweep.folds} folds" if sweep.folds > 1 else ""
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"{plural(len(sweep.candidates), 'candidate')}{folds} at {sweep.layout}{hosts}"
    text += f" took {duration(sweep.seconds or 0)}."
    if forecast := sweep.forecast_seconds:
        text += f" The forecast after a tenth of the work was {duration(forecast)}."
    return text


def _by_cause(sweep: SweepSummary) -> list[tuple[int, Candidate]]:
    """Return each kind of failure as a count and its first candidate, the commonest first."""
    kinds = defaultdict(list)
    for row in sweep.candidates:
        if row.reason:
            kinds[row.cause].append(row)
    return [(len(rows), rows[0]) for rows in sorted(kinds.values(), key=len, reverse=True)]


def _failures(sweep: SweepSummary) -> Iterator[str]:
    """Yield the total, and then an example of each kind of failure."""
    if len(kinds := _by_cause(sweep)) > 1:
        yield f"{sum(count for count, _ in kinds):,} of {len(sweep.candidates):,} failed in all."
    for count, first in kinds[:MAX_SHOWN]:
        yield f"{count:,} failed, such as {named(first.params)}: {first.reason}"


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


def named(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items()) or "the given parameters"
