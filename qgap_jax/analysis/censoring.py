"""Inference on sample complexities, of which some are known only to exceed the final episode K.

A censored run is infinite in the data, and its true value is between K + 1 and infinity. Quantiles
are monotonic in each run, so substituting these two extremes bounds every estimate and confidence
limit. The intervals and tests are therefore valid whatever the true values are.
"""

import numpy as np
import xarray as xr

from qgap_jax.analysis import estimators
from qgap_jax.analysis.estimators import Interval
from qgap_jax.analysis.options import validate_censored_statistic
from qgap_jax.analysis.sample_complexity import CENSORED_AFTER
from qgap_jax.analysis.units import IndependentUnits, compute_units


class CensoredUnits(IndependentUnits):
    """The units of a sample complexity. A quantile that a censored run affects is infinite."""

    def __init__(
        self, result: xr.Dataset, array: xr.DataArray, statistic: str, quantile: float = 0.5
    ) -> None:
        """Reduce `array`, a sample complexity of `result`, to units.

        Raises:
            ValueError: `statistic` is not "median".
        """
        validate_censored_statistic(statistic)
        super().__init__(result, array, statistic, quantile)
        self._final_episode = array.attrs[CENSORED_AFTER]
        lower_bounds = np.minimum(array.values, self._final_episode + 1)
        self.lower_units = compute_units(lower_bounds, statistic, quantile)

    def compute_censored_fractions(self) -> np.ndarray:
        """Compute the fraction of each agent's runs that is censored, as an array (agent, ...)."""
        censored_counts = np.isinf(self.array.values).sum(axis=(1, 2))
        run_counts = (~np.isnan(self.array.values)).sum(axis=(1, 2))
        return censored_counts / np.where(run_counts > 0, run_counts, np.nan)

    def compute_interval(self, confidence: float) -> Interval:
        """Compute the quantile and its limits. A lower limit above K is infinite too."""
        estimate, _, high = super().compute_interval(confidence)
        low = estimators.compute_quantile_interval(self.lower_units, confidence, self.quantile).low
        return Interval(estimate, np.where(low > self._final_episode, np.inf, low), high)

    def compute_difference(
        self, first: np.ndarray, second: np.ndarray, confidence: float
    ) -> Interval:
        """Bound the difference of agents. Its estimate is NaN if it depends on a censored run."""
        is_paired = self.count_paired_units(first, second) > 0
        lowest = _estimate_difference(
            self.lower_units[:, first], self.units[:, second], is_paired, confidence
        )
        highest = _estimate_difference(
            self.units[:, first], self.lower_units[:, second], is_paired, confidence
        )
        estimate = np.where(lowest.estimate == highest.estimate, lowest.estimate, np.nan)
        return Interval(estimate, lowest.low, highest.high)


def make_units(
    result: xr.Dataset, array: xr.DataArray, statistic: str, quantile: float = 0.5
) -> IndependentUnits:
    """Make `CensoredUnits` if `array` is a sample complexity, and else `IndependentUnits`."""
    units_class = CensoredUnits if CENSORED_AFTER in array.attrs else IndependentUnits
    return units_class(result, array, statistic, quantile)


def _estimate_difference(
    first: np.ndarray, second: np.ndarray, is_paired: np.ndarray, confidence: float
) -> Interval:
    """Estimate the median difference of two samples (unit, pair), of which one is finite."""
    paired = estimators.compute_median_interval(first - second, confidence)
    # The two intervals hold simultaneously (Bonferroni), so their limits bound the difference.
    minuend = estimators.compute_median_interval(first, (1 + confidence) / 2)
    subtrahend = estimators.compute_median_interval(second, (1 + confidence) / 2)
    unpaired = Interval(
        estimate=minuend.estimate - subtrahend.estimate,
        low=minuend.low - subtrahend.high,
        high=minuend.high - subtrahend.low,
    )
    return Interval(*np.where(is_paired, paired, unpaired))
