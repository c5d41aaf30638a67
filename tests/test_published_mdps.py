"""MDP files as other programs write them: several models in a CSV file, and .npz layouts."""

import numpy as np
import pytest

import qgap_jax as qg

MODELS_CSV = """idstatefrom,idaction,idstateto,idoutcome,probability,reward
0,0,0,0,0.2,0
0,0,1,0,0.8,1
1,0,1,0,1,0
0,0,0,1,0.5,0
0,0,1,1,0.5,1
1,0,1,1,1,0
"""
HEADER = "state,action,next_state,probability,reward\n"
NEXT_STATES = np.array([[0, 1], [0, -1]])
TABLE_REWARDS = np.array([[0.0, 1.0], [0.0, 2.0]])
RANDOM_MDP = qg.random_mdp(4, 3, 2, stationary=True)
R = RANDOM_MDP.rewards[0]
P = RANDOM_MDP.transitions[0]


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(text, **options):
        (tmp_path / "mdp.csv").write_text(text)
        return qg.load_mdp(tmp_path / "mdp.csv", **options)

    return load_csv


@pytest.fixture
def load_npz(tmp_path):
    def load_npz(arrays, horizon=4, **options):
        np.savez(tmp_path / "mdp.npz", **arrays)
        return qg.load_mdp(tmp_path / "mdp.npz", horizon, **options)

    return load_npz


def test_idoutcome_column_gives_instances(load_csv):
    mdp = load_csv(MODELS_CSV, horizon=2, initial=0)
    np.testing.assert_allclose(qg.solve(mdp).v[:, 0, 0], [0.8 + 0.2 * 0.8, 0.5 + 0.5 * 0.5])
    assert mdp.outcomes.rewards[:, 0, 0, 0].tolist() == [[0, 1], [0, 1]]


def test_each_instance_equals_the_file_of_its_rows(load_csv):
    rng = np.random.default_rng(0)
    rows = [
        [
            f"{h},s{s},{a},s{next_state},{p},{rng.normal()},{rng.random() < 0.1}"
            for h, s, a in np.ndindex(2, 3, 2)
            for next_state, p in enumerate(rng.dirichlet(np.ones(3)))
        ]
        for _ in range(3)
    ]
    header = "step,state,action,next_state,probability,reward,done"
    lines = [f"{row},{9 + i}" for i, instance_rows in enumerate(rows) for row in instance_rows]
    mdp = load_csv("\n".join([header + ",Instance", *rng.permutation(lines)]))
    for i, instance_rows in enumerate(rows):
        expected = load_csv("\n".join([header, *instance_rows]))
        np.testing.assert_allclose(qg.solve(mdp).q[i], qg.solve(expected).q)
        np.testing.assert_array_equal(mdp.reward_ranges[i], expected.reward_ranges[0])


def test_csv_reward_of_minus_infinity_marks_a_missing_action(load_csv):
    mdp = load_csv(
        HEADER + "0,0,0,1,1\n0,0,1,0,-inf\n0,1,1,0,-Inf\n1,0,1,1,2\n1,1,0,1,-inf", horizon=2
    )
    assert qg.solve(mdp).q[0].tolist() == [[2, -np.inf], [4, -np.inf]]


def test_discount_and_terminal_rewards_of_a_csv_file(load_csv):
    text = "s,a,next,p,r,done\nwork,go,rest,1,1,no\nrest,go,rest,0.5,2,no\nrest,go,end,0.5,2,yes"
    mdp = load_csv(text, horizon=2, discount=0.5, terminal_rewards={"rest": 8})
    assert mdp.state_names.tolist() == ["rest", "work", "(terminated)"]
    last_value = 2 + 0.5 * 0.5 * 8
    assert qg.solve(mdp).v[0].tolist() == [2 + 0.5 * 0.5 * last_value, 1 + 0.5 * last_value, 0]


def test_index_of_a_named_csv_state_is_accepted_if_the_file_is_sorted(load_csv):
    mdp = load_csv(HEADER + "high,go,low,1,1\nlow,go,high,1,0", horizon=1, initial=1)
    assert mdp.initial.tolist() == [0, 1]


