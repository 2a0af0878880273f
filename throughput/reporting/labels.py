"""Shortens labels without making any two of them read alike."""

from collections import Counter
from collections.abc import Sequence


def shortened(labels: Sequence[str], width: int) -> list[str]:
    """Shorten each label to `width` characters, by putting "…" for its middle.

    Labels that differ only in their middles are left whole.
    """
    short = {label: _without_middle(label, width) for label in labels}
    uses = Counter(short.values())
    return [short[label] if uses[short[label]] == 1 else label for label in labels]


def _without_middle(label: str, width: int) -> str:
    if len(label) <= width:
        return label
    head_length = width // 2
    tail_length = width - head_length - 1
    return f"{label[:head_length]}…{label[-tail_length:]}"
