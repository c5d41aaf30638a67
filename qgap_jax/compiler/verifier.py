"""Checks that IR is well formed. It runs after lowering, and after each target's passes."""

from collections.abc import Collection, Iterator
from types import NoneType
from typing import NamedTuple

from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import InvalidIRError
from qgap_jax.compiler.function import AddressedFunction, AddressedStore, IndexedFunction, Store
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, WORD, Node, Op
from qgap_jax.compiler.variables import Buffer, MemorySpace, Variable, VariableKind


class Signature(NamedTuple):
    """What a function may access.

    Attributes:
        input_kinds: the kinds of the variables that have a value when it runs.
        memory_spaces: the spaces that it may read with `Op.LOAD`.
        can_store: whether it may write to the lane's buffers.
    """

    input_kinds: Collection[VariableKind]
    memory_spaces: Collection[MemorySpace] = ()
    can_store: bool = False


class _OpSpec(NamedTuple):
    """The form of an operation."""

    operand_count: int | None  # None if it varies
    dtype_kinds: str | None = None  # if set, the operands share a dtype of one of these NumPy kinds
    attribute_type: type = NoneType


_FLOATS = "f"
_INTEGERS = "iu"
_NUMBERS = "fiu"
_BITS = "iub"
_ALL_KINDS = "fiub"

_OP_SPECS: dict[Op, _OpSpec] = {
    Op.CONSTANT: _OpSpec(0, attribute_type=ir.ConstantBits),
    Op.INPUT: _OpSpec(0, attribute_type=Variable),
    Op.LOAD: _OpSpec(None, attribute_type=Buffer),
    Op.LOAD_ADDRESS: _OpSpec(2, attribute_type=ir.Displacement),
    Op.ADD: _OpSpec(2, _NUMBERS),
    Op.SUB: _OpSpec(2, _NUMBERS),
    Op.MUL: _OpSpec(2, _NUMBERS),
    Op.NEG: _OpSpec(1, _NUMBERS),
    Op.DIV: _OpSpec(2, _NUMBERS),
    Op.REM: _OpSpec(2, _INTEGERS),
    Op.AND: _OpSpec(2, _BITS),
    Op.OR: _OpSpec(2, _BITS),
    Op.XOR: _OpSpec(2, _BITS),
    Op.NOT: _OpSpec(1, _BITS),
    Op.SHL: _OpSpec(2, _INTEGERS),
    Op.SHR: _OpSpec(2, _INTEGERS),
    Op.LT: _OpSpec(2, _NUMBERS),
    Op.LE: _OpSpec(2, _NUMBERS),
    Op.EQ: _OpSpec(2, _ALL_KINDS),
    Op.NE: _OpSpec(2, _ALL_KINDS),
    Op.UNORDERED: _OpSpec(2, _FLOATS),
    Op.SELECT: _OpSpec(3),
    Op.BRANCH: _OpSpec(3, attribute_type=ir.BranchId),
    Op.CONVERT: _OpSpec(1),
    Op.BITCAST: _OpSpec(1),
    Op.SQRT: _OpSpec(1, _FLOATS),
    Op.ABS: _OpSpec(1, _FLOATS),
    Op.FLOOR: _OpSpec(1, _FLOATS),
    Op.CEIL: _OpSpec(1, _FLOATS),
    Op.RINT: _OpSpec(1, _FLOATS),
    Op.FMA: _OpSpec(3, _FLOATS),
    Op.CALL: _OpSpec(None, attribute_type=ir.LibraryFunction),
    Op.WHILE: _OpSpec(None, attribute_type=ir.LoopId),
    Op.LOOP_CARRY: _OpSpec(0, attribute_type=ir.LoopSlot),
    Op.LOOP_RESULT: _OpSpec(1, attribute_type=ir.LoopSlot),
}


def verify_function(
    name: str, function: IndexedFunction | AddressedFunction, signature: Signature
) -> None:
    """Check the nodes, outputs and stores of a function.

    Args:
        name: identifies the function in the error message.
        function: the function to check.
        signature: what it may access.

    Raises:
        InvalidIRError: if it is malformed, or accesses anything outside `signature`.
    """
    error = next(_find_function_errors(function, signature), None)
    if error is not None:
        raise InvalidIRError(f"internal compiler error in function {name!r}: {error}")


def _find_function_errors(
    function: IndexedFunction | AddressedFunction, signature: Signature
) -> Iterator[str]:
    """Yield errors lazily. Each check may assume that the earlier ones have passed."""
    for node in function.list_nodes():
        error = _find_node_error(node) or _find_access_error(node, signature)
        if error is not None:
            yield f"{node} {error}"
    for root in function.roots:
        if root.is_inside_loop:
            yield f"{root} uses a loop's carry outside the loop"
    for variable, node in function.outputs.items():
        if node.dtype != variable.dtype:
            yield f"output {variable.name} has dtype {node.dtype}, expected {variable.dtype}"
    for store in function.stores:
        if not signature.can_store:
            yield "it has a store, but its signature has can_store=False"
        error = _find_store_error(store)
        if error is not None:
            yield f"a store {error}"


