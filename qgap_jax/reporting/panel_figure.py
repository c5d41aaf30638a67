"""The layout of a figure for a paper: panels of curves, with one legend below them."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qgap_jax.analysis.options import resolve_figure_width
from qgap_jax.reporting import (
    curve_bands,
    episode_axis,
    formatting,
    legends,
    sweep_panels,
    sweep_styles,
)
from qgap_jax.reporting.curve_bands import CurveBands
from qgap_jax.reporting.series import list_series, merge_series
from qgap_jax.results import selection
from qgap_jax.utils import validation

_MAX_LEGEND_ENTRIES = 40

# Panel figures are printed unscaled, so these sizes in points are final.
_FONT_SIZE = 8
_SMALL_FONT_SIZE = 7
_AXIS_LINE_WIDTH = 0.6
_PANEL_LINE_STYLE = {"linewidth": 1.0, "markersize": 3.2, "markeredgewidth": 0.7}
_PANEL_RC_PARAMS: dict[Any, float] = {
    "font.size": _FONT_SIZE,
    "axes.titlesize": _FONT_SIZE,
    "axes.labelsize": _FONT_SIZE,
    "figure.labelsize": _FONT_SIZE,
    "xtick.labelsize": _SMALL_FONT_SIZE,
    "ytick.labelsize": _SMALL_FONT_SIZE,
    "legend.fontsize": _SMALL_FONT_SIZE,
    "legend.title_fontsize": _SMALL_FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": _AXIS_LINE_WIDTH,
}
_CHARACTERS_PER_INCH = 15.5  # at _FONT_SIZE
_MIN_LINE_LENGTH = 12  # in characters

# In inches.
_PANEL_HEIGHT_RANGE = (1.4, 2.3)
_MIN_PANEL_WIDTH = 1.6
_MIN_CROWDED_PANEL_WIDTH = 2.2
_MIN_SWEEP_PANEL_WIDTH = 1.2  # these panels need no y tick labels of their own
_TITLE_HEIGHT = 0.2
_X_LABEL_HEIGHT = 0.15
_Y_LABEL_WIDTH = 0.4
_COLOUR_BAR_WIDTH = 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class PanelOptions:
    """The options of a panel figure.

    `note` is appended to the legend's title. The other fields are documented in `plot_panels`.
    """

    columns: int | None = None
    variable: str = "regret"
    band: str = "percentiles"
    normalise: str | None = None
    log_axes: bool | None = None
    names: Mapping[str, str] | None = None
    colour_by: str | None = None
    panel_by: str | None = None
    per_client: bool = False
    note: str = ""


class _PanelContent:
    """The curves of all panels, with the choices that must be the same in each.

    Attributes:
        curves: the curves of each panel.
        mdp_groups: for each MDP, the indices of its panels, which have the same axis limits.
        log_axes: whether the axes are logarithmic.
        encoding: the styles and the legend.
        caption: the unescaped title of the legend.
    """

    def __init__(self, panels: Sequence[sweep_panels.Panel], options: PanelOptions) -> None:
        self.curves = []
        for panel in panels:
            result = episode_axis.select_episode_axis(panel.result, options.per_client)
            curves = CurveBands(result, options.variable, options.band, options.colour_by)
            self.curves.append(curves.normalise(options.normalise))
        indices_by_mdp: dict[str, list[int]] = {}
        for index, panel in enumerate(panels):
            indices_by_mdp.setdefault(panel.mdp_title, []).append(index)
        self.mdp_groups = list(indices_by_mdp.values())
        curves_by_mdp = [[self.curves[index] for index in group] for group in self.mdp_groups]

        self.log_axes = bool(options.log_axes)
        if options.log_axes is None:
            self.log_axes = any(map(curve_bands.needs_log_axes, curves_by_mdp))
        self._start_episodes: list[float] = []
        for group in curves_by_mdp:
            start = (
                min(curves.find_divergence_episode() for curves in group) if self.log_axes else 0
            )
            self._start_episodes += [start] * len(group)

        series_by_panel = []
        nonpositive_labels = []
        for curves, start in zip(self.curves, self._start_episodes, strict=True):
            series_by_panel.append(curves.list_visible_series(self.log_axes, start))
            nonpositive_labels += curves.list_nonpositive_labels(self.log_axes, start)
        all_series = merge_series(series_by_panel)
        encoding = sweep_styles.encode_series(all_series, options.colour_by, options.names)
        self.encoding = encoding.map_styles(lambda style: style | _PANEL_LINE_STYLE)
        validation.validate_integer(
            "the number of agents in a figure's legend",
            self.encoding.entry_count,
            minimum=0,
            maximum=_MAX_LEGEND_ENTRIES,
        )
        self._has_bands = all(
            curve_bands.can_draw_bands(series, self.encoding) for series in series_by_panel
        )
        self.caption = self._make_caption(options, list(dict.fromkeys(nonpositive_labels)))

    def draw_panel(self, ax: Axes, index: int) -> None:
        """Draw the curves of panel `index` on `ax`."""
        line_styles = self.encoding.line_styles
        start_episode = self._start_episodes[index]
        self.curves[index].draw_lines(
            ax, line_styles, self.log_axes, start_episode, self._has_bands
        )

    def _make_caption(self, options: PanelOptions, nonpositive_labels: Sequence[str]) -> str:
        arrays = [curves.array for curves in self.curves]
        caption = curve_bands.describe_band(arrays, options.band, self._has_bands).replace(
            "\n", " "
        )
        if self.encoding.heading:
            caption = formatting.join_labels([self.encoding.heading, caption], ": ")
        else:
            caption = formatting.capitalise_first(caption)
        notes = curve_bands.describe_omissions(self.encoding, nonpositive_labels)
        return formatting.join_labels([caption, *notes, options.note], "; ")


def draw_panels(
    create_figure: Callable[..., Figure],
    results: selection.Results,
    width: str | float,
    options: PanelOptions,
) -> Figure:
    """Draw the figure of `plot_panels` without depending on pyplot.

    Args:
        create_figure: a function that takes the keyword arguments of `Figure`, such as
            `PaperFigure`.
        results: as in `plot_panels`.
        width: as in `plot_panels`.
        options: the other arguments of `plot_panels`, and a note for the legend.

    Returns:
        The figure.
    """
    width = resolve_figure_width(width)
    panels = _make_panels(selection.key_by_mdp_title(results), options)
    content = _PanelContent(panels, options)
    encoding = content.encoding
    plot_width = width - _COLOUR_BAR_WIDTH if encoding.colour_bar else width
    row_count, column_count = _choose_grid(content, plot_width, options.columns)
    panel_width = plot_width / column_count
    panel_height = np.clip(0.75 * panel_width + _TITLE_HEIGHT, *_PANEL_HEIGHT_RANGE)

    has_mdp_title = len(content.mdp_groups) == 1 < len(panels)  # above all panels
    height = row_count * panel_height + _X_LABEL_HEIGHT + (_TITLE_HEIGHT if has_mdp_title else 0)

    # Pyplot's first figure initialises the backend, which changes rcParams. `rc_context` would undo
    # that change, and Jupyter would then display no further figures.
    figure = create_figure(figsize=(width, height), layout="constrained")
    with matplotlib.rc_context(_PANEL_RC_PARAMS):
        for index, panel in enumerate(panels):
            ax = figure.add_subplot(row_count, column_count, index + 1)
            content.draw_panel(ax, index)
            _format_panel(ax, panel.title, content.log_axes, panel_width)
            is_last_in_column = index + column_count >= len(panels)
            is_first_in_row = index % column_count == 0
            ax.set_xlabel(content.curves[index].x_label if is_last_in_column else "", labelpad=2)
            ax.set_ylabel(content.curves[index].y_label if is_first_in_row else "")
            if not is_first_in_row and panel.mdp_title == panels[index - 1].mdp_title:
                ax.tick_params(which="both", labelleft=False)  # the y limits are equal
        if has_mdp_title:
            figure.suptitle(_wrap_and_escape(panels[0].mdp_title, width), fontsize=_FONT_SIZE)
        for group in content.mdp_groups:
            _equalise_y_limits([figure.axes[index] for index in group])
        if encoding.colour_bar:
            _format_ticks(legends.add_colour_bar(figure.axes, encoding.colour_bar).ax)
        title = _wrap_and_escape(content.caption, width * _FONT_SIZE / _SMALL_FONT_SIZE)
        legends.add_legend_below(figure, encoding, title)
    return figure


def _make_panels(
    results: Mapping[str, xr.Dataset], options: PanelOptions
) -> list[sweep_panels.Panel]:
    """Divide the results as `options.panel_by` requests, or by default if a sweep is crowded."""
    series = merge_series(list_series(result) for result in results.values())
    base_labels = [item.base_label for item in series]
    for label in options.names or ():
        validation.validate_choice(
            "agent", label, dict.fromkeys([item.label for item in series] + base_labels)
        )
    panel_by = options.panel_by
    # An agent's own name must appear in the legend, so its label cannot be shortened.
    has_named_variants = not set(options.names or ()) <= set(base_labels)
    if panel_by is None and not has_named_variants:
        panel_by = sweep_panels.choose_panel_name(series, len(results), options.colour_by)
    elif panel_by not in (None, "mdp", "algorithm") and has_named_variants:
        raise ValueError(
            f"With panel_by={panel_by!r}, the keys of names must be labels without "
            f"hyperparameters, such as {base_labels[0]!r}"
        )
    return sweep_panels.make_panels(results, None if panel_by == "mdp" else panel_by)


def _choose_grid(content: _PanelContent, width: float, columns: int | None) -> tuple[int, int]:
    """Return the numbers of rows and columns. If `columns` is None, the rows are filled evenly."""
    panel_count = len(content.curves)
    if columns is not None:
        column_count = min(validation.validate_integer("columns", columns), panel_count)
        return math.ceil(panel_count / column_count), column_count

    min_panel_width = (
        _MIN_PANEL_WIDTH if content.encoding.entry_count <= 6 else _MIN_CROWDED_PANEL_WIDTH
    )
    is_divided = len(content.mdp_groups) < panel_count
    if is_divided:
        min_panel_width = _MIN_SWEEP_PANEL_WIDTH
    max_column_count = max(1, int(width / min_panel_width))
    group_sizes = {len(group) for group in content.mdp_groups}
    if is_divided and len(group_sizes) == 1 and max(group_sizes) <= max_column_count:
        # The panels of an MDP stay in one row.
        mdp_width = _MIN_PANEL_WIDTH * max(group_sizes)
        mdps_per_row = min(max(1, int(width / mdp_width)), len(content.mdp_groups))
        return math.ceil(len(content.mdp_groups) / mdps_per_row), mdps_per_row * max(group_sizes)
    row_count = math.ceil(panel_count / max_column_count)
    return row_count, math.ceil(panel_count / row_count)


def _format_panel(ax: Axes, title: str, log_axes: bool, panel_width: float) -> None:
    """Set the title and ticks of a panel that is `panel_width` inches wide."""
    ax.set_title(_wrap_and_escape(title, panel_width - _Y_LABEL_WIDTH), pad=3)
    _format_ticks(ax)
    ax.margins(x=0)
    if not log_axes:
        max_tick_intervals = 5 if panel_width > 2 else 4
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(max_tick_intervals, steps=[1, 2, 2.5, 5]))


def _format_ticks(ax: Axes) -> None:
    ax.tick_params(which="both", labelsize=_SMALL_FONT_SIZE, width=_AXIS_LINE_WIDTH, pad=2)


def _equalise_y_limits(axes: Sequence[Axes]) -> None:
    """Give all `axes` the union of their y limits."""
    # A panel is linear beside logarithmic ones only if it has no positive value.
    if len({ax.get_yscale() for ax in axes}) > 1:
        for ax in axes:
            ax.tick_params(labelleft=True)
        return
    lows, highs = zip(*(ax.get_ylim() for ax in axes), strict=True)
    for ax in axes:
        ax.set_ylim(min(lows), max(highs))


def _wrap_and_escape(label: str, width: float) -> str:
    """Wrap `label` to `width` inches, unless it has formulas, and escape it."""
    # Wrapping comes first, so that it cannot split an escape sequence.
    if not label.startswith(formatting.MATH_PREFIX):
        max_length = max(_MIN_LINE_LENGTH, int(width * _CHARACTERS_PER_INCH))
        line_count = max(1, len(textwrap.wrap(label, max_length, break_on_hyphens=False)))
        even_length = len(label) // line_count + _MIN_LINE_LENGTH // 2  # so no word is left alone
        label = textwrap.fill(label, min(max_length, even_length), break_on_hyphens=False)
    return formatting.escape_for_matplotlib(label)
