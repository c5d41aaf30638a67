"""The plan of a job: its device, each family's backend and batch size, and its memory needs."""

import dataclasses
import functools
import math
import warnings

import jax
import numpy as np

from qgap_jax.backends.base import Backend
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.backends.recording import RecordingExecutable
from qgap_jax.backends.xla import XLABackend
from qgap_jax.lane import state_arrays
from qgap_jax.lane.environment import Environment, build_environment
from qgap_jax.lane.state_arrays import LaneInputs
from qgap_jax.mdp.solution import solve_instances
from qgap_jax.results import dataset, provenance
from qgap_jax.runner import agent_warnings, cost_model
from qgap_jax.runner.executable_cache import FamilyExecutables, get_family_executables
from qgap_jax.runner.job import AgentFamily, Job
from qgap_jax.utils import devices, resources, validation

# Copies of a work item's state during a chunk: the input, the backend's, and the output.
_STATE_COPIES = 3
# Work items in progress for each core. They alternate, so that all finish at about the same time.
_ACTIVE_ITEMS_PER_CORE = 4
_NEGLIGIBLE_BYTES = 10**7  # assumed to be available, without a query of the operating system
_MAX_BATCH_BYTES = 2**33  # so that indices fit in 32 bits


@dataclasses.dataclass
class FamilyPlan:
    """How the lanes of one agent family are run.

    Attributes:
        family: the agents.
        executables: the family's entry in the executable cache.
        max_lane_count: the maximum number of lanes in a work item.
        batch_size: the batch size of the executable, which is at least `max_lane_count`.
        local_instance_count: the number of MDP instances in a lane batch's environment.
        peak_item_bytes: the memory of a running work item, with its environment and its totals.
        uses_fallback: whether a worker had to replace the selected backend with the portable one.
    """

    family: AgentFamily
    executables: FamilyExecutables
    max_lane_count: int
    batch_size: int
    local_instance_count: int
    peak_item_bytes: int
    uses_fallback: bool = False

    @property
    def backend(self) -> Backend:
        """The selected backend."""
        return self.executables.backend

    @property
    def backend_name(self) -> str:
        """The name of the backend that the workers actually use."""
        return PortableBackend.name if self.uses_fallback else self.backend.name

    @functools.cached_property
    def executable(self) -> RecordingExecutable:
        """The executable for all of the family's work items, which is traced on first use."""
        return self.executables.get_executable(self.batch_size, self.local_instance_count)

    def record_fallback(self, reason: str | None) -> None:
        """Warn once that a worker uses the portable backend for `reason`, unless that is None."""
        if reason and not self.uses_fallback:
            self.uses_fallback = True
            message = agent_warnings.format_fallback_warning(self.family, self.backend_name, reason)
            warnings.warn(message, stacklevel=2)


