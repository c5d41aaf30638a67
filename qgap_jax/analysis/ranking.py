"""Ranking of agents on each MDP: the best agent, and those not significantly worse than it."""

import numpy as np
import pandas as pd

from qgap_jax.analysis import estimators
from qgap_jax.analysis.censoring import CensoredUnits, make_units
from qgap_jax.analysis.options import MEAN_STATISTICS, Epsilons, is_higher_better
from qgap_jax.analysis.scores import get_scores_by_epsilon
from qgap_jax.analysis.units import IndependentUnits
from qgap_jax.results import selection

_MAX_TAIL_PROBABILITY = 0.25  # two-sided intervals require confidence >= 0.5


def rank(
    results: selection.Results,
    *,
    statistic: str = "median",
    confidence: float = 0.95,
    variable: str = "regret",
    higher_is_better: bool | None = None,
    epsilon: Epsilons | None = None,
) -> pd.DataFrame:
    """Rank the agents on each MDP by their final regret, or by another recorded variable.

    Each agent is compared with the best by a one-sided paired test (for the median, the sign test),
    corrected for the number of other agents. An agent that is truly no worse than any other is
    therefore marked with probability at least `confidence`.

    Args:
        results: one result, a list of results, or a dict of results by MDP title.
        statistic: as in `intervals`.
        confidence: the level of the intervals and of the marks.
        variable: the name of a recorded curve, or of a scalar of each lane, such as "policy_value";
            or "sample_complexity".
        higher_is_better: whether the best agent has the highest value instead of the lowest. By
            default, only for "policy_value".
        epsilon: the permitted suboptimality of "sample_complexity", or a sequence of such values.

    Returns:
        A row for each MDP and agent, with these columns.

        - `mdp`, `agent`, `episodes`: the MDP's title, the agent's label, and the final episode K.
        - `estimate`, `low`, `high`: as in `intervals`.
        - `mark`: "best" for the best estimate on the MDP, "tied" for an agent that is not
          significantly worse, and else "". An agent with an infinite value is never marked.
        - `tested`: with `statistic="median"`, whether there are enough units for the test. If not,
          "tied" is no evidence about the agent.
        - `instances`, `seeds`: the numbers of instances and seeds that the agent was run on.
        - `statistic`, `mean_estimate`, `heavy_tail`: for "median" and "iqm", that name, the mean,
          and the flag of `summary`.

        For "sample_complexity", the agents are ranked for each value in the column `epsilon`, and
        `censored` replaces `mean_estimate` and `heavy_tail`; see `summary`. An agent with censored
        runs can be marked, but none is if all estimates are infinite.

    Raises:
        ValueError: `statistic`, `confidence`, `variable`, `higher_is_better` or `epsilon` is
            invalid.
    """
    is_higher = is_higher_better(variable, higher_is_better)
    tables = []
    for title, result in selection.key_by_mdp_title(results).items():
        for value, scores in get_scores_by_epsilon(result, variable, epsilon).items():
            table = _rank_agents(make_units(result, scores, statistic), confidence, is_higher)
            table.insert(0, "mdp", title)
            if value is not None:
                table.insert(1, "epsilon", value)
            tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _rank_agents(
    sample: IndependentUnits, confidence: float, higher_is_better: bool
) -> pd.DataFrame:
    """Make the rows of `rank` for one MDP and one epsilon."""
    scores = sample.array
    with np.errstate(invalid="ignore"):  # an infinite value has no variance
        interval = sample.compute_interval(confidence)
        marks, is_tested = _mark_agents(sample, interval.estimate, confidence, higher_is_better)
    columns = {
        "agent": scores["agent"].values,
        "episodes": scores["episode"].item(),
        **interval._asdict(),
        "mark": marks,
    }
    if sample.statistic == "median":
        columns["tested"] = is_tested
    columns["instances"], columns["seeds"] = selection.count_runs(scores)
    if sample.statistic not in MEAN_STATISTICS:
        columns["statistic"] = sample.statistic
        if isinstance(sample, CensoredUnits):
            columns["censored"] = sample.compute_censored_fractions()
        else:
            columns["mean_estimate"] = estimators.compute_mean(sample.compute_mean_units())
            columns["heavy_tail"] = sample.detect_heavy_tails()
    return pd.DataFrame(columns)


def compute_tail_probability(confidence: float, agent_count: int) -> float:
    """Compute the significance level of each one-sided test against the best agent.

    Args:
        confidence: the level at which all tests hold simultaneously (Bonferroni).
        agent_count: the number of agents, including the best.

    Returns:
        The error probability of one test.
    """
    return min(_MAX_TAIL_PROBABILITY, (1 - confidence) / (agent_count - 1))


def _mark_agents(
    sample: IndependentUnits, estimates: np.ndarray, confidence: float, higher_is_better: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each agent's mark, and whether its difference from the best has a limit."""
    marks = np.full(len(estimates), "", object)
    is_tested = np.zeros(len(estimates), bool)
    values = sample.array.values
    was_run = ~np.isnan(values).all(axis=(1, 2))
    is_candidate = was_run
    if not isinstance(sample, CensoredUnits):
        is_candidate = was_run & ~np.isinf(values).any(axis=(1, 2))
    candidates = np.flatnonzero(is_candidate)
    if was_run.sum() < 2 or not np.isfinite(estimates[candidates]).any():
        return marks, is_tested

    costs = -estimates if higher_is_better else estimates
    best_index = candidates[costs[candidates].argmin()]
    two_sided_confidence = 1 - 2 * compute_tail_probability(confidence, int(was_run.sum()))
    baselines = np.full(len(candidates), best_index)
    difference = sample.compute_difference(candidates, baselines, two_sided_confidence)
    lower_limits = -difference.high if higher_is_better else difference.low  # of the extra cost
    is_tested[candidates] = ~np.isnan(lower_limits)
    is_worse = lower_limits > 0
    is_best = np.isclose(estimates[candidates], estimates[best_index], rtol=1e-12, atol=0)
    marks[candidates[~is_worse]] = "tied"
    marks[candidates[is_best]] = "best"
    return marks, is_tested
