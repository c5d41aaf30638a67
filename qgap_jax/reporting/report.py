"""The figures and tables of a report, rendered as file contents. The CLI writes them to disk."""

import dataclasses
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qgap_jax.analysis import sign_tests
from qgap_jax.analysis.comparisons import compare_pairs
from qgap_jax.analysis.options import POLICY_VALUE, SAMPLE_COMPLEXITY, SUBOPTIMALITY, ReportOptions
from qgap_jax.analysis.scaling import DEFAULT_BOUNDS
from qgap_jax.analysis.scaling_design import SHAPE_COLUMNS
from qgap_jax.analysis.scaling_fit import ScalingData
from qgap_jax.analysis.statistics import compare, summary
from qgap_jax.analysis.units import IndependentUnits
from qgap_jax.reporting import episode_axis, report_figures, sweep_panels
from qgap_jax.reporting.complexity_plots import plot_sample_complexity
from qgap_jax.reporting.figure_utils import PaperFigure
from qgap_jax.reporting.panel_figure import PanelOptions, draw_panels
from qgap_jax.reporting.ranking_table import results_table
from qgap_jax.reporting.scaling_plots import draw_scaling
from qgap_jax.reporting.series import list_series, merge_series
from qgap_jax.reporting.tables import format_table
from qgap_jax.results import selection

Files = dict[str, bytes]  # contents by file name

_CONFIDENCE = 0.95  # of all intervals
_MAX_PANELS = 12  # with more MDPs, there is no panel figure, and the results table is only CSV
_FIGURE_SIZE = (7, 4.2)  # in inches
_TABLE_STYLES_BY_SUFFIX = {".csv": "csv", ".md": "markdown", ".tex": "latex"}
_MDP_KINDS_WITH_CHOSEN_GAPS = {"chosen gaps", "over-exploration"}
# The curve in the panel figure, for each variable that is not a curve itself.
_PANEL_CURVES = {SAMPLE_COMPLEXITY: SUBOPTIMALITY, POLICY_VALUE: "regret"}


def make_report(result: xr.Dataset, options: ReportOptions) -> Files:
    """Make the report of one MDP.

    The CLI reserves file names before a run, so add a new one to `MDP_REPORT_PATTERNS` too.

    Args:
        result: the result of a run.
        options: the options of the report.

    Returns:
        The files.
    """
    result = selection.validate_result(result)
    statistic = options.tested_statistic
    summary_table = summary(result, statistic=statistic)
    files = make_table_file(selection.tidy(result), "lanes")
    files |= _make_table_files(summary_table, "summary", describe_missing_limits(summary_table))
    if len(summary_table) > 1:
        files |= _make_comparison_files(result, summary_table, statistic)
    if options.epsilon is not None:
        files |= _make_sample_complexity_files(result, options.epsilon)
    result = episode_axis.select_episode_axis(result, options.per_client)
    for name, draw in report_figures.list_figures(result, summary_table[statistic].values, options):
        files |= _render_figure_files(draw, name)
    return files


def make_overview(results: dict[str, xr.Dataset], options: ReportOptions) -> Files:
    """Make the files that cover all MDPs: the results table, panel figure, summary and exponents.

    The CLI reserves file names before a run, so add a new one to `OVERVIEW_PATTERNS` too.

    Args:
        results: the result of each MDP, by the MDP's name in the experiment.
        options: the options of the report.

    Returns:
        The files.

    Raises:
        ValueError: an exponent that `options.scaling` requests cannot be fitted.
    """
    statistic = options.tested_statistic
    results_by_title = selection.key_by_mdp_title(results.values())
    mdp_count = len(results_by_title)
    files = _make_results_table_files(results_by_title, options)
    panel_results = _select_panel_agents(results_by_title, options)
    if mdp_count <= _MAX_PANELS:
        files |= _make_panel_files(results_by_title, panel_results, options)
    if mdp_count == 1 and not options.scaling:
        return files

    scaling_variable = options.variable if options.supports_scaling else "regret"
    data = ScalingData(results, scaling_variable, DEFAULT_BOUNDS, statistic)
    mdp_properties = data.points.groupby("mdp")[[*SHAPE_COLUMNS, "min_gap"]].median()
    mdp_properties = mdp_properties.astype(dict.fromkeys(SHAPE_COLUMNS, int))
    if mdp_count > 1:
        summaries = {name: summary(result, statistic=statistic) for name, result in results.items()}
        summary_table = pd.concat(summaries, names=["mdp"]).droplevel(1)
        files |= make_table_file(summary_table.join(mdp_properties).reset_index(), "summary")

    if not options.supports_scaling:
        return files
    if options.scaling is None:
        quantities = _list_default_quantities(results_by_title.values(), mdp_properties)
        data_by_quantity = _select_valid_fits(data, quantities)
    else:
        data_by_quantity = dict.fromkeys(options.scaling, data)
    if data_by_quantity:
        files |= make_table_file(data.make_table(), "scaling")
        files |= _make_exponent_files(data_by_quantity, panel_results.values())
    return files


