"""What the clients of a `FederatedAgent` accumulate during a round, and how a visit changes it.

The field names are keys in checkpoints, and must not change.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.array_ops import contains_nan
from qgap_jax.agents.base import PyTree, Step, Visit, as_float64
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.lane.indexing import Index, gather_tables, scatter_tables
from qgap_jax.lane.state import RoundAccumulators


class RoundTables(NamedTuple):
    """The current round. The policy is constant in it, so no table has an action axis.

    Attributes:
        messages: the agent's message for each state, a pytree of arrays (H, S, ...).
        start_count: the visits to each state before the round, (H, S).
        round_count: those during the round, (H, S).
        client_counts: `start_count` plus each client's visits during the round, (H, S, M). A value
            from an earlier round is at most `start_count`, and means no visits. So the end of a
            round resets nothing here, and its cost does not grow with M.
        visited_states: each step's states in the order of their first visits in the round, (H, S)
            int32. Only the first `RoundAccumulators.visited_state_count` are meaningful.
    """

    messages: PyTree
    start_count: Array
    round_count: Array
    client_counts: Array
    visited_states: Array


class RoundUpdate(NamedTuple):
    """The change that one visit makes to `RoundTables`. The arrays are scalars.

    Attributes:
        message: the new message of the visited state.
        round_count: its new `round_count`.
        client: the visit's client, int32.
        client_count: that client's new element of `client_counts`.
        list_index: where a first visit is stored in `visited_states`, int32.
        accumulators: the step's new accumulators.
        has_nan: whether the agent computed a NaN.
    """

    message: PyTree
    round_count: Array
    client: Array
    client_count: Array
    list_index: Array
    accumulators: RoundAccumulators
    has_nan: Array


def initialize_row(agent: FederatedAgent, step: Step) -> RoundTables:
    """Return the tables of one state before any visit, without the axes (H, S)."""
    return RoundTables(
        messages=as_float64(agent.start_message(step)),
        start_count=jnp.float64(0),
        round_count=jnp.float64(0),
        client_counts=jnp.zeros(agent.clients),
        visited_states=jnp.int32(0),
    )


def compute_update(
    agent: FederatedAgent,
    step: Step,
    tables: RoundTables,
    accumulators: RoundAccumulators,
    h: Index,
    visit: Visit,
) -> RoundUpdate:
    """Add one visit to its state's message, and test whether it ends the round.

    Args:
        agent: the agent.
        step: the step of the visit, as the agent sees it.
        tables: the lane's complete tables.
        accumulators: those of that step.
        h: the index of that step, counted from 0.
        visit: the visit to learn from, without the counts of the round.

    Returns:
        The input of `apply_update`.
    """
    s = visit.state
    client = lax.rem(visit.episode.astype(jnp.uint64), jnp.uint64(agent.clients)).astype(jnp.int32)
    start_count = gather_tables(tables.start_count, h, s)
    round_count = gather_tables(tables.round_count, h, s) + 1
    client_count = gather_tables(tables.client_counts, h, s, client)
    client_count = jnp.where(client_count > start_count, client_count, start_count) + 1
    visit = visit._replace(round_count=round_count, client_count=client_count - start_count)
    message = as_float64(agent.learn(gather_tables(tables.messages, h, s), visit, step))

    list_index = clip_index(accumulators.visited_state_count, step.states)
    accumulators = accumulators._replace(
        should_end=accumulators.should_end | agent.ends_round(message, visit, step),
        visited_state_count=accumulators.visited_state_count + (round_count == 1),
    )
    return RoundUpdate(
        message=message,
        round_count=round_count,
        client=client,
        client_count=client_count,
        list_index=list_index,
        accumulators=accumulators,
        has_nan=contains_nan(message),
    )


def apply_update(tables: RoundTables, update: RoundUpdate, h: Index, s: Array) -> RoundTables:
    """Return `tables` with `update` scattered at (h, s), which are scalars or arrays (H,)."""
    return tables._replace(
        messages=scatter_tables(tables.messages, update.message, h, s),
        round_count=scatter_tables(tables.round_count, update.round_count, h, s),
        client_counts=scatter_tables(
            tables.client_counts, update.client_count, h, s, update.client
        ),
        visited_states=scatter_tables(
            tables.visited_states, s, h, update.list_index, mask=update.round_count == 1
        ),
    )


def clip_index(index: Array, size: int) -> Array:
    """Force an int32 index from a user's state into [0, `size`), as a kernel checks no bounds."""
    return jnp.minimum(index.astype(jnp.uint32), size - 1).astype(jnp.int32)
