"""`tfio cache`: the block cache that all of this user's processes on the host share."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
    from tfio.fs.caches import Cache
    from tfio_cache import Stats
    from tfio_cache.disk import DiskTier

app = typer.Typer()

_PATTERN_HELP = "A file's URL, a folder's (everything below it), or a glob."


@contextmanager
def _shared_cache() -> Iterator[tuple[Cache, DiskTier]]:
    from tfio.fs.caches import get_cache
    from tfio.metrics import disk_of

    cache = get_cache()
    yield cache, disk_of(cache)
    cache.finish()


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def _age_text(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


@app.command()
def stats(
    watch: Annotated[bool, typer.Option("--watch", help="Keep printing, with rates, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds between updates.")] = 2.0,
    reset: Annotated[bool, typer.Option("--reset", help="Set the counters to zero first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show usage, hit rate and traffic, for all processes together."""
    from tfio_cache import report

    with _shared_cache() as (_, disk):
        if reset:
            report.reset_host_stats(disk)
        before, before_at = None, 0.0
        while True:
            (now, since), now_at = report.host_stats(disk), time.monotonic()
            if as_json:
                print(json.dumps(_stats_record(disk.folder.path, now, since), indent=None if watch else 2))
            else:
                lines = _stats_lines(disk.folder.path, now, since)
                if before is not None and now.bytes_read >= before.bytes_read:
                    lines["Now"] = _rates(now - before, now_at - before_at)
                if watch:
                    print("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n", end="")
                for label, text in lines.items():
                    say(f"{label:<12}{text}")
            if not watch:
                return
            sys.stdout.flush()
            before, before_at = now, now_at
            time.sleep(interval)


def _stats_record(folder: str, stats: Stats, since: float | None) -> dict[str, Any]:
    from tfio_cache.stats import LATENCY_BOUNDS

    record = {
        "folder": folder,
        "since": since,
        "hits": stats.hits,
        "hit_rate": stats.hit_rate,
        **dataclasses.asdict(stats),
    }
    for per_process in ("memory_used_bytes", "memory_limit_bytes", "readahead_used_bytes"):
        del record[per_process]
    record["fetch_latency"] = {f"{b:g}": n for b, n in zip(LATENCY_BOUNDS, stats.fetch_latency, strict=True)}
    return record


def _stats_lines(folder: str, stats: Stats, since: float | None) -> dict[str, str]:
    s = stats
    return {
        "Folder": folder,
        "Disk": f"{size_text(s.disk_used_bytes)} of {size_text(s.disk_limit_bytes)} "
        f"in {_count(s.disk_blocks, 'block')}",
        "Since": time_text(since),
        "Hit rate": f"{_hit_rate(s)} (memory hits {s.memory_hits:,}, disk hits {s.disk_hits:,}, "
        f"misses {s.misses:,})",
        "Read": size_text(s.bytes_read),
        "Downloaded": f"{size_text(s.bytes_fetched)} (requests {s.requests:,}, retries {s.retries:,}, "
        f"read-ahead wasted {size_text(s.readahead_wasted_bytes)})",
        "Latency": _latency(s),
        "Evicted": f"{s.evicted_for_space:,} for space, {s.evicted_for_age:,} for age, "
        f"{s.evicted_by_removal:,} removed, {s.damaged_blocks:,} damaged",
        "Data wait": f"{s.data_wait_seconds:.1f} s",
    }


def _hit_rate(stats: Stats) -> str:
    return f"{stats.hit_rate:.1%}" if stats.hits + stats.misses else "-"


def _latency(stats: Stats) -> str:
    requests = sum(stats.fetch_latency)
    if not requests:
        return "-"
    parts = [f"mean {1000 * stats.fetch_seconds / requests:.0f} ms"]
    for share in (0.5, 0.99):
        bound = stats.latency_bound(share)
        if bound and bound < math.inf:
            parts.append(f"{share:.0%} within {1000 * bound:g} ms")
    return ", ".join(parts)


def _rates(change: Stats, seconds: float) -> str:
    read, fetched = size_text(change.bytes_read / seconds), size_text(change.bytes_fetched / seconds)
    return f"reading {read}/s, downloading {fetched}/s, hit rate {_hit_rate(change)}"


