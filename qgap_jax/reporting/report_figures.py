"""The choice of a report's figures, and of the agents to draw when a sweep has too many."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from qgap_jax.analysis.agent_variants import get_algorithms
from qgap_jax.analysis.options import ReportOptions
from qgap_jax.analysis.units import IndependentUnits
from qgap_jax.reporting import formatting, sweep_plots, sweep_styles
from qgap_jax.reporting.curve_bands import CurveBands
from qgap_jax.reporting.curve_plots import draw_curves
from qgap_jax.reporting.series import Series, list_series
from qgap_jax.results import selection

# The number of curves in one figure. With more algorithms, each has one, up to `_MAX_ALGORITHMS`.
MAX_CURVES = 10
_MAX_ALGORITHMS = 40
_MAX_SWEEP_CURVES = 200  # on a colour scale
_MAX_SWEEP_LINES = 20  # in one figure of `plot_setting`
# The `normalise` argument of each regret figure, by file stem.
_REGRET_FIGURES = {"regret": None, "regret-over-log": "log", "regret-over-sqrt": "sqrt"}


class DrawFunction(Protocol):
    """A function that draws one figure on `ax`, and returns `ax`."""

    def __call__(self, *, ax: Axes) -> Axes: ...


def list_figures(
    result: xr.Dataset, final_regret: np.ndarray, options: ReportOptions
) -> Iterator[tuple[str, DrawFunction]]:
    """List the figures of one MDP's report.

    Args:
        result: a validated result.
        final_regret: (agent,), the statistic by which the best agents are selected.
        options: the options of the report.

    Yields:
        Each figure's name, and the function that draws it.
    """
    agent_count = len(final_regret)
    subset = result
    if not can_draw_all(list_series(result)):
        subset = result.isel(agent=_find_best_agents(result["algorithm"].values, final_regret))
    title = ""
    if subset.sizes["agent"] < agent_count:
        title = describe_subset(subset.sizes["agent"], agent_count)

    def prepare_curves(curves: CurveBands) -> DrawFunction:
        draw = partial(draw_curves, curves, log_axes=options.log_axes)
        return partial(_draw_with_title, draw, title)

    regret_curves = CurveBands(subset, "regret", options.band)
    for name, normalise in _REGRET_FIGURES.items():
        yield name, prepare_curves(regret_curves.normalise(normalise))

    band = options.band.removeprefix("cautious-")  # the cautious mean is defined only for regret
    for variable in selection.list_curve_names(result):
        if variable != "regret" and subset[variable].notnull().any():
            yield f"curve-{variable}", prepare_curves(CurveBands(subset, variable, band))
    yield from _list_sweep_figures(result.isel(episode=[-1]), final_regret)


def can_draw_all(series: Sequence[Series]) -> bool:
    """Return whether `series` are few, or form a sweep whose styles distinguish all of them."""
    if len(series) > _MAX_SWEEP_CURVES:
        return False
    encoding = sweep_styles.encode_series(series)
    return not encoding.unencoded_names and len(series) - len(encoding.swept_labels) <= MAX_CURVES


def describe_subset(subset_count: int, agent_count: int) -> str:
    """Write the caption of a figure that shows only the best agents."""
    return f"{subset_count} of {agent_count:,} agents: the best of each algorithm first"


def select_panel_agents(
    results: dict[str, xr.Dataset], options: ReportOptions
) -> dict[str, xr.Dataset]:
    """Select the same few agents in all results, by their mean rank over the MDPs.

    Args:
        results: validated results, by MDP title.
        options: the variable, statistic and direction by which agents are ranked on each MDP.

    Returns:
        The results with only the selected agents. A result with none of them is omitted.
    """
    rank_tables = []
    for result in results.values():
        final_values = selection.get_final_values(result, options.variable)
        sample = IndependentUnits(result, final_values, options.tested_statistic)
        columns = {
            "agent": final_values["agent"].values,
            "algorithm": get_algorithms(final_values),
            "rank": pd.Series(sample.compute_estimate()).rank(
                ascending=not options.higher_is_better
            ),
        }
        rank_tables.append(pd.DataFrame(columns))
    ranks = pd.concat(rank_tables)
    agents = ranks.groupby("agent", sort=False).agg({"algorithm": "first", "rank": "mean"})
    best_indices = _find_best_agents(agents["algorithm"].to_numpy(), agents["rank"].to_numpy())
    if len(best_indices) == len(agents):
        return results

    subsets = {}
    for title, result in results.items():
        is_selected = result.indexes["agent"].isin(agents.index[best_indices])
        if is_selected.any():
            subsets[title] = result.isel(agent=is_selected)
    return subsets


def _find_best_agents(algorithms: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the agents to draw: each algorithm's best, then its second, and so on.

    Lower `scores` are better.
    """
    ranks_within_algorithm = pd.Series(scores).groupby(algorithms).rank(method="first").values
    curve_count = np.clip(len(set(algorithms)), MAX_CURVES, _MAX_ALGORITHMS)
    return np.sort(np.argsort(ranks_within_algorithm, kind="stable")[:curve_count])


