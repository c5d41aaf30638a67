"""Rules for primitives that only rearrange elements. They need no operations at run time."""

import numpy as np

from qgap_jax.compiler.rules.registry import LoweringContext, allow_any, register_rule
from qgap_jax.compiler.rules.values import NodeArray, make_constant_array


@register_rule(
    "broadcast_in_dim", parameters=allow_any("shape", "broadcast_dimensions", "sharding")
)
def _lower_broadcast_in_dim(context: LoweringContext, operand: NodeArray) -> NodeArray:
    sizes = dict(zip(context.params["broadcast_dimensions"], operand.shape, strict=True))
    expanded_shape = [sizes.get(axis, 1) for axis in range(context.output.ndim)]
    return np.broadcast_to(operand.reshape(expanded_shape), context.output.shape)


@register_rule("reshape", parameters=allow_any("new_sizes", "dimensions", "sharding"))
def _lower_reshape(context: LoweringContext, operand: NodeArray) -> NodeArray:
    permutation = context.params.get("dimensions")
    if permutation is not None:
        operand = operand.transpose(permutation)
    return operand.reshape(context.output.shape)


@register_rule("squeeze", parameters=allow_any("dimensions"))
def _lower_squeeze(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return operand.reshape(context.output.shape)


@register_rule("transpose", parameters=allow_any("permutation"))
def _lower_transpose(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return operand.transpose(context.params["permutation"])


@register_rule("rev", parameters=allow_any("dimensions"))
def _lower_rev(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return np.flip(operand, tuple(context.params["dimensions"]))


@register_rule("slice", parameters=allow_any("start_indices", "limit_indices", "strides"))
def _lower_slice(context: LoweringContext, operand: NodeArray) -> NodeArray:
    params = context.params
    strides = params["strides"] or [1] * operand.ndim
    return operand[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


@register_rule("pad", parameters=allow_any("padding_config"))
def _lower_pad(context: LoweringContext, operand: NodeArray, padding: NodeArray) -> NodeArray:
    result = np.full(context.output.shape, padding.item(), object)
    for source_index in np.ndindex(operand.shape):
        axis_configs = zip(source_index, context.params["padding_config"], strict=True)
        index = tuple(low + i * (interior + 1) for i, (low, _, interior) in axis_configs)
        # Negative padding removes elements.
        if all(0 <= i < size for i, size in zip(index, result.shape, strict=True)):
            result[index] = operand[source_index]
    return result


@register_rule("tile", parameters=allow_any("reps"))
def _lower_tile(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return np.tile(operand, context.params["reps"])


@register_rule("concatenate", parameters=allow_any("dimension"))
def _lower_concatenate(context: LoweringContext, *operands: NodeArray) -> NodeArray:
    return np.concatenate(operands, context.params["dimension"])


@register_rule("stack", parameters=allow_any("axis"))
def _lower_stack(context: LoweringContext, *operands: NodeArray) -> NodeArray:
    return np.stack(operands, context.params["axis"])


@register_rule("unstack", parameters=allow_any("axis"))
def _lower_unstack(context: LoweringContext, operand: NodeArray) -> list[NodeArray]:
    return list(np.moveaxis(operand, context.params["axis"], 0))


@register_rule("split", parameters=allow_any("sizes", "axis"))
def _lower_split(context: LoweringContext, operand: NodeArray) -> list[NodeArray]:
    boundaries = np.cumsum(context.params["sizes"])[:-1]
    return np.split(operand, boundaries, context.params["axis"])


@register_rule("iota", parameters=allow_any("dtype", "shape", "dimension", "sharding"))
def _lower_iota(context: LoweringContext) -> NodeArray:
    indices = np.indices(context.output.shape)[context.params["dimension"]]
    return make_constant_array(indices, context.output.dtype)
