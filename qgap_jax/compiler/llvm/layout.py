"""The memory layout of a step agent's tables on a CPU.

Each lane has one *record* of 64-bit words. All the data of one state (h, s) is contiguous, so that
a visit touches few cache lines, and adjacent words can be loaded together:

    per-state tables | fields that are read for every action | other per-action fields

The fields of each group are interleaved by action. Rows of booleans and of tie keys are bit-packed.
If every episode evaluates the whole policy, the policy is stored separately, after all the states.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from qgap_jax.compiler.ir import BOOL, FLOAT, WORD, Node, Op
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.passes.bit_packing import PackingPolicy, get_physical_buffer
from qgap_jax.compiler.variables import Buffer, MemorySpace, TableRole
from qgap_jax.lane.state_arrays import Arrays

WORD_BYTES = WORD.itemsize
PACKING_POLICY = PackingPolicy(
    word_dtype=WORD,
    integer_roles=(TableRole.TIE_KEYS,),
    narrows_short_rows=False,
    uses_masked_or=True,
)

# The tables that are not interleaved by action, in the order in which they are stored.
_PER_STATE_ROLES = (
    TableRole.VALUE,
    TableRole.POLICY,
    TableRole.MEMORY,
    TableRole.DECIDED,
    TableRole.CANDIDATES,
    TableRole.TIE_KEYS,
    TableRole.ROUND_COUNTS,
)
# With exactly two per-action fields and up to this many actions, both fields form one group. One
# access to both saves more than it costs to skip one of them while scanning a row.
_MAX_ACTIONS_FOR_SINGLE_GROUP = 16


class TableLocation(NamedTuple):
    """The position of a table in a record, in words."""

    start: int
    strides: tuple[int, ...]  # for each axis of its physical buffer


class CPULayout:
    """Assigns a location to each table of the lane `lowered`.

    Attributes:
        shape: (H, S, A).
        tables: the logical buffers, by name.
        locations: the location of each, by name.
        lane_bytes: the size of a record.
    """

    packing_policy = PACKING_POLICY

    def __init__(self, lowered: LoweredLane) -> None:
        self.shape = lowered.shape
        self.tables = lowered.tables
        horizon, state_count, _ = self.shape
        has_separate_policy = Stage.SUBOPTIMALITY in lowered.functions

        state_locations, state_words = _lay_out_state(lowered, has_separate_policy)
        self.locations = {
            name: TableLocation(start, (state_count * state_words, state_words, *strides))
            for name, (start, strides) in state_locations.items()
        }
        word_count = horizon * state_count * state_words
        if has_separate_policy:
            self.locations[self._get_policy_name()] = TableLocation(word_count, (state_count, 1))
            word_count += horizon * state_count
        self.lane_bytes = WORD_BYTES * word_count

    @property
    def policy_displacement(self) -> int:
        """The byte offset of the policy's first word in a record."""
        return WORD_BYTES * self.locations[self._get_policy_name()].start

    def get_physical_index(self, table: Buffer, index: Sequence[Node]) -> Sequence[Node]:
        """Return the index to which the strides of `table` apply: `index` itself."""
        return index

    def pack_tables(self, arrays: Arrays, records: np.ndarray) -> None:
        """Write logical tables into records.

        Args:
            arrays: an array of shape (n, H, S, ...) for each table.
            records: uint64 words of shape (n, lane_bytes / 8), which must all be 0.
        """
        for name, table in self.tables.items():
            view = self._view_table(records, table)
            values = arrays[name]
            if table.dtype == BOOL:
                rows = values.reshape(*view.shape[:3], -1)
                values = np.packbits(rows, axis=-1, bitorder="little")
            view[...] = values

    def unpack_tables(self, records: np.ndarray, names: Collection[str] | None = None) -> Arrays:
        """Copy logical tables out of records.

        Args:
            records: uint64 words of shape (n, lane_bytes / 8).
            names: the tables to copy, or None for all.

        Returns:
            An array of shape (n, H, S, ...) for each of those tables.
        """
        arrays = {}
        for name, table in self.tables.items():
            if names and name not in names:
                continue
            view = self._view_table(records, table)
            if table.dtype == BOOL:
                row_size = math.prod(table.shape[2:])
                view = np.unpackbits(view, axis=-1, count=row_size, bitorder="little")
            arrays[name] = view.astype(table.dtype, order="C").reshape(len(records), *table.shape)
        return arrays

    def _get_policy_name(self) -> str:
        return next(name for name, table in self.tables.items() if table.role is TableRole.POLICY)

    def _view_table(self, records: np.ndarray, table: Buffer) -> np.ndarray:
        """Return a view of the elements of `table`, or for booleans, of the bytes of its rows."""
        location = self.locations[table.name]
        shape = table.shape
        strides = [WORD_BYTES * stride for stride in location.strides]
        dtype: np.dtype = FLOAT if table.dtype.kind == "f" else WORD
        if table.dtype == BOOL:
            shape = (*shape[:2], math.ceil(math.prod(shape[2:]) / 8))
            dtype = np.dtype(np.uint8)
            strides = [*strides[:2], 1]
        elif table.role is TableRole.TIE_KEYS:
            dtype = table.dtype
            strides = [*strides[:2], dtype.itemsize]
        return np.ndarray(
            shape=(len(records), *shape),
            dtype=dtype,
            buffer=records,
            offset=WORD_BYTES * location.start,
            strides=(self.lane_bytes, *strides),
        )


