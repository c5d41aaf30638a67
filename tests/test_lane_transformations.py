"""`Lane` accepts keys and traced indices, and composes with `shard_map` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPE, get_small_mdp
from jax.sharding import PartitionSpec

import qgap_jax as qg
from qgap_jax.cli.agent_config import get_built_in_agents
from qgap_jax.lane.state import ErrorFlag


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.extended
def test_init_accepts_a_key():
    lane = qg.Lane(qg.UCBHoeffding(), get_small_mdp(), ties="first")
    get_stream = jax.jit(lambda seed: lane.init(seed).stream)
    seed = 2**40 + 7
    assert get_stream(jax.random.key(seed)) == get_stream(seed) != get_stream(7)
    assert get_stream(jax.random.PRNGKey(seed)) == get_stream(seed)
    assert lane.init(np.asarray(jax.random.PRNGKey(seed))).stream == get_stream(seed)
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
    assert len(set(jax.vmap(get_stream)(keys).tolist())) == 5
    with pytest.raises(ValueError, match="seed has 5 keys"):
        lane.init(keys)


def test_a_lane_that_was_truncated_to_32_bits_is_rejected():
    lane = qg.Lane(qg.UCBHoeffding(), get_small_mdp(), ties="first")
    state = lane.init()
    with jax.enable_x64(False):
        truncated_lane = jax.tree.map(jnp.asarray, lane)
    for call in (
        truncated_lane.init,
        lambda: truncated_lane.episode(state),
        lambda: truncated_lane.run_episodes(state, 1),
    ):
        with pytest.raises(RuntimeError, match="truncated to 32 bits"):
            call()


def test_a_traced_instance_out_of_range_sets_the_error_flag():
    lane = qg.Lane(qg.UCBHoeffding(), get_small_mdp(2), ties="first")
    state = jax.jit(jax.vmap(lane.init, (None, 0)))(0, jnp.array([0, 1, 2, -1, 2**32]))
    assert state.tally.faults[:, 0].tolist() == [0, 0] + [ErrorFlag.OUT_OF_RANGE] * 3
    assert state.instance.tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("agent_class", get_built_in_agents().values(), ids=lambda cls: cls.name)
def test_episodes_pass_the_type_check_of_shard_map(agent_class):
    mdp = qg.random_mdp(*SHAPE, noise="bernoulli", feature_dimension=3)
    lane = qg.Lane(agent_class(), mdp, regret="policy", record="switches", episodes=10)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("seeds",))

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("seeds"), out_specs=PartitionSpec("seeds"))
    def compute_regret(seeds):
        state, _ = jax.lax.scan(lambda state, _: lane.episode(state), lane.init(seeds[0]), length=3)
        return lane.records(state)["regret"][None]

    assert jax.eval_shape(compute_regret, np.arange(3)).shape == (3,)


@pytest.mark.parametrize(
    ("agent_class", "options"),
    [
        (qg.UCBAdvantage, {}),
        (qg.MVP, {}),
        pytest.param(qg.QEarlySettled, {}, marks=pytest.mark.slow),
        pytest.param(qg.StrongEuler, {}, marks=pytest.mark.slow),
        pytest.param(qg.UCBVI, {"bonus": "bernstein"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.extended
def test_gradient_of_a_variance_bonus_matches_finite_differences(agent_class, options):
    mdp = get_small_mdp()

    def sum_upper_bounds(c):
        lane = qg.Lane(agent_class(c=c, **options), mdp, episodes=60)
        state, _ = jax.lax.scan(lambda state, _: lane.episode(state), lane.init(), length=60)
        return lane.tables(state).upper.sum()

    compute_value_and_gradient = jax.jit(jax.value_and_grad(sum_upper_bounds))
    c = 0.01
    step = 1e-8
    _, gradient = compute_value_and_gradient(c)
    difference = compute_value_and_gradient(c + step)[0] - compute_value_and_gradient(c - step)[0]
    assert gradient > 0
    assert float(gradient) == pytest.approx(float(difference) / (2 * step), rel=1e-4)
