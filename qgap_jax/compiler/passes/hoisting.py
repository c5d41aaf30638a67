"""Moves computations out of functions, into a new function that runs earlier."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import AddressedStore, IRFunction, Store
from qgap_jax.compiler.ir import Node, Op
from qgap_jax.compiler.passes.substitution import substitute_nodes
from qgap_jax.compiler.variables import Variable, VariableKind


class HoistingPolicy(NamedTuple):
    """The choices in which the targets differ.

    Attributes:
        can_hoist_loops: whether a while loop, and the nodes that use its results, may be hoisted.
        orders_by_consumer: whether the hoisted values are listed in the order of the nodes that
            use them, instead of in depth-first order. This only affects instruction order.
    """

    can_hoist_loops: bool
    orders_by_consumer: bool


def _select_computed_value(node: Node) -> Node | None:
    """Return `node`, or None for a constant or an input, which needs no computation."""
    return node if node.operands else None


class Hoister[StoreT: (Store, AddressedStore)]:
    """Collects the values that one earlier function computes for several later ones.

    Args:
        kind: the kind of the variables that carry the hoisted values. The hoister numbers them
            from 0, so two hoisters of one kernel must have different kinds.
        policy: the target's policy.
        select_value: maps a maximal hoistable node to the node to hoist: itself, a node that it is
            cheaply computed from, or None to leave it where it is.
    """

    def __init__(
        self,
        kind: VariableKind,
        policy: HoistingPolicy,
        select_value: Callable[[Node], Node | None] = _select_computed_value,
    ) -> None:
        self._kind = kind
        self._policy = policy
        self._select_value = select_value
        self._inputs: dict[Node, Node] = {}  # the input that replaces each hoisted node

    def hoist_from(
        self, function: IRFunction[StoreT], is_hoistable: Callable[[Node], bool]
    ) -> IRFunction[StoreT]:
        """Apply `hoist_from_all` to a single function."""
        return self.hoist_from_all([function], is_hoistable)[0]

    def hoist_from_all(
        self, functions: Sequence[IRFunction[StoreT]], is_hoistable: Callable[[Node], bool]
    ) -> list[IRFunction[StoreT]]:
        """Hoist the maximal subgraphs that can be computed earlier.

        Args:
            functions: the functions to hoist from.
            is_hoistable: whether the earlier function can compute a node. It is not called for a
                node inside a loop, which is never hoisted.

        Returns:
            The functions, with inputs in place of all the nodes that have been hoisted so far.
        """
        roots = [root for function in functions for root in function.roots]
        for candidate in self._list_maximal_nodes(roots, is_hoistable):
            node = self._select_value(candidate)
            if node is not None and node not in self._inputs:
                variable = Variable(self._kind, node.dtype, index=len(self._inputs))
                self._inputs[node] = ir.make_input(variable)
        return [substitute_nodes(function, self._inputs) for function in functions]

    def build_function(self) -> IRFunction[StoreT]:
        """Return the function that computes all the values that have been hoisted so far."""
        outputs = {input_node.variable: node for node, input_node in self._inputs.items()}
        return IRFunction(outputs)

    def _list_maximal_nodes(
        self, roots: list[Node], is_hoistable: Callable[[Node], bool]
    ) -> list[Node]:
        """Return the hoistable nodes that are roots, or operands of nodes that do not move."""
        pinned_nodes = set() if self._policy.can_hoist_loops else _find_loop_users(roots)
        maximal_nodes: set[Node] = set()

        def list_children(node: Node) -> Sequence[Node]:
            if node in pinned_nodes or node.is_inside_loop or not is_hoistable(node):
                return node.operands
            maximal_nodes.add(node)
            return ()

        nodes = ir.topological_sort(roots, list_children)
        if self._policy.orders_by_consumer:
            consumers = [node for node in nodes if node not in maximal_nodes]
            nodes = roots + [operand for node in consumers for operand in node.operands]
        return [node for node in nodes if node in maximal_nodes]


def _find_loop_users(roots: list[Node]) -> set[Node]:
    """Return the while loops, and all the nodes that depend on one."""
    users: set[Node] = set()
    for node in ir.topological_sort(roots):
        if node.op is Op.WHILE or not users.isdisjoint(node.operands):
            users.add(node)
    return users
