"""How much work a search shared. Pickled searches name this module."""

from collections import Counter
from collections.abc import Collection

from msgspec import Struct

from throughput.records.run import Fitted
from throughput.units import plural

PRUNED = "its candidate was pruned"


class SharingSummary(Struct, frozen=True):
    """Counts of fits, of which each is one candidate on one fold.

    Of the `fits` that were asked for, some were `trained`, and `not_saved` counts those by their
    reason. `saved` counts the others by what answered for them. `reused` counts the trained fits
    that took something from an earlier one.
    """

    fits: int
    trained: int
    saved: dict[str, int]
    reused: dict[str, int]
    not_saved: dict[str, int]

    def headline(self) -> str:
        asked, saved = plural(self.fits, "fit"), self.fits - self.trained
        return f"{asked} asked for: {self.trained:,} trained, and {saved:,} saved."

    def details(self) -> list[str]:
        return [
            *(f"{count:,} saved: {source}." for source, count in self.saved.items()),
            *(f"{count:,} trained, because {why}." for why, count in self.not_saved.items()),
            *(f"{count:,} of those trained reused {work}." for work, count in self.reused.items()),
        ]

    def __repr__(self) -> str:
        return "\n  ".join([self.headline(), *self.details()])


def summarise_sharing(fits: Collection[Fitted]) -> SharingSummary:
    trained = [fit for fit in fits if not fit.saved_by]
    saved = Counter(fit.saved_by for fit in fits if fit.saved_by)
    reused = Counter(work for fit in trained for work in fit.reused)
    reasons = Counter(fit.not_saved or "they failed" for fit in trained)
    counts = (dict(counter.most_common()) for counter in (saved, reused, reasons))
    return SharingSummary(len(fits), len(trained), *counts)
