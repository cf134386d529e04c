"""PyTorch and Lightning checkpoints: a zip archive with `data.pkl`, and a member for each tensor storage."""

from __future__ import annotations

import math
import zipfile
from typing import Any

from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import STORED, DType
from tfio.checkpoint.formats.archives import LOCAL_HEADER, Archive, Member
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.pickles import Call, PickleError, Reference, parse_pickle
from tfio.checkpoint.formats.pytorch_tree import flatten
from tfio.checkpoint.table import LARGE_HEADER_BYTES, MAX_RATIO, Table, TensorInfo, strides_of, valid_shape

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FREE_EXPANSION_BYTES = 64 << 20
_STORAGES = {
    f"torch.{storage}Storage": STORED[name]
    for storage, name in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}


def pickle_name(archive: Archive) -> str | None:
    """Everything is in one folder, which is named after the file as it was first saved."""
    return next((name for name in archive.listed if name.partition("/")[2] == "data.pkl"), None)


def read_table(archive: Archive, pickled: str) -> Table:
    members = _members(archive, pickled)
    with archive.files.use(archive.file) as source:
        data = members[pickled].read(source)
        order = members.get(pickled.removesuffix("data.pkl") + "byteorder")
        big_endian = order is not None and order.read(source) == b"big"
    with collector_paused(len(data) > LARGE_HEADER_BYTES):
        return _table(archive, members, pickled, data, big_endian)


def _table(
    archive: Archive, members: dict[str, Member], pickled: str, data: bytes, big_endian: bool
) -> Table:
    folder = pickled.removesuffix("data.pkl")
    table = Table("pytorch", files=[archive.file])
    verified = {pickled}
    try:
        for name, call in flatten(parse_pickle(data), len(data), table).items():
            key, dtype = _storage(name, call)
            member = members.get(f"{folder}data/{key}")
            if member is None:
                raise PickleError(f"{name!r} needs the storage {key!r:.100}, which the archive lacks")
            found = _tensor(name, call, dtype, member, big_endian)
            if isinstance(found, str):
                table.opaque[name] = found
            else:
                table.tensors[name] = found
                if found.pieces and found.pieces[0].checksum:
                    verified.add(member.name)
    except PickleError as error:
        raise damaged(archive.file, f"cannot read {pickled}: {error}") from None
    total_bytes = sum(tensor.nbytes for tensor in table.tensors.values())
    if total_bytes > max(_FREE_EXPANSION_BYTES, MAX_RATIO * archive.file.size):
        problem = f"its tensors repeat to {total_bytes} bytes, over {MAX_RATIO} times the size of the file"
        raise damaged(archive.file, problem)
    table.spans = [
        (name, member.stored)
        for name, member in members.items()
        if name not in verified and member.stored.checksum and not member.deflated
    ]
    return table


def _members(archive: Archive, pickled: str) -> dict[str, Member]:
    """The members' headers lie all over the file. If torch laid it out, their sizes can be worked out."""
    listed = sorted(archive.listed.values(), key=lambda info: info.header_offset)
    offsets = {info.filename: _aligned_offset(info) for info in listed}
    ends = [info.header_offset for info in listed[1:]] + [archive.directory_offset]
    # A data descriptor of either width may follow the content.
    if archive.members([pickled])[0].stored.offset == offsets[pickled] and all(
        end - offsets[info.filename] - info.compress_size in ((16, 24) if info.flag_bits & 8 else (0,))
        for info, end in zip(listed, ends, strict=True)
    ):
        return {name: archive.member(name, offset) for name, offset in offsets.items()}
    return dict(zip(offsets, archive.members(list(offsets)), strict=True))


def _aligned_offset(info: zipfile.ZipInfo) -> int:
    zip64_bytes = 16 * (info.file_size >= _ZIP64_FROM) + 8 * (info.header_offset >= _ZIP64_FROM)
    name_bytes = len(info.filename.encode(errors="replace"))
    end = info.header_offset + LOCAL_HEADER.size + name_bytes + 4 + (zip64_bytes and zip64_bytes + 4)
    return end + -end % _ALIGNMENT


def _storage(name: str, call: Call) -> tuple[str, DType | str]:
    """The key of a tensor's storage, and its dtype; if that is unknown, its name."""
    reference: Any = call.args[0] if len(call.args) >= 4 else None
    parts = reference.key if type(reference) is Reference else None
    if type(parts) is not tuple or len(parts) < 3 or type(parts[2]) is not str:
        raise PickleError(f"{name!r} refers to no storage")
    if call.name.endswith("v3") and len(call.args) > 6:
        kind = getattr(call.args[6], "name", "unknown")
        return parts[2], STORED.get(kind.removeprefix("torch."), kind)
    kind = getattr(parts[1], "name", "unknown")
    return parts[2], _STORAGES.get(kind, kind)


def _tensor(name: str, call: Call, dtype: DType | str, member: Member, big_endian: bool) -> TensorInfo | str:
    """The tensor, or the reason why it is opaque."""
    start, shape, steps = call.args[1:4]
    if not (valid_shape(shape) and _counts(steps, len(shape)) and type(start) is int and start >= 0):
        raise PickleError(f"{name!r} has an impossible offset, shape or stride")
    shape = tuple(shape)
    if isinstance(dtype, str):
        return f"tensor of {dtype} and shape {list(shape)}"
    if any(getattr(flags, "items", None) for flags in call.args[6:8]):
        return "tensor that was saved as a conjugated or negated view"
    width, count = dtype.itemsize, math.prod(shape)
    if not count:
        return TensorInfo(name, dtype, shape)
    strides = tuple([step * width if length > 1 else 0 for step, length in zip(steps, shape, strict=True)])
    size = width + sum([(length - 1) * stride for length, stride in zip(shape, strides, strict=True)])
    if start * width + size > member.size:
        raise PickleError(f"{name!r} reaches past the {member.size} bytes of its storage")
    if count * width > max(_FREE_EXPANSION_BYTES, MAX_RATIO * size):
        return f"tensor that expands {size} bytes to the shape {list(shape)}"
    plain = all(found in (0, usual) for found, usual in zip(strides, strides_of(shape, width), strict=True))
    piece = member.piece(
        start * width, size, None if plain and size == count * width else strides, big_endian
    )
    return TensorInfo(name, dtype, shape, (piece,))


def _counts(values: Any, length: int) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) == length
        and all(type(value) is int and value >= 0 for value in values)
    )
