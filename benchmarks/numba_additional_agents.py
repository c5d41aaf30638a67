"""Plain Numba loops of the additional agents, with the library's defaults for exact rewards.

Each takes rewards (H, S, A) and cumulative transition rows (H, S, A, S), runs one seed from uniform
initial states, and returns the visit counts.
"""

import numba
import numpy as np

jit = numba.njit(nogil=True)


@jit
def initialize_tables(rewards, seed):
    """Seed the generator, and return zero visit counts, with Q and V equal to H - h + 1."""
    np.random.seed(seed)
    H, S, A = rewards.shape
    q, value = np.empty((H, S, A)), np.zeros((H + 1, S))
    for h in range(H):
        q[h], value[h] = H - h, H - h
    return np.zeros((H, S, A)), q, value


@jit
def find_greedy_action(table, h, s):
    a = 0
    for x in range(1, table.shape[2]):
        if table[h, s, x] > table[h, s, a]:
            a = x
    return a


@jit
def step_environment(visits, cdf, h, s, a):
    """Count a visit, and return that count and the next state."""
    u, next_state = np.random.random(), 0
    for x in range(cdf.shape[3] - 1):
        next_state += u >= cdf[h, s, a, x]
    visits[h, s, a] += 1
    return visits[h, s, a], next_state


