"""Splits a lane's stages into short loops, which pass values on through scratch arrays.

Values that are the same in every episode are computed before the first one. Long chains of
dependent operations are split over several loops: a processor overlaps the iterations of a short
loop, whereas in a long one it waits for the end of each chain.
"""

from typing import NamedTuple

import numpy as np

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import (
    AddressedFunction,
    AddressedStore,
    IndexedFunction,
    IRFunction,
)
from qgap_jax.compiler.ir import Node, Op
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.llvm.addressing import (
    EPISODE_KINDS,
    INVARIANT_KINDS,
    RECORDS,
    Layout,
    is_invariant,
    lower_addresses,
    lower_vector_addresses,
    reads_updated_row,
    varies_only_by_episode,
)
from qgap_jax.compiler.llvm.layout import CPULayout
from qgap_jax.compiler.llvm.planning_layout import PlanningLayout
from qgap_jax.compiler.llvm.planning_loops import PlanningSchedule
from qgap_jax.compiler.llvm.prefetching import build_prefetch_function
from qgap_jax.compiler.passes.hoisting import Hoister, HoistingPolicy
from qgap_jax.compiler.passes.substitution import substitute_nodes
from qgap_jax.compiler.variables import STEP, Variable, VariableKind
from qgap_jax.compiler.verifier import Signature, verify_function

SHOULD_UPDATE = Variable(VariableKind.SHOULD_UPDATE, ir.BOOL)

_SWEEP_STAGES = (Stage.LAST_BACKUP, Stage.BACKUP, Stage.SELECT)
_HOISTING_POLICY = HoistingPolicy(can_hoist_loops=True, orders_by_consumer=False)


class LoopSchedule(NamedTuple):
    """The body of each loop of the kernel, in the order in which the loops run. See `Stage`.

    Attributes:
        invariants: computes the values that are the same in every episode.
        initialize: `Stage.INITIALIZE`.
        reset: `Stage.RESET`.
        noise: computes the random numbers of the rollout.
        rollout: `Stage.ROLLOUT`. It does not output the transition's state, which is the carry's.
        last_rollout: the same for the last step. It samples no next state unless that is read.
        policy_offsets: computes the offsets of the transitions that the policy takes.
        suboptimality: `Stage.SUBOPTIMALITY`. It and `policy_offsets` are None if the lane has none.
        visit_offsets: computes the offsets of the visits in the tables.
        prefetch: the loads that the first loop of `update` prefetches for later visits.
        should_update: tests whether the agent learns from a visit. It and `count_only` are None if
            the agent always learns, or if either would depend on the bootstrap value.
        count_only: what remains of `Stage.UPDATE` if the agent does not learn.
        bootstrap: `Stage.BOOTSTRAP`, if the lane has it.
        update: `Stage.UPDATE`, in one loop, or in one for the entry and one for its row.
        aggregate: a loop for the offsets of `Stage.AGGREGATE`, and then that stage, split like
            `update`. It is empty unless the lane is federated.
        planning: the remaining stages of a lane that plans.
    """

    invariants: AddressedFunction
    initialize: AddressedFunction
    reset: AddressedFunction
    noise: AddressedFunction
    rollout: AddressedFunction
    last_rollout: AddressedFunction
    policy_offsets: AddressedFunction | None
    suboptimality: AddressedFunction | None
    visit_offsets: AddressedFunction
    prefetch: AddressedFunction
    should_update: AddressedFunction | None
    count_only: AddressedFunction | None
    bootstrap: AddressedFunction | None
    update: list[AddressedFunction]
    aggregate: list[AddressedFunction]
    planning: PlanningSchedule | None


def split_loops(lowered: LoweredLane, layout: Layout) -> LoopSchedule:
    """Return the verified loop bodies for the lane `lowered`, with its tables in `layout`."""
    schedule = _LoopSplitter(lowered, layout).build_schedule()
    _verify_schedule(schedule)
    return schedule


