"""Detection of gaps that are only rounding error, and are therefore ties.

The error has two sources: the float64 arithmetic of the backward induction, and an input whose
numbers were printed with 15 digits, or whose rows sum to 1 only within `ROW_SUM_TOLERANCE`.
"""

import numpy as np

from qgap_jax.mdp.model import MDP

# The relative error of a mean reward computed from rewards and probabilities with 15 digits.
_REWARD_ERROR = 1e-14
# The probability mass that 15 digits, or rescaling, can shift between the successors of one row.
_SHIFTED_MASS = 1e-14
# Caps the relative error of a tiny probability, so that an unlikely, large value masks no gap.
_MAX_RELATIVE_ERROR = 1e-11
# An upper bound on what one step adds to a tolerance, relative to |V*| + |reward|.
_MAX_STEP_ERROR = 1e-13
# The allowance for the float64 arithmetic of one step, in units in the last place.
_ULPS_PER_STEP = 4


def zero_rounding_gaps(
    mdp: MDP, instances: slice, q: np.ndarray, v: np.ndarray, gap: np.ndarray
) -> None:
    """Set each gap that is within its rounding error to 0, in place.

    The tolerance of a gap is a bound on the errors of its two Q* values. Only the states that an
    action can lead to, and only their best actions, contribute to that bound.

    Args:
        mdp: the MDP that was solved.
        instances: selects the instances that the first axis of the arrays covers.
        q: Q*, (I, H, S, A), in which a missing action is a copy of an available one.
        v: V*, (I, H, S).
        gap: v - q, (I, H, S, A).
    """
    magnitude = np.abs(v).max() + np.abs(mdp.reward_ranges[instances]).max()
    max_tolerance = _MAX_STEP_ERROR * mdp.horizon * magnitude
    if not ((gap > 0) & (gap <= max_tolerance)).any():
        return

    sum_errors = np.abs(mdp.probabilities[instances].sum(axis=-1) - 1)
    reward_magnitudes = _compute_reward_magnitudes(mdp, instances)
    reward_errors = np.broadcast_to((_REWARD_ERROR + sum_errors) * reward_magnitudes, q.shape)
    sum_errors = np.broadcast_to(sum_errors, q.shape)
    rewards = mdp.broadcast_steps(mdp.mean_rewards)[instances]

    next_values = np.zeros((len(v), mdp.states))
    next_errors = np.zeros((len(v), mdp.states))
    for h in reversed(range(mdp.horizon)):
        errors = mdp.compute_expectation(
            h, next_errors + _ULPS_PER_STEP * np.spacing(np.abs(next_values)), instances
        )
        errors += _ULPS_PER_STEP * np.spacing(np.maximum(np.abs(q[:, h]), np.abs(rewards[:, h])))
        errors += reward_errors[:, h]
        # An error in the row sum scales with the values; shifted mass only with their range.
        low, high = _find_successor_extremes(mdp, instances, h, next_values)
        transition_errors = sum_errors[:, h] * np.maximum(np.abs(low), np.abs(high))
        transition_errors += _SHIFTED_MASS * (high - low)
        limit = _MAX_RELATIVE_ERROR * mdp.compute_expectation(h, np.abs(next_values), instances)
        errors += np.minimum(transition_errors, limit)

        best_actions = q[:, h].argmax(axis=-1)[..., None]
        best_errors = np.take_along_axis(errors, best_actions, axis=-1)
        next_values = v[:, h]
        next_errors = (errors - gap[:, h]).max(axis=-1)
        gap[:, h][gap[:, h] <= errors + best_errors] = 0


def _compute_reward_magnitudes(mdp: MDP, instances: slice) -> np.ndarray:
    """Return the mean absolute reward, (I, L, S, A). Large rewards may have a mean near 0."""
    if mdp.outcomes is None:
        return np.abs(mdp.mean_rewards[instances])
    magnitudes = np.abs(mdp.outcomes.rewards[instances])
    magnitudes *= mdp.outcomes.probabilities[instances]
    return magnitudes.sum(axis=-1)


def _find_successor_extremes(
    mdp: MDP, instances: slice, h: int, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of `values` (I, S) over each row's successors at step h."""
    if mdp.dense:
        return values.min(axis=1)[:, None, None], values.max(axis=1)[:, None, None]
    successors = mdp.broadcast_steps(mdp.successors)[instances, h]
    is_possible = mdp.broadcast_steps(mdp.probabilities)[instances, h] > 0
    successors = np.where(is_possible, successors, successors[..., :1])
    successor_values = values[np.arange(len(values))[:, None, None, None], successors]
    return successor_values.min(axis=-1), successor_values.max(axis=-1)
