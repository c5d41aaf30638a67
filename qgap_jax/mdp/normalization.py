"""Conversion of an MDP's input arrays to the canonical form in which `MDP` stores them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.availability import (
    MISSING_MARKER,
    exclude_marked_actions,
    fill_missing_actions,
    find_marked_actions,
    normalize_availability,
    replace_none,
    to_marked_array,
)
from qgap_jax.mdp.labels import StateValues, normalize_labels, to_initial_probabilities
from qgap_jax.mdp.outcomes import OutcomeRows, Outcomes, average_rewards, build_outcomes, sort_rows
from qgap_jax.mdp.sparse import COOArray, gather_rewards
from qgap_jax.mdp.validation import (
    AXIS_NAMES,
    ensure_instance_axis,
    normalize_distributions,
    raise_if_any,
    to_bool_array,
)
from qgap_jax.utils import validation

MAX_STATES = 2**20  # a 64-bit entry of an alias table contains two states and a threshold

MISSING_HORIZON_MESSAGE = "no array has a step axis h: pass horizon=H, the number of steps"
_AMBIGUOUS_DENSE_REWARDS = (
    "rewards has the same shape as transitions, so it may be indexed by next state, or by "
    'instance. Pass axes="hsan" and either reward_axes="hsan" or reward_axes="ihsa" to '
    "MDP.from_arrays or load_mdp"
)
_AMBIGUOUS_SPARSE_REWARDS = (
    "rewards has the same shape as successors. If it is indexed by successor, pass "
    "rewards_by_successor=True. If it is indexed by instance, give successors and probabilities "
    "a leading instance axis, which may have length 1"
)


class InputArrays(NamedTuple):
    """An MDP's arrays in the canonical order, before validation. Each may have an instance axis.

    At most one of the last two fields is set, if the rewards depend on the transition.
    """

    mean_rewards: np.ndarray  # (L, S, A), float64; the MDP may keep a view of it
    successors: np.ndarray | None  # (L, S, A, B); None if each row lists all states in order
    probabilities: ArrayLike  # (L, S, A, B)
    available: ArrayLike | None  # (S, A) or (L, S, A); None if all actions exist
    next_state_rewards: np.ndarray | COOArray | None = None  # (I, L, S, A, S), or 1 for any of them
    outcome_rows: OutcomeRows | None = None  # (L, S, A, C), in any order


class CanonicalArrays(NamedTuple):
    """Validated, read-only arrays. `MDP` documents the attributes of the same names."""

    horizon: int
    batched: bool
    dense: bool
    mean_rewards: np.ndarray  # (I, L, S, A)
    successors: np.ndarray  # (I, L, S, A, B)
    probabilities: np.ndarray  # (I, L, S, A, B)
    successor_counts: np.ndarray  # (I,)
    initial_probabilities: np.ndarray  # (I, S)
    availability: np.ndarray | None  # (I, L, S, A)
    outcomes: Outcomes | None
    state_names: np.ndarray  # (S,)


def read_successor_arrays(
    rewards: ArrayLike,
    successors: ArrayLike,
    probabilities: ArrayLike,
    available: ArrayLike | None,
    *,
    has_horizon: bool,
    rewards_by_successor: bool,
) -> InputArrays:
    """Convert the arguments of `MDP.from_successors`. With a horizon, the h axis is optional."""
    validation.validate_choice("value of rewards_by_successor", rewards_by_successor, [False, True])
    rewards = to_marked_array("rewards", rewards)
    successors = np.asarray(replace_none(successors, 0))
    p = to_marked_array("probabilities", probabilities)
    mean_rewards = rewards
    outcome_rows = None
    if rewards_by_successor:
        if rewards.shape != p.shape or p.ndim < 3:
            raise ValueError(
                "with rewards_by_successor=True, rewards and probabilities must both have the "
                f"shape (H, S, A, B), not {rewards.shape} and {p.shape}"
            )
        is_marked = find_marked_actions(rewards, p)
        mean_rewards = np.where(is_marked, MISSING_MARKER, average_rewards(p, rewards))
        outcome_rows = (successors, p, rewards)
    if mean_rewards.ndim == 2:  # add a step axis
        if not has_horizon:
            raise ValueError(MISSING_HORIZON_MESSAGE)
        mean_rewards = mean_rewards[None]
        successors = successors[None]
        p = p[None]
    return InputArrays(mean_rewards, successors, p, available, outcome_rows=outcome_rows)


def normalize_arrays(
    inputs: InputArrays,
    *,
    initial: StateValues | None,
    horizon: int | None,
    state_names: ArrayLike | None,
) -> CanonicalArrays:
    """Validate the arrays of an MDP, and convert them to canonical form.

    Args:
        inputs: the rewards, transitions and available actions.
        initial: see `MDP`.
        horizon: H, or None for H = L.
        state_names: see `MDP`.

    Returns:
        The arrays, broadcast to a common number of instances.

    Raises:
        ValueError: if the shapes are inconsistent or ambiguous, or an entry is invalid.
    """
    rewards, successors, probabilities, available, *_ = inputs
    if rewards.ndim not in (3, 4):
        raise ValueError(
            f"rewards must have the shape (H, S, A), not {rewards.shape}. For other layouts, use "
            "MDP.from_arrays"
        )
    p = to_marked_array("transitions", probabilities)
    if rewards.ndim == 4 and rewards.shape == p.shape:
        raise ValueError(
            _AMBIGUOUS_DENSE_REWARDS if successors is None else _AMBIGUOUS_SPARSE_REWARDS
        )
    shape = rewards.shape[-3:]
    layer_count, state_count, action_count = shape
    validation.validate_integer("the number of states", state_count, maximum=MAX_STATES)
    horizon = _resolve_horizon(horizon, layer_count)
    state_names = normalize_labels("state_names", state_names, state_count)
    initial = to_initial_probabilities(initial, state_names)
    mask = None if available is None else to_bool_array("available", available)
    batched = (
        rewards.ndim == 4
        or p.ndim == 5
        or initial.ndim == 2
        or (mask is not None and mask.ndim == 4)
    )

    rewards = ensure_instance_axis("rewards", rewards, shape, "(H, S, A)")
    initial = normalize_distributions("initial", np.atleast_2d(initial), ("instance", "s"))
    successors, p = _ensure_transition_shape(successors, p, shape)
    if mask is not None:
        mask = normalize_availability(mask, (horizon, state_count, action_count))
    instance_count = _count_instances(
        rewards=rewards, transitions=p, initial=initial, available=mask
    )

    mask = exclude_marked_actions(mask, find_marked_actions(rewards[..., None], p))
    availability = None
    if mask is not None and not mask.all():
        rewards = fill_missing_actions(rewards, mask)
        p = fill_missing_actions(p, mask)
        if successors is not None:
            successors = fill_missing_actions(successors, mask)
        availability = np.broadcast_to(mask, (instance_count, *rewards.shape[1:]))
    template = "rewards contains {value}{location}. The reward of a missing action is -inf"
    raise_if_any(~np.isfinite(rewards), rewards, template, AXIS_NAMES)

    successors, p = _normalize_transitions(successors, p, state_count)
    dense = successors is None
    if successors is None:
        successors = _list_all_states(p.shape)

    def broadcast_instances(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (instance_count, *array.shape[1:]))  # a read-only view

    arrays = CanonicalArrays(
        horizon=horizon,
        batched=batched,
        dense=dense,
        mean_rewards=broadcast_instances(rewards),
        successors=broadcast_instances(successors),
        probabilities=broadcast_instances(p),
        successor_counts=broadcast_instances(np.count_nonzero(p, axis=-1).max(axis=(1, 2, 3))),
        initial_probabilities=broadcast_instances(initial),
        availability=availability,
        outcomes=None,
        state_names=state_names,
    )
    return arrays._replace(outcomes=_normalize_outcomes(inputs, arrays))


def _normalize_outcomes(inputs: InputArrays, arrays: CanonicalArrays) -> Outcomes | None:
    """Return the outcomes of `inputs`, whose other fields have been converted to `arrays`."""

    def fill(array: np.ndarray) -> np.ndarray:
        if arrays.availability is None:
            return array
        return fill_missing_actions(array, arrays.availability)

    mean_rows = (arrays.successors, arrays.probabilities, arrays.mean_rewards[..., None])
    if inputs.next_state_rewards is not None:
        rewards = gather_rewards(inputs.next_state_rewards, arrays.successors, arrays.dense)
        return build_outcomes((arrays.successors, arrays.probabilities, fill(rewards)), mean_rows)
    if inputs.outcome_rows is None:
        return None
    successors, p, rewards = (
        fill(array.reshape(-1, *arrays.mean_rewards.shape[1:], array.shape[-1]))
        for array in inputs.outcome_rows
    )
    p = normalize_distributions("transitions", p, (*AXIS_NAMES, "b"))
    return build_outcomes(sort_rows((successors.astype(np.int32), p, rewards)), mean_rows)


def _resolve_horizon(horizon: int | None, layer_count: int) -> int:
    if horizon is None:
        return layer_count
    horizon = validation.validate_integer("horizon", horizon)
    if layer_count not in (1, horizon):
        raise ValueError(f"horizon is {horizon}, but the arrays have {layer_count} steps")
    return horizon


def _ensure_transition_shape(
    successors: np.ndarray | None, p: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray | None, np.ndarray]:
    """Check both arrays against `shape`, (L, S, A), and return them with an instance axis."""
    if successors is None:
        return None, ensure_instance_axis("transitions", p, (*shape, shape[1]), "(H, S, A, S)")
    if successors.shape != p.shape or successors.dtype.kind not in "iu":
        raise ValueError(
            f"successors must be integers with the shape of probabilities, {p.shape}, "
            f"not {successors.dtype} with the shape {successors.shape}"
        )
    p = ensure_instance_axis("probabilities", p, (*shape, *p.shape[-1:]), "(H, S, A, B)")
    return successors.reshape(p.shape), p


def _count_instances(**arrays: np.ndarray | None) -> int:
    """Return the length to which the first axes of the arrays broadcast."""
    counts = {name: len(array) for name, array in arrays.items() if array is not None}
    instance_count = max(counts.values())
    if set(counts.values()) - {1, instance_count}:
        raise ValueError(f"the arrays differ in their numbers of instances: {counts}")
    return instance_count


def _list_all_states(shape: tuple[int, ...]) -> np.ndarray:
    """Return the successors of dense transitions of this shape, (..., S), as a view."""
    return np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape)


def _normalize_transitions(
    successors: np.ndarray | None, p: np.ndarray, state_count: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """Validate and sort the rows, (I, L, S, A, B), and merge duplicate successors.

    The returned successors are None if every state is a possible successor in every row.
    """
    if successors is None:
        p = normalize_distributions("transitions", p, (*AXIS_NAMES, "s'"))
        if p.all():
            return None, p
        successors = _list_all_states(p.shape)
    else:
        axis_names = (*AXIS_NAMES, "b")
        p = normalize_distributions("transitions", p, axis_names)
        is_out_of_range = ((successors < 0) | (successors >= state_count)) & (p > 0)
        template = (
            f"successors must be from 0 to {state_count - 1}, but contains {{value}}{{location}}"
        )
        raise_if_any(is_out_of_range, successors, template, axis_names)

    successors, p = _sort_successors(successors, p, state_count)
    equals_next = successors[..., 1:] == successors[..., :-1]
    if (equals_next & (p[..., 1:] > 0)).any():
        for b in reversed(range(p.shape[-1] - 1)):
            duplicate_probability = np.where(equals_next[..., b], p[..., b + 1], 0)
            p[..., b] += duplicate_probability
            p[..., b + 1] -= duplicate_probability
        successors, p = _sort_successors(successors, p, state_count)
    if p.shape[-1] == state_count and p.all():
        return None, p
    return successors, p


def _sort_successors(
    successors: np.ndarray, p: np.ndarray, state_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort each row by successor, with the padding last as state 0, and trim surplus columns."""
    keys = np.where(p > 0, successors.astype(np.int32), np.int32(state_count))
    column_count = np.count_nonzero(p, axis=-1).max()
    order = np.argsort(keys, axis=-1, kind="stable")[..., :column_count]
    sorted_successors = np.take_along_axis(keys, order, axis=-1) % state_count
    return sorted_successors, np.take_along_axis(p, order, axis=-1)
