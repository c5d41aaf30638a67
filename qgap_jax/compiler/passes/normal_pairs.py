"""Moves the samples of `PairModel.normal` out of the backups, to compute two at a time.

The Box-Muller transform gives two samples for little more than the cost of one, but those belong
to different steps. So all are computed before each plan, and stored in memory that is not state.
"""

import math
from typing import NamedTuple

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import FLOAT, INDEX
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.passes.substitution import substitute_nodes
from qgap_jax.compiler.variables import (
    ACTION,
    FEATURE,
    STATE,
    STEP,
    Buffer,
    MemorySpace,
    TableRole,
)


class NormalSampler(NamedTuple):
    """A function that runs for each `FEATURE` from 0 to n - 1, with n = ceil(H S A / 2).

    Attributes:
        function: stores two samples in `halves`.
        halves: (2, n).
        table: the same memory as the backups read it, (H, S, A) in the order (h, a, s).
    """

    function: IndexedFunction
    halves: Buffer
    table: Buffer


def extract_normals(lowered: LoweredLane) -> tuple[LoweredLane, NormalSampler | None]:
    """Return the lane with backups that load their normal samples, if they use any."""
    if Stage.NORMAL not in lowered.functions:
        return lowered, None
    (normal,) = lowered.functions[Stage.NORMAL].roots
    if normal not in lowered.functions[Stage.BACKUP].list_nodes():
        return lowered, None

    shape = (2, math.ceil(math.prod(lowered.shape) / 2))
    halves = Buffer("normals/halves", MemorySpace.LANE, shape, FLOAT, TableRole.REGRESSION)
    table = Buffer("normals/table", MemorySpace.LANE, lowered.shape, FLOAT, TableRole.ENTRIES)
    stores = [
        Store(halves, (ir.make_constant(half, INDEX), ir.make_input(FEATURE)), sample, ir.TRUE)
        for half, sample in enumerate(lowered.functions[Stage.NORMAL_PAIR].roots)
    ]
    load = ir.make_load(table, [ir.make_input(variable) for variable in (STEP, STATE, ACTION)])
    backups = {
        stage: substitute_nodes(lowered.functions[stage], {normal: load})
        for stage in (Stage.LAST_BACKUP, Stage.BACKUP)
    }
    sampler = NormalSampler(IRFunction({}, stores), halves, table)
    return lowered._replace(functions=lowered.functions | backups), sampler
