"""Every remedy that an importer's message suggests works, as the message writes it."""

import ast
import re
import shlex
import types

import gymnasium as gym
import numpy as np
import pytest

import qgap_jax as qg

RANDOM_MDP = qg.random_mdp(4, 3, 3, stationary=True)
R = RANDOM_MDP.rewards[0]
P = RANDOM_MDP.transitions[0]
ARRAYS = {"rewards": [R] * 4, "transitions": [P] * 4}
SUCCESSORS = np.broadcast_to(np.arange(3), P.shape)
SPARSE_ARRAYS = {"rewards": R, "successors": SUCCESSORS, "probabilities": P}
HEADER = "state,action,next_state,probability,reward"
CSV = f"{HEADER}\nlow,go,high,1,1\nhigh,go,low,1,0\n"
HORIZON = {"horizon": 4}


def append_columns(names, cells):
    return CSV.replace("\n", f",{cells}\n").replace(f"reward,{cells}", f"reward,{names}")


# The file's contents, the initial arguments, and the number of remedies in the message.
FILE_CASES = {
    "no step column": (CSV, {}, 1),
    "wrong horizon": (append_columns("step", "1"), HORIZON, 1),
    "unknown columns": (append_columns("Data source,café's", "a,b"), HORIZON, 1),
    "further column": (append_columns("x,y", "a,b"), HORIZON | {"ignore_columns": ["x"]}, 1),
    "unnamed column": (append_columns("", "a"), HORIZON, 1),
    "similar names": (CSV + "low,stay,sigh,1,0\nhigh,stay,law,1,0", HORIZON, 1),
    "letter case": (CSV + "low,Go,low,1,0", HORIZON, 1),
    "outlying state": (f"{HEADER}\n0,0,1,1,0\n1,0,2,1,0\n2,0,11,1,0", HORIZON, 1),
    "index of a named state": (CSV, HORIZON | {"initial": 0}, 2),
    "no step axis": ({"rewards": R[:, :2], "transitions": P[:, :2]}, {}, 1),
    "no step axis, sparse": (SPARSE_ARRAYS, {}, 1),
    "no step axis, table": ({"rewards": R, "transitions": np.eye(3, dtype=int)}, {}, 1),
    "equal sizes": ({"rewards": R, "transitions": P}, HORIZON, 4),
    "steps or instances": ({"rewards": [R] * 4, "transitions": [SUCCESSORS[0]] * 4}, HORIZON, 4),
    "order of the mask": (
        {"rewards": R, "transitions": P, "available": np.tri(3)},
        HORIZON | {"axes": "san", "reward_axes": "as"},
        2,
    ),
    "steps or next states": ({"rewards": P, "transitions": P}, {"axes": "san"}, 3),
    "successors alone": ({"rewards": R, "successors": SUCCESSORS[0]}, HORIZON, 1),
    "unknown array name": ({"rewards": [R] * 4, "Q": [P] * 4}, {}, 1),
    "two reward arrays": (ARRAYS | {"R": [2 * R] * 4}, {}, 2),
    "suggestive names": (ARRAYS | {"gamma": 0.9, "mu0": [1, 0, 0]}, {}, 2),
    "misspelt name": (ARRAYS | {"intial": 1}, {}, 2),
    "termination flags": (ARRAYS | {"terminal": [0, 0, 0]}, {}, 1),
    "termination flags, as in Minari": (ARRAYS | {"terminations": [0, 0, 0]}, {}, 1),
    "goal states": (ARRAYS | {"goal_states": [2]}, {}, 1),
    "table that fits only if transposed": (
        {"rewards": R[:2], "transitions": [[1, 2, 2], [2, 1, 1]]},
        HORIZON,
        1,
    ),
    "next states and their probabilities": (
        {"R": R, "next_states": SUCCESSORS[..., :2], "P": np.full((3, 3, 2), 0.5)},
        HORIZON,
        1,
    ),
    "dense and sparse": (
        SPARSE_ARRAYS
        | {
            "transitions": [P] * 4,
            "rewards": [R] * 4,
            "successors": [SUCCESSORS] * 4,
            "probabilities": [P] * 4,
        },
        {},
        2,
    ),
    "rewards by successor": (
        {"rewards": [P] * 4, "successors": [SUCCESSORS] * 4, "probabilities": [P] * 4},
        {},
        1,
    ),
    "name or index": (ARRAYS | {"state_names": [1, 2, 3], "initial": 1}, {}, 2),
    "stale outcomes": (
        SPARSE_ARRAYS
        | {"outcome_successors": SUCCESSORS, "outcome_probabilities": P, "outcome_rewards": P}
        | {"mean_reward_range": [0, 1]},
        HORIZON,
        1,
    ),
}
PLACEHOLDERS = {r"(?<=horizon[= ])H\b": "4", "TRANSITIONS_NAME": "Q"}
LITERAL = r'"[^"]*"|\[[^]]*\]|\{[^}]*\}|\d+|[Tt]rue'
SHELL_WORD = r"""(?:'[^']*'|"'")+|(?!-)[\w=]+"""


