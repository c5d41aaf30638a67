"""Distributes the lanes of one `run_episodes` call over the cores and the GPUs.

This runs in a host callback, so nothing but the constructor may start a JAX computation.
"""

import copy
import functools
import math
import warnings
from typing import NamedTuple

import numpy as np

from qgap_jax.backends.base import Backend, Executable, MonitoredLaneBatch
from qgap_jax.backends.cuda.backend import CUDABackend, CUDAExecutable
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.runner import cost_model
from qgap_jax.utils import devices, resources

_MIN_THREAD_SECONDS = 4e-4  # the estimated work that justifies starting a thread
# A GPU runs one lane much more slowly than a core does, so it is faster only with many lanes.
_MIN_GPU_LANES_PER_CORE = 16


class _GPUFallbackError(Exception):
    """The CUDA kernel cannot run on this GPU. The message says why."""


class _LaneGroup(NamedTuple):
    """Lanes that run the same range of episodes."""

    rows: np.ndarray  # their indices in the call, increasing
    start_episode: int
    end_episode: int


class KernelDispatcher:
    """The kernels of one agent family.

    Args:
        cpu_backend: a backend whose executable does not use JAX.
        gpu_backend: the result of `select_backend` for a GPU, or None if there is no GPU.

    Attributes:
        agent_name: for warnings.
        abstract_state: the shapes and dtypes of one lane's state.
        min_gpu_lane_count: a smaller group of lanes runs on the cores.
    """

    def __init__(self, cpu_backend: Backend, gpu_backend: Backend | None) -> None:
        self.agent_name = cpu_backend.lane.agent.name
        self.abstract_state = cpu_backend.abstract_state
        self.min_gpu_lane_count = _MIN_GPU_LANES_PER_CORE * resources.count_cores()
        self._cpu_backend = cpu_backend
        self._cpu_executable = cpu_backend.compile(1, 1)  # a kernel serves any number of lanes
        self._gpu_executable: CUDAExecutable | None = None
        if isinstance(gpu_backend, CUDABackend):
            executable = gpu_backend.compile(1, 1)
            executable.fallback = self._cpu_executable  # the portable backend would call JAX
            self._gpu_executable = executable
            self._gpu_count = len(devices.list_gpus())
            self._gpu_batch_bytes = devices.get_gpu_memory() // 4  # fits outside JAX's memory pool
        elif gpu_backend is not None and gpu_backend.fallback_reason:
            self._warn_about_fallback(gpu_backend.fallback_reason)

    def with_lane_count(self, lane_count: int) -> "KernelDispatcher":
        """Return a copy that runs any group on the device that `lane_count` lanes would get."""
        dispatcher = copy.copy(self)
        if lane_count >= self.min_gpu_lane_count:
            dispatcher.min_gpu_lane_count = 1
        return dispatcher

    def run_lanes(
        self,
        lane_inputs: LaneInputs,
        state: Arrays,
        start_episodes: np.ndarray,
        episode_counts: np.ndarray,
        is_on_gpu: bool,
    ) -> Arrays:
        """Run n lanes, each from its own episode and for its own count.

        Args:
            lane_inputs: the lanes' inputs.
            state: arrays of shape (n, ...), which are not modified.
            start_episodes: the number of episodes that each lane has completed, (n,).
            episode_counts: the number that it runs, (n,).
            is_on_gpu: whether the caller's program runs on a GPU.

        Returns:
            The next state.
        """
        gpu_groups = []
        cpu_groups = []
        for group in _group_lanes(start_episodes, episode_counts):
            if is_on_gpu and self._is_suitable_for_gpu(group, state):
                gpu_groups.append(group)
            else:
                cpu_groups.append(group)

        next_state = {name: np.empty(array.shape, array.dtype) for name, array in state.items()}
        run_groups = functools.partial(self._run_groups, lane_inputs, state, next_state)
        lane_bytes = self._cpu_backend.lane_bytes
        if gpu_groups:
            assert self._gpu_executable is not None
            max_batch_size = max(1, self._gpu_batch_bytes // lane_bytes)
            try:
                run_groups(self._gpu_executable, gpu_groups, self._gpu_count, max_batch_size)
            except _GPUFallbackError as error:
                self._warn_about_fallback(str(error))
                cpu_groups += gpu_groups
        if cpu_groups:
            lane = self._cpu_backend.lane
            episode_seconds = cost_model.estimate_episode_seconds(lane.task, lane.agent)
            seconds = episode_seconds * episode_counts.sum(dtype=float)
            thread_count = min(resources.count_cores(), int(seconds / _MIN_THREAD_SECONDS))
            max_batch_size = cost_model.get_max_cpu_batch_size(lane.agent, lane_bytes)
            run_groups(self._cpu_executable, cpu_groups, max(1, thread_count), max_batch_size)
        return next_state

    def _is_suitable_for_gpu(self, group: _LaneGroup, state: Arrays) -> bool:
        if self._gpu_executable is None or len(group.rows) < self.min_gpu_lane_count:
            return False
        group_state = {name: _select_rows(array, group.rows) for name, array in state.items()}
        episode_count = group.end_episode - group.start_episode
        return self._gpu_executable.can_store_counts(group_state, episode_count)

    def _run_groups(
        self,
        lane_inputs: LaneInputs,
        state: Arrays,
        next_state: Arrays,
        executable: Executable,
        groups: list[_LaneGroup],
        worker_count: int,
        max_batch_size: int,
    ) -> None:
        """Run `groups` in lane batches on `worker_count` workers, and fill in `next_state`."""
        batches = []
        for group in groups:
            batch_size = cost_model.choose_batch_size(len(group.rows), worker_count, max_batch_size)
            batch_rows = np.array_split(group.rows, math.ceil(len(group.rows) / batch_size))
            batches += [group._replace(rows=rows) for rows in batch_rows]

        def run_batch(batch_index: int) -> None:
            rows, start_episode, end_episode = batches[batch_index]
            batch_inputs = LaneInputs(
                hyperparameters=lane_inputs.hyperparameters[rows],
                seeds=lane_inputs.seeds[rows],
                instances=lane_inputs.instances[rows],
                local_instances=lane_inputs.local_instances[rows],
                environment=lane_inputs.environment,
            )
            batch_state = {name: _select_rows(array, rows) for name, array in state.items()}
            lane_batch = executable.load(batch_inputs, batch_state, batch_index % worker_count)
            if isinstance(lane_batch, MonitoredLaneBatch) and lane_batch.fallback_reason:
                raise _GPUFallbackError(lane_batch.fallback_reason)
            lane_batch.run_episodes(start_episode, [end_episode])
            for name, array in lane_batch.get_state().items():
                next_state[name][_convert_to_slice(rows)] = array

        resources.run_in_threads(run_batch, range(len(batches)), worker_count)

    def _warn_about_fallback(self, reason: str) -> None:
        warnings.warn(
            f"run_episodes runs agent {self.agent_name!r} on the CPU instead of the GPU: {reason}",
            stacklevel=1,
        )


def _group_lanes(start_episodes: np.ndarray, episode_counts: np.ndarray) -> list[_LaneGroup]:
    """Partition the lanes by their range of episodes."""
    order = np.lexsort((episode_counts, start_episodes))
    is_boundary = (np.diff(start_episodes[order]) != 0) | (np.diff(episode_counts[order]) != 0)
    groups = []
    for rows in np.split(order, np.flatnonzero(is_boundary) + 1):
        start_episode = int(start_episodes[rows[0]])
        groups.append(_LaneGroup(rows, start_episode, start_episode + int(episode_counts[rows[0]])))
    return groups


def _select_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array[_convert_to_slice(rows)]


def _convert_to_slice(rows: np.ndarray) -> slice | np.ndarray:
    """Return increasing `rows` as a slice if they are consecutive, since that avoids a copy."""
    is_consecutive = rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_consecutive else rows
