"""Folders on a web server, found through the links of its index pages."""

from __future__ import annotations

import errno
import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from html.parser import HTMLParser
from typing import Protocol
from urllib.parse import unquote, urljoin

from tfio.fs.backends.clients import failure
from tfio.fs.entry import Entry
from tfio.fs.retry import retrying

_DEEPEST = 64  # A server that follows a circular link has folders without end.
_PARTS = re.compile(r"([^/]*//[^/?#]*)([^?#]*)([^#]*)", re.DOTALL)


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


def listing(site: Site, url: str, *, recursive: bool) -> list[Entry]:
    """A folder's files and folders; if `recursive`, all the files below it instead."""
    entry = site.stat(url)
    if not entry.is_dir:
        return [entry]
    host, path, query = _split(url)
    found = _expand(site, host + path.rstrip("/") + "/", ["**", "*"] if recursive else ["*"], query)
    return [entry for entry in _stat_all(site, found, query) if not (recursive and entry.is_dir)]


def glob(site: Site, pattern: str) -> list[Entry]:
    """`*`, `**` and `[...]` match in the path. A `?` starts the query, which goes with every request."""
    host, path, query = _split(pattern)
    magic = re.search(r"[*\[]", path)
    if magic is None:
        return _stat_all(site, [host + path], query)
    start = path.rfind("/", 0, magic.start()) + 1
    steps = [unquote(step) for step in path[start:].split("/") if step]
    if steps[-1] == "**":
        steps.append("*")
    try:
        return _stat_all(site, _expand(site, host + path[:start], steps, query), query)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _split(url: str) -> tuple[str, str, str]:
    parts = _PARTS.match(url)
    assert parts
    return parts[1], parts[2], parts[3]


def _names(site: Site, folder: str, query: str) -> list[str]:
    """A folder's direct children, as they are spelt in a URL. Those of folders end in a slash."""
    page, address = site.index_page(folder + query)
    base = unquote(address)
    names = {}
    for target in _Links(page).targets:
        try:
            link = urljoin(address, target).partition("#")[0]
        except ValueError:
            continue
        above, _, name = link.removesuffix("/").rpartition("/")
        plain = unquote(name)
        if unquote(above) + "/" == base and "?" not in link and "/" not in plain and plain.strip("."):
            names[plain] = link[len(above) + 1 :]
    return list(names.values())


def _expand(site: Site, top: str, steps: list[str], query: str) -> list[str]:
    """The URLs below a folder that match, one step for each level."""
    found: set[str] = set()
    pending = [(top, {0})]
    while pending:
        folder, reached = pending.pop()
        if folder.count("/") - top.count("/") > _DEEPEST:
            raise failure(errno.ELOOP, top, f"its folders are nested more than {_DEEPEST} deep")
        for index in range(len(steps) - 1):
            if index in reached and steps[index] == "**":
                reached.add(index + 1)
        for name in _names(site, folder, query):
            plain = unquote(name.removesuffix("/"))
            onward = {i + (steps[i] != "**") for i in reached if fnmatchcase(plain, steps[i])}
            if len(steps) in onward:
                found.add(folder + name)
            if name.endswith("/") and (onward := onward - {len(steps)}):
                pending.append((folder + name, onward))
    return sorted(found)


def _stat_all(site: Site, urls: list[str], query: str) -> list[Entry]:
    """An index page gives no sizes or validators. Dead links are left out."""

    def stat(url: str) -> Entry | None:
        if url.endswith("/") and len(urls) > 1:
            return Entry(url.removesuffix("/") + query, 0, is_dir=True)
        try:
            entry = retrying(lambda: site.stat(url + query))
        except FileNotFoundError:
            return None
        return Entry(url.removesuffix("/") + query, 0, is_dir=True) if entry.is_dir else entry

    with ThreadPoolExecutor(site.connections, "tfio-stat") as pool:
        return [entry for entry in pool.map(stat, urls) if entry]
