"""`Lane.run_episodes` equals a scan of `Lane.episode`, also under JAX transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPE, get_small_mdp, record_compilations, run_on_cpu
from jax.sharding import PartitionSpec

import qgap_jax as qg
from qgap_jax.backends.cpu import CPULaneBatch
from qgap_jax.lane import prng
from qgap_jax.lane.state import ErrorFlag

AGENT = qg.RefinedAMB(c=0.2)


class UserAgent(qg.UCBHoeffding):
    pass


class UserEpisodeAgent(qg.EpisodeAgent):
    c: float = 1.0

    def init(self, task, key):
        return jnp.zeros(task.shape)

    def act(self, state, h, s):
        return jnp.int32(state[h, s].sum()) % SHAPE[2]

    def update(self, state, episode, task, key):
        return state + self.c


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def kernel_episodes(monkeypatch):
    """Return a list that gets the number of episodes of each kernel call, over all its lanes."""
    counts = []
    run_episodes = CPULaneBatch.run_episodes

    def run_and_count(self, start_episode, sync_episodes):
        totals = run_episodes(self, start_episode, sync_episodes)
        counts.append(totals["regret"].size * (sync_episodes[-1] - start_episode))
        return totals

    monkeypatch.setattr(CPULaneBatch, "run_episodes", run_and_count)
    return counts


def loop_episodes(lane, state, episode_count):
    return jax.lax.fori_loop(0, episode_count, lambda _, state: lane.episode(state)[0], state)


def assert_trees_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_invert_lane_key_reproduces_any_key():
    keys = np.random.default_rng(0).integers(2**64, size=1000, dtype=np.uint64)
    np.testing.assert_array_equal(prng.make_lane_key(*prng.invert_lane_key(keys)), keys)


@pytest.mark.extended
def test_equals_the_plain_loop_from_an_edited_state(kernel_episodes):
    options = {"regret": "policy", "record": ["switches", "estimation_error"]}
    lane = qg.Lane(AGENT, get_small_mdp(2).with_noise("bernoulli"), **options)
    state = lane.init(seed=7, instance=1)
    state = state._replace(visits=state.visits + 2.5, episode=state.episode + 2**33)
    assert_trees_equal(lane.run_episodes(state, 500), loop_episodes(lane, state, 500))
    assert kernel_episodes == [500]

    with record_compilations() as compilations:
        lane.run_episodes(state, 77)
    assert not compilations


def test_nested_vmap_and_scan_give_the_curves_of_run(kernel_episodes):
    mdp = get_small_mdp(2)

    def compute_curve(c, instance, seed):
        lane = qg.Lane(qg.RefinedAMB(c=c), mdp)

        def run_segment(state, episode_count):
            state = lane.run_episodes(state, episode_count)
            return state, lane.records(state)["regret"]

        return jax.lax.scan(run_segment, lane.init(seed, instance), jnp.array([10, 0, 19_990]))[1]

    for in_axes in [(None, None, 0), (None, 0, None), (0, None, None)]:
        compute_curve = jax.vmap(compute_curve, in_axes)
    curves = jax.jit(compute_curve)(jnp.array([0.2, 1.0]), jnp.arange(2), jnp.arange(5))
    curves = np.asarray(curves)
    assert sum(kernel_episodes) == 20 * 20_000
    result = run_on_cpu(qg.sweep(qg.RefinedAMB, c=[0.2, 1.0]), mdp, 20_000, 5)
    np.testing.assert_array_equal(curves, result.regret.sel(episode=[10, 10, 20_000]))


@pytest.mark.extended
def test_lanes_may_differ_in_mdp_start_and_episode_count():
    lanes = [qg.Lane(AGENT, qg.random_mdp(*SHAPE, instances=2, seed=seed)) for seed in range(3)]
    stacked_lanes = jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)
    counts = jnp.array([30, 0, 7, 30])

    def run_twice(run_episodes, lane, count):
        state = run_episodes(lane, lane.init(seed=count, instance=count % 2), count)
        return run_episodes(lane, state, 50)

    states = []
    for run_episodes in (qg.Lane.run_episodes, loop_episodes):
        over_mdps = jax.vmap(functools.partial(run_twice, run_episodes), (0, None))
        states.append(jax.jit(jax.vmap(over_mdps, (None, 0)))(stacked_lanes, counts))
    assert_trees_equal(*states)


@pytest.mark.parametrize("agent", [AGENT, UserAgent()], ids=["built-in", "verified"])
@pytest.mark.extended
def test_shard_map_gives_the_visits_of_run(agent):
    lane = qg.Lane(agent, get_small_mdp())
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("seeds",))
    specs = PartitionSpec("seeds")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs)
    @jax.vmap
    def count_visits(seed):
        return lane.run_episodes(lane.init(seed), 300).visits

    visits = np.asarray(count_visits(np.arange(6)))
    np.testing.assert_array_equal(visits, run_on_cpu(agent, get_small_mdp(), 300, 6).visits[0, 0])


def test_gradient_matches_finite_differences():
    mdp = get_small_mdp()

    def compute_value(c):
        lane = qg.Lane(qg.UCBHoeffding(c=c), mdp)
        return lane.run_episodes(lane.init(), 40).agent.entries.sum()

    expected = (compute_value(0.1 + 1e-7) - compute_value(0.1 - 1e-7)) / 2e-7
    assert jax.jit(jax.grad(compute_value))(0.1) == pytest.approx(float(expected), rel=1e-5)


def test_indices_out_of_range_set_the_error_flag_of_only_their_lanes():
    lane = qg.Lane(AGENT, get_small_mdp())

    @jax.jit
    @jax.vmap
    def run_lane(instance, action):
        state = lane.init()
        agent = state.agent._replace(policy=state.agent.policy.at[1].set(action))
        return lane.run_episodes(state._replace(instance=instance, agent=agent), 100)

    state = run_lane(np.int32([0, 1, -(2**30), 0, 0]), np.int32([2, 0, 0, 3, -1]))
    assert state.tally.faults[:, 0].tolist() == [0] + [ErrorFlag.OUT_OF_RANGE] * 4
    assert state.episode.tolist() == [100, 0, 0, 0, 0]


def test_invalid_arguments_are_rejected():
    lane = qg.Lane(AGENT, get_small_mdp())
    state = lane.init()
    with pytest.raises(TypeError, match=r"state.visits must be float64\[3, 4, 3\], not"):
        lane.run_episodes(state._replace(visits=state.visits[:2]), 1)
    with pytest.raises(TypeError, match="state must come from this lane"):
        lane.run_episodes(state._replace(tie_keys=None), 1)
    with pytest.raises(ValueError, match="episode_count"):
        lane.run_episodes(state, -1)
    with pytest.raises(TypeError, match="episode_count must be an integer scalar"):
        jax.jit(lane.run_episodes)(state, 2.5)


@pytest.mark.extended
def test_a_wrong_kernel_of_a_user_agent_is_replaced_by_plain_jax(monkeypatch):
    lane = qg.Lane(UserAgent(), get_small_mdp())
    expected = loop_episodes(lane, lane.init(), 1000)
    assert_trees_equal(lane.run_episodes(lane.init(), 1000), expected)
    run_episodes = CPULaneBatch.run_episodes

    def skip_late_episodes(self, start_episode, sync_episodes):
        return run_episodes(self, start_episode, [max(start_episode, min(sync_episodes[0], 500))])

    monkeypatch.setattr(CPULaneBatch, "run_episodes", skip_late_episodes)
    with pytest.warns(UserWarning, match="different values of"):
        actual = jax.block_until_ready(lane.run_episodes(lane.init(), 1000))
    assert_trees_equal(actual, expected)


@pytest.mark.slow
def test_verification_samples_lanes_of_nested_vmaps_and_mapped_mdps(kernel_episodes, monkeypatch):
    @jax.jit
    @jax.vmap
    def count_visits(mdp_seed):
        lane = qg.Lane(UserAgent(), qg.random_mdp(*SHAPE, instances=2, seed=mdp_seed))
        run_seed = jax.vmap(lambda seed: lane.run_episodes(lane.init(seed, seed % 2), 1000).visits)
        return run_seed(jnp.arange(20))

    expected = np.asarray(count_visits(jnp.arange(3)))
    # Besides the 60 lanes, 8 run 2 episodes from their first state and from their last.
    assert sum(kernel_episodes) == 60 * 1000 + 8 * 2 * 2
    result = run_on_cpu(UserAgent(), qg.random_mdp(*SHAPE, instances=2, seed=2), 1000, 20)
    np.testing.assert_array_equal(expected[2, 1::2], result.visits[0, 1, 1::2])

    monkeypatch.setattr(CPULaneBatch, "run_episodes", lambda *_: None)
    with pytest.warns(UserWarning, match="different values of"):
        actual = np.asarray(count_visits(jnp.arange(3)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "agent_class", [UserEpisodeAgent, pytest.param(UserAgent, marks=pytest.mark.slow)]
)
def test_eager_calls_of_a_user_agent_compile_once(agent_class):
    def run_eagerly(c, episode_count):
        lane = qg.Lane(agent_class(c=c), get_small_mdp())
        state = lane.init()
        with record_compilations() as compilations:
            state = lane.run_episodes(state, episode_count)
        assert state.episode == episode_count
        return compilations

    run_eagerly(0.1, 10)
    assert not run_eagerly(0.2, 20)


def test_an_agent_that_closes_over_a_traced_value_runs_in_plain_jax():
    mdp = get_small_mdp()

    def compute_visits(run_episodes, rate):
        class ClosureAgent(qg.UCBHoeffding):
            def learn(self, entry, visit, step):
                return entry + rate * (visit.reward + visit.next_value - entry)

        lane = qg.Lane(ClosureAgent(), mdp)
        return run_episodes(lane, lane.init(), 200).visits

    with pytest.warns(UserWarning, match="plain JAX.*traced value"):
        actual = jax.jit(functools.partial(compute_visits, qg.Lane.run_episodes))(0.5)
    np.testing.assert_array_equal(actual, compute_visits(loop_episodes, 0.5))


@pytest.mark.parametrize(
    ("agent", "kernel_episode_count"),
    [(qg.UCBVI(), 100), (UserEpisodeAgent(), 0)],
    ids=["planning", "episode"],
)
@pytest.mark.extended
def test_other_kinds_of_agent_give_the_visits_of_run(agent, kernel_episode_count, kernel_episodes):
    lane = qg.Lane(agent, get_small_mdp())
    visits = np.asarray(jax.jit(lane.run_episodes)(lane.init(), 100).visits)
    assert sum(kernel_episodes) == kernel_episode_count
    expected = run_on_cpu(agent, get_small_mdp(), 100, 1).visits[0, 0, 0]
    np.testing.assert_array_equal(visits, expected)


@pytest.mark.extended
def test_an_array_that_is_modified_in_place_leaves_no_stale_program():
    weights = [np.full(SHAPE[0], 0.1)]

    class WeightedAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            return jnp.asarray(weights[0])[step.h.astype(int) - 1] * super().bonus(t, step)

    def count_visits(seed_count):
        lane = qg.Lane(WeightedAgent(), get_small_mdp(), ties="first")
        run_seed = jax.vmap(lambda seed: lane.run_episodes(lane.init(seed), 200).visits)
        return np.asarray(run_seed(jnp.arange(seed_count)))[0]

    expected = count_visits(1)
    weights[0] *= 50
    weights[0] = np.full(SHAPE[0], 0.1)
    np.testing.assert_array_equal(count_visits(2), expected)


def test_a_float32_hyperparameter_is_converted_to_float64():
    lane = qg.Lane(qg.RefinedAMB(c=jnp.float32(0.1)), get_small_mdp())
    state = lane.init()
    assert_trees_equal(lane.run_episodes(state, 20), loop_episodes(lane, state, 20))


def test_a_subclass_of_lane_keeps_its_own_episode():
    class IdleLane(qg.Lane):
        def episode(self, state):
            return state._replace(episode=state.episode + 1), None

    lane = IdleLane(AGENT, get_small_mdp())
    state = lane.run_episodes(lane.init(), 5)
    assert (state.episode, state.visits.sum()) == (5, 0)
