"""The tables of an MDP in the form in which a lane reads them, and sampling from those tables."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from qgap_jax.agents.base import PyTree, Task
from qgap_jax.lane import alias_sampling, prng
from qgap_jax.lane.indexing import Index, gather_tables
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import Solution, find_reachable_states
from qgap_jax.utils import jax_compat, validation
from qgap_jax.utils.alignment import align_array, allocate_aligned
from qgap_jax.utils.resources import run_in_threads

_ALIAS_BLOCK_SIZE = 2**15  # alias entries built at once, few enough to fit in the CPU cache


class Environment(NamedTuple):
    """The tables of one or more MDP instances. A table that the run does not need is None.

    The tables are built as NumPy arrays, and are traced inside a lane. Each has a leading instance
    axis, which the shapes below omit. L is H, or 1 if the MDP is stationary. B is the maximum
    number of successors of any (h, s, a), and C that of (next state, reward) outcomes. "Normalised"
    means that mean rewards are in [0, 1].
    """

    initial_alias_table: np.ndarray  # (S,) uint64: the alias table of the initial state
    alias_table: np.ndarray  # (L, S, A, B) uint64: the alias table of each next state
    column_count: np.ndarray  # () uint32: how many columns of the alias table the instance uses
    reward: np.ndarray  # (L, S, A): the normalised mean reward
    gap: np.ndarray  # (H, S, A): V* - Q*, unnormalised; 0 for an unavailable action

    # If rewards depend on the next state, the alias table has C columns, and selects from these:
    outcome_state: np.ndarray | None = None  # (L, S, A, C) int32: the next state
    outcome_reward: np.ndarray | None = None  # (L, S, A, C): the normalised reward

    # If some actions are unavailable:
    available: np.ndarray | None = None  # (L, S, A) bool
    available_actions: np.ndarray | None = None  # (L, S, A) int32: all actions, available first
    available_action_count: np.ndarray | None = None  # (L, S) uint32

    # For regret="realised":
    initial_value: np.ndarray | None = None  # (S,): the normalised V* at the first step
    reward_scale: np.ndarray | None = None  # (): the width of the reward range

    # For regret="policy" and record="suboptimality", with a column for each successor:
    probability: np.ndarray | None = None  # (L, S, A, B)
    successor: np.ndarray | None = None  # (L, S, A, B) int32; None if column i is state i

    # For probes:
    optimal_q: np.ndarray | None = None  # (H, S, A): the normalised Q*
    reachable: np.ndarray | None = None  # (H, S) bool: whether any policy can reach the state
    initial_probability: np.ndarray | None = None  # (S,): only for record="suboptimality"

    # If the MDP has them:
    noise_std: np.ndarray | None = None  # (): of the normalised rewards' Gaussian noise
    features: np.ndarray | None = None  # (S, A, d)

    def validate_instance(self, instance: Index) -> tuple[Array, Array]:
        """Return `instance` as int32, or 0 if it is out of range, and whether it is in range.

        Raises:
            ValueError: if `instance` is concrete and out of range.
        """
        if not isinstance(instance, jax_compat.Tracer):
            validation.validate_integer("instance", instance, minimum=0, maximum=len(self.gap) - 1)
        index = jnp.asarray(instance).astype(jnp.int64)
        is_in_range = (index >= 0) & (index < len(self.gap))
        return jnp.where(is_in_range, index, 0).astype(jnp.int32), is_in_range

    def get_instance_table(self, table: np.ndarray | None, instance: Index) -> PyTree:
        """Return `table[instance]` broadcast to (H, S, A), or None if `table` is None."""
        if table is None:
            return None
        return jnp.broadcast_to(gather_tables(table, instance), self.gap.shape[1:])

    def sample_initial_state(self, instance: Index, bits: Array) -> Array:
        """Sample an instance's initial state, () int32, from 64 random bits."""
        state_count = self.initial_alias_table.shape[-1]
        entry = gather_tables(
            self.initial_alias_table, instance, prng.sample_integer(bits, state_count)
        )
        return alias_sampling.select_outcome(entry, bits, state_count)

    def sample_transition(
        self, instance: Index, h: Index, s: Array, a: Array, bits: Array
    ) -> tuple[Array, Array | None]:
        """Sample the next state.

        Args:
            instance: the index of the instance.
            h: the step, counted from 0.
            s: the state.
            a: the action taken.
            bits: random bits, () uint64.

        Returns:
            The next state, and the sampled column of `outcome_state`, both () int32. The column is
            None unless rewards depend on the next state.
        """
        column = prng.sample_integer(bits, gather_tables(self.column_count, instance))
        entry = gather_at_step(self.alias_table, instance, h, s, a, column)
        if self.outcome_state is None:
            state_count = self.initial_alias_table.shape[-1]
            return alias_sampling.select_outcome(entry, bits, state_count), None
        outcome = alias_sampling.select_outcome(entry, bits, self.outcome_state.shape[-1])
        return gather_at_step(self.outcome_state, instance, h, s, a, outcome), outcome

    def get_reward(
        self, instance: Index, h: Index, s: Array, a: Array, outcome: Array | None
    ) -> Array:
        """Return the normalised reward before noise. `outcome` is from `sample_transition`."""
        if outcome is None:
            return gather_at_step(self.reward, instance, h, s, a)
        return gather_at_step(self.outcome_reward, instance, h, s, a, outcome)

    def sample_action(self, instance: Index, h: Index, s: Array, bits: Array) -> Array:
        """Sample an available action of (h, s) uniformly, using the high half of `bits`."""
        if self.available_actions is None:
            return prng.sample_integer(bits, self.gap.shape[-1]).astype(np.int32)
        index = prng.sample_integer(
            bits, gather_at_step(self.available_action_count, instance, h, s)
        )
        return gather_at_step(self.available_actions, instance, h, s, index)


