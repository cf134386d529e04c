"""NumPy's `.npz`: a zip archive of `.npy` files, each a short header and then the elements."""

from __future__ import annotations

import functools
import io
import math
import tokenize
import zipfile
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tfio.checkpoint.dtypes import STRING, Array, DType
from tfio.checkpoint.formats.archives import Archive, Member
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.safetensors import write_elements
from tfio.checkpoint.pieces import Fill, read_piece
from tfio.checkpoint.table import Piece, Shape, Table, TensorInfo, strides_of, valid_shape
from tfio.fs.source import Source

_USUAL_HEADER_BYTES = 128
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit.


def read_table(archive: Archive) -> Table:
    table = Table("npz", files=[archive.file])
    with archive.files.use(archive.file) as source:
        for member in archive.members(list(archive.listed)):
            if member.name.endswith(".npy"):
                _add(table, member, source)
            else:
                table.opaque[member.name] = "file that is not an array"
    return table


def _add(table: Table, member: Member, source: Source) -> None:
    name = member.name.removesuffix(".npy")
    head = member.head(source, _USUAL_HEADER_BYTES)
    start = 10 if head[6:7] == b"\1" else 12
    size = start + int.from_bytes(head[8:start], "little")
    if size > _MAX_HEADER_BYTES:
        problem = f"it claims {size} bytes, and the limit is {_MAX_HEADER_BYTES}"
        raise damaged(source.entry, f"the header of {member.name} is damaged: {problem}")
    head = head[:size] if size <= len(head) else member.head(source, size)
    try:
        shape, fortran, stored = _parse_header(head)
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise damaged(source.entry, f"the header of {member.name} is damaged: {error!s:.200}") from None
    if stored.hasobject or stored.names or stored.shape or not stored.itemsize:
        table.opaque[name] = "array of pickled objects" if stored.hasobject else f"array of {stored!s:.100}"
        return
    if not valid_shape(shape) or math.prod(shape) * stored.itemsize != member.size - size:
        problem = f"{member.name} cannot hold {stored} of shape {shape!s:.200} in {member.size - size} bytes"
        raise damaged(source.entry, problem)
    strides = strides_of(shape[::-1], stored.itemsize)[::-1] if fortran else None
    piece = member.piece(size, member.size - size, strides, stored.byteorder == ">", head)
    dtype = stored if stored.isnative else stored.newbyteorder("=")
    if dtype.kind in "SU":
        decode = functools.partial(_decode_strings, name, piece, dtype)
        piece, dtype = Piece(*piece[:4], decode=decode), STRING
    table.tensors[name] = TensorInfo(name, dtype, shape, (piece,))


@functools.lru_cache(maxsize=256)
def _parse_header(head: bytes) -> tuple[Shape, bool, DType]:
    file = io.BytesIO(head)
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _decode_strings(name: str, padded: Piece, dtype: DType, source: Source, _: Piece, out: Array) -> None:
    strings = np.empty(out.shape, dtype)
    read_piece(Fill(name, padded, strings), source)
    if dtype.kind == "U" and strings.size and strings.reshape(-1).view(np.uint32).max() > 0x10FFFF:
        raise damaged(source.entry, f"{name!r} holds characters that Unicode does not have")
    out[...] = np.strings.encode(strings, "utf-8", "surrogatepass") if dtype.kind == "U" else strings


def write_npz(out: IO[bytes], tensors: Sequence[TensorInfo], contents: Iterable[Iterable[Array]]) -> None:
    """Takes what `write_safetensors` takes. `out` need not be seekable."""
    with zipfile.ZipFile(out, "w") as archive:
        for tensor, parts in zip(tensors, contents, strict=True):
            if "\0" in tensor.name:
                raise ValueError(f"an .npz file cannot hold a tensor named {tensor.name!r}")
            if tensor.dtype == STRING:
                (strings,) = parts
                if any(value.endswith(b"\0") for value in strings.flat):
                    raise ValueError(
                        f"an .npz file cannot hold {tensor.name!r}: a string ends in a zero byte"
                    )
                padded = strings.astype("S")
                tensor, parts = TensorInfo(tensor.name, padded.dtype, tensor.shape), [padded]
            header = {
                "descr": npy.dtype_to_descr(tensor.dtype),
                "fortran_order": False,
                "shape": tensor.shape,
            }
            with archive.open(zipfile.ZipInfo(f"{tensor.name}.npy"), "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                write_elements(member, tensor, parts)
