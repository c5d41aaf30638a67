"""Point estimates and confidence intervals from NumPy arrays.

A `sample` has the shape (unit, ...): its first axis indexes independent units, and each index of
the other axes is estimated separately. NaN marks a missing unit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from qgap_jax.utils import validation

_MIN_SKEWNESS = 1e-6  # Hall's transformation divides by the skewness
_INDEX_TOLERANCE = 1e-9  # a percentile's index is an integer if it is this close to one


class Interval(NamedTuple):
    """A point estimate and its confidence limits, all of the same shape."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


class MeanStatistics(NamedTuple):
    """The sampling distribution of a mean. Each field has the shape `sample.shape[1:]`."""

    mean: np.ndarray
    standard_error: np.ndarray
    skewness: np.ndarray  # of the mean: the skewness of the units over sqrt(unit_count)
    unit_count: np.ndarray


def compute_percentiles(
    values: np.ndarray, q: Sequence[float] | np.ndarray, axis: int
) -> np.ndarray:
    """Compute percentiles like `np.nanpercentile`, but with one sort, and allowing infinities.

    Args:
        values: an array, with NaN for missing values.
        q: the percentile levels, from 0 to 100.
        axis: the axis of `values` to reduce.

    Returns:
        An array (len(q), ...), whose other axes are the remaining axes of `values`.

    Raises:
        ValueError: a level is not between 0 and 100.
    """
    sorted_units, unit_count = _sort_units(np.moveaxis(values, axis, 0))
    percentiles = []
    for level in q:
        quantile = validation.validate_float("q", level, 0, 100) / 100
        percentiles.append(_interpolate_quantile(sorted_units, unit_count, quantile))
    return np.array(percentiles)


def compute_mean(sample: np.ndarray) -> np.ndarray:
    """Compute the mean over the first axis of `sample`, ignoring NaN."""
    mean = sample.mean(axis=0)
    if not np.isnan(mean).any():
        return mean
    with np.errstate(invalid="ignore"):
        return np.nansum(sample, axis=0) / np.count_nonzero(~np.isnan(sample), axis=0)


def compute_median(sample: np.ndarray) -> np.ndarray:
    """Compute the median over the first axis of `sample`, ignoring NaN."""
    return compute_percentiles(sample, [50], axis=0)[0]


def compute_interquartile_mean(sample: np.ndarray) -> np.ndarray:
    """Compute the mean of the n units of `sample` without the n // 4 lowest and n // 4 highest."""
    estimate, _, _ = _trim_quartiles(sample)
    return estimate


def compute_mean_statistics(sample: np.ndarray) -> MeanStatistics:
    """Compute the mean of a sample, with its standard error and skewness.

    Args:
        sample: (unit, ...).

    Returns:
        The statistics. The standard error is NaN for fewer than two units. The skewness is 0 for
        fewer than three, or if the variance is 0.
    """
    mean = compute_mean(sample)
    deviations = sample - mean
    n = np.full(mean.shape, float(len(sample)))
    is_missing = np.isnan(deviations)
    if is_missing.any():
        deviations[is_missing] = 0
        n = n - is_missing.sum(axis=0)
    sum_of_squares = np.einsum("i...,i...->...", deviations, deviations)
    sum_of_cubes = np.einsum("i...,i...,i...->...", deviations, deviations, deviations)
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.where(n > 1, sum_of_squares / (n - 1), np.nan)
        skewness = sum_of_cubes * np.sqrt(n) / ((n - 1) * (n - 2) * variance**1.5)
        standard_error = np.sqrt(variance / n)
    return MeanStatistics(
        mean=mean,
        standard_error=standard_error,
        skewness=np.where((n > 2) & (variance > 0), skewness, 0),
        unit_count=n,
    )


