"""Rules for the primitives of `jax.random`, on the lane's SplitMix keys.

Each key is one uint64 node. The keys of other generators have other dtypes, which are unsupported.
"""

from collections.abc import Callable

import jax
import numpy as np

from qgap_jax.compiler.ir import WORD, Node, Op, apply_op, make_convert
from qgap_jax.compiler.rules.registry import LoweringContext, allow_any, allow_values, register_rule
from qgap_jax.compiler.rules.values import NodeArray, map_nodes
from qgap_jax.lane import prng


@register_rule("random_wrap", parameters=allow_any("impl"))
def _lower_random_wrap(context: LoweringContext, key_data: NodeArray) -> NodeArray:
    return map_nodes(_join_halves, key_data[..., 0], key_data[..., 1])


def _join_halves(high: Node, low: Node) -> Node:
    """Return the uint64 with these uint32 halves. A word that was only split is reused."""
    if low.op is Op.CONVERT and low.operands[0].dtype == WORD:
        word = low.operands[0]
        if high is make_convert(apply_op(Op.SHR, word, 32), np.uint32):
            return word
    return apply_op(Op.OR, apply_op(Op.SHL, make_convert(high, WORD), 32), make_convert(low, WORD))


@register_rule("random_unwrap")
def _lower_random_unwrap(context: LoweringContext, keys: NodeArray) -> NodeArray:
    return context.lower_function(prng.split_uint64, keys)


@register_rule("random_fold_in")
def _lower_random_fold_in(context: LoweringContext, keys: NodeArray, data: NodeArray) -> NodeArray:
    return _map_over_keys(context, prng.fold_in, keys, data)


@register_rule("random_split", parameters=allow_any("shape", "out_sharding"))
def _lower_random_split(context: LoweringContext, keys: NodeArray) -> NodeArray:
    return _map_over_keys(context, lambda key: prng.split(key, context.params["shape"]), keys)


@register_rule(
    "random_bits",
    parameters=allow_any("bit_width", "shape", "out_sharding") | allow_values("num_streams", 1),
)
def _lower_random_bits(context: LoweringContext, keys: NodeArray) -> NodeArray | list[NodeArray]:
    params = context.params
    bits = _map_over_keys(
        context, lambda key: prng.random_bits(key, params["bit_width"], params["shape"]), keys
    )
    # From JAX 0.12 on, the primitive has one result for each stream.
    return [bits] if "num_streams" in params else bits


def _map_over_keys(
    context: LoweringContext, function: Callable[..., jax.Array], *operands: NodeArray
) -> NodeArray:
    """Lower `function`, which takes one key, for each element of the broadcast `operands`."""
    flat_operands = [np.ravel(operand) for operand in np.broadcast_arrays(*operands)]
    return context.lower_function(jax.vmap(function), *flat_operands).reshape(context.output.shape)
