"""Predicts a job's duration by timing a few episodes on this machine."""

import time

import numpy as np

from qgap_jax.backends.cuda.backend import CUDABackend
from qgap_jax.runner import cost_model
from qgap_jax.runner.plan import FamilyPlan, Plan
from qgap_jax.runner.run_state import WorkQueue
from qgap_jax.utils import devices, signals

_EPISODE_GROWTH = 4  # the ratio of one timed call's episodes to the previous call's


def measure_run_seconds(plan: Plan, min_call_seconds: float = 0.02) -> float:
    """Extrapolate a job's duration from the first episodes of one work item of each family.

    Args:
        plan: the job and its device.
        min_call_seconds: the minimum duration of a call whose timing is used.

    Returns:
        The wall-clock time of all episodes, excluding compilation and verification.
    """
    longest_seconds = 0.0
    total_seconds = 0.0
    for family_plan in plan.family_plans:
        item_lanes = list_item_lanes(plan, family_plan)
        seconds = _measure_item_seconds(plan, family_plan, item_lanes[0], min_call_seconds)
        longest_seconds = max(longest_seconds, seconds)
        total_seconds += seconds * len(item_lanes) * _estimate_machine_fraction(plan, family_plan)
    return max(total_seconds, longest_seconds)


def _estimate_machine_fraction(plan: Plan, family_plan: FamilyPlan) -> float:
    """Estimate the fraction of all the cores or GPUs that one of the family's items occupies."""
    worker_fraction = 1 / plan.worker_count
    if not plan.gpu:
        return worker_fraction
    gpu_fraction = 1.0  # JAX has a single stream on each GPU
    if family_plan.backend_name == CUDABackend.name:
        gpu_fraction = cost_model.estimate_gpu_fraction(family_plan.max_lane_count)
    return max(worker_fraction, gpu_fraction / len(devices.list_gpus()))


def list_item_lanes(plan: Plan, family_plan: FamilyPlan) -> list[np.ndarray]:
    """Return the lane indices of each work item that a new run of `plan` has for `family_plan`."""
    lane_indices = plan.job.get_lane_indices(family_plan.family)
    partition = WorkQueue(plan, keep_states=False).partition_lanes(family_plan, lane_indices)
    return [lane_indices[positions] for positions in partition]


def _measure_item_seconds(
    plan: Plan, family_plan: FamilyPlan, lane_indices: np.ndarray, min_call_seconds: float
) -> float:
    """Extrapolate the time of all episodes and probes of the lanes `lane_indices`."""
    lane_batch = family_plan.executable.load(plan.make_lane_inputs(family_plan, lane_indices))
    family_plan.record_fallback(lane_batch.fallback_reason)
    lane_batch.run_episodes(0, [], 1)  # a warm-up, since the first call is slow
    completed_episodes = 1
    episode_count = 1
    while True:
        signals.raise_if_interrupted()
        start_time = time.perf_counter()
        lane_batch.run_episodes(completed_episodes, [], completed_episodes + episode_count)
        seconds = time.perf_counter() - start_time
        completed_episodes += episode_count
        if seconds > min_call_seconds or completed_episodes >= plan.job.episodes:
            break
        episode_count *= _EPISODE_GROWTH
    item_seconds = seconds / episode_count * plan.job.episodes

    if family_plan.executable.curve_probe is not None:  # evaluated once at each record episode
        start_time = time.perf_counter()
        next_episode = completed_episodes + 1
        lane_batch.run_episodes(completed_episodes, [next_episode], next_episode)
        item_seconds += (time.perf_counter() - start_time) * len(plan.job.record_episodes)
    return item_seconds
