"""Generates the loops in which the CPU kernel plans: a backward sweep over the steps.

Each step has one loop over vectors of pairs, which computes Q, and one over vectors of states,
which selects their actions. A linear agent's loops over vectors of features precede them. The lanes
of a block take turns in each loop, which hides the latency between the loops.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, override

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import AddressedFunction, AddressedStore
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, WORD, Node
from qgap_jax.compiler.lane_lowering import LoweredLane
from qgap_jax.compiler.llvm.addressing import (
    ELEMENT_OFFSET,
    FIRST_ELEMENT,
    RECORDS,
    get_address_variable,
)
from qgap_jax.compiler.llvm.emitter import LLVMEmitter
from qgap_jax.compiler.llvm.instruction_order import interleave_chains, shorten_lifetimes
from qgap_jax.compiler.llvm.ir_builder import (
    IRBuilder,
    Operand,
    Value,
    get_element_type,
    make_literal,
)
from qgap_jax.compiler.llvm.layout import WORD_BYTES
from qgap_jax.compiler.llvm.scratch import FLAG_VECTOR_SIZE, ScratchMemory
from qgap_jax.compiler.scheduling import ScheduleItem
from qgap_jax.compiler.variables import EPISODE, FEATURE, ITERATION, PAIR, STATE, Variable


class PlanningSchedule(NamedTuple):
    """The bodies of the planning loops, most for the `Stage` of the same name."""

    normals: tuple[AddressedFunction, int] | None  # the `NormalSampler`, and its iteration count
    samplers: list[tuple[AddressedFunction, int]]  # each `SampleFunction`, and its iteration count
    refresh_transitions: AddressedFunction | None
    refresh_pair: AddressedFunction | None
    regression: list[AddressedFunction]  # for each `RegressionLoop`
    last_backup: AddressedFunction | None
    backup: AddressedFunction
    select: AddressedFunction


# Emits a function for one visit, with a vector width and further inputs, and returns its outputs.
type FunctionEmitter = Callable[
    [AddressedFunction, Value, int, Mapping[Variable, Value]], dict[Variable, Value]
]


class PlanningLoopBuilder:
    """Emits the planning loops of one block of lanes.

    Args:
        builder: receives the instructions.
        lowered: the lane.
        schedule: the bodies of the loops.
        scratch: the block's scratch arrays.
        uniform_values: the variables that have one value for all visits.
        lane_count: G, the number of lanes in the block.
        vector_width: the number of states in a vector.
        tile_size: the number of pairs in a vector.
    """

    def __init__(
        self,
        *,
        builder: IRBuilder,
        lowered: LoweredLane,
        schedule: PlanningSchedule,
        scratch: ScratchMemory,
        uniform_values: Mapping[Variable, Value],
        lane_count: Value,
        vector_width: int,
        tile_size: int,
    ) -> None:
        assert lowered.planning is not None
        self._builder = builder
        self._error_flags = lowered.error_flags
        self._planning = lowered.planning
        self._regression = lowered.regression
        self._horizon, self._state_count, self._action_count = lowered.shape
        self._schedule = schedule
        self._scratch = scratch
        self._uniform_values = dict(uniform_values)
        self._lane_count = lane_count
        self._width = vector_width
        self._tile_size = tile_size

    def emit_planning(self, completed_episodes: Value, emit_function: FunctionEmitter) -> None:
        """Refresh and plan after `completed_episodes`, in the lanes whose agent does so."""
        builder = self._builder
        self._uniform_values[EPISODE] = completed_episodes
        should_refresh = self._planning.should_refresh
        if should_refresh is None:
            self._emit_sweep(0, self._lane_count)
            return

        def refresh_and_plan(lane: Value) -> None:
            self._emit_refresh(lane, should_refresh, emit_function)
            self._emit_sweep(lane, builder.emit_add(lane, 1))

        def emit_should_plan(start: Operand, stride: Operand, width: int) -> Value:
            has_request = self._scratch.emit_any_visit(should_refresh, start, stride, width)
            is_first = builder.emit_compare("icmp eq", completed_episodes, 0)
            return builder.emit_binary("or", has_request, is_first)

        def visit_lanes() -> None:
            with builder.open_range_loop(0, self._lane_count) as lane:
                should_plan = emit_should_plan(lane, self._lane_count, 1)
                builder.emit_if(should_plan, lambda: refresh_and_plan(lane))

        builder.emit_if(emit_should_plan(0, FLAG_VECTOR_SIZE, FLAG_VECTOR_SIZE), visit_lanes)

    def _emit_refresh(
        self, lane: Value, should_refresh: Variable, emit_function: FunctionEmitter
    ) -> None:
        builder = self._builder
        transitions, pair = self._schedule.refresh_transitions, self._schedule.refresh_pair
        assert transitions is not None and pair is not None

        def refresh_visit(visit: Value) -> None:
            with builder.open_range_loop(0, self._state_count) as s:
                emit_function(transitions, visit, 1, {STATE: builder.emit_cast("trunc", s, "i32")})
            self._scratch.store_outputs(emit_function(pair, visit, 1, {}), visit)

        with builder.open_range_loop(lane, self._scratch.visit_count, self._lane_count) as visit:
            is_requested = self._scratch.load_variable(should_refresh, visit)
            builder.emit_if(is_requested, lambda: refresh_visit(visit))

    def _emit_sweep(self, start_lane: Operand, stop_lane: Value) -> None:
        """Emit backward induction for a range of the block's lanes."""
        builder = self._builder
        schedule = self._schedule
        pair_count = self._state_count * self._action_count
        if schedule.normals is not None:
            # The last vector of the first half extends into the second, so it is stored first.
            function, count = schedule.normals
            with builder.open_range_loop(start_lane, stop_lane) as lane:
                self._emit_vector_loop(
                    function, lane, FEATURE, count, self._width, {}, reverse=True
                )
        for function, iteration_count in schedule.samplers:
            with (
                builder.open_range_loop(start_lane, stop_lane) as lane,
                builder.open_range_loop(0, iteration_count) as iteration,
            ):
                inputs = {ITERATION: builder.emit_cast("trunc", iteration, "i32")}
                self._emit_vector_loop(function, lane, PAIR, pair_count, self._tile_size, inputs)

        with builder.open_range_loop(self._horizon - 1, -1, -1) as h:
            step_start = builder.emit_binary("mul", h, self._lane_count)
            start = builder.emit_add(step_start, start_lane)
            stop = builder.emit_add(step_start, stop_lane)

            def emit_backups(function: AddressedFunction) -> None:
                with builder.open_range_loop(start, stop) as visit:
                    inputs = self._emit_next_value_addresses(visit)
                    self._emit_vector_loop(
                        function, visit, PAIR, pair_count, self._tile_size, inputs
                    )

            self._emit_regression(start, stop)
            if (last_backup := schedule.last_backup) is None:
                emit_backups(schedule.backup)
            else:
                is_last = builder.emit_compare("icmp eq", h, self._horizon - 1)
                builder.emit_if(is_last, lambda: emit_backups(last_backup))
                is_earlier = builder.emit_binary("xor", is_last, make_literal([True], BOOL))
                builder.emit_if(is_earlier, lambda: emit_backups(schedule.backup))
            with builder.open_range_loop(start, stop) as visit:
                self._emit_selections(visit)

    def _emit_regression(self, start: Value, stop: Value) -> None:
        """Run each `RegressionLoop` for a range of one step's visits."""
        builder = self._builder
        for loop, function in zip(self._regression, self._schedule.regression, strict=True):
            with (
                builder.open_range_loop(start, stop) as visit,
                builder.open_range_loop(0, loop.iteration_count) as iteration,
            ):
                inputs = self._emit_next_value_addresses(visit)
                inputs[ITERATION] = builder.emit_cast("trunc", iteration, "i32")
                self._emit_vector_loop(
                    function, visit, FEATURE, loop.feature_count, self._width, inputs
                )

    def _emit_next_value_addresses(self, visit: Value) -> dict[Variable, Value]:
        """Return the addresses of the values of the step after `visit`."""
        next_visit = self._builder.emit_add(visit, self._lane_count)
        return {
            get_address_variable(buffer): self._scratch.emit_state_address(variable, next_visit)
            for variable, buffer in self._planning.next_values.items()
        }

    def _emit_selections(self, visit: Value) -> None:
        """Compute the actions and values of all states of one lane's step."""
        builder = self._builder
        scratch = self._scratch

        def accumulate(variable: Variable, terms: Value, is_active: Value, opcode: str) -> None:
            zeros = make_literal([0] * self._width, variable.dtype)
            terms = builder.emit_select(is_active, terms, zeros)

            def add_terms() -> None:
                total = scratch.load_variable(variable, visit)
                for element in range(self._width):
                    total = builder.emit_binary(opcode, total, builder.emit_extract(terms, element))
                scratch.store_variable(variable, visit, total)

            comparison = "fcmp une" if variable.dtype == FLOAT else "icmp ne"
            is_nonzero = builder.emit_compare(comparison, terms, zeros)
            builder.emit_if(builder.emit_any(is_nonzero), add_terms)

        def store_outputs(
            outputs: Mapping[Variable, Value], first: Value, is_active: Value
        ) -> None:
            for variable in self._planning.next_values:
                builder.emit_store(
                    scratch.emit_state_address(variable, visit, first), outputs[variable]
                )
            accumulate(self._error_flags, outputs[self._error_flags], is_active, "or")
            switch_count = self._planning.switch_count
            if switch_count is not None:
                accumulate(switch_count, outputs[switch_count], is_active, "fadd")

        self._emit_vector_loop(
            self._schedule.select, visit, STATE, self._state_count, self._width, {}, store_outputs
        )

    def _emit_vector_loop(
        self,
        function: AddressedFunction,
        visit: Value,
        index_variable: Variable,
        stop: int,
        width: int,
        inputs: Mapping[Variable, Value],
        use_outputs: Callable[[Mapping[Variable, Value], Value, Value], None] | None = None,
        reverse: bool = False,
    ) -> None:
        """Run `function` of one visit for each value of `index_variable` from 0 to `stop`.

        `use_outputs` receives each vector of outputs, its first index, and its active elements.
        """
        builder = self._builder
        values = self._uniform_values | dict(inputs)
        values[ELEMENT_OFFSET] = make_literal(range(0, WORD_BYTES * width, WORD_BYTES), WORD)

        def read_variable(variable: Variable, count: int, first_element: int) -> Value:
            if variable in values:
                return builder.emit_extract(values[variable], first_element, count)
            return self._scratch.load_variable(variable, visit)

        variables = {node.variable for node in function.list_nodes() if node.op is ir.Op.INPUT}
        uniform_variables = frozenset(variables - {index_variable, ELEMENT_OFFSET})
        emitter = _ConsecutiveEmitter(builder, function, width, read_variable, uniform_variables)
        emitter.emit_loop_invariants(uniform_variables - {FIRST_ELEMENT})
        starts = range(0, stop, width)[:: -1 if reverse else 1]
        with builder.open_range_loop(starts.start, starts.stop, starts.step) as first:
            values[FIRST_ELEMENT] = builder.emit_cast("trunc", first, "i32")
            indices = builder.emit_splat(values[FIRST_ELEMENT], width)
            indices = builder.emit_add(indices, make_literal(range(width), INDEX))
            if index_variable == FEATURE:  # the only one that indexes memory
                indices = builder.emit_minimum(indices, make_literal([stop - 1] * width, INDEX))
            values[index_variable] = indices
            wide_indices = builder.emit_splat(first, width)
            limits = make_literal([stop - element for element in range(width)], "int64")
            emitter.active_mask = builder.emit_compare("icmp slt", wide_indices, limits)
            outputs = emitter.emit_function()
            if use_outputs is not None:
                use_outputs(outputs, first, emitter.active_mask)


