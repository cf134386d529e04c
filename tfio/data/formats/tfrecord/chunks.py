"""Reads a TFRecord file as runs of records whose checksums hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from tfio.crc32c import masked_crc32c
from tfio.data.formats.base import ShardIndex, Skipped
from tfio.data.formats.stream import AHEAD_BYTES, Bytes, Compression, allocate, open_stream, sniff
from tfio.data.formats.tfrecord.kernels import SLACK_BYTES
from tfio.data.formats.tfrecord.kernels.framing import (
    BAD_LENGTH,
    BAD_PAYLOAD,
    NEEDS_BYTES,
    frame,
)
from tfio.data.formats.tfrecord.kernels.views import VIEW_BYTES, view_payloads
from tfio.data.formats.tfrecord.layout import (
    FOOTER_BYTES,
    FRAME_BYTES,
    HEADER,
    HEADER_BYTES,
    MAX_RECORD_BYTES,
    starts_record,
)
from tfio.errors import DataLossError
from tfio.fs.source import Source

CHUNK_BYTES = 8 << 20  # Large enough to hide the Python around each, small enough for the CPU's cache.
CHUNK_RECORDS = 1 << 16
# Large records are mostly bytes to be checked and copied, which is quickest while the core's cache has them.
_LARGE_RECORD_BYTES = 32 << 10
_LARGE_RECORDS_CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Origin:
    """The file that records come from."""

    label: str
    compression: Compression | None

    def place(self, row: int, offset: int) -> str:
        within = f" of the decompressed {self.compression} stream" if self.compression else ""
        return f"{self.label}: record {row} at offset {offset}{within}"


@dataclass(frozen=True)
class Chunk:
    """Adjacent sound records. Record i is `data[bounds[i]:bounds[i + 1]]`, frame included."""

    data: Bytes
    bounds: npt.NDArray[np.int64]
    row: int
    """The number of the first record in its file."""
    base: int
    """The offset of `data` in the file's uncompressed content."""
    origin: Origin

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def framed(self) -> memoryview:
        return self.data[self.bounds[0] : self.bounds[-1]].data

    @property
    def has_large_records(self) -> bool:
        return bool(self.bounds[-1] - self.bounds[0] >= _LARGE_RECORD_BYTES * len(self))

    def part(self, start: int, stop: int) -> Chunk:
        return Chunk(self.data, self.bounds[start : stop + 1], self.row + start, self.base, self.origin)

    def place(self, record: int) -> str:
        return self.origin.place(self.row + record, self.base + int(self.bounds[record]))

    def payloads(self) -> Iterator[bytes]:
        view, bounds = self.data.data, self.bounds
        spans = map(slice, (bounds[:-1] + HEADER_BYTES).tolist(), (bounds[1:] - FOOTER_BYTES).tolist())
        return map(memoryview.tobytes, map(view.__getitem__, spans))

    def to_batch(self) -> pa.RecordBatch:
        """The payloads, in the column "record"."""
        views = allocate(VIEW_BYTES * len(self))
        view_payloads(self.data, self.bounds, views)
        buffers = [None, pa.py_buffer(views), pa.py_buffer(self.data)]
        column = pa.Array.from_buffers(pa.binary_view(), len(self), buffers, 0)
        return pa.RecordBatch.from_arrays([column], ["record"])


@dataclass(frozen=True)
class _Damage:
    row: int
    offset: int
    origin: Origin
    problem: str
    last: bool = True
    """Whether the next record cannot be found."""


def read_chunks(
    source: Source,
    *,
    start: int = 0,
    stop: int | None = None,
    index: ShardIndex | None = None,
    skip_errors: bool = False,
    chunk_bytes: int = CHUNK_BYTES,
    chunk_records: int = CHUNK_RECORDS,
) -> Iterator[Chunk | Skipped]:
    """The records from `start` up to `stop`. Damage counts only once a second fetch has shown it too."""
    row, offset, end = byte_range(start, stop, index)
    refetched_at, confirmed = -1, False
    first, delivered = start, xxhash.xxh3_64()  # Only records of a compressed file are hashed.
    while stop is None or start < stop:
        for found in _scan(source, row, offset, end, chunk_bytes, chunk_records):
            if isinstance(found, Chunk):
                after = found.row + len(found) if stop is None else min(found.row + len(found), stop)
                if after > start:
                    found = found.part(start - found.row, after - found.row)
                    if found.origin.compression:
                        delivered.update(found.framed)
                    yield found
                    start = after
            elif found.last or found.row >= start:
                if not confirmed and found.row > refetched_at and source.discard():
                    refetched_at = found.row
                    if not found.origin.compression:
                        row, offset = found.row, found.offset
                        break
                    # Damage to a compressed stream can repeat a whole record, checksums and all.
                    if _digest(source, first, start) == delivered.digest():
                        break
                    problem = f"{found.problem}; a second fetch shows that earlier records were wrong too"
                    found = _Damage(found.row, found.offset, found.origin, problem)
                confirmed = True  # The stored file is damaged, so more fetches would not help.
                error = DataLossError(f"{found.origin.place(found.row, found.offset)}: {found.problem}")
                if not skip_errors:
                    raise error
                yield Skipped(None if found.last else 1, error)
                if found.last:
                    return
                start += 1
            if start == stop:
                return
        else:
            return


def _digest(source: Source, start: int, stop: int) -> bytes:
    digest = xxhash.xxh3_64()
    for found in read_chunks(source, start=start, stop=stop, skip_errors=True):
        digest.update(found.framed if isinstance(found, Chunk) else b"damaged")
    return digest.digest()


