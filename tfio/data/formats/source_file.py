"""A source as a file for Arrow's readers."""

from __future__ import annotations

import os

import pyarrow as pa

from tfio.fs.readahead import ReadAhead
from tfio.fs.source import Source


class SourceFile:
    """For one thread at a time. It does not own its source."""

    closed = False

    def __init__(self, source: Source, ahead: ReadAhead | None = None) -> None:
        self.source = source
        self.error: BaseException | None = None
        """Why a read failed. Arrow reports that and a damaged file alike."""
        self._ahead = ahead
        self._position = 0

    def for_arrow(self) -> pa.NativeFile:
        return pa.PythonFile(self, "r")

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.source.size)[whence])
        return self._position

    def read_buffer(self, size_bytes: int) -> pa.Buffer:
        """Allocates no more than the file holds, whatever length a damaged file gave."""
        buffer = pa.allocate_buffer(max(0, min(size_bytes, self.source.size - self._position)))
        try:
            if self._ahead is not None:
                self._ahead.before_read(self._position, buffer.size)
            found = self.source.readinto(self._position, buffer)
        except BaseException as error:
            self.error = error
            raise
        self._position += found
        return buffer[:found]

    def read(self, size_bytes: int) -> bytes:
        return bytes(self.read_buffer(size_bytes))

    def close(self) -> None:
        pass
