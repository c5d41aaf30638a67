"""Construction, validation and exact solution of MDPs, and the generators."""

import itertools

import numpy as np
import pytest
from helpers import get_small_mdp, run_on_cpu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import qgap_jax as qg
from qgap_jax.mdp import digest
from qgap_jax.mdp.solution import compute_policy_values

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))


def sample_arrays(shape, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.random((*shape, shape[1])) * (rng.random((*shape, shape[1])) < 0.6)
    p[..., 0] += p.sum(axis=-1) == 0
    return rng.normal(size=shape), p / p.sum(axis=-1, keepdims=True)


@given(SHAPES, st.integers(0, 1000))
def test_solve_matches_the_best_of_all_policies(shape, seed):
    H, S, A = shape
    r, p = sample_arrays(shape, seed)
    best = np.full(S, -np.inf)
    for policy in itertools.product(range(A), repeat=H * S):
        value = np.zeros(S)
        for h in reversed(range(H)):
            state_actions = np.arange(S), policy[h * S : (h + 1) * S]
            value = r[h][state_actions] + p[h][state_actions] @ value
        best = np.maximum(best, value)
    mdp = qg.MDP(r, p)
    solution = qg.solve(mdp)
    np.testing.assert_allclose(solution.v[0], best, atol=1e-12)
    np.testing.assert_allclose(solution.gap, solution.v[..., None] - solution.q, atol=1e-12)
    np.testing.assert_array_equal(mdp.transitions, p)


@pytest.mark.parametrize(("horizon", "states"), [(3, 3), (100, 7), (5, 300)])
def test_tie_with_rounding_error_has_gap_zero_and_gap_of_1e_9_is_kept(horizon, states):
    gaps = np.broadcast_to([0, 0, 1e-9, 0.3], (horizon, states, 4))
    solution = qg.solve(qg.mdp_from_gaps(gaps))
    assert (solution.q[..., 0] != solution.q[..., 1]).any()
    np.testing.assert_allclose(solution.gap, gaps, rtol=1e-3, atol=0)


def test_random_mdps_are_uniform_and_instances_independent_of_their_number():
    large_batch = qg.random_mdp(2, 4, 3, instances=400)
    small_batch = qg.random_mdp(2, 4, 3, instances=3)
    single = qg.random_mdp(2, 4, 3)
    np.testing.assert_array_equal(large_batch.transitions[:3], small_batch.transitions)
    np.testing.assert_array_equal(large_batch.rewards[0], single.rewards)
    assert single.initial.tolist() == [0.25] * 4 and qg.solve(small_batch).v.shape == (3, 2, 4)
    assert stats.kstest(large_batch.rewards.ravel(), "uniform").pvalue > 1e-4
    for s in range(4):
        assert (
            stats.kstest(large_batch.transitions[..., s].ravel(), stats.beta(1, 3).cdf).pvalue
            > 1e-4
        )


def test_sparse_random_mdps_have_uniform_distinct_successors():
    mdp = qg.random_mdp(20, 12, 10, successors=3)
    assert ((mdp.transitions > 0).sum(axis=-1) == 3).all() and mdp.successors.shape[-1] == 3
    assert stats.chisquare(np.bincount(mdp.successors.ravel())).pvalue > 1e-4


def test_every_layout_gives_the_same_mdp():
    r, p = (array[0] for array in sample_arrays((1, 3, 3)))
    next_state_rewards = np.random.default_rng(1).normal(size=p.shape)
    next_state_rewards += (r - (next_state_rewards * p).sum(axis=-1))[..., None]
    duplicate_successors = np.broadcast_to([2, 1, 0, 0, 1, 2], (3, 3, 6))
    for mdp in [
        qg.MDP.from_arrays(r, p, axes="san", reward_axes="sa", horizon=4),
        qg.MDP.from_arrays(r.T, p.transpose(1, 0, 2), axes="ASN", reward_axes="as", horizon=4),
        qg.MDP.from_arrays(next_state_rewards, p, axes="san", reward_axes="san", horizon=4),
        qg.MDP.from_successors(
            r, duplicate_successors, np.take_along_axis(p, duplicate_successors, -1) / 2, horizon=4
        ),
    ]:
        assert mdp.probabilities.shape[1] == 1 and mdp.shape == (4, 3, 3)
        np.testing.assert_allclose(mdp.transitions, [p] * 4)
        np.testing.assert_allclose(mdp.rewards, [r] * 4)


def test_an_mdp_is_read_only_and_keeps_no_view_of_its_input():
    r, p = sample_arrays((2, 2, 2))
    mdp = qg.MDP(r, p)
    expected = r.copy()
    r += 1
    np.testing.assert_array_equal(mdp.rewards, expected)
    with pytest.raises(ValueError, match="read-only"):
        mdp.rewards[0] = 0


@pytest.mark.parametrize("round_probabilities", [np.float32, lambda p: p.round(4)])
def test_rounded_rows_are_accepted(round_probabilities):
    original = qg.random_mdp(2, 100, 2)
    mdp = qg.MDP(original.rewards, round_probabilities(original.transitions))
    np.testing.assert_allclose(mdp.transitions.sum(axis=-1), 1, rtol=1e-13)


def replace_entry(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


R = get_small_mdp().rewards
P = get_small_mdp().transitions


@pytest.mark.parametrize(
    ("make_mdp", "message"),
    [
        (
            lambda: qg.MDP(replace_entry(R, (1, 2, 0), np.nan), P),
            r"nan at \(h, s, a\) = \(1, 2, 0\)",
        ),
        (lambda: qg.MDP(R, replace_entry(P, (1, 2, 0), [1, 0.075, 0, 0])), r"\(1, 2, 0\) is 1.075"),
        (
            lambda: qg.MDP(R, replace_entry(P, (0, 1, 2), [1.5, -0.5, 0, 0])),
            r"negative.*\(0, 1, 2, 1\)",
        ),
        (
            lambda: qg.MDP([R, R], [P, replace_entry(P, (0, 0, 0, 0), np.inf)]),
            r"\(instance, h.*\(1, 0",
        ),
        (lambda: qg.MDP(R, P[:, :3]), r"\(H, S, A, S\) = \(3, 4, 3, 4\)"),
        (lambda: qg.MDP(R[0], P[0]), "from_arrays"),
        (lambda: qg.MDP([R] * 2, [P] * 3), "numbers of instances"),
        (lambda: qg.MDP(R, P, [1, 1, 0, 0]), "initial must sum to 1, but the sum is 2"),
        (lambda: qg.MDP(R, P, [1, 0]), "initial must have the shape"),
        (lambda: qg.MDP("text", P), "real numbers"),
        (lambda: qg.MDP(R, P, reward_range=(0, 0.5)), "outside reward_range"),
        (lambda: qg.MDP(R, P, noise="poisson"), "bernoulli"),
        (lambda: qg.MDP.from_arrays(R[0], P[0], axes="san", reward_axes="sa"), "pass horizon"),
        (lambda: qg.MDP.from_arrays(R, P, axes="hsas", reward_axes="hsa"), "different letters"),
        (lambda: qg.MDP.from_arrays(R, P, axes="hsan", reward_axes="has"), "axis a has length 4"),
        (lambda: qg.MDP.from_successors(R, np.full(P.shape, 4), P), "from 0 to 3, but contains 4"),
        (lambda: qg.MDP(R, P, available=np.eye(4, 3)), r"no action.*\(0, 3\)"),
        (lambda: qg.MDP(R, P, available=np.ones((3, 4))), r"available must have the shape"),
        (lambda: qg.MDP(R, P, available=R), "only true and false"),
        (lambda: qg.MDP(R, replace_entry(P, (1, 2, 0), 0)), r"sum to 0 at.*\(1, 2, 0\).*-inf"),
        (lambda: qg.random_mdp(0, 2, 2), "horizon"),
        (lambda: qg.random_mdp(2, 2, 2, successors=3), "successors"),
        (lambda: qg.random_mdp(100, 10**6, 10), "GB"),
        (lambda: qg.mdp_from_gaps(np.full((1, 1, 2), 0.1)), "needs a gap of 0"),
        (lambda: qg.mdp_from_gaps([[[0, 1.5]]]), r"not 1.5 at \(h, s, a\) = \(0, 0, 1\)"),
        (lambda: qg.mdp_with_gaps(2, 2, 2, min_gap=0.1, small_gaps=5), "only 4 suboptimal"),
        (lambda: qg.mdp_with_gaps(2, 2, 2, min_gap=0.6), "at least min_gap"),
        (lambda: qg.mdp_with_gaps(2, 2, 2, min_gap=0.1, tied_states=5), "tied_states"),
    ],
)
def test_invalid_input_is_reported_with_its_index(make_mdp, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        make_mdp()


@given(st.integers(1, 8), st.integers(0, 6), st.floats(0.05, 0.95), st.integers(0, 99))
def test_mdp_with_gaps_has_the_requested_gaps(small_gaps, tied_states, other_gap, seed):
    mdp = qg.mdp_with_gaps(
        3,
        4,
        3,
        min_gap=0.01,
        small_gaps=small_gaps,
        other_gap=other_gap,
        tied_states=tied_states,
        instances=2,
        seed=seed,
    )
    solution = qg.solve(mdp)
    profile = qg.gap_profile(mdp)
    other_count = 24 - tied_states - small_gaps
    assert (mdp.reward_ranges == (0, 1)).all() and (np.ptp(solution.v, axis=-1) > 0).all()
    assert (np.isclose(solution.gap, 0.01).sum(axis=(1, 2, 3)) == small_gaps).all()
    assert (np.isclose(solution.gap, other_gap).sum(axis=(1, 2, 3)) == other_count).all()
    assert (profile.multiple_optimal_pairs == 2 * tied_states).all()


def test_default_reward_range_is_per_instance(tmp_path):
    batched = qg.MDP([10 * R, 1000 * R, R, np.full(R.shape, -2)], P)
    assert batched.reward_ranges.tolist() == [
        [10 * R.min(), 10 * R.max()], [1000 * R.min(), 1000 * R.max()], [0, 1], [-2, 0]
    ]  # fmt: skip
    unbatched = run_on_cpu(qg.UCBHoeffding(), qg.MDP(10 * R, P), 200, 2)
    stacked = run_on_cpu(qg.UCBHoeffding(), batched, 200, 2)
    np.testing.assert_array_equal(stacked.regret[:, :1], unbatched.regret)
    bounds = qg.regret_bounds(batched, 100).fine_grained
    assert bounds[0] == qg.regret_bounds(qg.MDP(10 * R, P), 100).fine_grained[0]
    qg.save_mdp(batched, tmp_path / "batched.npz")
    assert (qg.load_mdp(tmp_path / "batched.npz").reward_ranges == batched.reward_ranges).all()
    assert (qg.mdp_of(stacked.isel(instance=1)).reward_ranges == batched.reward_ranges[1]).all()


def test_format_1_result_keeps_its_shared_reward_range():
    result = run_on_cpu(qg.UCBHoeffding(), qg.MDP([R, 9 * R], P, reward_range=(-1, 9)), 10, 1)
    assert qg.mdp_of(result.drop_vars(["mdp_low", "mdp_high"])).reward_scales.tolist() == [10, 10]


def test_missing_action_is_ignored_and_has_nan_gap(tmp_path):
    r = np.array([[1, np.nan], [0, 3]])
    p = np.array([[[0, 1], [0, 0]], [[0, 1], [1, 0]]])
    available = [[True, False], [True, True]]
    qg.save_mdp(qg.MDP([r, r], [p, p], available=available), tmp_path / "saved.npz")
    for mdp in [
        qg.load_mdp(tmp_path / "saved.npz"),
        qg.MDP.from_arrays(r, p, axes="san", reward_axes="sa", horizon=2, available=available),
        qg.MDP.from_successors(
            r, np.tile([0, 1], (2, 2, 1)), p, horizon=2, available=[available] * 2
        ),
    ]:
        q, _, gap = qg.solve(mdp)
        np.testing.assert_array_equal(q[0], [[4, -np.inf], [3, 4]])
        np.testing.assert_array_equal(gap[0], [[0, np.nan], [1, 0]])
        assert mdp.available.tolist() == [available] * 2 and mdp.reward_ranges.tolist() == [[0, 3]]
        assert (mdp.probabilities.sum(axis=-1) == 1).all()
    assert qg.MDP(R, P, available=np.ones(R.shape)).availability is None


def test_result_stores_the_available_actions(tmp_path):
    available = np.ones(R.shape, bool)
    available[1, 2, 0] = False
    mdp = qg.MDP(R, P, available=available)
    qg.save(run_on_cpu(qg.UCBHoeffding(), mdp, 10, 1), tmp_path / "result.nc")
    result = qg.load(tmp_path / "result.nc")
    assert (qg.mdp_of(result).available == available).all()
    assert (result.gap.notnull().values == available).all()
    assert not digest.list_mdp_differences(qg.mdp_of(result), digest.describe_mdp(mdp))
    assert digest.list_mdp_differences(
        qg.MDP(mdp.rewards, mdp.transitions), digest.describe_mdp(mdp)
    )


def test_the_value_of_a_policy_is_its_expected_return(monkeypatch):
    monkeypatch.setattr("qgap_jax.mdp.solution._BLOCK_SIZE", 500)
    parts = [qg.random_mdp(3, 20, 2, seed=n, successors=n) for n in (2, 11, 20)]
    initial = np.random.default_rng(0).dirichlet(np.ones(20), 3)
    mdp = qg.MDP(
        [5 * part.rewards for part in parts], [part.transitions for part in parts], initial
    )
    policies = np.random.default_rng(1).integers(2, size=(2, 3, 4, 3, 20), dtype=np.uint8)
    values = compute_policy_values(mdp, policies)
    for lane in np.ndindex(values.shape):
        i = lane[1]
        expected = 0
        occupancy = initial[i]
        for h, actions in enumerate(policies[lane]):
            expected += occupancy @ mdp.rewards[i, h, np.arange(20), actions]
            occupancy = occupancy @ mdp.transitions[i, h, np.arange(20), actions]
        assert values[lane] == pytest.approx(expected, rel=1e-13)
    for i in range(3):  # the padding that other instances add changes no bit of the results
        unbatched = qg.MDP(mdp.rewards[i], mdp.transitions[i], initial[i])
        assert (compute_policy_values(unbatched, policies[:, [i]]) == values[:, [i]]).all()
        assert (qg.solve(unbatched).q == qg.solve(mdp).q[i]).all()


def test_river_swim_transitions_and_rewards():
    mdp = qg.river_swim()
    right = [[0.4, 0.6, 0, 0, 0, 0], [0, 0.05, 0.6, 0.35, 0, 0], [0, 0, 0, 0, 0.4, 0.6]]
    np.testing.assert_allclose(mdp.transitions[7, [0, 2, 5], 1], right)
    assert mdp.transitions[0, :, 0].argmax(axis=-1).tolist() == [0, 0, 1, 2, 3, 4]
    assert mdp.shape == (20, 6, 2) and mdp.rewards[0].sum() == 1.005 and mdp.initial[0] == 1


def test_deep_sea_values_and_seeding():
    mdp = qg.deep_sea(12)
    state = 0
    total = 0
    assert mdp.horizon == 12 and qg.solve(mdp).v[0, 0] == pytest.approx(0.99)
    for h in range(12):
        total += mdp.rewards[h, state, 0]
        state = mdp.transitions[h, state, 0].argmax()
    assert total <= 0
    assert (mdp.rewards == qg.deep_sea(12).rewards).all()
    assert (mdp.rewards != qg.deep_sea(12, seed=1).rewards).any()


def test_grid_world_value_and_slip():
    assert qg.solve(qg.grid_world(3, 4, horizon=9, slip=0)).v[0, 0] == 4  # 9 steps - 5 moves
    np.testing.assert_allclose(qg.grid_world(2, 2).transitions[0, 0, 1], [0.1, 0.8, 0.1, 0])


@pytest.mark.parametrize(
    ("mdp", "value"),
    [
        (qg.slippery_grid(), 84.242400),
        (qg.slippery_grid(10, 10, 50, 0.2), 26.135270),
        (qg.chain(), 11.454631),
        (qg.five_rooms(), 10.946174),
    ],
)
def test_published_mdps_have_the_expected_optimal_values(mdp, value):
    assert qg.solve(mdp).v[0] @ mdp.initial == pytest.approx(value, abs=1e-6)


def test_five_rooms_doors_and_goal():
    mdp = qg.five_rooms(slip=0.3)
    assert mdp.shape == (30, 129, 4) and mdp.rewards[0, mdp.initial.argmax()].tolist() == [0.01] * 4
    door = 50 + 5  # two rows of 25 cells lie above the doors' row
    rows = {a: {s: p for s, p in enumerate(mdp.transitions[0, door, a]) if p} for a in (1, 3)}
    assert rows == {1: {door - 1: 0.3, door + 1: 0.7}, 3: {door: 1}}
    # Twelve moves lead to the goal. If it is not absorbing, it has a reward at every other step.
    for absorbing_goal, value in ((True, 0.01 + 18), (False, 0.01 + 18 / 2)):
        solution = qg.solve(qg.five_rooms(slip=0, absorbing_goal=absorbing_goal))
        assert solution.v[0] @ mdp.initial == pytest.approx(value)
    assert qg.solve(qg.slippery_grid(1, 2, 3, 0.5)).v[0, 0] == 2  # a dead end has no slip


def test_the_goal_of_the_slippery_grid_may_be_absorbing():
    absorbing = qg.slippery_grid(2, 2, absorbing_goal=True).transitions[0]
    default = qg.slippery_grid(2, 2).transitions[0]
    assert absorbing[3, :, 3].tolist() == [1, 1, 1, 1] and default[3, :, 3].tolist() == [0, 1, 1, 0]
    np.testing.assert_array_equal(absorbing[:3], default[:3])


def test_over_exploration_has_one_small_gap_and_noisy_rewards():
    mdp = qg.over_exploration(5, 0.02)
    profile = qg.gap_profile(mdp).squeeze("instance")
    np.testing.assert_allclose(profile.min_gap_by_step, [0.02, 0.5])
    assert (profile.optimal_pairs, profile.multiple_optimal_pairs) == (11, 0)
    noiseless = run_on_cpu(qg.UCBHoeffding(), mdp.with_noise(None), 200, 1, regret="realised")
    noisy = run_on_cpu(qg.UCBHoeffding(), mdp, 200, 1, regret="realised")
    assert noisy.regret.diff("episode").min() < -0.4
    assert noiseless.regret.diff("episode").min() >= -1e-9
