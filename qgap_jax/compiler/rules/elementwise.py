"""Rules for elementwise primitives, with JAX's semantics for NaN, shifts and division."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax import lax

from qgap_jax.agents.array_ops import FUSABLE_SCOPE
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.ir import (
    BOOL,
    FALSE,
    FLOAT,
    LibraryFunction,
    Node,
    Op,
    apply_op,
    make_bitcast,
    make_constant,
    make_convert,
    make_node,
    make_select,
)
from qgap_jax.compiler.rules.registry import (
    DEFAULT_ACCURACY,
    LoweringContext,
    ParameterChecks,
    allow_any,
    allow_values,
    register_rule,
)
from qgap_jax.compiler.rules.scalar_ops import (
    add_fused,
    add_nodes,
    compare_nodes,
    compute_maximum,
    compute_minimum,
    convert_saturating,
    is_greater,
    is_less,
    multiply_nodes,
)
from qgap_jax.compiler.rules.values import (
    NodeArray,
    get_constant_data,
    make_constant_array,
    map_nodes,
)


def register_elementwise[F: Callable[..., Node]](
    *primitive_names: str, parameters: ParameterChecks | None = None
) -> Callable[[F], F]:
    """Return a decorator like that of `register_rule`, for a function of one node per operand."""

    def register_function(function: F) -> F:
        @register_rule(*primitive_names, parameters=parameters)
        def lower_elementwise(context: LoweringContext, *operands: NodeArray) -> NodeArray:
            return map_nodes(function, *operands)

        return function

    return register_function


def call_library_function(name: str, *operands: Node) -> Node:
    """Call the C math function `name` in float64, and convert back to the dtype of `operands`."""
    arguments = [make_convert(operand, FLOAT) for operand in operands]
    result = make_node(Op.CALL, FLOAT, arguments, LibraryFunction(name))
    return make_convert(result, operands[0].dtype)


def _register_op(name: str, op: Op, parameters: ParameterChecks | None = None) -> None:
    """Register a primitive that is exactly one IR operation."""
    register_elementwise(name, parameters=parameters)(functools.partial(apply_op, op))


_register_op("add_any", Op.ADD)
_register_op("sub", Op.SUB)
_register_op("mul", Op.MUL, allow_values("out_dtype", None))
_register_op("neg", Op.NEG)
_register_op("and", Op.AND)
_register_op("or", Op.OR)
_register_op("xor", Op.XOR)
_register_op("not", Op.NOT)
_register_op("eq", Op.EQ)
_register_op("ne", Op.NE)
_register_op("sqrt", Op.SQRT, DEFAULT_ACCURACY)
_register_op("floor", Op.FLOOR)
_register_op("ceil", Op.CEIL)


@register_rule("add")
def _lower_add(context: LoweringContext, x: NodeArray, y: NodeArray) -> NodeArray:
    return map_nodes(add_fused if context.is_in_scope(FUSABLE_SCOPE) else add_nodes, x, y)


# Comparisons and selection.

register_elementwise("lt")(is_less)
register_elementwise("gt")(is_greater)
register_elementwise("le")(lambda x, y: compare_nodes(Op.LE, x, y))
register_elementwise("ge")(lambda x, y: compare_nodes(Op.LE, y, x))
register_elementwise("max")(compute_maximum)
register_elementwise("min")(compute_minimum)


def _compare_in_total_order(op: Op, x: Node, y: Node) -> Node:
    """Compare as `sort` and `searchsorted` do: -NaN < -inf < -0.0 < 0.0 < inf < NaN."""

    def to_ordered_integer(value: Node) -> Node:
        integer = make_bitcast(value, f"i{value.dtype.itemsize}")
        flipped = apply_op(Op.XOR, integer, np.iinfo(integer.dtype).max)
        return make_select(apply_op(Op.LT, integer, 0), flipped, integer)

    if x.dtype.kind == "f":
        return compare_nodes(op, to_ordered_integer(x), to_ordered_integer(y))
    return compare_nodes(op, x, y)


register_elementwise("lt_to")(functools.partial(_compare_in_total_order, Op.LT))
register_elementwise("le_to")(functools.partial(_compare_in_total_order, Op.LE))


@register_elementwise("is_finite")
def _lower_is_finite(x: Node) -> Node:
    return apply_op(Op.LT, apply_op(Op.ABS, x), math.inf)


@register_elementwise("clamp")
def _lower_clamp(low: Node, x: Node, high: Node) -> Node:
    return compute_minimum(compute_maximum(x, low), high)


@register_elementwise("select_n")
def _lower_select_n(index: Node, *cases: Node) -> Node:
    if index.dtype == BOOL:
        return make_select(index, cases[-1], cases[0])
    result = cases[-1]
    for i in reversed(range(len(cases) - 1)):
        result = make_select(apply_op(Op.LE, index, i), cases[i], result)
    return result


# Arithmetic.


@register_elementwise("div")
def _lower_div(x: Node, y: Node) -> Node:
    if x.dtype.kind == "f":
        return apply_op(Op.DIV, x, y)
    all_bits_set = apply_op(Op.NOT, make_constant(0, x.dtype))
    return _divide_integers(Op.DIV, x, y, on_zero_divisor=all_bits_set)


@register_elementwise("rem")
def _lower_rem(x: Node, y: Node) -> Node:
    if x.dtype.kind == "f":
        return call_library_function("fmod", x, y)
    return _divide_integers(Op.REM, x, y, on_zero_divisor=x)


def _divide_integers(op: Op, x: Node, y: Node, on_zero_divisor: Node) -> Node:
    """Apply `op` with a divisor that cannot trap. In MIN / -1, dividing by 1 gives XLA's result."""
    is_zero = apply_op(Op.EQ, y, 0)
    overflows = FALSE
    if x.dtype.kind == "i":
        is_minimum = apply_op(Op.EQ, x, np.iinfo(x.dtype).min)
        overflows = apply_op(Op.AND, is_minimum, apply_op(Op.EQ, y, -1))
    divisor = make_select(apply_op(Op.OR, is_zero, overflows), 1, y)
    return make_select(is_zero, on_zero_divisor, apply_op(op, x, divisor))


