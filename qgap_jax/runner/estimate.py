"""Estimates the time and memory of a job on this machine, for a dry run."""

from typing import NamedTuple

from qgap_jax.runner import timing
from qgap_jax.runner.device_selection import plan_on_device
from qgap_jax.runner.executable_cache import retry_after_mismatch
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import FamilyPlan, Plan
from qgap_jax.runner.worker import Chunk, run_chunk

_MIN_CALL_SECONDS = 0.1  # more accurate than for device selection, as the user sees the time


class CostEstimate(NamedTuple):
    """The resources that a job would use."""

    peak_bytes: int  # the peak memory, excluding JAX itself
    seconds: float  # the wall-clock time of all episodes
    device: str  # "cpu" or "gpu"
    worker_count: int  # the number of work items that run concurrently
    backend: str  # the result of `Plan.describe_backends`


def estimate_cost(job: Job, device: str, workers: int | None, checkpoints: bool) -> CostEstimate:
    """Plan a job, and time a few episodes of each agent family.

    Args:
        job: what would be run.
        device: "cpu", "gpu" or "auto".
        workers: the number of cores, or None for all.
        checkpoints: whether the run would write checkpoints, which needs more memory.

    Returns:
        The estimate for a run from the first episode.
    """

    def plan_and_verify() -> Plan:
        plan = plan_on_device(job, device, workers, keep_states=checkpoints)
        for family_plan in plan.family_plans:
            _verify_first_episodes(plan, family_plan)
        return plan

    plan = retry_after_mismatch(plan_and_verify)
    seconds = timing.measure_run_seconds(plan, _MIN_CALL_SECONDS)
    return CostEstimate(
        peak_bytes=plan.peak_bytes,
        seconds=seconds,
        device=plan.device,
        worker_count=plan.worker_count,
        backend=plan.describe_backends(),
    )


def _verify_first_episodes(plan: Plan, family_plan: FamilyPlan) -> None:
    """Raise `KernelMismatchError` if a run would replace the family's backend at its start."""
    if family_plan.executable.verifier is None:
        return
    lane_indices = timing.list_item_lanes(plan, family_plan)[0]
    chunk = Chunk(
        lane_inputs=plan.make_lane_inputs(family_plan, lane_indices),
        state=None,
        start_episode=0,
        end_episode=plan.job.episodes,
        record_episodes=(),
        timeout_seconds=0.0,
        keep_final_state=False,
    )
    family_plan.executables.raise_if_mismatched(run_chunk(family_plan.executable, chunk).mismatch)
