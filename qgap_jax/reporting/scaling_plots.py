"""Log-log plots of final regret against the minimum gap, H, S, A or K, with fitted power laws."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from qgap_jax.analysis import sign_tests, slopes
from qgap_jax.analysis.options import SCALING_QUANTITIES
from qgap_jax.analysis.scaling import DEFAULT_BOUNDS
from qgap_jax.analysis.scaling_fit import ScalingData
from qgap_jax.reporting import figure_utils, formatting, styles, sweep_styles
from qgap_jax.reporting.series import (
    list_series,
    merge_series,
)
from qgap_jax.results import selection

_CONFIDENCE = 0.95
_MAX_X_VALUES = 12  # with more distinct values of x, the points are averaged in this many bins
_BOUND_OFFSET_FACTOR = 1.2  # the bounds start at this multiple of the highest value


def plot_scaling(
    results: selection.Results,
    against: str,
    ax: Axes | None = None,
    *,
    variable: str = "regret",
    bounds: Sequence[str] = DEFAULT_BOUNDS,
    statistic: str = "median",
) -> Axes:
    """Plot the fits of `fit_scaling` on log axes, with the bounds' slopes at an arbitrary height.

    Args:
        results: one result, a list of results, or a dict of results by MDP title.
        against: x, which is "min_gap", "horizon", "states", "actions" or "episodes".
        ax: the axes to draw on, or None to create a figure.
        variable: the name of a recorded curve.
        bounds: the variables of `regret_bounds` to draw.
        statistic: "median" or "mean", as in `fit_scaling`.

    Returns:
        The axes.

    Raises:
        ValueError: `fit_scaling` raises it, or no agent has an exponent.
    """
    return draw_scaling(ScalingData(results, variable, bounds, statistic), against, ax)


def draw_scaling(data: ScalingData, against: str, ax: Axes | None = None) -> Axes:
    """Draw each agent's points and fitted line, and the slopes of the bounds.

    Args:
        data: the points.
        against: the quantity x.
        ax: the axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: an agent's fit is invalid, or no agent has an exponent.
    """
    fits = data.fit_exponents(against, _CONFIDENCE)
    agent_fits = fits[fits["kind"] == "agent"]
    if agent_fits["exponent"].isna().all():
        raise ValueError(
            f"Cannot plot with against={against!r}: no agent has a positive {data.variable} at two "
            f"values of {against}. Run the same agent on MDPs that differ in {against}."
        )
    ax = figure_utils.get_or_create_axes(ax, figure_utils.WIDTH_WITH_OUTSIDE_LEGEND)
    log_x = np.log(data.points[against].where(np.isfinite))
    agent_lines, max_log_y = _draw_agent_fits(ax, data, against, agent_fits["exponent"], log_x)
    is_fitted = agent_fits["exponent"].notna()
    agent_lines = list(itertools.compress(agent_lines, is_fitted))
    labels = [_format_agent_label(fit) for _, fit in agent_fits[is_fitted].iterrows()]

    # The bounds fan out above the data, from the end of the x range at which regret is lower.
    log_x_range = np.array([log_x.min(), log_x.max()])
    log_x_start = log_x_range[1] if fits["exponent"].mean() < 0 else log_x_range[0]
    log_x_offsets = (log_x_range - log_x_start) / 3
    bound_lines = []
    bound_fits = fits[fits["kind"] == "bound"].dropna(subset="exponent")
    for index, fit in enumerate(bound_fits.itertuples()):
        x = np.exp(log_x_start + log_x_offsets)
        y = _BOUND_OFFSET_FACTOR * np.exp(max_log_y + fit.exponent * log_x_offsets)
        bound_lines += ax.plot(x, y, **styles.make_bound_style(index))
        exponent = round(fit.exponent, 2) + 0  # adding 0 turns -0.0 into 0.0
        labels.append(f"{formatting.format_bound_name(fit.name)}: {exponent:.2f}")

    _format_axes(ax, against, data.variable, log_x)
    title = _make_legend_title(data, against, agent_fits)
    figure_utils.add_legend(ax, agent_lines + bound_lines, labels, title, outside=True)
    return ax


def _draw_agent_fits(
    ax: Axes, data: ScalingData, against: str, exponents: pd.Series, log_x: pd.Series
) -> tuple[list[Line2D], float]:
    """Draw each agent's points and line. Return the lines, and the highest log y that was drawn."""
    centred_x, centred_y = _centre_points(data, against)
    log_x_range = np.array([log_x.min(), log_x.max()])
    bins = log_x
    if log_x.nunique() > _MAX_X_VALUES:
        bins = pd.qcut(log_x, _MAX_X_VALUES, labels=False, duplicates="drop")

    lines = []
    max_log_y = -np.inf
    for index, style in enumerate(_choose_styles(data)):
        exponent = exponents.iloc[index]
        is_used = centred_y.iloc[:, index].notna()
        mean_log_x = log_x[is_used].mean()
        mean_log_y = np.log(data.values.iloc[:, index][is_used]).mean()

        # Each group has its own intercept, so its points are shifted onto the common line.
        shifts = np.nan_to_num(exponent) * (log_x - mean_log_x - centred_x.iloc[:, index])
        log_y = mean_log_y + centred_y.iloc[:, index] + shifts
        points = pd.DataFrame({"x": log_x, "y": log_y})[is_used].groupby(bins).mean()
        marker_style: styles.Style = style | {"linestyle": "none"}
        ax.plot(np.exp(points["x"]), np.exp(points["y"]), **marker_style)

        fitted_log_y = mean_log_y + exponent * (log_x_range - mean_log_x)
        lines += ax.plot(np.exp(log_x_range), np.exp(fitted_log_y), markevery=[], **style)
        max_log_y = np.fmax.reduce([max_log_y, *fitted_log_y, points["y"].max()])
    return lines, max_log_y


