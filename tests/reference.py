"""Reference agents in NumPy, transcribed from their equations, and a loop that replays a lane.

They share only the alias tables with the package, and test_sampling.py tests those separately.
"""

from collections import defaultdict

import numpy as np

from qgap_jax.lane.environment import build_environment
from qgap_jax.mdp.solution import solve_instances

TRANSITION_STREAM = 1
REWARD_STREAM = 2
EXPLORATION_STREAM = 3
TIE_STREAM = 5


def splitmix64(key, counter):
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def make_stream_key(seed, stream):
    """Return the key of one random stream of the lane (instance 0, seed)."""
    return splitmix64(splitmix64(splitmix64(0, seed), 0), stream)


def sample_integer(bits, count):
    return ((bits >> 32) * count) >> 32


def sample_bernoulli(bits, probability):
    return (bits % 2**32 + 0.5) / 2**32 < probability


def sample_from_alias_row(row, bits):
    """Each entry packs a 32-bit threshold and two 16-bit outcomes."""
    entry = row[sample_integer(bits, len(row))]
    threshold = entry >> 32
    outcome = entry >> 16 if bits % 2**32 < threshold else entry
    return outcome % 2**16


def draw_action_order(shape, seed):
    """Return the keys (H, S, A) by which the lane (instance 0, seed) sorts each state's actions."""
    key = make_stream_key(seed, TIE_STREAM)
    keys = [splitmix64(splitmix64(splitmix64(key, h), s), a) for h, s, a in np.ndindex(shape)]
    return np.array(keys, np.uint64).reshape(shape)


def iterate_transitions(states, actions, rewards):
    """Yield (h, s, a, r, next_state) for each step. `states` has H + 1 elements."""
    return zip(range(len(actions)), states[:-1], actions, rewards, states[1:], strict=True)


class TieBreaking:
    action_order = None  # None selects the lowest tied action

    def set_action_order(self, order):
        self.action_order = order

    def select_action(self, scores, h, s):
        if self.action_order is None:
            return int(np.argmax(scores - 1e-10 * np.arange(len(scores)) / len(scores)))
        tied_actions = np.flatnonzero(scores >= scores.max() - 1e-10)
        return int(tied_actions[self.action_order[h, s, tied_actions].argmin()])


def replay_episodes(
    agent, mdp, episodes, seed, epsilon=lambda k: 0, on_episode=None, ties="random"
):
    """Run `agent` on the random numbers of the lane (instance 0, seed). Return its visit counts."""
    H, S, A = mdp.shape
    environment = build_environment(mdp, solve_instances(mdp), "gaps", False)
    initial_row = environment.initial_alias_table[0].tolist()
    alias_rows = mdp.broadcast_steps(environment.alias_table)[0].tolist()
    shifted_rewards = mdp.broadcast_steps(mdp.mean_rewards)[0] - mdp.reward_ranges[0, 0]
    mean_rewards = (shifted_rewards / mdp.reward_scales[0]).tolist()
    agent.set_action_order(draw_action_order(mdp.shape, seed) if ties == "random" else None)
    step_keys = {
        stream: [splitmix64(make_stream_key(seed, stream), h) for h in range(H + 1)]
        for stream in (TRANSITION_STREAM, REWARD_STREAM, EXPLORATION_STREAM)
    }

    def generate_bits(stream, h, k):
        return splitmix64(step_keys[stream][h], k)

    visits = np.zeros((H, S, A), int)
    for k in range(episodes):
        states = [sample_from_alias_row(initial_row, generate_bits(TRANSITION_STREAM, 0, k))]
        actions = []
        rewards = []
        for h in range(H):
            s = states[h]
            exploration_bits = generate_bits(EXPLORATION_STREAM, h, k)
            if sample_bernoulli(exploration_bits, epsilon(k)):
                a = sample_integer(exploration_bits, A)
            else:
                a = agent.act(h, s)
            reward = mean_rewards[h][s][a]
            if mdp.noise:
                reward = float(sample_bernoulli(generate_bits(REWARD_STREAM, h, k), reward))
            transition_bits = generate_bits(TRANSITION_STREAM, h + 1, k)
            states.append(sample_from_alias_row(alias_rows[h][s][a], transition_bits))
            actions.append(a)
            rewards.append(reward)
            visits[h, s, a] += 1
        if on_episode:
            on_episode(states, actions, rewards)
        agent.update(states, actions, rewards, visits)
    return visits


