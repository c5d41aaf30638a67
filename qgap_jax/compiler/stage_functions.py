"""The function that is traced for each `Stage`. Each only connects the lane's own stages."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import PyTree
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.compiler.stage_inputs import StageInputs
from qgap_jax.lane.environment import gather_at_step
from qgap_jax.lane.indexing import gather_tables, make_indices, scatter_tables
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.linear_stages import RegressionStage
from qgap_jax.lane.linear_tables import LinearTables, write_regression
from qgap_jax.lane.planning_tables import EmpiricalModel, PlanningTables, get_layer
from qgap_jax.lane.state import LaneState

# Returns the stage's outputs, and the state after its stores.
type StageFunction = Callable[[LaneProgram, LaneState, StageInputs], tuple[PyTree, LaneState]]


def trace_initialize(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.INITIALIZE`."""
    h, s = inputs.h, inputs.s
    tie_keys = lane.sample_tie_keys(state.stream, h, s)
    state = state._replace(tie_keys=scatter_tables(state.tie_keys, tie_keys, h, s))
    if isinstance(lane.agent, PlanningAgent):
        return jnp.int32(0), state._replace(agent=_initialize_planning_row(lane, state, h, s))
    if isinstance(lane.agent, LinearAgent):
        available = gather_at_step(lane.environment.available, state.instance, h, s)
        candidates = scatter_tables(state.agent.candidates, available, h, s)
        return jnp.int32(0), state._replace(agent=state.agent._replace(candidates=candidates))
    row, error_flags = lane.initialize_agent_tables(state.instance, h, s, tie_keys)
    return jnp.asarray(error_flags), state._replace(agent=scatter_tables(state.agent, row, h, s))


def trace_reset(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.RESET`."""
    return lane.reset_episode(state), state


def trace_rollout(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.ROLLOUT`."""
    noise = lane.sample_noise(state, inputs.h)
    return lane.step_environment(state, inputs.accumulators, inputs.h, noise, inputs.carry), state


def trace_bootstrap(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.BOOTSTRAP`."""
    value = lane.propagate_bootstrap_value(
        state, inputs.h, inputs.transition, inputs.bootstrap_value
    )
    return value, state


def trace_suboptimality(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.SUBOPTIMALITY`."""
    return lane.compute_suboptimality(state, inputs.h, inputs.s, inputs.next_suboptimality), state


def trace_update(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.UPDATE`."""
    step_result = lane.compute_step_result(
        state,
        inputs.accumulators,
        inputs.h,
        inputs.transition,
        inputs.bootstrap_value,
        inputs.suboptimality,
    )
    state = lane.apply_step_result(state, inputs.h, inputs.transition, step_result)
    return step_result.accumulators, state


def trace_aggregate(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.AGGREGATE`."""
    return lane.aggregate_last_visited_state(state, inputs.accumulators, inputs.h)


def trace_refresh_transitions(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.REFRESH_TRANSITIONS`."""
    return None, lane.refresh_transitions(
        state, inputs.accumulators, inputs.h, inputs.transition, inputs.s
    )


def trace_refresh_pair(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.REFRESH_PAIR`."""
    accumulators, state = lane.refresh_pair(state, inputs.accumulators, inputs.h, inputs.transition)
    return accumulators.refreshes, state


def trace_last_backup(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.LAST_BACKUP`."""
    return trace_backup(lane, state, inputs._replace(next_values=None))


def trace_backup(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.BACKUP`."""
    tables: PlanningTables = state.agent
    h, s, a = inputs.h, inputs.s, inputs.a
    # The agent must receive an array and not the buffer, whose indices would not be checked.
    next_values = gather_tables(inputs.next_values, make_indices(lane.task.states))
    model = gather_tables(tables.planning_model, get_layer(lane.planning_agent, h), s, a)
    q = lane.compute_q(state, h, next_values, inputs.pair, model)
    return None, state._replace(agent=tables._replace(q=scatter_tables(tables.q, q, h, s, a)))


def trace_normal(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.NORMAL`."""
    return lane.sample_normal(state, inputs.h, inputs.pair), state


def trace_normal_pair(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.NORMAL_PAIR`."""
    return lane.sample_normal_pair(state, inputs.feature), state


def trace_regression(
    stage: RegressionStage, lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run one of the `REGRESSION_STAGES`."""
    h, i, j = inputs.h, inputs.iteration, inputs.feature
    values = stage.function(lane, state, h, i if stage.has_rows else inputs.next_values, j)
    index = (i, j) if stage.has_rows else (j,)
    return None, state._replace(agent=write_regression(state.agent, values, h, *index))


def trace_linear_backup(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.BACKUP` of a linear agent."""
    tables: LinearTables = state.agent
    index = (inputs.h, inputs.s, inputs.a)
    values = lane.compute_linear_q(state, *index)
    q, variance = scatter_tables((tables.q, tables.variance), values, *index)
    return None, state._replace(agent=tables._replace(q=q, variance=variance))


def trace_select(
    lane: LaneProgram, state: LaneState, inputs: StageInputs
) -> tuple[PyTree, LaneState]:
    """Run `Stage.SELECT`."""
    tables: PlanningTables | LinearTables = state.agent
    h, s = inputs.h, inputs.s
    rows = gather_tables((tables.q, tables.candidates, state.tie_keys, tables.policy), h, s)
    selection = lane.select_action(state, h, *rows)
    tables = tables._replace(policy=scatter_tables(tables.policy, selection.action, h, s))
    outputs = (selection.value, selection.error_flags, selection.switch_count)
    return outputs, state._replace(agent=tables)


def _initialize_planning_row(lane: LaneProgram, state: LaneState, h: Array, s: Array) -> PyTree:
    """Return the tables of `make_unvisited_tables`, as stores at (h, s) of what is not 0."""
    tables: PlanningTables = state.agent
    layer = get_layer(lane.planning_agent, h)
    row = lane.make_unvisited_row()

    def initialize_model(model: EmpiricalModel) -> EmpiricalModel:
        return model._replace(pairs=scatter_tables(model.pairs, row, layer, s))

    available = gather_at_step(lane.environment.available, state.instance, h, s)
    return tables._replace(
        observed=initialize_model(tables.observed),
        refreshed=None if tables.refreshed is None else initialize_model(tables.refreshed),
        candidates=scatter_tables(tables.candidates, available, h, s),
    )
