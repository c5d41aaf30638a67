"""Reuse of the finished agents in an output directory, so that none is recomputed or lost.

A result file contains the agents that its experiment currently lists. An agent that is removed or
reconfigured is archived in the subdirectory `earlier`, and reused if it is listed again. So are all
agents if the experiment requests fewer seeds or episodes.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.results import dataset, provenance
from qgap_jax.results.agent_identity import AgentDescription, AgentIdentity, get_agent_identity
from qgap_jax.runner.description import Description
from qgap_jax.runner.job import Job
from qgap_jax.runner.resume import compatibility
from qgap_jax.runner.resume.overwrite_check import read_run_headers
from qgap_jax.utils import atomic_io

if TYPE_CHECKING:
    import xarray as xr

_ARCHIVE_DIRECTORY = "earlier"
ARCHIVE_PATTERN = f"{_ARCHIVE_DIRECTORY}/*.nc"

# An agent's identity, and its fingerprints without and with probes.
_CacheKey = tuple[AgentIdentity, str | None, str | None]


def list_archived_files(directory: OutputDirectory) -> list[str]:
    """List the result files in `directory` that contain removed agents."""
    return [name for name in directory.list_files() if Path(name).match(ARCHIVE_PATTERN)]


class ResultCache:
    """The agents of a job whose results are already in an output directory.

    Args:
        directory: the output directory.
        filename: the name of the job's result file, which need not exist.
        job: the job.

    Attributes:
        remaining_job: `job` without the cached agents, or None if all are cached.
    """

    def __init__(self, directory: OutputDirectory, filename: str, job: Job) -> None:
        self._directory = directory
        self._result_path = directory.path / filename
        self._job = job
        # For each file with cached agents: a map from their indices there to those in `job`.
        self._cached_indices = self._find_cached_agents()
        cached = {index for indices in self._cached_indices.values() for index in indices.values()}
        self._missing_indices = [i for i in range(len(job.input_agents)) if i not in cached]

        self.remaining_job: Job | None
        if not cached:
            self.remaining_job = job
        elif self._missing_indices:
            missing_agents = [job.input_agents[i] for i in self._missing_indices]
            self.remaining_job = job.with_agents(missing_agents)
        else:
            self.remaining_job = None

    def merge_result(self, new_result: xr.Dataset | None) -> xr.Dataset:
        """Merge newly computed agents with the cached ones.

        Args:
            new_result: the result of `remaining_job`, or None if that is None.

        Returns:
            The result of the whole job, with its order of agents and seeds.
        """
        from qgap_jax.results.combine import combine

        if new_result is not None and not self._cached_indices:
            return new_result
        parts = []  # pairs of a result and the indices of its agents in the job
        if new_result is not None:
            parts.append((new_result, self._missing_indices))
        for path, index_map in self._cached_indices.items():
            cached_result = dataset.load(path).isel(agent=list(index_map))
            parts.append((cached_result, list(index_map.values())))

        # `combine` matches agents by label, but labels may have been reassigned since a part was
        # stored. The indices serve as unique temporary labels.
        result = combine(
            part.assign_coords(agent=[str(index) for index in indices]) for part, indices in parts
        )
        order = np.argsort([index for _, indices in parts for index in indices])
        result = result.isel(agent=order).sel(seed=self._job.seeds)
        result = result.assign_coords(agent=self._job.labels)
        return result.assign_attrs(
            experiment=json.dumps(self._job.description), mdp_name=self._job.mdp.name
        )

    def archive_removed_agents(self, result: xr.Dataset) -> None:
        """Archive the agents of the stored result file that have data which `result` lacks."""
        path = self._result_path
        if not path.exists():
            return
        with dataset.open_result(path) as stored_result:
            description = _parse_description(stored_result)
            (job_indices,) = compatibility.match_agents(self._job, read_run_headers(path), path)
            removed_indices = [i for i, job_index in enumerate(job_indices) if job_index is None]
            if _has_further_records(stored_result, result):
                removed_indices = list(range(len(job_indices)))
            if not removed_indices:
                return
            archive = stored_result.isel(agent=removed_indices).load()
        removed_agents = [description["agents"][i] for i in removed_indices]
        archive_description = json.dumps(description | {"agents": removed_agents})
        archive = archive.assign_attrs(experiment=archive_description)

        variable_names = sorted(map(str, archive))
        digest = int(provenance.hash_json([archive_description, variable_names]))
        archive_name = f"{_ARCHIVE_DIRECTORY}/{path.stem}-{digest:010x}.nc"
        with self._directory.write_atomically(archive_name) as temporary_path:
            dataset.write_result(archive, temporary_path)

    def _find_cached_agents(self) -> dict[Path, dict[int, int]]:
        """Match stored agents one-to-one with the job's, preferring the result file to archives."""
        unmatched_indices = defaultdict[_CacheKey, list[int]](list)
        for job_index, agent in enumerate(self._job.description["agents"]):
            unmatched_indices[_get_cache_key(agent)].append(job_index)

        paths = [self._directory.path / name for name in list_archived_files(self._directory)]
        if self._result_path.exists():
            paths.insert(0, self._result_path)
        cached_indices: dict[Path, dict[int, int]] = {}
        for path in paths:
            with dataset.open_result(path) as stored_result:
                if not self._is_reusable(stored_result):
                    continue
                stored_agents = _parse_description(stored_result)["agents"]
            for stored_index, agent in enumerate(stored_agents):
                if candidates := unmatched_indices[_get_cache_key(agent)]:
                    cached_indices.setdefault(path, {})[stored_index] = candidates.pop(0)
        return cached_indices

    def _is_reusable(self, stored_result: xr.Dataset) -> bool:
        """Return whether a result differs from the job's at most in its agents.

        Code digests must also be comparable, which requires equal versions and no host callbacks.
        """
        job = self._job
        stored_description = _parse_description(stored_result)
        return (
            all(
                stored_description.get(key) == value
                for key, value in job.description.items()
                if key != "agents"
            )
            and stored_result.attrs["versions"] == dataset.format_package_versions()
            and stored_result.attrs["format_version"] == atomic_io.FORMAT_VERSION
            and job.record_options.visits == ("visits" in stored_result)
            and job.record_options.policy == ("policy" in stored_result)
            and all(
                np.array_equal(stored_result[name], values)
                for name, values in dataset.make_state_action_coords(job.mdp).items()
            )
            and not any(family.fingerprint.has_callbacks for family in job.families)
        )


def _has_further_records(stored_result: xr.Dataset, result: xr.Dataset) -> bool:
    """Return whether `stored_result` has later episodes, other seeds, or other final tables."""
    return (
        stored_result["episode"].max().item() > result["episode"].max().item()
        or not np.isin(stored_result["seed"], result["seed"]).all()
        or any(
            "episode" not in stored_result[name].dims for name in set(stored_result) - set(result)
        )
    )


def _parse_description(result: xr.Dataset) -> Description:
    return json.loads(result.attrs["experiment"])


def _get_cache_key(agent: AgentDescription) -> _CacheKey:
    return get_agent_identity(agent), agent["code"], agent["probe_code"]
