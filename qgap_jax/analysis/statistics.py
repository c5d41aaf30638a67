"""Statistics of one result: summaries, percentiles, intervals, comparisons and growth rates."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.analysis.censoring import CensoredUnits, make_units
from qgap_jax.analysis.comparisons import compare_pairs
from qgap_jax.analysis.estimators import compute_percentiles
from qgap_jax.analysis.options import (
    SAMPLE_COMPLEXITY,
    SUBOPTIMALITY,
    TESTED_STATISTICS,
    Epsilons,
    check_cumulative,
    list_epsilons,
    validate_confidence,
)
from qgap_jax.analysis.sample_complexity import CENSORED_AFTER, compute_sample_complexity
from qgap_jax.analysis.scores import get_recorded_values, get_scores_by_epsilon
from qgap_jax.analysis.units import IndependentUnits, compute_nested_median
from qgap_jax.results import selection
from qgap_jax.utils import validation

_MAX_AGENTS_WITHOUT_BASELINE = 500  # the number of pairs is quadratic
_MAX_INTERPOLATION_RATIO = 1.1  # between the record episodes that `growth` interpolates


def summary(
    result: xr.Dataset,
    confidence: float = 0.95,
    variable: str = "regret",
    statistic: str = "median",
    *,
    epsilon: Epsilons | None = None,
) -> pd.DataFrame:
    """Summarise each agent's final regret, or another variable.

    Args:
        result: the result of a run.
        confidence: the level of the interval; see `intervals`.
        variable: as in `rank`.
        statistic: "median" or "mean": the statistic that has an interval.
        epsilon: the permitted suboptimality of "sample_complexity", or a sequence of such values.

    Returns:
        A row for each agent, with these columns.

        - `agent`, `episodes`: its label, and the final episode K.
        - `median`, `mean`, `iqm`: the median, mean and interquartile mean of the units.
        - `median_low`, `median_high`: the limits of the median, with `statistic="median"`.
        - `heavy_tail`: with `statistic="median"`, whether runs above three times the median make
          up at least 10% of the total.
        - `low`, `high`: the limits of the mean, with `statistic="mean"`.
        - `p10`, `p90`: the 10th and 90th percentiles of all the agent's runs.
        - `doubling_ratio`, `slope`: the medians of these variables of `growth`, for a curve other
          than "suboptimality".
        - `instances`, `seeds`: the numbers of instances and seeds that it was run on.

        For "sample_complexity", there is a row for each `epsilon` and agent, with no means. The
        column `censored` is the fraction of runs that are above `epsilon` at K. A quantile or limit
        that they leave undetermined is infinite, and `format_table` shows it as "> K".

    Raises:
        ValueError: `confidence`, `variable`, `statistic` or `epsilon` is invalid.
    """
    validation.validate_choice("statistic", statistic, TESTED_STATISTICS)
    tables = {
        value: _summarise_scores(result, make_units(result, scores, statistic), confidence)
        for value, scores in get_scores_by_epsilon(result, variable, epsilon).items()
    }
    return _concatenate_by_epsilon(tables)


def _summarise_scores(
    result: xr.Dataset, sample: IndependentUnits, confidence: float
) -> pd.DataFrame:
    """Make the rows of `summary` for one epsilon."""
    final_values = sample.array
    estimate, low, high = sample.compute_interval(confidence)
    pooled_runs = final_values.values.reshape(len(final_values), -1)
    p10, p90 = compute_percentiles(pooled_runs, (10, 90), axis=1)

    columns = {"agent": final_values["agent"].values, "episodes": final_values["episode"].item()}
    if isinstance(sample, CensoredUnits):
        columns |= {
            "censored": sample.compute_censored_fractions(),
            "median": estimate,
            "median_low": low,
            "median_high": high,
            "p10": p10,
            "p90": p90,
        }
    elif sample.statistic == "median":
        columns |= {
            "median": estimate,
            "median_low": low,
            "median_high": high,
            "mean": IndependentUnits(result, final_values, "mean").compute_estimate(),
            "heavy_tail": sample.detect_heavy_tails(),
            "p10": p10,
            "p90": p90,
        }
    else:
        columns |= {
            "mean": estimate,
            "low": low,
            "high": high,
            "p10": p10,
            "median": compute_nested_median(final_values.values),
            "p90": p90,
        }
    if not isinstance(sample, CensoredUnits):
        variable = str(final_values.name)
        if variable != SUBOPTIMALITY and "episode" in result[variable].coords:
            growth_rates = growth(result, variable=variable)
            for name in ("doubling_ratio", "slope"):
                columns[name] = compute_nested_median(growth_rates[name].values)
        columns["iqm"] = IndependentUnits(result, final_values, "iqm").compute_estimate()
    columns["instances"], columns["seeds"] = selection.count_runs(final_values)
    return pd.DataFrame(columns)


def _concatenate_by_epsilon(tables: Mapping[float | None, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables` with their keys as the column `epsilon`, unless the key is None."""
    if None in tables:
        return tables[None]
    return pd.concat(tables, names=["epsilon"]).droplevel(1).reset_index()


