"""An MDP from a traced seed or from traced arrays gives exactly the numbers of a concrete one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPE, get_small_mdp, run_on_cpu
from jax.sharding import PartitionSpec

import qgap_jax as qg

AGENT = qg.UCBHoeffding(c=0.2)
EPISODES = 200


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def compute_regret(mdp, instance=0, **options):
    """Return the final regret of seeds 0 to 2."""
    lane = qg.Lane(AGENT, mdp, **options)

    def run_seed(seed):
        return lane.records(lane.run_episodes(lane.init(seed, instance), EPISODES))["regret"]

    return jax.vmap(run_seed)(jnp.arange(3))


def get_expected_regret(mdp, instance=0, **options):
    return run_on_cpu(AGENT, mdp, EPISODES, 3, **options).regret.values[0, instance, :, -1]


def make_arrays():
    """Return two MDPs' arrays. The second has rewards outside [0, 1], and 2 successors a row."""
    mdp = get_small_mdp(2)
    rewards = mdp.rewards * np.reshape([1, -7], (2, 1, 1, 1))
    transitions = np.array(mdp.transitions)
    transitions[1] = qg.random_mdp(*SHAPE, successors=2).transitions
    return rewards, transitions


def test_one_jit_draws_mdps_and_gives_the_regret_of_run():
    keys = jax.random.split(jax.random.key(0), 3)
    regret = jax.jit(jax.vmap(lambda key: compute_regret(qg.random_mdp(*SHAPE, seed=key))))(keys)
    expected = [get_expected_regret(qg.random_mdp(*SHAPE, seed=key)) for key in keys]
    np.testing.assert_array_equal(regret, expected)


@pytest.mark.slow
def test_every_option_of_random_mdp_gives_the_regret_of_run():
    sample_mdp = functools.partial(qg.random_mdp, *SHAPE, 2, successors=2, stationary=True)

    def run_mdp(seed):
        return compute_regret(sample_mdp(seed).with_noise("bernoulli"), 1, regret="policy")

    expected = [
        get_expected_regret(sample_mdp(seed, noise="bernoulli"), 1, regret="policy")
        for seed in range(2)
    ]
    np.testing.assert_array_equal(jax.jit(jax.vmap(run_mdp))(jnp.arange(2)), expected)


def test_a_key_a_traced_seed_and_a_constant_under_jit_give_the_mdp_of_the_integer():
    expected = qg.random_mdp(*SHAPE, seed=5)
    key = jax.random.key(5)

    @jax.jit
    def sample_transitions(*traced_seeds):
        assert isinstance(qg.random_mdp(*SHAPE, seed=key), qg.MDP)
        return [qg.random_mdp(*SHAPE, seed=seed).transitions for seed in (5, key, *traced_seeds)]

    with jax.threefry_partitionable(False):
        samples = sample_transitions(np.int32(5), key, jax.random.PRNGKey(5))
    np.testing.assert_array_equal(samples, [expected.transitions] * 5)


def test_solve_under_shard_map_and_nested_vmap():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("seeds",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("seeds"), out_specs=PartitionSpec("seeds"))
    @jax.vmap
    @jax.vmap
    def compute_gaps(seed):
        assert qg.random_mdp(*SHAPE, seed=1).shape == SHAPE
        return qg.solve(qg.random_mdp(*SHAPE, seed=seed)).gap

    gaps = compute_gaps(np.arange(12).reshape(6, 2)).reshape(12, *SHAPE)
    expected = [qg.solve(qg.random_mdp(*SHAPE, seed=seed)).gap for seed in range(12)]
    np.testing.assert_array_equal(gaps, expected)


@pytest.mark.parametrize(
    "regret", ["gaps", *(pytest.param(x, marks=pytest.mark.slow) for x in ["policy", "realised"])]
)
def test_traced_arrays_with_zeros_and_any_rewards_give_the_regret_of_run(regret):
    rewards, transitions = make_arrays()
    initial = np.array([0, 0.25, 0, 0.75])

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def run_mdp(*arrays):
        return compute_regret(qg.MDP(*arrays), regret=regret)

    expected = [
        get_expected_regret(qg.MDP(*arrays, initial), regret=regret)
        for arrays in zip(rewards, transitions, strict=True)
    ]
    np.testing.assert_array_equal(run_mdp(rewards, transitions, initial), expected)
    # With these alone, every row is shorter than the tables' static shape.
    np.testing.assert_array_equal(
        run_mdp(rewards[[1, 1]], transitions[[1, 1]], initial)[0], expected[1]
    )


