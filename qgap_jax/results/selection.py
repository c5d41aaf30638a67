"""Reading the lanes of a result, which may have been sliced or joined.

A lane that was not run is NaN throughout, so agents can have unequal numbers of seeds.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.results import consistency, partial
from qgap_jax.results.dataset import COMPLETED_EPISODES, LANE_DIMENSIONS, STATE_ACTION_DIMENSIONS
from qgap_jax.utils import validation

Results = xr.Dataset | Iterable[xr.Dataset] | Mapping[str, xr.Dataset]

_CURVE_DIMENSIONS = (*LANE_DIMENSIONS, "episode")
_STANDARD_DIMENSIONS = (*_CURVE_DIMENSIONS, *STATE_ACTION_DIMENSIONS)
# The titles of the generators' lower-case names. A user's name for an MDP is shown unchanged.
_BUILT_IN_TITLES = {
    "random MDP": "Random MDP",
    "chosen gaps": "Chosen gaps",
    "grid world": "Grid world",
    "over-exploration": "Over-exploration",
}


def validate_result(result: xr.Dataset) -> xr.Dataset:
    """Check a result, and restore the lane dimensions that a selection has removed.

    Every statistic and figure reads its result through this, so none pools inconsistent lanes.

    Args:
        result: a result, which may have been sliced or joined.

    Returns:
        The result with all lane dimensions, hyperparameters along `agent` only, and episodes in
        increasing order. A partial result is reduced to the episodes that its lanes share.

    Raises:
        TypeError: if `result` is not a Dataset.
        ValueError: if it is empty, or its lanes are inconsistent.
    """
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be the Dataset of a run, not {type(result).__name__}")
    if "agent" in result.coords and result["agent"].dims not in ((), ("agent",)):
        raise ValueError(
            f"the coordinate 'agent' has the dimensions {result['agent'].dims}, so different "
            "agents were joined into one. Join results with qg.combine"
        )
    for dimension in _CURVE_DIMENSIONS:
        if result.sizes.get(dimension) == 0:
            raise ValueError(f"the result is empty: no {dimension} is selected")
    agent_coordinates = _list_agent_coordinates(result)
    result = _restore_lane_dimensions(result, agent_coordinates)
    if COMPLETED_EPISODES in result:
        result = partial.select_shared_episodes(result)
    consistency.check_consistency(result)
    for name in agent_coordinates:
        if result[name].ndim > 1:  # a join has broadcast it, and may have filled it with NaN
            rows = consistency.flatten_to_rows(result[name], "agent")
            first_valid = rows[np.arange(len(rows)), pd.notna(rows).argmax(axis=1)]
            result = result.assign_coords({name: ("agent", first_valid)})
    if "regret" in result and "episode" in result["regret"].dims:
        if "episode" in result.indexes and not result.indexes["episode"].is_monotonic_increasing:
            result = result.sortby("episode")
        _check_equal_lengths(result["regret"])
    return result


def _list_agent_coordinates(result: xr.Dataset) -> list[str]:
    """List the coordinates that must lie along `agent`."""
    names = sorted(consistency.find_agent_coordinates(result))
    if "agent" in result.dims:
        return names
    # Selecting one agent has made its hyperparameters scalar coordinates.
    names += [
        str(name) for name, coord in result.coords.items() if not coord.dims and name not in names
    ]
    return [name for name in names if name not in _STANDARD_DIMENSIONS]


def _restore_lane_dimensions(result: xr.Dataset, agent_coordinates: list[str]) -> xr.Dataset:
    if missing_dimensions := [name for name in LANE_DIMENSIONS if name not in result.dims]:
        result = result.expand_dims(missing_dimensions)
    broadcast_coords = {
        name: result[name].variable.set_dims({"agent": result.sizes["agent"], **result[name].sizes})
        for name in agent_coordinates
        if "agent" not in result[name].dims
    }
    return result.assign_coords(broadcast_coords)


def _check_equal_lengths(regret: xr.DataArray) -> None:
    is_missing = np.isnan(regret.transpose(..., "episode").values)
    if is_missing.any() and (is_missing.any(axis=-1) != is_missing.all(axis=-1)).any():
        raise ValueError(
            "some lanes of the result lack episodes that others have. Join results with "
            "qg.combine, which keeps the episodes that all share; or in a partial result, keep "
            f"the variable {COMPLETED_EPISODES}"
        )


def get_lane_values(result: xr.Dataset, variable: str = "regret") -> xr.DataArray:
    """Validate `result`, and return `variable` with dimensions (agent, instance, seed, ...)."""
    return _select_variable(validate_result(result), variable)


def _select_variable(result: xr.Dataset, variable: str) -> xr.DataArray:
    """Return a variable of a validated result, with the lane dimensions first."""
    validation.validate_choice("variable", variable, result.data_vars)
    array = result[variable]
    if extra_dimensions := [name for name in array.dims if name not in _STANDARD_DIMENSIONS]:
        raise ValueError(
            f"variable={variable!r} has the extra dimension {extra_dimensions[0]!r}. Select one of "
            "its values, or join results with qg.combine"
        )
    required_dimensions = _CURVE_DIMENSIONS if "episode" in array.coords else LANE_DIMENSIONS
    array = array.expand_dims([name for name in required_dimensions if name not in array.dims])
    return array.transpose(*LANE_DIMENSIONS, ...)


def get_curve(result: xr.Dataset, variable: str = "regret") -> xr.DataArray:
    """Validate a result, and return a variable that was recorded over time.

    Args:
        result: a result, which may have been sliced or joined.
        variable: the curve's name.

    Returns:
        An array with dimensions (agent, instance, seed, episode).

    Raises:
        ValueError: if `variable` is not a curve of the result.
    """
    array = get_lane_values(result, variable)
    if array.dims != _CURVE_DIMENSIONS:
        raise ValueError(
            f"variable={variable!r} is not a curve. Pass one of: "
            f"{', '.join(list_curve_names(result))}"
        )
    return array


def list_curve_names(result: xr.Dataset) -> list[str]:
    """List the variables of `result` that were recorded over time."""
    dimensions = {name for name in _CURVE_DIMENSIONS if name in result.dims}
    return [
        str(name)
        for name, array in result.data_vars.items()
        if set(array.dims) == dimensions and not str(name).startswith("mdp_")
    ]


def get_final_values(result: xr.Dataset, variable: str = "regret") -> xr.DataArray:
    """Return the last values of the curve `variable`, with dimensions (agent, instance, seed)."""
    return get_curve(result, variable).isel(episode=-1)


def tidy(result: xr.Dataset, episodes: Iterable[int] | None = None) -> pd.DataFrame:
    """Convert a result to a long-format table.

    Args:
        result: a result, which may have been sliced or joined.
        episodes: values of the coordinate `episode`. By default, only the last.

    Returns:
        A row for each lane that was run and each of `episodes`. The columns are the agent, its
        algorithm and hyperparameters, the instance, the seed, the episode, and each curve's value.

    Raises:
        ValueError: if one of `episodes` was not recorded.
    """
    result = validate_result(result)
    value_columns = {}
    for name in list_curve_names(result):
        curve = _select_variable(result, name)
        if episodes is None:
            curve = curve.isel(episode=[-1])
        else:
            episodes = np.ravel(episodes if np.isscalar(episodes) else list(episodes)).tolist()
            recorded_episodes = curve["episode"].values.tolist()
            for episode in episodes:
                validation.validate_choice("recorded episode", episode, recorded_episodes)
            curve = curve.sel(episode=episodes)
        value_columns[name] = curve.values.ravel()

    # All curves have the same coordinates, so the last one defines the rows.
    sizes = dict(curve.sizes)
    for name in map(str, result.data_vars):  # scalars of a lane, such as `policy_value`
        array = result[name]
        if set(array.dims) == set(LANE_DIMENSIONS) and not name.startswith("mdp_"):
            value_columns[name] = array.variable.set_dims(sizes).values.ravel()
    key_columns = {
        name: curve[name].variable.set_dims(sizes).values.ravel()
        for name in ["agent", "algorithm", *list_hyperparameters(curve), *_CURVE_DIMENSIONS[1:]]
        if name in curve.coords or name in curve.dims
    }
    table = pd.DataFrame(key_columns | value_columns)
    return table.dropna(subset=list(value_columns), how="all", ignore_index=True)


def count_runs(values: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """Count the instances and the seeds that each agent was run on.

    Args:
        values: an array with dimensions (agent, instance, seed, ...).

    Returns:
        The instance counts and the seed counts, each with shape (agents,).
    """
    was_run = ~np.isnan(values.values.reshape(*values.shape[:3], -1)[..., -1])
    return was_run.any(axis=2).sum(axis=1), was_run.any(axis=1).sum(axis=1)


def format_run_counts(*arrays: xr.DataArray) -> str:
    """Apply `format_counts` to all agents of arrays (agent, instance, seed, ...)."""
    instance_counts, seed_counts = zip(*map(count_runs, arrays), strict=True)
    return format_counts(np.concatenate(instance_counts), np.concatenate(seed_counts))


def format_counts(instance_counts: np.ndarray, seed_counts: np.ndarray) -> str:
    """Format the counts of `count_runs`, as in "10 seeds" or "5 to 10 seeds on 8 instances"."""
    instances = _format_count_range(instance_counts)
    seeds = _format_count_range(seed_counts)
    description = "1 seed" if seeds == "1" else f"{seeds} seeds"
    if instances != "1":
        description += f" on {instances} instances"
    return description


def _format_count_range(counts: np.ndarray) -> str:
    if counts.any():
        counts = counts[counts > 0]
    return " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))


def list_hyperparameters(array: xr.DataArray | xr.Dataset) -> list[str]:
    """List the coordinates of `array` that contain its agents' hyperparameters."""
    names = [str(name) for name, coord in array.coords.items() if coord.dims == ("agent",)]
    return [name for name in names if name not in ("agent", "algorithm")]


