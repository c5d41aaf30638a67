"""The wrapper that adds probes to any backend's executable and lane batch."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.base import Backend, MonitoredLaneBatch
from qgap_jax.backends.verification import Verifier
from qgap_jax.lane import recording, state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.utils import devices, jaxpr_utils
from qgap_jax.utils.jax_config import use_float64


class ProbeFunction(NamedTuple):
    """A function from the state and inputs of a lane batch to recorded values."""

    function: AOTFunction
    state_names: list[str]  # the state arrays that it reads; it is passed no others


class RecordingExecutable:
    """A backend's executable with its probes and its verifier: all that a worker needs.

    Args:
        backend: compiles the executable.
        batch_size: the maximum number of lanes in a lane batch.
        local_instance_count: the number of MDP instances in a lane batch's environment.
        verifier: checks the lanes against plain JAX, or None if the test suite covers them.

    Attributes:
        token: a unique ID, by which a remote worker avoids compiling the executable again.
        curve_names: the names of the lane's totals, with "regret" first, and of the probes' curves.
            A curve that does not apply to the agent is listed, but never returned.
        table_names: the names of the final tables, in the same way.
    """

    def __init__(
        self,
        backend: Backend,
        batch_size: int,
        local_instance_count: int,
        verifier: Verifier | None = None,
    ) -> None:
        self.token = uuid.uuid4().hex
        self.batch_size = batch_size
        self.verifier = verifier
        self.gpu = backend.gpu
        self.runs_probes_on_gpu = backend.runs_probes_on_gpu
        with use_float64():
            self.executable = backend.compile(batch_size, local_instance_count)
        probe_curve_names, self.curve_probe = _trace_probes(
            recording.compute_probe_curves, backend, batch_size, local_instance_count
        )
        self.table_names, self.table_probe = _trace_probes(
            recording.compute_final_tables, backend, batch_size, local_instance_count
        )
        total_names = sorted(backend.abstract_state.tally.totals, key=lambda name: name != "regret")
        self.curve_names = total_names + probe_curve_names

    def export(self) -> None:
        """Serialise all JAX functions, so that the executable can be pickled.

        Raises:
            NotImplementedError: if the agent or a probe contains a Python callback.
        """
        for function in self.executable.list_aot_functions():
            function.export("cuda" if self.gpu else "cpu")
        if self.verifier is not None:
            for function in self.verifier.executable.list_aot_functions():
                function.export("cpu")
        for probe in (self.curve_probe, self.table_probe):
            if probe is not None:
                probe.function.export("cuda" if self.runs_probes_on_gpu else "cpu")

    def load(
        self, lane_inputs: LaneInputs, state: Arrays | None = None, worker: int = 0
    ) -> "RecordingLaneBatch":
        """Create a lane batch that also evaluates the probes. See `Executable.load`."""
        return RecordingLaneBatch(self, lane_inputs, state, worker)


def _trace_probes(
    compute_records: Callable[[LaneProgram, LaneState], Mapping[str, Array | None]],
    backend: Backend,
    batch_size: int,
    local_instance_count: int,
) -> tuple[list[str], ProbeFunction | None]:
    """Trace `compute_records` for a lane batch.

    Returns:
        The names of all records, and a function for those that apply to the agent, if any do.
    """
    record_options = backend.lane.config.record_options
    if not (record_options.probes or record_options.policy):
        return [], None
    with use_float64():
        state_shapes = state_arrays.get_array_shapes(backend.abstract_state, batch_size)
        input_shapes = state_arrays.get_input_shapes(backend.lane, batch_size, local_instance_count)
    record_names: list[str] = []  # set during tracing

    def probe_lane(arrays: Arrays, inputs: LaneInputs) -> dict[str, Array]:
        placeholders = {
            name: jnp.zeros(array.shape[1:], array.dtype) for name, array in state_shapes.items()
        }
        state = state_arrays.unflatten_state(
            backend.abstract_state, placeholders | arrays, None, inputs
        )
        lane = state_arrays.bind_parameters(
            backend.lane, inputs.hyperparameters, inputs.environment
        )
        records = compute_records(lane, state)
        record_names[:] = records
        return {name: value for name, value in records.items() if value is not None}

    probe_batch = jax.vmap(probe_lane, (0, state_arrays.LANE_INPUT_AXES))

    # The first trace finds the state arrays that are read, so that no others are copied.
    jaxpr = AOTFunction(probe_batch, state_shapes, input_shapes).jaxpr.jaxpr
    if not jaxpr.outvars:
        return record_names, None
    live_variables = jaxpr_utils.find_live_code(jaxpr)[1]
    state_variables = zip(sorted(state_shapes), jaxpr.invars, strict=False)
    state_names = [name for name, variable in state_variables if variable in live_variables]

    function = AOTFunction(
        probe_batch,
        {name: state_shapes[name] for name in state_names},
        input_shapes,
        options=None if backend.runs_probes_on_gpu else xla_workarounds.OPTIONS,
    )
    return record_names, ProbeFunction(function, state_names)


class RecordingLaneBatch:
    """A backend's lane batch, which is paused at each record episode to evaluate the probes.

    Attributes:
        lane_count: the number n of lanes.
    """

    def __init__(
        self,
        executable: RecordingExecutable,
        lane_inputs: LaneInputs,
        state: Arrays | None,
        worker: int,
    ) -> None:
        self.lane_count = len(lane_inputs.seeds)
        self._executable = executable
        self._lane_inputs = lane_inputs
        self._worker = worker
        self._lane_batch = executable.executable.load(lane_inputs, state, worker)
        if executable.curve_probe is not None:
            executable.curve_probe.function.compile(self._probe_device)

    @property
    def is_error_free(self) -> bool:
        """Whether it is known, without a copy of the state, that no lane has set an error flag."""
        return isinstance(self._lane_batch, MonitoredLaneBatch) and self._lane_batch.is_error_free

    @property
    def fallback_reason(self) -> str | None:
        """Why the lanes run on the portable backend instead of the selected one, or None."""
        if isinstance(self._lane_batch, MonitoredLaneBatch):
            return self._lane_batch.fallback_reason
        return None

    def run_episodes(
        self, start_episode: int, record_episodes: Sequence[int], end_episode: int
    ) -> Arrays:
        """Run all lanes from `start_episode` to `end_episode`.

        Args:
            start_episode: the number of episodes that the lanes have completed.
            record_episodes: increasing episode counts in (start_episode, end_episode].
            end_episode: the number of episodes that they will have completed.

        Returns:
            The totals and the probes' curves, each of shape (len(record_episodes), n).
        """
        probe = self._executable.curve_probe
        if probe is None or not record_episodes:
            sync_episodes = list(record_episodes)
            if not sync_episodes or sync_episodes[-1] != end_episode:
                sync_episodes.append(end_episode)
            totals = self._lane_batch.run_episodes(start_episode, sync_episodes)
            return {name: total[: len(record_episodes)] for name, total in totals.items()}

        rows = []
        episode = start_episode
        for record_episode in record_episodes:
            totals = self._lane_batch.run_episodes(episode, [record_episode])
            row = {name: total[0] for name, total in totals.items()}
            rows.append(row | self._evaluate_probe(probe))
            episode = record_episode
        if episode < end_episode:
            self._lane_batch.run_episodes(episode, [end_episode])
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def get_state(self) -> Arrays:
        """Return a copy of the lanes' state, as named arrays of shape (n, ...)."""
        return self._lane_batch.get_state()

    def get_final_tables(self) -> Arrays:
        """Return the probes' final tables (n, H, S, A), and the policy (n, H, S) if recorded."""
        if self._executable.table_probe is None:
            return {}
        return self._evaluate_probe(self._executable.table_probe)

    def _evaluate_probe(self, probe: ProbeFunction) -> Arrays:
        state = self._lane_batch.get_state(probe.state_names)
        state = {name: state[name] for name in probe.state_names}
        state = state_arrays.pad_batch(state, self._executable.batch_size)
        records = probe.function(self._probe_device, state, self._probe_inputs)
        return {name: np.asarray(value)[: self.lane_count] for name, value in records.items()}

    @functools.cached_property
    def _probe_device(self) -> jax.Device:
        return devices.get_device(self._executable.runs_probes_on_gpu, self._worker)

    @functools.cached_property
    def _probe_inputs(self) -> LaneInputs:
        """The lane inputs on the probes' device, padded to the batch size."""
        with use_float64():
            padded_inputs = state_arrays.pad_batch(self._lane_inputs, self._executable.batch_size)
            return jax.device_put(padded_inputs, self._probe_device)
