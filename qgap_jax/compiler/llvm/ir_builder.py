"""Builds the text of one function in LLVM IR."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

KERNEL_NAME = "run_lanes"


class Value(NamedTuple):
    """A scalar or a vector in LLVM IR. Its string form is a typed operand, such as `i32 %v1`."""

    element_type: str  # such as "i32" or "double"
    width: int  # the number of vector elements, or 1 for a scalar
    name: str  # a register, or the text of a constant

    @property
    def type(self) -> str:
        """Its type in LLVM's syntax."""
        return _format_type(self.element_type, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


type Operand = Value | int  # an `int` stands for an i64 constant

KERNEL_PARAMETER = Value("i64", 1, "%arguments")


def get_element_type(dtype: np.dtype) -> str:
    """Return LLVM's name for `dtype`."""
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def make_literal(elements: ArrayLike, dtype: DTypeLike) -> Value:
    """Return the constant vector with the list of `elements`, or a scalar if there is only one."""
    array = np.asarray(elements, dtype)
    if array.dtype.kind == "f":
        # LLVM writes floats of both sizes as the bits of a double.
        texts = [f"0x{bits:016X}" for bits in array.astype(np.float64).view(np.uint64).tolist()]
    else:
        texts = [str(int(element)) for element in array.tolist()]
    element_type = get_element_type(array.dtype)
    if len(texts) == 1:
        return Value(element_type, 1, texts[0])
    typed_texts = ", ".join(f"{element_type} {text}" for text in texts)
    return Value(element_type, len(texts), f"<{typed_texts}>")


def to_value(operand: Operand) -> Value:
    """Return `operand`, with an `int` converted to an i64 constant."""
    return operand if isinstance(operand, Value) else Value("i64", 1, str(operand))


def _format_type(element_type: str, width: int) -> str:
    return element_type if width == 1 else f"<{width} x {element_type}>"


class WhileLoop:
    """The handle of a loop that `IRBuilder.open_while_loop` is building.

    Attributes:
        carry: the values at the start of an iteration, which are also the results after the loop.
        next_carry: the values for the next iteration. The body must set it.
        exit_label: the block after the loop.
    """

    def __init__(self, carry: list[Value], exit_label: str) -> None:
        self.carry = carry
        self.next_carry: Sequence[Value] = ()
        self.exit_label = exit_label


class IRBuilder:
    """Builds the function `void KERNEL_NAME(i64 %arguments)`.

    Each `emit_` method appends instructions to the current block, and returns their result.

    Args:
        has_avx512: whether the processor has those instructions.
    """

    def __init__(self, has_avx512: bool) -> None:
        self._has_avx512 = has_avx512
        self._lines: list[str] = []
        self._allocations: list[str] = []  # which belong in the entry block
        self._declarations: dict[str, None] = {}  # an ordered set
        self._constants: dict[Value, str] = {}  # the name of each global
        self._current_label = "%body"
        self._id_counter = itertools.count()

    def generate_source(self) -> str:
        """Return the text of the module."""
        header = f"define void @{KERNEL_NAME}({KERNEL_PARAMETER}) nounwind {{"
        entry_block = [*self._allocations, "br label %body"]
        body = ["body:", *self._lines, "ret void"]
        return "\n".join([header, *entry_block, *body, "}", *self._declarations])

    # Arithmetic.

    def emit_instruction(self, element_type: str, width: int, instruction: str) -> Value:
        """Assign the text `instruction` to a new register of the given type."""
        result = self._make_register(element_type, width)
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def emit_binary(self, opcode: str, x: Operand, y: Operand) -> Value:
        """Emit an `opcode`, such as "fadd", whose result has the type of its operands."""
        x = to_value(x)
        return self.emit_instruction(x.element_type, x.width, f"{opcode} {x}, {to_value(y).name}")

    def emit_compare(self, opcode: str, x: Operand, y: Operand) -> Value:
        """Emit a comparison, such as "icmp slt"."""
        x = to_value(x)
        return self.emit_instruction("i1", x.width, f"{opcode} {x}, {to_value(y).name}")

    def emit_add(self, x: Operand, y: Operand, scale: int = 1) -> Value:
        """Emit `x + scale * y`, on integers."""
        return self.emit_binary("add", x, self._emit_scaled(y, scale))

    def emit_select(self, condition: Value, on_true: Value, on_false: Value) -> Value:
        """Emit `on_true if condition else on_false`, for each element."""
        instruction = f"select {condition}, {on_true}, {on_false}"
        return self.emit_instruction(on_true.element_type, on_true.width, instruction)

    def emit_minimum(self, x: Value, y: Value) -> Value:
        """Emit the minimum of two signed integers."""
        return self.emit_select(self.emit_compare("icmp slt", x, y), x, y)

    def emit_cast(
        self, opcode: str, value: Value, element_type: str, width: int | None = None
    ) -> Value:
        """Cast `value` with `opcode`, if necessary. By default the width is unchanged."""
        width = width or value.width
        target_type = _format_type(element_type, width)
        if value.type == target_type:
            return value
        return self.emit_instruction(element_type, width, f"{opcode} {value} to {target_type}")

    def emit_call(self, function_name: str, *arguments: Value) -> Value:
        """Declare and call a function whose result has the type of its first argument."""
        first = arguments[0]
        callee = f"{first.type} @{function_name}"
        parameter_types = ", ".join(argument.type for argument in arguments)
        self._declarations[f"declare {callee}({parameter_types}) nounwind"] = None
        instruction = f"call {callee}({', '.join(map(str, arguments))})"
        return self.emit_instruction(first.element_type, first.width, instruction)

    # Vectors.

    def emit_shuffle(self, x: Value, y: Value, indices: Sequence[int]) -> Value:
        """Emit the vector of the elements at `indices` in the concatenation of `x` and `y`."""
        instruction = f"shufflevector {x}, {y}, {make_literal(indices, np.int32)}"
        return self.emit_instruction(x.element_type, len(indices), instruction)

    def emit_extract(self, vector: Value, start: int, count: int = 1) -> Value:
        """Emit `vector[start : start + count]`, which is a scalar if `count` is 1."""
        if vector.width == count:
            return vector
        if count == 1:
            instruction = f"extractelement {vector}, i32 {start}"
            return self.emit_instruction(vector.element_type, 1, instruction)
        return self.emit_shuffle(vector, vector, range(start, start + count))

    def emit_concatenate(self, parts: Sequence[Value]) -> Value:
        """Concatenate scalars, or vectors whose number is a power of two."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].width > 1:
            middle = len(parts) // 2
            first_half = self.emit_concatenate(parts[:middle])
            second_half = self.emit_concatenate(parts[middle:])
            return self.emit_shuffle(first_half, second_half, range(2 * first_half.width))
        vector = Value(parts[0].element_type, len(parts), "undef")
        for index, scalar in enumerate(parts):
            vector = self._emit_insert(vector, scalar, index)
        return vector

    def emit_splat(self, scalar: Value, width: int) -> Value:
        """Emit a vector of `width` copies of `scalar`."""
        if width == 1:
            return scalar
        undefined = Value(scalar.element_type, width, "undef")
        return self.emit_shuffle(self._emit_insert(undefined, scalar, 0), undefined, [0] * width)

    def emit_any(self, mask: Value) -> Value:
        """Emit the scalar that tells whether any element of `mask` is true."""
        bits = self.emit_cast("bitcast", mask, f"i{mask.width}", width=1)
        return self.emit_compare("icmp ne", bits, 0)

    # Memory.

    def emit_address(self, base: Value, offset: Operand, scale: int = 1) -> Value:
        """Emit the pointer `scale * offset` bytes after `base`, which is a pointer or an i64."""
        pointer = self.emit_cast("inttoptr", base, "i8*")
        byte_offset = self._emit_scaled(offset, scale)
        instruction = f"getelementptr inbounds i8, {pointer}, {byte_offset}"
        return self.emit_instruction("i8*", 1, instruction)

    def emit_load(
        self, address: Value, element_type: str, width: int = 1, *, is_volatile: bool = False
    ) -> Value:
        """Load `width` consecutive elements from `address`. A boolean occupies one byte."""
        if element_type == "i1":
            flags = self.emit_load(address, "i8", width)
            return self.emit_compare("icmp ne", flags, make_literal([0] * width, np.int8))
        value_type = _format_type(element_type, width)
        pointer = self.emit_cast("bitcast", address, f"{value_type}*")
        opcode = "load volatile" if is_volatile else "load"
        instruction = f"{opcode} {value_type}, {pointer}, align 1"
        return self.emit_instruction(element_type, width, instruction)

    def emit_store(self, address: Value, value: Value, *, is_volatile: bool = False) -> None:
        """Store `value` at `address`. A boolean occupies one byte."""
        if value.element_type == "i1":
            value = self.emit_cast("zext", value, "i8")
        pointer = self.emit_cast("bitcast", address, f"{value.type}*")
        opcode = "store volatile" if is_volatile else "store"
        self._lines.append(f"{opcode} {value}, {pointer}, align 1")

    def emit_prefetch(self, address: Value) -> None:
        """Start loading the cache line at `address`."""
        self._declarations["declare void @llvm.prefetch.p0(i8*, i32, i32, i32)"] = None
        self._lines.append(f"call void @llvm.prefetch.p0({address}, i32 0, i32 3, i32 1)")

    def emit_constant_operand(self, literal: Value) -> Value:
        """Return the vector `literal` in a form that an instruction can read from memory.

        Only AVX-512 can broadcast such an operand. Otherwise it must be stored as a whole vector.
        """
        if self._has_avx512:
            return literal
        name = self._constants.setdefault(literal, f"@constant{len(self._constants)}")
        self._declarations[f"{name} = private constant {literal}, align 32"] = None
        instruction = f"load {literal.type}, {literal.type}* {name}, align 32"
        return self.emit_instruction(literal.element_type, literal.width, instruction)

    def allocate_stack(self, word_count: int) -> Value:
        """Return the address of `word_count` 64-bit words on the stack."""
        pointer = self._make_register("i64*", 1)
        self._allocations.append(f"{pointer.name} = alloca i64, i32 {word_count}, align 64")
        return self.emit_cast("bitcast", pointer, "i8*")

    # Control flow.

    def emit_if(
        self,
        condition: Value,
        emit_body: Callable[[], Sequence[Value] | None],
        default_values: Sequence[Value] = (),
    ) -> list[Value]:
        """Emit a block that only runs if a condition is true.

        Args:
            condition: a scalar boolean.
            emit_body: emits the block, and returns its results if it has any.
            default_values: the results if the block is skipped.

        Returns:
            The results of the block, or `default_values`.
        """
        entry_label = self._current_label
        body_label = self._make_label()
        exit_label = self._make_label()
        self._start_block(body_label, f"br {condition}, label {body_label}, label {exit_label}")
        results = emit_body() or ()
        last_body_label = self._current_label
        self._start_block(exit_label, f"br label {exit_label}")
        return [
            self.emit_instruction(
                result.element_type,
                result.width,
                _format_phi(result, last_body_label, default, entry_label),
            )
            for result, default in zip(results, default_values, strict=True)
        ]

    @contextlib.contextmanager
    def open_while_loop(self, initial_carry: Sequence[Value]) -> Iterator[WhileLoop]:
        """Emit a loop around the `with` block, starting from `initial_carry`.

        The block must call `emit_loop_test`, and set the loop's `next_carry`.
        """
        entry_label = self._current_label
        header_label = self._make_label()
        self._start_block(header_label, f"br label {header_label}")
        carry = [self._make_register(value.element_type, value.width) for value in initial_carry]
        loop = WhileLoop(carry, exit_label=self._make_label())
        header_position = len(self._lines)
        yield loop
        self._lines[header_position:header_position] = [
            f"{value.name} = {_format_phi(initial, entry_label, updated, self._current_label)}"
            for value, initial, updated in zip(carry, initial_carry, loop.next_carry, strict=True)
        ]
        self._start_block(loop.exit_label, f"br label {header_label}")

    def emit_loop_test(self, loop: WhileLoop, should_continue: Value) -> None:
        """Exit `loop` here, unless `should_continue` is true."""
        label = self._make_label()
        self._start_block(label, f"br {should_continue}, label {label}, label {loop.exit_label}")

    @contextlib.contextmanager
    def open_range_loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)` around the `with` block, and yield `index`.

        The condition is tested at the bottom of the loop, which saves one jump in each iteration.
        A `step` that is not an `int` must be positive.
        """
        is_descending = isinstance(step, int) and step < 0
        comparison = "icmp sgt" if is_descending else "icmp slt"
        entry_label = self._current_label
        header_label = self._make_label()
        exit_label = self._make_label()
        targets = f"label {header_label}, label {exit_label}"
        index = self._make_register("i64", 1)
        is_nonempty = self.emit_compare(comparison, start, stop)
        self._start_block(header_label, f"br {is_nonempty}, {targets}")
        header_position = len(self._lines)
        yield index
        next_index = self.emit_add(index, step)
        phi = _format_phi(to_value(start), entry_label, next_index, self._current_label)
        self._lines.insert(header_position, f"{index.name} = {phi}")
        should_continue = self.emit_compare(comparison, next_index, stop)
        self._start_block(exit_label, f"br {should_continue}, {targets}")

    def _emit_scaled(self, operand: Operand, scale: int) -> Value:
        return to_value(operand) if scale == 1 else self.emit_binary("mul", operand, scale)

    def _emit_insert(self, vector: Value, scalar: Value, index: int) -> Value:
        instruction = f"insertelement {vector}, {scalar}, i32 {index}"
        return self.emit_instruction(vector.element_type, vector.width, instruction)

    def _make_register(self, element_type: str, width: int) -> Value:
        return Value(element_type, width, f"%v{next(self._id_counter)}")

    def _make_label(self) -> str:
        return f"%b{next(self._id_counter)}"

    def _start_block(self, label: str, terminator: str) -> None:
        """End the current block with the instruction `terminator`, and start the block `label`."""
        self._lines += [terminator, f"{label.removeprefix('%')}:"]
        self._current_label = label


def _format_phi(first: Value, first_label: str, second: Value, second_label: str) -> str:
    return f"phi {first.type} [{first.name}, {first_label}], [{second.name}, {second_label}]"
