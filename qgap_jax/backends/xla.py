"""The "cpu-xla" backend: one lane at a time, with the whole episode loop as one XLA kernel."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.base import Backend
from qgap_jax.backends.portable import initialize_state_arrays
from qgap_jax.lane import recording, state_arrays
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.utils import devices
from qgap_jax.utils.jaxpr_utils import rewrite_function

_MAX_SYNC_EPISODES = 256  # in one call of the kernel


class XLABackend(Backend):
    """Runs any agent on a CPU core, one lane at a time, as one XLA kernel."""

    name = "cpu-xla"
    gpu = False
    has_dynamic_batch_size = True

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        super().__init__(lane, abstract_state)
        self.executable = XLAExecutable(lane, abstract_state)

    def compile(self, batch_size: int, local_instance_count: int) -> "XLAExecutable":
        return self.executable


class XLAExecutable:
    """A kernel for one lane on one instance, which therefore serves lane batches of any size.

    Attributes:
        initialize: maps one lane's inputs to its initial state.
        kernel: `_run_lane`, compiled as one kernel.
    """

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        input_shapes = _get_unbatched_input_shapes(lane)
        arguments = (
            state_arrays.get_array_shapes(abstract_state),
            input_shapes,
            _pack_schedule(0, []),
        )
        run_lane = functools.partial(_run_lane, lane, abstract_state)
        self.kernel = AOTFunction(
            xla_workarounds.make_single_kernel(run_lane, *arguments),
            *arguments,
            donate=True,
            options=xla_workarounds.OPTIONS,
        )
        if not xla_workarounds.is_known_version():
            # Compile now, so that on failure `select_backend` falls back to the portable backend.
            self.kernel.compile(devices.get_cpu_device())
        self.initialize = AOTFunction(
            functools.partial(initialize_state_arrays, lane), input_shapes
        )

    def list_aot_functions(self) -> list[AOTFunction]:
        """See `Executable.list_aot_functions`."""
        return [self.initialize, self.kernel]

    def load(self, lane_inputs: LaneInputs, state: Arrays | None, worker: int) -> "XLALaneBatch":
        """See `Executable.load`."""
        return XLALaneBatch(self, lane_inputs, state)


class XLALaneBatch:
    """Lanes that run sequentially, each with separate state arrays."""

    def __init__(
        self, executable: XLAExecutable, lane_inputs: LaneInputs, state: Arrays | None
    ) -> None:
        self._kernel = executable.kernel
        self._device = devices.get_cpu_device()
        self._kernel.compile(self._device)
        self._inputs = _unbatch_inputs(lane_inputs, self._device)
        if state is None:
            self._states = [executable.initialize(self._device, inputs) for inputs in self._inputs]
        else:
            self._states = [
                {name: array[index].copy() for name, array in state.items()}
                for index in range(len(self._inputs))
            ]

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """See `LaneBatch.run_episodes`."""
        parts = []
        for offset in range(0, len(sync_episodes), _MAX_SYNC_EPISODES):
            call_episodes = sync_episodes[offset : offset + _MAX_SYNC_EPISODES]
            parts.append(self._call_kernel(start_episode, call_episodes))
            start_episode = call_episodes[-1]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _call_kernel(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """Call the kernel once for each lane, with at most `_MAX_SYNC_EPISODES` sync episodes."""
        schedule = _pack_schedule(start_episode, sync_episodes)
        row_count = len(sync_episodes)
        columns = []
        for index, inputs in enumerate(self._inputs):
            outputs, _ = self._kernel(self._device, self._states[index], inputs, schedule)
            self._states[index], totals = outputs
            columns.append({name: np.asarray(total)[:row_count] for name, total in totals.items()})
        return {name: np.stack([column[name] for column in columns], 1) for name in columns[0]}

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        """See `LaneBatch.get_state`."""
        names = names or self._states[0].keys()
        return {name: np.stack([state[name] for state in self._states]) for name in names}


def _pack_schedule(start_episode: int, sync_episodes: Sequence[int]) -> np.ndarray:
    """Return `[len(sync_episodes), start_episode, *sync_episodes]`, padded to a static length."""
    schedule = np.zeros(_MAX_SYNC_EPISODES + 2, np.int64)
    schedule[: len(sync_episodes) + 2] = [len(sync_episodes), start_episode, *sync_episodes]
    return schedule


def _run_lane(
    lane: LaneProgram,
    abstract_state: LaneState,
    arrays: Arrays,
    inputs: LaneInputs,
    schedule: Array,
) -> tuple[Arrays, dict[str, Array]]:
    """Run one lane through a packed schedule. Return its state and its padded rows of totals."""
    inputs = inputs._replace(local_instances=jnp.int32(0))
    lane = state_arrays.bind_parameters(lane, inputs.hyperparameters, inputs.environment)
    start_state = state_arrays.unflatten_state(abstract_state, arrays, None, inputs)

    def run_episode(episode: Array, state: LaneState) -> LaneState:
        state = state._replace(episode=episode, instance=jnp.int32(0), stream=start_state.stream)
        return _to_loop_carry(lane.episode(state)[0])

    def run_to_sync_episode(
        index: Array, carry: tuple[LaneState, dict[str, Array]]
    ) -> tuple[LaneState, dict[str, Array]]:
        state, totals = carry
        start, end = lax.dynamic_slice(schedule, [index + 1], [2])
        rewritten = rewrite_function(
            run_episode, xla_workarounds.rewrite_equation, xla_workarounds.scan
        )
        body = xla_workarounds.wrap_loop_body(rewritten)
        state = lax.fori_loop(start, end, body, state)
        write_row = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(write_row, totals, recording.compute_totals(state))

    totals = {name: jnp.zeros(_MAX_SYNC_EPISODES) for name in abstract_state.tally.totals}
    body = xla_workarounds.wrap_loop_body(run_to_sync_episode)
    state, totals = lax.fori_loop(0, schedule[0], body, (_to_loop_carry(start_state), totals))
    return state_arrays.flatten_state(state), totals


def _to_loop_carry(state: LaneState) -> LaneState:
    """Remove the fields that are loop invariant, or given by the loop index."""
    return state._replace(episode=None, instance=None, stream=None)  # type: ignore[arg-type]


def _get_unbatched_input_shapes(lane: LaneProgram) -> LaneInputs:
    """Return the shapes of one lane's inputs, without a lane axis and with one instance."""
    *batched_shapes, environment = state_arrays.get_input_shapes(lane, 1, 1)
    shapes = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in batched_shapes]
    return LaneInputs._make([*shapes, environment])


def _unbatch_inputs(lane_inputs: LaneInputs, device: jax.Device) -> list[LaneInputs]:
    """Return the inputs of each lane, with an environment that contains only its instance."""

    def load_instance(index: int) -> Environment:
        instance = jax.tree.map(lambda array: array[index : index + 1], lane_inputs.environment)
        return jax.device_put(instance, device)

    with jax.enable_x64(True):
        indices = np.unique(lane_inputs.local_instances).tolist()
        environments = {index: load_instance(index) for index in indices}
    return [
        LaneInputs._make([hyperparameters, seed, instance, np.int32(0), environments[index]])
        for hyperparameters, seed, instance, index in zip(*lane_inputs[:-1], strict=True)
    ]
