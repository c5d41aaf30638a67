"""The portable backend: `jit(vmap(scan))` of the lane, for any agent, device and JAX version."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jax import Array, lax

from qgap_jax.agents.base import PyTree
from qgap_jax.backends.aot import AOTFunction, CompilerOptions
from qgap_jax.backends.base import Backend
from qgap_jax.lane import prng, recording, state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import LANE_INPUT_AXES, Arrays, LaneInputs
from qgap_jax.utils import devices
from qgap_jax.utils.jaxpr_utils import rewrite_function

# On a GPU, a loop of dynamic length synchronises with the host in every iteration. So episodes run
# in loops of these static lengths, longest first.
_GPU_LOOP_LENGTHS = (32, 1)
# On a GPU, scans up to this length are unrolled, so that XLA can fuse kernels across steps.
_MAX_GPU_UNROLL_LENGTH = 16


class PortableBackend(Backend):
    """Runs any agent with plain JAX.

    Args:
        lane: the program to run.
        abstract_state: the shapes and dtypes of one lane's state.
        gpu: whether the lanes run on a GPU.
        options: XLA compiler options.
    """

    name = "portable"
    has_dynamic_batch_size = False

    def __init__(
        self,
        lane: LaneProgram,
        abstract_state: LaneState,
        gpu: bool,
        options: CompilerOptions | None = None,
    ) -> None:
        super().__init__(lane, abstract_state)
        self.gpu = gpu
        self.options = options

    def compile(self, batch_size: int, local_instance_count: int) -> "PortableExecutable":
        input_shapes = state_arrays.get_input_shapes(self.lane, batch_size, local_instance_count)
        initialize_lane = functools.partial(initialize_state_arrays, self.lane)
        initialize = AOTFunction(
            jax.vmap(initialize_lane, (LANE_INPUT_AXES,)), input_shapes, options=self.options
        )
        lengths = _GPU_LOOP_LENGTHS if self.gpu else (None,)
        loops = {length: self._trace_loop(length, batch_size, input_shapes) for length in lengths}
        return PortableExecutable(batch_size, self.gpu, initialize, loops)

    def _trace_loop(
        self, length: int | None, batch_size: int, input_shapes: LaneInputs
    ) -> AOTFunction:
        """Trace a loop of `length` episodes. If None, the length is the last argument."""
        run_batch = jax.vmap(self._run_lane, (0, LANE_INPUT_AXES, None, None))
        state_shapes = state_arrays.get_array_shapes(self.abstract_state, batch_size)
        arguments = (state_shapes, input_shapes, np.int64(0))
        if length is None:
            return AOTFunction(
                run_batch, *arguments, np.int64(0), donate=True, options=self.options
            )

        def run_static_loop(
            arrays: Arrays, lane_inputs: LaneInputs, start_episode: Array
        ) -> tuple[Arrays, dict[str, Array]]:
            return run_batch(arrays, lane_inputs, start_episode, length)

        return AOTFunction(run_static_loop, *arguments, donate=True, options=self.options)

    def _run_lane(
        self, arrays: Arrays, inputs: LaneInputs, start_episode: Array, episode_count: Array | int
    ) -> tuple[Arrays, dict[str, Array]]:
        """Return one lane's state arrays and totals after `episode_count` more episodes."""

        def run_episode(state: LaneState) -> LaneState:
            lane = state_arrays.bind_parameters(
                self.lane, inputs.hyperparameters, inputs.environment
            )
            return lane.episode(state)[0]

        if self.gpu:
            run_episode = rewrite_function(run_episode, lambda *_: None, _scan_with_unrolling)
        state = state_arrays.unflatten_state(self.abstract_state, arrays, start_episode, inputs)
        state = lax.fori_loop(0, episode_count, lambda _, state: run_episode(state), state)
        return state_arrays.flatten_state(state), recording.compute_totals(state)