class _LoopSplitter:
    """Builds a `LoopSchedule`, with hoisters that several stages share."""

    def __init__(self, lowered: LoweredLane, layout: Layout) -> None:
        self._lowered = lowered
        self._layout = layout
        self._stages = {
            stage: lower_addresses(function, layout)
            for stage, function in lowered.functions.items()
            if stage not in _SWEEP_STAGES
        }
        self._invariants = Hoister[AddressedStore](
            VariableKind.INVARIANT, _HOISTING_POLICY, _select_narrow_value
        )
        self._visit_offsets = _make_hoister(VariableKind.VISIT_OFFSET)

    def build_schedule(self) -> LoopSchedule:
        """Split all the stages."""
        policy_offsets, suboptimality = self._split_suboptimality()
        update_with_reload = self._hoist_visit_offsets(
            lower_addresses(self._lowered.functions[Stage.UPDATE], self._layout, reloads_row=True)
        )
        initialize = self._hoist_invariants(self._stages[Stage.INITIALIZE])
        reset = self._hoist_invariants(self._stages[Stage.RESET])
        noise, rollout, last_rollout = self._split_rollout()
        should_update, count_only = self._split_off_counting()
        bootstrap = None
        if Stage.BOOTSTRAP in self._stages:
            bootstrap = self._hoist_visit_offsets(self._stages[Stage.BOOTSTRAP])
        update = _split_entry_from_row(update_with_reload)
        if update is None:
            update = [self._hoist_visit_offsets(self._stages[Stage.UPDATE])]
        prefetch = self._hoist_visit_offsets(build_prefetch_function(self._lowered, self._layout))
        aggregate = self._split_aggregation() if Stage.AGGREGATE in self._stages else []
        planning = None if self._lowered.planning is None else self._split_planning()
        return LoopSchedule(
            invariants=self._invariants.build_function(),
            initialize=initialize,
            reset=reset,
            noise=noise,
            rollout=rollout,
            last_rollout=last_rollout,
            policy_offsets=policy_offsets,
            suboptimality=suboptimality,
            visit_offsets=self._visit_offsets.build_function(),
            prefetch=prefetch,
            should_update=should_update,
            count_only=count_only,
            bootstrap=bootstrap,
            update=update,
            aggregate=aggregate,
            planning=planning,
        )

    def _split_aggregation(self) -> list[AddressedFunction]:
        """Return the loops `aggregate`. The first follows the loads that find the entry."""
        stage = self._lowered.functions[Stage.AGGREGATE]
        with_reload = self._hoist_invariants(lower_addresses(stage, self._layout, reloads_row=True))
        parts = _split_entry_from_row(with_reload)
        first, *rest = parts or [self._hoist_invariants(self._stages[Stage.AGGREGATE])]
        offsets = set(filter(_reads_memory, _list_load_offsets(first)))
        hoister = _make_hoister(VariableKind.AGGREGATION_OFFSET)
        first = hoister.hoist_from(first, offsets.__contains__)
        return [hoister.build_function(), first, *rest]

    def _split_planning(self) -> PlanningSchedule:
        layout = self._layout
        assert isinstance(layout, PlanningLayout)

        def lower_sweep(function: IndexedFunction) -> AddressedFunction:
            return self._hoist_invariants(lower_vector_addresses(function, layout))

        sweep = {
            stage: lower_sweep(function)
            for stage, function in self._lowered.functions.items()
            if stage in _SWEEP_STAGES
        }
        normals = None
        if layout.normals is not None:
            normals = (lower_sweep(layout.normals.function), layout.normals.halves.shape[1])
        return PlanningSchedule(
            normals=normals,
            samplers=[(lower_sweep(function), count) for function, _, count in layout.samplers],
            refresh_transitions=self._stages.get(Stage.REFRESH_TRANSITIONS),
            refresh_pair=self._stages.get(Stage.REFRESH_PAIR),
            regression=[lower_sweep(loop.function) for loop in self._lowered.regression],
            last_backup=sweep.get(Stage.LAST_BACKUP),
            backup=sweep[Stage.BACKUP],
            select=sweep[Stage.SELECT],
        )

    def _hoist_invariants(self, function: AddressedFunction) -> AddressedFunction:
        return self._invariants.hoist_from(function, is_invariant)

    def _hoist_visit_offsets(self, function: AddressedFunction) -> AddressedFunction:
        """Hoist the invariants, and then the offsets that depend only on the transition."""
        function = self._hoist_invariants(function)
        offsets = _list_load_offsets(function)
        for store in function.stores:
            # The offset of a conditional store is select(condition, offset, dummy lane).
            offsets.append(
                store.offset if store.condition.is_constant else store.offset.operands[1]
            )
        early_offsets = {
            offset
            for offset in offsets
            if not _reads_memory(offset)
            and not offset.depends_on(VariableKind.BOOTSTRAP, VariableKind.ACCUMULATOR)
        }
        return self._visit_offsets.hoist_from(function, early_offsets.__contains__)

    def _split_rollout(self) -> list[AddressedFunction]:
        """Return the loops `noise`, `rollout` and `last_rollout`."""
        outputs = dict(self._stages[Stage.ROLLOUT].outputs)
        del outputs[self._lowered.transition_state]
        last_outputs = dict(outputs)
        if not self._reads_final_state():
            del last_outputs[self._lowered.next_state]

        noise = _make_hoister(VariableKind.NOISE)
        rollout = noise.hoist_from(IRFunction(outputs), varies_only_by_episode)
        last_rollout = noise.hoist_from(IRFunction(last_outputs), varies_only_by_episode)
        functions = [noise.build_function(), rollout, last_rollout]
        return [self._hoist_invariants(function) for function in functions]

    def _reads_final_state(self) -> bool:
        """Return whether the update at the last step reads the next state."""
        last_step = ir.make_constant(self._lowered.shape[0] - 1, STEP.dtype)
        last_update = substitute_nodes(self._stages[Stage.UPDATE], {ir.make_input(STEP): last_step})
        return any(self._lowered.next_state in root.dependencies for root in last_update.roots)

    def _split_suboptimality(self) -> tuple[AddressedFunction | None, AddressedFunction | None]:
        """Return the loops `policy_offsets` and `suboptimality`."""
        if Stage.SUBOPTIMALITY not in self._stages:
            return None, None
        function = self._hoist_invariants(self._stages[Stage.SUBOPTIMALITY])
        offsets = {
            offset
            for offset in _list_load_offsets(function)
            if _reads_memory(offset) and not offset.depends_on(VariableKind.READ_ONLY_ADDRESS)
        }
        policy_offsets = _make_hoister(VariableKind.POLICY_OFFSET)
        function = policy_offsets.hoist_from(function, offsets.__contains__)
        return policy_offsets.build_function(), function

    def _split_off_counting(self) -> tuple[AddressedFunction | None, AddressedFunction | None]:
        """Return the loops `should_update` and `count_only`, which run before `bootstrap`."""
        if not isinstance(self._layout, CPULayout):  # a planning agent learns from every visit
            return None, None
        update = self._stages[Stage.UPDATE]
        # The agent learns from a visit exactly if the policy is stored.
        displacement = self._layout.policy_displacement
        conditions = (
            store.condition for store in update.stores if store.displacement == displacement
        )
        condition = next(conditions, ir.FALSE)
        if condition.is_constant:
            return None, None
        count_only = substitute_nodes(update, {condition: ir.FALSE})
        if any(node.depends_on(VariableKind.BOOTSTRAP) for node in (condition, *count_only.roots)):
            return None, None
        should_update = self._hoist_visit_offsets(IRFunction({SHOULD_UPDATE: condition}))
        return should_update, self._hoist_visit_offsets(count_only)


