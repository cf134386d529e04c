"""Makes files with the real libraries, and reads them with a format alone."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile

import pyarrow as pa

from tfio.data.formats.base import Skipped
from tfio.data.formats.detect import choose_format
from tfio.fs.entry import Entry
from tfio.fs.source import BytesSource
from tfio.fs.storage import Storage

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def source_of(data, name="memory://file"):
    return BytesSource(Entry(name, len(data)), bytes(data))


def tar_of(members, format=tarfile.PAX_FORMAT):
    """From pairs of a name, or a `TarInfo`, and content."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, content in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def pieces(format, source, **span):
    """Runs the tasks last to first, as a pool may."""
    tasks = list(format.read(source, **span))
    return [piece for done in reversed([task() for task in reversed(tasks)]) for piece in done]


def rows_of(format, source, **span):
    """Dicts, and each `Skipped` as it is."""
    found = pieces(format, source, **span)
    return [row for piece in found for row in ([piece] if isinstance(piece, Skipped) else piece.to_pylist())]


def fitted(*urls, **options):
    """Through a pickle, as a worker gets it."""
    storage = Storage()
    return pickle.loads(pickle.dumps(choose_format(storage, [storage.stat(url) for url in urls], **options)))


def read(*urls, skip_errors=False, **options):
    format = fitted(*urls, **options)
    rows = []
    for url in urls:
        with Storage().source(url) as source:
            rows += rows_of(format, source, skip_errors=skip_errors)
    return rows
