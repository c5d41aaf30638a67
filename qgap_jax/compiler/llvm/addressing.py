"""Lowers the buffer indices of a function to byte addresses."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import (
    AddressedFunction,
    AddressedStore,
    IndexedFunction,
    IRFunction,
    Store,
)
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, WORD, Node, Op, apply_op
from qgap_jax.compiler.llvm.layout import WORD_BYTES, CPULayout, is_row_load
from qgap_jax.compiler.llvm.planning_layout import PlanningLayout
from qgap_jax.compiler.passes.bit_packing import pack_rows
from qgap_jax.compiler.passes.substitution import rewrite_nodes, substitute_nodes
from qgap_jax.compiler.variables import (
    ACTION,
    FEATURE,
    LANE_CONSTANT_KINDS,
    STATE,
    Buffer,
    MemorySpace,
    TableRole,
    Variable,
    VariableKind,
)

type Layout = CPULayout | PlanningLayout

RECORDS = Variable(VariableKind.RECORDS_ADDRESS, WORD)  # the address of the first lane's record
# The same address, for the loads that must follow the store of the updated entry.
UPDATED_RECORDS = Variable(VariableKind.UPDATED_RECORDS_ADDRESS, WORD)
LANE_OFFSET = Variable(VariableKind.LANE_OFFSET, WORD)
DUMMY_LANE_OFFSET = Variable(VariableKind.DUMMY_LANE_OFFSET, WORD)
FIRST_ELEMENT = Variable(VariableKind.FIRST_ELEMENT, INDEX)
ELEMENT_OFFSET = Variable(VariableKind.ELEMENT_OFFSET, WORD)

# The variables that have the same value in every episode, for a given lane and step.
INVARIANT_KINDS = LANE_CONSTANT_KINDS | {
    VariableKind.STEP,
    VariableKind.INVARIANT,
    VariableKind.LANE_OFFSET,
    VariableKind.DUMMY_LANE_OFFSET,
    VariableKind.READ_ONLY_ADDRESS,
}
EPISODE_KINDS = INVARIANT_KINDS | {VariableKind.EPISODE}


def is_invariant(node: Node) -> bool:
    """Return whether `node` has the same value in every episode."""
    return node.depends_only_on(INVARIANT_KINDS)


def varies_only_by_episode(node: Node) -> bool:
    """Return whether `node` depends on the episode index, but not on the lane's state."""
    return node.depends_only_on(EPISODE_KINDS) and not is_invariant(node)


def reads_updated_row(*nodes: Node) -> bool:
    """Return whether any of `nodes` depends on a load from `UPDATED_RECORDS`."""
    return any(UPDATED_RECORDS in node.dependencies for node in nodes)


def get_address_variable(buffer: Buffer) -> Variable:
    """Return the variable that contains the address of `buffer`, which is not a lane's."""
    if buffer.space is MemorySpace.SCRATCH:
        return Variable(VariableKind.SCRATCH_ADDRESS, WORD, buffer=buffer)
    return Variable(VariableKind.READ_ONLY_ADDRESS, WORD, buffer=buffer)


