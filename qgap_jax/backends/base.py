"""The interface of all backends.

    backend = select_backend(lane, gpu=False)
    executable = backend.compile(batch_size, local_instance_count)
    lane_batch = executable.load(lane_inputs, None, worker=0)
    totals = lane_batch.run_episodes(0, [100, 1000])

All backends exchange state as the named arrays of `state_arrays.flatten_state`, so a state from one
can be loaded by any other. In shapes, n is the number of lanes in a lane batch.
"""

import abc
from collections.abc import Collection, Sequence
from typing import Protocol

from qgap_jax.backends.aot import AOTFunction
from qgap_jax.lane import state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.lane.state_arrays import Arrays, LaneInputs


class LaneBatch(Protocol):
    """A set of lanes on one device, all of which have completed the same number of episodes."""

    def run_episodes(self, start_episode: int, sync_episodes: Sequence[int]) -> Arrays:
        """Run all lanes from `start_episode` to `sync_episodes[-1]`.

        Args:
            start_episode: the number of episodes that the lanes have completed.
            sync_episodes: the increasing episode counts at which to record the totals.

        Returns:
            Each cumulative total, such as "regret", with shape (len(sync_episodes), n).
        """

    def get_state(self, names: Collection[str] | None = None) -> Arrays:
        """Copy the lanes' state to the host.

        Args:
            names: the arrays that the caller needs, or None for all. Others may be returned too.

        Returns:
            Arrays of shape (n, ...), with the names of `state_arrays.flatten_state`.
        """


class MonitoredLaneBatch(LaneBatch):
    """A lane batch that reports its status without a copy of its state to the host.

    Attributes:
        fallback_reason: why the batch runs on the portable backend instead of its own, or None.
    """

    fallback_reason: str | None = None

    @property
    @abc.abstractmethod
    def is_error_free(self) -> bool:
        """Whether it is known that no lane has set an error flag."""


class Executable(Protocol):
    """A traced program that creates lane batches. It is picklable, and contains no user code."""

    def load(self, lane_inputs: LaneInputs, state: Arrays | None, worker: int) -> LaneBatch:
        """Create a lane batch, generating machine code for its device on first use.

        Args:
            lane_inputs: the hyperparameters, seeds and MDP instances of n lanes.
            state: arrays of shape (n, ...), which are not modified, or None for the initial state.
            worker: the index of the calling worker, which selects the GPU.

        Returns:
            The lanes, ready to run.
        """

    def list_aot_functions(self) -> list[AOTFunction]:
        """Return the JAX functions that must be exported before this executable is pickled."""


class Backend(abc.ABC):
    """One way to run one lane program. The constructor may raise `UnsupportedProgramError`.

    Attributes:
        name: the name that results record, such as "cpu-kernel".
        gpu: whether the lanes run on a GPU.
        has_dynamic_batch_size: whether a batch with fewer lanes than `batch_size` costs less.
        lane: the program to run.
        abstract_state: the shapes and dtypes of one lane's state.
        shapes: the same for the named arrays of `state_arrays.flatten_state`.
        fallback_reason: why `select_backend` rejected a faster backend, or None.
    """

    name: str
    gpu: bool
    has_dynamic_batch_size: bool
    fallback_reason: str | None = None

    def __init__(self, lane: LaneProgram, abstract_state: LaneState) -> None:
        self.lane = lane
        self.abstract_state = abstract_state
        self.shapes = state_arrays.get_array_shapes(abstract_state)

    @property
    def lane_bytes(self) -> int:
        """The size of one lane's state."""
        return state_arrays.count_bytes(self.shapes)

    @property
    def runs_probes_on_gpu(self) -> bool:
        """Whether JAX evaluates the probes on the GPU, and not on the host."""
        return self.gpu

    @abc.abstractmethod
    def compile(self, batch_size: int, local_instance_count: int) -> Executable:
        """Return an executable for up to `batch_size` lanes on `local_instance_count` instances."""
