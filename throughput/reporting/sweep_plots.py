"""The charts of a sweep's scores against each of its parameters.

A sweep is a search whose candidates, each one combination of parameters, are listed best first.
`section` is the `[sweep]` table that gave the values. An effect is what one parameter does to the
score, and `matters` if that stands out from the noise.
"""

from collections.abc import Iterator, Sequence

from throughput.analysis.parameters import Effect, are_numbers, is_whole_grid
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.records.experiment import Range, SweepSection
from throughput.reporting.document import Block, Dots, Paragraph, Plot, Point, Series
from throughput.stats import Interval

MAX_CHARTS = 12
MAX_DOTS = 500
MAX_NAMES = 24
# With more values than this, the bars would hide each other.
_MAX_BARS = 60
_MIN_VALUES_FOR_A_LINE = 3
_BARS_CAPTION = "Bars run from the worst fold to the best."


def score_plots(
    sweep: SweepSummary, section: SweepSection, effects: Sequence[Effect]
) -> Iterator[Block]:
    """Yield a chart of the scores against each parameter that varied, largest effect first."""
    scored = [row for row in sweep.candidates if row.score is not None]
    varied = [effect for effect in effects if len(_best_at_each_value(scored, effect.name)) > 1]
    better = "lower" if section.direction == "minimize" else "higher"
    label = f"{sweep.metric or 'score'} ({better} is better)"

    for effect in varied[:MAX_CHARTS]:
        if not are_numbers([row.params[effect.name] for row in scored]):
            yield _categorical_plot(scored, effect.name, label)
            continue
        # A line needs a real effect, and every combination of values to have been tried.
        # Otherwise the noise, or the other parameters, would shape it.
        has_trend = bool(effect.matters) and is_whole_grid(sweep, section)
        is_from_range = isinstance(section.params[effect.name], Range)
        yield _numeric_plot(scored, effect.name, label, has_trend, is_from_range)

    if len(varied) > MAX_CHARTS:
        yield Paragraph(f"Of {len(varied)} parameters, these {MAX_CHARTS} have the largest effect.")
    if varied and len(scored) < len(sweep.candidates):
        total = len(sweep.candidates)
        yield Paragraph(f"Only the {len(scored):,} of {total:,} candidates with a score are drawn.")


def _best_at_each_value(scored: Sequence[Candidate], name: str) -> dict[str, Candidate]:
    """Return the best candidate at each value of the parameter `name`, by the value as text.

    `scored` must be best first, and so is the result.
    """
    best: dict[str, Candidate] = {}
    for row in scored:
        best.setdefault(str(row.params[name]), row)
    return best


def _fold_range(row: Candidate) -> Interval | None:
    """Return a candidate's lowest and highest fold scores, or None if it has fewer than two."""
    scores = [score for score in row.fold_scores if score is not None]
    return (min(scores), max(scores)) if len(scores) > 1 else None


def _categorical_plot(scored: Sequence[Candidate], name: str, label: str) -> Dots:
    """Chart the best score at each value of a parameter whose values are not all numbers."""
    best = _best_at_each_value(scored, name)
    shown = dict(list(best.items())[:MAX_NAMES])
    caption = ["Each dot is the best candidate with that value."]
    if _fold_range(scored[0]):
        caption.append(_BARS_CAPTION)
    if len(shown) < len(best):
        caption.append(f"These are the best {len(shown)} of {len(best):,} values.")
    values = {text: (row.score or 0, _fold_range(row)) for text, row in shown.items()}
    return Dots(f"Score against {name}", label, values, " ".join(caption))


def _numeric_plot(
    scored: Sequence[Candidate], name: str, label: str, has_trend: bool, is_from_range: bool
) -> Plot:
    """Chart the candidates' scores against a numeric parameter, and mark the best at each value.

    With `has_trend`, a line joins those. If very many values were drawn at random from a range,
    only the best of all is marked. `scored` is best first, and `label` is that of the score.
    """
    stride = 1 + (len(scored) - 1) // MAX_DOTS
    sample = scored[::stride]
    cloud = [Point(row.params[name], row.score or 0) for row in sample]

    best = list(_best_at_each_value(scored, name).values())
    max_marked = 1 if is_from_range and len(best) > _MAX_BARS else _MAX_BARS
    marked = [
        Point(row.params[name], row.score or 0, _fold_range(row)) for row in best[:max_marked]
    ]
    is_every_value = len(marked) == len(best)
    marked_name = "the best at each value" if is_every_value else f"the best {len(marked)}"
    has_line = has_trend and is_every_value and len(best) >= _MIN_VALUES_FOR_A_LINE

    caption = [_BARS_CAPTION] if _fold_range(scored[0]) else []
    if len(sample) < len(scored):
        caption.append(f"{len(sample):,} of the {len(scored):,} candidates are drawn.")
    values = [row.params[name] for row in best]
    return Plot(
        title=f"Score against {name}",
        x_label=name,
        y_label=label,
        series=[
            Series("each candidate", cloud, "cloud"),
            Series(marked_name, sorted(marked), "line" if has_line else "dots"),
        ],
        caption=" ".join(caption),
        log_x=min(values) > 0 and max(values) > 30 * min(values),
        whole_x=all(type(value) is int for value in values),
        from_zero=False,
    )
