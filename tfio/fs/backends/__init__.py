"""One small adapter for each kind of store."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tfio.fs.backends.base import Backend

_ADAPTERS = {
    "az": "azure.AzureBackend",
    "file": "local.LocalBackend",
    "gs": "gcs.GcsBackend",
    "hf": "hub.HubBackend",
    "http": "http.HttpBackend",
    "https": "http.HttpBackend",
    "memory": "memory.MemoryBackend",
    "s3": "s3.S3Backend",
}
_GENERIC_ADAPTERS = {"sftp": "sftp.SftpBackend", "ssh": "sftp.SftpBackend"}
# The rest of the host is not taken from the URL: it would decide where credentials go.
_AZURE_ACCOUNT = re.compile(r"az://[^/@]*@([^/.]+)")

_backends: dict[tuple[str, str, int], Backend] = {}


def backend_for(protocol: str, url: str, options: Mapping[str, Any], connections: int) -> Backend:
    """The process's adapter for a store. It connects on first use."""
    root = ""
    if protocol == "az" and (found := _AZURE_ACCOUNT.match(url)):
        options = {**options, "account_name": found[1]}
    elif protocol not in _ADAPTERS:
        start = f"{protocol}://{url.partition('://')[2].partition('/')[0]}"
        named = _options_in(protocol, start)
        options = {**named, **options}
        root = start if "host" in options else ""
    key = (root or protocol, repr(sorted(options.items())), connections)
    if key not in _backends:
        more = [] if protocol in _ADAPTERS else [root]
        _backends.setdefault(key, _adapter(protocol)(protocol, dict(options), connections, *more))
    return _backends[key]


def _adapter(protocol: str) -> Any:
    where = _ADAPTERS.get(protocol) or _GENERIC_ADAPTERS.get(protocol, "generic.GenericBackend")
    module, name = where.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


@functools.lru_cache(maxsize=256)
def _options_in(protocol: str, start: str) -> dict[str, Any]:
    """The storage options that the start of a URL gives, such as the host and the user."""
    _adapter(protocol)  # So that a missing extra is named.
    from tfio.fs.backends.generic import options_in

    return options_in(protocol, start)
