"""Decides whether a job can resume stored runs, and matches their agents to the job's."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from qgap_jax.agents.hyperparameters import to_json_value
from qgap_jax.results.agent_identity import (
    AgentDescription,
    AgentIdentity,
    get_agent_identity,
    get_match_key,
)
from qgap_jax.runner.description import Description, StoredRunHeader, has_comparable_code
from qgap_jax.runner.job import Job
from qgap_jax.utils.labels import format_hyperparameter, get_base_label

_DEFAULT_REMEDY = "To run it separately, choose another directory"
_RELABEL_REMEDY = (
    "Give the edited agent a new label, so that only it is run; or use another directory"
)
_MAX_LISTED_ITEMS = 5  # differences in one message


def make_resume_error(path: object, reason: str, remedy: str = _DEFAULT_REMEDY) -> ValueError:
    """Return the error for a job that cannot extend the run stored at `path`, for `reason`."""
    return ValueError(f"This run cannot extend the one stored in {path}: {reason}. {remedy}")


def match_agents(
    job: Job,
    runs: Sequence[StoredRunHeader],
    path: object,
    allow_removed_agents: bool = True,
) -> list[list[int | None]]:
    """Match stored agents to a job's: by identity, and by code if the fingerprints are comparable.

    Args:
        job: the current job.
        runs: the headers of the runs in one result or checkpoint.
        path: where they are stored, for error messages.
        allow_removed_agents: whether the job may lack stored agents that have completed episodes.

    Returns:
        For each run, the index in the job of each of its agents, or None if the job lacks it.

    Raises:
        ValueError: if the job cannot extend the stored lanes. The message names the differences.
    """
    matcher = _AgentMatcher(job)
    job_indices = [matcher.match_run(header) for header in runs]
    # These come first: another MDP shape changes every fingerprint, though no code has changed.
    differences = _list_option_differences(job, runs[0].description) + matcher.differences
    if differences:
        raise make_resume_error(path, _join_differences(differences))

    added_agents = matcher.list_unmatched_agents()
    conflicting_agents = matcher.removed_agents
    if allow_removed_agents:  # but an agent that is displayed as before must also compute the same
        display_keys = {_get_display_key(agent) for agent in added_agents}
        conflicting_agents = [
            agent for agent in conflicting_agents if _get_display_key(agent) in display_keys
        ]
    if conflicting_agents:
        differences = [
            _describe_agent_difference(agent, added_agents)
            for agent in conflicting_agents[:_MAX_LISTED_ITEMS]
        ]
        remedy = _RELABEL_REMEDY if allow_removed_agents else _DEFAULT_REMEDY
        raise make_resume_error(path, _join_differences(differences), remedy)
    return job_indices


def contains_finished_run(runs: Sequence[StoredRunHeader], finished: Description) -> bool:
    """Return whether `runs` have every agent of `finished`, with all its seeds and episodes."""
    identities = set()
    for description, completed_episodes in runs:
        if not set(finished["seeds"]) <= set(description["seeds"]):
            continue
        for agent, episode_count in zip(description["agents"], completed_episodes, strict=True):
            if episode_count >= finished["episodes"]:
                identities.add(get_agent_identity(agent))
    return all(get_agent_identity(agent) in identities for agent in finished["agents"])


class _AgentMatcher:
    """Assigns each agent of a job to at most one agent of each stored run.

    An agent occurs in several runs if a job has continued only some of its lanes.

    Attributes:
        differences: why matched agents cannot be resumed.
        removed_agents: the stored agents that have completed episodes, and have no match.
    """

    def __init__(self, job: Job) -> None:
        self.differences: list[str] = []
        self.removed_agents: list[AgentDescription] = []
        self._agents = job.description["agents"]
        self._defaults = _collect_default_hyperparameters(job)
        self._unmatched_indices = defaultdict[AgentIdentity, list[int]](list)
        for index, agent in enumerate(self._agents):
            self._unmatched_indices[get_agent_identity(agent)].append(index)
        self._matched_indices: list[int] = []  # in earlier runs

    def match_run(self, header: StoredRunHeader) -> list[int | None]:
        """Return the index in the job of each agent of a stored run, or None."""
        description, completed_episodes = header
        is_comparable = has_comparable_code(description)
        earlier_matches = {
            get_match_key(self._agents[index], is_comparable): index
            for index in self._matched_indices
        }
        job_indices = []
        for stored_agent, episode_count in zip(
            description["agents"], completed_episodes, strict=True
        ):
            agent = self._fill_defaults(stored_agent)
            index = earlier_matches.pop(get_match_key(agent, is_comparable), None)
            if index is None:
                index = self._pop_match(agent, is_comparable)
            job_indices.append(index)
            if episode_count == 0:
                continue
            if index is None:
                self.removed_agents.append(agent)
                continue
            if is_comparable and self._agents[index]["probe_code"] != agent["probe_code"]:
                self.differences.append("the code of a probe has changed")
        return job_indices

    def list_unmatched_agents(self) -> list[AgentDescription]:
        """List the job's agents that no stored agent has matched."""
        return [self._agents[i] for indices in self._unmatched_indices.values() for i in indices]

    def _fill_defaults(self, agent: AgentDescription) -> AgentDescription:
        """Add the hyperparameters that the class has gained, whose defaults were in effect."""
        return agent | {"settings": self._defaults.get(agent["name"], {}) | agent["settings"]}

    def _pop_match(self, agent: AgentDescription, compare_code: bool) -> int | None:
        candidates = self._unmatched_indices[get_agent_identity(agent)]
        for index in candidates:
            if not compare_code or self._agents[index]["code"] == agent["code"]:
                candidates.remove(index)
                self._matched_indices.append(index)
                return index
        return None


