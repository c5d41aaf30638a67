"""The three definitions of regret, each as a sum of one term for each step of an episode.

gaps:      the sum of the gaps V*_h(s_h) - Q*_h(s_h, a_h) along the trajectory
policy:    V*_1(s_1) - V^pi_1(s_1), for the policy pi of the episode
realised:  V*_1(s_1) minus the sum of the rewards received
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.lane.environment import Environment, gather_at_step
from qgap_jax.lane.indexing import Index, gather_tables

REGRET_DEFINITIONS = ("gaps", "policy", "realised")


def compute_step_regret(
    definition: str,
    environment: Environment,
    instance: Array,
    h: Array,
    s: Array,
    a: Array,
    reward: Array,
    suboptimality: Array | None,
) -> Array:
    """Compute one step's term of an episode's regret.

    Args:
        definition: one of `REGRET_DEFINITIONS`.
        environment: the MDP's tables, built for `definition`.
        instance: the index of the instance in `environment`.
        h: the step, counted from 0.
        s: the state.
        a: the action taken.
        reward: the normalised reward received.
        suboptimality: V* - V^pi at the episode's initial state. Required only for "policy".

    Returns:
        A scalar, in units of unnormalised rewards.
    """
    if definition == "gaps":
        return gather_at_step(environment.gap, instance, h, s, a)
    if definition == "policy":
        assert suboptimality is not None
        return jnp.where(h == 0, suboptimality, 0)
    optimal_value = jnp.where(h == 0, gather_tables(environment.initial_value, instance, s), 0)
    return (optimal_value - reward) * gather_tables(environment.reward_scale, instance)


def compute_suboptimality(
    environment: Environment,
    instance: Array,
    h: Index,
    s: Array,
    action: Array,
    epsilon: Array | None,
    next_suboptimality: Array,
) -> Array:
    """Compute V*_h(s) - V^pi_h(s), by one step of backward induction.

    It is computed as the expected sum of the gaps, so rounding cannot make it negative.

    Args:
        environment: the MDP's tables, including those that evaluate policies.
        instance: the index of the instance in `environment`.
        h: the step, counted from 0.
        s: the state.
        action: the action that pi takes unless it explores.
        epsilon: the probability that pi takes a uniformly random available action. None for 0.
        next_suboptimality: V* - V^pi at step h + 1, (S,).

    Returns:
        A scalar, in units of unnormalised rewards.
    """

    def evaluate_action(a: Array) -> Array:
        """Return V*_h(s) - Q^pi_h(s, a)."""
        expectation = compute_expectation(environment, instance, h, s, a, next_suboptimality)
        return gather_at_step(environment.gap, instance, h, s, a) + expectation

    if epsilon is None:
        return evaluate_action(action)
    action_count = environment.gap.shape[-1]
    by_action = jax.vmap(evaluate_action)(lax.iota(jnp.int32, action_count))
    available = gather_at_step(environment.available, instance, h, s)
    uniform_mean = by_action.mean(where=available)
    return (1 - epsilon) * evaluate_action(action) + epsilon * uniform_mean


def compute_expectation(
    environment: Environment, instance: Array, h: Index, s: Array, a: Array, values: Array
) -> Array:
    """Return the mean of `values`, (S,), over the next state of (h, s, a)."""
    successors = gather_at_step(environment.successor, instance, h, s, a)
    successor_values = values if successors is None else gather_tables(values, successors)
    probabilities = gather_at_step(environment.probability, instance, h, s, a)
    return (probabilities * successor_values).sum()
