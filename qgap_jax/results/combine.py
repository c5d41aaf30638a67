"""Combines results that cover different agents, seeds or instances of one experiment."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.results import conflicts, consistency, dataset, merging, provenance, selection
from qgap_jax.results.agent_identity import AgentDescription
from qgap_jax.results.dataset import LANE_DIMENSIONS, STATE_ACTION_DIMENSIONS
from qgap_jax.results.result_part import AgentKey, ResultPart
from qgap_jax.utils import atomic_io
from qgap_jax.utils.labels import extend_labels, number_duplicates

_MAX_LISTED_AGENTS = 5  # in one warning
# Attributes whose distinct values in the results are joined by "; ".
_JOINED_ATTRIBUTES = {"versions", "device", "gpu_model", "backend", "mdp_name"}


def combine(
    results: Iterable[xr.Dataset | atomic_io.PathLike], *, new_instances: bool = False
) -> xr.Dataset:
    """Combine results into one that contains all their lanes.

    Agents are matched by algorithm and hyperparameters. Those with one name and different
    hyperparameters stay separate, and are labelled as a single run would label them.

    A warning is issued if agents have unequal numbers of runs, if only the episodes that all
    results share are kept, or if an agent's code could not be compared.

    Args:
        results: results, or the paths of their files.
        new_instances: treat different MDPs of one shape, such as `random_mdp` with different seeds,
            as further instances, and renumber the instances from 0.

    Returns:
        The combined result. A lane that occurs twice is kept once, and one that no result has is
        NaN.

    Raises:
        TypeError: if `results` is a single result, a single path or a dict.
        ValueError: if the results differ in their MDP, definition of regret or tie rule, or in the
            code of an agent or probe of one name, or have different values for one lane.
    """
    if isinstance(results, xr.Dataset | dict | str | os.PathLike):
        raise TypeError(
            f"results must be a list of results, not {type(results).__name__}. Call "
            "combine([first, second])"
        )
    results_by_name = {}
    for number, result in enumerate(results, 1):
        if isinstance(result, str | os.PathLike):
            results_by_name[os.fspath(result)] = dataset.load(result)
        else:
            results_by_name[f"result {number}"] = result
    return combine_named(results_by_name, new_instances)


def group_by_mdp(
    results_by_name: Mapping[str, xr.Dataset], new_instances: bool = False
) -> list[dict[str, xr.Dataset]]:
    """Partition results into groups that have the same MDP.

    Args:
        results_by_name: the results, under the names that error messages use.
        new_instances: as in `combine`.

    Returns:
        The groups, in the order of their first results.
    """
    parts = [ResultPart(result, name) for name, result in results_by_name.items()]
    groups = conflicts.partition_by_mdp(parts, same_instances=not new_instances)
    return [{part.name: results_by_name[part.name] for part in group} for group in groups]


def combine_named(
    results_by_name: Mapping[str, xr.Dataset], new_instances: bool = False
) -> xr.Dataset:
    """Do what `combine` does, with the keys of `results_by_name` in errors and warnings."""
    parts = [ResultPart(result, name) for name, result in results_by_name.items()]
    if not parts:
        raise ValueError("results is empty. Pass at least one result to combine")
    conflicts.check_conflicts(parts, same_instances=not new_instances)
    messages = _list_ignored_variables(parts)
    episodes, truncation_messages = _truncate_to_shared_episodes(parts)
    messages += truncation_messages

    # Agents are in order of first appearance, and are described by the last result that has them.
    parts_by_agent = {key: part for part in parts for key in part.agents}
    labels = _make_labels(parts)
    agents = [part.agents[key] | {"label": labels[key]} for key, part in parts_by_agent.items()]
    placements, instances, seeds = _align_parts(parts, list(parts_by_agent), new_instances)
    coords: dict[str, Any] = {
        "agent": [agent["label"] for agent in agents],
        "instance": instances,
        "seed": seeds,
    }
    variables = merging.merge_lane_variables(placements, coords)
    variables |= merging.merge_mdp_variables(placements, len(instances))
    messages += _list_unverified_code(placements, coords)

    first_result = parts[0].result
    for dimension in (*STATE_ACTION_DIMENSIONS, provenance.DIMENSION):
        if dimension in first_result:
            coords[dimension] = first_result[dimension].values
    coords["episode"] = episodes
    coords["algorithm"] = ("agent", [agent["name"] for agent in agents])
    hyperparameters = [part.coordinate_values[key] for key, part in parts_by_agent.items()]
    coords |= dataset.make_hyperparameter_coords(hyperparameters, variables)
    attributes = _merge_attributes(parts, agents, seeds, len(instances))
    combined = xr.Dataset(variables, coords, attributes)

    if message := _describe_missing_runs(selection.get_final_values(combined)):
        messages.append(message)
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return combined


def _align_parts(
    parts: Sequence[ResultPart], agent_keys: Sequence[AgentKey], new_instances: bool
) -> tuple[list[merging.Placement], np.ndarray, np.ndarray]:
    """Return each result's placement, and the combined coordinates `instance` and `seed`."""
    instance_keys = [
        part.instance_digests if new_instances else part.instance_numbers for part in parts
    ]
    distinct_keys = pd.unique(np.concatenate(instance_keys))
    instance_index = pd.Index(distinct_keys if new_instances else np.sort(distinct_keys))
    seed_index = pd.Index(np.unique(np.concatenate([part.result["seed"] for part in parts])))
    agent_indices = {key: index for index, key in enumerate(agent_keys)}
    placements = [
        merging.Placement(
            part=part,
            agent_indices=np.array([agent_indices[key] for key in part.agents]),
            instance_indices=instance_index.get_indexer(keys),
            seed_indices=seed_index.get_indexer(part.result["seed"].values),
        )
        for part, keys in zip(parts, instance_keys, strict=True)
    ]
    instances = np.arange(len(instance_index)) if new_instances else instance_index.values
    return placements, instances, seed_index.values


