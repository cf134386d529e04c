"""Tells a file's format from its first bytes. Each format's module is imported only when it is met."""

from __future__ import annotations

from tfio.checkpoint.files import Files
from tfio.checkpoint.formats import safetensors
from tfio.checkpoint.formats.diagnosis import HEAD_BYTES, damaged, impostor
from tfio.checkpoint.formats.shards import read_sharded
from tfio.checkpoint.table import Table
from tfio.fs.entry import Entry

ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_OLD_PYTORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def read_table(files: Files, file: Entry) -> Table:
    """Takes a checkpoint of one file, or the index of one that has several."""
    if file.name.endswith(".index"):
        from tfio.checkpoint.formats import tensorflow

        return tensorflow.read_table(files, file)
    if file.name.endswith(".json"):
        return read_sharded(files, file, _read_single)
    return _read_single(files, file)


def _read_single(files: Files, file: Entry) -> Table:
    head = files.read(file, 0, HEAD_BYTES)
    # First, since its length may begin like any other mark; no other format has these zeros before a brace.
    if head[4:9] == b"\0\0\0\0{":
        return safetensors.read_table(files, file)
    if head.startswith(ZIP_MAGICS):
        return _read_archive(files, file)
    if head.startswith(_HDF5_MAGIC):
        from tfio.checkpoint.formats import keras

        return keras.read_table(files, file)
    if _OLD_PYTORCH_MAGIC in head[:32]:
        cause = "it has the format of PyTorch before 1.6; load it and save it again with a newer torch"
    elif file.name.endswith(".safetensors") or head[8:10] == b'{"':
        return safetensors.read_table(files, file)
    elif head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        cause = "it is a bare pickle, which cannot be read without running its code"
    else:
        cause = impostor(head) or (
            f"it starts with {head[:16]!r}, unlike a TensorFlow, safetensors, PyTorch, Keras or .npz file"
        )
    raise damaged(file, f"not a checkpoint that tfio reads: {cause}")


def _read_archive(files: Files, file: Entry) -> Table:
    from tfio.checkpoint.formats import keras, npz, pytorch
    from tfio.checkpoint.formats.archives import Archive

    archive = Archive(files, file)
    if pickled := pytorch.pickle_name(archive):
        return pytorch.read_table(archive, pickled)
    if keras.WEIGHTS in archive.listed:
        return keras.read_archive(archive)
    if not archive.listed or any(name.endswith(".npy") for name in archive.listed):
        return npz.read_table(archive)
    found = ", ".join(list(archive.listed)[:5])
    raise damaged(file, f"this zip archive is no PyTorch, Keras or NumPy checkpoint; it holds {found:.300}")
