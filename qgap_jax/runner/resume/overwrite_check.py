"""Checks that a job's result can replace a saved result without losing any of its data."""

import functools
import json
from concurrent.futures import Executor
from pathlib import Path
from typing import Protocol

from qgap_jax.results import dataset
from qgap_jax.runner.description import StoredRunHeader, get_lane_shape, has_comparable_code
from qgap_jax.runner.executable_cache import retry_after_mismatch
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import Plan
from qgap_jax.runner.resume import compatibility, replay
from qgap_jax.runner.resume.checkpoint_directory import read_newest_header
from qgap_jax.runner.resume.checkpoint_layout import list_run_headers
from qgap_jax.runner.resume.lane_matching import LaneMatcher
from qgap_jax.runner.resume.migrations.headers import migrate_checkpoint_header, migrate_run_header
from qgap_jax.runner.resume.stored_run import StoredRun, convert_result


class JobPlanner(Protocol):
    """The part of `ExecutionOptions` that a replay needs."""

    @property
    def executor(self) -> Executor | None:
        """The executor that runs the lanes, or None for local threads."""

    def plan_job(self, job: Job, keep_states: bool) -> Plan:
        """Return the plan of `job`."""


def read_run_headers(path: Path | None) -> list[StoredRunHeader]:
    """Read the headers of stored runs, without their arrays.

    Args:
        path: a result file or a checkpoint directory.

    Returns:
        The headers, in the current format. The list is empty if `path` is None or contains no run.
    """
    if path is None:
        return []
    if path.is_file():
        with dataset.open_result(path) as result:
            return [migrate_run_header(json.loads(result.attrs["experiment"]))]
    header = read_newest_header(path)
    return list_run_headers(migrate_checkpoint_header(header)) if header else []


def check_descriptions(job: Job, result_path: Path, checkpoint_directory: Path | None) -> None:
    """Check, without running anything, that a job extends its saved result and checkpoints.

    The caller must archive the saved agents, seeds and episodes that the job does not have.

    Args:
        job: the current job.
        result_path: the file that its result will replace. It need not exist.
        checkpoint_directory: the directory of its checkpoints, or None.

    Raises:
        ValueError: if the job does not extend a stored run, or would not record one of its tables.
    """
    if checkpoint_runs := read_run_headers(checkpoint_directory):
        compatibility.match_agents(job, checkpoint_runs, checkpoint_directory)
    algorithms = {agent.name for agent in job.agents}
    records_table = {"visits": job.record_options.visits, "policy": job.record_options.policy}
    for run in read_run_headers(result_path):
        shares_algorithm = any(agent["name"] in algorithms for agent in run.description["agents"])
        compatibility.match_agents(job, [run], result_path, allow_removed_agents=shares_algorithm)
        with dataset.open_result(result_path) as result:
            for name, is_recorded in records_table.items():
                if name in result.data_vars and not is_recorded:
                    raise ValueError(
                        f"{result_path} contains {name}, which this run would not record. Add "
                        f"{name!r} to record, or choose another directory"
                    )


def check_replay(
    job: Job, result_path: Path, checkpoint_directory: Path | None, planner: JobPlanner
) -> None:
    """Replay lanes of a saved result, if its fingerprints cannot be compared with the job's.

    Nothing is replayed if the checkpoints contain the result's lanes: resuming verifies those.

    Args:
        job: the current job.
        result_path: the file that its result will replace. It need not exist.
        checkpoint_directory: the directory of its checkpoints, or None.
        planner: determines the device and the workers.

    Raises:
        ValueError: if the current code gives different values, or the file has been modified.
    """
    has_callbacks = any(family.fingerprint.has_callbacks for family in job.families)
    for header in read_run_headers(result_path):
        description = header.description
        if has_comparable_code(description) and not has_callbacks:
            return
        if compatibility.contains_finished_run(read_run_headers(checkpoint_directory), description):
            return
        result = dataset.load(result_path)
        shape = tuple(result.sizes.get(dimension) for dimension in dataset.LANE_DIMENSIONS)
        if shape != get_lane_shape(description):
            raise ValueError(
                f"{result_path} has changed since qgap wrote it. Move it to another directory"
            )
        run = convert_result(result, description)
        retry_after_mismatch(functools.partial(_replay_run, job, header, run, result_path, planner))


def _replay_run(
    job: Job, header: StoredRunHeader, run: StoredRun, path: Path, planner: JobPlanner
) -> None:
    plan = planner.plan_job(job, keep_states=False)
    (job_indices,) = compatibility.match_agents(job, [header], path)
    partition = LaneMatcher(plan).partition_run(run, job_indices)
    unverified_blocks = [
        block
        for block in partition.resumed + partition.finished
        if replay.needs_replay(run, block.family_plan)
    ]
    replay.verify_lanes(plan, unverified_blocks, planner.executor, path)