def percentiles(
    result: xr.Dataset, q: Sequence[float] = (10, 50, 90), variable: str = "regret"
) -> xr.DataArray:
    """Compute percentiles over the seeds of each agent and instance.

    Args:
        result: the result of a run.
        q: the percentile levels, from 0 to 100.
        variable: the name of a variable that has a value for each lane.

    Returns:
        An array (percentile, agent, instance, ...). For a curve, the last dimension is `episode`.

    Raises:
        ValueError: `q` or `variable` is invalid.
    """
    if variable == SAMPLE_COMPLEXITY:
        check_cumulative(variable, "percentiles")
    array = selection.get_lane_values(result, variable)
    levels = np.atleast_1d(q)
    template = array.isel(seed=0, drop=True).expand_dims(percentile=levels)
    return template.copy(data=compute_percentiles(array.values, levels, axis=2))


def intervals(
    result: xr.Dataset,
    statistic: str = "median",
    confidence: float = 0.95,
    variable: str = "regret",
    *,
    epsilon: Epsilons | None = None,
    quantile: float = 0.5,
) -> xr.Dataset:
    """Estimate a statistic of each agent's curve, with a confidence interval at each episode.

    The independent units are the seeds if there is one instance, and else the instances.

    Args:
        result: the result of a run.
        statistic: one of the following.

            - "median" has an interval that is exact for any distribution. At 95% it needs 6 units.
            - "mean" has Student's interval, widened on the side of the longer tail. It stays above
              0 if the runs do, but does not allow for failures too rare to be in the sample.
            - "cautious-mean" allows for those too, by giving them the regret of the worst policy.
            - "iqm" is the interquartile mean: the mean of the middle half of the units.
        confidence: the level of each interval.
        variable: the name of a recorded curve, or "sample_complexity".
        epsilon: the permitted suboptimality of "sample_complexity", or a sequence of such values.
        quantile: the quantile to estimate instead of the median, from 0 to 1. With several
            instances, it is taken over the seeds of each, and then over the instances.

    Returns:
        The variables `estimate`, `low` and `high`, each (agent, episode). A limit is NaN if there
        are too few units for it. For "sample_complexity", they are (agent,), or (agent, epsilon)
        for a sequence. They are then infinite where undetermined, and `censored` is added; see
        `summary`.

    Raises:
        ValueError: an argument is invalid.
    """
    quantile = validation.validate_float("quantile", quantile, 0, 1)
    attributes = {"statistic": statistic, "confidence": confidence}
    if quantile != 0.5:
        if statistic != "median":
            raise ValueError(
                f"quantile={quantile} requires statistic='median', but statistic={statistic!r}"
            )
        attributes |= {"statistic": "quantile", "quantile": quantile}
    list_epsilons(variable, epsilon)
    if epsilon is None:
        array = get_recorded_values(result, variable)
    else:
        array = compute_sample_complexity(result, epsilon)
    sample = make_units(result, array, statistic, quantile)
    variables = sample.compute_interval(confidence)._asdict()
    if isinstance(sample, CensoredUnits):
        variables["censored"] = sample.compute_censored_fractions()
        attributes[CENSORED_AFTER] = array.attrs[CENSORED_AFTER]
    template = array.isel(instance=0, seed=0, drop=True)
    return xr.Dataset(
        {name: template.copy(data=values) for name, values in variables.items()}, attrs=attributes
    )


