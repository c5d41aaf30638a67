"""Plots of final regret against swept hyperparameters."""

import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import Rectangle

from qgap_jax.analysis.scores import get_scores
from qgap_jax.analysis.units import compute_percentile_band
from qgap_jax.reporting import (
    censored_lines,
    curve_bands,
    figure_utils,
    formatting,
    legends,
    styles,
    sweep_styles,
)
from qgap_jax.reporting.series import Series, Value, format_label, merge_series
from qgap_jax.results import selection

_MAX_VALUES_AS_TICKS = 7  # a numeric axis with more distinct values has automatic ticks
_MAX_MARKED_POINTS = 20  # on one line
_MAX_HEATMAP_TICKS = 10
_MAX_ANNOTATED_GRID_SIZE = 8  # a heatmap with more rows or columns has no numbers in its cells
_DARK_COLOUR_THRESHOLD = 0.55  # the colour map needs white text below this normalised value
_CENSORED_CELL_STYLE: dict[str, Any] = {"fill": False, "hatch": "//", "edgecolor": "0.8", "lw": 0}


def plot_setting(
    result: xr.Dataset,
    setting: str,
    ax: Axes | None = None,
    *,
    variable: str = "regret",
    epsilon: float | None = None,
) -> Axes:
    """Plot final regret against one swept hyperparameter.

    There is a line for each algorithm and each combination of its other swept hyperparameters. It
    shows the median, with a band from the 10th to the 90th percentile.

    Args:
        result: the result of a sweep.
        setting: the name of the hyperparameter on the x axis. Agents without it are omitted.
        ax: the axes to draw on, or None to create a figure.
        variable: as in `rank`.
        epsilon: the permitted suboptimality, for "sample_complexity". An undetermined median is a
            triangle above the line at the final episode K.

    Returns:
        The axes.

    Raises:
        ValueError: `setting`, `variable` or `epsilon` is invalid.
    """
    final_values = get_scores(result, variable, epsilon)
    final_values = final_values.isel(agent=selection.has_hyperparameter(final_values, setting))
    bands = compute_percentile_band(final_values.values)
    final_episode = final_values["episode"].item()
    unclipped_bands = bands
    if epsilon is not None:
        bands = censored_lines.clip_band(bands, final_episode)
    is_visible = np.isfinite(bands[1]) if epsilon is None else ~np.isnan(unclipped_bands[1])
    hyperparameter_values = final_values[setting].values
    is_numeric = hyperparameter_values.dtype.kind == "f"
    levels, level_indices = _find_levels(hyperparameter_values)
    x = hyperparameter_values if is_numeric else level_indices

    agent_series = list_line_series(final_values, setting)
    indices_by_label: dict[str, list[int]] = {}
    for index in np.argsort(x, kind="stable"):
        indices_by_label.setdefault(agent_series[index].label, []).append(index)
    series = [
        item
        for item in merge_series([agent_series])
        if is_visible[indices_by_label[item.label]].any()
    ]
    encoding = sweep_styles.encode_series(series).map_styles(styles.add_marker)
    has_bands = curve_bands.can_draw_bands(series, encoding)
    ax = figure_utils.get_or_create_axes(ax, legends.choose_figure_width(encoding))
    for series_index, item in enumerate(series):
        indices = indices_by_label[item.label]
        style = encoding.line_styles[item.label]
        markevery = math.ceil(len(indices) / _MAX_MARKED_POINTS)
        line = figure_utils.draw_line_with_band(
            ax, x[indices], bands[:, indices], style, markevery, has_bands
        )
        figure_utils.set_line_label(line, item.label)
        if epsilon is not None:
            band = unclipped_bands[:, indices]
            position = series_index / len(series)
            censored_lines.mark_censored(ax, x[indices], band, final_episode, style, position)
    notes = curve_bands.describe_omissions(encoding)
    if epsilon is not None:
        notes += censored_lines.draw_limit(ax, unclipped_bands, final_episode)

    y_label = _format_y_label(final_values, epsilon)
    ax.set(xlabel=formatting.escape_for_matplotlib(setting), ylabel=y_label)
    ax.set(xscale=figure_utils.choose_axis_scale(x), yscale=figure_utils.choose_axis_scale(bands))
    starts_at_zero = is_numeric and x.min() == 0 < x.max()
    if starts_at_zero and figure_utils.choose_axis_scale(x[x > 0]) == "log":
        ax.set_xscale("symlog", linthresh=x[x > 0].min())
    if len(levels) <= _MAX_VALUES_AS_TICKS or not is_numeric:
        ax.set_xticks(np.unique(x), _format_tick_labels(levels))
        ax.set_xticks([], minor=True)
    caption = curve_bands.describe_band([final_values], has_bands=has_bands)
    legends.add_axes_legend(ax, encoding, [caption, *notes])
    return ax


