"""Components common to all figures: fonts, axes, lines with bands, and legends."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qgap_jax.reporting import formatting, styles

MAX_INSIDE_LEGEND_ENTRIES = 6  # a longer legend is drawn outside the axes
MAX_SEPARATE_LINES = 200  # a larger sweep is drawn as one collection
# In inches.
DEFAULT_WIDTH = 6
WIDTH_WITH_OUTSIDE_LEGEND = 8
_DEFAULT_HEIGHT = 4

_LEGEND_ENTRIES_PER_COLUMN = 25
_TRUETYPE_RC_PARAMS: dict[Any, int] = {"pdf.fonttype": 42, "ps.fonttype": 42}


class PaperFigure(Figure):
    """A figure that is saved with TrueType fonts. Publishers reject Matplotlib's Type 3 fonts."""

    def savefig(self, fname: Any, **options: Any) -> None:  # type: ignore[override]
        # PdfPages embeds its fonts when it is closed, so its pages must use the user's rcParams.
        rc_params = None if isinstance(fname, PdfPages) else _TRUETYPE_RC_PARAMS
        with matplotlib.rc_context(rc_params):
            super().savefig(fname, **options)


def create_pyplot_figure(**options: Any) -> Figure:
    """Create a `PaperFigure` with `plt.figure(**options)`, so that notebooks display it."""
    import matplotlib.pyplot as plt

    return plt.figure(FigureClass=PaperFigure, **options)


def get_or_create_axes(ax: Axes | None, width: float = DEFAULT_WIDTH) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure that is `width` inches wide."""
    if ax is not None:
        return ax
    return create_pyplot_figure(figsize=(width, _DEFAULT_HEIGHT), layout="constrained").subplots()


def draw_line_with_band(
    ax: Axes,
    x: np.ndarray,
    band: np.ndarray,
    style: styles.Style,
    markevery: int | tuple[float, float] = 1,
    has_band: bool = True,
) -> Line2D:
    """Draw a line inside a shaded band.

    Args:
        ax: the axes to draw on.
        x: (point,).
        band: (3, point): the lower edge, the line and the upper edge.
        style: the line's style.
        markevery: the spacing of the markers, as in `Line2D.set_markevery`.
        has_band: whether to draw the band, or only the line.

    Returns:
        The line.
    """
    low, centre, high = band
    if has_band:
        ax.fill_between(x, low, high, color=style["color"], alpha=0.17, linewidth=0)
    (line,) = ax.plot(x, centre, markevery=markevery, **style)
    return line


def set_line_label(line: Line2D, label: str) -> None:
    """Label a line with an agent's display name, for a legend that the user creates."""
    line.set_label(formatting.escape_for_matplotlib(formatting.get_display_name(label)))


def add_legend(
    ax: Axes,
    lines: Sequence[Line2D],
    labels: Iterable[str],
    title: str | None = None,
    outside: bool = False,
) -> None:
    """Label lines, and add their legend.

    Args:
        ax: the axes of the legend.
        lines: the lines to list.
        labels: an unescaped label for each line.
        title: the unescaped title of the legend.
        outside: whether to draw the legend to the right of `ax`. A long legend always is.
    """
    texts = [formatting.escape_for_matplotlib(label) for label in labels]
    for line, text in zip(lines, texts, strict=True):
        line.set_label(text)
    if title is not None:
        title = formatting.escape_for_matplotlib(title)
    location: dict[str, Any] = {}
    if outside or len(lines) > MAX_INSIDE_LEGEND_ENTRIES:
        location = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    ax.legend(
        lines,
        texts,
        title=title,
        ncols=1 + len(lines) // _LEGEND_ENTRIES_PER_COLUMN,
        fontsize="small",
        title_fontsize="x-small",
        frameon=False,
        handlelength=3,
        alignment="left",
        **location,
    )


def choose_axis_scale(values: np.ndarray) -> str:
    """Return "log" if the finite `values` are positive and span a decade, and else "linear"."""
    values = values[np.isfinite(values)]
    if len(values) > 0 and values.min() > 0 and values.max() >= 10 * values.min():
        return "log"
    return "linear"