def has_hyperparameter(array: xr.DataArray | xr.Dataset, name: str) -> np.ndarray:
    """Return whether each agent of `array` has a value for the hyperparameter `name`."""
    validation.validate_choice("setting", name, list_hyperparameters(array))
    values = array[name].values
    if values.dtype.kind == "f":
        return pd.notna(values)
    return pd.notna(values) & (values != "")


def list_swept_hyperparameters(array: xr.DataArray | xr.Dataset) -> list[str]:
    """List the hyperparameters that have more than one value among the agents of `array`."""
    return [
        name
        for name in list_hyperparameters(array)
        if len(set(array[name].values[has_hyperparameter(array, name)])) > 1
    ]


def key_by_mdp_title(results: Results) -> dict[str, xr.Dataset]:
    """Validate one or several results, and give each a title.

    Args:
        results: a result, an iterable of results, or a mapping from titles to results.

    Returns:
        The results by title: the user's, or else one that distinguishes the MDPs.

    Raises:
        ValueError: if there are no results, or they have different definitions of regret.
    """
    # A Dataset is itself a `Mapping`, which type narrowing cannot exclude.
    collection: Any = [results] if isinstance(results, xr.Dataset) else results
    if isinstance(collection, Mapping):
        by_title = {str(title): validate_result(result) for title, result in collection.items()}
    else:
        validated = [validate_result(result) for result in collection]
        by_title = dict(zip(_make_titles(validated), validated, strict=True))
    if not by_title:
        raise ValueError("results is empty. Pass at least one result")
    definitions = {result.attrs.get("regret_definition") for result in by_title.values()} - {None}
    if len(definitions) > 1:
        raise ValueError(
            f"the results have different definitions of regret: {sorted(map(str, definitions))}. "
            "Pass results that were run with one value of regret"
        )
    return by_title


