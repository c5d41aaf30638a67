"""The host's part of a run on a GPU, measured without a GPU."""

import contextlib
import functools
from unittest import mock

import numpy as np

import qgap_jax as qg
from benchmarks.timing import measure_seconds, print_header, print_row
from qgap_jax.backends.cuda import backend, driver
from qgap_jax.backends.cuda.launch_config import DeviceLimits
from qgap_jax.runner import worker
from qgap_jax.utils import devices


class NullDevice:
    """A `CUDADevice` with the limits of an H100 that does no work. Its memory reads as zeros."""

    limits = DeviceLimits(132, 32, 228 * 1024, 227 * 1024, 1024)

    def allocate_memory(self, byte_count):
        return driver.DeviceAllocation(0)

    def copy_to_host(self, allocation, array):
        array.view(np.uint8).fill(0)

    def _ignore_call(self, *arguments, **options):
        pass

    compile_kernel = copy_to_device = launch_kernel = _ignore_call


def benchmark_host_overhead(lane_count=100_000):
    """Seconds of `run` at (5, 5, 5), for a million episodes, with a GPU that takes no time."""
    find_invalid_lane = worker.find_invalid_lane
    device = NullDevice()
    patches = [
        mock.patch.object(devices, "list_gpus", lambda: [devices.get_cpu_device()]),
        mock.patch.object(devices, "get_gpu_memory", lambda: 60 * 10**9),
        mock.patch.object(driver, "get_worker_device", lambda _: device),
        mock.patch.object(backend, "_run_self_check", return_value=None),
        # The visit counts stay 0, as after no episodes.
        mock.patch.object(worker, "find_invalid_lane", lambda x, _: find_invalid_lane(x, 0)),
    ]

    def run_on_null_device(mdp, seeds):
        qg.run(qg.UCBHoeffding(), mdp, 10**6, seeds, device="gpu", progress=False)

    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        run_on_null_device(qg.random_mdp(5, 5, 5), 1)  # compiles
        print_header("Instances", "Seeds", "Seconds")
        for instances in (1, lane_count):
            mdp = qg.random_mdp(5, 5, 5, instances=instances)
            seeds = lane_count // instances
            seconds = measure_seconds(functools.partial(run_on_null_device, mdp, seeds))
            print_row(f"{instances:,}", f"{seeds:,}", seconds)
