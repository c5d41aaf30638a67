"""Partial results: those of runs whose lanes may not have completed all their episodes.

A partial result has the variable `completed_episodes` (agent, instance, seed). Each lane's curves
are NaN after its own count.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import numpy as np

from qgap_jax.results.dataset import COMPLETED_EPISODES, LANE_DIMENSIONS

if TYPE_CHECKING:
    import xarray as xr


def attach_progress(result: xr.Dataset, completed_episodes: np.ndarray) -> xr.Dataset:
    """Return a shallow copy of `result` with `completed_episodes`, which has a count per lane."""
    shape = [result.sizes[dimension] for dimension in LANE_DIMENSIONS]
    return result.assign({COMPLETED_EPISODES: (LANE_DIMENSIONS, completed_episodes.reshape(shape))})


def mark_finished(result: xr.Dataset) -> xr.Dataset:
    """Return a finished result with `completed_episodes`, so that it reads like a partial one."""
    last_episode = result["regret"].isel(episode=-1)
    completed_episodes = np.where(last_episode.isnull(), 0, last_episode["episode"].item())
    return attach_progress(result, completed_episodes)


def describe_progress(result: xr.Dataset) -> str | None:
    """Describe how far the lanes of a partial result are, or return None if all are finished."""
    counts = result[COMPLETED_EPISODES].values.ravel()
    episodes = json.loads(result.attrs["experiment"])["episodes"]
    if (counts >= episodes).all():
        return None
    started_counts = counts[counts > 0]
    limits = sorted({int(started_counts.min()), int(started_counts.max())})
    description = f"its lanes have {' to '.join(f'{x:,}' for x in limits)} of {episodes:,} episodes"
    if len(started_counts) < len(counts):
        description += f", and {len(counts) - len(started_counts):,} of {len(counts):,} have none"
    return description


def select_shared_episodes(result: xr.Dataset) -> xr.Dataset:
    """Reduce a partial result to the episodes that all its started lanes have completed.

    Args:
        result: a partial result with all lane dimensions, which may have been sliced.

    Returns:
        A result without `completed_episodes`, and without the agents, instances and seeds of which
        no lane has started. Any other lane that has not started is NaN throughout.

    Raises:
        ValueError: if no lane has started, or one has reached none of the selected episodes.
    """
    completed_episodes = result[COMPLETED_EPISODES]
    has_started = completed_episodes > 0
    if not has_started.any():
        raise ValueError(
            f"{COMPLETED_EPISODES} is 0 for every lane of the result. Select other lanes, or load "
            "it again later"
        )
    result = result.drop_vars(COMPLETED_EPISODES)
    for dimension in LANE_DIMENSIONS:
        mask = has_started.any([name for name in has_started.dims if name != dimension]).values
        if not mask.all():
            result = result.isel({dimension: mask})
    if "episode" not in result.coords:
        return result

    shared_count = int(completed_episodes.where(has_started).min())
    is_shared = result["episode"].values <= shared_count
    if not is_shared.any():
        raise ValueError(
            f"the result starts at episode {result['episode'].min().item():,}, but some of its "
            f"lanes have {COMPLETED_EPISODES}={shared_count:,}. Select earlier episodes, or other "
            "lanes"
        )
    if is_shared.all():
        return result
    if result.indexes["episode"].is_monotonic_increasing:  # a slice needs no copy
        return result.isel(episode=slice(is_shared.sum()))
    return result.isel(episode=is_shared)
