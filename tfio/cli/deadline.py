"""Makes Ctrl-C end a command within a second, whatever it is doing.

Python raises `KeyboardInterrupt` only between its own steps, so not within a long query, and cleaning up may
wait for a store, a lock or a pipe. A kill at any moment is safe, so what is not done in time is left undone.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress

INTERRUPTED = 130
_GRACE_SECONDS = 0.7  # Longer than the wait for unfinished uploads to be aborted.
_SHOW_CURSOR = b"\x1b[?25h\n"


def enforce() -> None:
    """Call on the main thread."""
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    with suppress(RuntimeError):  # No thread can be started; most commands work even so.
        threading.Thread(target=_watch, args=(arrivals,), name="tfio-deadline", daemon=True).start()


def _watch(arrivals: int) -> None:
    while signal.SIGINT not in os.read(arrivals, 64):
        pass
    time.sleep(_GRACE_SECONDS)
    if os.isatty(2):  # A progress bar may have hidden it.
        with suppress(OSError):
            os.write(2, _SHOW_CURSOR)
    os._exit(INTERRUPTED)
