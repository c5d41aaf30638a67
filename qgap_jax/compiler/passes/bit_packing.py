"""Packs each row of a lane's (H, S, A) table of booleans or small integers into words.

Element a of a row occupies the bits from `a * element_bits` on, starting at the least significant
bit of the row's first word.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import (
    BOOL,
    INDEX,
    Node,
    Op,
    apply_op,
    make_constant,
    make_convert,
    make_load,
    make_select,
)
from qgap_jax.compiler.passes.substitution import rewrite_nodes
from qgap_jax.compiler.variables import Buffer, MemorySpace, TableRole


class PackingPolicy(NamedTuple):
    """The choices in which the targets differ.

    Attributes:
        word_dtype: the unsigned type in which rows are packed and unpacked.
        integer_roles: the tables of integers to pack. Rows of booleans are always packed.
        narrows_short_rows: whether a row that does not fill a word is stored in a smaller type.
        uses_masked_or: whether a bit is set by `select(flag, word | bit, word)`, which is one
            instruction with vector masks, instead of by `word | select(flag, bit, 0)`.
    """

    word_dtype: np.dtype
    integer_roles: Collection[TableRole]
    narrows_short_rows: bool
    uses_masked_or: bool

    @property
    def word_bits(self) -> int:
        """The number of bits in a word."""
        return 8 * self.word_dtype.itemsize


def is_packed(buffer: Buffer, policy: PackingPolicy) -> bool:
    """Return whether `policy` packs the rows of the logical buffer `buffer`."""
    if buffer.space is not MemorySpace.LANE or len(buffer.shape) != 3:
        return False
    if buffer.role in policy.integer_roles:
        return _count_element_bits(buffer) < policy.word_bits
    return buffer.dtype == BOOL


def get_physical_buffer(buffer: Buffer, policy: PackingPolicy) -> Buffer:
    """Return the buffer of words, (H, S, word count), if `buffer` is packed, and else `buffer`."""
    if not is_packed(buffer, policy):
        return buffer
    horizon, state_count, action_count = buffer.shape
    row_bits = action_count * _count_element_bits(buffer)
    word_count = math.ceil(row_bits / policy.word_bits)
    dtype = policy.word_dtype
    if policy.narrows_short_rows and row_bits < policy.word_bits:
        dtype = np.min_scalar_type(2**row_bits - 1)
    return dataclasses.replace(buffer, shape=(horizon, state_count, word_count), dtype=dtype)


def pack_rows(function: IndexedFunction, policy: PackingPolicy) -> IndexedFunction:
    """Rewrite the loads and stores of packed tables into accesses to whole words.

    Args:
        function: a function of the logical buffers.
        policy: the target's policy.

    Returns:
        The same function of the buffers that `get_physical_buffer` returns.

    Raises:
        UnsupportedProgramError: if `function` writes only part of a packed row.
    """

    def rewrite_load(node: Node, index: tuple[Node, ...]) -> Node | None:
        if node.op is Op.LOAD and is_packed(node.buffer, policy):
            return _load_element(node.buffer, index, policy)
        return None

    function = rewrite_nodes(function, rewrite_load)
    stores: list[Store] = []
    for buffer, group in itertools.groupby(function.stores, lambda store: store.buffer):
        if is_packed(buffer, policy):
            stores += _merge_stores(buffer, group, policy)
        else:
            stores += group
    return IRFunction(function.outputs, stores)


def _count_element_bits(buffer: Buffer) -> int:
    return 1 if buffer.dtype == BOOL else 8 * buffer.dtype.itemsize


def _load_element(buffer: Buffer, index: tuple[Node, ...], policy: PackingPolicy) -> Node:
    """Load the word that contains `buffer[index]`, and extract the element."""
    h, s, a = index
    bit_offset = apply_op(Op.MUL, make_convert(a, policy.word_dtype), _count_element_bits(buffer))
    word_shift = policy.word_bits.bit_length() - 1  # divides by `word_bits`
    word_index = make_convert(apply_op(Op.SHR, bit_offset, word_shift), INDEX)
    word = make_load(get_physical_buffer(buffer, policy), (h, s, word_index))
    word = make_convert(word, policy.word_dtype)
    if buffer.dtype == BOOL:
        bit = apply_op(Op.SHL, 1, apply_op(Op.AND, bit_offset, policy.word_bits - 1))
        return apply_op(Op.NE, apply_op(Op.AND, word, bit), 0)
    # An element has at most 32 bits, so its half of the word is selected first.
    upper_half_offset = apply_op(Op.AND, bit_offset, policy.word_bits - 32)
    half = make_convert(apply_op(Op.SHR, word, upper_half_offset), np.uint32)
    shift = make_convert(apply_op(Op.AND, bit_offset, 31), np.uint32)
    return make_convert(apply_op(Op.SHR, half, shift), buffer.dtype)


def _merge_stores(buffer: Buffer, stores: Iterable[Store], policy: PackingPolicy) -> list[Store]:
    """Replace the stores of the elements of each row by one store for each of its words."""
    rows: dict[tuple[Node, Node, Node], dict[int, Node]] = {}
    for store in stores:
        h, s, a = store.index
        rows.setdefault((h, s, store.condition), {})[a.value] = store.value

    physical_buffer = get_physical_buffer(buffer, policy)
    action_count = buffer.shape[2]
    word_stores = []
    for (h, s, condition), row in rows.items():
        if row.keys() != set(range(action_count)):
            raise UnsupportedProgramError(
                f"a store writes only part of a row of the bit-packed table {buffer.name!r}"
            )
        elements = [row[a] for a in range(action_count)]
        elements_per_word = policy.word_bits // _count_element_bits(buffer)
        for word_index, batch in enumerate(itertools.batched(elements, elements_per_word)):
            index = (h, s, make_constant(word_index, INDEX))
            word = _build_word(batch, _count_element_bits(buffer), policy)
            word_stores.append(Store(physical_buffer, index, word, condition))
    return word_stores


def _build_word(elements: Iterable[Node], element_bits: int, policy: PackingPolicy) -> Node:
    word = make_constant(0, policy.word_dtype)
    for position, element in enumerate(elements):
        shift = position * element_bits
        if element.dtype != BOOL:
            field = apply_op(Op.SHL, make_convert(element, policy.word_dtype), shift)
            word = apply_op(Op.OR, word, field)
            continue
        bit = make_constant(1 << shift, policy.word_dtype)
        if policy.uses_masked_or:
            word = make_select(element, apply_op(Op.OR, word, bit), word)
        else:
            word = apply_op(Op.OR, word, make_select(element, bit, 0))
    return word