def test_gymnasium_discount_and_terminal_rewards():
    options = {"discount": 0.9, "is_slippery": False}
    assert qg.solve(qg.from_gymnasium("FrozenLake-v1", 9, **options)).v[0, 0] == pytest.approx(
        0.9**5
    )
    mdp = qg.from_gymnasium("FrozenLake-v1", 2, terminal_rewards=np.arange(16), **options)
    assert qg.solve(mdp).v[0, 0] == pytest.approx(0.9**2 * 8)


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"R": R, "P": P}, {}),
        ({"reward": R.T, "Transition_Matrix": P.swapaxes(0, 1)}, {}),
        ({"R": R, "P": P.transpose(2, 0, 1)}, {}),
        ({"R": R, "P": P, "features": np.eye(3), "info": np.array({}, object)}, {}),
        ({"R": R, "Q": P, "mu": [1, 0, 0]}, {"array_names": {"transitions": "Q"}, "initial": 0}),
        ({"R": P, "P": R}, {"array_names": {"transitions": "R", "rewards": "P"}}),
    ],
)
def test_npz_names_and_layouts_give_the_same_mdp(load_npz, arrays, options):
    mdp = load_npz(arrays, **options)
    np.testing.assert_allclose(mdp.rewards, RANDOM_MDP.rewards)
    np.testing.assert_allclose(mdp.transitions, RANDOM_MDP.transitions)


@pytest.mark.parametrize(
    ("next_states", "rewards", "options"),
    [
        (NEXT_STATES, TABLE_REWARDS, {}),
        (NEXT_STATES.astype(float), TABLE_REWARDS, {}),
        (NEXT_STATES.astype(np.int8), TABLE_REWARDS, {"axes": "san", "reward_axes": "sa"}),
        (NEXT_STATES.T, TABLE_REWARDS.T, {"axes": "as"}),
        ([NEXT_STATES] * 3, TABLE_REWARDS, {"axes": "hsa", "reward_axes": "sa"}),
    ],
)
def test_table_of_next_states_ends_the_episode_at_minus_one(
    load_npz, next_states, rewards, options
):
    mdp = load_npz({"transitions": next_states, "rewards": rewards}, 3, **options)
    assert qg.solve(mdp).v[0].tolist() == [3, 3, 0]
    assert mdp.initial.tolist() == [0.5, 0.5, 0]


def test_options_of_a_table_refer_to_its_own_states(load_npz):
    arrays = {"transitions": NEXT_STATES, "rewards": TABLE_REWARDS, "initial": 1}
    mdp = load_npz(arrays, 1, terminal_rewards=[5, 0], state_names=["left", "right"])
    assert mdp.state_names.tolist() == ["left", "right", "(terminated)"]
    assert qg.solve(mdp).q[0].tolist() == [[5, 1], [5, 2], [0, 0]]
    assert mdp.initial.tolist() == [0, 1, 0]
    assert load_npz(arrays, available=[[1, 1], [1, 0]]).states == 2  # no transition terminates


def test_invalid_next_state_is_reported_with_its_index(load_npz):
    arrays = {"transitions": NEXT_STATES + 1, "rewards": TABLE_REWARDS}
    with pytest.raises(ValueError, match="fit no usual layout"):
        load_npz(arrays)
    with pytest.raises(ValueError, match=r"next state 2 at \(h, s, a\) = \(0, 0, 1\).*0 to 1"):
        load_npz(arrays, axes="sa", reward_axes="sa")


def test_saved_mdp_is_discounted_with_a_new_reward_range(tmp_path):
    bet = qg.MDP.from_successors(
        [[[4, 8]]], [[[0, 0]]], [[[0.5, 0.5]]], horizon=3, rewards_by_successor=True
    )
    qg.save_mdp(bet, tmp_path / "bet.npz")
    mdp = qg.load_mdp(tmp_path / "bet.npz", discount=0.5)
    assert qg.solve(mdp).v[0, 0] == 6 + 3 + 1.5 and mdp.reward_ranges.tolist() == [[1, 8]]


@pytest.mark.parametrize(("reward_range", "discount"), [([0, 10], 0.5), ([1, 10], 1)])
def test_stored_reward_range_is_kept_if_discounting_cannot_leave_it(
    load_npz, reward_range, discount
):
    arrays = {"R": R + 1, "P": P, "reward_range": reward_range, "noise": "bernoulli"}
    assert load_npz(arrays, discount=discount).reward_ranges.tolist() == [reward_range]


def test_experiment_file_and_inspect_take_the_options_of_load_mdp(qgap, tmp_path):
    np.savez(tmp_path / "table.npz", R=TABLE_REWARDS, T=NEXT_STATES)
    text = """agents = ["ucb-hoeffding"]
        [mdp]
        path = "table.npz"
        horizon = 2
        array_names = {transitions = "T"}
        initial = 0
        discount = [0.5, 1]
        terminal_rewards = {0 = 16}
    """
    outputs = [
        qgap(
            *["inspect", "table.npz", "--horizon", 2, "--array-names", "transitions=T"],
            *["--initial", 0, "--discount", discount, "--terminal-rewards", "0=16"],
        )
        for discount in (0.5, 1)
    ]
    assert "rewards in [0, 4]" in outputs[0] and "rewards in [0, 16]" in outputs[1]
    assert qgap("inspect", "e.toml", text=text) == "".join(outputs)
