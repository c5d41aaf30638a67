"""Return gaps, variances and unavailable actions, against manual results and exhaustive search."""

import itertools
import math

import numpy as np
import pytest
import xarray as xr

import qgap_jax as qg

H, S, A = 3, 3, 2


def sample_mdp(seed, successors):
    """Return an MDP with ties, unreachable states, unavailable actions and rewards in [-1, 4]."""
    rng = np.random.default_rng(seed)
    transitions = qg.random_mdp(H, S, A, seed=seed, successors=successors).transitions
    available = rng.random((H, S, A)) < 0.7
    available |= rng.integers(A, size=(H, S, 1)) == np.arange(A)  # at least one in each state
    initial = [[1, 0, 0], [0.3, 0.7, 0], [0.2, 0.3, 0.5]][seed % 3]
    return qg.MDP(
        rng.integers(-1, 4, (H, S, A)),
        transitions,
        initial,
        available=available if seed % 4 else None,
        reward_range=(-1, 4),
        noise="bernoulli" if seed % 2 else None,
    )


def search_all_policies(mdp):
    """Return the return gaps, the variances and the maximum conditional total variance.

    They are computed by their definitions, over every path of every deterministic policy.
    """
    _, v, gap = qg.solve(mdp)
    transitions = mdp.transitions
    next_values = np.vstack([v[1:], np.zeros(S)])[:, None, None]
    mean_next_value = (transitions * next_values).sum(-1, keepdims=True)
    variance = (transitions * (next_values - mean_next_value) ** 2).sum(-1)
    if mdp.noise:
        variance += (mdp.rewards + 1) * (4 - mdp.rewards)

    steps = np.arange(H)
    paths = np.array(list(itertools.product(range(S), repeat=H)))
    path_indices = np.arange(len(paths))[:, None]
    min_cost = np.full((H, S, A), np.inf)
    max_variance = 0
    for actions in itertools.product(*map(np.flatnonzero, mdp.available.reshape(-1, A))):
        policy = np.reshape(actions, (H, S))
        visited = (steps, paths, policy[steps, paths])
        step_probabilities = transitions[visited][path_indices, steps[:-1], paths[:, 1:]]
        path_probabilities = mdp.initial[paths[:, 0]] * step_probabilities.prod(axis=1)
        cumulative_gaps = gap[visited].cumsum(axis=1)
        total_variances = variance[visited].sum(axis=1)
        for h, s in np.ndindex(H, S):
            weights = path_probabilities * (paths[:, h] == s)
            if weights.any():
                max_variance = max(max_variance, weights @ total_variances / weights.sum())
            weights = weights * (cumulative_gaps[:, h] > 0)
            if weights.any():
                index = (h, s, policy[h, s])
                cost = weights @ cumulative_gaps[:, h] / weights.sum()
                min_cost[index] = min(min_cost[index], cost)
    return_gap = np.where(np.isinf(min_cost), 0, np.maximum(gap, min_cost / H))
    return (
        np.where(mdp.available, return_gap, np.nan),
        np.where(mdp.available, variance, np.nan),
        max_variance,
    )


