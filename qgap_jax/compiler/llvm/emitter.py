"""Emits the LLVM instructions of one function, for one visit or for a vector of visits."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from qgap_jax.compiler import ir
from qgap_jax.compiler.function import AddressedFunction, AddressedStore, IRFunction
from qgap_jax.compiler.ir import Node, Op
from qgap_jax.compiler.llvm import vector_transpose
from qgap_jax.compiler.llvm.addressing import RECORDS, UPDATED_RECORDS, reads_updated_row
from qgap_jax.compiler.llvm.arithmetic import emit_arithmetic
from qgap_jax.compiler.llvm.instruction_order import interleave_chains
from qgap_jax.compiler.llvm.ir_builder import IRBuilder, Value, get_element_type, make_literal
from qgap_jax.compiler.llvm.layout import WORD_BYTES
from qgap_jax.compiler.scheduling import BranchGroup, ScheduleItem, schedule_nodes
from qgap_jax.compiler.variables import Variable

# Takes a variable, a width and a first vector element. Returns that many elements of the variable.
type VariableReader = Callable[[Variable, int, int], Value]
type _Address = tuple[Node, ...]  # the operands of an `Op.LOAD_ADDRESS`: a base and an offset


@dataclasses.dataclass
class _ValueCache:
    """The values that have been emitted, and are valid in the current block."""

    nodes: dict[Node, Value] = dataclasses.field(default_factory=dict)
    loop_results: dict[Node, list[Value]] = dataclasses.field(default_factory=dict)
    spilled_offsets: dict[Node, Value] = dataclasses.field(default_factory=dict)
    pointers: dict[_Address, list[Value]] = dataclasses.field(default_factory=dict)
    columns: dict[tuple[_Address, range], list[Value]] = dataclasses.field(default_factory=dict)

    def copy_all(self) -> "_ValueCache":
        """Return a copy, to which a nested block can add its own values."""
        return _ValueCache(
            nodes=dict(self.nodes),
            loop_results=dict(self.loop_results),
            spilled_offsets=dict(self.spilled_offsets),
            pointers=dict(self.pointers),
            columns=dict(self.columns),
        )

    def copy_without_row(self) -> "_ValueCache":
        """Return a copy without pointers, loaded runs, or nodes that depend on the updated row."""

        def remove_row_nodes[T](entries: dict[Node, T]) -> dict[Node, T]:
            return {node: value for node, value in entries.items() if not reads_updated_row(node)}

        return _ValueCache(remove_row_nodes(self.nodes), remove_row_nodes(self.loop_results))


class LLVMEmitter:
    """Emits each node of a function once, when it is first needed.

    Args:
        builder: receives the instructions.
        function: the function to emit.
        vector_width: the number of visits that are processed together, or 1 for scalar code.
        read_variable: emits the value of an input.
        uniform_variables: the inputs that have the same value in all vector elements.
        active_mask: the active vector elements, by default all. An inactive element never causes
            a branch to be taken, or a loop to continue.
    """

    def __init__(
        self,
        builder: IRBuilder,
        function: AddressedFunction,
        vector_width: int,
        read_variable: VariableReader,
        uniform_variables: frozenset[Variable] = frozenset(),
        active_mask: Value | None = None,
    ) -> None:
        self._builder = builder
        self._function = function
        self._width = vector_width
        self._read_variable = read_variable
        self._uniform_variables = uniform_variables
        self.active_mask = active_mask or make_literal([True] * vector_width, bool)
        self._uniform_loop_nodes: frozenset[Node] = frozenset()  # of the enclosing loops
        self._cache = _ValueCache()
        self._runs: dict[tuple[_Address, int], range] = {}
        self._scalar_emitter = self  # computes the uniform values
        if vector_width > 1:
            self._runs = _assign_loads_to_runs(function)
            self._scalar_emitter = LLVMEmitter(builder, IRFunction({}), 1, read_variable)

    def emit_function(self) -> dict[Variable, Value]:
        """Emit the whole function, including its stores, and return its outputs."""
        outputs = self._function.outputs
        stores = self._function.stores
        # A condition on the updated row, such as that of eliminating an action, is rarely true.
        likely_stores = [store for store in stores if not reads_updated_row(store.condition)]
        unlikely_stores = [store for store in stores if reads_updated_row(store.condition)]

        # These are scheduled together, so that the row is scanned only once.
        words = [store.word for store in likely_stores]
        conditions = [store.condition for store in stores]
        self._emit_nodes([*outputs.values(), *words, *conditions])

        output_values = self._emit_nodes(outputs.values())
        self._emit_stores(likely_stores, unlikely_stores)
        return dict(zip(outputs, output_values, strict=True))

    def emit_loop_invariants(self, variables: frozenset[Variable]) -> None:
        """Emit what depends only on these uniform `variables`, before a loop around the function.

        A load stays in the loop, where it costs no more than reloading a spilled register.
        """
        invariants = []

        def list_children(node: Node) -> Sequence[Node]:
            if not node.dependencies <= variables or node.op in (Op.LOAD_ADDRESS, Op.WHILE):
                return node.operands
            invariants.append(node)
            return ()

        ir.topological_sort(self._function.roots, list_children)
        self._emit_nodes(invariants)

    # Scheduling.

    def _emit_nodes(self, nodes: Iterable[Node]) -> list[Value]:
        """Emit `nodes` and their missing operands, and return their values."""
        nodes = list(nodes)
        items = schedule_nodes(nodes, self._is_available)
        for item in self._reorder_items(items):
            if isinstance(item, tuple):
                if not self._is_available(item[0]):
                    self._emit_branch(item)
            elif self._is_available(item):
                continue
            elif item.op is Op.WHILE:
                self._cache.loop_results[item] = self._emit_loop(item)
            else:
                self._cache.nodes[item] = self._emit_operation(item)
        return [self._get_value(node) for node in nodes]

    def _emit_node(self, node: Node) -> Value:
        return self._emit_nodes([node])[0]

    def _reorder_items(self, items: list[ScheduleItem]) -> list[ScheduleItem]:
        """Put the selects that scan the updated row first, so that each word is consumed in turn.

        Otherwise the whole row, and a mask for each action, would have to be kept in registers.
        Without such a row, apply `interleave_chains`.
        """
        # The largest displacement in the row that a node needs. It is infinite after control flow.
        extents: dict[Node, float] = {}
        for item in items:
            if isinstance(item, tuple):
                extents.update(dict.fromkeys(item, math.inf))
            elif item.op is Op.WHILE:
                extents[item] = math.inf
            else:
                extent = max(extents.get(operand, 0) for operand in item.operands)
                if item.op is Op.LOAD_ADDRESS and item.operands[0].variable == UPDATED_RECORDS:
                    extent = max(extent, item.displacement)
                extents[item] = extent
        selects = [
            node
            for node, extent in extents.items()
            if node.op is Op.SELECT and 0 < extent < math.inf
        ]
        row_scan = schedule_nodes(sorted(selects, key=extents.__getitem__), self._is_available)
        return [*row_scan, *items] if row_scan else interleave_chains(items)

    def _is_available(self, node: Node) -> bool:
        """Return whether `node` needs no scheduling, because `_get_value` can provide it."""
        if node in self._cache.nodes or node in self._cache.loop_results:
            return True
        return node.op in (Op.CONSTANT, Op.INPUT) or self._is_uniform(node)

    def _is_uniform(self, node: Node) -> bool:
        if self._width == 1:
            return False
        return node.dependencies <= self._uniform_variables or node in self._uniform_loop_nodes

    def _get_value(self, node: Node) -> Value:
        """Return the value of an available node. Inputs and uniform values are emitted lazily."""
        if node.is_constant:
            return make_literal([node.value] * self._width, node.dtype)
        if node not in self._cache.nodes:
            if self._is_uniform(node):
                value = self._builder.emit_splat(self._scalar_emitter._emit_node(node), self._width)
            else:
                value = self._read_variable(node.variable, self._width, 0)
            self._cache.nodes[node] = value
        return self._cache.nodes[node]

    def _emit_operation(self, node: Node) -> Value:
        if node.op is Op.LOAD_ADDRESS:
            return self._emit_load(node)
        if node.op is Op.LOOP_RESULT:
            return self._cache.loop_results[node.operands[0]][node.loop_slot.position]
        operands = [self._get_value(operand) for operand in node.operands]
        return emit_arithmetic(self._builder, node, operands)

    # Control flow.

    def _make_nested_emitter(self, active_mask: Value, condition: Node | None = None) -> Self:
        """Return the emitter for a block that may be skipped, and whose values end with it."""
        nested = copy.copy(self)
        nested.active_mask = active_mask
        if condition is not None and reads_updated_row(condition):
            # The block rarely runs. It loads the row again, so that no register has to keep it.
            nested._cache = self._cache.copy_without_row()
        else:
            nested._cache = self._cache.copy_all()
        scalar_emitter = self._scalar_emitter
        if scalar_emitter is self:
            nested._scalar_emitter = nested
        else:
            nested._scalar_emitter = scalar_emitter._make_nested_emitter(scalar_emitter.active_mask)
        return nested

    def _emit_branch(self, group: BranchGroup) -> None:
        builder = self._builder
        condition = group[0].operands[0]
        taken_mask = builder.emit_binary("and", self._get_value(condition), self.active_mask)
        false_values = [self._get_value(node.operands[2]) for node in group]

        def emit_body() -> list[Value]:
            nested = self._make_nested_emitter(taken_mask, condition)
            true_values = nested._emit_nodes(node.operands[1] for node in group)
            return [
                builder.emit_select(taken_mask, true_value, false_value)
                for true_value, false_value in zip(true_values, false_values, strict=True)
            ]

        results = builder.emit_if(builder.emit_any(taken_mask), emit_body, false_values)
        self._cache.nodes.update(zip(group, results, strict=True))

    def _emit_loop(self, node: Node) -> list[Value]:
        """Iterate until no active element continues. The finished elements keep their carry."""
        builder = self._builder
        operands = ir.split_loop_operands(node)
        uniform_nodes = self._find_uniform_loop_nodes(operands)
        if uniform_nodes:
            return self._emit_uniform_loop(operands, uniform_nodes)
        with builder.open_while_loop(self._emit_nodes(operands.initial_values)) as loop:
            nested = self._make_nested_emitter(self.active_mask)
            nested._cache.nodes.update(zip(operands.carry, loop.carry, strict=True))
            condition = nested._emit_node(operands.condition)
            nested.active_mask = builder.emit_binary("and", condition, self.active_mask)
            builder.emit_loop_test(loop, builder.emit_any(nested.active_mask))
            next_values = nested._emit_nodes(operands.next_values)
            loop.next_carry = [
                builder.emit_select(nested.active_mask, next_value, value)
                for next_value, value in zip(next_values, loop.carry, strict=True)
            ]
        return loop.carry

    def _find_uniform_loop_nodes(self, loop: ir.LoopOperands) -> frozenset[Node]:
        """Return the uniform nodes of a loop whose condition is uniform, and otherwise none."""
        nodes = ir.topological_sort([loop.condition, *loop.next_values, *loop.carry])
        next_values = dict(zip(loop.carry, loop.next_values, strict=True))
        # A carried value is assumed to be uniform until its next value turns out not to be.
        carry = {
            node
            for node, initial in zip(loop.carry, loop.initial_values, strict=True)
            if self._is_uniform(initial)
        }
        while True:
            uniform_nodes = set(carry)
            for node in nodes:
                if self._is_uniform(node) or (
                    node.operands and uniform_nodes.issuperset(node.operands)
                ):
                    uniform_nodes.add(node)
            if loop.condition not in uniform_nodes:
                return frozenset()
            varying_carry = {node for node in carry if next_values[node] not in uniform_nodes}
            if not varying_carry:
                return frozenset(uniform_nodes)
            carry -= varying_carry

    def _emit_uniform_loop(
        self, operands: ir.LoopOperands, uniform_nodes: frozenset[Node]
    ) -> list[Value]:
        """Emit a loop that all elements leave together. Its uniform values stay scalars."""
        builder = self._builder

        def emit_carry(emitter: LLVMEmitter, nodes: Sequence[Node]) -> list[Value]:
            emitter._emit_nodes(node for node in nodes if not emitter._is_uniform(node))
            return [
                (emitter._scalar_emitter if carry in uniform_nodes else emitter)._emit_node(node)
                for carry, node in zip(operands.carry, nodes, strict=True)
            ]

        with builder.open_while_loop(emit_carry(self, operands.initial_values)) as loop:
            nested = self._make_nested_emitter(self.active_mask)
            nested._uniform_loop_nodes |= uniform_nodes
            for node, value in zip(operands.carry, loop.carry, strict=True):
                owner = nested._scalar_emitter if node in uniform_nodes else nested
                owner._cache.nodes[node] = value
            builder.emit_loop_test(loop, nested._scalar_emitter._emit_node(operands.condition))
            loop.next_carry = emit_carry(nested, operands.next_values)
        return [
            builder.emit_splat(value, self._width) if node in uniform_nodes else value
            for node, value in zip(operands.carry, loop.carry, strict=True)
        ]

    # Memory.

    def _emit_pointers(self, base: Node, offset: Node) -> list[Value]:
        """Return the scalar pointer `base + offset` of each vector element."""
        builder = self._builder
        base_value = self._scalar_emitter._emit_node(base)
        if self._width == 1:
            return [builder.emit_address(base_value, self._get_value(offset))]
        if offset.op is Op.INPUT and not self._is_uniform(offset):
            return [
                builder.emit_address(base_value, self._read_variable(offset.variable, 1, element))
                for element in range(self._width)
            ]
        # Passing the offsets through the stack is cheaper than extracting them from a register.
        if offset not in self._cache.spilled_offsets:
            stack_slot = builder.allocate_stack(self._width)
            builder.emit_store(stack_slot, self._get_value(offset), is_volatile=True)
            self._cache.spilled_offsets[offset] = stack_slot
        pointers = []
        for element in range(self._width):
            address = builder.emit_address(
                self._cache.spilled_offsets[offset], WORD_BYTES * element
            )
            element_offset = builder.emit_load(address, "i64", is_volatile=True)
            pointers.append(builder.emit_address(base_value, element_offset))
        return pointers

    def _emit_load(self, node: Node) -> Value:
        builder = self._builder
        cache = self._cache
        address = node.operands
        element_type = get_element_type(node.dtype)
        if address not in cache.pointers:
            cache.pointers[address] = self._emit_pointers(*address)
        pointers = cache.pointers[address]

        run = self._runs.get((address, node.displacement))
        if run is None or node.dtype.itemsize < WORD_BYTES:
            elements = [
                builder.emit_load(builder.emit_address(pointer, node.displacement), element_type)
                for pointer in pointers
            ]
            return builder.emit_concatenate(elements)
        if (address, run) not in cache.columns:
            starts = [builder.emit_address(pointer, run[0]) for pointer in pointers]
            cache.columns[address, run] = vector_transpose.load_columns(builder, starts, len(run))
        column = cache.columns[address, run][run.index(node.displacement)]
        return builder.emit_cast("bitcast", column, element_type)

    def _emit_stores(
        self, stores: Sequence[AddressedStore], unlikely_stores: Sequence[AddressedStore] = ()
    ) -> None:
        """Emit `stores` unconditionally, and `unlikely_stores` in a branch, after all the loads."""
        builder = self._builder
        words = self._emit_nodes(ir.make_bitcast(store.word, ir.FLOAT) for store in stores)
        columns_by_offset: dict[Node, dict[int, Value]] = {}
        for store, word in zip(stores, words, strict=True):
            columns_by_offset.setdefault(store.offset, {})[store.displacement] = word
        self._emit_nodes(offset for offset in columns_by_offset if offset.op is not Op.INPUT)
        if unlikely_stores:  # first, because their block contains loads
            self._emit_stores_in_branch(unlikely_stores)

        for offset, columns in columns_by_offset.items():
            pointers = self._emit_pointers(ir.make_input(RECORDS), offset)
            runs: Iterable[Sequence[int]] = [[displacement] for displacement in columns]
            if self._width > 1:
                runs = vector_transpose.group_into_runs(columns, allow_gaps=False)
            for run in runs:
                starts = [builder.emit_address(pointer, run[0]) for pointer in pointers]
                run_columns = [columns[displacement] for displacement in run]
                vector_transpose.store_columns(builder, starts, run_columns)

    def _emit_stores_in_branch(self, stores: Sequence[AddressedStore]) -> None:
        builder = self._builder
        conditions = [store.condition for store in stores]
        condition = functools.reduce(functools.partial(ir.apply_op, Op.OR), conditions)
        taken_mask = builder.emit_binary("and", self._emit_node(condition), self.active_mask)
        nested = self._make_nested_emitter(taken_mask, condition)
        builder.emit_if(builder.emit_any(taken_mask), lambda: nested._emit_stores(stores))


def _assign_loads_to_runs(function: AddressedFunction) -> dict[tuple[_Address, int], range]:
    """Return the run that contains each loaded word, by its address and displacement."""
    displacements: dict[_Address, list[int]] = {}
    for node in function.list_nodes():
        if node.op is Op.LOAD_ADDRESS and node.dtype.itemsize == WORD_BYTES:
            displacements.setdefault(node.operands, []).append(node.displacement)
    runs = {}
    for address, address_displacements in displacements.items():
        # Only the records are padded, so that a run may extend past the last word that is needed.
        allow_gaps = address[0].variable in (RECORDS, UPDATED_RECORDS)
        for run in vector_transpose.group_into_runs(address_displacements, allow_gaps=allow_gaps):
            for displacement in run:
                runs[address, displacement] = run
    return runs