def _make_hoister(kind: VariableKind) -> Hoister[AddressedStore]:
    return Hoister(kind, _HOISTING_POLICY)


def _select_narrow_value(node: Node) -> Node | None:
    """Leave a zero extension in place, as AVX2 multiplies 32-bit factors in one instruction."""
    if node.op is Op.CONVERT and node.dtype == ir.WORD and node.operands[0].dtype == np.uint32:
        node = node.operands[0]
    return node if node.operands else None


def _list_load_offsets(function: AddressedFunction) -> list[Node]:
    return [node.operands[1] for node in function.list_nodes() if node.op is Op.LOAD_ADDRESS]


def _reads_memory(node: Node) -> bool:
    return node.depends_on(
        VariableKind.RECORDS_ADDRESS,
        VariableKind.UPDATED_RECORDS_ADDRESS,
        VariableKind.READ_ONLY_ADDRESS,
        VariableKind.SCRATCH_ADDRESS,
    )


def _split_entry_from_row(update: AddressedFunction) -> list[AddressedFunction] | None:
    """Split an update into a loop that stores the entry, and one that then scans its row.

    Returns None if the second loop would need a value that the first one has overwritten.
    """
    entry_outputs = {
        variable: node for variable, node in update.outputs.items() if not reads_updated_row(node)
    }
    row_outputs = {
        variable: node for variable, node in update.outputs.items() if reads_updated_row(node)
    }
    entry_stores = []
    row_stores = []
    for store in update.stores:
        if reads_updated_row(store.word, store.condition):
            row_stores.append(store)
        else:
            entry_stores.append(store)

    intermediates = _make_hoister(VariableKind.INTERMEDIATE)
    row_update = intermediates.hoist_from(
        IRFunction(row_outputs, row_stores),
        lambda node: _reads_memory(node) and not reads_updated_row(node),
    )
    overwritten = {RECORDS, *entry_outputs}
    if any(root.dependencies & overwritten for root in row_update.roots):
        return None
    entry_outputs.update(intermediates.build_function().outputs)
    return [IRFunction(entry_outputs, entry_stores), row_update]


