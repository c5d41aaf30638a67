"""The table of agents by MDPs for a paper, with marks for the best agents and a footnote."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qgap_jax.analysis import heavy_tails, sign_tests
from qgap_jax.analysis.options import STATISTICS, Epsilons, is_higher_better
from qgap_jax.analysis.ranking import compute_tail_probability, rank
from qgap_jax.reporting import formatting, tables
from qgap_jax.results import selection
from qgap_jax.utils import validation


class _Emphasis(NamedTuple):
    """The markup of a marked estimate."""

    template: str
    name: str  # in the footnote


# By table style, and then by the `mark` of `rank`.
_EMPHASES = {
    "latex": {
        "best": _Emphasis(r"\textbf{%s}", "Bold"),
        "tied": _Emphasis(r"\underline{\smash{%s}}", "Underlined"),
    },
    "markdown": {"best": _Emphasis("**%s**", "Bold"), "tied": _Emphasis("*%s*", "Italics")},
    "text": {"best": _Emphasis("*%s", "*"), "tied": _Emphasis("~%s", "~")},
}
_DAGGER = "†"  # marks a heavy tail
_DOUBLE_DAGGER = "‡"  # marks an untested tie, in a table that also has tested ties

# In characters.
_FOOTNOTE_WIDTH = 100
_STACKED_HEADER_WIDTH = 16
_STACKED_COLUMN_WIDTH = 14
_COLUMN_WIDTH = 20
_MIN_TABLE_WIDTH = 50


def results_table(
    results: selection.Results,
    style: str = "markdown",
    *,
    statistic: str = "median",
    confidence: float = 0.95,
    variable: str = "regret",
    higher_is_better: bool | None = None,
    names: Mapping[str, str] | None = None,
    epsilon: Epsilons | None = None,
) -> str:
    """Format `rank` as a table for a paper, with a row for each agent and a column for each MDP.

    Args:
        results: one result, a list of results, or a dict of results by MDP title.
        style: "markdown", "latex" (for booktabs), plain "text", or "csv" for the rows of `rank`.
        statistic: as in `intervals`. For "median" and "iqm", the mean follows in parentheses, with
            a dagger for a heavy tail.
        confidence: the level of the intervals and of the marks.
        variable: a recorded curve, a scalar of each lane, or "sample_complexity"; see `rank`.
        higher_is_better: whether the best agent has the highest value; see `rank`.
        names: by agent label, names to display instead of the default ones.
        epsilon: the permitted suboptimality of "sample_complexity". With a sequence, each MDP has
            a column for each value. The percentage of censored runs replaces the mean.

    Returns:
        The table. Except in CSV, a footnote defines its numbers and marks.

    Raises:
        ValueError: an argument is invalid.
    """
    validation.validate_choice("style", style, tables.TABLE_STYLES)
    is_higher = is_higher_better(variable, higher_is_better)
    ranks = rank(
        results,
        statistic=statistic,
        confidence=confidence,
        variable=variable,
        higher_is_better=is_higher,
        epsilon=epsilon,
    )
    if style == "csv":
        return tables.format_table(ranks, "csv")

    if "epsilon" in ranks and ranks["epsilon"].nunique() > 1:
        titles = ranks["epsilon"].map("epsilon={:g}".format)
        if ranks["mdp"].nunique() > 1:
            titles = ranks["mdp"] + ", " + titles
        ranks["mdp"] = titles
    display_names = formatting.resolve_display_names(ranks["agent"].unique(), names)
    mdp_count = ranks["mdp"].nunique()
    # With more MDPs, a LaTeX table fits the page only if each interval is below its estimate.
    max_unstacked_count = 1 if "statistic" in ranks else 2
    is_stacked = style == "latex" and mdp_count > max_unstacked_count
    rows = _make_rows(ranks, display_names, style, is_stacked)
    lines = tables.format_rows(rows, right_aligned=[False] + [True] * mdp_count, style=style)

    footnote = _make_footnote(ranks, style, statistic, confidence, variable, is_higher)
    if style == "latex":
        name_width = max(map(len, display_names.values()))
        column_width = _STACKED_COLUMN_WIDTH if is_stacked else _COLUMN_WIDTH
        table_width = max(_MIN_TABLE_WIDTH, name_width + mdp_count * column_width)
        # The footnote is inside the tabular environment, which the last line closes.
        lines[-1:-1] = _format_latex_footnote(footnote, mdp_count + 1, table_width)
    else:
        lines.append("")
        lines += textwrap.wrap(tables.escape_cell(footnote, style), _FOOTNOTE_WIDTH)
    return "\n".join(lines) + "\n"


def _make_rows(
    ranks: pd.DataFrame, display_names: Mapping[str, str], style: str, is_stacked: bool
) -> list[list[str]]:
    """Make the escaped cells of the header row and of each agent's row."""
    episodes_by_title = dict(zip(ranks["mdp"], ranks["episodes"], strict=True))
    episodes_differ = ranks["episodes"].nunique() > 1
    header = ["Agent"]
    for title, episodes in episodes_by_title.items():
        suffix = f", K={episodes:,}" if episodes_differ else ""
        # A generated title may already end with K.
        header.append(_format_header(title.removesuffix(suffix) + suffix, style, is_stacked))

    is_tested_tie, is_untested_tie = _find_ties(ranks)
    ranks = ranks.assign(has_double_dagger=is_untested_tie & is_tested_tie.any())
    cells = {
        (entry["agent"], entry["mdp"]): _format_cell(entry, style, is_stacked)
        for entry in ranks.to_dict("records")
    }
    rows = [header]
    for label, name in display_names.items():
        agent_cells = [cells.get((label, title), "") for title in episodes_by_title]
        rows.append([tables.escape_cell(name, style), *agent_cells])
    return rows


