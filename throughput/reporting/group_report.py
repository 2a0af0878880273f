"""The report of a sweep by groups, for the terminal, the live page and the stored page alike.

Such a sweep trains a model for each group: the rows that share a key, which is their values in the
`by` columns. It may also train one model of all rows, the fallback for a group that is too small or
that failed. A group's gain is by how much its own model beat that one on its test rows.

Of a failure, `error` is the traceback, `reason` is the error in one line, and `cause` is its kind,
such as the exception's type. An answer's verdict only sets its colour: "limits" is bad news,
"does-not-limit" is good news, and "unclear" is doubt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from throughput.reporting.sweep_answers import describe_params, predict_command
from throughput.reporting.sweep_plots import MAX_DOTS
from throughput.reporting.sweep_report import MAX_SHOWN
from throughput.units import duration, format_if_known, listing, plural

_QUESTION = "Did a model for each group beat one model of all rows?"
_VERDICTS = {"better": "does-not-limit", "worse": "limits", "unclear": "unclear"}
# The columns that groups.csv always has, besides those of a group's key and parameters.
_FIXED_COLUMNS = ("rows", "status", "score", "all_rows_score", "gain", "seconds", "note", "error")
_HAS_OWN_MODEL = {"ok": "yes", "small": "too small", "failed": "failed"}
_MAX_TRACEBACKS = 3
_MAX_KEY_CHARACTERS = 40
_MAX_CHOICE_CHARACTERS = 60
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
    """Yield the report of a sweep with a model for each group of rows.

    It says what was trained and whether that beat one model of all rows, and then lists the worst
    groups and the failures. While the sweep `is_running`, it has no charts and no total time.
    """
    assert about.experiment.sweep
    is_loss = about.experiment.sweep.direction == "minimize"
    if not sweep.complete and not is_running:
        yield unfinished(sweep.run)
    yield _training_answer(sweep)
    yield from _comparison_answer(sweep)

    scored = _worst_first(sweep.groups, is_loss)
    if scored:
        yield Heading("The groups with the worst scores")
        yield _groups_table(sweep, scored, _unscored_note(sweep, len(scored)))
    losers = [row for row in scored if (row.gain or 0) < 0]
    if losers:
        yield Heading("Where the model of all rows won by most", only_on_pages=True)
        yield _groups_table(sweep, sorted(losers, key=lambda row: row.gain or 0))

    yield from bulleted("Failures", list(_failures(sweep)))
    yield from _tracebacks(sweep)
    yield from bulleted("Warnings", _warnings(sweep))

    with_own_score = [row for row in scored if row.score is not None]
    if with_own_score and not is_running:
        yield Heading("Score against the size of a group", only_on_pages=True)
        yield from _size_plots(with_own_score, is_loss)
    yield Heading("What was swept")
    yield sweep_facts(sweep, about, None if is_running else _time_taken(sweep))
    if sweep.by and sweep.by.comparison:
        yield from bulleted(
            "How the models were compared", _METHOD, folded=True, only_on_pages=True
        )


def group_rows(sweep: SweepSummary) -> Iterator[dict[str, Any]]:
    """Yield the rows of groups.csv. A key's column gets "key_" first if its name could clash."""
    assert sweep.by
    key_headers = []
    for name in sweep.by.columns:
        could_clash = name in _FIXED_COLUMNS or name.startswith(("param_", "key_"))
        key_headers.append(f"key_{name}" if could_clash else name)

    for group in sweep.groups:
        row = dict(zip(key_headers, _key_parts(group), strict=True))
        row |= {name: getattr(group, name) for name in _FIXED_COLUMNS}
        row |= {f"param_{name}": value for name, value in group.params.items()}
        if group.rounds:
            row["stopped_at_round"] = group.rounds
        yield row


def describe_fallback_rows(counts: Mapping[str, int]) -> str:
    """Say how many rows the model of all rows predicted, from a count for each reason."""
    whose = {"small": "was too small", "failed": "failed", "unseen": "training never saw"}
    parts = [f"{plural(count, 'row')} whose group {whose[why]}" for why, count in counts.items()]
    return f"The model of all rows predicted {listing(parts)}."


def _comparison_answer(sweep: SweepSummary) -> Iterator[Block]:
    """Answer whether the groups' own models beat one model of all rows, once they are saved."""
    if not sweep.by or not sweep.model_file:
        return
    command = predict_command(sweep)
    comparison = sweep.by.comparison
    if not comparison:
        if not sweep.by.all_rows:
            why = "With fallback = false there is no such model"
        elif not sweep.by.fits:
            why = "No group was scored: a retrain makes only the final fits"
        else:
            why = "No group has both scores, as when the metric needs classes that each one lacks"
        yield Answered(_QUESTION, f"That is not known. {why}.", command, "not-measured")
        return

    opening = {"better": "Yes.", "worse": "No.", "unclear": "That is unclear."}[comparison.verdict]
    groups_score = comparison.all_rows_score + comparison.gain
    text = f"{opening} They scored {groups_score:.4g} against its {comparison.all_rows_score:.4g}"
    if comparison.gain_interval:
        low, high = comparison.gain_interval
        text += f", a gain of {comparison.gain:+.2g} (95% interval {low:+.2g} to {high:+.2g})"
    text += (
        f". Of {plural(comparison.groups, 'group')} that have both scores, their own model won in "
        f"{comparison.better:,} and lost in {comparison.worse:,}."
    )
    yield Answered(_QUESTION, text, command, _VERDICTS[comparison.verdict])


