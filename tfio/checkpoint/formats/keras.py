"""Keras weights: an HDF5 file, alone or inside a `.keras` archive. h5py only finds the datasets."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfio.checkpoint.dtypes import STORED, STRING, Array, DType
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.archives import Archive, Window
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, damaged
from tfio.checkpoint.formats.safetensors import parse_json
from tfio.checkpoint.table import MAX_RATIO, Piece, Table, TensorInfo, valid_shape
from tfio.errors import DataLossError, require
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
            table.metadata = parse_json(archive.file, about.read(source), about.name)
    return table


def read_table(files: Files, file: Entry, whole: Piece | None = None) -> Table:
    """`whole` is where the HDF5 file lies, if it is not all of `file`."""
    whole = whole or Piece(file, 0, file.size)
    h5py = require("h5py", "reading Keras checkpoints", extra="keras")
    table = Table("keras", files=[file])
    with files.use(file) as source, _opened(source, whole) as root:
        names: list[str] = []
        root.visit(names.append)  # It follows no soft or external link.
        for name in names:
            if isinstance(dataset := root[name], h5py.Dataset):
                _add(table, str(name), dataset, whole)
    return table


@contextmanager
def _opened(source: Source, whole: Piece) -> Iterator[Any]:
    import h5py

    window = Window(source, whole.offset, whole.size)
    try:
        with h5py.File(window, "r") as root:
            yield root
    except DataLossError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        cause = f"; {CUT_SHORT}" if "truncated" in str(error) else ""
        raise window.failure or damaged(whole.file, f"the HDF5 data is damaged: {error}{cause}") from None


def _add(table: Table, name: str, dataset: Any, whole: Piece) -> None:
    import h5py

    shape, dtype = dataset.shape, _dtype(dataset)
    if dataset.external or dataset.is_virtual:
        table.opaque[name] = "dataset whose values are in other files"
        return
    if dtype is None or not valid_shape(shape):
        table.opaque[name] = f"dataset of {dataset.dtype!s:.100} and shape {shape}"
        return
    size, stored_bytes = math.prod(shape) * dataset.dtype.itemsize, dataset.id.get_storage_size()
    offset = dataset.id.get_offset() if stored_bytes else None
    if size > MAX_RATIO * min(stored_bytes, whole.size):
        table.opaque[name] = f"dataset of shape {shape} whose values were not all written"
        return
    # HDF5 has numbers of any precision and padding, which it converts as it reads.
    usual = dtype is not STRING and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if not size:
        pieces: tuple[Piece, ...] = ()
    elif offset is not None and usual:
        if offset + size > whole.size or stored_bytes != size:
            raise damaged(whole.file, f"{name!r} claims {size} bytes at offset {offset}; it is damaged")
        pieces = (Piece(whole.file, whole.offset + offset, size, big_endian=dataset.dtype.byteorder == ">"),)
    else:
        decode = functools.partial(_decode, name, whole)
        pieces = (Piece(whole.file, whole.offset, min(stored_bytes, whole.size), decode=decode),)
    table.tensors[name] = TensorInfo(name, dtype, shape, pieces)


def _dtype(dataset: Any) -> DType | None:
    import h5py

    stored: DType = dataset.dtype
    if h5py.check_string_dtype(stored):
        return STRING
    if (
        stored.kind == "V" and not stored.names
    ):  # Keras keeps bfloat16 as bytes, and names it in an attribute.
        named = STORED.get(str(dataset.attrs.get("dtype")))
        return named if named is not None and named.itemsize == stored.itemsize else None
    return STORED.get(stored.name)


def _decode(name: str, whole: Piece, source: Source, _: Piece, out: Array) -> None:
    """For chunked and compressed datasets, and strings."""
    with _opened(source, whole) as root:
        values = np.asarray(root[name][()], object if out.dtype == STRING else None)
    out[...] = values.view(out.dtype) if values.dtype.kind == "V" else values
