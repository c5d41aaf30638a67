"""Steps per second on a GPU, beside a hand-written kernel, plain JAX and the host's cores."""

import functools
import itertools
import math
from unittest import mock

import numpy as np

import qgap_jax as qg
from benchmarks import handwritten_cuda
from benchmarks.textbook import make_textbook_workload
from benchmarks.timing import (
    PAPER_AGENTS,
    make_run_workload,
    measure_seconds,
    print_header,
    print_row,
)
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.backends.cuda.launch_config import choose_launch_config, fit_launch_config
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.runner import cost_model
from qgap_jax.runner.device_selection import plan_on_device
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.job import Job
from qgap_jax.utils import devices, resources
from qgap_jax.utils.jax_config import use_float64

SHAPES = (5, 5, 5), (10, 15, 10)
AGENTS = qg.UCBHoeffding(), qg.RefinedAMB()
LANE_COUNTS = 10, 1000, 16_384, 100_000
PLACEMENTS = "shared", "split", "global"
WARP_SIZE = 32
MIN_CALL_SECONDS = 0.02  # of a call that estimates a rate


def benchmark_gpu():
    """Millions of steps per second: of the kernel, of the alternatives, and of concurrent jobs."""
    gpus = devices.list_gpus()
    if not gpus:
        print("\nNo GPU is available.")
        return
    print(f"\n{len(gpus)} x {gpus[0].device_kind}, and {resources.count_cores()} cores")
    compare_kernels()
    compare_alternatives()
    compare_stream_counts()


def compare_kernels(shapes=SHAPES, lane_counts=LANE_COUNTS, run_seconds=2.0):
    """Time the same episodes in a complete call of `run`, and in each kernel alone on one GPU.

    The hand-written kernel has its fastest layout, and the generated one each memory placement. A
    star marks the placement that `run` selects. All break ties as `ties="first"` does, except in
    the column for the default, random ties.
    """
    run_columns = "run", "run, random ties"
    print_header("(H, S, A)", "Agent", "Lanes", *run_columns, *PLACEMENTS, "Hand-written")
    for shape, agent, lane_count in itertools.product(shapes, AGENTS, lane_counts):
        case = GPUCase(agent, qg.random_mdp(*shape), lane_count)
        episodes = case.count_episodes(case.estimate_kernel_rate(), run_seconds)
        print_row(
            shape,
            agent.name,
            f"{lane_count:,}",
            *(case.measure_run("gpu", episodes, ties) for ties in ("first", "random")),
            *(case.format_kernel_rate(placement, episodes) for placement in PLACEMENTS),
            case.measure_handwritten_kernel(episodes),
        )


def compare_alternatives(shapes=SHAPES, lane_counts=LANE_COUNTS, run_seconds=2.0):
    """Time plain JAX on the GPU and `run` on the host. "auto" is asked about a million episodes."""
    columns = "Portable", "Textbook JAX", "All cores", "auto selects"
    print_header("(H, S, A)", "Agent", "Lanes", *columns)
    for shape, agent, lane_count in itertools.product(shapes, AGENTS, lane_counts):
        case = GPUCase(agent, qg.random_mdp(*shape), lane_count)
        cpu_rate_estimate = case.measure_run("cpu", case.count_episodes(100, 0.5))
        print_row(
            shape,
            agent.name,
            f"{lane_count:,}",
            case.measure_portable_backend(),
            case.measure_textbook(),
            case.measure_run("cpu", case.count_episodes(cpu_rate_estimate, run_seconds)),
            plan_on_device(case.job, "auto", None).device,
        )


def compare_stream_counts(shapes=SHAPES, instance_counts=(1, 10, 100), episodes=200_000):
    """Time the paper's agents in both forms, as `qgap paper` runs them: a job for each shape and
    form, with 10 seeds on each instance."""
    print_header("Kernels", "Lanes of each", "One stream", "Concurrent streams")
    options = ExecutionOptions("gpu", progress=False)

    def measure_jobs(instance_count, episode_count):
        jobs = [
            Job(
                [type(agent)(form=form) for agent in PAPER_AGENTS],
                qg.random_mdp(*shape, instances=instance_count),
                episode_count,
                seeds=10,
                record="regret",
                ties="first",
            )
            for shape, form in itertools.product(shapes, ["printed", "remaining"])
        ]
        seconds = measure_seconds(lambda: list(options.run_jobs(jobs, [None] * len(jobs))))
        step_count = sum(job.lane_count * job.episodes * job.task.horizon for job in jobs)
        return step_count / seconds / 1e6

    for instance_count in instance_counts:
        measure_jobs(instance_count, 1)  # compiles
        with mock.patch.object(cost_model, "STREAMS_PER_GPU", 1):
            sequential_rate = measure_jobs(instance_count, episodes)
        concurrent_rate = measure_jobs(instance_count, episodes)
        kernel_count = 2 * len(shapes) * len(PAPER_AGENTS)
        print_row(kernel_count, f"{10 * instance_count:,}", sequential_rate, concurrent_rate)


