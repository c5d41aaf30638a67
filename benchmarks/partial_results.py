"""The time to read a partial result, and the cost of a callback."""

import contextlib
import tempfile
import time
from unittest import mock

import qgap_jax as qg
from benchmarks.timing import measure_min_seconds, measure_process, print_header, print_row
from qgap_jax.runner import execution
from qgap_jax.runner.callback import PartialResultPublisher

_EPISODES_BY_LANE_COUNT = {10: 10_000_000, 100_000: 1000}  # several seconds on two cores


def benchmark_partial_results():
    """UCB-Hoeffding at (5, 5, 5). Checkpoints are from runs that were interrupted after K."""
    print_header(
        "Lanes",
        "load (s)",
        "load in a new process (s)",
        "Run (s)",
        "With a callback (s)",
        "Calls",
        "Time in the calls (%)",
    )
    for lane_count, episodes in _EPISODES_BY_LANE_COUNT.items():
        with tempfile.TemporaryDirectory() as directory:
            _write_checkpoint(directory, lane_count, episodes)
            loading = _measure_loading(directory)
        print_row(f"{lane_count:,}", *loading, *_measure_callback(lane_count, episodes))


def _run_lanes(lane_count, episodes, **options):
    mdp = qg.random_mdp(5, 5, 5)
    return qg.run(
        qg.UCBHoeffding(), mdp, episodes, lane_count, device="cpu", progress=False, **options
    )


def _write_checkpoint(directory, lane_count, episodes):
    """Run `episodes`, extend the run, and interrupt it at its first callback."""

    def interrupt_run(partial):
        raise KeyboardInterrupt

    _run_lanes(lane_count, episodes, checkpoint=directory)
    with contextlib.suppress(KeyboardInterrupt):
        _run_lanes(lane_count, 2 * 10**8, checkpoint=directory, callback=interrupt_run)


def _measure_loading(directory):
    """Return the seconds of `load`, in this process and with Python's start and the imports."""
    (seconds,) = measure_min_seconds([lambda: qg.load(directory)])
    process = measure_process("-c", f"import qgap_jax; qgap_jax.load({directory!r})")
    return seconds, process.seconds


def _measure_callback(lane_count, episodes):
    """Time runs without and with a callback, and also the calls, whose cost is below the noise."""
    _run_lanes(lane_count, episodes=1)  # compiles
    call_seconds = []
    results = []

    class TimedPublisher(PartialResultPublisher):
        def publish_if_due(self):
            start = time.perf_counter()
            super().publish_if_due()
            call_seconds.append(time.perf_counter() - start)

    def run_with_callback():
        call_seconds.clear()
        results.clear()
        _run_lanes(lane_count, episodes, callback=lambda partial: results.append(None))

    with mock.patch.object(execution, "PartialResultPublisher", TimedPublisher):
        plain_seconds, seconds = measure_min_seconds(
            [lambda: _run_lanes(lane_count, episodes), run_with_callback], repeats=2
        )
    return plain_seconds, seconds, len(results), 100 * sum(call_seconds) / seconds