@register_elementwise("abs")
def _lower_abs(x: Node) -> Node:
    if x.dtype.kind == "f":
        return apply_op(Op.ABS, x)
    return make_select(apply_op(Op.LT, x, 0), apply_op(Op.NEG, x), x)


@register_elementwise("sign")
def _lower_sign(x: Node) -> Node:
    result = make_select(apply_op(Op.LT, 0, x), 1, x)  # zeros and NaN are returned unchanged
    if x.dtype.kind == "u":
        return result
    return make_select(apply_op(Op.LT, x, 0), -1, result)


@register_elementwise("square")
def _lower_square(x: Node) -> Node:
    return multiply_nodes(x, x)


@register_elementwise("rsqrt", parameters=DEFAULT_ACCURACY)
def _lower_rsqrt(x: Node) -> Node:
    return apply_op(Op.DIV, 1, apply_op(Op.SQRT, x))


@register_elementwise("fmuladd")
def _lower_fmuladd(x: Node, y: Node, z: Node) -> Node:
    return add_nodes(multiply_nodes(x, y), z)


@register_elementwise("polynomial", parameters=allow_any("unroll"))
def _lower_polynomial(x: Node, *coefficients: Node) -> Node:
    """Use Horner's method. The coefficients are in order of increasing degree."""
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = add_nodes(multiply_nodes(result, x), coefficient)
    return result


@register_rule("integer_pow", parameters=allow_any("y"))
def _lower_integer_pow(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return map_nodes(lambda x: _compute_integer_power(x, context.params["y"]), operand)


def _compute_integer_power(x: Node, exponent: int) -> Node:
    """Use exponentiation by squaring."""
    if exponent < 0:
        return apply_op(Op.DIV, 1, _compute_integer_power(x, -exponent))
    if exponent == 0:
        return make_constant(1, x.dtype)
    factors = []
    while exponent:
        if exponent & 1:
            factors.append(x)
        x = multiply_nodes(x, x)
        exponent >>= 1
    return functools.reduce(multiply_nodes, factors)


@register_rule(
    "round",
    parameters=allow_values(
        "rounding_method", lax.RoundingMethod.AWAY_FROM_ZERO, lax.RoundingMethod.TO_NEAREST_EVEN
    ),
)
def _lower_round(context: LoweringContext, operand: NodeArray) -> NodeArray:
    if context.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return map_nodes(functools.partial(apply_op, Op.RINT), operand)
    return map_nodes(functools.partial(call_library_function, "round"), operand)


@register_rule("nextafter")
def _lower_nextafter(context: LoweringContext, x: NodeArray, y: NodeArray) -> NodeArray:
    start = get_constant_data(x)
    direction = get_constant_data(y)
    if start is None or direction is None:
        raise UnsupportedProgramError(
            "the primitive nextafter has no lowering rule for operands that are not constants"
        )
    return make_constant_array(np.nextafter(start, direction), context.output.dtype)


# Shifts and casts.


def _shift_bits(op: Op, x: Node, amount: Node, *, is_arithmetic: bool) -> Node:
    """Shift `x`. An amount of at least the bit width shifts all the bits out."""
    bit_width = 8 * x.dtype.itemsize
    unsigned_dtype = np.dtype(f"u{x.dtype.itemsize}")
    dtype = np.dtype(f"i{x.dtype.itemsize}") if is_arithmetic else unsigned_dtype
    is_in_range = apply_op(Op.LT, make_bitcast(amount, unsigned_dtype), bit_width)
    safe_amount = make_select(is_in_range, make_bitcast(amount, dtype), bit_width - 1)
    result = apply_op(op, make_bitcast(x, dtype), safe_amount)
    if not is_arithmetic:
        result = make_select(is_in_range, result, 0)
    return make_bitcast(result, x.dtype)


@register_elementwise("shift_left")
def _lower_shift_left(x: Node, amount: Node) -> Node:
    return _shift_bits(Op.SHL, x, amount, is_arithmetic=False)


@register_elementwise("shift_right_logical")
def _lower_shift_right_logical(x: Node, amount: Node) -> Node:
    return _shift_bits(Op.SHR, x, amount, is_arithmetic=False)


@register_elementwise("shift_right_arithmetic")
def _lower_shift_right_arithmetic(x: Node, amount: Node) -> Node:
    return _shift_bits(Op.SHR, x, amount, is_arithmetic=True)


@register_rule("convert_element_type", parameters=allow_any("new_dtype", "weak_type", "sharding"))
def _lower_convert_element_type(context: LoweringContext, operand: NodeArray) -> NodeArray:
    dtype = np.dtype(context.params["new_dtype"])
    return map_nodes(lambda x: convert_saturating(x, dtype), operand)


@register_rule("bitcast_convert_type", parameters=allow_any("new_dtype"))
def _lower_bitcast_convert_type(context: LoweringContext, operand: NodeArray) -> NodeArray:
    dtype = np.dtype(context.params["new_dtype"])
    if operand.shape != context.output.shape:
        raise UnsupportedProgramError(
            f"bitcast_convert_type from {operand.flat[0].dtype} to {dtype} changes the bit width"
        )
    return map_nodes(lambda x: make_bitcast(x, dtype), operand)
