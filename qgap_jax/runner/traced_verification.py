"""Verifies a kernel against plain JAX on a sample of lanes, inside a user's JAX program.

`backends.verification.Verifier` cannot be used there, because a callback must not call JAX.
"""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.agents.base import PyTree
from qgap_jax.backends import verification
from qgap_jax.lane import state_arrays
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.state import LaneState, flag_out_of_range
from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.runner.kernel_callback import EpisodeLoop, call_kernel, validate_indices
from qgap_jax.runner.kernel_dispatch import KernelDispatcher
from qgap_jax.utils import host_callback

_MAX_LANES = 8
# Plain JAX is much slower than the kernel, so it runs only a small fraction of the episodes.
_EPISODES_PER_VERIFIED_EPISODE = 500
_MAX_VERIFIED_EPISODES = 100


class _SampledLanes(NamedTuple):
    """The lanes that are verified. Each array has a leading lane axis."""

    scalars: Array
    start_state: LaneState
    end_state: LaneState
    episode_count: Array


def run_and_verify(
    dispatcher: KernelDispatcher,
    run_plain_loop: EpisodeLoop,
    scalars: Array,
    environment: Environment,
    state: LaneState,
    episode_count: Array,
) -> LaneState:
    """Apply `call_kernel`. If the kernel fails verification, warn and apply `run_plain_loop`.

    A few lanes of the enclosing `vmap`s run a few episodes from their first and from their last
    state, both in the kernel and in plain JAX.
    """
    end_state = call_kernel(dispatcher, scalars, environment, state, episode_count)
    lane = _SampledLanes(scalars, state, end_state, episode_count)
    lanes = jax.tree.map(lambda array: array[None], lane)
    is_mismatch = _find_mismatch(dispatcher, run_plain_loop, 1, environment, lanes)

    def recompute_state() -> LaneState:
        _, is_valid = validate_indices(environment, state)
        valid_count = jnp.where(is_valid, episode_count, 0)
        return run_plain_loop(scalars, environment, flag_out_of_range(state, is_valid), valid_count)

    # `is_mismatch` is not mapped, so only one branch runs also under `vmap`.
    return lax.cond(is_mismatch, recompute_state, lambda: end_state)


def _find_mismatch(
    dispatcher: KernelDispatcher,
    run_plain_loop: EpisodeLoop,
    lane_count: int,
    environment: Environment,
    lanes: _SampledLanes,
) -> Array:
    """Verify `lanes`, a sample of `lane_count` lanes. A `vmap` of this verifies a new sample."""
    sample_dispatcher = dispatcher.with_lane_count(lane_count)
    compare_loops = functools.partial(_compare_loops, sample_dispatcher, run_plain_loop)
    find_mismatch = jax.custom_batching.custom_vmap(compare_loops)

    @find_mismatch.def_vmap
    def verify_sample(axis_size: int, is_mapped: PyTree, *arguments: PyTree) -> tuple[Array, bool]:
        sample = _sample_lanes(axis_size, is_mapped, *arguments)
        return _find_mismatch(dispatcher, run_plain_loop, axis_size * lane_count, *sample), False

    return find_mismatch(environment, lanes)


def _sample_lanes(
    axis_size: int, is_mapped: PyTree, environment: Environment, lanes: _SampledLanes
) -> tuple[Environment, _SampledLanes]:
    """Select up to `_MAX_LANES` lanes, spread evenly over a mapped axis and the lane axis."""
    is_table_mapped, is_lane_array_mapped = is_mapped
    lane_count = lanes.episode_count.shape[-1]
    sample_size = min(_MAX_LANES, axis_size * lane_count)
    elements = np.linspace(0, axis_size, sample_size, endpoint=False).astype(int)
    elements[-1] = axis_size - 1
    rows = np.arange(sample_size) % lane_count

    def gather_rows(indices: PyTree, is_array_mapped: bool, array: Array) -> Array:
        return array[elements, indices] if is_array_mapped else array[indices]

    lanes = jax.tree.map(functools.partial(gather_rows, rows), is_lane_array_mapped, lanes)
    if not any(jax.tree.leaves(is_table_mapped)):
        return environment, lanes

    # Each lane gets a copy of its instance. A lane whose instance is invalid has an error flag.
    gather_instances = functools.partial(gather_rows, lanes.start_state.instance)
    instances = jnp.arange(sample_size, dtype=jnp.int32)
    lanes = lanes._replace(
        start_state=lanes.start_state._replace(instance=instances),
        end_state=lanes.end_state._replace(instance=instances),
    )
    return jax.tree.map(gather_instances, is_table_mapped, environment), lanes


def _compare_loops(
    dispatcher: KernelDispatcher,
    run_plain_loop: EpisodeLoop,
    environment: Environment,
    lanes: _SampledLanes,
) -> Array:
    """Return whether the kernel and plain JAX differ for any of `lanes`, and warn if they do."""

    def run_both_loops(scalars: Array, state: LaneState, episode_count: Array) -> PyTree:
        window = episode_count // _EPISODES_PER_VERIFIED_EPISODE
        window = jnp.minimum(jnp.clip(window, 1, _MAX_VERIFIED_EPISODES), episode_count)
        state = flag_out_of_range(state, validate_indices(environment, state)[1])
        actual = call_kernel(dispatcher, scalars, environment, state, window)
        expected = run_plain_loop(scalars, environment, state, window)
        return state_arrays.flatten_state(actual), state_arrays.flatten_state(expected)

    def compare_states(actual: Arrays, expected: Arrays) -> np.ndarray:
        tolerance = verification.KERNEL_TOLERANCE
        name = verification.find_differing_state(actual, expected, tolerance)
        if name is not None:
            warnings.warn(
                f"The kernel of agent {dispatcher.agent_name!r} and plain JAX computed different "
                f"values of {name}, so run_episodes runs all its lanes again in plain JAX.",
                stacklevel=1,
            )
        return np.array(name is not None)

    # The first and the last states form one batch, so that plain JAX is compiled only once.
    batch = jax.tree.map(
        lambda *arrays: jnp.concatenate(arrays),
        (lanes.scalars, lanes.start_state, lanes.episode_count),
        (lanes.scalars, lanes.end_state, lanes.episode_count),
    )
    states = jax.vmap(run_both_loops)(*batch)
    return host_callback.call_on_host(compare_states, jax.ShapeDtypeStruct((), bool), *states)