def _training_answer(sweep: SweepSummary) -> Answered:
    """Answer how many groups were trained, were too small, failed or are still to train."""
    assert sweep.by
    counts: Counter[str] = Counter(row.status for row in sweep.groups)
    words = {"ok": "trained", "small": "too small", "failed": "failed", "planned": "still to train"}
    parts = [f"{counts[status]:,} {word}" for status, word in words.items() if counts[status]]
    text = f"{plural(len(sweep.groups), 'group')} by {listing(sweep.by.columns)}: {listing(parts)}."
    has_fallback = sweep.by.all_rows and sweep.by.all_rows.status == "ok"
    if has_fallback and (counts["small"] or counts["failed"]):
        text += " Those with no model of their own use the model of all rows."

    verdict = None
    if counts["failed"]:
        verdict = "unclear" if counts["ok"] else "limits"
    return Answered("What was trained?", text, verdict=verdict)


def _time_taken(sweep: SweepSummary) -> str | None:
    """Say how long the sweep took and how many fits it saved, or return None if unknown."""
    assert sweep.by
    if sweep.seconds is None:
        return None
    hosts = f" on each of {sweep.hosts} hosts" if (sweep.hosts or 1) > 1 else ""
    text = f"At {sweep.layout}{hosts} it took {duration(sweep.seconds)}."
    # A fit needs no training if another fit gives its score too (sharing), or if its candidate was
    # dropped as a clear loser (pruning).
    saved = sweep.by.fits - sweep.by.trained
    if saved:
        text += f" Sharing and pruning saved {saved:,} of the searches' {sweep.by.fits:,} fits."
    return text


def _warnings(sweep: SweepSummary) -> list[str]:
    """Return the commonest notes on the groups' models, and then the sweep's own warnings."""
    groups_by_note = defaultdict(list)
    for row in _with_all_rows(sweep):
        if row.note:
            groups_by_note[row.note].append(row)
    commonest = sorted(groups_by_note, key=lambda note: -len(groups_by_note[note]))

    notes = []
    for note in commonest[:MAX_SHOWN]:
        groups = groups_by_note[note]
        (example,) = _group_names(sweep, groups[:1])
        notes.append(f"For {plural(len(groups), 'model')}, such as {example}, {note}.")
    others = commonest[MAX_SHOWN:]
    if others:
        notes.append(f"groups.csv has {plural(len(others), 'more kind')} of note.")
    return [*notes, *sweep.warnings]


def _with_all_rows(sweep: SweepSummary) -> list[Group]:
    """Return the groups, followed by the entry for the model of all rows if there is one."""
    groups = list(sweep.groups)
    if sweep.by and sweep.by.all_rows:
        groups.append(sweep.by.all_rows)
    return groups


def _failed_by_cause(sweep: SweepSummary) -> list[list[Group]]:
    """Return a list of the failed groups for each cause of failure, the commonest first."""
    kinds = defaultdict(list)
    for row in _with_all_rows(sweep):
        if row.status == "failed":
            kinds[row.cause].append(row)
    return sorted(kinds.values(), key=len, reverse=True)


def _failures(sweep: SweepSummary) -> Iterator[str]:
    """Yield a line for each of the commonest causes of failure, with its first few groups."""
    kinds = _failed_by_cause(sweep)
    for rows in kinds[:MAX_SHOWN]:
        names = "; ".join(_group_names(sweep, rows[:MAX_SHOWN]))
        more = f"; and {len(rows) - MAX_SHOWN:,} more" if len(rows) > MAX_SHOWN else ""
        yield f"{len(rows):,} failed ({names}{more}). The first: {rows[0].reason}"
    others = kinds[MAX_SHOWN:]
    if others:
        yield f"groups.csv has {plural(len(others), 'more kind')} of failure."


def _tracebacks(sweep: SweepSummary) -> Iterator[Code]:
    """Yield one traceback for each of the commonest causes, if it says more than its reason."""
    for example, *_ in _failed_by_cause(sweep)[:_MAX_TRACEBACKS]:
        if example.error != example.reason:
            (name,) = _group_names(sweep, [example])
            yield Code(f"The traceback of {name}", example.error or "")


def _served_score(row: Group) -> float | None:
    """Return the score of the model that predicts a group: its own, or that of all rows."""
    return row.all_rows_score if row.status in ("small", "failed") else row.score


def _worst_first(groups: Iterable[Group], is_loss: bool) -> list[Group]:
    """Return the groups that have a score, worst first. With `is_loss`, a higher score is worse."""
    scored = (row for row in groups if _served_score(row) is not None)
    return sorted(scored, key=lambda row: _served_score(row) or 0, reverse=is_loss)