def compute_margins(
    statistics: MeanStatistics, confidence: float, correct_skewness: np.ndarray | bool
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the margins of Student's interval, optionally corrected for skewness.

    The correction widens the side of the longer tail by Hall's transformation, which removes the
    skewness of the t statistic (Hall 1992, JRSS B 54).

    Args:
        statistics: the statistics of the mean.
        confidence: the level of the interval.
        correct_skewness: where to apply the correction; broadcast against `statistics.mean`.

    Returns:
        The distances from the mean to the lower limit and to the upper limit.
    """
    unit_count = statistics.unit_count
    distinct_counts, indices = np.unique(unit_count, return_inverse=True)
    distinct_quantiles = special.stdtrit(distinct_counts - 1, (1 + confidence) / 2)
    t = distinct_quantiles[indices].reshape(unit_count.shape)

    skewness = np.where(correct_skewness, statistics.skewness, 0)
    magnitude = np.maximum(np.abs(skewness), _MIN_SKEWNESS)
    hall_t = 3 / magnitude * (1 - np.cbrt(1 - magnitude * (t + magnitude / 6)))
    widened_t = np.maximum(t, hall_t)
    lower_margin = statistics.standard_error * np.where(skewness < 0, widened_t, t)
    upper_margin = statistics.standard_error * np.where(skewness > 0, widened_t, t)
    return lower_margin, upper_margin


def is_nonnegative(sample: np.ndarray) -> np.ndarray:
    """Test whether all units of `sample` are at least 0, ignoring NaN."""
    return np.fmin.reduce(sample, axis=0) >= 0


def compute_mean_interval(
    sample: np.ndarray, confidence: float, log_lower_margin: bool = False
) -> Interval:
    """Compute Student's interval for the mean, corrected for skewness where no unit is negative.

    Args:
        sample: (unit, ...).
        confidence: the level of the interval.
        log_lower_margin: whether to apply the lower margin on the log scale, which keeps the
            interval above 0. Use it for a quantity that cannot be negative.

    Returns:
        The mean and its limits.
    """
    return _make_interval(compute_mean_statistics(sample), sample, confidence, log_lower_margin)


def compute_interquartile_interval(
    sample: np.ndarray, confidence: float, log_lower_margin: bool = False
) -> Interval:
    """Compute an interval for the interquartile mean.

    The standard error of a trimmed mean follows from the winsorised sample (Yuen 1974).

    Args:
        sample: (unit, ...).
        confidence: the level of the interval.
        log_lower_margin: as in `compute_mean_interval`.

    Returns:
        The interquartile mean and its limits.
    """
    estimate, retained_count, winsorised_sample = _trim_quartiles(sample)
    winsorised = compute_mean_statistics(winsorised_sample)
    n = winsorised.unit_count
    with np.errstate(divide="ignore", invalid="ignore"):
        variance_ratio = n * (n - 1) / (retained_count * (retained_count - 1))
        standard_error = winsorised.standard_error * np.sqrt(variance_ratio)
    statistics = MeanStatistics(
        mean=estimate,
        standard_error=standard_error,
        skewness=winsorised.skewness,
        unit_count=np.asarray(retained_count, float),
    )
    return _make_interval(statistics, sample, confidence, log_lower_margin)


def compute_median_interval(sample: np.ndarray, confidence: float) -> Interval:
    """Compute the exact, distribution-free interval for the median, from order statistics.

    Args:
        sample: (unit, ...).
        confidence: the level of the interval.

    Returns:
        The median and its limits, which are NaN where there are too few units for `confidence`.
    """
    return compute_quantile_interval(sample, confidence, quantile=0.5)


def compute_quantile_interval(sample: np.ndarray, confidence: float, quantile: float) -> Interval:
    """Generalise `compute_median_interval` to any quantile.

    Args:
        sample: (unit, ...).
        confidence: the level of the interval.
        quantile: the level of the quantile, from 0 to 1.

    Returns:
        The quantile and its limits. Each limit is NaN where there are too few units for it.
    """
    sorted_units, unit_count = _sort_units(sample)
    low_rank = _find_limit_ranks(unit_count, confidence, quantile)
    high_rank = _find_limit_ranks(unit_count, confidence, 1 - quantile)
    low = _get_order_statistic(sorted_units, low_rank - 1)
    high = _get_order_statistic(sorted_units, np.minimum(unit_count - high_rank, len(sample) - 1))
    return Interval(
        estimate=_interpolate_quantile(sorted_units, unit_count, quantile),
        low=np.where(low_rank > 0, low, np.nan),
        high=np.where(high_rank > 0, high, np.nan),
    )


def compute_cautious_interval(
    sample: np.ndarray, confidence: float, max_value: np.ndarray, log_lower_margin: bool
) -> Interval:
    """Compute an interval for the mean that allows for events too rare to be in the sample.

    With tail = (1 - confidence) / 2, an event of probability up to 1 - tail^(1/n) is plausibly
    absent from n units. The upper limit assigns `max_value` to that probability mass.

    Args:
        sample: (unit, ...).
        confidence: the level of the interval.
        max_value: the largest possible value of a unit; broadcast against `sample[0]`.
        log_lower_margin: as in `compute_mean_interval`.

    Returns:
        The interval of `compute_mean_interval`, with a higher upper limit.
    """
    estimate, low, high = compute_mean_interval(sample, confidence, log_lower_margin)
    unit_count = np.maximum(np.count_nonzero(~np.isnan(sample), axis=0), 1)
    unobserved_mass = 1 - ((1 - confidence) / 2) ** (1 / unit_count)
    return Interval(estimate, low, high + unobserved_mass * np.maximum(max_value - high, 0))


def _make_interval(
    statistics: MeanStatistics, sample: np.ndarray, confidence: float, log_lower_margin: bool
) -> Interval:
    """Apply the margins of `compute_margins` to `statistics.mean`."""
    mean = statistics.mean
    lower_margin, upper_margin = compute_margins(
        statistics, confidence, correct_skewness=is_nonnegative(sample)
    )
    if log_lower_margin:
        low = mean * np.exp(-lower_margin / np.where(mean > 0, mean, np.inf))
    else:
        low = mean - lower_margin
    return Interval(mean, low, mean + upper_margin)


def _find_limit_ranks(unit_count: np.ndarray, confidence: float, quantile: float) -> np.ndarray:
    """Find the largest k for which the k-th smallest unit is a lower limit of a quantile, or 0."""
    ranks = np.zeros_like(unit_count)
    for n in np.unique(unit_count):
        # The k-th smallest unit lies above the quantile if fewer than k units lie below it.
        tail_probabilities = special.bdtr(np.arange(n), n, quantile)
        max_rank = np.searchsorted(tail_probabilities, (1 - confidence) / 2, side="right")
        ranks = np.where(unit_count == n, max_rank, ranks)
    return ranks


def _interpolate_quantile(
    sorted_units: np.ndarray, unit_count: np.ndarray, quantile: float
) -> np.ndarray:
    """Interpolate linearly between the two order statistics around `quantile`."""
    index = quantile * np.maximum(unit_count - 1, 0)
    # A rounding error must not give an infinite neighbour a weight.
    index = np.where(np.abs(index - np.rint(index)) < _INDEX_TOLERANCE, np.rint(index), index)
    low = _get_order_statistic(sorted_units, np.floor(index))
    high = _get_order_statistic(sorted_units, np.ceil(index))
    weight = index % 1
    with np.errstate(invalid="ignore"):
        return np.where(low == high, low, (1 - weight) * low + weight * high)


def _sort_units(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted units as (..., unit) with NaN last, and the count of those not NaN."""
    sorted_units = np.array(np.moveaxis(sample, 0, -1), float, order="C")
    sorted_units.sort(axis=-1)
    if not np.isnan(sorted_units[..., -1]).any():
        return sorted_units, np.full(sorted_units.shape[:-1], len(sample))
    return sorted_units, np.count_nonzero(~np.isnan(sorted_units), axis=-1)


def _get_order_statistic(sorted_units: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Index the last axis of `sorted_units` elementwise."""
    return np.take_along_axis(sorted_units, np.asarray(index, int)[..., None], axis=-1)[..., 0]


def _trim_quartiles(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the interquartile mean, the number of units in it, and the winsorised sample."""
    sorted_units, unit_count = _sort_units(sample)
    trim_count = unit_count // 4
    retained_count = unit_count - 2 * trim_count
    minimum = _get_order_statistic(sorted_units, trim_count)
    maximum = _get_order_statistic(sorted_units, np.maximum(unit_count - trim_count - 1, 0))
    winsorised_sample = np.clip(sample, minimum, maximum)
    with np.errstate(invalid="ignore"):
        winsorised_sum = unit_count * compute_mean(winsorised_sample)
        estimate = (winsorised_sum - trim_count * (minimum + maximum)) / retained_count
    return np.clip(estimate, minimum, maximum), retained_count, winsorised_sample
