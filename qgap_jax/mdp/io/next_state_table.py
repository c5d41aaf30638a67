"""Import of a deterministic MDP from a table of next states, in which -1 ends the episode."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp import axis_order
from qgap_jax.mdp.availability import MISSING_MARKER, to_marked_array
from qgap_jax.mdp.io.terminal_state import append_terminal_state
from qgap_jax.mdp.labels import normalize_labels
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.normalization import InputArrays
from qgap_jax.mdp.validation import AXIS_NAMES, raise_if_any

TERMINATION = -1


def is_integral(array: np.ndarray) -> bool:
    """Return whether all entries are integers, even if they are stored as floats."""
    if array.dtype.kind == "f":
        return bool((array == np.round(array)).all())
    return array.dtype.kind in "iu"


def build_deterministic_mdp(
    rewards: np.ndarray,
    next_states: np.ndarray,
    *,
    axes: str,
    reward_axes: str,
    horizon: int | None = None,
    available: ArrayLike | None = None,
    available_axes: str | None = None,
    **options: Any,
) -> MDP:
    """Build the MDP of a table of next states.

    Args:
        rewards: with the axes `reward_axes`.
        next_states: a state's index or `TERMINATION`, with the axes `axes`.
        axes: s and a, and optionally i and h, in any order.
        reward_axes: any of these letters.
        horizon: required if no array has an h axis.
        available: see `MDP.from_arrays`.
        available_axes: see `MDP.from_arrays`.
        **options: see `MDP`.

    Returns:
        The MDP. It has one additional, absorbing state if any transition terminates.

    Raises:
        ValueError: if the letters do not match the shapes, or an entry is invalid.
    """
    if not is_integral(next_states) or not set("sa") <= set(axes) or "n" in reward_axes:
        raise ValueError(
            f'with axes="{axes}", transitions must be a table of integer next states with the axes '
            "s and a, and reward_axes must not include n. For probabilities, include n in axes"
        )
    sizes: dict[str, int] = {}
    next_states = axis_order.transpose_to_canonical("transitions", next_states, axes, sizes)
    rewards = to_marked_array("rewards", rewards)
    rewards = axis_order.transpose_to_canonical("rewards", rewards, reward_axes, sizes)
    mask = axis_order.read_availability(available, available_axes, reward_axes, sizes)
    shape = axis_order.get_table_shape(sizes, horizon)
    state_count = sizes["s"]

    rewards = np.broadcast_to(rewards[..., 0], shape)
    if mask is not None:
        rewards = np.where(mask, rewards, MISSING_MARKER)
    next_states = np.where(rewards == MISSING_MARKER, 0, next_states[..., 0])
    template = (
        f"transitions contains the next state {{value}}{{location}}, but the states are 0 to "
        f"{state_count - 1}, and {TERMINATION} ends the episode"
    )
    is_invalid = (next_states < TERMINATION) | (next_states >= state_count)
    raise_if_any(is_invalid, next_states, template, AXIS_NAMES)
    next_states = next_states.astype(np.int32)

    if (next_states == TERMINATION).any():
        state_names = normalize_labels("state_names", options.get("state_names"), state_count)
        options = append_terminal_state(options, state_names)
        next_states[next_states == TERMINATION] = state_count
        next_states = np.insert(next_states, state_count, state_count, axis=2)
        rewards = np.insert(rewards, state_count, 0, axis=2)
    instance_index = slice(None) if "i" in sizes else 0
    successors = next_states[instance_index, ..., None]
    inputs = InputArrays(rewards[instance_index], successors, np.ones(successors.shape), None)
    return MDP.from_input_arrays(inputs, horizon=horizon, **options)
