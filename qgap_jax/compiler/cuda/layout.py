"""The memory layout of a lane's tables on a GPU.

A lane's *record* has a *shared part*, which a launch copies into shared memory, and a *global
part*, which stays in global memory. The tables are as small as possible: a count has 32 bits
if the run allows it, an action has the smallest sufficient integer type, and rows of booleans are
bit-packed.
"""

import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from qgap_jax.compiler.cuda.emitter import format_type
from qgap_jax.compiler.ir import FLOAT, WORD
from qgap_jax.compiler.passes.bit_packing import PackingPolicy, get_physical_buffer, is_packed
from qgap_jax.compiler.variables import Buffer, TableRole, Variable
from qgap_jax.lane.state_arrays import Arrays

# Which tables are in shared memory: all that the kernel uses often, some of those, or none.
Placement = Literal["shared", "split", "global"]

COUNT_ROLES = (
    TableRole.VISITS,
    TableRole.PAIR_COUNTS,
    TableRole.TRANSITION_COUNTS,
    TableRole.ROUND_COUNTS,
)
MAX_UINT32_COUNT = 2**32 - 1
PACKING_POLICY = PackingPolicy(
    word_dtype=np.dtype(np.uint32), integer_roles=(), narrows_short_rows=True, uses_masked_or=False
)

# The tables in global memory, for a step agent and for one that plans. Scratch tables have no role.
_GLOBAL_ROLES: dict[Placement, Collection[TableRole | None]] = {
    "shared": (TableRole.PROBE_SUMS,),
    "split": (TableRole.PROBE_SUMS, TableRole.VISITS),
    "global": (*TableRole, None),
}
_PLANNING_GLOBAL_ROLES: dict[Placement, Collection[TableRole | None]] = {
    "shared": (TableRole.PROBE_SUMS, TableRole.Q),
    "split": (
        TableRole.PROBE_SUMS,
        TableRole.Q,
        TableRole.ENTRIES,
        TableRole.REGRESSION,
        TableRole.VARIANCE,
        *COUNT_ROLES,
    ),
    "global": (*TableRole, None),
}
_BANK_WORDS = 16  # the 64-bit words that the banks of shared memory provide at once
_ACCUMULATORS_MEMBER = "accumulators"


class _Part(enum.StrEnum):
    """The members of a record."""

    SHARED = "shared_part"
    GLOBAL = "global_part"


