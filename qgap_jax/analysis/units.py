"""The independent units of a result, with their estimates and intervals.

Seeds are nested within instances. With one instance, the independent units are its seeds, and the
inference is about that MDP. With several, the units are the instances, each summarised over its
seeds, and the inference is about the distribution that they were sampled from.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr

from qgap_jax.analysis import estimators, heavy_tails, sign_tests
from qgap_jax.analysis.estimators import Interval
from qgap_jax.analysis.options import STATISTICS, validate_confidence
from qgap_jax.mdp.solution import solve_instances
from qgap_jax.results.dataset import mdp_of
from qgap_jax.results.selection import validate_result
from qgap_jax.utils import validation

POINT_ESTIMATORS = {
    "median": estimators.compute_median,
    "mean": estimators.compute_mean,
    "cautious-mean": estimators.compute_mean,
    "iqm": estimators.compute_interquartile_mean,
}


def get_point_estimator(statistic: str, quantile: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return the estimator of `statistic`, or of `quantile` if that is not 0.5."""
    if quantile == 0.5:
        return POINT_ESTIMATORS[statistic]
    return lambda sample: estimators.compute_percentiles(sample, [100 * quantile], axis=0)[0]


def compute_units(values: np.ndarray, statistic: str, quantile: float = 0.5) -> np.ndarray:
    """Reduce runs to independent units: the seeds of a single instance, or else the instances.

    Args:
        values: (agent, instance, seed, ...), with NaN for missing runs.
        statistic: how each of several instances is summarised over its seeds.
        quantile: the quantile that replaces the statistic "median".

    Returns:
        An array (unit, agent, ...).
    """
    by_seed = np.moveaxis(np.asarray(values, float), 2, 0)
    if values.shape[1] == 1:
        return by_seed[:, :, 0]
    point_estimator = get_point_estimator(statistic, quantile)
    by_instance = point_estimator(by_seed) if len(by_seed) > 1 else by_seed[0]
    return np.moveaxis(by_instance, 1, 0)


def compute_nested_median(values: np.ndarray) -> np.ndarray:
    """Compute the median that all tables and figures show: over seeds, and then over instances.

    Args:
        values: (agent, instance, seed, ...), with NaN for missing runs.

    Returns:
        An array (agent, ...).
    """
    return estimators.compute_median(compute_units(values, "median"))


def compute_percentile_band(values: np.ndarray) -> np.ndarray:
    """Compute the nested median, and the 10th and 90th percentiles of the pooled runs.

    Args:
        values: (agent, instance, seed, ...), with NaN for missing runs.

    Returns:
        An array (3, agent, ...): the 10th percentile, the median and the 90th percentile.
    """
    runs = values.reshape(len(values), -1, *values.shape[3:])
    if values.shape[1] == 1:  # the nested median is the pooled one, so one sort gives all three
        return estimators.compute_percentiles(runs, (10, 50, 90), axis=1)
    low, high = estimators.compute_percentiles(runs, (10, 90), axis=1)
    return np.array([low, compute_nested_median(values), high])


def compute_worst_regret(result: xr.Dataset) -> float:
    """Compute the expected regret of the worst policy in one episode.

    Args:
        result: the result of a run, including its MDP.

    Returns:
        The maximum of that regret over the MDP's instances.
    """
    mdp = mdp_of(validate_result(result))
    gap = solve_instances(mdp).gap
    regret_to_go = np.zeros((mdp.instances, mdp.states))
    for h in reversed(range(mdp.horizon)):
        action_regret = gap[:, h] + mdp.compute_expectation(h, regret_to_go)
        regret_to_go = np.fmax.reduce(action_regret, axis=-1)
    return float((mdp.initial_probabilities * regret_to_go).sum(axis=-1).max())


