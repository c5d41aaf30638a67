"""Exact optimal values, policy values and reachability, by dynamic programming in float64."""

from typing import NamedTuple

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.rounding import zero_rounding_gaps
from qgap_jax.mdp.traced import TracedMDP
from qgap_jax.utils import validation
from qgap_jax.utils.resources import run_in_threads

_BLOCK_SIZE = 2**17  # transitions processed at once, so that they fit in the CPU cache
_BYTES_PER_STATE_ACTION = 24  # Q*, the gap and, at most, V*


class Solution(NamedTuple):
    """Unnormalised optimal values. Each array has a leading instance axis if the MDP has one."""

    q: np.ndarray  # (H, S, A); -inf for a missing action
    v: np.ndarray  # (H, S)
    gap: np.ndarray  # (H, S, A): v - q; exactly 0 for an optimal action, NaN for a missing one


def solve(mdp: MDP | TracedMDP) -> Solution:
    """Compute Q*, V* and the gaps by backward induction.

    Args:
        mdp: the MDP to solve.

    Returns:
        The solution. A gap within the rounding error of the input and the sums is set to 0.

    Raises:
        TypeError: if `mdp` is not an `MDP`.
        MemoryError: if the solution does not fit in memory.
    """
    if isinstance(mdp, TracedMDP):
        return Solution(*map(mdp.unbatch, mdp.compute_on_host(solve_instances)))
    return Solution(*map(mdp.unbatch, solve_instances(mdp)))


def solve_instances(mdp: MDP, thread_count: int = 1) -> Solution:
    """Compute the solution as `solve` does, but always with an instance axis.

    Args:
        mdp: the MDP to solve.
        thread_count: the number of threads among which the instances are divided.

    Returns:
        Q* and the gaps, (I, H, S, A), and V*, (I, H, S).
    """
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}")
    rewards = mdp.broadcast_steps(mdp.mean_rewards)
    validation.check_memory(
        _BYTES_PER_STATE_ACTION * rewards.size,
        "the solution",
        "reduce the horizon or the number of instances",
    )
    q = np.empty(rewards.shape)
    v = np.empty(rewards.shape[:-1])
    gap = np.empty(rewards.shape)
    instances_per_block = max(1, _BLOCK_SIZE // mdp.probabilities[0, 0].size)

    def solve_block(start: int) -> None:
        block = slice(start, start + instances_per_block)
        output = Solution(q=q[block], v=v[block], gap=gap[block])
        _run_backward_induction(mdp, block, rewards[block], output)

    run_in_threads(solve_block, range(0, mdp.instances, instances_per_block), thread_count)
    if mdp.availability is not None:  # so far, a missing action was a copy of an available one
        is_missing = mdp.broadcast_steps(~mdp.availability)
        q[is_missing] = -np.inf
        gap[is_missing] = np.nan
    return Solution(q=q, v=v, gap=gap)


def compute_policy_values(mdp: MDP, policies: np.ndarray) -> np.ndarray:
    """Compute the exact expected return of deterministic policies from the initial distribution.

    Args:
        mdp: the MDP.
        policies: integer actions, (agents, I, seeds, H, S).

    Returns:
        The unnormalised returns, (agents, I, seeds). Each is bit-identical to the return computed
        for its policy and instance alone.

    Raises:
        ValueError: if `policies` has the wrong shape, or contains an invalid or missing action.
    """
    _validate_policies(mdp, policies)
    values = np.empty(policies.shape[:3])
    lane_successor_counts = np.broadcast_to(mdp.successor_counts[:, None], values.shape)
    for successor_count in np.unique(mdp.successor_counts):
        lanes = np.flatnonzero(lane_successor_counts == successor_count)
        lanes_per_block = max(1, _BLOCK_SIZE // (mdp.states * successor_count))
        for start in range(0, len(lanes), lanes_per_block):
            block = np.unravel_index(lanes[start : start + lanes_per_block], values.shape)
            _, instances, _ = block
            values[block] = _evaluate_policies(mdp, policies[block], instances, successor_count)
    return values


def find_reachable_states(mdp: MDP) -> np.ndarray:
    """Return whether any policy can reach each state at each step, (I, H, S)."""
    is_reachable = np.zeros((mdp.instances, mdp.horizon, mdp.states), bool)
    is_reachable[:, 0] = mdp.initial_probabilities > 0
    if mdp.dense:
        is_reachable[:, 1:] = True
        return is_reachable
    successors = mdp.broadcast_steps(mdp.successors)
    is_possible = mdp.broadcast_steps(mdp.probabilities > 0)
    for h in range(mdp.horizon - 1):
        transitions = np.nonzero(is_possible[:, h] & is_reachable[:, h, :, None, None])
        instances = transitions[0]
        is_reachable[instances, h + 1, successors[:, h][transitions]] = True
    return is_reachable


def _run_backward_induction(
    mdp: MDP, instances: slice, rewards: np.ndarray, output: Solution
) -> None:
    """Write the solution of `instances`, whose rewards are (I, H, S, A), into `output`."""
    q, v, gap = output
    next_values = np.zeros((len(rewards), mdp.states))
    for h in reversed(range(mdp.horizon)):
        q[:, h] = rewards[:, h] + mdp.compute_expectation(h, next_values, instances)
        next_values = q[:, h].max(axis=-1)
        v[:, h] = next_values
    np.subtract(v[..., None], q, out=gap)
    zero_rounding_gaps(mdp, instances, q, v, gap)


def _validate_policies(mdp: MDP, policies: np.ndarray) -> None:
    if (
        policies.ndim != 5
        or policies.shape[1] != mdp.instances
        or policies.shape[3:] != (mdp.horizon, mdp.states)
    ):
        raise ValueError(
            f"policies must have the shape (agents, {mdp.instances}, seeds, {mdp.horizon}, "
            f"{mdp.states}), not {policies.shape}"
        )
    if policies.dtype.kind not in "iu" or policies.min() < 0 or policies.max() >= mdp.actions:
        raise ValueError(f"policies must contain integer actions from 0 to {mdp.actions - 1}")


def _evaluate_policies(
    mdp: MDP, policies: np.ndarray, instances: np.ndarray, successor_count: int
) -> np.ndarray:
    """Return the values (N,) of policies (N, H, S) on instances (N,) with one successor count."""
    successors = mdp.successors[..., :successor_count]
    probabilities = mdp.probabilities[..., :successor_count]
    policy_indices = np.arange(len(policies))[:, None, None]
    values = np.zeros((len(policies), mdp.states))
    for h in reversed(range(mdp.horizon)):
        layer = h % mdp.mean_rewards.shape[1]
        rows = (instances[:, None], layer, np.arange(mdp.states), policies[:, h])
        if mdp.availability is not None and not mdp.availability[rows].all():
            raise ValueError(f"a policy takes an action that is not available, at step {h}")
        next_values = values[:, None] if mdp.dense else values[policy_indices, successors[rows]]
        values = mdp.mean_rewards[rows] + (probabilities[rows] * next_values).sum(axis=-1)
    return (mdp.initial_probabilities[instances] * values).sum(axis=-1)
