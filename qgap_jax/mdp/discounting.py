"""Conversion of a discount factor and terminal rewards to the rewards of an undiscounted MDP."""

import numpy as np

from qgap_jax.mdp.labels import StateValues, to_state_values
from qgap_jax.mdp.normalization import CanonicalArrays
from qgap_jax.mdp.outcomes import build_outcomes, sort_rows
from qgap_jax.mdp.validation import raise_if_any
from qgap_jax.utils import validation

_PEAK_BYTES_PER_REWARD = 32


def discount_rewards(
    arrays: CanonicalArrays, discount: float, terminal_rewards: StateValues | None
) -> CanonicalArrays:
    """Change the rewards so that their sum over an episode is the discounted return.

    The reward of step h is multiplied by discount^h. A transition of the last step to the state s'
    also yields discount^H terminal_rewards[s'].

    Args:
        arrays: an MDP.
        discount: the discount factor, from 0 to 1.
        terminal_rewards: the reward for ending an episode in each state, or None.

    Returns:
        An MDP with one layer for each step; `arrays` itself if nothing changes.

    Raises:
        ValueError: if `discount` or `terminal_rewards` is invalid.
        MemoryError: if the rewards of all steps do not fit in memory.
    """
    discount = validation.validate_float("discount", discount, minimum=0, maximum=1)
    final_rewards = discount**arrays.horizon * _validate_terminal_rewards(terminal_rewards, arrays)
    if discount == 1 and not final_rewards.any():
        return arrays

    def broadcast_steps(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (len(array), arrays.horizon, *array.shape[2:]))

    def compute_rewards(rewards: np.ndarray) -> np.ndarray:
        """Discount the rewards (I, L, S, A, C), and return them with H layers."""
        rewards = broadcast_steps(rewards)
        validation.check_memory(
            _PEAK_BYTES_PER_REWARD * rewards.size, "the rewards of all steps", "reduce horizon"
        )
        return rewards * discount ** np.arange(arrays.horizon).reshape(-1, 1, 1, 1)

    def gather_final_rewards(successors: np.ndarray) -> np.ndarray:
        return np.take_along_axis(final_rewards[:, None, None], successors[:, -1], axis=-1)

    successors = broadcast_steps(arrays.successors)
    probabilities = broadcast_steps(arrays.probabilities)
    mean_rewards = compute_rewards(arrays.mean_rewards[..., None])
    final_terms = probabilities[:, -1] * gather_final_rewards(successors)
    # A running sum, whose rounding does not depend on the padding that other instances add.
    mean_rewards[:, -1] += final_terms.cumsum(axis=-1)[..., -1:]

    outcomes = None
    if arrays.outcomes is not None or final_rewards.any():
        repeated_means = np.broadcast_to(arrays.mean_rewards[..., None], arrays.successors.shape)
        rows = (arrays.successors, arrays.probabilities, repeated_means)
        if arrays.outcomes is not None:
            rows = arrays.outcomes.rows
        rewards = compute_rewards(rows[2])
        rewards[:, -1] += gather_final_rewards(rows[0])
        rows = sort_rows((broadcast_steps(rows[0]), broadcast_steps(rows[1]), rewards))
        outcomes = build_outcomes(rows, (successors, probabilities, mean_rewards))
    return arrays._replace(
        mean_rewards=broadcast_steps(mean_rewards[..., 0]),  # a read-only view
        successors=successors,
        probabilities=probabilities,
        availability=None if arrays.availability is None else broadcast_steps(arrays.availability),
        outcomes=outcomes,
    )


def _validate_terminal_rewards(
    terminal_rewards: StateValues | None, arrays: CanonicalArrays
) -> np.ndarray:
    """Return the terminal rewards as an array (I or 1, S), which is 0 by default."""
    instance_count, state_count = arrays.initial_probabilities.shape
    if terminal_rewards is None:
        return np.zeros((1, state_count))
    values = to_state_values("terminal_rewards", terminal_rewards, arrays.state_names)
    values = values.reshape(-1, state_count)
    if len(values) not in (1, instance_count):
        raise ValueError(
            f"terminal_rewards has {len(values)} instances, but the MDP has {instance_count}"
        )
    template = "terminal_rewards contains {value}{location}"
    raise_if_any(~np.isfinite(values), values, template, ("instance", "s"))
    return values
