"""Rules for reductions, cumulative reductions and dot products, all of which are unrolled."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from qgap_jax.agents.array_ops import FUSABLE_SCOPE
from qgap_jax.compiler.ir import BOOL, Node, Op, apply_op, make_constant, make_convert, make_select
from qgap_jax.compiler.rules.registry import LoweringContext, allow_any, register_rule
from qgap_jax.compiler.rules.scalar_ops import (
    BinaryFunction,
    add_fused,
    add_nodes,
    and_nodes,
    compute_maximum,
    compute_minimum,
    convert_saturating,
    is_greater,
    is_less,
    is_nan,
    multiply_nodes,
    or_nodes,
)
from qgap_jax.compiler.rules.values import NodeArray, make_node_array, map_nodes
from qgap_jax.lane.agent_tables import WITHOUT_NAN_SCOPE
from qgap_jax.lane.arithmetic import combine_pairwise

_CHAIN_LENGTH = 4  # a longer chain of fused multiply-adds saves less than its latency costs
_REDUCE_PARAMETERS = allow_any("axes", "out_sharding")
_ARG_REDUCE_PARAMETERS = allow_any("axes", "index_dtype")

_ASSOCIATIVE_REDUCTIONS: dict[str, BinaryFunction] = {
    "reduce_sum": add_nodes,
    "reduce_prod": multiply_nodes,
    "reduce_and": and_nodes,
    "reduce_or": or_nodes,
}
_CUMULATIVE_REDUCTIONS: dict[str, BinaryFunction] = {
    "cumsum": add_nodes,
    "cumprod": multiply_nodes,
    "cummax": compute_maximum,
    "cummin": compute_minimum,
}


def _reduce_rows(
    context: LoweringContext, operand: NodeArray, reduce_row: Callable[[Sequence[Node]], Node]
) -> NodeArray:
    """Call `reduce_row` on the elements along the equation's `axes`, for each result."""
    axes = context.params["axes"]
    rows = np.moveaxis(operand, axes, range(len(axes))).reshape(-1, context.output.size).T
    return make_node_array([reduce_row(list(row)) for row in rows], context.output.shape)


@register_rule(*_ASSOCIATIVE_REDUCTIONS, parameters=_REDUCE_PARAMETERS)
def _lower_associative_reduction(context: LoweringContext, operand: NodeArray) -> NodeArray:
    if context.is_in_scope(FUSABLE_SCOPE):
        return _reduce_rows(context, operand, _sum_products)
    combine = _ASSOCIATIVE_REDUCTIONS[context.primitive_name]
    return _reduce_rows(context, operand, lambda row: combine_pairwise(combine, row))


def _sum_products(terms: Sequence[Node]) -> Node:
    """Sum floats in short chains of fused multiply-adds, and then pairwise."""

    def add_term(total: Node, term: Node) -> Node:
        return add_fused(term, total)

    chains = [functools.reduce(add_term, x) for x in itertools.batched(terms, _CHAIN_LENGTH)]
    return combine_pairwise(add_nodes, chains)


@register_rule("reduce_max", parameters=_REDUCE_PARAMETERS)
def _lower_reduce_max(context: LoweringContext, operand: NodeArray) -> NodeArray:
    if context.is_in_scope(WITHOUT_NAN_SCOPE):
        return np.array(_compute_maximum_without_nan(list(operand.flat)), object)
    return _reduce_rows(context, operand, lambda row: compute_maximum(*row))


