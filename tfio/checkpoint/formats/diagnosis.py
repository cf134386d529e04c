"""Errors for files that are not what they should be, with the likely cause."""

from __future__ import annotations

from tfio.checkpoint.files import Files
from tfio.checkpoint.table import MAX_HEADER_BYTES
from tfio.errors import DataLossError
from tfio.fs.entry import Entry

HEAD_BYTES = 256
CUT_SHORT = "the file was probably cut short by an unfinished write, copy or download"

_CAUSES = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects/": "it is a git-annex pointer; fetch the real file with `git annex get`",
    b"<!doctype html": "it is an HTML page, probably an error or login page that was saved in its place",
    b"<html": "it is an HTML page, probably an error or login page that was saved in its place",
    b"<?xml": "it is an XML document, probably a store's error reply that was saved in its place",
    b'{"error"': "it is a JSON error reply that was saved in its place",
    b"\x1f\x8b\x08": "it is compressed with gzip; unpack it first",
    b"gguf": "it is a GGUF file, which tfio does not read",
}


def impostor(head: bytes) -> str | None:
    """What a file is, if its first bytes show it to be something that often takes a checkpoint's place."""
    if not head:
        return "it is empty"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for magic, cause in _CAUSES.items() if start.startswith(magic)), None)


def damaged(file: Entry, problem: str) -> DataLossError:
    return DataLossError(f"{file.label}: {problem}")


def read_index(files: Files, index: Entry) -> bytes:
    """A whole file that only describes tensors."""
    if index.size > MAX_HEADER_BYTES:
        raise damaged(
            index, f"as an index it is too large: {index.size} bytes; the limit is {MAX_HEADER_BYTES}"
        )
    return files.read(index, 0, index.size)