@dataclasses.dataclass
class Plan:
    """How a job is run.

    Attributes:
        job: what is run.
        environment: all instances of the MDP, as the arrays that lanes read.
        gap: the suboptimality gaps, shape (instances, H, S, A); NaN for an unavailable action.
        gpu: whether the lanes run on GPUs.
        keep_states: whether the states of finished lanes are retained, for checkpoints.
        family_plans: one for each of `job.families`.
        curve_names: the names of the recorded curves.
        table_names: the names of the recorded final tables.
        worker_count: the number of work items that run concurrently.
        max_active_items: the maximum number of work items that have started and not finished.
        max_items_in_memory: the largest `max_active_items` for which there is enough memory.
        peak_bytes: the estimated peak memory of the run.
    """

    job: Job
    environment: Environment
    gap: np.ndarray
    gpu: bool
    keep_states: bool
    family_plans: list[FamilyPlan]
    curve_names: list[str]
    table_names: list[str]
    worker_count: int
    max_active_items: int
    max_items_in_memory: int
    peak_bytes: int

    @property
    def device(self) -> str:
        """The kind of device: "cpu" or "gpu"."""
        return "gpu" if self.gpu else "cpu"

    def describe_backends(self) -> str:
        """Return the backend's name or, if there are several, each name with its algorithms."""
        algorithms: dict[str, list[str]] = {}
        for family_plan in self.family_plans:
            names = algorithms.setdefault(family_plan.backend_name, [])
            if family_plan.family.template.name not in names:
                names.append(family_plan.family.template.name)
        if len(algorithms) == 1:
            return next(iter(algorithms))
        return "; ".join(f"{backend} ({', '.join(names)})" for backend, names in algorithms.items())

    def make_lane_inputs(self, family_plan: FamilyPlan, lane_indices: np.ndarray) -> LaneInputs:
        """Collect the inputs of one lane batch.

        Args:
            family_plan: the plan of the lanes' family.
            lane_indices: the lanes' indices in the job, shape (n,), sorted by instance.

        Returns:
            The inputs, whose environment has `family_plan.local_instance_count` instances.
        """
        _, instances, seed_indices = np.unravel_index(lane_indices, self.job.shape)
        environment, local_instances = self._select_instances(
            instances, family_plan.local_instance_count
        )
        return LaneInputs(
            hyperparameters=self.get_hyperparameters(lane_indices),
            seeds=self.job.seeds[seed_indices].astype(np.uint64),
            instances=instances.astype(np.uint64),
            local_instances=local_instances.astype(np.int32),
            environment=environment,
        )

    def _select_instances(
        self, instances: np.ndarray, local_instance_count: int
    ) -> tuple[Environment, np.ndarray]:
        """Return an environment that contains the sorted `instances`, and their indices in it."""
        instance_count = self.job.mdp.instances
        if local_instance_count == instance_count:
            return self.environment, instances
        start = min(instances[0], instance_count - local_instance_count)
        stop = start + local_instance_count
        if instances[-1] < stop:  # a slice needs no copy
            environment = jax.tree.map(lambda array: array[start:stop], self.environment)
            return environment, instances - start
        padded_instances = state_arrays.pad_batch(instances, local_instance_count)
        environment = jax.tree.map(lambda array: array[padded_instances], self.environment)
        return environment, np.arange(len(instances))

    def get_hyperparameters(self, lane_indices: np.ndarray) -> np.ndarray:
        """Return the m scalar hyperparameters of n lanes of one family, with shape (n, m)."""
        agent_indices, rows = np.unique(
            lane_indices // self.job.lanes_per_agent, return_inverse=True
        )
        agents = [self.job.agents[index] for index in agent_indices]
        values = [state_arrays.get_scalar_hyperparameters(agent) for agent in agents]
        return np.array(values, np.float64)[rows]


