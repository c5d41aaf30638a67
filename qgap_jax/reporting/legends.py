"""The legend and the colour bar that explain an `Encoding`."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import Locator, LogLocator, MaxNLocator

from qgap_jax.reporting import figure_utils, formatting
from qgap_jax.reporting.sweep_styles import ColourScale, Encoding, LegendEntry

_MAX_VALUES_AS_TICKS = 12  # a colour bar with more values has round ticks
_MIN_TICK_DISTANCE = 0.07  # as a fraction of the colour bar
_MAX_TITLE_LENGTH = 5  # in characters; a longer name is rotated beside the colour bar
_BLANK_ENTRY = LegendEntry("", {"linestyle": "none"})


def choose_figure_width(encoding: Encoding) -> float:
    """Return the width in inches of a figure with one panel and the legend of `encoding`."""
    if _needs_outside_legend(encoding):
        return figure_utils.WIDTH_WITH_OUTSIDE_LEGEND
    return figure_utils.DEFAULT_WIDTH


def add_axes_legend(
    ax: Axes, encoding: Encoding, captions: Sequence[str] = (), outside: bool = False
) -> None:
    """Add a legend and any colour bar to `ax`.

    Args:
        ax: the axes of the series.
        encoding: the entries, and the heading of the legend.
        captions: the unescaped lines below the heading.
        outside: as in `figure_utils.add_legend`.
    """
    entries = [entry for section in encoding.sections for entry in section]
    title = formatting.join_labels([encoding.heading, *captions], "\n") or None
    handles = [Line2D([], [], **entry.style) for entry in entries]
    figure_utils.add_legend(
        ax,
        handles,
        [entry.text for entry in entries],
        title,
        outside or _needs_outside_legend(encoding),
    )
    if encoding.colour_bar:
        add_colour_bar([ax], encoding.colour_bar)


def add_legend_below(figure: Figure, encoding: Encoding, title: str) -> None:
    """Add a legend with the fewest rows that fit, and add its height to the figure's.

    Args:
        figure: a figure with constrained layout.
        encoding: the entries. Each section starts a new column.
        title: the escaped title.
    """
    sections = encoding.sections or [[]]
    for row_count in range(1, max(1, *map(len, sections)) + 1):
        entries: list[LegendEntry] = []
        for section in sections:
            entries += [_BLANK_ENTRY] * (-len(entries) % row_count)
            entries += section
        column_count = max(1, math.ceil(len(entries) / row_count))
        if len(sections) > 1:  # Matplotlib balances the columns unless all are full
            entries += [_BLANK_ENTRY] * (-len(entries) % row_count)
        if figure.legends:
            figure.legends[-1].remove()
        legend = figure.legend(
            [Line2D([], [], **entry.style) for entry in entries],
            [formatting.escape_for_matplotlib(entry.text) for entry in entries],
            loc="outside lower center",
            ncols=column_count,
            title=title,
            frameon=False,
            handlelength=2.8,
            columnspacing=1.1,
            handletextpad=0.5,
            labelspacing=0.35,
            borderpad=0,
        )
        legend.get_title().set_multialignment("center")
        extent = legend.get_window_extent()
        if extent.width <= 0.95 * figure.bbox.width:
            break
    figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def add_colour_bar(axes: Sequence[Axes], scale: ColourScale) -> Colorbar:
    """Add a colour bar to the right of `axes`, with a segment of equal length for each value."""
    values = np.array(scale.values, float)
    mappable = ScalarMappable(Normalize(-0.5, len(values) - 0.5), ListedColormap(scale.colours))
    label = formatting.escape_for_matplotlib(scale.name)
    colour_bar = axes[0].figure.colorbar(mappable, ax=axes, pad=0.02, aspect=25)
    if len(scale.name) <= _MAX_TITLE_LENGTH:
        colour_bar.ax.set_title(label, pad=4)
    else:
        colour_bar.set_label(label)
    ticks = _choose_ticks(values)
    positions = np.interp(ticks, values, np.arange(len(values)))
    is_kept = np.diff(positions, prepend=-np.inf) >= _MIN_TICK_DISTANCE * len(values)
    colour_bar.set_ticks(positions[is_kept], labels=[f"{tick:.3g}" for tick in ticks[is_kept]])
    colour_bar.outline.set_visible(False)  # type: ignore[operator]
    return colour_bar


def _needs_outside_legend(encoding: Encoding) -> bool:
    """Return whether a legend would cover curves. Those of a sweep fan out over the axes."""
    if len(encoding.swept_labels) > figure_utils.MAX_SEPARATE_LINES:
        return True
    max_entry_count = 2 if encoding.swept_labels else figure_utils.MAX_INSIDE_LEGEND_ENTRIES
    return encoding.entry_count > max_entry_count


def _choose_ticks(values: np.ndarray) -> np.ndarray:
    """Choose the ticks of a colour bar for sorted `values`: all of a few, or else round numbers."""
    if len(values) <= _MAX_VALUES_AS_TICKS:
        return values
    low, high = values[np.isfinite(values)][[0, -1]]
    locator: Locator = MaxNLocator(5)
    # The median of a geometric grid is much closer to its minimum than to its maximum.
    if low >= 0 and np.median(values) < (low + high) / 4:
        low = values[values > 0][0]
        locator = LogLocator(subs=(1, 3) if high <= 1000 * low else (1,))
    ticks = np.asarray(locator.tick_values(low, high))
    return ticks[(ticks >= low - 1e-9 * abs(low)) & (ticks <= high + 1e-9 * abs(high))]
