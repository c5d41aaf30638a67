"""Publishes the partial results of a run: to its `callback`, and to `get_interrupted_result`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from qgap_jax.runner import interrupted_run
from qgap_jax.runner.result_assembly import PartialResultBuilder
from qgap_jax.runner.run_state import RunState

if TYPE_CHECKING:
    import xarray as xr

type Callback = Callable[["xr.Dataset"], object]

_INTERVAL_SECONDS = 2.0  # from the end of one call to the start of the next


class PartialResultPublisher:
    """Publishes the progress of one run, on the calling thread.

    Args:
        run_state: the run.
        callback: the argument of `run`.
        remote: whether the workers are other processes.

    Attributes:
        is_restored: whether `run_state` has all its earlier progress. Until the caller sets this,
            its counts may be ahead of its curves, so nothing is published.
    """

    def __init__(self, run_state: RunState, callback: Callback | None, remote: bool) -> None:
        self.is_restored = False
        self._run_state = run_state
        self._callback = callback
        self._builder = PartialResultBuilder(run_state, remote)
        self._next_call_time = time.monotonic() + _INTERVAL_SECONDS

    def publish_if_due(self) -> None:
        """Call the callback if the interval has elapsed, and a lane has completed an episode."""
        if time.monotonic() >= self._next_call_time and self._builder.has_started:
            self.publish_result()
            self._next_call_time = time.monotonic() + _INTERVAL_SECONDS

    def publish_result(self) -> None:
        """Call the callback, if there is one. If it raises, retain the run in memory."""
        if self._callback is None:
            return
        try:
            self._callback(self._builder.build_result())
        except Exception as error:
            interrupted_run.retain_run(self._run_state, self._builder, error)
            raise

    @contextlib.contextmanager
    def retain_on_interrupt(self) -> Iterator[None]:
        """After Ctrl-C, retain the run in memory, and give the callback its last result."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self.is_restored and self._builder.has_started:
                interrupted_run.retain_run(self._run_state, self._builder, interrupt)
                self.publish_result()
            raise
