"""The summary of the verdicts on the paper's claims, across the scales of its experiment."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from qgap_jax.analysis.paper_claims import FRACTION_COLUMNS
from qgap_jax.reporting import formatting

_SHORT_VERDICTS = {"holds": "holds", "does not hold": "not", "unclear": "unclear"}
_COMPARISON_PHRASES = {"is lower": "is below", "is about equal": "is near"}


def summarise_verdicts(claims_by_scale: Mapping[int, pd.DataFrame]) -> pd.Series:
    """Summarise each claim's verdicts at all scales in one line.

    Args:
        claims_by_scale: the table of `evaluate_claims` for each scale.

    Returns:
        Strings such as "holds at 1, 2; unclear at 3", indexed by the statement of the claim. With
        several instances, they give the percentages on which the claim holds and does not hold.
    """
    claims = pd.concat(claims_by_scale, names=["scale"]).droplevel(1).query("claim != ''")
    statements = [_format_claim(*row) for row in claims[["agent", "measure", "claim"]].values]
    format_line = _format_fractions if FRACTION_COLUMNS["holds"] in claims else _format_verdicts
    claim_groups = claims.groupby(np.array(statements), sort=False)
    return pd.Series({statement: format_line(rows) for statement, rows in claim_groups})


def _format_claim(agent: str, metric_name: str, claim: str) -> str:
    """Format a claim as a statement, such as "Refined AMB is below AMB"."""
    agent_name = formatting.get_display_name(agent)
    if claim not in _COMPARISON_PHRASES:
        return f"{agent_name} {claim}"
    baseline = metric_name.removeprefix("regret over ").removesuffix("'s")
    return f"{agent_name} {_COMPARISON_PHRASES[claim]} {formatting.get_display_name(baseline)}"


def _format_verdicts(rows: pd.DataFrame) -> str:
    """List the scales with each verdict. `rows` are those of one claim, indexed by scale."""
    if rows["verdict"].nunique() == 1:
        return rows["verdict"].iloc[0]
    parts = []
    for verdict, short_verdict in _SHORT_VERDICTS.items():
        scales = rows.index[rows["verdict"] == verdict]
        if len(scales) > 0:
            parts.append(f"{short_verdict} at {', '.join(map(str, scales))}")
    return "; ".join(parts)


def _format_fractions(rows: pd.DataFrame) -> str:
    """List the percentages of instances on which one claim holds (and does not) at each scale."""
    confirmed_fractions = _get_fractions(rows, "holds")
    refuted_fractions = _get_fractions(rows, "does not hold")
    parts = []
    for scale, confirmed, refuted in zip(
        rows.index, confirmed_fractions, refuted_fractions, strict=True
    ):
        suffix = f" at {scale}" if len(rows) > 1 else ""
        parts.append(f"{confirmed:.0%} ({refuted:.0%}){suffix}")
    return ", ".join(parts)


def _get_fractions(rows: pd.DataFrame, verdict: str) -> pd.Series:
    """Return the fraction of instances with `verdict`, also for scales with a single instance."""
    return rows[FRACTION_COLUMNS[verdict]].fillna((rows["verdict"] == verdict).astype(float))