def _verify_schedule(schedule: LoopSchedule) -> None:
    """Check that each loop reads only the kinds of variables that have been computed before it."""
    table_kinds = EPISODE_KINDS | {VariableKind.RECORDS_ADDRESS}
    rollout_kinds = table_kinds | {VariableKind.NOISE, VariableKind.CARRY, VariableKind.ACCUMULATOR}
    policy_kinds = table_kinds | {VariableKind.STATE}
    suboptimality_kinds = policy_kinds | {VariableKind.POLICY_OFFSET, VariableKind.SCRATCH_ADDRESS}
    transition_kinds = EPISODE_KINDS | {VariableKind.TRANSITION, VariableKind.NEXT_CARRY}
    visit_kinds = table_kinds | transition_kinds | {VariableKind.VISIT_OFFSET}
    counting_kinds = visit_kinds | {VariableKind.ACCUMULATOR, VariableKind.SUBOPTIMALITY}
    entry_kinds = counting_kinds | {VariableKind.BOOTSTRAP}
    row_kinds = entry_kinds | {VariableKind.UPDATED_RECORDS_ADDRESS, VariableKind.INTERMEDIATE}
    row_kinds -= {VariableKind.RECORDS_ADDRESS}

    def verify_loop(
        name: str,
        function: AddressedFunction | None,
        input_kinds: frozenset[VariableKind],
        can_store: bool = False,
    ) -> None:
        if function is not None:
            verify_function(name, function, Signature(input_kinds, can_store=can_store))

    verify_loop("invariants", schedule.invariants, INVARIANT_KINDS - {VariableKind.INVARIANT})
    verify_loop(
        "initialize", schedule.initialize, INVARIANT_KINDS | {VariableKind.STATE}, can_store=True
    )
    verify_loop("reset", schedule.reset, EPISODE_KINDS)
    verify_loop("noise", schedule.noise, EPISODE_KINDS)
    verify_loop("rollout", schedule.rollout, rollout_kinds)
    verify_loop("last_rollout", schedule.last_rollout, rollout_kinds)
    verify_loop("policy_offsets", schedule.policy_offsets, policy_kinds)
    verify_loop("suboptimality", schedule.suboptimality, suboptimality_kinds)
    verify_loop("visit_offsets", schedule.visit_offsets, transition_kinds)
    verify_loop("should_update", schedule.should_update, counting_kinds)
    verify_loop("count_only", schedule.count_only, counting_kinds, can_store=True)
    verify_loop("bootstrap", schedule.bootstrap, visit_kinds | {VariableKind.BOOTSTRAP})
    verify_loop("update", schedule.update[0], entry_kinds, can_store=True)
    for row_update in schedule.update[1:]:
        verify_loop("row_update", row_update, row_kinds, can_store=True)
    offset_kinds = table_kinds | {VariableKind.ACCUMULATOR}
    aggregate_kinds = (offset_kinds, offset_kinds | {VariableKind.AGGREGATION_OFFSET}, row_kinds)
    for function, kinds in zip(schedule.aggregate, aggregate_kinds, strict=False):
        verify_loop("aggregate", function, kinds, can_store=kinds is not offset_kinds)
    planning = schedule.planning
    if planning is None:
        return
    refresh_kinds = policy_kinds | {VariableKind.TRANSITION, VariableKind.ACCUMULATOR}
    select_kinds = table_kinds | {VariableKind.FIRST_ELEMENT, VariableKind.ELEMENT_OFFSET}
    backup_kinds = select_kinds | {VariableKind.PAIR, VariableKind.SCRATCH_ADDRESS}
    verify_loop("refresh_transitions", planning.refresh_transitions, refresh_kinds, can_store=True)
    verify_loop("refresh_pair", planning.refresh_pair, refresh_kinds, can_store=True)
    for sampler, _ in planning.samplers:
        sampler_kinds = select_kinds | {VariableKind.PAIR, VariableKind.ITERATION}
        verify_loop("sampler", sampler, sampler_kinds, can_store=True)
    if planning.normals is not None:
        normal_kinds = select_kinds | {VariableKind.FEATURE}
        verify_loop("normals", planning.normals[0], normal_kinds, can_store=True)
    for function in planning.regression:
        loop_kinds = {VariableKind.ITERATION, VariableKind.FEATURE, VariableKind.SCRATCH_ADDRESS}
        verify_loop("regression", function, select_kinds | loop_kinds, can_store=True)
    verify_loop("last_backup", planning.last_backup, backup_kinds, can_store=True)
    verify_loop("backup", planning.backup, backup_kinds, can_store=True)
    verify_loop("select", planning.select, select_kinds, can_store=True)
