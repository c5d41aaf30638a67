"""The progress of a run: its work items, and the records that they have produced."""

import bisect
import math
from typing import NamedTuple, override

import numpy as np

from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.runner.plan import FamilyPlan, Plan
from qgap_jax.runner.worker import ChunkResult


class WorkItem(NamedTuple):
    """The scheduler's unit: n lanes of one family that have completed equally many episodes."""

    family_plan: FamilyPlan
    lane_indices: np.ndarray  # (n,): the lanes' indices in the job, sorted by instance
    completed_episodes: int  # the number of episodes that they have completed
    end_episode: int  # the number of episodes at which they are finished
    state: Arrays | None = None  # (n, ...); None before the first episode, or if no longer needed


class WorkQueue:
    """The work items of one plan. A subclass defines what happens to their records.

    An item is replaced in a single assignment, so other threads never see a partial update.

    Attributes:
        plan: the plan to which the items belong.
        keep_states: whether the state of a finished item is retained.
        items: all work items.
        pending_indices: the indices in `items` of those that the scheduler has to run.
    """

    def __init__(self, plan: Plan, keep_states: bool) -> None:
        self.plan = plan
        self.keep_states = keep_states
        self.items: list[WorkItem] = []
        self.pending_indices: list[int] = []

    def partition_lanes(
        self, family_plan: FamilyPlan, lane_indices: np.ndarray
    ) -> list[np.ndarray]:
        """Partition lanes into work items of nearly equal size.

        Args:
            family_plan: the plan of the lanes' family.
            lane_indices: the lanes' indices in the job, shape (n,).

        Returns:
            For each work item, its positions in `lane_indices`, sorted by instance.
        """
        if not len(lane_indices):
            return []
        _, instance_count, seed_count = self.plan.job.shape
        instances = lane_indices // seed_count % instance_count
        item_count = math.ceil(len(lane_indices) / family_plan.max_lane_count)
        return np.array_split(np.argsort(instances, kind="stable"), item_count)

    def record_chunk_result(self, item_index: int, result: ChunkResult) -> int:
        """Store the records of a chunk, and advance its work item.

        Args:
            item_index: the item's index in `items`.
            result: the result of the item's next chunk.

        Returns:
            The number of new episodes, summed over lanes.

        Raises:
            KernelMismatchError: if the kernel has failed verification.
            ValueError: if a lane's state is invalid.
        """
        job = self.plan.job
        item = self.items[item_index]
        item.family_plan.record_fallback(result.fallback_reason)
        item.family_plan.executables.raise_if_mismatched(result.mismatch)
        if result.invalid_lane is not None:
            row, reason = result.invalid_lane
            lane_name = job.describe_lane(item.lane_indices[row])
            raise ValueError(
                f"{lane_name} {reason} by episode {result.completed_episodes:,}. Check the "
                "agent's hyperparameters, and test its methods with check_agent(agent)."
            )
        first_record_index = bisect.bisect_right(job.record_episodes, item.completed_episodes)
        self._process_records(item_index, first_record_index, result)
        self.items[item_index] = item._replace(
            completed_episodes=result.completed_episodes, state=result.state
        )
        return (result.completed_episodes - item.completed_episodes) * len(item.lane_indices)

    def record_curves(self, item_index: int, first_record_index: int, curves: Arrays) -> None:
        """Store curves from a chunk in progress, whose result will not contain them.

        Args:
            item_index: the item's index in `items`.
            first_record_index: the index in `job.record_episodes` of the curves' first row.
            curves: arrays of shape (rows, n).
        """
        last_record_index = first_record_index + len(curves["regret"]) - 1
        completed_episodes = self.plan.job.record_episodes[last_record_index]
        result = ChunkResult(completed_episodes, state=None, curves=curves, tables={})
        self._process_records(item_index, first_record_index, result)

    def count_episodes(self) -> tuple[int, int]:
        """Return the numbers of completed and of requested episodes, summed over lanes."""
        items = self.items.copy()  # workers may replace items concurrently
        completed = sum(item.completed_episodes * len(item.lane_indices) for item in items)
        requested = sum(item.end_episode * len(item.lane_indices) for item in items)
        return completed, requested

    def _process_records(
        self, item_index: int, first_record_index: int, result: ChunkResult
    ) -> None:
        """Process a result whose curves start at `job.record_episodes[first_record_index]`."""
        raise NotImplementedError


