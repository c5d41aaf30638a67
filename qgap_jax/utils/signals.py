"""Signal handling that cannot lose a `KeyboardInterrupt`.

Python raises `KeyboardInterrupt` in whichever code is running. If that is a destructor, or JAX's
garbage collection callback, the exception is discarded. The handler therefore also sets a flag,
which long-running code polls with `raise_if_interrupted`.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)

_interrupt_requested = threading.Event()


@contextlib.contextmanager
def handle_signals(signals: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """Convert signals to `KeyboardInterrupt` within a block.

    This has no effect outside the main thread.

    Args:
        signals: the signal numbers. One that is ignored or has a custom handler is left unchanged.

    Raises:
        KeyboardInterrupt: if one of the signals arrives, at the latest when the block ends.
    """
    previous_handlers = {}
    if _is_main_thread():
        for signal_number in signals:
            handler = signal.getsignal(signal_number)
            if handler in _DEFAULT_HANDLERS:
                previous_handlers[signal_number] = handler
    if not previous_handlers:
        yield
        return

    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
    try:
        for signal_number in previous_handlers:
            signal.signal(signal_number, _request_interrupt)
        yield
        raise_if_interrupted()
    except Exception:
        raise_if_interrupted()  # interrupted code, such as an import, may raise a different error
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        sys.unraisablehook = previous_hook
        _interrupt_requested.clear()


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if this is the main thread and a handled signal has arrived."""
    if _interrupt_requested.is_set() and _is_main_thread():
        raise KeyboardInterrupt


def _request_interrupt(signal_number: int, frame: FrameType | None) -> None:
    # Batch schedulers repeat their signals, which must not interrupt the final checkpoint.
    if signal_number == signal.SIGINT or not _interrupt_requested.is_set():
        _interrupt_requested.set()
        raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
