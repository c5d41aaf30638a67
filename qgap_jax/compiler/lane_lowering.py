"""Lowers each stage of a lane to an IR function.

This module, `stage_inputs` and `stage_functions` are the only boundary between the lane's pytrees
and the compiler. They build those pytrees with `Variable` and `Buffer` leaves, and match them with
traced values by structure. The rest of the compiler never sees a field name, so a change to a
NamedTuple either has no effect or fails here.
"""

import enum
import functools
from typing import NamedTuple

import jax
import numpy as np

from qgap_jax.agents.base import PyTree
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.compiler import ir, stage_functions
from qgap_jax.compiler.errors import InvalidIRError, UnsupportedProgramError
from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import Op
from qgap_jax.compiler.jaxpr_lowering import lower_jaxpr
from qgap_jax.compiler.passes.fusion import split_fused_operations
from qgap_jax.compiler.rules.values import BufferWithStores, LoweredValue
from qgap_jax.compiler.stage_functions import StageFunction
from qgap_jax.compiler.stage_inputs import (
    StageInputs,
    declare_inputs,
    declare_state_value,
    select_tables,
)
from qgap_jax.compiler.variables import (
    LANE_CONSTANT_KINDS,
    Buffer,
    MemorySpace,
    Variable,
    VariableKind,
)
from qgap_jax.compiler.verifier import Signature, verify_function
from qgap_jax.lane import prng, state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.linear_stages import REGRESSION_STAGES
from qgap_jax.lane.state import LaneState

MAX_NODE_COUNT = 20_000  # in one function; more would take many seconds to compile
_MAX_AGGREGATE_STORES = 512  # likewise


class Stage(enum.Enum):
    """A part of the lane that handles one step h. `_SIGNATURES` lists the inputs of each.

    An episode runs `RESET`; `ROLLOUT` for each step in order; `BOOTSTRAP` and `SUBOPTIMALITY`, if
    the lane has them, for each step from the last; and then `UPDATE` for each step. A federated
    lane continues with `AGGREGATE`, and one that plans with the stages after that, in the order of
    `lane/planning_stages.py`. A linear agent's plan also runs its `RegressionLoop`s.
    """

    # Runs for every (h, s) before the first episode. It stores the agent's tables and the tie keys,
    # and returns error flags, to be or-ed over the states. All other state starts at 0.
    INITIALIZE = enum.auto()
    # Returns the carry of the first step.
    RESET = enum.auto()
    # Maps the carry to the transition, which includes the next step's carry.
    ROLLOUT = enum.auto()
    # Maps the bootstrap value of step h to that of step h - 1. That of the last step is 0.
    BOOTSTRAP = enum.auto()
    # Returns V* - V^pi at (h, s), from its values at step h + 1, which are 0 after the last step.
    SUBOPTIMALITY = enum.auto()
    # Stores what the agent learns, and returns the new accumulators. Its suboptimality input is
    # that of the episode's first state, and is ignored unless h = 0. It reads the lane's tables at
    # steps h and h + 1, and writes them at step h. So the steps may run in any order in which the
    # loads of step h precede the stores of step h + 1. If the steps are pooled, they run in
    # order, each after the stores of the one before.
    UPDATE = enum.auto()
    # Ends a round, as `FederationInterface` describes. It accesses the lane's tables only at step
    # h, and returns the new accumulators.
    AGGREGATE = enum.auto()
    # Runs for each next state, and has no effect unless the step has requested a refresh.
    REFRESH_TRANSITIONS = enum.auto()
    # Completes that refresh, and returns the cleared request.
    REFRESH_PAIR = enum.auto()
    # Stores Q at (H - 1, s, a). Here and below, the episode is the number of completed episodes.
    # A linear agent has no such stage, and runs `BACKUP` at every step.
    LAST_BACKUP = enum.auto()
    # Stores Q at (h, s, a), from the values of step h + 1.
    BACKUP = enum.auto()
    # Stores the action at (h, s). It returns the state's value, error flags to be or-ed over the
    # states, and a switch count to be added to the step's.
    SELECT = enum.auto()
    # These two are not scheduled. The first returns the normal sample that a backup may contain,
    # and the second returns two such samples at once. See `passes/normal_pairs.py`.
    NORMAL = enum.auto()
    NORMAL_PAIR = enum.auto()


