"""The instance lower bound, against known constants and the solutions of its primal problems."""

import re
import subprocess
import sys
import types

import lower_bound_reference as reference
import numpy as np
import pytest
import xarray as xr
from helpers import run_on_cpu
from scipy import optimize, special

import qgap_jax as qg
from qgap_jax.theory import divergences, exploration_costs, lower_bound

NOISE_MODELS = [None, "bernoulli", "gaussian"]
# Older versions of SciPy warn in the SLSQP solver of the reference.
pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:Values in x were outside bounds:RuntimeWarning"
)


def get_constant(mdp):
    return qg.compute_lower_bound(mdp).constant.item()


def make_bandit(means, **options):
    return qg.MDP([[means]], np.ones((1, 1, len(means), 1)), **options)


def compute_bernoulli_divergence(p, q):
    return special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)


def sample_sparse_mdp(seed, noise=None, shape=(3, 3, 2)):
    """Sample an MDP with ties, missing actions, unreachable states and a non-uniform start."""
    generator = np.random.default_rng(seed)
    S = shape[1]
    rewards = generator.integers(5, size=shape) / 4 if seed % 2 else generator.random(shape)
    weights = generator.integers(1, 4, (*shape, S)) * (generator.random((*shape, S)) < 0.15)
    weights += np.eye(S, dtype=int)[generator.integers(S, size=shape)]
    available = generator.random(shape) < 0.8
    available[..., -1] |= ~available.any(axis=-1)
    initial = np.pad([0.25, 0.75] if seed % 3 == 0 else [1, 0], (0, S - 2))
    transitions = weights / weights.sum(axis=-1, keepdims=True)
    return qg.MDP(rewards, transitions, initial, available=available, noise=noise)


@pytest.mark.parametrize(
    "means", [[0.7, 0.5, 0.2], [0.6, 0.6, 0.0], [1.0, 0.5], [0.5, 0.4999], [1 - 1e-9, 0.3]]
)
def test_bandit_matches_lai_and_robbins(means):
    best = max(means)
    suboptimal_means = np.array([mean for mean in means if mean < best])
    gaps = best - suboptimal_means
    expected = (gaps / compute_bernoulli_divergence(suboptimal_means, best)).sum()
    assert get_constant(make_bandit(means, noise="bernoulli")) == pytest.approx(expected, rel=1e-7)
    gaussian_bandit = make_bandit(means, noise="gaussian", noise_std=3)
    assert get_constant(gaussian_bandit) == pytest.approx((18 / gaps).sum())
    assert get_constant(make_bandit(means)) == 0


@pytest.mark.parametrize(
    ("shape", "deterministic", "triple_count", "bernoulli"),
    [
        ((2, 3, 3), 0.58459, 3, 12.679),
        ((5, 5, 5), 15.472, 20, 396.25),
        ((7, 8, 6), 33.346, 38, 831.71),
        ((10, 15, 10), 140.89, 102, 2568.9),
    ],
)
def test_constants_of_paper_mdps(shape, deterministic, triple_count, bernoulli):
    mdp = qg.random_mdp(*shape)
    assert (qg.compute_lower_bound(mdp).min_visits > 0).sum() == triple_count
    inverse_gap_sum = qg.gap_profile(mdp).inverse_gap_sum.item()
    for noisy_mdp, expected in [
        (mdp, deterministic),
        (mdp.with_noise(), bernoulli),
        (mdp.with_noise("gaussian", 0.5**0.5), inverse_gap_sum),
    ]:
        bounds = qg.regret_bounds(noisy_mdp, [1, 1000]).sel(instance=0)
        np.testing.assert_allclose(bounds.instance_lower, [0, expected * np.log(1000)], rtol=5e-5)
        assert (bounds.instance_lower_method, bounds.instance_lower_reason) == ("closed form", "")