def initialize_state_arrays(lane: LaneProgram, inputs: LaneInputs) -> Arrays:
    """Compute the initial state of one lane.

    Args:
        lane: the program.
        inputs: the inputs of one lane, without the leading lane axis.

    Returns:
        The state, as the named arrays of `state_arrays.flatten_state`.
    """
    lane_key = prng.make_lane_key(inputs.seeds, inputs.instances)
    lane = state_arrays.bind_parameters(lane, inputs.hyperparameters, inputs.environment)
    return state_arrays.flatten_state(lane.initialize_state(lane_key, inputs.local_instances))


def _scan_with_unrolling(
    body: Callable[..., PyTree], carry: PyTree, xs: PyTree, length: int, reverse: bool
) -> tuple[PyTree, PyTree]:
    return lax.scan(body, carry, xs, length, reverse, unroll=length <= _MAX_GPU_UNROLL_LENGTH)


class PortableExecutable:
    """The traced functions of the portable backend for one batch size.

    Attributes:
        batch_size: the number of lanes to which each lane batch is padded.
        gpu: whether the lanes run on a GPU.
        initialize: maps the lane inputs to the initial state.
        loops: the episode loops by their static length, longest first. The key None denotes a loop
            that takes its length as an argument.
    """

    def __init__(
        self,
        batch_size: int,
        gpu: bool,
        initialize: AOTFunction,
        loops: dict[int | None, AOTFunction],
    ) -> None:
        self.batch_size = batch_size
        self.gpu = gpu
        self.initialize = initialize
        self.loops = loops

    def list_aot_functions(self) -> list[AOTFunction]:
        """See `Executable.list_aot_functions`."""
        return [self.initialize, *self.loops.values()]

    def load(
        self, lane_inputs: LaneInputs, state: Arrays | None, worker: int
    ) -> "PortableLaneBatch":
        """See `Executable.load`."""
        device = devices.get_device(self.gpu, worker)
        for loop in self.loops.values():
            loop.compile(device)
        return PortableLaneBatch(self, device, lane_inputs, state)


class PortableLaneBatch:
    """Lanes whose state is a set of JAX arrays on one device, padded to the batch size."""

    def __init__(
        self,
        executable: PortableExecutable,
        device: jax.Device,
        lane_inputs: LaneInputs,
        state: Arrays | None,
    ) -> None:
        self._loops = executable.loops
        self._device = device
        self._lane_count = len(lane_inputs.seeds)
        with jax.enable_x64(True):
            padded_inputs = state_arrays.pad_batch(lane_inputs, executable.batch_size)
            self._lane_inputs = jax.device_put(padded_inputs, device)
        if state is None:
            self._state = executable.initialize(device, self._lane_inputs)
        else:
            self._state = state_arrays.pad_batch(state, executable.batch_size)

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """See `LaneBatch.run_episodes`."""
        episode = start_episode
        rows = []
        for sync_episode in sync_episodes:
            while episode < sync_episode:
                episode, totals = self._run_longest_loop(episode, sync_episode)
            rows.append(totals)
        # Nothing is copied to the host until all calls have been dispatched.
        rows = jax.device_get(rows)
        return jax.tree.map(lambda *values: np.stack(values)[:, : self._lane_count], *rows)

    def _run_longest_loop(self, start_episode: int, max_episode: int) -> tuple[int, Arrays]:
        """Run the longest loop that ends by `max_episode`. Return its end and the totals there."""
        remaining = max_episode - start_episode
        length = next(length for length in self._loops if length is None or length <= remaining)
        loop = self._loops[length]
        arguments = [self._state, self._lane_inputs, np.int64(start_episode)]
        if length is None:
            length = remaining
            arguments.append(np.int64(length))
        self._state, totals = loop(self._device, *arguments)
        return start_episode + length, totals

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        """See `LaneBatch.get_state`."""
        names = names or self._state.keys()
        return {name: np.array(self._state[name])[: self._lane_count] for name in names}