@pytest.mark.parametrize("successors", [1, 2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_profile_matches_exhaustive_search(seed, successors):
    mdp = sample_mdp(seed, successors)
    profile = qg.gap_profile(mdp).sel(instance=0)
    return_gap, variance, max_variance = search_all_policies(mdp)
    np.testing.assert_allclose(profile.return_gap, return_gap, atol=1e-12)
    np.testing.assert_allclose(profile.variance, variance, atol=1e-12)
    lower = profile.conditional_variance_lower.item()
    upper = profile.conditional_variance.item()
    assert lower - 1e-12 <= max_variance <= upper + 1e-12
    if successors == 1:
        assert lower == pytest.approx(upper)


def test_conditional_variance_includes_improbable_noisy_state():
    """As in Chen et al., the conditional variance stays large as the unconditional one vanishes."""
    rewards = [[[0], [0]], [[0], [0.5]]]
    transitions = np.broadcast_to([1 - 1e-6, 1e-6], (2, 2, 1, 2))
    profile = qg.gap_profile(qg.MDP(rewards, transitions, [1, 0], noise="bernoulli"))
    for name in ("conditional_variance", "conditional_variance_lower"):
        assert profile[name].item() == pytest.approx(0.25 + 0.25e-6, abs=1e-11)


def test_dann_tree_matches_manual_calculation():
    mdp = qg.dann_tree(branches=2, gap=0.3, small_gap=0.02)
    profile = qg.gap_profile(mdp).sel(instance=0)
    np.testing.assert_allclose(profile.return_gap[0, 0], [0, 0.48, 0.48])
    np.testing.assert_allclose(
        profile.return_gap[1, :3, :2], [[0, 0.3], [0.16, 0.5 / 3], [0.16, 0.5 / 3]]
    )
    np.testing.assert_allclose(profile.return_gap[2, :, 0], [0, 0.1, 0.16, 0.5 / 3])
    assert (profile.optimal_pairs, profile.suboptimal_pairs) == (8, 5)

    bounds = qg.regret_bounds(mdp, 1000).squeeze()
    log = math.log(1000)
    assert bounds.return_gap.item() == pytest.approx((0.2 * 0.8 / 0.1 + 0.02 * 0.98 / 0.16) * log)
    inverse_return_gap_sum = 2 / 0.48 + 1 / 0.3 + 1 / 0.1 + 3 / 0.16 + 3 * 6
    assert bounds.return_gap_relaxed.item() == pytest.approx(inverse_return_gap_sum * log)
    inverse_gap_sum = 2 / 0.48 + 1 / 0.3 + 2 / 0.02
    state_action_count = (6 + 7 + 4) / 3
    expected = (0.25 * inverse_gap_sum + 0.25 * 8 / 0.02 + state_action_count * 3**4 * 4) * log
    assert bounds.variance_dependent.item() == pytest.approx(expected)


def test_unavailable_action_changes_no_gap_or_bound():
    mdp = sample_mdp(0, 2)
    padded_mdp = qg.MDP(
        np.insert(mdp.rewards, 0, 99, axis=2),
        np.insert(mdp.transitions, 0, 99, axis=2),
        mdp.initial,
        available=[[0, 1, 1]] * S,
        reward_range=(-1, 4),
        action_names=[-1, 0, 1],
    )
    decided = np.indices((H, S)).sum(axis=0) % 2 == 0
    xr.testing.assert_allclose(qg.regret_bounds(padded_mdp, 99), qg.regret_bounds(mdp, 99))
    for function in (qg.gap_profile, lambda mdp: qg.multi_step_means(mdp, decided)):
        xr.testing.assert_allclose(function(padded_mdp).sel(action=[0, 1]), function(mdp))
    assert qg.multi_step_means(padded_mdp, decided).bias.sel(action=-1).isnull().all()
    with pytest.raises(ValueError, match="not available"):
        qg.multi_step_means(padded_mdp, decided, np.zeros((H, S), int))


def test_profile_of_instance_is_independent_of_other_instances():
    mdps = [sample_mdp(seed, successors) for seed, successors in ((1, 1), (3, 2), (5, 3))]

    def stack_instances(mdps):
        return qg.MDP(
            [mdp.rewards for mdp in mdps],
            [mdp.transitions for mdp in mdps],
            [mdp.initial for mdp in mdps],
            available=[mdp.available for mdp in mdps],
            noise="bernoulli",
        )

    for function in (qg.gap_profile, lambda mdp: qg.regret_bounds(mdp, 99)):
        batched = function(stack_instances(mdps))
        for i, mdp in enumerate(mdps):
            expected = function(stack_instances([mdp])).isel(instance=0, drop=True)
            xr.testing.assert_allclose(batched.isel(instance=i, drop=True), expected, rtol=1e-14)
