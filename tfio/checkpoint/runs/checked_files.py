"""Single files against their expected size and CRC32C: finding them, summing them up, and copying them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.runs.manifest import StoredFile
from tfio.crc32c import crc32c
from tfio.errors import DataLossError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import join

_CHUNK_BYTES = 4 << 20


def stat_listed(storage: Storage, folder: str, listed: StoredFile) -> Entry:
    """A file of a checkpoint, if it is there at its size."""
    url = join(folder, listed.name)
    try:
        file = storage.stat(url, fresh=True)
    except FileNotFoundError:
        raise DataLossError(f"{redact(url)}: this file of the checkpoint is missing") from None
    if file.size != listed.size:
        raise damaged(file, f"expected {listed.size} bytes, but the file has {file.size}")
    return file


def check_crc(file: Entry, expected: int | None, found: int, what: str = "the file") -> None:
    if expected not in (None, found):
        raise damaged(file, f"{what} is damaged: expected CRC32C {expected}, found {found}")


def checksum_of(storage: Storage, file: str | Entry, use: Callable[[memoryview], object] = len) -> int:
    """Reads a file in order, showing each chunk to `use`."""
    entry = file if isinstance(file, Entry) else storage.stat(file, fresh=True)
    if not entry.size:
        return 0
    buffer = memoryview(bytearray(min(_CHUNK_BYTES, entry.size)))
    crc = size_bytes = 0
    with storage.reader(entry) as reader:
        while found := reader.readinto(buffer):
            crc, size_bytes = crc32c(buffer[:found], crc), size_bytes + found
            use(buffer[:found])
    if size_bytes != entry.size:
        raise damaged(entry, f"expected {entry.size} bytes, but found {size_bytes}")
    return crc


def copy_verified(
    storage: Storage,
    file: Entry,
    target: str,
    expected: int | None,
    *,
    replace: bool,
    on_copied: Callable[[int], None],
) -> None:
    """Checks the source before the copy is published, then reads the copy back and removes it if wrong."""
    with storage.writer(target, exclusive=not replace) as out:
        crc = checksum_of(storage, file, lambda chunk: on_copied(out.write(chunk)))
        check_crc(file, expected, crc)
    copy = storage.stat(target, fresh=True)
    try:
        check_crc(copy, crc, checksum_of(storage, copy), "the copy")
    except DataLossError:
        with suppress(OSError):
            storage.remove(target)
        raise
