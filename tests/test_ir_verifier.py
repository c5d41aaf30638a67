"""The verifier rejects malformed IR, and runs after lowering and after each target's passes."""

import collections

import pytest
from helpers import get_small_mdp

import qgap_jax as qg
from qgap_jax.compiler import ir, lane_lowering, verifier
from qgap_jax.compiler.cuda import staging
from qgap_jax.compiler.errors import InvalidIRError, UnsupportedProgramError
from qgap_jax.compiler.function import AddressedStore, IRFunction, Store
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, TRUE, WORD, Node, Op
from qgap_jax.compiler.llvm import loop_fission
from qgap_jax.compiler.llvm.layout import CPULayout
from qgap_jax.compiler.rules.registry import RULES
from qgap_jax.compiler.rules.values import map_nodes
from qgap_jax.compiler.variables import EPISODE, STEP, Buffer, MemorySpace, Variable, VariableKind
from qgap_jax.compiler.verifier import Signature, verify_function
from qgap_jax.lane import state_arrays
from qgap_jax.lane.state import LaneState
from qgap_jax.utils.jax_config import use_float64

H = ir.make_input(STEP)
X = ir.make_input(Variable(VariableKind.HYPERPARAMETER, FLOAT))
TABLE = Buffer("table", MemorySpace.LANE, (3,), FLOAT)
SCRATCH = Buffer("scratch", MemorySpace.SCRATCH, (3,), FLOAT)
SIGNATURE = Signature(
    [VariableKind.STEP, VariableKind.HYPERPARAMETER], [MemorySpace.LANE], can_store=True
)


def verify_node(node):
    function = IRFunction({Variable(VariableKind.INTERMEDIATE, node.dtype): node})
    verify_function("test", function, SIGNATURE)


def make_loop(compute_next):
    (result,) = ir.make_loop(
        [X], lambda carry: (ir.apply_op(Op.LT, *carry, 9), [compute_next(*carry)])
    )
    return result


def lower_agent(agent):
    lane = qg.Lane(agent, get_small_mdp())
    with use_float64():
        return lane_lowering.lower_lane(lane, state_arrays.get_abstract_state(lane))


VALID_LOOP = make_loop(lambda x: ir.apply_op(Op.ADD, x, 1))
(WHILE_NODE,) = VALID_LOOP.operands


def test_every_op_has_a_specification():
    assert verifier._OP_SPECS.keys() == set(Op)