@pytest.mark.parametrize("noise", NOISE_MODELS)
@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.extended)], ids=str
)
def test_sparse_mdps_match_primal_problems(seeds, noise):
    methods = set()
    for seed in seeds:
        mdp = sample_sparse_mdp(seed, noise)
        bound = qg.compute_lower_bound(mdp).sel(instance=0)
        shifts = reference.compute_shifts_by_enumeration(mdp)
        min_visits = reference.compute_min_visits(mdp, shifts)
        np.testing.assert_allclose(bound["shift"], shifts, rtol=1e-9)
        np.testing.assert_allclose(bound.min_visits, min_visits, rtol=1e-4)
        expected = reference.solve_flow_program(mdp, bound.min_visits.values)
        assert bound.constant.item() == pytest.approx(expected, rel=1e-7)
        methods.add(bound.method.item())
    assert methods == {"closed form", "linear program"}


@pytest.mark.parametrize("seed", range(6))
def test_raising_a_reward_by_its_shift_changes_the_optimal_value(seed):
    mdp = sample_sparse_mdp(seed, "gaussian", shape=(7, 6, 3))
    bound = qg.compute_lower_bound(mdp).sel(instance=0)
    expected = reference.solve_flow_program(mdp, bound.min_visits.values)
    assert bound.constant.item() == pytest.approx(expected, rel=1e-7)

    shifts = bound["shift"].values
    triples = np.flatnonzero((shifts > 0) & (shifts < np.inf))
    increases = (np.eye(shifts.size)[triples] * shifts.flat[triples][:, None]).reshape(-1, 7, 6, 3)
    optimal_value = qg.solve(mdp).v[0] @ mdp.initial
    for factor in (0.999, 1.001):
        rewards = mdp.rewards + factor * increases
        alternatives = qg.MDP(rewards, mdp.transitions, mdp.initial, available=mdp.available)
        is_higher = qg.solve(alternatives).v[:, 0] @ mdp.initial > optimal_value + 1e-12
        assert (is_higher == (factor > 1)).all()


@pytest.mark.parametrize("noise", NOISE_MODELS)
def test_unreachable_state_does_not_change_the_constant(noise):
    mdp = qg.random_mdp(2, 3, 3, noise=noise)
    # The new state 0 has the highest value, and is also the padding of each row.
    rewards = np.insert(mdp.rewards, 0, 1, axis=1)
    transitions = np.insert(np.insert(mdp.transitions, 0, 0, axis=3), 0, [1, 0, 0, 0], axis=1)
    padded_mdp = qg.MDP(rewards, transitions, [0, 0.2, 0.3, 0.5], noise=noise)
    assert get_constant(padded_mdp) == pytest.approx(get_constant(mdp))


def test_one_path_explores_several_triples():
    # Action 1 has a gap of 0.5, and leads to a state with two equal actions. Each needs 2 / 0.5^2
    # visits, which also cover those that action 1 itself needs.
    rewards = [[[0.5, 0], [0, 0]], np.zeros((2, 2))]
    transitions = np.broadcast_to(np.eye(2), (2, 2, 2, 2))
    bound = qg.compute_lower_bound(qg.MDP(rewards, transitions, 0, noise="gaussian", noise_std=1))
    assert bound.method == "linear program"
    assert bound.constant.item() == pytest.approx(2 * 8 * 0.5)


@pytest.mark.parametrize("probability", [1e-3, 1e-12, 1e-100])
def test_linear_program_handles_improbable_states(probability):
    # Action 1 has a gap of 0.5, and rarely leads to state 1, whose visits cost 0.5 / probability.
    transitions = np.zeros((2, 2, 2, 2))
    transitions[..., 0] = 1
    transitions[0, 0, 1] = [1 - probability, probability]
    rewards = [[[0.5, 0], [0, 0]], np.zeros((2, 2))]
    bound = qg.compute_lower_bound(qg.MDP(rewards, transitions, 0, noise="gaussian", noise_std=1))
    assert bound["shift"][0, 1, 1, 0].item() == pytest.approx(0.5 / probability)
    assert bound.constant.item() == pytest.approx(8 * 0.5)


