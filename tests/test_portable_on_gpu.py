"""The program that the portable backend traces for a GPU, inspected without a GPU."""

import re

import jax
import jax.extend
import pytest
from helpers import SHAPE, get_small_mdp

import qgap_jax as qg
from experiments.momentum_grid_agents import GreedyUCBVI
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.lane import state_arrays
from qgap_jax.utils import jaxpr_utils
from qgap_jax.utils.jax_config import use_float64

BATCH_SIZE = 7


def iterate_equations(jaxpr):
    """Yield all equations, including those inside loops and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


@pytest.mark.parametrize(
    "agent",
    [qg.UCBHoeffding(), qg.RefinedAMB(), qg.UCBVI(), GreedyUCBVI()],
    ids=lambda agent: agent.name,
)
def test_gpu_program_has_static_loops_and_donated_state(agent):
    lane = qg.Lane(agent, get_small_mdp(), episodes=100)
    with use_float64():
        abstract_state = state_arrays.get_abstract_state(lane)
        loops = PortableBackend(lane, abstract_state, gpu=True).compile(BATCH_SIZE, 1).loops
        loop = loops[max(loops)]
        state_shapes = state_arrays.get_array_shapes(abstract_state, BATCH_SIZE)
        jitted = jax.jit(loop._flat_function, donate_argnums=loop._donated_indices)
        traced = jitted.trace(*loop._input_shapes)
        stablehlo = traced.lower(lowering_platforms=("cuda",)).as_text()

    # Nothing synchronises with the host: no dynamic loop, no branch and no callback.
    primitives = list(jaxpr_utils.collect_primitive_names(loop.jaxpr.jaxpr))
    assert not {"while", "cond"} & set(primitives)
    assert not re.search("custom_call|callback", stablehlo)
    # Loops remain for the episodes and for the totals after them. Steps are unrolled.
    assert stablehlo.count("stablehlo.while") == 2
    assert len(re.findall("tf.aliasing_output|jax.buffer_donor", stablehlo)) == len(state_shapes)
    if lane.is_step_agent:
        # Only scatters output a full table, so none is recomputed or copied.
        full_table_primitives = [
            equation.primitive.name
            for equation in iterate_equations(loop.jaxpr.jaxpr)
            if any(out.aval.shape == (BATCH_SIZE, *SHAPE) for out in equation.outvars)
        ]
        state_action_tables = [
            name
            for name, array in state_shapes.items()
            if array.shape == (BATCH_SIZE, *SHAPE) and name != "tie_keys"
        ]
        assert sorted(full_table_primitives) == ["scan", *["scatter"] * len(state_action_tables)]
        # Each read or write of a table may cost a kernel.
        assert primitives.count("scatter") < len(state_shapes)
        assert primitives.count("gather") <= 14 * SHAPE[0]
