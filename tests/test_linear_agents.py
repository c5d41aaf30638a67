"""`LinearAgent`: its CPU kernel against the portable backend, and custom agents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_on_cpu
from jax.sharding import PartitionSpec
from test_cpu_backends import assert_matches_portable, sample_mdp

import qgap_jax as qg
from qgap_jax.backends import cpu
from qgap_jax.lane.state import ErrorFlag

RECORD = ["tables", "quantities"]
extended = pytest.mark.extended


class IntervalAgent(qg.LinearAgent):
    """Acts on an upper bound, and bootstraps from the centre of the interval."""

    c: float = 0.3

    def backup(self, fit, step):
        width = self.c * jnp.sqrt(fit.variance)
        return {"upper": fit.prediction + width, "lower": fit.prediction - width}

    def priority(self, q):
        return q["upper"]

    def value(self, best, step):
        return jnp.minimum((best["upper"] + best["lower"]) / 2, step.remaining)

    def quantities(self, variance, q):
        return {"squared_width": 4 * self.c**2 * variance}


def sample_linear_mdp(shape, d):
    rng = np.random.default_rng(shape)
    mdp = sample_mdp(rng, shape)
    features = rng.uniform(-0.3, 1, (mdp.instances, *shape[1:], d)) / d**0.5
    return mdp.with_features(features, check_linearity=False)


@pytest.mark.parametrize(
    ("agent", "shape", "d", "lane_count", "vector_width", "options"),
    [
        (IntervalAgent(), (3, 5, 3), 5, 19, 4, {"record": "switches"}),
        pytest.param(
            qg.LSVIUCB(c=0.002), (2, 50, 3), 51, 3, 8, {"regret": "policy"}, marks=extended
        ),
        pytest.param(qg.LSVIUCB(ridge=1e-6), (1, 1, 2), 1, 2, 4, {"ties": "first"}, marks=extended),
    ],
    ids=["custom", "loops over blocks", "one feature"],
)
def test_cpu_kernel_matches_portable_backend_bit_for_bit(
    agent, shape, d, lane_count, vector_width, options, monkeypatch
):
    monkeypatch.setattr(cpu, "get_vector_width", lambda: vector_width)
    lane = qg.Lane(agent, sample_linear_mdp(shape, d), **options)
    assert_matches_portable(cpu.LLVMBackend, lane, lane_count, 101)


@extended
def test_quantities_receive_the_variances():
    result = run_on_cpu(IntervalAgent(), sample_linear_mdp((2, 3, 2), 3), 20, 1, record=RECORD)
    np.testing.assert_allclose(result.squared_width, (result.upper - result.lower) ** 2)


@pytest.mark.parametrize(("states", "actions", "d"), [(3000, 2, 3), (2, 1, 2100), (2, 200, 16)])
@extended
def test_sizes_beyond_the_unrolling_limit_run_in_the_kernel(states, actions, d):
    features = np.random.default_rng(0).uniform(0, d**-0.5, (states, actions, d))
    mdp = qg.random_mdp(2, states, actions, successors=2).with_features(
        features, check_linearity=False
    )
    assert run_on_cpu(qg.LSVIUCB(), mdp, 3, 1).backend == "cpu-kernel"


@extended
def test_episodes_pass_the_type_check_of_shard_map():
    mdp = qg.random_mdp(2, 20, 2, feature_dimension=18)
    agent = qg.LSVIUCB(c=0.01)
    mesh = jax.make_mesh((1,), ("seeds",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("seeds"), out_specs=PartitionSpec("seeds"))
    @jax.vmap
    def count_visits(seed):
        state, _ = jax.lax.scan(lambda state, _: lane.episode(state), lane.init(seed), length=20)
        return lane.run_episodes(state, 30).visits

    with jax.enable_x64(True):
        lane = qg.Lane(agent, mdp)
        visits = jax.jit(count_visits)(np.arange(2))
    np.testing.assert_array_equal(visits, run_on_cpu(agent, mdp, 50, 2).visits[0, 0])


@extended
def test_a_state_with_a_negative_episode_does_not_run():
    """The kernel would plan without an update, and so read the state's own sample."""
    with jax.enable_x64(True):
        lane = qg.Lane(qg.LSVIUCB(), qg.random_mdp(2, 3, 2, feature_dimension=2))
        state = lane.run_episodes(lane.init()._replace(episode=jnp.int64(-2)), 3)
    assert (state.tally.faults == ErrorFlag.OUT_OF_RANGE).all() and not state.visits.any()


def test_overridden_setup_methods_do_not_hide_invalid_settings():
    class CarelessAgent(qg.LSVIUCB):
        def __post_init__(self):
            pass

        def resolve(self, task, episodes):
            return self if episodes > 1 else None

    mdp = qg.random_mdp(2, 3, 2, feature_dimension=2)
    with pytest.raises(ValueError, match="ridge"):
        qg.run(CarelessAgent(ridge=0), mdp, 10)
    with pytest.raises(ValueError, match="needs an MDP with features"):
        qg.run(CarelessAgent(), qg.river_swim(), 10)
    with pytest.raises(TypeError, match=r"resolve\(\) must return an agent"):
        qg.run(CarelessAgent(), mdp, 1)
    with pytest.warns(match="does not set iota"):
        qg.Lane(CarelessAgent(failure_probability=0.1), mdp, episodes=10)


@extended
def test_gradient_matches_finite_differences():
    mdp = qg.random_mdp(2, 3, 2, feature_dimension=3)

    def sum_q(parameters):
        lane = qg.Lane(qg.LSVIUCB(c=parameters[0], ridge=parameters[1]), mdp)
        state, _ = jax.lax.scan(lambda state, _: lane.episode(state), lane.init(0), length=10)
        return lane.tables(state).upper.sum()

    with jax.enable_x64(True):
        evaluate = jax.jit(jax.value_and_grad(sum_q))
        point = np.array([0.05, 0.7])
        differences = [evaluate(point + x)[0] - evaluate(point - x)[0] for x in 1e-6 * np.eye(2)]
        np.testing.assert_allclose(evaluate(point)[1], np.array(differences) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({}, NotImplementedError, r"must define backup\(self, fit, step\)"),
        ({"backup": lambda self, fit, step: jnp.ones(3)}, TypeError, r"backup\(\)"),
        (
            {"backup": lambda self, fit, step: 1.0, "value": lambda self, q, step: (q, q)},
            TypeError,
            r"value\(\)",
        ),
    ],
    ids=["missing backup", "vector backup", "several values"],
)
def test_error_names_the_invalid_method(methods, error, message):
    agent = type("Invalid", (qg.LinearAgent,), methods)()
    with pytest.raises(error, match=message):
        qg.run(agent, qg.random_mdp(2, 3, 2, feature_dimension=2), 10)
