"""Writes a checkpoint's tensors in another format, a few megabytes at a time."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, cast

import numpy as np

from tfio.checkpoint import dtypes
from tfio.checkpoint.dtypes import Array, DType, name_of
from tfio.checkpoint.files import real_url
from tfio.checkpoint.formats import npz, safetensors, tensorflow
from tfio.checkpoint.reader import Checkpoint
from tfio.checkpoint.selection import select
from tfio.checkpoint.table import TensorInfo
from tfio.fs.entry import redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, normalize

_HOLDS: dict[str, Callable[[DType], bool]] = {
    "safetensors": dtypes.TO_SAFETENSORS.__contains__,
    "npz": lambda dtype: not dtypes.is_added(dtype),
    "tensorflow": dtypes.TO_TENSORFLOW.__contains__,
}
# The one has no zero or sign, and the other no way to show an overflow.
_NO_CAST_TO = {"float8_e8m0fnu", "float4_e2m1fn"}


class Converted(NamedTuple):
    format: str
    files: list[str]
    tensors: list[TensorInfo]
    left_out: list[str]
    """What the filters chose but is no tensor, or means something to TensorFlow alone."""


def convert(
    source: Checkpoint,
    storage: Storage,
    url: UrlLike,
    *,
    format: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: str = "",
    casts: Sequence[str] = (),
    overwrite: bool = False,
    on_read: Callable[[int], None] | None = None,
) -> Converted:
    """Publishes nothing unless every tensor was read, verified and cast within range.

    A cast is a float dtype for all floats, such as "bfloat16", or a pair, such as "int64=int32".
    """
    if str(url).endswith("/"):
        raise ValueError(f"{redact(str(url))} is a folder; name the file or TensorFlow prefix to write")
    target = normalize(url)[1]
    format = format or _format_of(target)
    if format not in _HOLDS:
        raise ValueError(f"cannot write {format!r}; the formats are {', '.join(_HOLDS)}")
    chosen = select({*source, *source.opaque, *source.metadata}, include, exclude)
    skipped = {tensorflow.OBJECT_GRAPH} if format != "tensorflow" else set()
    originals = [info for info in source.infos() if info.name in chosen and info.name not in skipped]
    planned = _plan(originals, format, strip_prefix, _parse_casts(casts))
    if not planned:
        raise ValueError(f"{source.files[0].label}: there is no tensor to write")
    tensors = list(planned.values())
    if format == "safetensors":
        tensors = safetensors.aligned_order(tensors)
    old_names = {tensor.name: name for name, tensor in planned.items()}
    read = source.chunks(old_names[tensor.name] for tensor in tensors)
    contents = (_cast(tensor, runs, on_read) for tensor, runs in zip(tensors, read, strict=True))

    prefix = target.removesuffix(".index")
    urls = [prefix + tensorflow.shard_suffix(0, 1), f"{prefix}.index"] if format == "tensorflow" else [target]
    _check_targets(storage, [*urls, target], source, overwrite)
    kept: dict[str, str] = {}
    with storage.writer(urls[0]) as out:
        if format == "safetensors":
            kept = source.safetensors_metadata()
            safetensors.write_safetensors(out, tensors, contents, kept)
        elif format == "npz":
            npz.write_npz(cast(IO[bytes], out), tensors, contents)
        else:
            index = tensorflow.write_data(out, tensors, contents)
    if format == "tensorflow":
        storage.write_bytes(urls[1], index)  # Last: without it, the data file is no checkpoint.
    left_out = sorted(chosen - planned.keys() - kept.keys())
    return Converted(format, [redact(url) for url in urls], tensors, left_out)


def _format_of(url: str) -> str:
    name = url.rpartition("/")[2].lower()
    if name.endswith((".safetensors", ".npz")):
        return name.rpartition(".")[2]
    if "." not in name or re.search(r"\.(index|ckpt(-\d+)?)$", name):
        return "tensorflow"
    raise ValueError(f"the name {name!r} suggests no format that can be written; choose {', '.join(_HOLDS)}")


def _parse_casts(casts: Sequence[str]) -> dict[DType, DType]:
    def named(name: str) -> DType:
        if name not in dtypes.STORED:
            raise ValueError(f"unknown dtype {name!r}; the dtypes are {', '.join(dtypes.BY_NAME)}")
        return dtypes.STORED[name]

    general: dict[DType, DType] = {}
    particular: dict[DType, DType] = {}
    for text in casts:
        old, pair, new = text.rpartition("=")
        if new in _NO_CAST_TO or (pair and named(old).kind == "c" and named(new).kind != "c"):
            raise ValueError(f"the cast {text!r} would lose values silently")
        if pair:
            particular[named(old)] = named(new)
        elif dtypes.is_float(named(new)):
            general = dict.fromkeys(filter(dtypes.is_float, dtypes.STORED.values()), named(new))
        else:
            raise ValueError(f"{new} is no float dtype, so say what to cast to it, as in int64={new}")
    return general | particular


def _plan(
    originals: list[TensorInfo], format: str, strip_prefix: str, casts: Mapping[DType, DType]
) -> dict[str, TensorInfo]:
    """What each tensor becomes, by its old name."""
    if originals and not any(info.name.startswith(strip_prefix) for info in originals):
        raise ValueError(f"no tensor's name starts with {strip_prefix!r}")
    planned: dict[str, TensorInfo] = {}
    taken: dict[str, str] = {}
    for info in originals:
        name, dtype = info.name.removeprefix(strip_prefix), casts.get(info.stored_dtype, info.stored_dtype)
        if taken.setdefault(name, info.name) != info.name:
            raise ValueError(f"{taken[name]!r} and {info.name!r} would both be named {name!r}")
        if not _HOLDS[format](dtype):
            remedy = "exclude it, or cast it to another dtype" if dtypes.is_number(dtype) else "exclude it"
            raise ValueError(f"{format} cannot hold {info.name!r}, of dtype {name_of(dtype)}; {remedy}")
        planned[info.name] = TensorInfo(name, dtype, info.shape, info.pieces)
    return planned


def _check_targets(storage: Storage, urls: list[str], source: Checkpoint, overwrite: bool) -> None:
    for url in dict.fromkeys(urls):
        try:
            entry = storage.stat(url, fresh=True)
        except FileNotFoundError:
            continue
        if entry.is_dir:
            raise IsADirectoryError(
                errno.EISDIR, "Is a folder; name the file or prefix to write", entry.label
            )
        if any(real_url(file.url) == real_url(entry.url) for file in source.files):
            raise ValueError(f"{entry.label} is part of the source; write to another name")
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "File exists, and overwriting was not asked for", entry.label)


def _cast(
    tensor: TensorInfo, runs: Iterator[Array], on_read: Callable[[int], None] | None
) -> Iterator[Array]:
    for run in runs:
        if on_read:
            on_read(run.nbytes)
        yield run if run.dtype == tensor.dtype else _cast_within_range(tensor.name, run, tensor.dtype)


def _cast_within_range(name: str, old: Array, dtype: DType) -> Array:
    """Floats may be rounded; nothing may overflow, and an integer stays exact."""
    with np.errstate(all="ignore"):
        # ml_dtypes cannot cast between all of its types, but float32 holds each of them exactly.
        wide = old.astype(np.float32) if dtypes.is_added(old.dtype) else old
        new = wide.astype(dtype)
        if dtypes.is_float(dtype) or dtype.kind == "c":
            odd = np.flatnonzero(~np.isfinite(new))
            lost = odd[np.isfinite(wide[odd]) | (np.isnan(new[odd]) != np.isnan(wide[odd]))]
            if not (lost.size or dtypes.is_float(old.dtype) or old.dtype.kind == "c"):
                lost = np.flatnonzero(new.real.astype(np.float64).astype(old.dtype) != old)
        else:
            lost = np.flatnonzero(new.astype(np.int8) != wide if dtypes.is_added(dtype) else new != wide)
    if lost.size:
        raise ValueError(
            f"{name!r} holds {old[lost[0]]}, which {name_of(dtype)} cannot; choose a wider dtype"
        )
    return new
