"""Import of CSV transition lists, as written by programs, by spreadsheets or by hand."""

import csv
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qgap_jax.mdp.availability import MISSING_MARKER
from qgap_jax.mdp.io.csv_table import CSVTable, parse_table
from qgap_jax.mdp.io.messages import format_argument
from qgap_jax.mdp.io.transition_list import (
    Labels,
    TransitionList,
    build_mdp,
    has_excess_probability,
)
from qgap_jax.mdp.io.typo_detection import check_spelling
from qgap_jax.mdp.labels import StateValues, to_state_values
from qgap_jax.mdp.model import MDP

_NUMERIC_COLUMNS = ("probability", "reward")
_TRUE_CELLS = ("true", "yes", "1", "1.0")
_FALSE_CELLS = ("false", "no", "0", "0.0")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,000 is one or a thousand
_INTEGER = re.compile(r"([+-]?\d{1,18})([.,]0{1,2})?")
_MAX_PROBABILITY = 1 + 1e-9  # allows for rounding


def read_csv(
    path: Path,
    *,
    ignore_columns: str | Sequence[str] = (),
    confirmed_names: str | Sequence[str | int] = (),
    **options: Any,
) -> MDP:
    """Read a transition list from a CSV file.

    Args:
        path: a UTF-8 file whose cells are separated by commas, semicolons, tabs or vertical bars.
        ignore_columns: the headers of columns to skip.
        confirmed_names: states or actions to exempt from typo detection.
        **options: the other arguments of `load_mdp`.

    Returns:
        The MDP, whose states and actions are sorted by name.

    Raises:
        ValueError: if the file is malformed or ambiguous, or does not define a valid MDP.
    """
    if isinstance(ignore_columns, str):
        ignore_columns = [ignore_columns]
    if isinstance(confirmed_names, str):
        confirmed_names = [confirmed_names]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("the file is not encoded in UTF-8: save it as CSV in UTF-8") from None
    try:
        table = parse_table(unicodedata.normalize("NFC", text), ignore_columns)
    except csv.Error as error:
        raise ValueError(f"the file is not valid CSV: {error}") from None

    transitions = _parse_transitions(table)
    _check_unknown_columns(table.unknown_headers, transitions, ignore_columns)
    check_spelling(transitions, confirmed_names)
    if "initial" in options:
        options["initial"] = _resolve_initial_state(options["initial"], transitions)
    for key in ("initial", "terminal_rewards"):
        _check_state_order(key, options.get(key), transitions)
    return build_mdp(transitions, **options)


def _parse_transitions(table: CSVTable) -> TransitionList:
    """Parse the cells. This overwrites the next states of the terminating rows in `table`."""
    _validate_decimal_marks(table)
    probabilities = _parse_numbers(table, "probability")
    rewards = _parse_numbers(table, "reward")
    terminated = _parse_terminated(table)
    for i in np.flatnonzero(terminated):  # its next state is ignored, and must not define a state
        table.cells["next_state"][i] = table.cells["state"][i]
    state_names, (states, next_states) = _encode_labels(table, "state", "next_state")
    action_names, (actions,) = _encode_labels(table, "action")
    step_names, steps = _parse_steps(table)
    instance_names = None
    instances = np.zeros(len(steps), int)
    if "instance" in table.cells:
        instance_names, (instances,) = _encode_labels(table, "instance")
    return TransitionList(
        instances=instances,
        steps=steps,
        states=states,
        actions=actions,
        next_states=next_states,
        probabilities=probabilities,
        rewards=rewards,
        terminated=terminated,
        state_names=state_names,
        action_names=action_names,
        instance_names=instance_names,
        step_names=step_names,
        line_numbers=np.array(table.line_numbers),
    )


def _validate_decimal_marks(table: CSVTable) -> None:
    """Check that all probabilities and rewards use the same, unambiguous decimal mark."""
    decimal_mark = _infer_decimal_mark(table)
    invalid_marks = [mark for mark in ".," if mark != decimal_mark]
    for column, mark in itertools.product(_NUMERIC_COLUMNS, invalid_marks):
        if mark in "".join(table.cells[column]):
            cell = next(cell for cell in table.cells[column] if mark in cell)
            raise table.make_cell_error(
                column, cell, "is ambiguous: use one decimal mark, and no thousands separator"
            )


def _infer_decimal_mark(table: CSVTable) -> str | None:
    """Infer the mark from the first unambiguous cell, or else from the separator."""
    for column in _NUMERIC_COLUMNS:
        for cell in table.cells[column]:
            has_mark = "." in cell or "," in cell
            if has_mark and (column == "probability" or not _AMBIGUOUS_NUMBER.fullmatch(cell)):
                return "." if cell.rfind(".") > cell.rfind(",") else ","
    return "." if table.separator == "," else None