def make_plan(
    job: Job,
    device: str = "cpu",
    workers: int | None = None,
    *,
    remote: bool = False,
    keep_states: bool = False,
    core_fraction: float = 1.0,
    alternative_plan: Plan | None = None,
) -> Plan:
    """Solve the MDP, select each family's backend, and size the lane batches to fit in memory.

    Args:
        job: what to run.
        device: "cpu" or "gpu".
        workers: the number of cores, or of remote workers. The default is all local cores.
        remote: whether the workers are other processes.
        keep_states: whether to retain the states of finished lanes, for checkpoints.
        core_fraction: the job's fraction of the cores, if other jobs run concurrently.
        alternative_plan: the job's plan for the other device, whose environment is reused.

    Returns:
        The plan.

    Raises:
        MemoryError: if the job cannot fit in memory. This is checked before any long computation.
        ValueError: if there is no GPU for `device="gpu"`, or if probes' names collide.
    """
    gpu = device == "gpu"
    if gpu and not remote:
        devices.get_device(gpu=True)  # raises if there is none
    if workers is None:
        core_count = resources.count_cores()
    else:
        core_count = validation.validate_integer("workers", workers)
    if not gpu:
        device_count = core_count
    elif remote:
        device_count = workers or 1
    else:
        device_count = len(devices.list_gpus())

    if alternative_plan is None:
        agent_warnings.warn_if_pooling_is_invalid(job)
        environment, gap = _prepare_mdp(job, keep_states, thread_count=1 if remote else core_count)
    else:
        environment, gap = alternative_plan.environment, alternative_plan.gap
    cache_entries = [
        (family, get_family_executables(job.config, family, environment, gpu))
        for family in job.families
    ]
    _warn_once_per_family(cache_entries)

    state_bytes = sum(
        executables.backend.lane_bytes * job.count_lanes(family)
        for family, executables in cache_entries
    )
    environment_bytes = sum(array.nbytes for array in environment if array is not None)
    max_needed_bytes = _STATE_COPIES * state_bytes + environment_bytes * job.lanes_per_agent
    available_bytes, device_bytes = _compute_memory_budget(
        max_needed_bytes, device_count, gpu, remote
    )

    family_plans = [
        _plan_family(
            job,
            family,
            executables,
            device_count=device_count if gpu else device_count * core_fraction,
            device_bytes=device_bytes,
            environment_bytes=environment_bytes,
        )
        for family, executables in cache_entries
    ]

    item_bytes = _STATE_COPIES * max(
        family_plan.backend.lane_bytes * family_plan.max_lane_count for family_plan in family_plans
    )
    worker_count = max(1, min(device_count, device_bytes * device_count // item_bytes))
    if gpu and not remote:
        peak_item_bytes = max(family_plan.peak_item_bytes for family_plan in family_plans)
        worker_count *= max(1, min(cost_model.STREAMS_PER_GPU, device_bytes // peak_item_bytes))
    items_per_worker = 1 if gpu or remote else _ACTIVE_ITEMS_PER_CORE
    max_items_in_memory = max(worker_count, available_bytes // 4 // item_bytes)

    curve_names, table_names = _list_recorded_names(job, family_plans)
    working_bytes = min(item_bytes * worker_count, _STATE_COPIES * state_bytes)
    if keep_states:
        working_bytes += 2 * state_bytes
    run_bytes = working_bytes + _count_result_bytes(job, len(curve_names), len(table_names))
    _check_memory(job, run_bytes, bool(table_names), keep_states)
    return Plan(
        job=job,
        environment=environment,
        gap=gap,
        gpu=gpu,
        keep_states=keep_states,
        family_plans=family_plans,
        curve_names=curve_names,
        table_names=table_names,
        worker_count=worker_count,
        max_active_items=min(items_per_worker * worker_count, max_items_in_memory),
        max_items_in_memory=max_items_in_memory,
        peak_bytes=environment_bytes + run_bytes,
    )


def _prepare_mdp(job: Job, keep_states: bool, thread_count: int) -> tuple[Environment, np.ndarray]:
    """Solve the MDP, if there is enough memory, and return its environment and its gaps."""
    mdp = job.mdp
    state_action_count = math.prod(job.task.shape)
    max_array_size = max(state_action_count, mdp.probabilities[0].size)
    # Kernels index an instance's arrays with 32 bits.
    validation.validate_integer("the size of an instance's tables", max_array_size, maximum=2**31)

    # About three arrays of the size of the transitions, and five float64 (H, S, A) tables.
    solution_bytes = 3 * mdp.probabilities.nbytes + 5 * 8 * mdp.instances * state_action_count
    has_visits = job.record_options.visits
    min_result_bytes = _count_result_bytes(job, curve_count=1, table_count=int(has_visits))
    _check_memory(job, solution_bytes + min_result_bytes, has_visits, keep_states)

    solution = solve_instances(mdp, thread_count)
    environment = build_environment(
        mdp,
        solution,
        job.regret,
        has_probes=bool(job.record_options.probes),
        thread_count=thread_count,
        records_suboptimality=job.record_options.records_suboptimality,
    )
    return environment, solution.gap


def _warn_once_per_family(cache_entries: list[tuple[AgentFamily, FamilyExecutables]]) -> None:
    messages = []
    for family, executables in cache_entries:
        if not executables.has_warned:
            messages += agent_warnings.list_warnings(family, executables.backend)
            executables.has_warned = True
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=2)


def _compute_memory_budget(
    max_needed_bytes: int, device_count: int, gpu: bool, remote: bool
) -> tuple[int, int]:
    """Return the available memory, and the part of it for one core, GPU or remote worker."""
    if gpu or max_needed_bytes > _NEGLIGIBLE_BYTES:
        available_bytes = resources.get_available_memory()
    else:
        available_bytes = 2 * device_count * _NEGLIGIBLE_BYTES
    # Lane batches may use half of the memory. A remote worker is assumed to have as much as here.
    device_bytes = available_bytes // 2 // (1 if remote else device_count)
    if gpu:  # a quarter of JAX's memory pool also fits outside that pool
        device_bytes = min(device_bytes, devices.get_gpu_memory() // 4)
    return available_bytes, device_bytes


def _plan_family(
    job: Job,
    family: AgentFamily,
    executables: FamilyExecutables,
    device_count: float,
    device_bytes: int,
    environment_bytes: int,
) -> FamilyPlan:
    """Size a family's lane batches, given the job's cores or GPUs and the memory of each."""
    backend = executables.backend
    lane_count = job.count_lanes(family)
    overhead_bytes = 0  # the memory of one lane, besides its state
    if job.mdp.instances > 1:  # each lane may need a copy of its instance
        overhead_bytes += environment_bytes // job.mdp.instances
    if backend.gpu:  # the totals are stored on the device
        overhead_bytes += 8 * len(job.record_episodes) * len(job.record_options.total_names)
    peak_lane_bytes = _STATE_COPIES * backend.lane_bytes + overhead_bytes
    size_limit = max(1, min(device_bytes, _MAX_BATCH_BYTES) // peak_lane_bytes)

    lane_bytes = backend.lane_bytes + overhead_bytes
    if backend.gpu:
        if not isinstance(backend, PortableBackend):
            size_limit = min(size_limit, cost_model.get_max_gpu_batch_size(backend.lane_bytes))
        max_lane_count = cost_model.choose_batch_size(lane_count, int(device_count), size_limit)
    elif backend.has_dynamic_batch_size or backend.lane.is_step_agent:
        size_limit = min(size_limit, cost_model.get_max_cpu_batch_size(family.template, lane_bytes))
        if isinstance(backend, XLABackend):
            size_limit = min(size_limit, cost_model.MAX_XLA_BATCH_SIZE)
        core_count = cost_model.allocate_cores(job, family, device_count)
        max_lane_count = cost_model.choose_batch_size(lane_count, core_count, size_limit)
    else:  # under `vmap`, the order of an episode agent's sums may depend on the batch size
        max_lane_count = 1

    batch_size = max_lane_count
    has_probe_functions = job.record_options.probes or job.record_options.policy
    # Padding costs such a backend no time, but probe functions would evaluate it.
    if backend.has_dynamic_batch_size and not has_probe_functions:
        batch_size = cost_model.round_up_batch_size(max_lane_count, lane_bytes)
    return FamilyPlan(
        family=family,
        executables=executables,
        max_lane_count=max_lane_count,
        batch_size=batch_size,
        local_instance_count=min(batch_size, job.mdp.instances),
        peak_item_bytes=max_lane_count * peak_lane_bytes,
    )


def _list_recorded_names(job: Job, family_plans: list[FamilyPlan]) -> tuple[list[str], list[str]]:
    """Return the names of the curves and of the final tables. Raise if a probe reuses a name."""
    options = job.record_options
    curve_names = list(options.total_names)
    table_names = ["visits"] if options.visits else []
    reserved_names = {*dataset.RESERVED_NAMES, *curve_names, *table_names}
    if options.policy:
        table_names.append("policy")
        reserved_names |= {"policy", "policy_value"}
    if not options.probes:
        return curve_names, table_names

    def add_probe_names(probe_names: list[str], names: list[str], other_names: list[str]) -> None:
        for name in probe_names:
            if name in reserved_names or name in other_names:
                raise ValueError(
                    f"The probe output name {name!r} is already in use in the result. Rename it."
                )
            if name not in names:
                names.append(name)

    for family_plan in family_plans:
        # An executable lists the totals and the policy before the probes' outputs.
        executable = family_plan.executable
        total_count = len(family_plan.backend.abstract_state.tally.totals)
        add_probe_names(executable.curve_names[total_count:], curve_names, table_names)
        add_probe_names(executable.table_names[int(options.policy) :], table_names, curve_names)
    return curve_names, table_names


def _count_result_bytes(job: Job, curve_count: int, table_count: int) -> int:
    values_per_lane = (
        curve_count * len(job.record_episodes)
        + table_count * math.prod(job.task.shape)
        + len(provenance.COMPONENTS)
    )
    return 8 * job.lane_count * values_per_lane


def _check_memory(job: Job, byte_count: int, has_tables: bool, keep_states: bool) -> None:
    """Raise `MemoryError`, with the remedies that apply, unless `byte_count` bytes are free."""
    remedy = "use fewer seeds, instances or agents at a time, or a smaller MDP"
    if has_tables:
        remedy += '; record=["regret"] stores no tables'
    if keep_states:
        remedy += "; a run without checkpoints stores only the states of the running lanes"
    validation.check_memory(byte_count, f"this run of {job.lane_count:,} lanes", remedy)
