"""Markers of missing actions, the forms of `initial`, discounting and terminal rewards."""

import numpy as np
import pytest
from scipy import sparse

import qgap_jax as qg

REWARDS = [[1, 2, 0], [-1, 0.5, 0]]
TRANSITIONS = [[[0.7, 0.3], [1, 0], [1, 0]], [[0.4, 0.6], [0, 1], [1, 0]]]
AVAILABLE = [[True, True, False], [True, True, True]]
SUCCESSORS = np.tile([0, 1], (2, 3, 1)).tolist()


def replace_missing_entry(table, value):
    return [[*table[0][:2], value], table[1]]


def build_from_arrays(rewards=REWARDS, transitions=TRANSITIONS, **options):
    defaults = {"axes": "san", "reward_axes": "sa", "horizon": 5}
    return qg.MDP.from_arrays(rewards, transitions, **defaults | options)


INFINITE_REWARDS = replace_missing_entry(REWARDS, -np.inf)
RAGGED_TRANSITIONS = replace_missing_entry(TRANSITIONS, None)
ROW_REWARDS = np.repeat(np.array(REWARDS)[..., None], 2, axis=-1).tolist()


@pytest.mark.parametrize(
    "build_mdp",
    [
        lambda: build_from_arrays(INFINITE_REWARDS),
        lambda: build_from_arrays(replace_missing_entry(REWARDS, None)),
        lambda: build_from_arrays(INFINITE_REWARDS, replace_missing_entry(TRANSITIONS, [0, 0])),
        lambda: build_from_arrays(transitions=RAGGED_TRANSITIONS),
        lambda: build_from_arrays(transitions=RAGGED_TRANSITIONS, available=AVAILABLE),
        lambda: build_from_arrays(transitions=replace_missing_entry(TRANSITIONS, [None, None])),
        lambda: build_from_arrays(transitions=np.array(RAGGED_TRANSITIONS, dtype=object)),
        lambda: build_from_arrays(INFINITE_REWARDS, [*map(sparse.csr_array, TRANSITIONS)]),
        lambda: build_from_arrays(replace_missing_entry(ROW_REWARDS, None), reward_axes="san"),
        lambda: build_from_arrays(
            replace_missing_entry(ROW_REWARDS, [-np.inf, 0]), reward_axes="san"
        ),
        lambda: qg.MDP([INFINITE_REWARDS] * 5, [TRANSITIONS] * 5),
        lambda: qg.MDP([REWARDS] * 5, [RAGGED_TRANSITIONS] * 5),
        lambda: qg.MDP.from_successors(
            REWARDS, replace_missing_entry(SUCCESSORS, None), RAGGED_TRANSITIONS, horizon=5
        ),
        lambda: qg.MDP.from_successors(
            replace_missing_entry(ROW_REWARDS, None),
            SUCCESSORS,
            replace_missing_entry(TRANSITIONS, [0, 0]),
            horizon=5,
            rewards_by_successor=True,
        ),
    ],
)
def test_infinite_reward_or_none_marks_a_missing_action(build_mdp):
    mdp = build_mdp()
    assert mdp.available.tolist() == [AVAILABLE] * 5
    assert mdp.reward_ranges.tolist() == [[-1, 2]] and mdp.outcomes is None
    np.testing.assert_allclose(qg.solve(mdp).v[0], [10, 8])


def test_infinite_reward_of_an_impossible_transition_is_ignored():
    mdp = build_from_arrays(replace_missing_entry(ROW_REWARDS, [3, -np.inf]), reward_axes="san")
    assert mdp.available.all() and qg.solve(mdp).v[0, 0] == 15


def test_partly_missing_row_is_rejected():
    with pytest.raises(ValueError, match=r"transitions contains -inf at .* \(0, 0, 2, 0\)"):
        build_from_arrays(transitions=replace_missing_entry(TRANSITIONS, [None, 1]))


def test_initial_is_an_index_a_name_or_probabilities():
    for initial in (1, np.int64(1), "low", {"low": 1}, [0, 1]):
        mdp = build_from_arrays(initial=initial, state_names=["high", "low"])
        assert mdp.initial.tolist() == [0, 1]
    assert qg.MDP([REWARDS], [TRANSITIONS], 1).initial.tolist() == [0, 1]
    assert build_from_arrays(initial=2, state_names=[1, 2]).initial.tolist() == [0, 1]
    for initial in (2, -1, 0.5, True):
        with pytest.raises(ValueError, match="initial must be an integer"):
            build_from_arrays(initial=initial)


@pytest.mark.parametrize("discount", [0, 0.9, 1])
@pytest.mark.parametrize("terminal_rewards", [None, [7, -3]])
@pytest.mark.parametrize("reward_axes", ["sa", "san"])
def test_values_equal_those_of_discounted_backward_induction(
    discount, terminal_rewards, reward_axes
):
    rewards = np.random.default_rng(0).normal(size=(2, 3, 2)[: len(reward_axes)])
    mdp = build_from_arrays(
        rewards,
        reward_axes=reward_axes,
        available=AVAILABLE,
        discount=discount,
        terminal_rewards=terminal_rewards,
    )
    values = np.array(terminal_rewards or [0, 0])
    for _ in range(5):
        q = (TRANSITIONS * (rewards.reshape(2, 3, -1) + discount * values)).sum(axis=-1)
        values = q.max(axis=-1, where=AVAILABLE, initial=-np.inf)
    assert mdp.shape == (5, 2, 3)
    np.testing.assert_allclose(qg.solve(mdp).v[0], values)
    if mdp.outcomes is not None:
        outcome_means = (mdp.outcomes.rewards * mdp.outcomes.probabilities).sum(axis=-1)
        np.testing.assert_allclose(outcome_means, mdp.mean_rewards)


def test_terminal_reward_is_that_of_the_sampled_final_state(tmp_path):
    mdp = build_from_arrays(horizon=2, discount=0.5, terminal_rewards={1: 8})
    assert mdp.outcomes.rewards[0, :, 0, 0].tolist() == [[1, 1], [0.5, 2.5]]
    assert mdp.reward_ranges.tolist() == [[-1, 2.5]]
    qg.save_mdp(mdp, tmp_path / "mdp.npz")
    np.testing.assert_equal(vars(qg.load_mdp(tmp_path / "mdp.npz")), vars(mdp))


def test_each_instance_may_have_its_own_terminal_rewards():
    mdp = qg.MDP([[REWARDS]] * 2, [[TRANSITIONS]] * 2, terminal_rewards=[[0, 0], [0, 10]])
    np.testing.assert_allclose(qg.solve(mdp).v[:, 0], [[2, 0.5], [4, 10.5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 90}, "discount must be .* from 0 to 1, not 90"),
        ({"terminal_rewards": [1, 2, 3]}, r"terminal_rewards must have the shape \(S,\) = \(2,\)"),
        ({"terminal_rewards": [1, np.nan]}, r"terminal_rewards contains nan at \(s\) = \(1\)"),
        ({"terminal_rewards": [[1, 2]] * 3}, "has 3 instances, but the MDP has 1"),
        ({"terminal_rewards": {"goal": 1}}, "unknown terminal_rewards state 'goal'"),
    ],
)
def test_invalid_discount_or_terminal_rewards_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        build_from_arrays(**options)