def make_tuning_files(tuning_tables: dict[str, pd.DataFrame]) -> Files:
    """Concatenate the tables of `tune`, and render them in every style.

    Args:
        tuning_tables: the table of each MDP, by the MDP's name.

    Returns:
        The files, or none if `tuning_tables` is empty.
    """
    if not tuning_tables:
        return {}
    return _make_table_files(pd.concat(tuning_tables, names=["mdp"]).droplevel(1), "tuned")


def make_table_file(table: pd.DataFrame, stem: str, suffix: str = ".csv") -> Files:
    """Render a table as one file.

    Args:
        table: any table that `format_table` accepts.
        stem: the file name without its suffix.
        suffix: ".csv", ".md" or ".tex", which selects the style.

    Returns:
        The file, in UTF-8.
    """
    return {stem + suffix: format_table(table, _TABLE_STYLES_BY_SUFFIX[suffix]).encode()}


def make_figure_files(figure: Figure, stem: str, dpi: int = 150) -> Files:
    """Render a figure as PNG and PDF.

    Args:
        figure: the figure, whose layout is frozen afterwards. A `PaperFigure` embeds the TrueType
            fonts that publishers require.
        stem: the file name without its suffix.
        dpi: the resolution of the PNG.

    Returns:
        The two files.
    """
    files = {}
    for file_format in ("png", "pdf"):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=dpi)
        files[f"{stem}.{file_format}"] = buffer.getvalue()
        figure.set_layout_engine("none")  # the second file reuses the layout of the first
    return files


def describe_missing_limits(summary_table: pd.DataFrame) -> str:
    """Explain why a summary has missing confidence limits.

    Args:
        summary_table: a table of `summary`, at 95%.

    Returns:
        A line that states how many units are needed, or "" if no median lacks its limits.
    """
    if "median_low" not in summary_table:
        return ""
    if summary_table["median_low"][summary_table["seeds"] > 0].notna().all():
        return ""
    return _describe_required_units("A 95% interval", _get_unit_name(summary_table))


def _get_unit_name(summary_table: pd.DataFrame) -> str:
    return "instances" if summary_table["instances"].max() > 1 else "seeds"


def _describe_required_units(subject: str, unit_name: str, family_size: int = 1) -> str:
    """State how many units `family_size` simultaneous intervals of medians need."""
    required_count = sign_tests.count_required_units((1 - _CONFIDENCE) / 2 / family_size)
    return f"{subject} needs {required_count} {unit_name}.\n"


def _make_comparison_files(
    result: xr.Dataset, summary_table: pd.DataFrame, statistic: str
) -> Files:
    """Compare all pairs of agents, or in a large sweep, each agent with the best."""
    agent_count = len(summary_table)
    family_size = agent_count * (agent_count - 1) // 2
    best_index = summary_table[statistic].sort_values().index[0]
    if agent_count <= report_figures.MAX_CURVES:
        table = compare(result, statistic=statistic)
    else:
        # The baseline is selected from the data, so the correction must cover every pair.
        other_indices = np.delete(np.arange(agent_count), best_index)
        baselines = np.full_like(other_indices, best_index)
        sample = IndependentUnits(result, selection.get_final_values(result), statistic)
        table = compare_pairs(sample, other_indices, baselines, _CONFIDENCE, family_size)

    note = ""
    if statistic == "median" and table["low"].isna().any():
        if (table["pairs"] == 0).any():
            family_size *= 2  # an unpaired row combines two intervals
        subject = f"A 95% interval, corrected for all pairs of {agent_count:,} agents,"
        note = _describe_required_units(subject, _get_unit_name(summary_table), family_size)
    return _make_table_files(table, "comparisons", note)


def _make_sample_complexity_files(result: xr.Dataset, epsilons: Sequence[float]) -> Files:
    """Make the summary and the figure of the sample complexity."""
    table = summary(result, variable=SAMPLE_COMPLEXITY, epsilon=epsilons)
    note = describe_missing_limits(table)
    files = _make_table_files(table, "sample-complexity", note)
    subset = result
    if not report_figures.can_draw_all(list_series(result)):
        options = ReportOptions(variable=SAMPLE_COMPLEXITY, epsilon=epsilons)
        subset = _select_panel_agents({"": result}, options)[""]

    def draw(*, ax: Axes) -> Axes:
        if subset.sizes["agent"] < result.sizes["agent"]:
            ax.set_title(
                report_figures.describe_subset(subset.sizes["agent"], result.sizes["agent"])
            )
        return plot_sample_complexity(subset, epsilons, ax)

    return files | _render_figure_files(draw, "sample-complexity")


def _select_panel_agents(
    results: dict[str, xr.Dataset], options: ReportOptions
) -> dict[str, xr.Dataset]:
    """Apply `select_panel_agents`. If the variable is not a curve, select by the regret."""
    if options.variable in _PANEL_CURVES:
        options = dataclasses.replace(options, variable="regret", higher_is_better=None)
    return report_figures.select_panel_agents(results, options)


