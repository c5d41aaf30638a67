"""The passes that the LLVM and CUDA targets share."""

import numpy as np
import pytest

from qgap_jax.compiler import ir
from qgap_jax.compiler.cuda import layout as cuda_layout
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.function import IRFunction, Store
from qgap_jax.compiler.ir import BOOL, FLOAT, INDEX, Op, apply_op, make_constant
from qgap_jax.compiler.llvm import layout as llvm_layout
from qgap_jax.compiler.passes.bit_packing import pack_rows
from qgap_jax.compiler.passes.hoisting import Hoister, HoistingPolicy
from qgap_jax.compiler.passes.substitution import rewrite_nodes, substitute_nodes
from qgap_jax.compiler.variables import STATE, STEP, Buffer, MemorySpace, Variable, VariableKind

H = ir.make_input(STEP)
S = ir.make_input(STATE)
OUTPUT = Variable(VariableKind.INTERMEDIATE, INDEX)
PACKING_POLICIES = [llvm_layout.PACKING_POLICY, cuda_layout.PACKING_POLICY]


def make_row_stores(row):
    table = Buffer("flags", MemorySpace.LANE, (1, 1, len(row)), BOOL)
    return [
        Store(table, (H, S, make_constant(a, INDEX)), make_constant(flag, BOOL), ir.TRUE)
        for a, flag in enumerate(row)
    ]


def test_substitution_folds_constants_and_removes_dead_stores():
    table = Buffer("table", MemorySpace.LANE, (3,), FLOAT)
    store = Store(table, (H,), make_constant(1, FLOAT), apply_op(Op.LT, H, 2))
    function = IRFunction({OUTPUT: apply_op(Op.ADD, H, 1)}, [store])
    result = substitute_nodes(function, {H: make_constant(2, INDEX)})
    assert result.outputs[OUTPUT].value == 3
    assert not result.stores


@pytest.mark.parametrize("can_hoist_loops", [False, True])
def test_hoisting_moves_maximal_subgraphs_and_follows_loop_policy(can_hoist_loops):
    square = apply_op(Op.MUL, H, H)
    (loop_result,) = ir.make_loop(
        [square], lambda carry: (apply_op(Op.LT, *carry, 9), [apply_op(Op.ADD, *carry, 1)])
    )
    function = IRFunction({OUTPUT: apply_op(Op.ADD, loop_result, S)})
    hoister = Hoister(VariableKind.INVARIANT, HoistingPolicy(can_hoist_loops, False))
    remainder = hoister.hoist_from(function, lambda node: not node.depends_on(VariableKind.STATE))
    ((variable, hoisted),) = hoister.build_function().outputs.items()
    assert hoisted is (loop_result if can_hoist_loops else square)
    assert remainder.outputs[OUTPUT].dependencies == {variable, STATE}


@pytest.mark.parametrize("policy", PACKING_POLICIES)
@pytest.mark.parametrize("action_count", [3, 32, 70])
def test_packed_row_is_read_back_at_a_computed_index(policy, action_count):
    row = np.random.default_rng(action_count).random(action_count) < 0.5
    stores = make_row_stores(row)
    action = ir.make_input(Variable(VariableKind.TRANSITION, INDEX))
    output = Variable(VariableKind.INTERMEDIATE, BOOL)
    function = IRFunction({output: ir.make_load(stores[0].buffer, (H, S, action))}, stores)
    packed = pack_rows(function, policy)
    words = [store.value.value for store in packed.stores]

    def read_word(node, operands):
        return make_constant(words[operands[2].value], node.dtype) if node.op is Op.LOAD else None

    for a, expected in enumerate(row):
        at_action = substitute_nodes(packed, {action: make_constant(a, INDEX)})
        assert rewrite_nodes(at_action, read_word).outputs[output].value == expected


@pytest.mark.parametrize("policy", PACKING_POLICIES)
def test_store_to_part_of_a_packed_row_is_unsupported(policy):
    with pytest.raises(UnsupportedProgramError, match="part of a row"):
        pack_rows(IRFunction({}, make_row_stores([True, False])[:1]), policy)
