"""Import of MDPs from Gymnasium, CSV files, sparse matrices and npz files."""

import tracemalloc
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from scipy import sparse

import qgap_jax as qg

REFERENCE_CSV = """state,action,next_state,probability,reward
low,rest,low,1,0.5
low,work,high,0.25,-2
low,work,low,0.75,0
high,rest,low,1,1.5
high,work,high,0.5,4
high,work,high,0.5,2
"""
TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
HEADER, *ROWS = REFERENCE_CSV.splitlines()
SEMICOLON_CSV = REFERENCE_CSV.replace(",", ";").replace(".", ",")


def append_column(name, cell):
    return "\n".join([f"{HEADER},{name}", *(f"{row},{cell}" for row in ROWS)])


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(text, encoding="utf-8", **options):
        (tmp_path / "mdp.csv").write_bytes(text.encode(encoding))
        return qg.load_mdp(tmp_path / "mdp.csv", **{"horizon": 3} | options)

    return load_csv


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [("FrozenLake-v1", 20, 0.199133), ("CliffWalking-v1", 20, -13), (TAXI, 30, 7.93)],
)
def test_gymnasium_environments_have_the_expected_optimal_values(name, horizon, value):
    mdp = qg.from_gymnasium(gym.make(name), horizon)
    assert qg.solve(mdp).v[0] @ mdp.initial == pytest.approx(value, abs=1e-6)
    assert mdp.probabilities.shape[1] == 1 and mdp.probabilities.shape[-1] <= 3


def make_lake(**options):
    return gym.make("FrozenLake-v1", **options)


class CustomStepLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class TimeLimit(gym.Wrapper):  # has the name of a supported wrapper
    def reset(self, **options):
        return 3, {}


def test_supported_wrappers_and_time_limits_are_accepted():
    table = types.SimpleNamespace(P=CustomStepLake().P, initial_state_distrib=np.eye(16)[0])
    wrapped = gym.wrappers.RecordEpisodeStatistics(gym.Wrapper(make_lake()))
    for env in (table, wrapped, make_lake(max_episode_steps=20)):
        assert qg.solve(qg.from_gymnasium(env, 20)).v[0, 0] == pytest.approx(0.199133, abs=1e-6)
    assert qg.from_gymnasium(make_lake(), 150).horizon == 150  # overrides the default limit of 100
    with pytest.raises(ValueError, match="after 100 steps"):
        qg.from_gymnasium("FrozenLake-v1", 150, max_episode_steps=100)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: gym.make(TAXI, fickle_passenger=True), "fickle_passenger"),
        (lambda: "CartPole-v1", "has no table"),
        (lambda: "FrozenLak-v1", "Did you mean"),
        (lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "changes rewards"),
        (lambda: gym.wrappers.NormalizeReward(make_lake()), "NormalizeReward overrides step"),
        (lambda: gym.wrappers.TransformObservation(make_lake(), abs, None), "overrides step"),
        (lambda: gym.wrappers.OrderEnforcing(TimeLimit(make_lake())), "TimeLimit overrides reset"),
        (CustomStepLake, "CustomStepLake overrides step"),
        (lambda: make_lake(max_episode_steps=5), "after 5 steps.*horizon is 10"),
        (lambda: gym.wrappers.TimeLimit(make_lake(), 9), "after 9 steps"),
    ],
)
def test_environment_that_may_deviate_from_its_table_is_rejected(make_env, message):
    with pytest.raises(ValueError, match=message):
        qg.from_gymnasium(make_env(), 10)


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        SEMICOLON_CSV,
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", " , "),
        REFERENCE_CSV.replace("0.5\n", "0.5,,\n") + " , , , , \n",
        "\n".join(f"{i or ''},{line}" for i, line in enumerate([HEADER, *ROWS])),
        append_column("Comment", "as measured"),
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace("\n", "\n\n,,,,\n"),
        'My MDP, version 2;;\n"saved; on Monday"\n\n' + SEMICOLON_CSV,
        REFERENCE_CSV.replace(HEADER, "IdStateFrom,idAction,IDSTATETO,Probability,Reward"),
        REFERENCE_CSV.replace(HEADER, "State,Action,Next State,Prob,Reward,notes"),
        "\n".join(",".join(reversed(line.split(","))) for line in [HEADER, *reversed(ROWS)]),
        REFERENCE_CSV.replace("0.25", "25%")
        .replace("0.75", "3/4")
        .replace("-2", "\N{MINUS SIGN}2e0"),
        "\n".join(
            ",".join(f'"{cell}"' for cell in line.split(";")) for line in SEMICOLON_CSV.split()
        ),
    ],
)
def test_csv_dialects_give_the_same_mdp(load_csv, text):
    mdp = load_csv(text, initial="low")
    assert mdp.state_names.tolist() == ["high", "low"] and mdp.initial.tolist() == [0, 1]
    assert mdp.rewards[2].tolist() == [[1.5, 3], [0.5, -0.5]]
    assert mdp.transitions[2].tolist() == [[[0, 1], [1, 0]], [[0, 1], [0.25, 0.75]]]