def _collect_default_hyperparameters(job: Job) -> dict[str, dict[str, Any]]:
    """Return the defaults of each of the job's algorithms as JSON values, by its name."""
    return {
        family.template.name: {
            field.name: to_json_value(field.default)
            for field in dataclasses.fields(family.template)
            if field.default is not dataclasses.MISSING and field.name != "label"
        }
        for family in job.families
    }


def _list_option_differences(job: Job, stored: Description) -> list[str]:
    """List the differences in everything but the agents, the seeds and the episodes."""
    current = job.description
    differences = job.list_mdp_differences(stored)
    if stored["regret"] != job.regret:
        differences.append(f"regret was {stored['regret']!r}, and is now {job.regret!r}")
    if stored["ties"] != job.ties:
        differences.append(f"ties was {stored['ties']!r}, and is now {job.ties!r}")
    stored_probes = _list_probe_names(stored)
    current_probes = _list_probe_names(current)
    if stored_probes != current_probes:
        differences.append(f"probes were {stored_probes}, and are now {current_probes}")
    return differences


def _list_probe_names(description: Description) -> list[str]:
    if description["switches"]:
        return [*description["probes"], "switches"]
    return description["probes"]


def _join_differences(differences: Sequence[str]) -> str:
    return "; ".join(list(dict.fromkeys(differences))[:_MAX_LISTED_ITEMS])


def _get_display_key(agent: AgentDescription) -> str:
    """Return what a user sees of an agent: its base label, algorithm and hyperparameters."""
    hyperparameters = {
        name: value["function"] if isinstance(value, dict) else value
        for name, value in agent["settings"].items()
    }
    base_label = get_base_label(agent["label"], agent["settings"])
    return json.dumps([base_label, agent["name"], hyperparameters], sort_keys=True)


def _describe_agent_difference(
    stored: AgentDescription, candidates: Sequence[AgentDescription]
) -> str:
    """Describe how a stored agent differs from the most similar of `candidates`."""

    def list_changed_names(current: AgentDescription) -> list[str]:
        return [
            name
            for name in stored["settings"] | current["settings"]
            if stored["settings"].get(name) != current["settings"].get(name)
        ]

    same_algorithm = [agent for agent in candidates if agent["name"] == stored["name"]]
    if not same_algorithm:
        return f"its agent {stored['label']} is missing from agents"
    nearest = min(same_algorithm, key=lambda agent: len(list_changed_names(agent)))
    changes = [
        _describe_change(name, stored["settings"].get(name), nearest["settings"].get(name))
        for name in list_changed_names(nearest)
    ]
    return f"in {stored['label']}, {', '.join(changes) or 'the code or a schedule has changed'}"


def _describe_change(name: str, stored_value: object, current_value: object) -> str:
    stored = format_hyperparameter(stored_value)
    current = format_hyperparameter(current_value)
    if stored == current:  # two schedules with one name, or numbers that round equally
        change = f"{name} has changed"
    else:
        change = f"{name} was {stored}, and is now {current}"
    if name == "iota":
        change += " (with a failure_probability, iota depends on episodes)"
    return change
