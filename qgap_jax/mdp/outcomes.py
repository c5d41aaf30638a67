"""Rewards that depend on the transition: the (next state, reward) pairs of each (h, s, a)."""

import math
from typing import NamedTuple

import numpy as np

from qgap_jax.mdp.sparse import check_padding
from qgap_jax.mdp.validation import ROW_SUM_TOLERANCE

# Successors, probabilities and rewards, of one shape (..., C).
type OutcomeRows = tuple[np.ndarray, np.ndarray, np.ndarray]


class Outcomes(NamedTuple):
    """The joint distribution of the next state and the reward.

    A row lists its possible (next state, reward) pairs first, sorted and unique. A next state
    may occur with several rewards. Padding has probability 0, state 0 and the row's first reward.
    A missing action is a copy of its state's first available action. An instance whose rewards do
    not depend on the transition has the MDP's successors, probabilities and mean rewards.
    """

    successors: np.ndarray  # (I, L, S, A, C), int32
    probabilities: np.ndarray  # (I, L, S, A, C), float64
    rewards: np.ndarray  # (I, L, S, A, C), float64, unnormalised
    outcome_counts: np.ndarray  # (I,): the maximum number of outcomes within each instance

    @property
    def rows(self) -> OutcomeRows:
        """The successors, probabilities and rewards."""
        return self.successors, self.probabilities, self.rewards