def _find_node_error(node: Node) -> str | None:
    spec = _OP_SPECS[node.op]
    if spec.operand_count not in (None, len(node.operands)):
        return f"has {len(node.operands)} operands, expected {spec.operand_count}"
    if not isinstance(node.attribute, spec.attribute_type):
        return f"needs an attribute of type {spec.attribute_type.__name__}"
    if node.op is not Op.LOOP_RESULT and any(operand.op is Op.WHILE for operand in node.operands):
        return "uses a loop as a value"
    if not _has_valid_types(node, spec):
        dtypes = ", ".join(str(operand.dtype) for operand in node.operands)
        return f"has invalid types, with operands ({dtypes})"
    if node.op is Op.LOAD:
        return _find_index_error(node.buffer, node.operands)
    return None


def _has_valid_types(node: Node, spec: _OpSpec) -> bool:
    """Return whether the result, the operands and the attribute of `node` are consistent."""
    dtypes = [operand.dtype for operand in node.operands]
    if spec.dtype_kinds is not None:
        result_dtype = BOOL if node.op in ir.COMPARISON_OPS else dtypes[0]
        are_operands_valid = len(set(dtypes)) == 1 and dtypes[0].kind in spec.dtype_kinds
        return are_operands_valid and node.dtype == result_dtype
    match node.op, node.attribute:
        case Op.CONSTANT, ir.ConstantBits(data):
            return len(data) == node.dtype.itemsize
        case Op.INPUT | Op.LOAD, Variable(dtype=dtype) | Buffer(dtype=dtype):
            return node.dtype == dtype
        case Op.LOAD_ADDRESS, _:
            return dtypes == [WORD, WORD]
        case Op.SELECT | Op.BRANCH, _:
            return dtypes == [BOOL, node.dtype, node.dtype]
        case Op.CONVERT, _:
            return node.dtype != BOOL
        case Op.BITCAST, _:
            return node.dtype.itemsize == dtypes[0].itemsize and BOOL not in (node.dtype, *dtypes)
        case Op.CALL, _:
            return node.dtype == FLOAT and set(dtypes) == {FLOAT}
        case Op.WHILE, _:
            return _is_valid_loop(node)
        case Op.LOOP_RESULT, _:
            return _is_valid_loop_result(node)
    return node.op is Op.LOOP_CARRY  # which its loop checks


def _is_valid_loop(loop: Node) -> bool:
    if len(loop.operands) % 3 != 1:
        return False
    condition, initial_values, carry, next_values = ir.split_loop_operands(loop)
    for position, node in enumerate(carry):
        if node.op is not Op.LOOP_CARRY or node.loop_slot != ir.LoopSlot(loop.loop_id, position):
            return False
        if not initial_values[position].dtype == node.dtype == next_values[position].dtype:
            return False
        if loop.loop_id in initial_values[position].dependencies:
            return False
    return condition.dtype == BOOL


def _is_valid_loop_result(result: Node) -> bool:
    (loop,) = result.operands
    if loop.op is not Op.WHILE:
        return False
    carry = ir.split_loop_operands(loop).carry
    return any(node.loop_slot == result.loop_slot and node.dtype == result.dtype for node in carry)


def _find_index_error(buffer: Buffer, index: tuple[Node, ...]) -> str | None:
    if len(index) != len(buffer.shape):
        return f"has {len(index)} indices for a buffer of shape {buffer.shape}"
    for node, size in zip(index, buffer.shape, strict=True):
        if node.dtype != INDEX:
            return f"has an index of dtype {node.dtype}, expected {INDEX}"
        if node.is_constant and not 0 <= node.value < size:
            return f"has the index {node.value} for an axis of size {size}"
    return None


def _find_access_error(node: Node, signature: Signature) -> str | None:
    if node.op is Op.INPUT and node.variable.kind not in signature.input_kinds:
        return f"reads a variable of kind {node.variable.kind.name}, which is not available"
    if node.op is Op.LOAD and node.buffer.space not in signature.memory_spaces:
        return f"reads the memory space {node.buffer.space.name}, which is not available"
    return None


def _find_store_error(store: Store | AddressedStore) -> str | None:
    if store.condition.dtype != BOOL:
        return f"has a condition of dtype {store.condition.dtype}, expected bool"
    if isinstance(store, AddressedStore):
        if store.offset.dtype != WORD or store.word.dtype != WORD:
            return f"has an offset or a word whose dtype is not {WORD}"
        return None
    buffer = store.buffer
    if buffer.space is not MemorySpace.LANE:
        return f"writes to {buffer.name!r} in the memory space {buffer.space.name}"
    # A bit mask may be computed in a wider type than the one that it is stored in.
    is_bit_mask = buffer.dtype.kind == store.value.dtype.kind == "u"
    is_truncated = is_bit_mask and store.value.dtype.itemsize > buffer.dtype.itemsize
    if store.value.dtype != buffer.dtype and not is_truncated:
        return f"writes {store.value.dtype} to {buffer.name!r}, which has dtype {buffer.dtype}"
    return _find_index_error(buffer, store.index)