def get_mdp_kind(result: xr.Dataset) -> str:
    """Return the name of a result's MDP, without the seeds that generated it."""
    return remove_seeds(_get_mdp_name(result))


def remove_seeds(mdp_name: str) -> str:
    """Remove the seeds from the name of a random MDP."""
    names = mdp_name.split("; ")  # several, after `combine`
    return "; ".join(dict.fromkeys(re.sub(r" \(seed \d+\)$", "", name) for name in names))


def _get_mdp_name(result: xr.Dataset) -> str:
    return str(result.attrs.get("mdp_name", "MDP"))


def _make_titles(results: Sequence[xr.Dataset]) -> list[str]:
    """Return each MDP's name, extended by as many details as make it unique."""
    titles = [_BUILT_IN_TITLES.get(kind, kind) for kind in map(get_mdp_kind, results)]
    for format_detail in (
        _format_shape,
        _format_seed,
        _format_gap,
        _format_noise,
        _format_noise_std,
        _format_feature_dimension,
        _format_outcomes,
    ):
        _extend_duplicate_titles(titles, results, format_detail)
    tie_rules = [consistency.find_tie_rules(result) for result in results]
    if len(set().union(*tie_rules)) > 1:
        for index, rules in enumerate(tie_rules):
            for rule in rules:  # a validated result has at most one
                titles[index] += f", ties={rule}"
    _extend_duplicate_titles(titles, results, _format_episode_count)
    _extend_duplicate_titles(titles, range(1, len(results) + 1), "#{}".format)
    return titles


def _extend_duplicate_titles[Item](
    titles: list[str], items: Sequence[Item], format_detail: Callable[[Item], str]
) -> None:
    """Append a detail, in place, to the equal titles of items that differ in that detail."""
    indices_by_title = defaultdict[str, list[int]](list)
    for index, title in enumerate(titles):
        indices_by_title[title].append(index)
    for title, indices in indices_by_title.items():
        if len(indices) == 1:
            continue
        details = {index: format_detail(items[index]) for index in indices}
        if len(set(details.values())) > 1:
            for index, detail in details.items():
                titles[index] = ", ".join(filter(None, (title, detail)))


def _format_shape(result: xr.Dataset) -> str:
    horizon, states, actions = (result.sizes.get(name) for name in STATE_ACTION_DIMENSIONS)
    return f"H={horizon}, S={states}, A={actions}"


def _format_seed(result: xr.Dataset) -> str:
    return "".join(re.findall(r"\((seed \d+)\)$", _get_mdp_name(result)))


def _format_gap(result: xr.Dataset) -> str:
    if _get_mdp_name(result) != "chosen gaps":
        return ""
    minimum_gap = result["gap"].where(result["gap"] > 0).min().item()
    return f"least gap {minimum_gap:.3g}"


def _format_noise(result: xr.Dataset) -> str:
    return "noisy rewards" if '"noise": "' in result.attrs.get("experiment", "") else ""


def _format_noise_std(result: xr.Dataset) -> str:
    noise_std = json.loads(result.attrs.get("experiment", "{}")).get("mdp", {}).get("noise_std")
    return "" if noise_std is None else f"noise_std={noise_std:g}"


def _format_feature_dimension(result: xr.Dataset) -> str:
    return f"d={result.sizes['feature']}" if "mdp_features" in result else ""


def _format_outcomes(result: xr.Dataset) -> str:
    return "rewards by transition" if "mdp_outcome_rewards" in result else ""


def _format_episode_count(result: xr.Dataset) -> str:
    return f"K={result['episode'].max().item():,}"
