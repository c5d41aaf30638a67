"""Transposition of arrays with named axes to the canonical order, for `MDP.from_arrays`.

An axis is named by a letter: i (instance), h (step), s (state), a (action) or n (next state).
"""

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.availability import (
    MISSING_MARKER,
    exclude_marked_actions,
    fill_missing_actions,
    find_marked_actions,
    normalize_availability,
    to_marked_array,
)
from qgap_jax.mdp.normalization import MISSING_HORIZON_MESSAGE, InputArrays
from qgap_jax.mdp.sparse import (
    ArrayOrMatrices,
    COOArray,
    collect_entries,
    contains_sparse_matrix,
    gather_rewards,
)
from qgap_jax.mdp.validation import (
    AXIS_NAMES,
    normalize_distributions,
    to_bool_array,
    to_float_array,
)

CANONICAL_AXES = "ihsan"
TABLE_AXES = "ihsa"


def reorder_arrays(
    rewards: ArrayOrMatrices,
    transitions: ArrayOrMatrices,
    available: ArrayLike | None,
    *,
    axes: str,
    reward_axes: str,
    available_axes: str | None,
    horizon: int | None,
) -> InputArrays:
    """Transpose and broadcast the arguments of `MDP.from_arrays`, and compute the mean rewards.

    Args:
        rewards: with the axes `reward_axes`.
        transitions: with the axes `axes`.
        available: with the axes `available_axes`, or None if all actions exist.
        axes: a letter for each axis of `transitions`, including s, a and n.
        reward_axes: a letter for each axis of `rewards`.
        available_axes: a letter for each axis of `available`, or None for the canonical order.
        horizon: required if no array has an h axis.

    Returns:
        The arrays in canonical order.

    Raises:
        ValueError: if the letters do not match the shapes, or a transition row is invalid.
    """
    axis_sizes: dict[str, int] = {}
    input_transitions = _read_array("transitions", transitions, axes, axis_sizes)
    input_rewards = _read_array("rewards", rewards, reward_axes, axis_sizes)
    if not set("san") <= set(axes.lower()) or axis_sizes["s"] != axis_sizes["n"]:
        raise ValueError(
            f"axes={axes!r} must include s (state), a (action) and n (next state), and s and n "
            f"must have the same length; the lengths are {axis_sizes}"
        )
    mask = read_availability(available, available_axes, reward_axes, axis_sizes)
    shape = get_table_shape(axis_sizes, horizon)

    def broadcast_rows(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (*shape, array.shape[-1]))

    successors = None
    if isinstance(input_transitions, COOArray):
        successors, p = input_transitions.to_padded_rows()
    else:
        p = input_transitions

    # The last axis of `row_rewards` matches that of `p`, or has length 1.
    by_next_state = "n" in reward_axes.lower()
    if by_next_state and successors is not None:
        row_rewards = gather_rewards(input_rewards, successors, dense=False)
    elif isinstance(input_rewards, COOArray):
        row_rewards = input_rewards.gather_values(np.arange(input_rewards.shape[-1]))
    else:
        row_rewards = input_rewards

    is_marked = np.broadcast_to(find_marked_actions(row_rewards, p), shape)
    mask = exclude_marked_actions(mask, is_marked)
    if mask is not None:
        mask = np.broadcast_to(mask, shape)
        row_rewards = fill_missing_actions(broadcast_rows(row_rewards), mask)
        p = fill_missing_actions(broadcast_rows(p), mask)
        if successors is not None:
            successors = fill_missing_actions(broadcast_rows(successors), mask)
    last_axis_name = "s'" if successors is None else "b"
    p = normalize_distributions("transitions", p, (*AXIS_NAMES, last_axis_name))
    mean_rewards = row_rewards[..., 0]
    if by_next_state:  # a remaining marker belongs to an impossible transition
        mean_rewards = (np.where(row_rewards == MISSING_MARKER, 0, row_rewards) * p).sum(axis=-1)

    instance_index = slice(None) if "i" in axis_sizes else 0
    return InputArrays(
        mean_rewards=to_float_array(
            "rewards", np.broadcast_to(mean_rewards, shape)[instance_index]
        ),
        successors=None if successors is None else broadcast_rows(successors)[instance_index],
        probabilities=broadcast_rows(p)[instance_index],
        available=None if mask is None else mask[instance_index],
        next_state_rewards=input_rewards if by_next_state else None,
    )


