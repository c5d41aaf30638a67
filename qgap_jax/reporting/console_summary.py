"""The one table that `qgap run` and `qgap report` print. Their files have the complete tables."""

import math
from collections.abc import Mapping

import pandas as pd
import xarray as xr

from qgap_jax.analysis.options import SAMPLE_COMPLEXITY, STATISTICS, ReportOptions, is_higher_better
from qgap_jax.analysis.ranking import rank
from qgap_jax.analysis.statistics import summary
from qgap_jax.reporting.ranking_table import results_table
from qgap_jax.reporting.report import describe_missing_limits
from qgap_jax.reporting.tables import format_table
from qgap_jax.results import selection

_MAX_ROWS = 20
_MAX_MDP_COLUMNS = 4


def format_console_summary(results: list[xr.Dataset], options: ReportOptions) -> str:
    """Format a table that fits on one screen.

    Args:
        results: the result of each MDP.
        options: the options of the report.

    Returns:
        For the regret on one MDP, the table of `summary`. For a few MDPs and agents,
        `results_table`. Otherwise, the best agent on each MDP.
    """
    results_by_title = selection.key_by_mdp_title(results)
    if len(results) == 1 and options.variable == "regret" and not options.higher_is_better:
        ((title, result),) = results_by_title.items()
        return f"{title}\n{_format_agent_summary(result, options)}"

    labels = {label for result in results_by_title.values() for label in result["agent"].values}
    column_count = len(results)
    if options.variable == SAMPLE_COMPLEXITY and options.epsilon:
        column_count *= len(options.epsilon)
    if column_count > _MAX_MDP_COLUMNS or len(labels) > _MAX_ROWS:
        return _format_best_agents(results_by_title, options)
    return results_table(results_by_title, "text", **options.ranking_arguments)


def _format_agent_summary(result: xr.Dataset, options: ReportOptions) -> str:
    """Format the summary of the regret. In a large sweep, keep only the best agents."""
    statistic = options.tested_statistic
    table = summary(result, statistic=statistic)
    note = describe_missing_limits(table)
    if len(table) > _MAX_ROWS:
        note += (
            f"These are the {_MAX_ROWS} of {len(table):,} agents with the lowest {statistic} "
            "regret; summary.csv has all.\n"
        )
        table = table.sort_values(statistic, kind="stable").head(_MAX_ROWS)
    return format_table(table, "text") + note


def _format_best_agents(results: Mapping[str, xr.Dataset], options: ReportOptions) -> str:
    """Format a row for each MDP, with its best agent."""
    is_higher = is_higher_better(options.variable, options.higher_is_better)
    ranks = rank(results, **options.ranking_arguments)
    keys = ["mdp", "epsilon"] if "epsilon" in ranks else ["mdp"]
    columns = [*keys, "agent", "estimate", "low", "high"]
    sorted_ranks = ranks.sort_values("estimate", ascending=not is_higher, kind="stable")
    best_rows: pd.DataFrame = sorted_ranks.drop_duplicates(keys).sort_index()
    if "censored" in ranks:
        columns += ["censored", "episodes"]
        is_undetermined = best_rows["estimate"] == math.inf  # then no agent is known to be the best
        best_rows.loc[is_undetermined, ["agent", "low", "high", "censored"]] = None
    table = best_rows[columns].head(_MAX_ROWS)

    extreme = "highest" if is_higher else "lowest"
    quantity = f"{STATISTICS[options.statistic]} {options.variable.replace('_', ' ')}"
    scope = f"the first {table['mdp'].nunique()} of {len(results):,} MDPs"
    if len(best_rows) <= _MAX_ROWS:
        scope = "each MDP"
    heading = f"The agent with the {extreme} {quantity} on {scope}; results-table.csv has all."
    return f"{heading}\n{format_table(table, 'text')}"