_FUSED_STAGES = (Stage.LAST_BACKUP, Stage.BACKUP, Stage.NORMAL, Stage.NORMAL_PAIR)
_READ_ONLY_SPACES = frozenset({MemorySpace.ENVIRONMENT, MemorySpace.CONSTANT})
_TABLE_SPACES = _READ_ONLY_SPACES | {MemorySpace.LANE}
_STEP_KINDS = LANE_CONSTANT_KINDS | {VariableKind.EPISODE, VariableKind.STEP}
_VISIT_KINDS = _STEP_KINDS | {VariableKind.TRANSITION, VariableKind.BOOTSTRAP}
_PAIR_KINDS = _STEP_KINDS | {VariableKind.STATE, VariableKind.ACTION, VariableKind.PAIR}
_REFRESH_KINDS = _STEP_KINDS | {VariableKind.TRANSITION, VariableKind.ACCUMULATOR}

_REGRESSION_SIGNATURE = Signature(
    _STEP_KINDS | {VariableKind.ITERATION, VariableKind.FEATURE},
    _TABLE_SPACES | {MemorySpace.SCRATCH},
    can_store=True,
)
_SIGNATURES = {
    Stage.INITIALIZE: Signature(
        LANE_CONSTANT_KINDS | {VariableKind.STEP, VariableKind.STATE},
        _READ_ONLY_SPACES,
        can_store=True,
    ),
    Stage.RESET: Signature(LANE_CONSTANT_KINDS | {VariableKind.EPISODE}, _READ_ONLY_SPACES),
    Stage.ROLLOUT: Signature(
        _STEP_KINDS | {VariableKind.ACCUMULATOR, VariableKind.CARRY}, _TABLE_SPACES
    ),
    Stage.BOOTSTRAP: Signature(_VISIT_KINDS, _TABLE_SPACES),
    Stage.SUBOPTIMALITY: Signature(
        _STEP_KINDS | {VariableKind.STATE}, _TABLE_SPACES | {MemorySpace.SCRATCH}
    ),
    Stage.UPDATE: Signature(
        _VISIT_KINDS
        | {VariableKind.NEXT_CARRY, VariableKind.ACCUMULATOR, VariableKind.SUBOPTIMALITY},
        _TABLE_SPACES,
        can_store=True,
    ),
    Stage.AGGREGATE: Signature(
        LANE_CONSTANT_KINDS | {VariableKind.STEP, VariableKind.ACCUMULATOR},
        _TABLE_SPACES,
        can_store=True,
    ),
    Stage.REFRESH_TRANSITIONS: Signature(
        _REFRESH_KINDS | {VariableKind.STATE}, _TABLE_SPACES, can_store=True
    ),
    Stage.REFRESH_PAIR: Signature(_REFRESH_KINDS, _TABLE_SPACES, can_store=True),
    Stage.LAST_BACKUP: Signature(_PAIR_KINDS, _TABLE_SPACES, can_store=True),
    Stage.BACKUP: Signature(_PAIR_KINDS, _TABLE_SPACES | {MemorySpace.SCRATCH}, can_store=True),
    Stage.SELECT: Signature(_STEP_KINDS | {VariableKind.STATE}, _TABLE_SPACES, can_store=True),
    Stage.NORMAL: Signature(_PAIR_KINDS),
    Stage.NORMAL_PAIR: Signature(_STEP_KINDS | {VariableKind.FEATURE}),
}


class RegressionLoop(NamedTuple):
    """A function that runs for each `ITERATION` and `FEATURE`, in any order, before a backup.

    It stores only at that feature, along the last axis of the tables with the role `REGRESSION`.
    """

    name: str
    function: IndexedFunction
    iteration_count: int
    feature_count: int


class PlanningInterface(NamedTuple):
    """How the stages of a lane that plans are connected.

    Attributes:
        next_values: for each value that `Stage.SELECT` returns, the scratch buffer, (S,), from
            which `Stage.BACKUP` reads it at the previous step.
        switch_count: the accumulator of the step's switches. None unless they are recorded.
        should_refresh: the accumulator that requests a refresh, and so a plan. None if the lane
            plans after every episode.
        is_pooled: whether the steps share tables.
    """

    next_values: dict[Variable, Buffer]
    switch_count: Variable | None
    should_refresh: Variable | None
    is_pooled: bool


class FederationInterface(NamedTuple):
    """When a federated lane runs `Stage.AGGREGATE`.

    Attributes:
        client_count: M. A round can end only after a multiple of M episodes.
        should_end: the accumulator that requests the end. If any step has set it, it is set at all
            steps, and each step repeats the stage until that has cleared it.
    """

    client_count: int
    should_end: Variable


