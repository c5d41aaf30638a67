"""Long sums as loops over blocks, so that a kernel's code does not grow with their length."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.array_ops import FUSABLE_SCOPE
from qgap_jax.agents.base import PyTree
from qgap_jax.utils import jax_compat

# Terms are summed in blocks of this size. It fixes the order of the additions, and the
# keys of `PairModel.sum`, so a change would alter every stored run.
BLOCK_SIZE = 16

# The named scope of the loop over the blocks, which the compiler does not unroll.
BLOCK_LOOP_SCOPE = "loop over blocks"


class Block(NamedTuple):
    """The `size` consecutive terms that start at term `number * BLOCK_SIZE`."""

    number: Array | int
    size: int


def read_block(array: Array, *index: Array | int | Block) -> Array:
    """Return `array[index]`, (size,), for an in-bounds index with one `Block` and scalars."""
    starts = [part.number * BLOCK_SIZE if isinstance(part, Block) else part for part in index]
    starts = [jnp.asarray(start, jnp.int32) for start in starts]
    sizes = [part.size if isinstance(part, Block) else 1 for part in index]
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False).ravel()


def sum_blocks(
    term_count: int,
    compute_terms: Callable[[Block], PyTree],
    varying_like: PyTree,
    is_fusable: bool = False,
) -> PyTree:
    """Sum terms, one block at a time.

    Args:
        term_count: the number of terms, at least 1.
        compute_terms: returns the terms of a block, as a pytree of arrays (size,).
        varying_like: under `shard_map`, arrays that vary over the same axes as the terms.
        is_fusable: whether a kernel may sum a block in another order, with fused multiply-adds.

    Returns:
        The scalar sum of each array.
    """

    def sum_block(block: Block) -> PyTree:
        terms = compute_terms(block)
        with jax.named_scope(FUSABLE_SCOPE) if is_fusable else contextlib.nullcontext():
            return jax.tree.map(jnp.sum, terms)

    # The last block has from 1 to BLOCK_SIZE terms, and starts the sum.
    full_block_count = (term_count - 1) // BLOCK_SIZE
    total = sum_block(Block(full_block_count, term_count - full_block_count * BLOCK_SIZE))
    if not full_block_count:
        return total

    def add_block(number: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, sum_block(Block(number, BLOCK_SIZE)))

    total = jax_compat.cast_varying_like(total, varying_like)
    with jax.named_scope(BLOCK_LOOP_SCOPE):
        return lax.fori_loop(0, full_block_count, add_block, total)
