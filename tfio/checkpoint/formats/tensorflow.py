"""TensorFlow checkpoints: `PREFIX.index` says where in `PREFIX.data-*-of-*` each tensor lies."""

from __future__ import annotations

import functools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from tfio.checkpoint.checksums import Checksum, unmask
from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import FROM_TENSORFLOW, STRING, TO_TENSORFLOW, Array, DType
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats import leveldb
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, HEAD_BYTES, damaged, impostor, read_index
from tfio.checkpoint.formats.safetensors import Writable, write_elements
from tfio.checkpoint.formats.shards import stat_shards
from tfio.checkpoint.formats.tf_strings import decode_strings, encode_strings
from tfio.checkpoint.protos import declare
from tfio.checkpoint.table import LARGE_HEADER_BYTES, Piece, Shape, Table, TensorInfo, valid_shape
from tfio.crc32c import mask
from tfio.fs.entry import Entry

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VERSION = 1
_MAX_SHARDS = 99_999  # What the five digits in their names can count.
_MAX_IMPOSTOR_BYTES = 1 << 20
_UNREADABLE = {20: "resource", 21: "variant"}

_MESSAGES = declare(
    {
        "Version": {"producer": (1, "int32"), "min_consumer": (2, "int32")},
        "Header": {"num_shards": (1, "int32"), "endianness": (2, "int32"), "version": (3, "Version")},
        "Dim": {"size": (1, "int64")},
        "Shape": {"dim": (2, "repeated Dim")},
        "Extent": {"start": (1, "int64"), "length": (2, "optional int64")},
        "Slice": {"extent": (1, "repeated Extent")},
        "Entry": {
            "dtype": (1, "int32"),
            "shape": (2, "bytes"),  # A Shape. Most tensors share theirs with others, so it is parsed once.
            "shard_id": (3, "int32"),
            "offset": (4, "int64"),
            "size": (5, "int64"),
            "crc32c": (6, "fixed32"),
            "slices": (7, "repeated Slice"),
        },
    }
)
_Header, _Entry, _Shape = _MESSAGES["Header"], _MESSAGES["Entry"], _MESSAGES["Shape"]


def shard_suffix(number: int, count: int) -> str:
    return f".data-{number:05}-of-{count:05}"


def read_table(files: Files, index: Entry) -> Table:
    """Reads the index, and checks it against the sizes of the data files."""
    data = read_index(files, index)
    if not data.endswith(leveldb.MAGIC):
        cause = impostor(data[:HEAD_BYTES]) or f"its last bytes are not the format's mark; {CUT_SHORT}"
        raise damaged(index, f"not a TensorFlow checkpoint index: {cause}")
    try:
        parsed = _Index(files, index, leveldb.parse_table(data))
        with collector_paused(len(data) > LARGE_HEADER_BYTES):
            return parsed.table()
    except (leveldb.TableError, DecodeError) as error:
        raise damaged(index, f"the index is damaged: {error}") from None


