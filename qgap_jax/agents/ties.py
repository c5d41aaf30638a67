"""The greedy action, and the two rules that break ties between actions.

With `ties="random"`, a lane samples a permutation of each state's actions, and selects the first
tied action in that order. The order is stored as *tie keys*: an action's rank in the high bits, and
its index in the low bits, so that the minimum key of the tied actions identifies the selected one.
With `ties="first"` there are no tie keys, and the lowest action index is selected.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.agents.array_ops import bitcast_to_float64, bitcast_to_uint64, mask_scores

TIE_RULES = ("random", "first")
TOLERANCE = 1e-10  # scores within this are tied, so that rounding error cannot break a tie


def make_tie_keys(ranks: Array) -> Array:
    """Return the tie keys (A,) of a state whose actions have these ranks, a permutation (A,)."""
    action_count = len(ranks)
    action_bits = _count_action_bits(action_count)
    dtype = np.min_scalar_type(2 ** (2 * action_bits) - 1)
    return (ranks.astype(dtype) << action_bits) | jnp.arange(action_count, dtype=dtype)


def select_greedy_action(
    scores: Array, available: Array | None, tie_keys: Array | None, axis: int = -1
) -> Array:
    """Return the available action with the highest score.

    Args:
        scores: float64 scores, with the actions along `axis`.
        available: which actions may be selected, in the shape of `scores`. None allows all.
        tie_keys: the lane's tie keys, in the shape of `scores`. None selects the lowest action.
        axis: the axis of the actions.

    Returns:
        The actions as uint32, in the shape of `scores` without `axis`.
    """
    action_mask = 2 ** _count_action_bits(scores.shape[axis]) - 1
    if tie_keys is None:
        return _select_first_best(scores, available, np.uint64(action_mask), axis)
    best_score = mask_scores(available, scores).max(axis, keepdims=True)
    is_tied = scores >= best_score - TOLERANCE
    if available is not None:
        is_tied &= available
    tie_keys = tie_keys.astype(np.promote_types(tie_keys.dtype, np.uint32))
    max_key = ~tie_keys.dtype.type(0)
    return (jnp.where(is_tied, tie_keys, max_key).min(axis) & action_mask).astype(jnp.uint32)


def _select_first_best(
    scores: Array, available: Array | None, action_mask: np.uint64, axis: int
) -> Array:
    """Return the lowest available action among those tied for the highest score."""
    action_count = scores.shape[axis]
    actions = lax.broadcasted_iota(jnp.uint64, scores.shape, axis % scores.ndim)
    # Each action is penalised a little more than the one before, so the first wins a near tie.
    scores = scores - (actions + 1.0) * (TOLERANCE / action_count)
    # Large scores absorb that penalty, so their lowest mantissa bits are cleared.
    scores = bitcast_to_float64(bitcast_to_uint64(scores) & ~(2 * action_mask + 1))
    if available is not None:  # an available action that scores -inf must beat an unavailable one
        scores = mask_scores(available, jnp.maximum(scores, np.finfo(float).min))
    return lax.argmax(scores, axis % scores.ndim, jnp.uint32)


def _count_action_bits(action_count: int) -> int:
    return (action_count - 1).bit_length()
