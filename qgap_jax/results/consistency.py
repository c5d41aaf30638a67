"""Checks that the lanes of a result are consistent, however the result was joined.

A lane is one run: an agent on an instance with a seed. Statistics pool an agent's lanes, and pair
those of different agents. That is valid only if each agent has one identity and one code, each
instance is one MDP, regret has one definition, ties have one rule, and no run is counted twice.
"""

import functools
import json

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.results import migrations, provenance
from qgap_jax.results.dataset import LANE_DIMENSIONS, NON_MDP_DIMENSIONS

# Duplicated from `lane` and `agents`, which this package must not import.
_REGRET_DEFINITIONS = ("gaps", "policy", "realised")
_TIE_RULES = ("first", "random")
_REMEDY = "Join results with qg.combine, which separates different agents and reports conflicts"


def check_consistency(result: xr.Dataset) -> None:
    """Check that statistics may pool and pair the lanes of a result.

    Args:
        result: a result with all lane dimensions, and any others that a join has added.

    Raises:
        ValueError: if the lanes are inconsistent, or if a join has made that impossible to check.
    """
    _check_unique_coordinates(result)
    _check_hyperparameters(result)
    if provenance.VARIABLE in result:
        _check_provenance(result)
    elif migrations.requires_provenance(result) and _was_joined(result):
        raise ValueError(
            f"this result was joined from several without their variable {provenance.VARIABLE!r}, "
            f"so its lanes cannot be checked. {_REMEDY}"
        )
    if provenance.VARIABLE not in result or result[provenance.VARIABLE].isnull().any():
        _check_mdp_variables(result)  # lanes of format 1 have no provenance


def find_agent_coordinates(result: xr.Dataset) -> set[str]:
    """Find the coordinates that describe agents, whichever dimensions a join has given them.

    Args:
        result: a result, which may have been sliced or joined.

    Returns:
        The names of the hyperparameters' coordinates, and "algorithm".
    """
    names = {"algorithm"}
    for name in _parse_hyperparameter_names(result.attrs.get("experiment", "{}")):
        names.add(f"setting_{name}" if f"setting_{name}" in result.coords else name)
    names.update(str(name) for name, coord in result.coords.items() if "agent" in coord.dims)
    names.discard("agent")
    return names.intersection(result.coords.keys())


def find_tie_rules(result: xr.Dataset) -> set[str]:
    """Find the tie rules of a result's lanes. A join keeps only one result's attributes.

    Args:
        result: a result, which may have been sliced or joined.

    Returns:
        The rules. The set is empty if the result has neither provenance nor attributes.
    """
    if provenance.VARIABLE not in result:
        return {migrations.get_tie_rule(result.attrs)} if "experiment" in result.attrs else set()
    digests = _get_component(result, "regret")
    distinct_digests = set(pd.unique(digests.values.ravel()).tolist())
    rules = {
        rule
        for rule in _TIE_RULES
        for regret in _REGRET_DEFINITIONS
        if provenance.hash_regret_and_ties(regret, rule) in distinct_digests
    }
    may_have_format_1 = "regret" in result and np.isnan(digests.values).any()
    if may_have_format_1 and (digests.isnull() & result["regret"].notnull()).any():
        rules.add(migrations.LEGACY_TIE_RULE)  # lanes of format 1 have no provenance
    return rules


def flatten_to_rows(array: xr.DataArray, dimension: str) -> np.ndarray:
    """Reshape `array` to a matrix with one row for each index along `dimension`."""
    return array.transpose(dimension, ...).values.reshape(array.sizes[dimension], -1)


def detect_mixed_rows(rows: np.ndarray) -> np.ndarray:
    """Return whether each row of a matrix has two different values, ignoring NaN."""
    return np.fmin.reduce(rows, axis=1) < np.fmax.reduce(rows, axis=1)


@functools.lru_cache(maxsize=4)  # a large sweep's description is slow to parse
def _parse_hyperparameter_names(experiment_json: str) -> frozenset[str]:
    agents = json.loads(experiment_json).get("agents", [])
    return frozenset(name for agent in agents for name in agent["settings"])


def _make_inconsistency_error(reason: str) -> ValueError:
    return ValueError(f"the result's lanes are inconsistent: {reason}. {_REMEDY}")


def _check_unique_coordinates(result: xr.Dataset) -> None:
    for dimension in ("agent", "seed", "episode"):
        if dimension not in result.indexes or result.indexes[dimension].is_unique:
            continue
        index = result.indexes[dimension]
        message = f"the {dimension} {index[index.duplicated()][0]} occurs twice in the result"
        if dimension == "seed":
            message += ", so its runs are not independent"
        raise ValueError(f"{message}. {_REMEDY}")


