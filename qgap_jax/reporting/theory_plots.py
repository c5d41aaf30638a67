"""Plots that compare a run with the paper's regret analysis."""

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from qgap_jax.analysis.estimators import compute_mean
from qgap_jax.reporting import curve_bands, figure_utils, formatting, legends, styles, sweep_styles
from qgap_jax.reporting.curve_bands import CurveBands
from qgap_jax.reporting.series import (
    list_series,
)
from qgap_jax.results.dataset import STATE_ACTION_DIMENSIONS, mdp_of
from qgap_jax.results.selection import get_lane_values, validate_result
from qgap_jax.theory.bounds import BOUND_NAMES, regret_bounds
from qgap_jax.utils import validation

_MAX_SCATTER_POINTS = 5000  # for each agent
_SCATTER_STYLE = {"linestyle": "none", "markerfacecolor": "none", "alpha": 0.7}
_MAX_STEPS_WITH_ALL_MARKERS = 30
_DEFAULT_BOUNDS = ("fine_grained", "coarse", "worst_case", "minimax_lower")
_LOWER_BOUND_STYLE: styles.Style = {
    "color": "0.45",
    "linewidth": 2.2,
    "linestyle": "-",
    "zorder": 1,
}
_BOUND_OFFSET_FACTOR = 2  # between a bound's line and the nearest curve
_BOUND_MERGE_TOLERANCE = 0.05  # relative


class _MeanVisits(NamedTuple):
    """Visit counts averaged over seeds, with the gaps of the same state-action pairs."""

    agents: xr.DataArray  # the `agent` coordinate
    visits: np.ndarray  # (agent, instance, H, S, A)
    gaps: np.ndarray  # (instance, H, S, A)


class _BoundLine(NamedTuple):
    """The line of one or more bounds that have the same shape."""

    values: np.ndarray  # (episode,)
    names: list[str]


def plot_regret_split(result: xr.Dataset, ax: Axes | None = None, *, by: str = "step") -> Axes:
    """Plot the decomposition of the mean final regret into gap times visits.

    Args:
        result: the result of a run that recorded "visits".
        ax: the axes to draw on, or None to create a figure.
        by: "step" plots the regret of each step h. "pair" plots the cumulative regret of the pairs
            (h, s, a), in descending order of their regret.

    Returns:
        The axes.

    Raises:
        ValueError: `by` is unknown, or `result` has no visits or mixes runs of different lengths.
    """
    validation.validate_choice("by", by, ["step", "pair"])
    agents, visits, gaps = _compute_mean_visits(result)
    encoding = sweep_styles.encode_series(list_series(agents))
    ax = figure_utils.get_or_create_axes(ax, legends.choose_figure_width(encoding))
    agent_count, instance_count, step_count = visits.shape[:3]
    regret = visits * np.nan_to_num(gaps, posinf=0)
    episode_label = _format_final_episode(result)

    # As `markevery`, an integer is a number of points, and a float is a fraction of the diagonal.
    markevery: float
    if by == "step":
        regret_by_instance = regret.reshape(agent_count, instance_count, step_count, -1).sum(-1)
        x = result["step"].values + 1
        markevery = 1.0 if step_count > _MAX_STEPS_WITH_ALL_MARKERS else 1
        ax.set(xlabel="Step h", ylabel=f"Regret from that step {episode_label}")
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    else:
        descending_regret = -np.sort(-regret.reshape(agent_count, instance_count, -1), axis=-1)
        regret_by_instance = descending_regret.cumsum(axis=-1)
        x = np.arange(1, regret_by_instance.shape[-1] + 1)
        markevery = 0.2
        ax.set(xlabel="Pairs (h, s, a), from the costliest", ylabel=f"Their regret {episode_label}")

    curves = compute_mean(regret_by_instance.swapaxes(0, 1))
    for curve, label in zip(curves, map(str, agents.values), strict=True):
        style = encoding.line_styles[label]
        (line,) = ax.plot(
            x, curve, markevery=markevery, **(style if len(x) > 1 else styles.add_marker(style))
        )
        figure_utils.set_line_label(line, label)
    ax.set_ylim(bottom=0)
    legends.add_axes_legend(ax, encoding, curve_bands.describe_omissions(encoding))
    return ax


