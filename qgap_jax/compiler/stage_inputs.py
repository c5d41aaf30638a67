"""Declares the variables and buffers that the stages of a lane can read."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from qgap_jax.agents.base import PyTree
from qgap_jax.agents.planning import BackwardInductionAgent
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, WORD
from qgap_jax.compiler.variables import (
    ACTION,
    EPISODE,
    FEATURE,
    ITERATION,
    PAIR,
    STATE,
    STEP,
    SUBOPTIMALITY,
    Buffer,
    MemorySpace,
    TableRole,
    Variable,
    VariableKind,
)
from qgap_jax.lane import state_arrays
from qgap_jax.lane.agent_tables import AgentTables
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.linear_tables import LinearTables
from qgap_jax.lane.planning_tables import EmpiricalModel, PairStatistics, PlanningTables
from qgap_jax.lane.round_tables import RoundTables
from qgap_jax.lane.state import LaneState, RolloutCarry, Transition

# More than one, so that the instance index is not simplified away. The kernels do not depend on it.
_TRACED_INSTANCE_COUNT = 2


class StageInputs(NamedTuple):
    """Everything that a stage can read.

    The leaves are `Variable` and `Buffer` objects, or tracers of the same shapes during tracing.
    """

    hyperparameters: PyTree  # a list of scalars
    seed: PyTree
    instance: PyTree
    local_instance: PyTree
    episode: PyTree
    h: PyTree
    s: PyTree
    a: PyTree
    pair: PyTree
    iteration: PyTree
    feature: PyTree
    accumulators: PyTree  # `Accumulators` of scalars
    carry: PyTree  # a `RolloutCarry`
    transition: PyTree  # a `Transition`
    bootstrap_value: PyTree  # None unless the agent skips decided states
    suboptimality: PyTree
    next_suboptimality: PyTree  # (S,)
    next_values: PyTree  # arrays (S,), or None unless the agent plans
    environment: PyTree  # an `Environment`
    tables: PyTree  # a `LaneState` with only its tables


def declare_inputs(lane: LaneProgram, abstract_state: LaneState) -> StageInputs:
    """Return the variables and buffers of a lane."""
    hyperparameter_count = len(state_arrays.get_scalar_hyperparameters(lane.agent))
    carry, transition = _declare_rollout_variables(lane)
    bootstrap_value = None
    if lane.skips_decided_states:
        bootstrap_value = _declare_variables(VariableKind.BOOTSTRAP, abstract_state.agent.value)
    environment_shapes = state_arrays.get_environment_shapes(lane, _TRACED_INSTANCE_COUNT)
    environment = _declare_buffers(MemorySpace.ENVIRONMENT, environment_shapes)
    features = _assign_role(TableRole.FEATURES, environment.features)
    return StageInputs(
        hyperparameters=[
            Variable(VariableKind.HYPERPARAMETER, FLOAT, index)
            for index in range(hyperparameter_count)
        ],
        seed=Variable(VariableKind.SEED, WORD),
        instance=Variable(VariableKind.INSTANCE, WORD),
        local_instance=Variable(VariableKind.LOCAL_INSTANCE, INDEX),
        episode=EPISODE,
        h=STEP,
        s=STATE,
        a=ACTION,
        pair=PAIR,
        iteration=ITERATION,
        feature=FEATURE,
        accumulators=_declare_variables(VariableKind.ACCUMULATOR, abstract_state.tally),
        carry=carry,
        transition=transition,
        bootstrap_value=bootstrap_value,
        suboptimality=SUBOPTIMALITY,
        next_suboptimality=Buffer(
            "next_suboptimality", MemorySpace.SCRATCH, (lane.task.states,), FLOAT
        ),
        next_values=jax.tree.map(
            lambda variable: Buffer(
                f"next_{variable.name}", MemorySpace.SCRATCH, (lane.task.states,), FLOAT
            ),
            declare_state_value(lane),
        ),
        environment=environment._replace(features=features),
        tables=_declare_lane_buffers(abstract_state),
    )


def declare_state_value(lane: LaneProgram) -> PyTree:
    """Return the variables of a state's value in a plan, or None unless the agent plans."""
    if not isinstance(lane.agent, BackwardInductionAgent):
        return None
    return _declare_variables(VariableKind.STATE_VALUE, jax.eval_shape(lane.get_terminal_value))