def find_varying_instances(probabilities: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Find the instances in which some (h, s, a) has more than one possible reward.

    Args:
        probabilities: (I, L, S, A, C), with the possible outcomes of each row first.
        rewards: the reward of each entry, with the same shape.

    Returns:
        A boolean mask, (I,).
    """
    differs = rewards != rewards[..., :1]
    differs &= probabilities > 0
    return np.asarray(differs.any(axis=(1, 2, 3, 4)))


def select_possible(rows: OutcomeRows) -> list[np.ndarray]:
    """Select the possible outcomes, as input to a hash that does not depend on the padding.

    Args:
        rows: the successors, probabilities and rewards.

    Returns:
        The number of outcomes in each row, and then the three arrays without padding.
    """
    successors, probabilities, rewards = rows
    is_possible = probabilities > 0
    return [
        is_possible.sum(axis=-1, dtype=np.int32),
        successors[is_possible].astype(np.int32),
        probabilities[is_possible],
        rewards[is_possible],
    ]


def pack_entries(
    row_indices: np.ndarray, entries: OutcomeRows, shape: tuple[int, ...]
) -> OutcomeRows:
    """Sort a list of outcomes into padded rows, and add the probabilities of duplicates.

    Args:
        row_indices: the flat index in `shape` of each entry's row, (N,).
        entries: the successor, the positive probability and the reward of each entry, each (N,).
        shape: the shape of the result, without its last axis.

    Returns:
        Successors, probabilities and rewards, each (*shape, C), padded with zeros.
    """
    successors, probabilities, rewards = entries
    key_stride = int(successors.max()) + 1
    keys = row_indices.astype(np.int64) * key_stride + successors.astype(np.int64)
    order = np.lexsort((rewards, keys))
    is_distinct = np.ones(len(order), bool)
    is_distinct[1:] = (np.diff(keys[order]) != 0) | (np.diff(rewards[order]) != 0)
    segment_starts = np.flatnonzero(is_distinct)
    merged_probabilities = np.add.reduceat(probabilities[order], segment_starts)
    distinct = order[segment_starts]

    rows = row_indices[distinct]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    column_count = int(columns.max()) + 1
    check_padding(math.prod(shape), column_count, len(rows), "(next state, reward) outcomes")

    def scatter_values(values: np.ndarray, dtype: type) -> np.ndarray:
        table: np.ndarray = np.zeros((*shape, column_count), dtype)
        table.reshape(-1, column_count)[rows, columns] = values
        return table

    return (
        scatter_values(successors[distinct], np.int32),
        scatter_values(merged_probabilities, np.float64),
        scatter_values(rewards[distinct], np.float64),
    )


def sort_rows(rows: OutcomeRows) -> OutcomeRows:
    """Sort each row by successor and reward, with the padding last, and merge duplicates.

    Args:
        rows: successors, probabilities and rewards in any order, each (..., B).

    Returns:
        The same distributions, each (..., C).
    """
    successors, probabilities, rewards = rows
    is_possible = probabilities > 0
    is_ordered = successors[..., 1:] == successors[..., :-1]
    is_ordered &= rewards[..., 1:] > rewards[..., :-1]
    is_ordered |= successors[..., 1:] > successors[..., :-1]
    is_ordered &= is_possible[..., :-1]
    if is_ordered.all(where=is_possible[..., 1:]):
        return rows
    row_indices = np.flatnonzero(is_possible) // is_possible.shape[-1]
    entries = (successors[is_possible], probabilities[is_possible], rewards[is_possible])
    return pack_entries(row_indices, entries, is_possible.shape[:-1])


def build_outcomes(rows: OutcomeRows, mean_rows: OutcomeRows) -> Outcomes | None:
    """Convert sorted rows to the canonical form of `Outcomes`.

    Args:
        rows: sorted successors, probabilities and rewards, each (I or 1, L, S, A, C), with any
            padding.
        mean_rows: the MDP's successors and probabilities (I, L, S, A, B), and its mean rewards
            (I, L, S, A, 1).

    Returns:
        The read-only outcomes, or None if every row has only one possible reward.
    """
    shape = (*mean_rows[0].shape[:-1], rows[0].shape[-1])
    successors, probabilities, rewards = (np.broadcast_to(array, shape) for array in rows)
    is_varying = find_varying_instances(probabilities, rewards)
    if not is_varying.any():
        return None
    if not is_varying.all():
        rows = (successors, probabilities, rewards)
        successors, probabilities, rewards = _replace_instances(rows, mean_rows, ~is_varying)
    outcome_counts = np.count_nonzero(probabilities, axis=-1).max(axis=(1, 2, 3))
    successors, probabilities, rewards = (
        array[..., : outcome_counts.max()] for array in (successors, probabilities, rewards)
    )
    is_padding = probabilities == 0
    if is_padding.any():
        successors = np.where(is_padding, 0, successors)
        rewards = np.where(is_padding, rewards[..., :1], rewards)
    arrays = (successors.astype(np.int32, copy=False), probabilities, rewards, outcome_counts)
    return Outcomes(*(np.broadcast_to(array, array.shape) for array in arrays))  # read-only views


def _replace_instances(rows: OutcomeRows, mean_rows: OutcomeRows, mask: np.ndarray) -> OutcomeRows:
    """Use `mean_rows` for the masked instances, so that their runs equal those of each alone."""
    mean_successors, mean_probabilities, mean_rewards = mean_rows
    successor_count = mean_successors.shape[-1]
    extra_column_count = max(0, successor_count - rows[0].shape[-1])
    padding = [(0, 0)] * 4 + [(0, extra_column_count)]
    successors, probabilities, rewards = (np.pad(array, padding) for array in rows)
    probabilities[mask] = 0
    successors[mask, ..., :successor_count] = mean_successors[mask]
    probabilities[mask, ..., :successor_count] = mean_probabilities[mask]
    rewards[mask] = mean_rewards[mask]
    return successors, probabilities, rewards


def average_rewards(probabilities: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Average rewards by successor, before the probabilities are validated and rescaled.

    Args:
        probabilities: (..., B). Rewards are ignored where these are not positive.
        rewards: the reward of each entry, with the same shape.

    Returns:
        The mean of each row, (...).
    """
    is_possible = np.isfinite(probabilities) & (probabilities > 0)
    weighted = np.multiply(rewards, probabilities, out=np.zeros(rewards.shape), where=is_possible)
    totals = probabilities.sum(axis=-1, where=is_possible)
    is_rescaled = (totals > 0) & (np.abs(totals - 1) > ROW_SUM_TOLERANCE)
    with np.errstate(invalid="ignore"):  # inf - inf is NaN, which the MDP rejects with its index
        return weighted.sum(axis=-1) / np.where(is_rescaled, totals, 1)