def gather_at_step(table: np.ndarray | None, instance: Index, h: Index, *index: Index) -> PyTree:
    """Return `table[instance, h, *index]`, with h = 0 if L = 1, or None if `table` is None."""
    if table is None:
        return None
    is_stationary = table.shape[1] == 1
    return gather_tables(table, instance, 0 if is_stationary else h, *index)


def build_environment(
    mdp: MDP,
    solution: Solution,
    regret: str,
    has_probes: bool,
    thread_count: int = 1,
    records_suboptimality: bool = False,
) -> Environment:
    """Build the tables that a run needs.

    Args:
        mdp: the MDP.
        solution: its solution, with a leading instance axis.
        regret: the run's definition of regret.
        has_probes: whether to include the tables that probes read.
        thread_count: the number of threads that build the alias tables.
        records_suboptimality: whether to include the tables that evaluate a policy.

    Returns:
        The environment, with aligned and C-contiguous NumPy arrays.
    """
    availability = mdp.availability
    transition_table, column_counts = _build_transition_alias_table(mdp, thread_count)
    initial_table = _build_alias_tables(
        outcomes=np.broadcast_to(np.arange(mdp.states), mdp.initial_probabilities.shape),
        probabilities=mdp.initial_probabilities,
        column_counts=np.full(mdp.instances, mdp.states),
        outcome_count=mdp.states,
        thread_count=thread_count,
    )
    environment = Environment(
        initial_alias_table=initial_table,
        alias_table=transition_table,
        column_count=column_counts.astype(np.uint32),
        reward=_normalize_rewards(mdp, mdp.mean_rewards),
        gap=_mask_unavailable(mdp, solution.gap),
        initial_probability=mdp.initial_probabilities if records_suboptimality else None,
        noise_std=None if mdp.noise_std is None else mdp.noise_std / mdp.reward_scales,
        features=mdp.feature_table,
    )
    if mdp.outcomes is not None:
        environment = environment._replace(
            outcome_state=mdp.outcomes.successors.astype(np.int32),
            outcome_reward=_normalize_rewards(mdp, mdp.outcomes.rewards),
        )
    if availability is not None:
        environment = environment._replace(
            available=availability,
            available_actions=np.argsort(~availability, kind="stable").astype(np.int32),
            available_action_count=availability.sum(axis=-1, dtype=np.uint32),
        )

    min_reward = mdp.reward_ranges[:, 0, None, None, None]
    min_return = min_reward * np.arange(mdp.horizon, 0, -1)[:, None, None]  # (I, H, 1, 1)
    scale = mdp.reward_scales[:, None, None, None]
    if regret == "realised":
        environment = environment._replace(
            initial_value=(solution.v[:, 0] - min_return[:, 0, 0]) / scale[:, 0, 0],
            reward_scale=mdp.reward_scales,
        )
    if regret == "policy" or records_suboptimality:
        environment = environment._replace(
            probability=mdp.probabilities,
            successor=None if mdp.dense else mdp.successors.astype(np.int32),
        )
    if has_probes:
        environment = environment._replace(
            optimal_q=_mask_unavailable(mdp, (solution.q - min_return) / scale),
            reachable=find_reachable_states(mdp),
        )
    return jax.tree.map(align_array, environment)


