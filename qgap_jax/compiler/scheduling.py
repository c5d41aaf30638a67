"""The order in which an emitter generates code for nodes."""

from collections.abc import Callable, Iterable

from qgap_jax.compiler.ir import BranchId, Node, Op, topological_sort

type BranchGroup = tuple[Node, ...]  # the `Op.BRANCH` nodes that share one jump
type ScheduleItem = Node | BranchGroup


def schedule_nodes(
    roots: Iterable[Node], is_available: Callable[[Node], bool]
) -> list[ScheduleItem]:
    """List what must be computed to obtain `roots`, in order.

    The true values of branches and the bodies of loops are left out. The emitter schedules them
    when it generates their block.

    Args:
        roots: the nodes whose values are needed.
        is_available: whether a node needs no code, for example because it was already emitted.

    Returns:
        Nodes and groups of branch nodes, each after its prerequisites.
    """
    roots = [root for root in roots if not is_available(root)]

    def list_missing_nodes(node: Node) -> list[Node]:
        return [other for other in list_prerequisites(node) if not is_available(other)]

    groups: dict[BranchId, list[Node]] = {}
    for node in topological_sort(roots, list_missing_nodes):
        if node.op is Op.BRANCH:
            groups.setdefault(node.branch_id, []).append(node)

    def get_item(node: Node) -> ScheduleItem:
        return tuple(groups[node.branch_id]) if node.op is Op.BRANCH else node

    def list_missing_items(item: ScheduleItem) -> list[ScheduleItem]:
        members = list_members(item)
        return [get_item(node) for member in members for node in list_missing_nodes(member)]

    return topological_sort(map(get_item, roots), list_missing_items)


def list_members(item: ScheduleItem) -> BranchGroup:
    """Return the nodes of `item`."""
    return item if isinstance(item, tuple) else (item,)


def list_prerequisites(node: Node) -> Iterable[Node]:
    """Return the nodes that must be computed before the code of `node` starts."""
    if node.op is Op.BRANCH:
        condition, _, on_false = node.operands
        return (condition, on_false)
    if node.op is Op.WHILE:
        # The loop's body, and the loop-invariant values that the body reads.
        reachable = topological_sort(
            node.operands,
            lambda other: other.operands if node.loop_id in other.dependencies else (),
        )
        return [other for other in reachable if other.dependencies <= node.dependencies]
    return node.operands