def transpose_to_canonical(
    name: str, array: np.ndarray, axes: str, axis_sizes: dict[str, int]
) -> np.ndarray:
    """Return a view with all five axes, of length 1 where missing, and update `axis_sizes`."""
    axes = axes.lower()
    if len(axes) != array.ndim or len(set(axes) & set(CANONICAL_AXES)) != len(axes):
        raise ValueError(
            f"{name} has the shape {array.shape}, so its axes need {array.ndim} different "
            f"letters out of i (instance), h, s, a and n (next state), not {axes!r}"
        )
    for axis, size in zip(axes, array.shape, strict=True):
        if axis_sizes.setdefault(axis, size) != size:
            raise ValueError(
                f"axis {axis} has length {size} in {name}, but {axis_sizes[axis]} in another array"
            )
    array = array.transpose([axes.index(axis) for axis in CANONICAL_AXES if axis in axes])
    missing_axes = tuple(i for i, axis in enumerate(CANONICAL_AXES) if axis not in axes)
    return np.expand_dims(array, missing_axes)


def read_availability(
    available: ArrayLike | None, axes: str | None, reward_axes: str, axis_sizes: dict[str, int]
) -> np.ndarray | None:
    """Convert `available` to a validated mask, (I or 1, L or 1, S, A), and update `axis_sizes`."""
    if available is None:
        if axes is not None:
            raise ValueError(f"available_axes={axes!r} requires available=")
        return None
    mask = to_bool_array("available", available)
    if axes is None:
        axes = _infer_availability_axes(mask, reward_axes)
    if "n" in axes.lower():
        raise ValueError(f"available_axes={axes!r} must not include n (next state)")
    mask = transpose_to_canonical("available", mask, axes, axis_sizes)[..., 0]
    mask = np.broadcast_to(mask, (*mask.shape[:2], axis_sizes["s"], axis_sizes["a"]))
    return normalize_availability(mask, mask.shape[1:])


def get_table_shape(axis_sizes: dict[str, int], horizon: int | None) -> tuple[int, ...]:
    """Return (I, L, S, A), with 1 for an axis that no array has. The horizon must be known."""
    if horizon is None and "h" not in axis_sizes:
        raise ValueError(MISSING_HORIZON_MESSAGE)
    return tuple(axis_sizes.get(axis, 1) for axis in TABLE_AXES)


def _read_array(
    name: str, values: ArrayOrMatrices, axes: str, axis_sizes: dict[str, int]
) -> np.ndarray | COOArray:
    """Convert a dense or sparse input to canonical order, and update `axis_sizes`."""
    if not contains_sparse_matrix(values):
        array = to_marked_array(name, values)
        return transpose_to_canonical(name, array, axes, axis_sizes)
    shape, indices, entry_values = collect_entries(name, values)
    placeholder = np.broadcast_to(0, shape)  # has the shape, but takes no memory
    canonical_shape = transpose_to_canonical(name, placeholder, axes, axis_sizes).shape
    indices_by_axis = dict(zip(axes.lower(), indices, strict=True))
    zeros = np.zeros(len(entry_values), np.int64)
    canonical_indices = tuple(indices_by_axis.get(axis, zeros) for axis in CANONICAL_AXES)
    return COOArray(shape=canonical_shape, indices=canonical_indices, values=entry_values)


def _infer_availability_axes(mask: np.ndarray, reward_axes: str) -> str:
    """Assume the canonical order, unless the order of the rewards could also fit the shape."""
    axes = TABLE_AXES[-max(2, mask.ndim) :]
    reward_order = [axis for axis in reward_axes.lower() if axis in axes]
    is_order_different = reward_order != sorted(reward_order, key=axes.index)
    has_equal_lengths = len(set(mask.shape)) < mask.ndim
    if is_order_different and has_equal_lengths:
        other_axes = "".join([axis for axis in axes if axis not in reward_order] + reward_order)
        raise ValueError(
            f"available has the shape {mask.shape}, which fits two orders: pass "
            f'available_axes="{axes}", or available_axes="{other_axes}" as for the rewards'
        )
    return axes
