"""The minimum KL divergence to a distribution under which an action's value is higher."""

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.outcomes import find_varying_instances

_BISECTION_STEPS = 42  # narrows a bracket of up to 30 decades to a relative width below 1e-10
_BLOCK_SIZE = 2**15  # transitions processed at once, so that they fit in the CPU cache
_RELATIVE_STEP_ERROR = 1e-13  # bounds the rounding error that one step adds to a value


def compute_min_divergences(
    mdp: MDP, v: np.ndarray, reachable: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Compute the minimum KL divergence of a change to one (h, s, a) that raises its Q* by a shift.

    `compute_lower_bound` describes the changes that are allowed.

    Args:
        mdp: the MDP.
        v: V*, (I, H, S).
        reachable: whether any policy can reach each state, (I, H, S).
        shifts: the increase of Q* that must be exceeded, unnormalised, (I, H, S, A).

    Returns:
        The divergences, (I, H, S, A). They are infinite where no change suffices, and where the
        shift is 0, infinite or NaN.
    """
    is_included = (shifts > 0) & (shifts < np.inf)
    if mdp.noise_std is not None:
        with np.errstate(over="ignore"):
            return np.where(is_included, (shifts / mdp.noise_std) ** 2 / 2, np.inf)

    next_values = np.zeros(v.shape)  # normalised, and -inf for an unreachable state
    next_values[:, :-1] = np.where(reachable, v, -np.inf)[:, 1:] / mdp.reward_scales[:, None, None]
    max_next_values = next_values.max(axis=-1)
    magnitudes = np.abs(v).max(axis=(1, 2), where=reachable, initial=0)
    magnitudes += np.abs(mdp.reward_ranges).max(axis=1)
    tolerances = _RELATIVE_STEP_ERROR * mdp.horizon * magnitudes / mdp.reward_scales

    has_outcomes = np.zeros(mdp.instances, bool)
    if mdp.outcomes is not None:
        has_outcomes = find_varying_instances(mdp.outcomes.probabilities, mdp.outcomes.rewards)
    rows_per_block = max(1, _BLOCK_SIZE // mdp.probabilities.shape[-1])
    divergences = np.full(shifts.shape, np.inf)
    for is_joint in np.unique(has_outcomes):
        rows = np.flatnonzero(is_included & (has_outcomes == is_joint)[:, None, None, None])
        for start in range(0, len(rows), rows_per_block):
            index = np.unravel_index(rows[start : start + rows_per_block], shifts.shape)
            instances = index[0]
            divergences[index] = minimize_divergence(
                *_gather_rows(mdp, next_values, max_next_values, index, is_joint),
                shifts=shifts[index] / mdp.reward_scales[instances],
                tolerances=tolerances[instances],
            )
    return divergences


def minimize_divergence(
    p: np.ndarray,
    advantages: np.ndarray,
    max_advantages: np.ndarray,
    means: np.ndarray | None,
    *,
    shifts: np.ndarray,
    tolerances: np.ndarray,
) -> np.ndarray:
    """Minimise kl(mean, mean + x) + KL(p, q), subject to x + q . advantages > shift.

    q may also put mass on a new outcome with the maximum advantage. Let z be the multiplier of the
    constraint, x the increase at which kl has the slope z, and y = shift - x. The minimum is

        kl(mean, mean + x) + sum p ln(1 + z (y - advantages))

    at the z where sum p (y - advantages) / (1 + z (y - advantages)) = 0, or where
    z (max_advantage - y) = 1 if that is smaller. z is found by bisection on its logarithm.

    Args:
        p: the probabilities of the outcomes, (N, B).
        advantages: the value of each outcome minus their mean, (N, B).
        max_advantages: the maximum over all outcomes that q may use, (N,).
        means: the means of Bernoulli rewards that are independent of the outcome, (N,). If None,
            x is 0.
        shifts: the positive gains, (N,).
        tolerances: a maximum gain within this distance of the shift does not exceed it, (N,).

    Returns:
        The minima, (N,). They are infinite where the maximum gain does not exceed the shift.
    """
    slack = max_advantages - shifts + (0 if means is None else 1 - means)
    is_feasible = slack > tolerances
    p, advantages, max_advantages, shifts, slack = (
        array[is_feasible] for array in (p, advantages, max_advantages, shifts, slack)
    )
    means = None if means is None else means[is_feasible]
    max_advantages = np.maximum(max_advantages, advantages.max(axis=-1))  # in spite of rounding

    # The lower limit follows from Pinsker's inequality. At the solution, neither mean + x nor y is
    # further than 1 / z from its maximum, which gives the upper one.
    low = shifts / (1 + (max_advantages - advantages.min(axis=-1)) ** 2)
    high = 2 / slack
    for _ in range(_BISECTION_STEPS):
        z = np.sqrt(low) * np.sqrt(high)
        transition_gains = shifts - _compute_reward_increases(means, z)
        residuals = transition_gains[:, None] - advantages
        with np.errstate(divide="ignore", invalid="ignore"):  # only where z is too high
            slopes = np.einsum("nb,nb->n", p, residuals / (1 + z[:, None] * residuals))
        is_too_low = (z * (max_advantages - transition_gains) < 1) & (slopes > 0)
        low = np.where(is_too_low, z, low)
        high = np.where(is_too_low, high, z)

    increases = _compute_reward_increases(means, low)
    residuals = (shifts - increases)[:, None] - advantages
    minima = (p * np.log1p(low[:, None] * residuals)).sum(axis=-1)
    if means is not None:
        for mass, change in ((means, increases), (1 - means, -increases)):
            minima -= mass * np.log1p(change / np.where(mass > 0, mass, 1))
    divergences = np.full(len(is_feasible), np.inf)
    divergences[is_feasible] = minima
    return divergences


def _compute_reward_increases(means: np.ndarray | None, z: np.ndarray) -> np.ndarray:
    """Return the x at which kl(mean, mean + x) has the slope z: a root of a quadratic, (N,)."""
    if means is None:
        return np.zeros(z.shape)
    variances = means * (1 - means)
    b = 1 - z * (1 - 2 * means)
    root_sum = np.sqrt(b**2 + 4 * z**2 * variances) + np.abs(b)
    # Each of the two forms of the root avoids cancellation for one sign of b.
    return np.divide(2 * z * variances, root_sum, out=root_sum / (2 * z), where=b > 0)


def _gather_rows(
    mdp: MDP,
    next_values: np.ndarray,
    max_next_values: np.ndarray,
    index: tuple[np.ndarray, ...],
    is_joint: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the positional arguments of `minimize_divergence` for the triples of `index`.

    With `is_joint`, an outcome is a pair of a next state and a reward. Otherwise it is a state.
    """
    instances, steps = index[0][:, None], index[1][:, None]
    arrays = (mdp.successors, mdp.probabilities, mdp.mean_rewards[..., None])
    if is_joint and mdp.outcomes is not None:
        arrays = mdp.outcomes.rows
    successors, p, rewards = (mdp.broadcast_steps(array)[index] for array in arrays)
    rewards = (rewards - mdp.reward_ranges[instances, 0]) / mdp.reward_scales[instances]
    rewards = np.clip(rewards, 0, 1)  # a range contains the rewards only up to rounding
    values = next_values[instances, steps, successors]
    advantages, max_advantages = _center_values(p, values, max_next_values[index[:2]])
    if not is_joint:
        return p, advantages, max_advantages, rewards[:, 0] if mdp.noise == "bernoulli" else None

    if mdp.noise == "bernoulli":  # each outcome has the reward 1 or 0
        p = np.hstack([p * rewards, p * (1 - rewards)])
        advantages = np.hstack([advantages, advantages])
        rewards = np.hstack([np.ones(rewards.shape), np.zeros(rewards.shape)])
    reward_advantages, max_reward_advantages = _center_values(p, rewards, np.ones(len(p)))
    return p, advantages + reward_advantages, max_advantages + max_reward_advantages, None


def _center_values(
    p: np.ndarray, values: np.ndarray, maxima: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the means under `p` from `values`, (N, B), and `maxima`, (N,). Padding becomes 0."""
    values = np.where(p > 0, values, 0)
    for _ in range(2):  # the second pass removes the rounding error, which may exceed a small gap
        means = (p * values).sum(axis=-1)
        values = np.where(p > 0, values - means[:, None], 0)
        maxima = maxima - means
    return values, maxima
