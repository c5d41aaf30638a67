"""Splits a lane's stages into the device functions that the kernel's template calls."""

from typing import NamedTuple

import numpy as np

from qgap_jax.compiler.cuda.layout import PACKING_POLICY
from qgap_jax.compiler.cuda.planning_functions import build_planning_functions
from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import WORD, Node, Op, apply_op, make_convert
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.passes.bit_packing import is_packed, pack_rows
from qgap_jax.compiler.passes.hoisting import Hoister, HoistingPolicy
from qgap_jax.compiler.passes.substitution import rewrite_nodes
from qgap_jax.compiler.scheduling import schedule_nodes
from qgap_jax.compiler.variables import LANE_CONSTANT_KINDS, MemorySpace, VariableKind
from qgap_jax.compiler.verifier import Signature, verify_function

# A loop is never hoisted, because it might not terminate unless its branch is taken.
_HOISTING_POLICY = HoistingPolicy(can_hoist_loops=False, orders_by_consumer=True)
_INVARIANT_KINDS = LANE_CONSTANT_KINDS | {VariableKind.STEP}
_NOISE_KINDS = _INVARIANT_KINDS | {VariableKind.EPISODE, VariableKind.ACCUMULATOR}
_SHUFFLE_BYTES = 4  # moved by one warp shuffle


class DeviceFunction(NamedTuple):
    """The interface of a generated C++ function.

    Attributes:
        name: its name in the template.
        return_type: a struct with a member for each output, the type of the only one, or "void".
        parameters: the kinds of the variables that it takes, after the lane.
        reads_scratch: whether it also takes the next step's suboptimality.
        can_store: whether it writes to the lane's tables.
    """

    name: str
    return_type: str
    parameters: tuple[VariableKind, ...]
    reads_scratch: bool = False
    can_store: bool = False

    @property
    def signature(self) -> Signature:
        """The variables and memory spaces that its body may access."""
        input_kinds = {*LANE_CONSTANT_KINDS, *self.parameters}
        if VariableKind.TRANSITION in input_kinds:  # whose struct includes the next carry
            input_kinds.add(VariableKind.NEXT_CARRY)
        memory_spaces = set(MemorySpace)
        if not self.reads_scratch:
            memory_spaces.remove(MemorySpace.SCRATCH)
        return Signature(input_kinds, memory_spaces, self.can_store)


_STEP_AND_EPISODE = (VariableKind.STEP, VariableKind.EPISODE)

# The functions of the stages.
INITIALIZE = DeviceFunction(
    "initialize_state", "i32", (VariableKind.STEP, VariableKind.STATE), can_store=True
)
RESET = DeviceFunction("reset_episode", "Carry", (*_STEP_AND_EPISODE, VariableKind.INVARIANT))
ROLLOUT = DeviceFunction(
    "step_environment", "Transition", (*_STEP_AND_EPISODE, VariableKind.NOISE, VariableKind.CARRY)
)
BOOTSTRAP = DeviceFunction(
    "propagate_bootstrap",
    "Bootstrap",
    (
        *_STEP_AND_EPISODE,
        VariableKind.TRANSITION,
        VariableKind.INTERMEDIATE,
        VariableKind.BOOTSTRAP,
    ),
)
SUBOPTIMALITY = DeviceFunction(
    "compute_suboptimality", "f64", (*_STEP_AND_EPISODE, VariableKind.STATE), reads_scratch=True
)
UPDATE = DeviceFunction(
    "update_tables",
    "Accumulators",
    (
        *_STEP_AND_EPISODE,
        VariableKind.INVARIANT,
        VariableKind.ACCUMULATOR,
        VariableKind.TRANSITION,
        VariableKind.BOOTSTRAP,
        VariableKind.SUBOPTIMALITY,
    ),
    can_store=True,
)
AGGREGATE = DeviceFunction(
    "aggregate_state", "Accumulators", (VariableKind.STEP, VariableKind.ACCUMULATOR), can_store=True
)

_REFRESH_PARAMETERS = (*_STEP_AND_EPISODE, VariableKind.ACCUMULATOR, VariableKind.TRANSITION)
REFRESH_TRANSITIONS = DeviceFunction(
    "refresh_transitions", "void", (*_REFRESH_PARAMETERS, VariableKind.STATE), can_store=True
)
REFRESH_PAIR = DeviceFunction("refresh_pair", "bool", _REFRESH_PARAMETERS, can_store=True)

# The functions of `PlanningFunctions`.
_PAIR_INDICES = (VariableKind.STATE, VariableKind.ACTION, VariableKind.PAIR)
LAST_BACKUP = DeviceFunction("back_up_last", "Intermediates", (*_STEP_AND_EPISODE, *_PAIR_INDICES))
BACKUP = DeviceFunction("back_up", "Intermediates", (*_STEP_AND_EPISODE, *_PAIR_INDICES))
STORE_STEP_Q = DeviceFunction(
    "store_step_q",
    "void",
    (VariableKind.STEP, *_PAIR_INDICES, VariableKind.INTERMEDIATE),
    can_store=True,
)
STORE_Q = DeviceFunction(
    "store_q",
    "void",
    (VariableKind.STEP, VariableKind.STATE, VariableKind.ACTION, VariableKind.INTERMEDIATE),
    can_store=True,
)
SELECT = DeviceFunction(
    "select_action", "Accumulators", (*_STEP_AND_EPISODE, VariableKind.STATE), can_store=True
)
_REGRESSION_PARAMETERS = (*_STEP_AND_EPISODE, VariableKind.ITERATION, VariableKind.FEATURE)

