"""The plot of sample complexity against epsilon."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from qgap_jax.analysis.options import Epsilons, validate_epsilons
from qgap_jax.analysis.sample_complexity import CENSORED_AFTER, compute_sample_complexity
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
from qgap_jax.reporting.series import list_series

_MAX_VALUES_AS_TICKS = 7


def plot_sample_complexity(result: xr.Dataset, epsilon: Epsilons, ax: Axes | None = None) -> Axes:
    """Plot each agent's median sample complexity against epsilon.

    The band is from the 10th to the 90th percentile. A median that censored runs leave
    undetermined is a triangle above the line at the final episode K.

    Args:
        result: the result of a run with `record="suboptimality"`.
        epsilon: the permitted suboptimalities; see `compute_sample_complexity`.
        ax: the axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: `compute_sample_complexity` raises it.
    """
    epsilons = sorted(validate_epsilons(epsilon))
    complexities = compute_sample_complexity(result, epsilons)
    final_episode = complexities.attrs[CENSORED_AFTER]
    bands = compute_percentile_band(complexities.values)
    was_run = ~np.isnan(bands[1]).all(axis=1)
    series = list_series(complexities.isel(agent=was_run))
    encoding = sweep_styles.encode_series(series).map_styles(styles.add_marker)
    has_bands = curve_bands.can_draw_bands(series, encoding)

    ax = figure_utils.get_or_create_axes(ax, figure_utils.WIDTH_WITH_OUTSIDE_LEGEND)
    x = np.array(epsilons)
    ax.set_yscale("log")
    if x[0] > 0:
        ax.set_xscale("log")
    elif len(x) > 1:
        ax.set_xscale("symlog", linthresh=x[1])
    for index, (item, band) in enumerate(zip(series, bands.swapaxes(0, 1)[was_run], strict=True)):
        style = encoding.line_styles[item.label]
        clipped_band = censored_lines.clip_band(band, final_episode)
        line = figure_utils.draw_line_with_band(ax, x, clipped_band, style, has_band=has_bands)
        figure_utils.set_line_label(line, item.label)
        censored_lines.mark_censored(ax, x, band, final_episode, style, index / len(series))
    notes = censored_lines.draw_limit(ax, bands, final_episode)

    ax.set(xlabel=r"Permitted suboptimality $\epsilon$", ylabel=censored_lines.AXIS_LABEL)
    if len(x) <= _MAX_VALUES_AS_TICKS:
        ax.set_xticks(x, [formatting.format_number(value) for value in epsilons])
        ax.set_xticks([], minor=True)
    caption = curve_bands.describe_band([complexities], has_bands=has_bands)
    notes += curve_bands.describe_omissions(encoding)
    legends.add_axes_legend(ax, encoding, [caption, *notes], outside=True)
    return ax
