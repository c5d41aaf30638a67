"""Rewrites the planning stages of a lane, so that they exchange values through scratch tables.

A plan needs only the Q-values of the current step and the state values of the next one. Those fit
in shared memory even if the model does not, and the table of all Q-values is then rarely written.
"""

from typing import NamedTuple

from qgap_jax.compiler.function import IndexedFunction, IRFunction, Store
from qgap_jax.compiler.ir import FLOAT, TRUE, Node, Op, apply_op, make_input, make_load
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.passes.substitution import rewrite_nodes
from qgap_jax.compiler.variables import (
    ACTION,
    PAIR,
    STATE,
    STEP,
    Buffer,
    MemorySpace,
    TableRole,
    Variable,
    VariableKind,
)


class PlanningFunctions(NamedTuple):
    """The functions that replace `Stage.LAST_BACKUP`, `Stage.BACKUP` and `Stage.SELECT`.

    Attributes:
        last_backup: returns the Q-values of one pair at the last step, and any variance.
        backup: returns those of an earlier step.
        store_step_q: stores Q in the scratch tables that `select` reads, and the variance.
        store_q: stores Q in the lane's tables.
        select: stores one state's action and value, and returns its flags and switch count.
        regression: the function of each `RegressionLoop`.
    """

    last_backup: IndexedFunction
    backup: IndexedFunction
    store_step_q: IndexedFunction
    store_q: IndexedFunction
    select: IndexedFunction
    regression: list[IndexedFunction]


def make_scratch_tables(lowered: LoweredLane) -> dict[Buffer, Buffer]:
    """Return the scratch table for each Q table, (A S,), and each buffer of next values, (S,)."""
    if lowered.planning is None:
        return {}
    _, state_count, action_count = lowered.shape
    sizes = dict.fromkeys(_list_q_tables(lowered), action_count * state_count)
    sizes |= dict.fromkeys(lowered.planning.next_values.values(), state_count)
    return {
        buffer: Buffer(f"scratch/{buffer.name}", MemorySpace.LANE, (size,), FLOAT)
        for buffer, size in sizes.items()
    }


def build_planning_functions(lowered: LoweredLane) -> PlanningFunctions:
    """Return the functions of a lane that plans, which use those of `make_scratch_tables`."""
    assert lowered.planning is not None
    next_values = lowered.planning.next_values
    scratch_tables = make_scratch_tables(lowered)
    variables = {
        store.buffer: Variable(VariableKind.INTERMEDIATE, FLOAT, index)
        for index, store in enumerate(lowered.functions[Stage.BACKUP].stores)
    }

    def load_from_scratch(node: Node, index: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.LOAD or node.buffer not in scratch_tables:
            return None
        if node.buffer.role is TableRole.Q:
            _, s, a = index
            index = (apply_op(Op.ADD, apply_op(Op.MUL, a, lowered.shape[1]), s),)
        return make_load(scratch_tables[node.buffer], index)

    def return_stored_values(stage: Stage) -> IndexedFunction:
        function = lowered.functions.get(stage, lowered.functions[Stage.BACKUP])
        stores = rewrite_nodes(function, load_from_scratch).stores
        return IRFunction({variables[store.buffer]: store.value for store in stores})

    def make_store(table: Buffer, index: tuple[Variable, ...], value: Node) -> Store:
        return Store(table, tuple(map(make_input, index)), value, TRUE)

    step_q_stores = []
    q_stores = []
    for table, variable in variables.items():
        store = make_store(table, (STEP, STATE, ACTION), make_input(variable))
        if table.role is TableRole.Q:
            q_stores.append(store)
            store = make_store(scratch_tables[table], (PAIR,), store.value)
        step_q_stores.append(store)

    select = rewrite_nodes(lowered.functions[Stage.SELECT], load_from_scratch)
    outputs = dict(select.outputs)
    value_stores = [
        make_store(scratch_tables[buffer], (STATE,), outputs.pop(variable))
        for variable, buffer in next_values.items()
    ]
    return PlanningFunctions(
        last_backup=return_stored_values(Stage.LAST_BACKUP),
        backup=return_stored_values(Stage.BACKUP),
        store_step_q=IRFunction({}, step_q_stores),
        store_q=IRFunction({}, q_stores),
        select=IRFunction(outputs, [*select.stores, *value_stores]),
        regression=[rewrite_nodes(loop.function, load_from_scratch) for loop in lowered.regression],
    )


def _list_q_tables(lowered: LoweredLane) -> list[Buffer]:
    return [table for table in lowered.tables.values() if table.role is TableRole.Q]
