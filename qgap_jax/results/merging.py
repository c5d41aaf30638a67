"""Scatters the arrays of several results into the arrays of a combined result."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from qgap_jax.results import provenance
from qgap_jax.results.dataset import LANE_DIMENSIONS
from qgap_jax.results.result_part import ResultPart

_TOLERANCE = 1e-9  # for rounding: two machines' sums of the same gaps may differ
_NO_SOURCE = -1

type _LaneIndex = tuple[np.ndarray, ...]  # an integer array for each lane dimension


class Placement(NamedTuple):
    """An input of `combine`, and the indices of its coordinates in the combined result.

    Attributes:
        part: the input.
        agent_indices: shape (the part's agents,).
        instance_indices: shape (the part's instances,).
        seed_indices: shape (the part's seeds,).
    """

    part: ResultPart
    agent_indices: np.ndarray
    instance_indices: np.ndarray
    seed_indices: np.ndarray

    def get_lane_index(self) -> _LaneIndex:
        """Return the index in the combined result of each lane that the part has run."""
        agents, instances, seeds = self.part.was_run.nonzero()
        return (
            self.agent_indices[agents],
            self.instance_indices[instances],
            self.seed_indices[seeds],
        )


def merge_lane_variables(
    placements: Sequence[Placement], coords: Mapping[str, Any]
) -> dict[str, xr.Variable]:
    """Merge the variables that have values for each lane.

    Args:
        placements: the results to combine.
        coords: the combined result's coordinates `agent`, `instance` and `seed`.

    Returns:
        The variables. They are NaN in the lanes for which no result has them.

    Raises:
        ValueError: if two results have different values for one lane.
    """
    names = dict.fromkeys(
        name for placement in placements for name in placement.part.list_lane_variables()
    )
    variables = {}
    for name in names:
        sources = [placement for placement in placements if name in placement.part.result]
        variables[name] = _merge_lane_variable(name, sources, coords)
    return variables


def _merge_lane_variable(
    name: str, sources: Sequence[Placement], coords: Mapping[str, Any]
) -> xr.Variable:
    """Merge a variable that all `sources` have."""
    shape = tuple(len(coords[dimension]) for dimension in LANE_DIMENSIONS)
    template = sources[0].part.result[name].transpose(*LANE_DIMENSIONS, ...)
    merged = np.empty((*shape, *template.shape[3:]), template.dtype)
    source_indices = np.full(shape, _NO_SOURCE)
    for source_index, source in enumerate(sources):
        index, values = _gather_lanes(source, name, template.dims)
        if not np.can_cast(values.dtype, merged.dtype):
            merged = merged.astype(np.result_type(merged, values))
        is_duplicate = source_indices[index] != _NO_SOURCE
        if is_duplicate.any() and name != provenance.VARIABLE:
            duplicates = _mask_index(index, is_duplicate)
            mismatch = _find_mismatch(merged[duplicates], values[is_duplicate])
            if mismatch is not None:
                lane = tuple(indices[mismatch] for indices in duplicates)
                raise ValueError(
                    f"{_format_lane(coords, lane)} has different {name} in "
                    f"{sources[source_indices[lane]].part.name} and in {source.part.name}, so its "
                    "code or its device differed between them. To keep both, give one of them a "
                    "different label"
                )
        merged[index] = values
        source_indices[index] = source_index
    is_missing = source_indices == _NO_SOURCE
    if is_missing.any():
        merged = merged.astype(float, copy=False)
        merged[is_missing] = np.nan
    return xr.Variable(template.dims, merged)


def _gather_lanes(
    source: Placement, name: str, dimensions: Sequence[Hashable]
) -> tuple[_LaneIndex, np.ndarray]:
    """Return the combined index of the lanes that have a variable, and its values (lanes, ...)."""
    was_run = source.part.was_run
    index = source.get_lane_index()
    values = source.part.result[name].transpose(*dimensions).values
    # Unlike a mask, a reshape need not copy.
    values = values.reshape(-1, *values.shape[3:]) if was_run.all() else values[was_run]
    if values.dtype.kind == "f" and name != "regret":  # an earlier join may have filled in NaN
        has_values = ~np.isnan(values.reshape(len(values), -1)).all(axis=1)
        if not has_values.all():
            return _mask_index(index, has_values), values[has_values]
    return index, values


def _mask_index(index: _LaneIndex, mask: np.ndarray) -> _LaneIndex:
    return tuple(indices[mask] for indices in index)


def _format_lane(coords: Mapping[str, Any], lane: tuple[int, ...]) -> str:
    agent, instance, seed = (
        coords[dimension][index] for dimension, index in zip(LANE_DIMENSIONS, lane, strict=True)
    )
    return f"{agent} (instance {instance}, seed {seed})"


def _find_mismatch(first: np.ndarray, second: np.ndarray) -> int | None:
    """Return the index of the first lane in which two arrays differ by more than rounding."""
    first = first.reshape(len(first), -1)
    second = second.reshape(len(second), -1)
    unequal_lanes = np.flatnonzero((first != second).any(axis=1))
    is_close = np.isclose(
        first[unequal_lanes],
        second[unequal_lanes],
        rtol=_TOLERANCE,
        atol=_TOLERANCE,
        equal_nan=True,
    ).all(axis=1)
    return None if is_close.all() else int(unequal_lanes[is_close.argmin()])


def merge_version_digests(
    placements: Sequence[Placement], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the component "versions" of the provenance.

    Args:
        placements: the results to combine, whose duplicate lanes are equal.
        shape: (agents, instances, seeds) of the combined result.

    Returns:
        The digests, with that shape, and NaN for missing lanes; and whether each agent has a lane
        that occurs under two digests, which shows that its code is equivalent under both.
    """
    merged = np.full(shape, np.nan)
    is_verified = np.zeros(shape[0], bool)
    for placement in placements:
        index = placement.get_lane_index()
        digests = placement.part.digests["versions"][placement.part.was_run]
        has_other_digest = ~np.isnan(merged[index]) & (merged[index] != digests)
        is_verified[index[0][has_other_digest]] = True
        merged[index] = digests
    return merged, is_verified


def merge_mdp_variables(
    placements: Sequence[Placement], instance_count: int
) -> dict[str, xr.Variable]:
    """Merge the variables of the MDP.

    Args:
        placements: the results to combine. Some may be dense, or have fewer successors per row.
        instance_count: the number of instances of the combined result.

    Returns:
        The variables, with rows padded to the longest.
    """
    for placement in placements:
        if np.array_equal(placement.instance_indices, np.arange(instance_count)):
            part = placement.part
            return {name: part.result[name].variable for name in part.list_mdp_variables()}

    names = dict.fromkeys(
        name for placement in placements for name in placement.part.list_mdp_variables()
    )
    variables = {}
    for name in names:
        arrays = [placement.part.get_mdp_array(name) for placement in placements]
        max_shape = np.max([array.shape for array in arrays], axis=0)
        merged = np.zeros((instance_count, *max_shape[1:]), arrays[0].dtype)
        for array, placement in zip(arrays, placements, strict=True):
            if "branch" in array.dims or "outcome" in array.dims:
                merged[placement.instance_indices, ..., : array.shape[-1]] = array.values
            else:
                merged[placement.instance_indices] = array.values
        variables[name] = xr.Variable(arrays[0].dims, merged)
    if "mdp_outcome_rewards" in variables:  # padding repeats the first reward of its row
        rewards = variables["mdp_outcome_rewards"].values
        probabilities = variables["mdp_outcome_probabilities"].values
        np.copyto(rewards, rewards[..., :1].copy(), where=probabilities == 0)
    return variables
