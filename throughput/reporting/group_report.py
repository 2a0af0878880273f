"""The report of a sweep by groups, for the terminal, the live page and the stored page alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from throughput.analysis.groups import Group
from throughput.analysis.sweep import SweepSummary
from throughput.records.run import Manifest
from throughput.reporting.context import sweep_facts, unfinished
from throughput.reporting.document import (
    Answered,
    Block,
    Code,
    Heading,
    Plot,
    Point,
    Series,
    Table,
    bulleted,
    tabulate,
)
from throughput.reporting.labels import shortened
from throughput.reporting.sweep_answers import named, predict_command
from throughput.reporting.sweep_plots import MAX_DOTS
from throughput.reporting.sweep_report import MAX_SHOWN
from throughput.units import duration, known, listing, plural

_QUESTION = "Did a model for each group beat one model of all rows?"
_VERDICTS = {"better": "does-not-limit", "worse": "limits", "unclear": "unclear"}
_OWN_COLUMNS = ("rows", "status", "score", "all_rows_score", "gain", "seconds", "note", "error")
_OWN_MODEL = {"ok": "yes", "small": "too small", "failed": "failed"}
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


def group_report(sweep: SweepSummary, about: Manifest, is_running: bool = False) -> Iterator[Block]:
    assert about.experiment.sweep
    is_loss = about.experiment.sweep.direction == "minimize"
    if not sweep.complete and not is_running:
        yield unfinished(sweep.run)
    yield _outcome(sweep)
    yield from _answer(sweep)
    scored = _worst_first(sweep.groups, is_loss)
    if scored:
        yield Heading("The groups with the worst scores")
        yield _groups_table(sweep, scored, _unscored(sweep, len(scored)))
    if losers := [row for row in scored if (row.gain or 0) < 0]:
        yield Heading("Where the model of all rows won by most", only_on_pages=True)
        yield _groups_table(sweep, sorted(losers, key=lambda row: row.gain or 0))
    yield from bulleted("Failures", list(_failures(sweep)))
    for first, *_ in _by_cause(sweep)[:_MAX_TRACEBACKS]:
        if first.error != first.reason:
            yield Code(f"The traceback of {_names(sweep, [first])[0]}", first.error or "")
    yield from bulleted("Warnings", _notes(sweep))
    if not is_running and (with_own_score := [row for row in scored if row.score is not None]):
        yield Heading("Score against the size of a group", only_on_pages=True)
        yield from _plots(with_own_score, is_loss)
    yield Heading("What was swept")
    yield sweep_facts(sweep, about, None if is_running else _time_taken(sweep))
    if sweep.by and sweep.by.comparison:
        yield from bulleted(
            "How the models were compared", _METHOD, folded=True, only_on_pages=True
        )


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
    command = predict_command(sweep)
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


def _outcome(sweep: SweepSummary) -> Answered:
    assert sweep.by
    counts = Counter(row.status for row in sweep.groups)
    words = {"ok": "trained", "small": "too small", "failed": "failed", "planned": "still to train"}
    parts = [f"{counts[status]:,} {text}" for status, text in words.items() if counts[status]]  # type: ignore[index]
    text = f"{plural(len(sweep.groups), 'group')} by {listing(sweep.by.columns)}: {listing(parts)}."
    has_fallback = sweep.by.all_rows and sweep.by.all_rows.status == "ok"
    if has_fallback and (counts["small"] or counts["failed"]):
        text += " Those with no model of their own use the model of all rows."
    verdict = None if not counts["failed"] else "unclear" if counts["ok"] else "limits"
    return Answered("What was trained?", text, verdict=verdict)


def _time_taken(sweep: SweepSummary) -> str | None:
    assert sweep.by
    if sweep.seconds is None:
        return None
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"At {sweep.layout}{hosts} it took {duration(sweep.seconds)}."
    if saved := sweep.by.fits - sweep.by.trained:
        text += f" Sharing and pruning saved {saved:,} of the searches' {sweep.by.fits:,} fits."
    return text


def _notes(sweep: SweepSummary) -> list[str]:
    noted = defaultdict(list)
    for row in _with_all_rows(sweep):
        if row.note:
            noted[row.note].append(row)
    commonest = sorted(noted.items(), key=lambda pair: -len(pair[1]))
    notes = [
        f"For {plural(len(rows), 'model')}, such as {_names(sweep, rows[:1])[0]}, {note}."
        for note, rows in commonest[:MAX_SHOWN]
    ]
    if others := commonest[MAX_SHOWN:]:
        notes.append(f"groups.csv has {plural(len(others), 'more kind')} of note.")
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
    kinds = _by_cause(sweep)
    for rows in kinds[:MAX_SHOWN]:
        names = "; ".join(_names(sweep, rows[:MAX_SHOWN]))
        more = f"; and {len(rows) - MAX_SHOWN:,} more" if len(rows) > MAX_SHOWN else ""
        yield f"{len(rows):,} failed ({names}{more}). The first: {rows[0].reason}"
    if others := kinds[MAX_SHOWN:]:
        yield f"groups.csv has {plural(len(others), 'more kind')} of failure."


def _served_score(row: Group) -> float | None:
    """Return the score of the model that predicts a group: its own, or that of all rows."""
    return row.all_rows_score if row.status in ("small", "failed") else row.score


def _worst_first(groups: Iterable[Group], is_loss: bool) -> list[Group]:
    scored = (row for row in groups if _served_score(row) is not None)
    return sorted(scored, key=lambda row: _served_score(row) or 0, reverse=is_loss)


def _unscored(sweep: SweepSummary, scored: int) -> str:
    count = len(sweep.groups) - scored
    return f"With no score, and so left out: {plural(count, 'group')}." if count else ""


def _parts(row: Group) -> list[Any]:
    return row.key if isinstance(row.key, list) else [row.key]


def _key_labels(rows: Sequence[Group], place: int) -> list[str]:
    """Return the label of each group in one of the columns of its key."""
    parts = (_parts(row)[place] for row in rows)
    return shortened(["(missing)" if part is None else str(part) for part in parts], 40)


def _names(sweep: SweepSummary, rows: Sequence[Group]) -> list[str]:
    assert sweep.by
    columns = sweep.by.columns
    groups = [row for row in rows if row is not sweep.by.all_rows]
    keys = zip(*(_key_labels(groups, place) for place in range(len(columns))), strict=True)
    names = [named(dict(zip(columns, key, strict=True))) for key in keys]
    return names if len(groups) == len(rows) else [*names, "the model of all rows"]


def _groups_table(sweep: SweepSummary, groups: Sequence[Group], note: str = "") -> Table:
    """Show the first few of some groups."""
    assert sweep.by
    rows = groups[:MAX_SHOWN]

    def cells(write: Callable[[Group], str | None]) -> Callable[[int], str | None]:
        return lambda position: write(rows[position])

    def held_out(row: Group) -> str | None:
        if row.gain is None or not row.params:  # With nothing to choose, it is the score itself.
            return None
        return f"{(row.all_rows_score or 0) + row.gain:.4g}"

    # The spaces keep a key's column apart from another of the same name.
    keys = {
        f"{name} " + " " * place: _key_labels(rows, place).__getitem__
        for place, name in enumerate(sweep.by.columns)
    }
    choices = shortened([named(row.params) if row.params else "" for row in rows], 60)
    has_fallbacks = any(row.status != "ok" for row in rows)
    columns: dict[str, Callable[[int], str | None]] = {
        **keys,
        "score": cells(lambda row: known(_served_score(row), "{:.4g}".format)),
        "rows": cells(lambda row: f"{row.rows:,}"),
        "own model": cells(lambda row: _OWN_MODEL[row.status] if has_fallbacks else None),
        "held-out score": cells(held_out),
        "model of all rows": cells(lambda row: known(row.all_rows_score, "{:.4g}".format)),
        "gain": cells(lambda row: known(row.gain, "{:+.2g}".format)),
        "chose": lambda position: choices[position] or None,
    }
    sentences = [note, f"{sweep.run}/groups.csv has every group."]
    if len(rows) < len(groups):
        sentences.insert(0, f"These are {len(rows)} of {len(groups):,}.")
    if any(map(held_out, rows)):
        sentences.append("The gain is from the held-out score, which no lucky choice flatters.")
    note = " ".join(filter(None, sentences))
    text = [*keys, "own model", "chose"]
    return tabulate(range(len(rows)), columns, note, text, own=list(keys))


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
