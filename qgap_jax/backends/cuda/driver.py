"""All calls of NVIDIA's `cuda.core` and driver bindings, which are imported on first use.

Memory is allocated and freed directly through the driver, so a run uses only what it needs. JAX is
not involved, because it reserves most of a GPU's memory when it creates its first array there.

Each host thread uses its own stream, so the kernels of different threads run concurrently.
Allocations are stream-ordered, because `cuMemFree` would wait for the kernels of all streams.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from qgap_jax.backends.cuda.launch_config import DeviceLimits
from qgap_jax.utils import devices

if TYPE_CHECKING:
    from cuda.core import Kernel, ObjectCode

_KERNEL_NAME = "run_lanes"  # in kernel_template.cu


def compile_cubin(architecture: str, source_code: str, log: TextIO | None = None) -> "ObjectCode":
    """Compile CUDA C++ with NVRTC, which needs neither a GPU nor a driver.

    Args:
        architecture: the target, such as "sm_90".
        source_code: one translation unit.
        log: receives the compiler's report, with the number of registers used and spilled.

    Returns:
        The machine code.
    """
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(
        arch=architecture,
        std="c++17",
        fma=False,  # products are rounded separately from sums, as on the CPU
        ptxas_options="-v" if log else None,
    )
    return Program(source_code, "c++", options).compile("cubin", logs=log)


class DeviceAllocation:
    """GPU memory at `address`, which is freed when this object is garbage collected."""

    def __init__(self, address: int) -> None:
        self.address = address


class CUDADevice:
    """One GPU. Any thread may call its methods, which wait only for that thread's own work.

    Args:
        device_id: the driver's index of the GPU.

    Attributes:
        limits: the hardware limits that determine a launch configuration.
    """

    def __init__(self, device_id: int) -> None:
        from cuda.bindings import driver
        from cuda.core import PER_THREAD_DEFAULT_STREAM, Device

        self._driver = driver
        self._device = Device(device_id)
        self._device.set_current()
        self._context = self._device.context
        self._stream = PER_THREAD_DEFAULT_STREAM
        properties = self._device.properties
        self.limits = DeviceLimits(
            multiprocessor_count=properties.multiprocessor_count,
            max_blocks_per_multiprocessor=properties.max_blocks_per_multiprocessor,
            shared_bytes_per_multiprocessor=properties.max_shared_memory_per_multiprocessor,
            max_shared_bytes_per_block=properties.max_shared_memory_per_block_optin,
            reserved_bytes_per_block=properties.reserved_shared_memory_per_block,
        )

    def compile_kernel(self, source_code: str) -> "Kernel":
        """Compile `source_code` for this GPU, and return its kernel."""
        self._device.set_current()
        kernel = compile_cubin(f"sm_{self._device.arch}", source_code).get_kernel(_KERNEL_NAME)
        # Without this attribute, a block is limited to 48 KB of shared memory.
        self._call_driver(
            "cuKernelSetAttribute",
            self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            self.limits.max_shared_bytes_per_block,
            kernel.handle,
            self._device.device_id,
        )
        return kernel

    def allocate_memory(self, byte_count: int) -> DeviceAllocation:
        """Allocate `byte_count` bytes of uninitialised global memory."""
        (address,) = self._call_driver("cuMemAllocAsync", max(byte_count, 1), self._stream.handle)
        allocation = DeviceAllocation(int(address))
        weakref.finalize(allocation, self._free_memory, allocation.address).atexit = False
        return allocation

    def copy_to_device(self, allocation: DeviceAllocation, array: np.ndarray) -> None:
        """Copy the contiguous `array` to `allocation`."""
        self._copy_bytes("cuMemcpyHtoDAsync", allocation.address, array.ctypes.data, array.nbytes)

    def copy_to_host(self, allocation: DeviceAllocation, array: np.ndarray) -> None:
        """Fill the contiguous `array` from `allocation`."""
        self._copy_bytes("cuMemcpyDtoHAsync", array.ctypes.data, allocation.address, array.nbytes)

    def launch_kernel(
        self,
        kernel: "Kernel",
        block_count: int,
        threads_per_block: int,
        shared_bytes: int,
        arguments: Sequence[int],
    ) -> None:
        """Launch a kernel, and wait until it has finished.

        Args:
            kernel: a result of `compile_kernel`.
            block_count: the size of the one-dimensional grid.
            threads_per_block: the size of each one-dimensional block.
            shared_bytes: the dynamic shared memory of each block.
            arguments: device addresses and integers, each of which is passed as 64 bits.
        """
        from cuda.core import LaunchConfig, launch

        self._device.set_current()
        config = LaunchConfig(grid=block_count, block=threads_per_block, shmem_size=shared_bytes)
        launch(self._stream, config, kernel, *map(np.uint64, arguments))
        self._sleep_until_idle()

    def _sleep_until_idle(self) -> None:
        """Wait for the thread's stream. `Stream.sync` would occupy a core with busy-waiting."""
        flags = self._driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        (event,) = self._call_driver("cuEventCreate", flags)
        try:
            self._call_driver("cuEventRecord", event, self._stream.handle)
            self._call_driver("cuEventSynchronize", event)
        finally:
            self._driver.cuEventDestroy(event)

    def _call_driver(self, function_name: str, *arguments: object) -> list[Any]:
        """Call a driver function on this GPU, check its status, and return its other results."""
        self._device.set_current()
        status, *results = getattr(self._driver, function_name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function_name} returned {status.name}")
        return results

    def _copy_bytes(
        self, function_name: str, destination: int, source: int, byte_count: int
    ) -> None:
        if byte_count:
            self._call_driver(function_name, destination, source, byte_count, self._stream.handle)
            self._call_driver("cuStreamSynchronize", self._stream.handle)

    def _free_memory(self, address: int) -> None:
        # The garbage collector may run during a call for another GPU, whose context must survive.
        self._driver.cuCtxPushCurrent(self._context.handle)
        self._driver.cuMemFreeAsync(address, self._stream.handle)
        self._driver.cuStreamSynchronize(self._stream.handle)  # returns unused memory to the system
        self._driver.cuCtxPopCurrent()


_open_device = functools.cache(CUDADevice)
_open_device_lock = threading.Lock()  # so that concurrent workers receive the same object


def get_worker_device(worker: int) -> CUDADevice:
    """Return the GPU of the worker with index `worker`. JAX's GPUs are assigned round-robin."""
    with _open_device_lock:
        return _open_device(devices.get_device(gpu=True, worker=worker).local_hardware_id)
