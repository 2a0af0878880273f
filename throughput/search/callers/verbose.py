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
from throughput.search.engine.tasks import of_metric
from throughput.units import duration

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}{desc}"


class Bar(Progress):
    """It goes to standard error, and is redrawn in place in a terminal and in a notebook."""

    def __init__(self, total: int, unit: str) -> None:
        super().__init__()
        from tqdm import tqdm

        is_redrawn = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=total,
            unit=unit,
            bar_format=_BAR,
            mininterval=0.2 if is_redrawn else 30,  # A log keeps every drawing.
            miniters=0,
            maxinterval=math.inf,
        )

    def report(self) -> None:
        self._draw(self.tasks_done)

    def close(self) -> None:
        self.report()
        self._bar.close()

    def _draw(self, done: int, text: str = "") -> None:
        if self.seconds_left is not None and done < self._bar.total:
            text = f", {duration(self.seconds_left)} left{text}"
        self._bar.n = done
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(0)


class VerboseProgress(Bar):
    """Of several metrics, it follows `metric`, or else the first."""

    def __init__(
        self, level: int, candidates: Sequence[Mapping[str, Any]], folds: int, metric: Any
    ) -> None:
        super().__init__(len(candidates) * folds, "fits")
        self._level, self._candidates, self._folds, self._metric = level, candidates, folds, metric
        self._scores: dict[int, list[float]] = defaultdict(list)
        # The most folds that any candidate has finished, and the best mean of so many.
        self._best = 0, -math.inf

    def add(self, candidate: int, fold: int, scores: Mapping[str, Any], with_line: bool) -> None:
        """Take what scikit-learn's `_fit_and_score` returned for one fit."""
        score = of_metric(scores["test_scores"], self._metric)
        if isinstance(score, Real) and not scores["fit_error"] and not math.isnan(score):
            (own := self._scores[candidate]).append(float(score))
            self._best = max(self._best, (len(own), fmean(own)))
        if with_line and self._level > 1:
            self._bar.write(self._line(candidate, fold, scores), sys.stdout)
        self._bar.n += 1

    def report(self) -> None:
        (folds, best), text = self._best, ""
        if folds:
            text += f", best {best:.4g}"
            text += f" on {folds} of {self._folds} folds" if folds < self._folds else ""
        self._draw(self._bar.n, text)

    def _line(self, candidate: int, fold: int, scores: Mapping[str, Any]) -> str:
        """Write what scikit-learn would. Its own line would have only the time of the scoring."""
        params = self._candidates[candidate]
        place = f" {fold + 1}/{self._folds}" if self._level > 2 else ""
        place += f"; {candidate + 1}/{len(self._candidates)}" if self._level > 9 else ""
        text = ", ".join(f"{name}={params[name]}" for name in sorted(params))
        text += ";" if params else ""
        if self._level > 2:
            text += _scores_text(scores["test_scores"], scores.get("train_scores"))
        text += f" total time={short_format_time(scores['fit_time'] + scores['score_time'])}"
        return f"[CV{place}] END ".ljust(80 - len(text), ".") + text


def _scores_text(test: Any, train: Any) -> str:
    if isinstance(test, dict):
        return "".join(
            f" {name}: ({f'train={train[name]:.3f}, ' if train else ''}test={test[name]:.3f})"
            for name in sorted(test)
        )
    return (
        f", score={test:.3f}" if train is None else f", score=(train={train:.3f}, test={test:.3f})"
    )
