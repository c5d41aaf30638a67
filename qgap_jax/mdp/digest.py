"""The description of an MDP that results and checkpoints store, and its comparison on resuming."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.outcomes import OutcomeRows, find_varying_instances, select_possible

# The keys of a description that all instances share, also those of a combined result.
LAYOUT_KEYS = ("shape", "noise", "noise_std", "feature_dimension")


def describe_mdp(mdp: MDP) -> dict[str, Any]:
    """Describe an MDP for storage.

    Args:
        mdp: the MDP.

    Returns:
        A JSON object with the keys `shape`, `noise`, `reward_range`, `instances` and `digest`.
        It has `transition_rewards` if the rewards depend on the transition, `noise_std` if the
        noise is Gaussian, and `feature_dimension` if there are features. `reward_range` is one
        [low, high], or one for each instance if they differ.
    """
    ranges = mdp.reward_ranges
    if (ranges == ranges[0]).all():
        ranges = ranges[0]
    description: dict[str, Any] = {
        **describe_layout(mdp),
        "reward_range": ranges.tolist(),
        "instances": mdp.instances,
        "digest": _compute_digest(mdp, mdp.instances),
    }
    if mdp.outcomes is not None:
        description["transition_rewards"] = True
    return description


def describe_layout(mdp: MDP) -> dict[str, Any]:
    """Return the part of an MDP's description that has the `LAYOUT_KEYS`."""
    layout: dict[str, Any] = {"shape": list(mdp.shape), "noise": mdp.noise}
    if mdp.noise_std is not None:
        layout["noise_std"] = mdp.noise_std
    if mdp.feature_table is not None:
        layout["feature_dimension"] = mdp.feature_table.shape[-1]
    return layout


def get_layout_values(description: Mapping[str, Any]) -> list[Any]:
    """Return the values of those `LAYOUT_KEYS` that an MDP's description has."""
    return [description[key] for key in LAYOUT_KEYS if key in description]


def list_mdp_differences(mdp: MDP, stored: Mapping[str, Any]) -> list[str]:
    """Compare an MDP with a stored description.

    Args:
        mdp: the current MDP.
        stored: a result of `describe_mdp`.

    Returns:
        A clause for each difference, for use in an error message. The list is empty if `mdp`
        equals the stored MDP, or only appends instances to it.
    """
    current = describe_layout(mdp)
    differences = [
        f"the MDP's {key} was {stored.get(key)}, and is now {current.get(key)}"
        for key in LAYOUT_KEYS
        if stored.get(key) != current.get(key)
    ]
    instance_count = stored["instances"]
    if instance_count > mdp.instances:
        differences.append(f"the MDP had {instance_count} instances, and now has {mdp.instances}")
        return differences

    # A change of the reward model also changes the default reward_range, so that is not reported.
    had_outcomes = stored.get("transition_rewards", False)
    has_outcomes = _get_outcome_rows(mdp, instance_count) is not None
    if has_outcomes and not had_outcomes:
        differences.append(
            "the agents received mean rewards, and now receive the reward of each transition "
            "(to continue with mean rewards, pass mdp.with_mean_rewards(), or in an "
            "experiment file set mean_rewards = true)"
        )
        return differences
    if had_outcomes and not has_outcomes:
        differences.append(
            "the agents received the reward of each transition, and now receive mean rewards "
            "(to continue, pass the MDP with its rewards by transition, not with_mean_rewards())"
        )
        return differences

    stored_ranges = np.broadcast_to(stored["reward_range"], (instance_count, 2))
    is_changed = (stored_ranges != mdp.reward_ranges[:instance_count]).any(axis=1)
    if is_changed.any():
        i = is_changed.argmax()
        location = f" in instance {i}" if instance_count > 1 else ""
        differences.append(
            f"the MDP's reward_range{location} was {stored_ranges[i].tolist()}, "
            f"and is now {mdp.reward_ranges[i].tolist()}"
        )
    if not differences and stored["digest"] != _compute_digest(mdp, instance_count):
        names = "rewards, transitions, actions"
        if mdp.feature_table is not None:
            names += ", features"
        differences.append(f"the MDP's {names} or initial state have changed")
    return differences


def _compute_digest(mdp: MDP, instance_count: int) -> str:
    """Hash the first instances, excluding the padding that later instances add to their arrays."""
    p = mdp.probabilities[:instance_count]
    arrays = [mdp.mean_rewards[:instance_count], mdp.initial_probabilities[:instance_count]]
    if mdp.dense or (p.shape[-1] == mdp.states and p.all()):
        arrays.append(p)
    else:
        is_possible = p > 0
        arrays += [p[is_possible], mdp.successors[:instance_count][is_possible]]
    if mdp.availability is not None and not mdp.availability[:instance_count].all():
        arrays.append(mdp.availability[:instance_count])
    outcome_rows = _get_outcome_rows(mdp, instance_count)
    if outcome_rows is not None:
        arrays += select_possible(outcome_rows)
    if mdp.feature_table is not None:
        arrays.append(mdp.feature_table[:instance_count])
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def _get_outcome_rows(mdp: MDP, instance_count: int) -> OutcomeRows | None:
    """Return the outcomes of the first instances, or None if they alone would have none."""
    if mdp.outcomes is None:
        return None
    successors, probabilities, rewards = (array[:instance_count] for array in mdp.outcomes.rows)
    if not find_varying_instances(probabilities, rewards).any():
        return None
    return successors, probabilities, rewards
