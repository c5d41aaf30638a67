"""Lowers a jaxpr to IR, by interpreting it on arrays of nodes instead of arrays of numbers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.primitive_parameters import find_unhandled_parameter
from qgap_jax.compiler.rules import values
from qgap_jax.compiler.rules.registry import RULES, LoweringContext, LoweringRule, OperandMode
from qgap_jax.compiler.rules.values import MAX_ARRAY_SIZE, AbstractArray, LoweredValue
from qgap_jax.utils import devices, jaxpr_utils
from qgap_jax.utils.jax_compat import ClosedJaxpr, JaxprEqn

_SUPPORTED_DTYPES = {
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("bool", "float32", "float64"),
}
_KEY_DTYPE = "key<splitmix>"  # a key of this type is lowered to one uint64 node


def lower_jaxpr(
    closed_jaxpr: ClosedJaxpr, arguments: Sequence[LoweredValue], is_reached: ir.Node = ir.TRUE
) -> list[LoweredValue]:
    """Lower a jaxpr, with one rule from the registry for each equation.

    Args:
        closed_jaxpr: the program.
        arguments: a value for each of its inputs.
        is_reached: see `LoweringContext`.

    Returns:
        A value for each of its outputs.

    Raises:
        UnsupportedProgramError: if no rule handles a primitive, a parameter, a dtype or a size.
    """
    lower_equation = functools.partial(_lower_equation, is_reached)
    return jaxpr_utils.interpret_jaxpr(closed_jaxpr, arguments, lower_equation, _lower_constant)


def _lower_constant(value: ArrayLike, aval: AbstractArray) -> LoweredValue:
    if str(aval.dtype) not in _SUPPORTED_DTYPES:
        raise UnsupportedProgramError(f"a constant has the unsupported dtype {aval.dtype}")
    if aval.size > MAX_ARRAY_SIZE:
        return values.make_constant_buffer(np.asarray(value, aval.dtype))
    return values.make_constant_array(value, aval.dtype)


def _lower_equation(is_reached: ir.Node, equation: JaxprEqn, operands: list[LoweredValue]) -> Any:
    """Return a value, or a list of values if the primitive has multiple results."""
    rule = _find_rule(equation)
    context = LoweringContext(equation, is_reached, lower_jaxpr)
    if rule.operand_mode is OperandMode.UNCHANGED:
        return rule.lower(context, *operands)

    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    _check_dtypes(context, avals)
    if max(aval.size for aval in avals) > MAX_ARRAY_SIZE:
        constant = _evaluate_constant_equation(context, operands)
        if constant is not None:
            return constant

    if rule.operand_mode is OperandMode.INDEXED:
        return rule.lower(context, operands[0], *map(values.to_node_array, operands[1:]))

    values.check_array_size(context.output.size)
    result = rule.lower(context, *map(values.to_node_array, operands))
    if equation.primitive.multiple_results:
        results = [values.to_node_array(value) for value in result]
        _check_result(context, results[0])
        return results
    result = values.to_node_array(result)
    _check_result(context, result)
    return result


def _find_rule(equation: JaxprEqn) -> LoweringRule:
    name = equation.primitive.name
    if name not in RULES:
        raise UnsupportedProgramError(f"the primitive {name} has no lowering rule")
    parameter = find_unhandled_parameter(equation)
    if parameter is not None:
        raise UnsupportedProgramError(
            f"the primitive {name} has no lowering rule for this value of its parameter {parameter}"
        )
    return RULES[name]


def _check_dtypes(context: LoweringContext, avals: Sequence[AbstractArray]) -> None:
    for aval in avals:
        dtype_name = str(aval.dtype)
        if dtype_name not in _SUPPORTED_DTYPES and dtype_name != _KEY_DTYPE:
            raise UnsupportedProgramError(
                f"the primitive {context.primitive_name} uses the unsupported dtype {dtype_name}"
            )


def _evaluate_constant_equation(
    context: LoweringContext, operands: Sequence[LoweredValue]
) -> LoweredValue | None:
    """Evaluate an equation with JAX, if it has one result and its operands are constants."""
    arrays = [values.get_constant_data(operand) for operand in operands]
    if context.equation.primitive.multiple_results or any(array is None for array in arrays):
        return None
    with jax.default_device(devices.get_cpu_device()):
        return _lower_constant(jaxpr_utils.bind_equation(context.equation, arrays), context.output)


def _check_result(context: LoweringContext, result: values.NodeArray) -> None:
    """Reject a variant of a primitive for which the rule gives another type than JAX does."""
    expected = context.output
    expected_dtype = ir.WORD if str(expected.dtype) == _KEY_DTYPE else expected.dtype
    if result.shape != expected.shape or result.flat[0].dtype != expected_dtype:
        raise UnsupportedProgramError(
            f"the primitive {context.primitive_name} has no lowering rule for a result with "
            f"shape={expected.shape} and dtype={expected.dtype}"
        )
