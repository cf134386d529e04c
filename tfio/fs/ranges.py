"""Byte ranges of many files at once, as fsspec's `cat_ranges` asks for them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tfio.errors import FileChangedError
from tfio.fs.storage import Storage
from tfio.fs.workers import FILES

Span = tuple[int | None, int | None]
"""A start and an end, as in a slice."""

_MOVES = 3


def read_spans(storage: Storage, url: str, spans: Sequence[Span]) -> list[bytes]:
    """All from one version of the file. Neighbours share requests, and the requests run in parallel."""
    for attempt in range(_MOVES):
        with suppress(FileChangedError):
            return _read(storage, url, spans, fresh=attempt > 0)
    return _read(storage, url, spans, fresh=True)


def _read(storage: Storage, url: str, spans: Sequence[Span], fresh: bool) -> list[bytes]:
    with storage.source(url, fresh=fresh) as source:
        bounds = [slice(*span).indices(source.size)[:2] for span in spans]
        ahead = _merged(bounds, source.block_size)[::-1] if len(spans) > 1 else []
        found = {}
        for start, end in sorted(set(bounds)):
            while ahead:  # As far as the budget allows; reading frees it for more.
                first, last = ahead.pop()
                first = max(first, start)
                if first < last and (reached := source.prefetch(first, last - first)) < last:
                    ahead.append((reached, last))
                    break
            found[start, end] = source.read(start, end - start) if start < end else b""
        return [found[pair] for pair in bounds]


def _merged(bounds: Sequence[tuple[int, int]], block_size: int) -> list[tuple[int, int]]:
    """Joins ranges that no whole block lies between."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(pair for pair in bounds if pair[0] < pair[1]):
        if merged and start // block_size <= (merged[-1][1] - 1) // block_size + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def read_ranges(storage: Storage, urls: Sequence[str], spans: Sequence[Span]) -> list[bytes | OSError]:
    """For each URL and span, the bytes or what went wrong."""
    by_url: dict[str, list[Span]] = {}
    for url, span in zip(urls, spans, strict=True):
        by_url.setdefault(url, []).append(span)

    def read(url: str) -> Sequence[bytes | OSError]:
        try:
            return read_spans(storage, url, by_url[url])
        except OSError as error:
            return [error] * len(by_url[url])

    results = list(FILES.map(read, by_url, storage.config.fetch.connections))
    found = dict(zip(by_url, map(iter, results), strict=True))
    return [next(found[url]) for url in urls]
