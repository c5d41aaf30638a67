"""The CUDA backend. A kernel is used on a GPU only after it has matched the CPU kernel there."""

import functools
import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np

from qgap_jax.backends import verification
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.base import Backend, Executable, LaneBatch, MonitoredLaneBatch
from qgap_jax.backends.cpu import LLVMBackend
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.backends.cuda.launch_config import LaunchConfig, choose_launch_config
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.compiler.cuda.codegen import KernelSource
from qgap_jax.compiler.cuda.layout import COUNT_ROLES, MAX_UINT32_COUNT
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.lane_lowering import lower_lane
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.utils.jax_config import use_host_float64

_SELF_CHECK_STEPS = 20_000  # of each lane, in the self-check
_SELF_CHECK_TERMS = 2_000_000  # the maximum that a lane's backups sum in those steps
_MAX_ERROR_LENGTH = 300  # characters of a driver's or compiler's message in a warning

# For each device and kernel source: the mismatch that the self-check found, or None if it passed.
_self_check_results: dict[tuple[driver.CUDADevice, str], str | None] = {}
# One lock for each of those keys, so that different kernels are compiled and checked concurrently.
_self_check_locks: dict[tuple[driver.CUDADevice, str], threading.Lock] = {}


class CUDABackend(Backend):
    """Runs any but an episode agent on an NVIDIA GPU, as one kernel that NVRTC compiles."""

    name = "cuda"
    gpu = True
    has_dynamic_batch_size = False

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        super().__init__(lane, abstract_state)
        self.source = KernelSource(lower_lane(lane, abstract_state))
        self._reference_backend = LLVMBackend(lane, abstract_state)
        self._fallback_backend = PortableBackend(lane, abstract_state, gpu=True)

    @property
    def runs_probes_on_gpu(self) -> bool:
        """False, because JAX would reserve most of the GPU's memory on its first use."""
        return False

    def compile(self, batch_size: int, local_instance_count: int) -> "CUDAExecutable":
        reference = self._reference_backend.compile(batch_size, local_instance_count)
        compile_fallback = functools.partial(
            self._fallback_backend.compile, batch_size, local_instance_count
        )
        return CUDAExecutable(self.source, reference, compile_fallback)


class CUDAExecutable:
    """A CUDA kernel, with the executables that check it and that replace it on failure.

    Args:
        source: generates the kernel's source code.
        reference: the CPU kernel, for the self-check.
        compile_fallback: traces the portable executable. It is called only when the kernel cannot
            be used, or before pickling.
    """

    def __init__(
        self,
        source: KernelSource,
        reference: Executable,
        compile_fallback: Callable[[], Executable],
    ) -> None:
        self.source = source
        self.reference = reference
        self._compile_fallback = compile_fallback

    @functools.cached_property
    def fallback(self) -> Executable:
        """The portable executable for a GPU."""
        with use_host_float64():
            return self._compile_fallback()

    def list_aot_functions(self) -> list[AOTFunction]:
        """See `Executable.list_aot_functions`."""
        return self.fallback.list_aot_functions()

    def load(self, lane_inputs: LaneInputs, state: Arrays | None, worker: int) -> "CUDALaneBatch":
        """See `Executable.load`."""
        return CUDALaneBatch(self, lane_inputs, state, worker)

    def can_store_counts(self, state: Arrays, episode_count: int) -> bool:
        """Return whether all counts in `state` are integers that stay within 32 bits.

        Args:
            state: arrays of shape (n, ...), whose counts need not come from a run.
            episode_count: the number of episodes that the lanes will run.
        """
        max_count = MAX_UINT32_COUNT - episode_count * self.source.max_count_increment
        names = [name for name, table in self.source.tables.items() if table.role in COUNT_ROLES]
        return all(_has_only_integers(state[name], max_count) for name in names)

    def __getstate__(self) -> dict[str, object]:
        return {"source": self.source, "reference": self.reference, "fallback": self.fallback}