def _truncate_to_shared_episodes(parts: Sequence[ResultPart]) -> tuple[np.ndarray, list[str]]:
    """Reduce the results, in place, to the episodes that all have. Return those, and warnings."""
    episodes_by_part = [part.result["episode"].values for part in parts]
    shared_episodes = np.array(sorted(set.intersection(*map(set, episodes_by_part))))
    if not len(shared_episodes):
        raise ValueError("the results have no episode in common. Pass them with all their episodes")
    messages = []
    if any(episodes[-1] > shared_episodes[-1] for episodes in episodes_by_part):
        messages.append(
            f"only the first {shared_episodes[-1]:,} episodes are kept, which all results have"
        )
    has_unequal_lengths = len({part.experiment["episodes"] for part in parts}) > 1
    for part in parts:
        if len(shared_episodes) < part.result.sizes["episode"]:
            part.result = part.result.sel(episode=shared_episodes)
        if has_unequal_lengths and (table_names := part.list_final_tables()):
            part.result = part.result.drop_vars(table_names)
            messages.append(
                f"{', '.join(table_names)} cannot be kept, as the runs end at different episodes"
            )
    return shared_episodes, list(dict.fromkeys(messages))


def _make_labels(parts: Sequence[ResultPart]) -> dict[AgentKey, str]:
    """Give each agent a unique label."""
    groups = defaultdict[str, dict[AgentKey, ResultPart]](dict)  # by base label
    parts_by_agent = defaultdict[AgentKey, list[ResultPart]](list)
    for part in parts:
        for key in part.agents:
            groups[key.base_label][key] = part
            parts_by_agent[key].append(part)

    labels: dict[AgentKey, str] = {}
    for base_label, group in groups.items():
        candidates = parts_by_agent[next(iter(group))]
        supersets = [part for part in candidates if group.keys() <= part.agents.keys()]
        if supersets:  # one result already distinguishes all these agents
            group_labels = [supersets[0].agents[key]["label"] for key in group]
        else:
            values = [part.coordinate_values[key] for key, part in group.items()]
            group_labels = _label_by_coordinates(base_label, values)
        labels.update(zip(group, group_labels, strict=True))
    return labels


