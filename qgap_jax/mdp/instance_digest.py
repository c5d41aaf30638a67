"""A digest for each instance of an MDP, which identifies the same instance in another MDP."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.outcomes import find_varying_instances, select_possible

OUTCOME_VARIABLES = ("mdp_outcome_successors", "mdp_outcome_probabilities", "mdp_outcome_rewards")


def compute_instance_digests(mdp: MDP) -> list[str]:
    """Identify each instance by the MDP's shape and noise, and by its checksum.

    Args:
        mdp: any MDP.

    Returns:
        A string for each instance.
    """
    variables = {
        "mdp_rewards": mdp.mean_rewards,
        "mdp_initial": mdp.initial_probabilities,
        "mdp_probabilities": mdp.probabilities,
        "mdp_successors": mdp.successors,
        "mdp_available": mdp.availability,
        "mdp_features": mdp.feature_table,
    }
    if mdp.outcomes is not None:
        variables.update(zip(OUTCOME_VARIABLES, mdp.outcomes.rows, strict=True))
    checksums = compute_instance_checksums(variables, mdp.reward_ranges)
    noise = mdp.noise if mdp.noise_std is None else f"{mdp.noise} {mdp.noise_std}"
    return [f"{mdp.shape} {noise} {checksum:08x}" for checksum in checksums.tolist()]


def compute_instance_checksums(
    variables: Mapping[str, Any], reward_ranges: np.ndarray
) -> np.ndarray:
    """Compute each instance's CRC-32, without the padding that other instances add to its arrays.

    Results store these checksums, so their definition must not change.

    Args:
        variables: an MDP's arrays, under the names that they have in a result.
        reward_ranges: (I, 2).

    Returns:
        An integer for each instance.
    """
    rewards = variables["mdp_rewards"]
    initial = variables["mdp_initial"]
    p = variables["mdp_probabilities"]
    successors = variables.get("mdp_successors")
    available = variables.get("mdp_available")
    features = variables.get("mdp_features")
    is_varying = np.zeros(len(reward_ranges), bool)
    if "mdp_outcome_successors" in variables:
        is_varying = find_varying_instances(
            variables["mdp_outcome_probabilities"], variables["mdp_outcome_rewards"]
        )

    checksums = np.empty(len(reward_ranges), np.int64)
    for i in range(len(reward_ranges)):
        arrays = [reward_ranges[i], rewards[i], initial[i]]
        if successors is None or (p.shape[-1] == initial.shape[-1] and p[i].all()):
            arrays.append(p[i])
        else:
            is_possible = p[i] > 0
            arrays += [p[i][is_possible], successors[i][is_possible].astype(np.int32)]
        if available is not None and not available[i].all():
            arrays.append(available[i])
        if is_varying[i]:
            arrays += select_possible(tuple(variables[name][i] for name in OUTCOME_VARIABLES))
        if features is not None:
            arrays.append(features[i])
        checksum = 0
        for array in arrays:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        checksums[i] = checksum
    return checksums