class _Member(NamedTuple):
    """A member of a C struct."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...] = ()


class _TableLocation(NamedTuple):
    """The position of a table in a record."""

    part: _Part
    member_name: str
    axis_order: list[int]  # the logical axis of each physical axis


def get_table_macro(tables: Mapping[str, Buffer], name: str) -> str:
    """Return the macro that maps an index of the table `name`, among `tables`, to its element."""
    return f"TABLE_{list(tables).index(name)}"


def order_pair_axes(table: Buffer) -> list[int]:
    """Return the physical order of the axes of a table (L, S, A, ...) that a plan reads.

    The axes (a, s) are innermost, because adjacent threads back up adjacent pairs.
    """
    axes = list(range(len(table.shape)))
    return axes[:1] + axes[3:] + axes[2:3] + axes[1:2]


class CUDALayout:
    """Assigns the tables and accumulators of a lane to the members of a record.

    Args:
        shape: (H, S, A).
        tables: the lane's logical buffers, by name.
        scratch_tables: the buffers, by name, that only a plan uses. Empty for a step agent.
        accumulators: the variables of one step's accumulators, by name.
        evaluates_policy: whether a lane needs scratch memory for policy evaluation.
        placement: which tables are in shared memory.
        use_64bit_counts: whether a count may exceed `MAX_UINT32_COUNT`.
        threads_per_lane: the number of threads that run one lane, at most those of a warp.

    Attributes:
        record_dtype: the structured dtype of a record.
        shared_bytes: the shared memory that one lane needs.
    """

    def __init__(
        self,
        *,
        shape: tuple[int, int, int],
        tables: Mapping[str, Buffer],
        scratch_tables: Mapping[str, Buffer],
        accumulators: Mapping[str, Variable],
        evaluates_policy: bool,
        placement: Placement,
        use_64bit_counts: bool,
        threads_per_lane: int,
    ) -> None:
        horizon, state_count, action_count = shape
        self.placement = placement
        self.use_64bit_counts = use_64bit_counts
        self.threads_per_lane = threads_per_lane
        self._tables = tables
        self._all_tables = {**tables, **scratch_tables}
        self._is_planning = bool(scratch_tables)
        self._accumulators = accumulators
        self._scratch_part = _Part.GLOBAL if placement == "global" else _Part.SHARED

        count_dtype = FLOAT if use_64bit_counts else np.dtype(np.uint32)
        storage_dtypes: dict[TableRole | None, np.dtype] = {
            **dict.fromkeys(COUNT_ROLES, count_dtype),
            TableRole.POLICY: np.min_scalar_type(action_count - 1),
        }
        members: dict[_Part, list[_Member]] = {_Part.SHARED: [], _Part.GLOBAL: []}
        self._locations: dict[str, _TableLocation] = {}
        for name, table in self._all_tables.items():
            location = self._locate_table(table)
            buffer = get_physical_buffer(table, PACKING_POLICY)
            dtype = storage_dtypes.get(table.role, buffer.dtype)
            physical_shape = tuple(buffer.shape[axis] for axis in location.axis_order)
            members[location.part].append(_Member(location.member_name, dtype, physical_shape))
            self._locations[name] = location
        if evaluates_policy:  # for the current step and the next
            members[self._scratch_part].append(_Member("suboptimality", FLOAT, (2, state_count)))
        accumulator_struct = _make_struct(
            [_Member(variable.name, variable.dtype) for variable in accumulators.values()]
        )
        members[_Part.GLOBAL].append(_Member(_ACCUMULATORS_MEMBER, accumulator_struct, (horizon,)))

        shared_struct = self._make_shared_struct(members[_Part.SHARED])
        global_struct = _make_struct(members[_Part.GLOBAL])
        self.record_dtype = np.dtype(
            [(_Part.SHARED.value, shared_struct), (_Part.GLOBAL.value, global_struct)]
        )
        self.shared_bytes = 0 if placement == "global" else shared_struct.itemsize

    @functools.cached_property
    def declarations(self) -> str:
        """The C++ structs of a record, and a macro for each table that takes its logical index."""
        global_struct = self.record_dtype[_Part.GLOBAL]
        lines = [
            _declare_struct("Accumulators", global_struct[_ACCUMULATORS_MEMBER].base),
            _declare_struct("SharedPart", self.record_dtype[_Part.SHARED]),
            _declare_struct("GlobalPart", global_struct),
            f"struct Record {{ SharedPart {_Part.SHARED}; GlobalPart {_Part.GLOBAL}; }};",
            f"#define USES_SHARED_MEMORY {int(self.shared_bytes > 0)}",
            f"enum {{ THREADS_PER_LANE = {self.threads_per_lane} }};",
            f"#define SUBOPTIMALITY lane.{self._scratch_part}.suboptimality",
        ]
        for name, (part, member_name, axis_order) in self._locations.items():
            macro = get_table_macro(self._all_tables, name)
            parameters = ", ".join(f"i{axis}" for axis in sorted(axis_order))
            subscripts = "".join(f"[i{axis}]" for axis in axis_order)
            lines.append(f"#define {macro}({parameters}) lane.{part}.{member_name}{subscripts}")
        return "\n".join(lines)

    def pack_state(self, arrays: Arrays) -> np.ndarray:
        """Return the records, (n,), for the state `arrays`, each of which has shape (n, ...)."""
        lane_count = len(arrays[next(iter(self._tables))])
        records = np.zeros(lane_count, self.record_dtype)
        for name, table in self._tables.items():
            view = self._view_table(records, name)
            if is_packed(table, PACKING_POLICY):
                for action in range(table.shape[2]):
                    word_index, bit = divmod(action, PACKING_POLICY.word_bits)
                    view[..., word_index] |= arrays[name][..., action].astype(view.dtype) << bit
            else:
                view[...] = arrays[name]
        for name in self._accumulators:
            self._view_accumulator(records, name)[...] = arrays[name]
        return records

    def unpack_state(self, records: np.ndarray, names: Collection[str] | None = None) -> Arrays:
        """Convert records to named state arrays.

        Args:
            records: an array (n,) with the dtype `record_dtype`.
            names: the tables to return, or None for all. The accumulators are always returned.

        Returns:
            Arrays of shape (n, ...), some of which are views of `records`.
        """
        arrays = {}
        for name, table in self._tables.items():
            if names and name not in names:
                continue
            view = self._view_table(records, name)
            if is_packed(table, PACKING_POLICY):
                row_bytes = np.ascontiguousarray(view).view(np.uint8)
                view = np.unpackbits(row_bytes, axis=-1, count=table.shape[2], bitorder="little")
            arrays[name] = view.astype(table.dtype, copy=False)
        for name in self._accumulators:
            arrays[name] = self._view_accumulator(records, name).copy()
        return arrays

    def _make_shared_struct(self, members: Sequence[_Member]) -> np.dtype:
        """Return a struct whose size spreads the lanes of a warp over the shared memory's banks."""
        word_count = _make_struct(members).itemsize // WORD.itemsize
        if self._is_planning and members:  # a lane reads a consecutive word for each thread
            padding_words = (self.threads_per_lane - word_count) % _BANK_WORDS
        else:
            padding_words = 1 - word_count % 2
        if padding_words:
            members = [_Member("padding", WORD, (padding_words,)), *members]
        return _make_struct(members)

    def _locate_table(self, table: Buffer) -> _TableLocation:
        member_name = get_table_macro(self._all_tables, table.name).lower()
        axes = list(range(len(table.shape)))
        if self._is_planning:
            is_global = table.role in _PLANNING_GLOBAL_ROLES[self.placement]
            axis_order = axes if table.role is TableRole.REGRESSION else order_pair_axes(table)
            return _TableLocation(
                _Part.GLOBAL if is_global else _Part.SHARED, member_name, axis_order
            )
        if table.role in _GLOBAL_ROLES[self.placement]:
            # Each row is contiguous, so that it occupies few cache lines.
            return _TableLocation(_Part.GLOBAL, member_name, axes)
        # The axes (h, s) are innermost, so that the rows which the threads of a warp read at the
        # same time are spread over all the banks.
        return _TableLocation(_Part.SHARED, member_name, axes[2:] + axes[:2])

    def _view_table(self, records: np.ndarray, name: str) -> np.ndarray:
        """Return a view of a table in `records`, with its axes in logical order."""
        part, member_name, axis_order = self._locations[name]
        return records[part][member_name].transpose(0, *(1 + np.argsort(axis_order)))

    def _view_accumulator(self, records: np.ndarray, name: str) -> np.ndarray:
        return records[_Part.GLOBAL][_ACCUMULATORS_MEMBER][self._accumulators[name].name]


def _make_struct(members: Sequence[_Member]) -> np.dtype:
    """Return a struct with no gaps between its members, padded to whole 64-bit words."""
    members = sorted(members, key=lambda member: -member.dtype.itemsize)
    byte_count = sum(member.dtype.itemsize * math.prod(member.shape) for member in members)
    word_count = math.ceil(byte_count / WORD.itemsize)
    return np.dtype(
        {
            "names": [member.name for member in members],
            "formats": [(member.dtype, member.shape) for member in members],
            "itemsize": word_count * WORD.itemsize,
        }
    )


def _declare_struct(struct_name: str, struct: np.dtype) -> str:
    declarations = []
    for name in struct.names or ():
        member = struct[name]
        type_name = "Accumulators" if name == _ACCUMULATORS_MEMBER else format_type(member.base)
        dimensions = "".join(f"[{size}]" for size in member.shape)
        declarations.append(f"{type_name} {name}{dimensions};")
    return (
        f"struct alignas(8) {struct_name} {{ {' '.join(declarations)} }};\n"
        f"static_assert(sizeof({struct_name}) == {struct.itemsize});"
    )