class _ConsecutiveEmitter(LLVMEmitter):
    """Emits a function whose stores, and loads at `ELEMENT_OFFSET`, access consecutive words."""

    @override
    def _reorder_items(self, items: list[ScheduleItem]) -> list[ScheduleItem]:
        return interleave_chains(shorten_lifetimes(items))

    @override
    def _emit_load(self, node: Node) -> Value:
        base, offset = node.operands
        if offset.op is ir.Op.ADD:
            first_offset, last_term = offset.operands
            if last_term is ir.make_input(ELEMENT_OFFSET) and self._is_uniform(first_offset):
                address = self._emit_address(base, first_offset, node.displacement)
                return self._builder.emit_load(address, get_element_type(node.dtype), self._width)
        return super()._emit_load(node)

    @override
    def _emit_stores(
        self, stores: Sequence[AddressedStore], unlikely_stores: Sequence[AddressedStore] = ()
    ) -> None:
        for store, word in zip(stores, self._emit_nodes(s.word for s in stores), strict=True):
            address = self._emit_address(ir.make_input(RECORDS), store.offset, store.displacement)
            self._builder.emit_store(address, word)

    def _emit_address(self, base: Node, offset: Node, displacement: int) -> Value:
        base_value, offset_value = self._scalar_emitter._emit_nodes([base, offset])
        address = self._builder.emit_address(base_value, offset_value)
        return self._builder.emit_address(address, displacement)
