"""Defer Ctrl-C and a scheduler's SIGTERM until the run is in a state that can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopState:
    is_requested: bool = False
    # While this is set, a signal only sets `is_requested`. Otherwise it also raises KeyboardInterrupt.
    is_deferred: bool = False


@contextmanager
def handle_stop_signals() -> Iterator[StopState]:
    """Install handlers for the `with` block. Outside the main thread, where Python forbids that, install none."""
    stop_state = StopState()

    def handle_signal(signal_number: int, frame: object) -> None:
        # torchrun forwards a signal that its workers have already received. The duplicate must not interrupt a save.
        is_duplicate = stop_state.is_requested
        stop_state.is_requested = True
        if not stop_state.is_deferred and not is_duplicate:
            raise KeyboardInterrupt

    previous_handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that C code installed, which Python could not restore.
                if signal.getsignal(signal_number) is not None:
                    previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
        yield stop_state
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