def test_numbered_states_steps_and_termination(load_csv):
    text = "step,state,action,next_state,probability,reward,done\n"
    text += "1,2,1,10,1,1,no\n1,10,1,2.0,1,2,no\n2,2,1,2,1,3,no\n2,10,1,end,1,4,TRUE\n"
    mdp = load_csv(text, horizon=None)
    assert mdp.state_names.tolist() == [2, 10, 11] and mdp.transitions[1, 1, 0, 2] == 1
    assert qg.solve(mdp).v[0].tolist() == [5, 5, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REFERENCE_CSV.replace("0.25", "0,25"), "row 3 has 6 cells.*decimal comma"),
        (
            REFERENCE_CSV.replace("0.25", "a quarter"),
            "row 3: the probability 'a quarter' is not a number",
        ),
        (REFERENCE_CSV.replace("0.25", "25"), "row 3.*between 0 and 1"),
        (REFERENCE_CSV.replace("-2", "nan"), "row 3.*not a number"),
        (REFERENCE_CSV.replace("-2", ""), "row 3.*is empty"),
        (REFERENCE_CSV.replace("-2", '"1,000"'), "row 3.*ambiguous"),
        (SEMICOLON_CSV.replace("-2", "1.000"), "row 3.*ambiguous"),
        ("s;a;next;p;r\n0;0;0;1;1.500", "row 2.*ambiguous"),
        (REFERENCE_CSV.replace("0.25", "0.325"), "row 3.*'low' with action 'work' sum to 1.075"),
        (
            REFERENCE_CSV.replace("work,high,0.25", "work,hihg,0.25"),
            "no transition from state 'hihg'.*row 3",
        ),
        (REFERENCE_CSV.replace("high,rest", "High,rest"), "letter case"),
        (REFERENCE_CSV.replace("reward", "payoff"), "no column for reward"),
        (REFERENCE_CSV.replace("reward", "reward,r"), "two columns for reward"),
        (HEADER, "no rows"),
        (append_column("discount", "0.9"), "'discount' is not recognised.*ignore_columns"),
        (append_column("absorbing", "no"), "'absorbing' is not recognised"),
        (append_column("", "1"), "a column without a name"),
        (append_column("step", "1"), "horizon is 3, but the file has 1 steps"),
        ("\n".join([ROWS[0], HEADER, *ROWS[1:]]), "transitions above the header"),
        (
            REFERENCE_CSV.replace("high,rest", "high,rets"),
            r"misspelling of the action 'rets' \(row 5",
        ),
        (REFERENCE_CSV.replace("high,rest", "hig,rest"), "'hig'.*'high'|'high'.*'hig'"),
        (REFERENCE_CSV.replace("low,rest,low", "low,rest,lo w"), r"'lo w' \(row 2"),
        ("s,a,next,p,r\n0,0,1,1,0\n1,0,2,1,0\n2,0,11,1,0", r"state 11 \(row 4"),
        ("s,a,next,p,r\ns0,0,s1,1,0\ns1,0,s11,1,0", r"state 's11' \(row 3"),
        ("h,s,a,next,p,r\n0,x,0,y,1,0\n1,x,0,x,1,0\n2,y,0,x,1,0", "row 2.*'y'.*none at the next"),
        ("", "no column"),
    ],
)
def test_malformed_or_ambiguous_csv_is_rejected_with_its_cause(load_csv, text, message):
    with pytest.raises(ValueError, match=f"mdp.csv: .*{message}"):
        load_csv(text)


@pytest.mark.parametrize("name", ["is_terminal", "dones", "Terminal?", "isDone"])
def test_aliases_of_the_terminated_column_are_recognised(load_csv, name):
    mdp = load_csv(f"s,a,next,p,r,{name}\nx,go,y,1,1,true\ny,go,y,1,1,true")
    assert qg.solve(mdp).v[0].tolist() == [1, 1, 0]


