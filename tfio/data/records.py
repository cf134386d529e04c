"""`tfio.read_records` and `tfio.RecordWriter`: TFRecord files, one record at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from isal import isal_zlib

from tfio.config import ConfigLike
from tfio.data.formats.tfrecord.encoding import encode_example
from tfio.data.formats.tfrecord.layout import MAX_RECORD_BYTES, footer, header
from tfio.errors import FileChangedError
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib", ".zz": "zlib"}
_BUFFER_BYTES = 256 << 10


def read_records(
    url: UrlLike, *, config: ConfigLike = None, storage_options: Mapping[str, Any] | None = None
) -> Iterator[bytes]:
    """The payloads of one file, plain or compressed. `DataLossError` follows the last sound record."""
    storage = Storage(config, storage_options)
    return _payloads(storage, url, storage.stat(url))


def _payloads(storage: Storage, url: UrlLike, entry: Entry) -> Iterator[bytes]:
    from tfio.data.formats.tfrecord.chunks import Chunk, read_chunks  # Writers need no kernels.

    delivered = False
    for may_reopen in (True, False):
        try:
            with storage.source(entry) as source:
                for chunk in read_chunks(source):
                    assert isinstance(chunk, Chunk)
                    delivered = True
                    yield from chunk.payloads()
            return
        except FileChangedError:
            if delivered or not may_reopen:
                raise
            entry = storage.stat(url, fresh=True)


class RecordWriter:
    """Writes a TFRecord file, which appears whole on `close`, or not at all. For one thread at a time.

    By default a name that ends in `.gz` or `.gzip` is compressed with gzip, and `.zlib` or `.zz` with zlib.
    """

    def __init__(
        self,
        url: UrlLike,
        *,
        compression: Literal["infer", "gzip", "zlib"] | None = "infer",
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        method = str(compression or "").lower()  # TensorFlow spells them "GZIP", "ZLIB" and "".
        if method == "infer":
            method = _SUFFIXES.get(os.path.splitext(url)[1].lower(), "")
        if method and method not in _WINDOW_BITS:
            raise ValueError(f'compression is "gzip", "zlib", "infer" or None, not {compression!r}')
        self._compressor = isal_zlib.compressobj(wbits=_WINDOW_BITS[method]) if method else None
        self._pending = bytearray()
        self._file = Storage(config, storage_options).writer(url)
        self._closed = False

    def write(self, record: Any, *, sequences: Mapping[str, Iterable[Any]] | None = None) -> None:
        """Appends bytes as they are, a protobuf message serialized, or a dict as an Example.

        With `sequences`, which gives each name a value for each step, a dict becomes a SequenceExample.
        A record that is refused leaves the file as it was.
        """
        if self._closed:
            raise ValueError("write to a closed RecordWriter")
        payload = _payload(record, sequences)
        if len(payload) > MAX_RECORD_BYTES:
            raise ValueError(f"a record of {len(payload)} bytes is over the limit of {MAX_RECORD_BYTES}")
        try:
            self._pending += header(len(payload))
            if len(payload) >= _BUFFER_BYTES:
                self._drain()
                self._send(payload)
            else:
                self._pending += payload
            self._pending += footer(payload)
            if len(self._pending) >= _BUFFER_BYTES:
                self._drain()
        except BaseException:
            self.abort()  # Part of a record may have gone out.
            raise

    def close(self) -> None:
        """Publishes the file."""
        if self._closed:
            return
        try:
            self._drain()
            if self._compressor:
                self._file.write(self._compressor.flush())
        except BaseException:
            self.abort()
            raise
        self._closed = True
        self._file.close()

    def abort(self) -> None:
        """Publishes nothing, and leaves any earlier file at the URL in place."""
        if not self._closed:
            self._closed = True
            self._file.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort()

    def _drain(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._send(memoryview(pending))

    def _send(self, data: bytes | memoryview) -> None:
        self._file.write(self._compressor.compress(data) if self._compressor else data)


def _payload(record: Any, sequences: Mapping[str, Iterable[Any]] | None) -> bytes:
    if isinstance(record, Mapping):
        return encode_example(record, sequences)
    if sequences is not None:
        raise TypeError(
            f"with sequences=, a record is a dict of context features, not {type(record).__name__}"
        )
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)
    if hasattr(record, "SerializeToString"):
        return bytes(record.SerializeToString())
    raise TypeError(f"a record is bytes, a dict or a protobuf message, not {type(record).__name__}")
