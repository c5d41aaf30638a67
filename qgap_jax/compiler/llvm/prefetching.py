"""Finds the cache lines that a federated lane reads for a visit, so that they can be prefetched.

Its update and its aggregation are so long that a processor overlaps few of their cache misses. The
loops of other step agents are short enough, and gain nothing from prefetching.
"""

from collections.abc import Iterable

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import AddressedFunction, AddressedStore, IRFunction, Store
from qgap_jax.compiler.ir import Node, Op
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.llvm.addressing import Layout, lower_addresses
from qgap_jax.compiler.variables import MemorySpace, Variable, VariableKind
from qgap_jax.utils.alignment import CACHE_LINE_BYTES

PREFETCH_DISTANCE = 8  # in visits
_MIN_LANE_BYTES = 2**16  # a block of smaller records stays in the L2 cache
_MAX_LINES = 16  # of a longer row, which a processor prefetches by itself
_VISIT_KINDS = {VariableKind.STEP, VariableKind.EPISODE, VariableKind.TRANSITION}


def build_prefetch_function(lowered: LoweredLane, layout: Layout) -> AddressedFunction:
    """Return a function of the transition whose outputs load a word of each line to prefetch."""
    if lowered.federation is None or layout.lane_bytes < _MIN_LANE_BYTES:
        return IRFunction({})
    loads = [
        load
        for load in _list_table_loads(lowered, Stage.UPDATE)
        if all(index.depends_only_on(_VISIT_KINDS) for index in load.operands)
    ]
    # The end of the round will aggregate the visited state, at the action that was taken.
    s = ir.make_input(lowered.transition_state)
    a = ir.make_input(lowered.transition_action)
    for load in _list_table_loads(lowered, Stage.AGGREGATE):
        h, _, *inner_index = load.operands
        inner_index = [index if index.is_constant else a for index in inner_index]
        loads.append(ir.make_load(load.buffer, [h, s, *inner_index]))

    displacements: dict[tuple[Node, ...], list[int]] = {}
    for node in lower_addresses(_make_function(loads), layout).list_nodes():
        if node.op is Op.LOAD_ADDRESS:
            displacements.setdefault(node.operands, []).append(node.displacement)
    return _make_function(
        ir.make_node(Op.LOAD_ADDRESS, ir.WORD, address, ir.Displacement(displacement))
        for address, values in displacements.items()
        for displacement in _select_one_per_line(values)[:_MAX_LINES]
    )


def _list_table_loads(lowered: LoweredLane, stage: Stage) -> list[Node]:
    nodes = lowered.functions[stage].list_nodes()
    return [node for node in nodes if node.op is Op.LOAD and node.buffer.space is MemorySpace.LANE]


def _make_function[StoreT: (Store, AddressedStore)](nodes: Iterable[Node]) -> IRFunction[StoreT]:
    return IRFunction(
        {Variable(VariableKind.INTERMEDIATE, node.dtype, i): node for i, node in enumerate(nodes)}
    )


def _select_one_per_line(displacements: Iterable[int]) -> list[int]:
    """Return enough of `displacements` to touch all their lines, whatever the alignment."""
    first, *others = sorted(set(displacements))
    selected = [first]
    for i, displacement in enumerate(others, 1):
        if i == len(others) or others[i] - selected[-1] > CACHE_LINE_BYTES:
            selected.append(displacement)
    return selected