class GPUCase:
    """One row of a table. Every rate is in millions of steps per second."""

    def __init__(self, agent, mdp, lane_count):
        self.agent = agent
        self.mdp = mdp
        self.lane_count = lane_count
        self.job = Job(agent, mdp, 10**6, lane_count, record="regret", ties="first")
        self.device = driver.get_worker_device(0)
        plan = plan_on_device(self.job, "gpu", None)
        (family_plan,) = plan.family_plans
        self.backend = family_plan.backend
        self.lane_inputs = plan.make_lane_inputs(family_plan, np.arange(lane_count))
        self.selected_config = choose_launch_config(
            self.backend.source, lane_count, self.device.limits, use_64bit_counts=False
        )

    def count_episodes(self, rate, seconds):
        """Return the number of episodes that take `seconds` at `rate`."""
        return max(1, int(seconds * rate * 1e6 / (self.lane_count * self.mdp.horizon)))

    def measure_run(self, device, episodes, ties="first"):
        options = {"device": device, "workers": None, "record": "regret", "ties": ties}
        workload = make_run_workload(self.agent, self.mdp, episodes, self.lane_count, **options)
        results = []
        seconds = measure_seconds(lambda: results.append(workload.function()))
        assert results[0].backend != PortableBackend.name, "the run did not use its kernel"
        return workload.step_count / seconds / 1e6

    def estimate_kernel_rate(self):
        return self._estimate_rate(self._load_kernel(self.selected_config))

    def format_kernel_rate(self, placement, episodes):
        """Return an empty string if one lane does not fit in this placement."""
        source = self.backend.source
        layout = source.make_layout(placement, False)
        config = fit_launch_config(source, self.lane_count, self.device.limits, layout)
        if not config.lanes_per_block:
            return ""
        marker = "*" if placement == self.selected_config.layout.placement else ""
        return f"{self.measure_kernel(config, episodes):,.0f}{marker}"

    def measure_kernel(self, config, episodes):
        return self._measure_rate(self._load_kernel(config), 0, episodes)

    def measure_portable_backend(self):
        with use_float64():
            backend = PortableBackend(self.backend.lane, self.backend.abstract_state, gpu=True)
            lane_batch = backend.compile(self.lane_count, 1).load(self.lane_inputs, None, 0)
        return self._estimate_rate(lane_batch.run_episodes)

    def measure_textbook(self):
        episodes = max(10, min(2000, 10**8 // (self.lane_count * self.mdp.horizon)))
        gpu = devices.list_gpus()[0]
        workload = make_textbook_workload(self.agent, self.mdp, episodes, self.lane_count, gpu)
        return workload.step_count / measure_seconds(workload.function) / 1e6

    def measure_handwritten_kernel(self, episodes):
        """Use the placement and the number of lanes per warp that are fastest in a short call."""
        initial_state = self._make_handwritten_state()
        max_lanes = WARP_SIZE // self._count_handwritten_threads()
        loaders = []
        for use_shared in (False, True):
            for lanes_per_warp in {1, max(1, max_lanes // 2), max_lanes}:
                shared_bytes = lanes_per_warp * initial_state.nbytes if use_shared else 0
                if shared_bytes <= self.device.limits.max_shared_bytes_per_block:
                    arguments = initial_state, lanes_per_warp, shared_bytes
                    loaders.append(functools.partial(self._load_handwritten, *arguments))
        load_fastest = max(loaders, key=lambda load: self._estimate_rate(load()))
        return self._measure_rate(load_fastest(), 0, episodes)

    def _make_handwritten_state(self):
        return handwritten_cuda.make_initial_state(self.agent.name, self.mdp.shape)

    def _count_handwritten_threads(self):
        return self.mdp.horizon

    def _generate_handwritten_source(self, use_shared):
        return handwritten_cuda.generate_source(self.agent.name, self.mdp.shape, use_shared)

    def _load_kernel(self, config):
        """Return the generated kernel's `LaneBatch.run_episodes`."""
        source = self.backend.source
        return DeviceBuffers(source, self.device, config, self.lane_inputs, None).run_episodes

    def _load_handwritten(self, initial_state, lanes_per_warp, shared_bytes):
        """Return the hand-written kernel as a function like `LaneBatch.run_episodes`."""
        kernel = self.device.compile_kernel(self._generate_handwritten_source(shared_bytes > 0))
        environment = self.lane_inputs.environment
        alias_tables = [environment.initial_alias_table.ravel(), environment.alias_table.ravel()]
        allocations = [
            self._upload_array(np.frombuffer(initial_state.tobytes() * self.lane_count, np.uint8)),
            self._upload_array(np.concatenate(alias_tables)),
            self._upload_array(np.ascontiguousarray(environment.reward)),
        ]
        block_count = math.ceil(self.lane_count / lanes_per_warp)

        def run_episodes(start_episode, sync_episodes):
            arguments = [
                *(allocation.address for allocation in allocations),
                np.float64(self.agent.c).view(np.uint64),
                self.lane_count,
                lanes_per_warp,
                start_episode,
                sync_episodes[0] - start_episode,
            ]
            self.device.launch_kernel(kernel, block_count, WARP_SIZE, shared_bytes, arguments)

        return run_episodes

    def _upload_array(self, array):
        allocation = self.device.allocate_memory(array.nbytes)
        self.device.copy_to_device(allocation, array)
        return allocation

    def _estimate_rate(self, run_episodes):
        """Double the episodes per call until a call is long enough to time."""
        episode_count = 32
        run_episodes(0, [episode_count])
        while True:
            rate = self._measure_rate(run_episodes, episode_count, 2 * episode_count)
            if episode_count > self.count_episodes(rate, MIN_CALL_SECONDS):
                return rate
            episode_count *= 2

    def _measure_rate(self, run_episodes, start_episode, end_episode):
        seconds = measure_seconds(lambda: run_episodes(start_episode, [end_episode]))
        return self.lane_count * self.mdp.horizon * (end_episode - start_episode) / seconds / 1e6
