"""One input of `combine`, normalised, with the keys by which it is compared with the others."""

import functools
import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.mdp.digest import get_layout_values
from qgap_jax.results import migrations, provenance, selection
from qgap_jax.results.agent_identity import AgentDescription, AgentIdentity, get_agent_identity
from qgap_jax.results.dataset import LANE_DIMENSIONS, NON_MDP_DIMENSIONS, STATE_ACTION_DIMENSIONS
from qgap_jax.utils.labels import get_base_label

_REQUIRED_VARIABLES = {"regret", "gap", "mdp_rewards", "mdp_probabilities"}
# For each variable of an MDP with outcomes or Gaussian noise, its equivalent in other MDPs.
_EQUIVALENT_VARIABLES = {
    "mdp_outcome_successors": "mdp_successors",
    "mdp_outcome_probabilities": "mdp_probabilities",
    "mdp_mean_low": "mdp_low",
    "mdp_mean_high": "mdp_base_high",
    "mdp_base_high": "mdp_high",
}


class AgentKey(NamedTuple):
    """One agent of a combined result. A user keeps equal identities separate by labelling them."""

    base_label: str
    identity: AgentIdentity


class ProgramKey(NamedTuple):
    """Agents with equal keys run the same program, so their code digests must be equal.

    Attributes:
        base_label: the agents' label, without hyperparameters.
        algorithm: the algorithm's name.
        constants_digest: the hash of the hyperparameters, without the values of non-static scalars.
        versions_digest: the component "versions" of the provenance.
    """

    base_label: str
    algorithm: str
    constants_digest: float
    versions_digest: float


class ProgramCode(NamedTuple):
    """The digest of a program's code, and one agent that runs the program."""

    digest: float
    agent: AgentDescription


class ResultPart:
    """A result that is about to be combined with others.

    Attributes:
        name: how error messages refer to it.
        result: the Dataset in the current format, with all lane dimensions and `episode`.
        experiment: its description, parsed from the attribute of that name and not migrated.
        ties: its tie rule.
        was_run: whether each lane has values, with shape (agents, instances, seeds).
        digests: each component of the provenance, with the same shape.
        agents: each agent's description, in the order of the dimension `agent`.
    """

    def __init__(self, result: xr.Dataset, name: str) -> None:
        """Validate and normalise `result`, which is not modified.

        Raises:
            ValueError: if it lacks a required variable, or its attributes do not describe it.
        """
        result = selection.validate_result(result).copy()
        if missing_names := _REQUIRED_VARIABLES.difference(result.data_vars):
            raise ValueError(
                f"{name} lacks the variable {min(missing_names)}, so it cannot be combined. Pass "
                "the result with all its variables"
            )
        result, self.was_run = _drop_empty_lanes(_normalise_dimensions(result))
        self.name = name
        self.result = migrations.fill_reward_ranges(result)
        self.experiment: dict[str, Any] = json.loads(result.attrs["experiment"])
        self.ties = migrations.get_tie_rule(self.experiment)
        if provenance.VARIABLE not in result:  # format 1
            described_labels = {agent["label"] for agent in self.experiment["agents"]}
            if not described_labels.issuperset(result["agent"].values):
                raise self._make_undescribed_agents_error()
            self.result = provenance.attach_provenance(self.result)
        digests = self.result[provenance.VARIABLE].transpose(provenance.DIMENSION, *LANE_DIMENSIONS)
        self.digests = dict(zip(provenance.COMPONENTS, digests.values, strict=True))
        if np.isnan(self.digests["seed"][self.was_run]).any():
            raise self._make_undescribed_agents_error()
        self.agents = self._find_agent_descriptions()

    def _make_undescribed_agents_error(self) -> ValueError:
        return ValueError(
            f"{self.name} has agents that its attributes do not describe, as after a join with "
            "xarray. Pass the separate results to combine"
        )

    def _find_agent_descriptions(self) -> dict[AgentKey, AgentDescription]:
        """Look up each agent by its identity's digest, since the user may have relabelled it."""
        by_digest: dict[float, AgentDescription] = {}
        # Two versions of an agent's code may have one identity. Their labels distinguish them.
        by_label_and_digest: dict[tuple[str, float], AgentDescription] = {}
        for agent in self.experiment["agents"]:
            digest = provenance.hash_agent_identity(agent)
            by_digest[digest] = agent
            by_label_and_digest[agent["label"], digest] = agent

        agents: dict[AgentKey, AgentDescription] = {}
        digests = np.fmax.reduce(self.digests["settings"], axis=(1, 2))
        for label, digest in zip(self.result["agent"].values.tolist(), digests, strict=True):
            if digest not in by_digest:
                raise self._make_undescribed_agents_error()
            agent = by_label_and_digest.get((label, digest), by_digest[digest])
            key = AgentKey(get_base_label(label, agent["settings"]), get_agent_identity(agent))
            if key in agents:
                key = key._replace(base_label=label)
            agents[key] = agent | {"label": label}
        return agents

    @functools.cached_property
    def coordinate_values(self) -> dict[AgentKey, dict[str, Any]]:
        """Each agent's hyperparameters, as they appear in the result's coordinates."""
        values_by_agent: dict[AgentKey, dict[str, Any]] = {key: {} for key in self.agents}
        for name in selection.list_hyperparameters(self.result):
            values = self.result[name].values.tolist()
            mask = selection.has_hyperparameter(self.result, name)
            for key, value, has_value in zip(self.agents, values, mask, strict=True):
                if has_value:
                    values_by_agent[key][name] = value
        return values_by_agent

    @property
    def instance_numbers(self) -> np.ndarray:
        """The coordinate `instance`."""
        return self.result["instance"].values

    @functools.cached_property
    def instance_number_set(self) -> frozenset[int]:
        """The values of `instance_numbers`."""
        return frozenset(self.instance_numbers.tolist())

    @functools.cached_property
    def instance_digests(self) -> np.ndarray:
        """The component "mdp" of the provenance, with shape (instances,)."""
        return np.fmax.reduce(self.digests["mdp"], axis=(0, 2))

    @functools.cached_property
    def layout(self) -> str:
        """The MDP's `LAYOUT_KEYS`, and the selected steps, states and actions, as JSON."""
        mdp = self.experiment["mdp"]
        coordinates = [self.result[name].values.tolist() for name in STATE_ACTION_DIMENSIONS]
        return json.dumps([get_layout_values(mdp), coordinates])

    @functools.cached_property
    def programs(self) -> dict[ProgramKey, ProgramCode]:
        """The code of each program that a lane ran."""
        lanes = pd.DataFrame(
            {
                "versions": self.digests["versions"][self.was_run],
                "code": self.digests["code"][self.was_run],
                "agent": self.was_run.nonzero()[0],
            }
        )
        agents = list(self.agents.items())
        programs = {}
        for versions_digest, code_digest, index in lanes.drop_duplicates().itertuples(index=False):
            key, agent = agents[index]
            program_key = ProgramKey(
                base_label=key.base_label,
                algorithm=agent["name"],
                constants_digest=_hash_program_constants(agent),
                versions_digest=versions_digest,
            )
            programs[program_key] = ProgramCode(code_digest, agent)
        return programs

    @functools.cached_property
    def probe_codes(self) -> dict[ProgramKey, str | None]:
        """The fingerprint of the probes, for each of `programs` that the attributes describe.

        A combined result may have several programs for one agent, and describes only one.
        """
        return {
            key: code.agent.get("probe_code")
            for key, code in self.programs.items()
            if code.digest == provenance.hash_json(code.agent["code"])
        }

    def list_mdp_variables(self) -> list[str]:
        """List the variables that depend only on the MDP."""
        return _list_mdp_variables(self.result)

    def list_lane_variables(self) -> list[str]:
        """List the variables that have values for each lane."""
        mdp_variables = self.list_mdp_variables()
        return [
            str(name)
            for name, array in self.result.data_vars.items()
            if set(LANE_DIMENSIONS) <= set(array.dims) and name not in mdp_variables
        ]

    def list_final_tables(self) -> list[str]:
        """List the lane variables that were recorded only at the end of the run."""
        return [
            name
            for name in self.list_lane_variables()
            if name != provenance.VARIABLE and "episode" not in self.result[name].dims
        ]

    def get_mdp_array(self, name: str) -> xr.DataArray:
        """Return the MDP's variable `name`, or its implied value if this result omits it."""
        result = self.result
        if name in result:
            return result[name]
        if name in _EQUIVALENT_VARIABLES:
            array = self.get_mdp_array(_EQUIVALENT_VARIABLES[name])
            return array.rename(branch="outcome") if "branch" in array.dims else array
        if name == "mdp_outcome_rewards":
            rewards = result["mdp_rewards"]
            return rewards.expand_dims({"outcome": result.sizes["branch"]}, axis=rewards.ndim)
        if name == "mdp_available":
            return xr.ones_like(result["mdp_rewards"], bool)
        if name == "mdp_successors":  # a dense row lists all states
            probabilities = result["mdp_probabilities"]
            states = np.arange(probabilities.shape[-1], dtype=np.int32)
            return probabilities.copy(data=np.broadcast_to(states, probabilities.shape))
        raise ValueError(
            f"{self.name} lacks the variable {name}, so it cannot be combined. Pass the result "
            "with all its variables"
        )


