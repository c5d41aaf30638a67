"""Selects the LLVM instructions of the operations that involve neither memory nor control flow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import InvalidIRError
from qgap_jax.compiler.ir import Node, Op
from qgap_jax.compiler.llvm.ir_builder import IRBuilder, Value, get_element_type, make_literal
from qgap_jax.compiler.llvm.layout import WORD_BYTES


class _Opcodes(NamedTuple):
    """The opcodes of a binary operation. One is empty if the verifier excludes that type."""

    floating: str
    signed: str
    unsigned: str  # also for booleans

    def get_opcode(self, dtype: np.dtype) -> str:
        """Return the opcode for operands of `dtype`."""
        if dtype.kind == "f":
            return self.floating
        return self.signed if dtype.kind == "i" else self.unsigned


_BINARY_OPCODES = {
    Op.ADD: _Opcodes("fadd", "add", "add"),
    Op.SUB: _Opcodes("fsub", "sub", "sub"),
    Op.MUL: _Opcodes("fmul", "mul", "mul"),
    Op.DIV: _Opcodes("fdiv", "sdiv", "udiv"),
    Op.REM: _Opcodes("", "srem", "urem"),
    Op.AND: _Opcodes("", "and", "and"),
    Op.OR: _Opcodes("", "or", "or"),
    Op.XOR: _Opcodes("", "xor", "xor"),
    Op.SHL: _Opcodes("", "shl", "shl"),
    Op.SHR: _Opcodes("", "ashr", "lshr"),
}
_COMPARISON_OPCODES = {
    Op.LT: _Opcodes("fcmp olt", "icmp slt", "icmp ult"),
    Op.LE: _Opcodes("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQ: _Opcodes("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NE: _Opcodes("fcmp une", "icmp ne", "icmp ne"),
    Op.UNORDERED: _Opcodes("fcmp uno", "", ""),
}
_INTRINSICS = {
    Op.SQRT: "sqrt",
    Op.ABS: "fabs",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.RINT: "rint",
    Op.FMA: "fma",
}


def emit_arithmetic(builder: IRBuilder, node: Node, operands: Sequence[Value]) -> Value:
    """Emit the operation of `node` on the values `operands`, and return its result."""
    if operands[0].width > 1 and _can_load_constants(node):
        operands = [
            builder.emit_constant_operand(value)
            if operand.is_constant and operand.value != 0
            else value
            for operand, value in zip(node.operands, operands, strict=True)
        ]
    first = operands[0]
    operand_dtype = node.operands[0].dtype
    element_type = get_element_type(node.dtype)
    if node.op in _BINARY_OPCODES:
        return builder.emit_binary(_BINARY_OPCODES[node.op].get_opcode(operand_dtype), *operands)
    if node.op in _COMPARISON_OPCODES:
        opcode = _COMPARISON_OPCODES[node.op].get_opcode(operand_dtype)
        return builder.emit_compare(opcode, *operands)
    if node.op in _INTRINSICS:
        vector_prefix = f"v{first.width}" if first.width > 1 else ""
        name = f"llvm.{_INTRINSICS[node.op]}.{vector_prefix}f{8 * node.dtype.itemsize}"
        return builder.emit_call(name, *operands)
    match node.op:
        case Op.SELECT:
            return builder.emit_select(*operands)
        case Op.NOT:
            all_bits_set = make_literal([~node.dtype.type(0)] * first.width, node.dtype)
            return builder.emit_binary("xor", first, all_bits_set)
        case Op.NEG if node.dtype.kind == "f":
            return builder.emit_instruction(element_type, first.width, f"fneg {first}")
        case Op.NEG:
            return builder.emit_binary("sub", make_literal([0] * first.width, node.dtype), first)
        case Op.BITCAST:
            return builder.emit_cast("bitcast", first, element_type)
        case Op.CONVERT:
            return builder.emit_cast(
                _get_cast_opcode(operand_dtype, node.dtype), first, element_type
            )
        case Op.CALL:
            results = []
            for element in range(first.width):
                arguments = [builder.emit_extract(operand, element) for operand in operands]
                results.append(builder.emit_call(node.function_name, *arguments))
            return builder.emit_concatenate(results)
    raise InvalidIRError(f"internal compiler error: the LLVM target cannot emit {node}")


def _can_load_constants(node: Node) -> bool:
    """Return whether `node` works on words, and LLVM gains nothing from knowing its constants."""
    last_operand = node.operands[-1]
    if last_operand.dtype.itemsize != WORD_BYTES:
        return False
    if node.op is Op.AND:  # a narrower mask may become a shift or an extension
        return last_operand.is_constant and int(last_operand.value).bit_count() > 32
    if node.op is Op.SELECT:
        return node.dtype != ir.FLOAT
    return node.dtype == ir.FLOAT and node.op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA)


def _get_cast_opcode(source: np.dtype, target: np.dtype) -> str:
    is_widening = target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == "f":
        if target.kind == "f":
            return "fpext" if is_widening else "fptrunc"
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if not is_widening:
        return "trunc"
    return "sext" if source.kind == "i" else "zext"
