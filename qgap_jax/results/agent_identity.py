"""The one definition of when two stored agents are the same agent.

An agent's *identity* is its algorithm's name and its hyperparameters. It excludes:

- the label, which a user may change, and which depends on the other agents of the run;
- hyperparameters that are None, so that adding an optional one changes no identity;
- the code, whose digest is comparable only under equal versions of JAX and qgap_jax. Callers that
  can compare code do so in addition.

Resuming pairs stored agents with a job's by identity. A result stores a hash of it for each lane
(`provenance.hash_agent_identity`), by which `combine` and the consistency checks recognise agents.
"""

import json
from typing import Any, NewType, NotRequired, TypedDict

from qgap_jax.results import migrations
from qgap_jax.utils.labels import get_base_label

AgentIdentity = NewType("AgentIdentity", str)


class AgentDescription(TypedDict):
    """One agent in a run's description, as stored in files. Format 1 lacks the last three.

    Attributes:
        label: unique within the run.
        name: the algorithm's name.
        settings: the hyperparameters as JSON values, after `resolve`.
        code: the fingerprint of the lane that records only regret. It may be None in format 1.
        probe_code: the fingerprint of the lane with its probes, or None if it has none.
        static: the names of the hyperparameters that are constants of the program.
        resolved: the names of the hyperparameters that `resolve` changed.
    """

    label: str
    name: str
    settings: dict[str, Any]
    code: str | None
    probe_code: NotRequired[str | None]
    static: NotRequired[list[str]]
    resolved: NotRequired[list[str]]


def get_agent_identity(agent: AgentDescription) -> AgentIdentity:
    """Return an agent's identity as canonical JSON. Results store its hash, so it is fixed."""
    hyperparameters = {
        name: value
        for name, value in migrations.get_hyperparameters(agent).items()
        if value is not None
    }
    return AgentIdentity(json.dumps([agent["name"], hyperparameters], sort_keys=True))


def get_match_key(agent: AgentDescription, compare_code: bool) -> tuple[AgentIdentity, str | None]:
    """Return an agent's identity and its code, or its base label if code is not comparable."""
    if compare_code:
        return get_agent_identity(agent), agent["code"]
    return get_agent_identity(agent), get_base_label(agent["label"], agent["settings"])