class PaperAgent(TieBreaking):
    """One of the paper's four agents, selected by `name`."""

    def __init__(self, name, shape, c, iota=1, form="printed", eta=None, noisy=False):
        H, S, _ = shape
        self.name = name
        self.H = H
        self.c = c
        self.iota = iota
        self.eta = eta or (lambda t: (H + 1) / (H + t))
        self.cap = np.full(H, H) if form == "printed" else H - np.arange(H)
        self.span = self.cap if form == "printed" or noisy else self.cap - 1
        self.upper = np.zeros(shape) + self.cap[:, None, None]
        self.lower = np.zeros(shape)
        self.candidate = np.ones(shape, bool)
        self.v_upper = np.vstack([self.upper[..., 0], np.zeros(S)])
        self.v_lower = np.zeros_like(self.v_upper)

    def act(self, h, s):
        if self.name == "ucb-hoeffding":
            return self.select_action(self.upper[h, s], h, s)
        width = self.upper[h, s] - self.lower[h, s]
        return self.select_action(np.where(self.candidate[h, s], width, -np.inf), h, s)

    def update(self, states, actions, rewards, visits):
        H = self.H
        v_upper, v_lower = self.v_upper.copy(), self.v_lower.copy()
        is_skipped = [
            self.name.endswith("amb") and self.candidate[h, states[h]].sum() == 1 for h in range(H)
        ]
        for h in range(H):
            if is_skipped[h]:
                continue
            s, a = states[h], actions[h]
            next_h = next((j for j in range(h + 1, H) if not is_skipped[j]), H)
            next_index = next_h, states[next_h]
            reward = sum(rewards[h:next_h])
            t = visits[h, s, a]
            eta = self.eta(t)
            b = self.c * self.span[h] * np.sqrt(H * self.iota / t)
            upper = (1 - eta) * self.upper[h, s, a] + eta * (reward + v_upper[next_index] + b)
            lower = (1 - eta) * self.lower[h, s, a] + eta * (reward + v_lower[next_index] - b)
            if self.name == "amb":
                upper = min(upper, self.cap[h])
                lower = max(lower, 0)
            self.upper[h, s, a] = upper
            self.lower[h, s, a] = lower
            is_candidate = self.candidate[h, s]
            self.v_upper[h, s] = min(self.cap[h], self.upper[h, s, is_candidate].max())
            self.v_lower[h, s] = max(0, self.lower[h, s, is_candidate].max())
            if self.name != "ucb-hoeffding":
                self.candidate[h, s] &= self.upper[h, s] >= self.v_lower[h, s] - 1e-10


class GreedyAgent(TieBreaking):
    def act(self, h, s):
        return self.select_action(self.upper[h, s], h, s)


class QLearning(GreedyAgent):
    def __init__(self, shape):
        self.H = shape[0]
        self.upper = np.zeros(shape)

    def update(self, states, actions, rewards, visits):
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            eta = (self.H + 1) / (self.H + visits[h, s, a])
            next_value = self.upper[h + 1, next_state].max() if h + 1 < self.H else 0
            self.upper[h, s, a] = (1 - eta) * self.upper[h, s, a] + eta * (r + next_value)


class UCBBernstein(GreedyAgent):
    def __init__(self, shape, c1, c2):
        self.shape = shape
        self.c1 = c1
        self.c2 = c2
        self.next_values = defaultdict(list)
        self.upper = np.full(shape, float(shape[0]))
        self.beta = np.zeros(shape)

    def update(self, states, actions, rewards, visits):
        H, S, A = self.shape
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            next_value = min(H, self.upper[h + 1, next_state].max()) if h + 1 < H else 0
            self.next_values[h, s, a].append(next_value)
            t = visits[h, s, a]
            variance = np.var(self.next_values[h, s, a])
            eta = (H + 1) / (H + t)
            bernstein_term = np.sqrt(H * (variance + H) / t) + np.sqrt(H**7 * S * A) / t
            beta = min(self.c1 * bernstein_term, self.c2 * np.sqrt(H**3 / t))
            b = (beta - (1 - eta) * self.beta[h, s, a]) / (2 * eta)
            self.upper[h, s, a] = (1 - eta) * self.upper[h, s, a] + eta * (r + next_value + b)
            self.beta[h, s, a] = beta


