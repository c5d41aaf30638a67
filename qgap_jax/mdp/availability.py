"""Missing actions: those that `available` excludes, and those marked with -inf or None."""

from typing import Any

import numpy as np

from qgap_jax.mdp.validation import AXIS_NAMES, raise_if_any, to_float_array

MISSING_MARKER = -np.inf


def to_marked_array(name: str, values: Any) -> np.ndarray:
    """Copy rewards or probabilities to a float64 array, with `MISSING_MARKER` for each None."""
    return to_float_array(name, replace_none(values, MISSING_MARKER))


def replace_none(values: Any, fill_value: float) -> Any:
    """Replace each None in nested lists, whether it stands for a number or for a whole row.

    Args:
        values: nested lists, tuples or object arrays. Anything else is returned unchanged.
        fill_value: the value of each entry that a None stands for.

    Returns:
        An array, or nested lists if they are ragged for another reason than None.
    """
    if not _is_nested(values):
        return values
    try:
        array = np.asarray(values)
    except ValueError:
        array = None
    if array is not None and array.dtype != object:
        return array

    shape = _infer_shape(values)

    def fill(item: Any, depth: int) -> Any:
        if item is None:
            return np.full(shape[depth:], fill_value)
        return [fill(child, depth + 1) for child in item] if _is_nested(item) else item

    return fill(values, 0)


def find_marked_actions(rewards: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Find the actions with an expected reward of -inf, or with a whole row of `MISSING_MARKER`.

    Args:
        rewards: (..., B), or (..., 1) for mean rewards.
        probabilities: (..., B), which broadcasts against `rewards`.

    Returns:
        A boolean mask, (...).
    """
    is_infinite = rewards == MISSING_MARKER
    is_marked = is_infinite.all(axis=-1)
    if is_infinite.any():
        is_marked = is_marked | (is_infinite & (probabilities > 0)).any(axis=-1)
    has_marked_row = probabilities[..., 0] == MISSING_MARKER
    if has_marked_row.any():
        has_marked_row = (probabilities == MISSING_MARKER).all(axis=-1)
    return np.asarray(is_marked | has_marked_row)


def exclude_marked_actions(
    available: np.ndarray | None, is_marked: np.ndarray
) -> np.ndarray | None:
    """Remove the marked actions from a mask, where None stands for all actions.

    Args:
        available: (I or 1, L or 1, S, A), or None.
        is_marked: from `find_marked_actions`, (I or 1, L or 1, S, A).

    Returns:
        The validated mask; `available` itself if no action is marked.
    """
    if not is_marked.any():
        return available
    mask = ~is_marked if available is None else available & ~is_marked
    return normalize_availability(mask, mask.shape[1:])


def normalize_availability(available: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Validate a mask of available actions, and give it an instance axis and a step axis.

    Args:
        available: booleans, (S, A), (L, S, A) or (I, L, S, A).
        shape: (H, S, A).

    Returns:
        The mask, (I or 1, H or 1, S, A).

    Raises:
        ValueError: if the shape is wrong, or a state has no available action.
    """
    layer_count = available.shape[-3] if available.ndim > 2 else 1
    if available.ndim > 4 or available.shape[-2:] != shape[1:] or layer_count not in (1, shape[0]):
        raise ValueError(
            f"available must have the shape (S, A) = {shape[1:]}, or (H, S, A) with or without a "
            f"leading instance axis, not {available.shape}"
        )
    available = available.reshape(-1, layer_count, *shape[1:])
    has_action = np.asarray(available.any(axis=-1))
    template = "no action is available{location}. Give a terminal state one action with a self-loop"
    raise_if_any(~has_action, has_action, template, AXIS_NAMES)
    return available


def fill_missing_actions(array: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Replace the entries of each missing action by those of its state's first available action.

    The user's entries for a missing action are thus never read, and it changes neither the optimal
    values, nor the reward range, nor the reachable states.

    Args:
        array: (I or 1, L or 1, S, A, ...).
        available: booleans, (I or 1, L or 1, S, A).

    Returns:
        A copy of `array`, whose first two axes are broadcast against those of `available`.
    """
    first_available = available.argmax(axis=-1)[..., None]
    source_actions = np.where(available, np.arange(available.shape[-1]), first_available)
    trailing_axes = (1,) * (array.ndim - 4)
    return np.take_along_axis(
        array, source_actions.reshape(source_actions.shape + trailing_axes), axis=3
    )


def _is_nested(values: Any) -> bool:
    is_object_array = isinstance(values, np.ndarray) and values.dtype == object and values.ndim > 0
    return is_object_array or isinstance(values, list | tuple)


def _infer_shape(values: Any) -> tuple[int, ...]:
    """Return the shape of nested lists, from the item that has the most axes at each depth."""
    if not _is_nested(values):
        return np.shape(values)
    return (len(values), *max(map(_infer_shape, values), key=len, default=()))
