"""Verifies stored lanes by recomputing them, when their fingerprints cannot be compared.

That is the case after an upgrade of JAX or qgap_jax, and for code that calls back into Python.
"""

import contextlib
import math
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import override

import numpy as np

from qgap_jax.agents.model_based.psrl import PSRL
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.runner import cost_model, scheduler
from qgap_jax.runner.description import has_comparable_code
from qgap_jax.runner.plan import FamilyPlan, Plan
from qgap_jax.runner.resume.compatibility import make_resume_error
from qgap_jax.runner.resume.stored_run import FamilyBlock, LaneBlock, StoredRun
from qgap_jax.runner.run_state import WorkItem, WorkQueue
from qgap_jax.runner.worker import ChunkResult

_MAX_FULL_REPLAY_SECONDS = 0.2  # above this estimate, only one lane of each agent is replayed
_NOTICE_DELAY_SECONDS = 2.0  # after which the replay is announced on stderr
_FLOAT64_TOLERANCE = 1e-9
_FLOAT32_TOLERANCE = 1e-4


def needs_replay(run: StoredRun, family_plan: FamilyPlan) -> bool:
    """Return whether fingerprints cannot verify the lanes that `run` has of a family."""
    family = family_plan.family
    if family.fingerprint.has_callbacks:
        return True
    # A PSRL lane may have started with the sampler of format 2, which no longer exists.
    return not isinstance(family.template, PSRL) and not has_comparable_code(run.description)


def verify_lanes(
    plan: Plan, blocks: Sequence[FamilyBlock], executor: Executor | None, path: Path
) -> None:
    """Recompute stored lanes from their first episode, and compare their curves and states.

    Args:
        plan: the plan of the current job.
        blocks: the lanes. If replaying all would be slow, one lane of each agent is replayed.
        executor: runs the lanes, or None for local threads.
        path: where they are stored, for messages.

    Raises:
        ValueError: if the current code gives different values.
    """
    if not blocks:
        return
    if _estimate_seconds(plan, blocks) > _MAX_FULL_REPLAY_SECONDS:
        blocks = [
            FamilyBlock(family_plan, _select_one_lane_per_agent(plan, block))
            for family_plan, block in blocks
        ]
    notice_time = time.monotonic() + _NOTICE_DELAY_SECONDS

    def report_progress(_: int) -> None:
        nonlocal notice_time
        if time.monotonic() > notice_time:
            print(f"Recomputing lanes of {path} to verify the current code.", file=sys.stderr)
            notice_time = math.inf

    queue = _ReplayQueue(plan, blocks, path)
    finished_queues = scheduler.run_to_completion([queue], executor, report_progress)
    with contextlib.closing(finished_queues):
        next(finished_queues)


def _estimate_seconds(plan: Plan, blocks: Sequence[FamilyBlock]) -> float:
    return sum(
        cost_model.estimate_episode_seconds(plan.job.task, family_plan.family.template)
        * block.completed_episodes.sum(dtype=float)
        for family_plan, block in blocks
    )


def _select_one_lane_per_agent(plan: Plan, block: LaneBlock) -> LaneBlock:
    """Select each agent's second lane in decreasing order of completed episodes, or its only one.

    Not the first: version 0.1.0 broke a rare tie in a sample differently in a batch's first lane.
    """
    agents = block.lanes // plan.job.lanes_per_agent
    order = np.lexsort((-block.completed_episodes, agents))
    _, starts, counts = np.unique(agents[order], return_index=True, return_counts=True)
    mask = np.zeros(len(agents), bool)
    mask[order[np.where(counts > 1, starts + 1, starts)]] = True
    return block.select_lanes(mask)


class _ReplayQueue(WorkQueue):
    """Compares each chunk as it arrives, so that most edits are detected in the first one."""

    def __init__(self, plan: Plan, blocks: Sequence[FamilyBlock], path: Path) -> None:
        super().__init__(plan, keep_states=True)
        self._path = path
        # For each work item, its block and its lanes' rows in that block.
        self._expected: list[tuple[LaneBlock, np.ndarray]] = []
        for family_plan, block in blocks:
            for episode_count, rows in block.group_by_progress():
                for positions in self.partition_lanes(family_plan, block.lanes[rows]):
                    item_rows = rows[positions]
                    item = WorkItem(
                        family_plan,
                        lane_indices=block.lanes[item_rows],
                        completed_episodes=0,
                        end_episode=episode_count,
                    )
                    self.items.append(item)
                    self._expected.append((block, item_rows))
        self.pending_indices = list(range(len(self.items)))

    @override
    def _process_records(
        self, item_index: int, first_record_index: int, result: ChunkResult
    ) -> None:
        item = self.items[item_index]
        block, rows = self._expected[item_index]
        for name in result.curves.keys() & block.curves.keys():
            actual = result.curves[name].T
            columns = slice(first_record_index, first_record_index + actual.shape[1])
            expected = block.curves[name][rows, columns]
            self._check_equal(item, name, expected, actual[:, : expected.shape[1]])
        if result.state is None or result.completed_episodes < item.end_episode:
            return

        candidates = result.state.get("agent/candidates")
        is_step_agent = item.family_plan.backend.lane.is_step_agent
        is_planning_agent = isinstance(item.family_plan.family.template, PlanningAgent)
        for name, array in block.state.items():
            if is_planning_agent and name.startswith("agent/q"):
                continue  # a migration cannot recover these, which the next plan replaces
            expected = array[rows]
            actual = result.state[name]
            if is_step_agent and name.startswith("agent/entries") and candidates is not None:
                # The entries of eliminated actions are never read, and a migration cannot recover
                # them, even if the lanes have since been saved in the current format.
                expected[~candidates] = actual[~candidates]
            self._check_equal(item, name, expected, actual)

    def _check_equal(
        self, item: WorkItem, name: str, expected: np.ndarray, actual: np.ndarray
    ) -> None:
        if actual.dtype.kind == "f" and name != "visits":
            tolerance = _FLOAT64_TOLERANCE if actual.dtype == np.float64 else _FLOAT32_TOLERANCE
            is_equal = np.isclose(expected, actual, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            is_equal = expected == actual
        if not is_equal.all():
            row = is_equal.reshape(len(is_equal), -1).all(axis=1).argmin()
            lane_name = self.plan.job.describe_lane(item.lane_indices[row])
            raise make_resume_error(
                self._path,
                f"the code has changed, as {lane_name} now gives different values of {name}",
            )
