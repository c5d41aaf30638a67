"""The arguments of the CPU kernel."""

import enum

from qgap_jax.compiler import ir
from qgap_jax.compiler.ir import Op
from qgap_jax.compiler.lane_lowering import LoweredLane
from qgap_jax.compiler.llvm.addressing import (
    DUMMY_LANE_OFFSET,
    RECORDS,
    Layout,
    get_address_variable,
)
from qgap_jax.compiler.llvm.planning_layout import PlanningLayout
from qgap_jax.compiler.variables import LANE_CONSTANT_KINDS, Variable


class ControlArgument(enum.Enum):
    """The kernel's arguments that do not correspond to a variable."""

    LANE_COUNT = enum.auto()
    BLOCK_SIZE = enum.auto()  # the number of lanes in a block
    NEEDS_INIT = enum.auto()  # whether the records are still 0, and must be initialized
    SYNC_COUNT = enum.auto()  # how many times the totals are recorded
    # The address of SYNC_COUNT + 1 int64 values: the start episode, and then the sync episodes.
    EPISODE_BOUNDS = enum.auto()
    TOTALS = enum.auto()  # the address of the float64 output, (SYNC_COUNT, totals, LANE_COUNT)
    SCRATCH = enum.auto()  # the address of `scratch_bytes` bytes that are initially 0


type KernelArgument = ControlArgument | Variable


def list_arguments(lowered: LoweredLane, layout: Layout) -> list[KernelArgument]:
    """Return the arguments of the kernel of `lowered`, in order."""
    functions = [*lowered.functions.values(), *(loop.function for loop in lowered.regression)]
    if isinstance(layout, PlanningLayout):
        functions += [sampler.function for sampler in layout.samplers]
    roots = [root for function in functions for root in function.roots]
    nodes = ir.topological_sort(roots)
    inputs = [node.variable for node in nodes if node.op is Op.INPUT]
    buffers = dict.fromkeys(node.buffer for node in nodes if node.op is Op.LOAD)
    return [
        *ControlArgument,
        RECORDS,
        DUMMY_LANE_OFFSET,
        *(variable for variable in inputs if variable.kind in LANE_CONSTANT_KINDS),
        *(get_address_variable(buffer) for buffer in buffers if not buffer.space.is_mutable),
        *lowered.accumulators.values(),
    ]