@pytest.mark.parametrize("gap", [0.1, 1e-9, 1e-20])
def test_small_gap_is_accurate_next_to_large_values(gap):
    # From state 0, action 1 is optimal if it leads to state 1 with a probability above the gap.
    rewards = [[[gap, 0], [0, 0]], [[0, 0], [1, 1]]]
    transitions = np.broadcast_to(np.eye(2)[:, None], (2, 2, 2, 2))
    assert get_constant(qg.MDP(rewards, transitions)) == pytest.approx(gap / -np.log1p(-gap))


@pytest.mark.parametrize("offset", [0.6, 0.7, 0.8])
def test_small_gap_has_the_gaussian_limit(offset):
    # As the gap tends to 0, the divergence tends to gap^2 / (2 Var(V*)).
    p = np.array([0.3, 0.1, 0.6])
    values = offset + np.array([0.01, 0.02, 0.04])
    rewards = [[[1e-13, 0], [0, 0], [0, 0]], np.repeat(values[:, None], 2, axis=1)]
    bound = qg.compute_lower_bound(qg.MDP(rewards, np.broadcast_to(p, (2, 3, 2, 3))))
    triple = bound.isel(instance=0, step=0, state=0, action=1)
    variance = p @ (values - p @ values) ** 2
    np.testing.assert_allclose(triple.min_visits, 2 * variance / triple["shift"] ** 2, rtol=1e-4)


@pytest.mark.parametrize("noise", [None, "bernoulli"])
def test_action_that_can_at_best_tie_needs_no_visits(noise):
    # The optimal action has the maximum reward and the best next state, up to rounding.
    for seed in range(20):
        generator = np.random.default_rng(seed)
        values = np.sort(generator.random(3))
        rewards = [np.ones((3, 2)), np.repeat(values[:, None], 2, axis=1)]
        transitions = np.broadcast_to(np.eye(3)[:, None], (2, 3, 2, 3)).copy()
        transitions[0, 2, 1] = generator.dirichlet(np.ones(3))
        assert get_constant(qg.MDP(rewards, transitions, noise=noise)) == 0


@pytest.mark.parametrize("noise", [None, "bernoulli"])
def test_rewards_by_transition_match_primal_problem(noise):
    generator = np.random.default_rng(0)
    rewards = generator.random((2, 2, 2, 2))
    transitions = generator.dirichlet(np.ones(2), (2, 2, 2))
    options = {"axes": "hsan", "reward_axes": "hsan", "noise": noise}
    mdp = qg.MDP.from_arrays(rewards, transitions, **options)
    _, v, gap = qg.solve(mdp)
    expected = 0
    for h, s, a in np.argwhere(gap > 0):
        p, r = transitions[h, s, a], rewards[h, s, a]
        next_values = v[1] if h == 0 else np.zeros(2)
        if noise is None:
            outcomes = (np.append(p, [0, 0]), np.append(next_values + r, next_values + 1))
        else:
            outcomes = (np.append(p * (1 - r), p * r), np.append(next_values, next_values + 1))
        divergence = reference.minimize_primal_divergence([outcomes[0]], [outcomes[1]], v[h, s])
        expected += gap[h, s, a] / divergence
    assert get_constant(mdp) == pytest.approx(expected, rel=1e-5)

    # An instance whose rewards do not depend on the transition keeps its own class of MDPs.
    mean_rewards = np.broadcast_to(mdp.rewards[..., None], rewards.shape)
    batch = qg.MDP.from_arrays(
        np.stack([rewards, mean_rewards]), transitions, **options | {"reward_axes": "ihsan"}
    )
    expected_constants = [get_constant(mdp), get_constant(mdp.with_mean_rewards())]
    np.testing.assert_allclose(qg.compute_lower_bound(batch).constant, expected_constants)


