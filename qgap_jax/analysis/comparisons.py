"""Pairwise comparisons of agents, by their medians or by their means."""

import numpy as np
import pandas as pd
from scipy import special

from qgap_jax.analysis import estimators, sign_tests
from qgap_jax.analysis.censoring import CensoredUnits
from qgap_jax.analysis.units import IndependentUnits


def compare_pairs(
    sample: IndependentUnits,
    first: np.ndarray,
    second: np.ndarray,
    confidence: float,
    family_size: int,
) -> pd.DataFrame:
    """Compare agent `first[i]` with agent `second[i]`, for each i.

    Args:
        sample: the final values, with the statistic "median" or "mean".
        first: agent indices, (pair,).
        second: agent indices, (pair,).
        confidence: the level at which all intervals hold simultaneously.
        family_size: the number of comparisons to correct for. It exceeds `len(first)` if the pairs
            were selected from a larger family based on the data.

    Returns:
        The table that `compare` returns.
    """
    corrected_confidence = 1 - (1 - confidence) / family_size  # Bonferroni
    difference, low, high = sample.compute_difference(first, second, corrected_confidence)
    pair_counts = sample.count_paired_units(first, second)
    if sample.statistic == "median":
        p_values = _test_medians(sample, first, second, pair_counts)
    else:
        p_values = _test_means(sample, first, second, pair_counts, difference)

    # A paired row uses only the units that both agents have.
    first_units = sample.units[:, first]
    second_units = sample.units[:, second]
    is_unused = (pair_counts > 0) & (np.isnan(first_units) | np.isnan(second_units))
    first_units[is_unused] = np.nan
    second_units[is_unused] = np.nan
    first_estimates = sample.point_estimator(first_units)
    second_estimates = sample.point_estimator(second_units)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = first_estimates / second_estimates

    labels = sample.array["agent"].values.tolist()
    table = pd.DataFrame(
        {
            "agent": np.take(labels, first),
            "against": np.take(labels, second),
            "difference": difference,
            "low": low,
            "high": high,
            "ratio": ratio,
            "p_value": p_values,
            "p_holm": _apply_holm_correction(p_values, family_size),
            "pairs": pair_counts,
        }
    )
    if isinstance(sample, CensoredUnits):
        fractions = sample.compute_censored_fractions()
        table.insert(2, "statistic", sample.statistic)
        table["ratio"] = np.where(np.isinf(first_estimates + second_estimates), np.nan, ratio)
        table["agent_censored"] = fractions[first]
        table["against_censored"] = fractions[second]
    elif sample.statistic == "median":
        mean_units = sample.compute_mean_units()
        first_means = estimators.compute_mean(np.where(is_unused, np.nan, mean_units[:, first]))
        second_means = estimators.compute_mean(np.where(is_unused, np.nan, mean_units[:, second]))
        has_heavy_tail = sample.detect_heavy_tails()
        table.insert(2, "statistic", sample.statistic)
        table["mean_difference"] = sign_tests.subtract_paired(first_means, second_means)
        table["heavy_tail"] = has_heavy_tail[first] | has_heavy_tail[second]
    return table


def _test_medians(
    sample: IndependentUnits, first: np.ndarray, second: np.ndarray, pair_counts: np.ndarray
) -> np.ndarray:
    """Compute the p-values of the sign test, or of the test for unpaired medians."""
    lower_units = sample.lower_units
    lowest = sign_tests.subtract_paired(lower_units[:, first], sample.units[:, second])
    highest = sign_tests.subtract_paired(sample.units[:, first], lower_units[:, second])
    # A difference whose sign depends on a censored run counts as 0, which favours the hypothesis.
    p_values = sign_tests.compute_paired_p_values(np.clip(0, lowest, highest))
    for row in np.flatnonzero(pair_counts == 0):
        p_values[row] = sign_tests.compute_unpaired_p_value(
            sample.units[:, first[row]],
            sample.units[:, second[row]],
            lower_bounds=(lower_units[:, first[row]], lower_units[:, second[row]]),
        )
    return p_values


def _test_means(
    sample: IndependentUnits,
    first: np.ndarray,
    second: np.ndarray,
    pair_counts: np.ndarray,
    difference: np.ndarray,
) -> np.ndarray:
    """Compute the p-values of the paired t-test, or of Welch's test."""
    with np.errstate(divide="ignore", invalid="ignore"):
        differences = sample.units[:, first] - sample.units[:, second]
        paired_error = estimators.compute_mean_statistics(differences).standard_error

        statistics = estimators.compute_mean_statistics(sample.units)
        agent_errors = statistics.standard_error
        welch_error = np.hypot(agent_errors[first], agent_errors[second])
        welch_terms = agent_errors**4 / (statistics.unit_count - 1)
        welch_degrees = welch_error**4 / (welch_terms[first] + welch_terms[second])

        is_paired = pair_counts > 0
        degrees_of_freedom = np.where(is_paired, pair_counts - 1, welch_degrees)
        standard_error = np.where(is_paired, paired_error, welch_error)
        p_values = 2 * special.stdtr(degrees_of_freedom, -np.abs(difference) / standard_error)
    # Without variance, p is 1 if the means are equal, and else 0.
    return np.where(standard_error == 0, difference == 0, p_values)


def _apply_holm_correction(p_values: np.ndarray, family_size: int) -> np.ndarray:
    """Apply Holm's correction. Comparisons of the family outside `p_values` count as p = 1."""
    order = np.argsort(p_values)
    factors = family_size - np.arange(len(p_values))
    corrected = np.empty(len(p_values))
    corrected[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * factors))
    return corrected
