"""Rounding errors in an MDP's input neither create a gap nor mask a real one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qgap_jax as qg


def round_by_printing(array, number_format):
    return np.char.mod(number_format, array).astype(float)


@given(
    horizon=st.sampled_from([2, 10, 100]),
    states=st.integers(2, 8),
    is_sparse=st.booleans(),
    number_format=st.sampled_from(["%.17g", "%.15g", "%.15f"]),
    sum_error=st.sampled_from([0, -2e-15, 9e-15, -9e-15, 1e-14, -1e-14]),
    seed=st.integers(0, 10**6),
)
def test_a_rounded_copy_of_an_action_ties_and_a_gap_of_1e_9_remains(
    horizon, states, is_sparse, number_format, sum_error, seed
):
    rng = np.random.default_rng(seed)
    weights = rng.random((states, states))
    if is_sparse:  # the values of states that do not communicate differ by up to the horizon
        weights *= np.eye(states) + (rng.random((states, states)) < 0.3)
    exact = weights / weights.sum(axis=-1, keepdims=True)
    rounded = round_by_printing(exact, number_format)
    rounded[np.arange(states), rounded.argmax(axis=-1)] += sum_error
    rewards = rng.random(states) * (rng.random(states) < 0.5)
    mdp = qg.MDP.from_arrays(
        [rewards, round_by_printing(rewards, "%.15g"), rewards - 1e-9],
        [exact, rounded, rounded],
        axes="asn",
        reward_axes="as",
        horizon=horizon,
    )
    gap = qg.solve(mdp).gap
    assert (gap[..., :2] == 0).all()
    np.testing.assert_allclose(gap[..., 2], 1e-9, rtol=0.01)


def test_errors_accumulated_along_separate_paths_create_no_gap():
    # States 1 and 2 are absorbing with reward 1, but their rows sum to above and below 1.
    transitions = np.zeros((3, 3, 3))
    transitions[0, [0, 1, 2], [1, 2, 2]] = 1
    transitions[1, :, 1] = 1 + 9e-15
    transitions[2, :, 2] = 1 - 9e-15
    rewards = np.ones((3, 3))
    rewards[0, 2] -= 1e-9
    mdp = qg.MDP.from_arrays(rewards, transitions, axes="san", reward_axes="sa", horizon=100)
    solution = qg.solve(mdp)
    assert solution.q[0, 0, 0] - solution.q[0, 0, 1] > 5e-11
    np.testing.assert_allclose(solution.gap[0, 0], [0, 0, 1e-9], rtol=0.1)


def test_rounding_in_a_mean_of_large_rewards_creates_no_gap():
    zero_mean_rewards = [[[2000, -1000], [0, 0]]]
    probabilities = round_by_printing(np.array([[[1 / 3, 2 / 3], [1, 0]]]), "%.15g")
    mdp = qg.MDP.from_successors(
        zero_mean_rewards,
        np.zeros((1, 2, 2), int),
        probabilities,
        horizon=1,
        rewards_by_successor=True,
    )
    assert mdp.rewards[0, 0, 0] != 0 and (qg.solve(mdp).gap == 0).all()


@pytest.mark.parametrize("largest_gap", [0.01, 1])
@pytest.mark.parametrize(("horizon", "states"), [(2, 2), (100, 30)])
def test_minimum_chosen_gap_is_preserved(horizon, states, largest_gap):
    gaps = np.broadcast_to([0, 0, 1e-10, largest_gap], (horizon, states, 4))
    np.testing.assert_allclose(qg.solve(qg.mdp_from_gaps(gaps)).gap, gaps, rtol=0.01)


@pytest.mark.parametrize("probability", [0, 1e-9])
def test_unlikely_large_cost_masks_no_gap(probability):
    transitions = [[[1 - probability, probability, 0]] * 2, [[0, 0, 1]] * 2, [[0, 0, 1]] * 2]
    rewards = [[1, 1 - 1e-9], [-1e9, -1e9], [0, 0]]
    mdp = qg.MDP.from_arrays(rewards, transitions, axes="san", reward_axes="sa", horizon=10)
    np.testing.assert_allclose(qg.solve(mdp).gap[:, 0, 1], 1e-9, rtol=0.01)