@app.command()
def ls(
    patterns: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", help=_PATTERN_HELP)] = None,
    as_json: JsonOption = False,
) -> None:
    """List the cached files: how much of each is there, its age and its last use."""
    from tfio.tuning.selection import matcher
    from tfio_cache.inspection import cached_versions

    with _shared_cache() as (_, disk):
        files = cached_versions(disk)
    if patterns:
        matches = matcher(patterns)
        files = [file for file in files if matches(file.filename)]
    if as_json:
        shown = ("size", "cached_bytes", "share", "blocks", "fetched_at", "used_at")
        say_json([{"url": f.filename} | {name: getattr(f, name) for name in shown} for f in files])
        return
    now = time.time()
    header = ("CACHED", "SIZE", "SHARE", "AGE", "LAST USE", "URL")
    rows = (
        (
            size_text(file.cached_bytes),
            size_text(file.size),
            f"{100 * file.cached_bytes // max(file.size, 1)}%",
            _age_text(now - file.fetched_at),
            f"{_age_text(now - file.used_at)} ago",
            file.filename,
        )
        for file in files
    )
    say_table(header, rows, right=header[:-1])


@app.command()
def warm(
    patterns: Annotated[list[str], typer.Argument(metavar="URL...", help="Files, as a dataset names them.")],
    dry_run: DryRunOption = False,
) -> None:
    """Download files into the cache ahead of a job."""
    from tfio.fs.storage import Storage
    from tfio.tuning import warming

    with _shared_cache():
        storage = Storage()
        plan = warming.plan(storage, patterns)
        for reason, entries in plan.skipped.items():
            say(f"Skipping {_count(len(entries), 'file')}, such as {entries[0].label}: {reason}.")
        say(
            f"{_count(len(plan.files), 'file')}, {size_text(plan.total_bytes)}: "
            f"{size_text(plan.missing_bytes)} to download."
        )
        room = f"they take {size_text(plan.disk_bytes)} on disk, "
        room += f"and the cache can hold {size_text(plan.capacity_bytes)}"
        if dry_run:
            evicts = (
                f" {size_text(plan.evicted_bytes)} of other data would be evicted."
                if plan.fits and plan.evicted_bytes
                else ""
            )
            say(f"{'They fit' if plan.fits else 'They do not fit'}: {room}.{evicts}")
            return
        if not plan.fits:
            raise ValueError(f"the files do not fit: {room}; warm fewer, or raise cache.disk_size")
        began = time.monotonic()
        with progress("Warming", plan.total_bytes) as advance:
            warming.warm(storage, plan, advance)
        say(f"Done in {time.monotonic() - began:.1f} s.")


@app.command()
def rm(
    patterns: Annotated[list[str], typer.Argument(metavar="URL...", help=_PATTERN_HELP)],
    dry_run: DryRunOption = False,
) -> None:
    """Drop files from the cache. The files themselves are not touched."""
    from tfio.tuning import selection

    with _shared_cache() as (cache, _):
        names = selection.cached_files(cache, patterns)
        if dry_run:
            for name in names:
                say(f"Would drop {name}")
        else:
            blocks = selection.remove(cache, patterns, names)
            if names:
                say(f"Dropped {_count(blocks, 'block')} of {_count(len(names), 'file')}.")
        if not names:
            say("Nothing in the cache matches. A prefix within a folder needs a * at its end.")


@app.command()
def prune() -> None:
    """Drop what has expired, and what is over the size limit."""
    with _shared_cache() as (cache, disk):
        expired = cache.prune()
        excess = disk.trim()
        say(f"Dropped {_count(expired, 'expired block')}, and {excess:,} over the limit.")
    _remove_unused_copies()


@app.command()
def flush(yes: YesOption = False) -> None:
    """Discard everything in the cache."""
    with _shared_cache() as (cache, disk):
        confirm(f"Discard {size_text(disk.usage().used_bytes)} in {disk.folder.path}?", yes=yes)
        say(f"Dropped {_count(cache.flush(), 'block')}.")
    _remove_unused_copies()


def _remove_unused_copies() -> None:
    from tfio.fs.local_copy import remove_unused_copies

    remove_unused_copies()


@app.command()
def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Delete what is damaged.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check every block's data, and that the ledger agrees with the folder. Fails if it finds damage."""
    from tfio_cache import inspection

    with _shared_cache() as (_, disk):
        with progress("Verifying", disk.usage().used_bytes) as advance:
            verdict = inspection.verify(disk, advance)
        if repair:
            inspection.repair(disk, verdict)
    problems = verdict.problems
    if as_json:
        counts = {
            name: getattr(verdict, name) for name in ("sound_blocks", "sound_bytes", "unwritten_blocks")
        }
        say_json(counts | {"problems": problems, "repaired": repair and bool(problems)})
    else:
        for problem in problems:
            say(problem)
        outcome = ", repaired" if repair else "; --repair deletes what is damaged"
        say(
            f"{_count(verdict.sound_blocks, 'sound block')} ({size_text(verdict.sound_bytes)}), "
            f"{verdict.unwritten_blocks:,} not yet written, {_count(len(problems), 'problem')}"
            f"{outcome if problems else ''}."
        )
    if problems and not repair:
        raise typer.Exit(1)
