"""An agent receives the reward of the transition that was sampled."""

import jax
import numpy as np
import pytest
from helpers import run_on_cpu

import qgap_jax as qg
from qgap_jax.cli.experiment import Experiment


def sample_episodes(mdp, episode_count=3000):
    with jax.enable_x64(True):
        lane = qg.Lane(qg.EpsilonGreedy(epsilon=1), mdp)
        episodes = jax.lax.scan(
            lambda state, _: lane.episode(state), lane.init(), length=episode_count
        )[1]
    return lane, jax.device_get(episodes)


def make_mdp():
    rng = np.random.default_rng(0)
    rewards = rng.uniform(-2, 5, (3, 2, 3))
    transitions = rng.dirichlet(np.ones(3), (3, 2))
    return rewards, qg.MDP.from_arrays(
        rewards, transitions, axes="san", reward_axes="san", horizon=4
    )


def test_the_reward_is_that_of_the_next_state():
    rewards, mdp = make_mdp()
    lane, episodes = sample_episodes(mdp)
    expected = rewards[episodes.states, episodes.actions, episodes.next_states]
    np.testing.assert_allclose(episodes.rewards, (expected - rewards.min()) / np.ptp(rewards))
    counts = np.zeros(rewards.shape)
    np.add.at(counts, (episodes.states, episodes.actions, episodes.next_states), 1)
    frequencies = counts / counts.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(frequencies, mdp.transitions[0], atol=0.05)
    assert lane.task.noisy and not qg.Lane(lane.agent, mdp.with_mean_rewards()).task.noisy


def test_frozen_lake_reward_is_0_or_1_when_hole_and_goal_both_terminate():
    pytest.importorskip("gymnasium")
    _, episodes = sample_episodes(qg.from_gymnasium("FrozenLake-v1", 1, desc=["HSG", "FFF"]))
    assert set(episodes.rewards.flat) == {0, 1}
    moves_down = episodes.actions == 1  # which slips to the hole and to the goal with 1/3 each
    assert episodes.rewards[moves_down].mean() == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("agent", [qg.RefinedAMB(c=0.1), qg.UCBVI()], ids=lambda agent: agent.name)
@pytest.mark.extended
def test_realised_regret_uses_the_transition_rewards(agent):
    rewards, mdp = make_mdp()
    with jax.enable_x64(True):
        lane = qg.Lane(agent, mdp)
        episodes = jax.lax.scan(lambda state, _: lane.episode(state), lane.init(), length=200)[1]
    states, actions, next_states = jax.device_get(
        (episodes.states, episodes.actions, episodes.next_states)
    )
    expected = qg.solve(mdp).v[0, states[:, 0]].sum() - rewards[states, actions, next_states].sum()
    result = run_on_cpu(agent, mdp, 200, 1, regret="realised")
    assert result.regret[0, 0, 0, -1].item() == pytest.approx(expected)


LAKE_TABLE = '[[mdp]]\nkind = "gymnasium"\nenv = "FrozenLake-v1"\nhorizon = {}\n'


def list_reward_models(tmp_path, tables, stored=()):
    """Return whether each job has transition rewards, and the jobs' descriptions."""
    path = tmp_path / "experiment.toml"
    path.write_text(f'episodes = 5\nagents = ["ucb-hoeffding"]\n{tables}')
    jobs = Experiment(path, stored).build_jobs().values()
    return [job.mdp.outcomes is not None for job in jobs], [job.description for job in jobs]


def test_directory_may_contain_both_reward_models(tmp_path):
    tables = LAKE_TABLE.format(8) + "mean_rewards = true\n" + LAKE_TABLE.format(8)
    _, stored = list_reward_models(tmp_path, tables)
    for stored_runs in (stored, stored[:1]):
        assert list_reward_models(tmp_path, tables, stored_runs)[0] == [False, True]


def test_mdp_added_to_a_run_with_mean_rewards_also_uses_mean_rewards(tmp_path):
    _, stored = list_reward_models(tmp_path, LAKE_TABLE.format(8) + "mean_rewards = true\n")
    with pytest.warns(match="mean reward over the next states"):
        assert list_reward_models(tmp_path, LAKE_TABLE.format([8, 9]), stored)[0] == [False, False]


def test_the_range_of_mean_rewards_need_only_contain_the_means(tmp_path):
    rows = "state,action,next_state,probability,reward\n0,0,0,0.5,-9\n0,0,1,0.5,10\n1,0,1,1,0\n"
    (tmp_path / "mdp.csv").write_text(rows)
    table = '[mdp]\npath = "mdp.csv"\nhorizon = 2\nreward_range = [0, 2]\n'
    with pytest.raises(ValueError, match="set mean_rewards = true"):
        list_reward_models(tmp_path, table)
    _, (description,) = list_reward_models(tmp_path, table + "mean_rewards = true")
    assert description["mdp"]["reward_range"] == [0, 2]
