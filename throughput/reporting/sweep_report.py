"""The report of a sweep."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.reporting.document import Block, Bullets, Heading, Paragraph, tabulate
from throughput.units import duration, known, listing, plural

MAX_SHOWN = 10


def sweep_report(sweep: SweepSummary) -> Iterator[Block]:
    def parameter(name: str) -> Callable[[Candidate], str]:
        return lambda row: str(row.params[name])[:30]

    done = [row for row in sweep.candidates if row.status == "ok"]
    yield Heading(sweep.name)
    if done:
        yield tabulate(
            done[:MAX_SHOWN],
            {
                **{f"{name} ": parameter(name) for name in done[0].params},
                "score": lambda row: known(row.score, "{:.6g}".format),
                "stdev": lambda row: known(row.score_stdev, "{:.2g}".format),
                "training": lambda row: duration(row.seconds),
            },
            note=f"The first {min(len(done), MAX_SHOWN)} of {len(sweep.candidates):,} in "
            f"{sweep.run}/candidates.csv.",
            marked=done[0] if sweep.best_params is not None else None,
        )
    unscored = sum(row.score is None for row in done) if sweep.best_params is not None else 0
    notes = [f"{unscored:,} gave no score, or NaN."] if unscored else []
    if kept := sum(row.result_file is not None for row in done):
        notes.append(f"What {plural(kept, 'model')} returned is in {sweep.run}/results.")
    yield Bullets([*_failures(sweep), *notes, *sweep.warnings])
    if sweep.seconds is not None:
        yield Paragraph(_time_taken(sweep))
    if sweep.best_params is not None:
        saved = f" To use its model: throughput predict {sweep.run} DATA"
        best = f"The best score is {sweep.best_score:.6g}, with {_named(sweep.best_params)}."
        yield Paragraph(best + saved if sweep.model_file else best, strong=True)
    if not sweep.complete:
        yield Paragraph("This sweep is unfinished; `sweep --resume` completes it.", strong=True)


def _time_taken(sweep: SweepSummary) -> str:
    folds = f" × {sweep.folds} folds" if sweep.folds > 1 else ""
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"{plural(len(sweep.candidates), 'candidate')}{folds} at {sweep.layout}{hosts}"
    text += f" took {duration(sweep.seconds or 0)}."
    if forecast := sweep.forecast_seconds:
        text += f" The forecast after a tenth of the work was {duration(forecast)}."
    return text


def _failures(sweep: SweepSummary) -> Iterator[str]:
    """Yield the total, and then an example of each kind of failure."""
    kinds = defaultdict(list)
    for row in sweep.candidates:
        if row.reason:
            kinds[row.cause].append(row)
    if len(kinds) > 1:
        yield f"{sum(map(len, kinds.values())):,} of {len(sweep.candidates):,} failed in all."
    for rows in sorted(kinds.values(), key=len, reverse=True)[:MAX_SHOWN]:
        yield f"{len(rows):,} failed, such as {_named(rows[0].params)}: {rows[0].reason}"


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
            **({"result_file": row.result_file} if row.result_file else {}),
        }


def _named(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items()) or "the given parameters"