def test_ignore_columns_and_confirmed_names_suppress_their_errors(load_csv):
    assert load_csv(append_column("Data source", "a"), ignore_columns=["data_source"]).states == 2
    mdp = load_csv(
        REFERENCE_CSV.replace("work,high,0.25", "work,sigh,0.25"), confirmed_names=["sigh"]
    )
    assert mdp.state_names.tolist() == ["high", "low", "sigh"]


def test_initial_probabilities_of_named_states_require_a_mapping(load_csv):
    with pytest.raises(ValueError, match=r"ambiguous.*by name"):
        load_csv(REFERENCE_CSV, initial=[1, 0])
    assert load_csv(REFERENCE_CSV, initial={"low": 0.75, "high": 0.25}).initial.tolist() == [
        0.25,
        0.75,
    ]
    numbered = REFERENCE_CSV.replace("low", "10").replace("high", "9")
    assert load_csv(numbered, initial=[1, 0]).initial.tolist() == [1, 0]


def test_unlisted_actions_are_unavailable_and_states_without_rows_are_terminal(load_csv):
    text = "s,a,next,p,r\nfull,search,low,1,2\nlow,search,dead,1,3\nlow,recharge,full,1,-1"
    mdp = load_csv(text)
    assert mdp.state_names.tolist() == ["dead", "full", "low"]
    assert mdp.available[0].tolist() == [[True, False], [False, True], [True, True]]
    assert qg.solve(mdp).v[0].tolist() == [0, 5, 4] and mdp.initial.tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize(
    "names",
    ["s1 s2 s3", "room_a room_b room_c", "A B C", "0 1 -1", "10 20 30", "HHT HTH THH TTH THT"],
)
def test_series_of_names_is_not_reported_as_a_typo(load_csv, names):
    names = names.split()
    *sources, terminal = names
    rows = [
        f"{state},go,{successor},1,1" for state, successor in zip(sources, names[1:], strict=True)
    ]
    mdp = load_csv("\n".join([HEADER, *rows]), horizon=9, initial=sources[0])
    assert qg.solve(mdp).v[0] @ mdp.initial == len(sources) and terminal in map(
        str, mdp.state_names
    )


