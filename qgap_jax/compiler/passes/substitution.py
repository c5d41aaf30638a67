"""Rewrites a function bottom-up. The other passes are built on this one."""

from collections.abc import Callable, Mapping

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import AddressedStore, IRFunction, Store
from qgap_jax.compiler.ir import Node

# Takes an original node and its rewritten operands. Returns a replacement, or None to keep the
# node's operation.
type RewriteRule = Callable[[Node, tuple[Node, ...]], Node | None]


def rewrite_nodes[StoreT: (Store, AddressedStore)](
    function: IRFunction[StoreT], rule: RewriteRule
) -> IRFunction[StoreT]:
    """Apply `rule` to every node of `function`, operands first.

    Nodes whose operands change are simplified again, and stores whose condition becomes false are
    removed.
    """
    rewritten: dict[Node, Node] = {}
    for node in function.list_nodes():
        operands = tuple(rewritten[operand] for operand in node.operands)
        replacement = rule(node, operands)
        if replacement is not None:
            rewritten[node] = replacement
        elif operands == node.operands:
            rewritten[node] = node
        else:
            rewritten[node] = ir.make_node(node.op, node.dtype, operands, node.attribute)

    outputs = {variable: rewritten[node] for variable, node in function.outputs.items()}
    stores = [store.map_operands(rewritten.__getitem__) for store in function.stores]
    return IRFunction(outputs, [store for store in stores if store.condition is not ir.FALSE])


def substitute_nodes[StoreT: (Store, AddressedStore)](
    function: IRFunction[StoreT], replacements: Mapping[Node, Node]
) -> IRFunction[StoreT]:
    """Return `function` with each key of `replacements` replaced by its value."""
    return rewrite_nodes(function, lambda node, _: replacements.get(node))
