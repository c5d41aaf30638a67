"""Gathers and scatters on pytrees of tables, without bounds checks. Indices may be vectors."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import PyTree

Index = Array | int

# The named scope of the gathers here. The compiler omits their bounds checks, but not an agent's.
IN_RANGE_SCOPE = "index in range"


def make_indices(count: int) -> Array:
    """Return 0, ..., count - 1 as int32, the dtype of all steps, states and actions."""
    return jnp.arange(count, dtype=jnp.int32)


def gather_tables(tables: PyTree, *index: Index) -> PyTree:
    """Return `table[index]` for each leaf of `tables`. The index must be in bounds."""

    def gather_table(table: Array) -> Array:
        indexer = jnp.asarray(table).at[_cast_to_int32(index)]
        return indexer.get(mode="promise_in_bounds", wrap_negative_indices=False)

    with jax.named_scope(IN_RANGE_SCOPE):
        return jax.tree.map(gather_table, tables)


def scatter_tables(
    tables: PyTree, values: PyTree, *index: Index, mask: Array | None = None
) -> PyTree:
    """Set `table[index] = value` for each leaf of `tables`.

    Args:
        tables: a pytree of arrays.
        values: a pytree with the same structure.
        *index: one index for each leading axis, in bounds. Vectors must select distinct elements.
        mask: which writes to perform, booleans with the shape of the indices. None performs all.

    Returns:
        The updated tables.
    """

    def scatter_table(table: Array, value: Array) -> Array:
        leading_index = index[0]
        mode = "promise_in_bounds"
        if mask is not None:
            # A disabled write is moved out of bounds, where it is dropped.
            leading_index = jnp.where(mask, leading_index, leading_index + len(table))
            mode = "drop"
        indexer = jnp.asarray(table).at[_cast_to_int32((leading_index, *index[1:]))]
        return indexer.set(value, mode=mode, unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(scatter_table, tables, values)


def select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Apply `jnp.where(condition, ...)` to the leaves of two pytrees with the same structure."""
    return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)


def _cast_to_int32(index: tuple[Index, ...]) -> tuple[Array, ...]:
    return tuple(jnp.asarray(i, jnp.int32) for i in index)
