"""Detection of agents whose median conceals a minority of runs with much higher values."""

import numpy as np

from qgap_jax.analysis import estimators

OUTLIER_FACTOR = 3  # an outlier exceeds this multiple of the median
MIN_OUTLIER_FRACTION = 0.1  # of the sum over all runs
_MIN_SEED_COUNT = 3  # with fewer seeds, no run can exceed OUTLIER_FACTOR times their median


def detect_heavy_tails(values: np.ndarray) -> np.ndarray:
    """Flag the agents whose outliers make up at least a tenth of the sum over their runs.

    An outlier exceeds three times the median of its instance, or of all instances if its instance
    has fewer than three seeds. All runs of an instance are outliers if its median exceeds three
    times the median over all instances. If an agent has negative values, as realised regret can,
    its minimum is first subtracted from all of them.

    Args:
        values: (agent, instance, seed), with NaN for missing runs.

    Returns:
        A boolean array (agent,).
    """
    finite_values = np.where(np.isfinite(values), values, 0)
    shifted = values - finite_values.min(axis=(1, 2), initial=0, keepdims=True)
    instance_medians = estimators.compute_median(np.moveaxis(shifted, 2, 0))
    overall_medians = estimators.compute_median(instance_medians.T)
    seed_counts = np.count_nonzero(~np.isnan(values), axis=2)
    medians = np.where(seed_counts >= _MIN_SEED_COUNT, instance_medians, overall_medians[:, None])

    is_outlier = shifted > OUTLIER_FACTOR * medians[..., None]
    is_outlier_instance = instance_medians > OUTLIER_FACTOR * overall_medians[:, None]
    is_outlier |= is_outlier_instance[..., None] & ~np.isnan(values)
    outlier_sums = shifted.sum(axis=(1, 2), where=is_outlier)
    total_sums = shifted.sum(axis=(1, 2), where=shifted > 0)
    return is_outlier.any(axis=(1, 2)) & (outlier_sums >= MIN_OUTLIER_FRACTION * total_sums)