def compare(
    result: xr.Dataset,
    baseline: str | None = None,
    confidence: float = 0.95,
    variable: str = "regret",
    statistic: str = "median",
    *,
    epsilon: Epsilons | None = None,
) -> pd.DataFrame:
    """Compare agents' final regret, paired by seed, or by instance if there are several.

    Args:
        result: the result of a run.
        baseline: the label of the agent to compare all others with. With None, all pairs are
            compared.
        confidence: the level at which the intervals of all rows hold simultaneously (Bonferroni).
        variable: as in `rank`.
        statistic: "median" for the median of the paired differences and the exact sign test, or
            "mean" for their mean and the paired t-test.
        epsilon: the permitted suboptimality of "sample_complexity", or a sequence of such values.
            Each value has its own rows, and its own correction.

    Returns:
        A row for each pair of agents, with these columns.

        - `agent`, `against`: the two labels.
        - `difference`, `low`, `high`: `agent` minus `against`, and its limits, which are NaN if
          there are too few units for `confidence`.
        - `ratio`: the statistic of `agent` divided by that of `against`.
        - `p_value`, `p_holm`: the two-sided p-value, before and after Holm's correction.
        - `pairs`: the number of units that both agents have. It is 0 if they share too few, and
          the row then compares all their runs without pairing.
        - `statistic`, `mean_difference`, `heavy_tail`: only with `statistic="median"`. The last is
          true if either agent has a heavy tail; see `summary`.

        For "sample_complexity", the last two are replaced by `epsilon` and the censored fractions
        `agent_censored` and `against_censored`. The limits and p-values are valid for any values of
        the censored runs. `difference` and `ratio` are NaN if they depend on those values.

    Raises:
        ValueError: an argument is invalid; or `result` has fewer than two agents, or more than 500
            without a `baseline`.
    """
    validate_confidence(confidence)
    validation.validate_choice("statistic", statistic, TESTED_STATISTICS)
    scores_by_epsilon = get_scores_by_epsilon(result, variable, epsilon)
    labels = next(iter(scores_by_epsilon.values()))["agent"].values.tolist()
    if len(labels) < 2:
        raise ValueError(
            f"compare requires at least two agents, but result has only {labels}. Run more agents, "
            "or merge results with qg.combine."
        )
    if baseline is None:
        validation.validate_integer(
            "the number of agents to compare with baseline=None",
            len(labels),
            maximum=_MAX_AGENTS_WITHOUT_BASELINE,
        )
        first, second = np.triu_indices(len(labels), 1)
    else:
        validation.validate_choice("baseline", baseline, labels)
        baseline_index = labels.index(baseline)
        first = np.delete(np.arange(len(labels)), baseline_index)
        second = np.full(len(first), baseline_index)
    tables = {}
    for value, scores in scores_by_epsilon.items():
        sample = make_units(result, scores, statistic)
        # An agent to which the variable does not apply is NaN, and so needs no correction.
        has_values = ~np.isnan(sample.units).all(axis=0)
        family_size = max(1, int((has_values[first] & has_values[second]).sum()))
        tables[value] = compare_pairs(sample, first, second, confidence, family_size)
    return _concatenate_by_epsilon(tables)


def growth(result: xr.Dataset, episode: int | None = None, variable: str = "regret") -> xr.Dataset:
    """Measure how fast each lane's regret R grows at episode K.

    Between record episodes, R is interpolated linearly in log K.

    Args:
        result: the result of a run.
        episode: K. By default the final episode.
        variable: the name of the recorded curve R.

    Returns:
        These variables, each (agent, instance, seed). All are NaN if K < 4, or if the record
        episodes near K/2 or K/4 have been sliced away.

        - `doubling_ratio`: (R(K) - R(K/2)) / (R(K/2) - R(K/4)). It is at most 1 for logarithmic
          growth, 1.41 for a square root, 2 for linear growth, and 0 if R(K) = R(K/2).
        - `slope`: log2(R(K) / R(K/2)). It does not test for logarithmic growth, whose slope is
          also positive.
        - `log_rise`: the relative increase of R / log(K + 1) from K/2 to K.

    Raises:
        ValueError: `episode` is not between 1 and the final episode, or `variable` is not a
            cumulative curve.
    """
    check_cumulative(variable, "growth")
    curve = selection.get_curve(result, variable)
    final_episode = curve["episode"].values[-1]
    if episode is None:
        k = final_episode
    else:
        k = validation.validate_integer("episode", episode, maximum=final_episode)

    at_quarter = _interpolate_curve(curve, k / 4)
    at_half = _interpolate_curve(curve, k / 2)
    at_end = _interpolate_curve(curve, k)
    with np.errstate(divide="ignore", invalid="ignore"):
        is_constant = (at_end == at_half) & ~np.isnan(at_quarter)
        # The second term propagates NaN, so that all variables are missing for the same lanes.
        growth_factor = np.where(is_constant, 1, at_end / at_half) + 0 * at_quarter
        variables = {
            "doubling_ratio": np.where(is_constant, 0, (at_end - at_half) / (at_half - at_quarter)),
            "slope": np.log2(growth_factor),
            "log_rise": growth_factor * np.log(k / 2 + 1) / np.log(k + 1) - 1,
        }
    template = curve.isel(episode=0, drop=True)
    return xr.Dataset({name: template.copy(data=values) for name, values in variables.items()})


def _interpolate_curve(curve: xr.DataArray, episode: float) -> np.ndarray:
    """Interpolate `curve` in log K, or return NaN if the record episodes there are too sparse."""
    episodes = curve["episode"].values
    index = np.interp(np.log(episode), np.log(episodes), np.arange(len(episodes)))
    left_index = int(index)
    right_index = int(np.ceil(index))
    is_sparse = episodes[right_index] > _MAX_INTERPOLATION_RATIO * episodes[left_index] + 1
    if episode < episodes[0] or is_sparse:
        return np.full(curve.shape[:3], np.nan)
    left_values = curve.values[..., left_index]
    right_values = curve.values[..., right_index]
    with np.errstate(invalid="ignore"):  # an infinite value has no growth rate
        return left_values + index % 1 * (right_values - left_values)
