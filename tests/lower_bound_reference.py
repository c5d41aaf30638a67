"""The instance lower bound from its primal problems, with general-purpose solvers."""

import itertools

import numpy as np
from scipy import optimize, special

import qgap_jax as qg


def minimize_primal_divergence(distributions, value_vectors, target):
    """Minimise the sum of KL(p, q) over independent distributions with sum q . values >= target."""
    if sum(values.max() for values in value_vectors) <= target + 1e-10:
        return np.inf
    p = np.concatenate(distributions)
    values = np.concatenate(value_vectors)
    groups = np.repeat(np.eye(len(distributions)), [len(x) for x in distributions], axis=1)
    constraints = [
        optimize.LinearConstraint(groups, 1, 1),
        optimize.LinearConstraint(values, target, np.inf),
    ]
    uniform = np.concatenate([np.full(len(x), 1 / len(x)) for x in distributions])
    solutions = [
        optimize.minimize(
            lambda q: special.rel_entr(p, q).sum(),
            weight * p + (1 - weight) * uniform,
            jac=lambda q: -p / q,
            method="SLSQP",
            bounds=[(1e-9, 1)] * len(p),
            constraints=constraints,
            options={"ftol": 1e-13, "maxiter": 500},
        )
        for weight in (0, 0.5, 0.9)  # from one starting point, SLSQP sometimes stops too early
    ]
    return min(solution.fun for solution in solutions if solution.success)


def compute_shifts_by_enumeration(mdp):
    """Return the minimum over all deterministic policies of regret / probability, (H, S, A)."""
    H, S, _ = mdp.shape
    optimal_value = mdp.initial @ qg.solve(mdp).v[0]
    transitions, rewards = mdp.transitions, mdp.rewards
    shifts = np.where(mdp.available, np.inf, np.nan)
    choices = [np.flatnonzero(row) for row in mdp.available.reshape(H * S, -1)]
    for actions in itertools.product(*choices):
        occupancy = np.zeros(mdp.shape)
        state_probabilities = mdp.initial
        for h, step_actions in enumerate(np.reshape(actions, (H, S))):
            occupancy[h, np.arange(S), step_actions] = state_probabilities
            state_probabilities = np.einsum("sa,san->n", occupancy[h], transitions[h])
        regret = optimal_value - (occupancy * rewards).sum()
        is_visited = occupancy > 0
        ratios = (regret if regret > 1e-12 else 0) / occupancy[is_visited]
        shifts[is_visited] = np.minimum(shifts[is_visited], ratios)
    return shifts


def compute_min_visits(mdp, shifts):
    """Return 1 / (minimum divergence), (H, S, A), for rewards in [0, 1] without outcomes."""
    S = mdp.states
    q, v, _ = qg.solve(mdp)
    v = np.vstack([v, np.zeros(S)])
    reachable = np.vstack([np.isfinite(shifts).any(axis=-1), np.ones(S, bool)])
    min_visits = np.where(mdp.available, 0.0, np.nan)
    for h, s, a in np.argwhere((shifts > 0) & (shifts < np.inf)):
        reward = mdp.rewards[h, s, a]
        distributions = [mdp.transitions[h, s, a, reachable[h + 1]], np.ones(1)]
        value_vectors = [v[h + 1, reachable[h + 1]], np.array([reward])]
        if mdp.noise == "bernoulli":
            distributions[1], value_vectors[1] = np.array([1 - reward, reward]), np.arange(2.0)
        if mdp.noise == "gaussian":
            divergence = shifts[h, s, a] ** 2 / (2 * mdp.noise_std**2)
        else:
            target = q[h, s, a] + shifts[h, s, a]
            divergence = minimize_primal_divergence(distributions, value_vectors, target)
        min_visits[h, s, a] = 1 / divergence
    return min_visits


def solve_flow_program(mdp, min_visits):
    """Minimise the sum of n gap over flows n >= `min_visits`, with every equality constraint."""
    H, S, A = mdp.shape
    balance = np.zeros((H, S, H, S, A))
    for h in range(H):
        balance[h, np.arange(S), h, np.arange(S)] = 1
        if h > 0:
            balance[h, :, h - 1] = -mdp.transitions[h - 1].transpose(2, 0, 1)
    episode_column = np.append(-mdp.initial, np.zeros((H - 1) * S))
    bounds = [(0, 0) if np.isnan(n) else (n, None) for n in min_visits.ravel()]
    solution = optimize.linprog(
        np.append(np.nan_to_num(qg.solve(mdp).gap), 0),
        A_eq=np.column_stack([balance.reshape(H * S, -1), episode_column]),
        b_eq=np.zeros(H * S),
        bounds=[*bounds, (0, None)],
    )
    assert solution.success
    return solution.fun
