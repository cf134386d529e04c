"""`tfio ls`, `cat`, `cp`, `mv`, `rm` and `stat`."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfio.cli.output import (
    DryRunOption,
    JsonOption,
    YesOption,
    confirm,
    progress,
    say,
    say_json,
    say_table,
    size_text,
    time_text,
)

if TYPE_CHECKING:
    from tfio.fs.entry import Entry
    from tfio.fs.storage import Storage

app = typer.Typer()

_CHUNK_BYTES = 1 << 20


def _storage() -> Storage:
    from tfio.fs.storage import Storage

    return Storage()


def _complete(incomplete: str) -> list[str]:
    """The paths and URLs that start so, except those with characters that a shell would act on."""
    folder = incomplete[: incomplete.rfind("/") + 1]
    try:
        backend, canonical, _ = _storage().resolve(folder or ".")
        entries = backend.starting_with(canonical, incomplete[len(folder) :], recursive=False)
    except (OSError, ValueError, ImportError):
        return []
    names = (entry.name + "/" * entry.is_dir for entry in entries)
    return sorted(folder + name for name in names if all(c.isalnum() or c in "._-+,@%=/" for c in name))


Urls = Annotated[list[str], typer.Argument(metavar="URL...", autocompletion=_complete, show_default=False)]
SourcesAndTarget = Annotated[
    list[str], typer.Argument(metavar="SOURCE... TARGET", autocompletion=_complete, show_default=False)
]
Recursive = Annotated[bool, typer.Option("--recursive", "-r", help="Take folders, with all in them.")]


def _found(storage: Storage, url: str, *, links: bool = False) -> list[Entry]:
    """What has this very name; failing that, what matches it. With `links`, a link counts as a file."""
    from tfio.fs.entry import Entry, redact

    backend, canonical, _ = storage.resolve(url)
    try:
        found = [
            Entry(canonical, 0) if links and backend.is_link(canonical) else storage.stat(url, fresh=links)
        ]
    except FileNotFoundError:
        if not backend.is_pattern(url):
            raise
        if not (found := storage.glob(url)):
            raise FileNotFoundError(f"nothing matches {redact(url)}") from None
    return [Entry(entry.url, 0) if links and backend.is_link(entry.url) else entry for entry in found]


def _described(entry: Entry) -> dict[str, Any]:
    if entry.is_dir:
        return {"url": entry.label, "type": "folder", "size": None, "mtime": None, "signature": None}
    return {
        "url": entry.label,
        "type": "file",
        "size": entry.size,
        "mtime": entry.mtime,
        "signature": entry.signature,
    }


def _shown(entry: Entry) -> str:
    return entry.label.removesuffix("/") + "/" if entry.is_dir else entry.label


def _need_recursive(entries: list[Entry], recursive: bool) -> None:
    for entry in entries:
        if entry.is_dir and not recursive:
            raise IsADirectoryError(f"{entry.label} is a folder; pass -r")


@app.command()
def ls(
    urls: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", autocompletion=_complete)] = None,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="List all the files below.")] = False,
    long: Annotated[bool, typer.Option("--long", "-l", help="Show sizes and times.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List folders, or what matches a pattern."""
    storage, entries = _storage(), []
    for url in urls or ["."]:
        named = storage.resolve(url)[1].rstrip("/")
        for entry in _found(storage, url):
            enter = entry.is_dir and (recursive or entry.url.rstrip("/") == named)
            entries += storage.listing(entry.url, recursive=recursive) if enter else [entry]
    if as_json:
        say_json([_described(entry) for entry in entries])
    elif long:
        rows = (("-" if e.is_dir else size_text(e.size), time_text(e.mtime), _shown(e)) for e in entries)
        say_table(("size", "modified", "url"), rows, right={"size"})
    else:
        for entry in entries:
            say(_shown(entry))
    sys.stdout.flush()  # Here, a closed pipe ends the command quietly.


@app.command()
def stat(urls: Urls, as_json: JsonOption = False) -> None:
    """Show the size, time and version of files."""
    storage = _storage()
    entries = [entry for url in urls for entry in _found(storage, url)]
    if as_json:
        say_json([_described(entry) for entry in entries])
    else:
        rows = (
            ("-" if e.is_dir else e.size, time_text(e.mtime), e.signature or "-", _shown(e)) for e in entries
        )
        say_table(("bytes", "modified", "signature", "url"), rows, right={"bytes"})
    sys.stdout.flush()


@app.command()
def cat(urls: Urls) -> None:
    """Write files to standard output."""
    storage = _storage()
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for entry in [entry for url in urls for entry in _found(storage, url)]:
        file: Any = storage.open(entry.url) if storage.plain_path(entry.url) else storage.reader(entry)
        with file:
            while found := file.readinto(buffer):
                sys.stdout.buffer.write(buffer[:found])
    sys.stdout.flush()


