"""Arrays in coordinate (COO) format, from transition lists and SciPy's sparse matrices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.validation import to_float_array
from qgap_jax.utils import validation

# Every row is padded to the length of the longest. Above `_MAX_UNRESTRICTED_ENTRIES`, padding may
# enlarge a table by at most `_MAX_PADDING_FACTOR`.
_MAX_UNRESTRICTED_ENTRIES = 10**7
_MAX_PADDING_FACTOR = 32
_PEAK_BYTES_PER_ENTRY = 60  # while the MDP is constructed


class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array. SciPy itself is not imported."""

    def tocoo(self) -> Any:
        """Return the matrix in COO format."""


type ArrayOrMatrices = ArrayLike | SparseMatrix | Sequence[ArrayOrMatrices]


class COOArray(NamedTuple):
    """The N stored entries of an array with the axes (instance, h, s, a, next state).

    An axis that the input lacks has length 1. Entries with the same index are summed.
    """

    shape: tuple[int, ...]
    indices: tuple[np.ndarray, ...]  # (N,) for each axis
    values: np.ndarray  # (N,)

    def to_padded_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the successors and the probabilities, each (I, L, S, A, B)."""
        row_indices = np.ravel_multi_index(self.indices[:-1], self.shape[:-1])
        return build_padded_rows(row_indices, self.indices[-1], self.values, self.shape[:-1])

    def gather_values(self, successors: np.ndarray) -> np.ndarray:
        """Look up the values of each row at some next states.

        Args:
            successors: the next states, broadcastable to (I, L, S, A, B).

        Returns:
            The values, (I, L, S, A, B), with 0 where no entry is stored.
        """
        flat_indices = np.ravel_multi_index(self.indices, self.shape)
        keys, key_indices = np.unique(flat_indices, return_inverse=True)
        row_indices = np.indices((*self.shape[:-1], 1), sparse=True)[:-1]
        queries = np.ravel_multi_index((*row_indices, successors % self.shape[-1]), self.shape)
        positions = np.searchsorted(keys, queries)
        # A sentinel is appended for the queries that are greater than every key.
        is_stored = np.append(keys, -1)[positions] == queries
        values = np.append(np.bincount(key_indices, self.values), 0)
        return np.where(is_stored, values[positions], 0)


def gather_rewards(
    rewards: np.ndarray | COOArray, successors: np.ndarray, dense: bool
) -> np.ndarray:
    """Look up the reward of each successor.

    Args:
        rewards: by next state, (I, L, S, A, S), where the first four axes may have length 1.
        successors: (I, L, S, A, B).
        dense: whether every row of `successors` lists all states in order.

    Returns:
        The rewards, (I, L, S, A, B).
    """
    if isinstance(rewards, COOArray):
        return rewards.gather_values(successors)
    if dense:
        return np.broadcast_to(rewards, successors.shape)
    return np.take_along_axis(rewards, successors, axis=-1)


def contains_sparse_matrix(values: Any) -> bool:
    """Return whether `values` is a SciPy sparse matrix, or a nested sequence that contains one."""
    if hasattr(values, "tocoo"):
        return True
    is_object_array = getattr(values, "dtype", None) == np.dtype(object)
    if not (isinstance(values, list | tuple) or is_object_array):
        return False
    return np.iterable(values) and any(map(contains_sparse_matrix, values))


def collect_entries(name: str, values: Any) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    """Collect the stored entries of nested sparse matrices.

    Args:
        name: the parameter's name in error messages.
        values: a sparse matrix, a dense array, or a nested sequence of them.

    Returns:
        The shape of the equivalent dense array, the indices (ndim, N) and the values (N,).

    Raises:
        ValueError: if the matrices differ in shape, or do not contain real numbers.
    """
    if hasattr(values, "tocoo"):
        matrix = values.tocoo()
        data = to_float_array(name, matrix.data) if matrix.nnz else np.zeros(0)
        return matrix.shape, np.array(matrix.coords, np.int64), data
    if not contains_sparse_matrix(values):
        dense = to_float_array(name, values)
        return dense.shape, np.argwhere(dense).T, dense[dense != 0]

    item_shapes, item_indices, item_values = zip(
        *(collect_entries(name, item) for item in values), strict=True
    )
    if len(set(item_shapes)) > 1:
        raise ValueError(f"the matrices of {name} differ in shape: {sorted(set(item_shapes))}")
    item_count = len(item_shapes)
    outer_indices = np.repeat(np.arange(item_count), [len(item) for item in item_values])
    indices = np.vstack([outer_indices, np.hstack(item_indices)])
    return (item_count, *item_shapes[0]), indices, np.concatenate(item_values)


def build_padded_rows(
    row_indices: np.ndarray, next_states: np.ndarray, p: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Sort a list of transitions into padded rows, and add the probabilities of duplicates.

    Args:
        row_indices: the flat index in `shape` of each transition's row, (N,).
        next_states: the next state of each transition, (N,).
        p: the probabilities, (N,). Transitions with probability 0 are omitted.
        shape: the shape of the result, without its last axis.

    Returns:
        The successors and the probabilities, each (*shape, B), padded with zeros.
    """
    row_count = math.prod(shape)
    check_padding(row_count, 1, len(p))
    is_nonzero = p != 0
    key_stride = int(next_states.max(initial=0)) + 1
    keys, key_indices = np.unique(
        row_indices[is_nonzero].astype(np.int64) * key_stride + next_states[is_nonzero],
        return_inverse=True,
    )
    rows, unique_next_states = np.divmod(keys, key_stride)
    columns = np.arange(len(keys)) - np.searchsorted(rows, rows)
    column_count = int(columns.max(initial=0)) + 1
    check_padding(row_count, column_count, len(keys))

    successors = np.zeros((*shape, column_count), np.int32)
    successors.reshape(-1, column_count)[rows, columns] = unique_next_states
    # `normalization` also adds duplicates from last to first, so both give the same rounding.
    summed_probabilities = np.bincount(key_indices[::-1], p[is_nonzero][::-1])
    probabilities = np.zeros((*shape, column_count))
    probabilities.reshape(-1, column_count)[rows, columns] = summed_probabilities
    return successors, probabilities


def check_padding(
    row_count: int, column_count: int, entry_count: int, entry_name: str = "successors"
) -> None:
    """Check that a padded table is not disproportionately larger than its contents.

    Args:
        row_count: the number of rows.
        column_count: the length of the longest row.
        entry_count: the number of entries without padding.
        entry_name: what a row lists, for the error message.

    Raises:
        ValueError: if the padding exceeds the limits.
        MemoryError: if the table does not fit in memory.
    """
    padded_count = row_count * column_count
    if padded_count > max(_MAX_UNRESTRICTED_ENTRIES, _MAX_PADDING_FACTOR * entry_count):
        raise ValueError(
            f"{entry_count:,} transitions would need {padded_count:,} entries, because each of "
            f"{row_count:,} state-action pairs is padded to the maximum number of {entry_name} "
            f"({column_count:,}). The limit is {_MAX_UNRESTRICTED_ENTRIES:,} entries, or "
            f"{_MAX_PADDING_FACTOR} per transition. Split a transition with many {entry_name} "
            "over two steps, or use the same action names in all states"
        )
    validation.check_memory(_PEAK_BYTES_PER_ENTRY * padded_count, "this MDP", "use a smaller MDP")
