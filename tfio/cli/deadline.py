"""Makes Ctrl-C end a command within a second, whatever it is doing.

Python raises `KeyboardInterrupt` only between its own steps, so not within a long query, and cleaning up may
wait for a store, a lock or a pipe. A kill at any moment is safe, so what is not done in time is left undone.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress

INTERRUPTED = 130
_GRACE_SECONDS = 0.6  # Longer than the wait for unfinished uploads to be aborted.
_SHOW_CURSOR = b"\x1b[?25h\n"


def enforce() -> threading.Event:
    """Call on the main thread. The event is set once Ctrl-C has been pressed."""
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    pressed = threading.Event()
    atexit.register(_skip_teardown, pressed)  # The library's hooks are registered later, so they run first.
    with suppress(RuntimeError):  # No thread can be started; most commands work even so.
        threading.Thread(target=_watch, args=(arrivals, pressed), name="tfio-deadline", daemon=True).start()
    return pressed


def _skip_teardown(pressed: threading.Event) -> None:
    """Taking large libraries' modules apart may take a second, during which the watching thread is frozen."""
    if pressed.is_set():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(INTERRUPTED)


def _watch(arrivals: int, pressed: threading.Event) -> None:
    while signal.SIGINT not in os.read(arrivals, 64):
        pass
    pressed.set()
    time.sleep(_GRACE_SECONDS)
    if os.isatty(2):  # A progress bar may have hidden it.
        with suppress(OSError):
            os.write(2, _SHOW_CURSOR)
    os._exit(INTERRUPTED)
