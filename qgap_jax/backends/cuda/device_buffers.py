"""The GPU memory of one lane batch, and the kernel launches that update it."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from qgap_jax.backends.cuda.driver import CUDADevice, DeviceAllocation
from qgap_jax.backends.cuda.launch_config import LaunchConfig, divide_rounding_up
from qgap_jax.compiler.cuda.codegen import KernelSource
from qgap_jax.lane.state_arrays import Arrays, LaneInputs

if TYPE_CHECKING:
    from cuda.core import Kernel


@functools.lru_cache(maxsize=64)
def _compile_cached(device: CUDADevice, source_code: str) -> "Kernel":
    return device.compile_kernel(source_code)


class DeviceBuffers:
    """A `LaneBatch` whose state stays in GPU memory between launches.

    The constructor launches the kernel with zero episodes, so that an invalid `launch_config`
    raises immediately.

    Args:
        source: generates the kernel's source code.
        device: the GPU.
        launch_config: the memory layout and the block size.
        lane_inputs: the inputs of n lanes.
        state: arrays of shape (n, ...), or None for the initial state.

    Attributes:
        has_error: whether any lane has set an error flag.
    """

    def __init__(
        self,
        source: KernelSource,
        device: CUDADevice,
        launch_config: LaunchConfig,
        lane_inputs: LaneInputs,
        state: Arrays | None,
    ) -> None:
        self.has_error = False
        self._total_names = source.total_names
        self._device = device
        self._launch_config = launch_config
        self._layout = launch_config.layout
        self._kernel = _compile_cached(device, source.generate_source(self._layout))

        self._read_only_buffers: list[DeviceAllocation] = []
        packed_inputs = source.pack_inputs(lane_inputs, self._upload_read_only_array)
        self._lane_count, self._input_words_per_lane = packed_inputs.shape
        self._input_buffer = self._upload_array(packed_inputs)
        self._error_buffer = self._upload_array(np.zeros(1, np.uint64))
        if state is None:
            state_bytes = self._lane_count * self._layout.record_dtype.itemsize
            self._state_buffer = device.allocate_memory(state_bytes)
        else:
            self._state_buffer = self._upload_array(self._layout.pack_state(state))
        self._launch_kernel(0, [], needs_init=state is None)

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """See `LaneBatch.run_episodes`."""
        totals = self._launch_kernel(start_episode, sync_episodes, needs_init=False)
        return {name: total.T for name, total in zip(self._total_names, totals, strict=True)}

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        """See `LaneBatch.get_state`."""
        records = self._download_array(
            self._state_buffer, (self._lane_count,), self._layout.record_dtype
        )
        return self._layout.unpack_state(records, names)

    def _launch_kernel(
        self, start_episode: int, sync_episodes: Sequence[int], needs_init: bool
    ) -> np.ndarray:
        """Run the kernel, and return the totals with shape (totals, n, len(sync_episodes))."""
        config = self._launch_config
        totals_shape = (len(self._total_names), self._lane_count, len(sync_episodes))
        episode_buffer = self._upload_array(np.array([start_episode, *sync_episodes], np.int64))
        totals_buffer = self._device.allocate_memory(8 * math.prod(totals_shape))
        arguments = [  # in the order of the kernel's parameters in kernel_template.cu
            self._state_buffer.address,
            self._input_buffer.address,
            episode_buffer.address,
            totals_buffer.address,
            self._error_buffer.address,
            self._lane_count,
            self._input_words_per_lane,
            len(sync_episodes),
            config.lanes_per_block,
            int(needs_init),
        ]
        block_count = divide_rounding_up(self._lane_count, config.lanes_per_block)
        self._device.launch_kernel(
            self._kernel, block_count, config.threads_per_block, config.shared_bytes, arguments
        )
        self.has_error = bool(self._download_array(self._error_buffer, (1,), np.uint64)[0])
        return self._download_array(totals_buffer, totals_shape, np.float64)

    def _upload_read_only_array(self, array: np.ndarray) -> int:
        """Copy `array` to the device for the lifetime of this object, and return its address."""
        allocation = self._upload_array(array)
        self._read_only_buffers.append(allocation)
        return allocation.address

    def _upload_array(self, array: np.ndarray) -> DeviceAllocation:
        allocation = self._device.allocate_memory(array.nbytes)
        self._device.copy_to_device(allocation, np.ascontiguousarray(array))
        return allocation

    def _download_array(
        self, allocation: DeviceAllocation, shape: tuple[int, ...], dtype: DTypeLike
    ) -> np.ndarray:
        array = np.empty(shape, dtype)
        self._device.copy_to_host(allocation, array)
        return array
