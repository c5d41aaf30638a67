"""Decides what a job does with each stored lane: resume it, read its curves, or only retain it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from qgap_jax.runner.description import get_record_episodes
from qgap_jax.runner.plan import Plan
from qgap_jax.runner.resume.stored_run import ABSENT, FamilyBlock, LaneBlock, StoredRun


class LanePartition(NamedTuple):
    """The lanes of one stored run. A `FamilyBlock` has the job's lane indices and record episodes.

    Attributes:
        resumed: the lanes that continue from their stored states.
        finished: the lanes that are past the job's last episode, and have recorded it. These blocks
            end at that episode, and have no state.
        recomputed: the lanes that are past it, and have not recorded it.
        retained: all lanes except `resumed`, which stay in the checkpoint; or None if none do.
    """

    resumed: list[FamilyBlock]
    finished: list[FamilyBlock]
    recomputed: list[FamilyBlock]
    retained: StoredRun | None


class LaneMatcher:
    """Assigns each lane of a job to at most one stored lane.

    Args:
        plan: the job's plan.
        discarded_agents: the indices in the job of the agents whose stored lanes are invalid.
    """

    def __init__(self, plan: Plan, discarded_agents: Collection[int] = ()) -> None:
        self._plan = plan
        self._discarded_agents = list(discarded_agents)
        self._is_matched = np.zeros(plan.job.lane_count, bool)
        self._family_by_agent = np.empty(len(plan.job.agents), np.int64)
        for family_index, family_plan in enumerate(plan.family_plans):
            self._family_by_agent[family_plan.family.agent_indices] = family_index

    def partition_run(self, run: StoredRun, job_indices: list[int | None]) -> LanePartition:
        """Match the lanes of a stored run to those of the job that have no match yet.

        Args:
            run: the stored run.
            job_indices: for each of its agents, the index in the job, or None.

        Returns:
            The run's lanes, without those of discarded agents.
        """
        job = self._plan.job
        stored_episodes = set(get_record_episodes(run.description["episodes"]))
        shared_count = len(stored_episodes.intersection(job.record_episodes))
        has_last_record = job.episodes in stored_episodes
        max_resumable_episodes = job.episodes if has_last_record else job.episodes - 1
        is_discarded = np.isin(np.array(job_indices, float), self._discarded_agents)

        resumed: list[FamilyBlock] = []
        ahead: list[FamilyBlock] = []
        retained_blocks = []
        job_lanes_by_block = run.map_lanes(job_indices, job.description)
        for block, job_lanes in zip(run.blocks, job_lanes_by_block, strict=True):
            agents, _, _ = np.unravel_index(block.lanes, run.shape)
            is_valid = ~is_discarded[agents] & (block.completed_episodes > 0)
            is_matched = is_valid & (job_lanes != ABSENT) & ~self._is_matched[job_lanes]
            self._is_matched[job_lanes[is_matched]] = True
            is_resumed = is_matched & (block.completed_episodes <= max_resumable_episodes)
            retained_blocks.append(block.select_lanes(is_valid & ~is_resumed))

            curves = {name: curve[:, :shared_count] for name, curve in block.curves.items()}
            job_block = block._replace(lanes=job_lanes, curves=curves)
            resumed += self._split_by_family(job_block.select_lanes(is_resumed))
            truncated_block = job_block._replace(
                completed_episodes=np.full(len(job_lanes), job.episodes), state={}
            )
            ahead += self._split_by_family(truncated_block.select_lanes(is_matched & ~is_resumed))
        return LanePartition(
            resumed=resumed,
            finished=ahead if has_last_record else [],
            recomputed=[] if has_last_record else ahead,
            retained=run.with_blocks(retained_blocks),
        )

    def _split_by_family(self, block: LaneBlock) -> Iterator[FamilyBlock]:
        families = self._family_by_agent[block.lanes // self._plan.job.lanes_per_agent]
        for family_index in np.unique(families):
            family_plan = self._plan.family_plans[family_index]
            yield FamilyBlock(family_plan, block.select_lanes(families == family_index))
