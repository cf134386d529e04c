"""Opens files for writing, in each mode."""

from __future__ import annotations

import errno
import functools
import io
import os
import shutil
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING

from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.parts import PartStream
from tfio.fs.urls import UrlLike
from tfio.fs.writer import BUFFER_BYTES, RawWriter, Sink, Updater, Writer

if TYPE_CHECKING:
    from tfio.fs.storage import Storage

CHUNK_BYTES = 1 << 20


class _FileSink:
    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def write(self, data: memoryview, *, borrow: bool = False) -> None:
        self._upload.send(0, data)

    def commit(self) -> None:
        self._upload.commit()

    def abort(self, *, patient: bool = True) -> None:
        self._upload.abort()


class _Spool:
    """Keeps a file on the local disk, where it can be read and changed, until it is committed."""

    def __init__(self, sink: Sink) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sink = sink

    def write(self, data: memoryview, *, borrow: bool = False) -> None:
        while data:
            data = data[self.file.write(data) :]

    def commit(self) -> None:
        with self.file:
            self.file.seek(0)
            pour(self.file, self._sink)
        self._sink.commit()

    def abort(self, *, patient: bool = True) -> None:
        self.file.close()
        self._sink.abort(patient=patient)


def pour(file: io.RawIOBase | io.BufferedIOBase, sink: Sink) -> None:
    buffer = memoryview(bytearray(CHUNK_BYTES))
    while found := file.readinto(buffer):
        sink.write(buffer[:found])


def sink_for(storage: Storage, url: UrlLike, exclusive: bool) -> tuple[Sink, Upload]:
    backend, canonical, _ = storage.resolve(url)
    if os.fspath(url).endswith("/"):
        raise os_error(errno.EISDIR, os.fspath(url))
    upload = backend.upload(canonical, exclusive=exclusive)
    return _FileSink(upload) if upload.file else PartStream(upload, storage.config.fetch), upload


def write_whole(storage: Storage, url: UrlLike, data: memoryview, exclusive: bool) -> None:
    sink, upload = sink_for(storage, url, exclusive)
    raw = RawWriter(upload.url, "wb", sink, None, functools.partial(storage.forget, upload.url))
    try:
        sink.write(data, borrow=True)
        raw.close()
    finally:
        raw.abort()


def _raw(storage: Storage, url: UrlLike, mode: str) -> RawWriter:
    with suppress(PermissionError):  # This is only to fail early: it is the commit that decides.
        if "x" in mode and storage.exists(url):
            raise os_error(errno.EEXIST, os.fspath(url))
    sink, upload = sink_for(storage, url, "x" in mode)
    file = upload.file
    if "+" in mode and file is None:
        sink = spool = _Spool(sink)
        file = spool.file
    return RawWriter(upload.url, mode, sink, file, functools.partial(storage.forget, upload.url))


def open_writer(storage: Storage, url: UrlLike, exclusive: bool) -> Writer:
    return Writer(_raw(storage, url, "xb" if exclusive else "wb"), BUFFER_BYTES)


def open_updater(storage: Storage, url: UrlLike, kind: str) -> Updater:
    """For the modes r+, w+ and x+. The changes are made to a copy, which `close` publishes."""
    if kind != "r":
        return Updater(_raw(storage, url, "xb+" if kind == "x" else "rb+"), BUFFER_BYTES)
    with storage.reader(storage.stat(url, fresh=True)) as old:
        file = Updater(_raw(storage, url, "rb+"), BUFFER_BYTES)
        try:
            shutil.copyfileobj(old, file, CHUNK_BYTES)
            file.seek(0)
        except BaseException:
            file.abort()
            raise
    return file
