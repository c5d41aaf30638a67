"""Progress reports: a bar on a terminal or in a notebook, and otherwise occasional log lines."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Protocol

_INITIAL_LOG_INTERVAL_SECONDS = 5.0  # doubles after each line
_MAX_LOG_INTERVAL_SECONDS = 300.0


class Progress(Protocol):
    """The methods of a `tqdm` progress bar that a run calls."""

    def update(self, episode_count: int, /) -> object:
        """Add `episode_count` completed episodes."""

    def clear(self) -> None:
        """Erase the display, before other output is written."""


class NullProgress:
    """A `Progress` that displays nothing."""

    def update(self, episode_count: int) -> None:
        """Do nothing."""

    def clear(self) -> None:
        """Do nothing."""


@contextlib.contextmanager
def show_progress(title: str, total_episodes: int, completed_episodes: int) -> Iterator[Progress]:
    """Display progress on standard error for the duration of the context.

    Args:
        title: the prefix of the display.
        total_episodes: the number of episodes of the run, summed over lanes.
        completed_episodes: how many of them a checkpoint has supplied.

    Yields:
        The display, to be updated by the caller.
    """
    if not (sys.stderr.isatty() or _is_in_notebook()):
        yield _LogProgress(title, total_episodes, completed_episodes)
        return
    from tqdm.auto import tqdm

    with tqdm(
        desc=title,
        total=total_episodes,
        initial=completed_episodes,
        unit=" episodes",
        unit_scale=True,
        smoothing=0.05,
        delay=1,
    ) as progress_bar:
        yield progress_bar


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _LogProgress(NullProgress):
    """Prints lines at growing intervals, since a bar's carriage returns would flood a log file."""

    def __init__(self, title: str, total_episodes: int, completed_episodes: int) -> None:
        self._title = title
        self._total_episodes = total_episodes
        self._completed_episodes = completed_episodes
        self._start_time = time.monotonic()
        self._interval_seconds = _INITIAL_LOG_INTERVAL_SECONDS
        self._next_line_seconds = _INITIAL_LOG_INTERVAL_SECONDS  # since `_start_time`
        self._last_line: tuple[float, int] | None = None  # its seconds and completed episodes

    def update(self, episode_count: int) -> None:
        """Add `episode_count` completed episodes, and print a line if one is due."""
        self._completed_episodes += episode_count
        elapsed_seconds = time.monotonic() - self._start_time
        is_due = elapsed_seconds >= self._next_line_seconds
        needs_final_line = self._last_line and self._completed_episodes == self._total_episodes
        if episode_count and (is_due or needs_final_line):
            self._print_line(elapsed_seconds)
            self._last_line = (elapsed_seconds, self._completed_episodes)
            self._interval_seconds = min(2 * self._interval_seconds, _MAX_LOG_INTERVAL_SECONDS)
            self._next_line_seconds = elapsed_seconds + self._interval_seconds

    def _print_line(self, elapsed_seconds: float) -> None:
        from tqdm import tqdm

        percent = 100 * self._completed_episodes // self._total_episodes
        line = (
            f"{self._title}: {percent}% of {self._total_episodes:,} episodes after "
            f"{tqdm.format_interval(elapsed_seconds)}"
        )
        # The time before the first line is mostly compilation, which says nothing about the speed.
        if self._last_line is not None and percent < 100:
            last_seconds, last_episodes = self._last_line
            speed = (self._completed_episodes - last_episodes) / (elapsed_seconds - last_seconds)
            remaining_seconds = (self._total_episodes - self._completed_episodes) / speed
            line += f", {tqdm.format_interval(remaining_seconds)} to go"
        print(line, file=sys.stderr, flush=True)
