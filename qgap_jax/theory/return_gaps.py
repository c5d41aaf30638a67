"""The return gaps of Dann et al. (2021), computed by shortest paths over possible transitions."""

import numpy as np

from qgap_jax.mdp.model import MDP


def compute_min_arrival_costs(mdp: MDP, h: int, costs: np.ndarray) -> np.ndarray:
    """Compute, for each next state, the minimum cost of any (s, a) that can lead to it.

    Args:
        mdp: the MDP.
        h: the step of the transitions, counted from 0.
        costs: the cost of each (s, a), (I, S, A). Costs that are +inf or NaN are ignored.

    Returns:
        The minimum costs, (I, S). They are +inf where no (s, a) remains.
    """
    min_costs = np.full((mdp.instances, mdp.states), np.inf)
    is_included = costs < np.inf
    if mdp.dense:  # every (s, a) can lead to every state
        min_by_instance = costs.min(axis=(1, 2), where=is_included, initial=np.inf)
        return np.minimum(min_costs, min_by_instance[:, None])
    index = np.nonzero(is_included)
    instances = index[0]
    successors = mdp.broadcast_steps(mdp.successors)[:, h][index]
    flat_successors = successors + mdp.states * instances[:, None]
    is_possible = mdp.broadcast_steps(mdp.probabilities)[:, h][index] > 0
    edge_costs = np.where(is_possible, costs[index][:, None], np.inf)
    np.minimum.at(min_costs.reshape(-1), flat_successors.ravel(), edge_costs.ravel())
    return min_costs


def compute_return_gaps(mdp: MDP, gap: np.ndarray) -> np.ndarray:
    """Compute the return gap of each (h, s, a).

    Consider the episodes that visit (h, s, a), and take a suboptimal action at step h or earlier.
    Let C be the minimum, over policies, of their expected sum of gaps up to step h. The return gap
    is max(gap, C / H), or 0 if no policy has such episodes.

    C equals the cost of the shortest such path: no episode costs less, and the policy that follows
    that path, and is optimal elsewhere, never incurs more.

    Args:
        mdp: the MDP.
        gap: V* - Q*, (I, H, S, A), with NaN for an unavailable action.

    Returns:
        The return gaps, (I, H, S, A), with NaN for an unavailable action.
    """
    return_gap = np.empty(gap.shape)
    # For each state of step h: whether optimal actions alone can reach it, and the minimum positive
    # sum of gaps along a path to it.
    is_optimally_reachable = mdp.initial_probabilities > 0
    min_path_cost = np.full(is_optimally_reachable.shape, np.inf)
    for h in range(mdp.horizon):
        step_gap = gap[:, h]
        is_first_suboptimal = is_optimally_reachable[..., None] & (step_gap > 0)
        cost = step_gap + np.where(is_first_suboptimal, 0, min_path_cost[..., None])
        return_gap[:, h] = np.where(np.isinf(cost), 0, np.maximum(step_gap, cost / mdp.horizon))

        is_on_optimal_path = is_optimally_reachable[..., None] & (step_gap == 0)
        optimal_cost = np.where(is_on_optimal_path, 0, np.inf)
        is_optimally_reachable = compute_min_arrival_costs(mdp, h, optimal_cost) == 0
        min_path_cost = compute_min_arrival_costs(mdp, h, cost)
    return return_gap
