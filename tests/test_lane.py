"""`Lane` computes the same episodes as `run`, under the user's own JAX transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import SHAPE, SMALL_BONUS_AGENTS, get_small_mdp, run_on_cpu

import qgap_jax as qg


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def run_episodes(lane, state, episode_count):
    return jax.lax.scan(lambda state, _: lane.episode(state), state, length=episode_count)


@pytest.mark.parametrize(
    ("agent", "regret"),
    [
        (SMALL_BONUS_AGENTS[2], "gaps"),
        (qg.EpsilonGreedy(epsilon=optax.linear_schedule(1.0, 0.1, 200)), "policy"),
        (qg.UCBVI(), "realised"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.extended
def test_lane_matches_run_under_jit_vmap_and_scan(agent, regret):
    mdp = get_small_mdp(3).with_noise()
    record = ["violations", "decided", "switches", "tables"]
    result = run_on_cpu(agent, mdp, 900, [4, 9], regret=regret, record=["visits", *record])
    result = result.isel(agent=0)

    def run_single_lane(lane, seed, instance):
        state, episodes = run_episodes(lane, lane.init(seed, instance), 900)
        return state.visits, episodes.regret.cumsum(), lane.records(state)

    run_all_lanes = jax.vmap(jax.vmap(run_single_lane, (None, 0, None)), (None, None, 0))
    lane = qg.Lane(agent, mdp, regret=regret, record=record)
    visits, curves, records = jax.jit(run_all_lanes)(lane, jnp.array([4, 9]), jnp.arange(3))
    np.testing.assert_array_equal(visits, result.visits)
    np.testing.assert_allclose(curves[..., result.episode.values - 1], result.regret, atol=1e-9)
    assert {"regret", "local_switches", "violations", "violating_visits", "upper"} <= set(records)
    for name, values in records.items():
        expected = result[name].isel(episode=-1, missing_dims="ignore")
        np.testing.assert_allclose(values, expected, atol=1e-9, err_msg=name)


def test_hyperparameters_can_be_vmapped():
    def compute_visits(c):
        lane = qg.Lane(qg.UCBHoeffding(c=c), get_small_mdp())
        state, _ = run_episodes(lane, lane.init(3), 500)
        return state.visits

    agents = qg.sweep(qg.UCBHoeffding, c=[0.1, 1.0])
    expected = run_on_cpu(agents, get_small_mdp(), 500, [3]).visits[:, 0, 0]
    actual = jax.jit(jax.vmap(compute_visits))(jnp.array([0.1, 1.0]))
    np.testing.assert_array_equal(actual, expected)
    assert (expected[0] != expected[1]).any()


def test_trajectory_matches_numpy_reference():
    mdp = get_small_mdp().with_noise()
    reference_agent = reference.PaperAgent("amb", SHAPE, 0.2)
    history = []
    reference.replay_episodes(
        reference_agent, mdp, 300, 5, on_episode=lambda *episode: history.append(episode)
    )
    states, actions, rewards = map(np.array, zip(*history, strict=True))

    lane = qg.Lane(SMALL_BONUS_AGENTS[3], mdp)
    state, episodes = run_episodes(lane, lane.init(5), 300)
    np.testing.assert_array_equal(episodes.states, states[:, :-1])
    np.testing.assert_array_equal(episodes.next_states, states[:, 1:])
    np.testing.assert_array_equal(episodes.actions, actions)
    np.testing.assert_array_equal(episodes.rewards, rewards)
    np.testing.assert_allclose(lane.tables(state).upper, reference_agent.upper, atol=1e-9)
    policy = [[reference_agent.act(h, s) for s in range(SHAPE[1])] for h in range(SHAPE[0])]
    np.testing.assert_array_equal(lane.policy(state), policy)


def test_optimal_initial_entries_give_an_optimal_first_policy():
    solution = qg.solve(get_small_mdp())
    lane = qg.Lane(qg.UCBHoeffding(c=0), get_small_mdp())
    state = lane.init(entries=solution.q)
    np.testing.assert_array_equal(lane.policy(state), solution.q.argmax(axis=-1))
    np.testing.assert_array_equal(state.agent.value, solution.v)
    run_episode = jax.jit(lane.episode)
    assert run_episode(state)[1].regret == 0
    assert run_episode(lane.init())[1].regret > 0
    with pytest.raises(ValueError, match=r"shapes \(3, 4, 3\), not \(4, 3\)"):
        lane.init(entries=solution.q[0])


def test_learn_receives_concrete_values_under_disable_jit():
    visits = []

    class LoggingAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            if is_logging:
                visits.append((int(step.h), float(visit.count), float(visit.reward)))
            return super().learn(entry, visit, step)

    is_logging = False
    lane = qg.Lane(LoggingAgent(), qg.MDP([[[0.25]], [[0.5]]], np.ones((2, 1, 1, 1))))
    state = jax.jit(lane.init)()
    is_logging = True
    with jax.disable_jit():
        state, _ = lane.episode(state)
        lane.episode(state)
    assert visits == [(1, 1, 0.25), (2, 1, 0.5), (1, 2, 0.25), (2, 2, 0.5)]


def test_debug_print_runs_once_per_visit(capsys):
    class PrintingAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            jax.debug.print("visit at step {}", step.h)
            return super().learn(entry, visit, step)

    lane = qg.Lane(PrintingAgent(), get_small_mdp())
    jax.block_until_ready(run_episodes(lane, lane.init(), 4))
    jax.effects_barrier()
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"visit at step {h}.0" for h in (1, 2, 3) for _ in range(4)]


def test_init_requires_float64_and_a_valid_instance():
    lane = qg.Lane(SMALL_BONUS_AGENTS[0], get_small_mdp(2))
    with jax.enable_x64(False), pytest.raises(RuntimeError, match=r"enable_x64\(True\)"):
        lane.init()
    with pytest.raises(ValueError, match="instance must be"):
        lane.init(0, 2)


def test_failure_probability_requires_episodes():
    agent = qg.AMB(failure_probability=0.1)
    with pytest.raises(TypeError, match="Pass episodes="):
        qg.Lane(agent, get_small_mdp())
    lane = qg.Lane(agent, get_small_mdp(), episodes=10)
    assert lane.agent.iota == pytest.approx(np.log(7200))
