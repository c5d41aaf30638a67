"""Identification of agents across results, in which one label can denote different variants."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.results import provenance, selection
from qgap_jax.results.migrations import get_tie_rule

# By MDP title, one agent's hyperparameters as strings.
AgentVariants = Mapping[str, Mapping[str, str]]
_JSONObject = Mapping[str, Any]


def get_algorithms(array: xr.DataArray | xr.Dataset) -> np.ndarray:
    """Return each agent's algorithm, or its label if `array` has no `algorithm` coordinate."""
    return array["algorithm" if "algorithm" in array.coords else "agent"].values


def describe_agent_variants(results: Mapping[str, xr.Dataset]) -> Mapping[str, AgentVariants]:
    """Find what distinguishes the agents that have the same label in different results.

    Args:
        results: validated results, by MDP title.

    Returns:
        By label and then by title, the agent's hyperparameters as strings. The key "code" is added
        if its code digest differs between two results whose digests are comparable.
    """
    variants: dict[str, dict[str, dict[str, str]]] = {}
    code_digests: dict[str, dict[str, tuple[str, str]]] = {}  # (context, digest) by label and title
    for title, result in results.items():
        experiment = json.loads(result.attrs["experiment"])
        trace_context = _describe_trace_context(result, experiment)
        coordinates = {name: result[name].values for name in selection.list_hyperparameters(result)}
        labels = result["agent"].values
        agents = _find_agent_descriptions(result, experiment)
        for index, (label, agent) in enumerate(zip(labels, agents, strict=True)):
            agent_coordinates = {name: values[index] for name, values in coordinates.items()}
            hyperparameters = _describe_hyperparameters(agent, agent_coordinates)
            variants.setdefault(label, {})[title] = hyperparameters
            static_values = [agent["settings"].get(name) for name in agent.get("static", ())]
            context = f"{trace_context} {static_values}"
            code_digests.setdefault(label, {})[title] = (context, agent["code"])

    for label, digests_by_title in code_digests.items():
        distinct_pairs = set(digests_by_title.values())
        distinct_contexts = {context for context, _ in distinct_pairs}
        if len(distinct_pairs) > len(distinct_contexts):  # some context has two digests
            for title, (_, code_digest) in digests_by_title.items():
                variants[label][title]["code"] = code_digest
    return variants


def _describe_trace_context(result: xr.Dataset, experiment: _JSONObject) -> str:
    """Describe everything other than the agent that a code digest can depend on."""
    mdp_variables = {str(name) for name in result.data_vars if str(name).startswith("mdp_")}
    mdp_variables.discard("mdp_successors")  # dense and sparse MDPs have the same program
    context = [
        experiment["mdp"]["shape"],
        experiment["mdp"]["noise"],
        experiment["mdp"].get("noise_std"),
        experiment["mdp"].get("feature_dimension"),
        sorted(mdp_variables),
        get_tie_rule(result.attrs),
        provenance.get_result_versions(result),
    ]
    if provenance.VARIABLE in result:  # after `combine`, `mdp_variables` may not be the run's
        digests = result[provenance.VARIABLE].sel({provenance.DIMENSION: "versions"}).values
        context.append(np.unique(digests[~np.isnan(digests)]).tolist())
    return str(context)


def _find_agent_descriptions(result: xr.Dataset, experiment: _JSONObject) -> list[_JSONObject]:
    """Find each agent's entry in `experiment` by its digests, since its label can be changed."""
    # After an xarray concatenation, the attributes describe only the first result's agents.
    unknown_agent: _JSONObject = {"settings": {}, "code": None}
    if provenance.VARIABLE not in result:  # format 1
        by_label = {agent["label"]: agent for agent in experiment["agents"]}
        return [by_label.get(label, unknown_agent) for label in result["agent"].values.tolist()]

    lane_digests = result[provenance.VARIABLE].sel({provenance.DIMENSION: ["settings", "code"]})
    lane_digests = lane_digests.transpose("agent", ..., provenance.DIMENSION)
    agent_digests = np.fmax.reduce(lane_digests.values.reshape(len(lane_digests), -1, 2), axis=1)
    by_digest = {provenance.hash_agent_identity(agent): agent for agent in experiment["agents"]}
    descriptions = []
    for hyperparameter_digest, code_digest in agent_digests.tolist():
        if hyperparameter_digest in by_digest:
            # `combine` keeps only one of an agent's code digests in `experiment`.
            descriptions.append(by_digest[hyperparameter_digest] | {"code": str(code_digest)})
        else:
            descriptions.append(unknown_agent)
    return descriptions


def _describe_hyperparameters(
    agent: _JSONObject, coordinates: Mapping[str, float | str]
) -> dict[str, str]:
    """Return the user-supplied hyperparameters. Those that `resolve` derives are excluded."""
    hyperparameters = {}
    # The coordinates also contain the hyperparameters that `resolve` has set to None.
    for name, value in coordinates.items():
        if pd.notna(value) and value != "":
            hyperparameters[name.removeprefix("setting_")] = str(value)

    derived_names = agent.get("resolved")
    if derived_names is None:  # formats 1 and 2
        derived_names = ["iota"] if "failure_probability" in hyperparameters else []
    for name, value in agent["settings"].items():
        if value is None:
            continue
        if name in derived_names:  # it is part of the algorithm, so it may vary with the MDP
            hyperparameters.pop(name, None)
        else:
            hyperparameters[name] = str(value)
    if "name" in agent:
        hyperparameters["algorithm"] = agent["name"]
    return hyperparameters
