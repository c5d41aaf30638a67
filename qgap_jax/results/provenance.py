"""The `provenance` variable: digests that record how each lane of a result was produced.

When xarray joins results, it keeps only the first one's attributes, and may drop or override
coordinates. A variable with a value for each lane survives every kind of join, so statistics can
use it to check that lanes are consistent. Its components, along the dimension `provenance_of`:

    settings   the agent's identity
    code       the agent's fingerprint, comparable only between lanes with equal "versions"
    versions   the versions of JAX and qgap_jax, and whether the MDP has missing actions or
               outcomes, since each of these changes a trace
    regret     the definition of regret and the tie rule
    shape      the MDP's shape, noise and feature dimension
    mdp        the instance's index and checksum
    seed       the seed
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qgap_jax.mdp import instance_digest
from qgap_jax.mdp.digest import get_layout_values
from qgap_jax.results import migrations
from qgap_jax.results.agent_identity import AgentDescription, get_agent_identity

if TYPE_CHECKING:
    import xarray as xr

VARIABLE = "provenance"
DIMENSION = "provenance_of"
COMPONENTS = ("settings", "code", "versions", "regret", "shape", "mdp", "seed")

_DIMENSIONS = ("agent", "instance", "seed", DIMENSION)
_DIGEST_BYTES = 5
_DIGEST_LIMIT = 2.0 ** (8 * _DIGEST_BYTES)  # exceeds every digest
_CHECKSUM_LIMIT = 2.0**32  # exceeds every CRC-32
_SEED_MODULUS = 2**53 - 111  # a prime, below which float64 represents every integer
_VERSION_PATTERN = re.compile(r"\b(?:qgap_jax|jax) [^,;]+")


def attach_provenance(result: xr.Dataset) -> xr.Dataset:
    """Compute the provenance of a result from its description and its MDP.

    Args:
        result: the result of a single run, with all lane dimensions.

    Returns:
        A copy with the variable `provenance`.
    """
    arrays = {
        str(name): variable.values
        for name, variable in migrations.fill_reward_ranges(result).variables.items()
        if name in _DIMENSIONS or str(name).startswith("mdp_")
    }
    experiment = json.loads(result.attrs["experiment"])
    variable = make_provenance_variable(experiment, result.attrs["versions"], arrays)
    return result.assign({VARIABLE: variable}).assign_coords({DIMENSION: list(COMPONENTS)})


def make_provenance_variable(
    experiment: Mapping[str, Any], versions: str, arrays: Mapping[str, Any]
) -> tuple[tuple[str, ...], np.ndarray]:
    """Compute the provenance of every lane of a run.

    Args:
        experiment: the run's description.
        versions: the result's attribute of that name.
        arrays: the result's lane coordinates and `mdp_*` variables, by name.

    Returns:
        The dimension names, and a float64 array of shape (agents, instances, seeds, components).
    """
    agents_by_label = {agent["label"]: agent for agent in experiment["agents"]}
    agents = [agents_by_label[label] for label in arrays["agent"]]
    version_digest = hash_json([_VERSION_PATTERN.findall(versions), experiment.get("qgap_jax")])
    has_missing_actions = "mdp_available" in arrays
    has_outcomes = instance_digest.OUTCOME_VARIABLES[0] in arrays
    mdp_flags = has_missing_actions + 2 * has_outcomes
    components = {
        "settings": np.reshape([hash_agent_identity(agent) for agent in agents], (-1, 1, 1)),
        "code": np.reshape([hash_json(agent["code"]) for agent in agents], (-1, 1, 1)),
        "versions": version_digest + _DIGEST_LIMIT * mdp_flags,
        "regret": hash_regret_and_ties(experiment["regret"], migrations.get_tie_rule(experiment)),
        "shape": hash_json(get_layout_values(experiment["mdp"])),
        "mdp": _hash_instances(arrays)[:, None],
        "seed": arrays["seed"] % _SEED_MODULUS,
    }
    values = np.empty((len(agents), len(arrays["instance"]), len(arrays["seed"]), len(COMPONENTS)))
    for index, name in enumerate(COMPONENTS):
        values[..., index] = components[name]
    return _DIMENSIONS, values


def hash_json(value: object) -> float:
    """Hash a JSON value to 40 bits. The digest is a float, so that a join can fill it with NaN."""
    return _hash_string(json.dumps(value, sort_keys=True))


def hash_agent_identity(agent: AgentDescription) -> float:
    """Hash the identity in an agent's description, which gives the component "settings"."""
    return _hash_string(get_agent_identity(agent))


def hash_regret_and_ties(regret: str, ties: str) -> float:
    """Compute the component "regret".

    Args:
        regret: the definition of regret.
        ties: the tie rule.

    Returns:
        The digest. For "first" it equals that of format 2, which covers only `regret`.
    """
    if ties == migrations.LEGACY_TIE_RULE:
        return hash_json(regret)
    return hash_json([regret, ties])


def remove_mdp_flags(version_digests: np.ndarray) -> np.ndarray:
    """Remove the flags for missing actions and outcomes from values of the component "versions"."""
    return version_digests % _DIGEST_LIMIT


def get_result_versions(result: xr.Dataset) -> list[str]:
    """Return the versions of qgap_jax and JAX that produced a result, such as "jax 0.11.1"."""
    return _VERSION_PATTERN.findall(result.attrs["versions"])


def _hash_string(string: str) -> float:
    return float(int.from_bytes(hashlib.sha256(string.encode()).digest()[:_DIGEST_BYTES]))


def _hash_instances(arrays: Mapping[str, Any]) -> np.ndarray:
    """Pack each instance's index, which selects its random numbers, with its checksum."""
    reward_ranges = np.stack([arrays["mdp_low"], arrays["mdp_high"]], axis=-1)
    checksums = instance_digest.compute_instance_checksums(arrays, reward_ranges)
    return arrays["instance"] * _CHECKSUM_LIMIT + checksums
