"""Reorders the result of `schedule_nodes`, which is depth-first, to suit a processor."""

import collections
import heapq

from qgap_jax.compiler.ir import Op
from qgap_jax.compiler.scheduling import ScheduleItem, list_members, list_prerequisites

# How far ahead of the first remaining operation another may be taken. More would need more spills.
_WINDOW = 600
_MIN_INTERLEAVED_ITEMS = 200  # a processor reorders fewer by itself
_ISSUE_CYCLES = 0.5  # between two operations


def shorten_lifetimes(items: list[ScheduleItem]) -> list[ScheduleItem]:
    """Move each operation up to where its operands are ready, if it is then the last reader of one.

    Sums over the same terms are thereby interleaved, and need no register for each term.
    """
    operands, readers = _build_graph(items)
    order: dict[ScheduleItem, None] = {}

    def can_move(item: ScheduleItem) -> bool:
        is_ready = all(operand in order for operand in operands[item])
        return is_ready and any(len(readers[operand]) == 1 for operand in operands[item])

    for next_item in items:
        stack = [next_item]
        while stack:
            item = stack.pop()
            if item in order:
                continue
            order[item] = None
            candidates = list(readers[item])
            for operand in operands[item]:
                readers[operand].remove(item)
                if len(readers[operand]) == 1:
                    candidates += readers[operand]
            stack += filter(can_move, candidates)
    return list(order)


def interleave_chains(items: list[ScheduleItem]) -> list[ScheduleItem]:
    """Fill the latency of each operation with the earliest ones that do not depend on it.

    This overlaps the long chains of dependent operations that compute random samples.
    """
    if len(items) < _MIN_INTERLEAVED_ITEMS:
        return items
    operands, readers = _build_graph(items)
    positions = {item: position for position, item in enumerate(items)}
    end_cycles: dict[ScheduleItem, float] = {}  # in the new order
    waiting = [(0.0, positions[item]) for item in items if not operands[item]]  # by start cycle
    ready: list[int] = []
    cycle = 0.0
    for first_position, first_item in enumerate(items):
        while first_item not in end_cycles:
            while waiting and waiting[0][0] <= cycle:
                heapq.heappush(ready, heapq.heappop(waiting)[1])
            if not ready or ready[0] > first_position + _WINDOW:
                cycle = waiting[0][0]
                continue
            item = items[heapq.heappop(ready)]
            latency = _estimate_latency(item)
            end_cycles[item] = cycle + latency
            cycle += _ISSUE_CYCLES if latency else 0
            for reader in readers[item]:
                if all(operand in end_cycles for operand in operands[reader]):
                    start_cycle = max(end_cycles[operand] for operand in operands[reader])
                    heapq.heappush(waiting, (start_cycle, positions[reader]))
    return list(end_cycles)


def _build_graph(
    items: list[ScheduleItem],
) -> tuple[dict[ScheduleItem, list[ScheduleItem]], dict[ScheduleItem, list[ScheduleItem]]]:
    """Return the distinct items that each item reads, and those that read it."""
    item_of = {node: item for item in items for node in list_members(item)}
    operands = {}
    readers = collections.defaultdict(list)
    for item in items:
        nodes = [node for member in list_members(item) for node in list_prerequisites(member)]
        operands[item] = list(dict.fromkeys(item_of[node] for node in nodes if node in item_of))
        for operand in operands[item]:
            readers[operand].append(item)
    return operands, readers


def _estimate_latency(item: ScheduleItem) -> int:
    """Return the cycles of a vector operation, or 0 if it needs no instruction of its own."""
    if isinstance(item, tuple):
        return 1
    if item.op in (Op.BITCAST, Op.LOAD_ADDRESS):
        return 0
    if item.op in (Op.DIV, Op.SQRT):
        return 18
    if item.dtype.kind == "f":
        return 4
    return 7 if item.op is Op.MUL else 1