class LoweredLane(NamedTuple):
    """The stages of a lane, and the variables and buffers that a target must be able to identify.

    Attributes:
        shape: (H, S, A).
        functions: the stages that the lane has, in the order of `Stage`.
        tables: the lane's buffers, by their keys in `state_arrays.flatten_state`.
        accumulators: the variables of one step's accumulators, by their keys in the same.
        totals: the accumulators that are summed over the steps to give curves, by curve name.
        error_flags: the accumulator of the lane's `ErrorFlag` bits.
        carry_state: the state in the carry before a step.
        transition_state: the state in which a transition starts, which equals `carry_state`.
        transition_action: the action of that transition.
        next_state: the state in the carry after a step.
        next_suboptimality: the scratch buffer, (S,), that `Stage.SUBOPTIMALITY` reads.
        planning: None unless the agent is a `PlanningAgent` or a `LinearAgent`.
        federation: None unless the agent is a `FederatedAgent`.
        regression: what a `LinearAgent` runs at each step of a plan, in order. Otherwise empty.
    """

    shape: tuple[int, int, int]
    functions: dict[Stage, IndexedFunction]
    tables: dict[str, Buffer]
    accumulators: dict[str, Variable]
    totals: dict[str, Variable]
    error_flags: Variable
    carry_state: Variable
    transition_state: Variable
    transition_action: Variable
    next_state: Variable
    next_suboptimality: Buffer
    planning: PlanningInterface | None
    federation: FederationInterface | None
    regression: list[RegressionLoop]


def lower_lane(lane: LaneProgram, abstract_state: LaneState) -> LoweredLane:
    """Lower and verify all the stages of a lane. This needs float64 to be enabled.

    Args:
        lane: the program.
        abstract_state: the shapes and dtypes of one lane's state.

    Returns:
        The target-independent form of `lane`.

    Raises:
        UnsupportedProgramError: if the agent is an `EpisodeAgent`, or if it or a probe does
            something that cannot be lowered.
    """
    if lane.is_episode_agent:
        raise UnsupportedProgramError("the agent is an EpisodeAgent")
    inputs = declare_inputs(lane, abstract_state)

    stages: dict[Stage, tuple[StageFunction, PyTree]] = {
        Stage.INITIALIZE: (stage_functions.trace_initialize, inputs.accumulators.faults),
        Stage.RESET: (stage_functions.trace_reset, inputs.carry),
        Stage.ROLLOUT: (stage_functions.trace_rollout, inputs.transition),
    }
    if lane.skips_decided_states:
        stages[Stage.BOOTSTRAP] = (stage_functions.trace_bootstrap, inputs.bootstrap_value)
    if lane.config.regret == "policy":
        stages[Stage.SUBOPTIMALITY] = (stage_functions.trace_suboptimality, inputs.suboptimality)
    stages[Stage.UPDATE] = (stage_functions.trace_update, inputs.accumulators)
    federation = None
    if inputs.accumulators.round is not None:
        stages[Stage.AGGREGATE] = (stage_functions.trace_aggregate, inputs.accumulators)
        should_end = inputs.accumulators.round.should_end
        federation = FederationInterface(lane.federated_agent.clients, should_end)
    planning = None
    state_value = declare_state_value(lane)
    if state_value is not None:
        accumulators = inputs.accumulators
        if accumulators.refreshes is not None:
            stages[Stage.REFRESH_TRANSITIONS] = (stage_functions.trace_refresh_transitions, None)
            stages[Stage.REFRESH_PAIR] = (
                stage_functions.trace_refresh_pair,
                accumulators.refreshes,
            )
        if isinstance(lane.agent, LinearAgent):
            stages[Stage.BACKUP] = (stage_functions.trace_linear_backup, None)
        else:
            stages[Stage.LAST_BACKUP] = (stage_functions.trace_last_backup, None)
            stages[Stage.BACKUP] = (stage_functions.trace_backup, None)
            samples = [Variable(VariableKind.INTERMEDIATE, ir.FLOAT, index) for index in range(2)]
            stages[Stage.NORMAL] = (stage_functions.trace_normal, samples[0])
            stages[Stage.NORMAL_PAIR] = (stage_functions.trace_normal_pair, samples)
        select_outputs = (state_value, accumulators.faults, accumulators.changed)
        stages[Stage.SELECT] = (stage_functions.trace_select, select_outputs)
        planning = PlanningInterface(
            next_values=dict(
                zip(jax.tree.leaves(state_value), jax.tree.leaves(inputs.next_values), strict=True)
            ),
            switch_count=accumulators.changed,
            should_refresh=accumulators.refreshes,
            is_pooled=lane.is_pooled,
        )

    functions = {}
    for stage, (stage_function, outputs) in stages.items():
        function = _lower_stage(stage.name.lower(), stage_function, lane, inputs, outputs)
        if stage not in _FUSED_STAGES or isinstance(lane.agent, LinearAgent):
            function = split_fused_operations(function)
        _check_limits(stage, function)
        verify_function(stage.name.lower(), function, _SIGNATURES[stage])
        functions[stage] = function

    # A state with no other leaves, so that the accumulators get their keys in the whole state.
    accumulator_state = jax.tree.map(lambda _: None, abstract_state)
    accumulator_state = accumulator_state._replace(tally=inputs.accumulators)
    return LoweredLane(
        shape=lane.task.shape,
        functions=functions,
        tables=state_arrays.flatten_with_names(inputs.tables),
        accumulators=state_arrays.flatten_with_names(accumulator_state),
        totals=inputs.accumulators.totals,
        error_flags=inputs.accumulators.faults,
        carry_state=inputs.carry.state,
        transition_state=inputs.transition.state,
        transition_action=inputs.transition.action,
        next_state=inputs.transition.next_carry.state,
        next_suboptimality=inputs.next_suboptimality,
        planning=planning,
        federation=federation,
        regression=_lower_regression(lane, inputs) if isinstance(lane.agent, LinearAgent) else [],
    )