def _list_mdp_variables(result: xr.Dataset) -> list[str]:
    names = map(str, result.data_vars)
    return [name for name in names if name == "gap" or name.startswith("mdp_")]


def _normalise_dimensions(result: xr.Dataset) -> xr.Dataset:
    """Restore `episode`, and undo the broadcasting of the MDP. This may modify `result`."""
    if "episode" not in result.dims:
        curves = {
            name: result[name].expand_dims("episode") for name in selection.list_curve_names(result)
        }
        result = result.drop_vars(["episode", *curves]).assign(curves)
    for name in _list_mdp_variables(result):
        if broadcast_dimensions := NON_MDP_DIMENSIONS.intersection(result[name].dims):
            result[name] = result[name].max(broadcast_dimensions)
        result[name] = result[name].transpose("instance", ...)
    return result


def _drop_empty_lanes(result: xr.Dataset) -> tuple[xr.Dataset, np.ndarray]:
    """Drop the agents, instances and seeds that are NaN throughout, as `Dataset.where` leaves them.

    Returns:
        The result, and whether each remaining lane was run, with shape (agents, instances, seeds).
    """
    was_run = ~np.isnan(result["regret"].transpose(*LANE_DIMENSIONS, "episode").values[..., -1])
    for axis, dimension in enumerate(LANE_DIMENSIONS):
        other_axes = tuple(other for other in range(was_run.ndim) if other != axis)
        mask = was_run.any(other_axes)
        if not mask.all():
            result = result.isel({dimension: mask})
            was_run = was_run.compress(mask, axis)
    return result, was_run


def _hash_program_constants(agent: AgentDescription) -> float:
    """Hash the hyperparameters, except the non-static scalars, which are inputs of the program."""
    static_names = migrations.get_static_names(agent)
    constants = {
        name: "a number" if isinstance(value, float) and name not in static_names else value
        for name, value in agent["settings"].items()
    }
    return provenance.hash_json(constants)