def test_traced_and_concrete_arguments_combine():
    rewards, transitions = make_arrays()
    available = np.arange(12).reshape(4, 3) % 5 > 0

    def build_tables(rewards, high):
        options = {"available": available, "discount": 0.9, "reward_range": (-7, high)}
        return qg.Lane(AGENT, qg.MDP(rewards, transitions, initial=2, **options)).environment

    actual = jax.jit(jax.vmap(build_tables))(rewards, jnp.array([1.0, 3.0]))
    expected = [build_tables(rewards[0], 1), build_tables(rewards[1], 3)]
    expected = jax.tree.map(lambda *tables: np.stack(tables), *expected)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_initial_may_be_a_traced_index():
    mdp = get_small_mdp()

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def get_initial(rewards, state):
        return qg.MDP(rewards, mdp.transitions, initial=state).initial

    np.testing.assert_array_equal(get_initial(mdp.rewards, np.array([3, 0])), np.eye(4)[[3, 0]])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="initial must sum to 1"):
        get_initial(mdp.rewards, np.array([3, 4])).block_until_ready()


@pytest.mark.parametrize(
    ("reward", "scale", "message"),
    [
        (np.nan, 1, r"rewards contains nan at \(instance, h, s, a\) = \(1, 0, 2, 1\)"),
        (-np.inf, 1, "Mark missing actions by available="),
        (0.5, 1.1, "transitions must sum to 1"),
    ],
)
def test_invalid_traced_values_raise_when_the_program_runs(reward, scale, message):
    rewards, transitions = make_arrays()
    rewards[1, 0, 2, 1] = reward
    compute_gaps = jax.jit(jax.vmap(lambda *arrays: qg.solve(qg.MDP(*arrays)).gap))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        compute_gaps(rewards, scale * transitions).block_until_ready()


def test_invalid_uses_raise_while_tracing():
    mdp = get_small_mdp()

    def assert_raises(error, message, function, argument=mdp.rewards):
        with pytest.raises(error, match=message):
            jax.eval_shape(function, argument)

    def build_mdp(rewards, **options):
        return qg.MDP(rewards, mdp.transitions, **options)

    assert_raises(ValueError, "transitions must have the shape", lambda x: build_mdp(x[:2]))
    assert_raises(TypeError, "available is a traced", lambda x: build_mdp(x, available=x > 0))
    assert_raises(TypeError, "terminal_rewards", lambda x: build_mdp(x, terminal_rewards=[1] * 4))
    assert_raises(TypeError, "use Lane", lambda x: run_on_cpu(AGENT, build_mdp(x), 10))
    assert_raises(TypeError, "stop_gradient", jax.grad(lambda x: qg.solve(build_mdp(x)).v.sum()))
    from_arrays = functools.partial(qg.MDP.from_arrays, axes="hsan", reward_axes="hsa")
    assert_raises(ValueError, "rewards is traced", lambda x: from_arrays(x, mdp.transitions))
    sample_mdp = functools.partial(qg.random_mdp, *SHAPE, None)
    assert_raises(ValueError, "seed must be an integer scalar or a key", sample_mdp, 0.5)
    with jax.enable_x64(False):
        assert_raises(RuntimeError, "requires float64", sample_mdp, 1)


@pytest.mark.slow
def test_a_gradient_with_respect_to_c_passes_a_traced_mdp():
    def compute_value(c, seed):
        lane = qg.Lane(qg.UCBHoeffding(c=c), qg.random_mdp(*SHAPE, seed=seed))
        return lane.run_episodes(lane.init(), 40).agent.entries.sum()

    expected = (compute_value(0.1 + 1e-7, 3) - compute_value(0.1 - 1e-7, 3)) / 2e-7
    assert jax.jit(jax.grad(compute_value))(0.1, 3) == pytest.approx(float(expected), rel=1e-5)


def test_only_the_features_and_the_reward_range_may_be_traced():
    mdp = qg.random_mdp(2, 3, 2, feature_dimension=3)

    def get_features(scale):
        arrays = {"features": mdp.features * scale, "reward_range": np.array([0, 4.0]) * scale}
        return qg.MDP(mdp.rewards, mdp.transitions, **arrays).features

    with jax.enable_x64(True):
        features = jax.jit(jax.vmap(get_features))(np.array([1, 0.5]))
    np.testing.assert_array_equal(features, [mdp.features, mdp.features / 2])


def test_the_error_for_a_traced_integer_names_it():
    with pytest.raises(TypeError, match="clients must be a concrete integer"):
        jax.vmap(lambda clients: qg.FedQHoeffding(clients=clients))(np.arange(2, 4))