def _list_sweep_figures(
    result: xr.Dataset, final_regret: np.ndarray
) -> Iterator[tuple[str, DrawFunction]]:
    """Yield a heatmap for each algorithm with a grid, and a plot for each swept hyperparameter."""
    algorithms = result["algorithm"].values
    swept_names = {}
    best_indices = {}
    for algorithm in dict.fromkeys(algorithms):
        indices = np.flatnonzero(algorithms == algorithm)
        agents = result["agent"].isel(agent=indices)
        swept_names[algorithm] = selection.list_swept_hyperparameters(agents)
        best_indices[algorithm] = indices[np.argsort(final_regret[indices])[0]]

    for algorithm, names in swept_names.items():
        if len(names) > 1:
            yield f"heatmap-{algorithm}", _prepare_heatmap(result, names, best_indices[algorithm])
    for name in sorted({name for names in swept_names.values() for name in names}):
        yield f"setting-{name}", _prepare_sweep_plot(result, name, swept_names, best_indices)


def _prepare_heatmap(result: xr.Dataset, swept_names: list[str], best_index: int) -> DrawFunction:
    """Prepare a heatmap of two hyperparameters, with the others as in agent `best_index`."""
    x_name, y_name, *fixed_names = swept_names
    title_parts = [formatting.get_display_name(result["algorithm"].values[best_index])]
    for name in fixed_names:
        title_parts.append(f"{name}={formatting.format_number(result[name].values[best_index])}")
    subset = result.isel(agent=_match_agent(result, best_index, fixed_names))
    draw = partial(sweep_plots.plot_heatmap, subset, x_name, y_name)
    return partial(_draw_with_title, draw, ", ".join(title_parts))


def _prepare_sweep_plot(
    result: xr.Dataset,
    hyperparameter: str,
    swept_names: Mapping[str, list[str]],
    best_indices: Mapping[str, int],
) -> DrawFunction:
    """Prepare `plot_setting`. With too many lines, keep only the best of each algorithm."""
    title = ""
    line_count = len(
        {item.label for item in sweep_plots.list_line_series(result["agent"], hyperparameter)}
    )
    if line_count > _MAX_SWEEP_LINES:
        masks = []
        for algorithm, names in swept_names.items():
            fixed_names = [name for name in names if name != hyperparameter]
            masks.append(_match_agent(result, best_indices[algorithm], fixed_names))
        result = result.isel(agent=np.any(masks, axis=0))
        title = "With each algorithm's other settings at their best"
    draw = partial(sweep_plots.plot_setting, result, hyperparameter)
    return partial(_draw_with_title, draw, title)


def _match_agent(result: xr.Dataset, index: int, hyperparameters: Sequence[str]) -> np.ndarray:
    """Return a mask of the agents with the algorithm and the `hyperparameters` of agent `index`."""
    algorithms = result["algorithm"].values
    is_match = algorithms == algorithms[index]
    for name in hyperparameters:
        values = result[name].values.astype(str)  # so that NaN equals NaN
        is_match &= values == values[index]
    return is_match


def _draw_with_title(draw: DrawFunction, title: str, ax: Axes) -> Axes:
    draw(ax=ax)
    ax.set_title(formatting.escape_for_matplotlib(title))
    return ax
