"""The quantities of an MDP that appear in gap-dependent regret bounds."""

import numpy as np
import xarray as xr

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import find_reachable_states, solve_instances
from qgap_jax.results.dataset import STATE_ACTION_DIMENSIONS, make_state_action_coords
from qgap_jax.theory.return_gaps import compute_return_gaps
from qgap_jax.theory.variance import bound_conditional_variance, compute_step_variances
from qgap_jax.utils import validation

_PEAK_BYTES_PER_ENTRY = 48  # six float64 tables (I, H, S, A)


def gap_profile(mdp: MDP) -> xr.Dataset:
    """Compute the gaps and variances of each instance, in units of unnormalised rewards.

    Minima, counts and sums include only the states that some policy can reach.

    Args:
        mdp: the MDP.

    Returns:
        A dataset with these variables, each with the dimension `instance`:

        gap: V* - Q* by (step, state, action). NaN for an unavailable action.
        return_gap: the return gap of Dann et al., likewise. It also counts the gaps that must be
            incurred on the way to (h, s, a).
        variance: the variance of the reward plus that of V* at the next state, likewise.
        reachable: by (step, state), whether some policy can reach the state.
        min_gap, min_gap_by_step: the minimum positive gap. Infinite if there is none.
        optimal_pairs, optimal_pairs_by_step: the size of Z_opt, the set of (h, s, a) with gap 0.
        multiple_optimal_pairs: the size of Z_mul, the elements of Z_opt whose state has another
            optimal action.
        suboptimal_pairs, inverse_gap_sum: the number of positive gaps, and the sum of 1 / gap.
        min_return_gap, inverse_return_gap_sum: the minimum positive return gap, and the sum of the
            inverses.
        conditional_variance, conditional_variance_lower: an upper and a lower bound on the maximum
            conditional total variance of Chen et al. They are equal for deterministic transitions.

    Raises:
        MemoryError: if the tables would not fit in memory.
    """
    solution = solve_instances(mdp)
    gap = solution.gap
    validation.check_memory(
        _PEAK_BYTES_PER_ENTRY * gap.size,
        "the gap profile",
        "reduce the horizon or the number of instances",
    )
    reachable = find_reachable_states(mdp)
    return_gap = compute_return_gaps(mdp, gap)
    variance = compute_step_variances(mdp, solution)
    variance_lower, variance_upper = bound_conditional_variance(mdp, variance)

    # An infinite gap contributes neither to a minimum nor to a sum of inverses.
    positive_return_gap = np.where(return_gap > 0, return_gap, np.inf)
    positive_gap = np.where(reachable[..., None] & (gap > 0), gap, np.inf)
    optimal_counts = reachable * (gap == 0).sum(axis=-1)  # (I, H, S)
    tied_counts = optimal_counts * (optimal_counts > 1)

    table_dimensions = ("instance", *STATE_ACTION_DIMENSIONS)
    step_dimensions = ("instance", "step")
    table_axes = (1, 2, 3)
    variables = {
        "gap": (table_dimensions, gap),
        "return_gap": (table_dimensions, return_gap),
        "variance": (table_dimensions, variance),
        "reachable": ((*step_dimensions, "state"), reachable),
        "min_gap": ("instance", positive_gap.min(axis=table_axes)),
        "min_gap_by_step": (step_dimensions, positive_gap.min(axis=(2, 3))),
        "optimal_pairs": ("instance", optimal_counts.sum(axis=(1, 2))),
        "optimal_pairs_by_step": (step_dimensions, optimal_counts.sum(axis=2)),
        "multiple_optimal_pairs": ("instance", tied_counts.sum(axis=(1, 2))),
        "suboptimal_pairs": ("instance", np.isfinite(positive_gap).sum(axis=table_axes)),
        "inverse_gap_sum": ("instance", (1 / positive_gap).sum(axis=table_axes)),
        "min_return_gap": ("instance", positive_return_gap.min(axis=table_axes)),
        "inverse_return_gap_sum": ("instance", (1 / positive_return_gap).sum(axis=table_axes)),
        "conditional_variance": ("instance", variance_upper),
        "conditional_variance_lower": ("instance", variance_lower),
    }
    return xr.Dataset(variables, make_state_action_coords(mdp), attrs={"mdp_name": mdp.name})
