"""The styles and the legend of a figure's series, which may form a hyperparameter sweep.

In a sweep, one hyperparameter sets the colour and the others set the line style. The legend then
lists each value once, instead of each combination. All other series have the fixed styles of
`styles`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from qgap_jax.reporting import formatting, styles
from qgap_jax.reporting.series import (
    Series,
    Value,
    are_numbers,
    format_assignments,
    list_values,
    list_varying_names,
)
from qgap_jax.utils import validation

_MAX_LINE_STYLES = len(styles.SWEEP_DASHES)  # with more combinations, all lines are solid
_MAX_LEGEND_COLOURS = 7  # more values need a colour bar
_MIN_VALUES_FOR_SEVERAL_ALGORITHMS = 3  # with fewer, the figure is a comparison of algorithms
_COLOUR_MAP_RANGE = (0.0, 0.85)  # of viridis, whose last colours are too light for a line
_CATEGORY_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_NEUTRAL_COLOUR = "0.5"  # of a legend entry that shows only a line style


class LegendEntry(NamedTuple):
    """An unescaped text in a legend, and the style of the line next to it."""

    text: str
    style: styles.Style


class ColourScale(NamedTuple):
    """A hyperparameter's distinct values, and the colour of each."""

    name: str
    values: Sequence[Value]
    colours: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a figure shows its series.

    Attributes:
        line_styles: the style of each series, by label.
        sections: the legend's entries, grouped by what they explain. No section is empty.
        colour_bar: the scale of a sweep that has too many values for the legend.
        heading: the unescaped name of the only sweep, if no entry states it; otherwise "".
        swept_labels: the labels of the series that are coloured by a hyperparameter.
        unencoded_names: what varies among lines of one style, if there are too many combinations.
    """

    line_styles: Mapping[str, styles.Style]
    sections: Sequence[Sequence[LegendEntry]]
    colour_bar: ColourScale | None = None
    heading: str = ""
    swept_labels: frozenset[str] = frozenset()
    unencoded_names: Sequence[str] = ()

    @property
    def entry_count(self) -> int:
        """The number of entries in the legend."""
        return sum(map(len, self.sections))

    def map_styles(self, function: Callable[[styles.Style], styles.Style]) -> Self:
        """Return a copy in which `function` has replaced the style of each series and entry."""
        return dataclasses.replace(
            self,
            line_styles={label: function(style) for label, style in self.line_styles.items()},
            sections=[
                [LegendEntry(text, function(style)) for text, style in section]
                for section in self.sections
            ],
        )


class _Variant(NamedTuple):
    """What remains of a series without the hyperparameter that sets its colour."""

    algorithm: str
    base_label: str
    hyperparameters: tuple[tuple[str, Value], ...]


def choose_colour_name(series: Sequence[Series]) -> str | None:
    """Choose the hyperparameter that sets the colour, or None for a comparison of algorithms.

    It has the most values, and is numeric if possible. At least half the series are in its sweep.
    """
    candidates = []
    for name in list_varying_names(series):
        swept_series = _select_swept_series(series, name)
        values = list_values(swept_series, name)
        if len({item.base_label for item in swept_series}) > 1:
            is_sweep = are_numbers(values) and len(values) >= _MIN_VALUES_FOR_SEVERAL_ALGORITHMS
        elif are_numbers(values):
            is_sweep = True
        else:  # the colours of categories resemble those of other algorithms
            is_sweep = len(swept_series) == len(series) and len(values) <= len(_CATEGORY_COLOURS)
        if is_sweep and 2 * len(swept_series) >= len(series):
            candidates.append(((are_numbers(values), len(values)), name))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def encode_series(
    series: Sequence[Series],
    colour_by: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Encoding:
    """Choose the styles and the legend of a figure.

    Args:
        series: the series that the figure draws.
        colour_by: the hyperparameter that sets the colour. By default, `choose_colour_name`.
        names: names to display, by label or by the base label of a sweep. If a series of a sweep
            has its own name, the legend lists every series.

    Returns:
        The encoding.

    Raises:
        ValueError: no series has the hyperparameter `colour_by`.
    """
    names = names or {}
    colour_name = colour_by or choose_colour_name(series)
    if colour_name is None:
        swept_series = []
    elif colour_by is None:
        swept_series = _select_swept_series(series, colour_name)
    else:
        choices = dict.fromkeys(name for item in series for name in item.hyperparameters)
        validation.validate_choice("colour_by", colour_by, choices)
        swept_series = [item for item in series if colour_by in item.hyperparameters]

    swept_labels = frozenset(item.label for item in swept_series)
    other_series = [item for item in series if item.label not in swept_labels]
    fixed_styles = styles.make_series_styles([item.algorithm for item in other_series])
    other_styles = dict(zip((item.label for item in other_series), fixed_styles, strict=True))
    other_sections = [_list_entries(other_series, other_styles, names)] if other_series else []
    if colour_name is None:
        return Encoding(other_styles, other_sections)

    sweep = _Sweep(swept_series, colour_name, names, is_alone=not other_series).encode()
    all_styles = {**sweep.line_styles, **other_styles}
    if any(item.label in names and item.label != item.base_label for item in swept_series):
        entries = _list_entries(series, all_styles, names)
        return dataclasses.replace(
            sweep, line_styles=all_styles, sections=[entries], colour_bar=None, heading=""
        )
    return dataclasses.replace(
        sweep, line_styles=all_styles, sections=[*sweep.sections, *other_sections]
    )


def _select_swept_series(series: Sequence[Series], name: str) -> list[Series]:
    """Select the series whose base label occurs with several values of `name`."""
    series = [item for item in series if name in item.hyperparameters]
    values = defaultdict[str, set[Value]](set)
    for item in series:
        values[item.base_label].add(item.hyperparameters[name])
    return [item for item in series if len(values[item.base_label]) > 1]


def _get_name(
    base_label: str, hyperparameters: Mapping[str, Value], names: Mapping[str, str]
) -> str:
    """Return the name to display for a base label with hyperparameters."""
    name = names.get(base_label, formatting.get_display_name(base_label))
    return f"{name} ({format_assignments(hyperparameters)})" if hyperparameters else name


def _list_entries(
    series: Sequence[Series], line_styles: Mapping[str, styles.Style], names: Mapping[str, str]
) -> list[LegendEntry]:
    """Make a legend entry for each series."""
    entries = []
    for item in series:
        text = formatting.get_display_name(item.label)
        if item.base_label in names:
            text = _get_name(item.base_label, item.hyperparameters, names)
        entries.append(LegendEntry(names.get(item.label, text), line_styles[item.label]))
    return entries


class _Sweep:
    """Series that all have the hyperparameter that sets the colour.

    Args:
        series: the series.
        colour_name: the hyperparameter.
        names: as in `encode_series`.
        is_alone: whether the figure has no other series.
    """

    def __init__(
        self, series: Sequence[Series], colour_name: str, names: Mapping[str, str], is_alone: bool
    ) -> None:
        self._series = series
        self._names = names
        self._scale = _make_colour_scale(colour_name, list_values(series, colour_name))
        values = self._scale.values
        self._has_colour_bar = len(values) > _MAX_LEGEND_COLOURS and are_numbers(values)
        self._variants = list(dict.fromkeys(_get_variant(item, colour_name) for item in series))
        self._variant_styles = _make_variant_styles(self._variants)
        self._varying_names = [name for name in list_varying_names(series) if name != colour_name]
        self._shared_values = {
            name: value
            for name, value in self._variants[0].hyperparameters
            if name not in self._varying_names
        }
        self._has_one_algorithm = len({item.base_label for item in series}) == 1
        # The algorithm's name is in the heading if possible, and otherwise in the entries.
        self._has_heading = self._has_one_algorithm and is_alone

    def encode(self) -> Encoding:
        """Return the styles and the legend."""
        colour_name = self._scale.name
        colours = dict(zip(self._scale.values, self._scale.colours, strict=True))
        line_styles = {}
        for item in self._series:
            style = self._variant_styles[_get_variant(item, colour_name)]
            line_styles[item.label] = style | {"color": colours[item.hyperparameters[colour_name]]}
        unencoded_names = []
        if len(self._variants) > _MAX_LINE_STYLES:
            unencoded_names = [] if self._has_one_algorithm else ["algorithm"]
            unencoded_names += self._varying_names
        sections = [self._list_colour_entries(), self._list_style_entries()]
        return Encoding(
            line_styles=line_styles,
            sections=[entries for entries in sections if entries],
            colour_bar=self._scale if self._has_colour_bar else None,
            heading=self._format_name({}) if self._has_heading else "",
            swept_labels=frozenset(line_styles),
            unencoded_names=unencoded_names,
        )

    def _format_name(self, values: Mapping[str, Value]) -> str:
        """Format the only algorithm's name, with `values` and the values that all series share."""
        return _get_name(self._series[0].base_label, {**values, **self._shared_values}, self._names)

    def _list_colour_entries(self) -> list[LegendEntry]:
        if self._has_colour_bar:
            return []
        has_names = len(self._variants) == 1 and not self._has_heading
        entries = []
        for value, colour in zip(self._scale.values, self._scale.colours, strict=True):
            values = {self._scale.name: value}
            text = self._format_name(values) if has_names else format_assignments(values)
            entries.append(LegendEntry(text, styles.make_sweep_style(colour=colour)))
        return entries

    def _list_style_entries(self) -> list[LegendEntry]:
        if 1 < len(self._variants) <= _MAX_LINE_STYLES:
            return [
                LegendEntry(self._format_variant(variant), style | {"color": _NEUTRAL_COLOUR})
                for variant, style in self._variant_styles.items()
            ]
        is_named_by_colours = len(self._variants) == 1 and not self._has_colour_bar
        if self._has_heading or is_named_by_colours or not self._has_one_algorithm:
            return []
        middle_colour = self._scale.colours[len(self._scale.colours) // 2]
        return [LegendEntry(self._format_name({}), styles.make_sweep_style(colour=middle_colour))]

    def _format_variant(self, variant: _Variant) -> str:
        values = dict(variant.hyperparameters)
        own_values = {name: values[name] for name in self._varying_names if name in values}
        if self._has_heading and own_values:
            return format_assignments(own_values)
        return _get_name(variant.base_label, values, self._names)


def _get_variant(series: Series, colour_name: str) -> _Variant:
    items = tuple(item for item in series.hyperparameters.items() if item[0] != colour_name)
    return _Variant(series.algorithm, series.base_label, items)


def _make_colour_scale(name: str, values: Sequence[Value]) -> ColourScale:
    """Space the colours evenly by rank, so that they suit linear and geometric grids alike."""
    if not are_numbers(values) and len(values) <= len(_CATEGORY_COLOURS):
        return ColourScale(name, values, _CATEGORY_COLOURS[: len(values)])
    start, end = _COLOUR_MAP_RANGE
    if len(values) == 2:
        end = 0.65  # a green, which is more visible than the yellow at the end
    colours = matplotlib.colormaps["viridis"](np.linspace(start, end, len(values)))
    return ColourScale(name, values, [to_hex(colour) for colour in colours])


def _make_variant_styles(variants: Sequence[_Variant]) -> dict[_Variant, styles.Style]:
    """Choose dashes for one algorithm's variants. Several algorithms keep their own styles."""
    if len(variants) > _MAX_LINE_STYLES:
        line_styles = [styles.make_sweep_style()] * len(variants)
    elif len({variant.base_label for variant in variants}) > 1:
        line_styles = styles.make_series_styles([variant.algorithm for variant in variants])
    else:
        line_styles = [styles.make_sweep_style(index) for index in range(len(variants))]
    return dict(zip(variants, line_styles, strict=True))
