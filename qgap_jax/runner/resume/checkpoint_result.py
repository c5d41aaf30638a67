"""Builds the partial result in a checkpoint, without JAX and without the agents' classes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qgap_jax.results import dataset, partial
from qgap_jax.results.agent_identity import get_match_key
from qgap_jax.runner.description import Description, get_lane_shape, get_record_episodes
from qgap_jax.runner.resume import checkpoint_layout
from qgap_jax.runner.resume.checkpoint_archive import Checkpoint, Header
from qgap_jax.runner.resume.migrations.headers import migrate_checkpoint_header
from qgap_jax.runner.resume.stored_run import ABSENT, LaneBlock, StoredRun
from qgap_jax.utils.labels import extend_labels, get_base_label, number_duplicates

if TYPE_CHECKING:
    import xarray as xr

_PROGRESS_ARRAY_PATTERN = re.compile(r"\d+/(lanes|done)")
_RECORD_ARRAY_PATTERN = re.compile(r"mdp/.*|(left_out/\d+/)?\d+/(lanes|done|curve/.*)", re.DOTALL)


def is_progress_array(header: Header, name: str) -> bool:
    """Return whether `get_latest_run` needs the array `name`, which depends on no `header`."""
    return _PROGRESS_ARRAY_PATTERN.fullmatch(name) is not None


def get_latest_run(checkpoint: Checkpoint) -> StoredRun:
    """Return the run that wrote a checkpoint of any format."""
    header = migrate_checkpoint_header(checkpoint.header)
    return next(checkpoint_layout.unflatten_runs(header, checkpoint.arrays))


def is_result_array(header: Header, name: str) -> bool:
    """Return whether `build_result` needs the array `name` of the checkpoint with `header`."""
    if name.endswith("/state/visits"):
        return bool(np.all(np.equal(header["reached"], header["experiment"]["episodes"])))
    return _RECORD_ARRAY_PATTERN.fullmatch(name) is not None


def build_result(checkpoint: Checkpoint, saved_run: StoredRun | None = None) -> xr.Dataset:
    """Build the partial result of the agents of a checkpoint's latest run.

    Args:
        checkpoint: a checkpoint of any format, with the arrays that `is_result_array` selects.
        saved_run: the lanes of a result file, whose agents also belong to that run.

    Returns:
        All stored curves of those agents, and `visits` if every lane is finished.
    """
    header = migrate_checkpoint_header(checkpoint.header)
    runs = list(checkpoint_layout.unflatten_runs(header, checkpoint.arrays))
    metadata = checkpoint_layout.unflatten_metadata(header, checkpoint.arrays)
    description: Description = header["experiment"]
    if saved_run is not None:
        runs.insert(1, saved_run)
        description, metadata = _add_agents(description, metadata, saved_run)
    description, blocks = _merge_runs(description, runs)

    shape = get_lane_shape(description)
    completed_episodes = np.zeros(np.prod(shape), np.int64)
    for block in blocks:
        completed_episodes[block.lanes] = block.completed_episodes
    record_episodes = np.array(get_record_episodes(description["episodes"]))
    record_episodes = record_episodes[record_episodes <= completed_episodes.max()]
    curves = _merge_curves(blocks, record_episodes, len(completed_episodes))
    tables = {}
    is_finished = (completed_episodes == description["episodes"]).all()
    if is_finished and all("visits" in block.state for block in blocks):
        tables["visits"] = _merge_visits(blocks, description, len(completed_episodes))
    result = dataset.assemble_result(
        metadata._replace(experiment=description), record_episodes.tolist(), curves, tables
    )
    return partial.attach_progress(result, completed_episodes)


def match_agents(stored: Description, target: Description) -> list[int | None]:
    """Return the index in `target` of each agent of `stored`, or None if `target` lacks it."""
    compare_code = all(stored.get(key) == target.get(key) for key in ("jax", "qgap_jax"))
    indices = {get_match_key(agent, compare_code): i for i, agent in enumerate(target["agents"])}
    return [indices.get(get_match_key(agent, compare_code)) for agent in stored["agents"]]


def _add_agents(
    description: Description, metadata: dataset.ResultMetadata, run: StoredRun
) -> tuple[Description, dataset.ResultMetadata]:
    """Prepend the agents of `run` that `description` lacks, and label all as one run would."""
    indices = match_agents(run.description, description)
    added_agents = [
        agent
        for agent, index in zip(run.description["agents"], indices, strict=True)
        if index is None
    ]
    if not added_agents:
        return description, metadata
    agents = added_agents + description["agents"]
    hyperparameters: list[Any] = [agent["settings"] for agent in added_agents]
    hyperparameters += metadata.hyperparameters
    base_labels = [get_base_label(agent["label"], agent["settings"]) for agent in agents]
    labels = extend_labels(base_labels, [agent["settings"] for agent in agents])
    description = description.copy()
    description["agents"] = [
        agent | {"label": label}
        for agent, label in zip(agents, number_duplicates(labels), strict=True)
    ]
    return description, metadata._replace(hyperparameters=hyperparameters)


def _merge_runs(
    description: Description, runs: Sequence[StoredRun]
) -> tuple[Description, list[LaneBlock]]:
    """Collect the lanes of the agents in `description`, which is extended to cover them all.

    Earlier requests for more seeds or episodes have left lanes outside the first run.
    """
    description = description.copy()
    matched_runs = []
    for run in runs:
        indices: list[int | None] = list(range(run.shape[0]))
        if run.description["agents"] is not description["agents"]:
            indices = match_agents(run.description, description)
        if any(index is not None for index in indices):
            matched_runs.append((run, indices))
            description["episodes"] = max(description["episodes"], run.description["episodes"])
            seeds = {*description["seeds"], *run.description["seeds"]}
            if len(seeds) > len(description["seeds"]):
                description["seeds"] = sorted(seeds)

    blocks = []
    is_merged = np.zeros(np.prod(get_lane_shape(description)), bool)
    for run, indices in matched_runs:
        for block, lanes in zip(run.blocks, run.map_lanes(indices, description), strict=True):
            is_new = (lanes != ABSENT) & ~is_merged[lanes]
            if is_new.any():
                is_merged[lanes[is_new]] = True
                blocks.append(block._replace(lanes=lanes).select_lanes(is_new))
    return description, blocks


def _merge_curves(
    blocks: Sequence[LaneBlock], record_episodes: np.ndarray, lane_count: int
) -> dict[str, np.ndarray]:
    """Return arrays (lanes, record episodes), which are NaN after each lane's last episode."""
    shape = (lane_count, len(record_episodes))
    has_all_lanes = np.array_equal(blocks[0].lanes, np.arange(lane_count))
    curves = {}
    if has_all_lanes:  # use its arrays, since a copy would double the time and the memory
        curves = {name: curve for name, curve in blocks[0].curves.items() if curve.shape == shape}
    for block in blocks:
        record_counts = np.searchsorted(record_episodes, block.completed_episodes, side="right")
        for name, curve in block.curves.items():
            if name not in curves:
                curves[name] = np.full(shape, np.nan)
            if curves[name] is not curve:
                curves[name][block.lanes, : curve.shape[1]] = curve[:, : len(record_episodes)]
            for record_count in np.unique(record_counts):  # workers may have recorded further
                curves[name][block.lanes[record_counts == record_count], record_count:] = np.nan
    return curves


def _merge_visits(
    blocks: Sequence[LaneBlock], description: Description, lane_count: int
) -> np.ndarray:
    """Return the visit counts, with shape (lanes, H, S, A). Format 1 stores them flattened."""
    shape = description["mdp"]["shape"]
    visits = np.empty((lane_count, *shape), np.int64)
    for block in blocks:
        visits[block.lanes] = block.state["visits"].reshape(-1, *shape)
    return visits
