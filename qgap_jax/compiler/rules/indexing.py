"""Rules for primitives that read or write at computed indices.

Small arrays and constants follow JAX's semantics for out-of-bounds indices. The tables of the lane
and the environment are indexed only by the lane, never by an agent, and always in bounds.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.function import Store
from qgap_jax.compiler.ir import (
    INDEX,
    TRUE,
    Node,
    Op,
    apply_op,
    make_constant,
    make_convert,
    make_input,
    make_load,
    make_node,
    make_select,
)
from qgap_jax.compiler.rules.registry import (
    LoweringContext,
    OperandMode,
    allow_any,
    allow_values,
    register_rule,
)
from qgap_jax.compiler.rules.scalar_ops import (
    BinaryFunction,
    add_nodes,
    and_nodes,
    clamp_integer,
    compute_maximum,
    compute_minimum,
    multiply_nodes,
    subtract_nodes,
)
from qgap_jax.compiler.rules.values import (
    BufferWithStores,
    LoweredValue,
    NodeArray,
    check_array_size,
    get_constant_data,
    make_constant_buffer,
    to_node_array,
)
from qgap_jax.compiler.variables import STEP, Buffer, MemorySpace
from qgap_jax.lane.indexing import IN_RANGE_SCOPE

_MAX_SELECT_CHAIN_SIZE = 4  # a constant array with more elements is looked up in memory

_INDEXING_PARAMETERS = allow_any(
    "dimension_numbers", "indices_are_sorted", "unique_indices", "out_sharding"
) | allow_values(
    "mode",
    lax.GatherScatterMode.CLIP,
    lax.GatherScatterMode.FILL_OR_DROP,
    lax.GatherScatterMode.PROMISE_IN_BOUNDS,
)
_SCATTER_PARAMETERS = _INDEXING_PARAMETERS | allow_values("update_consts", ())
_SCATTER_COMBINERS: dict[str, BinaryFunction] = {
    "scatter-add": add_nodes,
    "scatter-sub": subtract_nodes,
    "scatter-mul": multiply_nodes,
    "scatter-min": compute_minimum,
    "scatter-max": compute_maximum,
}


class _WindowAxes(NamedTuple):
    """The dimension numbers of a gather or a scatter.

    The *windows* are the result of a gather, or the updates of a scatter.
    """

    window_axes: Sequence[int]  # the axes of the windows that run inside one window
    collapsed_axes: Sequence[int]  # the operand's axes of window size 1, which the windows omit
    indexed_axes: Sequence[int]  # the operand's axis for each component of a start index
    batch_axes: Mapping[int, int]  # the axis of the start indices for each batched operand axis


class _Access(NamedTuple):
    """The access to one element of the windows."""

    window_index: tuple[int, ...]
    operand_index: list[Node]  # with the window clamped into bounds
    is_in_bounds: Node  # whether the window was in bounds before clamping


@register_rule(
    "gather",
    parameters=_INDEXING_PARAMETERS | allow_any("slice_sizes", "fill_value"),
    operand_mode=OperandMode.INDEXED,
)
def _lower_gather(context: LoweringContext, operand: LoweredValue, starts: NodeArray) -> NodeArray:
    dimensions = context.params["dimension_numbers"]
    axes = _WindowAxes(
        window_axes=dimensions.offset_dims,
        collapsed_axes=dimensions.collapsed_slice_dims,
        indexed_axes=dimensions.start_index_map,
        batch_axes=dict(
            zip(
                dimensions.operand_batching_dims,
                dimensions.start_indices_batching_dims,
                strict=True,
            )
        ),
    )
    uses_fill_value = context.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return _read_windows(context, operand, starts, axes, uses_fill_value=uses_fill_value)


@register_rule(
    "dynamic_slice", parameters=allow_any("slice_sizes"), operand_mode=OperandMode.INDEXED
)
def _lower_dynamic_slice(
    context: LoweringContext, operand: LoweredValue, *starts: NodeArray
) -> NodeArray:
    start_index = np.array([start.item() for start in starts], object)
    return _read_windows(
        context, operand, start_index, _make_slice_axes(len(starts)), uses_fill_value=False
    )


# A plain scatter has an `update_jaxpr` only for `x.at[i].apply(f)`. That of the other scatters is
# the operation in their name.
@register_rule(
    "scatter",
    parameters=_SCATTER_PARAMETERS | allow_values("update_jaxpr", None),
    operand_mode=OperandMode.INDEXED,
)
@register_rule(
    *_SCATTER_COMBINERS,
    parameters=_SCATTER_PARAMETERS | allow_any("update_jaxpr"),
    operand_mode=OperandMode.INDEXED,
)
def _lower_scatter(
    context: LoweringContext, operand: LoweredValue, starts: NodeArray, updates: NodeArray
) -> LoweredValue:
    dimensions = context.params["dimension_numbers"]
    axes = _WindowAxes(
        window_axes=dimensions.update_window_dims,
        collapsed_axes=dimensions.inserted_window_dims,
        indexed_axes=dimensions.scatter_dims_to_operand_dims,
        batch_axes=dict(
            zip(
                dimensions.operand_batching_dims,
                dimensions.scatter_indices_batching_dims,
                strict=True,
            )
        ),
    )
    combine = _SCATTER_COMBINERS.get(context.primitive_name)
    is_clipped = context.params["mode"] == lax.GatherScatterMode.CLIP
    result = operand
    for access in _iterate_accesses(operand, starts, updates.shape, axes):
        condition = TRUE if is_clipped else access.is_in_bounds
        update = updates[access.window_index]
        result = _write_element(result, access.operand_index, update, condition, combine)
    return result


@register_rule("dynamic_update_slice", operand_mode=OperandMode.INDEXED)
def _lower_dynamic_update_slice(
    context: LoweringContext, operand: LoweredValue, updates: NodeArray, *starts: NodeArray
) -> LoweredValue:
    start_index = np.array([start.item() for start in starts], object)
    axes = _make_slice_axes(len(starts))
    result = operand
    for access in _iterate_accesses(operand, start_index, updates.shape, axes):
        update = updates[access.window_index]
        result = _write_element(result, access.operand_index, update, TRUE, combine=None)
    return result


def _make_slice_axes(rank: int) -> _WindowAxes:
    """Describe a dynamic slice as a single window that spans every axis."""
    axes = range(rank)
    return _WindowAxes(window_axes=axes, collapsed_axes=(), indexed_axes=axes, batch_axes={})


def _iterate_accesses(
    operand: LoweredValue,
    starts: NodeArray,
    windows_shape: tuple[int, ...],
    axes: _WindowAxes,
    assume_in_bounds: bool = False,
) -> Iterator[_Access]:
    """Yield the access for each element of an array of `windows_shape`, in row-major order."""
    needs_clamping = not assume_in_bounds and not _is_indexed_by_lane(operand)
    rank = len(operand.shape)
    omitted_axes = {*axes.collapsed_axes, *axes.batch_axes}
    spanned_axes = [axis for axis in range(rank) if axis not in omitted_axes]
    window_axis_of = dict(zip(spanned_axes, axes.window_axes, strict=True))

    for window_index in np.ndindex(windows_shape):
        batch_index = tuple(
            i for axis, i in enumerate(window_index) if axis not in axes.window_axes
        )
        index = [make_constant(0, INDEX)] * rank
        is_in_bounds = TRUE
        for axis, batch_axis in axes.batch_axes.items():
            index[axis] = make_constant(batch_index[batch_axis], INDEX)
        for axis, start in zip(axes.indexed_axes, starts[batch_index], strict=True):
            if needs_clamping:
                window_size = windows_shape[window_axis_of[axis]] if axis in window_axis_of else 1
                clamped_start = clamp_integer(start, 0, operand.shape[axis] - window_size)
                is_in_bounds = and_nodes(is_in_bounds, apply_op(Op.EQ, clamped_start, start))
                start = clamped_start
            index[axis] = make_convert(start, INDEX)
        for axis, window_axis in window_axis_of.items():
            index[axis] = apply_op(Op.ADD, index[axis], window_index[window_axis])
        yield _Access(window_index, index, is_in_bounds)


def _is_indexed_by_lane(operand: LoweredValue) -> bool:
    """Return whether `operand` is a table that an agent cannot index."""
    if isinstance(operand, Buffer):
        return operand.space is not MemorySpace.CONSTANT
    return isinstance(operand, BufferWithStores)


def _read_windows(
    context: LoweringContext,
    operand: LoweredValue,
    starts: NodeArray,
    axes: _WindowAxes,
    *,
    uses_fill_value: bool,
) -> NodeArray:
    """Gather the result. Out-of-bounds windows are clamped, or filled if `uses_fill_value`."""
    check_array_size(context.output.size)
    source = operand if isinstance(operand, Buffer) else to_node_array(operand)
    result = np.empty(context.output.shape, object)
    assume_in_bounds = context.is_in_scope(IN_RANGE_SCOPE)
    for access in _iterate_accesses(source, starts, result.shape, axes, assume_in_bounds):
        element = _read_element(source, access.operand_index)
        if uses_fill_value:
            element = make_select(access.is_in_bounds, element, context.params["fill_value"])
        result[access.window_index] = element
    return result


def _read_element(source: Buffer | NodeArray, index: Sequence[Node]) -> Node:
    """Return `source[index]`, for an index that is in bounds."""
    if isinstance(source, Buffer):
        return make_load(source, index)
    if not index:
        return source.item()
    if index[0].is_constant:
        return _read_element(source[int(index[0].value), ...], index[1:])
    if source.size > _MAX_SELECT_CHAIN_SIZE:
        data = get_constant_data(source)
        if data is not None:
            return make_load(make_constant_buffer(data), index)
    elements = [_read_element(source[i, ...], index[1:]) for i in range(len(source))]
    return _select_element(elements, index[0])


def _select_element(elements: Sequence[Node], index: Node) -> Node:
    """Return `elements[index]`, as one load if they are a row of a buffer, or else by selects."""
    first = elements[0]
    if first.op is Op.LOAD:
        for axis, size in enumerate(first.buffer.shape):
            is_row = size == len(elements) and all(
                element is _replace_load_index(first, axis, make_constant(i, INDEX))
                for i, element in enumerate(elements)
            )
            if is_row:
                return _replace_load_index(first, axis, index)
    result = first
    for i, element in enumerate(elements[1:], 1):
        result = make_select(apply_op(Op.EQ, index, i), element, result)
    return result


def _replace_load_index(load: Node, axis: int, component: Node) -> Node:
    index = list(load.operands)
    index[axis] = component
    return make_load(load.buffer, index)


def _write_element(
    target: LoweredValue,
    index: Sequence[Node],
    value: Node,
    condition: Node,
    combine: BinaryFunction | None,
) -> LoweredValue:
    """Return `target` with `value` written at `index`, or combined into it, if `condition`."""
    if isinstance(target, Buffer):
        target = BufferWithStores(target, ())
    if isinstance(target, BufferWithStores):
        if target.buffer.space is not MemorySpace.LANE or combine is not None:
            raise UnsupportedProgramError(
                f"an array of shape {target.shape} is updated, but it is too large to be unrolled"
            )
        return _append_store(target, index, value, condition)

    result = target.copy()
    for position in np.ndindex(target.shape):
        matches = [apply_op(Op.EQ, node, i) for node, i in zip(index, position, strict=True)]
        is_written = functools.reduce(and_nodes, matches, condition)
        element = target.item(position)
        updated = value if combine is None else combine(element, value)
        result[position] = make_select(is_written, updated, element)
    return result


def _append_store(
    target: BufferWithStores, index: Sequence[Node], value: Node, condition: Node
) -> BufferWithStores:
    """Record a store to a lane's table.

    `scatter_tables` writes at step h, or at layer 0 of a table that has only one, and adds the
    table's length to have the write dropped. No other step can be proved to be in bounds.
    """
    step, *inner_index = index
    h = make_input(STEP)
    candidate_steps = step.operands[1:] if step.op is Op.SELECT else [step]
    if target.shape[0] == 1 and all(node.is_constant for node in candidate_steps):
        h = make_constant(0, INDEX)
    dropped_step = apply_op(Op.ADD, h, target.shape[0])
    if step is dropped_step:
        return target
    if step.op is Op.SELECT and step.operands[1:] == (h, dropped_step):
        condition = step.operands[0]
    elif step is not h:
        raise UnsupportedProgramError(
            f"a store to the table {target.buffer.name!r} cannot be proved to be in bounds"
        )
    store = Store(target.buffer, (h, *inner_index), _assume_true(condition, value), condition)
    return BufferWithStores(target.buffer, (*target.stores, store))


def _assume_true(condition: Node, value: Node) -> Node:
    """Return a node that equals `value` if `condition`, without a branch's unused false value."""
    conjuncts = condition.operands if condition.op is Op.AND else (condition,)
    if value.op is not Op.BRANCH or value.operands[0] not in conjuncts:
        return value
    operands = (*value.operands[:2], make_constant(0, value.dtype))
    return make_node(Op.BRANCH, value.dtype, operands, value.branch_id)