def plot_visits(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Plot the mean visit count of each pair (h, s, a) against 1 / gap^2, on log axes.

    Optimal pairs have no positive gap, and are drawn in a shaded strip at the right.

    Args:
        result: the result of a run that recorded "visits".
        ax: the axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: `result` has no visits, or mixes runs of different lengths.
    """
    agents, visits, gaps = _compute_mean_visits(result)
    encoding = sweep_styles.encode_series(list_series(agents))
    encoding = encoding.map_styles(lambda style: styles.add_marker(style) | _SCATTER_STYLE)
    ax = figure_utils.get_or_create_axes(ax, legends.choose_figure_width(encoding))
    gaps = gaps.ravel()
    visits = visits.reshape(len(agents), -1)
    inverse_squared_gaps = 1 / np.where(gaps > 0, gaps, np.inf) ** 2
    # The strip is one decade wide, and has a column for each agent.
    strip_start = 3 * (inverse_squared_gaps.max() or 1)
    strip_end = 10 * strip_start

    for index, label in enumerate(map(str, agents.values)):
        optimal_x = strip_start * 10 ** ((index + 1) / (len(agents) + 1))
        x = np.where(gaps > 0, inverse_squared_gaps, optimal_x)
        visited = np.flatnonzero(visits[index] > 0)
        subsample = visited[:: len(visited) // _MAX_SCATTER_POINTS + 1]
        (line,) = ax.loglog(x[subsample], visits[index, subsample], **encoding.line_styles[label])
        figure_utils.set_line_label(line, label)

    ax.axvspan(strip_start, strip_end, color="0.92", zorder=0)
    strip_centre = strip_start * 10**0.5
    ax.text(strip_centre, 1.01, "optimal", ha="center", transform=ax.get_xaxis_transform())
    y_label = f"Visits {_format_final_episode(result)}"
    ax.set(xlabel=r"1 / gap$^2$", ylabel=y_label, xlim=(None, strip_end))
    x_min, _ = ax.get_xlim()
    ax.set_xticks([tick for tick in ax.get_xticks() if x_min <= tick < strip_start])
    ax.minorticks_off()
    legends.add_axes_legend(ax, encoding, curve_bands.describe_omissions(encoding))
    return ax


def plot_bounds(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    bounds: Sequence[str] | None = None,
) -> Axes:
    """Plot regret on log axes, with the instance's lower bound and the shapes of other bounds.

    Bounds are medians over the instances, and are drawn over the last two decades of K.
    `instance_lower` has its true height; if it is 0 or NaN, the legend says so instead.

    The other constants are unknown, so only those bounds' slopes are comparable with the curves. An
    upper bound is drawn just above the curves, and a lower bound just below. Bounds with
    indistinguishable shapes share a line.

    Args:
        result: the result of a run.
        ax: the axes to draw on, or None to create a figure.
        bounds: the variables of `regret_bounds` to draw. By default "fine_grained", "coarse",
            "worst_case" and "minimax_lower", and "instance_lower" unless it is slow to compute.

    Returns:
        The axes.

    Raises:
        ValueError: a name in `bounds` is unknown.
    """
    instance_lower = None
    if bounds is None:
        bounds = _DEFAULT_BOUNDS
    else:
        bounds = [bounds] if isinstance(bounds, str) else bounds
        for name in bounds:
            validation.validate_choice("bound", name, BOUND_NAMES)
        instance_lower = "instance_lower" in bounds
        bounds = [name for name in bounds if name != "instance_lower"]
    curves = CurveBands(result, variable="regret", band="percentiles")
    ax = figure_utils.get_or_create_axes(ax, figure_utils.WIDTH_WITH_OUTSIDE_LEGEND)
    final_episode = curves.episodes[-1]
    start_episode = final_episode / 1000
    series = curves.list_visible_series(log_axes=True, start_episode=start_episode)
    encoding = sweep_styles.encode_series(series)
    has_bands = curve_bands.can_draw_bands(series, encoding)
    curves.draw_lines(ax, encoding.line_styles, True, start_episode, has_bands)

    is_in_range = curves.episodes >= final_episode / 100
    episodes = curves.episodes[is_in_range]
    mdp = mdp_of(validate_result(result))
    bound_values = regret_bounds(mdp, episodes, instance_lower=instance_lower)
    bound_lines = _scale_bounds(bound_values, bounds, curves.centres[:, is_in_range])
    bound_entries = []
    for index, (values, names) in enumerate(bound_lines):
        text = "shape of " + "\nand ".join(map(formatting.format_bound_name, names))
        style = styles.make_bound_style(index)
        ax.plot(episodes, values, label=text, **style)
        bound_entries.append(sweep_styles.LegendEntry(text, style))

    ax.set(xlabel="Episodes K", ylabel="Regret")
    if bound_lines:
        ax.set_title("A shape's constant is unknown: compare its slope only", fontsize="small")
    caption = curve_bands.describe_band([curves.array], has_bands=has_bands)
    notes = curve_bands.describe_omissions(
        encoding, curves.list_nonpositive_labels(True, start_episode)
    )
    if instance_lower is not False:
        lower_bound = np.median(bound_values["instance_lower"].values, axis=0)
        text = _describe_lower_bound(bound_values, lower_bound[-1], mdp.features is not None)
        if lower_bound[-1] > 0:
            is_positive = lower_bound > 0  # ln K is 0 at K = 1
            x, y = episodes[is_positive], lower_bound[is_positive]
            ax.plot(x, y, label=text, **_LOWER_BOUND_STYLE)
            bound_entries.append(sweep_styles.LegendEntry(text, _LOWER_BOUND_STYLE))
        else:
            notes = [*notes, text]
    encoding = dataclasses.replace(encoding, sections=[*encoding.sections, bound_entries])
    legends.add_axes_legend(ax, encoding, [caption, *notes], outside=True)
    return ax


def _describe_lower_bound(bound_values: xr.Dataset, final_value: float, has_features: bool) -> str:
    """Return the label of `instance_lower`, or a note on why it is not drawn."""
    if np.isnan(final_value):
        return "The instance lower bound is not\ncomputed: see regret_bounds"
    if final_value == 0:
        median = "median " if bound_values.sizes["instance"] > 1 else ""
        return f"The {median}instance lower bound is 0"
    methods = " and ".join(np.unique(bound_values["instance_lower_method"]))
    label = f"instance lower bound, C ln K\n(asymptotic; {methods})"
    return f"{label},\nnot for agents that use features" if has_features else label


def _scale_bounds(
    bound_values: xr.Dataset, names: Sequence[str], regrets: np.ndarray
) -> list[_BoundLine]:
    """Scale each bound to lie next to `regrets` (agent, episode), and merge coinciding lines."""
    is_positive = regrets > 0
    lines: list[_BoundLine] = []
    for name in names:
        bound = np.median(bound_values[name].values, axis=0)
        if not (bound > 0).all():  # the MDP has no positive gap
            continue
        ratios = (regrets / bound)[is_positive] if is_positive.any() else 1 / bound
        if name.endswith("lower"):
            values = bound * (ratios.min() / _BOUND_OFFSET_FACTOR)
        else:
            values = bound * (ratios.max() * _BOUND_OFFSET_FACTOR)
        for line in lines:
            if np.allclose(values, line.values, rtol=_BOUND_MERGE_TOLERANCE):
                line.names.append(name)
                break
        else:
            lines.append(_BoundLine(values, [name]))
    return lines


def _format_final_episode(result: xr.Dataset) -> str:
    """Format the run's K. Visits are counted at K, even if the episodes have been sliced."""
    return f"at K = {json.loads(result.attrs['experiment'])['episodes']:,}"


def _compute_mean_visits(result: xr.Dataset) -> _MeanVisits:
    if "visits" not in result:
        raise ValueError(
            "This plot requires visit counts, but result has no variable 'visits'. Include "
            "'visits' in the record argument of qg.run; a partial result has none until the run "
            "is finished."
        )
    visits = get_lane_values(result, "visits").isel(episode=-1, missing_dims="ignore")
    _check_equal_episode_counts(result, visits)
    was_run = visits.notnull().any([name for name in visits.dims if name != "agent"])
    visits = visits.isel(agent=was_run.values).mean("seed").transpose(..., *STATE_ACTION_DIMENSIONS)

    gap = result["gap"]
    gap = gap.max({"agent", "seed", "episode"} & set(gap.dims))  # a concatenation can add these
    gaps = gap.transpose(..., *STATE_ACTION_DIMENSIONS).values.reshape(-1, *visits.shape[-3:])
    return _MeanVisits(visits["agent"], visits.values.reshape(len(visits), *gaps.shape), gaps)


def _check_equal_episode_counts(result: xr.Dataset, visits: xr.DataArray) -> None:
    """Raise `ValueError` if lanes differ in the visits at one step, which sum to their K."""
    dimensions = ("state", "action")
    _, *full_sizes = json.loads(result.attrs["experiment"])["mdp"]["shape"]
    if [visits.sizes.get(dimension) for dimension in dimensions] != full_sizes:
        return  # the states or actions have been sliced
    episode_counts = visits.isel(step=0, missing_dims="ignore").sum(dimensions, min_count=1)
    minimum = episode_counts.min().item()
    maximum = episode_counts.max().item()
    if minimum < maximum:
        raise ValueError(
            f"result['visits'] is from runs that ended at different episodes ({minimum:,.0f} to "
            f"{maximum:,.0f}). Select lanes with the same number of episodes."
        )
