"""Plots of curves against the number of episodes, for one MDP or as panels for several."""

from collections.abc import Mapping

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qgap_jax.reporting import curve_bands, episode_axis, figure_utils, legends, sweep_styles
from qgap_jax.reporting.curve_bands import CurveBands
from qgap_jax.reporting.panel_figure import PanelOptions, draw_panels
from qgap_jax.results import selection


def plot_regret(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    normalise: str | None = "auto",
    log_axes: bool | None = None,
    variable: str = "regret",
    band: str = "percentiles",
    colour_by: str | None = None,
    per_client: bool = False,
) -> Axes:
    """Plot each agent's curve against the number of episodes K, with a band.

    In a sweep, one hyperparameter sets the colour, and the others set the line style. A sweep of
    over 12 agents has no bands; `plot_panels` can divide it into panels.

    Args:
        result: the result of a run.
        ax: the axes to draw on, or None to create a figure.
        normalise: "log" divides by log(K + 1), "sqrt" divides by sqrt(K), and None does not
            normalise. "auto" is "log" for regret, and None for other curves. "suboptimality" cannot
            be normalised.
        log_axes: whether both axes are logarithmic. By default, only for a sweep in which one
            final value is at least 50 times another, and for "suboptimality", whose y axis is
            linear if it reaches 0.
        variable: the name of a recorded curve.
        band: "percentiles" draws the median, with a band from the 10th to the 90th percentile. A
            statistic of `intervals`, such as "mean" or "iqm", draws it with its 95% interval.
        colour_by: the hyperparameter that sets the colour. By default, the numeric one with the
            most values, unless most agents are not in its sweep.
        per_client: whether to replace K by K/M, on the x axis and in `normalise`. M is each agent's
            hyperparameter `clients`, or 1 if it has none. The curves remain totals of all clients.

    Returns:
        The axes.

    Raises:
        ValueError: `normalise`, `variable`, `band` or `colour_by` is invalid.
    """
    if normalise == "auto":
        normalise = "log" if variable == "regret" else None
    result = episode_axis.select_episode_axis(result, per_client)
    curves = CurveBands(result, variable, band, colour_by).normalise(normalise)
    return draw_curves(curves, ax, log_axes, colour_by)


def draw_curves(
    curves: CurveBands, ax: Axes | None, log_axes: bool | None, colour_by: str | None = None
) -> Axes:
    """Draw `curves` with their legend, and return the axes. See `plot_regret` for the arguments."""
    start_episode = 0.0
    if log_axes is None:
        is_sweep = bool(colour_by or sweep_styles.choose_colour_name(curves.series))
        log_axes = (is_sweep or not curves.is_cumulative) and curve_bands.needs_log_axes([curves])
        start_episode = curves.find_divergence_episode() if log_axes else 0
    series = curves.list_visible_series(log_axes, start_episode)
    encoding = sweep_styles.encode_series(series, colour_by)
    has_bands = curve_bands.can_draw_bands(series, encoding)
    ax = figure_utils.get_or_create_axes(ax, legends.choose_figure_width(encoding))
    curves.draw_lines(ax, encoding.line_styles, log_axes, start_episode, has_bands)
    ax.set(xlabel=curves.x_label, ylabel=curves.y_label)
    caption = curve_bands.describe_band([curves.array], curves.band, has_bands)
    notes = curve_bands.describe_omissions(
        encoding, curves.list_nonpositive_labels(log_axes, start_episode)
    )
    legends.add_axes_legend(ax, encoding, [caption, *notes])
    return ax


def plot_panels(
    results: selection.Results,
    *,
    width: str | float = "page",
    columns: int | None = None,
    variable: str = "regret",
    band: str = "percentiles",
    normalise: str | None = None,
    log_axes: bool | None = None,
    names: Mapping[str, str] | None = None,
    colour_by: str | None = None,
    panel_by: str | None = None,
    per_client: bool = False,
) -> Figure:
    """Plot a figure for a paper, with a panel for each result and one legend below them.

    The font sizes are 7 and 8 points, so include the figure without scaling it.

    Args:
        results: one result, a list of results, or a dict of results by panel title.
        width: "column" (3.25 inches), "page" (6.75), "iclr" or "neurips" (5.5), or inches.
        columns: the number of panels in a row. By default, as many as remain legible.
        variable: the name of a recorded curve.
        band: "percentiles", or a statistic of `intervals`; see `plot_regret`.
        normalise: "log" divides by log(K + 1), "sqrt" divides by sqrt(K), and None does not
            normalise.
        log_axes: whether both axes are logarithmic, and start shortly before the curves diverge.
            By default they are if one agent's final value is at least 50 times another's.
        names: names to display instead of the default ones, by agent label. The key of a whole
            sweep is its label without hyperparameters.
        colour_by: the hyperparameter that sets the colour; see `plot_regret`.
        panel_by: a swept hyperparameter, or "algorithm", with a panel for each of its values. By
            default, only a crowded sweep is divided. "mdp" never divides a result.
        per_client: whether the x axis has the episodes per client; see `plot_regret`.

    Returns:
        The figure.

    Raises:
        ValueError: an argument is invalid, or the legend would have more than 40 entries.
    """
    options = PanelOptions(
        columns=columns,
        variable=variable,
        band=band,
        normalise=normalise,
        log_axes=log_axes,
        names=names,
        colour_by=colour_by,
        panel_by=panel_by,
        per_client=per_client,
    )
    return draw_panels(figure_utils.create_pyplot_figure, results, width, options)
