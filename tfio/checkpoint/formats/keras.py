"""Keras weights: an HDF5 file, alone or inside a `.keras` archive. h5py only finds the datasets."""

from __future__ import annotations

import functools
import itertools
import json
from typing import Any

import numpy as np

from tfio.checkpoint.dtypes import STORED, STRING, Array, bytes_of
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.archives import Archive
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.hdf5 import ask
from tfio.checkpoint.formats.safetensors import parse_json, shallow
from tfio.checkpoint.table import MAX_RATIO, Piece, Table, TensorInfo, valid_shape
from tfio.fs.entry import Entry
from tfio.fs.source import Source

WEIGHTS = "model.weights.h5"


def read_archive(archive: Archive) -> Table:
    (weights,) = archive.members([WEIGHTS])
    if weights.deflated:
        raise damaged(archive.file, f"it was repacked with compression; unzip it and open {WEIGHTS}")
    table = read_table(archive.files, archive.file, weights.stored)
    table.spans.append((WEIGHTS, weights.stored))
    if "metadata.json" in archive.listed:
        (about,) = archive.members(["metadata.json"])
        with archive.files.use(archive.file) as source:
            table.metadata = shallow(archive.file, parse_json(archive.file, about.read(source), about.name))
    return table


def read_table(files: Files, file: Entry, whole: Piece | None = None) -> Table:
    """`whole` is where the HDF5 file lies, if it is not all of `file`."""
    whole = whole or Piece(file, 0, file.size)
    table = Table("keras", files=[file])

    def add_all(rows: bytes) -> None:
        for name, *description in json.loads(rows):
            _add(table, name, description, whole)

    with files.use(file) as source:
        ask(source, whole, add_all)
    if sum(tensor.nbytes for tensor in table.tensors.values()) > MAX_RATIO * whole.size:
        raise damaged(file, f"its tensors claim over {MAX_RATIO} times the size of the file; it is damaged")
    return table


def _add(table: Table, name: str, description: list[Any], whole: Piece) -> None:
    if len(description) == 1:
        table.opaque[name] = description[0]
        return
    dtype, shape, size, stored_bytes, offset, big_endian = description
    if not valid_shape(shape) or size > MAX_RATIO * min(stored_bytes, whole.size):
        table.opaque[name] = f"dataset of shape {tuple(shape)} whose values were not all written"
        return
    if not size:
        pieces: tuple[Piece, ...] = ()
    elif offset is not None:
        if offset + size > whole.size or stored_bytes != size:
            raise damaged(whole.file, f"{name!r} claims {size} bytes at offset {offset}; it is damaged")
        pieces = (Piece(whole.file, whole.offset + offset, size, big_endian=big_endian),)
    else:
        decode = functools.partial(_decode, name, whole, size)
        pieces = (Piece(whole.file, whole.offset, min(stored_bytes, whole.size), decode=decode),)
    table.tensors[name] = TensorInfo(name, STORED.get(dtype, STRING), tuple(shape), pieces)


def _decode(name: str, whole: Piece, size_bytes: int, source: Source, _: Piece, out: Array) -> None:
    """For chunked and compressed datasets, and strings."""
    if out.dtype == STRING:
        parts: list[bytes] = []
        ask(source, whole, parts.append, size_bytes, dataset=name, strings=True)
        data = b"".join(parts)
        lengths = np.frombuffer(data, np.uint64, out.size).tolist()
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=8 * out.size))
        out.reshape(-1)[:] = np.fromiter((data[start:end] for start, end in edges), object, out.size)
        return
    left = bytes_of(out).data

    def fill(part: bytes) -> None:
        nonlocal left
        left[: len(part)] = part
        left = left[len(part) :]

    ask(source, whole, fill, size_bytes, dataset=name, strings=False)
