"""The baselines of the UCB Momentum study, tested against a NumPy reference."""

import numpy as np
import pytest
import reference
from helpers import SHAPE, get_small_mdp, run_on_cpu

from experiments.momentum_grid_agents import GreedyUCBVI, OptQL, UncappedUCBVI

H, S, A = SHAPE


class ReferenceBaseline(reference.TieBreaking):
    """A NumPy implementation of `agent_class`, one of the three baselines."""

    def __init__(self, agent_class):
        self.agent_class = agent_class
        self.v = np.arange(H, -1.0, -1)[:, None] + np.zeros(S)
        self.q = np.zeros(SHAPE)
        self.rewards = np.zeros(SHAPE)
        self.transitions = np.full((*SHAPE, S), 1 / S)
        self.bonus = np.zeros(SHAPE) + self.v[:H, :, None]
        self.run_backward_induction()

    def compute_upper_bound(self, h):
        if self.agent_class is OptQL:
            return self.bonus[h] + self.q[h]
        return self.bonus[h] + (self.rewards[h] + self.transitions[h] @ self.v[h + 1])

    def run_backward_induction(self):
        if self.agent_class is not UncappedUCBVI:
            return
        for h in reversed(range(H)):
            self.v[h] = np.minimum(H, self.compute_upper_bound(h).max(axis=1))

    def act(self, h, s):
        if self.agent_class is GreedyUCBVI:
            self.v[h, s] = min(self.v[h, s], self.compute_upper_bound(h)[s].max())
        return self.select_action(self.compute_upper_bound(h)[s], h, s)

    def update(self, states, actions, rewards, visits):
        trajectory = zip(states, actions, rewards, states[1:], strict=False)
        for h, (s, a, reward, next_state) in enumerate(trajectory):
            index = (h, s, a)
            t = visits[index]
            self.rewards[index] = reward
            self.bonus[index] = min(t**-0.5 + (H - h) / t, H - h)
            self.transitions[index] += (np.eye(S)[next_state] - self.transitions[index]) / t
            target = reward + self.v[h + 1, next_state]
            self.q[index] += (H + 1) / (H + t) * (target - self.q[index])
            if self.agent_class is OptQL:
                self.v[h, s] = min(H - h, self.compute_upper_bound(h)[s].max())
        self.run_backward_induction()


@pytest.mark.parametrize("agent_class", [OptQL, GreedyUCBVI, UncappedUCBVI])
@pytest.mark.extended
def test_visits_equal_those_of_the_reference(agent_class):
    result = run_on_cpu(agent_class(), get_small_mdp(), 300, [3], record="visits")
    expected = reference.replay_episodes(ReferenceBaseline(agent_class), get_small_mdp(), 300, 3)
    np.testing.assert_array_equal(result.visits[0, 0, 0], expected)
