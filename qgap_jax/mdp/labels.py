"""The names of states and actions, and arguments that refer to states by name or by index."""

import numbers
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.validation import to_float_array
from qgap_jax.utils import validation

# A number for each state: an array (S,), or a mapping from names to numbers, 0 by default.
type StateValues = Mapping[Any, float] | ArrayLike


def normalize_labels(name: str, labels: ArrayLike | None, count: int) -> np.ndarray:
    """Validate the labels of the states or the actions.

    Args:
        name: the parameter's name in the error message.
        labels: the labels, or None for 0 to `count` - 1.
        count: the number of states or actions.

    Returns:
        An array of integers or of strings, (count,).

    Raises:
        ValueError: unless there are exactly `count` distinct labels.
    """
    if labels is None:
        return np.arange(count)
    array = np.array(labels)
    if array.shape != (count,) or len(set(array.tolist())) != count:
        raise ValueError(f"{name} must be {count} distinct names, not {labels!r:.200}")
    return array if array.dtype.kind in "iu" else array.astype(str)


def to_state_values(name: str, values: StateValues, state_names: np.ndarray) -> np.ndarray:
    """Convert an argument that has a number for each state to an array.

    Args:
        name: the parameter's name in error messages.
        values: an array, (S,) or (I, S), or a mapping from the names of states to numbers.
        state_names: (S,).

    Returns:
        A float64 array, (S,) or (I, S).

    Raises:
        ValueError: if the shape is wrong, a name is unknown, or a value is not a number.
    """
    state_count = len(state_names)
    if not isinstance(values, Mapping):
        array = to_float_array(name, values)
        if array.ndim not in (1, 2) or array.shape[-1] != state_count:
            raise ValueError(
                f"{name} must have the shape (S,) = ({state_count},), with or without a leading "
                f"instance axis, not {array.shape}"
            )
        return array

    state_indices = {_normalize_name(label): i for i, label in enumerate(state_names.tolist())}
    array = np.zeros(state_count)
    for label, value in values.items():
        state_name = _normalize_name(label)
        if state_name not in state_indices:
            validation.validate_choice(f"{name} state", state_name, state_indices)
        value = validation.validate_float(f"{name}[{label!r}]", value, minimum=-np.inf)
        array[state_indices[state_name]] += value
    return array


def to_initial_probabilities(initial: StateValues | None, state_names: np.ndarray) -> np.ndarray:
    """Convert any form of the argument `initial` to probabilities, whose sum is not yet checked.

    Args:
        initial: a state's index or name, a probability for each state, or None for uniform.
        state_names: (S,).

    Returns:
        A float64 array, (S,) or (I, S).

    Raises:
        ValueError: if `initial` is malformed, or is the index of one state and the name of another.
    """
    state_count = len(state_names)
    if initial is None:
        return np.full(state_count, 1 / state_count)
    if isinstance(initial, Mapping) or np.ndim(initial) > 0:
        return to_state_values("initial", initial, state_names)

    state = np.asarray(initial).item()
    if isinstance(state, str) and state.isdecimal() and state not in state_names.astype(str):
        state = int(state)  # as from a command line
    is_index = isinstance(state, numbers.Real) and 0 <= float(state) < state_count
    is_name = state_names.dtype.kind in "iu" and state in state_names
    if isinstance(state, str) or (is_name and not is_index):
        return to_state_values("initial", {state: 1}, state_names)
    index = validation.validate_integer("initial", state, minimum=0, maximum=state_count - 1)
    if is_name and state_names[index] != index:
        raise ValueError(
            f"the initial state {index} is the name of one state, and the index of the state named "
            f'{state_names[index]}. Pass the name as a string: initial="{index}" or '
            f'initial="{state_names[index]}"'
        )
    return (np.arange(state_count) == index).astype(np.float64)


def _normalize_name(label: object) -> str:
    return unicodedata.normalize("NFC", str(label))
