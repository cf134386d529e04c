"""One small adapter for each kind of store."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tfio.fs.backends.base import Backend

_ADAPTERS = {
    "file": "local.LocalBackend",
    "http": "http.HttpBackend",
    "https": "http.HttpBackend",
    "memory": "memory.MemoryBackend",
    "s3": "s3.S3Backend",
}

_backends: dict[tuple[str, str, int], Backend] = {}


def backend_for(protocol: str, url: str, options: Mapping[str, Any], connections: int) -> Backend:
    """The process's adapter for a store. It connects on first use."""
    key = (protocol, repr(sorted(options.items())), connections)
    if key not in _backends:
        module, name = _ADAPTERS[protocol].split(".")
        adapter = getattr(import_module(f"{__name__}.{module}"), name)
        _backends.setdefault(key, adapter(protocol, dict(options), connections))
    return _backends[key]
