"""The report of a sweep by groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from throughput.analysis.groups import Group
from throughput.analysis.sweep import SweepSummary
from throughput.records.experiment import Experiment
from throughput.records.run import DataSummary
from throughput.reporting.context import describe_data, describe_workload
from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Code,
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
from throughput.reporting.sweep_report import MAX_DOTS, MAX_SHOWN, UNFINISHED, named
from throughput.system import SYSTEM
from throughput.units import duration, known, listing, plural

_QUESTION = "Did a model for each group beat one model of all rows?"
_VERDICTS = {"better": "does-not-limit", "worse": "limits", "unclear": "unclear"}
_OWN_COLUMNS = ("rows", "status", "score", "all_rows_score", "gain", "seconds", "note", "error")
_MAX_TRACEBACKS = 3
_METHOD = (
    "Both kinds of model are trained and tested on the same rows of each group. Neither sees the "
    "columns that make the groups.",
    "With parameters to choose, each fold is scored with the candidate that the other folds would "
    "choose, so that a lucky choice flatters neither. A group's own score is that of its best "
    "candidate, and so is often a little higher.",
    "Means are weighted by the groups' rows. The interval is over the folds, and is widened "
    "because they share training rows.",
)


def group_report(sweep: SweepSummary, is_loss: bool) -> Iterator[Block]:
    yield from (Heading(sweep.name), Paragraph(_counts(sweep)))
    if scored := _worst_first(sweep.groups, is_loss):
        note = f"The worst scores are first. {sweep.run}/groups.csv has every group."
        yield _groups_table(sweep, scored[:MAX_SHOWN], note)
    yield Bullets([*_failures(sweep), *_notes(sweep)])
    for first, *_ in _by_cause(sweep)[:_MAX_TRACEBACKS]:
        if first.error != first.reason:
            yield Code(f"The traceback of {_name(sweep, first)}", first.error or "")
    if sweep.seconds is not None:
        yield Paragraph(_time_taken(sweep))
    yield from _answer(sweep)
    if not sweep.complete:
        yield Paragraph(UNFINISHED, strong=True)


def full_group_report(
    sweep: SweepSummary, experiment: Experiment, data: DataSummary | None
) -> Iterator[Block]:
    assert experiment.sweep
    if not sweep.complete:
        yield Paragraph(UNFINISHED, strong=True)
    yield from _answer(sweep)
    scoring = experiment.sweep.scoring
    yield Facts(
        {
            "Groups": _counts(sweep),
            "Model": describe_workload(shareable_workload(experiment.workload)),
            "Data": data and describe_data(data),
            "Score": scoring and f"{scoring}, as the mean of {sweep.folds} folds; higher is better",
            "Time": sweep.seconds is not None and _time_taken(sweep),
            "Run": sweep.run,
        }
    )
    yield from bulleted("Warnings", _notes(sweep))
    yield from bulleted("Failures", list(_failures(sweep)))
    is_loss = experiment.sweep.direction == "minimize"
    if scored := _worst_first(sweep.groups, is_loss):
        yield Heading("Score against the size of a group")
        yield from _plots(scored, is_loss)
        yield Heading("The groups with the worst scores")
        yield _groups_table(sweep, scored[:MAX_SHOWN], "groups.csv has them all.")
    if losers := sorted((row for row in scored if (row.gain or 0) < 0), key=lambda r: r.gain or 0):
        yield Heading("Where the model of all rows won by most")
        yield _groups_table(sweep, losers[:MAX_SHOWN])
    if sweep.by and sweep.by.comparison:
        yield from bulleted("How the models were compared", _METHOD, folded=True)


def group_rows(sweep: SweepSummary) -> Iterator[dict[str, Any]]:
    assert sweep.by
    names = [
        f"key_{name}" if name in _OWN_COLUMNS or name.startswith(("param_", "key_")) else name
        for name in sweep.by.columns
    ]
    for row in sweep.groups:
        yield {
            **dict(zip(names, _parts(row), strict=True)),
            **{name: getattr(row, name) for name in _OWN_COLUMNS},
            **{f"param_{name}": value for name, value in row.params.items()},
            **({"stopped_at_round": row.rounds} if row.rounds else {}),
        }


def fallback_rows(counts: Mapping[str, int]) -> str:
    whose = {"small": "was too small", "failed": "failed", "unseen": "training never saw"}
    parts = [f"{plural(count, 'row')} whose group {whose[why]}" for why, count in counts.items()]
    return f"The model of all rows predicted {listing(parts)}."


def _answer(sweep: SweepSummary) -> Iterator[Block]:
    if not sweep.by or not sweep.model_file:
        return
    command = SYSTEM.command_line(["throughput", "predict", sweep.run, "DATA"])
    if not (found := sweep.by.comparison):
        why = "No group has both scores, as when the metric needs classes that each one lacks"
        if not sweep.by.fits:
            why = "No group was scored, as with retrain"
        if not sweep.by.all_rows:
            why = "With fallback = false there is no such model"
        yield Answered(_QUESTION, f"That is not known. {why}.", command, "not-measured")
        return
    opening = {"better": "Yes.", "worse": "No.", "unclear": "That is unclear."}[found.verdict]
    own = found.all_rows_score + found.gain
    text = f"{opening} They scored {own:.4g} against its {found.all_rows_score:.4g}"
    if found.gain_interval:
        low, high = found.gain_interval
        text += f", a gain of {found.gain:+.2g} (95% interval {low:+.2g} to {high:+.2g})"
    text += (
        f". Of {plural(found.groups, 'group')} that have both scores, their own model won in "
        f"{found.better:,} and lost in {found.worse:,}."
    )
    yield Answered(_QUESTION, text, command, _VERDICTS[found.verdict])


def _counts(sweep: SweepSummary) -> str:
    assert sweep.by
    counts = Counter(row.status for row in sweep.groups)
    words = {"ok": "trained", "small": "too small", "failed": "failed", "planned": "still to train"}
    parts = [f"{counts[status]:,} {text}" for status, text in words.items() if counts[status]]  # type: ignore[index]
    text = f"{plural(len(sweep.groups), 'group')} by {listing(sweep.by.columns)}: {listing(parts)}."
    has_fallback = sweep.by.all_rows and sweep.by.all_rows.status == "ok"
    if has_fallback and (counts["small"] or counts["failed"]):
        text += " Those with no model of their own use the model of all rows."
    return text


def _time_taken(sweep: SweepSummary) -> str:
    assert sweep.by
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"At {sweep.layout}{hosts} it took {duration(sweep.seconds or 0)}."
    if saved := sweep.by.fits - sweep.by.trained:
        text += f" Sharing and pruning saved {saved:,} of the searches' {sweep.by.fits:,} fits."
    return text


def _notes(sweep: SweepSummary) -> list[str]:
    noted = defaultdict(list)
    for row in _with_all_rows(sweep):
        if row.note:
            noted[row.note].append(row)
    commonest = sorted(noted.items(), key=lambda pair: -len(pair[1]))[:MAX_SHOWN]
    notes = [
        f"For {plural(len(rows), 'model')}, such as {_name(sweep, rows[0])}, {note}."
        for note, rows in commonest
    ]
    return [*notes, *sweep.warnings]


def _with_all_rows(sweep: SweepSummary) -> list[Group]:
    return [*sweep.groups, *([sweep.by.all_rows] if sweep.by and sweep.by.all_rows else [])]


def _by_cause(sweep: SweepSummary) -> list[list[Group]]:
    kinds = defaultdict(list)
    for row in _with_all_rows(sweep):
        if row.status == "failed":
            kinds[row.cause].append(row)
    return sorted(kinds.values(), key=len, reverse=True)


def _failures(sweep: SweepSummary) -> Iterator[str]:
    for rows in _by_cause(sweep)[:MAX_SHOWN]:
        names = "; ".join(_name(sweep, row) for row in rows[:MAX_SHOWN])
        more = "; and more" if len(rows) > MAX_SHOWN else ""
        yield f"{len(rows):,} failed ({names}{more}). The first: {rows[0].reason}"


def _worst_first(groups: Iterable[Group], is_loss: bool) -> list[Group]:
    scored = (row for row in groups if row.score is not None)
    return sorted(scored, key=lambda row: row.score or 0, reverse=is_loss)


def _parts(row: Group) -> list[Any]:
    return row.key if isinstance(row.key, list) else [row.key]


def _shown(part: Any) -> str:
    return "(missing)" if part is None else str(part)[:40]


def _name(sweep: SweepSummary, row: Group) -> str:
    assert sweep.by
    if row is sweep.by.all_rows:
        return "the model of all rows"
    return named(dict(zip(sweep.by.columns, map(_shown, _parts(row)), strict=True)))


def _groups_table(sweep: SweepSummary, rows: Sequence[Group], note: str = "") -> Table:
    assert sweep.by

    def key(place: int) -> Callable[[Group], str]:
        return lambda row: _shown(_parts(row)[place])

    # The spaces keep a key's column apart from another of the same name.
    keys = {f"{name} " + " " * place: key(place) for place, name in enumerate(sweep.by.columns)}
    columns: dict[str, Callable[[Group], str | None]] = {
        **keys,
        "rows": lambda row: f"{row.rows:,}",
        "score": lambda row: known(row.score, "{:.4g}".format),
        "model of all rows": lambda row: known(row.all_rows_score, "{:.4g}".format),
        "gain": lambda row: known(row.gain, "{:+.2g}".format),
        "chose": lambda row: named(row.params)[:60] if row.params else None,
    }
    table = tabulate(rows, columns, note, text=[*keys, "chose"])
    return replace(table, own_columns=len(keys))


def _plots(scored: Sequence[Group], is_loss: bool) -> Iterator[Plot]:
    by_size = sorted(scored, key=lambda row: row.rows)
    shown = by_size[:: 1 + len(by_size) // MAX_DOTS]
    is_wide = by_size[-1].rows > 10 * by_size[0].rows
    sample = f"{len(shown):,} of the {len(scored):,} are shown." if len(shown) < len(scored) else ""

    def plot(title: str, label: str, series: list[Series], caption: str) -> Plot:
        caption = f"{caption} {sample}".strip()
        return Plot(title, "rows of the group", label, series, caption, is_wide, from_zero=False)

    label = "score (lower is better)" if is_loss else "score (higher is better)"
    own = Series("each group", [Point(row.rows, row.score or 0) for row in shown], "dots")
    yield plot("Score against rows", label, [own], "Each dot is a group.")
    if gains := [Point(row.rows, row.gain) for row in shown if row.gain is not None]:
        even = Series("no gain", [Point(gains[0].x, 0), Point(gains[-1].x, 0)], "guide")
        yield plot(
            "Gain over the model of all rows",
            "own score − its score",
            [Series("each group", gains, "dots"), even],
            "If the dots are below the line up to some size, set min_rows to that size.",
        )
