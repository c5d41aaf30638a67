"""Generates the loops in which the CPU kernel ends the rounds of federated lanes."""

import functools
from collections.abc import Callable, Sequence

from qgap_jax.compiler.ir import BOOL
from qgap_jax.compiler.lane_lowering import FederationInterface
from qgap_jax.compiler.llvm.ir_builder import IRBuilder, Value, make_literal
from qgap_jax.compiler.llvm.scratch import ScratchMemory
from qgap_jax.compiler.variables import Variable, VariableKind

_IS_PENDING = Variable(VariableKind.IS_PENDING, BOOL)


def emit_round_end(
    builder: IRBuilder,
    federation: FederationInterface,
    scratch: ScratchMemory,
    *,
    episode: Value,
    lane_count: Value,
    vector_width: int,
    aggregation_parts: Sequence[Callable[[Value], None]],
    emit_active_mask: Callable[[Value], Value],
) -> None:
    """End the round of each lane of a block that has requested it, if that is due.

    Args:
        builder: receives the instructions.
        federation: the schedule to follow.
        scratch: the block's scratch arrays.
        episode: the index of the episode that has just run.
        lane_count: G, the number of lanes in the block.
        vector_width: the number of visits in a vector.
        aggregation_parts: each emits a part of `Stage.AGGREGATE` for the vector at a visit.
        emit_active_mask: returns which elements of the vector at a visit belong to real lanes.
    """
    should_end = federation.should_end

    def broadcast_request(lane: Value) -> None:
        with builder.open_range_loop(lane, scratch.visit_count, lane_count) as visit:
            scratch.store_variable(should_end, visit, make_literal([True], BOOL))

    def end_rounds() -> None:
        with builder.open_range_loop(0, lane_count) as lane:
            has_request = scratch.emit_any_visit(should_end, lane, lane_count, width=1)
            builder.emit_if(has_request, lambda: broadcast_request(lane))

        # Each iteration aggregates one state of every step that still has one.
        with builder.open_while_loop([]) as loop:
            with builder.open_range_loop(0, scratch.visit_count, vector_width) as visit:
                mask = scratch.load_variable(should_end, visit, vector_width)
                mask = builder.emit_binary("and", mask, emit_active_mask(visit))
                scratch.store_variable(_IS_PENDING, visit, mask)
            has_pending = scratch.emit_any_visit(_IS_PENDING, 0, vector_width, vector_width)
            builder.emit_loop_test(loop, has_pending)
            for emit_part in aggregation_parts:
                with builder.open_range_loop(0, scratch.visit_count, vector_width) as visit:
                    mask = scratch.load_variable(_IS_PENDING, visit, vector_width)
                    builder.emit_if(builder.emit_any(mask), functools.partial(emit_part, visit))

    client = builder.emit_binary("urem", episode, federation.client_count)
    builder.emit_if(
        builder.emit_compare("icmp eq", client, federation.client_count - 1), end_rounds
    )
