"""Scalar operations with JAX's semantics, which the rules of several modules share."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from qgap_jax.compiler.ir import BOOL, Node, Op, apply_op, make_constant, make_convert, make_select
from qgap_jax.lane.arithmetic import combine_pairwise

type BinaryFunction = Callable[[Node, Node], Node]

add_nodes: BinaryFunction = functools.partial(apply_op, Op.ADD)
subtract_nodes: BinaryFunction = functools.partial(apply_op, Op.SUB)
multiply_nodes: BinaryFunction = functools.partial(apply_op, Op.MUL)
and_nodes: BinaryFunction = functools.partial(apply_op, Op.AND)
or_nodes: BinaryFunction = functools.partial(apply_op, Op.OR)


def add_fused(x: Node, y: Node) -> Node:
    """Return the node of the floats `x + y`, fused with the multiplication of one, if any."""
    for product, addend in ((x, y), (y, x)):
        if product.op is Op.MUL:
            return apply_op(Op.FMA, *product.operands, addend)
    return add_nodes(x, y)


def compare_nodes(op: Op, x: Node, y: Node) -> Node:
    """Apply `op`, which is `Op.LT` or `Op.LE`, to `x` and `y`. These may also be booleans."""
    if x.dtype == BOOL:
        return apply_op(op, make_convert(x, np.int32), make_convert(y, np.int32))
    return apply_op(op, x, y)


def is_greater(x: Node, y: Node) -> Node:
    """Return the node of `x > y`."""
    return compare_nodes(Op.LT, y, x)


def is_less(x: Node, y: Node) -> Node:
    """Return the node of `x < y`."""
    return compare_nodes(Op.LT, x, y)


def is_nan(x: Node) -> Node:
    """Return the node that tests whether the float `x` is NaN."""
    return apply_op(Op.UNORDERED, x, x)


def compute_maximum(*nodes: Node) -> Node:
    """Return the maximum of `nodes`. NaN propagates, and the sign of a zero is unspecified."""
    if nodes[0].dtype.kind == "f" and len(nodes) <= 2:
        x, y = _put_constant_first(nodes)
        if x.is_constant and x.value == 0:  # so that max(-0.0, 0.0) is 0.0
            return make_select(apply_op(Op.LE, y, x), x, y)
    return _compute_extremum(is_greater, nodes)


def compute_minimum(*nodes: Node) -> Node:
    """Return the minimum of `nodes`. NaN propagates, and the sign of a zero is unspecified."""
    return _compute_extremum(is_less, nodes)


def clamp_integer(x: Node, low: int, high: int) -> Node:
    """Clamp `x` to [low, high]. The bounds may lie outside the range of its dtype."""
    limits = np.iinfo(x.dtype)
    if low > limits.min:
        x = compute_maximum(x, make_constant(low, x.dtype))
    if high < limits.max:
        x = compute_minimum(x, make_constant(high, x.dtype))
    return x


def convert_saturating(x: Node, dtype: np.dtype) -> Node:
    """Convert `x` to `dtype` as XLA does.

    A float that becomes an integer is rounded towards 0 and saturates, and NaN becomes 0.
    """
    if dtype == BOOL:
        return x if x.dtype == BOOL else apply_op(Op.NE, x, 0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return make_convert(x, dtype)
    limits = np.iinfo(dtype)
    is_too_high = apply_op(Op.LE, float(limits.max + 1), x)
    is_too_low = apply_op(Op.LE, x, float(limits.min))
    is_out_of_range = or_nodes(or_nodes(is_too_high, is_too_low), is_nan(x))
    converted = make_convert(make_select(is_out_of_range, 0, x), dtype)
    return make_select(is_too_high, limits.max, make_select(is_too_low, limits.min, converted))


def _compute_extremum(is_better: BinaryFunction, nodes: Sequence[Node]) -> Node:
    def select_better(x: Node, y: Node) -> Node:
        return make_select(is_better(x, y), x, y)  # y if either is NaN

    if nodes[0].dtype.kind != "f":
        return combine_pairwise(select_better, nodes)
    if len(nodes) <= 2:
        x, y = _put_constant_first(nodes)
        return make_select(is_nan(x), x, select_better(x, y))
    # One comparison tests two values for NaN.
    pairs = [nodes[i : i + 2] for i in range(0, len(nodes), 2)]
    nan_tests = [apply_op(Op.UNORDERED, pair[0], pair[-1]) for pair in pairs]
    has_nan = functools.reduce(or_nodes, nan_tests)
    return make_select(has_nan, math.nan, combine_pairwise(select_better, nodes))


def _put_constant_first(nodes: Sequence[Node]) -> tuple[Node, Node]:
    """Order one or two nodes as a pair, so that a NaN test of the first is folded if possible."""
    first, last = nodes[0], nodes[-1]
    if last.is_constant and not first.is_constant:
        return last, first
    return first, last
