"""Generates the loops in which the CPU kernel evaluates the policies, for `regret="policy"`."""

from collections.abc import Mapping, Sequence

from qgap_jax.compiler.function import AddressedFunction
from qgap_jax.compiler.ir import INDEX, Op
from qgap_jax.compiler.lane_lowering import LoweredLane
from qgap_jax.compiler.llvm.addressing import get_address_variable
from qgap_jax.compiler.llvm.emitter import LLVMEmitter
from qgap_jax.compiler.llvm.ir_builder import IRBuilder, Value, make_literal
from qgap_jax.compiler.llvm.scratch import ScratchMemory
from qgap_jax.compiler.variables import STATE, SUBOPTIMALITY, Variable, VariableKind


class PolicyEvaluationBuilder:
    """Emits the policy evaluation of one block of lanes.

    Args:
        builder: receives the instructions.
        lowered: the lane.
        scratch: the block's scratch arrays, in which the suboptimality after the last step is 0.
        uniform_values: the variables that have one value for all visits.
        lane_count: G, the number of lanes in the block.
        vector_width: the number of states in a vector.
    """

    def __init__(
        self,
        *,
        builder: IRBuilder,
        lowered: LoweredLane,
        scratch: ScratchMemory,
        uniform_values: Mapping[Variable, Value],
        lane_count: Value,
        vector_width: int,
    ) -> None:
        self._builder = builder
        self._lowered = lowered
        self._scratch = scratch
        self._uniform_values = dict(uniform_values)
        self._lane_count = lane_count
        self._width = vector_width
        self._horizon, self._state_count, _ = lowered.shape

    def emit_evaluation(self, functions: Sequence[AddressedFunction]) -> None:
        """Run each function for all visits in reverse, with a vector of states at a time."""
        builder = self._builder
        scratch = self._scratch
        visit_count = builder.emit_binary("mul", self._lane_count, self._horizon)
        for function in functions:
            with (
                builder.open_range_loop(builder.emit_add(visit_count, -1), -1, -1) as visit,
                builder.open_range_loop(0, self._state_count, self._width) as first_state,
            ):
                outputs = self._emit_function_of_states(function, visit, first_state)
                for variable, value in outputs.items():
                    address = scratch.emit_state_address(variable, visit, first_state)
                    builder.emit_store(address, value)
        # The visits of the first step receive the suboptimality of the initial state.
        with builder.open_range_loop(0, self._lane_count) as visit:
            state = scratch.load_variable(self._lowered.carry_state, visit)
            state = builder.emit_cast("zext", state, "i64")
            address = scratch.emit_state_address(SUBOPTIMALITY, visit, state)
            scratch.store_variable(SUBOPTIMALITY, visit, builder.emit_load(address, "double"))

    def _emit_function_of_states(
        self, function: AddressedFunction, visit: Value, first_state: Value
    ) -> dict[Variable, Value]:
        """Emit `function` for one visit's step, and a vector of states from `first_state` on."""
        builder = self._builder
        scratch = self._scratch
        width = self._width
        states = builder.emit_splat(builder.emit_cast("trunc", first_state, "i32"), width)
        states = builder.emit_add(states, make_literal(range(width), INDEX))
        # The elements past the last state repeat it.
        states = builder.emit_minimum(states, make_literal([self._state_count - 1] * width, INDEX))
        next_visit = builder.emit_add(visit, self._lane_count)
        next_values = scratch.emit_state_address(SUBOPTIMALITY, next_visit)
        values = self._uniform_values | {
            STATE: states,
            get_address_variable(self._lowered.next_suboptimality): next_values,
        }

        def read_variable(variable: Variable, count: int, first_element: int) -> Value:
            if variable in values:
                return values[variable]
            if variable.kind is VariableKind.POLICY_OFFSET:
                state = builder.emit_add(first_state, first_element)
                address = scratch.emit_state_address(variable, visit, state)
                return builder.emit_load(address, "i64", count)
            return scratch.load_variable(variable, builder.emit_add(visit, first_element), count)

        inputs = [node.variable for node in function.list_nodes() if node.op is Op.INPUT]
        uniform_variables = frozenset(
            variable
            for variable in inputs
            if variable.kind not in (VariableKind.STATE, VariableKind.POLICY_OFFSET)
        )
        return LLVMEmitter(
            builder, function, width, read_variable, uniform_variables
        ).emit_function()