class CUDALaneBatch(MonitoredLaneBatch):
    """Lanes that run in the CUDA kernel if the device can run it, or else on the portable backend.

    Counts have 32 bits, until the number of episodes requires 64.
    """

    def __init__(
        self, executable: CUDAExecutable, lane_inputs: LaneInputs, state: Arrays | None, worker: int
    ) -> None:
        self._executable = executable
        self._lane_inputs = lane_inputs
        self._worker = worker
        self._max_32bit_episodes = MAX_UINT32_COUNT // executable.source.max_count_increment
        completed_episodes = 0 if state is None else int(state["visits"][0, 0].sum())
        self._use_64bit_counts = completed_episodes > self._max_32bit_episodes
        self._lane_batch = self._load_state(state)

    @property
    def is_error_free(self) -> bool:
        return isinstance(self._lane_batch, DeviceBuffers) and not self._lane_batch.has_error

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        has_32bit_counts = not (self._use_64bit_counts or self.fallback_reason)
        if has_32bit_counts and sync_episodes[-1] > self._max_32bit_episodes:
            state = self._lane_batch.get_state()
            del self._lane_batch  # frees its device memory before the next allocation
            self._use_64bit_counts = True
            self._lane_batch = self._load_state(state)
        return self._lane_batch.run_episodes(start_episode, sync_episodes)

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        return self._lane_batch.get_state(names)

    def _load_state(self, state: Arrays | None) -> LaneBatch:
        """Load `state` for the kernel. On failure, set `fallback_reason` and use the fallback."""
        source = self._executable.source
        lane_count = len(self._lane_inputs.seeds)
        try:
            device = driver.get_worker_device(self._worker)
            config = choose_launch_config(source, lane_count, device.limits, self._use_64bit_counts)
            _check_kernel_once(self._executable, device, config, self._lane_inputs)
            return DeviceBuffers(source, device, config, self._lane_inputs, state)
        except Exception as error:  # drivers and compilers define their own exception types
            self.fallback_reason = _format_failure(error)
        return self._executable.fallback.load(self._lane_inputs, state, self._worker)


def _has_only_integers(array: np.ndarray, maximum: int) -> bool:
    """Return whether all elements are integers from 0 to `maximum`, which fits in 32 bits."""
    is_in_range = array.min() >= 0 and array.max() <= maximum
    return bool(is_in_range) and np.array_equal(array, array.astype(np.uint32))


def _check_kernel_once(
    executable: CUDAExecutable,
    device: driver.CUDADevice,
    config: LaunchConfig,
    lane_inputs: LaneInputs,
) -> None:
    """Raise `UnsupportedProgramError` if the kernel fails its cached self-check on `device`."""
    key = (device, executable.source.generate_source(config.layout))
    with _self_check_locks.setdefault(key, threading.Lock()):
        if key not in _self_check_results:
            _self_check_results[key] = _run_self_check(executable, device, config, lane_inputs)
    if mismatch := _self_check_results[key]:
        raise UnsupportedProgramError(mismatch)


def _run_self_check(
    executable: CUDAExecutable,
    device: driver.CUDADevice,
    config: LaunchConfig,
    lane_inputs: LaneInputs,
) -> str | None:
    """Run a full block and one more lane on the GPU and the CPU. Return the mismatch, or None."""
    source = executable.source
    indices = np.linspace(0, len(lane_inputs.seeds) - 1, config.lanes_per_block + 1).astype(int)
    sampled_inputs = verification.select_lanes(lane_inputs, indices)
    episodes_per_launch = max(2, _count_self_check_episodes(source) // 2)

    def run_two_launches(lane_batch: LaneBatch) -> Arrays:
        lane_batch.run_episodes(0, [episodes_per_launch])
        sync_episodes = [episodes_per_launch + 1, 2 * episodes_per_launch]
        totals = lane_batch.run_episodes(episodes_per_launch, sync_episodes)
        return totals | lane_batch.get_state()

    actual = run_two_launches(DeviceBuffers(source, device, config, sampled_inputs, None))
    expected = run_two_launches(executable.reference.load(sampled_inputs, None, 0))
    tolerance = 0.0 if source.is_bit_exact else verification.KERNEL_TOLERANCE
    name = verification.find_differing_array(actual, expected, tolerance)
    if name is None:
        return None
    return f"in a self-check, its CUDA and CPU kernels computed different values of {name}"


def _count_self_check_episodes(source: KernelSource) -> int:
    """Return a number of episodes whose cost is about the same for all kernels."""
    horizon, state_count, action_count = source.shape
    step_count = _SELF_CHECK_STEPS
    if source.evaluates_policy:  # policy evaluation visits every state at every step
        step_count //= state_count
    if source.planning is not None:
        term_count = state_count * action_count * (source.feature_count or state_count)
        step_count = min(step_count, _SELF_CHECK_TERMS // term_count)
    return step_count // horizon


def _format_failure(error: Exception) -> str:
    """Return one line that says why the kernel cannot be used."""
    if isinstance(error, UnsupportedProgramError):
        return str(error)
    if isinstance(error, ImportError):
        return f"{error}; install the cuda12 or cuda13 extra of qgap_jax"
    message = " ".join(str(error).split())
    return f"its CUDA kernel failed to compile or launch: {message[:_MAX_ERROR_LENGTH]}"