def _unscored_note(sweep: SweepSummary, scored: int) -> str:
    """Say how many groups have no score, given how many have one, or return "" if all do."""
    count = len(sweep.groups) - scored
    return f"With no score, and so left out: {plural(count, 'group')}." if count else ""


def _key_parts(row: Group) -> list[Any]:
    """Return a group's value in each of the columns that make the groups."""
    return row.key if isinstance(row.key, list) else [row.key]


def _key_labels(rows: Sequence[Group], column: int) -> list[str]:
    """Return a short label for each group's value in one column of its key, given by position."""
    values = (_key_parts(row)[column] for row in rows)
    texts = ["(missing)" if value is None else str(value) for value in values]
    return shortened(texts, _MAX_KEY_CHARACTERS)


def _group_names(sweep: SweepSummary, rows: Sequence[Group]) -> list[str]:
    """Name each group by its key, as in "shop=3, year=2020". The model of all rows comes last."""
    assert sweep.by
    columns = sweep.by.columns
    groups = [row for row in rows if row is not sweep.by.all_rows]
    labels_by_column = [_key_labels(groups, column) for column in range(len(columns))]
    names = [
        describe_params(dict(zip(columns, labels, strict=True)))
        for labels in zip(*labels_by_column, strict=True)
    ]
    if len(groups) < len(rows):
        names.append("the model of all rows")
    return names


def _groups_table(sweep: SweepSummary, groups: Sequence[Group], note: str = "") -> Table:
    """Tabulate the first few of `groups`, with their keys, scores and chosen parameters."""
    assert sweep.by
    rows = groups[:MAX_SHOWN]

    # Each column is a list of cells. The spaces keep a key's apart from another of the same name.
    key_cells = {
        name + " " * (column + 1): _key_labels(rows, column)
        for column, name in enumerate(sweep.by.columns)
    }
    choices = [describe_params(row.params) if row.params else "" for row in rows]
    held_out_scores = [_held_out_score(row) for row in rows]
    has_fallbacks = any(row.status != "ok" for row in rows)
    cells: dict[str, Sequence[str | None]] = {
        **key_cells,
        "score": [format_if_known(_served_score(row), "{:.4g}".format) for row in rows],
        "rows": [f"{row.rows:,}" for row in rows],
        "own model": [_HAS_OWN_MODEL[row.status] if has_fallbacks else None for row in rows],
        "held-out score": held_out_scores,
        "model of all rows": [format_if_known(row.all_rows_score, "{:.4g}".format) for row in rows],
        "gain": [format_if_known(row.gain, "{:+.2g}".format) for row in rows],
        "chose": [choice or None for choice in shortened(choices, _MAX_CHOICE_CHARACTERS)],
    }

    sentences = []
    if len(rows) < len(groups):
        sentences.append(f"These are {len(rows)} of {len(groups):,}.")
    if note:
        sentences.append(note)
    sentences.append(f"{sweep.run}/groups.csv has every group.")
    if any(held_out_scores):
        sentences.append("The gain is from the held-out score, which no lucky choice flatters.")

    return tabulate(
        range(len(rows)),
        {header: column.__getitem__ for header, column in cells.items()},
        note=" ".join(sentences),
        text=[*key_cells, "own model", "chose"],
        user_named=list(key_cells),
    )


def _held_out_score(row: Group) -> str | None:
    """Write a group's score when each fold takes the parameters that the other folds chose.

    It is None with no parameters to choose, since it would only repeat the group's score.
    """
    if row.gain is None or not row.params:
        return None
    return f"{(row.all_rows_score or 0) + row.gain:.4g}"


def _size_plots(scored: Sequence[Group], is_loss: bool) -> Iterator[Plot]:
    """Yield charts of the groups' scores, and of their gains, against their numbers of rows."""
    by_size = sorted(scored, key=lambda row: row.rows)
    stride = 1 + len(by_size) // MAX_DOTS
    shown = by_size[::stride]
    is_wide = by_size[-1].rows > 10 * by_size[0].rows

    def plot(title: str, y_label: str, series: list[Series], caption: str) -> Plot:
        if len(shown) < len(scored):
            caption += f" {len(shown):,} of the {len(scored):,} are shown."
        x_label = "rows of the group"
        return Plot(title, x_label, y_label, series, caption, log_x=is_wide, from_zero=False)

    label = "score (lower is better)" if is_loss else "score (higher is better)"
    scores = Series("each group", [Point(row.rows, row.score or 0) for row in shown], "dots")
    yield plot("Score against rows", label, [scores], "Each dot is a group.")

    gains = [Point(row.rows, row.gain) for row in shown if row.gain is not None]
    if gains:
        zero_line = Series("no gain", [Point(gains[0].x, 0), Point(gains[-1].x, 0)], "guide")
        yield plot(
            "Gain over the model of all rows",
            "own score − its score",
            [Series("each group", gains, "dots"), zero_line],
            "If the dots are below the line up to some size, set min_rows to that size.",
        )
