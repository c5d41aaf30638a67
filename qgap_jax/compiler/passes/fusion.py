"""Rounds the products of `Op.FMA` separately, in the stages that must match XLA bit for bit."""

from qgap_jax.compiler.function import IndexedFunction
from qgap_jax.compiler.ir import Node, Op, apply_op
from qgap_jax.compiler.passes.substitution import rewrite_nodes


def split_fused_operations(function: IndexedFunction) -> IndexedFunction:
    """Return `function` with a multiplication and an addition in place of each `Op.FMA`."""

    def split_node(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.FMA:
            return None
        x, y, addend = operands
        return apply_op(Op.ADD, apply_op(Op.MUL, x, y), addend)

    return rewrite_nodes(function, split_node)
