"""Exact computations that demonstrate the two defects that the paper finds in AMB's analysis."""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from numpy.typing import ArrayLike

from qgap_jax.agents.base import Task, Visit, as_float64
from qgap_jax.agents.model_free.hoeffding import Bounds, ULCBHoeffding
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import Solution, solve_instances
from qgap_jax.results.dataset import STATE_ACTION_DIMENSIONS, make_state_action_coords
from qgap_jax.utils import validation
from qgap_jax.utils.jax_config import use_host_float64

_MAX_TARGET_COUNT = 20_000  # the weighted sums take quadratic time
_PEAK_BYTES_PER_ENTRY = 64  # eight float64 tables (I, H, S, A, H)


def weighted_sum_identity(agent: ULCBHoeffding, horizon: int, targets: ArrayLike) -> xr.Dataset:
    """Demonstrate the first defect: truncation breaks the identity behind the proof of optimism.

    One entry of the first step is updated with the agent's `learn`. Without truncation, U after t
    visits equals the sum over i of w_t^i (target_i + b_i), where
    w_t^i = eta_i prod_(i<j<=t) (1 - eta_j), plus the remaining weight times the initial value.

    Args:
        agent: a `ULCBHoeffding`, `RefinedAMB` or `AMB`.
        horizon: H.
        targets: the value of r + VU(s') at each visit, at most 20,000.

    Returns:
        A dataset with `upper`, `weighted_sum` and their difference `residual`, by `visit`.

    Raises:
        TypeError: if `agent` has another type.
        ValueError: if `agent` has a `failure_probability`, or another argument is out of range.
    """
    if not isinstance(agent, ULCBHoeffding):
        raise TypeError(
            f"agent must be a ULCBHoeffding, RefinedAMB or AMB, not {type(agent).__name__}."
        )
    if agent.failure_probability is not None:
        raise ValueError(
            f"failure_probability={agent.failure_probability} requires an MDP to determine iota. "
            "Pass iota= to the agent instead."
        )
    targets = np.asarray(targets, np.float64).ravel()
    validation.validate_integer("the number of targets", len(targets), maximum=_MAX_TARGET_COUNT)
    horizon = validation.validate_integer("horizon", horizon)
    step = Task(horizon=horizon, states=1, actions=1).get_step(1.0)
    counts = np.arange(1.0, len(targets) + 1)

    def update_entry(entry: Bounds, inputs: tuple[Array, Array]) -> tuple[Bounds, Array]:
        count, target = inputs
        visit = Visit(
            count=count,
            reward=jnp.float64(0),
            next_value=Bounds(target, target),
            decided=jnp.bool(False),
        )
        entry = agent.learn(entry, visit, step)
        return entry, entry.upper

    with use_host_float64():
        initial_entry = as_float64(agent.start(step))
        inputs = (jnp.asarray(counts), jnp.asarray(targets))
        upper = np.asarray(jax.lax.scan(update_entry, initial_entry, inputs)[1])
        step_sizes = jax.vmap(lambda t: agent.eta(t, step))(counts)
        bonuses = jax.vmap(lambda t: agent.bonus(t, step))(counts)
    terms = np.append(np.asarray(initial_entry.upper), targets + np.asarray(bonuses))
    weighted_sums = _compute_weighted_sums(terms, np.asarray(step_sizes))
    variables = {
        "upper": ("visit", upper),
        "weighted_sum": ("visit", weighted_sums),
        "residual": ("visit", upper - weighted_sums),
    }
    return xr.Dataset(variables, coords={"visit": counts.astype(int)})


def multi_step_means(mdp: MDP, decided: ArrayLike, policy: ArrayLike | None = None) -> xr.Dataset:
    """Demonstrate the second defect: the multi-step estimate's parts depend on its stopping step.

    From (h, s, a), the estimate sums the rewards until the first undecided state, and adds V* of
    that state. `stop` is the step of that state, counted from 0, or H if there is none.

    Args:
        mdp: the MDP.
        decided: whether each state is decided, (H, S) or (I, H, S).
        policy: the remaining action of each decided state, (H, S) or (I, H, S). By default an
            optimal action.

    Returns:
        A dataset with these variables by (instance, step, state, action), and the first three also
        by `stop`. All are NaN for an unavailable action.

        probability: the probability of stopping at that step.
        reward_given_stop, value_given_stop: the conditional means of the two parts. NaN if the
            probability is 0.
        reward, value: their unconditional means.
        bias: reward + value - Q*, which is 0 if `policy` is optimal in the decided states.

    Raises:
        ValueError: if a shape is wrong, or `policy` contains an invalid or unavailable action.
        MemoryError: if the tables would not fit in memory.
    """
    solution = solve_instances(mdp)
    if policy is None:
        policy = np.nanargmin(solution.gap, axis=-1)
    is_decided, policy = _validate_decided_policy(mdp, solution, decided, policy)
    validation.check_memory(
        _PEAK_BYTES_PER_ENTRY * solution.q.size * mdp.horizon,
        "multi_step_means",
        "use a shorter horizon",
    )

    moments = _compute_stopped_moments(mdp, solution, is_decided, policy)
    moments[:, np.isnan(solution.gap)] = np.nan
    probability, stopped_reward, stopped_value = moments
    positive_probability = np.where(probability > 0, probability, np.nan)
    reward = stopped_reward.sum(axis=-1)
    value = stopped_value.sum(axis=-1)

    table_dimensions = ("instance", *STATE_ACTION_DIMENSIONS)
    stop_dimensions = (*table_dimensions, "stop")
    variables = {
        "probability": (stop_dimensions, probability),
        "reward_given_stop": (stop_dimensions, stopped_reward / positive_probability),
        "value_given_stop": (stop_dimensions, stopped_value / positive_probability),
        "reward": (table_dimensions, reward),
        "value": (table_dimensions, value),
        "bias": (table_dimensions, reward + value - solution.q),
    }
    coords = make_state_action_coords(mdp) | {"stop": np.arange(1, mdp.horizon + 1)}
    return xr.Dataset(variables, coords)


