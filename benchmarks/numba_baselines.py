"""Plain Numba loops of the model-based baselines, and of UCB-Hoeffding on a sparse MDP.

Each runs one seed with the library's default hyperparameters, and returns the visit counts.
"""

import numba
import numpy as np

UCBVI_HOEFFDING, UCBVI_BERNSTEIN, STRONG_EULER, PSRL = range(4)


@numba.njit(nogil=True)
def run_model_based_loop(agent, rewards, cdf, episodes, seed, euler_c=1.0):
    np.random.seed(seed)
    H, S, A = rewards.shape
    visits, reward_sums, transition_counts = (
        np.zeros((H, S, A)),
        np.zeros((H, S, A)),
        np.zeros((H, S, A, S)),
    )
    upper, lower, policy = np.zeros((H + 1, S)), np.zeros((H + 1, S)), np.zeros((H, S), np.int64)
    for _ in range(episodes):
        for h in range(H - 1, -1, -1):
            for s in range(S):
                upper[h, s] = -1.0
                for a in range(A):
                    n, r, v = visits[h, s, a], reward_sums[h, s, a], H - h
                    q, low, mean, variance, mean_lower, d, total = v, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
                    if agent == PSRL:
                        for x in range(S):
                            weight = np.random.gamma(transition_counts[h, s, a, x] + 1 / S, 1.0)
                            total += weight
                            mean += weight * upper[h + 1, x]
                        q = np.random.beta(1 + r, 1 + n - r) + mean / total
                    elif n > (agent == STRONG_EULER):
                        for x in range(S):
                            mean += transition_counts[h, s, a, x] * upper[h + 1, x]
                        mean /= n
                        if agent == UCBVI_HOEFFDING:
                            bonus = 1 / np.sqrt(n) + v / n
                        else:
                            for x in range(S):
                                variance += (
                                    transition_counts[h, s, a, x] * (upper[h + 1, x] - mean) ** 2
                                )
                            variance /= n
                            bonus = np.sqrt(variance / n) + v / n
                        if agent == STRONG_EULER:
                            for x in range(S):
                                mean_lower += transition_counts[h, s, a, x] * lower[h + 1, x]
                                d += (
                                    transition_counts[h, s, a, x]
                                    * (upper[h + 1, x] - lower[h + 1, x]) ** 2
                                )
                            d, correction = np.sqrt(d / n), 8 / (3 * (n - 1))
                            deviation_bonus = (
                                np.sqrt(2 * variance / n) + H * correction + d * np.sqrt(2 / n)
                            )
                            bonus = d * np.sqrt(S / n) + 8 * S * H / (3 * n)
                            bonus = euler_c * (bonus + min(1, correction) + min(H, deviation_bonus))
                            low = max(0.0, (r + mean_lower) / n - bonus)
                        q = min(v, r / n + mean + bonus)
                    if q > upper[h, s] + 1e-10:
                        upper[h, s], lower[h, s], policy[h, s] = q, low, a
        s = np.random.randint(S)
        for h in range(H):
            a, u, next_state = policy[h, s], np.random.random(), 0
            for x in range(S - 1):
                next_state += u >= cdf[h, s, a, x]
            r = rewards[h, s, a]
            visits[h, s, a] += 1
            reward_sums[h, s, a] += (np.random.random() < r) * 1.0 if agent == PSRL else r
            transition_counts[h, s, a, next_state] += 1
            s = next_state
    return visits


@numba.njit(nogil=True)
def run_sparse_ucb_loop(H, rewards, successors, cdf, initial_cdf, episodes, seed):
    """On arrays (L, S, A, ...), where L is H, or 1 if the MDP is the same at every step."""
    np.random.seed(seed)
    L, S, A = rewards.shape
    q, n, value = np.full((H, S, A), float(H)), np.zeros((H, S, A)), np.full((H + 1, S), float(H))
    value[H] = 0
    for _ in range(episodes):
        s = min(np.searchsorted(initial_cdf, np.random.random(), side="right"), S - 1)
        for h in range(H):
            layer, a, u, branch = min(h, L - 1), 0, np.random.random(), 0
            for x in range(1, A):
                if q[h, s, x] > q[h, s, a]:
                    a = x
            for x in range(cdf.shape[-1] - 1):
                branch += u >= cdf[layer, s, a, x]
            next_state = successors[layer, s, a, branch]
            n[h, s, a] += 1
            t = n[h, s, a]
            target = rewards[layer, s, a] + value[h + 1, next_state] + np.sqrt(H**3 / t)
            q[h, s, a] += (H + 1) / (H + t) * (target - q[h, s, a])
            best = 0.0
            for x in range(A):
                best = max(best, q[h, s, x])
            value[h, s], s = min(H, best), next_state
    return n