def lower_addresses(
    function: IndexedFunction, layout: Layout, *, reloads_row: bool = False
) -> AddressedFunction:
    """Replace the loads and stores of buffers by those of addresses.

    Args:
        function: a stage of the lane.
        layout: the locations of the lane's tables.
        reloads_row: whether the row that includes the updated entry is loaded from
            `UPDATED_RECORDS`, instead of being computed by selects. So are the row's candidates and
            tie keys. This is only correct if the entry is stored before those loads.

    Returns:
        The equivalent function of addresses.
    """
    if layout.packing_policy is not None:
        function = pack_rows(function, layout.packing_policy)
    records = ir.make_input(RECORDS)
    updated_records = ir.make_input(UPDATED_RECORDS)

    indices: dict[Node, tuple[Node, ...]] = {}  # the rewritten index of each load

    def rewrite_load(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if reloads_row and _is_updated_row_element(node, function.stores):
            old_element = node.operands[2]
            return _load_table(layout, updated_records, old_element.buffer, indices[old_element])
        if node.op is not Op.LOAD:
            return None
        indices[node] = operands
        if node.buffer.space is not MemorySpace.LANE:
            return _load_array(layout, node.buffer, operands)
        if reloads_row and node.buffer.role in (TableRole.CANDIDATES, TableRole.TIE_KEYS):
            return _load_table(layout, updated_records, node.buffer, operands)
        return _load_table(layout, records, node.buffer, operands)

    rewritten = rewrite_nodes(function, rewrite_load)
    stores = [_lower_store(layout, store) for store in rewritten.stores]
    return IRFunction(rewritten.outputs, stores)


def lower_vector_addresses(function: IndexedFunction, layout: Layout) -> AddressedFunction:
    """Apply `lower_addresses` to a stage for a vector of consecutive pairs, states or features.

    The stage must use its state and action only to index tables of pairs or states. A store's
    offset is that of the vector's first element, whose index is `FIRST_ELEMENT`. So is that of a
    load of consecutive words, plus `ELEMENT_OFFSET`.
    """
    first_element = ir.make_input(FIRST_ELEMENT)

    def index_first_feature(table: Buffer, index: tuple[Node, ...]) -> tuple[Node, ...]:
        if table.role is TableRole.REGRESSION and index[-1] is ir.make_input(FEATURE):
            return *index[:-1], first_element
        return index

    def rewrite_load(node: Node, index: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.LOAD:
            return None
        return ir.make_load(node.buffer, index_first_feature(node.buffer, index))

    replacements = {
        ir.make_input(STATE): first_element,
        ir.make_input(ACTION): ir.make_constant(0, INDEX),  # pair p has the address of state p
    }
    function = rewrite_nodes(substitute_nodes(function, replacements), rewrite_load)
    stores = [
        dataclasses.replace(store, index=index_first_feature(store.buffer, store.index))
        for store in function.stores
    ]
    return lower_addresses(IRFunction(function.outputs, stores), layout)


def _is_updated_row_element(node: Node, stores: Sequence[Store]) -> bool:
    """Return whether `node` is `select(b == a, value, table[h, s, b])`, for a constant action b.

    One of `stores` must write `value` to `table[h, s, a]`.
    """
    if node.op is not Op.SELECT or not is_row_load(node.operands[2]):
        return False
    condition, value, old_element = node.operands
    index = old_element.operands
    return any(
        store.value is value
        and store.buffer == old_element.buffer
        and store.index[:2] == index[:2]
        and store.index[3:] == index[3:]
        and condition is apply_op(Op.EQ, index[2], store.index[2])
        for store in stores
    )


def _load_array(layout: Layout, buffer: Buffer, index: Sequence[Node]) -> Node:
    """Load an element of an array outside the records. All but the features are row-major."""
    physical_index = index
    strides = tuple(math.prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))
    if buffer.role is TableRole.FEATURES:
        assert isinstance(layout, PlanningLayout)
        physical_index = layout.get_physical_index(buffer, index)
        strides = layout.get_strides(buffer)
    byte_strides = [buffer.dtype.itemsize * stride for stride in strides]
    location = _compute_offset(ir.make_constant(0, WORD), physical_index, byte_strides)
    base = ir.make_input(get_address_variable(buffer))
    return _make_load(buffer.dtype, base, index, *location)


def _make_load(
    dtype: np.dtype, base: Node, index: Sequence[Node], offset: Node, displacement: int
) -> Node:
    """Load the element whose logical index is `index`, and which may be the first of a vector."""
    if ir.make_input(FIRST_ELEMENT) in index:
        offset = apply_op(Op.ADD, offset, ir.make_input(ELEMENT_OFFSET))
    return ir.make_node(Op.LOAD_ADDRESS, dtype, (base, offset), ir.Displacement(displacement))


def _load_table(layout: Layout, base: Node, table: Buffer, index: Sequence[Node]) -> Node:
    """Load an element of a lane's physical buffer, which occupies a whole word."""
    word = _make_load(WORD, base, index, *_locate_element(layout, table, index))
    if table.dtype == BOOL:
        return apply_op(Op.NE, apply_op(Op.AND, word, 1), 0)
    if table.dtype == FLOAT:
        return ir.make_bitcast(word, FLOAT)
    return ir.make_convert(word, table.dtype)


def _lower_store(layout: Layout, store: Store) -> AddressedStore:
    offset, displacement = _locate_element(layout, store.buffer, store.index)
    cast = ir.make_bitcast if store.value.dtype == FLOAT else ir.make_convert
    return AddressedStore(
        offset=ir.make_select(store.condition, offset, ir.make_input(DUMMY_LANE_OFFSET)),
        displacement=displacement,
        word=cast(store.value, WORD),
        condition=store.condition,
    )


def _locate_element(layout: Layout, table: Buffer, index: Sequence[Node]) -> tuple[Node, int]:
    """Return the computed and the constant part of an element's byte offset from `RECORDS`."""
    location = layout.locations[table.name]
    strides = [WORD_BYTES * stride for stride in location.strides]
    index = layout.get_physical_index(table, index)
    offset, displacement = _compute_offset(ir.make_input(LANE_OFFSET), index, strides)
    return offset, displacement + WORD_BYTES * location.start


def _compute_offset(start: Node, index: Sequence[Node], strides: Sequence[int]) -> tuple[Node, int]:
    """Return the computed and the constant part of `start + dot(index, strides)`."""
    terms = []
    displacement = 0
    for component, stride in zip(index, strides, strict=True):
        if component.is_constant:
            displacement += int(component.value) * stride
            continue
        start_index = component
        # The elements of a window share the offset of its start, which is itself in bounds.
        if component.op is Op.ADD and component.operands[1].is_constant:
            start_index, window_index = component.operands
            displacement += int(window_index.value) * stride
        zero_extended = ir.make_convert(ir.make_bitcast(start_index, np.uint32), WORD)
        terms.append(apply_op(Op.MUL, zero_extended, stride))
    # The terms that change least often are added first, so that their sum can be hoisted.
    terms.sort(key=_rank_by_variability)
    return functools.reduce(functools.partial(apply_op, Op.ADD), terms, start), displacement


def _rank_by_variability(node: Node) -> int:
    """Return 0 if `node` is invariant, 1 if it varies only by episode, and otherwise 2."""
    if is_invariant(node):
        return 0
    return 1 if varies_only_by_episode(node) else 2