def _find_ties(ranks: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return masks of the rows that are marked "tied" with a test, and without one."""
    is_tied = ranks["mark"] == "tied"
    is_tested = ranks["tested"] if "tested" in ranks else is_tied
    return is_tied & is_tested, is_tied & ~is_tested


def _format_cell(entry: Mapping[str, float | str], style: str, is_stacked: bool) -> str:
    """Format one row of `rank` as "estimate [low, high] (mean)"."""
    if pd.isna(entry["estimate"]):
        return ""
    estimate, low, high = (
        _format_value(entry, name, style) for name in ("estimate", "low", "high")
    )
    if entry["mark"]:
        estimate = _EMPHASES[style][str(entry["mark"])].template % estimate
    if entry["has_double_dagger"]:
        estimate += tables.escape_cell(_DOUBLE_DAGGER, style)

    interval = "" if pd.isna(entry["low"]) or low == high else f"[{low}, {high}]"

    mean = ""
    if "mean_estimate" in entry:
        dagger = tables.escape_cell(_DAGGER, style) if entry["heavy_tail"] else ""
        mean = f"({formatting.format_number(entry['mean_estimate'])}{dagger})"
    elif entry.get("censored"):
        mean = tables.escape_cell(f"({100 * float(entry['censored']):.3g}%)", style)

    if style == "latex":
        interval = _shrink_font(interval)
        mean = _shrink_font(mean)
    if is_stacked and interval:
        return _stack_lines([f"{estimate} {mean}".rstrip(), interval], alignment="t")
    return " ".join(part for part in (estimate, interval, mean) if part)


def _format_value(entry: Mapping[str, Any], name: str, style: str) -> str:
    """Format the column `name` of a row of `rank`."""
    if "censored" not in entry:
        return formatting.format_number(entry[name])
    return tables.escape_cell(formatting.format_censored(entry[name], entry["episodes"]), style)


def _format_header(title: str, style: str, is_stacked: bool) -> str:
    """Escape an MDP's title, and wrap it if the table is stacked."""
    if not is_stacked or title.startswith(formatting.MATH_PREFIX):
        return tables.escape_cell(title, style)
    lines = textwrap.wrap(title, _STACKED_HEADER_WIDTH, break_long_words=False)
    lines = [tables.escape_cell(line, style) for line in lines]
    return _stack_lines(lines, alignment="b") if len(lines) > 1 else "".join(lines)


def _shrink_font(latex: str) -> str:
    return rf"{{\scriptsize {latex}}}" if latex else ""


def _stack_lines(lines: list[str], alignment: str) -> str:
    """Make a multi-line LaTeX cell, aligned at its top ("t") or bottom ("b") line."""
    body = r"\\[-2pt]".join(lines)
    return rf"\begin{{tabular}}[{alignment}]{{@{{}}r@{{}}}}{body}\end{{tabular}}"


def _format_latex_footnote(footnote: str, column_count: int, table_width: int) -> list[str]:
    """Wrap a footnote into rows that span a table of `table_width` characters."""
    rows = []
    for line in textwrap.wrap(footnote, int(1.1 * table_width)):  # its font is smaller
        text = tables.escape_cell(line, "latex")
        rows.append(rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {text}}} \\")
    return rows