class UCBMomentum(GreedyAgent):
    def __init__(self, shape):
        self.H, S, _ = shape
        self.v = np.arange(self.H, -1.0, -1)[:, None] + np.zeros(S)
        self.q = np.zeros(shape)
        self.upper = np.zeros(shape) + self.v[:-1, :, None]
        self.w = self.upper[..., None] + np.zeros(S)

    def update(self, states, actions, rewards, visits):
        H = self.H
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            t = visits[h, s, a]
            alpha = 1 / t
            gamma = H * (t - 1) / ((H + t) * t)
            next_value = self.v[h + 1, next_state]
            w = self.w[h, s, a]
            self.q[h, s, a] = (1 - alpha) * self.q[h, s, a] + alpha * (r + next_value)
            self.q[h, s, a] += gamma * (next_value - w[next_state])
            self.upper[h, s, a] = self.q[h, s, a] + min(1 / np.sqrt(t) + (H - h) / t, H - h)
            self.v[h, s] = np.clip(self.upper[h, s].max(), 0, self.v[h, s])
            self.w[h, s, a] = (alpha + gamma) * self.v[h + 1] + (1 - alpha - gamma) * w


class ModelBasedAgent(GreedyAgent):
    """UCBVI (`bonus` is "hoeffding" or "bernstein") or StrongEuler ("euler"), for noisy rewards."""

    def __init__(self, shape, bonus, c=1.0, iota=1.0):
        H, S, _ = shape
        self.shape = shape
        self.bonus = bonus
        self.c = c
        self.iota = iota
        self.transition_counts = np.zeros((*shape, S))
        self.rewards = defaultdict(list)
        self.upper = np.zeros(shape) + np.arange(H, 0, -1)[:, None, None]

    def update(self, states, actions, rewards, visits):
        H, S, A = self.shape
        for h, s, a, r, next_state in iterate_transitions(states, actions, rewards):
            self.transition_counts[h, s, a, next_state] += 1
            self.rewards[h, s, a].append(r)
        min_visits = 2 if self.bonus == "euler" else 1
        v_upper, v_lower = np.zeros(S), np.zeros(S)
        for h in reversed(range(H)):
            lower = np.zeros((S, A))
            for s, a in zip(*np.nonzero(visits[h] >= min_visits), strict=True):
                n = visits[h, s, a]
                p = self.transition_counts[h, s, a] / n
                r = sum(self.rewards[h, s, a]) / n
                b = self.compute_bonus(H - h, n, p, np.var(self.rewards[h, s, a]), v_upper, v_lower)
                self.upper[h, s, a] = min(H - h, r + p @ v_upper + b)
                lower[s, a] = max(0, r + p @ v_lower - b)
            greedy_index = np.arange(S), [self.act(h, s) for s in range(S)]
            v_upper, v_lower = self.upper[h][greedy_index], lower[greedy_index]

    def compute_bonus(self, v, n, p, reward_variance, v_upper, v_lower):
        H, S, _ = self.shape
        iota = self.iota
        variance = p @ (v_upper - p @ v_upper) ** 2
        if self.bonus == "hoeffding":
            return self.c * np.sqrt(1 / n) + v / n
        if self.bonus == "bernstein":
            return self.c * np.sqrt((variance + 1 / 4) / n) + v / n
        d = np.sqrt(p @ (v_upper - v_lower) ** 2)
        low_order = 8 * iota / (3 * (n - 1))
        return self.c * (
            d * np.sqrt(S * iota / n)
            + 8 * S * H * iota / (3 * n)
            + min(1, np.sqrt(2 * reward_variance * iota / n) + low_order)
            + min(H, np.sqrt(2 * variance * iota / n) + H * low_order + d * np.sqrt(2 * iota / n))
        )
