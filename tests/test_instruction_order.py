"""The reorderings of the CPU kernel's instructions."""

import numpy as np
import pytest

from qgap_jax.compiler import ir
from qgap_jax.compiler.ir import FLOAT, Op, apply_op
from qgap_jax.compiler.llvm.instruction_order import interleave_chains, shorten_lifetimes
from qgap_jax.compiler.scheduling import list_members, list_prerequisites, schedule_nodes
from qgap_jax.compiler.variables import Variable, VariableKind


def make_inputs(count):
    return [ir.make_input(Variable(VariableKind.INTERMEDIATE, FLOAT, i)) for i in range(count)]


def schedule_roots(roots):
    return schedule_nodes(roots, lambda node: not node.operands)


def count_registers(items):
    """Return the largest number of results that are still to be read."""
    last_reads = {operand: i for i, item in enumerate(items) for operand in item.operands}
    return max(sum(last_reads.get(x, 0) > i for x in items[: i + 1]) for i in range(len(items)))


@pytest.mark.parametrize("reorder", [interleave_chains, shorten_lifetimes])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_graph_keeps_its_operations_and_dependencies(reorder, seed):
    rng = np.random.default_rng(seed)
    nodes = make_inputs(5)
    for _ in range(1500):
        x, y = (nodes[-int(rng.integers(1, min(len(nodes), 40)))] for _ in range(2))
        if rng.random() < 0.05:
            nodes += ir.make_branch(apply_op(Op.LT, x, y), [x, y], [y, apply_op(Op.NEG, x)])
        else:
            nodes.append(apply_op(rng.choice([Op.ADD, Op.MUL, Op.DIV]), x, y))
    items = schedule_roots(nodes[::-1])
    order = reorder(items)
    assert order != items and len(order) == len(items) and set(order) == set(items)
    computed = set(make_inputs(5))
    for item in order:
        assert all(computed.issuperset(list_prerequisites(node)) for node in list_members(item))
        computed.update(list_members(item))


def test_two_sums_over_the_same_terms_keep_no_terms():
    *inputs, first, second = make_inputs(22)
    terms = [apply_op(Op.SQRT, x) for x in inputs]
    for term in terms:
        first = apply_op(Op.ADD, first, term)
        second = apply_op(Op.SUB, second, term)
    items = schedule_roots([first, second])
    assert count_registers(items) > 20 and count_registers(shorten_lifetimes(items)) <= 3


def test_independent_chains_alternate():
    chains = make_inputs(2)
    for _ in range(150):
        chains = [apply_op(Op.SQRT, x) for x in chains]
    order = interleave_chains(schedule_roots(chains))
    assert all(
        later.operands[0] is earlier for earlier, later in zip(order, order[2:], strict=False)
    )