def join_files(sources: Sequence[Source], most_records: int) -> tuple[Chunk, list[int]] | None:
    """Small files as one chunk, and the records in each. None if they are damaged or hold too much."""
    data = allocate(sum(source.size for source in sources) + CHUNK_BYTES + SLACK_BYTES)
    room, ends = data.data[:-SLACK_BYTES], [0]
    for source in sources:
        start = ends[-1]
        size = source.readinto(0, room[start:])
        if size != source.size:
            return None
        if size and (compression := _compression_of(bytes(room[start : start + min(size, HEADER_BYTES)]))):
            stream = open_stream(source, compression=compression)
            size = stream.readinto(room[start:])
            if stream.readinto(bytearray(1)):
                return None
        ends.append(start + size)
    bounds = np.empty(min(ends[-1] // FRAME_BYTES, most_records) + 1, np.int64)
    bounds = bounds[: frame(data, 0, ends[-1], bounds)[0] + 1]
    firsts = bounds.searchsorted(ends)
    if bounds[-1] != ends[-1] or (bounds[firsts] != ends).any():
        return None
    return Chunk(data, bounds, 0, 0, Origin("several files", None)), np.diff(firsts).tolist()


def byte_range(start: int, stop: int | None, index: ShardIndex | None) -> tuple[int, int, int | None]:
    """The record and offset to read from, and the offset to read to (None: the end)."""
    if index is None or index.rows is None or index.offsets is None or not len(index.rows):
        return 0, 0, None
    first = int(index.rows.searchsorted(start, "right")) - 1
    last = len(index.rows) if stop is None else int(index.rows.searchsorted(stop))
    end = int(index.offsets[last]) if last < len(index.rows) else None
    return int(index.rows[first]), int(index.offsets[first]), end


def _compression_of(head: bytes) -> Compression | None:
    if starts_record(head):  # First, as a plain record's length can begin like a compressed stream.
        return None
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else sniff(head)


def _scan(
    source: Source, row: int, offset: int, end: int | None, chunk_bytes: int, chunk_records: int
) -> Iterator[Chunk | _Damage]:
    """Everything from a record on. Only a plain file can be given an `offset` or an `end`."""
    compression = None
    if not offset and end is None:
        source.prefetch(0, min(source.size, AHEAD_BYTES))
        compression = _compression_of(source.read(0, HEADER_BYTES))
    origin = Origin(source.label, compression)
    stream = open_stream(source, offset=offset, end=end, compression=compression)
    end = source.size if end is None else min(end, source.size)
    rest = np.empty(0, np.uint8)  # What has been read of the record at `offset`.
    needed = FRAME_BYTES  # The size of that record, as far as is known.
    short_step_bytes = step_bytes = min(chunk_bytes, _LARGE_RECORDS_CHUNK_BYTES)
    while compression or offset + len(rest) < end:
        if compression:  # Nothing vouches for a length here, so buffers grow only as bytes arrive.
            size = min(max(chunk_bytes, needed), 8 * source.size + 2 * stream.position + 4096)
        else:
            # Whole blocks are checked quickest, and go straight into the buffer.
            size = max(step_bytes, needed)
            size = min(size + -(offset + size) % min(step_bytes, source.block_size), end - offset)
        data = allocate(size + SLACK_BYTES)
        data[: len(rest)] = rest
        try:
            found = stream.readinto(data[len(rest) : size].data)
        except DataLossError as error:
            yield _Damage(row, offset, origin, str(error).removeprefix(f"{source.label}: "))
            return
        if not found:
            break
        at, filled, outcome = 0, len(rest) + found, None
        while outcome != NEEDS_BYTES:
            bounds = np.empty(min((filled - at) // FRAME_BYTES + 1, chunk_records) + 1, np.int64)
            count, outcome = frame(data, at, filled, bounds)
            if count:
                chunk = Chunk(data, bounds[: count + 1], row, offset, origin)
                step_bytes = short_step_bytes if chunk.has_large_records else chunk_bytes
                yield chunk
            row, at = row + count, int(bounds[count])
            if outcome == BAD_LENGTH:
                yield _Damage(row, offset + at, origin, _bad_length(data, at, row))
                return
            if outcome == BAD_PAYLOAD:
                after = at + FRAME_BYTES + HEADER.unpack_from(data.data, at)[0]
                problem = _mismatch("payload", data, at + HEADER_BYTES, after - FOOTER_BYTES)
                yield _Damage(row, offset + at, origin, problem, last=False)
                row, at = row + 1, after
        rest, offset, needed = data[at:filled], offset + at, FRAME_BYTES
        if len(rest) >= HEADER_BYTES:
            needed += HEADER.unpack_from(rest.data)[0]
            if not compression and needed > end - offset:
                yield _Damage(row, offset, origin, _cut_short(needed, end - offset))
                return
            if needed - FRAME_BYTES > MAX_RECORD_BYTES:
                problem = f"its length is {needed - FRAME_BYTES} bytes, over the limit of {MAX_RECORD_BYTES}"
                yield _Damage(row, offset, origin, problem)
                return
    if len(rest):
        yield _Damage(row, offset, origin, _cut_short(needed, len(rest)))


def _cut_short(needed: int, left: int) -> str:
    least = "at least " if left < HEADER_BYTES else ""
    return f"the file is cut short: the record takes {least}{needed} bytes, but only {left} are left"


def _bad_length(data: Bytes, at: int, row: int) -> str:
    problem = _mismatch("length", data, at, at + 8)
    return problem if row else f"{problem}; this may not be a TFRecord file"


def _mismatch(what: str, data: Bytes, start: int, stop: int) -> str:
    stored = int.from_bytes(data[stop : stop + 4].data, "little")
    computed = masked_crc32c(data[start:stop].data)
    return f"the {what} is damaged: its checksum is {computed:08x}, but the file says {stored:08x}"
