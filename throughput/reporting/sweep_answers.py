"""The plain answers that a sweep's report starts with."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from throughput.analysis.parameters import Effect
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.reporting.document import Answered
from throughput.system import SYSTEM
from throughput.units import duration, listing, plural

_MIN_DIGITS, _MAX_DIGITS = 3, 6
# Two timings of one model can differ by this factor.
_MUCH_QUICKER = 0.8


def sweep_answers(
    sweep: SweepSummary, effects: Sequence[Effect], is_running: bool
) -> Iterator[Answered]:
    if sweep.best_params is None:
        if not is_running:
            yield _without_a_score(sweep)
        return
    yield _winner(sweep)
    if is_running:
        return
    if len(sweep.candidates) > 1:
        yield _ties(sweep)
    if effects:
        yield Answered("Which parameters mattered?", " ".join(_parameters(sweep, effects)))
    if sweep.sharing:
        yield _savings(sweep)


def best_sentence(sweep: SweepSummary) -> str:
    best = sweep.candidates[0]
    assert best.score is not None
    score = score_writer(sweep)(best.score)
    if best.score_stdev:
        score += f" ± {best.score_stdev:.2g} over {sweep.folds} folds"
    metric = f" ({sweep.metric})" if sweep.metric else ""
    return f"The best score{metric} is {score}, with {named(best.params)}."


def predict_command(sweep: SweepSummary) -> str | None:
    words = ["throughput", "predict", sweep.run, "DATA"]
    return SYSTEM.command_line(words) if sweep.model_file else None


def score_writer(sweep: SweepSummary) -> Callable[[float], str]:
    """Return what writes a score with no more digits than the folds can support."""
    best = sweep.candidates[0]
    digits = _MAX_DIGITS
    if best.score and best.score_stdev:
        # The last digit is that of the deviation's second.
        digits = _exponent(best.score) - _exponent(best.score_stdev) + 2
    return f"{{:.{min(max(digits, _MIN_DIGITS), _MAX_DIGITS)}g}}".format


def named(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items()) or "the given parameters"


def _exponent(number: float) -> int:
    return math.floor(math.log10(abs(number)))


def _count(sweep: SweepSummary, status: str) -> int:
    return sum(row.status == status for row in sweep.candidates)


def _without_a_score(sweep: SweepSummary) -> Answered:
    total, finished, failed = len(sweep.candidates), _count(sweep, "ok"), _count(sweep, "failed")
    text = f"{finished:,} of {plural(total, 'candidate')} finished, and none has a score."
    if failed:
        text += f" {failed:,} of {total:,} failed."
    verdict = None if finished else "limits" if failed else "unclear"
    return Answered("Which candidate is best?", text, verdict=verdict)


def _winner(sweep: SweepSummary) -> Answered:
    text = best_sentence(sweep)
    tried = _count(sweep, "ok") + _count(sweep, "pruned")
    if failed := _count(sweep, "failed"):
        text += f" {failed:,} of {len(sweep.candidates):,} failed."
    if tried > 1 and sweep.folds > 1:
        text += f" The best of {tried:,} scores flatters itself: expect a little less on new data."
    question = "Which candidate is best?" if sweep.complete else "Which is best so far?"
    return Answered(question, text, predict_command(sweep))


def _ties(sweep: SweepSummary) -> Answered:
    question = "Are others as good?"
    best = sweep.candidates[0]
    ties = [sweep.candidates[position] for position in sweep.ties]
    rivals = sum(row.score is not None for row in sweep.candidates) - 1
    if not rivals:
        return Answered(question, "That is not known: no other has a score.", None, "not-measured")
    if sweep.folds == 1:
        text = "That is not known: one score each says nothing of the noise."
        if ties:
            text = f"Yes. It shares exactly that score with {plural(len(ties), 'other')}."
        return Answered(question, text, None, "unclear" if ties else "not-measured")
    if not ties:
        lead = (best.score or 0) - (sweep.candidates[1].score or 0)
        text = (
            "No. Compared fold by fold, every other candidate with a score is worse. The next is "
            f"{lead:.2g} behind."
        )
        return Answered(question, text, None, "does-not-limit")
    text = (
        f"Yes. Compared fold by fold, it ties with {len(ties):,} of the {plural(rivals, 'other')}: "
        f"its lead is within the noise. {_cheapest(best, ties)}"
    )
    return Answered(question, text, None, "unclear")


def _cheapest(best: Candidate, ties: Sequence[Candidate]) -> str:
    cheapest = min([best, *ties], key=lambda row: row.seconds or 0)
    if (cheapest.seconds or 0) >= _MUCH_QUICKER * (best.seconds or 0):
        return "None of them is much quicker to train."
    return (
        f"The quickest of them to train is {named(cheapest.params)}, which took "
        f"{duration(cheapest.seconds or 0)} against the best one's {duration(best.seconds or 0)}."
    )


def _parameters(sweep: SweepSummary, effects: Sequence[Effect]) -> Iterator[str]:
    important = [effect for effect in effects if effect.matters]
    if important:
        losses = [f"{effect.loss:.2g} for {effect.name}" for effect in important]
        yield f"{_names(important)} mattered."
        yield f"At the worst value of each, the best score is behind by {listing(losses, 100)}."
    if quiet := [effect for effect in effects if effect.matters is False]:
        yield f"The choice of {_names(quiet)} makes no clear difference to the best score."
    if unknown := [effect for effect in effects if effect.matters is None]:
        why = "too few of the candidates have a score"
        if _count(sweep, "pruned"):
            why = "pruning chose the candidates that have a score"
        yield f"That is not known for {_names(unknown)}, as {why}."
    at_edge = [effect for effect in effects if effect.edge and effect.matters is not False]
    if at_edge:
        best = sweep.candidates[0].params
        edges = [f"{own.name}={best[own.name]} is at the {own.edge} end" for own in at_edge]
        yield f"The best is at the edge of its range: {listing(edges, 100)}."
        yield "Try beyond that, if the model allows it."


def _names(effects: Sequence[Effect]) -> str:
    return listing([effect.name for effect in effects], 100)


def _savings(sweep: SweepSummary) -> Answered:
    assert sweep.sharing
    text = sweep.sharing.headline()
    pruned = [row for row in sweep.candidates if row.status == "pruned"]
    if not pruned:
        return Answered("What did sharing save?", text)
    if sweep.screens:
        text += f" Pruning also trained {plural(sweep.screens, 'screen')}, which are short fits."
    text += (
        f" {len(pruned):,} of {len(sweep.candidates):,} were pruned, and have no score. Pruning "
        f"can miss the very best, above all a model that learns slowly.{_closest(sweep, pruned)}"
    )
    return Answered("What did sharing and pruning save?", text)


def _closest(sweep: SweepSummary, pruned: Sequence[Candidate]) -> str:
    """Name the pruned candidate that did best against the winner, on the folds that it got."""
    best_scores = sweep.candidates[0].fold_scores

    def gaps(row: Candidate) -> list[float]:
        pairs = zip(best_scores, row.fold_scores, strict=False)
        return [best - own for best, own in pairs if best is not None and own is not None]

    closest = min(filter(gaps, pruned), key=lambda row: fmean(gaps(row)), default=None)
    if not closest:
        return ""
    gap = fmean(gaps(closest))
    return (
        f" The closest that it dropped was {named(closest.params)}, {abs(gap):.2g} "
        f"{'behind' if gap >= 0 else 'ahead'} after {len(gaps(closest))} of {sweep.folds} folds."
    )
