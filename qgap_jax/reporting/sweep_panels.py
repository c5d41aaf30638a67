"""The division of a sweep into panels, one for each value of a hyperparameter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import xarray as xr

from qgap_jax.reporting import formatting, sweep_styles
from qgap_jax.reporting.series import (
    Series,
    Value,
    format_assignments,
    format_label,
    list_series,
    list_values,
    list_varying_names,
    merge_series,
)
from qgap_jax.utils import validation

_MAX_PANELS = 12  # in a figure that is divided automatically
_MAX_UNDIVIDED_CURVES = 12
_MAX_CURVES_IN_SINGLE_PANEL = 7  # lower, because one MDP leaves space for more panels
_ALGORITHM = "algorithm"


class Panel(NamedTuple):
    """The agents of one panel.

    Attributes:
        title: the unescaped title.
        mdp_title: the title of the result from which the agents were selected.
        result: the agents. Their labels omit the hyperparameter that the title states.
    """

    title: str
    mdp_title: str
    result: xr.Dataset


def choose_panel_name(
    series: Sequence[Series], mdp_count: int, colour_by: str | None
) -> str | None:
    """Choose the hyperparameter, or "algorithm", by which a crowded sweep is divided into panels.

    Args:
        series: the series of all results.
        mdp_count: the number of results.
        colour_by: the hyperparameter that sets the colour, or None for the default.

    Returns:
        The name with the most values that fit, other than that of the colour; or None if the series
        are few, are no sweep, or have no such name.
    """
    colour_name = colour_by or sweep_styles.choose_colour_name(series)
    swept_series = [item for item in series if colour_name in item.hyperparameters]
    if len(swept_series) <= (
        _MAX_UNDIVIDED_CURVES if mdp_count > 1 else _MAX_CURVES_IN_SINGLE_PANEL
    ):
        return None
    value_counts = {_ALGORITHM: len({item.base_label for item in swept_series})}
    for name in list_varying_names(swept_series):
        value_counts[name] = len(list_values(swept_series, name))
    max_count = min(_MAX_PANELS // mdp_count, len(swept_series) // 2)
    names = [name for name, count in value_counts.items() if 1 < count <= max_count]
    names = [name for name in names if name != colour_name]
    return max(names, key=value_counts.__getitem__, default=None)


def make_panels(results: Mapping[str, xr.Dataset], panel_by: str | None) -> list[Panel]:
    """Divide each result into panels.

    Args:
        results: validated results, by MDP title.
        panel_by: a swept hyperparameter, "algorithm", or None for one panel for each result. Agents
            outside the sweep are in all panels of their result.

    Returns:
        The panels, ordered by result.

    Raises:
        ValueError: `panel_by` is not swept.
    """
    if panel_by is None:
        return [Panel(title, title, result) for title, result in results.items()]
    series_by_title = {title: list_series(result) for title, result in results.items()}
    all_series = [item for series in series_by_title.values() for item in series]
    choices = [*list_varying_names(all_series), _ALGORITHM]
    validation.validate_choice("panel_by", panel_by, choices)

    panels = []
    for mdp_title, series in series_by_title.items():
        subtitles = _make_subtitles(series, panel_by)
        distinct_subtitles = _sort_subtitles(series, subtitles, panel_by)
        for subtitle in distinct_subtitles:
            indices = [index for index, text in enumerate(subtitles) if text in (subtitle, None)]
            labels = [_remove_hyperparameter(series[index], panel_by).label for index in indices]
            result = results[mdp_title].isel(agent=indices).assign_coords(agent=labels)
            title_parts = (
                [subtitle] if len(results) == 1 < len(distinct_subtitles) else [mdp_title, subtitle]
            )
            panels.append(Panel(formatting.join_labels(title_parts, ", "), mdp_title, result))
    return panels


def remove_name(series: Sequence[Series], panel_by: str | None) -> list[Series]:
    """List the distinct series that remain once the panels' titles state `panel_by`."""
    return merge_series([[_remove_hyperparameter(item, panel_by) for item in series]])


def _make_subtitles(series: Sequence[Series], panel_by: str) -> list[str | None]:
    """Return the subtitle of each series's panel, or None for a series that is in all panels."""
    if panel_by != _ALGORITHM:
        return [_format_subtitle(panel_by, item.hyperparameters.get(panel_by)) for item in series]
    has_sweep = any(item.hyperparameters for item in series)
    return [
        formatting.get_display_name(item.base_label)
        if item.hyperparameters or not has_sweep
        else None
        for item in series
    ]


def _format_subtitle(name: str, value: Value | None) -> str | None:
    return None if value is None else format_assignments({name: value})


def _sort_subtitles(
    series: Sequence[Series], subtitles: Sequence[str | None], panel_by: str
) -> list[str | None]:
    """List the distinct subtitles in the order of their values. Without any, the list is [None]."""
    if panel_by != _ALGORITHM:
        values = list_values(series, panel_by)
        subtitles = [_format_subtitle(panel_by, value) for value in values]
    return [*dict.fromkeys(filter(None, subtitles))] or [None]


def _remove_hyperparameter(series: Series, name: str | None) -> Series:
    if name not in series.hyperparameters:
        return series
    hyperparameters = {key: value for key, value in series.hyperparameters.items() if key != name}
    label = format_label(series.base_label, hyperparameters)
    return series._replace(label=label, hyperparameters=hyperparameters)
