"""More reference agents in NumPy, transcribed from their equations, for `reference.replay`.

Where the package's agent stores running sums, these store the history and recompute its means.
"""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np
from reference import TieBreaking, iterate_transitions

MAX_VISIT_COUNT = 5000


class ReferenceAgent(TieBreaking):
    """Acts greedily on `upper` among the available actions. Values start at H - h + 1."""

    def __init__(self, mdp, **hyperparameters):
        vars(self).update(hyperparameters)
        self.H, self.S, self.A = mdp.shape
        self.available = mdp.available
        self.noisy = mdp.noise is not None
        self.v = np.arange(self.H, -1.0, -1)[:, None] + np.zeros(self.S)
        self.upper = np.zeros(mdp.shape) + self.v[:-1, :, None]
        self.history = defaultdict(list)
        self.initialize_tables()

    def initialize_tables(self):
        pass

    def act(self, h, s):
        return self.select_action(self.mask_row(self.upper, h, s), h, s)

    def mask_row(self, table, h, s):
        return np.where(self.available[h, s], table[h, s], -np.inf)

    def compute_maximum(self, table, h, s):
        return self.mask_row(table, h, s).max()

    def update(self, states, actions, rewards, visits):
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            span = self.H - h if self.noisy else self.H - h - 1
            self.learn(h, s, a, r, next_state, visits[h, s, a], span)


def compute_ucb2_triggers(horizon, max_count, growth=None):
    """Return the set of triggers, computed in exact arithmetic."""
    base = 1 + (Fraction(growth) if growth else Fraction(1, 2 * horizon * (horizon + 1)))
    power = Fraction(1)
    while power < 10 * horizon**2:
        power *= base
    triggers = set(range(1, math.ceil(power) + 1))
    while (power := power * base) <= max_count:
        triggers.add(math.ceil(power))
    return triggers


class UCB2(ReferenceAgent):
    def initialize_tables(self):
        self.delayed_q = self.upper.copy()
        self.triggers = compute_ucb2_triggers(self.H, MAX_VISIT_COUNT, self.growth)

    def act(self, h, s):
        return self.select_action(self.mask_row(self.delayed_q, h, s), h, s)

    def learn(self, h, s, a, r, next_state, t, span):
        eta = (self.H + 1) / (self.H + t)
        b = self.c * span * np.sqrt(self.H / t)
        target = r + self.v[h + 1, next_state] + b
        self.upper[h, s, a] = (1 - eta) * self.upper[h, s, a] + eta * target
        self.v[h, s] = min(self.H - h, self.compute_maximum(self.upper, h, s))
        if t in self.triggers:
            self.delayed_q[h, s] = self.upper[h, s]


class UCBAdvantage(ReferenceAgent):
    def initialize_tables(self):
        self.w = self.v.copy()
        self.state_visits = np.zeros((self.H, self.S))
        self.minimisers = set()  # the terms that have attained the minimum in an update of Q
        self.stage_length_by_end = {}
        end = 0
        length = self.H
        while end < MAX_VISIT_COUNT:
            end += length
            self.stage_length_by_end[end] = length
            length = length * (self.H + 1) // self.H

    def learn(self, h, s, a, r, next_state, t, span):
        self.history[h, s, a].append((r, self.v[h + 1, next_state], self.w[h + 1, next_state]))
        if m := self.stage_length_by_end.get(t):
            r, v, w = np.transpose(self.history[h, s, a])
            d = (v - w)[-m:]
            iota = self.iota
            variance = max(np.var(r + w), 1 / 4) if self.noisy else np.var(w)
            b1 = np.sqrt(2) * span * np.sqrt(iota / m)
            b2 = 2 * np.sqrt(variance * iota / t) + 2 * np.sqrt(np.var(d) * iota / m)
            b2 += self.c3 * span * (iota / t + iota / m + (iota / t) ** 0.75 + (iota / m) ** 0.75)
            terms = (
                self.upper[h, s, a],
                r[-m:].mean() + v[-m:].mean() + self.c * b1,
                r.mean() + w.mean() + d.mean() + self.c * b2,
            )
            self.upper[h, s, a] = min(terms)
            self.minimisers.add(np.argmin(terms))
            self.v[h, s] = self.compute_maximum(self.upper, h, s)
        self.state_visits[h, s] += 1
        if self.state_visits[h, s] == self.reference_visits:
            self.w[h, s] = self.v[h, s]


