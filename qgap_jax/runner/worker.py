"""Runs one chunk, as a pure function from a state to a later state, in any thread or process."""

import bisect
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from qgap_jax.backends.recording import RecordingExecutable
from qgap_jax.backends.verification import Verifier
from qgap_jax.lane.state import ErrorFlag
from qgap_jax.lane.state_arrays import Arrays, LaneInputs
from qgap_jax.utils import devices

# The target duration of one call of a kernel, so that Ctrl-C and the progress bar respond quickly.
_TARGET_CALL_SECONDS = 0.1
_MAX_CALL_GROWTH = 256  # the maximum ratio of one call's episodes to the previous call's
_VERIFICATION_GROWTH = 4  # the ratio of successive verified episodes, at a kernel's first use

# For each executable: the episodes, summed over lanes, that take `_TARGET_CALL_SECONDS`, as last
# measured.
_lane_episodes_per_call = weakref.WeakKeyDictionary[RecordingExecutable, int]()
# For each executable: the devices on which its first use has been verified.
_verified_devices = weakref.WeakKeyDictionary[RecordingExecutable, set[jax.Device]]()


class Chunk(NamedTuple):
    """A request to run n lanes until `end_episode` or until `timeout_seconds`, whichever is first.

    Attributes:
        lane_inputs: the lanes' hyperparameters, seeds and MDP instances.
        state: arrays of shape (n, ...), or None before the first episode.
        start_episode: the number of episodes that the lanes have completed.
        end_episode: the number of episodes at which they are finished.
        record_episodes: all the episode counts at which the job records its curves.
        timeout_seconds: the time after which no further call of the kernel is started.
        keep_final_state: whether to return the state even if the lanes finish.
    """

    lane_inputs: LaneInputs
    state: Arrays | None
    start_episode: int
    end_episode: int
    record_episodes: Sequence[int]
    timeout_seconds: float
    keep_final_state: bool


class ChunkResult(NamedTuple):
    """The progress and the records of n lanes after a chunk."""

    completed_episodes: int  # the number of episodes that the lanes have completed in total
    state: Arrays | None  # (n, ...); None if the lanes are finished and the state is not needed
    curves: Arrays  # (record episodes within the chunk, n)
    tables: Arrays  # (n, ...); empty until the lanes are finished
    invalid_lane: tuple[int, str] | None = None  # the result of `find_invalid_lane`
    fallback_reason: str | None = None  # why the portable backend replaced the selected one
    mismatch: str | None = None  # how the kernel failed verification. No other field is then valid.


def run_chunk(
    executable: RecordingExecutable,
    chunk: Chunk,
    worker: int = 0,
    should_continue: Callable[[int], bool] = lambda episode_count: True,
    record_curves: Callable[[int, Arrays], None] | None = None,
) -> ChunkResult:
    """Load a lane batch, run it for one chunk, and verify it if the executable has a verifier.

    Args:
        executable: the program of the lanes' family.
        chunk: the lanes and their state, which is not modified.
        worker: the index of the calling worker, which selects the GPU.
        should_continue: is called after each call of the kernel with the new episodes, summed over
            lanes. If it returns False, the chunk ends early.
        record_curves: if given, receives the curves of each call instead of the result, preceded by
            the index of their first record episode. Lanes that are known to be error-free then
            ignore the timeout, so that their state stays on the GPU.

    Returns:
        The lanes' new state and records.
    """
    runner = _ChunkRunner(executable, chunk, worker, should_continue, record_curves)
    if executable.verifier is None or runner.lane_batch.fallback_reason:
        runner.run_until(chunk.end_episode)
        return runner.make_result()

    verified_devices = _verified_devices.setdefault(executable, set())
    device = devices.get_device(executable.gpu, worker)
    mismatch = None
    if device not in verified_devices:
        mismatch = runner.verify_at_growing_intervals(executable.verifier)
    if mismatch is None:
        verified_devices.add(device)
        mismatch = runner.run_and_verify_end(executable.verifier)
    if mismatch is None:
        return runner.make_result()
    return ChunkResult(chunk.start_episode, state=None, curves={}, tables={}, mismatch=mismatch)


