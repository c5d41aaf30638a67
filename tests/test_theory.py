"""Gap profiles, regret bounds, probes, and the two defects of AMB."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, SMALL_BONUS_AGENTS, get_small_mdp, make_family_plan, run_on_cpu

import qgap_jax as qg
from qgap_jax.lane.probes import BUILT_IN_PROBES
from qgap_jax.theory.bounds import BOUND_NAMES

GAPS = [[[0, 0.1], [0, 0.5]], [[0, 0], [0.25, 0]]]


def test_profile_and_bounds_match_manual_calculation():
    mdp = qg.mdp_from_gaps(GAPS)
    profile = qg.gap_profile(mdp).sel(instance=0)
    np.testing.assert_allclose(profile.min_gap_by_step, [0.1, 0.25])
    assert profile.optimal_pairs_by_step.values.tolist() == [2, 3]
    assert (profile.optimal_pairs, profile.multiple_optimal_pairs) == (5, 2)
    assert (profile.min_gap.item(), profile.inverse_gap_sum.item()) == pytest.approx((0.1, 16))

    bounds = qg.regret_bounds(mdp, [10, 100]).sel(instance=0, episode=100)
    log = math.log(800)
    expected = {
        "fine_grained": 32 * 16 * log + 8 * 3 * 10 * log + 32,
        "fine_grained_optimal": 240 * log,
        "fine_grained_relaxed": 512 * log + 32 * 5 * 10 * log + 32,
        "refined_amb": 512 * log + 32 * 2 * 10 * log,
        "coarse": 64 * 4 * 10 * log,
        "worst_case": math.sqrt(16 * 800 * log),
        "minimax_lower": math.sqrt(4 * 800),
        "model_based": (16 + 50 + 4) * log,
    }
    assert {name: bounds[name].item() for name in expected} == pytest.approx(expected)


def test_bounds_match_limiting_cases_of_paper():
    H, S, A = SHAPE
    D = 0.01
    log = math.log(S * A * H * 1000)
    single_gap = np.zeros(SHAPE)
    single_gap[-1, 0, 1] = D
    bounds = qg.regret_bounds(qg.mdp_from_gaps(single_gap), 1000).squeeze()
    assert bounds.fine_grained.item() == pytest.approx(H**5 * log / D + S * A * H**3)
    assert (bounds.coarse / bounds.fine_grained_suboptimal).item() == pytest.approx(H * S * A)

    equal_gaps = np.broadcast_to([0, D, D], SHAPE)
    bounds = qg.regret_bounds(qg.mdp_from_gaps(equal_gaps), 1000).squeeze()
    without_burn_in = bounds.fine_grained_relaxed - S * A * H**3
    assert without_burn_in.item() == pytest.approx(bounds.coarse.item())
    assert bounds.fine_grained <= bounds.fine_grained_relaxed


def test_bounds_are_finite_without_positive_gaps():
    mdp = qg.mdp_from_gaps(np.zeros(SHAPE))
    assert qg.gap_profile(mdp).min_gap.item() == np.inf
    bounds = qg.regret_bounds(mdp, 10)
    assert np.isfinite(bounds.to_dataarray()).all()
    assert bounds.coarse.item() == 0


def test_bounds_scale_with_reward_range():
    mdp = get_small_mdp(3)
    scaled_mdp = qg.MDP(5 * mdp.rewards - 1, mdp.transitions, reward_range=(-1, 4))
    bounds = qg.regret_bounds(mdp, 9)
    scaled_bounds = qg.regret_bounds(scaled_mdp, 9)
    for name in BOUND_NAMES:
        np.testing.assert_allclose(scaled_bounds[name], 5 * bounds[name])


def test_profile_excludes_unreachable_states():
    profile = qg.gap_profile(qg.deep_sea(5)).squeeze()
    assert profile.reachable.sum("state").values.tolist() == [1, 2, 3, 4, 5]
    assert profile.optimal_pairs + profile.suboptimal_pairs == 2 * 15


@pytest.mark.parametrize("agent", [qg.UCBHoeffding(c=0.02), qg.RefinedAMB(c=0.02)])
@pytest.mark.extended
def test_probes_match_numpy_reference(agent):
    mdp = get_small_mdp().with_noise()
    result = run_on_cpu(agent, mdp, 800, 5, record=["visits", *BUILT_IN_PROBES])
    lane = result.isel(agent=0, instance=0, seed=2)
    final = lane.isel(episode=-1)

    reference_agent = reference.PaperAgent(agent.name, SHAPE, agent.c)
    q, _, gap = qg.solve(mdp)
    eliminates_actions = agent.name != "ucb-hoeffding"
    estimation_errors = np.zeros(SHAPE)
    violating_visits = np.zeros(SHAPE)

    def find_violations():
        is_violated = reference_agent.upper < q - 1e-9
        if eliminates_actions:
            is_violated |= reference_agent.lower > q + 1e-9
        return is_violated

    def record_episode(states, actions, rewards):
        for h, (s, a) in enumerate(zip(states, actions, strict=False)):
            upper = reference_agent.upper[h, s, a]
            if not eliminates_actions:
                estimation_errors[h, s, a] += upper - q[h, s, a]
            elif reference_agent.candidate[h, s].sum() > 1:
                estimation_errors[h, s, a] += upper - reference_agent.lower[h, s, a]
            violating_visits[h, s, a] += find_violations()[h, s].any()

    visits = reference.replay_episodes(reference_agent, mdp, 800, 2, on_episode=record_episode)
    np.testing.assert_allclose(lane.estimation_error, estimation_errors, atol=1e-8)
    np.testing.assert_array_equal(lane.violating_visits, violating_visits)
    assert final.violations == find_violations().sum() > 0
    assert final.suboptimal_visits == visits[gap > 0].sum()
    assert (lane.suboptimal_visits + lane.optimal_visits == 3 * lane.episode).all()
    if eliminates_actions:
        candidates = reference_agent.candidate
        assert final.wrongly_dropped == (~candidates & (gap == 0)).sum() > 0
        assert final.decided.item() == pytest.approx((candidates.sum(axis=-1) == 1).mean())
    else:
        assert lane.decided.isnull().all()
        assert lane.candidate.isnull().all()


def test_theoretical_constants_preserve_optimism_and_errors_bound_regret():
    agents = [cls(c=2, failure_probability=0.05) for cls in (qg.UCBHoeffding, qg.RefinedAMB)]
    result = run_on_cpu(
        agents, get_small_mdp().with_noise(), 20_000, 5, record=["visits", *BUILT_IN_PROBES]
    )
    assert not result.violations.any()
    assert not result.violating_visits.any()
    assert (result.estimation_error >= result.gap * result.visits - 1e-9).isel(agent=0).all()


def test_custom_probe_records_outputs_without_changing_run():
    probe = qg.Probe(
        "custom",
        over_time=lambda tables: {"max_visits": tables.visits.max()},
        per_visit=lambda row, a: {"gap_sum": row.gap[a]},
        final=lambda tables: {"log_visits": jnp.log1p(tables.visits)},
    )
    probed = run_on_cpu(SMALL_BONUS_AGENTS[3], get_small_mdp(), 900, 5, record=probe)
    baseline = run_on_cpu(SMALL_BONUS_AGENTS[3], get_small_mdp(), 900, 5, record="visits")
    np.testing.assert_array_equal(probed.regret, baseline.regret)
    np.testing.assert_allclose(probed.gap_sum, baseline.visits * baseline.gap)
    np.testing.assert_allclose(probed.log_visits, np.log1p(baseline.visits))
    assert (probed.max_visits[..., -1] == baseline.visits.max(["step", "state", "action"])).all()
    assert "visits" not in probed


def test_run_without_probes_has_no_probe_state_or_functions():
    family_plan = make_family_plan(SMALL_BONUS_AGENTS[3], get_small_mdp())
    assert not family_plan.backend.abstract_state.sums
    assert not family_plan.executable.curve_probe
    assert not family_plan.executable.table_probe


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tables: {"x": tables.visits}, "'x' of over_time must have the shape"),
        (lambda tables: {"regret": tables.visits.sum()}, "already in use"),
        (lambda tables: tables.visits.sum(), "must return a dict"),
    ],
)
def test_invalid_probe_output_raises(function, message):
    probe = qg.Probe("custom", over_time=function)
    with pytest.raises((ValueError, TypeError), match=message):
        run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 10, record=probe)


def test_weighted_sum_identity_fails_for_amb_after_truncation():
    targets = np.random.default_rng(0).uniform(0, 2, 200)
    assert abs(qg.weighted_sum_identity(qg.RefinedAMB(), 3, targets).residual).max() < 1e-12
    assert abs(qg.weighted_sum_identity(qg.AMB(c=0.1), 3, targets).residual).max() < 1e-12
    # With H = 1 and c = 2, U_1 = min(1, 0.5 + 2), but the weighted sum is 2.5.
    assert qg.weighted_sum_identity(qg.AMB(), 1, [0.5]).residual.item() == pytest.approx(-1.5)
    residuals = qg.weighted_sum_identity(qg.AMB(c=0.1), 3, [1, 1, 9, 1, 1]).residual.values
    assert abs(residuals[:2]).max() < 1e-12
    assert (residuals[2:] < -0.1).all()


@pytest.mark.parametrize("seed", range(5))
def test_multi_step_estimate_is_unbiased_only_with_optimal_actions(seed):
    mdp = qg.random_mdp(4, 4, 3, instances=2, seed=seed)
    decided = np.random.default_rng(seed).random((4, 4)) < 0.5
    means = qg.multi_step_means(mdp, decided)
    np.testing.assert_allclose(means.bias, 0, atol=1e-12)
    np.testing.assert_allclose(means.probability.sum("stop"), 1)
    worst_policy = qg.solve(mdp).gap.argmax(axis=-1)
    assert qg.multi_step_means(mdp, decided, worst_policy).bias.min() < -0.01


def test_conditional_means_match_monte_carlo_estimates():
    mdp = qg.random_mdp(4, 4, 3)
    _, v, gap = qg.solve(mdp)
    decided = np.indices((4, 4)).sum(axis=0) % 2 == 0
    rng = np.random.default_rng(0)
    sample_count = 200_000

    s = np.zeros(sample_count, int)
    a = np.ones(sample_count, int)
    is_running = np.ones(sample_count, bool)
    reward = np.zeros(sample_count)
    value = np.zeros(sample_count)
    stop = np.full(sample_count, 4)
    for h in range(4):
        if h > 0:
            is_stopping = is_running & ~decided[h, s]
            value[is_stopping] = v[h, s[is_stopping]]
            stop[is_stopping] = h
            is_running &= ~is_stopping
            a = gap[h].argmin(axis=-1)[s]
        reward += is_running * mdp.rewards[h, s, a]
        cdf = mdp.transitions[h, s, a].cumsum(axis=-1)
        s = (rng.random((sample_count, 1)) > cdf[:, :-1]).sum(axis=1)

    exact = qg.multi_step_means(mdp, decided).sel(instance=0, step=0, state=0, action=1)
    for stop_step in range(1, 5):
        expected = exact.sel(stop=stop_step)
        mask = stop == stop_step
        assert mask.mean() == pytest.approx(expected.probability.item(), abs=0.005)
        for samples, mean in (
            (reward[mask], expected.reward_given_stop),
            (value[mask], expected.value_given_stop),
        ):
            standard_error = samples.std() / len(samples) ** 0.5
            assert abs(samples.mean() - mean) < 5 * standard_error + 1e-9
    assert abs(exact.reward_given_stop - exact.reward).max() > 0.5
    assert abs(exact.value_given_stop - exact.value).max() > 0.5
