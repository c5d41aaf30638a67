"""Emits nodes as C++ statements, which have no undefined behaviour for any input."""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import InvalidIRError
from qgap_jax.compiler.ir import BOOL, Node, Op
from qgap_jax.compiler.scheduling import BranchGroup, schedule_nodes
from qgap_jax.compiler.variables import Buffer, Variable

# The definitions that the emitted code needs.
PRELUDE = """\
typedef signed char i8;    typedef short i16;           typedef int i32;
typedef unsigned char u8;  typedef unsigned short u16;  typedef unsigned u32;
typedef long long i64;     typedef unsigned long long u64;
typedef float f32;         typedef double f64;
#define DEVICE static __device__ __forceinline__
template <class To, class From> DEVICE To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
"""

_BINARY_OPERATORS = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.DIV: "/",
    Op.REM: "%",
    Op.SHL: "<<",
    Op.SHR: ">>",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.LT: "<",
    Op.LE: "<=",
    Op.EQ: "==",
    Op.NE: "!=",
}
_MATH_FUNCTIONS = {
    Op.SQRT: "sqrt",
    Op.ABS: "fabs",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.RINT: "rint",
    Op.FMA: "fma",
}
# C++ defines overflow only for unsigned integers, so these are computed in an unsigned type.
_WRAPPING_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL)


def format_type(dtype: np.dtype) -> str:
    """Return the name of `dtype` in `PRELUDE`."""
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def format_literal(value: np.generic) -> str:
    """Return an expression with exactly the type and the bits of `value`."""
    if value.dtype == BOOL:
        return "true" if value else "false"
    type_name = format_type(value.dtype)
    bits = value.view(f"u{value.itemsize}")
    if value.dtype.kind != "f":
        return f"{type_name}({bits}ull)"
    if np.isfinite(value):
        return f"{type_name}({float(value.item()).hex()})"
    return f"bitcast<{type_name}>({format_literal(bits)})"


def format_read_only_load(pointer: str, shape: Sequence[int], index: Sequence[str]) -> str:
    """Return the expression that loads an element of an array that never changes.

    Args:
        pointer: the expression of the array's address.
        shape: the shape of the array, which is row-major and has fewer than 2^32 elements.
        index: an expression for each axis.
    """
    terms = [
        f"u32({component}) * {math.prod(shape[axis + 1 :])}u"
        for axis, component in enumerate(index)
    ]
    offset = " + ".join(terms) if terms else "0"
    return f"__ldg({pointer} + ({offset}))"


