"""A job: the validated arguments of a run, and the description that is stored with its results."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sized
from typing import NamedTuple

import jax
import numpy as np

from qgap_jax.agents import hyperparameters
from qgap_jax.agents.base import Agent
from qgap_jax.agents.resolution import resolve_agent
from qgap_jax.agents.ties import TIE_RULES
from qgap_jax.agents.validation import validate_agent
from qgap_jax.lane import probes
from qgap_jax.lane.config import LaneConfig, make_task
from qgap_jax.lane.probes import Probe
from qgap_jax.lane.regret import REGRET_DEFINITIONS
from qgap_jax.mdp import digest
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.traced import TracedMDP
from qgap_jax.results.agent_identity import AgentDescription
from qgap_jax.runner.description import Description, get_package_versions, get_record_episodes
from qgap_jax.runner.fingerprint import Fingerprint, compute_fingerprint
from qgap_jax.tuning_record import check_tuning_overlap
from qgap_jax.utils import validation

MAX_LANES = 10**8
_MAX_ITERATED_SEEDS = 10**7
_MAX_SEED = 2**63 - 1


class AgentFamily(NamedTuple):
    """Agents that differ only in their scalar hyperparameters, and so share a compiled program."""

    key: Hashable  # equal for all agents of the family
    template: Agent  # the agent that is traced
    fingerprint: Fingerprint
    agent_indices: list[int]  # indices into `Job.agents`


class Job:
    """The arguments of `run` that determine its result. See `run` for their meaning.

    A lane's index is its position in the flattened array of shape (agents, instances, seeds).

    Attributes:
        input_agents: the agents as the user passed them, with sweeps flattened.
        input_hyperparameters: the hyperparameters of each of those, as JSON values.
        agents: the same agents after `resolve`, which may depend on the task and on `episodes`.
        labels: the unique label of each agent.
        families: the agents, grouped by compiled program.
        seeds: shape (seeds,), int64.
        record_episodes: the episode counts at which the curves are recorded.
        shape: the numbers of agents, instances and seeds.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if an argument has an invalid value, or there are more than `MAX_LANES` lanes.
    """

    def __init__(
        self,
        agents: Agent | Iterable[Agent],
        mdp: MDP,
        episodes: int,
        seeds: int | Iterable[int],
        regret: str = "gaps",
        record: str | Probe | Iterable[str | Probe] = ("visits",),
        ties: str = "random",
    ) -> None:
        if isinstance(mdp, TracedMDP):
            raise TypeError(
                "mdp is traced, but run requires concrete arrays. Under jit or vmap, use "
                "Lane(agent, mdp).run_episodes."
            )
        if not isinstance(mdp, MDP):
            raise TypeError(
                f"mdp must be an MDP, not {type(mdp).__name__}. Create one with "
                "MDP(rewards, transitions), or with a generator such as random_mdp."
            )
        self.mdp = mdp
        self.task = make_task(mdp)
        self.episodes = validation.validate_integer("episodes", episodes)
        self.record_episodes = get_record_episodes(self.episodes)
        self.seeds = _parse_seeds(seeds)

        validation.validate_choice("regret", regret, REGRET_DEFINITIONS)
        self.regret = regret
        self._record = [record] if isinstance(record, str | Probe) else list(record)
        self.record_options = probes.parse_record_options(self._record)
        validation.validate_choice("ties", ties, TIE_RULES)
        self.ties = ties
        self.config = LaneConfig(self.task, regret, self.record_options, ties, mdp.noise)

        self.input_agents = _flatten_agents(agents)
        check_tuning_overlap(self.input_agents, mdp, self.seeds)
        self.agents = [
            resolve_agent(agent, self.task, self.episodes) for agent in self.input_agents
        ]
        self.shape = (len(self.agents), mdp.instances, len(self.seeds))
        self.lanes_per_agent = mdp.instances * len(self.seeds)
        self.lane_count = len(self.agents) * self.lanes_per_agent
        validation.validate_integer(
            "agents x instances x seeds", self.lane_count, maximum=MAX_LANES
        )
        self.input_hyperparameters = [
            hyperparameters.describe_hyperparameters(agent) for agent in self.input_agents
        ]
        self.labels = hyperparameters.make_labels(self.input_agents, self.input_hyperparameters)
        self.families = self._group_into_families()

    def _group_into_families(self) -> list[AgentFamily]:
        families: dict[Hashable, AgentFamily] = {}
        for index, agent in enumerate(self.agents):
            key = hyperparameters.get_family_key(agent)
            if key not in families:
                template = hyperparameters.get_family_template(agent)
                fingerprint = compute_fingerprint(
                    template,
                    self.config,
                    has_unavailable_actions=self.mdp.availability is not None,
                    has_outcomes=self.mdp.outcomes is not None,
                )
                families[key] = AgentFamily(key, template, fingerprint, agent_indices=[])
            families[key].agent_indices.append(index)
        return list(families.values())

    def with_agents(self, agents: Iterable[Agent]) -> "Job":
        """Return a copy of this job that runs `agents` instead."""
        return Job(
            agents=agents,
            mdp=self.mdp,
            episodes=self.episodes,
            seeds=self.seeds,
            regret=self.regret,
            record=self._record,
            ties=self.ties,
        )

    def count_lanes(self, family: AgentFamily) -> int:
        """Return the number of lanes of `family`."""
        return len(family.agent_indices) * self.lanes_per_agent

    def get_lane_indices(self, family: AgentFamily) -> np.ndarray:
        """Return the indices of all lanes of `family`, in increasing order."""
        first_lanes = np.array(family.agent_indices) * self.lanes_per_agent
        return np.add.outer(first_lanes, np.arange(self.lanes_per_agent)).ravel()

    def describe_lane(self, lane_index: int) -> str:
        """Return the agent label, instance and seed of lane `lane_index`, for a message."""
        agent_index, instance, seed_index = np.unravel_index(lane_index, self.shape)
        return f"{self.labels[agent_index]} (instance {instance}, seed {self.seeds[seed_index]})"

    @functools.cached_property
    def description(self) -> Description:
        """All that determines the result, as JSON values. Results and checkpoints store it."""
        family_by_agent = {
            index: family for family in self.families for index in family.agent_indices
        }
        agents = [
            self._describe_agent(index, family_by_agent[index]) for index in range(len(self.agents))
        ]
        return {
            "episodes": self.episodes,
            "seeds": self.seeds.tolist(),
            "regret": self.regret,
            "ties": self.ties,
            "probes": [probe.name for probe in self.record_options.probes],
            "switches": self.record_options.switches,
            "mdp": digest.describe_mdp(self.mdp),
            "agents": agents,
            "jax": get_package_versions()["jax"],
            "qgap_jax": get_package_versions()["qgap_jax"],
        }

    def _describe_agent(self, index: int, family: AgentFamily) -> AgentDescription:
        agent = self.agents[index]
        input_values = self.input_hyperparameters[index]
        if agent is self.input_agents[index]:
            values = input_values
        else:
            values = hyperparameters.describe_hyperparameters(agent)
        fields = dataclasses.fields(family.template)
        return {
            "label": self.labels[index],
            "name": agent.name,
            "settings": values,
            "code": family.fingerprint.agent_digest,
            "probe_code": family.fingerprint.probe_digest,
            "static": [field.name for field in fields if field.metadata.get("static")],
            "resolved": [name for name, value in values.items() if value != input_values[name]],
        }

    def list_mdp_differences(self, stored: Description) -> list[str]:
        """Return how the MDP differs from that of the run `stored`, ignoring added instances."""
        return digest.list_mdp_differences(self.mdp, stored["mdp"])


def _parse_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    """Return the distinct seeds that a count, a range or another iterable denotes."""
    is_scalar_array = getattr(seeds, "ndim", None) == 0
    if not isinstance(seeds, Iterable) or isinstance(seeds, str) or is_scalar_array:
        return np.arange(validation.validate_integer("seeds", seeds, maximum=MAX_LANES))
    if isinstance(seeds, range) and seeds:
        return _parse_seed_range(seeds)
    return _parse_seed_iterable(seeds)


def _parse_seed_iterable(seeds: Iterable[int]) -> np.ndarray:
    if isinstance(seeds, np.ndarray | jax.Array):
        seeds = seeds.tolist()
    elif not isinstance(seeds, Sized):  # an iterator may be infinite
        seeds = list(itertools.islice(seeds, _MAX_ITERATED_SEEDS + 1))
        if len(seeds) > _MAX_ITERATED_SEEDS:
            raise ValueError(
                f"seeds is an iterator of more than {_MAX_ITERATED_SEEDS:,} seeds. Pass a range, "
                "a list or an array."
            )
    values = [_validate_seed(seed) for seed in seeds]
    if not values:
        raise ValueError("seeds is empty. Pass a count, or at least one seed.")
    if len(set(values)) < len(values):
        duplicate, _ = Counter(values).most_common(1)[0]
        raise ValueError(f"seeds lists {duplicate} twice. Pass distinct seeds.")
    return np.array(values, np.int64)


def _parse_seed_range(seeds: range) -> np.ndarray:
    """Validate a non-empty range by its first and last values, without iterating over it."""
    if seeds[MAX_LANES:]:  # `len` would overflow for a huge range
        raise ValueError(
            f"seeds={seeds} has more than {MAX_LANES:,} seeds, the limit of a run. Pass a shorter "
            "range."
        )
    _validate_seed(seeds[0])
    _validate_seed(seeds[-1])
    step = seeds.step if len(seeds) > 1 else 0  # an unused step may exceed int64
    return seeds[0] + np.arange(len(seeds)) * step


def _validate_seed(seed: int) -> int:
    return validation.validate_integer("each seed", seed, minimum=0, maximum=_MAX_SEED)


def _flatten_agents(agents: Agent | Iterable[Agent]) -> list[Agent]:
    """Return a flat list, given one agent, a list of agents, or a list that contains sweeps."""
    if not isinstance(agents, Iterable) or isinstance(agents, str):
        return [validate_agent(agents)]
    flattened = [agent for item in agents for agent in _flatten_agents(item)]
    if not flattened:
        raise ValueError("agents is empty, or contains an empty list. Pass at least one agent.")
    return flattened