@register_rule("reduce_min", parameters=_REDUCE_PARAMETERS)
def _lower_reduce_min(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return _reduce_rows(context, operand, lambda row: compute_minimum(*row))


@register_rule("argmax", parameters=_ARG_REDUCE_PARAMETERS)
def _lower_argmax(context: LoweringContext, operand: NodeArray) -> NodeArray:
    dtype = context.output.dtype
    if context.is_in_scope(WITHOUT_NAN_SCOPE):
        return np.array(_compute_argmax_without_nan(list(operand.flat), dtype), object)
    return _reduce_rows(
        context, operand, lambda row: _find_extremum_index(row, compute_maximum, dtype)
    )


@register_rule("argmin", parameters=_ARG_REDUCE_PARAMETERS)
def _lower_argmin(context: LoweringContext, operand: NodeArray) -> NodeArray:
    dtype = context.output.dtype
    return _reduce_rows(
        context, operand, lambda row: _find_extremum_index(row, compute_minimum, dtype)
    )


def _find_extremum_index(
    row: Sequence[Node], compute_extremum: Callable[..., Node], dtype: np.dtype
) -> Node:
    """Return the index of the first NaN, or else that of the first extremum."""
    extremum = compute_extremum(*row)
    index = make_constant(len(row) - 1, dtype)
    for i in reversed(range(len(row) - 1)):
        is_match = apply_op(Op.EQ, row[i], extremum)
        if extremum.dtype.kind == "f":
            is_match = or_nodes(is_match, is_nan(row[i]))
        index = make_select(is_match, i, index)
    return index


def _compute_argmax_without_nan(row: Sequence[Node], dtype: np.dtype) -> Node:
    """Return the index of the first maximum in one pass, for floats that are not NaN."""
    maximum = row[0]
    index = make_constant(0, np.int64)  # as wide as the floats, so that vectors share their masks
    for i, node in enumerate(row[1:], 1):
        is_better = is_greater(node, maximum)
        maximum = make_select(is_better, node, maximum)
        index = make_select(is_better, i, index)
    return make_convert(index, dtype)


def _compute_maximum_without_nan(row: Sequence[Node]) -> Node:
    """Return the maximum of floats that are not NaN, some of which may be masked with -inf."""
    operands = [_remove_negation(node) for node in row]
    if None not in operands:  # max(-x, -y) = -min(x, y), which needs only one negation
        minimum = _scan_for_extremum(list(filter(None, operands)), is_less, fill_value=math.inf)
        return apply_op(Op.NEG, minimum)
    return _scan_for_extremum(row, is_greater, fill_value=-math.inf)


def _remove_negation(node: Node) -> Node | None:
    """Return `-node` if that removes a negation, which may be under a mask, and otherwise None."""
    if node.op is Op.NEG:
        return node.operands[0]
    if _is_masked(node, -math.inf):
        mask, value, _ = node.operands
        if value.op is Op.NEG:
            return make_select(mask, value.operands[0], math.inf)
    return None


def _is_masked(node: Node, fill_value: float) -> bool:
    """Return whether `node` is `select(mask, value, fill_value)`."""
    return node.op is Op.SELECT and node.operands[2].value == fill_value


def _scan_for_extremum(row: Sequence[Node], is_better: BinaryFunction, fill_value: float) -> Node:
    """Compute a running extremum that skips masked elements, instead of comparing their fill."""
    best = row[0]
    for node in row[1:]:
        if _is_masked(node, fill_value):
            mask, value, _ = node.operands
            best = make_select(mask, make_select(is_better(value, best), value, best), best)
        else:
            best = make_select(is_better(node, best), node, best)
    return best


@register_rule(*_CUMULATIVE_REDUCTIONS, parameters=allow_any("axis", "reverse"))
def _lower_cumulative_reduction(context: LoweringContext, operand: NodeArray) -> NodeArray:
    combine = functools.partial(map_nodes, _CUMULATIVE_REDUCTIONS[context.primitive_name])
    axis = context.params["axis"]
    direction = -1 if context.params["reverse"] else 1
    slices = [np.asarray(part, object) for part in np.moveaxis(operand, axis, 0)[::direction]]
    partial_results = list(itertools.accumulate(slices, combine))
    return np.stack(partial_results[::direction], axis)


def _is_plain_precision(precision: object) -> bool:
    """Reject a `DotAlgorithm`, which may round operands. A `Precision` has no effect here."""
    if precision is None:
        return True
    return type(precision) is tuple and all(isinstance(item, lax.Precision) for item in precision)


@register_rule(
    "dot_general",
    parameters=allow_any("dimension_numbers", "preferred_element_type", "out_sharding")
    | {"precision": _is_plain_precision},
)
def _lower_dot_general(context: LoweringContext, lhs: NodeArray, rhs: NodeArray) -> NodeArray:
    dtype = context.output.dtype
    contracting_axes, batch_axes = context.params["dimension_numbers"]
    lhs = _arrange_dot_operand(lhs, contracting_axes[0], batch_axes[0], dtype)
    rhs = _arrange_dot_operand(rhs, contracting_axes[1], batch_axes[1], dtype)
    multiply = and_nodes if dtype == BOOL else multiply_nodes
    add = or_nodes if dtype == BOOL else add_nodes
    products = map_nodes(multiply, lhs[:, :, None], rhs[:, None])
    rows = products.reshape(context.output.size, -1)
    return make_node_array([combine_pairwise(add, list(row)) for row in rows], context.output.shape)


def _arrange_dot_operand(
    operand: NodeArray, contracting_axes: Sequence[int], batch_axes: Sequence[int], dtype: np.dtype
) -> NodeArray:
    """Convert `operand` to `dtype`, and to the shape (batch size, free size, contracting size)."""
    used_axes = {*contracting_axes, *batch_axes}
    free_axes = [axis for axis in range(operand.ndim) if axis not in used_axes]
    shape = [
        math.prod(operand.shape[axis] for axis in axes)
        for axes in (batch_axes, free_axes, contracting_axes)
    ]
    converted = map_nodes(lambda node: convert_saturating(node, dtype), operand)
    return converted.transpose([*batch_axes, *free_axes, *contracting_axes]).reshape(shape)