# The values that are the same in every episode.
INVARIANTS = DeviceFunction("compute_invariants", "Invariants", (VariableKind.STEP,))
# The part of `ROLLOUT` that does not depend on the carry.
NOISE = DeviceFunction(
    "sample_noise", "Noise", (*_STEP_AND_EPISODE, VariableKind.INVARIANT, VariableKind.ACCUMULATOR)
)
# The part of `BOOTSTRAP` that does not depend on the next step's bootstrap value.
PREPARE_BOOTSTRAP = DeviceFunction(
    "prepare_bootstrap",
    "Intermediates",
    (*_STEP_AND_EPISODE, VariableKind.INVARIANT, VariableKind.TRANSITION),
)

_STAGE_FUNCTIONS = {
    Stage.INITIALIZE: INITIALIZE,
    Stage.RESET: RESET,
    Stage.ROLLOUT: ROLLOUT,
    Stage.BOOTSTRAP: BOOTSTRAP,
    Stage.SUBOPTIMALITY: SUBOPTIMALITY,
    Stage.UPDATE: UPDATE,
    Stage.AGGREGATE: AGGREGATE,
    Stage.REFRESH_TRANSITIONS: REFRESH_TRANSITIONS,
    Stage.REFRESH_PAIR: REFRESH_PAIR,
}


def split_stages(lowered: LoweredLane) -> dict[DeviceFunction, IndexedFunction]:
    """Return the verified body of each device function that the lane `lowered` needs."""
    bodies = {
        function: lowered.functions[stage]
        for stage, function in _STAGE_FUNCTIONS.items()
        if stage in lowered.functions
    }
    if lowered.planning is not None:
        planning = build_planning_functions(lowered)
        bodies[LAST_BACKUP] = planning.last_backup
        bodies[BACKUP] = planning.backup
        bodies[STORE_STEP_Q] = planning.store_step_q
        bodies[STORE_Q] = planning.store_q
        bodies[SELECT] = planning.select
        for loop, body in zip(lowered.regression, planning.regression, strict=True):
            bodies[DeviceFunction(loop.name, "void", _REGRESSION_PARAMETERS, can_store=True)] = body
    bodies = {function: _pack_booleans(body) for function, body in bodies.items()}

    noise = Hoister[Store](VariableKind.NOISE, _HOISTING_POLICY, _select_shuffled_value)
    rollout = rewrite_nodes(bodies[ROLLOUT], _narrow_shifted_word)
    bodies[ROLLOUT] = noise.hoist_from(rollout, lambda node: node.depends_only_on(_NOISE_KINDS))
    bodies[NOISE] = noise.build_function()

    if BOOTSTRAP in bodies:
        intermediates = Hoister[Store](VariableKind.INTERMEDIATE, _HOISTING_POLICY)
        bodies[BOOTSTRAP] = intermediates.hoist_from(
            bodies[BOOTSTRAP], lambda node: not node.depends_on(VariableKind.BOOTSTRAP)
        )
        bodies[PREPARE_BOOTSTRAP] = intermediates.build_function()

    # A thread has only the invariants of its own step, and runs other functions for other steps.
    consumers = [key for key in (RESET, NOISE, PREPARE_BOOTSTRAP, UPDATE) if key in bodies]
    invariants = Hoister[Store](VariableKind.INVARIANT, _HOISTING_POLICY)
    new_bodies = invariants.hoist_from_all([bodies[key] for key in consumers], _is_invariant)
    bodies.update(zip(consumers, new_bodies, strict=True))
    bodies[INVARIANTS] = invariants.build_function()

    for function, body in bodies.items():
        verify_function(function.name, body, function.signature)
    return bodies


def list_early_loads(body: IndexedFunction) -> list[Node]:
    """Return the unconditional loads to emit first, so that their latencies overlap.

    NVIDIA's compiler moves no load above a division or a square root, which contain branches. The
    elements of a table's row are left out, because they would occupy too many registers.
    """

    def is_early_load(node: Node) -> bool:
        return node.op is Op.LOAD and all(
            index.op is Op.INPUT or (index.is_constant and not node.buffer.space.is_mutable)
            for index in node.operands
        )

    items = schedule_nodes(body.roots, is_available=lambda node: False)
    return [item for item in items if isinstance(item, Node) and is_early_load(item)]


def _pack_booleans(function: IndexedFunction) -> IndexedFunction:
    """Bit-pack the rows of booleans. Their stores are rarely executed, and go last."""
    stores = sorted(function.stores, key=lambda store: is_packed(store.buffer, PACKING_POLICY))
    return pack_rows(IRFunction(function.outputs, stores), PACKING_POLICY)


def _is_invariant(node: Node) -> bool:
    return node.depends_only_on(_INVARIANT_KINDS)


def _select_shuffled_value(node: Node) -> Node | None:
    """Choose what to fetch from a step's own thread, so that any thread can compute `node`."""
    is_episode = node.op is Op.INPUT and node.variable.kind is VariableKind.EPISODE
    if is_episode or _is_invariant(node):
        return None
    # A 64-bit value that is cheaply computed from a 32-bit one needs only one shuffle.
    source = node
    while _is_cheap_unary(source):
        source = source.operands[0]
        if source.dtype.itemsize <= _SHUFFLE_BYTES < node.dtype.itemsize:
            return source
    return node


def _is_cheap_unary(node: Node) -> bool:
    if node.op not in (Op.OR, Op.SHL, Op.CONVERT):
        return False
    return all(operand.is_constant for operand in node.operands[1:])


def _narrow_shifted_word(node: Node, operands: tuple[Node, ...]) -> Node | None:
    """Truncate a word whose high half is shifted out, to show that only 32 bits are needed."""
    if node.op is not Op.SHL or node.dtype != WORD:
        return None
    word, amount = operands
    if not amount.is_constant or amount.value < 32:
        return None
    return apply_op(Op.SHL, make_convert(make_convert(word, np.uint32), WORD), amount)