def _choose_styles(data: ScalingData) -> list[styles.Style]:
    """Choose a style with a marker for each agent. All differ, since each has a legend entry."""
    all_series = merge_series(map(list_series, data.final_values.values()))
    encoding = sweep_styles.encode_series(
        [item for item in all_series if item.label in data.algorithms]
    )
    if encoding.unencoded_names:
        return styles.make_series_styles(list(data.algorithms.values()))
    return [styles.add_marker(encoding.line_styles[label]) for label in data.algorithms]


def _centre_points(data: ScalingData, against: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return log x and log y minus their group means, as (point, agent). Unused points are NaN."""
    x_tables = []
    y_tables = []
    for design in data.find_designs(against):
        point_indices = design.groups.index
        y = data.values.loc[point_indices, design.agents]
        log_x, log_y = data.compute_logarithms(against, y, point_indices)
        x_table, y_table = slopes.centre_within_groups(log_x, log_y, [design.groups.to_numpy()])
        x_tables.append(x_table)
        y_tables.append(y_table)
    centred_x = pd.concat(x_tables, axis=1).reindex_like(data.values)
    centred_y = pd.concat(y_tables, axis=1).reindex_like(data.values)
    return centred_x, centred_y


def _format_agent_label(fit: pd.Series) -> str:
    """Format a row of `fit_scaling` as "name: exponent [low, high]"."""
    label = f"{formatting.get_display_name(fit['name'])}: {fit['exponent']:.2f}"
    if not np.isnan(fit["low"]):
        label += f" [{fit['low']:.2f}, {fit['high']:.2f}]"
    return label


def _format_axes(ax: Axes, against: str, variable: str, log_x: pd.Series) -> None:
    """Set the scales, labels and ticks."""
    ax.set(xscale="log", yscale="log", xlabel=SCALING_QUANTITIES[against])
    ax.set_ylabel(formatting.escape_for_matplotlib(f"Final {variable.replace('_', ' ')}"))
    decade_count = np.ptp(np.log10(ax.get_ylim()))
    if decade_count < 3:  # the powers of 10 alone would give too few ticks
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decade_count > 0.8 else "all"))
        ax.yaxis.set_major_formatter(formatting.format_tick)
        ax.yaxis.set_minor_formatter("")
    if log_x.nunique() <= _MAX_X_VALUES:
        ticks = np.exp(log_x.dropna().unique())
        ax.set_xticks(ticks, [formatting.format_tick(float(f"{tick:.3g}")) for tick in ticks])
        ax.set_xticks([], minor=True)


def _make_legend_title(data: ScalingData, against: str, agent_fits: pd.DataFrame) -> str:
    lines = [f"Exponent [{_CONFIDENCE:.0%} interval]"]
    if data.statistic == "median" and agent_fits["low"].isna().any():
        required_count = sign_tests.count_required_units((1 - _CONFIDENCE) / 2)
        unit_name = "seeds" if data.points["mdp"].is_unique else "instances"
        if (data.points.groupby("mdp")[against].nunique() > 1).any():
            required_count *= 2  # x is sampled with the instance, so a slope needs two instances
        lines.append(f"An interval needs {required_count} {unit_name}")
    fixed_names = agent_fits["held_fixed"].iloc[0]
    if fixed_names:
        lines.append(f"Held fixed: {fixed_names.replace('min_gap', 'least gap')}")
    if data.bounds:
        lines.append("A bound's height is arbitrary")
    return "\n".join(lines)