class _Index:
    def __init__(self, files: Files, file: Entry, entries: dict[bytes, bytes]) -> None:
        self._files = files
        self._file = file
        self._entries = entries
        self._shapes: dict[bytes, Shape] = {}
        if b"" not in entries:
            raise leveldb.TableError("it has no header")
        header = _Header.FromString(entries.pop(b""))
        if header.version.min_consumer > _VERSION:
            raise damaged(file, f"it needs a reader of version {header.version.min_consumer}, not {_VERSION}")
        if header.endianness:
            raise damaged(file, "it was written on a big-endian machine, which tfio does not support")
        count = header.num_shards
        if not 0 <= count <= _MAX_SHARDS:
            raise leveldb.TableError(f"it claims {count} data files; the limit is {_MAX_SHARDS}")
        prefix = file.name.removesuffix(".index")
        names = [prefix + shard_suffix(number, count) for number in range(count)]
        self._shards = stat_shards(files, file, names, quoted=True)
        self._unclaimed = [shard.size for shard in self._shards]

    def table(self) -> Table:
        table = Table("tensorflow", files=[self._file, *self._shards])
        for key, value in self._entries.items():
            if key[0] == 0:  # A slice of a partitioned variable.
                continue
            name, entry = key.decode(errors="surrogateescape"), _Entry.FromString(value)
            dtype, shape = FROM_TENSORFLOW.get(entry.dtype), self._shape(name, entry)
            if dtype is None:
                kind = _UNREADABLE.get(entry.dtype, entry.dtype)
                table.opaque[name] = f"tensor of dtype {kind} and shape {list(shape)}"
            elif entry.slices:
                table.tensors[name] = TensorInfo(name, dtype, shape, self._slices(key, name, entry, dtype))
            else:
                table.tensors[name] = TensorInfo(
                    name, dtype, shape, (self._piece(name, entry, dtype, shape),)
                )
        for shard, spare_bytes in zip(self._shards, self._unclaimed, strict=True):
            # A pointer or an error page can be longer than the small file whose place it took.
            suspect = spare_bytes and shard.size < _MAX_IMPOSTOR_BYTES
            if suspect and (cause := impostor(self._files.read(shard, 0, HEAD_BYTES))):
                raise damaged(shard, f"not a TensorFlow data file: {cause}")
        return table

    def _shape(self, name: str, entry: Any) -> Shape:
        shape = self._shapes.get(encoded := entry.shape)
        if shape is None:
            shape = self._shapes[encoded] = tuple(dim.size for dim in _Shape.FromString(encoded).dim)
            if not valid_shape(shape):
                raise leveldb.TableError(f"{name!r} has the impossible shape {shape!s:.200}")
        return shape

    def _piece(
        self, name: str, entry: Any, dtype: DType, shape: Shape, box: tuple[range, ...] | None = None
    ) -> Piece:
        number, offset, size, count = entry.shard_id, entry.offset, entry.size, math.prod(shape)
        strings = dtype is STRING
        if not 0 <= number < len(self._shards) or offset < 0:
            raise leveldb.TableError(f"{name!r} is said to be at offset {offset} of data file {number}")
        if size < count + 4 if strings else size != count * dtype.itemsize:
            raise leveldb.TableError(f"{name!r} cannot have the shape {shape} in {size} bytes")
        shard = self._shards[number]
        if offset + size > shard.size:
            cause = impostor(self._files.read(shard, 0, HEAD_BYTES)) or CUT_SHORT
            raise damaged(
                shard, f"{name!r} ends at byte {offset + size}, but the file has {shard.size}; {cause}"
            )
        self._unclaimed[number] -= size
        if self._unclaimed[number] < 0:
            raise leveldb.TableError(f"its tensors take more bytes than data file {number} has")
        decode = functools.partial(decode_strings, name) if strings else None
        return Piece(shard, offset, size, Checksum(unmask(entry.crc32c)), box, None, False, decode)

    def _slices(self, key: bytes, name: str, entry: Any, dtype: DType) -> tuple[Piece, ...]:
        shape, pieces = self._shape(name, entry), []
        boxes: dict[bytes, tuple[range, ...]] = {}
        for part in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
            if len(extents) != len(shape):
                raise leveldb.TableError(f"a slice of {name!r} has {len(extents)} axes, not {len(shape)}")
            box = tuple(
                range(whole) if length == -1 else range(start, start + length)
                for (start, length), whole in zip(extents, shape, strict=True)
            )
            if (slice_key := _slice_key(key, extents)) in boxes:
                raise leveldb.TableError(f"the slice {extents} of {name!r} is listed twice")
            value = self._entries.get(slice_key)
            if value is None or not all(0 <= r.start <= r.stop <= n for r, n in zip(box, shape, strict=True)):
                raise leveldb.TableError(f"the slice {extents} of {name!r} is missing or out of bounds")
            boxes[slice_key] = box
            pieces.append(self._piece(name, _Entry.FromString(value), dtype, tuple(map(len, box)), box))
        if not _tiles(boxes.values(), shape):
            raise leveldb.TableError(f"the slices of {name!r} do not cover its shape {shape} exactly once")
        return tuple(pieces)


def _tiles(boxes: Iterable[tuple[range, ...]], shape: Shape) -> bool:
    """Compares volumes, with each axis stretched at random so that a gap cannot make up for an overlap."""
    draw = functools.partial(random.Random(0).getrandbits, 64)
    place: dict[tuple[int, int], int] = defaultdict(draw)

    def volume(box: Iterable[range]) -> int:
        return math.prod(place[axis, r.stop] - place[axis, r.start] for axis, r in enumerate(box))

    return sum(map(volume, boxes)) == volume(map(range, shape))


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """In OrderedCode: zero, the name, the rank, then each start and length."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_signed(n) for extent in extents for n in extent)


def _signed(number: int) -> bytes:
    """Two's complement in as few bytes as fit, with one leading bit flipped for each byte."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    marks = (1 << size) - 1 << 7 * size
    return (number % (1 << 8 * size) ^ marks).to_bytes(size, "big")


def write_data(out: Writable, tensors: Sequence[TensorInfo], contents: Iterable[Iterable[Array]]) -> bytes:
    """Writes the only data file, as `write_safetensors` would, and returns the content of the index."""
    entries = {b"": _Header(num_shards=1, version={"producer": _VERSION}).SerializeToString()}
    offset = 0
    for tensor, parts in zip(tensors, contents, strict=True):
        key = tensor.name.encode(errors="surrogateescape")
        if not key or key[0] == 0:
            raise ValueError(f"a TensorFlow checkpoint cannot hold a tensor named {tensor.name!r}")
        if tensor.dtype == STRING:
            (strings,) = parts
            data, crc = encode_strings(strings)
            out.write(data)
            size = len(data)
        else:
            crc, size = write_elements(out, tensor, parts), tensor.nbytes
        shape = _Shape(dim=[{"size": length} for length in tensor.shape]).SerializeToString()
        entry = _Entry(dtype=TO_TENSORFLOW[tensor.dtype], shape=shape, offset=offset, size=size)
        entry.crc32c = mask(crc)
        entries[key] = entry.SerializeToString()
        offset += size
    return leveldb.build_table(entries.items())