def plot_heatmap(
    result: xr.Dataset,
    x: str,
    y: str,
    ax: Axes | None = None,
    *,
    variable: str = "regret",
    epsilon: float | None = None,
) -> Axes:
    """Plot the median final regret over a grid of two hyperparameters.

    Args:
        result: the result of a sweep. Agents without both hyperparameters are omitted.
        x: the name of the hyperparameter on the x axis.
        y: the name of the hyperparameter on the y axis.
        ax: the axes to draw on, or None to create a figure.
        variable: as in `rank`.
        epsilon: the permitted suboptimality, for "sample_complexity". The cell of an undetermined
            median is hatched.

    Returns:
        The axes.

    Raises:
        ValueError: `x`, `y`, `variable` or `epsilon` is invalid, or several agents are in one cell.
    """
    final_values = get_scores(result, variable, epsilon)
    has_x = selection.has_hyperparameter(final_values, x)
    has_y = selection.has_hyperparameter(final_values, y)
    final_values = final_values.isel(agent=has_x & has_y)
    x_levels, column_indices = _find_levels(final_values[x].values)
    y_levels, row_indices = _find_levels(final_values[y].values)
    if len(set(zip(row_indices, column_indices, strict=True))) < len(final_values):
        raise ValueError(
            f"Cannot plot a heatmap with x={x!r} and y={y!r}: several agents share a pair of "
            "values. Select one agent for each pair, as in result.sel(agent=result.algorithm == "
            '"amb").'
        )
    _, medians, _ = compute_percentile_band(final_values.values)
    grid = np.full((len(y_levels), len(x_levels)), np.nan)
    grid[row_indices, column_indices] = medians

    ax = figure_utils.get_or_create_axes(ax)
    norm = LogNorm() if figure_utils.choose_axis_scale(medians) == "log" else None
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap="cividis", norm=norm)
    for axis, levels, name in ((ax.xaxis, x_levels, x), (ax.yaxis, y_levels, y)):
        tick_step = math.ceil(len(levels) / _MAX_HEATMAP_TICKS)
        ticks = np.arange(len(levels))[::tick_step]
        axis.set_ticks(ticks, _format_tick_labels(levels[ticks]))
        axis.set_label_text(formatting.escape_for_matplotlib(name))
    final_episode = final_values["episode"].item()
    is_censored = np.isinf(medians) & (epsilon is not None)
    for row, column in zip(row_indices[is_censored], column_indices[is_censored], strict=True):
        ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **_CENSORED_CELL_STYLE))
    if max(grid.shape) <= _MAX_ANNOTATED_GRID_SIZE:
        for row, column, median in zip(row_indices, column_indices, medians, strict=True):
            colour = "white" if np.less(image.norm(median), _DARK_COLOUR_THRESHOLD) else "black"
            text = formatting.format_number(median)
            if epsilon is not None:
                text = formatting.format_censored(median, final_episode)
                text = formatting.escape_for_matplotlib(text)
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="x-small")
    run_counts = selection.format_run_counts(final_values)
    label = f"{_format_y_label(final_values, epsilon)}, median of {run_counts}"
    if is_censored.any():
        bound = formatting.format_censored(np.inf, final_episode)
        label += formatting.escape_for_matplotlib(f"\nhatched: {bound}")
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def list_line_series(array: xr.DataArray, hyperparameter: str) -> list[Series]:
    """Describe the line of `plot_setting` that each agent is on.

    Args:
        array: an array with the dimension `agent` and its coordinates.
        hyperparameter: the name of the hyperparameter on the x axis.

    Returns:
        For each agent, its algorithm with the values of that algorithm's other swept
        hyperparameters.
    """
    algorithms = array["algorithm"].values
    series = {}
    for algorithm in map(str, set(algorithms)):
        indices = np.flatnonzero(algorithms == algorithm)
        agents = array.isel(agent=indices)
        values: list[dict[str, Value]] = [{} for _ in indices]
        for name in selection.list_swept_hyperparameters(agents):
            if name != hyperparameter:
                column = agents[name].values.tolist()
                for row in np.flatnonzero(selection.has_hyperparameter(agents, name)):
                    values[row][name] = column[row]
        for index, agent_values in zip(indices.tolist(), values, strict=True):
            label = format_label(algorithm, agent_values)
            series[index] = Series(label, algorithm, algorithm, agent_values)
    return [series[index] for index in range(len(algorithms))]


def _find_levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values, and each value's index in them. Only floats are sorted."""
    indices, levels = pd.factorize(values, sort=values.dtype.kind == "f")
    return levels, indices


def _format_tick_labels(values: np.ndarray) -> list[str]:
    return [formatting.escape_for_matplotlib(formatting.format_number(value)) for value in values]


def _format_y_label(final_values: xr.DataArray, epsilon: float | None) -> str:
    """Format an escaped label such as "Regret at K = 1,000"."""
    heading = formatting.format_heading(str(final_values.name))
    if epsilon is not None:
        return rf"{heading} for $\epsilon$ = {epsilon:g}"
    return formatting.escape_for_matplotlib(f"{heading} at K = {final_values['episode'].item():,}")
