"""Folders on a web server, found through the links of its index pages."""

from __future__ import annotations

import errno
import re
from html.parser import HTMLParser
from typing import Protocol
from urllib.parse import quote, unquote, urljoin

from tfio.fs.backends.clients import failure
from tfio.fs.entry import Entry
from tfio.fs.retry import retrying
from tfio.fs.workers import PARTS

_DEEPEST = 64  # A server that follows a circular link has folders without end.
_NEEDS_ESCAPE = re.compile(r"[?#\x00-\x1f\udc80-\udcff]|%(?=[0-9A-Fa-f]{2})")


class Site(Protocol):
    connections: int

    def stat(self, url: str) -> Entry: ...

    def index_page(self, folder: str) -> tuple[str, str]: ...


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def listing(site: Site, url: str, start: str, *, recursive: bool) -> list[Entry]:
    """A folder's files and folders whose names start so; if `recursive`, all the files below those instead.

    The folder's query goes with every request.
    """
    top, mark, query = url.partition("#")[0].partition("?")
    top, query = top.removesuffix("/") + "/", mark + query
    urls: list[str] = []
    pending = [top]
    while pending:
        folder = pending.pop()
        if folder.count("/") - top.count("/") > _DEEPEST:
            raise failure(errno.ELOOP, top, f"its folders are nested more than {_DEEPEST} deep")
        for name in _names(site, folder + query):
            if folder != top or name.startswith(start):
                (pending if recursive and name.endswith("/") else urls).append(folder + name)

    def stat(url: str) -> Entry | None:
        """An index page gives no sizes or validators. Dead links are left out."""
        if url.endswith("/"):
            return Entry(url[:-1] + query, 0, is_dir=True)
        try:
            return retrying(lambda: site.stat(url + query))
        except FileNotFoundError:
            return None

    return [entry for entry in PARTS.map(stat, urls, site.connections) if entry]


def _names(site: Site, folder: str) -> list[str]:
    """The direct children, with only those escapes that a URL needs. Folders end in a slash."""
    page, address = site.index_page(folder)
    names = {}
    for target in _Links(page).targets:
        try:
            link = urljoin(address, target).partition("#")[0]
        except ValueError:
            continue
        above, _, name = link.removesuffix("/").rpartition("/")
        name = unquote(name, errors="surrogateescape")
        if (
            unquote(above + "/") == unquote(address)
            and "?" not in link
            and "/" not in name
            and name.strip(".")
        ):
            spelt = _NEEDS_ESCAPE.sub(lambda found: quote(found[0], errors="surrogateescape"), name)
            names[name] = spelt + "/" * link.endswith("/")
    return list(names.values())