class CppEmitter:
    """Emits each node once, when it is first needed.

    Args:
        format_input: returns the expression of a variable.
        format_load: returns the expression of an element, from its buffer and its index.

    Attributes:
        lines: the statements that have been emitted, indented as a function's body.
    """

    def __init__(
        self,
        format_input: Callable[[Variable], str],
        format_load: Callable[[Buffer, Sequence[str]], str],
    ) -> None:
        self.lines: list[str] = []
        self._format_input = format_input
        self._format_load = format_load
        # The C++ variables of each node, with one map for each open block. A loop has one variable
        # for each of its results, and any other node has exactly one.
        self._names: ChainMap[Node, list[str]] = ChainMap()
        self._id_counter = itertools.count()

    def emit_nodes(self, nodes: Iterable[Node]) -> list[str]:
        """Emit `nodes` and their missing operands, and return an expression for each."""
        nodes = list(nodes)
        for item in schedule_nodes(nodes, self._is_available):
            if isinstance(item, tuple):
                self._emit_branch(item)
            elif item.op is Op.WHILE:
                self._names[item] = self._emit_loop(item)
            else:
                self._names[item] = [self._emit_variable(item.dtype, self._format_operation(item))]
        return [self.get_expression(node) for node in nodes]

    def get_expression(self, node: Node) -> str:
        """Return the expression of `node`, which is a constant, an input, or already emitted."""
        if node.is_constant:
            return format_literal(node.value)
        if node.op is Op.INPUT:
            return self._format_input(node.variable)
        return self._names[node][0]

    def _is_available(self, node: Node) -> bool:
        return node.op in (Op.CONSTANT, Op.INPUT) or node in self._names

    def _emit_line(self, text: str) -> None:
        self.lines.append("  " * len(self._names.maps) + text)

    def _emit_variable(self, dtype: np.dtype, expression: str) -> str:
        # There is no initialiser, because NVRTC follows every path through initialisers, which
        # takes exponential time.
        name = f"v{next(self._id_counter)}"
        self._emit_line(f"{format_type(dtype)} {name}; {name} = {expression};")
        return name

    def _emit_assignments(self, names: Sequence[str], nodes: Iterable[Node]) -> None:
        for name, expression in zip(names, self.emit_nodes(nodes), strict=True):
            self._emit_line(f"{name} = {expression};")

    @contextlib.contextmanager
    def _open_block(self, header: str) -> Iterator[None]:
        self._emit_line(header + " {")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._emit_line("}")

    def _format_operation(self, node: Node) -> str:
        """Return an expression that gives the value of `node` when assigned to its type."""
        if node.op is Op.LOOP_RESULT:
            return self._names[node.operands[0]][node.loop_slot.position]
        operands = [self.get_expression(operand) for operand in node.operands]
        if node.op in _WRAPPING_OPS and node.dtype.kind in "iu":
            # A narrower type would be promoted to a signed int.
            unsigned_type = f"u{max(32, 8 * node.dtype.itemsize)}"
            operands = [f"{unsigned_type}({operand})" for operand in operands]
        if node.op in _BINARY_OPERATORS:
            return f"{operands[0]} {_BINARY_OPERATORS[node.op]} {operands[1]}"
        if node.op in _MATH_FUNCTIONS:
            suffix = "f" if node.dtype == np.float32 else ""
            return f"{_MATH_FUNCTIONS[node.op]}{suffix}({', '.join(operands)})"
        match node.op:
            case Op.LOAD:
                return self._format_load(node.buffer, operands)
            case Op.NEG:
                return f"-{operands[0]}"
            case Op.NOT:
                return f"!{operands[0]}" if node.dtype == BOOL else f"~{operands[0]}"
            case Op.UNORDERED:
                return " | ".join(f"({operand} != {operand})" for operand in operands)
            case Op.SELECT:
                return f"{operands[0]} ? {operands[1]} : {operands[2]}"
            case Op.CONVERT:
                return operands[0]
            case Op.BITCAST:
                source_type = format_type(node.operands[0].dtype)
                return f"bitcast<{format_type(node.dtype)}, {source_type}>({operands[0]})"
            case Op.CALL:
                return f"{node.function_name}({', '.join(operands)})"
        raise InvalidIRError(f"internal compiler error: the CUDA target cannot emit {node}")

    def _emit_branch(self, group: BranchGroup) -> None:
        names = [
            self._emit_variable(node.dtype, self.get_expression(node.operands[2])) for node in group
        ]
        condition = self.get_expression(group[0].operands[0])
        with self._open_block(f"if (__builtin_expect({condition}, 0))"):
            self._emit_assignments(names, [node.operands[1] for node in group])
        for node, name in zip(group, names, strict=True):
            self._names[node] = [name]

    def _emit_loop(self, loop: Node) -> list[str]:
        condition, initial_values, carry, next_values = ir.split_loop_operands(loop)
        names = [
            self._emit_variable(node.dtype, expression)
            for node, expression in zip(carry, self.emit_nodes(initial_values), strict=True)
        ]
        with self._open_block("while (true)"):
            # The body reads copies, so that all the carried values change at once.
            for node, name in zip(carry, names, strict=True):
                self._names[node] = [self._emit_variable(node.dtype, name)]
            (should_continue,) = self.emit_nodes([condition])
            self._emit_line(f"if (!{should_continue}) break;")
            self._emit_assignments(names, next_values)
        return names