def _check_hyperparameters(result: xr.Dataset) -> None:
    """Check the agents' coordinates that a join has broadcast along further dimensions."""
    names = [
        str(name)
        for name, coord in result.coords.items()
        if "agent" in coord.dims and coord.ndim > 1
    ]
    for name in sorted(names):
        values = flatten_to_rows(result[name], "agent")
        categories = pd.factorize(values.ravel())[0].reshape(values.shape)  # -1 if missing
        agent = _find_mixed_row(np.where(categories < 0, np.nan, categories))
        if agent is not None:
            first, second = pd.unique(values[agent][categories[agent] >= 0])[:2]
            label = result["agent"].values[agent]
            raise _make_inconsistency_error(
                f"{label} has {name} = {first} in some runs, and {second} in others"
            )


def _check_provenance(result: xr.Dataset) -> None:
    if len(find_tie_rules(result)) > 1:
        raise _make_inconsistency_error(
            "they have different tie rules, ties='first' in some and ties='random' in others"
        )
    components = {name: _get_component(result, name) for name in provenance.COMPONENTS}
    if _find_mixed_row(components["regret"].values.reshape(1, -1)) is not None:
        raise _make_inconsistency_error("they have different definitions of regret")
    if _find_mixed_row(components["shape"].values.reshape(1, -1)) is not None:
        raise _make_inconsistency_error("their MDPs differ in shape, noise or feature dimension")
    _check_agent_digests(result["agent"].values, components)
    _check_one_to_one(result["instance"], components["mdp"], "MDP")
    _check_one_to_one(result["seed"], components["seed"], "seed")


def _check_agent_digests(labels: np.ndarray, components: dict[str, xr.DataArray]) -> None:
    """Check that each agent has one identity, and one code digest under each set of versions."""
    agent = _find_mixed_row(flatten_to_rows(components["settings"], "agent"))
    if agent is not None:
        raise _make_inconsistency_error(f"the hyperparameters of {labels[agent]} differ by run")
    code_digests = flatten_to_rows(components["code"], "agent")
    version_digests = flatten_to_rows(components["versions"], "agent")
    for version_digest in pd.unique(version_digests.ravel()):
        agent = _find_mixed_row(np.where(version_digests == version_digest, code_digests, np.nan))
        if agent is not None:
            raise _make_inconsistency_error(f"the code of {labels[agent]} differs by run")


def _check_one_to_one(coordinate: xr.DataArray, digests: xr.DataArray, noun: str) -> None:
    """Check that each index of a dimension has one digest, which no other index has."""
    dimension = str(coordinate.name)
    rows = flatten_to_rows(digests, dimension)
    index = _find_mixed_row(rows)
    if index is not None:
        raise _make_inconsistency_error(
            f"the {dimension} {coordinate.values[index]} is another {noun} in some runs than in "
            "others"
        )
    row_digests = pd.Series(np.fmax.reduce(rows, axis=1)).dropna()
    duplicates = row_digests.index[row_digests.duplicated()]
    if len(duplicates):
        raise _make_inconsistency_error(
            f"the {dimension} {coordinate.values[duplicates[0]]} occurs twice, so its runs are not "
            "independent"
        )


def _check_mdp_variables(result: xr.Dataset) -> None:
    """Compare the MDPs of concatenated results, which lie along the concatenated dimension."""
    for name, array in result.data_vars.items():
        if not str(name).startswith("mdp_"):
            continue
        for dimension in NON_MDP_DIMENSIONS.intersection(array.dims):
            if _find_mixed_row(flatten_to_rows(array, dimension).T.astype(float)) is not None:
                raise _make_inconsistency_error(
                    f"they are of different MDPs, as {name} differs by {dimension}"
                )
    if "gap" in result and "instance" in result.indexes and "instance" in result["gap"].dims:
        index = result.indexes["instance"]
        if not index.is_unique:
            table = pd.DataFrame(flatten_to_rows(result["gap"], "instance")).assign(number=index)
            duplicates = index[table.duplicated().values]
            if len(duplicates):
                raise _make_inconsistency_error(
                    f"the instance {duplicates[0]} occurs twice, so its runs are not independent"
                )


def _was_joined(result: xr.Dataset) -> bool:
    """Return whether the result has more lanes than the run that its attributes describe."""
    experiment = json.loads(result.attrs.get("experiment", "{}"))
    if not experiment:
        return False
    described_sizes = {
        "agent": len(experiment["agents"]),
        "instance": experiment["mdp"]["instances"],
        "seed": len(experiment["seeds"]),
    }
    if any(result.sizes[name] > described_sizes[name] for name in LANE_DIMENSIONS):
        return True
    return "seed" in result.indexes and not set(result["seed"].values) <= set(experiment["seeds"])


def _get_component(result: xr.Dataset, name: str) -> xr.DataArray:
    return result[provenance.VARIABLE].sel({provenance.DIMENSION: name}, drop=True)


def _find_mixed_row(rows: np.ndarray) -> int | None:
    """Return the index of the first row that has two different values, ignoring NaN."""
    is_mixed = detect_mixed_rows(rows)
    return int(is_mixed.argmax()) if is_mixed.any() else None
