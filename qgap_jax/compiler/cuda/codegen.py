"""Generates a kernel's source: the record's layout, the lane's functions, and the template."""

import importlib.resources
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qgap_jax.compiler import ir
from qgap_jax.compiler.cuda import staging
from qgap_jax.compiler.cuda.emitter import PRELUDE, CppEmitter, format_read_only_load, format_type
from qgap_jax.compiler.cuda.layout import CUDALayout, Placement, get_table_macro, order_pair_axes
from qgap_jax.compiler.cuda.planning_functions import make_scratch_tables
from qgap_jax.compiler.cuda.staging import DeviceFunction
from qgap_jax.compiler.function import IndexedFunction
from qgap_jax.compiler.ir import BOOL, Op
from qgap_jax.compiler.lane_inputs import get_read_only_data
from qgap_jax.compiler.lane_lowering import LoweredLane, Stage
from qgap_jax.compiler.variables import (
    LANE_CONSTANT_KINDS,
    Buffer,
    MemorySpace,
    TableRole,
    Variable,
    VariableKind,
)
from qgap_jax.lane.state_arrays import LaneInputs

MAX_WARPS = 4  # in a block
WARP_SIZE = 32  # threads
_MIN_PARALLEL_ROLLOUT_HORIZON = 8  # a shorter episode is rolled out faster step by step
_MAX_BATCHED_NODES = 600  # in the backups that one thread interleaves
_TEMPLATE_FILES = ("lane_threads.cu", "planning_loops.cu", "kernel_template.cu")

# In a lane's row of inputs, these follow the addresses of the read-only buffers, and precede the
# hyperparameters.
_ID_KINDS = (VariableKind.SEED, VariableKind.INSTANCE, VariableKind.LOCAL_INSTANCE)


class _Parameter(NamedTuple):
    """The C++ parameter that carries the variables of one kind."""

    type_name: str
    name: str
    is_struct: bool = True  # with a member for each variable


_PARAMETERS = {
    VariableKind.STEP: _Parameter("i32", "h", is_struct=False),
    VariableKind.STATE: _Parameter("i32", "s", is_struct=False),
    VariableKind.ACTION: _Parameter("i32", "a", is_struct=False),
    VariableKind.PAIR: _Parameter("i32", "pair", is_struct=False),
    VariableKind.ITERATION: _Parameter("i32", "iteration", is_struct=False),
    VariableKind.FEATURE: _Parameter("i32", "feature", is_struct=False),
    VariableKind.EPISODE: _Parameter("i64", "episode", is_struct=False),
    VariableKind.SUBOPTIMALITY: _Parameter("f64", "suboptimality", is_struct=False),
    VariableKind.ACCUMULATOR: _Parameter("Accumulators", "accumulators"),
    VariableKind.CARRY: _Parameter("Carry", "carry"),
    VariableKind.TRANSITION: _Parameter("Transition", "transition"),
    VariableKind.NEXT_CARRY: _Parameter("Transition", "transition"),
    VariableKind.BOOTSTRAP: _Parameter("Bootstrap", "bootstrap"),
    VariableKind.INVARIANT: _Parameter("Invariants", "invariants"),
    VariableKind.NOISE: _Parameter("Noise", "noise"),
    VariableKind.INTERMEDIATE: _Parameter("Intermediates", "intermediates"),
}
_STRUCT_TYPES = {parameter.type_name for parameter in _PARAMETERS.values() if parameter.is_struct}


