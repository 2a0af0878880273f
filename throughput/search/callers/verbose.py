"""What the classes show with `verbose`: a progress bar, and a line for each fit."""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from joblib.logger import short_format_time

from throughput.search.engine.progress import Progress
from throughput.search.engine.tasks import score_of_metric
from throughput.units import duration

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}{desc}"
# scikit-learn pads its line for each fit with dots, to this width.
_LINE_WIDTH = 80


class Bar(Progress):
    """A progress bar on standard error, which counts `total` things that are called `unit`.

    It is redrawn in place in a terminal and in a notebook.
    """

    def __init__(self, total: int, unit: str) -> None:
        super().__init__()
        from tqdm import tqdm

        is_redrawn = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=total,
            unit=unit,
            bar_format=_BAR_FORMAT,
            mininterval=0.2 if is_redrawn else 30,  # A log keeps every drawing.
            miniters=0,
            maxinterval=math.inf,
        )

    def report(self) -> None:
        """Redraw the bar. The base class keeps `tasks_done` and `seconds_left` up to date."""
        self._draw(self.tasks_done)

    def close(self) -> None:
        """Draw the bar for the last time, and end its line."""
        self.report()
        self._bar.close()

    def _draw(self, done: int, text: str = "") -> None:
        """Set the bar to `done`, with the time left and `text` after it, and redraw it if due."""
        if self.seconds_left is not None and done < self._bar.total:
            text = f", {duration(self.seconds_left)} left{text}"
        self._bar.n = done
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(0)


class VerboseProgress(Bar):
    """A search's progress bar, with its best score so far and scikit-learn's line for each fit.

    `level` is the user's `verbose`, and `folds` is the number of folds. Of several metrics, the
    best score is that of `metric`, or else of the first.
    """

    def __init__(
        self, level: int, candidates: Sequence[Mapping[str, Any]], folds: int, metric: Any
    ) -> None:
        super().__init__(len(candidates) * folds, "fits")
        self._level = level
        self._candidates = candidates
        self._folds = folds
        self._metric = metric
        self._scores: dict[int, list[float]] = defaultdict(list)
        # The most folds that any candidate has finished, and the best mean of so many.
        self._best = (0, -math.inf)

    def add(self, candidate: int, fold: int, scores: Mapping[str, Any], with_line: bool) -> None:
        """Count one fit, given what scikit-learn's `_fit_and_score` returned for it.

        With `with_line`, also print the fit's line, if `verbose` is high enough.
        """
        score = score_of_metric(scores["test_scores"], self._metric)
        if isinstance(score, Real) and not scores["fit_error"] and not math.isnan(score):
            fold_scores = self._scores[candidate]
            fold_scores.append(float(score))
            self._best = max(self._best, (len(fold_scores), fmean(fold_scores)))

        if with_line and self._level > 1:
            self._bar.write(self._fit_line(candidate, fold, scores), sys.stdout)
        self._bar.n += 1

    def report(self) -> None:
        """Draw the bar, with the best mean score among the candidates with the most folds done."""
        folds_done, best_mean = self._best
        text = ""
        if folds_done:
            text = f", best {best_mean:.4g}"
            if folds_done < self._folds:
                text += f" on {folds_done} of {self._folds} folds"
        self._draw(self._bar.n, text)

    def _fit_line(self, candidate: int, fold: int, scores: Mapping[str, Any]) -> str:
        """Return the line that scikit-learn prints at the end of a fit, at this level of `verbose`.

        scikit-learn can't be left to print it, since its line would time only the scoring.
        """
        position = ""
        if self._level > 2:
            position += f" {fold + 1}/{self._folds}"
        if self._level > 9:
            position += f"; {candidate + 1}/{len(self._candidates)}"

        params = self._candidates[candidate]
        text = ", ".join(f"{name}={params[name]}" for name in sorted(params))
        if params:
            text += ";"
        if self._level > 2:
            text += _scores_text(scores["test_scores"], scores.get("train_scores"))
        seconds = scores["fit_time"] + scores["score_time"]
        text += f" total time={short_format_time(seconds)}"

        return f"[CV{position}] END ".ljust(_LINE_WIDTH - len(text), ".") + text


def _scores_text(test: Any, train: Any) -> str:
    """Format a fit's scores as scikit-learn does.

    `test` and `train` are each a number, or a dict by metric. `train` is None if it was not scored.
    """
    if isinstance(test, dict):
        text = ""
        for name in sorted(test):
            train_text = f"train={train[name]:.3f}, " if train else ""
            text += f" {name}: ({train_text}test={test[name]:.3f})"
        return text
    if train is None:
        return f", score={test:.3f}"
    return f", score=(train={train:.3f}, test={test:.3f})"