def _lower_regression(lane: LaneProgram, inputs: StageInputs) -> list[RegressionLoop]:
    feature_count = lane.task.feature_dimension
    assert feature_count is not None
    loops = []
    for stage in REGRESSION_STAGES:
        name = stage.function.__name__
        trace = functools.partial(stage_functions.trace_regression, stage)
        function = _lower_stage(name, trace, lane, inputs, None)
        verify_function(name, function, _REGRESSION_SIGNATURE)
        iteration_count = feature_count if stage.has_rows else 1
        loops.append(RegressionLoop(name, function, iteration_count, feature_count))
    return loops


def _lower_stage(
    name: str,
    stage_function: StageFunction,
    lane: LaneProgram,
    inputs: StageInputs,
    outputs: PyTree,
) -> IndexedFunction:
    """Trace and lower one stage. `outputs` has a variable for each leaf of its result."""

    def run_stage(tracers: StageInputs) -> tuple[PyTree, LaneState]:
        stream = prng.make_lane_key(tracers.seed, tracers.instance)
        state = tracers.tables._replace(
            episode=tracers.episode, instance=tracers.local_instance, stream=stream
        )
        bound_lane = state_arrays.bind_parameters(
            lane, tracers.hyperparameters, tracers.environment
        )
        result, state = stage_function(bound_lane, state, tracers)
        return result, select_tables(state)

    trace = jax.make_jaxpr(run_stage, return_shape=True)
    closed_jaxpr, result_shapes = trace(jax.tree.map(_get_shape, inputs))
    destinations, expected_structure = jax.tree.flatten((outputs, inputs.tables))
    structure: object = jax.tree.structure(result_shapes)
    if structure != expected_structure:
        raise InvalidIRError(
            f"internal compiler error: the {name} stage returns {structure}, "
            f"expected {expected_structure}"
        )
    results = lower_jaxpr(closed_jaxpr, [_to_argument(leaf) for leaf in jax.tree.leaves(inputs)])

    output_nodes: dict[Variable, ir.Node] = {}
    stores: list[Store] = []
    for destination, result in zip(destinations, results, strict=True):
        if isinstance(result, BufferWithStores):
            stores += result.stores
        elif isinstance(result, np.ndarray):
            if isinstance(destination, Buffer):
                raise UnsupportedProgramError(
                    f"the table {destination.name!r} is replaced, instead of updated by index"
                )
            output_nodes[destination] = result.item()
    return IRFunction(output_nodes, stores)


def _get_shape(leaf: Variable | Buffer) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape if isinstance(leaf, Buffer) else (), leaf.dtype)


def _to_argument(leaf: Variable | Buffer) -> LoweredValue:
    return leaf if isinstance(leaf, Buffer) else np.array(ir.make_input(leaf), object)


def _check_limits(stage: Stage, function: IndexedFunction) -> None:
    """Raise `UnsupportedProgramError` for valid IR that the kernels cannot run."""
    nodes = function.list_nodes()
    if len(nodes) > MAX_NODE_COUNT:
        raise UnsupportedProgramError(
            f"the {stage.name.lower()} stage has {len(nodes):,} operations, which exceeds the "
            f"limit of {MAX_NODE_COUNT:,}"
        )
    if stage is Stage.AGGREGATE and len(function.stores) > _MAX_AGGREGATE_STORES:
        raise UnsupportedProgramError(
            f"aggregating a state stores {len(function.stores):,} values of its entry and message, "
            f"which exceeds the limit of {_MAX_AGGREGATE_STORES}"
        )
    if stage is not Stage.BOOTSTRAP:
        return
    # The kernels also run this stage on provisional values, with which a loop might not terminate.
    if any(node.op is Op.WHILE and node.depends_on(VariableKind.BOOTSTRAP) for node in nodes):
        raise UnsupportedProgramError("through_decided has a while loop that depends on next_value")