@jit
def run_ucb2(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    q[:], value[:H] = H, H
    base = 1 + 1 / (2 * H * (H + 1))
    first = base ** np.ceil(np.log(10 * H**2) / np.log(base))
    policy_q, trigger = q.copy(), np.full((H, S, A), first)
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(policy_q, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            target = rewards[h, s, a] + value[h + 1, x] + np.sqrt(H**3 / t)
            q[h, s, a] += (H + 1) / (H + t) * (target - q[h, s, a])
            value[h, s] = min(H, q[h, s, find_greedy_action(q, h, s)])
            if t < first or t >= trigger[h, s, a]:
                trigger[h, s, a] *= base if t >= first else 1
                for other in range(A):
                    policy_q[h, s, other] = q[h, s, other]
            s = x
    return visits


@jit
def run_ucb_advantage(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    reference, state_visits = value.copy(), np.zeros((H, S))
    w1, w2, d1, d2, v1, stage = np.zeros((6, H, S, A))
    length = np.full((H, S, A), H)
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(q, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            index, v, w = (h, s, a), value[h + 1, x], reference[h + 1, x]
            w1[index] += w
            w2[index] += w * w
            d1[index] += v - w
            d2[index] += (v - w) ** 2
            v1[index] += v
            stage[index] += 1
            m = stage[index]
            if m == length[index]:
                u, mean_w, mean_d = H - h - 1, w1[index] / t, d1[index] / m
                b = 2 * np.sqrt(max(w2[index] / t - mean_w**2, 0) / t)
                b += 2 * np.sqrt(max(d2[index] / m - mean_d**2, 0) / m)
                b += u * (1 / t + 1 / m + t**-0.75 + m**-0.75)
                next_value = min(v1[index] / m + u * np.sqrt(2 / m), mean_w + mean_d + b)
                q[index] = min(q[index], rewards[index] + next_value)
                value[h, s] = q[h, s, find_greedy_action(q, h, s)]
                d1[index] = d2[index] = v1[index] = stage[index] = 0
                length[index] += length[index] // H
            state_visits[h, s] += 1
            if state_visits[h, s] == 200:
                reference[h, s] = value[h, s]
            s = x
    return visits


@jit
def run_q_early_settled(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    upper, refined, reference = q.copy(), q.copy(), value.copy()
    lower, m1, m2, d1, d2, bonus = np.zeros((6, H, S, A))
    lower_value, settled = np.zeros((H + 1, S)), np.zeros((H, S), np.bool_)
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(q, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            index, r, v, w = (h, s, a), rewards[h, s, a], value[h + 1, x], reference[h + 1, x]
            eta, b = (H + 1) / (H + t), (H - h - 1) * np.sqrt(2 * H / t)
            upper[index] += eta * (r + v + b - upper[index])
            lower[index] += eta * (r + lower_value[h + 1, x] - b - lower[index])
            m1[index] += (w - m1[index]) / t
            m2[index] += (w * w - m2[index]) / t
            d1[index] += eta * (v - w - d1[index])
            d2[index] += eta * ((v - w) ** 2 - d2[index])
            new_bonus = np.sqrt(max(m2[index] - m1[index] ** 2, 0)) + np.sqrt(
                H * max(d2[index] - d1[index] ** 2, 0)
            )
            new_bonus *= 2 / np.sqrt(t)
            b = new_bonus + (1 - eta) * (new_bonus - bonus[index]) / eta + H * (H - h - 1) / t**0.75
            refined[index] += eta * (r + v - w + m1[index] + b - refined[index])
            bonus[index], q[index] = new_bonus, min(q[index], upper[index], refined[index])
            value[h, s] = q[h, s, find_greedy_action(q, h, s)]
            lower_value[h, s] = max(lower_value[h, s], lower[index])
            if not settled[h, s]:
                reference[h, s] = value[h, s]
                settled[h, s] = value[h, s] - lower_value[h, s] <= 0.05
            s = x
    return visits


@jit
def run_randql(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    members = np.repeat(q, 10).reshape((H, S, A, 10))
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(q, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            target, q[h, s, a] = rewards[h, s, a] + value[h + 1, x], 0
            for j in range(10):
                p, w = np.random.beta(t + 1 / S, 1 / S), np.random.beta(H + 1, t + 1 / S)
                members[h, s, a, j] += w * (p * target + (1 - p) * (H - h) - members[h, s, a, j])
                q[h, s, a] = max(q[h, s, a], members[h, s, a, j])
            value[h, s], s = q[h, s, find_greedy_action(q, h, s)], x
    return visits


@jit
def run_staged_randql(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    members = np.repeat(q, 10).reshape((H, S, A, 10))
    stage, length = np.zeros((H, S, A)), np.full((H, S, A), H + 1e-9)
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(q, h, s)
            x = step_environment(visits, cdf, h, s, a)[1]
            index, target = (h, s, a), rewards[h, s, a] + value[h + 1, x]
            for j in range(10):
                w = np.random.beta(1, stage[index] + 1 / S)
                members[h, s, a, j] += w * (target - members[h, s, a, j])
            stage[index] += 1
            if stage[index] == np.floor(length[index]):
                q[index], stage[index], length[index] = (
                    members[index].max(),
                    0,
                    length[index] * (1 + 1 / H),
                )
                members[index], value[h, s] = H - h, q[h, s, find_greedy_action(q, h, s)]
            s = x
    return visits


@jit
def run_ucb_momentum(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, upper, value = initialize_tables(rewards, seed)
    q, w = np.zeros((H, S, A)), np.repeat(upper, S).reshape((H, S, A, S))
    for _ in range(episodes):
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(upper, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            index, v, g = (h, s, a), value[h + 1, x], H * (t - 1) / ((H + t) * t)
            q[index] += (rewards[index] + v - q[index]) / t + g * (v - w[h, s, a, x])
            for y in range(S):
                w[h, s, a, y] += (1 / t + g) * (value[h + 1, y] - w[h, s, a, y])
            upper[index] = q[index] + min(1 / np.sqrt(t) + (H - h) / t, H - h)
            value[h, s], s = (
                min(max(upper[h, s, find_greedy_action(upper, h, s)], 0), value[h, s]),
                x,
            )
    return visits


@jit
def run_mvp(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    batch, transition_counts = np.zeros((2, H, S, A, S))
    reward_sums, reward, n = np.zeros((3, H, S, A))
    for _ in range(episodes):
        s, doubled = np.random.randint(S), False
        for h in range(H):
            a = find_greedy_action(q, h, s)
            t, x = step_environment(visits, cdf, h, s, a)
            index = (h, s, a)
            batch[h, s, a, x] += 1
            reward_sums[index] += rewards[index]
            if int(t) & (int(t) - 1) == 0:
                n[index] = batch[index].sum()
                transition_counts[index], reward[index] = (
                    batch[index] / n[index],
                    reward_sums[index] / n[index],
                )
                batch[index], reward_sums[index], doubled = 0, 0, True
            s = x
        for h in range(H - 1 if doubled else -1, -1, -1):
            for s in range(S):
                for a in range(A):
                    if n[h, s, a] > 0:
                        mean = variance = 0.0
                        for x in range(S):
                            mean += transition_counts[h, s, a, x] * value[h + 1, x]
                        for x in range(S):
                            variance += (
                                transition_counts[h, s, a, x] * (value[h + 1, x] - mean) ** 2
                            )
                        b = np.sqrt(variance / n[h, s, a]) + (H - h) / n[h, s, a]
                        q[h, s, a] = min(H - h, reward[h, s, a] + mean + b)
                value[h, s] = q[h, s, find_greedy_action(q, h, s)]
    return visits


@jit
def run_rlsvi(rewards, cdf, episodes, seed):
    H, S, A = rewards.shape
    visits, q, value = initialize_tables(rewards, seed)
    reward_sums, transition_counts = np.zeros((H, S, A)), np.full((H, S, A, S), 1 / S)
    for _ in range(episodes):
        for h in range(H - 1, -1, -1):
            for s in range(S):
                for a in range(A):
                    n, total = visits[h, s, a] + 1, reward_sums[h, s, a]
                    for x in range(S):
                        total += transition_counts[h, s, a, x] * value[h + 1, x]
                    q[h, s, a] = total / n + (1 / np.sqrt(n) + (H - h) / n) * np.random.randn()
                value[h, s] = min(H, q[h, s, find_greedy_action(q, h, s)])
        s = np.random.randint(S)
        for h in range(H):
            a = find_greedy_action(q, h, s)
            x = step_environment(visits, cdf, h, s, a)[1]
            reward_sums[h, s, a] += rewards[h, s, a]
            transition_counts[h, s, a, x] += 1
            s = x
    return visits


def get_loop(agent):
    """Return the Numba loop of one of the library's agents."""
    return globals()["run_" + agent.name.replace("-", "_")]
