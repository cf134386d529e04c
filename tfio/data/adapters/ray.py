"""A Ray Data dataset whose tasks read through the cache of the node that they run on."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tfio.config import ConfigLike
from tfio.data.cursor import Cursor
from tfio.data.finishing import Finisher
from tfio.data.formats.base import Skipped
from tfio.data.indexes import Indexes, in_parallel
from tfio.data.lanes import steps_of
from tfio.data.pipeline import Skips
from tfio.data.reading import Files
from tfio.data.spans import Purpose, Span, generator, shuffled, subdivide, whole_files
from tfio.data.threads import Crew
from tfio.errors import DataLossError, require
from tfio.fs.storage import Storage

_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 16


def to_ray(files: Files, finisher: Finisher, tasks: int | None, config: ConfigLike) -> Any:
    ray_data = require("ray.data", "to_ray()")
    options, spans = finisher.options, whole_files(files.entries)
    tasks = tasks or max(_FEWEST_TASKS, math.ceil(files.size_bytes / _TASK_BYTES))
    task_bytes = max(1, files.size_bytes // tasks)
    if len(spans) < tasks:
        indexes = in_parallel(finisher.reading.quick_index_of, files.entries)
        seekable = finisher.reading.format.seekable
        spans = [
            part
            for span, index in zip(spans, indexes, strict=True)
            for part in (subdivide(span, index, task_bytes) if index and seekable(index) else [span])
        ]
    if options.shuffle:
        spans = shuffled(spans, options.seed, Purpose.ORDER, finisher.epoch)
    groups: dict[int, list[Span]] = {}
    before = 0
    for span in spans:
        groups.setdefault(min(before // task_bytes, tasks - 1), []).append(span)
        before += span.size_bytes
    items = [{"spans": pickle.dumps(group)} for group in groups.values()]
    one_by_one = replace(options, batch_size=None, remainder="exact", batches_per_epoch=None)
    arguments = {"finisher": replace(finisher, options=one_by_one), "config": config}
    work = ray_data.from_items(items, override_num_blocks=max(1, len(items)))
    return work.map_batches(read_spans, batch_size=1, batch_format="pyarrow", fn_kwargs=arguments)


def read_spans(work: pa.Table, finisher: Finisher, config: ConfigLike) -> Iterator[Any]:
    """Runs on a node. Unless the dataset was given a configuration, the node's own applies."""
    sent = finisher.reading
    storage = Storage(config, sent.storage.storage_options)
    groups: list[list[Span]] = [pickle.loads(packed) for packed in work["spans"].to_pylist()]
    reading = replace(
        sent,
        storage=storage,
        indexes=Indexes(storage, sent.format, sent.indexes.location),
        cached_bytes=sum(
            span.size_bytes for own in groups for span in own if storage.is_cached(span.entry.url)
        ),
    )
    finisher = replace(finisher, reading=reading)
    skips = Skips()
    for spans in groups:
        yield from (_mapped if finisher.stages else _plain)(spans, finisher, skips)
    if reading.cached_bytes:
        storage.drain()


def _plain(spans: list[Span], finisher: Finisher, skips: Skips) -> Iterator[pa.Table]:
    """Ray holds Arrow tables, so the formats' batches go to it as they are."""
    reading = finisher.reading
    with reading.warming([span.entry for span in spans if span.seek is None]):
        for span in spans:
            try:
                for number, piece in enumerate(reading.pieces(span.entry, span.start, span.stop, span.seek)):
                    if isinstance(piece, Skipped):
                        skips.report(piece)
                    elif piece.num_rows:
                        table = _without_views(pa.table(piece))
                        order = _order(finisher, piece.num_rows, span.number, span.start, number)
                        yield table if order is None else table.take(order)
            except DataLossError as error:
                if not reading.skip_errors:
                    raise
                skips.report(Skipped(None, error))


def _mapped(spans: list[Span], finisher: Finisher, skips: Skips) -> Iterator[dict[str, list[Any]]]:
    with Crew(1, helped=True) as crew:
        for block, _, _, skipped in Cursor(finisher.reading, spans, crew).parts():
            if skipped:
                skips.report(skipped)
                continue
            order = _order(finisher, len(block), int(block.ids[0]))
            steps = steps_of(block if order is None else block.take(order), 1, drop=False)
            rows = [value for _, value in finisher.finish(steps, skips.report) if value is not None]
            if not all(isinstance(row, dict) for row in rows):
                raise TypeError("Ray Data's rows are dicts, so map must return one")
            if rows:
                yield {
                    key: [row.get(key) for row in rows] for key in {key: None for row in rows for key in row}
                }


def _without_views(table: pa.Table) -> pa.Table:
    """A view would take its whole buffer along, and most of Arrow's functions refuse one."""

    def plain(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_large_list(kind):
            return pa.large_list(plain(kind.value_type))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(plain(kind.value_type), kind.list_size)
        return pa.large_binary() if pa.types.is_binary_view(kind) else kind

    return table.cast(pa.schema([field.with_type(plain(field.type)) for field in table.schema]))


def _order(finisher: Finisher, rows: int, *key: int) -> Any:
    options = finisher.options
    return (
        generator(options.seed, Purpose.WINDOWS, finisher.epoch, *key).permutation(rows)
        if options.shuffle
        else None
    )
