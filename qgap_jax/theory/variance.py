"""The variances in the regret bounds of Dann et al. (2021) and Chen et al. (2025)."""

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import Solution
from qgap_jax.theory.return_gaps import compute_min_arrival_costs

_MIN_OCCUPANCY = 1e-200  # conditioning on a less probable state would be affected by underflow


def compute_step_variances(mdp: MDP, solution: Solution) -> np.ndarray:
    """Return Var(reward) + Var(V*(next state)), (I, H, S, A). NaN for an unavailable action."""
    variance = np.where(np.isnan(solution.gap), np.nan, 0.0)
    if mdp.noise == "bernoulli":  # the mean determines the variance, even if there are outcomes
        low, high = mdp.reward_ranges.T.reshape(2, -1, 1, 1, 1)
        variance += np.maximum((mdp.mean_rewards - low) * (high - mdp.mean_rewards), 0)
    elif mdp.outcomes is not None:
        probabilities = mdp.outcomes.probabilities
        # Subtracting the first reward makes the variance of a constant reward exactly 0.
        deviations = mdp.outcomes.rewards - mdp.outcomes.rewards[..., :1]
        deviations -= (probabilities * deviations).sum(axis=-1, keepdims=True)
        variance += (probabilities * deviations**2).sum(axis=-1)
    if mdp.noise_std is not None:  # Gaussian noise is independent of the transition
        variance += mdp.noise_std**2
    for h in range(mdp.horizon - 1):
        next_values = solution.v[:, h + 1]
        # A large common offset would cause catastrophic cancellation.
        next_values = next_values - next_values.min(axis=1, keepdims=True)
        second_moment = mdp.compute_expectation(h, next_values**2)
        mean = mdp.compute_expectation(h, next_values)
        variance[:, h] += np.maximum(second_moment - mean**2, 0)
    return variance


def bound_conditional_variance(mdp: MDP, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bound the maximum conditional total variance of Chen et al. from both sides.

    That quantity is the expected sum of `variance` over an episode, given that the episode visits
    state s at step h, maximised over all policies, h and s.

    The sum from step h on is maximised exactly, by backward induction. The sum before step h is a
    ratio of two expectations, which induction cannot maximise. Its maximum is at most the largest
    sum along any path to s. It is at least the smallest such sum, and at least its value under the
    policy that maximises the total variance.

    Args:
        mdp: the MDP.
        variance: the result of `compute_step_variances`, (I, H, S, A).

    Returns:
        The lower and the upper bound, each (I,).
    """
    variance_to_go, policy = _maximize_variance_to_go(mdp, variance)

    # For each state of step h, (I, S): the extreme sums of the variances along a path to it ...
    min_path_sum = np.where(mdp.initial_probabilities > 0, 0, np.inf)
    max_path_sum = -min_path_sum
    # ... and under `policy`, its probability, and that times the conditional mean of the sum.
    occupancy = mdp.initial_probabilities
    weighted_sum = np.zeros(min_path_sum.shape)

    lower = np.zeros(mdp.instances)
    upper = np.zeros(mdp.instances)
    for h in range(mdp.horizon):
        attainable_sum = np.divide(
            weighted_sum, occupancy, out=min_path_sum.copy(), where=occupancy > _MIN_OCCUPANCY
        )
        is_reachable = min_path_sum < np.inf
        attainable_total = attainable_sum + variance_to_go[h]
        lower = np.maximum(lower, attainable_total.max(axis=1, where=is_reachable, initial=0))
        upper = np.maximum(upper, (max_path_sum + variance_to_go[h]).max(axis=1))

        step_variance = variance[:, h]
        min_path_sum = compute_min_arrival_costs(mdp, h, min_path_sum[..., None] + step_variance)
        max_path_sum = -compute_min_arrival_costs(mdp, h, -max_path_sum[..., None] - step_variance)
        policy_variance = np.take_along_axis(step_variance, policy[h, ..., None], axis=-1)[..., 0]
        weighted_sum += occupancy * policy_variance
        occupancy = _propagate_mass(mdp, h, policy[h], occupancy)
        weighted_sum = _propagate_mass(mdp, h, policy[h], weighted_sum)
    return np.minimum(lower, upper), upper


def _maximize_variance_to_go(mdp: MDP, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum expected sum of `variance`, (H + 1, I, S), and its policy, (H, I, S)."""
    variance_to_go = np.zeros((mdp.horizon + 1, mdp.instances, mdp.states))
    policy = np.empty((mdp.horizon, mdp.instances, mdp.states), np.intp)
    for h in reversed(range(mdp.horizon)):
        totals = variance[:, h] + mdp.compute_expectation(h, variance_to_go[h + 1])
        totals = np.nan_to_num(totals, nan=-1)  # an unavailable action is never selected
        policy[h] = totals.argmax(axis=-1)
        variance_to_go[h] = totals.max(axis=-1)
    return variance_to_go, policy


def _propagate_mass(mdp: MDP, h: int, actions: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Return the distribution of `mass`, (I, S), after taking `actions`, (I, S), at step h."""
    instances = np.arange(mdp.instances)[:, None]
    index = (instances, h, np.arange(mdp.states), actions)
    flat_successors = mdp.broadcast_steps(mdp.successors)[index] + mdp.states * instances[..., None]
    weights = mdp.broadcast_steps(mdp.probabilities)[index] * mass[..., None]
    next_mass = np.bincount(flat_successors.ravel(), weights.ravel(), minlength=mass.size)
    return next_mass.reshape(mass.shape)