def _make_results_table_files(results: dict[str, xr.Dataset], options: ReportOptions) -> Files:
    files = {}
    for suffix, style in _TABLE_STYLES_BY_SUFFIX.items():
        if style == "csv" or len(results) <= _MAX_PANELS:
            text = results_table(results, style, **options.ranking_arguments)
            files[f"results-table{suffix}"] = text.encode()
    return files


def _make_panel_files(
    results: dict[str, xr.Dataset], best_results: dict[str, xr.Dataset], options: ReportOptions
) -> Files:
    """Draw all agents if they remain distinguishable, and otherwise those of `best_results`."""
    series = merge_series(map(list_series, results.values()))
    panel_by = sweep_panels.choose_panel_name(series, len(results), colour_by=None)
    note = ""
    if not report_figures.can_draw_all(sweep_panels.remove_name(series, panel_by)):
        results = best_results
        best_series = merge_series(map(list_series, results.values()))
        panel_by = sweep_panels.choose_panel_name(best_series, len(results), colour_by=None)
        if len(best_series) < len(series):
            note = report_figures.describe_subset(len(best_series), len(series))
    default_width = "page" if len(results) > 1 or panel_by else "column"
    panel_options = PanelOptions(
        variable=_PANEL_CURVES.get(options.variable, options.variable),
        band=options.band,
        log_axes=options.log_axes,
        per_client=options.per_client,
        note=note,
    )
    figure = draw_panels(PaperFigure, results, options.width or default_width, panel_options)
    return make_figure_files(figure, "panels", dpi=300)


def _list_default_quantities(
    results: Iterable[xr.Dataset], mdp_properties: pd.DataFrame
) -> list[str]:
    """List the quantities that vary among MDPs of one kind, excluding a random minimum gap."""
    mdp_kinds = {selection.get_mdp_kind(result) for result in results}
    if len(mdp_kinds) > 1:
        return []
    candidates = list(SHAPE_COLUMNS)
    if mdp_kinds <= _MDP_KINDS_WITH_CHOSEN_GAPS:
        candidates.append("min_gap")
    return [name for name in candidates if mdp_properties[name].nunique() > 1]


def _select_valid_fits(data: ScalingData, quantities: list[str]) -> dict[str, ScalingData]:
    """For each quantity, select the agents that can be fitted, and warn about the others."""
    data_by_quantity = {}
    for quantity in quantities:
        designs = data.find_designs(quantity)
        invalid_designs = [design for design in designs if design.error is not None]
        invalid_labels = {label for design in invalid_designs for label in design.agents}
        valid_labels = [label for label in data.algorithms if label not in invalid_labels]
        if valid_labels:
            data_by_quantity[quantity] = data.select_agents(valid_labels)
        if invalid_designs:
            warnings.warn(
                f"The report omits {len(invalid_labels)} of {len(data.algorithms)} exponents "
                f"in {quantity}. {invalid_designs[0].error}",
                stacklevel=1,
            )
    return data_by_quantity


def _make_exponent_files(
    data_by_quantity: Mapping[str, ScalingData], panel_results: Iterable[xr.Dataset]
) -> Files:
    """Make the table of exponents, and for each quantity a figure of the agents in the panels."""
    fits = [data.fit_exponents(quantity) for quantity, data in data_by_quantity.items()]
    table = pd.concat(fits, ignore_index=True)
    agent_fits = table[table["kind"] == "agent"]
    note = ""
    if "units" in table and agent_fits["low"].isna().any():
        note = _describe_required_units("A 95% interval", "units (seeds, or instances)")
    files = _make_table_files(table, "exponents", note)

    panel_labels = dict.fromkeys(
        label for result in panel_results for label in result["agent"].values
    )
    for quantity, data in data_by_quantity.items():
        has_exponent = (agent_fits["against"] == quantity) & agent_fits["exponent"].notna()
        fitted_labels = set(agent_fits["name"][has_exponent])
        labels = [label for label in panel_labels if label in fitted_labels]
        if labels:
            draw = partial(draw_scaling, data.select_agents(labels), quantity)
            files |= _render_figure_files(draw, f"scaling-{quantity}")
    return files


def _make_table_files(table: pd.DataFrame, stem: str, note: str = "") -> Files:
    """Render a table in every style. `note` is a paragraph in Markdown, and a comment in LaTeX."""
    files: Files = {}
    for suffix in _TABLE_STYLES_BY_SUFFIX:
        files |= make_table_file(table, stem, suffix)
    if note:
        files[f"{stem}.md"] += f"\n{note}".encode()
        files[f"{stem}.tex"] += f"% {note}".encode()
    return files


def _render_figure_files(draw: report_figures.DrawFunction, name: str) -> Files:
    """Draw a figure with one set of axes, and render it under a sanitised `name`."""
    figure = PaperFigure(figsize=_FIGURE_SIZE, layout="constrained")
    draw(ax=figure.subplots())
    return make_figure_files(figure, stem=re.sub(r"[^\w-]", "_", name))
