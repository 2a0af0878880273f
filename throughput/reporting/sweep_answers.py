"""The plain answers that a sweep's report starts with.

A sweep is a search whose candidates, each one combination of parameters, are listed best first.
Sharing lets one fit give the scores of several candidates. Pruning drops clear losers before they
have had all their folds. An effect is what one parameter does to the score. An answer's verdict
only sets its colour: "limits" is bad news, and "does-not-limit" is good news. "unclear" and
"not-measured" leave the question open.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from throughput.analysis.parameters import Effect
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.reporting.document import Answered
from throughput.system import SYSTEM
from throughput.units import duration, listing, plural

_MIN_DIGITS = 3
_MAX_DIGITS = 6
_MAX_NAMED_PARAMETERS = 100
# Two timings of one model can differ by this factor.
_MUCH_QUICKER = 0.8


def sweep_answers(
    sweep: SweepSummary, effects: Sequence[Effect], is_running: bool
) -> Iterator[Answered]:
    """Yield which candidate is best, whether others tie, what mattered and what sharing saved.

    While the sweep runs, only the best so far is given.
    """
    if sweep.best_params is None:
        if not is_running:
            yield _answer_without_a_score(sweep)
        return
    yield _winner_answer(sweep)
    if is_running:
        return
    if len(sweep.candidates) > 1:
        yield _ties_answer(sweep)
    if effects:
        yield Answered("Which parameters mattered?", " ".join(_parameter_sentences(sweep, effects)))
    if sweep.sharing:
        yield _savings_answer(sweep)


def best_sentence(sweep: SweepSummary) -> str:
    """Say what the best score is, and which parameters gave it. The sweep must have a score."""
    best = sweep.candidates[0]
    assert best.score is not None
    score = score_writer(sweep)(best.score)
    if best.score_stdev:
        score += f" ± {best.score_stdev:.2g} over {sweep.folds} folds"
    metric = f" ({sweep.metric})" if sweep.metric else ""
    return f"The best score{metric} is {score}, with {describe_params(best.params)}."


def predict_command(sweep: SweepSummary) -> str | None:
    """Return the command that predicts with a sweep's saved model, or None if it saved none."""
    words = ["throughput", "predict", sweep.run, "DATA"]
    return SYSTEM.command_line(words) if sweep.model_file else None


def score_writer(sweep: SweepSummary) -> Callable[[float], str]:
    """Return a function that writes a score with no more digits than the folds can support."""
    best = sweep.candidates[0]
    digits = _MAX_DIGITS
    if best.score and best.score_stdev:
        # The score ends at the place of the standard deviation's second digit.
        digits = _exponent(best.score) - _exponent(best.score_stdev) + 2
    digits = min(max(digits, _MIN_DIGITS), _MAX_DIGITS)
    return lambda score: f"{score:.{digits}g}"


def describe_params(params: Mapping[str, Any]) -> str:
    """Write parameters as "a=1, b=2", or as "the given parameters" if there are none."""
    return ", ".join(f"{name}={value}" for name, value in params.items()) or "the given parameters"


def _exponent(number: float) -> int:
    """Return the power of ten of a number's first significant digit."""
    return math.floor(math.log10(abs(number)))


def _count_with_status(sweep: SweepSummary, status: str) -> int:
    return sum(row.status == status for row in sweep.candidates)


def _answer_without_a_score(sweep: SweepSummary) -> Answered:
    """Answer which candidate is best when none has a score, by counting those that ended."""
    total = len(sweep.candidates)
    finished = _count_with_status(sweep, "ok")
    failed = _count_with_status(sweep, "failed")
    text = f"{finished:,} of {plural(total, 'candidate')} finished, and none has a score."
    if failed:
        text += f" {failed:,} of {total:,} failed."

    verdict = None
    if not finished:
        verdict = "limits" if failed else "unclear"
    return Answered("Which candidate is best?", text, verdict=verdict)


def _winner_answer(sweep: SweepSummary) -> Answered:
    """Answer which candidate is best, with a caution that the best of many scores is lucky."""
    text = best_sentence(sweep)
    tried = _count_with_status(sweep, "ok") + _count_with_status(sweep, "pruned")
    failed = _count_with_status(sweep, "failed")
    if failed:
        text += f" {failed:,} of {len(sweep.candidates):,} failed."
    if tried > 1 and sweep.folds > 1:
        text += f" The best of {tried:,} scores flatters itself: expect a little less on new data."
    question = "Which candidate is best?" if sweep.complete else "Which is best so far?"
    return Answered(question, text, predict_command(sweep))