def write_file(directory, contents):
    if isinstance(contents, str):
        (directory / "mdp.csv").write_text(contents, encoding="utf-8")
        return directory / "mdp.csv"
    np.savez(directory / "mdp.npz", **contents)
    return directory / "mdp.npz"


def find_remedies(load, argument_pattern, separator):
    """Return the runs of arguments in the message of the error that `load` raises."""
    with pytest.raises(ValueError) as error:
        load()
    message = str(error.value)
    for placeholder, value in PLACEHOLDERS.items():
        message = re.sub(placeholder, value, message)
    return re.findall(rf"{argument_pattern}(?:{separator}{argument_pattern})*", message)


@pytest.mark.parametrize("case", FILE_CASES)
def test_suggested_arguments_work_in_python(case, tmp_path):
    contents, arguments, remedy_count = FILE_CASES[case]
    path = write_file(tmp_path, contents)
    remedies = find_remedies(lambda: qg.load_mdp(path, **arguments), rf"\w+=(?:{LITERAL})", ", ")
    assert len(remedies) == remedy_count
    for remedy in remedies:
        keywords = ast.parse(f"f({remedy})", mode="eval").body.keywords
        qg.load_mdp(path, **arguments | {k.arg: ast.literal_eval(k.value) for k in keywords})


@pytest.mark.parametrize("case", FILE_CASES)
def test_suggested_keys_work_in_an_experiment_file(case, tmp_path, qgap):
    contents, arguments, remedy_count = FILE_CASES[case]
    arguments = arguments | {"path": write_file(tmp_path, contents).name}

    def inspect(remedy=""):
        keys = arguments.keys() - set(re.findall(r"\w+", remedy))
        lines = [f"{key} = {arguments[key]!r}" for key in keys]
        lines = ['agents = ["amb"]', "[mdp]", *lines, *remedy.split(" and ")]
        return qgap("inspect", "e.toml", text="\n".join(lines))

    remedies = find_remedies(inspect, rf"\w+ ?= ?(?:{LITERAL})", " and ")
    assert len(remedies) == remedy_count
    for remedy in remedies:
        assert "minimum gap" in inspect(remedy)


@pytest.mark.parametrize("case", FILE_CASES)
def test_suggested_options_work_in_inspect(case, tmp_path, qgap):
    contents, arguments, remedy_count = FILE_CASES[case]
    command = ["inspect", write_file(tmp_path, contents)]
    for key, value in arguments.items():
        command += ["--" + key.replace("_", "-"), *np.atleast_1d(value)]
    remedies = find_remedies(lambda: qgap(*command), rf"--[\w-]+(?: (?:{SHELL_WORD}))?", " ")
    assert len(remedies) == remedy_count
    for remedy in remedies:
        assert "minimum gap" in qgap(*command, *shlex.split(remedy))


TWO_MODELS = f"{HEADER},scenario\n0,0,0,1,1,0\n0,0,0,1,2,1\n"
UNEQUAL_MODELS = f"{HEADER},model\n0,0,0,1,1,a\n0,1,0,1,2,a\n0,0,0,1,3,b\n"
DEAD_END = CSV.replace("low,1,0", "low,1,-inf")


@pytest.mark.parametrize(
    ("text", "remedy", "edited_text"),
    [
        (TWO_MODELS, "Rename it to instance", TWO_MODELS.replace("scenario", "instance")),
        (TWO_MODELS, "or to step", TWO_MODELS.replace("scenario", "step")),
        (append_columns("end", "no"), "or terminated", append_columns("terminated", "no")),
        (UNEQUAL_MODELS, "no rows in instance 'b'. Add them", UNEQUAL_MODELS + "0,1,0,1,0,b"),
        (UNEQUAL_MODELS, "one row with the reward -inf", UNEQUAL_MODELS + "0,1,0,1,-inf,b"),
        (DEAD_END, "'high'.*delete its rows", f"{HEADER}\nlow,go,high,1,1"),
        ("0,0,0,1,1\n" + HEADER, "move the header to the top", HEADER + "\n0,0,0,1,1"),
        (CSV + "low,stay,low,1,0,5", "decimal comma unquoted", CSV + 'low,stay,low,1,"0,5"'),
        (CSV + 'low,stay,low,1,"1,000"', "no thousands separator", CSV + "low,stay,low,1,1000"),
        (CSV.replace("reward", "payoff"), "The header must name", CSV),
    ],
    ids=range(10),
)
def test_suggested_edits_of_a_csv_file_work(text, remedy, edited_text, tmp_path):
    with pytest.raises(ValueError, match=remedy):
        qg.load_mdp(write_file(tmp_path, text), 2)
    assert qg.load_mdp(write_file(tmp_path, edited_text), 2).horizon == 2


def test_ignoring_a_column_is_not_suggested_if_it_would_fail(tmp_path):
    with pytest.raises(ValueError, match="'scenario' is not recognised") as error:
        qg.load_mdp(write_file(tmp_path, TWO_MODELS), 2)
    assert "ignore_columns" not in str(error.value)


