"""A rough model of a job's time, and the batch sizes that follow from it.

It affects only how work is distributed, and never a result. `timing` measures the actual time.
"""

import math

from qgap_jax.agents.base import Agent, StepAgent, Task
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.runner.job import AgentFamily, Job

_STEP_SECONDS = 4e-9  # the time of one step of a step agent, on one core
_MODEL_BASED_SLOWDOWN = 10  # the time of any other agent's step, relative to a step agent's
_MODEL_ENTRY_SECONDS = 1e-9  # those agents are assumed to plan over H * S * A * S entries
_FEATURE_ENTRY_SECONDS = 2e-10  # except a linear agent, which has H * d * (d + S * A) entries
_MIN_THREAD_SECONDS = 1e-3  # less work than this does not justify another thread
_CORE_COUNT_SLACK = 0.1  # a fractional core up to this is rounded down

_TARGET_BATCH_BYTES = 2**22  # the state of enough lanes to amortise Python's overhead
_MAX_CPU_BATCH_SIZE = 1024
_INTERLEAVED_LANES = 16  # with this many, a core hides each lane's latency, whatever their size
# An XLA kernel is called once for each lane. If those calls alone took as long as the worker's
# target for a call of the batch, the worker would run one episode at a time.
MAX_XLA_BATCH_SIZE = 32

STREAMS_PER_GPU = 16  # the maximum number of work items that run concurrently on one GPU
_GPU_FILLING_LANES = 1000  # with fewer, a kernel's speed is about proportional to its lanes
# A larger lane batch is divided, so that the host's work on one part overlaps the others' kernels.
_MAX_GPU_BATCH_BYTES = 2**26
_MIN_DIVIDED_GPU_LANES = 4096


def estimate_episode_seconds(task: Task, agent: Agent) -> float:
    """Estimate the time of one episode of one lane of `agent`, on one core."""
    horizon, states, actions = task.shape
    rollout_seconds = _STEP_SECONDS * horizon
    if isinstance(agent, StepAgent):
        return rollout_seconds
    planning_seconds = _MODEL_ENTRY_SECONDS * horizon * states * actions * states
    if isinstance(agent, LinearAgent) and (d := task.feature_dimension):
        planning_seconds = _FEATURE_ENTRY_SECONDS * horizon * d * (d + states * actions)
    return _MODEL_BASED_SLOWDOWN * rollout_seconds + planning_seconds


def estimate_family_seconds(job: Job, family: AgentFamily) -> float:
    """Estimate the time of all lanes of `family`, on one core."""
    episode_seconds = estimate_episode_seconds(job.task, family.template)
    return episode_seconds * job.count_lanes(family) * job.episodes


def estimate_job_seconds(job: Job) -> float:
    """Estimate the time of all lanes of `job`, on one core."""
    return sum(estimate_family_seconds(job, family) for family in job.families)


def allocate_cores(job: Job, family: AgentFamily, core_count: float) -> int:
    """Return how many of the job's `core_count` cores `family` gets, in proportion to its time."""
    family_seconds = estimate_family_seconds(job, family)
    proportional_count = core_count * family_seconds / estimate_job_seconds(job)
    useful_count = family_seconds / _MIN_THREAD_SECONDS
    return max(1, math.ceil(min(proportional_count, useful_count) - _CORE_COUNT_SLACK))


def get_max_cpu_batch_size(agent: Agent, lane_bytes: int) -> int:
    """Return the largest useful lane batch of `agent` on a core, at `lane_bytes` for each lane."""
    min_batch_size = _INTERLEAVED_LANES if isinstance(agent, StepAgent) else 1
    return min(_MAX_CPU_BATCH_SIZE, max(min_batch_size, _TARGET_BATCH_BYTES // lane_bytes))


def get_max_gpu_batch_size(lane_bytes: int) -> int:
    """Return the largest useful lane batch of a CUDA kernel, at `lane_bytes` for each lane."""
    return max(_MIN_DIVIDED_GPU_LANES, _MAX_GPU_BATCH_BYTES // lane_bytes)


def estimate_gpu_fraction(lane_count: int) -> float:
    """Estimate the fraction of a GPU that a CUDA kernel with `lane_count` lanes occupies."""
    return min(1.0, max(lane_count / _GPU_FILLING_LANES, 1 / STREAMS_PER_GPU))


def choose_batch_size(lane_count: int, worker_count: int, max_batch_size: int) -> int:
    """Return the largest batch size that gives all workers the same number of lane batches.

    Args:
        lane_count: the number of lanes to distribute.
        worker_count: the number of workers that share them.
        max_batch_size: an upper bound on the result.

    Returns:
        The number of lanes in the largest batch.
    """
    batches_per_worker = math.ceil(lane_count / (max_batch_size * worker_count))
    return math.ceil(lane_count / (worker_count * batches_per_worker))


def round_up_batch_size(batch_size: int, lane_bytes: int) -> int:
    """Round up to a power of two, so that runs of different sizes share an executable.

    Args:
        batch_size: the number of lanes, on a backend where unused capacity costs no time.
        lane_bytes: the memory of one lane.

    Returns:
        The rounded size, or `batch_size` if the rounded batch would be too large.
    """
    rounded_size = max(_INTERLEAVED_LANES, 2 ** (batch_size - 1).bit_length())
    return rounded_size if rounded_size * lane_bytes <= 2 * _TARGET_BATCH_BYTES else batch_size