def _compute_weighted_sums(terms: np.ndarray, step_sizes: np.ndarray) -> np.ndarray:
    """Return sum_(i<=t) w_t^i terms[i] for each t >= 1. `terms[0]` is the initial value."""
    weights = np.ones(1)
    weighted_sums = []
    for step_size in step_sizes:
        weights = np.append(weights * (1 - step_size), step_size)
        weighted_sums.append(weights @ terms[: len(weights)])
    return np.array(weighted_sums)


def _validate_decided_policy(
    mdp: MDP, solution: Solution, decided: ArrayLike, policy: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Validate the arguments of `multi_step_means`, and broadcast them to (I, H, S)."""
    shape = solution.v.shape
    policy = np.asarray(policy)
    for name, table in (("decided", np.asarray(decided)), ("policy", policy)):
        if table.shape not in (shape, shape[1:]):
            raise ValueError(f"{name} must have the shape {shape[1:]}, not {table.shape}")
    if policy.dtype.kind not in "iu" or policy.min() < 0 or policy.max() >= mdp.actions:
        raise ValueError(f"policy must contain integer actions from 0 to {mdp.actions - 1}.")
    policy = np.broadcast_to(policy, shape)
    is_decided = np.broadcast_to(np.asarray(decided, bool), shape)
    policy_gap = np.take_along_axis(solution.gap, policy[..., None], axis=-1)[..., 0]
    invalid_indices = np.argwhere(is_decided & np.isnan(policy_gap))
    if len(invalid_indices) > 0:
        instance, h, s = invalid_indices[0]
        raise ValueError(
            f"policy selects action {policy[instance, h, s]} in the decided state {s} at step {h}, "
            f"but that action is not available in instance {instance}."
        )
    return is_decided, policy


def _compute_stopped_moments(
    mdp: MDP, solution: Solution, is_decided: np.ndarray, policy: np.ndarray
) -> np.ndarray:
    """Return P(stop), E[rewards; stop] and E[V*; stop], as an array (3, I, H, S, A, H).

    The last axis is `stop - 1`. Each value of `stop` takes one backward induction from that step.
    """
    horizon = mdp.horizon
    probability_index, reward_index, value_index = range(3)
    moments = np.zeros((3, *solution.q.shape, horizon))
    for stop in range(1, horizon + 1):
        state_moments = np.zeros((3, mdp.instances, mdp.states))  # of the states of step h + 1
        if stop == horizon:
            state_moments[probability_index] = 1
        else:
            state_moments[probability_index] = ~is_decided[:, stop]
            state_moments[value_index] = state_moments[probability_index] * solution.v[:, stop]
        for h in reversed(range(stop)):
            action_moments = np.stack([mdp.compute_expectation(h, row) for row in state_moments])
            action_moments[reward_index] += _compute_stopped_rewards(
                mdp, h, state_moments[probability_index], action_moments[probability_index]
            )
            moments[:, :, h, ..., stop - 1] = action_moments
            # An estimate from an earlier step continues only through the decided states.
            actions = policy[None, :, h, :, None]
            policy_moments = np.take_along_axis(action_moments, actions, axis=-1)[..., 0]
            state_moments = policy_moments * is_decided[:, h]
    return moments


def _compute_stopped_rewards(
    mdp: MDP, h: int, stop_by_next_state: np.ndarray, stop_by_action: np.ndarray
) -> np.ndarray:
    """Return E[reward of step h; stop], (I, S, A), from P(stop | s') and P(stop | s, a)."""
    if mdp.outcomes is None:
        return mdp.broadcast_steps(mdp.mean_rewards)[:, h] * stop_by_action
    successors = mdp.broadcast_steps(mdp.outcomes.successors)[:, h]
    probabilities = mdp.broadcast_steps(mdp.outcomes.probabilities)[:, h]
    rewards = mdp.broadcast_steps(mdp.outcomes.rewards)[:, h]
    instances = np.arange(mdp.instances)[:, None, None, None]
    return (probabilities * rewards * stop_by_next_state[instances, successors]).sum(axis=-1)
