"""Compares two inputs of `combine`, and explains why they cannot be combined."""

import numpy as np

from qgap_jax.mdp.digest import LAYOUT_KEYS
from qgap_jax.results import provenance
from qgap_jax.results.dataset import STATE_ACTION_DIMENSIONS
from qgap_jax.results.result_part import ResultPart

# How error messages refer to the MDP's variables.
_DISPLAY_NAMES = {
    "mdp_rewards": "rewards",
    "mdp_probabilities": "transitions",
    "mdp_initial": "initial state",
    "mdp_low": "reward range",
    "mdp_high": "reward range",
    "mdp_available": "available actions",
    "mdp_features": "features",
}


def check_pair(first: ResultPart, second: ResultPart, same_instances: bool) -> None:
    """Check that two results belong to one experiment.

    Args:
        first: a result.
        second: another result.
        same_instances: whether instances with the same number must be the same MDP.

    Raises:
        ValueError: if they differ in the definition of regret, the tie rule, the MDP, or the code
            of an agent or a probe.
    """
    names = f"{first.name} and {second.name}"
    for option, first_value, second_value in (
        ("regret", first.experiment["regret"], second.experiment["regret"]),
        ("ties", first.ties, second.ties),
    ):
        if first_value != second_value:
            raise ValueError(
                f"{names} cannot be combined: {option} is {first_value!r} in one, and "
                f"{second_value!r} in the other. Run both with one value of {option}"
            )
    if difference := describe_mdp_difference(first, second, same_instances):
        message = (
            f"{names} are of different MDPs: {difference}. To compare them, use plot_panels and "
            "results_table, or --by-mdp"
        )
        if not describe_mdp_difference(first, second, same_instances=False):
            message += ". To pool them as instances, use new_instances=True, or --new-instances"
        raise ValueError(message)
    _check_code(first, second)


def _check_code(first: ResultPart, second: ResultPart) -> None:
    names = f"{first.name} and {second.name}"
    has_same_probes = first.experiment["probes"] == second.experiment["probes"]
    first_versions = provenance.get_result_versions(first.result)
    has_same_versions = first_versions == provenance.get_result_versions(second.result)
    for key in first.programs.keys() & second.programs.keys():
        code = first.programs[key]
        if code.digest != second.programs[key].digest:
            raise ValueError(
                f"the code of {code.agent['label']} differs between {names}. To keep both, give "
                "one of them a different label"
            )
        is_described = key in first.probe_codes and key in second.probe_codes
        is_comparable = has_same_probes and has_same_versions and is_described
        if is_comparable and first.probe_codes[key] != second.probe_codes[key]:
            raise ValueError(
                f"the code of a probe differs between {names}. Run both with the same probes"
            )


def describe_mdp_difference(
    first: ResultPart, second: ResultPart, same_instances: bool
) -> str | None:
    """Describe how the MDPs of two results differ.

    Args:
        first: a result.
        second: another result.
        same_instances: whether to compare the instances too, or only `ResultPart.layout`.

    Returns:
        A clause for an error message, or None if there is no difference.
    """
    for key in LAYOUT_KEYS:
        first_value = first.experiment["mdp"].get(key)
        second_value = second.experiment["mdp"].get(key)
        if first_value != second_value:
            return f"the {key} is {first_value} in one, and {second_value} in the other"
    for dimension in STATE_ACTION_DIMENSIONS:
        if not np.array_equal(first.result[dimension], second.result[dimension]):
            return f"their {dimension}s have different names, or only some are selected"
    if not same_instances:
        return None

    shared_numbers, first_indices, second_indices = np.intersect1d(
        first.instance_numbers, second.instance_numbers, return_indices=True
    )
    if not len(shared_numbers):
        return _describe_source_difference(first, second)
    differs = first.instance_digests[first_indices] != second.instance_digests[second_indices]
    if not differs.any():
        return None
    index = differs.argmax()
    return _describe_instance_difference(first, first_indices[index], second, second_indices[index])


def _describe_source_difference(first: ResultPart, second: ResultPart) -> str | None:
    """Compare results without a common instance by the complete runs that they are slices of."""
    first_name = first.result.attrs["mdp_name"]
    second_name = second.result.attrs["mdp_name"]
    if first_name != second_name:
        return f"one is {first_name!r}, and the other {second_name!r}"
    first_mdp = first.experiment["mdp"]
    second_mdp = second.experiment["mdp"]
    digests = {first_mdp["digest"], second_mdp["digest"]} - {None}
    if first_mdp["instances"] == second_mdp["instances"] and len(digests) > 1:
        names = "features, rewards" if "feature_dimension" in first_mdp else "rewards"
        return f"they are slices of runs with different {names} or transitions"
    return None


def _describe_instance_difference(
    first: ResultPart, first_index: int, second: ResultPart, second_index: int
) -> str:
    """Name the arrays in which two instances with the same number differ."""
    display_names = [
        display_name
        for name, display_name in _DISPLAY_NAMES.items()
        if (name != "mdp_features" or name in first.result)
        and not np.array_equal(
            first.get_mdp_array(name)[first_index], second.get_mdp_array(name)[second_index]
        )
    ]
    with_outcomes = [part for part in (first, second) if "mdp_outcome_rewards" in part.result]
    if len(with_outcomes) == 1 and {"rewards", "transitions"}.isdisjoint(display_names):
        return (
            f"the agents received the reward of each transition in {with_outcomes[0].name}, "
            "and mean rewards, as from mdp.with_mean_rewards(), in the other"
        )
    if not display_names:
        display_names = ["rewards by transition" if with_outcomes else "transitions"]
    number = first.instance_numbers[first_index]
    return f"instance {number} differs in its {', '.join(dict.fromkeys(display_names))}"