@pytest.mark.parametrize("noise", NOISE_MODELS)
@pytest.mark.parametrize("scale", [1e-9, 5, 1e9])
def test_constant_has_the_units_of_rewards(scale, noise):
    for mdp in (qg.random_mdp(3, 3, 2), sample_sparse_mdp(0, shape=(5, 5, 2))):
        scaled_mdp = qg.MDP(
            scale * (mdp.rewards - 2),
            mdp.transitions,
            mdp.initial,
            available=mdp.available,
            reward_range=(-2 * scale, -scale),
            noise=noise,
            noise_std=scale / 2 if noise == "gaussian" else None,
        )
        expected = scale * get_constant(mdp.with_noise(noise))
        assert expected > 0
        np.testing.assert_allclose(get_constant(scaled_mdp), expected, rtol=1e-8)


@pytest.mark.parametrize("noise", NOISE_MODELS)
def test_stationary_mdp_equals_its_expansion(noise):
    mdp = qg.random_mdp(4, 6, 2, successors=1, stationary=True, noise=noise)
    expected = qg.compute_lower_bound(qg.MDP(mdp.rewards.copy(), mdp.transitions, noise=noise))
    assert expected.method == "linear program"
    xr.testing.assert_allclose(qg.compute_lower_bound(mdp), expected)


def test_instances_and_blocks_are_independent(monkeypatch):
    mdps = [sample_sparse_mdp(seed, "bernoulli") for seed in range(8)]
    expected = xr.concat([qg.compute_lower_bound(mdp) for mdp in mdps], "instance")
    batch = qg.MDP(
        *([getattr(mdp, name) for mdp in mdps] for name in ("rewards", "transitions", "initial")),
        available=[mdp.available for mdp in mdps],
        noise="bernoulli",
    )
    monkeypatch.setattr(divergences, "_BLOCK_SIZE", 20)
    monkeypatch.setattr(exploration_costs, "_BLOCK_SIZE", 1)
    actual = qg.compute_lower_bound(batch)
    xr.testing.assert_allclose(actual, expected.assign_coords(instance=range(8)), rtol=1e-9)


@pytest.mark.parametrize(
    "make_mdp",
    [lambda: qg.random_mdp(10, 15, 10, 600, stationary=True), lambda: qg.deep_sea(100)],
    ids=["many instances", "large linear program"],
)
@pytest.mark.extended
def test_slow_bound_is_skipped_by_default(make_mdp, monkeypatch):
    monkeypatch.delattr(lower_bound, "_solve_lower_bound")
    bounds = qg.regret_bounds(make_mdp(), 10)
    assert bounds.instance_lower.isnull().all() and bounds.coarse.notnull().all()
    assert (bounds.instance_lower_method == "none").all()
    assert "call qg.compute_lower_bound(mdp)" in bounds.instance_lower_reason[0].item()


def test_time_limit_admits_100_instances_of_the_largest_paper_mdp():
    mdp = qg.random_mdp(10, 15, 10, instances=100, stationary=True)  # samples one step only
    estimate = lower_bound._estimate_seconds(mdp, qg.gap_profile(mdp))
    assert estimate <= lower_bound._MAX_ESTIMATED_SECONDS


def test_bound_is_not_computed_unless_shown(monkeypatch):
    results = [run_on_cpu(qg.UCBHoeffding(), qg.random_mdp(2, 3, 3, seed=0), k, 2) for k in (9, 50)]
    monkeypatch.delattr(lower_bound, "_solve_lower_bound")
    qg.plot_bounds(results[0], bounds="coarse")
    qg.fit_scaling(results, "episodes")


def test_instance_lower_argument_overrides_the_time_limit(monkeypatch):
    mdp = qg.random_mdp(2, 3, 3)
    assert qg.regret_bounds(mdp, 10, instance_lower=False).instance_lower.isnull()
    monkeypatch.setattr(lower_bound, "_MAX_ESTIMATED_SECONDS", 0)
    assert qg.regret_bounds(mdp, 10, instance_lower=True).instance_lower > 0
    with pytest.raises(ValueError, match="instance_lower 'yes'"):
        qg.regret_bounds(mdp, 10, instance_lower="yes")


