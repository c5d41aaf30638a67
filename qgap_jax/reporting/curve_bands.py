"""Agents' curves with their percentile or confidence bands, and the captions of those bands."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from qgap_jax.analysis import sign_tests
from qgap_jax.analysis.options import (
    BANDS,
    SAMPLE_COMPLEXITY,
    STATISTICS,
    SUBOPTIMALITY,
    check_cumulative,
)
from qgap_jax.analysis.units import IndependentUnits, compute_percentile_band
from qgap_jax.reporting import episode_axis, figure_utils, formatting, styles
from qgap_jax.reporting.series import Series, list_series
from qgap_jax.reporting.sweep_styles import Encoding
from qgap_jax.results import selection
from qgap_jax.utils import validation

# By value of `normalise`: the divisor as a function of K, and the suffix of the axis label, in
# which %s is the symbol of the x axis.
_NORMALISERS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "log": (lambda k: np.log(k + 1), " / log(%s + 1)"),
    "sqrt": (np.sqrt, r" / $\sqrt{%s}$"),
}
_CONFIDENCE = 0.95
_LOG_AXES_RATIO = 50  # of the highest final value to the lowest
_MAX_SWEEP_BANDS = 12  # in one panel; more bands would merge
_COLLECTION_LINE_WIDTH = 0.5  # in points
_MAX_NAMES_IN_NOTE = 3
_DIVERGENCE_RATIO = 1.5  # of the highest curve to the lowest
_MAX_POINTS_WITH_ALL_MARKERS = 20
_MARKER_SPACING = 0.2  # as a fraction of the diagonal of the axes
_MARKER_OFFSETS = (0.04, 0.08, 0.12, 0.16, 0.2)  # staggered, so that markers do not overlap


class CurveBands:
    """The curve of each agent in one result, with its band.

    Attributes:
        array: the recorded values, (agent, instance, seed, episode).
        series: the description of each agent.
        episodes: the record episodes, (episode,).
        x: (agent, episode): `episodes`, or the episodes per client; see `select_episode_axis`.
        is_cumulative: false for the suboptimality, which decreases and can reach 0.
        band: the kind of band; one of `BANDS`.
        bands: (3, agent, episode): the lower edge, the centre and the upper edge.
        x_label: the escaped label of the x axis.
        y_label: the escaped label of the y axis.
    """

    def __init__(
        self, result: xr.Dataset, variable: str, band: str, colour_by: str | None = None
    ) -> None:
        """Compute the bands. The arguments are those of `plot_regret`."""
        validation.validate_choice("band", band, BANDS)
        if variable == SAMPLE_COMPLEXITY:
            check_cumulative(variable, "A plot against the episodes")
        self.band = band
        self.is_cumulative = variable != SUBOPTIMALITY
        self.array = selection.get_curve(result, variable)
        self.series = list_series(self.array, colour_by)
        self.episodes = self.array["episode"].values
        if episode_axis.is_per_client(result):
            self._client_counts = episode_axis.get_client_counts(self.array)
            self._x_symbol = "K/M"
            self.x_label = "Episodes per client K/M"
        else:
            self._client_counts = np.ones(len(self.series))
            self._x_symbol = "K"
            self.x_label = "Episodes K"
        self.x = self.episodes / self._client_counts[:, None]
        heading = formatting.format_heading(variable)
        self.y_label = formatting.escape_for_matplotlib(heading)

        if band == "percentiles":
            self.bands = compute_percentile_band(self.array.values)
        else:
            interval = IndependentUnits(result, self.array, band).compute_interval(_CONFIDENCE)
            self.bands = np.array([interval.low, interval.estimate, interval.high])

    def normalise(self, name: str | None) -> Self:
        """Return a copy that is divided by log(x + 1) for "log", or by sqrt(x) for "sqrt"."""
        name = name or "none"
        validation.validate_choice("normalise", name, [*_NORMALISERS, "none"])
        curves = copy.copy(self)
        if name != "none":
            check_cumulative(str(self.array.name), f"normalise={name!r}")
            compute_divisor, label_suffix = _NORMALISERS[name]
            curves.bands = self.bands / compute_divisor(self.x)
            curves.y_label = self.y_label + label_suffix % self._x_symbol
        return curves

    @property
    def centres(self) -> np.ndarray:
        """The lines inside the bands, (agent, episode)."""
        return self.bands[1]

    def find_divergence_episode(self) -> float:
        """Return an episode shortly before the curves diverge, 1 to 3 decades before the last.

        All agents have similar curves at first, and on log axes that range would fill a panel. The
        episode is a value of `x`, and is 0 for a curve that is not cumulative.
        """
        if not self.is_cumulative:
            return 0
        highest = np.fmax.reduce(self.centres)
        lowest = np.fmin.reduce(self.centres)
        has_diverged = highest > _DIVERGENCE_RATIO * lowest
        last_similar_episode = 0
        if has_diverged[-1]:
            last_similar_episode = self.episodes[~has_diverged].max(initial=0)
        final_episode = self.episodes[-1]
        episode = np.clip(last_similar_episode / 2, final_episode / 1000, final_episode / 10)
        return episode / self._client_counts.max()

    def list_visible_series(self, log_axes: bool, start_episode: float = 0) -> list[Series]:
        """List the agents that have a point on the axes. The arguments are as in `draw_lines`."""
        centres = np.where(self.x >= start_episode, self.centres, np.nan)
        is_visible = np.isfinite(centres)
        if log_axes and self._choose_y_scale(start_episode) == "log":
            is_visible &= centres > 0
        return [self.series[index] for index in np.flatnonzero(is_visible.any(axis=1))]

    def list_nonpositive_labels(self, log_axes: bool, start_episode: float = 0) -> list[str]:
        """List the agents that have finite values, but none that a logarithmic axis can show."""
        visible_labels = {item.label for item in self.list_visible_series(log_axes, start_episode)}
        finite_series = self.list_visible_series(False, start_episode)
        return [item.label for item in finite_series if item.label not in visible_labels]

    def draw_lines(
        self,
        ax: Axes,
        line_styles: Mapping[str, styles.Style],
        log_axes: bool,
        start_episode: float = 0,
        has_bands: bool = True,
    ) -> None:
        """Draw the visible curves, and set the scales of the axes.

        Args:
            ax: the axes to draw on.
            line_styles: the style of each agent of `list_visible_series`, by label.
            log_axes: whether the axes are logarithmic. The y axis is linear if no curve has a
                positive value, or if a curve that is not cumulative reaches 0.
            start_episode: the first value of `x` to draw.
            has_bands: whether to draw the bands around the curves.
        """
        is_in_range = self.x >= start_episode
        is_drawn = is_in_range.any(axis=0)
        x = self.x[:, is_drawn]
        bands = np.where(is_in_range, self.bands, np.nan)[..., is_drawn]
        visible_labels = {item.label for item in self.list_visible_series(log_axes, start_episode)}
        indices = [index for index, item in enumerate(self.series) if item.label in visible_labels]
        labels = [self.series[index].label for index in indices]
        visible_styles = [line_styles[label] for label in labels]
        is_plain = not has_bands and not any(style["marker"] for style in visible_styles)
        if is_plain and len(indices) > figure_utils.MAX_SEPARATE_LINES and x.shape[1] > 1:
            _draw_line_collection(ax, x[indices], bands[1, indices], visible_styles)
        else:
            _draw_separate_lines(
                ax, x[indices], bands[:, indices], labels, visible_styles, has_bands
            )

        if log_axes:
            ax.set(xscale="log", yscale=self._choose_y_scale(start_episode))
        else:
            y_min = np.fmin.reduce(bands if has_bands else bands[1], axis=None, initial=0)
            x_max = x[indices].max() if indices else x.max()
            ax.set(xlim=(0, x_max), ylim=(y_min, None))
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_formatter(formatting.format_tick)

    def _choose_y_scale(self, start_episode: float) -> str:
        """Choose the scale of the y axis if the x axis is logarithmic."""
        centres = self.centres[self.x >= start_episode]
        if not self.is_cumulative:
            return figure_utils.choose_axis_scale(centres)
        return "log" if (centres > 0).any() else "linear"


def _draw_separate_lines(
    ax: Axes,
    x: np.ndarray,
    bands: np.ndarray,
    labels: Sequence[str],
    line_styles: Sequence[styles.Style],
    has_bands: bool,
) -> None:
    """Draw a labelled `Line2D` for each agent of `x` (agent, episode) and `bands` (3, ...)."""
    for index, (episodes, label, style) in enumerate(zip(x, labels, line_styles, strict=True)):
        markevery: int | tuple[float, float] = 1
        if len(episodes) > _MAX_POINTS_WITH_ALL_MARKERS:
            markevery = (_MARKER_OFFSETS[index % len(_MARKER_OFFSETS)], _MARKER_SPACING)
        line_style = style if len(episodes) > 1 else styles.add_marker(style)
        line = figure_utils.draw_line_with_band(
            ax, episodes, bands[:, index], line_style, markevery, has_bands
        )
        figure_utils.set_line_label(line, label)


def _draw_line_collection(
    ax: Axes, x: np.ndarray, centres: np.ndarray, line_styles: Sequence[styles.Style]
) -> None:
    """Draw the curves `centres` (agent, episode) as one artist, which is faster than many."""
    points = np.stack([x, centres], axis=-1)
    collection = LineCollection(
        list(points),
        colors=[style["color"] for style in line_styles],
        linestyles=[style["linestyle"] for style in line_styles],
        linewidths=_COLLECTION_LINE_WIDTH,
        in_layout=False,
    )
    ax.add_collection(collection, autolim=False)
    ax.update_datalim(points.reshape(-1, 2))
    ax.autoscale_view()


def needs_log_axes(panels: Sequence[CurveBands]) -> bool:
    """Test whether the positive final values of `panels` are too far apart for linear axes.

    A curve that is not cumulative always needs them, because most of its decrease is early.
    """
    if not all(curves.is_cumulative for curves in panels):
        return True
    final_values = np.concatenate([curves.centres[:, -1] for curves in panels])
    if (final_values < 0).any():  # as realised regret can be; log axes would hide those curves
        return False
    final_values = final_values[final_values > 0]
    if len(final_values) == 0:
        return False
    return bool(final_values.max() >= _LOG_AXES_RATIO * final_values.min())


def can_draw_bands(series: Iterable[Series], encoding: Encoding) -> bool:
    """Return whether the `series` of one panel are drawn with bands. A large sweep is not."""
    return sum(item.label in encoding.swept_labels for item in series) <= _MAX_SWEEP_BANDS


def describe_omissions(encoding: Encoding, nonpositive_labels: Sequence[str] = ()) -> list[str]:
    """Write the unescaped notes on what the styles do not distinguish, and on missing curves."""
    notes = []
    if encoding.unencoded_names:
        notes.append(f"lines of one colour differ in {', '.join(encoding.unencoded_names)}")
    if nonpositive_labels:
        subject = f"{len(nonpositive_labels):,} agents"
        if len(nonpositive_labels) <= _MAX_NAMES_IN_NOTE:
            subject = formatting.join_labels(
                map(formatting.get_display_name, nonpositive_labels), ", "
            )
        notes.append(formatting.join_labels(["not positive, so not shown", subject], ": "))
    return notes


def describe_band(
    arrays: Sequence[xr.DataArray], band: str = "percentiles", has_bands: bool = True
) -> str:
    """Write the caption that defines the lines and bands of a figure.

    Args:
        arrays: the values of each panel, (agent, instance, seed, ...).
        band: one of `BANDS`.
        has_bands: whether the bands are drawn, or only the lines.

    Returns:
        An unescaped caption of up to three lines.
    """
    run_counts = selection.format_run_counts(*arrays)
    if run_counts == "1 seed":
        return "1 seed, so no band"
    if not has_bands:
        return f"{STATISTICS.get(band, 'median')} of {run_counts}"
    if band == "percentiles":
        return f"median and 10th to 90th percentile\nof {run_counts}"

    qualifier = "cautious " if band == "cautious-mean" else ""
    caption = f"{STATISTICS[band]} and {qualifier}{_CONFIDENCE:.0%} interval\nof {run_counts}"
    if band == "median":
        required_count = sign_tests.count_required_units((1 - _CONFIDENCE) / 2)
        for array in arrays:
            instance_counts, seed_counts = selection.count_runs(array)
            has_several_instances = array.sizes["instance"] > 1
            unit_counts = instance_counts if has_several_instances else seed_counts
            if (unit_counts < required_count).any():
                unit_name = "instances" if has_several_instances else "seeds"
                return f"{caption}\n(an interval needs {required_count} {unit_name})"
    return caption
