"""Saves a run's progress as checkpoints, and restores it from them."""

import bisect
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.runner import remote
from qgap_jax.runner.plan import FamilyPlan, Plan
from qgap_jax.runner.result_assembly import make_metadata
from qgap_jax.runner.resume import checkpoint_layout, compatibility, replay
from qgap_jax.runner.resume.checkpoint_archive import Header
from qgap_jax.runner.resume.checkpoint_directory import CheckpointDirectory
from qgap_jax.runner.resume.lane_matching import LaneMatcher, LanePartition
from qgap_jax.runner.resume.migrations.headers import migrate_checkpoint_header
from qgap_jax.runner.resume.migrations.states import StateMigrationError, migrate_states
from qgap_jax.runner.resume.stored_run import FamilyBlock, LaneBlock, StoredRun
from qgap_jax.runner.run_state import RunState, WorkItem
from qgap_jax.runner.worker import find_invalid_lane
from qgap_jax.utils import atomic_io

_MAX_TIME_FRACTION = 0.01  # the fraction of the wall-clock time spent on periodic checkpoints


class CheckpointManager:
    """The checkpoints of one run.

    Args:
        directory: where they are stored. The caller must hold its lock.
        interval_seconds: the minimum time between periodic checkpoints.
        run_state: the progress to save and to restore.
        executor: runs the lanes, also in a replay. None means local threads.
    """

    def __init__(
        self,
        directory: Path,
        interval_seconds: float,
        run_state: RunState,
        executor: Executor | None,
    ) -> None:
        self._directory = directory
        self._files = CheckpointDirectory(directory)
        self._interval_seconds = interval_seconds
        self._run_state = run_state
        self._plan = run_state.plan
        self._executor = executor
        self._next_save_time = time.monotonic() + interval_seconds
        # The episodes in the newest checkpoint, summed over lanes. None forces the next save.
        self._saved_episodes: int | None = 0
        self._omitted_runs: list[StoredRun] = []  # the stored lanes that the job does not continue
        # Whether `_omitted_runs` has a lane with more episodes, which the job must not replace.
        self._is_recomputed = np.zeros(self._plan.job.lane_count, bool)

    def restore(self) -> None:
        """Add the lanes of the newest valid checkpoint, if there is one, to the run state.

        Raises:
            ValueError: if the job does not extend the stored run, or a stored state is invalid.
            KernelMismatchError: if the checkpoint records a mismatch of a planned kernel.
        """
        checkpoint = self._files.read(self._is_compatible)
        if checkpoint is None:
            return
        header = migrate_checkpoint_header(checkpoint.header)
        job_indices_by_run = self._match_agents(header)
        # A kernel that failed verification in another process is not tried again.
        for family_plan in self._plan.family_plans:
            mismatch = _get_mismatches(family_plan, header).get(family_plan.backend_name)
            family_plan.executables.raise_if_mismatched(mismatch)

        discarded_agents = [
            index
            for family_plan in self._plan.family_plans
            if _is_from_rejected_kernel(family_plan, header)
            for index in family_plan.family.agent_indices
        ]
        matcher = LaneMatcher(self._plan, discarded_agents)
        partitions = []
        unverified_blocks = []
        has_unverified_states = False
        runs = checkpoint_layout.unflatten_runs(header, checkpoint.arrays)
        for run, job_indices in zip(runs, job_indices_by_run, strict=True):
            partition = matcher.partition_run(run, job_indices)
            resumed = [
                _validate_block(block, run.format_version, self._plan, self._directory)
                for block in partition.resumed
            ]
            partitions.append(partition._replace(resumed=resumed))
            for block in resumed + partition.finished:
                if replay.needs_replay(run, block.family_plan):
                    unverified_blocks.append(block)
                    has_unverified_states |= bool(block.block.state)
        replay.verify_lanes(self._plan, unverified_blocks, self._executor, self._directory)

        for partition in partitions:
            self._schedule_partition(partition)
        if has_unverified_states:  # save them with the current fingerprints, to avoid a replay
            self._saved_episodes = None
        else:
            self._saved_episodes = _count_episodes(self._list_saved_items())

    def save_if_due(self) -> None:
        """Write a checkpoint if the interval has elapsed. Slow writes lengthen the interval."""
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        self.save()
        end_time = time.monotonic()
        interval = max(self._interval_seconds, (end_time - start_time) / _MAX_TIME_FRACTION)
        self._next_save_time = end_time + interval

    def save(self) -> None:
        """Write a checkpoint if the run has progressed. Workers may continue meanwhile."""
        items = self._list_saved_items()
        total_episodes = _count_episodes(items)
        if total_episodes == self._saved_episodes:
            return
        metadata = make_metadata(self._plan, remote.is_remote(self._executor))
        result_header, mdp_arrays = checkpoint_layout.flatten_metadata(metadata)
        header = self._make_header(items) | {"result": result_header}
        arrays = checkpoint_layout.flatten_runs(self._iterate_blocks(items), self._omitted_runs)
        try:
            self._files.write(header, itertools.chain(arrays, mdp_arrays))
            self._saved_episodes = total_episodes
        except OSError as error:  # such as a full disk; raising would lose the progress in memory
            warnings.warn(
                f"no checkpoint could be written to {self._directory}, and the run continues "
                f"without it: {error}",
                stacklevel=2,
            )

    def _match_agents(self, header: Header) -> list[list[int | None]]:
        runs = checkpoint_layout.list_run_headers(header)
        return compatibility.match_agents(self._plan.job, runs, self._directory)

    def _is_compatible(self, stored_header: Header) -> bool:
        """Return whether the job extends the checkpoint with this header."""
        try:
            self._match_agents(migrate_checkpoint_header(stored_header))
        except ValueError:
            return False
        return True

    def _schedule_partition(self, partition: LanePartition) -> None:
        """Copy the curves of one stored run into the run state, and create its work items."""
        run_state = self._run_state
        for _, block in partition.resumed + partition.finished:
            for name in block.curves.keys() & run_state.curves.keys():
                curve = block.curves[name]
                run_state.curves[name][block.lanes, : curve.shape[1]] = curve
        if partition.finished:
            self._drop_tables()
        for family_plan, block in partition.finished:
            run_state.add_finished_lanes(family_plan, block.lanes)
        for family_plan, block in partition.resumed:
            for episode_count, rows in block.group_by_progress():
                stored = (block.state, rows)
                run_state.schedule_lanes(family_plan, block.lanes[rows], episode_count, stored)
        for family_plan, block in partition.recomputed:
            run_state.schedule_lanes(family_plan, block.lanes)
            self._is_recomputed[block.lanes] = True
        if partition.retained is not None:
            self._omitted_runs.append(partition.retained)

    def _drop_tables(self) -> None:
        """Remove the final tables from the result, since they describe a lane's last episode."""
        if tables := self._run_state.tables:
            warnings.warn(
                f"{self._directory} has more than episodes={self._plan.job.episodes}, so the "
                f"result has the stored curves, but not {', '.join(tables)}. To compute those, run "
                "without checkpoints",
                stacklevel=2,
            )
            tables.clear()

    def _list_saved_items(self) -> list[WorkItem]:
        return [
            item
            for item in self._run_state.items.copy()
            if item.state and not self._is_recomputed[item.lane_indices[0]]
        ]

    def _make_header(self, items: Sequence[WorkItem]) -> Header:
        description = self._plan.job.description
        blocks = [_make_block(item, curves={}) for item in items]
        main_run = StoredRun(description, atomic_io.FORMAT_VERSION, blocks)
        backends = {}
        mismatches = {}
        for family_plan in self._plan.family_plans:
            agent_digest = family_plan.family.fingerprint.agent_digest
            backends[agent_digest] = family_plan.backend_name
            mismatches[agent_digest] = family_plan.executables.get_mismatches()
        return {
            "experiment": description,
            "reached": main_run.count_completed_episodes(),
            "backends": backends,
            "mismatches": mismatches,
            "left_out": [
                {
                    "experiment": run.description,
                    "format_version": run.format_version,
                    "reached": run.count_completed_episodes(),
                }
                for run in self._omitted_runs
            ],
        }

    def _iterate_blocks(self, items: Sequence[WorkItem]) -> Iterator[list[LaneBlock]]:
        """Yield the blocks of one family at a time, since each has a copy of its curves."""
        for family_plan in self._plan.family_plans:
            family_items = [item for item in items if item.family_plan is family_plan]
            last_episode = max((item.completed_episodes for item in family_items), default=0)
            record_count = bisect.bisect_right(self._plan.job.record_episodes, last_episode)
            yield [
                _make_block(item, self._copy_curves(item, record_count)) for item in family_items
            ]

    def _copy_curves(self, item: WorkItem, record_count: int) -> Arrays:
        """Copy the curves that the item's agents record. The others are NaN throughout."""
        has_probes = bool(self._plan.job.record_options.probes)
        return {
            name: curve[item.lane_indices, :record_count]
            for name, curve in self._run_state.curves.items()
            if not has_probes or name in item.family_plan.executable.curve_names
        }


