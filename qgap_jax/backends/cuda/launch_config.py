"""The launch configuration of a CUDA kernel: which arrays use shared memory, and the block size.

The thresholds follow timings of step agents on an H100. `make gpu` times every placement of those,
so that they can be checked on any GPU.
"""

import functools
from typing import NamedTuple

from qgap_jax.compiler.cuda.codegen import MAX_WARPS, WARP_SIZE, KernelSource
from qgap_jax.compiler.cuda.layout import CUDALayout, Placement

_SHARED_ALLOCATION_BYTES = 256  # shared memory is allocated in multiples of this
# With this many resident warps on a multiprocessor, a smaller state would gain little.
_SUFFICIENT_WARPS = 8
# With fewer resident lanes on a multiprocessor, global memory is as fast as shared memory.
_MIN_RESIDENT_LANES = 7
# Lanes that fill the shared memory are spread over at most this many warps on a multiprocessor.
_MAX_USEFUL_WARPS = 16


class DeviceLimits(NamedTuple):
    """The hardware limits of a GPU."""

    multiprocessor_count: int
    max_blocks_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    max_shared_bytes_per_block: int  # that one block may request
    reserved_bytes_per_block: int  # of shared memory, which the driver adds to that request


class LaunchConfig(NamedTuple):
    """The memory layout and block size of a kernel launch."""

    layout: CUDALayout
    lanes_per_block: int
    threads_per_block: int
    resident_lane_count: int  # the number of lanes that fit on one multiprocessor at a time

    @property
    def shared_bytes(self) -> int:
        """The bytes of shared memory that one block requests."""
        return self.lanes_per_block * self.layout.shared_bytes


