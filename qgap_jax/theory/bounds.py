"""Regret bounds: the instance's lower bound, and others whose unknown constants are set to 1."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from qgap_jax.mdp.model import MDP
from qgap_jax.theory.gap_profile import gap_profile
from qgap_jax.theory.lower_bound import compute_constants
from qgap_jax.utils import validation

# The bounds whose constant factors are unknown.
ORDER_BOUND_NAMES = (
    "fine_grained",
    "fine_grained_relaxed",
    "refined_amb",
    "coarse",
    "worst_case",
    "minimax_lower",
    "model_based",
    "return_gap",
    "return_gap_relaxed",
    "variance_dependent",
)
BOUND_NAMES = (*ORDER_BOUND_NAMES, "instance_lower")

# The suffixes of the variables for the terms of a bound, in the order of `_compute_terms`.
_TERM_NAMES = ("suboptimal", "optimal", "burn_in")


def regret_bounds(
    mdp: MDP, episodes: int | Iterable[int], *, instance_lower: bool | None = None
) -> xr.Dataset:
    """Evaluate eleven regret bounds. Ten have constant factors set to 1, and are not guarantees.

    With T = K H, l = log(S A T), G the sum of the inverse gaps and D the minimum gap:

    fine_grained          H^5 l G + sum_h H^3 (sum_(j>h) sqrt|Z_opt_j|)^2 l / D_h + S A H^3
    fine_grained_relaxed  H^5 l G + H^5 |Z_opt| l / D + S A H^3
    refined_amb           H^5 l G + H^5 |Z_mul| l / D
    coarse                H^6 S A l / D
    worst_case            sqrt(H^4 S A T l)
    minimax_lower         sqrt(H^2 S A T)
    model_based           G l + |Z_opt| l / D + S A l
    return_gap            log K (sum of variance / return_gap, over the positive return gaps)
    return_gap_relaxed    log K (sum of 1 / return_gap, likewise)
    variance_dependent    log K (min(H^2 log K, Vc) G + min(H^2, Vc) |Z_opt| / D
                                 + S A H^4 max(S, H))

    Vc is `conditional_variance` of `gap_profile`. S A counts only the available actions, and log K
    is at least 1.

    The eleventh, `instance_lower`, is C ln K with the constant of `compute_lower_bound`. It is
    asymptotic, and holds only for uniformly good agents.

    Args:
        mdp: the MDP.
        episodes: one or more values of K.
        instance_lower: whether to compute that bound, which is otherwise NaN. By default it is
            computed unless that is estimated to take over 3 seconds.

    Returns:
        A dataset with each bound by (instance, episode), in units of unnormalised rewards. The
        terms of a sum are the additional variables NAME_suboptimal, NAME_optimal and NAME_burn_in.
        The coordinate `instance_lower_method` is "closed form", "linear program" or "none", and
        `instance_lower_reason` says why `instance_lower` is NaN.

    Raises:
        ValueError: if a value of `episodes` is not a positive integer, or `instance_lower` is
            not a bool or None.
    """
    values = np.ravel(episodes).tolist() if np.ndim(episodes) else [episodes]  # type: ignore[arg-type]
    episode_counts = [validation.validate_integer("episodes", value) for value in values]
    validation.validate_choice("value of instance_lower", instance_lower, [None, False, True])
    return compute_bounds_from_profile(
        mdp, gap_profile(mdp), np.array(episode_counts, np.int64), instance_lower
    )


def compute_bounds_from_profile(
    mdp: MDP, profile: xr.Dataset, episode_counts: np.ndarray, instance_lower: bool | None = None
) -> xr.Dataset:
    """Return the result of `regret_bounds`, given `profile = gap_profile(mdp)`."""
    terms_by_bound = _compute_terms(mdp, profile, episode_counts)
    values = {name: sum(terms_by_bound[name]) for name in ORDER_BOUND_NAMES}
    for name, terms in terms_by_bound.items():
        if len(terms) > 1:
            for term_name, term in zip(_TERM_NAMES, terms, strict=False):
                values[f"{name}_{term_name}"] = term
    # The product with the scale also broadcasts the terms that do not depend on K.
    scale = np.repeat(mdp.reward_scales[:, None], len(episode_counts), axis=1)
    values = {name: scale * value for name, value in values.items()}
    lower_bound = compute_constants(mdp, profile, instance_lower)
    values["instance_lower"] = lower_bound.constant[:, None] * np.log(episode_counts)
    return xr.Dataset(
        {name: (("instance", "episode"), value) for name, value in values.items()},
        coords={
            "instance": profile["instance"],
            "episode": episode_counts,
            "instance_lower_method": ("instance", lower_bound.method),
            "instance_lower_reason": ("instance", lower_bound.reason),
        },
    )


def _compute_terms(
    mdp: MDP, profile: xr.Dataset, episode_counts: np.ndarray
) -> dict[str, list[np.ndarray]]:
    """Return the terms of each bound, which broadcast to (I, len(episode_counts)).

    The bounds assume rewards in [0, 1], so gaps, variances and the results are normalised. The
    symbols are those of `regret_bounds`.
    """
    scale = mdp.reward_scales[:, None]
    gap = profile["gap"].values
    H = float(mdp.horizon)
    S = float(mdp.states)
    SA = np.isfinite(gap).sum(axis=(1, 2, 3))[:, None] / H
    T = episode_counts * H
    log_sat = np.log(SA * T)
    log_k = np.maximum(np.log(episode_counts), 1)

    G = profile["inverse_gap_sum"].values[:, None] * scale
    D = profile["min_gap"].values[:, None] / scale
    Z_opt = profile["optimal_pairs"].values[:, None]
    Z_mul = profile["multiple_optimal_pairs"].values[:, None]
    Vc = profile["conditional_variance"].values[:, None] / scale**2

    # sum_h (sum_(j>h) sqrt|Z_opt_j|)^2 / D_h
    roots = np.sqrt(profile["optimal_pairs_by_step"].values)
    later_root_sums = np.cumsum(roots[:, ::-1], axis=1)[:, ::-1] - roots
    step_terms = later_root_sums**2 * scale / profile["min_gap_by_step"].values
    step_sum = step_terms.sum(axis=1, keepdims=True)

    return_gap = profile["return_gap"].values
    inverse_return_gap = 1 / np.where(return_gap > 0, return_gap, np.inf)
    variance_ratio = profile["variance"].values * inverse_return_gap

    def sum_by_optimality(table: np.ndarray) -> list[np.ndarray]:
        """Return log K times the sums over the suboptimal and over the optimal actions."""
        masks = (gap > 0, gap == 0)
        return [table.sum(axis=(1, 2, 3), where=mask)[:, None] * log_k for mask in masks]

    return {
        "fine_grained": [H**5 * log_sat * G, H**3 * step_sum * log_sat, SA * H**3],
        "fine_grained_relaxed": [H**5 * log_sat * G, H**5 * Z_opt * log_sat / D, SA * H**3],
        "refined_amb": [H**5 * log_sat * G, H**5 * Z_mul * log_sat / D],
        "coarse": [H**6 * SA * log_sat / D],
        "worst_case": [np.sqrt(H**4 * SA * T * log_sat)],
        "minimax_lower": [np.sqrt(H**2 * SA * T)],
        "model_based": [G * log_sat, Z_opt * log_sat / D, SA * log_sat],
        "return_gap": [term / scale for term in sum_by_optimality(variance_ratio)],
        "return_gap_relaxed": [term * scale for term in sum_by_optimality(inverse_return_gap)],
        "variance_dependent": [
            np.minimum(H**2 * log_k, Vc) * G * log_k,
            np.minimum(H**2, Vc) * Z_opt / D * log_k,
            SA * H**4 * max(S, H) * log_k,
        ],
    }
