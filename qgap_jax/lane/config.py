"""Validates the arguments of `Lane`, and converts them to an agent, an environment and a config."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import jax
import numpy as np

from qgap_jax.agents.base import Agent, Task
from qgap_jax.agents.resolution import resolve_agent
from qgap_jax.agents.ties import TIE_RULES
from qgap_jax.agents.validation import check_shapes, validate_agent
from qgap_jax.lane import prng
from qgap_jax.lane.environment import Environment, build_environment
from qgap_jax.lane.probes import Probe, RecordOptions, parse_record_options
from qgap_jax.lane.regret import REGRET_DEFINITIONS
from qgap_jax.lane.traced_environment import build_traced_environment
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import solve_instances
from qgap_jax.mdp.traced import TracedMDP
from qgap_jax.utils import validation
from qgap_jax.utils.jax_config import use_float64


class LaneConfig(NamedTuple):
    """The static part of a lane: everything that is not an array.

    Attributes:
        task: what the agent knows about the MDP.
        regret: one of `REGRET_DEFINITIONS`.
        record_options: what is recorded in addition to regret.
        ties: one of `TIE_RULES`.
        noise: the MDP's reward noise: "bernoulli", "gaussian" or None.
        threefry: whether the agent receives Threefry keys. See `needs_threefry`.
    """

    task: Task
    regret: str
    record_options: RecordOptions
    ties: str
    noise: str | None
    threefry: bool = False


def prepare_lane(
    agent: Agent,
    mdp: MDP | TracedMDP,
    *,
    regret: str,
    record: str | Probe | Iterable[str | Probe],
    episodes: int | None,
    ties: str,
) -> tuple[Agent, Environment, LaneConfig]:
    """Validate the arguments of `Lane`, and return its `agent`, `environment` and `config`."""
    validation.validate_choice("regret", regret, REGRET_DEFINITIONS)
    validation.validate_choice("ties", ties, TIE_RULES)
    record_options = parse_record_options(record)
    records_suboptimality = record_options.records_suboptimality
    if isinstance(mdp, TracedMDP):
        environment = build_traced_environment(mdp, regret, records_suboptimality)
        mdp = mdp.template
    else:
        # `Lane.tables` reads the probes' tables, even if no probe is recorded.
        environment = build_environment(
            mdp,
            solve_instances(mdp),
            regret,
            has_probes=True,
            records_suboptimality=records_suboptimality,
        )
    assert isinstance(mdp, MDP)
    task = make_task(mdp)
    if episodes is not None:
        episodes = validation.validate_integer("episodes", episodes)
    agent = _resolve_agent(agent, task, episodes)
    config = LaneConfig(
        task=task,
        regret=regret,
        record_options=record_options,
        ties=ties,
        noise=mdp.noise,
        threefry=needs_threefry(agent, task),
    )
    return agent, environment, config


def make_task(mdp: MDP) -> Task:
    """Return what an agent knows about `mdp`, without the arrays of an instance."""
    return Task(
        *mdp.shape,
        noisy=mdp.has_random_rewards,
        unbounded_rewards=mdp.noise == "gaussian",
        feature_dimension=None if mdp.feature_table is None else mdp.feature_table.shape[-1],
    )


def needs_threefry(agent: Agent, task: Task) -> bool:
    """Check the shapes of an agent's outputs, and determine which PRNG its keys must use.

    Args:
        agent: the agent, with its hyperparameters resolved.
        task: what the agent knows about the MDP.

    Returns:
        Whether it calls a sampler that supports only Threefry keys, such as `jax.random.poisson`.
    """
    with use_float64():
        try:
            check_shapes(agent, task, prng.make_jax_key)
            return False
        except NotImplementedError as error:
            if "threefry" not in str(error):
                raise
        check_shapes(agent, task, lambda bits: prng.make_jax_key(bits, threefry=True))
        return True


def _resolve_agent(agent: Agent, task: Task, episodes: int | None) -> Agent:
    """Return the agent with its hyperparameters resolved, and its numbers as float64."""
    try:
        # None is harmless for an agent that does not read `episodes`.
        agent = resolve_agent(validate_agent(agent), task, cast(int, episodes))
    except TypeError as error:
        if episodes is None and "NoneType" in str(error):
            raise TypeError(
                f"The hyperparameters of {agent.name} depend on the number of episodes, but "
                "episodes=None. Pass episodes= to Lane."
            ) from error
        raise
    return jax.tree.map(
        lambda leaf: np.float64(leaf) if validation.is_number(leaf) else leaf, agent
    )
