"""Shortens labels without making any two of them read alike."""

from collections import Counter
from collections.abc import Sequence


def shortened(labels: Sequence[str], width: int) -> list[str]:
    """Put "…" for the middle of each long label. Those that differ only there are left whole."""
    short = {label: _without_middle(label, width) for label in labels}
    uses = Counter(short.values())
    return [short[label] if uses[short[label]] == 1 else label for label in labels]


def _without_middle(label: str, width: int) -> str:
    if len(label) <= width:
        return label
    start = width // 2
    end = width - start - 1
    return f"{label[:start]}…{label[-end:]}"
