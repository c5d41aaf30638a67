"""How final regret scales across MDPs that differ in their minimum gap, H, S, A or K."""

from collections.abc import Sequence

import pandas as pd

from qgap_jax.analysis.scaling_fit import ScalingData
from qgap_jax.results import selection

DEFAULT_BOUNDS = ("fine_grained", "coarse", "worst_case")


def scaling_table(
    results: selection.Results, variable: str = "regret", statistic: str = "median"
) -> pd.DataFrame:
    """Tabulate final regret with the quantities that it can scale with.

    Args:
        results: one result, a list of results, or a dict of results by MDP title.
        variable: the name of a recorded curve.
        statistic: "median" or "mean": how an instance is summarised over its seeds.

    Returns:
        A row for each MDP, instance and agent, with these columns.

        - `mdp`, `instance`, `agent`: the MDP's title, the instance number and the agent's label.
        - `horizon`, `states`, `actions`, `episodes`, `min_gap`: the instance's H, S, A, K and
          minimum positive gap.
        - A column named after `variable`: the statistic of its final values.

    Raises:
        ValueError: `variable` or `statistic` is invalid.
    """
    return ScalingData(results, variable, bounds=(), statistic=statistic).make_table()


def fit_scaling(
    results: selection.Results,
    against: str,
    *,
    variable: str = "regret",
    bounds: Sequence[str] = DEFAULT_BOUNDS,
    confidence: float = 0.95,
    statistic: str = "median",
) -> pd.DataFrame:
    """Fit the exponent b of the power law regret = C x^b, for each agent and bound.

    Only MDPs that agree in the quantities other than x are compared with each other.

    Args:
        results: one result, a list of results, or a dict of results by MDP title.
        against: x, which is "min_gap", "horizon", "states", "actions" or "episodes".
        variable: the name of a recorded curve.
        bounds: the variables of `regret_bounds` to fit over the same MDPs, by least squares. They
            are ignored unless `variable` is "regret". A fit omits the MDPs whose bound is 0.
        confidence: the level of the intervals.
        statistic: "median" fits log regret on log x for each independent unit (a seed, or with
            several instances an instance number), and takes the median of these slopes. Its
            interval is exact, and at 95% needs 6 units. "mean" fits one line to the instances'
            means, with Student's interval, which assumes independent points of equal variance.

    Returns:
        A row for each agent and bound, with these columns.

        - `against`: the name of x.
        - `name`, `kind`: the agent's label and "agent", or the bound's name and "bound".
        - `exponent`, `low`, `high`: b and its limits. A bound has no limits.
        - `points`: the number of instances used. An instance with zero regret has no logarithm.
        - `held_fixed`: the other quantities that vary, and are constant within each comparison.
        - `units`: with `statistic="median"`, the number of slopes. A unit has a slope only if its
          regret is positive on every MDP.

    Raises:
        ValueError: x does not vary; or an instance occurs twice; or x is confounded with an
            agent's hyperparameters or code, K, H, S, A, the noise, the tie rule, the reward model
            or the kind of MDP; or x is "episodes", and no instance occurs at every K.
    """
    return ScalingData(results, variable, bounds, statistic).fit_exponents(against, confidence)