def _routes(storage: Storage, urls: list[str], recursive: bool, *, links: bool) -> list[tuple[Entry, str]]:
    """Pairs each source with its exact target, by the rules of `cp`."""
    from tfio.fs.transfer import below

    *sources, target = urls
    if not sources:
        raise ValueError("give at least one source and a target")
    backend, canonical, _ = storage.resolve(target)
    found = [(url, entry) for url in sources for entry in _found(storage, url, links=links)]
    _need_recursive([entry for _, entry in found], recursive)
    existing = storage.stat(target, fresh=True) if storage.exists(target) else None
    matched = any(entry.url.rstrip("/") != storage.resolve(url)[1].rstrip("/") for url, entry in found)
    inside = target.endswith("/") or matched or len(found) > 1 or (existing is not None and existing.is_dir)
    if existing and not existing.is_dir and (inside or found[0][1].is_dir):
        raise NotADirectoryError(f"{existing.label} is a file, where a folder is needed")

    def route(url: str, entry: Entry) -> str:
        content = entry.is_dir and (url.endswith("/") or os.path.basename(url) in (".", "..")) and not matched
        return below(canonical, entry.name, flat=backend.flat) if inside and not content else canonical

    return [(entry, route(url, entry)) for url, entry in found]


def _distinct(pairs: list[tuple[Entry, str]]) -> None:
    sources: dict[str, Entry] = {}
    for entry, target in pairs:
        other = sources.setdefault(target, entry)
        if other.url != entry.url and not (other.is_dir and entry.is_dir):
            raise FileExistsError(f"{other.label} and {entry.label} would get the same name")


def _size(pairs: list[tuple[Entry, str]]) -> int:
    return sum(entry.size for entry, _ in pairs if not entry.is_dir)


@app.command()
def cp(urls: SourcesAndTarget, recursive: Recursive = False) -> None:
    """Copy files between any stores. A lone - is standard input or output."""
    from tfio.fs.transfer import Transfer

    storage = _storage()
    if len(urls) > 1 and urls[-1] == "-":
        return cat(urls[:-1])
    if len(urls) == 2 and urls[0] == "-":
        with storage.writer(urls[1]) as file:
            return shutil.copyfileobj(sys.stdin.buffer, file, _CHUNK_BYTES)
    routes = _routes(storage, urls, recursive, links=False)
    pairs = [pair for entry, target in routes for pair in Transfer(storage).plan(entry, target)]
    _distinct(pairs)
    with progress("copying", _size(pairs)) as advance:
        Transfer(storage, advance).run(pairs)


@app.command()
def mv(urls: SourcesAndTarget, recursive: Recursive = False) -> None:
    """Move files. A source is removed only once all has been copied."""
    from tfio.fs.transfer import Transfer, exact_url

    storage = _storage()
    routes = _routes(storage, urls, recursive, links=True)
    _distinct(routes)
    transfer = Transfer(storage)
    transfer.check_moves(routes)
    rest = [route for route in routes if not transfer.rename(route[0].url, route[1])]
    plans = [
        (entry := storage.stat(exact_url(storage, source), fresh=True), transfer.plan(entry, url))
        for source, url in rest
    ]
    pairs = [pair for _, plan in plans for pair in plan]
    _distinct(pairs)
    with progress("moving", _size(pairs)) as advance:
        Transfer(storage, advance).run(pairs)
    for entry, plan in plans:
        transfer.remove_copied(entry, plan)


def _doomed(storage: Storage, urls: list[str], force: bool) -> Iterator[Entry]:
    for url in urls:
        if os.path.basename(url.rstrip("/")) in (".", "..") and storage.resolve(url)[1].startswith("/"):
            raise ValueError(f"{url} is not removed by that name; give the folder's own")
        try:
            yield from _found(storage, url, links=True)
        except FileNotFoundError:
            if not force:
                raise


def _show_removal(storage: Storage, entry: Entry) -> None:
    backend = storage.resolve(entry.url)[0]
    if entry.is_dir and not backend.is_link(entry.url):
        for child in storage.listing(entry.url, recursive=backend.flat):
            _show_removal(storage, child)
    say(entry.label)


@app.command()
def rm(
    urls: Urls,
    recursive: Recursive = False,
    force: Annotated[bool, typer.Option("--force", "-f", help="Pass over what is missing.")] = False,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
) -> None:
    """Remove files. Emptying a whole bucket needs confirmation."""
    from tfio.fs.transfer import exact_url

    storage = _storage()
    entries = list(_doomed(storage, urls, force))
    _need_recursive(entries, recursive)
    folders = [entry for entry in entries if entry.is_dir]
    if dry_run:
        for entry in entries:
            _show_removal(storage, entry)
        sys.stdout.flush()
        return
    for entry in folders:
        if entry.url == "/":
            raise PermissionError("/ is never removed")
        if "://" in entry.url and "/" not in entry.url.partition("://")[2].strip("/"):
            confirm(f"Remove everything in {entry.label}?", yes=yes)
    storage.remove_many(entry.url for entry in entries if not entry.is_dir)
    for entry in folders:
        storage.remove_tree(exact_url(storage, entry), missing_ok=True)
