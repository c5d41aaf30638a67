"""Calls a kernel from inside a user's JAX program, through a host callback."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.lane import prng, state_arrays
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.state import LaneState, flag_out_of_range
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.runner.kernel_dispatch import KernelDispatcher
from qgap_jax.utils import host_callback

# Takes the scalar hyperparameters (m,), the environment, the state and the episode count.
type EpisodeLoop = Callable[[Array, Environment, LaneState, Array], LaneState]

_GPU_PLATFORM = "cuda"


def call_kernel(
    dispatcher: KernelDispatcher,
    hyperparameters: Array,
    environment: Environment,
    state: LaneState,
    episode_count: Array,
) -> LaneState:
    """Run episodes of one lane in a kernel. Under `vmap`, one call runs all lanes.

    Args:
        dispatcher: the lane's kernels.
        hyperparameters: the agent's scalar hyperparameters, (m,) float64.
        environment: the MDP's tables.
        state: the lane's state.
        episode_count: () int64, at least 0.

    Returns:
        The state after those episodes. A kernel checks no bounds, so a lane whose instance,
        episode or policy is out of range gets an error flag, and does not run.
    """
    local_instance, is_valid = validate_indices(environment, state)
    state = flag_out_of_range(state, is_valid)
    episode_count = jnp.where(is_valid, episode_count, 0)

    seed, instance = prng.invert_lane_key(state.stream)
    lane_inputs = LaneInputs._make([hyperparameters, seed, instance, local_instance, environment])
    arrays = state_arrays.flatten_state(state)
    is_on_gpu = lax.platform_dependent(**{_GPU_PLATFORM: lambda: True}, default=lambda: False)
    arrays = host_callback.call_on_host(
        functools.partial(_run_batched, dispatcher),
        state_arrays.get_array_shapes(dispatcher.abstract_state),
        *(lane_inputs, arrays, state.episode, episode_count, is_on_gpu),
    )
    next_state = state_arrays.unflatten_state(state, arrays, None, lane_inputs)
    return next_state._replace(
        episode=state.episode + episode_count, instance=state.instance, stream=state.stream
    )


def validate_indices(environment: Environment, state: LaneState) -> tuple[Array, Array]:
    """Return the state's instance, or 0 if it is invalid, and whether all its indices are valid.

    Even without episodes, a kernel may read the tables of the instance.
    """
    instance, is_valid = environment.validate_instance(state.instance)
    is_valid &= state.episode >= 0
    policy = state.agent.policy
    return instance, is_valid & jnp.all((policy >= 0) & (policy < environment.gap.shape[-1]))


def _run_batched(
    dispatcher: KernelDispatcher,
    lane_inputs: LaneInputs,
    state: Arrays,
    start_episodes: np.ndarray,
    episode_counts: np.ndarray,
    is_on_gpu: np.ndarray,
) -> Arrays:
    """Run lanes whose arrays have one leading axis for each `vmap`, of size 1 if it is unmapped."""
    axis_count = episode_counts.ndim
    leaves = jax.tree.leaves((lane_inputs, state, start_episodes, episode_counts))
    batch_shape = np.broadcast_shapes(*(leaf.shape[:axis_count] for leaf in leaves))

    def flatten_lanes(array: np.ndarray) -> np.ndarray:
        lane_shape = array.shape[axis_count:]
        array = np.broadcast_to(array, batch_shape + lane_shape)
        return array.reshape(math.prod(batch_shape), *lane_shape)

    environment, first_instances = _merge_environments(lane_inputs.environment, axis_count)
    local_instances = first_instances + lane_inputs.local_instances
    lane_inputs = LaneInputs(
        hyperparameters=flatten_lanes(lane_inputs.hyperparameters),
        seeds=flatten_lanes(lane_inputs.seeds),
        instances=flatten_lanes(lane_inputs.instances),
        local_instances=flatten_lanes(local_instances.astype(np.int32)),
        environment=environment,
    )
    state = dispatcher.run_lanes(
        lane_inputs,
        jax.tree.map(flatten_lanes, state),
        flatten_lanes(start_episodes),
        flatten_lanes(episode_counts),
        bool(is_on_gpu.any()),
    )
    return {name: array.reshape(batch_shape + array.shape[1:]) for name, array in state.items()}


def _merge_environments(
    environment: Environment, axis_count: int
) -> tuple[Environment, np.ndarray]:
    """Concatenate the instances of mapped environments. Those that lanes share are not repeated.

    Returns:
        One environment, and the index in it of each mapped environment's first instance.
    """
    tables = jax.tree.leaves(environment)
    batch_shape = np.broadcast_shapes(*(table.shape[:axis_count] for table in tables))
    instance_count = environment.gap.shape[axis_count]

    def merge_table(table: np.ndarray) -> np.ndarray:
        table = np.broadcast_to(table, batch_shape + table.shape[axis_count:])
        return np.ascontiguousarray(table).reshape(-1, *table.shape[axis_count + 1 :])

    first_instances = instance_count * np.arange(math.prod(batch_shape)).reshape(batch_shape)
    return jax.tree.map(merge_table, environment), first_instances
