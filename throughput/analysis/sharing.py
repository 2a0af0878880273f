"""How much work a search shared. Pickled searches name this module.

One trained fit can give the exact scores of several candidates, as a forest of 100 trees also gives
the score of its first 50. A fit is saved if it needed no training, for that reason or because its
candidate was pruned as a clear loser.
"""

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
        """Return a sentence with the numbers of fits asked for, trained and saved."""
        asked = plural(self.fits, "fit")
        saved = self.fits - self.trained
        return f"{asked} asked for: {self.trained:,} trained, and {saved:,} saved."

    def details(self) -> list[str]:
        """Return a sentence for each way that fits were saved, had to be trained or reused work."""
        return [
            *(f"{count:,} saved: {source}." for source, count in self.saved.items()),
            *(f"{count:,} trained, because {why}." for why, count in self.not_saved.items()),
            *(
                f"{count:,} of all the trained fits reused {work}."
                for work, count in self.reused.items()
            ),
        ]

    def __repr__(self) -> str:
        return "\n  ".join([self.headline(), *self.details()])


def summarise_sharing(fits: Collection[Fitted]) -> SharingSummary:
    """Count a search's fits by how they were answered, the commonest way first."""
    trained = [fit for fit in fits if not fit.saved_by]
    saved = Counter(fit.saved_by for fit in fits if fit.saved_by)
    reused = Counter(work for fit in trained for work in fit.reused)
    reasons = Counter(fit.not_saved or "they failed" for fit in trained)
    return SharingSummary(
        fits=len(fits),
        trained=len(trained),
        saved=dict(saved.most_common()),
        reused=dict(reused.most_common()),
        not_saved=dict(reasons.most_common()),
    )
