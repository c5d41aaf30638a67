"""The marks of sample complexities that are known only to exceed the final episode K."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from qgap_jax.reporting import formatting, styles

AXIS_LABEL = "Sample complexity (episodes)"
_TOP_MARGIN = 0.15  # as a fraction of the data's range; it contains the triangles
# In inches above the line at K. Each series has its own offset, so that triangles stay visible.
_MIN_OFFSET = 0.06
_OFFSET_RANGE = 0.24


def clip_band(band: np.ndarray, final_episode: int) -> np.ndarray:
    """Clip the edges of `band` (3, point) at K, and remove the undetermined points of its line."""
    clipped_band = np.minimum(band, final_episode)
    clipped_band[1, np.isinf(band[1])] = np.nan
    return clipped_band


def mark_censored(
    ax: Axes,
    x: np.ndarray,
    band: np.ndarray,
    final_episode: int,
    style: styles.Style,
    position: float,
) -> None:
    """Draw a triangle above K for each undetermined point of a line.

    Args:
        ax: the axes to draw on.
        x: (point,).
        band: (3, point), before `clip_band`.
        final_episode: K.
        style: the line's style.
        position: the line's index as a fraction of the number of lines.
    """
    censored_x = x[np.isinf(band[1])]
    if len(censored_x) == 0:
        return
    y = np.full(len(censored_x), final_episode)
    (markers,) = ax.plot(censored_x, y, "^", color=style["color"], markersize=5, clip_on=False)
    offset = _MIN_OFFSET + position * _OFFSET_RANGE
    markers.set_transform(ax.transData + ScaledTranslation(0, offset, ax.figure.dpi_scale_trans))


def draw_limit(ax: Axes, bands: np.ndarray, final_episode: int) -> list[str]:
    """Draw a line at K if `bands` (3, ...) are undetermined anywhere, and return legend notes."""
    if not np.isinf(bands).any():
        return []
    if not (bands[1] < final_episode).any():  # K may be the only y value, which gives no range
        ax.update_datalim([(1, final_episode / 10), (1, final_episode)], updatex=False)
    ax.axhline(final_episode, color="0.45", linewidth=0.8, linestyle=":")
    ax.set_ymargin(_TOP_MARGIN)
    notes = [f"dotted line: K = {final_episode:,}"]
    if np.isinf(bands[1]).any():
        notes.append(f"triangles: median {formatting.format_censored(np.inf, final_episode)}")
    return notes