@pytest.mark.parametrize("key", ["initial", "terminal_rewards"])
def test_values_by_name_replace_an_ambiguous_list(key, tmp_path):
    path = write_file(tmp_path, CSV)
    with pytest.raises(ValueError, match=f'{key}={{"low": 1}}'):
        qg.load_mdp(path, 2, **{key: [1, 0]})
    qg.load_mdp(path, 2, **{key: {"low": 1}})


def test_next_states_with_probabilities_are_mapped_to_successors(tmp_path):
    path = write_file(tmp_path, {"rewards": P, "next_states": SUCCESSORS, "probs": P})
    with pytest.raises(ValueError, match=r'array_names={"successors": "next_states"}'):
        qg.load_mdp(path, 2)
    mdp = qg.load_mdp(path, 2, array_names={"successors": "next_states"})
    np.testing.assert_allclose(mdp.rewards[0], (P * P).sum(axis=-1))


def test_pickled_rows_are_replaced_by_infinite_rewards(tmp_path):
    pickled = {"rewards": [[1, 0]], "transitions": np.array([[[1], None]], object)}
    with pytest.raises(ValueError, match=r"'transitions' cannot be read.*the reward -inf"):
        qg.load_mdp(write_file(tmp_path, pickled), 2)
    path = write_file(tmp_path, {"rewards": [[1, -np.inf]], "transitions": [[[1], [0]]]})
    assert qg.load_mdp(path, 2, axes="san").available[0].tolist() == [[True, False]]


REWARDS = [[[1, 2, 0]]]
TRANSITIONS = [[[[1], [1], [1]]]]
ZERO_ROW = [[[[1], [1], [0]]]]
MASK = {"available": [[True, True, False]]}


@pytest.mark.parametrize(
    ("arrays", "remedy", "edited_arrays", "options"),
    [
        ((REWARDS, ZERO_ROW), "the reward -inf", ([[[1, 2, -np.inf]]], ZERO_ROW), {}),
        (([[[1, 2, np.nan]]], TRANSITIONS), "is -inf", ([[[1, 2, -np.inf]]], TRANSITIONS), {}),
        ((REWARDS, [[[[1], [1], []]]]), "Write None", (REWARDS, [[[[1], [1], None]]]), {}),
        ((np.ma.masked_equal(REWARDS, 0), ZERO_ROW), "available=", (REWARDS, ZERO_ROW), MASK),
    ],
)
def test_suggested_markers_of_a_missing_action_work(arrays, remedy, edited_arrays, options):
    with pytest.raises(ValueError, match=remedy):
        qg.MDP(*arrays)
    assert qg.solve(qg.MDP(*edited_arrays, **options)).q.tolist() == [[[1, 2, -np.inf]]]


@pytest.mark.filterwarnings("error")
def test_both_remedies_for_a_possible_sentinel_work(qgap, tmp_path):
    rewards = np.array([[[1, 2, -1e6]]])
    with pytest.warns(UserWarning, match=r"by -inf.*reward_range=\[-1000000.0, 2.0\]") as caught:
        assert qg.MDP(rewards, TRANSITIONS).available.all()
    assert caught[0].filename == __file__
    qg.MDP(rewards, TRANSITIONS, reward_range=[-1000000.0, 2.0])
    assert qg.MDP([[[1, 2, -np.inf]]], TRANSITIONS).reward_ranges.tolist() == [[1, 2]]

    path = write_file(tmp_path, {"rewards": rewards, "transitions": TRANSITIONS})
    with pytest.warns(UserWarning, match="--reward-range -1000000.0 2.0"):
        qgap("inspect", path)
    qgap("inspect", path, "--reward-range", "-1000000.0", "2.0")


def test_remedies_for_rewards_outside_the_range_work(tmp_path, qgap):
    path = write_file(tmp_path, f"{HEADER}\n0,0,0,0.5,-1\n0,0,0,0.5,2")
    with pytest.raises(ValueError, match=r"Widen or omit it.*with_mean_rewards.*mean_rewards = "):
        qg.load_mdp(path, 2, reward_range=(0, 1))
    assert qg.load_mdp(path, 2, reward_range=(-1, 2)).has_random_rewards
    assert not qg.load_mdp(path, 2).with_mean_rewards(reward_range=(0, 1)).has_random_rewards
    table = 'path = "mdp.csv", horizon = 2, reward_range = [0, 1], mean_rewards = true'
    assert "in [0, 1]" in qgap("inspect", "e.toml", text=f'agents = ["amb"]\nmdp = {{{table}}}')


def test_remedies_for_gymnasium_environments_work():
    with pytest.raises(ValueError, match="pass horizon=5, or raise max_episode_steps"):
        qg.from_gymnasium("FrozenLake-v1", 9, max_episode_steps=5)
    qg.from_gymnasium("FrozenLake-v1", 5, max_episode_steps=5)
    qg.from_gymnasium("FrozenLake-v1", 9, max_episode_steps=9)

    env = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs)
    with pytest.raises(ValueError, match="SimpleNamespace"):
        qg.from_gymnasium(env, 9)
    lake = env.unwrapped
    table = types.SimpleNamespace(P=lake.P, initial_state_distrib=lake.initial_state_distrib)
    assert qg.from_gymnasium(table, 9).states == 17
