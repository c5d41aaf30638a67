"""The constant C of an instance's asymptotic regret lower bound, C ln K."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import find_reachable_states, solve_instances
from qgap_jax.results.dataset import STATE_ACTION_DIMENSIONS, make_state_action_coords
from qgap_jax.theory.divergences import compute_min_divergences
from qgap_jax.theory.exploration_costs import (
    ExplorationProblem,
    build_transition_matrices,
    compute_visit_costs,
    minimize_exploration_regret,
)
from qgap_jax.theory.return_gaps import compute_min_arrival_costs
from qgap_jax.utils import validation

CLOSED_FORM = "closed form"
LINEAR_PROGRAM = "linear program"
NO_METHOD = "none"
_OVERFLOW_REASON = "a gap or the probability of some state is too small for float64"

_PEAK_BYTES_PER_ENTRY = 64  # eight float64 tables (I, H, S, A)

# A cost model in seconds on one core. Unlike a timer, it gives the same result on every machine.
_MAX_ESTIMATED_SECONDS = 3
_SECONDS_PER_SOLVED_TRANSITION = 1e-8
_SECONDS_PER_BISECTED_TRANSITION = 1.5e-7
_TRIPLE_OVERHEAD = 8  # the cost of a triple, in transitions
_SECONDS_PER_PROGRAM = 5e-3
_SECONDS_PER_PROGRAM_STEP = 5e-4
_SECONDS_PER_PROGRAM_TRANSITION = 4e-6
_SECONDS_PER_INDUCTION_TRANSITION = 3e-9  # for one target state, over all iterations
_INDUCTION_OVERHEAD = 16  # the cost of a triple, in transitions


class LowerBound(NamedTuple):
    """The variables of `compute_lower_bound` that have one value for each instance, (I,)."""

    constant: np.ndarray
    method: np.ndarray
    reason: np.ndarray


def compute_lower_bound(mdp: MDP) -> xr.Dataset:
    """Compute a C such that liminf regret / ln K >= C for every uniformly good agent.

    An agent is uniformly good on a class of MDPs if its expected regret is o(K^a), for all a > 0,
    on each of them. The class has the MDP's available actions and initial distribution, and each
    (h, s, a) varies independently, even if the MDP is stationary or has features:

    deterministic rewards   any deterministic reward, and any transition probabilities
    Bernoulli rewards       any mean in the reward range, and any transition probabilities
    rewards by transition   any joint distribution of the next state and a reward in the range
    Gaussian rewards        any real mean; `noise_std` and the transitions are known

    A transition may lead to any state that is reachable at the next step. C is also a lower bound
    for every larger class.

    If optimal policies reach every reachable state, the closed form is the exact constant of the
    class. Otherwise a linear program considers the MDPs that differ in one (h, s, a). Its value is
    a valid lower bound, but may be below the exact constant.

    Args:
        mdp: the MDP.

    Returns:
        A dataset with these variables, each with the dimension `instance`:

        constant: C, in units of unnormalised rewards. NaN after a numerical failure.
        method: "closed form" or "linear program"; "none" if C is NaN.
        reason: why C is NaN, or else "".
        shift: by (step, state, action), the minimum increase of the mean reward that makes some
            policy through the triple optimal. Infinite if it is unreachable, NaN if unavailable.
        min_visits: likewise, a lower bound on expected visits / ln K. It is 0 for a triple that
            optimal policies visit, or that no MDP in the class makes optimal.

    Raises:
        TypeError: if `mdp` is not an `MDP`.
        MemoryError: if the tables would not fit in memory.
    """
    bound, shifts, min_visits = _solve_lower_bound(mdp)
    table_dimensions = ("instance", *STATE_ACTION_DIMENSIONS)
    variables: dict[str, tuple] = {
        name: ("instance", values) for name, values in bound._asdict().items()
    }
    variables["shift"] = (table_dimensions, shifts)
    variables["min_visits"] = (table_dimensions, min_visits)
    return xr.Dataset(variables, make_state_action_coords(mdp), attrs={"mdp_name": mdp.name})


def compute_constants(mdp: MDP, profile: xr.Dataset, is_enabled: bool | None) -> LowerBound:
    """Compute the constants for `regret_bounds`, whose `instance_lower` is `is_enabled`.

    Args:
        mdp: the MDP.
        profile: `gap_profile(mdp)`.
        is_enabled: if None, they are computed unless that is estimated to be slow.
    """
    if is_enabled is None:
        is_enabled = _estimate_seconds(mdp, profile) <= _MAX_ESTIMATED_SECONDS
        reason = (
            f"it is estimated to take over {_MAX_ESTIMATED_SECONDS} s; "
            "call qg.compute_lower_bound(mdp) to compute it"
        )
    else:
        reason = "instance_lower is False"
    if is_enabled:
        return _solve_lower_bound(mdp)[0]
    return LowerBound(*(np.full(mdp.instances, value) for value in (np.nan, NO_METHOD, reason)))


def _solve_lower_bound(mdp: MDP) -> tuple[LowerBound, np.ndarray, np.ndarray]:
    """Return the bound, and the tables `shift` and `min_visits`, each (I, H, S, A)."""
    _, v, gap = solve_instances(mdp)
    validation.check_memory(
        _PEAK_BYTES_PER_ENTRY * gap.size,
        "the lower bound",
        "reduce the horizon or the number of instances",
    )
    reachable = find_reachable_states(mdp)
    optimally_reachable = _find_optimally_reachable_states(mdp, gap)
    needs_program = (reachable & ~optimally_reachable).any(axis=(1, 2))

    def make_problem(instance: int) -> ExplorationProblem:
        transitions = build_transition_matrices(mdp, instance)
        masks = (optimally_reachable[instance], reachable[instance])
        return ExplorationProblem(gap[instance], transitions, *masks)

    visit_costs = np.where(optimally_reachable, 0, np.inf)
    for instance in np.flatnonzero(needs_program).tolist():
        visit_costs[instance] = compute_visit_costs(make_problem(instance))
    shifts = gap + visit_costs[..., None]
    divergences = compute_min_divergences(mdp, v, reachable, shifts)
    with np.errstate(divide="ignore", over="ignore"):
        min_visits = 1 / divergences

    constants = np.nansum(gap * min_visits, axis=(1, 2, 3))
    has_overflow = np.isinf(min_visits).any(axis=(1, 2, 3))
    has_overflow |= (np.isinf(visit_costs) & reachable).any(axis=(1, 2))
    reasons = np.where(has_overflow, _OVERFLOW_REASON, "").astype(object)
    for instance in np.flatnonzero(needs_program & ~has_overflow).tolist():
        constants[instance] = minimize_exploration_regret(
            make_problem(instance), visit_costs[instance], min_visits[instance]
        )
        if np.isnan(constants[instance]):
            reasons[instance] = "the solver of the linear program failed"

    has_failed = reasons != ""
    constants[has_failed] = np.nan
    methods = np.select([has_failed, needs_program], [NO_METHOD, LINEAR_PROGRAM], CLOSED_FORM)
    min_visits[np.isnan(gap)] = np.nan
    return LowerBound(constants, methods, reasons.astype(str)), shifts, min_visits


def _find_optimally_reachable_states(mdp: MDP, gap: np.ndarray) -> np.ndarray:
    """Return whether some optimal policy reaches each state at each step, (I, H, S)."""
    is_reached = np.empty(gap.shape[:-1], bool)
    is_reached[:, 0] = mdp.initial_probabilities > 0
    for h in range(mdp.horizon - 1):
        costs = np.where(is_reached[:, h, :, None] & (gap[:, h] == 0), 0, np.inf)
        is_reached[:, h + 1] = compute_min_arrival_costs(mdp, h, costs) == 0
    return is_reached


def _estimate_seconds(mdp: MDP, profile: xr.Dataset) -> float:
    """Estimate the time of `_solve_lower_bound`. Above the limit, the estimate may be too low."""
    gap = profile["gap"].values
    reachable = profile["reachable"].values
    successor_count = mdp.probabilities.shape[-1]
    seconds = _SECONDS_PER_SOLVED_TRANSITION * gap.size * (successor_count + _TRIPLE_OVERHEAD)
    if mdp.noise_std is None:
        outcome_count = successor_count if mdp.outcomes is None else mdp.outcomes.rewards.shape[-1]
        triple_cost = _SECONDS_PER_BISECTED_TRANSITION * (outcome_count + _TRIPLE_OVERHEAD)
        seconds += triple_cost * reachable.sum() * mdp.actions
    if seconds > _MAX_ESTIMATED_SECONDS:
        return float(seconds)

    target_counts = (reachable & ~_find_optimally_reachable_states(mdp, gap)).sum(axis=(1, 2))
    program_seconds = (
        _SECONDS_PER_PROGRAM
        + _SECONDS_PER_PROGRAM_STEP * mdp.horizon
        + _SECONDS_PER_PROGRAM_TRANSITION * gap[0].size * successor_count
    )
    transition_count = gap[0].size * (successor_count + _INDUCTION_OVERHEAD)
    seconds += program_seconds * np.count_nonzero(target_counts)
    seconds += _SECONDS_PER_INDUCTION_TRANSITION * transition_count * target_counts.sum()
    return float(seconds)