def is_row_load(node: Node) -> bool:
    """Return whether `node` loads a per-action field at a constant action, as a row scan does."""
    if node.op is not Op.LOAD or node.buffer.space is not MemorySpace.LANE:
        return False
    return node.buffer.role not in _PER_STATE_ROLES and node.operands[2].is_constant


def _lay_out_state(
    lowered: LoweredLane, has_separate_policy: bool
) -> tuple[dict[str, TableLocation], int]:
    """Return the location of each table within the data of one state, and that data's size."""
    locations = {}
    word_count = 0
    for role in _PER_STATE_ROLES:
        if role is TableRole.POLICY and has_separate_policy:
            continue
        for table in lowered.tables.values():
            if table.role is role:
                inner_shape = get_physical_buffer(table, PACKING_POLICY).shape[2:]
                locations[table.name] = TableLocation(word_count, (1,) * len(inner_shape))
                word_count += math.prod(inner_shape)

    action_count = lowered.shape[2]
    for group in _group_per_action_tables(lowered):
        action_stride = _count_fields(group)
        start = word_count
        for table in group:
            inner_strides = (1,) * len(table.shape[3:])
            locations[table.name] = TableLocation(start, (action_stride, *inner_strides))
            start += _count_fields([table])
        word_count += action_stride * action_count
    return locations, word_count


def _group_per_action_tables(lowered: LoweredLane) -> list[list[Buffer]]:
    """Split the per-action tables into those whose whole row an update reads, and the others."""
    tables = [table for table in lowered.tables.values() if table.role not in _PER_STATE_ROLES]
    if _count_fields(tables) == 2 and lowered.shape[2] <= _MAX_ACTIONS_FOR_SINGLE_GROUP:
        return [tables]
    stage = Stage.UPDATE if lowered.federation is None else Stage.AGGREGATE
    update_nodes = lowered.functions[stage].list_nodes()
    scanned_tables = {node.buffer for node in update_nodes if is_row_load(node)}
    return [
        [table for table in tables if table in scanned_tables],
        [table for table in tables if table not in scanned_tables],
    ]


def _count_fields(tables: Sequence[Buffer]) -> int:
    """Return the number of words that `tables` have for each (h, s, a)."""
    return sum(math.prod(table.shape[3:]) for table in tables)
