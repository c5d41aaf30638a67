"""The lanes of a stored run. This imports no JAX, so that `load` starts quickly."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qgap_jax.results.dataset import LANE_DIMENSIONS, STATE_ACTION_DIMENSIONS
from qgap_jax.runner.description import Description, get_lane_shape

if TYPE_CHECKING:
    import xarray as xr

    from qgap_jax.lane.state_arrays import Arrays
    from qgap_jax.runner.plan import FamilyPlan

ABSENT = -1  # the index of an agent, a seed or a lane in a run that does not have it


class LaneBlock(NamedTuple):
    """Stored lanes of one agent family.

    Attributes:
        lanes: their flat indices in (agents, instances, seeds), with shape (lanes,).
        completed_episodes: shape (lanes,).
        curves: arrays of shape (lanes, record episodes), by name.
        state: arrays of shape (lanes, ...), by name.
    """

    lanes: np.ndarray
    completed_episodes: np.ndarray
    curves: Arrays
    state: Arrays

    def select_lanes(self, mask: np.ndarray) -> LaneBlock:
        """Return the lanes for which the boolean array `mask` is true."""
        if mask.all():
            return self
        return LaneBlock(
            lanes=self.lanes[mask],
            completed_episodes=self.completed_episodes[mask],
            curves={name: array[mask] for name, array in self.curves.items()},
            state={name: array[mask] for name, array in self.state.items()},
        )

    def group_by_progress(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each distinct number of completed episodes, and the rows of the lanes with it."""
        for episode_count in np.unique(self.completed_episodes).tolist():
            yield episode_count, np.flatnonzero(self.completed_episodes == episode_count)


class FamilyBlock(NamedTuple):
    """Stored lanes with their indices in the current job, and the plan of their family."""

    family_plan: FamilyPlan
    block: LaneBlock


class StoredRun(NamedTuple):
    """A run that was read from a checkpoint or a result.

    Attributes:
        description: all that determines its result.
        format_version: the format of the states in `blocks`.
        blocks: its lanes.
    """

    description: Description
    format_version: int
    blocks: list[LaneBlock]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of agents, instances and seeds."""
        return get_lane_shape(self.description)

    @property
    def is_finished(self) -> bool:
        """Whether every lane has completed the requested episodes."""
        episodes = self.description["episodes"]
        finished_count = sum((block.completed_episodes == episodes).sum() for block in self.blocks)
        return finished_count == math.prod(self.shape)

    def count_completed_episodes(self) -> list[int]:
        """Return, for each agent, the maximum of the completed episodes over its lanes."""
        maxima = np.zeros(self.shape[0], np.int64)
        for block in self.blocks:
            agents, _, _ = np.unravel_index(block.lanes, self.shape)
            np.maximum.at(maxima, agents, block.completed_episodes)
        return maxima.tolist()

    def map_lanes(
        self, agent_indices: Sequence[int | None], target: Description
    ) -> Iterator[np.ndarray]:
        """Find the run's lanes in another run, which has at least its instances.

        Args:
            agent_indices: for each stored agent, its index in `target`, or None.
            target: the description of the other run.

        Yields:
            For each block, its lanes' indices in `target`, or `ABSENT`, with shape (lanes,).
        """
        _, instance_count, seed_count = get_lane_shape(target)
        indices_by_seed = {seed: index for index, seed in enumerate(target["seeds"])}
        seed_map = np.array([indices_by_seed.get(s, ABSENT) for s in self.description["seeds"]])
        agent_map = np.array([ABSENT if index is None else index for index in agent_indices])
        for block in self.blocks:
            agents, instances, seeds = np.unravel_index(block.lanes, self.shape)
            agents = agent_map[agents]
            seeds = seed_map[seeds]
            lanes = (agents * instance_count + instances) * seed_count + seeds
            yield np.where((agents == ABSENT) | (seeds == ABSENT), ABSENT, lanes)

    def with_blocks(self, blocks: Sequence[LaneBlock]) -> StoredRun | None:
        """Return a run of only the lanes in `blocks` and their agents; or None if it is empty."""
        blocks = [block for block in blocks if len(block.lanes)]
        if not blocks:
            return None
        _, instance_count, seed_count = self.shape
        lanes_per_agent = instance_count * seed_count
        agent_indices = np.unique(np.concatenate([x.lanes for x in blocks]) // lanes_per_agent)
        renumbered_blocks = []
        for block in blocks:
            agents, offsets = np.divmod(block.lanes, lanes_per_agent)
            lanes = np.searchsorted(agent_indices, agents) * lanes_per_agent + offsets
            renumbered_blocks.append(block._replace(lanes=lanes))
        description = self.description.copy()
        description["agents"] = [description["agents"][index] for index in agent_indices]
        return StoredRun(description, self.format_version, renumbered_blocks)


def convert_result(result: xr.Dataset, description: Description) -> StoredRun:
    """Convert a result to a stored run.

    Args:
        result: a complete result, not a slice.
        description: its attribute `experiment`, in the current format.

    Returns:
        A run with one block, whose state contains at most the visits.
    """
    curves = {}
    state = {}
    for name, array in result.data_vars.items():
        if array.dims == (*LANE_DIMENSIONS, "episode"):
            curves[str(name)] = array.values.reshape(-1, *array.shape[3:])
        elif name == "visits" and array.dims == (*LANE_DIMENSIONS, *STATE_ACTION_DIMENSIONS):
            state["visits"] = array.values.reshape(-1, *array.shape[3:])
    lane_count = len(curves["regret"])
    block = LaneBlock(
        lanes=np.arange(lane_count),
        completed_episodes=np.full(lane_count, description["episodes"]),
        curves=curves,
        state=state,
    )
    return StoredRun(description, result.attrs["format_version"], [block])
