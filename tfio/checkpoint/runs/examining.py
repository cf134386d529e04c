"""Checks files that no manifest vouches for by their own headers and checksums."""

from __future__ import annotations

from collections.abc import Iterable

from tfio.checkpoint import loading
from tfio.checkpoint.files import Files
from tfio.checkpoint.finding import INDEX_SUFFIXES
from tfio.checkpoint.formats.detect import ZIP_MAGICS, read_table
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.shards import shard_names, stat_shards
from tfio.checkpoint.pieces import with_refetch
from tfio.errors import DataLossError
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage

_ARCHIVE_SUFFIXES = (".pt", ".pth", ".ckpt", ".npz", ".keras")


def examinable(names: Iterable[str]) -> set[str]:
    """Those of a checkpoint's files that may be able to show damage."""
    names = list(names)
    # Other files end in .index too.
    indexes = {name.rpartition(".data-")[0] + ".index" for name in names if ".data-" in name}
    suffixes = (*_ARCHIVE_SUFFIXES, *INDEX_SUFFIXES, ".bin", ".safetensors")
    return {name for name in names if name.endswith(suffixes) or name in indexes}


def examine(storage: Storage, file: Entry, *, checksums: bool) -> None:
    """Raises `DataLossError` if the file, or one that it names, is missing or cut.

    With `checksums`, all that has one is read as well. A file of an unknown format passes.
    """
    with Files(storage) as files, files.use(file) as source:
        try:
            with_refetch(source, lambda: _examine(files, file, checksums))
        except FileNotFoundError as error:
            raise DataLossError(f"{error.filename}: {error.strerror}") from None


def _examine(files: Files, file: Entry, checksums: bool) -> None:
    if file.name.endswith(INDEX_SUFFIXES):
        stat_shards(files, file, shard_names(files, file)[1])
    elif file.name.endswith((".index", ".safetensors")):
        table = read_table(files, file)
        if checksums and table.format != "safetensors" and (found := loading.verify(files, table).problems):
            raise DataLossError(found[0])
    elif files.read(file, 0, 4) in ZIP_MAGICS:
        from tfio.checkpoint.formats.archives import Archive

        archive = Archive(files, file)
        if checksums:
            archive.verify()
    elif not file.size and file.name.endswith(_ARCHIVE_SUFFIXES):
        raise damaged(file, "it is empty")
