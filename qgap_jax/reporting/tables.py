"""Tables in Markdown, LaTeX, plain text and CSV. User-supplied labels are escaped in each style."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from qgap_jax.reporting import formatting
from qgap_jax.utils import validation

TABLE_STYLES = ("markdown", "latex", "text", "csv")
_MIN_COLUMN_WIDTH = 3  # the length of Markdown's shortest delimiter, "--:"
_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@")
# In a table that also has the columns `censored` and `episodes`, infinity means "> episodes".
_CENSORED_COLUMNS = frozenset(
    {"median", "median_low", "median_high", "p10", "p90", "estimate", "low", "high"}
    | {"sample_complexity"}
)


def format_table(table: pd.DataFrame, style: str = "markdown") -> str:
    """Format a DataFrame as a table.

    Args:
        table: any table, such as one from `summary`. Its index is included, unless it is an
            unnamed integer index.
        style: "markdown", "latex" (for booktabs), plain "text", or "csv". CSV keeps all digits.
            The others round to three significant digits, but keep all integer digits. They show
            an undetermined sample complexity as "> K", which in CSV is "inf".

    Returns:
        The table, with a final newline.

    Raises:
        ValueError: `style` is unknown.
    """
    validation.validate_choice("style", style, TABLE_STYLES)
    if table.index.names != [None] or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index()
    is_numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]
    if style == "csv":
        return _format_csv(table, is_numeric)

    if {"censored", "episodes"} <= set(table.columns):
        table = _replace_censored_values(table)
    rows = [[_format_column_name(name, style) for name in table.columns]]
    for row in table.itertuples(index=False):
        rows.append([_format_cell(value, style) for value in row])
    return "\n".join(format_rows(rows, right_aligned=is_numeric, style=style)) + "\n"


def escape_cell(label: str, style: str) -> str:
    """Collapse the whitespace of a label, and escape all but its formulas.

    Args:
        label: the content of a cell.
        style: "markdown", "latex" or "text".

    Returns:
        The escaped label, on one line.
    """
    escape_functions: dict[str, Callable[[str], str]] = {
        "markdown": _escape_markdown,
        "latex": formatting.escape_latex,
        "text": str,
    }
    return formatting.escape_label(" ".join(label.split()), escape_functions[style])


def format_rows(rows: list[list[str]], right_aligned: list[bool], style: str) -> list[str]:
    """Align cells in columns, and add the markup of a table.

    Args:
        rows: the escaped cells, starting with the header row.
        right_aligned: for each column, whether it is aligned right instead of left.
        style: "markdown", "latex" or "text".

    Returns:
        The lines of the table, without newlines.
    """
    columns = []
    for cells, is_right_aligned in zip(zip(*rows, strict=True), right_aligned, strict=True):
        width = max(_MIN_COLUMN_WIDTH, *map(len, cells))
        pad = str.rjust if is_right_aligned else str.ljust
        columns.append([pad(cell, width) for cell in cells])
    header, *body = ([column[index] for column in columns] for index in range(len(rows)))

    if style == "text":
        return ["  ".join(row).rstrip() for row in [header, *body]]
    if style == "markdown":
        delimiters = [
            "-" * (len(cell) - 1) + (":" if is_right_aligned else "-")
            for cell, is_right_aligned in zip(header, right_aligned, strict=True)
        ]
        return [f"| {' | '.join(row)} |" for row in [header, delimiters, *body]]
    alignments = "".join("r" if is_right_aligned else "l" for is_right_aligned in right_aligned)
    header_line, *body_lines = (" & ".join(row) + r" \\" for row in [header, *body])
    return [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header_line,
        r"\midrule",
        *body_lines,
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _replace_censored_values(table: pd.DataFrame) -> pd.DataFrame:
    """Replace each infinite sample complexity by the string "> K"."""
    table = table.copy()
    for name in _CENSORED_COLUMNS.intersection(table.columns):
        table[name] = [
            formatting.format_censored(value, int(episodes)) if value == np.inf else value
            for value, episodes in zip(table[name], table["episodes"], strict=True)
        ]
    return table


def _format_csv(table: pd.DataFrame, is_numeric: list[bool]) -> str:
    escaped_table = table.rename(columns=_escape_spreadsheet_formula)
    for index, is_numeric_column in enumerate(is_numeric):
        if not is_numeric_column:
            escaped_table.isetitem(index, table.iloc[:, index].map(_escape_spreadsheet_formula))
    return escaped_table.to_csv(index=False, lineterminator="\n")


def _format_column_name(name: object, style: str) -> str:
    text = str(name)
    if not text.startswith(formatting.MATH_PREFIX):
        text = text.replace("_", " ")
    return escape_cell(text, style)


def _format_cell(value: Any, style: str) -> str:
    if isinstance(value, str):
        return escape_cell(value, style)
    if pd.isna(value):
        return ""
    if not validation.is_number(value):
        return str(value)
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return formatting.format_number(float(value))


def _escape_spreadsheet_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_SPREADSHEET_FORMULA_PREFIXES):
        return "'" + value
    return value


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)
