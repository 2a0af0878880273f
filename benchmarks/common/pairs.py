"""Comparisons in pairs. A shared machine's speed drifts, so the sides take turns at going first."""

from statistics import geometric_mean

from throughput.stats import estimate
from throughput.units import plural


def in_turn(sides, pair):
    """Return the sides in the order in which a pair runs them: as given if its number is even."""
    return list(sides)[::-1] if pair % 2 else list(sides)


def in_pairs(measure, sides, pairs):
    """Call `measure(side)` for each side in each pair, and return each side's list of results."""
    results = {side: [] for side in sides}
    for pair in range(pairs):
        for side in in_turn(sides, pair):
            results[side].append(measure(side))
    return results


def ratios_of(numerators, denominators):
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def ratio_in_pairs(ours, peer, pairs):
    """Call two functions in pairs, the peer first, and describe our result ÷ the peer's."""
    results = in_pairs(lambda side: side(), [peer, ours], pairs)
    return with_interval(ratios_of(results[ours], results[peer]))


def with_interval(ratios):
    """Describe ratios by their geometric mean and its 95% interval, which needs three of them."""
    mean, interval = estimate(ratios)
    bounds = f"{interval[0]:.3f}–{interval[1]:.3f}" if interval else "no interval"
    return f"{mean:.3f} ({bounds}, {plural(len(ratios), 'pair')})"


def with_range(ratios, average=geometric_mean):
    """Describe ratios by their average, and the least and the greatest of them."""
    extremes = f"{min(ratios):.2f}–{max(ratios):.2f}"
    return f"{average(ratios):.2f}× ({extremes}, {plural(len(ratios), 'pair')})"