class _ChunkRunner:
    """A chunk in progress, which calls the kernel for about `_TARGET_CALL_SECONDS` at a time."""

    def __init__(
        self,
        executable: RecordingExecutable,
        chunk: Chunk,
        worker: int,
        should_continue: Callable[[int], bool],
        record_curves: Callable[[int, Arrays], None] | None,
    ) -> None:
        self.lane_batch = executable.load(chunk.lane_inputs, chunk.state, worker)
        self._executable = executable
        self._chunk = chunk
        self._should_continue = should_continue
        self._record_curves = record_curves
        self._completed_episodes = chunk.start_episode
        self._should_stop = False
        self._curve_parts: list[Arrays] = []
        self._cached_state: Arrays | None = None
        self._deadline = time.perf_counter() + chunk.timeout_seconds

    def run_until(self, end_episode: int) -> None:
        """Run until `end_episode`, or until the chunk times out or is cancelled."""
        while self._completed_episodes < end_episode and not self._should_stop:
            self._call_kernel(end_episode)

    def verify_at_growing_intervals(self, verifier: Verifier) -> str | None:
        """Run all but the last episodes, verifying the first ones and then ever fewer.

        Returns:
            The first mismatch, or None.
        """
        end_episode = self._chunk.end_episode - verifier.episode_count
        while self._completed_episodes < end_episode and not self._should_stop:
            if mismatch := self._verify_next_episodes(verifier):
                return mismatch
            self.run_until(min(_VERIFICATION_GROWTH * self._completed_episodes, end_episode))
        return None

    def run_and_verify_end(self, verifier: Verifier) -> str | None:
        """Finish the chunk with verified episodes, so that no state leaves a worker unverified.

        Returns:
            The mismatch, or None.
        """
        self.run_until(self._chunk.end_episode - verifier.episode_count)
        if self._completed_episodes == self._chunk.end_episode:
            return None
        return self._verify_next_episodes(verifier)

    def make_result(self) -> ChunkResult:
        """Collect the state and the records, and check the state."""
        state = self._get_state()
        is_finished = self._completed_episodes == self._chunk.end_episode
        tables = {}
        if is_finished:
            tables = self.lane_batch.get_final_tables() | {"visits": state["visits"]}
        curves = {}
        if parts := self._curve_parts:
            curves = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return ChunkResult(
            self._completed_episodes,
            state=state if self._chunk.keep_final_state or not is_finished else None,
            curves=curves,
            tables=tables,
            invalid_lane=find_invalid_lane(state, self._completed_episodes),
            fallback_reason=self.lane_batch.fallback_reason,
        )

    def _verify_next_episodes(self, verifier: Verifier) -> str | None:
        """Run and verify `verifier.episode_count` episodes, even after a timeout."""
        start_episode = self._completed_episodes
        start_state = self._get_state() if start_episode else None
        end_episode = min(start_episode + verifier.episode_count, self._chunk.end_episode)
        while self._completed_episodes < end_episode:
            self._call_kernel(end_episode)
        return verifier.find_mismatch(
            self._chunk.lane_inputs, start_state, self._get_state(), start_episode, end_episode
        )

    def _get_state(self) -> Arrays:
        if self._cached_state is None:
            self._cached_state = self.lane_batch.get_state()
        return self._cached_state

    def _call_kernel(self, max_episode: int) -> None:
        """Run for about `_TARGET_CALL_SECONDS`, or for one episode if the speed is unknown."""
        lane_count = self.lane_batch.lane_count
        episodes_per_call = max(1, _lane_episodes_per_call.get(self._executable, 0) // lane_count)
        start_episode = self._completed_episodes
        end_episode = min(start_episode + episodes_per_call, max_episode)
        first_index = bisect.bisect_right(self._chunk.record_episodes, start_episode)
        end_index = bisect.bisect_right(self._chunk.record_episodes, end_episode)
        record_episodes = self._chunk.record_episodes[first_index:end_index]

        start_time = time.perf_counter()
        curves = self.lane_batch.run_episodes(start_episode, record_episodes, end_episode)
        if record_episodes and self._record_curves is not None:
            self._record_curves(first_index, curves)
        elif record_episodes:
            self._curve_parts.append(curves)
        end_time = time.perf_counter()
        self._completed_episodes = end_episode
        self._cached_state = None

        episode_count = end_episode - start_episode
        seconds = end_time - start_time
        # A call that `max_episode` has truncated would underestimate the speed.
        if episode_count == episodes_per_call or seconds > _TARGET_CALL_SECONDS:
            growth = min(_TARGET_CALL_SECONDS / seconds, _MAX_CALL_GROWTH)
            _lane_episodes_per_call[self._executable] = int(episode_count * lane_count * growth)

        is_cancelled = not self._should_continue(episode_count * lane_count)
        stays_on_device = self._record_curves is not None and self.lane_batch.is_error_free
        if is_cancelled or (end_time > self._deadline and not stays_on_device):
            self._should_stop = True


def find_invalid_lane(
    state: Arrays, completed_episodes: int | np.ndarray
) -> tuple[int, str] | None:
    """Check the lanes' error flags, floats and visit counts.

    Args:
        state: the state of n lanes, as named arrays of shape (n, ...).
        completed_episodes: the number of episodes that they have run: a scalar, or shape (n,).

    Returns:
        The row of the first invalid lane and a verb phrase that describes the error, or None.
    """
    error_flags = state["tally/faults"]
    if error_flags.any():
        return _describe_error_flags(error_flags)
    for name, array in state.items():
        is_probe_sum = name.startswith("sums/")  # for which NaN is a valid value
        if array.dtype.kind == "f" and not is_probe_sum and np.isnan(array.max(initial=0)):
            return _find_first_row(np.isnan(array)), f"computed a NaN in {name}"
    visits_per_step = np.einsum("nhsa->nh", state["visits"])
    has_wrong_sum = visits_per_step != np.reshape(completed_episodes, (-1, 1))
    if has_wrong_sum.any():
        return _find_first_row(has_wrong_sum), "has visits that do not sum to its episodes"
    return None


def _describe_error_flags(error_flags: np.ndarray) -> tuple[int, str]:
    """Return a lane's row and its error. An invalid action is last, as the others can cause it."""
    descriptions = {
        ErrorFlag.NAN: "computed a NaN",
        ErrorFlag.SWAPPED_BOUNDS: "returned its estimate as (lower, upper), not (upper, lower),",
    }
    for flag, description in descriptions.items():
        is_set = error_flags & flag.value
        if is_set.any():
            return _find_first_row(is_set), description
    return _find_first_row(error_flags), "chose an action outside 0..A-1 or an unavailable action"


def _find_first_row(mask: np.ndarray) -> int:
    """Return the first index along axis 0 at which `mask` has a nonzero element."""
    return int(mask.reshape(len(mask), -1).any(axis=1).argmax())
