"""`tfio.open` and `tfio.filesystem`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any

from tfio.config import ConfigLike
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike


def open(
    url: UrlLike, *, config: ConfigLike = None, storage_options: Mapping[str, Any] | None = None
) -> IO[Any]:
    """Opens a file on any store for reading."""
    return Storage(config, storage_options).reader(url)
