"""Type validation and sweeps in experiment files."""

import numpy as np
import pytest

import qgap_jax as qg
from qgap_jax.cli.experiment import Experiment

RANDOM_MDP = "[mdp]\nhorizon = 2\nstates = 2\nactions = 2\n"
FROZEN_LAKE = '[mdp]\nkind = "gymnasium"\nenv = "FrozenLake-v1"\nhorizon = 6\n'
CUSTOM_AGENT = RANDOM_MDP + '[[agents]]\nname = "custom.py:CustomAgent"\n'
DECAY_SCHEDULE = RANDOM_MDP + '[[agents]]\nname = "epsilon-greedy"\n[agents.epsilon]\n'
DECAY_SCHEDULE += 'schedule = "exponential_decay"\ninit_value = 1\ndecay_rate = 0.5\n'
AGENT_SOURCE = """
from __future__ import annotations
import dataclasses
from typing import TYPE_CHECKING, Literal
import jax
import numpy as np
import qgap_jax as qg
if TYPE_CHECKING:
    from elsewhere import Flag

class CustomAgent(qg.UCBHoeffding):
    iota = 2.0
    clip: bool = True
    hidden: Flag = True
    size: int = 3
    weights: tuple[float, ...] = (1.0,)
    scale: jax.Array = 1.0
    table: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(2))
    mode: Literal["a", "b"] = "a"
"""


@pytest.fixture
def load_experiment(tmp_path):
    """Return a function from TOML text to its agents, or to its MDPs if it has no agents."""

    def load_experiment(text):
        (tmp_path / "custom.py").write_text(AGENT_SOURCE)
        (tmp_path / "e.toml").write_text(text)
        experiment = Experiment(tmp_path / "e.toml")
        mdps = [experiment.build_mdp(table) for table in experiment.mdp_tables]
        return experiment.build_agents() if "agents" in text else mdps

    return load_experiment


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RANDOM_MDP + 'stationary = "false"', "stationary must be true or false, not 'false'"),
        (RANDOM_MDP + "stationary = [false, 1]", "stationary must be true or false, not 1"),
        (RANDOM_MDP + "instances = true", "instances must be an integer, not True"),
        (RANDOM_MDP + "seed = 0.5", "seed must be an integer, not 0.5"),
        (RANDOM_MDP + 'noise = ""', "noise must be 'bernoulli', 'gaussian' or False"),
        (RANDOM_MDP + "seed = []", r"seed = \[\] is an empty sweep"),
        ('seeds = "3"\n' + RANDOM_MDP, "seeds must be an integer or a list, not '3'"),
        ("seeds = [1, true]\n" + RANDOM_MDP, "seeds must be an integer, not True"),
        (FROZEN_LAKE + 'is_slippery = "false"', "is_slippery must be true or false"),
        (FROZEN_LAKE + "is_slipery = false", "Did you mean 'is_slippery'"),
        (
            FROZEN_LAKE + 'reward_schedule = [1, "-1", 0]',
            "reward_schedule must be a number, not '-1'",
        ),
        (FROZEN_LAKE + "max_episode_steps = 5", "after 5 steps"),
        ("[mdp]\npath = 3", "path must be a string, not 3"),
        (CUSTOM_AGENT + 'clip = "no"', "agent 1: clip must be true or false"),
        (CUSTOM_AGENT + 'hidden = "no"', "hidden must be true or false"),
        (CUSTOM_AGENT + "size = 2.5", "size must be an integer"),
        (CUSTOM_AGENT + "iota = true", "iota must be a number"),
        (CUSTOM_AGENT + "weights = 1", "weights must be a list"),
        (CUSTOM_AGENT + 'mode = "c"', "mode must be 'a' or 'b'"),
        (CUSTOM_AGENT + 'step_size = "0.1"', "step_size must be a number or a schedule"),
        (
            DECAY_SCHEDULE + 'transition_steps = 9\nstaircase = "false"',
            "staircase must be true or false",
        ),
        (DECAY_SCHEDULE + "transition_steps = 9\nend_value = true", "end_value must be a number"),
        (DECAY_SCHEDULE, "transition_steps is missing"),
    ],
)
def test_type_error_names_the_key_and_the_expected_type(load_experiment, text, message):
    with pytest.raises(ValueError, match=f"e.toml.*{message}"):
        load_experiment(text)