class IndependentUnits:
    """One variable of a result, reduced to independent units for inference on one statistic.

    Attributes:
        array: the variable, (agent, instance, seed, ...).
        statistic: a key of `STATISTICS`.
        quantile: the quantile that replaces the statistic "median", except in differences.
        point_estimator: the function that computes `statistic` over the first axis of an array.
        units: (unit, agent, ...), with NaN for missing units.
        lower_units: the lower bounds of `units`, from which they differ only if runs are censored.
    """

    def __init__(
        self, result: xr.Dataset, array: xr.DataArray, statistic: str, quantile: float = 0.5
    ) -> None:
        """Reduce `array`, a variable of `result`, to units.

        Raises:
            ValueError: `statistic` is unknown; or it is "cautious-mean", and `array` is not the
                regret or `result` has no MDP.
        """
        validation.validate_choice("statistic", statistic, STATISTICS)
        self.array = array
        self.statistic = statistic
        self.quantile = quantile
        self.point_estimator = get_point_estimator(statistic, quantile)
        self.units = compute_units(array.values, statistic, quantile)
        self.lower_units = self.units

        # Realised regret is a sum of noisy rewards, so it can be negative even if no unit is.
        is_regret = array.name == "regret"
        is_realised = is_regret and result.attrs.get("regret_definition") == "realised"
        self._is_nonnegative = not is_realised and not (self.units < 0).any()

        if statistic == "cautious-mean":
            if not is_regret:
                raise ValueError(
                    f"'cautious-mean' requires variable='regret', but variable={array.name!r}. "
                    "Use 'mean'."
                )
            if "mdp_rewards" not in result:
                raise ValueError(
                    "'cautious-mean' requires the MDP, but result has no variable 'mdp_rewards'. "
                    "Keep the mdp_* variables in result, or use 'mean'."
                )
            self._max_regret = compute_worst_regret(result) * array["episode"].values

    def compute_estimate(self) -> np.ndarray:
        """Compute the statistic of each agent, as an array (agent, ...)."""
        return self.point_estimator(self.units)

    def compute_mean_units(self) -> np.ndarray:
        """Compute the units (unit, agent, ...) for the mean, regardless of `statistic`."""
        return compute_units(self.array.values, "mean")

    def detect_heavy_tails(self) -> np.ndarray:
        """Return whether each agent has a heavy tail. `array` must be (agent, instance, seed)."""
        return heavy_tails.detect_heavy_tails(np.asarray(self.array.values, float))

    def compute_interval(self, confidence: float) -> Interval:
        """Compute the statistic and its limits at `confidence`, as arrays (agent, ...)."""
        validate_confidence(confidence)
        return self._compute_sample_interval(self.units, confidence, self._is_nonnegative)

    def count_paired_units(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Count the units on which each pair of agents is compared.

        Args:
            first: agent indices, (pair,).
            second: agent indices, (pair,).

        Returns:
            The number of units that both agents have, or 0 if that is at most half of the smaller
            sample. Pairing would then discard most runs, so the comparison is unpaired.
        """
        is_present = ~np.isnan(self.units)
        shared_counts = (is_present[:, first] & is_present[:, second]).sum(axis=0)
        unit_counts = is_present.sum(axis=0)
        smaller_counts = np.minimum(unit_counts[first], unit_counts[second])
        return np.where(2 * shared_counts > smaller_counts, shared_counts, 0)

    def compute_difference(
        self, first: np.ndarray, second: np.ndarray, confidence: float
    ) -> Interval:
        """Estimate the difference between agents `first[i]` and `second[i]`.

        Args:
            first: agent indices, (pair,).
            second: agent indices, (pair,).
            confidence: the level of each interval.

        Returns:
            First minus second, with its limits. The interval is unpaired for "cautious-mean", and
            where `count_paired_units` is 0.
        """
        paired = self._compute_paired_difference(first, second, confidence)
        supports_pairing = self.statistic != "cautious-mean"
        is_paired = (self.count_paired_units(first, second) > 0) & supports_pairing
        if is_paired.all():
            return paired
        unpaired = self._compute_unpaired_difference(first, second, confidence)
        return Interval(*np.where(is_paired, paired, unpaired))

    def _compute_sample_interval(
        self, sample: np.ndarray, confidence: float, log_lower_margin: bool
    ) -> Interval:
        """Dispatch to the interval estimator of `statistic`."""
        if self.statistic == "median":
            return estimators.compute_quantile_interval(sample, confidence, self.quantile)
        if self.statistic == "iqm":
            return estimators.compute_interquartile_interval(sample, confidence, log_lower_margin)
        if self.statistic == "cautious-mean":
            return estimators.compute_cautious_interval(
                sample, confidence, self._max_regret, log_lower_margin
            )
        return estimators.compute_mean_interval(sample, confidence, log_lower_margin)

    def _compute_paired_difference(
        self, first: np.ndarray, second: np.ndarray, confidence: float
    ) -> Interval:
        differences = sign_tests.subtract_paired(self.units[:, first], self.units[:, second])
        if self.statistic in ("median", "iqm"):
            return self._compute_sample_interval(differences, confidence, log_lower_margin=False)
        statistics = estimators.compute_mean_statistics(differences)
        is_nonnegative = estimators.is_nonnegative(self.units)
        lower_margin, upper_margin = estimators.compute_margins(
            statistics, confidence, correct_skewness=is_nonnegative[first] & is_nonnegative[second]
        )
        mean = statistics.mean
        return Interval(mean, mean - lower_margin, mean + upper_margin)

    def _compute_unpaired_difference(
        self, first: np.ndarray, second: np.ndarray, confidence: float
    ) -> Interval:
        if self.statistic == "median":
            # The two intervals hold simultaneously (Bonferroni), so their limits bound the result.
            median, low, high = estimators.compute_median_interval(self.units, (1 + confidence) / 2)
            return Interval(
                estimate=sign_tests.subtract_paired(median[first], median[second]),
                low=sign_tests.subtract_paired(low[first], high[second]),
                high=sign_tests.subtract_paired(high[first], low[second]),
            )
        estimate, low, high = self.compute_interval(confidence)
        lower_margin = estimate - low
        upper_margin = high - estimate
        difference = estimate[first] - estimate[second]
        # Independent margins add in quadrature.
        return Interval(
            estimate=difference,
            low=difference - np.hypot(lower_margin[first], upper_margin[second]),
            high=difference + np.hypot(upper_margin[first], lower_margin[second]),
        )
