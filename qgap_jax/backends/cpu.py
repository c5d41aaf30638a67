"""The backend for all but episode agents on a CPU: one kernel, compiled by LLVM."""

import ctypes
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import llvmlite.binding as llvm
import numpy as np

from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.base import Backend
from qgap_jax.compiler.lane_inputs import get_lane_constant, get_read_only_data
from qgap_jax.compiler.lane_lowering import Stage, lower_lane
from qgap_jax.compiler.llvm.addressing import DUMMY_LANE_OFFSET, RECORDS, Layout
from qgap_jax.compiler.llvm.arguments import ControlArgument, KernelArgument
from qgap_jax.compiler.llvm.ir_builder import KERNEL_NAME
from qgap_jax.compiler.llvm.layout import WORD_BYTES, CPULayout
from qgap_jax.compiler.llvm.loop_nest import generate_kernel
from qgap_jax.compiler.llvm.planning_layout import PlanningLayout
from qgap_jax.compiler.passes.normal_pairs import extract_normals
from qgap_jax.compiler.passes.shared_samples import extract_shared_samples
from qgap_jax.compiler.variables import LANE_CONSTANT_KINDS, TableRole, Variable
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.utils.alignment import allocate_aligned

_MIN_BLOCK_SIZE = 16  # the lanes of a full block
_MIN_BLOCK_VISITS = 128  # approximately, in one episode of a full block
_PLANNING_BLOCK_BYTES = 2**16  # the records of a block of planning lanes, which stay in the cache
_OVERREAD_BYTES = 4 * WORD_BYTES  # the load of a run of words may extend past the last record

_compile_lock = threading.Lock()


class LLVMBackend(Backend):
    """Runs any but an episode agent on a CPU core, as one kernel that LLVM compiles."""

    name = "cpu-kernel"
    gpu = False
    has_dynamic_batch_size = True

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        super().__init__(lane, abstract_state)
        self.executable = LLVMExecutable(lane, abstract_state)

    def compile(self, batch_size: int, local_instance_count: int) -> "LLVMExecutable":
        return self.executable