def test_valid_function_is_accepted():
    value = ir.apply_op(Op.ADD, ir.make_load(TABLE, [H]), VALID_LOOP)
    verify_function("test", IRFunction({STEP: H}, [Store(TABLE, (H,), value, TRUE)]), SIGNATURE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node(Op.ADD, FLOAT, (X,), None), "1 operands, expected 2"),
        (Node(Op.ADD, FLOAT, (X, H), None), r"invalid types, with operands \(float64, int32\)"),
        (Node(Op.ADD, INDEX, (X, X), None), "invalid types"),
        (Node(Op.LT, FLOAT, (X, X), None), "invalid types"),
        (Node(Op.AND, FLOAT, (X, X), None), "invalid types"),
        (Node(Op.SQRT, INDEX, (H,), None), "invalid types"),
        (Node(Op.SELECT, FLOAT, (H, X, X), None), "invalid types"),
        (Node(Op.CONVERT, BOOL, (X,), None), "invalid types"),
        (Node(Op.BITCAST, INDEX, (X,), None), "invalid types"),
        (Node(Op.INPUT, FLOAT, (), STEP), "invalid types"),
        (Node(Op.CONSTANT, FLOAT, (), ir.ConstantBits(b"1234")), "invalid types"),
        (Node(Op.CALL, FLOAT, (H,), ir.LibraryFunction("sin")), "invalid types"),
        (Node(Op.LOAD_ADDRESS, WORD, (H, H), ir.Displacement(0)), "invalid types"),
        (Node(Op.CALL, FLOAT, (X,), "sin"), "attribute of type LibraryFunction"),
        (Node(Op.NEG, FLOAT, (X,), ir.Displacement(0)), "attribute of type NoneType"),
        (ir.make_load(TABLE, [H, H]), r"2 indices for a buffer of shape \(3,\)"),
        (ir.make_load(TABLE, [X]), "index of dtype float64"),
        (ir.make_load(TABLE, [ir.make_constant(3, INDEX)]), "index 3 for an axis of size 3"),
        (ir.make_load(SCRATCH, [H]), "memory space SCRATCH"),
        (ir.make_input(EPISODE), "kind EPISODE"),
        (make_loop(lambda x: H), "invalid types"),
        (ir.split_loop_operands(WHILE_NODE).condition, "carry outside the loop"),
        (ir.apply_op(Op.NOT, WHILE_NODE), "uses a loop as a value"),
        (Node(Op.LOOP_RESULT, FLOAT, (WHILE_NODE,), ir.LoopSlot(ir.LoopId(), 0)), "invalid types"),
    ],
)
def test_malformed_node_is_rejected(node, message):
    with pytest.raises(InvalidIRError, match=message):
        verify_node(node)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (IRFunction({STEP: X}), "output step_0 has dtype float64, expected int32"),
        (IRFunction({}, [Store(TABLE, (H,), H, TRUE)]), "writes int32 to 'table'"),
        (IRFunction({}, [Store(TABLE, (H,), X, H)]), "condition of dtype int32"),
        (IRFunction({}, [Store(TABLE, (), X, TRUE)]), "0 indices"),
        (IRFunction({}, [Store(SCRATCH, (H,), X, TRUE)]), "memory space SCRATCH"),
        (IRFunction({}, [AddressedStore(H, 0, X, TRUE)]), "not uint64"),
    ],
)
def test_malformed_output_or_store_is_rejected(function, message):
    with pytest.raises(InvalidIRError, match=message):
        verify_function("test", function, SIGNATURE)


def test_store_is_rejected_in_read_only_function():
    function = IRFunction({}, [Store(TABLE, (H,), X, TRUE)])
    with pytest.raises(InvalidIRError, match="can_store=False"):
        verify_function("test", function, SIGNATURE._replace(can_store=False))


def test_attribute_of_another_op_is_an_error():
    with pytest.raises(InvalidIRError, match="no attribute of type Buffer"):
        _ = X.buffer


def test_faulty_rule_is_an_internal_error_after_lowering(monkeypatch):
    def lower_sqrt(context, operand):
        return map_nodes(lambda x: ir.make_node(Op.SQRT, x.dtype, (x, x)), operand)

    monkeypatch.setitem(RULES, "sqrt", RULES["sqrt"]._replace(lower=lower_sqrt))
    with pytest.raises(InvalidIRError, match=r"'update'.*SQRT") as error:
        lower_agent(qg.UCBHoeffding())
    assert not isinstance(error.value, UnsupportedProgramError)


def test_value_hoisted_too_early_is_rejected_on_both_targets(monkeypatch):
    lowered = lower_agent(qg.UCBHoeffding())
    monkeypatch.setattr(loop_fission, "is_invariant", lambda node: True)
    with pytest.raises(InvalidIRError, match="'invariants'"):
        loop_fission.split_loops(lowered, CPULayout(lowered))
    monkeypatch.setattr(staging, "_is_invariant", lambda node: True)
    with pytest.raises(InvalidIRError, match="'compute_invariants'"):
        staging.split_stages(lowered)


def test_stage_that_returns_another_structure_is_rejected(monkeypatch):
    reset_episode = qg.Lane.reset_episode
    monkeypatch.setattr(qg.Lane, "reset_episode", lambda *args: tuple(reset_episode(*args)))
    with pytest.raises(InvalidIRError, match="reset stage returns"):
        lower_agent(qg.UCBHoeffding())


def test_table_without_a_role_is_rejected():
    lane = qg.Lane(qg.UCBHoeffding(), get_small_mdp())
    with use_float64():
        state = state_arrays.get_abstract_state(lane)
        extended_state = collections.namedtuple("LaneState", [*LaneState._fields, "new_table"])
        with pytest.raises(ValueError, match="LaneState"):
            lane_lowering.lower_lane(lane, extended_state(*state, state.visits))
