"""Comparison of a kernel with a reference backend, on a sample of lanes.

`Verifier` checks episodes that a kernel has run for a result. Its reference is the portable backend
on the host's CPU, which shares no code with the compiler. The CUDA backend's self-check uses the
same sampling and comparison functions, with the CPU kernel as its reference.
"""

import jax
import numpy as np

from qgap_jax.backends.portable import PortableBackend
from qgap_jax.lane import state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs

# Library functions, such as `pow`, may differ between backends in their last bits.
KERNEL_TOLERANCE = 1e-9
# An episode agent may compute in float32, and its summation order may depend on the batch size.
EPISODE_AGENT_TOLERANCE = 1e-5

# Limits on one comparison:
_MAX_LANES = 8
_MAX_STEPS = 500  # of one lane
_MAX_STATE_BYTES = 2**22  # of all sampled lanes' states, and also of the data that one lane reads
_MAX_ENVIRONMENT_BYTES = 2**25  # of the copies of MDP instances

_FAST_COMPILATION_OPTIONS = {"xla_backend_optimization_level": 0}


def select_lanes(
    lane_inputs: LaneInputs, indices: np.ndarray, instance_count: int | None = None
) -> LaneInputs:
    """Return the inputs of a subset of lanes, with only the MDP instances that they use.

    Args:
        lane_inputs: the inputs of a lane batch.
        indices: the lanes to select, shape (m,). They may repeat.
        instance_count: the number of instances to which the environment is padded, for an
            executable with static shapes. An environment of one instance is returned unchanged.

    Returns:
        The inputs of m lanes.
    """
    environment = lane_inputs.environment
    instances, local_instances = np.unique(
        lane_inputs.local_instances[indices], return_inverse=True
    )
    if len(environment.gap) > 1:
        if instance_count is not None:
            instances = np.resize(instances, instance_count)
        environment = jax.tree.map(lambda array: array[instances], environment)
    return LaneInputs(
        hyperparameters=lane_inputs.hyperparameters[indices],
        seeds=lane_inputs.seeds[indices],
        instances=lane_inputs.instances[indices],
        local_instances=local_instances.astype(np.int32),
        environment=environment,
    )


def find_differing_array(actual: Arrays, expected: Arrays, tolerance: float) -> str | None:
    """Compare a kernel's arrays with those of a reference backend.

    Args:
        actual: the kernel's arrays, by name.
        expected: the reference's arrays, with the same shapes.
        tolerance: the relative and absolute tolerance for floats, among which NaN equals NaN.
            Integers, booleans and visit counts must be equal.

    Returns:
        The name of the first array of `expected` that differs, or None.
    """
    for name, expected_array in expected.items():
        if expected_array.dtype.kind == "f" and name != "visits":
            matches = np.allclose(
                actual[name], expected_array, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        else:
            matches = np.array_equal(actual[name], expected_array)
        if not matches:
            return name
    return None


def find_differing_state(actual: Arrays, expected: Arrays, tolerance: float) -> str | None:
    """Apply `find_differing_array` to the states of n lanes, whose arrays have shape (n, ...).

    A lane's state is undefined after an error, so a lane with an error flag in both is skipped.
    """
    has_error = expected["tally/faults"].any(axis=1) & actual["tally/faults"].any(axis=1)
    return find_differing_array(
        _select_rows(actual, ~has_error), _select_rows(expected, ~has_error), tolerance
    )


class Verifier:
    """Recomputes a few episodes of a few lanes with plain JAX, from a kernel's own state.

    Args:
        lane: the program to verify.
        abstract_state: the shapes and dtypes of one lane's state.
        single_instance: whether the environment of each lane batch has only one MDP instance.

    Attributes:
        episode_count: how many episodes one comparison should cover, so that it takes
            milliseconds.
        executable: the reference. The verifier can be pickled once this has been exported.
    """

    def __init__(self, lane: LaneProgram, abstract_state: LaneState, single_instance: bool) -> None:
        lane_bytes = state_arrays.count_bytes(state_arrays.get_array_shapes(abstract_state))
        episode_bytes = _estimate_episode_bytes(lane, lane_bytes)
        max_episodes = min(_MAX_STEPS // lane.task.horizon, _MAX_STATE_BYTES // episode_bytes)
        self.episode_count = max(2, max_episodes)

        max_lanes = 1 if lane.is_episode_agent else _MAX_LANES
        if not single_instance:  # each sampled lane may need a copy of its instance
            instance_bytes = sum(array[0].nbytes for array in jax.tree.leaves(lane.environment))
            max_lanes = min(max_lanes, 1 + _MAX_ENVIRONMENT_BYTES // instance_bytes)
        self._lane_count = min(max_lanes, 1 + _MAX_STATE_BYTES // max(lane_bytes, episode_bytes))
        self._instance_count = 1 if single_instance else self._lane_count
        self._tolerance = EPISODE_AGENT_TOLERANCE if lane.is_episode_agent else KERNEL_TOLERANCE

        options = None if lane.is_episode_agent else _FAST_COMPILATION_OPTIONS
        backend = PortableBackend(lane, abstract_state, gpu=False, options=options)
        self.executable = backend.compile(self._lane_count, self._instance_count)

    def find_mismatch(
        self,
        lane_inputs: LaneInputs,
        start_state: Arrays | None,
        end_state: Arrays,
        start_episode: int,
        end_episode: int,
    ) -> str | None:
        """Compare a kernel's result for a range of episodes with that of plain JAX.

        Args:
            lane_inputs: the inputs of the kernel's whole lane batch.
            start_state: its state at `start_episode`, or None for the initial state.
            end_state: its state at `end_episode`.
            start_episode: the number of episodes completed before the range.
            end_episode: the number of episodes completed after it.

        Returns:
            A description of the first difference, or None. Checkpoints store it.
        """
        indices = self._sample_lane_indices(len(lane_inputs.seeds), seed=start_episode)
        sampled_inputs = select_lanes(lane_inputs, indices, self._instance_count)
        sampled_state = None if start_state is None else _select_rows(start_state, indices)
        reference = self.executable.load(sampled_inputs, sampled_state, worker=0)
        reference.run_episodes(start_episode, [end_episode])
        actual = _select_rows(end_state, indices)
        name = find_differing_state(actual, reference.get_state(), self._tolerance)
        if name is None:
            return None
        return (
            f"its kernel and plain JAX {jax.__version__} computed different values of {name} in "
            f"episodes {start_episode + 1:,} to {end_episode:,}, so all its lanes are run again"
        )

    def _sample_lane_indices(self, lane_count: int, seed: int) -> np.ndarray:
        """Return random lanes of a batch, including the last, which is adjacent to the padding."""
        indices = np.resize(np.random.default_rng(seed).permutation(lane_count), self._lane_count)
        if self._lane_count > 1 and lane_count - 1 not in indices:
            indices[-1] = lane_count - 1
        return indices


def _estimate_episode_bytes(lane: LaneProgram, lane_bytes: int) -> int:
    """Return the approximate number of bytes that one episode of one lane reads."""
    task = lane.task
    episode_bytes = lane_bytes // task.states if lane.is_step_agent else lane_bytes
    probabilities = lane.environment.probability
    if probabilities is not None:  # with regret="policy", every episode evaluates the whole policy
        episode_bytes += 8 * task.horizon * task.states * probabilities.shape[-1]
    return episode_bytes


def _select_rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}
