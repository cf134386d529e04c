"""Lets the ranks of a torch.distributed job fill one attempt.

They talk through the process group's key-value store, not through collectives: a rank that fails must be able
to say so while the others wait inside a collective of the writer's own.
"""

from __future__ import annotations

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (FileExistsError, FileNotFoundError, PermissionError, TimeoutError)
}
_entered: Counter[str] = Counter()  # The same on every rank, since each enters every block.


def process_group() -> Any:
    """torch's default group, if this process is one of several. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    ready = dist is not None and dist.is_available() and dist.is_initialized()
    return dist.group.WORLD if dist is not None and ready and dist.get_world_size() > 1 else None


@contextmanager
def together(group: Any, run: str, step: int, alone: AbstractContextManager[str]) -> Iterator[str]:
    """Rank 0 enters `alone`, and leaves it once every rank has left this block. All learn how it ended."""
    subject = hashlib.sha256(f"{run} {step}".encode(errors="backslashreplace")).hexdigest()[:16]
    _entered[subject] += 1
    board = _Board(group.get_group_store(), f"tfio/{subject}/{_entered[subject]}", f"{run}, step {step}")
    with _follow(board, group.rank()) if group.rank() else _lead(board, group.size(), alone) as url:
        yield url


@contextmanager
def _lead(board: _Board, size: int, alone: AbstractContextManager[str]) -> Iterator[str]:
    others = range(1, size)
    url = None
    try:
        with alone as url:
            board.post("folder", 0, url)
            yield url
            for rank in others:
                board.take("written", rank)
    except BaseException as error:
        board.post_error("folder" if url is None else "outcome", 0, error)
        raise
    board.post("outcome", 0)
    for rank in others:  # The store may live in this process, which is free to exit after this.
        board.take("left", rank)
    board.clear([("folder", 0), ("outcome", 0), *((t, r) for t in ("written", "left") for r in others)])


@contextmanager
def _follow(board: _Board, rank: int) -> Iterator[str]:
    url = board.take("folder", 0)
    try:
        yield url
    except BaseException as error:
        board.post_error("written", rank, error)
        raise
    board.post("written", rank)
    board.take("outcome", 0)
    board.post("left", rank)


class _Board:
    """Messages by topic and sender."""

    def __init__(self, store: Any, prefix: str, label: str) -> None:
        self._store = store
        self._prefix = prefix
        self._label = label

    def post(self, topic: str, rank: int, text: str = "", error: str | None = None) -> None:
        self._store.set(f"{self._prefix}/{topic}/{rank}", json.dumps([text, error]))

    def post_error(self, topic: str, rank: int, error: BaseException) -> None:
        with suppress(RuntimeError):  # With the store gone, the first error is the one to report.
            self.post(topic, rank, str(error), type(error).__name__)

    def take(self, topic: str, rank: int) -> str:
        """Waits as long as the group's timeout. Raises the error that the sender posted, if it did."""
        try:
            text, error = json.loads(self._store.get(f"{self._prefix}/{topic}/{rank}"))
        except RuntimeError as silence:
            raise TimeoutError(
                f"{self._label}: no word from rank {rank}. Every rank must enter saving() with the same "
                "URL and step; to save from one rank alone, pass distributed=False"
            ) from silence
        if error is not None:
            raise _ERRORS.get(error, RuntimeError)(f"{self._label}: rank {rank} failed: {error}: {text}")
        return str(text)

    def clear(self, messages: list[tuple[str, int]]) -> None:
        for topic, rank in messages:
            self._store.delete_key(f"{self._prefix}/{topic}/{rank}")
