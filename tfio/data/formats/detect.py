"""Tells a dataset's format from its files' names and the first file's content."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfio.data.formats.base import Format
from tfio.data.formats.columns import Columnar, Selection, listed
from tfio.data.formats.refetching import examine
from tfio.data.formats.stream import open_stream, sniff
from tfio.data.formats.wrappers import Picked
from tfio.errors import DataLossError

if TYPE_CHECKING:
    from tfio.data.features import Features
    from tfio.fs.entry import Entry
    from tfio.fs.source import Source
    from tfio.fs.storage import Storage

_CLASSES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "tfrecord": ("tfrecord", "TFRecord", {}),
    "tar": ("tar", "Tar", {}),
    "parquet": ("parquet", "Parquet", {}),
    "arrow": ("arrow", "Arrow", {}),
    "jsonl": ("jsonl", "JsonLines", {}),
    "csv": ("csv", "Csv", {}),
    "tsv": ("csv", "Csv", {"delimiter": "\t"}),
    "text": ("lines", "Lines", {}),
    "npy": ("npy", "Npy", {}),
    "tokens": ("tokens", "Tokens", {}),
    "files": ("files", "Files", {}),
}
_SUFFIXES = {
    "tfrecord": "tfrecord tfrecords tfrec",
    "tar": "tar tgz tbz2 txz tzst webdataset",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "jsonl": "jsonl ndjson json",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": "txt text",
    "npy": "npy",
    "files": "jpg jpeg png gif bmp webp tif tiff ppm pgm avif heic jxl dcm"
    " wav flac mp3 ogg opus m4a mp4 avi mkv mov webm pdf",
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_SUFFIX = re.compile(r"\.([a-z0-9]+?)(-\d+-of-\d+)?(\.(gz|gzip|zst|zstd|bz2|xz))?$")
_MAGIC = {"parquet": rb"PAR1", "arrow": rb"ARROW1", "npy": rb"\x93NUMPY", "tar": rb"(?s).{257}ustar"}
_HEAD_BYTES = 4096


def choose_format(
    storage: Storage,
    entries: Sequence[Entry],
    *,
    format: str | Format | None = None,
    features: Features | None = None,
    columns: Sequence[str] | None = None,
) -> Format:
    """The format for these files, with its columns and their types settled for all of them."""
    selection = _selection(features, columns)
    if not isinstance(format, Format):
        name = detect_format(storage, entries) if format is None else _named(format)
        if name == "tfrecord" and features is not None:
            return make_format(name, features=features)
        format = make_format(name)
    if isinstance(format, Columnar):
        return format.fitted(storage, entries, selection)
    if features is not None:
        raise ValueError(
            f"features= does not go with a {type(format).__name__} object; give them to the object"
        )
    return format if selection.names is None else Picked(format, selection.names)


def make_format(name: str, /, **options: Any) -> Format:
    """A format by its name or suffix, with the options that its class takes."""
    module, kind, presets = _CLASSES[_named(name)]
    make = getattr(import_module(f"tfio.data.formats.{module}"), kind)
    signature = inspect.signature(make)
    try:
        signature.bind(**presets | options)
    except TypeError as error:
        usage = f"tfio.{kind}({', '.join(signature.parameters)})"
        raise ValueError(f"the format {name!r} is {usage}: {error}") from None
    format: Format = make(**presets | options)
    return format


def _selection(features: Features | None, columns: Sequence[str] | None) -> Selection:
    if features is not None and columns is not None:
        raise ValueError("features= already chooses the columns; leave out columns=")
    chosen = [columns] if isinstance(columns, str) else columns if features is None else features
    if chosen is None:
        return Selection()
    if not len(chosen):
        raise ValueError("no column is chosen; leave out columns= and features= to read them all")
    return Selection(tuple(dict.fromkeys(chosen)), None if features is None else dict(features))


def _named(format: object) -> str:
    if not isinstance(format, str):
        raise TypeError(f"format is a name, or an object such as tfio.Tokens(dtype, length), not {format!r}")
    name = _BY_SUFFIX.get(format.lower(), format.lower())
    if name not in _CLASSES:
        raise ValueError(f"there is no format {format!r}; the formats are {listed(_CLASSES)}")
    return name


def detect_format(storage: Storage, entries: Sequence[Entry]) -> str:
    examples: dict[str | None, Entry] = {}
    for entry in entries:
        suffix = _SUFFIX.search(entry.name.lower())
        examples.setdefault(_BY_SUFFIX.get(suffix[1]) if suffix else None, entry)
    known = [name for name in examples if name is not None]
    if len(known) > 1 or (known and None in examples and known != ["tfrecord"]):
        one, other, *_ = (entry.label for entry in examples.values())
        raise ValueError(
            f"{one} and {other} do not look like one format; narrow the pattern, or pass format="
        )
    if known and known != ["text"]:
        return known[0]
    first = next((entry for entry in entries if entry.size), None)
    if first is None:
        return "text" if known else "tfrecord"  # Whose files may be empty, and often have no suffix.
    if known:  # Any bytes would pass for lines, and people do call record files ".txt".
        return "tfrecord" if examine(storage, first, _by_content) == "tfrecord" else "text"
    return examine(storage, first, _told_by_content)


def _told_by_content(source: Source) -> str:
    if name := _by_content(source):
        return name
    raise ValueError(
        f"{source.label}: neither its name nor its content tells its format; pass format= with one of"
        f" {listed(_CLASSES)}, or tfio.Tokens(dtype, length) for a flat file of tokens"
    )


def _by_content(source: Source) -> str | None:
    from tfio.data.formats.tfrecord import looks_like

    head = source.read(0, _HEAD_BYTES)
    if looks_like(head):
        return "tfrecord"
    if compression := sniff(head):
        try:
            head = open_stream(source, compression=compression, ahead_bytes=0).read(_HEAD_BYTES)
        except DataLossError:
            return None
        if looks_like(head) or not (head or _SUFFIX.search(source.entry.name.lower())):
            return "tfrecord"
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head):
        return "jsonl"
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)