def make_abstract_environment(
    task: Task, has_unavailable_actions: bool, has_outcomes: bool
) -> Environment:
    """Return the shapes and dtypes of the tables of one sparse instance, with B = C = 2.

    Args:
        task: the source of (H, S, A).
        has_unavailable_actions: whether some actions are unavailable.
        has_outcomes: whether rewards depend on the next state.

    Returns:
        An environment of `jax.ShapeDtypeStruct`s, with the tables of every definition of regret and
        of the probes.
    """

    def make_table(dtype: DTypeLike, *shape: int) -> PyTree:
        return jax.ShapeDtypeStruct((1, *shape), dtype)

    horizon, states, actions = task.shape
    column_count = 2
    environment = Environment(
        initial_alias_table=make_table(np.uint64, states),
        alias_table=make_table(np.uint64, horizon, states, actions, column_count),
        column_count=make_table(np.uint32),
        reward=make_table(np.float64, horizon, states, actions),
        gap=make_table(np.float64, horizon, states, actions),
        initial_value=make_table(np.float64, states),
        reward_scale=make_table(np.float64),
        probability=make_table(np.float64, horizon, states, actions, column_count),
        successor=make_table(np.int32, horizon, states, actions, column_count),
        optimal_q=make_table(np.float64, horizon, states, actions),
        reachable=make_table(np.bool, horizon, states),
        initial_probability=make_table(np.float64, states),
    )
    if task.unbounded_rewards:
        environment = environment._replace(noise_std=make_table(np.float64))
    if task.feature_dimension is not None:
        features = make_table(np.float64, states, actions, task.feature_dimension)
        environment = environment._replace(features=features)
    if has_outcomes:
        environment = environment._replace(
            outcome_state=make_table(np.int32, horizon, states, actions, column_count),
            outcome_reward=make_table(np.float64, horizon, states, actions, column_count),
        )
    if has_unavailable_actions:
        environment = environment._replace(
            available=make_table(np.bool, horizon, states, actions),
            available_actions=make_table(np.int32, horizon, states, actions),
            available_action_count=make_table(np.uint32, horizon, states),
        )
    return environment


def _build_transition_alias_table(mdp: MDP, thread_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the alias tables of all transitions, and each instance's column count, (I,).

    Each instance samples among its own columns, so the other instances cannot affect its runs.
    """
    if mdp.outcomes is None:
        outcomes = mdp.successors
        probabilities = mdp.probabilities
        column_counts = mdp.successor_counts
        outcome_count = mdp.states
    else:
        probabilities = mdp.outcomes.probabilities
        column_counts = mdp.outcomes.outcome_counts
        outcome_count = probabilities.shape[-1]
        outcomes = np.broadcast_to(np.arange(outcome_count), probabilities.shape)
    tables = _build_alias_tables(
        outcomes, probabilities, column_counts, outcome_count, thread_count
    )
    return tables, column_counts


def _build_alias_tables(
    outcomes: np.ndarray,
    probabilities: np.ndarray,
    column_counts: np.ndarray,
    outcome_count: int,
    thread_count: int,
) -> np.ndarray:
    """Apply `alias_sampling.build_tables` to arrays (I, ..., B), in parallel blocks of rows."""
    shape = probabilities.shape
    row_length = shape[-1]
    rows_per_instance = math.prod(shape[1:-1])
    rows_per_block = max(1, _ALIAS_BLOCK_SIZE // row_length)
    outcomes = outcomes.reshape(-1, row_length)
    probabilities = probabilities.reshape(-1, row_length)
    row_count = len(probabilities)
    tables = allocate_aligned(probabilities.shape, np.uint64)

    def build_block(start: int) -> None:
        stop = min(start + rows_per_block, row_count)
        instances = np.arange(start, stop) // rows_per_instance
        tables[start:stop] = alias_sampling.build_tables(
            outcomes[start:stop], probabilities[start:stop], column_counts[instances], outcome_count
        )

    run_in_threads(build_block, range(0, row_count, rows_per_block), thread_count)
    return tables.reshape(shape)


def _normalize_rewards(mdp: MDP, rewards: np.ndarray) -> np.ndarray:
    """Map `rewards`, (I, ...), from each instance's reward range to [0, 1]."""
    broadcast_shape = (-1,) + (1,) * (rewards.ndim - 1)
    normalised = allocate_aligned(rewards.shape, np.float64)
    np.subtract(rewards, mdp.reward_ranges[:, 0].reshape(broadcast_shape), out=normalised)
    normalised /= mdp.reward_scales.reshape(broadcast_shape)
    return normalised.clip(0, 1, out=normalised)


def _mask_unavailable(mdp: MDP, table: np.ndarray) -> np.ndarray:
    """Replace the NaNs of unavailable actions in `table`, (I, H, S, A), by 0."""
    if mdp.availability is None:
        return table
    return np.where(mdp.availability, table, 0)
