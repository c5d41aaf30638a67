"""Tests of the paper's claims about its experiment, against a run of that experiment.

Each claim is tested on each MDP instance separately, with that instance's seeds as the units.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.analysis import estimators, sign_tests
from qgap_jax.analysis.statistics import growth
from qgap_jax.analysis.units import compute_nested_median
from qgap_jax.results import selection

# The paper gives no thresholds, so these are this library's.
MAX_SIMILAR_REGRET_RATIO = 1.25  # between two regrets that are "about equal"
MAX_LOGARITHMIC_GROWTH = 1.1  # the doubling ratio of a logarithm is 1, plus slack for finite K

# By verdict, the column with the fraction of the instances that have it.
FRACTION_COLUMNS = {
    "holds": "share_holds",
    "does not hold": "share_does_not_hold",
    "unclear": "share_unclear",
}

_UCB = "ucb-hoeffding"
_ULCB = "ulcb-hoeffding"
_REFINED_AMB = "refined-amb"
_AMB = "amb"
# The paper claims that the first agent of each pair has the lower regret.
_ORDERED_PAIRS = [(_UCB, _ULCB), (_UCB, _REFINED_AMB), (_ULCB, _AMB), (_REFINED_AMB, _AMB)]
_ALPHA = 0.05
_FAMILY_SIZE = 6  # the intervals of differences hold simultaneously for all pairs of four agents


class Claim(NamedTuple):
    """A claim and its test on each instance. It is unclear where neither mask is true."""

    description: str
    is_confirmed: np.ndarray  # (instance,)
    is_refuted: np.ndarray  # (instance,)


class ClaimMetric(NamedTuple):
    """A metric of one agent, and the claim that it tests, if any."""

    agent: str
    name: str
    values: np.ndarray  # (seed, instance)
    claim: Claim | None = None


def evaluate_claims(result: xr.Dataset) -> pd.DataFrame:
    """Test the paper's claims.

    Args:
        result: a run of the paper's four agents, with their default labels.

    Returns:
        A row for each metric, with these columns.

        - `agent`, `measure`: the agent's label and the metric's name.
        - `median`, `p10`, `p90`: the metric's median and percentiles.
        - `claim`: the claim that the metric tests, or "" if it is only reported.
        - `verdict`: "holds" or "does not hold" if that is so on more than half of the instances,
          and else "unclear". It is "" without a claim.
        - `mdps` and the `FRACTION_COLUMNS`: with several instances, their number and the fraction
          of them with each verdict.
    """
    instance_count = result.sizes.get("instance", 1)
    rows = []
    for metric in _compute_metrics(result):
        p10, p90 = estimators.compute_percentiles(metric.values.ravel(), (10, 90), axis=0)
        (median,) = compute_nested_median(metric.values.T[None])
        row = {
            "agent": metric.agent,
            "measure": metric.name,
            "median": median,
            "p10": p10,
            "p90": p90,
            "claim": "",
            "verdict": "",
        }
        if metric.claim is not None:
            fractions = _compute_verdict_fractions(metric.claim)
            row["claim"] = metric.claim.description
            row["verdict"] = _get_majority_verdict(fractions)
            if instance_count > 1:
                row["mdps"] = instance_count
                for verdict, fraction in fractions.items():
                    row[FRACTION_COLUMNS[verdict]] = fraction
        rows.append(row)
    return pd.DataFrame(rows)


def _compute_verdict_fractions(claim: Claim) -> dict[str, float]:
    """Return the fraction of the instances with each verdict."""
    return {
        "holds": claim.is_confirmed.mean(),
        "does not hold": claim.is_refuted.mean(),
        "unclear": (~claim.is_confirmed & ~claim.is_refuted).mean(),
    }


def _get_majority_verdict(fractions: Mapping[str, float]) -> str:
    for verdict, fraction in fractions.items():
        if fraction > 0.5:
            return verdict
    return "unclear"


def _compute_metrics(result: xr.Dataset) -> Iterator[ClaimMetric]:
    """Yield the metrics in the order of the table's rows."""
    final_values = selection.get_final_values(result)
    growth_rates = growth(result)
    regrets = _split_by_agent(final_values)

    log_episodes = np.log(final_values["episode"].item() + 1)
    for agent, regret in regrets.items():
        yield ClaimMetric(agent, "regret / log(K + 1)", regret / log_episodes)
    for agent, baseline in _ORDERED_PAIRS:
        yield _test_lower_regret(regrets, agent, baseline)
    yield _test_similar_regret(regrets, _REFINED_AMB, _ULCB)
    for agent, doubling_ratios in _split_by_agent(growth_rates["doubling_ratio"]).items():
        yield _test_logarithmic_growth(agent, doubling_ratios)
    for agent, log_rise in _split_by_agent(growth_rates["log_rise"]).items():
        yield ClaimMetric(agent, "rise of regret / log(K + 1) since K/2", log_rise)


def _split_by_agent(array: xr.DataArray) -> dict[str, np.ndarray]:
    """Split an array (agent, instance, seed) into arrays (seed, instance), by agent label."""
    return {str(agent): array.sel(agent=agent).values.T for agent in array["agent"].values}


def _test_lower_regret(regrets: Mapping[str, np.ndarray], agent: str, baseline: str) -> ClaimMetric:
    differences = sign_tests.subtract_paired(regrets[agent], regrets[baseline])
    _, low, high = estimators.compute_median_interval(differences, 1 - _ALPHA / _FAMILY_SIZE)
    claim = Claim("is lower", is_confirmed=high < 0, is_refuted=low > 0)
    ratios = regrets[agent] / regrets[baseline]
    return ClaimMetric(agent, f"regret over {baseline}'s", ratios, claim)


def _test_similar_regret(
    regrets: Mapping[str, np.ndarray], agent: str, baseline: str
) -> ClaimMetric:
    ratios = regrets[agent] / regrets[baseline]
    _, low, high = estimators.compute_median_interval(ratios, 1 - _ALPHA)
    claim = Claim(
        "is about equal",
        is_confirmed=(low >= 1 / MAX_SIMILAR_REGRET_RATIO) & (high <= MAX_SIMILAR_REGRET_RATIO),
        is_refuted=(high < 1 / MAX_SIMILAR_REGRET_RATIO) | (low > MAX_SIMILAR_REGRET_RATIO),
    )
    return ClaimMetric(agent, f"regret over {baseline}'s", ratios, claim)


def _test_logarithmic_growth(agent: str, doubling_ratios: np.ndarray) -> ClaimMetric:
    """Test the claim that regret grows logarithmically for every agent except AMB."""
    _, low, high = estimators.compute_median_interval(doubling_ratios, 1 - _ALPHA)
    is_logarithmic = high <= MAX_LOGARITHMIC_GROWTH
    is_faster = low > MAX_LOGARITHMIC_GROWTH
    if agent == _AMB:
        claim = Claim("does not flatten", is_confirmed=is_faster, is_refuted=is_logarithmic)
    else:
        claim = Claim("flattens", is_confirmed=is_logarithmic, is_refuted=is_faster)
    return ClaimMetric(agent, "doubling ratio", doubling_ratios, claim)
