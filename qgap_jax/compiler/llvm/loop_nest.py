"""Generates the CPU kernel: the loops around a lane's functions.

The kernel runs its lanes one block at a time. With G lanes in a block, an episode consists of
N = H G visits, where step h of lane g is visit h G + g. Each variable has a scratch array with one
element for each visit, and an episode is a few loops over those arrays:

1. Vector code samples the initial states and the random numbers.
2. Scalar code follows the policies. The lanes are interleaved, which hides the latency of each.
3. If necessary, `policy_evaluation` evaluates the policies, and the bootstrap values are propagated
   backwards.
4. Vector code updates the tables. The visits after the last one that the agent learns from are only
   counted.
5. A planning or linear agent plans, in the loops of `planning_loops`. A federated agent may end its
   round, in those of `round_loops`.

A vector may end after visit N, or start before visit 0. Those elements belong to a dummy lane. They
contain stale but valid indices, and never enter a branch or a loop.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qgap_jax.compiler.function import AddressedFunction
from qgap_jax.compiler.ir import BOOL, FLOAT
from qgap_jax.compiler.lane_lowering import LoweredLane
from qgap_jax.compiler.llvm.addressing import (
    DUMMY_LANE_OFFSET,
    LANE_OFFSET,
    RECORDS,
    UPDATED_RECORDS,
    Layout,
)
from qgap_jax.compiler.llvm.arguments import ControlArgument, KernelArgument, list_arguments
from qgap_jax.compiler.llvm.emitter import LLVMEmitter
from qgap_jax.compiler.llvm.ir_builder import (
    KERNEL_PARAMETER,
    IRBuilder,
    Value,
    get_element_type,
    make_literal,
)
from qgap_jax.compiler.llvm.layout import WORD_BYTES
from qgap_jax.compiler.llvm.loop_fission import SHOULD_UPDATE, split_loops
from qgap_jax.compiler.llvm.planning_layout import PlanningLayout
from qgap_jax.compiler.llvm.planning_loops import PlanningLoopBuilder
from qgap_jax.compiler.llvm.policy_evaluation import PolicyEvaluationBuilder
from qgap_jax.compiler.llvm.prefetching import PREFETCH_DISTANCE
from qgap_jax.compiler.llvm.round_loops import emit_round_end
from qgap_jax.compiler.llvm.scratch import ScratchMemory
from qgap_jax.compiler.variables import (
    EPISODE,
    LANE_CONSTANT_KINDS,
    STATE,
    STEP,
    SUBOPTIMALITY,
    Variable,
    VariableKind,
)

_ZERO = make_literal([0], FLOAT)


class LLVMKernel(NamedTuple):
    """A generated kernel.

    Attributes:
        source: the LLVM IR of a function that takes the address of an array of 64-bit arguments.
        arguments: the meaning of each argument. That of a lane constant is the address of an array
            (lanes,), and that of an accumulator is the address of an array (lanes, H). That of any
            other variable is its value.
        scratch_bytes: the size of the scratch memory.
    """

    source: str
    arguments: list[KernelArgument]
    scratch_bytes: int


def generate_kernel(
    lowered: LoweredLane, layout: Layout, max_block_size: int, vector_width: int
) -> LLVMKernel:
    """Generate the kernel of a lane.

    Args:
        lowered: the lane.
        layout: the locations of its tables.
        max_block_size: the largest number of lanes that are interleaved.
        vector_width: the number of visits in a vector, 4 or 8.

    Returns:
        The kernel, which works for any number of lanes and instances.
    """
    arguments = list_arguments(lowered, layout)
    builder = IRBuilder(has_avx512=vector_width == 8)
    values = {
        argument: builder.emit_load(builder.emit_address(KERNEL_PARAMETER, WORD_BYTES * i), "i64")
        for i, argument in enumerate(arguments)
    }
    scratch_base = builder.emit_address(values[ControlArgument.SCRATCH], 0)
    total_lane_count = values[ControlArgument.LANE_COUNT]
    block_size = values[ControlArgument.BLOCK_SIZE]
    with builder.open_range_loop(0, total_lane_count, block_size) as first_lane:
        remaining_lane_count = builder.emit_binary("sub", total_lane_count, first_lane)
        lane_count = builder.emit_minimum(remaining_lane_count, block_size)
        scratch = ScratchMemory(
            builder, lowered, scratch_base, lane_count, max_block_size, vector_width
        )
        _LoopNestBuilder(
            builder=builder,
            lowered=lowered,
            layout=layout,
            arguments=values,
            scratch=scratch,
            first_lane=first_lane,
            lane_count=lane_count,
            vector_width=vector_width,
        ).emit_block()
    return LLVMKernel(builder.generate_source(), arguments, scratch.byte_count)


class _LoopNestBuilder:
    """Emits the loops that run one block of lanes.

    Args:
        builder: receives the instructions.
        lowered: the lane.
        layout: the locations of its tables.
        arguments: the values of the kernel's arguments.
        scratch: the block's scratch arrays.
        first_lane: the index of the block's first lane.
        lane_count: G, the number of lanes in the block.
        vector_width: the number of visits in a vector.
    """

    def __init__(
        self,
        *,
        builder: IRBuilder,
        lowered: LoweredLane,
        layout: Layout,
        arguments: Mapping[KernelArgument, Value],
        scratch: ScratchMemory,
        first_lane: Value,
        lane_count: Value,
        vector_width: int,
    ) -> None:
        self._builder = builder
        self._lowered = lowered
        self._layout = layout
        self._loops = split_loops(lowered, layout)
        self._arguments = arguments
        self._scratch = scratch
        self._first_lane = first_lane
        self._lane_count = lane_count
        self._width = vector_width
        self._horizon, self._state_count, _ = lowered.shape
        self._visit_count = scratch.visit_count
        self._last_step_start = builder.emit_binary("sub", self._visit_count, lane_count)

        self._lane_constants: list[Variable] = []
        # The variables that have one value for all visits, and so need no scratch array.
        self._uniform_values = {
            RECORDS: arguments[RECORDS],
            UPDATED_RECORDS: arguments[RECORDS],
            DUMMY_LANE_OFFSET: arguments[DUMMY_LANE_OFFSET],
        }
        for argument, value in arguments.items():
            if not isinstance(argument, Variable):
                continue
            if argument.kind in LANE_CONSTANT_KINDS:
                self._lane_constants.append(argument)
            elif argument.kind is VariableKind.READ_ONLY_ADDRESS:
                self._uniform_values[argument] = value

    def emit_block(self) -> None:
        """Emit all the episodes of the block, and record its totals at each sync episode."""
        builder = self._builder
        self._emit_block_setup()
        with builder.open_range_loop(0, self._arguments[ControlArgument.SYNC_COUNT]) as sync_index:
            all_bounds = self._arguments[ControlArgument.EPISODE_BOUNDS]
            bounds = builder.emit_address(all_bounds, sync_index, WORD_BYTES)
            start_episode = builder.emit_load(bounds, "i64")
            stop_episode = builder.emit_load(builder.emit_address(bounds, WORD_BYTES), "i64")
            if self._loops.planning is not None:
                # Episode -1 only makes the initial plan, so that the planning code exists once.
                is_first = builder.emit_cast(
                    "zext", builder.emit_compare("icmp eq", sync_index, 0), "i64"
                )
                needs_plan = builder.emit_binary(
                    "and", is_first, self._arguments[ControlArgument.NEEDS_INIT]
                )
                start_episode = builder.emit_binary("sub", start_episode, needs_plan)
            with builder.open_range_loop(start_episode, stop_episode) as episode:
                self._uniform_values[EPISODE] = episode
                if self._loops.planning is None:
                    self._emit_episode()
                else:
                    builder.emit_if(
                        builder.emit_compare("icmp sge", episode, 0), self._emit_episode
                    )
                    self._emit_planning(builder.emit_add(episode, 1))
            self._emit_totals(sync_index)
        for variable, address, visit in self._iterate_accumulators():
            builder.emit_store(address, self._scratch.load_variable(variable, visit))

    # Before the first episode.

    def _emit_block_setup(self) -> None:
        builder = self._builder
        self._emit_lane_constants()
        for variable, address, visit in self._iterate_accumulators():
            value = builder.emit_load(address, get_element_type(variable.dtype))
            self._scratch.store_variable(variable, visit, value)
        self._emit_vector_loop(self._loops.invariants, self._visit_count)
        needs_init = builder.emit_compare("icmp ne", self._arguments[ControlArgument.NEEDS_INIT], 0)
        builder.emit_if(needs_init, self._emit_initialization)
        self._emit_terminal_values()

    def _emit_lane_constants(self) -> None:
        """Fill the scratch arrays of the step, the lane's offset and the lane's constants."""
        builder = self._builder
        scratch = self._scratch
        with (
            builder.open_range_loop(0, self._horizon) as h,
            builder.open_range_loop(0, self._lane_count) as block_lane,
        ):
            visit = self._emit_visit_index(h, block_lane)
            lane = builder.emit_add(self._first_lane, block_lane)
            scratch.store_variable(STEP, visit, builder.emit_cast("trunc", h, "i32"))
            lane_offset = builder.emit_binary("mul", lane, self._layout.lane_bytes)
            scratch.store_variable(LANE_OFFSET, visit, lane_offset)
            for variable in self._lane_constants:
                dtype = variable.dtype
                address = builder.emit_address(self._arguments[variable], lane, dtype.itemsize)
                value = builder.emit_load(address, get_element_type(dtype))
                scratch.store_variable(variable, visit, value)
        scratch.store_variable(LANE_OFFSET, -self._width, self._emit_dummy_offsets())
        scratch.store_variable(LANE_OFFSET, self._visit_count, self._emit_dummy_offsets())

    def _emit_initialization(self) -> None:
        builder = self._builder
        error_flags = self._lowered.error_flags
        with (
            builder.open_range_loop(0, self._visit_count) as visit,
            builder.open_range_loop(0, self._state_count) as s,
        ):
            inputs = {STATE: builder.emit_cast("trunc", s, "i32")}
            outputs = self._emit_function(self._loops.initialize, visit, 1, inputs)
            flags = self._scratch.load_variable(error_flags, visit)
            flags = builder.emit_binary("or", flags, outputs[error_flags])
            self._scratch.store_variable(error_flags, visit, flags)

    def _emit_terminal_values(self) -> None:
        """Set the bootstrap value and the suboptimality after the last step to 0."""
        builder = self._builder
        with builder.open_range_loop(self._last_step_start, self._visit_count) as visit:
            if self._loops.bootstrap is not None:
                for variable in self._loops.bootstrap.outputs:
                    self._scratch.store_variable(variable, visit, _ZERO)
            if self._loops.suboptimality is not None:
                with builder.open_range_loop(0, self._state_count) as s:
                    next_visit = builder.emit_add(visit, self._lane_count)
                    address = self._scratch.emit_state_address(SUBOPTIMALITY, next_visit, s)
                    builder.emit_store(address, _ZERO)

    # One episode.

    def _emit_episode(self) -> None:
        builder = self._builder
        loops = self._loops
        self._emit_rollout()
        if loops.policy_offsets is not None and loops.suboptimality is not None:
            PolicyEvaluationBuilder(
                builder=builder,
                lowered=self._lowered,
                scratch=self._scratch,
                uniform_values=self._uniform_values,
                lane_count=self._lane_count,
                vector_width=self._width,
            ).emit_evaluation([loops.policy_offsets, loops.suboptimality])
        self._emit_vector_loop(loops.visit_offsets, self._visit_count)

        update_stop = self._visit_count
        if loops.should_update is not None and loops.count_only is not None:
            update_stop = self._emit_update_stop(loops.should_update)
            self._emit_loop(loops.count_only, update_stop, self._visit_count, self._width)

        is_pooled = self._lowered.planning is not None and self._lowered.planning.is_pooled

        def emit_updates() -> None:
            if loops.bootstrap is not None:
                self._emit_bootstrap(loops.bootstrap)
            width = 1 if is_pooled else self._width
            first_function, *later_functions = loops.update
            with builder.open_range_loop(0, update_stop, width) as visit:
                self._emit_prefetches(visit)
                self._emit_iteration(first_function, width, visit)
            for function in later_functions:
                self._emit_loop(function, 0, update_stop, width)

        builder.emit_if(builder.emit_compare("icmp sgt", update_stop, 0), emit_updates)
        if self._lowered.federation is not None:
            emit_round_end(
                builder,
                self._lowered.federation,
                self._scratch,
                episode=self._uniform_values[EPISODE],
                lane_count=self._lane_count,
                vector_width=self._width,
                aggregation_parts=[
                    functools.partial(self._emit_iteration, function, self._width)
                    for function in loops.aggregate
                ],
                emit_active_mask=self._emit_active_mask,
            )

    def _emit_prefetches(self, visit: Value) -> None:
        """Prefetch for the vector that starts `PREFETCH_DISTANCE` after `visit`."""
        builder = self._builder
        for load, element in itertools.product(self._loops.prefetch.roots, range(self._width)):
            later_visit = builder.emit_add(visit, PREFETCH_DISTANCE + element)
            offset = self._scratch.load_variable(load.operands[1].variable, later_visit)
            address = builder.emit_address(self._arguments[RECORDS], offset)
            builder.emit_prefetch(builder.emit_address(address, load.displacement))

    def _emit_planning(self, completed_episodes: Value) -> None:
        assert self._loops.planning is not None and isinstance(self._layout, PlanningLayout)
        PlanningLoopBuilder(
            builder=self._builder,
            lowered=self._lowered,
            schedule=self._loops.planning,
            scratch=self._scratch,
            uniform_values=self._uniform_values,
            lane_count=self._lane_count,
            vector_width=self._width,
            tile_size=self._layout.tile_size,
        ).emit_planning(completed_episodes, self._emit_function)

    def _emit_rollout(self) -> None:
        loops = self._loops
        self._emit_vector_loop(loops.reset, self._lane_count)
        if any(root.depends_on(VariableKind.NOISE) for root in loops.last_rollout.roots):
            self._emit_vector_loop(loops.noise, self._visit_count)
        else:
            self._emit_vector_loop(loops.noise, self._last_step_start)
        self._emit_loop(loops.rollout, 0, self._last_step_start, width=1)
        self._emit_loop(loops.last_rollout, self._last_step_start, self._visit_count, width=1)

    def _emit_update_stop(self, should_update: AddressedFunction) -> Value:
        """Search backwards for the end of the last vector that has a visit to learn from."""
        builder = self._builder
        width = self._width
        padded_count = builder.emit_add(self._visit_count, width - 1)
        padded_count = builder.emit_binary("and", padded_count, -width)
        with builder.open_while_loop([padded_count]) as loop:
            (stop,) = loop.carry
            visit = builder.emit_add(stop, -width)  # if negative, it reads the arrays' padding
            mask = self._emit_function(should_update, visit, width)[SHOULD_UPDATE]
            mask = builder.emit_binary("and", mask, self._emit_active_mask(visit))
            has_no_update = builder.emit_binary(
                "xor", builder.emit_any(mask), make_literal([True], BOOL)
            )
            is_in_range = builder.emit_compare("icmp sge", visit, 0)
            builder.emit_loop_test(loop, builder.emit_binary("and", has_no_update, is_in_range))
            loop.next_carry = [visit]
        return stop

    def _emit_bootstrap(self, function: AddressedFunction) -> None:
        """Propagate the bootstrap values from the last step, for a vector of lanes at a time.

        A vector never extends past the block's last lane. If the block has fewer lanes than a
        vector, it starts among the previous step's visits, whose values are overwritten later.
        """
        builder = self._builder
        last_start = builder.emit_add(self._lane_count, -self._width)
        terminal_values = [make_literal([0] * self._width, FLOAT)] * len(function.outputs)
        with builder.open_range_loop(0, self._lane_count, self._width) as unclamped_start:
            start = builder.emit_minimum(unclamped_start, last_start)
            last_visit = builder.emit_add(self._last_step_start, start)
            with builder.open_while_loop([last_visit, *terminal_values]) as loop:
                visit, *values = loop.carry
                builder.emit_loop_test(loop, builder.emit_compare("icmp sgt", visit, start))
                inputs = dict(zip(function.outputs, values, strict=True))
                outputs = self._emit_function(function, visit, self._width, inputs)
                previous_visit = builder.emit_binary("sub", visit, self._lane_count)
                self._scratch.store_outputs(outputs, previous_visit)
                loop.next_carry = [previous_visit, *outputs.values()]

    # Accumulators.

    def _emit_totals(self, sync_index: Value) -> None:
        """Sum each total over the steps, in order, into the kernel's output."""
        builder = self._builder
        totals = self._lowered.totals
        for total_index, variable in enumerate(totals.values()):
            row = builder.emit_add(total_index, sync_index, scale=len(totals))
            row_start = builder.emit_binary("mul", row, self._arguments[ControlArgument.LANE_COUNT])
            with builder.open_range_loop(0, self._lane_count) as block_lane:
                index = builder.emit_add(row_start, builder.emit_add(self._first_lane, block_lane))
                output = self._arguments[ControlArgument.TOTALS]
                address = builder.emit_address(output, index, FLOAT.itemsize)
                builder.emit_store(address, _ZERO)
                with builder.open_range_loop(
                    block_lane, self._visit_count, self._lane_count
                ) as visit:
                    total = builder.emit_load(address, "double")
                    term = self._scratch.load_variable(variable, visit)
                    builder.emit_store(address, builder.emit_binary("fadd", total, term))

    def _iterate_accumulators(self) -> Iterator[tuple[Variable, Value, Value]]:
        """Emit a loop over the visits, whose body the caller emits while it iterates.

        Yields:
            Each accumulator, the address of its element in the kernel's argument, and the visit.
        """
        builder = self._builder
        with (
            builder.open_range_loop(0, self._horizon) as h,
            builder.open_range_loop(0, self._lane_count) as block_lane,
        ):
            lane = builder.emit_add(self._first_lane, block_lane)
            index = builder.emit_add(h, lane, scale=self._horizon)
            for variable in self._lowered.accumulators.values():
                array = self._arguments[variable]
                address = builder.emit_address(array, index, variable.dtype.itemsize)
                yield variable, address, self._emit_visit_index(h, block_lane)

    # Loop bodies.

    def _emit_vector_loop(self, function: AddressedFunction, stop: Value) -> None:
        self._emit_loop(function, 0, stop, self._width)

    def _emit_loop(
        self, function: AddressedFunction, start: Value | int, stop: Value, width: int
    ) -> None:
        """Run `function` on the visits from `start` to `stop`, and store its outputs."""
        with self._builder.open_range_loop(start, stop, width) as visit:
            self._emit_iteration(function, width, visit)

    def _emit_iteration(self, function: AddressedFunction, width: int, visit: Value) -> None:
        self._scratch.store_outputs(self._emit_function(function, visit, width), visit)

    def _emit_function(
        self,
        function: AddressedFunction,
        visit: Value,
        width: int,
        inputs: Mapping[Variable, Value] | None = None,
    ) -> dict[Variable, Value]:
        """Emit `function` for `width` visits from `visit` on. `inputs` overrides scratch arrays."""
        builder = self._builder
        values = {**self._uniform_values, **(inputs or {})}

        def read_variable(variable: Variable, count: int, first_element: int) -> Value:
            if variable in values:
                return values[variable]
            first_visit = builder.emit_add(visit, first_element)
            return self._scratch.load_variable(variable, first_visit, count)

        active_mask = self._emit_active_mask(visit) if width > 1 else None
        uniform_variables = frozenset(self._uniform_values)
        return LLVMEmitter(
            builder, function, width, read_variable, uniform_variables, active_mask
        ).emit_function()

    def _emit_visit_index(self, h: Value, block_lane: Value) -> Value:
        step_start = self._builder.emit_binary("mul", h, self._lane_count)
        return self._builder.emit_add(step_start, block_lane)

    def _emit_dummy_offsets(self) -> Value:
        return self._builder.emit_splat(self._arguments[DUMMY_LANE_OFFSET], self._width)

    def _emit_active_mask(self, visit: Value) -> Value:
        """Return which elements of the vector at `visit` belong to real lanes."""
        dummy_offsets = self._emit_dummy_offsets()
        offsets = self._scratch.load_variable(LANE_OFFSET, visit, self._width)
        return self._builder.emit_compare("icmp ne", offsets, dummy_offsets)
