"""The scratch arrays through which the kernel's loops pass variables to each other."""

import dataclasses
import math
from collections.abc import Mapping

from qgap_jax.compiler.ir import BOOL, WORD
from qgap_jax.compiler.lane_lowering import LoweredLane
from qgap_jax.compiler.llvm.ir_builder import (
    IRBuilder,
    Operand,
    Value,
    get_element_type,
    make_literal,
    to_value,
)
from qgap_jax.compiler.llvm.layout import WORD_BYTES
from qgap_jax.compiler.variables import Variable, VariableKind
from qgap_jax.utils.alignment import CACHE_LINE_BYTES

FLAG_VECTOR_SIZE = 16  # the number of booleans that are tested at a time


class ScratchMemory:
    """Allocates an array for each variable on first use, and emits the accesses to it.

    An array has one element for each visit of a block, and for each lane after the last step. It is
    padded at both ends, so that a vector may start before the first visit or end after the last.

    Args:
        builder: receives the instructions.
        lowered: the lane.
        base: the address of the scratch memory.
        lane_count: the number of lanes in the current block.
        max_block_size: the largest value of `lane_count`.
        vector_width: the number of elements in a vector.

    Attributes:
        byte_count: the size of all the arrays that have been allocated so far.
        visit_count: the number of visits in an episode of the current block.
    """

    def __init__(
        self,
        builder: IRBuilder,
        lowered: LoweredLane,
        base: Value,
        lane_count: Value,
        max_block_size: int,
        vector_width: int,
    ) -> None:
        horizon, state_count, _ = lowered.shape
        self.byte_count = 0
        self.visit_count = builder.emit_binary("mul", lane_count, horizon)
        self._builder = builder
        self._has_wide_masks = vector_width == 4
        self._lowered = lowered
        self._base = base
        self._lane_count = lane_count
        self._capacity = (horizon + 1) * max_block_size + max(vector_width, FLAG_VECTOR_SIZE)
        self._row_bytes = WORD_BYTES * vector_width * math.ceil(state_count / vector_width)
        self._array_offsets: dict[Variable, int] = {}
        self._row_array_offsets: dict[Variable, int] = {}

    def load_variable(self, variable: Variable, visit: Operand, width: int = 1) -> Value:
        """Load `variable` for `width` consecutive visits, starting at `visit`."""
        address = self._emit_visit_address(variable, visit)
        if self._is_wide_mask(variable):
            words = self._builder.emit_load(address, "i64", width)
            return self._builder.emit_compare("icmp slt", words, make_literal([0] * width, WORD))
        return self._builder.emit_load(address, get_element_type(variable.dtype), width)

    def store_variable(self, variable: Variable, visit: Operand, value: Value) -> None:
        """Store the scalar or vector `value` to `variable`, starting at `visit`."""
        if self._is_wide_mask(variable):
            value = self._builder.emit_cast("sext", value, "i64")
        self._builder.emit_store(self._emit_visit_address(variable, visit), value)

    def store_outputs(self, outputs: Mapping[Variable, Value], visit: Operand) -> None:
        """Call `store_variable` for each of `outputs`."""
        for variable, value in outputs.items():
            self.store_variable(variable, visit, value)

    def emit_any_visit(self, flag: Variable, start: Operand, stride: Operand, width: int) -> Value:
        """Return whether `flag` is set in the vector at any visit `start + n stride`."""
        builder = self._builder
        with builder.open_while_loop([to_value(start), make_literal([False], BOOL)]) as loop:
            visit, result = loop.carry
            builder.emit_loop_test(loop, builder.emit_compare("icmp slt", visit, self.visit_count))
            is_set = builder.emit_any(self.load_variable(flag, visit, width))
            loop.next_carry = [
                builder.emit_add(visit, stride),
                builder.emit_binary("or", result, is_set),
            ]
        return result

    def emit_state_address(self, variable: Variable, visit: Operand, state: Operand = 0) -> Value:
        """Return the address of `variable[visit, state]`, in an array with a word for each state.

        That array is separate from the one that `load_variable` reads.
        """
        row = self._emit_element_address(self._row_array_offsets, variable, visit, self._row_bytes)
        return self._builder.emit_address(row, state, WORD_BYTES)

    def _is_wide_mask(self, variable: Variable) -> bool:
        """Return whether `variable` is a boolean that is stored as a word, as AVX2 computes it."""
        return (
            self._has_wide_masks
            and variable.dtype == BOOL
            and variable.kind is not VariableKind.ACCUMULATOR
        )

    def _emit_visit_address(self, variable: Variable, visit: Operand) -> Value:
        # The carry after a step is the carry before the next, so they share one array.
        if variable.kind is VariableKind.NEXT_CARRY:
            variable = dataclasses.replace(variable, kind=VariableKind.CARRY)
            visit = self._builder.emit_add(visit, self._lane_count)
        elif variable == self._lowered.transition_state:
            variable = self._lowered.carry_state
        element_bytes = WORD_BYTES if self._is_wide_mask(variable) else variable.dtype.itemsize
        return self._emit_element_address(self._array_offsets, variable, visit, element_bytes)

    def _emit_element_address(
        self, offsets: dict[Variable, int], variable: Variable, visit: Operand, element_bytes: int
    ) -> Value:
        if variable not in offsets:
            offsets[variable] = self.byte_count + CACHE_LINE_BYTES
            line_count = 1 + math.ceil(self._capacity * element_bytes / CACHE_LINE_BYTES)
            self.byte_count += CACHE_LINE_BYTES * line_count
        address = self._builder.emit_address(self._base, visit, element_bytes)
        return self._builder.emit_address(address, offsets[variable])