def _ties_answer(sweep: SweepSummary) -> Answered:
    """Answer whether any other candidate is as good as the best, within the noise of the folds."""
    question = "Are others as good?"
    best = sweep.candidates[0]
    ties = [sweep.candidates[position] for position in sweep.ties]
    rivals = sum(row.score is not None for row in sweep.candidates) - 1
    if not rivals:
        text = "That is not known: no other has a score."
        return Answered(question, text, verdict="not-measured")

    if sweep.folds == 1:
        if ties:
            text = f"Yes. It shares exactly that score with {plural(len(ties), 'other')}."
            return Answered(question, text, verdict="unclear")
        text = "That is not known: one score each says nothing of the noise."
        return Answered(question, text, verdict="not-measured")

    if not ties:
        lead = (best.score or 0) - (sweep.candidates[1].score or 0)
        text = (
            "No. Compared fold by fold, every other candidate with a score is worse. The next is "
            f"{lead:.2g} behind."
        )
        return Answered(question, text, verdict="does-not-limit")
    text = (
        f"Yes. Compared fold by fold, it ties with {len(ties):,} of the {plural(rivals, 'other')}: "
        f"its lead is within the noise. {_describe_quickest(best, ties)}"
    )
    return Answered(question, text, verdict="unclear")


def _describe_quickest(best: Candidate, ties: Sequence[Candidate]) -> str:
    """Say whether a candidate that ties with the best is much quicker to train, and which."""
    quickest = min([best, *ties], key=lambda row: row.seconds or 0)
    quickest_seconds = quickest.seconds or 0
    best_seconds = best.seconds or 0
    if quickest_seconds >= _MUCH_QUICKER * best_seconds:
        return "None of them is much quicker to train."
    return (
        f"The quickest of them to train is {describe_params(quickest.params)}, which took "
        f"{duration(quickest_seconds)} against the best one's {duration(best_seconds)}."
    )


def _parameter_sentences(sweep: SweepSummary, effects: Sequence[Effect]) -> Iterator[str]:
    """Say which parameters mattered, which did not, and which were best at an end of the range."""
    important = [effect for effect in effects if effect.matters]
    if important:
        losses = [f"{effect.loss:.2g} for {effect.name}" for effect in important]
        behind_by = listing(losses, _MAX_NAMED_PARAMETERS)
        yield f"{_parameter_names(important)} mattered."
        yield f"At the worst value of each, the best score is behind by {behind_by}."

    unimportant = [effect for effect in effects if effect.matters is False]
    if unimportant:
        names = _parameter_names(unimportant)
        yield f"The choice of {names} makes no clear difference to the best score."

    unknown = [effect for effect in effects if effect.matters is None]
    if unknown:
        why = "too few of the candidates have a score"
        if _count_with_status(sweep, "pruned"):
            why = "pruning chose the candidates that have a score"
        yield f"That is not known for {_parameter_names(unknown)}, as {why}."

    at_edge = [effect for effect in effects if effect.edge and effect.matters is not False]
    if at_edge:
        best_params = sweep.candidates[0].params
        edges = [
            f"{effect.name}={best_params[effect.name]} is at the {effect.edge} end"
            for effect in at_edge
        ]
        yield f"The best is at the edge of its range: {listing(edges, _MAX_NAMED_PARAMETERS)}."
        yield "Try beyond that, if the model allows it."


def _parameter_names(effects: Sequence[Effect]) -> str:
    return listing([effect.name for effect in effects], _MAX_NAMED_PARAMETERS)


def _savings_answer(sweep: SweepSummary) -> Answered:
    """Answer how much training was saved by sharing fits and, if any were dropped, by pruning."""
    assert sweep.sharing
    text = sweep.sharing.headline()
    pruned = [row for row in sweep.candidates if row.status == "pruned"]
    if not pruned:
        return Answered("What did sharing save?", text)
    if sweep.screens:
        text += f" Pruning also trained {plural(sweep.screens, 'screen')}, which are short fits."
    text += (
        f" {len(pruned):,} of {len(sweep.candidates):,} were pruned, and have no score. Pruning "
        f"can miss the very best, above all a model that learns slowly."
    )
    text += _describe_closest_pruned(sweep, pruned)
    return Answered("What did sharing and pruning save?", text)


def _describe_closest_pruned(sweep: SweepSummary, pruned: Sequence[Candidate]) -> str:
    """Name the pruned candidate that did best against the winner, on the folds that it got.

    The sentence starts with a space. It is empty if no pruned candidate was scored on a fold.
    """
    best_scores = sweep.candidates[0].fold_scores

    def gaps(row: Candidate) -> list[float]:
        """Return how far a candidate was behind the winner on each fold that both have."""
        pairs = zip(best_scores, row.fold_scores, strict=False)
        return [best - score for best, score in pairs if best is not None and score is not None]

    comparable = [row for row in pruned if gaps(row)]
    if not comparable:
        return ""
    closest = min(comparable, key=lambda row: fmean(gaps(row)))
    gap = fmean(gaps(closest))
    return (
        f" The closest that it dropped was {describe_params(closest.params)}, {abs(gap):.2g} "
        f"{'behind' if gap >= 0 else 'ahead'} after {len(gaps(closest))} of {sweep.folds} folds."
    )
