"""The line style of each algorithm, which is the same in every figure.

Styles differ in dashes or markers as well as in colour, so they are distinguishable in greyscale.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex, to_rgb

Style = dict[str, Any]  # keyword arguments of `Line2D`

# By algorithm: (colour, line style, marker).
_BUILT_IN_STYLES = {
    "ucb-hoeffding": ("#000000", "-", "o"),
    "ulcb-hoeffding": ("#0072b2", "--", "s"),
    "refined-amb": ("#e69f00", "-.", "^"),
    "amb": ("#c8402f", ":", "D"),
    "epsilon-greedy": ("#7f7f7f", "-", "x"),
    "ucb-bernstein": ("#009e73", "-", "v"),
    "ucb-momentum": ("#cc79a7", "--", "<"),
    "ucbvi": ("#56b4e9", "-", ">"),
    "strong-euler": ("#7b3294", "-", "p"),
    "psrl": ("#8c6d1f", "--", "h"),
    "ucb2": ("#9aa5ad", ":", "+"),
    "ucb-advantage": ("#1b5e20", "--", "P"),
    "q-early-settled": ("#8bc34a", "-.", "X"),
    "mvp": ("#1a237e", "-.", "d"),
    "randql": ("#ff6f3c", "-", "*"),
    "staged-randql": ("#7f1d1d", "-.", "1"),
    "rlsvi": ("#00b8c4", ":", "2"),
    "fedq-hoeffding": ("#b8007a", "-", "H"),
    "fedq-bernstein": ("#006d77", "-.", "8"),
    "lsvi-ucb": ("#6a5aff", "--", "3"),
}
_USER_COLOURS = ("#e6007e", "#3d5afe", "#00897b", "#b15928", "#a100ff", "#afa000", "#ff1744")
_LINE_STYLES = ("-", "--", "-.", ":")
_USER_LINE_STYLES = _LINE_STYLES[:3]
_MARKERS = "os^Dv<>"
SWEEP_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1.5, 1, 1.5, 1, 1.5)))


def get_algorithm_style(name: str) -> Style:
    """Return the line style of an algorithm.

    Args:
        name: the algorithm's name, such as "ucb-hoeffding".

    Returns:
        Keyword arguments for `Axes.plot`. A user-defined algorithm has filled markers, and a style
        derived from a hash of `name`.
    """
    if name in _BUILT_IN_STYLES:
        return _make_style(*_BUILT_IN_STYLES[name])
    digest = zlib.crc32(name.encode())
    digest, colour_index = divmod(digest, len(_USER_COLOURS))
    digest, line_style_index = divmod(digest, len(_USER_LINE_STYLES))
    colour = _USER_COLOURS[colour_index]
    marker = _MARKERS[digest % len(_MARKERS)]
    style = _make_style(colour, _USER_LINE_STYLES[line_style_index], marker)
    return style | {"markerfacecolor": colour}


def make_sweep_style(index: int = 0, colour: str = "black") -> Style:
    """Return a sweep's line style `index`, which has no marker. `index` < `len(SWEEP_DASHES)`."""
    return _make_style(colour, "-", marker="") | {"linestyle": SWEEP_DASHES[index]}


def make_bound_style(index: int) -> Style:
    """Return the style of bound number `index`: a thin grey line, with `index` dots per dash."""
    dash_pattern = (6, 2) + (1, 2) * index
    return {"color": "0.45", "linewidth": 0.9, "linestyle": (0, dash_pattern)}


def add_marker(style: Style) -> Style:
    """Return `style` with a marker, for a line whose individual points must be visible."""
    return style | {"marker": style["marker"] or _MARKERS[SWEEP_DASHES.index(style["linestyle"])]}


def make_series_styles(algorithms: Sequence[str] | np.ndarray) -> list[Style]:
    """Choose a style for each series of a figure.

    Args:
        algorithms: the algorithm of each series.

    Returns:
        A style for each series. The first series of an algorithm has `get_algorithm_style`. Later
        ones have lighter shades of its colour, and other dashes and markers.
    """
    base_styles = [get_algorithm_style(str(name)) for name in algorithms]
    # The key is the style and not the name, since user-defined algorithms can have equal styles.
    keys = [tuple(style.values()) for style in base_styles]
    series_counts = Counter(keys)
    next_indices = dict.fromkeys(keys, 0)
    styles = []
    for base_style, key in zip(base_styles, keys, strict=True):
        index = next_indices[key]
        next_indices[key] += 1
        if index == 0:
            styles.append(base_style)
        else:
            styles.append(_make_variant(base_style, index, series_counts[key]))
    return styles


def _make_variant(base_style: Style, index: int, series_count: int) -> Style:
    """Derive the style of series `index` > 0 among `series_count` with the same base style."""
    colour = np.array(to_rgb(base_style["color"]))
    fraction = index / (series_count - 1)
    max_lightening = 0.6 if series_count > 2 else 0.4
    line_style_index = _LINE_STYLES.index(base_style["linestyle"]) + index
    other_markers = _MARKERS.replace(base_style["marker"], "")
    return base_style | {
        "color": to_hex(colour + (1 - colour) * fraction * max_lightening),
        "linestyle": _LINE_STYLES[line_style_index % len(_LINE_STYLES)],
        "marker": other_markers[(index - 1) % len(other_markers)],
    }


def _make_style(colour: str, line_style: str, marker: str) -> Style:
    return {
        "color": colour,
        "linestyle": line_style,
        "marker": marker,
        "markersize": 4,
        "markerfacecolor": "white",
        "linewidth": 1.4,
    }
