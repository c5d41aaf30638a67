"""Moves the random samples that all steps of a pooled plan share out of its backups.

Pooled steps receive the same keys, so an agent such as PSRL would sample the same model H times.
Instead, the samples are computed once before each plan, and stored in tables that are not state.
"""

from collections.abc import Iterable
from typing import NamedTuple

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import FLOAT, INDEX, Node, Op, apply_op
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.passes.substitution import substitute_nodes
from qgap_jax.compiler.variables import (
    ACTION,
    ITERATION,
    PAIR,
    STATE,
    STEP,
    Buffer,
    MemorySpace,
    TableRole,
)

_BACKUP_STAGES = (Stage.LAST_BACKUP, Stage.BACKUP)


class SampleFunction(NamedTuple):
    """A function that runs for each pair, and for each `ITERATION`, before a plan.

    Attributes:
        function: stores the samples.
        table: where it stores them, (1, S, A, samples of all iterations).
        iteration_count: that of the loop in which a backup uses them, or 1 outside a loop.
    """

    function: IndexedFunction
    table: Buffer
    iteration_count: int


def extract_shared_samples(lowered: LoweredLane) -> tuple[LoweredLane, list[SampleFunction]]:
    """Return the lane with backups that load their shared samples, and the functions for those."""
    if lowered.planning is None or not lowered.planning.is_pooled:
        return lowered, []
    roots = [root for stage in _BACKUP_STAGES for root in lowered.functions[stage].roots]
    # A longer loop is the agent's own. Its table could be far larger than the lane's state.
    state_count = lowered.shape[1]
    nodes = ir.topological_sort(roots)
    loops = [node for node in nodes if 0 < _get_iteration_count(node) <= state_count]

    samplers: list[SampleFunction] = []
    loads: dict[Node, Node] = {}
    for loop in [None, *loops]:
        counters = {} if loop is None else _find_counters(loop)
        samples = _list_samples(roots, counters)
        if not samples:
            continue
        iteration_count = 1 if loop is None else _get_iteration_count(loop)
        shape = (1, *lowered.shape[1:], iteration_count * len(samples))
        table = Buffer(
            f"samples/{len(samplers)}", MemorySpace.LANE, shape, FLOAT, TableRole.ENTRIES
        )
        iteration = next(iter(counters), ir.make_constant(0, INDEX))
        pair_index = (ir.make_constant(0, INDEX), ir.make_input(STATE), ir.make_input(ACTION))
        stores = []
        for position, sample in enumerate(samples):
            index = (
                *pair_index,
                apply_op(Op.ADD, apply_op(Op.MUL, iteration, len(samples)), position),
            )
            loads[sample] = ir.make_load(table, index)
            stores.append(Store(table, index, sample, ir.TRUE))
        function = substitute_nodes(IRFunction({}, stores), counters)
        samplers.append(SampleFunction(function, table, iteration_count))

    backups = {stage: substitute_nodes(lowered.functions[stage], loads) for stage in _BACKUP_STAGES}
    return lowered._replace(functions=lowered.functions | backups), samplers


def _get_iteration_count(node: Node) -> int:
    """Return n if `node` is a loop whose first carried value counts from 0 to n, and else 0."""
    if node.op is not Op.WHILE:
        return 0
    condition, _, carry, _ = ir.split_loop_operands(node)
    if condition.op is not Op.LT:
        return 0
    counter, limit = condition.operands
    is_counted = counter is carry[0] and counter.dtype == INDEX and counter in _find_counters(node)
    return max(int(limit.value), 0) if is_counted and limit.is_constant else 0


def _find_counters(loop: Node) -> dict[Node, Node]:
    """Return the integers that `loop` counts from 0, with their values from `ITERATION`."""
    _, initial_values, carry, next_values = ir.split_loop_operands(loop)
    return {
        node: ir.make_convert(ir.make_input(ITERATION), node.dtype)
        for node, initial, updated in zip(carry, initial_values, next_values, strict=True)
        if node.dtype.kind == "i" and initial.value == 0 and updated is apply_op(Op.ADD, node, 1)
    }


def _list_samples(roots: list[Node], counters: Iterable[Node]) -> list[Node]:
    """Return the maximal random floats that are equal at all steps, in the loop of `counters`.

    Without counters, they are those outside all loops.
    """
    counters = set(counters)
    loop_ids = {counter.loop_slot.loop for counter in counters}
    # The nodes that depend on a value of that loop other than its counters.
    carried: set[Node] = set()
    for node in ir.topological_sort(roots):
        is_carry = node.op is Op.LOOP_CARRY and node.loop_slot.loop in loop_ids
        if (is_carry and node not in counters) or not carried.isdisjoint(node.operands):
            carried.add(node)
    samples = []

    def list_children(node: Node) -> tuple[Node, ...]:
        dependencies = node.dependencies
        is_sample = (
            node.dtype == FLOAT
            and PAIR in dependencies  # from which every key is derived
            and STEP not in dependencies
            and not any(
                isinstance(x, Buffer) and x.space is MemorySpace.SCRATCH for x in dependencies
            )
            and {x for x in dependencies if isinstance(x, ir.LoopId)} == loop_ids
            and node not in carried
        )
        if is_sample:
            samples.append(node)
        return () if is_sample else node.operands

    ir.topological_sort(roots, list_children)
    return samples