class KernelSource:
    """The layout-independent part of the kernel of the lane `lowered`.

    It contains no nodes, so it can be pickled.

    Attributes:
        shape: (H, S, A).
        planning: None unless the agent plans.
        feature_count: d for a linear agent, and otherwise None.
        tables: the lane's logical buffers, by name.
        evaluates_policy: whether the kernel evaluates the policy in every episode.
        has_parallel_rollout: whether a lane's threads may run their steps at the same time.
        min_resident_warps: the number of warps for which a multiprocessor has enough registers.
        total_names: the names of the curves that the kernel writes, in order.
        is_bit_exact: whether it calls no math library, and so matches the CPU kernel bit for bit.
    """

    def __init__(self, lowered: LoweredLane) -> None:
        builder = _SourceBuilder(lowered)
        self.shape = lowered.shape
        self.planning = lowered.planning
        self.feature_count = lowered.regression[0].feature_count if lowered.regression else None
        self.tables = lowered.tables
        self.evaluates_policy = Stage.SUBOPTIMALITY in lowered.functions
        self.has_parallel_rollout = builder.has_parallel_rollout
        self.min_resident_warps = MAX_WARPS * builder.choose_min_blocks()
        self.total_names = list(lowered.totals)
        self.is_bit_exact = not any(node.op is Op.CALL for node in builder.nodes)
        self._scratch_tables = builder.scratch_tables
        self._accumulators = lowered.accumulators
        self._read_only_buffers = builder.read_only_buffers
        self._definitions = builder.generate_definitions()

    @property
    def min_threads_per_lane(self) -> int:
        """The fewest threads that run a lane's steps in the fewest slots."""
        horizon = self.shape[0]
        return math.ceil(horizon / math.ceil(horizon / WARP_SIZE))

    @property
    def max_count_increment(self) -> int:
        """The most that one episode adds to a count: H if the steps are pooled, and otherwise 1."""
        is_pooled = self.planning is not None and self.planning.is_pooled
        return self.shape[0] if is_pooled else 1

    def make_layout(
        self, placement: Placement, use_64bit_counts: bool, threads_per_lane: int | None = None
    ) -> CUDALayout:
        """Return a `CUDALayout` with these arguments, by default with `min_threads_per_lane`."""
        return CUDALayout(
            shape=self.shape,
            tables=self.tables,
            scratch_tables=self._scratch_tables,
            accumulators=self._accumulators,
            evaluates_policy=self.evaluates_policy,
            placement=placement,
            use_64bit_counts=use_64bit_counts,
            threads_per_lane=threads_per_lane or self.min_threads_per_lane,
        )

    def generate_source(self, layout: CUDALayout) -> str:
        """Return the complete CUDA C++ source, for records with `layout`."""
        directory = importlib.resources.files(__package__)
        template = [directory.joinpath(name).read_text() for name in _TEMPLATE_FILES]
        return "\n".join([PRELUDE, layout.declarations, self._definitions, *template])

    def pack_inputs(
        self, lane_inputs: LaneInputs, upload: Callable[[np.ndarray], int]
    ) -> np.ndarray:
        """Upload the read-only buffers, and return the words that the kernel's `make_lane` reads.

        Args:
            lane_inputs: the hyperparameters, seeds and instances of n lanes.
            upload: copies an array to the device, and returns its address there.

        Returns:
            A uint64 array with one row for each lane.
        """
        local_instances = np.asarray(lane_inputs.local_instances, np.uint64)
        addresses = []
        for buffer in self._read_only_buffers:
            data = get_read_only_data(buffer, lane_inputs)
            if buffer.role is TableRole.FEATURES:
                data = np.ascontiguousarray(data.transpose(order_pair_axes(buffer)))
            # Each lane receives the address of its own instance.
            is_per_instance = buffer.space is MemorySpace.ENVIRONMENT
            instance_bytes = data.nbytes // len(data) if is_per_instance else 0
            addresses.append(upload(data) + local_instances * instance_bytes)
        seeds = np.asarray(lane_inputs.seeds, np.uint64)
        instances = np.asarray(lane_inputs.instances, np.uint64)
        hyperparameters = np.array(lane_inputs.hyperparameters, np.float64).view(np.uint64)
        return np.column_stack([*addresses, seeds, instances, local_instances, hyperparameters])


