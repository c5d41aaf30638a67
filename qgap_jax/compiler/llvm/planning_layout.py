"""The memory layout of a planning lane's tables on a CPU.

Planning computes a vector of states and actions at a time, so each table has its own part of the
lane's record, with one word for each element. Within a step, (s, a) has the *pair index* a S + s.
A table with further axes, such as the transition counts, is split into *tiles* of one vector of
pairs, so that a backup reads it sequentially:

    step | tile | further axes | pair within the tile

The environment's features are tiled in the same way. A linear agent's regression tables are
row-major instead, and their last axis is padded to whole vectors.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from qgap_jax.compiler.ir import FLOAT, WORD, Node, Op, apply_op
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.llvm.layout import WORD_BYTES, TableLocation
from qgap_jax.compiler.passes.normal_pairs import NormalSampler
from qgap_jax.compiler.passes.shared_samples import SampleFunction
from qgap_jax.compiler.variables import Buffer, TableRole
from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.utils.alignment import CACHE_LINE_BYTES, allocate_aligned

# A tile of two vectors loads each constant and next value half as often, but needs more padding.
_MIN_PAIRS_FOR_WIDE_TILES = 64
_MAX_NODES_FOR_WIDE_TILES = 1500  # a longer backup gains nothing, and would spill more


class PlanningLayout:
    """Assigns a location to each table of the lane `lowered`, with the interface of `CPULayout`.

    Attributes:
        shape: (H, S, A).
        samplers: the functions of `extract_shared_samples`, whose tables are also in the record.
        normals: the result of `extract_normals`, likewise.
        tables: the logical buffers, by name.
        tile_size: the number of pairs in a tile, a power of two.
        locations: the location of each table, by name.
        lane_bytes: the size of a record.
    """

    packing_policy = None

    def __init__(
        self,
        lowered: LoweredLane,
        samplers: Sequence[SampleFunction],
        normals: NormalSampler | None,
        vector_width: int,
    ) -> None:
        self.shape = lowered.shape
        self.tables = lowered.tables
        self.samplers = samplers
        self.normals = normals
        is_large = math.prod(self.shape[1:]) >= _MIN_PAIRS_FOR_WIDE_TILES
        is_short = len(lowered.functions[Stage.BACKUP].list_nodes()) <= _MAX_NODES_FOR_WIDE_TILES
        tile_size = 2 * vector_width if is_large and is_short else vector_width
        self.tile_size = tile_size
        self._vector_width = vector_width
        self.locations = {}
        word_count = 0
        for table in [*self.tables.values(), *(sampler.table for sampler in samplers)]:
            self.locations[table.name] = TableLocation(word_count, self.get_strides(table))
            word_count += math.prod(self._get_physical_shape(table))
        if normals is not None:  # two views of one array, without padding
            _, state_count, action_count = self.shape
            half_size = normals.halves.shape[1]
            table_strides = (state_count * action_count, 1, state_count)
            self.locations[normals.halves.name] = TableLocation(word_count, (half_size, 1))
            self.locations[normals.table.name] = TableLocation(word_count, table_strides)
            word_count += 2 * half_size
        # A vector of states may extend past the last pair of the last table.
        line_count = math.ceil(WORD_BYTES * (word_count + tile_size) / CACHE_LINE_BYTES)
        self.lane_bytes = CACHE_LINE_BYTES * line_count

    def get_strides(self, table: Buffer) -> tuple[int, ...]:
        """Return the stride in words of each axis of `get_physical_index`."""
        shape = self._get_physical_shape(table)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if _is_tiled(table) or table.role is TableRole.REGRESSION:
            return strides
        return (strides[0], 1, self.shape[1])[: len(table.shape)]

    def get_physical_index(self, table: Buffer, index: Sequence[Node]) -> Sequence[Node]:
        """Return the index to which the strides of `table` apply, for its logical `index`."""
        if not _is_tiled(table):
            return index
        layer, s, a, inner_index = index
        pair = apply_op(Op.ADD, apply_op(Op.MUL, a, self.shape[1]), s)
        tile = apply_op(Op.SHR, pair, self.tile_size.bit_length() - 1)
        return layer, tile, inner_index, apply_op(Op.AND, pair, self.tile_size - 1)

    def pack_tables(self, arrays: Arrays, records: np.ndarray) -> None:
        """See `CPULayout.pack_tables`."""
        for name, table in self.tables.items():
            view = self._view_table(records, table)
            if table.role is TableRole.REGRESSION:
                view[..., : table.shape[-1]] = arrays[name]
            else:
                _write_tiles(view, arrays[name])

    def tile_features(self, table: Buffer, features: np.ndarray) -> np.ndarray:
        """Return the physical form of `table`, whose data `features` is (instances, S, A, d)."""
        tiles = allocate_aligned((len(features), *self._get_physical_shape(table)[1:]), FLOAT)
        _write_tiles(tiles[None], features[None])
        return tiles

    def unpack_tables(self, records: np.ndarray, names: Collection[str] | None = None) -> Arrays:
        """See `CPULayout.unpack_tables`."""
        arrays = {}
        for name, table in self.tables.items():
            if names and name not in names:
                continue
            view = self._view_table(records, table)
            if table.role is TableRole.REGRESSION:
                values = view[..., : table.shape[-1]].copy()
            else:
                s, a = np.indices((self.shape[1], math.prod(table.shape[2:3])))
                tile, offset = divmod(a * self.shape[1] + s, self.tile_size)
                values = view.swapaxes(3, 4)[:, :, tile, offset]
            arrays[name] = values.astype(table.dtype, order="C", copy=False).reshape(
                len(records), *table.shape
            )
        return arrays

    def _get_physical_shape(self, table: Buffer) -> tuple[int, ...]:
        """Return a padded shape, or the numbers of steps, tiles, further elements and pairs."""
        if table.role is TableRole.REGRESSION:
            vector_count = math.ceil(table.shape[-1] / self._vector_width)
            return *table.shape[:-1], vector_count * self._vector_width
        tile_count = math.ceil(math.prod(table.shape[1:3]) / self.tile_size)
        return table.shape[0], tile_count, math.prod(table.shape[3:]), self.tile_size

    def _view_table(self, records: np.ndarray, table: Buffer) -> np.ndarray:
        """Return a view of `table` in `records`, with a lane axis before its physical shape."""
        shape = self._get_physical_shape(table)
        start = self.locations[table.name].start
        words = records[:, start : start + math.prod(shape)]
        return words.view(FLOAT if table.dtype.kind == "f" else WORD).reshape(
            -1, *shape, copy=False
        )


def _is_tiled(table: Buffer) -> bool:
    return len(table.shape) > 3


def _write_tiles(tiles: np.ndarray, values: np.ndarray) -> None:
    """Copy `values`, (lanes, steps, S, ...), to `tiles`, (lanes, steps, tiles, further, pairs)."""
    lane_count, layer_count, state_count = values.shape[:3]
    action_count = math.prod(values.shape[3:4])
    rows = values.reshape(lane_count, layer_count, state_count, action_count, -1)
    pairs = rows.swapaxes(2, 3).reshape(lane_count, layer_count, state_count * action_count, -1)
    tile_size = tiles.shape[-1]
    for offset in range(tile_size):
        column = pairs[:, :, offset::tile_size]
        tiles[:, :, : column.shape[2], :, offset] = column
