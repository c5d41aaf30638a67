"""Slopes of log y on log x within groups of points. Each column of `log_y` is a separate fit."""

import numpy as np
import pandas as pd
from scipy import special

from qgap_jax.analysis import estimators
from qgap_jax.analysis.estimators import Interval

_MIN_SUM_OF_SQUARES = 1e-20  # of centred log x; anything smaller is rounding error


def centre_within_groups(
    log_x: np.ndarray, log_y: pd.DataFrame, keys: list[np.ndarray]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Subtract each group's mean from its points.

    Args:
        log_x: a value for each row of `log_y`.
        log_y: (point, fit), with NaN for points that a fit lacks.
        keys: arrays with a value for each row. Rows that agree in all of them form a group.

    Returns:
        The centred x and y, each with the shape and the NaNs of `log_y`.
    """
    x = 0 * log_y + log_x[:, None]  # has the labels and the NaNs of log_y
    centred_x = x - x.groupby(keys).transform("mean")
    centred_y = log_y - log_y.groupby(keys).transform("mean")
    return centred_x, centred_y


def fit_least_squares(
    log_x: np.ndarray, log_y: pd.DataFrame, groups: np.ndarray, confidence: float
) -> Interval:
    """Fit one slope to all points, with an intercept for each group.

    Args:
        log_x: a value for each row of `log_y`.
        log_y: (point, fit).
        groups: the group of each row.
        confidence: the level of the interval.

    Returns:
        Each fit's slope, with Student's interval, for independent points of equal variance.
    """
    x, y = centre_within_groups(log_x, log_y, [groups])
    x_squares = _mask_constant_x((x * x).sum())
    slope = (x * y).sum() / x_squares
    group_counts = (y.groupby(groups).count() > 0).sum()
    degrees_of_freedom = y.count() - group_counts - 1
    variance = ((y - slope * x) ** 2).sum() / degrees_of_freedom.where(degrees_of_freedom > 0)
    standard_error = np.sqrt(variance / x_squares)
    margin = special.stdtrit(degrees_of_freedom, (1 + confidence) / 2) * standard_error
    return Interval(slope.to_numpy(), (slope - margin).to_numpy(), (slope + margin).to_numpy())


def mask_incomplete_units(
    log_y: pd.DataFrame, mdp_indices: np.ndarray, units: np.ndarray
) -> pd.DataFrame:
    """Remove the units that lack a point on one of a fit's MDPs.

    Regret is rarely an exact power of x, so a slope over fewer MDPs estimates a different exponent.

    Args:
        log_y: (point, fit), with NaN for points that a fit lacks.
        mdp_indices: the MDP of each row.
        units: the unit of each row.

    Returns:
        `log_y`, with NaN for all points of those units.
    """
    has_point = log_y.notna().groupby([units, mdp_indices]).any()
    mdp_counts = has_point.groupby(level=0).sum()
    required_counts = has_point.groupby(level=1).any().sum()
    is_complete = mdp_counts == required_counts
    return log_y.where(is_complete.loc[units].to_numpy())


def fit_median_slope(
    log_x: np.ndarray, log_y: pd.DataFrame, groups: np.ndarray, units: np.ndarray, confidence: float
) -> tuple[Interval, np.ndarray]:
    """Fit a least-squares slope to the points of each independent unit, and take their median.

    The interval is exact whatever the distribution of the points and their dependence in a unit.
    All units must cover the same MDPs: see `mask_incomplete_units`.

    Args:
        log_x: a value for each row of `log_y`.
        log_y: (point, fit).
        groups: the group of each row.
        units: the unit of each row.
        confidence: the level of the interval.

    Returns:
        Each fit's median slope with its order-statistic interval, and its number of slopes.
    """
    x, y = centre_within_groups(log_x, log_y, [groups, units])
    slopes = (x * y).groupby(units).sum() / _mask_constant_x((x * x).groupby(units).sum())
    interval = estimators.compute_median_interval(slopes.to_numpy(), confidence)
    return interval, slopes.count().to_numpy()


def _mask_constant_x(x_squares: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    """Replace the sums of squares by NaN where x does not vary."""
    return x_squares.where(x_squares > _MIN_SUM_OF_SQUARES)
