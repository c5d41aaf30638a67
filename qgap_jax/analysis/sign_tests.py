"""Exact, distribution-free inference on differences of medians. NaN marks a missing unit.

Each p-value inverts an order-statistic interval: it is at most `alpha` if and only if the interval
at the level `1 - alpha` excludes 0.
"""

import math

import numpy as np
from scipy import special


def subtract_paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Subtract paired units. Two equal infinities are a tie, not a missing unit.

    Args:
        first: the minuends.
        second: the subtrahends, of the same shape.

    Returns:
        `first - second`, with 0 wherever both are equal.
    """
    with np.errstate(invalid="ignore"):
        return np.where(first == second, 0.0, first - second)


def compute_paired_p_values(differences: np.ndarray) -> np.ndarray:
    """Run the two-sided sign test of the hypothesis that 0 is a median of the differences.

    A zero difference counts in favour of the hypothesis, so the test is valid for discrete data.

    Args:
        differences: (unit, comparison).

    Returns:
        The p-value of each comparison, or NaN where it has no units.
    """
    unit_count = np.count_nonzero(~np.isnan(differences), axis=0)
    positive_count = np.count_nonzero(differences > 0, axis=0)
    negative_count = np.count_nonzero(differences < 0, axis=0)
    opposing_count = unit_count - np.maximum(positive_count, negative_count)
    p_values = np.minimum(1, 2 * special.bdtr(opposing_count, unit_count, 0.5))
    return np.where(unit_count > 0, p_values, np.nan)


def compute_unpaired_p_value(
    first: np.ndarray,
    second: np.ndarray,
    lower_bounds: tuple[np.ndarray, np.ndarray] | None = None,
) -> float:
    """Test whether two samples have the same median, for any distributions and dependence.

    The test rejects at `alpha` if their order-statistic intervals at `1 - alpha / 2` are disjoint.

    Args:
        first: the units of one sample.
        second: the units of the other.
        lower_bounds: the lower bounds of both samples' units, if those are only upper bounds.

    Returns:
        The two-sided p-value, or NaN if a sample is empty.
    """
    samples = (first, second, *(lower_bounds or (first, second)))
    first, second, first_lower, second_lower = (
        np.sort(sample[~np.isnan(sample)]) for sample in samples
    )
    if len(first) == 0 or len(second) == 0:
        return math.nan
    tail = min(
        _find_separating_tail(first_lower, second), _find_separating_tail(second_lower, first)
    )
    return min(1.0, 4 * tail)


def _find_separating_tail(upper: np.ndarray, lower: np.ndarray) -> float:
    """Find the smallest tail probability at which the interval of `upper` is above `lower`'s.

    Both samples must be sorted.
    """
    overlap_counts = len(lower) - np.searchsorted(lower, upper, side="left")
    upper_tails = special.bdtr(np.arange(len(upper)), len(upper), 0.5)
    lower_tails = special.bdtr(overlap_counts, len(lower), 0.5)
    return float(np.maximum(upper_tails, lower_tails).min())


def count_required_units(tail_probability: float) -> int:
    """Count the units that a sign test, or a limit of a median, needs to reach a level.

    Args:
        tail_probability: the permitted error probability on one side.

    Returns:
        The smallest n with `2**-n <= tail_probability`.
    """
    return math.ceil(-math.log2(tail_probability))