class QEarlySettled(ReferenceAgent):
    def initialize_tables(self):
        self.hoeffding_q = self.upper.copy()
        self.refined_q = self.upper.copy()
        self.lower = np.zeros_like(self.upper)
        self.variance_bonus = np.zeros_like(self.upper)
        self.advantage_mean = np.zeros_like(self.upper)
        self.advantage_mean_square = np.zeros_like(self.upper)
        self.w = self.v.copy()
        self.v_lower = np.zeros_like(self.v)
        self.is_settled = np.zeros((self.H, self.S), bool)
        self.minimisers = set()  # the terms that have attained the minimum in an update of Q

    def learn(self, h, s, a, r, next_state, t, span):
        H, c, iota = self.H, self.c, self.iota
        index = h, s, a
        next_index = h + 1, next_state
        eta = (H + 1) / (H + t)

        def update_average(table, target):
            table[index] = (1 - eta) * table[index] + eta * target

        b = c * np.sqrt(2) * span * np.sqrt(H * iota / t)
        update_average(self.hoeffding_q, r + self.v[next_index] + b)
        update_average(self.lower, r + self.v_lower[next_index] - b)

        references = self.history[index]
        references.append(self.w[next_index])
        d = self.v[next_index] - self.w[next_index]
        advantage = d + r if self.noisy else d
        update_average(self.advantage_mean, advantage)
        update_average(self.advantage_mean_square, advantage**2)
        variance = self.advantage_mean_square[index] - self.advantage_mean[index] ** 2
        variance = max(variance, 1 / 4 if self.noisy else 0)
        variance_bonus = c * 2 * np.sqrt(iota / t) * (np.std(references) + np.sqrt(H * variance))
        b = variance_bonus + (1 - eta) * (variance_bonus - self.variance_bonus[index]) / eta
        b += c * self.cl * H * span * iota / t**0.75
        update_average(self.refined_q, r + d + np.mean(references) + b)
        self.variance_bonus[index] = variance_bonus

        terms = self.upper[index], self.hoeffding_q[index], self.refined_q[index]
        self.upper[index] = min(terms)
        self.minimisers.add(np.argmin(terms))
        self.v[h, s] = self.compute_maximum(self.upper, h, s)
        self.v_lower[h, s] = max(self.v_lower[h, s], self.compute_maximum(self.lower, h, s))
        if not self.is_settled[h, s]:
            self.w[h, s] = self.v[h, s]
            self.is_settled[h, s] = self.v[h, s] - self.v_lower[h, s] <= self.beta


class ModelBasedAgent(ReferenceAgent):
    """`models[layer, s, a]` contains the rewards and the next states that planning uses."""

    pooled = False
    data = "all"

    def initialize_tables(self):
        self.models = {}
        self.count_at_refresh = defaultdict(int)

    def get_model_index(self, h, s, a):
        return 0 if self.pooled else h, s, a

    def update(self, states, actions, rewards, visits):
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            self.history[self.get_model_index(h, s, a)].append((r, next_state))
        self.refresh_models()
        v_lower = np.zeros((self.H + 1, self.S))
        for h in reversed(range(self.H)):
            for s in range(self.S):
                self.solve_state(h, s, v_lower)

    def refresh_models(self):
        for index, samples in self.history.items():
            previous_count = self.count_at_refresh[index]
            if self.data == "all" or len(samples).bit_length() > previous_count.bit_length():
                start = previous_count if self.data == "latest-half" else 0
                self.models[index] = np.transpose(samples[start:])
                self.count_at_refresh[index] = len(samples)

    def solve_state(self, h, s, v_lower):
        lower = np.zeros(self.A)
        for a in range(self.A):
            model = self.models.get(self.get_model_index(h, s, a))
            if model is None:
                continue
            rewards, next_states = model[0], model[1].astype(int)
            next_upper = self.v[h + 1, next_states]
            next_lower = v_lower[h + 1, next_states]
            b = self.compute_bonus(self.H - h, len(rewards), rewards, next_upper, next_lower)
            self.upper[h, s, a] = min(self.H - h, np.mean(rewards + next_upper) + b)
            lower[a] = max(0, np.mean(rewards + next_lower) - b)
        self.v[h, s] = self.compute_maximum(self.upper, h, s)
        v_lower[h, s] = lower[self.act(h, s)]


class MVP(ModelBasedAgent):
    def compute_bonus(self, v, n, rewards, next_upper, next_lower):
        x = self.iota / n
        reward_variance = 1 / 4 if self.noisy else 0
        return self.c * (np.sqrt(np.var(next_upper) * x) + 2 * np.sqrt(reward_variance * x) + v * x)


class UCBVI(ModelBasedAgent):
    def compute_bonus(self, v, n, rewards, next_upper, next_lower):
        return self.c / np.sqrt(n) + v / n


class StrongEuler(ModelBasedAgent):
    def compute_bonus(self, v, n, rewards, next_upper, next_lower):
        if n == 1:
            return np.inf
        H, S = self.H, self.S
        d = np.sqrt(np.mean((next_upper - next_lower) ** 2))
        low_order = 8 / (3 * (n - 1))
        reward_variance = np.var(rewards) if self.noisy else 0
        return self.c * (
            d * np.sqrt(S / n)
            + 8 * S * H / (3 * n)
            + min(1, np.sqrt(2 * reward_variance / n) + low_order)
            + min(H, np.sqrt(2 * np.var(next_upper) / n) + H * low_order + d * np.sqrt(2 / n))
        )


class SwitchCounter:
    """Wraps a reference agent, and records its policy in each episode."""

    def __init__(self, agent, shape):
        self.agent = agent
        self.policy_shape = shape[:2]
        self.policies = []

    def set_action_order(self, order):
        self.agent.set_action_order(order)

    def act(self, h, s):
        return self.agent.act(h, s)

    def update(self, *episode):
        self.policies.append([self.act(h, s) for h, s in np.ndindex(self.policy_shape)])
        self.agent.update(*episode)

    def compute_switching_costs(self):
        """Return the cumulative local and global costs after each episode."""
        change_counts = np.append(0, (np.diff(self.policies, axis=0) != 0).sum(axis=1))
        return change_counts.cumsum(), (change_counts > 0).cumsum()
