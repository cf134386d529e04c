"""safetensors: an 8-byte length, a JSON header of that length, then the tensors' bytes with no gaps."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import FROM_SAFETENSORS, TO_SAFETENSORS, Array, DType, bytes_of, name_of
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, HEAD_BYTES, damaged, impostor
from tfio.checkpoint.table import (
    LARGE_HEADER_BYTES,
    MANY_TENSORS,
    MAX_DEPTH,
    MAX_HEADER_BYTES,
    Shape,
    Table,
    TensorInfo,
    plain_tensor,
    valid_shape,
)
from tfio.crc32c import crc32c
from tfio.fs.entry import Entry

_METADATA = "__metadata__"
_WRITE_BYTES = 8 << 20

_Layout = tuple[DType | None, Shape, int]


class Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


def read_table(files: Files, file: Entry) -> Table:
    """Reads the header alone, and checks it against the size of the file."""
    text = _read_header(files, file)
    with collector_paused(len(text) > LARGE_HEADER_BYTES):
        return _table(file, parse_json(file, text, "its header"), 8 + len(text))


def _table(file: Entry, header: dict[str, Any], data_start: int) -> Table:
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise damaged(file, f"expected an object as {_METADATA}, found {metadata!r:.100}")
    table = Table("safetensors", metadata=shallow(file, metadata), files=[file])
    ranges = []
    layouts: dict[tuple[Any, ...], _Layout] = {}  # Most tensors share theirs with many others.
    for name, fields in header.items():
        try:
            code, lengths, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
            if type(lengths) is not list or not (type(start) is type(end) is int and 0 <= start <= end):
                raise ValueError
            key = (code, *lengths)
            dtype, shape, size_bytes = layouts.get(key) or layouts.setdefault(key, _layout(code, lengths))
        except (TypeError, KeyError, ValueError):
            problem = f"the header's entry for {name!r:.200} is malformed: {fields!r:.200}"
            raise damaged(file, problem) from None
        ranges.append((start, end))
        if dtype is None:
            table.opaque[name] = f"tensor of dtype {code!s:.40} and shape {lengths}"
        elif size_bytes == end - start:
            table.tensors[name] = plain_tensor(name, dtype, shape, file, data_start + start, size_bytes)
        else:
            problem = f"{name!r}, {code} of shape {lengths}, needs {size_bytes} bytes but has {end - start}"
            raise damaged(file, problem)
    _check_ranges(file, ranges, data_start)
    return table


def _layout(code: Any, lengths: list[Any]) -> _Layout:
    if not valid_shape(lengths):
        raise ValueError
    dtype = FROM_SAFETENSORS.get(code)
    return dtype, tuple(lengths), 0 if dtype is None else math.prod(lengths) * dtype.itemsize


def _read_header(files: Files, file: Entry) -> bytes:
    head = files.read(file, 0, HEAD_BYTES)
    size_bytes = int.from_bytes(head[:8], "little")
    if len(head) < 8 or size_bytes > min(MAX_HEADER_BYTES, file.size - 8):
        problem = f"its header claims {size_bytes} bytes, but the file has {file.size}"
        if cause := impostor(head):
            problem = f"not a safetensors file: {cause}"
        elif size_bytes > MAX_HEADER_BYTES:
            problem += f" and the limit is {MAX_HEADER_BYTES}; it is damaged, or not a safetensors file"
        else:
            problem += f"; {CUT_SHORT}"
        raise damaged(file, problem)
    return files.read(file, 8, size_bytes)


def parse_json(file: Entry, text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"{what} is not valid JSON: {impostor(text[:HEAD_BYTES]) or error}") from None
    if not isinstance(parsed, dict):
        raise damaged(file, f"{what} is not a JSON object")
    return parsed


def shallow(file: Entry, metadata: dict[str, Any]) -> dict[str, Any]:
    """Refuses JSON that could be parsed, but not printed, compared or pickled."""
    level: list[Any] = [metadata]
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if type(each) is dict else each))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return metadata
    raise damaged(file, f"its metadata is nested deeper than the limit of {MAX_DEPTH}")


def _check_ranges(file: Entry, ranges: list[tuple[int, int]], data_start: int) -> None:
    """With no gap or overlap, a load allocates no more than the file holds, and a repeated name shows."""
    reached = 0
    for start, end in sorted(ranges):
        if start != reached:
            problem = f"expected a tensor at data offset {reached}, found one at {start}"
            raise damaged(file, f"{problem}; the header is damaged")
        reached = end
    if data_start + reached != file.size:
        cause = CUT_SHORT if data_start + reached > file.size else "something was appended to it"
        problem = f"its header describes {data_start + reached} bytes, but the file has {file.size}; {cause}"
        raise damaged(file, problem)


def aligned_order(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    """Wide elements first. Each tensor is then aligned, which readers that map the file depend on."""
    return sorted(tensors, key=lambda tensor: -tensor.stored_dtype.itemsize)


def write_safetensors(
    out: Writable,
    tensors: Sequence[TensorInfo],
    contents: Iterable[Iterable[Array]],
    metadata: Mapping[str, str] | None = None,
) -> dict[str, int]:
    """Writes a file from start to end, and returns each tensor's CRC32C.

    `tensors` are in `aligned_order` and need no pieces. For each, `contents` yields arrays that hold its
    elements in C order: usually just `[array]`. They are asked for one at a time.
    """
    with collector_paused(len(tensors) > MANY_TENSORS):
        header = _header(tensors, metadata)
    out.write(header)
    checksums = {}
    for tensor, parts in zip(tensors, contents, strict=True):
        checksums[tensor.name] = write_elements(out, tensor, parts)
    return checksums


def write_elements(out: Writable, tensor: TensorInfo, parts: Iterable[Array]) -> int:
    """Writes a tensor's bare elements, and returns their CRC32C."""
    crc = written = 0
    for part in parts:
        if part.dtype != tensor.dtype:
            raise ValueError(f"{tensor.name!r} was declared as {tensor.dtype}, but is {part.dtype}")
        data = bytes_of(part).data
        for start in range(0, len(data), _WRITE_BYTES):
            chunk = data[start : start + _WRITE_BYTES]
            crc = crc32c(chunk, crc)
            out.write(chunk)
        written += len(data)
    if written != tensor.nbytes:
        raise ValueError(f"{tensor.name!r} was declared with {tensor.nbytes} bytes, but has {written}")
    return crc


def _header(tensors: Sequence[TensorInfo], metadata: Mapping[str, str] | None) -> bytes:
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for tensor in tensors:
        name, end = tensor.name, offset + tensor.nbytes
        if (dtype := tensor.stored_dtype) not in TO_SAFETENSORS:
            raise ValueError(f"safetensors cannot hold {name!r}: it has no dtype {name_of(dtype)}")
        if name in header or name == _METADATA:
            raise ValueError(f"safetensors cannot hold {name!r}: the name is taken")
        header[name] = {"dtype": TO_SAFETENSORS[dtype], "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the safetensors header needs {len(text)} bytes; the limit is {MAX_HEADER_BYTES}")
    return len(text).to_bytes(8, "little") + text