class RunState(WorkQueue):
    """A work queue that collects the records of all lanes, for the result and for checkpoints.

    Attributes:
        curves: arrays of shape (lanes, record episodes), with NaN where nothing has been recorded.
        tables: arrays of shape (lanes, H, S, A), or (lanes, H, S) for "policy".
        completed_episodes: shape (lanes,): the episode up to which each lane's curves are valid.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, plan.keep_states)
        job = plan.job
        curve_shape = (job.lane_count, len(job.record_episodes))
        self.curves = {name: np.full(curve_shape, np.nan) for name in plan.curve_names}
        self.tables = {name: self._allocate_table(name) for name in plan.table_names}
        self.completed_episodes = np.zeros(job.lane_count, np.int64)
        self._is_scheduled = np.zeros(job.lane_count, bool)

    def _allocate_table(self, name: str) -> np.ndarray:
        job = self.plan.job
        shape = (job.lane_count, *job.task.shape)
        if name == "visits":
            return np.zeros(shape, np.int64)
        if name == "policy" and job.record_options.policy:
            return np.zeros(shape[:-1], np.int64)
        return np.full(shape, np.nan)

    def schedule_lanes(
        self,
        family_plan: FamilyPlan,
        lane_indices: np.ndarray,
        completed_episodes: int = 0,
        stored: tuple[Arrays, np.ndarray] | None = None,
    ) -> None:
        """Add work items for lanes of one family.

        Args:
            family_plan: the plan of that family.
            lane_indices: the lanes' indices in the job, shape (n,).
            completed_episodes: the number of episodes that each of them has completed.
            stored: stored state arrays and the row of each lane in them, shape (n,); or None to
                start from the initial state.
        """
        job = self.plan.job
        options = job.record_options
        # Even for finished lanes, a worker has to compute the probes' tables and the policy.
        needs_worker = completed_episodes < job.episodes or options.probes or options.policy
        for positions in self.partition_lanes(family_plan, lane_indices):
            item_lanes = lane_indices[positions]
            state = None
            if stored is not None:
                stored_state, rows = stored
                state = {name: array[rows[positions]] for name, array in stored_state.items()}
            item = WorkItem(family_plan, item_lanes, completed_episodes, job.episodes, state)
            self.items.append(item)
            if needs_worker:
                self.pending_indices.append(len(self.items) - 1)
            elif state and "visits" in self.tables:
                self.tables["visits"][item_lanes] = state["visits"]
        self.completed_episodes[lane_indices] = completed_episodes
        self._is_scheduled[lane_indices] = True

    def add_finished_lanes(self, family_plan: FamilyPlan, lane_indices: np.ndarray) -> None:
        """Add lanes of one family whose records the caller supplies, and which have no state."""
        episodes = self.plan.job.episodes
        self.items.append(WorkItem(family_plan, lane_indices, episodes, episodes))
        self.completed_episodes[lane_indices] = episodes
        self._is_scheduled[lane_indices] = True

    def copy_progress(self, other: "RunState") -> None:
        """Continue from the states and records of `other`, a stopped run of the same job."""
        family_plans = {
            id(other_family_plan): family_plan
            for other_family_plan, family_plan in zip(
                other.plan.family_plans, self.plan.family_plans, strict=True
            )
        }
        items = other.items.copy()  # first, since a worker of `other` may still complete its chunk
        # The records precede the items, so that Ctrl-C cannot save a state without its curves.
        for name, array in (self.curves | self.tables).items():
            np.copyto(array, (other.curves | other.tables)[name])
        for item in items:
            family_plan = family_plans[id(item.family_plan)]
            if item.state is not None:
                stored = (item.state, np.arange(len(item.lane_indices)))
                self.schedule_lanes(family_plan, item.lane_indices, item.completed_episodes, stored)
            # A checkpoint needs the states of finished lanes, so with one they run again.
            elif item.completed_episodes == item.end_episode and not self.keep_states:
                self.add_finished_lanes(family_plan, item.lane_indices)

    def schedule_remaining_lanes(self) -> None:
        """Add work items, starting from the initial state, for all lanes that have none."""
        for family_plan in self.plan.family_plans:
            lane_indices = self.plan.job.get_lane_indices(family_plan.family)
            self.schedule_lanes(family_plan, lane_indices[~self._is_scheduled[lane_indices]])

    @override
    def _process_records(
        self, item_index: int, first_record_index: int, result: ChunkResult
    ) -> None:
        lane_indices = self.items[item_index].lane_indices
        for name, rows in result.curves.items():
            columns = slice(first_record_index, first_record_index + len(rows))
            self.curves[name][lane_indices, columns] = rows.T
        for name in self.tables.keys() & result.tables.keys():
            self.tables[name][lane_indices] = result.tables[name]
        self.completed_episodes[lane_indices] = result.completed_episodes
