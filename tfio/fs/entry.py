"""A file or folder as a stat or a listing found it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_HTTP_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.DOTALL | re.IGNORECASE)
_HTTP_USER = re.compile(r"(https?://)[^/]*@", re.IGNORECASE)  # The user name may itself be a token.


def redact(url: str) -> str:
    """The URL without its password or HTTP query, as messages, logs and the cache may show it."""
    if "@" not in url and "?" not in url and "#" not in url:
        return url
    return _PASSWORD.sub(r"\1@", _HTTP_USER.sub(r"\1", _HTTP_QUERY.sub(r"\1", url)))


@dataclass(frozen=True, slots=True)
class Entry:
    """Pins one version: reading through an entry gives that version's bytes or `FileChangedError`."""

    url: str = field(repr=False)
    """Absolute, and fit to open again. It may hold secrets: show `label`."""
    size: int
    signature: str | None = None
    """Differs between any two versions of the same size. None if the store gives no validator."""
    mtime: float | None = None
    is_dir: bool = False
    settled: bool = True
    """False if the signature comes from a time so recent that another write could share it."""

    @property
    def label(self) -> str:
        return redact(self.url)

    @property
    def name(self) -> str:
        return self.label.rstrip("/").rpartition("/")[2]

    @property
    def cacheable(self) -> bool:
        """Whether anything may be remembered under the signature."""
        return self.signature is not None and self.settled