def test_list_is_a_sweep_unless_the_parameter_is_a_list(load_experiment):
    [mdp] = load_experiment(
        FROZEN_LAKE + 'reward_schedule = [1, -0.5, 0]\ndesc = ["SH", "FG"]\nis_slippery = false'
    )
    assert mdp.states == 5 and qg.solve(mdp).q[0, 0].tolist() == [1, 1, -0.5, 1]
    swept = load_experiment(
        FROZEN_LAKE + "reward_schedule = [[1, 0, 0], [2, 0, 0]]\nis_slippery = [false, true]"
    )
    assert [qg.solve(mdp).v[0, 0] for mdp in swept[::2]] == [1, 2] and len(swept) == 4

    agents = load_experiment(
        CUSTOM_AGENT + "weights = [1, 2]\nscale = [1, 2]\nsize = 1e3\ntable = [3, 4]"
    )
    actual = [(agent.weights, agent.scale, agent.size) for agent in agents]
    assert actual == [((1, 2), 1, 1000), ((1, 2), 2, 1000)]
    assert type(agents[0].size) is int and agents[0].table.tolist() == [3, 4]
    agents = load_experiment(CUSTOM_AGENT + "weights = [[1], [2, 3]]")
    assert [agent.weights for agent in agents] == [(1,), (2, 3)]


def test_load_mdp_arguments_are_swept_according_to_their_types(load_experiment, tmp_path):
    (tmp_path / "m.csv").write_text("s,a,next,p,r,by\nx,0,y,1,1,me\ny,0,x,1,2,me")
    table = (
        '[mdp]\npath = "m.csv"\nhorizon = [2, 3]\nreward_range = [0, 4]\nignore_columns = ["by"]'
    )
    mdps = load_experiment(table + "\ninitial = {x = 0.25, y = 0.75}")
    actual = [(mdp.horizon, mdp.reward_scales[0], mdp.initial[0]) for mdp in mdps]
    assert actual == [(2, 4, 0.25), (3, 4, 0.25)]


def test_published_mdps_are_selectable_by_kind(load_experiment):
    mdps = load_experiment('[mdp]\nkind = ["slippery-grid", "chain", "five-rooms", "dann-tree"]')
    assert [mdp.states for mdp in mdps] == [50, 15, 129, 4]


def test_noise_can_be_swept(load_experiment):
    mdps = load_experiment('[mdp]\nkind = "over-exploration"\nnoise = [false, "bernoulli"]')
    assert [mdp.noise for mdp in mdps] == [None, "bernoulli"]


def test_schedules_accept_integral_floats_and_tables(load_experiment):
    [agent] = load_experiment(DECAY_SCHEDULE + "transition_steps = 1e3")
    assert agent.epsilon(2000) == pytest.approx(0.25)
    prefix = DECAY_SCHEDULE.partition("schedule")[0]
    arguments = "init_value = 1\nboundaries_and_scales = {10 = 0.5}"
    [agent] = load_experiment(f'{prefix}schedule = "piecewise_constant_schedule"\n{arguments}')
    assert agent.epsilon.__qualname__ == "piecewise_constant_schedule(1, {10: 0.5})"
    np.testing.assert_allclose([agent.epsilon(5), agent.epsilon(15)], [1, 0.5])


def test_every_public_agent_is_selectable_by_name(load_experiment):
    classes = [getattr(qg, name) for name in qg.__all__ if name[0].isupper()]
    bases = (qg.StepAgent, qg.FederatedAgent, qg.EpisodeAgent)
    classes = [cls for cls in classes if issubclass(cls, bases) and cls not in bases]
    agents = load_experiment(f"agents = {[cls.name for cls in classes]}\n{RANDOM_MDP}")
    assert [type(agent) for agent in agents] == classes and len(classes) >= 10