class LLVMExecutable:
    """The `Executable` of a lane, which serves any number of lanes and instances.

    Attributes:
        layout: the locations of the lane's tables in a record.
        source: the kernel's LLVM IR.
        arguments: the kernel's arguments, as in `LLVMKernel`.
        scratch_bytes: the size of the kernel's scratch memory.
        max_block_size: the largest number of lanes that the kernel interleaves.
        accumulators: the variable of each accumulator, by its name in the state.
        total_names: the curves that the kernel records, in order.
    """

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        lowered = lower_lane(lane, abstract_state)
        self.max_block_size = max(_MIN_BLOCK_SIZE, _MIN_BLOCK_VISITS // lane.task.horizon)
        self.layout: Layout
        if lowered.planning is None:
            self.layout = CPULayout(lowered)
        else:
            lowered, samplers = extract_shared_samples(lowered)
            lowered, normals = extract_normals(lowered)
            self.layout = PlanningLayout(lowered, samplers, normals, get_vector_width())
            if Stage.REFRESH_PAIR not in lowered.functions:  # each episode reads the whole record
                cached_lane_count = _PLANNING_BLOCK_BYTES // self.layout.lane_bytes
                self.max_block_size = max(1, min(self.max_block_size, cached_lane_count))
        kernel = generate_kernel(lowered, self.layout, self.max_block_size, get_vector_width())
        self.source = kernel.source
        self.arguments = kernel.arguments
        self.scratch_bytes = kernel.scratch_bytes
        self.accumulators = lowered.accumulators
        self.total_names = list(lowered.totals)

    def list_aot_functions(self) -> list[AOTFunction]:
        """Return no functions, because the kernel does not use JAX."""
        return []

    def load(self, lane_inputs: LaneInputs, state: Arrays | None, worker: int) -> "CPULaneBatch":
        """See `Executable.load`."""
        return CPULaneBatch(self, lane_inputs, state)


class CPULaneBatch:
    """A `LaneBatch` whose records are in host memory, where the kernel updates them in place.

    Args:
        executable: the kernel.
        lane_inputs: the hyperparameters, seeds and instances of n lanes.
        state: arrays of shape (n, ...), which are copied, or None for the initial state.
    """

    def __init__(
        self, executable: LLVMExecutable, lane_inputs: LaneInputs, state: Arrays | None
    ) -> None:
        self._executable = executable
        with _compile_lock:
            self._kernel_function = compile_kernel(executable.source)
        layout = executable.layout
        lane_count = len(lane_inputs.seeds)
        self._needs_init = state is None

        dummy_lane_offset = lane_count * layout.lane_bytes  # its record follows the real ones
        memory = allocate_aligned((dummy_lane_offset + layout.lane_bytes + _OVERREAD_BYTES,))
        self._records = memory[:dummy_lane_offset].view(np.uint64).reshape(lane_count, -1)
        self._accumulators = {
            name: np.zeros((lane_count, layout.shape[0]), variable.dtype)
            for name, variable in executable.accumulators.items()
        }
        if state is not None:
            layout.pack_tables(state, self._records)
            for name, array in self._accumulators.items():
                array[...] = state[name]

        block_count = math.ceil(lane_count / executable.max_block_size)
        # An array is passed by its address, and this dictionary keeps it alive.
        self._arguments: dict[KernelArgument, np.ndarray | int] = {
            ControlArgument.LANE_COUNT: lane_count,
            ControlArgument.BLOCK_SIZE: math.ceil(lane_count / block_count),  # for equal blocks
            ControlArgument.SCRATCH: allocate_aligned((executable.scratch_bytes,)),
            RECORDS: memory,
            DUMMY_LANE_OFFSET: dummy_lane_offset,
        }
        for name, variable in executable.accumulators.items():
            self._arguments[variable] = self._accumulators[name]
        self._arguments |= _collect_read_only_arguments(executable, lane_inputs)

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """See `LaneBatch.run_episodes`."""
        names = self._executable.total_names
        totals = np.empty((len(sync_episodes), len(names), len(self._records)))
        arguments = self._arguments | {
            ControlArgument.NEEDS_INIT: self._needs_init,
            ControlArgument.SYNC_COUNT: len(sync_episodes),
            ControlArgument.EPISODE_BOUNDS: np.array([start_episode, *sync_episodes], np.int64),
            ControlArgument.TOTALS: totals,
        }
        values = [arguments[argument] for argument in self._executable.arguments]
        words = np.array(
            [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values],
            np.uint64,
        )
        self._kernel_function(words.ctypes.data)
        self._needs_init = False
        return {name: totals[:, i] for i, name in enumerate(names)}

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        """See `LaneBatch.get_state`."""
        if self._needs_init:
            self.run_episodes(0, [0])  # only initializes the records
        accumulators = {name: array.copy() for name, array in self._accumulators.items()}
        return self._executable.layout.unpack_tables(self._records, names) | accumulators


def get_vector_width() -> int:
    """Return the number of visits in a vector: 8 with AVX-512, and otherwise 4."""
    return 8 if llvm.get_host_cpu_features().get("avx512f") else 4


def create_target_machine() -> llvm.TargetMachine:
    """Return LLVM's code generator for the host's processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        opt=2,
        reloc="pic",
        # With the small model, a call of a library function may be out of range on Apple silicon.
        codemodel="jitdefault" if sys.platform == "darwin" else "small",
    )


@functools.lru_cache(maxsize=64)
def compile_kernel(source: str) -> Callable[[int], None]:
    """Compile a kernel to machine code.

    LLVM only selects instructions and allocates registers. Its optimiser would take more time than
    it saves.

    Args:
        source: a module in LLVM IR that defines the function `KERNEL_NAME`.

    Returns:
        That function. It takes the address of its arguments, and releases the GIL while it runs.
    """
    # The addresses of library functions, such as pow, need writable memory. llvmlite aborts unless
    # that was reserved, and reserves a page of it only if the module has a variable.
    context = llvm.create_context()
    module = llvm.parse_assembly(f"{source}\n@reserve = global i64 1", context)
    module.verify()
    # The small code model needs constants near the code, where llvmlite's memory manager puts them.
    engine = llvm.create_mcjit_compiler(module, create_target_machine(), use_lmm=True)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(engine.get_function_address(KERNEL_NAME))
    weakref.finalize(function, _free_machine_code, engine, context).atexit = False  # type: ignore[misc]
    return function


def _free_machine_code(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    """Free `engine` before `context`. The garbage collector would free them in any order."""
    engine.close()
    context.close()


def _collect_read_only_arguments(
    executable: LLVMExecutable, lane_inputs: LaneInputs
) -> dict[KernelArgument, np.ndarray]:
    """Return a contiguous array for each lane constant and read-only buffer of the kernel."""
    arrays: dict[KernelArgument, np.ndarray] = {}
    for argument in executable.arguments:
        if not isinstance(argument, Variable):
            continue
        if argument.kind in LANE_CONSTANT_KINDS:
            arrays[argument] = get_lane_constant(argument, lane_inputs)
        elif argument.buffer is not None:
            data = get_read_only_data(argument.buffer, lane_inputs)
            if argument.buffer.role is TableRole.FEATURES:
                assert isinstance(executable.layout, PlanningLayout)
                data = executable.layout.tile_features(argument.buffer, data)
            arrays[argument] = np.ascontiguousarray(data)
    return arrays
