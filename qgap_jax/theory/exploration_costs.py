"""The regret of exploring states that no optimal policy reaches, for one MDP instance.

Optimal policies visit their own states arbitrarily often without regret. All exploration therefore
starts with a suboptimal action in such a state, and only the other states constrain it.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qgap_jax.mdp.model import MDP

if TYPE_CHECKING:  # SciPy's modules are slow to import, and the closed form does not need them
    from scipy.sparse import csr_array

_MAX_ITERATIONS = 100
_RELATIVE_TOLERANCE = 1e-14
_BLOCK_SIZE = 2**17  # the entries of one table (S A, targets)


class ExplorationProblem(NamedTuple):
    """The data of one instance that determine the cost of exploration."""

    gap: np.ndarray  # (H, S, A); NaN for an unavailable action
    transitions: list["csr_array"]  # (S A, S) for each step
    optimally_reachable: np.ndarray  # (H, S): whether some optimal policy reaches the state
    reachable: np.ndarray  # (H, S): whether any policy does


def build_transition_matrices(mdp: MDP, instance: int) -> list["csr_array"]:
    """Return the transition probabilities of an instance, as a matrix (S A, S) for each step."""
    from scipy import sparse

    matrices = []
    for successors, p in zip(mdp.successors[instance], mdp.probabilities[instance], strict=True):
        is_possible = p > 0
        row_starts = np.append(0, is_possible.sum(axis=-1).cumsum())
        arrays = (p[is_possible], successors[is_possible], row_starts)
        matrices.append(sparse.csr_array(arrays, shape=(mdp.states * mdp.actions, mdp.states)))
    return matrices * (mdp.horizon // len(matrices))


def compute_visit_costs(problem: ExplorationProblem) -> np.ndarray:
    """Compute the minimum, over policies, of regret divided by the probability of each state.

    This is the linear program: minimise the sum of n gap over flows n with one visit to the state.

    Returns:
        The costs, (H, S). They are 0 where an optimal policy reaches the state, and infinite where
        no policy does, or where the cost overflows.
    """
    costs = np.where(problem.optimally_reachable, 0, np.inf)
    steps, states = np.nonzero(problem.reachable & ~problem.optimally_reachable)
    targets_per_block = max(1, _BLOCK_SIZE // problem.gap[0].size)
    for start in range(0, len(steps), targets_per_block):
        block = slice(start, start + targets_per_block)
        rates = _maximize_visit_rates(problem, steps[block], states[block])
        with np.errstate(divide="ignore", over="ignore"):
            costs[steps[block], states[block]] = 1 / rates
    return costs


def _maximize_visit_rates(
    problem: ExplorationProblem, steps: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """Maximise probability / regret for each target (step, state), by Dinkelbach's method.

    An iteration finds the policy that maximises probability - rate * regret by backward induction,
    for all targets at once, and takes that policy's ratio as the next rate. A policy attains every
    iterate, so the lower bound would remain valid without convergence.
    """
    _, state_count, action_count = problem.gap.shape
    shape = (state_count, action_count, len(steps))
    is_available = ~np.isnan(problem.gap)
    gap = np.nan_to_num(problem.gap)
    is_deviation = problem.optimally_reachable[..., None] & (gap > 0)

    rates = np.zeros(len(steps))
    for _ in range(_MAX_ITERATIONS):
        next_rates = rates
        probabilities = np.zeros((state_count, len(steps)))
        regrets = np.zeros((state_count, len(steps)))
        for h in reversed(range(steps.max())):
            targets = np.flatnonzero(steps == h + 1)
            probabilities[states[targets], targets] = 1
            action_probabilities = (problem.transitions[h] @ probabilities).reshape(shape)
            action_regrets = (problem.transitions[h] @ regrets).reshape(shape) + gap[h, ..., None]
            ratios = action_probabilities[is_deviation[h]] / action_regrets[is_deviation[h]]
            next_rates = np.maximum(next_rates, ratios.max(axis=0, initial=0))

            scores = action_probabilities - rates * action_regrets
            scores[~is_available[h]] = -np.inf
            actions = scores.argmax(axis=1, keepdims=True)
            probabilities = np.take_along_axis(action_probabilities, actions, axis=1)[:, 0]
            regrets = np.take_along_axis(action_regrets, actions, axis=1)[:, 0]
            # A second deviation is no better than the best first one, so the policy makes none.
            probabilities[problem.optimally_reachable[h]] = 0
            regrets[problem.optimally_reachable[h]] = 0
        if (next_rates <= rates * (1 + _RELATIVE_TOLERANCE)).all():
            break
        rates = next_rates
    return next_rates


def minimize_exploration_regret(
    problem: ExplorationProblem, visit_costs: np.ndarray, min_visits: np.ndarray
) -> float:
    """Minimise the sum of n gap over flows n >= `min_visits`.

    A state's outflow need only be at most its inflow, since the rest can follow an optimal policy.
    Each visit count is multiplied by the cost of a visit. No coefficient then exceeds 1, and the
    solver's absolute tolerances do not depend on the units or on small probabilities.

    Args:
        problem: the instance.
        visit_costs: the result of `compute_visit_costs`, (H, S), finite for reachable states.
        min_visits: (H, S, A).

    Returns:
        The minimum, or NaN if the solver fails.
    """
    from scipy import optimize, sparse

    _, state_count, action_count = problem.gap.shape
    shifts = (problem.gap + visit_costs[..., None]).ravel()
    triples = np.flatnonzero((shifts > 0) & (shifts < np.inf))
    shifts = shifts[triples]
    min_costs = min_visits.ravel()[triples] * shifts
    cost_scale = min_costs.max(initial=0)
    if cost_scale == 0:
        return 0.0

    # Both matrices have a row for each (h, s), and a column for each (h, s, a).
    inflow = sparse.block_diag(problem.transitions, format="csr").T.tocsr()
    inflow = sparse.eye_array(visit_costs.size, k=-state_count, format="csr") @ inflow
    outflow = sparse.kron(sparse.eye_array(visit_costs.size), np.ones((1, action_count)), "csr")
    states = np.flatnonzero(problem.reachable & ~problem.optimally_reachable)
    balance = (outflow - inflow)[states][:, triples].tocoo()
    balance.data *= visit_costs.ravel()[states][balance.row] / shifts[balance.col]
    solution = optimize.linprog(
        problem.gap.ravel()[triples] / shifts,
        A_ub=balance,
        b_ub=np.zeros(len(states)),
        bounds=np.column_stack([min_costs / cost_scale, np.full(len(triples), np.inf)]),
        options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9},
    )
    return float(solution.fun * cost_scale) if solution.success else np.nan
