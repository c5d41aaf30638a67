"""The stage that ends a round of a `FederatedAgent`, and its two schedules.

After every M-th episode, if any step has requested it, each state that was visited in the round is
aggregated. The states are independent. `end_round` is the reference schedule, which masks the other
states. A kernel instead repeats `aggregate_last_visited_state`, so that a round costs at most one
aggregation for each of its visits, whatever S is.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.base import as_float64
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.lane import agent_tables, round_tables
from qgap_jax.lane.agent_tables import AgentTables, TableUpdate
from qgap_jax.lane.indexing import gather_tables, make_indices, scatter_tables
from qgap_jax.lane.round_tables import RoundTables
from qgap_jax.lane.stages import LaneStages
from qgap_jax.lane.state import Accumulators, ErrorFlag, LaneState, RoundAccumulators
from qgap_jax.utils import jax_compat


class Aggregation(NamedTuple):
    """The change that the end of a round makes at one state.

    Attributes:
        action: the action that the clients took, () int32.
        table_update: the change to the server's tables, whose `should_update` is not None.
        round_row: the state's `RoundTables` in the next round.
    """

    action: Array
    table_update: TableUpdate
    round_row: RoundTables


class FederatedStages(LaneStages):
    """The single-state functions of a lane whose agent is a `FederatedAgent`."""

    @property
    def federated_agent(self) -> FederatedAgent:
        """The agent, with the type that these stages require."""
        return cast(FederatedAgent, self.agent)

    def compute_aggregation(
        self, state: LaneState, should_end: Array, h: Array, s: Array
    ) -> Aggregation:
        """Aggregate the message of (h, s), if `should_end` and it was visited in this round."""
        agent = self.federated_agent
        step = self._make_step(h)
        tables: AgentTables = state.agent
        assert tables.round is not None
        old_row = gather_tables(tables._replace(round=None), h, s)
        a = old_row.policy
        start_count, round_count, message = gather_tables(
            (tables.round.start_count, tables.round.round_count, tables.round.messages), h, s
        )
        # The maxima change no visited state, and keep NaNs out of the derivatives of the others.
        count = jnp.maximum(gather_tables(state.visits, h, s, a), 1)
        entry = agent.aggregate(
            gather_tables(old_row.entries, a), message, count, jnp.maximum(round_count, 1), step
        )
        tie_keys = gather_tables(state.tie_keys, h, s)
        table_update = agent_tables.replace_entry(
            agent, step, old_row, a, as_float64(entry), tie_keys, should_end & (round_count > 0)
        )
        round_row = round_tables.initialize_row(agent, step)
        return Aggregation(
            action=a,
            table_update=table_update,
            round_row=round_row._replace(start_count=start_count + round_count),
        )

    def apply_aggregation(
        self, state: LaneState, h: Array, s: Array, aggregation: Aggregation
    ) -> LaneState:
        """Write the aggregations of the states (h, s), which are scalars or arrays."""
        update = aggregation.table_update
        tables = agent_tables.apply_update(state.agent, update, h, s, aggregation.action)
        assert tables.round is not None
        fields = {
            name: scatter_tables(
                getattr(tables.round, name),
                getattr(aggregation.round_row, name),
                *(h, s),
                mask=update.should_update,
            )
            for name in ("messages", "start_count", "round_count")
        }
        return state._replace(agent=tables._replace(round=tables.round._replace(**fields)))

    def aggregate_last_visited_state(
        self, state: LaneState, accumulators: Accumulators, h: Array
    ) -> tuple[Accumulators, LaneState]:
        """Remove one of the visited states of step h, and aggregate it.

        A kernel first sets `should_end` at all steps if any has it, and then repeats this stage
        until that flag is false. Without the flag, the stage has no effect.
        """
        assert accumulators.round is not None
        should_end, visited_state_count, completed_rounds = accumulators.round
        state_count = self.task.states
        list_index = round_tables.clip_index(visited_state_count - 1, state_count)
        s = gather_tables(state.agent.round.visited_states, h, list_index)
        s = round_tables.clip_index(s, state_count)
        aggregation = self.compute_aggregation(state, should_end, h, s)
        update = aggregation.table_update
        accumulators = _add_flags(accumulators, update.has_nan, update.has_switched)
        round_accumulators = RoundAccumulators(
            should_end=should_end & (list_index > 0),
            visited_state_count=jnp.where(should_end, list_index, visited_state_count),
            completed_rounds=completed_rounds + (should_end & (list_index == 0)),
        )
        state = self.apply_aggregation(state, h, s, aggregation)
        return accumulators._replace(round=round_accumulators), state

    def end_round(self, state: LaneState) -> LaneState:
        """End the round if that is due. `state.episode` is the number of completed episodes."""
        state = jax_compat.cast_varying_like(state, state)  # as both branches must return
        old = state.tally.round
        assert old is not None
        should_end = old.should_end.any() & (state.episode % self.federated_agent.clients == 0)

        def aggregate_states() -> LaneState:
            horizon, state_count, _ = self.task.shape
            h, s = jnp.meshgrid(make_indices(horizon), make_indices(state_count), indexing="ij")
            compute_aggregation = self.bind_stage(self.compute_aggregation, state, should_end)
            aggregation = jax.vmap(jax.vmap(compute_aggregation))(h, s)
            update = aggregation.table_update
            tally = _add_flags(state.tally, update.has_nan.any(1), update.has_switched.sum(1))
            round_accumulators = RoundAccumulators(
                should_end=jnp.zeros_like(old.should_end),
                visited_state_count=jnp.zeros_like(old.visited_state_count),
                completed_rounds=old.completed_rounds + 1,
            )
            next_state = self.apply_aggregation(state, h, s, aggregation)
            next_state = next_state._replace(tally=tally._replace(round=round_accumulators))
            return jax_compat.cast_varying_like(next_state, state)

        return lax.cond(should_end, aggregate_states, lambda: state)


def _add_flags(accumulators: Accumulators, has_nan: Array, switch_count: Array) -> Accumulators:
    """Return `accumulators` with the error flag for `has_nan`, and `switch_count` added."""
    faults = accumulators.faults
    return accumulators._replace(
        faults=jnp.where(has_nan, faults | ErrorFlag.NAN.value, faults),
        changed=jax.tree.map(lambda changed: changed + switch_count, accumulators.changed),
    )