def _parse_numbers(table: CSVTable, column: str) -> np.ndarray:
    cells = table.cells[column]
    try:
        values = np.fromiter(map(float, cells), float, len(cells))
    except ValueError:
        values = np.fromiter(map(functools.cache(_parse_number), cells), float, len(cells))
    is_invalid = ~np.isfinite(values) & (values != MISSING_MARKER)
    if is_invalid.any():
        raise table.make_cell_error(column, cells[is_invalid.argmax()], "is not a number")
    is_invalid = (values < 0) | (values > _MAX_PROBABILITY)
    if column == "probability" and is_invalid.any():
        raise table.make_cell_error(column, cells[is_invalid.argmax()], "is not between 0 and 1")
    return values


def _parse_number(cell: str) -> float:
    """Parse a decimal number, a fraction or a percentage. Return NaN for anything else."""
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if text.endswith("%"):
        text = text.removesuffix("%") + "/100"
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return math.nan


def _parse_terminated(table: CSVTable) -> np.ndarray:
    if "terminated" not in table.cells:
        return np.zeros(len(table.line_numbers), bool)
    cells = table.cells["terminated"]
    for cell in dict.fromkeys(cells):
        if cell.lower() not in _TRUE_CELLS + _FALSE_CELLS:
            raise table.make_cell_error("terminated", cell, "is neither true nor false")
    return np.array([cell.lower() in _TRUE_CELLS for cell in cells])


def _parse_steps(table: CSVTable) -> tuple[Labels | None, np.ndarray]:
    """Return the steps' names, or None if there is no step column, and each row's step index."""
    if "step" not in table.cells:
        return None, np.zeros(len(table.line_numbers), int)
    names, (steps,) = _encode_labels(table, "step")
    if names not in (list(range(len(names))), list(range(1, len(names) + 1))):
        raise ValueError(f"steps must be consecutive integers from 0 or 1, not {names[:10]}")
    return names, steps


def _encode_labels(table: CSVTable, *columns: str) -> tuple[Labels, list[np.ndarray]]:
    """Return the sorted labels that occur in some columns, and each column as indices into them.

    The labels are integers if all cells are, and otherwise strings.
    """
    cells = dict.fromkeys(itertools.chain(*(table.cells[column] for column in columns)))
    label_of_cell: dict[str, Any] = {
        cell: int(match[1]) for cell in cells if (match := _INTEGER.fullmatch(cell))
    }
    if len(label_of_cell) < len(cells):
        label_of_cell = {cell: cell for cell in cells}
    labels = sorted(set(label_of_cell.values()))
    index_of_label = {label: i for i, label in enumerate(labels)}
    index_of_cell = {cell: index_of_label[label] for cell, label in label_of_cell.items()}
    indices = [np.fromiter(map(index_of_cell.get, table.cells[column]), int) for column in columns]
    return labels, indices


def _check_unknown_columns(
    headers: Sequence[str], transitions: TransitionList, ignore_columns: Sequence[str]
) -> None:
    """Reject unknown columns, and suggest skipping them only if the rows are valid without them."""
    if not headers:
        return
    subject = f"the column {headers[0]!r}" if headers[0] else "a column without a name"
    if has_excess_probability(transitions):
        if len(headers) > 1:
            subject = f"one of the columns {', '.join(map(repr, headers))}"
        raise ValueError(
            f"{subject} is not recognised, and without it some probabilities sum to more than 1. "
            "Rename it to instance if it distinguishes several MDPs, or to step if it is the step"
        )
    raise ValueError(
        f"{subject} is not recognised, and may be part of the MDP. If it is, rename it to "
        "instance, step or terminated. Otherwise pass "
        f"{format_argument('ignore_columns', [*ignore_columns, *headers])}"
    )


def _list_states_in_file_order(transitions: TransitionList) -> np.ndarray:
    """Return the states' indices in the order of their first rows, with terminal states last."""
    occurrences = np.append(transitions.states, transitions.next_states)
    return np.argsort(np.unique(occurrences, return_index=True)[1])


def _resolve_initial_state(initial: StateValues, transitions: TransitionList) -> StateValues:
    """Convert a single state to a mapping. An integer is an index only if no state has a number."""
    if isinstance(initial, Mapping) or np.ndim(initial) > 0:
        return initial
    names = transitions.state_names
    state = str(initial)
    is_index = isinstance(names[0], str) and state not in names and state.isdecimal()
    if not is_index or int(state) >= len(names):
        return {state: 1}
    sorted_name = names[int(state)]
    file_name = names[_list_states_in_file_order(transitions)[int(state)]]
    if sorted_name != file_name:
        raise ValueError(
            f"the initial state {state} is ambiguous, because the file's states are not sorted by "
            f"name: pass {format_argument('initial', file_name)} or "
            f"{format_argument('initial', sorted_name)}"
        )
    return {sorted_name: 1}


def _check_state_order(key: str, values: StateValues | None, transitions: TransitionList) -> None:
    """Reject a list of values that could follow either the sorted names or the file."""
    names = transitions.state_names
    if values is None or isinstance(values, Mapping) or not isinstance(names[0], str):
        return
    array = to_state_values(key, values, np.array(names))
    file_order = _list_states_in_file_order(transitions)
    if (array != array[..., file_order]).any():
        raise ValueError(
            f"{key} is a list, whose order is ambiguous because the states have names. Pass it by "
            f"name, such as {format_argument(key, {names[file_order[0]]: 1})}"
        )