def choose_launch_config(
    source: KernelSource, lane_count: int, limits: DeviceLimits, use_64bit_counts: bool
) -> LaunchConfig:
    """Choose the placement with the most state in shared memory that keeps the GPU occupied.

    Args:
        source: the kernel.
        lane_count: the number of lanes in the lane batch.
        limits: the GPU's hardware limits.
        use_64bit_counts: whether counts have 64 bits instead of 32.

    Returns:
        The result of `fit_launch_config` for that placement.
    """
    lanes_per_multiprocessor = divide_rounding_up(lane_count, limits.multiprocessor_count)
    if source.planning is not None:
        layout = _choose_planning_layout(source, lanes_per_multiprocessor, limits, use_64bit_counts)
        return fit_launch_config(source, lane_count, limits, layout)
    sufficient_lanes: dict[Placement, int] = {
        "shared": _SUFFICIENT_WARPS * (WARP_SIZE // source.min_threads_per_lane),
        "split": min(_MIN_RESIDENT_LANES, lanes_per_multiprocessor),
    }
    for placement, sufficient_count in sufficient_lanes.items():
        layout = source.make_layout(placement, use_64bit_counts)
        if _count_fitting_lanes(limits, layout) >= sufficient_count:
            return fit_launch_config(source, lane_count, limits, layout)
    return fit_launch_config(
        source, lane_count, limits, source.make_layout("global", use_64bit_counts)
    )


def fit_launch_config(
    source: KernelSource, lane_count: int, limits: DeviceLimits, layout: CUDALayout
) -> LaunchConfig:
    """Choose one block for each multiprocessor, or the smallest with the most resident lanes.

    Args:
        source: the kernel.
        lane_count: the number of lanes in the lane batch.
        limits: the GPU's hardware limits.
        layout: the placement of a lane's state.

    Returns:
        A configuration, which has zero lanes if a single lane exceeds the shared memory.
    """
    lanes_per_multiprocessor = divide_rounding_up(lane_count, limits.multiprocessor_count)
    fitting_lane_count = _count_fitting_lanes(limits, layout)
    if fitting_lane_count == 0:
        return LaunchConfig(layout, 0, 0, resident_lane_count=0)
    lanes_per_warp = _choose_lanes_per_warp(source, lanes_per_multiprocessor, limits, layout)
    max_lanes_per_block = min(MAX_WARPS * lanes_per_warp, fitting_lane_count)

    def make_config(lanes_per_block: int) -> LaunchConfig:
        requested_bytes = lanes_per_block * layout.shared_bytes + limits.reserved_bytes_per_block
        allocation_units = divide_rounding_up(requested_bytes, _SHARED_ALLOCATION_BYTES)
        block_bytes = max(allocation_units * _SHARED_ALLOCATION_BYTES, 1)
        block_count = min(
            limits.max_blocks_per_multiprocessor,
            limits.shared_bytes_per_multiprocessor // block_bytes,
        )
        return LaunchConfig(
            layout,
            lanes_per_block=lanes_per_block,
            threads_per_block=WARP_SIZE * divide_rounding_up(lanes_per_block, lanes_per_warp),
            resident_lane_count=lanes_per_block * block_count,
        )

    if lanes_per_multiprocessor <= max_lanes_per_block:
        return make_config(lanes_per_multiprocessor)
    block_sizes = [*range(lanes_per_warp, max_lanes_per_block, lanes_per_warp), max_lanes_per_block]
    return max(
        map(make_config, block_sizes),
        key=lambda config: min(config.resident_lane_count, lanes_per_multiprocessor),
    )


def _choose_planning_layout(
    source: KernelSource,
    lanes_per_multiprocessor: int,
    limits: DeviceLimits,
    use_64bit_counts: bool,
) -> CUDALayout:
    """Choose a placement, and give each lane enough threads to keep a multiprocessor occupied."""
    make_layout = functools.partial(source.make_layout, use_64bit_counts=use_64bit_counts)
    sufficient_count = min(_MIN_RESIDENT_LANES, lanes_per_multiprocessor)
    shared_count = _count_fitting_lanes(limits, make_layout("shared", threads_per_lane=WARP_SIZE))
    if shared_count >= sufficient_count:
        # A lane keeps a thread for each step and for each state, as far as a warp allows.
        min_threads = max(source.min_threads_per_lane, min(source.shape[1], WARP_SIZE))
        resident_count = min(lanes_per_multiprocessor, shared_count)
        lanes_per_warp = divide_rounding_up(resident_count, _SUFFICIENT_WARPS)
        threads_per_lane = max(min_threads, WARP_SIZE // lanes_per_warp)
        return make_layout("shared", threads_per_lane=threads_per_lane)
    # A whole warp for each lane keeps the most loads from global memory in flight.
    split_layout = make_layout("split", threads_per_lane=WARP_SIZE)
    if _count_fitting_lanes(limits, split_layout) >= sufficient_count:
        return split_layout
    return make_layout("global", threads_per_lane=WARP_SIZE)


def _count_fitting_lanes(limits: DeviceLimits, layout: CUDALayout) -> int:
    """Return the number of lanes that fit in a multiprocessor's shared memory, as one block."""
    return limits.max_shared_bytes_per_block // max(layout.shared_bytes, 1)


def _choose_lanes_per_warp(
    source: KernelSource, lanes_per_multiprocessor: int, limits: DeviceLimits, layout: CUDALayout
) -> int:
    """Fill each warp, unless a step agent's parallel rollout would wait for its slowest lane."""
    max_lanes_per_warp = WARP_SIZE // layout.threads_per_lane
    if source.planning is not None or not source.has_parallel_rollout:
        return max_lanes_per_warp
    one_lane_block_bytes = max(layout.shared_bytes + limits.reserved_bytes_per_block, 1)
    resident_lane_count = limits.shared_bytes_per_multiprocessor // one_lane_block_bytes
    if lanes_per_multiprocessor <= resident_lane_count:
        lanes_per_warp = divide_rounding_up(lanes_per_multiprocessor, _SUFFICIENT_WARPS)
    else:
        warp_count = min(_MAX_USEFUL_WARPS, source.min_resident_warps)
        lanes_per_warp = divide_rounding_up(resident_lane_count, warp_count)
    return min(max_lanes_per_warp, lanes_per_warp)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of `dividend / divisor`, in exact integer arithmetic."""
    return -(-dividend // divisor)
