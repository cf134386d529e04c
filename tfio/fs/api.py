"""`tfio.open` and `tfio.filesystem`."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

from tfio.config import ConfigLike, default_config
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike

if TYPE_CHECKING:
    from tfio.fs.filesystem import TfioFileSystem


def open(
    url: UrlLike,
    mode: str = "rb",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
) -> IO[Any]:
    """Opens a file on any store, in any mode of the built-in `open`. Text is UTF-8 by default.

    A file opened for writing appears whole when it is closed; after an exception, or its `abort`, it does not
    appear at all. Append mode keeps what was written.
    """
    if mode == "rb" and config is None and encoding is errors is newline is None:
        path = os.fspath(url)
        # Opening a small local file takes so little that any other look at its name would show.
        if ":" not in path and path[:1] != "~" and not default_config().rules:
            return builtins.open(path, "rb")
    return Storage(config, storage_options).open(url, mode, encoding=encoding, errors=errors, newline=newline)


def filesystem(
    protocol: str = "file", *, config: ConfigLike = None, **storage_options: Any
) -> TfioFileSystem:
    """An fsspec file system for a store, with tfio's cache and writes. It can be pickled."""
    from tfio.fs.filesystem import TfioFileSystem

    return TfioFileSystem(target_protocol=protocol, target_options=storage_options, config=config)