def _make_footnote(
    ranks: pd.DataFrame,
    style: str,
    statistic: str,
    confidence: float,
    variable: str,
    higher_is_better: bool,
) -> str:
    """Write the unescaped footnote, which defines only the marks that occur in the table."""
    sentences = [_describe_estimates(ranks, statistic, confidence, variable)]
    if "mean_estimate" in ranks:
        sentences.append("In parentheses: the mean.")
    if "censored" in ranks and (ranks["censored"] > 0).any():
        sentences.append("In parentheses: the censored runs, which are above epsilon at the end.")
    sentences += _describe_marks(ranks, style, statistic, higher_is_better)
    if "heavy_tail" in ranks and ranks["heavy_tail"].any():
        outliers = "runs or instances" if ranks["instances"].max() > 1 else "runs"
        sentences.append(
            f"{_DAGGER}: heavy tail; {outliers} above {heavy_tails.OUTLIER_FACTOR} times the "
            f"median make up at least {heavy_tails.MIN_OUTLIER_FRACTION:.0%} of the total."
        )
    if "censored" in ranks:
        if np.isinf(ranks.groupby("mdp")["estimate"].min()).any():
            sentences.append("A column in which no median is determined is not ranked.")
    elif np.isinf(ranks.get("mean_estimate", ranks["estimate"])).any():
        sentences.append("An agent with an infinite value is not ranked.")
    if statistic == "median":
        sentences += _describe_required_units(ranks, confidence)
    return " ".join(sentences)


def _describe_estimates(
    ranks: pd.DataFrame, statistic: str, confidence: float, variable: str
) -> str:
    """Write a sentence such as "Median regret after 1,000 episodes, over 10 seeds."."""
    episodes = f"{ranks['episodes'].iloc[0]:,}" if ranks["episodes"].nunique() == 1 else "K"
    subject = formatting.format_heading(f"{STATISTICS[statistic]} {variable}")
    if "epsilon" not in ranks:
        subject += " after"
    elif ranks["epsilon"].nunique() > 1:
        subject += " in runs of"
    else:
        subject += f" for epsilon={ranks['epsilon'].iloc[0]:g}, in runs of"
    run_counts = selection.format_counts(ranks["instances"].values, ranks["seeds"].values)
    sentence = f"{subject} {episodes} episodes, over {run_counts}"
    if (ranks["low"] < ranks["high"]).any():
        qualifier = "cautious " if statistic == "cautious-mean" else ""
        sentence += f", with its {qualifier}{100 * confidence:g}% interval"
    return f"{sentence}."


def _describe_marks(
    ranks: pd.DataFrame, style: str, statistic: str, higher_is_better: bool
) -> list[str]:
    """Write a sentence for each of the best agents, tested ties and untested ties that occur."""
    best_name = _EMPHASES[style]["best"].name
    tied_name = _EMPHASES[style]["tied"].name
    extreme, worse_side = ("highest", "below") if higher_is_better else ("lowest", "above")
    sentences = []
    if (ranks["mark"] == "best").any():
        sentences.append(f"{best_name}: the {extreme}.")
    is_tested_tie, is_untested_tie = _find_ties(ranks)
    if is_tested_tie.any():
        test = "sign test" if statistic == "median" else "paired test"
        sentences.append(
            f"{tied_name}: not significantly {worse_side} the {extreme} ({test}, corrected)."
        )
    if is_untested_tie.any():
        symbol = _DOUBLE_DAGGER if is_tested_tie.any() else tied_name
        sentences.append(f"{symbol}: too few runs for a test against the {extreme}.")
    return sentences


def _describe_required_units(ranks: pd.DataFrame, confidence: float) -> list[str]:
    """State how many units the median's intervals and tests need, where there are too few."""
    sentences = []
    interval_count = sign_tests.count_required_units((1 - confidence) / 2)
    for _, rows in ranks[ranks["seeds"] > 0].groupby("mdp", sort=False):
        unit_name = "instances" if rows["instances"].max() > 1 else "seeds"
        unit_counts = rows[unit_name]
        if unit_counts.min() < interval_count:
            sentences.append(f"An interval needs {interval_count} {unit_name}.")
        _, is_untested_tie = _find_ties(rows)
        if is_untested_tie.any():
            tail_probability = compute_tail_probability(confidence, len(rows))
            paired_count = sign_tests.count_required_units(tail_probability)
            requirement = f"{paired_count} {unit_name}"
            if unit_counts[is_untested_tie].max() >= paired_count:
                unpaired_count = sign_tests.count_required_units(tail_probability / 2)
                requirement += f" that both agents share, or {unpaired_count} each if unpaired"
            sentences.append(f"A test among {len(rows)} agents needs {requirement}.")
    return list(dict.fromkeys(sentences))
