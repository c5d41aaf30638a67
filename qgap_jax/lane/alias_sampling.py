"""Alias tables (Walker 1977), which sample from any discrete distribution with one memory load.

A table has one column for each outcome. A sample selects a column uniformly, and then compares
random bits with the column's threshold to select either its primary outcome or its alias. An entry
packs (threshold, primary outcome, alias) into 64 bits, from the most significant.

Tables are built in exact integer arithmetic. An outcome with probability 0 is never sampled, and
any other gets at least 2^-32 of a column (2^-24 at the maximum number of states).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def count_outcome_bits(outcome_count: int) -> int:
    """Return the width of each of an entry's two outcome fields."""
    return max(16, (outcome_count - 1).bit_length())


def build_tables(
    outcomes: np.ndarray, probabilities: np.ndarray, column_counts: np.ndarray, outcome_count: int
) -> np.ndarray:
    """Build an alias table for each row of `probabilities`.

    Args:
        outcomes: the outcome of each column, (rows, B), in [0, outcome_count).
        probabilities: the probability of each column, (rows, B).
        column_counts: the number of leading columns that each row uses, (rows,).
        outcome_count: the number of possible outcomes.

    Returns:
        The packed entries, (rows, B) uint64.
    """
    outcome_bits = count_outcome_bits(outcome_count)
    capacity = 2 ** (64 - 2 * outcome_bits)  # the mass of one full column
    mass = _quantize_probabilities(probabilities, column_counts, capacity).ravel()

    # Compare the cumulative deficit of the underfull columns with the cumulative surplus of the
    # overfull ones. They are equal at the end of each row, so all rows are matched at once.
    underfull = np.flatnonzero(mass < capacity)
    overfull = np.flatnonzero(mass > capacity)
    deficit = capacity - mass[underfull]
    cumulative_deficit = np.cumsum(deficit)
    cumulative_surplus = np.cumsum(mass[overfull] - capacity)

    # The alias of an underfull column is the first overfull column that has any surplus left.
    alias_column = np.arange(mass.size)
    donors = np.searchsorted(cumulative_surplus, cumulative_deficit - deficit, side="right")
    alias_column[underfull] = overfull[donors]

    # An overfull column that donates more than its surplus is refilled from the next one.
    last_recipients = np.searchsorted(cumulative_deficit, cumulative_surplus)
    shortfall = cumulative_deficit[last_recipients] - cumulative_surplus
    alias_column[overfull] = np.where(shortfall > 0, np.roll(overfull, -1), overfull)
    mass[overfull] = capacity - shortfall

    primary = outcomes.ravel().astype(np.uint64)
    alias = primary[alias_column]
    primary = np.where(mass > 0, primary, alias)
    threshold = np.minimum(mass, capacity - 1).astype(np.uint64)
    entries = (threshold << 2 * outcome_bits) | (primary << outcome_bits) | alias
    return entries.reshape(probabilities.shape)


def select_outcome(entry: Array, bits: Array, outcome_count: int) -> Array:
    """Select the primary outcome or the alias of a sampled column.

    Args:
        entry: the column's packed entry, uint64.
        bits: random bits, uint64. The high 32 are not used, so they may select the column.
        outcome_count: as passed to `build_tables`.

    Returns:
        The outcome, int32.
    """
    outcome_bits = count_outcome_bits(outcome_count)
    outcome_mask = 2**outcome_bits - 1
    # Ones in both outcome fields make the comparison depend on the threshold alone.
    both_outcomes_mask = 2 ** (2 * outcome_bits) - 1
    is_primary = ((bits << 2 * outcome_bits) | both_outcomes_mask) < entry
    return (jnp.where(is_primary, entry >> outcome_bits, entry) & outcome_mask).astype(jnp.int32)


def _quantize_probabilities(
    probabilities: np.ndarray, column_counts: np.ndarray, capacity: int
) -> np.ndarray:
    """Return integer masses, (rows, B), whose mean in each row is exactly `capacity`."""
    row_length = probabilities.shape[1]
    mass = (probabilities * (column_counts[:, None] * float(capacity))).astype(np.int64)
    mass = np.maximum(mass, probabilities > 0, order="C")  # a possible outcome stays possible

    # The most probable outcome of each row absorbs the rounding error.
    rounding_error = column_counts.astype(np.int64) * capacity - np.einsum("ij->i", mass)
    row_starts = np.arange(0, mass.size, row_length)
    mass.ravel()[row_starts + probabilities.argmax(axis=1)] += rounding_error

    # Unused columns are exactly full, so they neither donate nor receive mass.
    if column_counts.min() < row_length:
        mass[np.arange(row_length) >= column_counts[:, None]] = capacity
    return mass