def _count_episodes(items: Sequence[WorkItem]) -> int:
    return sum(item.completed_episodes * len(item.lane_indices) for item in items)


def _make_block(item: WorkItem, curves: Arrays) -> LaneBlock:
    assert item.state is not None
    return LaneBlock(
        lanes=item.lane_indices,
        completed_episodes=np.full(len(item.lane_indices), item.completed_episodes),
        curves=curves,
        state=item.state,
    )


def _get_mismatches(family_plan: FamilyPlan, header: Header) -> dict[str, str]:
    """Return the backends that have failed verification, in this process or in an earlier one."""
    stored_mismatches = header["mismatches"].get(family_plan.family.fingerprint.agent_digest, {})
    return stored_mismatches | family_plan.executables.get_mismatches()


def _is_from_rejected_kernel(family_plan: FamilyPlan, header: Header) -> bool:
    """Return whether stored lanes may come from a kernel that has since failed verification."""
    stored_backend = header["backends"].get(family_plan.family.fingerprint.agent_digest)
    mismatches = _get_mismatches(family_plan, header)
    if stored_backend is None:  # not recorded for this fingerprint, so it may be any
        return bool(mismatches)
    return stored_backend in mismatches


def _validate_block(
    family_block: FamilyBlock, format_version: int, plan: Plan, directory: Path
) -> FamilyBlock:
    """Migrate a block, and check that it is safe input for a kernel that checks no bounds."""
    family_plan, block = family_block
    layout_error = compatibility.make_resume_error(
        directory,
        f"the code of {family_plan.family.template.name} has changed, as have its state arrays",
    )
    try:
        state = migrate_states(family_block, format_version, plan)
    except StateMigrationError as error:
        raise layout_error from error
    expected_layout = {
        name: ((len(block.lanes), *array.shape), array.dtype)
        for name, array in family_plan.backend.shapes.items()
    }
    if {name: (array.shape, array.dtype) for name, array in state.items()} != expected_layout:
        raise layout_error

    invalid_lane = find_invalid_lane(state, block.completed_episodes)
    if not family_plan.backend.lane.is_episode_agent:
        policy = state["agent/policy"]
        is_out_of_range = ((policy < 0) | (policy >= plan.job.task.actions)).any(axis=(1, 2))
        if is_out_of_range.any():
            invalid_lane = (int(is_out_of_range.argmax()), "takes an action that does not exist")
    if invalid_lane:
        row, reason = invalid_lane
        lane_name = plan.job.describe_lane(block.lanes[row])
        raise compatibility.make_resume_error(
            directory, f"its state is invalid, as {lane_name} {reason}"
        )
    return FamilyBlock(family_plan, block._replace(state=state))