def _declare_rollout_variables(lane: LaneProgram) -> tuple[PyTree, PyTree]:
    """Return a `RolloutCarry` and a `Transition` of variables."""
    index_shape: Any = jax.ShapeDtypeStruct((), INDEX)
    flag_shape: Any = jax.ShapeDtypeStruct((), BOOL)
    carry_shapes = RolloutCarry(
        state=index_shape, has_switched=flag_shape if lane.config.record_options.switches else None
    )
    transition_shapes = Transition(
        state=index_shape,
        action=index_shape,
        next_carry=None,  # type: ignore[arg-type]
        outcome=None if lane.environment.outcome_state is None else index_shape,
    )
    carry = _declare_variables(VariableKind.CARRY, carry_shapes)
    next_carry = _declare_variables(VariableKind.NEXT_CARRY, carry_shapes)
    transition = _declare_variables(VariableKind.TRANSITION, transition_shapes)
    return carry, transition._replace(next_carry=next_carry)


def _declare_variables(kind: VariableKind, shapes: PyTree) -> PyTree:
    """Replace each leaf of `shapes` by a scalar variable with its dtype, numbered in order."""
    indices = itertools.count()
    return jax.tree.map(lambda leaf: Variable(kind, np.dtype(leaf.dtype), next(indices)), shapes)


def _declare_buffers(space: MemorySpace, shapes: PyTree) -> PyTree:
    """Replace each leaf of `shapes` by a buffer that is named after its path."""
    buffers = [
        Buffer(name, space, leaf.shape, np.dtype(leaf.dtype))
        for name, leaf in state_arrays.flatten_with_names(shapes).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), buffers)


def _declare_lane_buffers(abstract_state: LaneState) -> PyTree:
    """Return a `LaneState` with a buffer for each table, and None in its other fields."""
    # The leaves are not arrays, so the types of the fields do not apply.
    make_state: Callable[..., PyTree] = LaneState
    roles = make_state(
        episode=None,
        instance=None,
        stream=None,
        tally=None,
        visits=TableRole.VISITS,
        sums=TableRole.PROBE_SUMS,
        tie_keys=TableRole.TIE_KEYS,
        agent=_get_agent_roles(abstract_state.agent),
    )
    # This raises if the state has a table without a role.
    buffers = _declare_buffers(MemorySpace.LANE, select_tables(abstract_state))
    return jax.tree.map(_assign_role, roles, buffers)


def _assign_role(role: TableRole, buffers: PyTree) -> PyTree:
    return jax.tree.map(lambda buffer: dataclasses.replace(buffer, role=role), buffers)


def _get_agent_roles(tables: AgentTables | PlanningTables | LinearTables) -> PyTree:
    """Return a tree that is a prefix of `tables`, with their roles as its leaves."""
    make_tables: Callable[..., PyTree] = type(tables)
    if isinstance(tables, AgentTables):
        make_round_tables: Callable[..., PyTree] = RoundTables
        round_roles = make_round_tables(
            messages=TableRole.MEMORY,
            start_count=TableRole.ROUND_COUNTS,
            round_count=TableRole.ROUND_COUNTS,
            client_counts=TableRole.ROUND_COUNTS,
            visited_states=TableRole.MEMORY,
        )
        return make_tables(
            entries=TableRole.ENTRIES,
            memory=TableRole.MEMORY,
            value=TableRole.VALUE,
            policy=TableRole.POLICY,
            candidates=TableRole.CANDIDATES,
            decided=TableRole.DECIDED,
            round=None if tables.round is None else round_roles,
        )
    if isinstance(tables, LinearTables):
        return make_tables(
            sample=TableRole.REGRESSION,
            regression=TableRole.REGRESSION,
            variance=TableRole.VARIANCE,
            q=TableRole.Q,
            policy=TableRole.POLICY,
            candidates=TableRole.CANDIDATES,
        )
    pair_roles: list[Any] = [TableRole.ENTRIES, TableRole.PAIR_COUNTS, TableRole.ENTRIES]
    model_roles = EmpiricalModel._make(
        [PairStatistics._make(pair_roles), TableRole.TRANSITION_COUNTS]
    )
    return make_tables(
        observed=model_roles,
        refreshed=None if tables.refreshed is None else model_roles,
        pooled_visits=TableRole.PAIR_COUNTS,
        q=TableRole.Q,
        policy=TableRole.POLICY,
        candidates=TableRole.CANDIDATES,
    )


def select_tables(state: LaneState) -> LaneState:
    """Return `state` without the fields that the kernels keep in variables."""
    return state._replace(episode=None, instance=None, stream=None, tally=None)  # type: ignore[arg-type]
