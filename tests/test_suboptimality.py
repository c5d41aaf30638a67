"""The curve of `record="suboptimality"`, and the policy that probes read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPE, get_small_mdp, run_on_cpu

import qgap_jax as qg


class ConstantAgent(qg.EpisodeAgent):
    """Takes action 0, except that it takes `action` in `state`."""

    state: float = 0
    action: float = 0

    def init(self, task, key):
        return jnp.zeros(())

    def act(self, agent_state, h, s):
        return jnp.where(s == self.state, self.action, 0).astype(int)

    def update(self, agent_state, episode, task, key):
        return agent_state


def make_branching_mdp():
    """From state 0, action 1 pays 2 more. State 1 is never reached, and has one action."""
    transitions = np.broadcast_to([1.0, 0], (2, 2, 2, 2))
    rewards = np.broadcast_to([[-1.0, 1], [0, 0]], (2, 2, 2))
    return qg.MDP(rewards, transitions, initial=0, available=[[True, True], [True, False]])


def test_hand_worked_values_are_in_unnormalised_units():
    agents = [ConstantAgent(action=0), ConstantAgent(action=1), ConstantAgent(state=1, action=1)]
    result = run_on_cpu(agents, make_branching_mdp(), 3, 1, record="suboptimality")
    np.testing.assert_array_equal(result.suboptimality[:, 0, 0, -1], [4, 0, 4])


def test_a_reachable_invalid_action_gives_nan():
    with jax.enable_x64(True):
        lane = qg.Lane(ConstantAgent(action=5), make_branching_mdp(), record="suboptimality")
        assert np.isnan(lane.records(lane.init())["suboptimality"])


@pytest.mark.parametrize("successors", [None, 2])
def test_the_curve_equals_the_value_of_the_policy_of_a_shorter_run(successors):
    random = qg.random_mdp(*SHAPE, instances=2, successors=successors)
    initial = [0.5, 0.3, 0.2, 0]
    mdp = qg.MDP.from_successors(
        3 * random.rewards, random.successors, random.probabilities, initial=initial
    )
    agents = [qg.EpsilonGreedy(), qg.UCBVI()]
    curve = run_on_cpu(agents, mdp, 100, 3, record="suboptimality").suboptimality
    policy_value = run_on_cpu(agents, mdp, 10, 3, record="policy").policy_value
    expected = (qg.solve(mdp).v[:, 0] @ initial)[:, None] - policy_value.values
    assert expected.min() > 0.01
    np.testing.assert_allclose(curve.sel(episode=10), expected, atol=1e-12)


@pytest.mark.extended
def test_probes_read_the_policy():
    probe = qg.Probe(
        "actions",
        over_time=lambda tables: {"action_sum": tables.policy.sum()},
        per_visit=lambda row, a: {"greedy_visits": a == row.policy},
    )
    agents = [qg.UCBHoeffding(), qg.EpsilonGreedy(epsilon=1.0)]
    result = run_on_cpu(agents, get_small_mdp(), 2000, 2, record=[probe, "policy"])
    np.testing.assert_array_equal(result.action_sum[..., -1], result.policy.sum(["step", "state"]))
    fractions = result.greedy_visits.sum(["step", "state", "action"]).mean(["instance", "seed"])
    np.testing.assert_allclose(fractions / 6000, [1, 1 / 3], atol=0.02)


@pytest.mark.extended
def test_a_traced_mdp_gives_the_same_value():
    def compute_suboptimality(seed):
        lane = qg.Lane(qg.UCBHoeffding(), qg.random_mdp(*SHAPE, seed=seed), record="suboptimality")
        return lane.records(lane.run_episodes(lane.init(), 50))["suboptimality"]

    expected = run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 50, 1, record="suboptimality")
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jax.jit(compute_suboptimality)(0), expected.suboptimality[0, 0, 0, -1]
        )