def test_steps_may_have_different_states(load_csv):
    mdp = load_csv("h,s,a,next,p,r\n1,x,0,y,1,1\n2,y,0,z,1,2\n2,y,1,z,1,5", horizon=None)
    assert qg.solve(mdp).v[0] @ mdp.initial == 6


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_long_row_does_not_multiply_the_memory(load_csv):
    chain = [f"{s},0,{s - 1},1,0" for s in range(1, 6000)]

    def load_wide_table():
        with pytest.raises(ValueError, match="The limit is 10,000,000 entries"):
            load_csv("\n".join([HEADER, *chain, *(f"0,0,{s},1/6000,0" for s in range(6000))]))

    assert measure_peak_memory(load_wide_table)[1] < 3e7
    repeated = load_csv(
        "\n".join([HEADER, *chain, *(f"0,0,1,1/6000,{s % 2}" for s in range(6000))])
    )
    assert repeated.successors.shape[-1] == 1 and repeated.rewards[0, 0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("to_sparse", [sparse.csr_matrix, sparse.coo_array, sparse.lil_matrix])
def test_sparse_matrices_give_the_mdp_of_their_dense_arrays(to_sparse):
    rng = np.random.default_rng(0)
    p = qg.random_mdp(2, 5, 3, successors=2).transitions.transpose(0, 2, 1, 3)  # (H, A, S, S)
    r = rng.normal(size=p.shape) * (rng.random(p.shape) < 0.7)
    available = rng.random((5, 3)) < 0.6
    available[:, 1] = True
    object_array = np.empty(3, object)  # as pymdptoolbox builds its examples
    object_array[:] = [to_sparse(matrix) for matrix in p[0] * available.T[..., None]]
    nested = [[to_sparse(matrix) for matrix in step] for step in p]
    table_rewards = r[0, 0, :, :3]
    for sparse_inputs, dense_inputs, options in [
        (
            (table_rewards, object_array),
            (table_rewards, p[0]),
            {"axes": "asn", "reward_axes": "sa"},
        ),
        (
            (to_sparse(table_rewards), object_array),
            (table_rewards, p[0]),
            {"axes": "asn", "reward_axes": "sa"},
        ),
        ((r, object_array), (r, p[0]), {"axes": "asn", "reward_axes": "hasn"}),
        (([*map(to_sparse, r[0])], nested), (r[0], p), {"axes": "hasn", "reward_axes": "asn"}),
        (([*map(to_sparse, r[0])], p), (r[0], p), {"axes": "hasn", "reward_axes": "asn"}),
    ]:
        actual = qg.MDP.from_arrays(*sparse_inputs, horizon=2, available=available, **options)
        expected = qg.MDP.from_arrays(*dense_inputs, horizon=2, available=available, **options)
        np.testing.assert_allclose(actual.transitions, expected.transitions, atol=1e-15)
        np.testing.assert_allclose(actual.rewards, expected.rewards, atol=1e-15)
        assert (actual.available == available).all()


def test_sparse_matrices_are_never_made_dense():
    states = 20_000
    matrices = [sparse.eye_array(states), sparse.eye_array(states, format="csr")[::-1]]
    mdp, peak = measure_peak_memory(
        lambda: qg.MDP.from_arrays(
            [0 * matrices[0], 3 * matrices[1]], matrices, axes="asn", reward_axes="asn", horizon=4
        )
    )
    assert peak < 2e7 and (qg.solve(mdp).v[0] == 12).all()


def test_rewards_with_ambiguous_axes_are_rejected(tmp_path):
    p = qg.random_mdp(3, 3, 3).transitions
    np.savez(tmp_path / "mdp.npz", rewards=p, transitions=p)
    with pytest.raises(ValueError, match="by next state, or by instance"):
        qg.MDP(p, p)
    with pytest.raises(ValueError, match="by successor"):
        qg.MDP.from_successors(p, np.broadcast_to(np.arange(3), p.shape), p)
    with pytest.raises(ValueError, match="name their axes"):
        qg.load_mdp(tmp_path / "mdp.npz")
    loaded = qg.load_mdp(tmp_path / "mdp.npz", reward_axes="hsan")
    np.testing.assert_allclose(loaded.rewards, (p * p).sum(axis=-1))
    assert qg.MDP(p, p[None]).instances == 3


def test_input_that_would_be_ignored_is_rejected(tmp_path, load_csv):
    mdp = qg.random_mdp(2, 3, 3)
    path = tmp_path / "mdp.npz"
    np.savez(path, Rewards=0 * mdp.rewards, rewards=mdp.rewards, transitions=mdp.transitions)
    with pytest.raises(ValueError, match="2 arrays may be the rewards"):
        qg.load_mdp(path)
    qg.save_mdp(mdp, path)
    with pytest.raises(ValueError, match="axes does not apply"):
        qg.load_mdp(path, axes="hasn")
    with pytest.raises(ValueError, match="state_names does not apply"):
        load_csv(REFERENCE_CSV, state_names=["a", "b"])
    with pytest.raises(ValueError, match="masked"):
        qg.MDP(np.ma.masked_less(mdp.rewards, 0.5), mdp.transitions)


def test_wrong_encoding_missing_horizon_and_unknown_initial_state_are_reported(load_csv):
    with pytest.raises(ValueError, match="UTF-8"):
        load_csv(REFERENCE_CSV, encoding="utf-16")
    with pytest.raises(ValueError, match="pass horizon="):
        load_csv(REFERENCE_CSV, horizon=None)
    with pytest.raises(ValueError, match="Did you mean 'low'"):
        load_csv(REFERENCE_CSV, initial="lov")


@pytest.mark.parametrize(
    "mdp", [qg.river_swim(), qg.deep_sea(4), qg.over_exploration(), qg.random_mdp(2, 9, 2, 3)]
)
def test_save_and_load_round_trip_is_exact(mdp, tmp_path):
    qg.save_mdp(mdp, tmp_path / "mdp.npz")
    np.testing.assert_equal(vars(qg.load_mdp(tmp_path / "mdp.npz")), vars(mdp))


def test_npz_requires_axes_unless_they_are_canonical(tmp_path):
    mdp = qg.random_mdp(2, 3, 3)
    path = tmp_path / "mdp.npz"
    np.savez(path, Rewards=mdp.rewards, transitions=mdp.transitions)
    np.testing.assert_array_equal(qg.load_mdp(path).transitions, mdp.transitions)
    np.savez(path, rewards=mdp.rewards[0], transitions=mdp.transitions[0].swapaxes(0, 1))
    with pytest.raises(ValueError, match="name their axes"):
        qg.load_mdp(path, 5)
    loaded = qg.load_mdp(path, 5, axes="asn", reward_axes="sa")
    np.testing.assert_array_equal(loaded.transitions[4], mdp.transitions[0])
