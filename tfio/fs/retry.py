"""Retries with back-off, for the requests that a back end's own client does not retry."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("tfio.fs")

ATTEMPTS = 8
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_jitter = random.SystemRandom()  # Leaves the user's seeded generator alone, and differs between forks.

sleep: Callable[[float], None] = time.sleep


class TransientError(ConnectionError):
    """A failure that another try may not meet: a timeout, a reset, a cut body, a 429 or 5xx reply."""


def retrying(action: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
    """Calls `action` until it stops raising `TransientError`; gives up with a `ConnectionError`."""
    attempt = 0
    while True:
        try:
            return action()
        except TransientError as error:
            attempt += 1
            if attempt == ATTEMPTS:
                raise ConnectionError(f"{error} (gave up after {ATTEMPTS} tries)") from error
            log.info("retrying: %s", error)
        on_retry()
        sleep(
            min(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1), _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1)
        )