def test_numerical_failures_give_nan_with_the_reason(monkeypatch):
    transitions = np.zeros((3, 2, 2, 2))
    transitions[..., 0] = 1
    transitions[0, 0, 1, 1] = transitions[1, 1, :, 1] = 1e-200
    rewards = np.zeros((3, 2, 2))
    rewards[0, 0, 0] = 0.5
    for mdp in (qg.MDP(rewards, transitions, 0), make_bandit([1e-200, 0], noise="gaussian")):
        bound = qg.compute_lower_bound(mdp)
        assert bound.constant.isnull() and "too small" in bound.reason.item()

    failure = types.SimpleNamespace(success=False, fun=1.0)
    monkeypatch.setattr(optimize, "linprog", lambda *arguments, **options: failure)
    bound = qg.compute_lower_bound(qg.deep_sea(4))
    assert bound.constant.isnull() and bound.method == "none" and "solver" in bound.reason.item()


@pytest.mark.extended
def test_closed_form_does_not_import_the_solver():
    program = (
        "import sys, qgap_jax as qg\n"
        "qg.regret_bounds(qg.MDP([[[1, 0]]], [[[[1], [1]]]], noise='bernoulli'), 9)\n"
        "assert 'scipy.optimize' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_inspect_prints_the_bound_or_the_reason(qgap, monkeypatch):
    text = "episodes = 1000\n[mdp]\nhorizon = 5\nstates = 5\nactions = 5\n"
    expected = "instance_lower = C ln K = 107, with C = 15.5 from the closed form."
    assert expected in qgap("inspect", "e.toml", text=text)
    output = qgap("inspect", "e.toml", text=f"{text}successors = 3\ninstances = 9")
    assert re.search(r"closed form \(\d of the instances\)", output)
    assert "from the linear program." in qgap("inspect", "e.toml", text=f"{text}successors = 1")
    assert "uses the features" not in output
    assert "uses the features" in qgap("inspect", "e.toml", text=f"{text}feature_dimension = 3")
    monkeypatch.setattr(lower_bound, "_MAX_ESTIMATED_SECONDS", 0)
    assert "instance_lower is not available: it is est" in qgap("inspect", "e.toml", text=text)


def test_plot_bounds_draws_the_true_height(monkeypatch):
    def get_legend_text(ax):
        legend = ax.get_legend() or ax.figure.legends[0]
        return " ".join(text.get_text() for text in [legend.get_title(), *legend.get_texts()])

    mdp = qg.random_mdp(2, 3, 3)
    result = run_on_cpu(qg.UCBHoeffding(), mdp, 50, 2)
    ax = qg.plot_bounds(result)
    episodes, values = ax.lines[-1].get_data()
    assert episodes[0] == 2 and "(asymptotic; closed form)" in get_legend_text(ax)
    np.testing.assert_allclose(values, 0.58459 * np.log(episodes), rtol=1e-5)
    assert "instance" not in get_legend_text(qg.plot_bounds(result, bounds="coarse"))

    assert "features" not in get_legend_text(ax)
    linear_mdp = mdp.with_features(np.eye(9).reshape(3, 3, 9))
    linear_result = run_on_cpu(qg.UCBHoeffding(), linear_mdp, 50, 2)
    assert "not for agents that use features" in get_legend_text(qg.plot_bounds(linear_result))

    bandit_result = run_on_cpu(qg.UCBHoeffding(), make_bandit([0.2, 0.7]), 50, 2)
    assert "lower bound is 0" in get_legend_text(qg.plot_bounds(bandit_result))

    monkeypatch.setattr(lower_bound, "_MAX_ESTIMATED_SECONDS", 0)
    assert "is not\ncomputed" in get_legend_text(qg.plot_bounds(result))
    explicit_line = qg.plot_bounds(result, bounds="instance_lower").lines[-1]
    np.testing.assert_array_equal(explicit_line.get_ydata(), values)
