"""URLs as text: their protocol, their canonical spelling, and joining them. Imports no back end."""

from __future__ import annotations

import errno
import os
import re

from tfio.fs.entry import redact

UrlLike = str | os.PathLike[str]

_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CHAIN = re.compile(r"(?:[a-z0-9]+(?:://[^?:]*)?::)+[a-z][a-z0-9]+://")
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "local": "file", "ram": "memory"}


def normalize(url: UrlLike) -> tuple[str, str]:
    """The protocol and the canonical URL. That of a local file is its absolute path."""
    text = os.fspath(url).removeprefix("tfio::")
    if not text:
        raise FileNotFoundError(2, "the path is empty", text)
    if "::" in text and _CHAIN.match(text):
        reason = "tfio takes no chained URL; give it to fsspec, with 'tfio::' before its last part"
        raise OSError(errno.EINVAL, reason, redact(text))
    found = _PROTOCOL.match(text)
    protocol = _ALIASES.get(found[1].lower(), found[1].lower()) if found else "file"
    rest = text[found.end() :] if found else text
    if protocol != "file":
        return protocol, f"{protocol}://{rest}"
    # Not abspath: it would cancel ".." against a symbolic link, and so name another file.
    path = os.path.expanduser(rest)
    path = path if path.startswith("/") else os.path.join(os.getcwd(), path)
    return protocol, "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def filename_of(url: UrlLike) -> str:
    """The name under which the cache knows a file."""
    return redact(normalize(url)[1]).encode(errors="backslashreplace").decode()


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *names])


def parent(url: str) -> str:
    return url.rstrip("/").rpartition("/")[0] or "/"