class _SourceBuilder:
    """Generates the constants, structs and functions that the template uses.

    Attributes:
        nodes: the nodes of all the device functions.
        read_only_buffers: the environment's and the constant buffers that they load.
        scratch_tables: the buffers, by name, through which a plan's functions exchange values.
        has_parallel_rollout: see `KernelSource`.
    """

    def __init__(self, lowered: LoweredLane) -> None:
        self._lowered = lowered
        self._bodies = staging.split_stages(lowered)
        roots = [root for body in self._bodies.values() for root in body.roots]
        self.nodes = ir.topological_sort(roots)
        buffers = dict.fromkeys(node.buffer for node in self.nodes if node.op is Op.LOAD)
        self.read_only_buffers = [buffer for buffer in buffers if not buffer.space.is_mutable]
        self.scratch_tables = {table.name: table for table in make_scratch_tables(lowered).values()}
        self._tables = lowered.tables | self.scratch_tables
        self.has_parallel_rollout = lowered.shape[0] >= _MIN_PARALLEL_ROLLOUT_HORIZON

    def generate_definitions(self) -> str:
        """Return the text that belongs between the layout's declarations and the template."""
        struct_functions = (
            staging.INVARIANTS,
            staging.RESET,
            staging.NOISE,
            staging.ROLLOUT,
            staging.PREPARE_BOOTSTRAP if self._lowered.planning is None else staging.BACKUP,
            staging.BOOTSTRAP,
        )
        definitions = [
            *self._define_constants(),
            *self._define_planning_constants(),
            *self._define_federation_constants(),
            self._define_lane(),
            *(self._define_result_struct(function) for function in struct_functions),
            self._define_get_next_carry(),
            self._define_get_total(),
            self._define_shuffle(staging.NOISE),
        ]
        for function in (staging.RESET, staging.BOOTSTRAP):  # their structs reach a fixed point
            if function in self._bodies:
                definitions.append(self._define_shuffle(function))
                definitions.append(self._define_structs_differ(function))
        for function, body in self._bodies.items():
            definitions.append(self._define_function(function, body))
        return "\n".join(definitions) + "\n"

    def _define_constants(self) -> list[str]:
        lowered = self._lowered
        horizon, state_count, _ = lowered.shape
        return [
            f"enum {{ H = {horizon}, S = {state_count}, TOTAL_COUNT = {len(lowered.totals)} }};",
            "#define ALL_THREADS 0xffffffffu",
            f"#define MAX_WARPS {MAX_WARPS}",
            f"#define MIN_BLOCKS {self.choose_min_blocks()}",
            f"#define HAS_PARALLEL_ROLLOUT {int(self.has_parallel_rollout)}",
            f"#define HAS_BOOTSTRAP {int(staging.BOOTSTRAP in self._bodies)}",
            f"#define EVALUATES_POLICY {int(staging.SUBOPTIMALITY in self._bodies)}",
            f"#define STATE_MEMBER {lowered.carry_state.name}",
            f"#define ERROR_FLAGS_MEMBER {lowered.error_flags.name}",
        ]

    def _define_planning_constants(self) -> list[str]:
        planning = self._lowered.planning
        if planning is None:
            return ["#define PLANS 0", "#define IS_POOLED 0"]
        batch_size = max(1, _MAX_BATCHED_NODES // len(self._bodies[staging.BACKUP].list_nodes()))
        probes_read_q = any(
            node.op is Op.LOAD and node.buffer.role is TableRole.Q for node in self.nodes
        )
        lines = [
            f"enum {{ A = {self._lowered.shape[2]}, MAX_BATCH_SIZE = {batch_size} }};",
            "#define PLANS 1",
            f"#define IS_POOLED {int(planning.is_pooled)}",
            f"#define PROBES_READ_Q {int(probes_read_q)}",
        ]
        if planning.switch_count is not None:
            lines.append(f"#define SWITCH_COUNT_MEMBER {planning.switch_count.name}")
        if planning.should_refresh is not None:
            lines.append(f"#define SHOULD_REFRESH_MEMBER {planning.should_refresh.name}")
        if loops := self._lowered.regression:
            calls = " ".join(f"RUN({loop.name}, {loop.iteration_count})" for loop in loops)
            lines.append(f"#define FEATURE_COUNT {loops[0].feature_count}")
            lines.append(f"#define FOR_EACH_REGRESSION_LOOP(RUN) {calls}")
        return lines

    def _define_federation_constants(self) -> list[str]:
        federation = self._lowered.federation
        if federation is None:
            return []
        return [
            f"#define CLIENT_COUNT {federation.client_count}",
            f"#define SHOULD_END_MEMBER {federation.should_end.name}",
        ]

    def choose_min_blocks(self) -> int:
        """Return how many full blocks a multiprocessor must hold, which limits the registers."""
        if self._lowered.planning is not None:
            return 2  # with fewer registers, the backups spill
        updates = [key for key in (staging.UPDATE, staging.AGGREGATE) if key in self._bodies]
        node_count = max(len(self._bodies[key].list_nodes()) for key in updates)
        if node_count < 160:
            return 6  # 80 registers for each thread
        if node_count < 450:
            return 4  # 128 registers
        return 2  # 255 registers

    def _define_lane(self) -> str:
        """Define the struct that all the lane's functions take, and the function that fills it."""
        initializers = {
            "SharedPart& shared_part": "shared_part",
            "GlobalPart& global_part": "global_part",
        }
        for node in self.nodes:
            if node.op is Op.INPUT and node.variable.kind in LANE_CONSTANT_KINDS:
                declaration = f"{format_type(node.dtype)} {node.variable.name}"
                initializers[declaration] = self._format_lane_constant(node.variable)
        for i, buffer in enumerate(self.read_only_buffers):
            element_type = "u8" if buffer.dtype == BOOL else format_type(buffer.dtype)
            pointer_type = f"const {element_type}*"
            initializers[f"{pointer_type} read_only_{i}"] = f"({pointer_type})inputs[{i}]"
        return (
            f"struct Lane {{ {'; '.join(initializers)}; }};\n"
            "DEVICE Lane make_lane(SharedPart& shared_part, GlobalPart& global_part, "
            "const u64* inputs) {\n"
            f"  return {{{', '.join(initializers.values())}}};\n}}"
        )

    def _format_lane_constant(self, variable: Variable) -> str:
        """Return the expression that reads `variable` from a row of `KernelSource.pack_inputs`."""
        first_column = len(self.read_only_buffers)
        if variable.kind is VariableKind.HYPERPARAMETER:
            return f"bitcast<f64>(inputs[{first_column + len(_ID_KINDS) + variable.index}])"
        column = first_column + _ID_KINDS.index(variable.kind)
        return f"{format_type(variable.dtype)}(inputs[{column}])"

    def _list_outputs(self, function: DeviceFunction) -> list[Variable]:
        return list(self._bodies[function].outputs) if function in self._bodies else []

    def _define_result_struct(self, function: DeviceFunction) -> str:
        members = " ".join(
            f"{format_type(variable.dtype)} {variable.name};"
            for variable in self._list_outputs(function)
        )
        return f"struct {function.return_type} {{ {members} }};"

    def _define_get_next_carry(self) -> str:
        members = ", ".join(
            _format_input(variable)
            for variable in self._list_outputs(staging.ROLLOUT)
            if variable.kind is VariableKind.NEXT_CARRY
        )
        return f"DEVICE Carry get_next_carry(Transition transition) {{ return {{{members}}}; }}"

    def _define_get_total(self) -> str:
        cases = "".join(
            f"total_index == {i} ? {_format_input(variable)} : "
            for i, variable in enumerate(self._lowered.totals.values())
        )
        header = "DEVICE f64 get_total(Accumulators accumulators, int total_index)"
        return f"{header} {{ return {cases}0; }}"

    def _define_structs_differ(self, function: DeviceFunction) -> str:
        """Define the fixed-point test. It compares bits, so that a NaN equals itself."""
        comparisons = []
        for variable in self._list_outputs(function):
            bitcast = f"bitcast<u{8 * variable.dtype.itemsize}>"
            comparisons.append(f"({bitcast}(a.{variable.name}) != {bitcast}(b.{variable.name}))")
        result = " | ".join(comparisons) if comparisons else "false"
        struct = function.return_type
        return f"DEVICE bool structs_differ({struct} a, {struct} b) {{ return {result}; }}"

    def _define_shuffle(self, function: DeviceFunction) -> str:
        """Define the overload that fetches the result of `function` from another thread."""
        members = []
        for variable in self._list_outputs(function):
            type_name = format_type(variable.dtype)
            shuffled_type = type_name if variable.dtype.itemsize >= 4 else "i32"
            value = f"{shuffled_type}(value.{variable.name})"
            members.append(f"{type_name}(__shfl_sync(ALL_THREADS, {value}, source_thread))")
        struct = function.return_type
        return (
            f"DEVICE {struct} shuffle_struct({struct} value, int source_thread) {{\n"
            f"  return {{{', '.join(members)}}};\n}}"
        )

    def _define_function(self, function: DeviceFunction, body: IndexedFunction) -> str:
        """Define `function`. If it has stores, it calls `should_store` after all its loads."""
        parameters = ["const Lane& lane"]
        for kind in function.parameters:
            parameters.append(f"{_PARAMETERS[kind].type_name} {_PARAMETERS[kind].name}")
        if function.reads_scratch:
            parameters.append(f"const f64* {self._lowered.next_suboptimality.name}")
        prefix = "DEVICE"
        if body.stores:
            prefix = "template <class Predicate> DEVICE"
            parameters.append("Predicate should_store")

        emitter = CppEmitter(_format_input, self._format_element)
        emitter.emit_nodes(staging.list_early_loads(body))
        emitter.emit_nodes(body.roots)
        return "\n".join(
            [
                f"{prefix} {function.return_type} {function.name}({', '.join(parameters)}) {{",
                *emitter.lines,
                *self._format_stores(body, emitter),
                *_format_return(function, body, emitter),
                "}",
            ]
        )

    def _format_stores(self, body: IndexedFunction, emitter: CppEmitter) -> list[str]:
        if not body.stores:
            return []
        lines = []
        for store in body.stores:
            index = [emitter.get_expression(node) for node in store.index]
            element = self._format_element(store.buffer, index)
            condition = emitter.get_expression(store.condition)
            lines.append(f"    if ({condition}) {element} = {emitter.get_expression(store.value)};")
        return ["  if (should_store()) {", *lines, "  }"]

    def _format_element(self, buffer: Buffer, index: Sequence[str]) -> str:
        if buffer.space is MemorySpace.LANE:
            return f"{get_table_macro(self._tables, buffer.name)}({', '.join(index)})"
        if buffer.space is MemorySpace.SCRATCH:
            return f"{buffer.name}[{index[0]}]"
        pointer = f"lane.read_only_{self.read_only_buffers.index(buffer)}"
        axes = list(range(len(index)))
        if buffer.role is TableRole.FEATURES:
            axes = order_pair_axes(buffer)
        if buffer.space is MemorySpace.ENVIRONMENT:  # the pointer is that of the lane's instance
            axes = axes[1:]
        shape = [buffer.shape[axis] for axis in axes]
        return format_read_only_load(pointer, shape, [index[axis] for axis in axes])


def _format_input(variable: Variable) -> str:
    if variable.kind in LANE_CONSTANT_KINDS:
        return f"lane.{variable.name}"
    parameter = _PARAMETERS[variable.kind]
    return f"{parameter.name}.{variable.name}" if parameter.is_struct else parameter.name


def _format_return(
    function: DeviceFunction, body: IndexedFunction, emitter: CppEmitter
) -> list[str]:
    if function.return_type == "void":
        return []
    if function.return_type not in _STRUCT_TYPES:
        (output,) = body.outputs.values()
        return [f"  return {emitter.get_expression(output)};"]
    assignments = [
        f"  result.{variable.name} = {emitter.get_expression(node)};"
        for variable, node in body.outputs.items()
    ]
    return [f"  {function.return_type} result = {{}};", *assignments, "  return result;"]