def _label_by_coordinates(
    base_label: str, coordinate_values: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Label agents that have one base label, given each one's hyperparameter coordinates."""
    by_name = [
        {name.removeprefix("setting_"): value for name, value in values.items()}
        for values in coordinate_values
    ]
    defaults = dict.fromkeys(name for values in by_name for name in values)
    hyperparameters = [defaults | values for values in by_name]
    return number_duplicates(extend_labels([base_label] * len(by_name), hyperparameters))


def _merge_attributes(
    parts: Sequence[ResultPart],
    agents: list[AgentDescription],
    seeds: np.ndarray,
    instance_count: int,
) -> dict[str, Any]:
    largest_part = max(parts, key=lambda part: part.experiment["mdp"]["instances"])
    mdp = dict(largest_part.experiment["mdp"])
    if instance_count > mdp["instances"]:  # no single run had them all
        mdp |= {"instances": instance_count, "digest": None}
    if any("mdp_outcome_rewards" in part.result for part in parts):
        mdp["transition_rewards"] = True
    experiment = largest_part.experiment | {
        "mdp": mdp,
        "agents": agents,
        "seeds": seeds.tolist(),
        "episodes": min(part.experiment["episodes"] for part in parts),
        "probes": sorted({name for part in parts for name in part.experiment["probes"]}),
    }

    attributes = parts[0].result.attrs | {"ties": parts[0].ties}
    for name in attributes.keys() & _JOINED_ATTRIBUTES:
        values = [value for part in parts for value in part.result.attrs.get(name, "").split("; ")]
        attributes[name] = "; ".join(dict.fromkeys(filter(None, values)))
    attributes["format_version"] = atomic_io.FORMAT_VERSION
    attributes["experiment"] = json.dumps(experiment)
    return attributes


def _list_ignored_variables(parts: Sequence[ResultPart]) -> list[str]:
    """Return a warning for each variable that belongs neither to the lanes nor to the MDP."""
    messages = []
    for part in parts:
        merged_names = {*part.list_lane_variables(), *part.list_mdp_variables()}
        for name in sorted(set(map(str, part.result)) - merged_names):
            messages.append(
                f"the variable {name} of {part.name} is dropped, as it has no value for each lane"
            )
    return messages


def _list_unverified_code(
    placements: Sequence[merging.Placement], coords: Mapping[str, Any]
) -> list[str]:
    """Return warnings about the agents whose lanes have code digests that are not comparable."""
    shape = tuple(len(coords[dimension]) for dimension in LANE_DIMENSIONS)
    digests, is_verified = merging.merge_version_digests(placements, shape)
    digests = digests.reshape(len(digests), -1)
    has_mixed_packages = consistency.detect_mixed_rows(provenance.remove_mdp_flags(digests))
    has_mixed_mdps = consistency.detect_mixed_rows(digests) & ~has_mixed_packages
    package_cause = (
        "the results come from different versions of JAX or qgap_jax and have no lane in common. "
        "To check it, run one seed under both"
    )
    mdp_cause = "only some of the MDPs have missing actions or rewards by transition"

    messages = []
    for is_mixed, cause in ((has_mixed_packages, package_cause), (has_mixed_mdps, mdp_cause)):
        if labels := np.array(coords["agent"])[is_mixed & ~is_verified].tolist():
            listing = ", ".join(labels[:_MAX_LISTED_AGENTS])
            if len(labels) > _MAX_LISTED_AGENTS:
                listing += " and others"
            messages.append(f"the code of {listing} could not be compared, as {cause}")
    return messages


def _describe_missing_runs(final_regret: xr.DataArray) -> str | None:
    """Return a warning if any lane of `final_regret` (agent, instance, seed) is NaN."""
    if final_regret.notnull().all():
        return None
    run_counts = final_regret.count(("instance", "seed")).values
    min_label = final_regret["agent"].values[run_counts.argmin()]
    max_label = final_regret["agent"].values[run_counts.argmax()]
    counts = f"{min_label} has {run_counts.min():,} of {final_regret[0].size:,} runs"
    if min_label != max_label:
        counts += f", and {max_label} {run_counts.max():,}"
    return (
        f"not every agent has every seed and instance: {counts}. Statistics use the available runs"
    )
